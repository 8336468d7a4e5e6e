"""Compute each row's cutoff, and its step: the number of periods after the cutoff."""

import numpy as np

from forecomb.arrays import Floats, Ints, concatenate_ranges, mask_run_starts
from forecomb.tables.columns.rows import BLOCK_SIZE
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import MAX_STEP, TableOptions, format_option
from forecomb.tables.parsing.values import ParsedTable
from forecomb.tables.time.encoding import DAY
from forecomb.tables.time.frequency import Frequency
from forecomb.tables.time.horizons import get_horizon_unit
from forecomb.threads import run_in_chunks

# A week's rows are merged only if that aligns more than this many forecasts for each one that it discards.
_MIN_ALIGNED_PER_DISCARDED = 4


def merge_weekly_submissions(parsed: ParsedTable) -> ParsedTable:
    """Merge a period's rows that were issued in the same week, if they mostly come from different models.

    The merged row has the latest cutoff and each model's latest forecast.
    """
    keys, values = parsed.keys, parsed.values
    if (
        keys.cutoff is None
        or keys.is_cutoff_relative
        or not keys.clock.has_dates
        or not np.isnan(values[0]).any()
    ):
        return parsed
    days, is_new_period = keys.clock.to_local_time(keys.cutoff) // DAY, ~keys.find_repeats(with_cutoff=False)
    if (is_new_period[1:] | (np.diff(days) >= 7)).all():
        return parsed
    # Weeks start on Monday, which was day 4 of the epoch, unless another weekday gives fewer rows.
    groupings = (
        np.flatnonzero(is_new_period | mask_run_starts((days - first_day) // 7)) for first_day in range(4, 11)
    )
    starts, rows = min(groupings, key=len), np.arange(len(keys.ds))
    last_rows, is_present = np.append(starts[1:], len(rows)) - 1, ~np.isnan(values[0])
    latest_rows = np.array([np.maximum.reduceat(np.where(mask, rows, -1), starts) for mask in is_present])
    aligned_count = np.sum((latest_rows >= 0) & (latest_rows < last_rows))
    discarded_count = is_present.sum() - np.sum(latest_rows >= 0)
    if aligned_count <= _MIN_ALIGNED_PER_DISCARDED * discarded_count:
        return parsed

    def take_latest(cells: Floats) -> Floats:
        return np.where(latest_rows < 0, np.nan, np.take_along_axis(cells, latest_rows[None], 2))

    return parsed._replace(
        keys=keys.take(last_rows),
        values=take_latest(values),
        y=parsed.y[last_rows],
        components=None if parsed.components is None else take_latest(parsed.components),
    )


def compute_origins(keys: RowKeys, options: TableOptions, frequency: Frequency) -> Ints:
    """Return each row's cutoff before any delay, in the units of `ds`."""
    assert keys.cutoff is not None
    if not keys.is_cutoff_relative:
        return keys.cutoff
    unit = get_horizon_unit(options.horizon_col, keys.clock) or frequency
    return unit.shift_timestamps(keys.ds, keys.cutoff, keys.clock)


def compute_steps(keys: RowKeys, cutoff: Ints, frequency: Frequency) -> Ints:
    """Return the number of periods from `cutoff` to `keys.ds`."""
    step = np.empty_like(cutoff)

    def count_periods(start: int, stop: int) -> None:
        for block_start in range(start, stop, BLOCK_SIZE):
            rows = slice(block_start, min(block_start + BLOCK_SIZE, stop))
            step[rows] = frequency.count_periods(cutoff[rows], keys.ds[rows], keys.clock)

    run_in_chunks(count_periods, len(step), min_chunk_size=BLOCK_SIZE)
    advice = f"Periods appear to come {frequency.describe()}. If that is wrong, set {format_option('freq')}."
    keys.raise_if_any(step > MAX_STEP, f"The forecast is more than {MAX_STEP:,} periods ahead", advice)
    return step


def compute_one_step_cutoffs(ds: Ints, starts: Ints) -> Ints:
    """Return the cutoffs of one-step-ahead rows. `starts` holds the first row of each series."""
    cutoff = np.roll(ds, 1)
    cutoff[starts] = ds[starts] - 1
    return cutoff


def compute_implicit_cutoffs(keys: RowKeys, y: Floats, *, future: bool) -> tuple[Ints, Ints]:
    """Return the cutoffs and steps of a table without a cutoff or horizon column.

    Each row is one step ahead, except that the rows after a series' last actual share one cutoff. With
    `future`, all rows of a series share one.
    """
    starts, stops = keys.offsets[:-1], keys.offsets[1:]
    cutoff, step = compute_one_step_cutoffs(keys.ds, starts), np.ones_like(keys.ds)
    if not future:
        has_pending_rows = np.isnan(y[stops - 1])
        if not has_pending_rows.any():
            return cutoff, step
        observed_rows = np.append(-1, np.flatnonzero(~np.isnan(y)))
        starts, stops = starts[has_pending_rows], stops[has_pending_rows]
        starts = np.maximum(starts, observed_rows[np.searchsorted(observed_rows, stops) - 1] + 1)
    rows, first_rows = concatenate_ranges(starts, stops - starts), np.repeat(starts, stops - starts)
    cutoff[rows], step[rows] = keys.ds[first_rows] - 1, rows - first_rows + 1
    return cutoff, step
