"""Test each model's deviations at an origin against the bounds that its earlier batches have set."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Ints, concatenate_ranges, sum_segments
from forecomb.data.panel import Panel
from forecomb.engine.broken_models.deviations import (
    LOG_RATIO,
    STATISTIC_COUNT,
    WINDOW,
    BatchedRows,
    BatchSums,
    sum_deviations,
)
from forecomb.engine.groups import compute_sampling_priorities
from forecomb.engine.timeline import Timeline, argsort_by_cutoff
from forecomb.jit import inner_kernel, kernel

# Chosen on simulated faults in the real pools.
# The bounds are this many mean absolute deviations from a statistic's running mean,
_BOUND_DEVIATIONS = 7.0
# times (1 + this / the number of batches),
_PRIOR_BATCH_COUNT = 3
# but at least these, for the four statistics, since a smaller shift does little harm,
_MIN_BOUNDS = (0.5, 0.5, 0.15, 0.15)
# times (1 + 2 / the number of batches + this / the number of rows),
_FEW_ROWS_FACTOR = 4.0
# and at least this multiple of the largest shift with which the model has beaten the consensus.
_VINDICATED_SHIFT_FACTOR = 2.0
_MIN_BATCH_COUNT = 3

# Cost limits: the number of series that the test uses, and that number times the number of models.
_MAX_SERIES_COUNT = 256
_MIN_SERIES_COUNT = 32
_MAX_SERIES_TIMES_MODELS = 4096
# The forecasts read from before the first tested origin, and the rows per series that are always read.
_MAX_EARLIER_CELLS = 100_000
_MIN_EARLIER_ROWS = 400


@dataclass(frozen=True)
class BrokenModels:
    origins: Ints
    """Ascending, on the history's timeline."""
    is_broken: Bools
    """Shape (n_models, n_origins)."""

    def build_mask(self, rows: Panel, origins: Ints) -> Bools:
        """Return the forecasts (n_models, n_rows) to exclude. A row with only broken models keeps them."""
        index = np.searchsorted(self.origins, origins).clip(max=len(self.origins) - 1)
        is_present = ~np.isnan(rows.forecasts)
        mask = self.is_broken[:, index] & (self.origins[index] == origins) & is_present
        return mask & (mask != is_present).any(axis=0)


class _Bounds(NamedTuple):
    """The running statistics of one model's past batches, for one of the four statistics."""

    batch_count: int
    mean: float
    deviation: float
    mean_row_count: float
    vindicated_shift: float


def select_test_series(rows: Panel) -> Ints:
    """Return the ascending indices of the series with `rows` that the test uses."""
    limit = np.clip(_MAX_SERIES_TIMES_MODELS // len(rows.models), _MIN_SERIES_COUNT, _MAX_SERIES_COUNT)
    series = np.flatnonzero(rows.lengths)
    if len(series) <= limit:
        return series
    return np.sort(series[np.argpartition(compute_sampling_priorities(rows, series), limit)[:limit]])


def find_broken_models(history: Panel, rows: Panel, timeline: Timeline) -> BrokenModels:
    """Test the models at each origin of `rows` against the part of `history` that was available then.

    The panels have the same series, on `timeline`. A batch of the history is the rows whose actuals became
    available between two consecutive origins.
    """
    origins = timeline.get_origins(rows)
    history = _drop_old_rows(history, timeline, int(origins.min(initial=timeline.now)))
    times = np.union1d(timeline.get_origins(history), origins)
    past_batches = np.searchsorted(times, timeline.get_availability_times(history))
    past = BatchedRows(
        history.offsets,
        np.arange(history.n_rows),
        history.ds,
        history.cutoff,
        np.ascontiguousarray(history.forecasts),
        past_batches,
    )
    tested_origins, tested_batches = np.unique(origins, return_inverse=True)
    tested = BatchedRows(
        rows.offsets,
        argsort_by_cutoff(rows),
        rows.cutoff,
        rows.cutoff,
        np.ascontiguousarray(rows.forecasts),
        tested_batches,
    )
    past_sums, tested_sums = (
        BatchSums(
            np.zeros(shape),
            np.zeros((*shape, STATISTIC_COUNT)),
            np.zeros((*shape, STATISTIC_COUNT)),
            np.zeros(shape),
        )
        for shape in ((len(times) + 1, len(rows.models)), (len(tested_origins), len(rows.models)))
    )
    sum_deviations(past, history.y, tested, past_sums, tested_sums)
    is_broken = np.zeros((len(rows.models), len(tested_origins)), np.bool_)
    _test_batches(past_sums, tested_sums, np.searchsorted(times, tested_origins, "right"), is_broken)
    return BrokenModels(tested_origins, is_broken)


def _drop_old_rows(history: Panel, timeline: Timeline, first_origin: int) -> Panel:
    """Keep, of each series' rows before `first_origin`, the last ones that the cost limit allows."""
    earlier_counts = sum_segments(timeline.get_availability_times(history) <= first_origin, history.offsets)
    cells_per_row = max(int(np.count_nonzero(earlier_counts)), 1) * len(history.models)
    dropped_counts = np.maximum(
        earlier_counts - max(_MAX_EARLIER_CELLS // cells_per_row, _MIN_EARLIER_ROWS), 0
    )
    if not dropped_counts.any():
        return history
    return history.take(
        concatenate_ranges(history.offsets[:-1] + dropped_counts, history.lengths - dropped_counts)
    )


@kernel
def _test_batches(past: BatchSums, tested: BatchSums, available_counts: Ints, is_broken: Bools) -> None:
    """Fill `is_broken`. Tested batch i may use the first `available_counts[i]` past batches."""
    for model in range(len(is_broken)):
        for statistic in range(STATISTIC_COUNT):
            batch, bounds = 0, _Bounds(0, 0.0, 0.0, 0.0, 0.0)
            for index in range(len(available_counts)):
                while batch < available_counts[index]:
                    if past.row_counts[batch, model]:
                        bounds = _update_bounds(bounds, past, batch, model, statistic)
                    batch += 1
                if tested.support[index, model] < 0:
                    is_broken[model, index] |= _is_out_of_bounds(bounds, tested, index, model, statistic)


@inner_kernel(forceinline=True)
def _get_statistic(sums: BatchSums, batch: int, model: int, statistic: int) -> float:
    """Return the mean without the largest row, so that one outlier does not exclude the other rows."""
    total, row_count = sums.deviations[batch, model, statistic], sums.row_counts[batch, model]
    mean = (
        (total - sums.largest_deviations[batch, model, statistic]) / (row_count - 1)
        if row_count > 1
        else total
    )
    return np.sinh(mean) if statistic < LOG_RATIO else mean


@inner_kernel(forceinline=True)
def _is_out_of_bounds(bounds: _Bounds, sums: BatchSums, batch: int, model: int, statistic: int) -> bool:
    if bounds.batch_count < _MIN_BATCH_COUNT:
        return False
    shift = _get_statistic(sums, batch, model, statistic) - bounds.mean
    # The limit is wider after few batches, and for a batch with fewer rows than usual.
    limit = _BOUND_DEVIATIONS * bounds.deviation * (1 + _PRIOR_BATCH_COUNT / bounds.batch_count)
    limit = max(
        limit,
        _MIN_BOUNDS[statistic]
        * (1 + 2 / bounds.batch_count + _FEW_ROWS_FACTOR / sums.row_counts[batch, model]),
    )
    limit *= np.sqrt(max(bounds.mean_row_count / sums.row_counts[batch, model], 1.0))
    limit = max(limit, _VINDICATED_SHIFT_FACTOR * bounds.vindicated_shift)
    # A move towards the consensus is never a fault.
    return abs(shift) > limit and abs(bounds.mean + shift) > abs(bounds.mean)


@inner_kernel(forceinline=True)
def _update_bounds(bounds: _Bounds, sums: BatchSums, batch: int, model: int, statistic: int) -> _Bounds:
    """Add a past batch, unless the model was broken in it: out of bounds, and worse than the consensus."""
    is_vindicated = sums.support[batch, model] > 0
    if not is_vindicated and _is_out_of_bounds(bounds, sums, batch, model, statistic):
        return bounds
    batch_count, mean, deviation, mean_row_count, vindicated_shift = bounds
    shift, rate = _get_statistic(sums, batch, model, statistic) - mean, 1 / min(batch_count + 1, WINDOW)
    if batch_count:
        deviation += (abs(shift) - deviation) / min(batch_count, WINDOW)
        vindicated_shift = max(vindicated_shift, abs(shift)) if is_vindicated else vindicated_shift
    mean_row_count += rate * (sums.row_counts[batch, model] - mean_row_count)
    return _Bounds(batch_count + 1, mean + rate * shift, deviation, mean_row_count, vindicated_shift)
