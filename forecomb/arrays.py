"""Array type aliases, and index arithmetic for ragged arrays.

A ragged array is a flat array of rows with `offsets` (n_segments + 1,). Segment i is the slice
`offsets[i]:offsets[i + 1]`.
"""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]

BATCH_CELLS = 400_000
"""The target number of array elements per batch, which keeps temporary arrays in the CPU cache."""


def compute_offsets(lengths: Ints) -> Ints:
    """Return the offsets (n_segments + 1,) of consecutive segments with `lengths` (n_segments,)."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def compute_segment_indices(offsets: Ints) -> Ints:
    """Return the segment index (n_rows,) of each row."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate `range(start, start + length)` for each pair of `starts` and `lengths`."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def sum_segments(values: NDArray, offsets: Ints) -> NDArray:
    """Sum `values` (..., n_rows) by segment to (..., n_segments). An empty segment sums to 0."""
    dtype = np.result_type(values.dtype, np.int64)
    sums = np.zeros((*values.shape[:-1], len(offsets) - 1), dtype)
    is_nonempty = np.diff(offsets) > 0
    if is_nonempty.any():
        sums[..., is_nonempty] = np.add.reduceat(values, offsets[:-1][is_nonempty], axis=-1, dtype=dtype)
    return sums


def compute_segment_maxima(values: NDArray, offsets: Ints, empty: float) -> NDArray:
    """Return the maximum of `values` (n_rows,) in each segment, or `empty` for an empty segment."""
    maxima = np.full(len(offsets) - 1, empty, values.dtype)
    is_nonempty = offsets[1:] > offsets[:-1]
    if len(values):
        maxima[is_nonempty] = np.maximum.reduceat(values, offsets[:-1][is_nonempty])
    return maxima


def mask_run_starts(*keys: NDArray) -> Bools:
    """Return a mask (n_rows,) of the first row and of each row where a key differs from the previous row."""
    is_start = np.zeros(len(keys[0]), np.bool_)
    is_start[:1] = True
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return is_start


def find_last_period_rows(offsets: Ints, ds: Ints, count: int) -> Ints:
    """Return the row indices of the last `count` distinct values of `ds` (n_rows,) in each segment."""
    segment_index = compute_segment_indices(offsets)
    is_period_start = mask_run_starts(segment_index, ds)
    period_number = np.cumsum(is_period_start)
    last_period_number = np.cumsum(sum_segments(is_period_start, offsets))
    return np.flatnonzero(last_period_number[segment_index] - period_number < count)


def split_into_batches(costs: NDArray, budget: float) -> list[tuple[int, int]]:
    """Split items into consecutive nonempty `(start, stop)` ranges whose `costs` sum to about `budget`."""
    item_count = len(costs)
    if item_count == 0:
        return []
    cumulative_costs = np.cumsum(costs)
    if cumulative_costs[-1] <= budget:
        return [(0, item_count)]
    batch_index = (cumulative_costs - costs) // budget
    starts = np.flatnonzero(mask_run_starts(batch_index)).tolist()
    return list(zip(starts, [*starts[1:], item_count], strict=True))


def interleave_segments(first_offsets: Ints, second_offsets: Ints) -> tuple[Ints, Ints]:
    """Append each segment of a second ragged array to the same segment of a first one.

    Return the offsets of the result, and its row indices into the concatenation of the two arrays.
    """
    starts = np.column_stack([first_offsets[:-1], second_offsets[:-1] + first_offsets[-1]]).ravel()
    lengths = np.column_stack([np.diff(first_offsets), np.diff(second_offsets)]).ravel()
    return first_offsets + second_offsets, concatenate_ranges(starts, lengths)


def pad_with_zeros(values: NDArray, *min_sizes: int) -> NDArray:
    """Copy `values`, appending zeros along each leading axis that is shorter than its `min_sizes` entry."""
    leading_shape = map(max, min_sizes, values.shape, strict=False)
    result = np.zeros((*leading_shape, *values.shape[len(min_sizes) :]), values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result
