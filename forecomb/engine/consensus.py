"""The consensus of one row's forecasts: a median that counts near duplicates once."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.jit import inner_kernel

# Two models are near duplicates if their forecasts differ by at most this fraction of their mean absolute
# error, and their mean absolute errors by a quarter of that. Chosen on simulated pools.
_DUPLICATE_TOLERANCE = 0.2


class SortBuffers(NamedTuple):
    """Reusable arrays of shape (n_models,)."""

    values: Floats
    models: Ints


@inner_kernel
def allocate_sort_buffers(model_count: int) -> SortBuffers:
    return SortBuffers(np.empty(model_count), np.empty(model_count, np.int64))


@inner_kernel(forceinline=True)
def _are_duplicates(forecasts: Floats, model_errors: Floats, first: int, second: int) -> bool:
    """Return whether two models agree both in this row's `forecasts` and in their past `model_errors`."""
    tolerance = _DUPLICATE_TOLERANCE * model_errors[first]
    return (
        abs(forecasts[first] - forecasts[second]) <= tolerance
        and 4 * abs(model_errors[first] - model_errors[second]) <= tolerance
    )


@inner_kernel
def find_consensus(
    forecasts: Floats, model_errors: Floats, last_actual: float, buffers: SortBuffers
) -> tuple[float, int]:
    """Return the median of the distinct finite `forecasts` (n_models,), and their number.

    Of two middle values, the median is the one closer to `last_actual`. Without any forecast it is NaN. The
    distinct forecasts are left at the start of `buffers.values`, in ascending order.
    """
    values, models = buffers
    count = 0
    for model, value in enumerate(forecasts):
        if np.isfinite(value):
            values[count], models[count] = value, model
            count += 1
    if not count:
        return np.nan, 0
    sort_buffers(buffers, count)
    distinct_count = 1
    for index in range(1, count):
        if not _are_duplicates(forecasts, model_errors, models[index], models[index - 1]):
            values[distinct_count] = values[index]
            distinct_count += 1
    lower, upper = values[(distinct_count - 1) // 2], values[distinct_count // 2]
    return lower if abs(lower - last_actual) <= abs(upper - last_actual) else upper, distinct_count


@inner_kernel
def has_agreeing_model(forecasts: Floats, model_errors: Floats, model: int, max_distance: float) -> bool:
    """Return whether an independent model's forecast is within `max_distance` of that of `model`.

    An identical value is a shared placeholder, and a near duplicate is the same model, so neither counts.
    """
    for other, value in enumerate(forecasts):
        is_close = 0 < abs(value - forecasts[model]) < max_distance
        if is_close and not _are_duplicates(forecasts, model_errors, model, other):
            return True
    return False


@inner_kernel
def sort_buffers(buffers: SortBuffers, count: int) -> None:
    """Shell sort the first `count` entries by value. Numba's sort allocates, which is slow on short rows."""
    values, models = buffers
    gap = count // 9 + 1
    while gap:
        for unsorted_index in range(gap, count):
            value, model, index = values[unsorted_index], models[unsorted_index], unsorted_index
            while index >= gap and values[index - gap] > value:
                values[index], models[index] = values[index - gap], models[index - gap]
                index -= gap
            values[index], models[index] = value, model
        gap = (gap + 1) // 3
