"""Kernels of the race under a full correlation matrix: cluster duplicates, factorize and count wins.

Only differences of performance decide a race, so the Cholesky factor is that of each cluster's noise minus
the first cluster's. Each point is used twice, as η and as −η (antithetic sampling), which halves the matrix
products.
"""

import math
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.jit import inner_kernel, kernel
from forecomb.race._kernels.simd import (
    CACHE_LINE_BYTES,
    FLOAT32_LANES,
    FLOAT64_LANES,
    Float32s,
    Vector,
    broadcast,
    count_true,
    load,
    load_broadcast,
    multiply_add,
    select,
    store,
)

# Numerical tolerances, which are not fitted to data.
# Two contributors are exact duplicates if their correlation is within this distance of 1.
DUPLICATE_TOLERANCE = 1e-12
# Duplicates tie if their abilities are within this distance, so that rounding does not choose a winner.
TIE_TOLERANCE = 1e-9
# Variance added to every contributor, which makes the Cholesky factor continuous at singular matrices.
RIDGE = 1e-8
# Maximum deviation of a correlation matrix from symmetry, from a unit diagonal and from [−1, 1].
CORRELATION_TOLERANCE = 1e-6

# The status of each race, as `race_rows` reports it.
STATUS_OK = 0
STATUS_INDEFINITE = 1
STATUS_MALFORMED = 2

# `factorize` processes this many columns at a time, so it may access as many columns past the last.
COLUMN_PADDING = 4 * FLOAT64_LANES
# `_count_wins` is unrolled over this many rows.
_GROUP_ROWS = 4
# A relative ability that never wins and is finite in float32.
_MIN_RELATIVE_ABILITY = -1e30


class DuplicateClusters(NamedTuple):
    """The clusters of exact duplicates in one race. Each cluster races as one contributor."""

    cluster_indices: Ints
    """Each contributor's cluster; −1 if it is inactive or has a lower ability than its duplicate."""
    representatives: Ints
    """The first contributor of each cluster."""
    abilities: Floats
    """The highest ability in each cluster."""


class DrawTable(NamedTuple):
    """The fixed draws of a correlated race."""

    points: Float32s
    """Shape (n_blocks, n_contributors − 1, FLOAT32_LANES). Each point is used with both signs."""
    draw_counts: Ints
    """`draw_counts[n]` is the number of draws for a race of n clusters."""


type _VectorPair = tuple[Vector, Vector]


@kernel
def is_correlation(corr: Floats, abilities: Floats) -> bool:
    """Return whether `corr` is symmetric, in [−1, 1] and of unit diagonal among the active contributors."""
    is_valid = True
    for i in range(len(abilities)):
        if abilities[i] > -np.inf:
            is_valid &= abs(corr[i, i] - 1) <= CORRELATION_TOLERANCE
            for j in range(i):
                is_in_range = abs(corr[i, j]) <= 1 + CORRELATION_TOLERANCE
                is_symmetric = abs(corr[i, j] - corr[j, i]) <= CORRELATION_TOLERANCE
                is_valid &= (is_in_range & is_symmetric) | (abilities[j] == -np.inf)
    return is_valid


@kernel
def cluster_duplicates(abilities: Floats, corr: Floats, clusters: DuplicateClusters) -> int:
    """Fill `clusters`, whose arrays have shape (n_contributors,), and return the number of clusters."""
    cluster_indices, representatives, cluster_abilities = clusters
    cluster_count = 0
    for i in range(len(abilities)):
        cluster_indices[i] = -1
        if abilities[i] > -np.inf:
            cluster = 0
            while cluster < cluster_count and corr[i, representatives[cluster]] < 1 - DUPLICATE_TOLERANCE:
                cluster += 1
            if cluster == cluster_count:
                representatives[cluster] = i
                cluster_abilities[cluster] = abilities[i]
                cluster_count += 1
            cluster_indices[i] = cluster
            cluster_abilities[cluster] = max(cluster_abilities[cluster], abilities[i])
    for i in range(len(abilities)):
        if cluster_indices[i] >= 0 and abilities[i] < cluster_abilities[cluster_indices[i]] - TIE_TOLERANCE:
            cluster_indices[i] = -1
    return cluster_count


@kernel
def factorize(corr: Floats, representatives: Ints, cluster_count: int, upper: Floats) -> bool:
    """Write the Cholesky factor of the differences from cluster 0 to `upper`. Return False if indefinite.

    `upper` has at least the shape (cluster_count, cluster_count + COLUMN_PADDING). Column c belongs to
    cluster c, and row k is filled from column k + 1.
    """
    reference, row_stride = representatives[0], upper.shape[1]
    for k in range(cluster_count - 1):
        pivot = representatives[k + 1]
        pivot_to_reference = 1 - corr[reference, pivot] + RIDGE
        for cluster in range(k + 1, cluster_count):
            other = representatives[cluster]
            pivot_to_other = 0.0 if cluster == k + 1 else 1 - corr[pivot, other] + RIDGE
            upper[k, cluster] = pivot_to_reference + (1 - corr[reference, other] + RIDGE) - pivot_to_other
        for start in range(k + 1, cluster_count, COLUMN_PADDING):
            sum_0 = sum_1 = sum_2 = sum_3 = broadcast(0.0)
            for previous in range(k):
                offset, loading = previous * row_stride + start, upper[previous, k + 1]
                sum_0 = multiply_add(load(upper, offset), loading, sum_0)
                sum_1 = multiply_add(load(upper, offset + FLOAT64_LANES), loading, sum_1)
                sum_2 = multiply_add(load(upper, offset + 2 * FLOAT64_LANES), loading, sum_2)
                sum_3 = multiply_add(load(upper, offset + 3 * FLOAT64_LANES), loading, sum_3)
            for index, explained in enumerate((sum_0, sum_1, sum_2, sum_3)):
                offset = k * row_stride + start + index * FLOAT64_LANES
                store(upper, offset, load(upper, offset) - explained)
        if not upper[k, k + 1] > RIDGE / 2:
            return False
        inverse_std = 1 / math.sqrt(upper[k, k + 1])
        for offset in range(k * row_stride + k + 1, k * row_stride + cluster_count, FLOAT64_LANES):
            store(upper, offset, load(upper, offset) * inverse_std)
    return True


@inner_kernel(forceinline=True)
def _update_maxima(
    performance: Vector,
    row: int,
    abilities: Float32s,
    maxima: _VectorPair,
    previous_maxima: _VectorPair,
    performances: Float32s,
    wins: Ints,
) -> _VectorPair:
    """Return the direct and antithetic `maxima` updated with `performance`.

    Also count the wins of `row` in the previous block, whose values `performances` still holds.
    """
    ability = load_broadcast(abilities, row)
    previous = load(performances, row * FLOAT32_LANES)
    store(performances, row * FLOAT32_LANES, performance)
    direct_wins = count_true(previous == previous_maxima[0])
    antithetic_wins = count_true(ability + ability - previous == previous_maxima[1])
    wins[np.uint64(row)] += direct_wins + antithetic_wins
    antithetic = ability + ability - performance
    return (
        select(performance > maxima[0], performance, maxima[0]),
        select(antithetic > maxima[1], antithetic, maxima[1]),
    )


@inner_kernel
def _count_wins(
    abilities: Float32s,
    loadings: Float32s,
    cluster_count: int,
    points: Float32s,
    performances: Float32s,
    wins: Ints,
) -> None:
    """Add each row's win count to `wins`. `loadings` has shape (n_groups, n_dimensions, _GROUP_ROWS).

    The rows are the clusters, preceded by padding rows that complete the first group and never win. The wins
    of a block of `points` are counted during the next block, which hides the latency of the products.
    """
    padding = -cluster_count % _GROUP_ROWS
    not_a_number, lowest = broadcast(np.float32(np.nan)), broadcast(np.float32(-np.inf))
    maxima = not_a_number, not_a_number
    for block in range(len(points) + 1):
        block_offset = min(block, len(points) - 1) * points.shape[1] * FLOAT32_LANES
        previous_maxima = maxima
        maxima = lowest, lowest
        for row in range(0, cluster_count + padding, _GROUP_ROWS):
            group_offset, cluster = row * loadings.shape[1], row - padding
            sum_0, sum_1 = load_broadcast(abilities, row), load_broadcast(abilities, row + 1)
            sum_2, sum_3 = load_broadcast(abilities, row + 2), load_broadcast(abilities, row + 3)
            for k in range(cluster):
                point = load(points, block_offset + k * FLOAT32_LANES)
                offset = group_offset + k * _GROUP_ROWS
                sum_0 = multiply_add(point, load_broadcast(loadings, offset), sum_0)
                sum_1 = multiply_add(point, load_broadcast(loadings, offset + 1), sum_1)
                sum_2 = multiply_add(point, load_broadcast(loadings, offset + 2), sum_2)
                sum_3 = multiply_add(point, load_broadcast(loadings, offset + 3), sum_3)
            # Cluster c loads on c dimensions, so the later rows of a group have up to 3 more terms.
            for extra in range(_GROUP_ROWS - 1):
                k = cluster + extra
                if k >= 0:
                    point = load(points, block_offset + k * FLOAT32_LANES)
                    offset = group_offset + k * _GROUP_ROWS
                    if extra < 1:
                        sum_1 = multiply_add(point, load_broadcast(loadings, offset + 1), sum_1)
                    if extra < 2:
                        sum_2 = multiply_add(point, load_broadcast(loadings, offset + 2), sum_2)
                    sum_3 = multiply_add(point, load_broadcast(loadings, offset + 3), sum_3)
            maxima = _update_maxima(sum_0, row, abilities, maxima, previous_maxima, performances, wins)
            maxima = _update_maxima(sum_1, row + 1, abilities, maxima, previous_maxima, performances, wins)
            maxima = _update_maxima(sum_2, row + 2, abilities, maxima, previous_maxima, performances, wins)
            maxima = _update_maxima(sum_3, row + 3, abilities, maxima, previous_maxima, performances, wins)


@kernel
def race_rows(
    abilities: Floats,
    corr: Floats,
    temperature: float,
    draw_table: DrawTable,
    is_validated: bool,
    shares: Floats,
    statuses: Ints,
) -> int:
    """Race each row of `abilities` (n_races, n_contributors), and fill `shares` and `statuses` (n_races,).

    `corr` has one matrix, or one per race. Return the number of races with STATUS_INDEFINITE. Their `shares`
    are a mask: 1 for the cluster representatives and 0 elsewhere.
    """
    size = abilities.shape[1]
    points, draw_counts = draw_table
    clusters = DuplicateClusters(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size))
    cluster_indices, representatives, cluster_abilities = clusters
    cluster_sizes = np.empty(size)
    upper = np.zeros((size, size + COLUMN_PADDING))
    relative_abilities = np.empty(size + _GROUP_ROWS, np.float32)
    wins = np.empty(size + _GROUP_ROWS, np.int64)
    loadings = np.empty((size // _GROUP_ROWS + 1, size, _GROUP_ROWS), np.float32)
    buffer = np.zeros((size + _GROUP_ROWS) * FLOAT32_LANES, np.float32)
    performances = buffer[-np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES // buffer.itemsize :]
    indefinite_count = 0
    for race in range(len(abilities)):
        matrix = corr[race % len(corr)]
        if not (is_validated or is_correlation(matrix, abilities[race])):
            statuses[race] = STATUS_MALFORMED
            continue
        cluster_count = cluster_duplicates(abilities[race], matrix, clusters)
        for i in range(size):
            shares[race, i] = 0.0
        if not factorize(matrix, representatives, cluster_count, upper):
            statuses[race] = STATUS_INDEFINITE
            indefinite_count += 1
            for cluster in range(cluster_count):
                shares[race, representatives[cluster]] = 1.0
            continue

        max_ability, padding = -np.inf, -cluster_count % _GROUP_ROWS
        for cluster in range(cluster_count):
            max_ability = max(max_ability, cluster_abilities[cluster])
            cluster_sizes[cluster] = 0.0
        for cluster in range(-padding, cluster_count):
            ability = (cluster_abilities[cluster] - max_ability) / temperature if cluster >= 0 else -np.inf
            relative_abilities[padding + cluster] = max(ability, _MIN_RELATIVE_ABILITY)
            wins[padding + cluster] = 0
        for k in range(cluster_count - 1):
            for row in range(padding + k + 1, padding + cluster_count):
                loadings[row // _GROUP_ROWS, k, row % _GROUP_ROWS] = upper[k, row - padding]
        block_count = draw_counts[cluster_count] // (2 * FLOAT32_LANES)
        _count_wins(relative_abilities, loadings, cluster_count, points[:block_count], performances, wins)

        # Clusters that tie in float32 both count the draw, so the total can exceed the draw count.
        total_wins = 0
        for cluster in range(cluster_count):
            total_wins += wins[padding + cluster]
        for i in range(size):
            if cluster_indices[i] >= 0:
                cluster_sizes[cluster_indices[i]] += 1
        for i in range(size):
            cluster = cluster_indices[i]
            if cluster >= 0:
                shares[race, i] = wins[padding + cluster] / total_wins / cluster_sizes[cluster]
        statuses[race] = STATUS_OK
    return indefinite_count
