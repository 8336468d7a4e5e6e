"""Quantiles around a combined forecast, from the method's out-of-sample residuals."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.calibration.features import ResidualFeatures, compute_residual_features
from forecomb.calibration.horizon_growth import estimate_horizon_growth
from forecomb.calibration.residual_model import ResidualModel, fit_residual_model
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, Method
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import plan_fits, thin_times, walk_forward

# Cost limits, as densities for `thin_times`. Stale weights hardly change the magnitude of residuals.
_METHOD_FIT_DENSITY = 2
_RESIDUAL_MODEL_DENSITY = 10

MIN_RESIDUAL_COUNT = 2


class OutOfSampleForecasts(NamedTuple):
    rows: Panel
    blend: Blend


class CalibrationTarget(NamedTuple):
    """The rows to compute quantiles for."""

    rows: Panel
    origins: Ints
    """Each row's origin on the history's timeline. A row uses only the actuals available then."""
    horizon_steps: Ints | None = None
    """Each row's number of periods ahead, if the history has only one-step forecasts."""


@dataclass(frozen=True)
class ResidualCalibrator:
    """Out-of-sample residuals with their features, and a `ResidualModel` for each of `model_times`."""

    sample: Panel
    features: ResidualFeatures
    residuals: Floats
    available_at: Ints
    model_times: Ints
    _models: dict[int, ResidualModel] = field(default_factory=dict, init=False)
    """By time. Each is fitted on first use, since a forecast of the future needs only the last."""

    def predict(
        self,
        history: Panel,
        target: CalibrationTarget,
        blend: Blend,
        levels: tuple[float, ...],
        quantile_offsets: Floats | None = None,
    ) -> Blend:
        """Return `blend` with `quantiles` at `levels`, NaN where too few residuals were available."""
        rows, horizon = target.rows, int(self.sample.step.max())
        features = compute_residual_features(history, rows, blend, horizon, quantile_offsets)
        residual_quantiles = np.full((len(levels), rows.n_rows), np.nan)
        model_index = np.searchsorted(self.model_times, target.origins, "right") - 1
        for index in np.unique(model_index[model_index >= 0]):
            time = int(self.model_times[index])
            training_rows = np.flatnonzero((self.available_at <= time) & np.isfinite(self.residuals))
            if len(training_rows) < MIN_RESIDUAL_COUNT:
                continue
            row_indices = np.flatnonzero(model_index == index)
            row_features = features if len(row_indices) == rows.n_rows else features.take(row_indices)
            residual_quantiles[:, row_indices] = self._get_model(time, training_rows).predict(
                row_features, levels
            )
            if target.horizon_steps is not None:
                residual_quantiles[:, row_indices] *= estimate_horizon_growth(
                    self.sample.take(training_rows),
                    self.residuals[training_rows],
                    target.horizon_steps[row_indices],
                )
        quantiles = features.series.snap_to_zero(blend.values + residual_quantiles)
        is_missing_leader = np.arange(len(rows.models))[:, None] == features.recent.missing_leader
        return replace(blend, levels=levels, quantiles=quantiles, missed=is_missing_leader)

    def _get_model(self, time: int, training_rows: Ints) -> ResidualModel:
        if time not in self._models:
            self._models[time] = fit_residual_model(
                self.features.take(training_rows),
                self.residuals[training_rows],
                self.available_at[training_rows],
                season_length=None if self.sample.series is None else self.sample.series.seasons[0],
            )
        return self._models[time]


def forecast_out_of_sample(method: Method, sample: Panel) -> OutOfSampleForecasts:
    """Combine each row of `sample` with `method`, fitted on the actuals available at the row's origin."""
    timeline = Timeline.from_history(sample)
    schedule = plan_fits(sample, timeline, timeline.get_origins(sample), density=_METHOD_FIT_DENSITY)
    blend = walk_forward(method, sample, sample, timeline, schedule=schedule)
    return OutOfSampleForecasts(sample, blend)


def fit_residual_calibrator(
    forecasts: OutOfSampleForecasts, quantile_offsets: Floats | None = None
) -> ResidualCalibrator:
    """Fit to non-empty `forecasts`. `quantile_offsets` are as in `ResidualFeatures`."""
    sample, blend = forecasts
    features = compute_residual_features(sample, sample, blend, int(sample.step.max()), quantile_offsets)
    available_at = Timeline.from_history(sample).get_availability_times(sample)
    model_times = np.union1d(
        thin_times(np.unique(available_at), _RESIDUAL_MODEL_DENSITY), [available_at.max()]
    )
    return ResidualCalibrator(sample, features, sample.y - blend.values, available_at, model_times)
