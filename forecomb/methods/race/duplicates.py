"""Cluster near-duplicate models.

The race alone makes duplicates share one weight. Their number would still shift the median model, and
calibrated abilities converge as the number of models grows. Each cluster is therefore represented by its
first model.
"""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.jit import kernel

# Tuned constants, chosen on simulated data, the real pools or the validation periods of M3 and M4.
# The losses of near duplicates have a correlation above this.
_MIN_CORRELATION = 0.995
# Their log relative losses differ by less than this.
_MAX_LOG_LOSS_DIFFERENCE = 0.02


class DuplicateClusters(NamedTuple):
    representatives: Ints
    """Shape (n_clusters,): the index of the first model of each cluster."""
    cluster_index: Ints
    """Shape (n_models,): the cluster of each model."""

    @property
    def has_duplicates(self) -> bool:
        return len(self.representatives) < len(self.cluster_index)

    def sum_by_cluster(self, values: Floats | Bools) -> Floats:
        """Sum `values` (n_models, n_rows) to (n_clusters, n_rows). The result may be `values` itself."""
        if not self.has_duplicates:
            return values.astype(np.float64, copy=False)
        sums = np.zeros((len(self.representatives), values.shape[1]))
        for model_values, cluster in zip(values, self.cluster_index, strict=True):
            sums[cluster] += model_values
        return sums


def find_duplicate_clusters(correlations: Floats, log_relative_loss: Floats) -> DuplicateClusters:
    """Cluster the models that are near duplicates in every group.

    `correlations` is (n_groups, n_models, n_models) and `log_relative_loss` is (n_groups, n_models).
    """
    min_correlations = correlations.min(axis=0, keepdims=True)
    mean_log_loss = log_relative_loss.mean(axis=0, keepdims=True)
    is_active = np.ones(mean_log_loss.shape, np.bool_)
    representative = find_representatives(min_correlations, mean_log_loss, is_active)[0]
    return DuplicateClusters(*np.unique(representative, return_inverse=True))


def find_representatives(correlations: Floats, log_relative_loss: Floats, is_active: Bools) -> Ints:
    """Return, per race and model, the first active model that it duplicates, or else its own index.

    `correlations` is (n_races, n_models, n_models). The other arrays and the result are (n_races, n_models).
    """
    representative = np.empty(log_relative_loss.shape, np.int64)
    _fill_representatives(correlations, log_relative_loss, is_active, representative)
    return representative


def is_representative(representative: Ints) -> Bools:
    """Return whether each model represents its cluster, given the result of `find_representatives`."""
    return representative == np.arange(representative.shape[1])


def split_among_duplicates(weights: Floats, representative: Ints) -> Floats:
    """Split each representative's entry of `weights` (n_races, n_models) evenly over its cluster."""
    if is_representative(representative).all():
        return weights
    race_count, model_count = representative.shape
    flat_index = representative + model_count * np.arange(race_count)[:, None]
    cluster_sizes = np.bincount(flat_index.ravel())
    return weights.ravel()[flat_index] / cluster_sizes[flat_index]


@kernel
def _fill_representatives(
    correlations: Floats, log_relative_loss: Floats, is_active: Bools, representative: Ints
) -> None:
    race_count, model_count = representative.shape
    for race in range(race_count):
        for i in range(model_count):
            representative[race, i] = i
            if not is_active[race, i]:
                continue
            for j in range(i):
                if (
                    correlations[race, i, j] > _MIN_CORRELATION
                    and is_active[race, j]
                    and representative[race, j] == j
                    and abs(log_relative_loss[race, i] - log_relative_loss[race, j])
                    < _MAX_LOG_LOSS_DIFFERENCE
                ):
                    representative[race, i] = j
                    break
