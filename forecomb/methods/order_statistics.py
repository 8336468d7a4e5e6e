"""Medians and trimmed-mean weights over the models, for many rows at once.

A sorting network makes the same comparisons in every row, so it vectorizes over a block of rows. A model that
has no value in a block is not sorted there.
"""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.jit import inner_kernel, kernel

# The number of rows that are sorted together.
_BLOCK_SIZE = 64


class _Block(NamedTuple):
    """Scratch arrays for sorting up to `_BLOCK_SIZE` rows."""

    values: Floats
    """Shape (n_models, _BLOCK_SIZE): the values of `models`, with infinity for NaN so that it sorts last."""
    value_counts: Ints
    """Shape (_BLOCK_SIZE,): the number of values in each row that are not NaN."""
    models: Ints
    """Shape (n_models,): the indices of the models that have a value in the block."""


def compute_model_medians(values: Floats) -> Floats:
    """Return the medians (n_rows,) of `values` (n_rows, n_models), ignoring NaN. An empty row gives 0."""
    medians = compute_row_medians(np.ascontiguousarray(values.T), 0, len(values))
    return np.where(np.isnan(medians), 0, medians)


@kernel
def compute_row_medians(values: Floats, start: int, stop: int) -> Floats:
    """Return the medians of rows `start:stop` of `values` (n_models, n_rows), ignoring NaN.

    An empty row gives NaN.
    """
    medians, block = np.empty(stop - start), _allocate_block(len(values))
    sorted_values, value_counts, _ = block
    for first_row in range(start, stop, _BLOCK_SIZE):
        row_count = min(_BLOCK_SIZE, stop - first_row)
        model_count = _load_block(values, first_row, row_count, block)
        _sort_block(sorted_values, None, model_count)
        for row in range(row_count):
            count = value_counts[row]
            lower, upper = sorted_values[max(count - 1, 0) // 2, row], sorted_values[count // 2, row]
            medians[first_row - start + row] = lower / 2 + upper / 2 if count else np.nan
    return medians


@kernel
def trim_weights_in_place(values: Floats, weights: Floats, trim_fractions: Floats) -> None:
    """Overwrite `weights` with the normalized weights of each row's weighted trimmed mean.

    `values` and `weights` have the shape (n_models, n_rows), and `weights` must be 0 where `values` is NaN.
    `trim_fractions` (n_rows,) is the fraction of a row's weight that is removed from each tail. Tied values
    lose the same fraction of their weights.
    """
    block, sorted_weights = _allocate_block(len(values)), np.zeros((len(values), _BLOCK_SIZE))
    sorted_values, value_counts, models = block
    for first_row in range(0, len(trim_fractions), _BLOCK_SIZE):
        row_count = min(_BLOCK_SIZE, len(trim_fractions) - first_row)
        model_count = _load_block(values, first_row, row_count, block)
        for index in range(model_count):
            for row in range(row_count):
                sorted_weights[index, row] = weights[models[index], first_row + row]
        _sort_block(sorted_values, sorted_weights, model_count)
        for row in range(row_count):
            count, weight_sum = value_counts[row], 0.0
            for rank in range(count):
                weight_sum += sorted_weights[rank, row]
            tail_weight = trim_fractions[first_row + row] * weight_sum
            bounds = tail_weight, weight_sum - tail_weight
            lower, lower_fraction = _find_boundary(sorted_values, sorted_weights, row, (0, count, 1), bounds)
            upper, upper_fraction = _find_boundary(
                sorted_values, sorted_weights, row, (count - 1, -1, -1), bounds
            )
            normalizer = 1 / (weight_sum - 2 * tail_weight) if weight_sum else 0.0
            for index in range(model_count):
                value = values[models[index], first_row + row]
                retained = 1.0 if (lower < value) & (value < upper) else 0.0
                retained = upper_fraction if value == upper else retained
                retained = lower_fraction if value == lower else retained
                weights[models[index], first_row + row] *= retained * normalizer


@kernel(inline="always")
def _find_boundary(
    sorted_values: Floats,
    sorted_weights: Floats,
    row: int,
    rank_range: tuple[int, int, int],
    retained_interval: tuple[float, float],
) -> tuple[float, float]:
    """Return the first value at which the cumulative weight over `rank_range` enters `retained_interval`.

    The second result is the fraction of that value's weight within the interval. `rank_range` is
    (start, stop, step).
    """
    start, stop, step = rank_range
    min_weight, max_weight = retained_interval
    preceding_weight = cumulative_weight = 0.0
    for rank in range(start, stop, step):
        cumulative_weight += sorted_weights[rank, row]
        if rank + step == stop or sorted_values[rank + step, row] != sorted_values[rank, row]:
            if cumulative_weight > min_weight:
                retained_weight = min(cumulative_weight, max_weight) - min_weight
                return sorted_values[rank, row], retained_weight / (cumulative_weight - preceding_weight)
            preceding_weight = cumulative_weight
    return np.nan, 0.0


@inner_kernel
def _allocate_block(n_models: int) -> _Block:
    values = np.zeros((n_models, _BLOCK_SIZE))
    return _Block(values, np.empty(_BLOCK_SIZE, np.int64), np.empty(n_models, np.int64))


@inner_kernel
def _load_block(values: Floats, first_row: int, row_count: int, block: _Block) -> int:
    """Copy `row_count` rows of `values` to `block`, and return the number of models that have a value."""
    block_values, value_counts, models = block
    model_count = 0
    for row in range(_BLOCK_SIZE):
        value_counts[row] = 0
    for model in range(len(values)):
        model_values, present_count = values[model, first_row:], 0
        for row in range(row_count):
            is_present = not np.isnan(model_values[row])
            block_values[model_count, row] = model_values[row] if is_present else np.inf
            value_counts[row] += is_present
            present_count += is_present
        models[model_count] = model
        model_count += present_count > 0
    return model_count


@inner_kernel
def _sort_block(keys: Floats, payload: Floats | None, count: int) -> None:
    """Sort `keys[:count]` (count, _BLOCK_SIZE) along axis 0, and permute `payload` in the same way.

    This is Batcher's merge exchange, in the notation of Knuth's Algorithm 5.2.2 M.
    """
    highest_bit = 1
    while 2 * highest_bit < count:
        highest_bit *= 2
    p = highest_bit
    while p:
        q, r, d = highest_bit, 0, p
        while d:
            for i in range(count - d):
                if i & p == r:
                    _compare_and_swap(keys, payload, i, i + d)
            d, q, r = q - p, q // 2, p
        p //= 2


@kernel(inline="always")
def _compare_and_swap(keys: Floats, payload: Floats | None, low: int, high: int) -> None:
    """Swap the entries `low` and `high` in each row of the block where `keys[high] < keys[low]`."""
    if payload is not None:
        for row in range(_BLOCK_SIZE):
            is_swapped = keys[high, row] < keys[low, row]
            first, second = payload[low, row], payload[high, row]
            payload[low, row] = second if is_swapped else first
            payload[high, row] = first if is_swapped else second
    for row in range(_BLOCK_SIZE):
        first, second = keys[low, row], keys[high, row]
        keys[low, row] = second if second < first else first
        keys[high, row] = first if second < first else second
