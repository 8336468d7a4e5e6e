"""Compute and mix the weights of three rules: the race, a trimmed mean and constrained least squares."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats
from forecomb.data.panel import Panel
from forecomb.engine.groups import SeriesGroups
from forecomb.methods.auto.pooled_sums import PooledSums
from forecomb.methods.auto.preprocessing import merge_duplicates
from forecomb.methods.order_statistics import trim_weights_in_place
from forecomb.methods.race.duplicates import DuplicateClusters
from forecomb.methods.race.loss_statistics import LossStatistics
from forecomb.methods.race.pooling import GroupStatistics
from forecomb.scoring.losses import Loss, SquaredError

# Tuned constants, chosen on the real pools, the validation periods of M3 and M4, and simulated pools.
# The fraction of the weight that is trimmed from each tail, under absolute loss.
_TRIM_FRACTION = 0.2
# Before trimming, a model with the race weight w has the weight w / (w + this · max(w)). That is nearly
# uniform among similar models, and nearly 0 for inaccurate ones.
_HALF_SATURATION = 0.25


class RuleFractions(NamedTuple):
    """The fraction of each rule in the ensemble. They sum to 1."""

    race: float
    trimmed_mean: float
    least_squares: float


@dataclass(frozen=True)
class EnsembleState:
    """What the ensemble learns beyond the race. Each duplicate cluster counts as one model."""

    clusters: DuplicateClusters
    sample: SeriesGroups
    """The series that `sums` covers."""
    sums: PooledSums
    least_squares_weights: Floats
    """Shape (2 · n_groups, n_clusters), indexed like `GroupSums`."""


@dataclass(frozen=True)
class RuleWeights:
    """The weights of each rule for a batch of rows, as arrays of shape (n_clusters, n_rows)."""

    race: Floats
    trimmed_mean: Floats
    least_squares: Floats
    """These sum to less than 1 in a row with missing forecasts or with `coverage` below 1."""
    coverage: Floats
    """Shape (n_rows,): how well the training rows cover the row's leading models, from 0 to 1."""
    uses_squared_loss: Bools
    """Shape (n_rows,)."""
    merged_rows: Panel
    """The rows without outliers, with one model per cluster."""
    clusters: DuplicateClusters
    forecasts: Floats
    """Shape (n_models, n_rows): the forecasts before merging, NaN where missing or excluded."""

    def mix(self, fractions: RuleFractions) -> Floats:
        """Return the ensemble's weights, (n_models, n_rows). A cluster's weight is split evenly."""
        # The trimmed mean takes the weight that least squares leaves unassigned.
        unassigned = np.maximum(1 - self.least_squares.sum(axis=0), 0)
        weights = (fractions.trimmed_mean + fractions.least_squares * unassigned) * self.trimmed_mean
        # One cluster at a time keeps the temporary arrays in the CPU cache.
        for mixed, race, least_squares in zip(weights, self.race, self.least_squares, strict=True):
            mixed += fractions.race * race + fractions.least_squares * least_squares
        if not self.clusters.has_duplicates:
            return weights
        is_present = ~np.isnan(self.forecasts)
        present_counts = np.maximum(self.clusters.sum_by_cluster(is_present), 1)
        return is_present * (weights / present_counts)[self.clusters.cluster_index]


def compute_rule_weights(
    ensemble: EnsembleState,
    statistics: LossStatistics,
    rows: Panel,
    *,
    race_weights: Floats,
    is_outlier: Bools,
    loss: Loss | None,
) -> RuleWeights:
    """Compute each rule's weights for `rows`. `race_weights` and `is_outlier` are (n_models, n_rows)."""
    if is_outlier.any():
        rows = replace(rows, forecasts=np.where(is_outlier, np.nan, rows.forecasts))
    merged_rows = merge_duplicates(rows, ensemble.clusters)
    is_intermittent = statistics.outlier_statistics.is_intermittent
    is_squared_series = (is_intermittent & (loss is None)) | (loss == SquaredError())
    uses_squared_loss = is_squared_series[rows.owner]

    race = ensemble.clusters.sum_by_cluster(race_weights)

    trimmed_mean = np.divide(race, race + (_HALF_SATURATION * race.max(axis=0) + 1e-300), order="C")
    trim_weights_in_place(
        merged_rows.forecasts, trimmed_mean, np.where(uses_squared_loss, 0.0, _TRIM_FRACTION)
    )

    sum_index = (2 * ensemble.sample.group_index + is_squared_series)[rows.owner]
    least_squares = ensemble.least_squares_weights.T.take(sum_index, axis=1)
    least_squares[np.isnan(merged_rows.forecasts)] = 0
    coverage = _compute_coverage(statistics.groups, rows, race_weights)
    if (coverage < 1).any():
        least_squares *= coverage

    return RuleWeights(
        race=race,
        trimmed_mean=trimmed_mean,
        least_squares=least_squares,
        coverage=coverage,
        uses_squared_loss=uses_squared_loss,
        merged_rows=merged_rows,
        clusters=ensemble.clusters,
        forecasts=rows.forecasts,
    )


def _compute_coverage(groups: GroupStatistics, rows: Panel, race_weights: Floats) -> Floats:
    """Return 1 − Σ race_weight² · missing_fraction for each row, summed over the models.

    Least squares and the correction are scaled by this, since they learn little about a rare model.
    """
    row_counts = groups.scores.effective_row_count
    missing_fraction = 1 - (row_counts + 1e-300) / (row_counts.max(axis=1, keepdims=True) + 1e-300)
    if not missing_fraction.any():
        return np.ones(rows.n_rows)
    row_missing_fraction = missing_fraction[groups.group_index[rows.owner]]
    return 1 - np.einsum("mr,rm->r", race_weights**2, row_missing_fraction).clip(0, 1)
