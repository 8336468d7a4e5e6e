"""The `race` method: each model's weight is its probability of winning a correlated race."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from forecomb import race
from forecomb.arrays import Floats
from forecomb.data.panel import Panel
from forecomb.engine.groups import group_series
from forecomb.engine.method import Blend, apply_method
from forecomb.engine.outliers import drop_absent_models, find_usable_forecasts
from forecomb.engine.quantile_pooling import QuantilePooling, WeightedMeanPooling
from forecomb.engine.tuning import HyperparameterSearch, set_defaults
from forecomb.errors import InputError
from forecomb.methods.race.defaults import (
    DEFAULT_POOLING,
    DEFAULT_TEMPERATURE,
    DEFAULT_TILT,
    build_race_hyperparameters,
)
from forecomb.methods.race.loss_statistics import LossStatistics, LossTracker
from forecomb.methods.race.options import RaceOptions
from forecomb.methods.race.runner import RaceRunner
from forecomb.methods.race.window_laws import DEFAULT_WINDOW, WINDOW_LAWS
from forecomb.scoring.losses import resolve_loss
from forecomb.scoring.metrics import resolve_metric

# Limits on time and memory.
MAX_MODELS = 2_000
# With more models, races are shared by default: a series has too few rows to estimate its correlations.
_MAX_UNSHARED_MODELS = 32
# The number of draws during tuning, and for panels of at least `_LARGE_PANEL_SERIES` series.
_REDUCED_DRAWS = 1024
_LARGE_PANEL_SERIES = 5000


@dataclass(frozen=True)
class RaceState:
    statistics: LossStatistics


@dataclass(frozen=True, kw_only=True)
class Race(RaceOptions[RaceState]):
    """Probability of winning a race with the correlations of the losses; near duplicates share one weight.

    1. Score each model by its log relative loss, shrunk and pooled across series.
    2. Convert the scores to benchmark weights, proportional to exp(−LOSS_EXPONENT · score).
    3. Calibrate abilities that give those weights in an independent race, and divide them by `temperature`.
    4. Run the race with the correlations of the losses. The win probabilities are the weights.
    """

    @cached_property
    def tracker(self) -> LossTracker:
        loss: Any = self.loss or (self.metric and resolve_metric(self.metric, None)[1].loss)
        has_window_law = self.law in WINDOW_LAWS
        return LossTracker(
            loss=resolve_loss(loss) if loss else None,
            window=self.window or (DEFAULT_WINDOW if has_window_law else None),
            half_life=self.half_life,
            has_series_correlations=self._has_per_model_law or has_window_law or not self.shared,
        )

    @cached_property
    def runner(self) -> RaceRunner:
        return RaceRunner(
            tracker=self.tracker,
            pooling=DEFAULT_POOLING if self.pooling is None else self.pooling,
            temperature=self.temperature or DEFAULT_TEMPERATURE,
            tilt=DEFAULT_TILT if self.tilt is None else self.tilt,
            law=self.law,
            draws=self.draws,
        )

    @property
    def quantile_pooling(self) -> QuantilePooling:
        return WeightedMeanPooling(min_coverage_ratio=0.8)

    @property
    def _has_per_model_law(self) -> bool:
        """Whether `law` has parameters for each model, so that no model may be dropped."""
        return isinstance(self.law, race.Factor | race.Draws)

    def tune(self, history: Panel) -> Self:
        return self.run_search(self.create_search(history))

    def create_search(self, history: Panel) -> HyperparameterSearch:
        """Create the search for `run_search`. A caller may reuse it to tune further hyperparameters."""
        if len(history.models) > MAX_MODELS:
            raise InputError(f"The race takes at most {MAX_MODELS:,} models, not {len(history.models):,}.")
        if not self._has_per_model_law:
            history = drop_absent_models(history)
        return HyperparameterSearch(history, self.options())

    def run_search(self, search: HyperparameterSearch) -> Self:
        """Return this race with a value for each hyperparameter that is None."""
        history = search.history
        fixed_names = set(self.options())
        if self.window:
            fixed_names.add("half_life")
        hyperparameters = [
            item for item in build_race_hyperparameters(history) if item.name not in fixed_names
        ]
        initial = set_defaults(self, hyperparameters).reduce_draws()
        if self.shared is None and len(history.models) > _MAX_UNSHARED_MODELS:
            initial = replace(initial, shared=True)

        @cache
        def fit_tracker(tracker: LossTracker) -> RaceState:
            return RaceState(tracker.add_rows(None, search.validation.filtered_history))

        def predict(candidate: Race) -> Floats:
            return apply_method(candidate, fit_tracker(candidate.tracker), search.validation.rows).values

        tuned = search.tune(initial, hyperparameters, predict)
        return replace(tuned, draws=self._choose_draws(history))

    def reduce_draws(self) -> Self:
        """Return this race with few draws, which are precise enough to compare candidates."""
        return self if isinstance(self.law, race.Draws) else replace(self, draws=_REDUCED_DRAWS)

    def fit(self, history: Panel) -> RaceState:
        return RaceState(self.tracker.fit(history))

    def update(self, state: RaceState, new_rows: Panel) -> RaceState:
        return RaceState(self.tracker.update(state.statistics, new_rows))

    def apply(self, state: RaceState, rows: Panel) -> Blend:
        is_usable, is_outlier = find_usable_forecasts(rows, state.statistics.outlier_statistics)
        weights = self.runner.compute_row_weights(state.statistics, rows, is_usable)
        return Blend.of(rows, weights, left_out=is_outlier)

    def _choose_draws(self, history: Panel) -> int | None:
        """Return `draws`, reduced by default where a large panel runs one race per series."""
        if self.draws:
            return self.draws
        series_count = np.count_nonzero(history.lengths[group_series(history).sampled_series])
        if series_count >= _LARGE_PANEL_SERIES and self.tracker.has_series_correlations:
            return self.reduce_draws().draws
        return None
