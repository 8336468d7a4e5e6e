"""The fitted components of the pooling and calibration stages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from forecomb.aggregation.sum_calibrator import SumCalibrator, fit_sum_calibrator
from forecomb.arrays import Floats
from forecomb.calibration.coverage import CoverageStatistics, compute_coverage_statistics
from forecomb.calibration.probabilities import ProbabilityCalibrator, fit_probability_calibrator
from forecomb.calibration.recalibration import Recalibrator, fit_recalibrator
from forecomb.calibration.residual_calibrator import (
    CalibrationTarget,
    OutOfSampleForecasts,
    ResidualCalibrator,
    fit_residual_calibrator,
    forecast_out_of_sample,
)
from forecomb.calibration.sample import select_calibration_sample
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import prepare_model_quantiles
from forecomb.engine.method import Method
from forecomb.engine.timeline import Timeline
from forecomb.pipeline.ensemble import PooledQuantiles, QuantileEnsemble, fit_quantile_ensemble
from forecomb.pipeline.mean_correction import MeanCorrection, fit_mean_correction


@dataclass(frozen=True)
class Calibrators:
    """The components for one method and history. Each is fitted once, on first use."""

    method: Method
    get_history: Callable[[], Panel]
    """Point forecasts rarely need the history, and concatenating it after an update is costly."""
    _ensembles: dict[tuple[float, ...], EnsembleCalibrators] = field(default_factory=dict, init=False)
    _sum_calibrators: dict[int | None, SumCalibrator] = field(default_factory=dict, init=False)

    @property
    def history(self) -> Panel:
        return self.get_history()

    @property
    def has_quantiles(self) -> bool:
        """Whether the history has the quantiles and actuals that an ensemble is fitted on."""
        return self.history.quantiles is not None and not self.history.holds_losses

    @cached_property
    def sample(self) -> Panel:
        return select_calibration_sample(self.history)

    @property
    def has_residuals(self) -> bool:
        return not self.history.holds_losses and self.sample.n_rows > 0

    @cached_property
    def out_of_sample(self) -> OutOfSampleForecasts:
        return forecast_out_of_sample(self.method, self.sample)

    @cached_property
    def mean_correction(self) -> MeanCorrection:
        return fit_mean_correction(self.out_of_sample)

    @cached_property
    def residual_calibrator(self) -> ResidualCalibrator:
        return fit_residual_calibrator(self.out_of_sample)

    @cached_property
    def probability_calibrator(self) -> ProbabilityCalibrator:
        return fit_probability_calibrator(self.history, self.out_of_sample if self.sample.n_rows else None)

    @cached_property
    def coverage(self) -> CoverageStatistics:
        return compute_coverage_statistics(self.sample, prepare_model_quantiles(self.sample))

    def get_sum_calibrator(self, first_step: int | None) -> SumCalibrator:
        """Return the calibrator of the sums that start at `first_step`."""
        if first_step not in self._sum_calibrators:
            rows, blend = self.out_of_sample
            if self.method.estimates_mean and not rows.holds_distributions:
                target = CalibrationTarget(rows, Timeline.from_history(rows).get_origins(rows))
                blend = self.mean_correction.predict(rows, target, blend)
            self._sum_calibrators[first_step] = fit_sum_calibrator(
                OutOfSampleForecasts(rows, blend), first_step
            )
        return self._sum_calibrators[first_step]

    def get_ensemble_calibrators(self, row_levels: tuple[float, ...]) -> EnsembleCalibrators:
        """Return the ensemble for rows whose models have quantiles at `row_levels`."""
        if row_levels not in self._ensembles:
            ensemble = fit_quantile_ensemble(self.sample, row_levels)
            forecast_points = partial(forecast_out_of_sample, self.method, self.sample)
            self._ensembles[row_levels] = EnsembleCalibrators(ensemble, forecast_points)
        return self._ensembles[row_levels]


@dataclass(frozen=True)
class EnsembleCalibrators:
    """A fitted ensemble and the components that depend on its out-of-sample quantiles."""

    ensemble: QuantileEnsemble
    forecast_points: Callable[[], OutOfSampleForecasts]
    """Return the method's out-of-sample point forecasts, which only `PointForecasts` need."""

    @cached_property
    def recalibrator(self) -> Recalibrator:
        sample, pooled = self.ensemble.sample, self.ensemble.out_of_sample
        horizon = int(sample.step.max(initial=1))
        return fit_recalibrator(
            pooled.quantiles,
            pooled.models.levels,
            sample.y,
            pooled.series_bias,
            self.ensemble.rounds,
            horizon,
        )

    @cached_property
    def coverage(self) -> CoverageStatistics:
        return compute_coverage_statistics(self.ensemble.sample, self.ensemble.out_of_sample.models)

    @cached_property
    def residual_calibrator(self) -> ResidualCalibrator:
        """The calibrator of the point forecasts, with the ensemble's quantile offsets as features."""
        return fit_residual_calibrator(
            self.forecast_points(), compute_quantile_offsets(self.ensemble.out_of_sample)
        )


def compute_quantile_offsets(pooled: PooledQuantiles) -> Floats:
    """Return (2, n_rows): the mean distances from the median to the lower and upper quantiles, or NaN."""
    median_index = pooled.models.median_index
    distances = np.abs(pooled.quantiles - pooled.quantiles[median_index])
    offsets = [distances[: median_index + 1].mean(axis=0), distances[median_index:].mean(axis=0)]
    return np.where(pooled.models.has_quantiles.any(axis=1), offsets, np.nan)
