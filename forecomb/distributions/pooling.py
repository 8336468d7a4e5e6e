"""Pooling rules, which turn the models' distributions and weights into one distribution.

Each takes `weights` (n_rows, n_models) that sum to 1 in each row, and returns quantiles (n_levels, n_rows).
"""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import BATCH_CELLS, Floats, Ints
from forecomb.distributions.model_quantiles import ModelQuantiles
from forecomb.jit import kernel
from forecomb.threads import run_in_chunks

# The probability beyond a model's outermost quantile is uniform over this fraction of the adjacent gap.
# Chosen on the FluSight 2023-25 and US COVID-19 2024-26 hubs.
_TAIL_WIDTH_FRACTION = 0.6

# The relative tolerance of ties between quantiles, and between a cumulative weight and 0.5.
_TIE_TOLERANCE = 1e-9


class _MixtureKnots(NamedTuple):
    """The breakpoints of piecewise-linear distribution functions. Shapes are (n_rows, n_knots)."""

    values: Floats
    density_changes: Floats
    point_masses: Floats


def pool_by_mean(models: ModelQuantiles, weights: Floats) -> Floats:
    """Return the weighted mean of the quantiles at each level (Vincentization)."""
    means = np.zeros((len(weights), len(models.levels)))
    _add_weighted_quantiles(models.quantiles, np.ascontiguousarray(weights), means)
    return means.T


def pool_by_median(models: ModelQuantiles, weights: Floats) -> Floats:
    """Return the weighted median of the quantiles at each level."""
    medians = np.full((len(weights), len(models.levels)), np.nan)

    def fill_batch(start: int, stop: int) -> None:
        _fill_weighted_medians(models.quantiles[start:stop], weights[start:stop], medians[start:stop])

    run_in_chunks(fill_batch, len(weights), min_chunk_size=1000)
    return medians.T


def pool_by_mixture(models: ModelQuantiles, weights: Floats) -> Floats:
    """Return the quantiles of the linear pool `F = sum(w_m * F_m)`, with each `F_m` piecewise linear."""
    if len(models.levels) == 1:
        return pool_by_median(models, weights)
    pooled = np.full((len(weights), len(models.levels)), np.nan)
    levels = np.array(models.levels)
    max_knot_count = models.quantiles.shape[1] * (len(levels) + 2)
    batch_size = max(BATCH_CELLS // 4 // max_knot_count, 1)

    def fill_range(start: int, stop: int) -> None:
        knots = _MixtureKnots(*np.empty((3, batch_size, max_knot_count)))
        for first_row in range(start, stop, batch_size):
            batch = slice(first_row, min(first_row + batch_size, stop))
            knot_count = _fill_knots(models.quantiles[batch], weights[batch], levels, knots)
            # NumPy's vectorized sort is several times faster than Numba's.
            knot_order = np.argsort(knots.values[: batch.stop - first_row, :knot_count], axis=1)
            _invert_mixture(knots, knot_order, levels, pooled[batch])

    run_in_chunks(fill_range, len(weights), min_chunk_size=4 * batch_size)
    return pooled.T


@kernel
def _add_weighted_quantiles(quantiles: Floats, weights: Floats, sums: Floats) -> None:
    for row in range(len(quantiles)):
        for model in range(quantiles.shape[1]):
            weight = weights[row, model]
            if weight != 0:
                for level in range(quantiles.shape[2]):
                    sums[row, level] += weight * quantiles[row, model, level]


@kernel
def _fill_weighted_medians(quantiles: Floats, weights: Floats, medians: Floats) -> None:
    values = np.empty(quantiles.shape[1])
    for row in range(len(quantiles)):
        # The order of the models changes little between levels, which suits an insertion sort.
        order = np.flatnonzero(weights[row] > 0)
        for level in range(quantiles.shape[2] if len(order) else 0):
            for unsorted_index in range(len(order)):
                model, index = order[unsorted_index], unsorted_index
                value = quantiles[row, model, level]
                while index and values[index - 1] > value:
                    order[index], values[index] = order[index - 1], values[index - 1]
                    index -= 1
                order[index], values[index] = model, value
            lower, cumulative_weight = 0, weights[row, order[0]]
            while cumulative_weight < 0.5 - _TIE_TOLERANCE:
                lower += 1
                cumulative_weight += weights[row, order[lower]]
            upper = lower + (cumulative_weight < 0.5 + _TIE_TOLERANCE)
            medians[row, level] = (values[lower] + values[upper]) / 2


@kernel
def _fill_knots(quantiles: Floats, weights: Floats, levels: Floats, knots: _MixtureKnots) -> int:
    """Fill the unsorted `knots` of each row's mixture, padded with infinity. Return the largest count."""
    knot_values, density_changes, point_masses = knots
    level_count, max_knot_count = len(levels), 0
    for row in range(len(quantiles)):
        knot, max_width = 0, 0.0
        for model in range(quantiles.shape[1]):
            if weights[row, model] > 0:
                max_width = max(max_width, quantiles[row, model, -1] - quantiles[row, model, 0])
        for model in range(quantiles.shape[1]):
            weight, values = weights[row, model], quantiles[row, model]
            if weight > 0:
                start = values[0] - _TAIL_WIDTH_FRACTION * (values[1] - values[0])
                support_end = values[-1] + _TAIL_WIDTH_FRACTION * (values[-1] - values[-2])
                previous_level = previous_density = 0.0
                for index in range(level_count + 1):
                    end, level = (values[index], levels[index]) if index < level_count else (support_end, 1.0)
                    probability = weight * (level - previous_level)
                    is_point_mass = end - start <= _TIE_TOLERANCE * max_width
                    density = 0.0 if is_point_mass else probability / (end - start)
                    knot_values[row, knot], density_changes[row, knot] = start, density - previous_density
                    point_masses[row, knot] = probability if is_point_mass else 0.0
                    start, previous_level, previous_density = end, level, density
                    knot += 1
                knot_values[row, knot], density_changes[row, knot] = support_end, -previous_density
                point_masses[row, knot] = 0.0
                knot += 1
        max_knot_count = max(max_knot_count, knot)
        for index in range(knot, knot_values.shape[1]):
            knot_values[row, index] = np.inf
    return max_knot_count


@kernel
def _invert_mixture(knots: _MixtureKnots, knot_order: Ints, levels: Floats, pooled: Floats) -> None:
    """Fill `pooled` (n_rows, n_levels) by integrating each row's density over its sorted knots."""
    knot_values, density_changes, point_masses = knots
    for row in range(len(pooled)):
        level, cumulative, density, previous_value = 0, 0.0, 0.0, np.nan
        for knot in knot_order[row]:
            value = knot_values[row, knot]
            if value == np.inf:
                break
            increment = density * (value - previous_value) if density > 0 else 0.0
            next_cumulative = cumulative + increment + point_masses[row, knot]
            while level < len(levels) and next_cumulative >= levels[level] - 1e-12:
                remainder = levels[level] - cumulative
                pooled[row, level] = (
                    previous_value + remainder / density if 0 < remainder < increment else value
                )
                level += 1
            cumulative, previous_value = next_cumulative, value
            density += density_changes[row, knot]
        for remaining_level in range(level, len(levels)):
            pooled[row, remaining_level] = previous_value
