"""Check the models' own quantiles against their past coverage and errors."""

from dataclasses import dataclass, replace

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.calibration.features import compute_residual_features
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import ModelQuantiles
from forecomb.engine.method import Blend
from forecomb.engine.timeline import Timeline

# Chosen on the FluSight 2023-25 and US COVID-19 2024-26 hubs.
# The actuals of one period are correlated, and count as at most this many independent trials.
_MAX_TRIALS_PER_PERIOD = 5
# Models' quantiles usually reflect their errors, so a missing leader must be this many times more accurate.
_LEADER_ERROR_RATIO = 4.0


@dataclass(frozen=True)
class CoverageStatistics:
    """The coverage of each model's widest interval. Entry k of a count covers the first k rows by time."""

    nominal_coverage: float
    available_at: Ints
    """Shape (n_rows,), ascending."""
    covered_counts: Ints
    interval_counts: Ints
    """Shape (n_rows + 1, n_models)."""
    horizon: int

    def compute_upper_bound(self, origins: Ints, weights: Floats) -> Floats:
        """Return each row's weighted mean coverage plus two standard errors, or NaN if it is unknown."""
        row_counts = np.searchsorted(self.available_at, origins, "right")
        covered_counts, interval_counts = self.covered_counts[row_counts], self.interval_counts[row_counts]
        independent_periods = np.searchsorted(np.unique(self.available_at), origins, "right") / self.horizon
        trial_counts = np.minimum(interval_counts, _MAX_TRIALS_PER_PERIOD * independent_periods[:, None])
        with np.errstate(divide="ignore", invalid="ignore"):
            upper_bounds = np.minimum(covered_counts / interval_counts + 1 / np.sqrt(trial_counts), 1)
            return np.nansum(weights * upper_bounds, axis=1) / (weights * (interval_counts > 0)).sum(axis=1)

    def drop_overconfident_quantiles(self, blend: Blend, origins: Ints, min_coverage_ratio: float) -> Blend:
        """Set the quantiles to NaN where coverage is significantly below `min_coverage_ratio` of nominal."""
        assert blend.quantiles is not None
        upper_bound = self.compute_upper_bound(origins, blend.weights.T.clip(0))
        is_overconfident = upper_bound < min_coverage_ratio * self.nominal_coverage
        return replace(blend, quantiles=np.where(is_overconfident, np.nan, blend.quantiles))


def compute_coverage_statistics(sample: Panel, models: ModelQuantiles) -> CoverageStatistics:
    """Count how often the actuals of `sample` fell within the outermost quantiles of `models`."""
    available_at, y = Timeline.from_history(sample).get_availability_times(sample), sample.y[:, None]
    order = np.argsort(available_at)
    is_covered = models.has_quantiles & (models.quantiles[..., 0] <= y) & (y <= models.quantiles[..., -1])
    covered_counts, interval_counts = (
        np.pad(mask[order].cumsum(axis=0), ((1, 0), (0, 0))) for mask in (is_covered, models.has_quantiles)
    )
    nominal_coverage, horizon = models.levels[-1] - models.levels[0], int(sample.step.max(initial=1))
    return CoverageStatistics(nominal_coverage, available_at[order], covered_counts, interval_counts, horizon)


def widen_for_missing_leader(history: Panel, rows: Panel, blend: Blend) -> Blend:
    """Widen the quantiles of `blend` in the rows that lack a model far more accurate than the others."""
    assert blend.quantiles is not None
    features = compute_residual_features(history, rows, blend, 1, leader_error_ratio=_LEADER_ERROR_RATIO)
    leader = features.recent.missing_leader
    widened = blend.values + features.widen_for_missing_leader(blend.quantiles - blend.values, blend.levels)
    is_missing_leader = np.arange(len(rows.models))[:, None] == leader
    return replace(blend, quantiles=np.where(leader >= 0, widened, blend.quantiles), missed=is_missing_leader)
