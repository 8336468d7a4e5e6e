"""Orthant probabilities: that a contributor wins, by sequential conditioning, and that a tied pair leads."""

import math
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.jit import FASTMATH_FLAGS, inner_kernel, kernel
from forecomb.race._kernels.dense import RIDGE
from forecomb.race._kernels.normal import compute_float32_cdf, compute_float32_quantile
from forecomb.race._kernels.simd import (
    FLOAT32_LANES,
    Float32s,
    broadcast,
    count_true,
    load,
    multiply_add,
    select,
    store,
    sum_lanes,
)

# Numerical settings, which are not fitted to data.
# A contributor with at least this multiple of the mean share uses all points.
_FULL_BUDGET_SHARE_RATIO = 8.0
# Below that ratio, the point budget falls with this power of the share.
_BUDGET_EXPONENT = 0.7
# The point count doubles while the budget exceeds this multiple of it.
_DOUBLING_THRESHOLD = 1.4
# A contributor whose z-score against another is below this wins with a probability under 1e-7.
_MIN_Z = -5.3
# Bounds are clipped to a value that is finite in float32.
_MAX_BOUND = 1e30
# The mean of a truncated normal is computed for z-scores within this distance of 0.
_MAX_TRUNCATION_Z = 30.0
# Smaller probabilities are flushed to 0, because subnormal numbers are slow on some CPUs.
_MIN_PROBABILITY = 1e-20
# A block of tied draws is checked for an early exit after this many contributors.
_EARLY_EXIT_INTERVAL = 16
# This many blocks of points are processed together, so that their dependency chains overlap.
_CHUNK_BLOCKS = 4
CHUNK_POINTS = _CHUNK_BLOCKS * FLOAT32_LANES


class TieModel(NamedTuple):
    """The distribution of the performances of one race, for conditioning on ties."""

    noise: Float32s
    """Draws of the noise, of shape (n_blocks, n_contributors, FLOAT32_LANES)."""
    covariance: Floats
    """Shape (n_contributors, n_contributors)."""
    relative_abilities: Floats
    """Shape (n_contributors,)."""
    conditional_scales: Floats
    """The scale of the remaining noise given a tie of i and j, of the same shape as `covariance`."""


@inner_kernel(fastmath=FASTMATH_FLAGS)
def _factorize_constraints(covariance: Floats, bounds: Floats, winner: int, coefficients: Float32s) -> bool:
    """Factorize the noise differences from `winner`, tightest bound first. Return False if it cannot win.

    Row k of `coefficients` defines the upper bound of the k-th standard normal: the row's last entry, plus
    the dot product of its first k entries with the preceding normals.
    """
    competitor_count = len(bounds) - 1
    competitors = np.empty(competitor_count, np.int64)
    lower = np.empty((competitor_count + 1, competitor_count))
    variances, conditional_bounds = np.empty(competitor_count + 1), np.empty(competitor_count + 1)
    for index in range(competitor_count):
        other = competitors[index] = index + (index >= winner)
        variances[other] = (
            covariance[other, other] - 2 * covariance[other, winner] + covariance[winner, winner]
        )
        conditional_bounds[other] = bounds[other]
    for k in range(competitor_count):
        tightest_index, min_z = k, np.inf
        for index in range(k, competitor_count):
            other = competitors[index]
            z = conditional_bounds[other] / math.sqrt(max(variances[other], RIDGE))
            if z < min_z:
                tightest_index, min_z = index, z
        if k == 0 and min_z < _MIN_Z:
            return False
        pivot = competitors[tightest_index]
        competitors[tightest_index] = competitors[k]
        pivot_std = math.sqrt(max(variances[pivot], RIDGE))
        for previous in range(k):
            coefficients[k, previous] = -lower[pivot, previous] / pivot_std
        coefficients[k, competitor_count] = min(bounds[pivot] / pivot_std, _MAX_BOUND)
        # The remaining constraints are ordered with this normal fixed at its truncated mean.
        z = min(max(min_z, -_MAX_TRUNCATION_Z), _MAX_TRUNCATION_Z)
        truncated_mean = -math.exp(-z * z / 2) * math.sqrt(2 / math.pi) / math.erfc(-z / math.sqrt(2))
        for other in competitors[k + 1 :]:
            residual = covariance[other, pivot] - covariance[other, winner]
            residual += covariance[winner, winner] - covariance[pivot, winner]
            for previous in range(k):
                residual -= lower[other, previous] * lower[pivot, previous]
            lower[other, k] = residual / pivot_std
            variances[other] -= lower[other, k] ** 2
            conditional_bounds[other] -= lower[other, k] * truncated_mean
    return True


@inner_kernel
def _sum_chunk_probabilities(
    coefficients: Float32s, points: Float32s, first_block: int, normals: Float32s, probabilities: Float32s
) -> float:
    """Sum the probability of satisfying every bound over the chunk of `points` from `first_block`.

    `normals` (n_contributors, CHUNK_POINTS) and `probabilities` (CHUNK_POINTS,) are scratch arrays.
    """
    constraint_count = len(coefficients) - 1
    for block in range(_CHUNK_BLOCKS):
        store(probabilities, block * FLOAT32_LANES, broadcast(np.float32(1)))
    for k in range(constraint_count):
        bound_0 = bound_1 = bound_2 = bound_3 = broadcast(coefficients[k, constraint_count])
        for previous in range(k):
            offset, coefficient = previous * CHUNK_POINTS, coefficients[k, previous]
            bound_0 = multiply_add(load(normals, offset), coefficient, bound_0)
            bound_1 = multiply_add(load(normals, offset + FLOAT32_LANES), coefficient, bound_1)
            bound_2 = multiply_add(load(normals, offset + 2 * FLOAT32_LANES), coefficient, bound_2)
            bound_3 = multiply_add(load(normals, offset + 3 * FLOAT32_LANES), coefficient, bound_3)
        cdfs = (
            compute_float32_cdf(bound_0),
            compute_float32_cdf(bound_1),
            compute_float32_cdf(bound_2),
            compute_float32_cdf(bound_3),
        )
        for block, cdf in enumerate(cdfs):
            product = load(probabilities, block * FLOAT32_LANES) * cdf
            store(probabilities, block * FLOAT32_LANES, select(product > _MIN_PROBABILITY, product, 0.0))
            if k < constraint_count - 1:
                uniform = load(points, ((first_block + block) * points.shape[1] + k) * FLOAT32_LANES)
                store(
                    normals, k * CHUNK_POINTS + block * FLOAT32_LANES, compute_float32_quantile(uniform * cdf)
                )
    lane_sums = broadcast(np.float32(0))
    for block in range(_CHUNK_BLOCKS):
        lane_sums = lane_sums + load(probabilities, block * FLOAT32_LANES)
    return sum_lanes(lane_sums)


@kernel
def integrate_orthants(
    abilities: Floats,
    temperature: float,
    loadings: Floats,
    points: Float32s,
    wins: Floats,
    start: int,
    stop: int,
) -> None:
    """Write the win probabilities of contributors `start` to `stop` to `wins`.

    `loadings` (n_contributors, n_contributors − 1) is strictly lower triangular, and `points` holds blocks
    of uniform draws.
    """
    size = len(abilities)
    covariance = np.zeros((size, size))
    for i in range(size):
        for j in range(i + 1):
            for k in range(j):
                covariance[i, j] += loadings[i, k] * loadings[j, k]
            covariance[j, i] = covariance[i, j]
    bounds, coefficients = np.empty(size), np.empty((size, size), np.float32)
    normals, probabilities = np.empty((size, CHUNK_POINTS), np.float32), np.empty(CHUNK_POINTS, np.float32)
    for winner in range(start, stop):
        for other in range(size):
            bounds[other] = min((abilities[winner] - abilities[other]) / temperature, _MAX_BOUND)
        if not _factorize_constraints(covariance, bounds, winner, coefficients):
            continue
        probability_sum, block_count, target_count = 0.0, 0, _CHUNK_BLOCKS
        while block_count < target_count:
            probability_sum += _sum_chunk_probabilities(
                coefficients, points, block_count, normals, probabilities
            )
            block_count += _CHUNK_BLOCKS
            wins[winner] = probability_sum / (block_count * FLOAT32_LANES)
            block_budget = len(points) * (wins[winner] * size / _FULL_BUDGET_SHARE_RATIO) ** _BUDGET_EXPONENT
            # Sobol points are balanced only at powers of 2.
            if block_count == target_count < len(points) and _DOUBLING_THRESHOLD * block_count < block_budget:
                target_count *= 2


@kernel
def scale_by_lead_probability(model: TieModel, rates: Floats, start: int, stop: int) -> None:
    """Multiply the tie density `rates[i, j]` by P(no other contributor is ahead | i ties with j).

    This updates the rows i from `start` to `stop`, for j < i.
    """
    noise, covariance, abilities, conditional_scales = model
    size = len(abilities)
    slopes, margins = np.empty(size, np.float32), np.empty(size, np.float32)
    for i in range(start, stop):
        for j in range(i):
            if rates[i, j] == 0:
                continue
            variance = covariance[i, i] + covariance[j, j] - 2 * covariance[i, j]
            for k in range(size):
                # The regression slope of ηₖ − ηᵢ on ηⱼ − ηᵢ.
                slope = (covariance[k, j] - covariance[k, i] - covariance[i, j] + covariance[i, i]) / variance
                margin = slope * (abilities[j] - abilities[i]) - (abilities[k] - abilities[i])
                slopes[k] = -slope
                margins[k] = margin / conditional_scales[i, j]
            margins[i] = margins[j] = np.inf
            lead_counts = broadcast(np.float32(0))
            for block in range(len(noise)):
                offset = block * size * FLOAT32_LANES
                reference = load(noise, offset + i * FLOAT32_LANES)
                pair_difference = load(noise, offset + j * FLOAT32_LANES) - reference
                is_leading = broadcast(np.float32(1))
                for k in range(size):
                    difference = load(noise, offset + k * FLOAT32_LANES) - reference
                    residual = multiply_add(pair_difference, slopes[k], difference)
                    is_leading = select(residual > margins[k], 0, is_leading)
                    is_checkpoint = k % _EARLY_EXIT_INTERVAL == _EARLY_EXIT_INTERVAL - 1
                    if is_checkpoint and count_true(is_leading == 0) == FLOAT32_LANES:
                        break
                lead_counts = lead_counts + is_leading
            rates[i, j] *= sum_lanes(lead_counts) / (len(noise) * FLOAT32_LANES)
