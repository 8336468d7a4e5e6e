"""Sum each model's deviations from the consensus over batches of rows.

A forecast deviates from its row's consensus by a difference, in units of the consensus' recent error in that
series, and by a log ratio. The four statistics are both deviations and their absolute values.
"""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.engine.consensus import SortBuffers, allocate_sort_buffers, find_consensus, has_agreeing_model
from forecomb.jit import inner_kernel, kernel

# Chosen on simulated faults in the real pools.
# A deviation of this many mean errors is a jump.
_JUMP_ERRORS = 3.0
# A jump is plausible if the last actual or an independent model is within this fraction of it.
_AGREEMENT_FRACTION = 0.3
# Running means turn exponential after this many rows of a series, or this many batches.
WINDOW = 32

DIFFERENCE, ABSOLUTE_DIFFERENCE, LOG_RATIO, ABSOLUTE_LOG_RATIO = range(4)
STATISTIC_COUNT = 4


class BatchedRows(NamedTuple):
    offsets: Ints
    order: Ints
    """The rows of each series by ascending `period`."""
    period: Ints
    """The `ds` of a history's row, and the cutoff of a row to test."""
    cutoff: Ints
    forecasts: Floats
    batch_index: Ints


class BatchSums(NamedTuple):
    """Sums over the rows of each batch. The first two axes are (n_batches, n_models)."""

    row_counts: Floats
    deviations: Floats
    """The last axis is the statistic. Differences are transformed by asinh, which makes their mean robust."""
    largest_deviations: Floats
    """The terms of the row with the largest absolute difference."""
    support: Floats
    """Positive if the evidence favors the model: in the history, if it was closer to the actuals than the
    consensus; in the rows to test, if most of its deviations are plausible."""


class _SeriesState(NamedTuple):
    mean_error: float
    last_error: float
    """Both are errors of the consensus."""
    last_actual: float


@kernel
def sum_deviations(
    past: BatchedRows, y: Floats, tested: BatchedRows, past_sums: BatchSums, tested_sums: BatchSums
) -> None:
    """Walk through each series' history, and add each row to test with the statistics at its cutoff."""
    model_count = len(past.forecasts)
    buffers = allocate_sort_buffers(model_count)
    forecasts, model_errors = np.empty(model_count), np.empty(model_count)
    past_support, tested_support = past_sums.support, tested_sums.support
    for series in range(len(past.offsets) - 1):
        past_row, row_count, mean_error, last_error, last_actual = past.offsets[series], 0, 0.0, 0.0, 0.0
        for model in range(model_count):
            model_errors[model] = 0.0
        for position in range(tested.offsets[series], tested.offsets[series + 1]):
            row = tested.order[position]
            while past_row < past.offsets[series + 1] and past.period[past_row] <= tested.period[row]:
                # As in a row to test, the consensus may use only the actuals up to the cutoff.
                cutoff_row = _find_cutoff_row(past, past.offsets[series], past_row)
                cutoff_actual = y[cutoff_row] if cutoff_row >= past.offsets[series] else last_actual
                consensus, dispersion, _ = _read_row(
                    past.forecasts, past_row, model_errors, cutoff_actual, forecasts, buffers
                )
                batch, last_actual = past.batch_index[past_row], y[past_row]
                past_row += 1
                if np.isnan(consensus):
                    continue
                row_count, last_error = row_count + 1, last_actual - consensus
                rate = 1 / min(row_count, WINDOW)
                mean_error += rate * (abs(last_error) - mean_error)
                scale = max(mean_error, dispersion)
                _add_deviations(forecasts, consensus, scale, batch, past_sums)
                for model, value in enumerate(forecasts):
                    if np.isfinite(value):
                        error = abs(last_actual - value)
                        model_errors[model] += rate * (error - model_errors[model])
                        if scale > 0:
                            gain = (abs(last_error) - error) / scale
                            past_support[batch, model] += min(max(gain, -_JUMP_ERRORS), _JUMP_ERRORS)
            consensus, dispersion, distinct_count = _read_row(
                tested.forecasts, row, model_errors, last_actual, forecasts, buffers
            )
            if mean_error > 0:
                batch, state = tested.batch_index[row], _SeriesState(mean_error, last_error, last_actual)
                _add_deviations(forecasts, consensus, max(mean_error, dispersion), batch, tested_sums)
                for model, value in enumerate(forecasts):
                    if np.isfinite(value):
                        is_plausible = _is_plausible(
                            forecasts, model_errors, model, consensus, distinct_count, state
                        )
                        tested_support[batch, model] += 1 if is_plausible else -1


@inner_kernel
def _find_cutoff_row(past: BatchedRows, first_row: int, row: int) -> int:
    """Return the last row from `first_row` whose period is at most the cutoff of `row`, or `first_row` - 1.

    Loading a cached kernel that calls `np.searchsorted` would import SciPy.
    """
    low, high = first_row - 1, row
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if past.period[middle] <= past.cutoff[row] else (low, middle)
    return low


@inner_kernel(forceinline=True)
def _is_plausible(
    forecasts: Floats,
    model_errors: Floats,
    model: int,
    consensus: float,
    distinct_count: int,
    state: _SeriesState,
) -> bool:
    """Return whether other evidence supports the deviation of `model` from the consensus."""
    mean_error, last_error, last_actual = state
    value = forecasts[model]
    distance = abs(value - consensus)
    # Of two models, only the last actual can tell which one is broken.
    if distinct_count < 3 and abs(value - last_actual) < _JUMP_ERRORS * (
        abs(consensus - last_actual) + mean_error
    ):
        return True
    max_distance = _AGREEMENT_FRACTION * distance
    return distance > _JUMP_ERRORS * mean_error and (
        abs(value - last_actual) < max_distance
        # After a level shift, a model that adapts first deviates by the consensus' last error.
        or abs(value - consensus - last_error) < max_distance
        or has_agreeing_model(forecasts, model_errors, model, max_distance)
    )


@inner_kernel
def _read_row(
    all_forecasts: Floats,
    row: int,
    model_errors: Floats,
    last_actual: float,
    forecasts: Floats,
    buffers: SortBuffers,
) -> tuple[float, float, int]:
    """Copy a row to `forecasts`. Return its consensus, quartile deviation and number of distinct models."""
    for model in range(len(forecasts)):
        forecasts[model] = all_forecasts[model, row]
    consensus, count = find_consensus(forecasts, model_errors, last_actual, buffers)
    quartile = count // 4
    dispersion = (buffers.values[count - 1 - quartile] - buffers.values[quartile]) / 2 if quartile else 0.0
    return consensus, dispersion, count


@inner_kernel
def _add_deviations(forecasts: Floats, consensus: float, scale: float, batch: int, sums: BatchSums) -> None:
    """Add one row of `forecasts` (n_models,) to `batch`, unless `scale` is 0."""
    row_counts, deviations, largest_deviations, _ = sums
    log_consensus = _compute_asinh(consensus / scale)
    for model, value in enumerate(forecasts):
        if scale > 0 and np.isfinite(value):
            difference = _compute_asinh((value - consensus) / scale)
            log_ratio = _compute_asinh(value / scale) - log_consensus
            terms = difference, abs(difference), log_ratio, abs(log_ratio)
            is_largest = abs(difference) > largest_deviations[batch, model, ABSOLUTE_DIFFERENCE]
            row_counts[batch, model] += 1
            for statistic in range(STATISTIC_COUNT):
                deviations[batch, model, statistic] += terms[statistic]
                if is_largest:
                    largest_deviations[batch, model, statistic] = terms[statistic]


@inner_kernel(forceinline=True)
def _compute_asinh(value: float) -> float:
    """Return a logarithm that is linear near 0. It is several times faster than `np.arcsinh`."""
    magnitude = min(abs(value), 1e100)
    return np.copysign(np.log(magnitude + np.sqrt(magnitude * magnitude + 1)), value)
