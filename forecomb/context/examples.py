"""The training examples of the context model: a method's out-of-sample forecasts of a bounded sample."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.calibration.sample import select_calibration_sample
from forecomb.context.boosting import Folds
from forecomb.context.features import SeriesSummaries, find_adjustable_rows
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, Method
from forecomb.engine.outliers import filter_outliers
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import Schedule, plan_fits
from forecomb.engine.wrapper import MethodWrapper
from forecomb.scoring.losses import Loss
from forecomb.scoring.metrics import resolve_metric

# Cost limits: the density of the base method's fits for `thin_times`, and the size of a training set.
_METHOD_FIT_DENSITY = 3
_MAX_ROW_COUNT = 30_000
_MAX_FORECAST_COUNT = 120_000
# The rows of this many series are nearly independent, so fewer of them and one validation fold suffice.
_WIDE_SERIES_COUNT = 500
_MAX_WIDE_ROW_COUNT = 10_000
_MAX_WIDE_FORECAST_COUNT = 40_000


@dataclass(frozen=True)
class Examples:
    sample: Panel
    blend: Blend
    """The base method's walk-forward forecasts of `sample`."""

    @cached_property
    def summaries(self) -> SeriesSummaries:
        return SeriesSummaries.from_history(self.sample, self.sample)

    @cached_property
    def available_at(self) -> Ints:
        return Timeline.from_history(self.sample).get_availability_times(self.sample)

    @cached_property
    def is_intermittent(self) -> Bools:
        """Shape (n_rows,): whether the series was intermittent up to the row."""
        return filter_outliers(self.sample.points()).demand > 0

    def select_training_rows(self, time: int) -> Ints:
        """Return a bounded random subset of the adjustable rows whose actuals were available at `time`."""
        indices = find_adjustable_rows(self.summaries, self.blend)
        indices = indices[self.available_at[indices] <= time]
        indices = np.random.default_rng(0).permutation(indices)
        return np.sort(indices[: _MAX_WIDE_ROW_COUNT if self._is_wide(indices) else _MAX_ROW_COUNT])

    def select_weight_rows(self, indices: Ints) -> Ints:
        """Return the positions in `indices` of a subset with a bounded number of forecasts."""
        forecast_count = int(np.isfinite(self.sample.forecasts[:, indices]).sum())
        max_count = _MAX_WIDE_FORECAST_COUNT if self._is_wide(indices) else _MAX_FORECAST_COUNT
        row_count = len(indices) * max_count // max(forecast_count, 1)
        return np.sort(np.random.default_rng(0).permutation(len(indices))[:row_count])

    def assign_folds(self, indices: Ints) -> Folds:
        times, series_index = self.available_at[indices], self.sample.owner[indices]
        return Folds.from_times(times, series_index, validates_last_only=self._is_wide(indices))

    def _is_wide(self, indices: Ints) -> bool:
        return len(np.unique(self.sample.owner[indices])) >= _WIDE_SERIES_COUNT

    def get_importance(self, indices: Ints) -> Floats:
        importance = self.sample.importance
        return np.ones(len(indices)) if importance is None else importance[self.sample.owner[indices]]


@dataclass(frozen=True)
class TrainingOptions:
    loss: Loss | None
    """None stands for squared error in intermittent series, and absolute error in the others."""
    adds_correction: bool
    adjusts_weights: bool = True
    uses_recent_actuals: bool = False
    """Whether the last actuals and errors are features. They mislead at steps that the history lacks."""
    z_thresholds: tuple[float, float] = (1.0, 3.0)
    """As in `choose_strength`."""

    @classmethod
    def from_method(cls, method: Method) -> Self:
        """Follow the `loss`, `metric`, `correct` and `weight_bounds` options of `method`."""
        options = method.options()
        while isinstance(method, MethodWrapper):
            method = method.inner
            options = options | method.options()
        metric, loss = options.get("metric"), options.get("loss")
        resolved_loss: Any = (
            resolve_metric(None if loss else metric, loss)[1].loss if metric or loss else None
        )
        return cls(
            resolved_loss, options.get("correct", True), adjusts_weights="weight_bounds" not in options
        )


def select_context_sample(history: Panel) -> Panel:
    """Return the calibration sample in the order of its ids, which does not depend on the updates."""
    sample = select_calibration_sample(history)
    return sample.select(np.argsort(sample.ids))


def plan_example_fits(sample: Panel, timeline: Timeline) -> Schedule:
    """Return the times at which the base method is fitted to forecast `sample`."""
    return plan_fits(sample, timeline, timeline.get_origins(sample), density=_METHOD_FIT_DENSITY)
