"""Inference of the calendar of raw series: the period length, and the recurring slots that have data."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from forecomb.arrays import Ints
from forecomb.tables.time.encoding import DAY, NAIVE_DATETIME, TimeEncoding
from forecomb.tables.time.frequency import Cycle, Frequency, SlotCalendar, TimeUnit
from forecomb.tables.time.spacing import get_implied_frequency, infer_frequency, sample_rows

# Heuristic thresholds. The calendars that they must recognize are in tests/tables/test_calendars.py.
_MAX_OFF_STRIDE_FRACTION = 0.1  # above this fraction of irregular steps, the stride is their gcd
_MAX_MEAN_STEP_DEVIATION = 0.01  # below this mean of |step / stride - 1|, no calendar is searched for
_MIN_OPEN_SLOT_RATIO = 0.2  # a slot is closed if its count is below this fraction of the typical count
_TYPICAL_COUNT_QUANTILE = 0.75  # the quantile of the slots' counts that is the typical count
_MIN_RECURRING_SLOT_FRACTION = 0.9  # the fraction of open slots that must occur more than once
_CALENDAR_COST = 2.0  # the description length of any slot calendar, in nats
_SLOT_COST = 0.5  # the description length of each slot, in nats
_MISALIGNED_ROW_COST = 5.0  # the description length of a row that is off the calendar, in nats

_CYCLES_BY_UNIT: dict[TimeUnit, list[Cycle]] = {
    "count": [],
    "nanosecond": ["D", "W"],
    "day": ["W", "M", "13W"],
    "month": ["Y"],
}
_WEEK = 7 * DAY
_WEEKS_PER_QUARTER = 13
_MONTH_LENGTHS_IN_DAYS = range(28, 36)
_FEBRUARY_28_OFFSET = 58 * DAY


def infer_calendar(start: Ints, end: Ints, encoding: TimeEncoding) -> Frequency | None:
    """Infer the frequency from pairs of consecutive local times, `start` (n_pairs,) and `end` (n_pairs,)."""
    sample = sample_rows(len(start))
    sample_start, sample_end = start[sample], end[sample]
    local_encoding = NAIVE_DATETIME if encoding.has_dates else encoding
    frequency = infer_frequency(sample_start, sample_end, local_encoding, gaps=False)
    if frequency is None:
        return get_implied_frequency(encoding) if encoding.has_dates else Frequency("count")

    if frequency.unit == "month":
        dates = pd.DatetimeIndex(np.append(sample_start, sample_end))
        if dates.day.nunique() > 1 and not dates.is_month_end.all():
            for business_offset in (offsets.BMonthEnd(), offsets.BMonthBegin()):
                business_months = replace(frequency, calendar=business_offset)
                if business_months.is_aligned(start, end, NAIVE_DATETIME).all():
                    return business_months

    # In a sparse table, the most frequent step may span several periods.
    unit_counts = frequency.count_units(sample_start, sample_end, local_encoding)
    if np.mean(unit_counts % frequency.stride > 0) > _MAX_OFF_STRIDE_FRACTION:
        frequency = replace(frequency, stride=int(np.gcd.reduce(unit_counts)))
    if np.abs(unit_counts / frequency.stride - 1).mean() < _MAX_MEAN_STEP_DEVIATION:
        return frequency
    timestamps = np.union1d(pd.unique(start), pd.unique(end))
    return min(
        [frequency, *_generate_candidates(timestamps, frequency.unit)],
        key=lambda candidate: _compute_description_length(
            candidate, sample_start, sample_end, local_encoding
        ),
    )


def _compute_description_length(
    frequency: Frequency, start: Ints, end: Ints, encoding: TimeEncoding
) -> float:
    """Return the cost, in nats, of encoding the slots, the missing periods and the misaligned rows.

    Minimizing it selects a slot calendar only if that explains more missing periods than chance would.
    """
    steps, remainders = np.divmod(frequency.count_units(start, end, encoding), frequency.stride)
    misaligned_count = np.sum((remainders > 0) | ~frequency.is_aligned(start, end, encoding))
    present_count = len(steps)
    missing_count = np.maximum(steps - 1, 0).sum(dtype=float) + 1e-9
    counts = np.array([present_count, missing_count])
    missing_cost = -counts @ np.log(counts / counts.sum())
    calendar_cost = 0.0
    if isinstance(frequency.calendar, SlotCalendar):
        calendar_cost = _CALENDAR_COST + _SLOT_COST * len(frequency.calendar.offsets)
    # In sparse data some slots are empty by chance, so the calendar's cost is divided by the density.
    return (
        calendar_cost * counts.sum() / present_count + missing_cost + _MISALIGNED_ROW_COST * misaligned_count
    )


def _generate_candidates(timestamps: Ints, unit: TimeUnit) -> Iterator[Frequency]:
    """Yield the calendars that are plausible for the sorted, distinct `timestamps`, simplest first."""
    if unit in ("day", "month"):
        timestamps = np.unique(timestamps // DAY * DAY)
    if (
        unit != "count"
        and len(timestamps) > 4
        and np.median(np.diff(timestamps)) // DAY in _MONTH_LENGTHS_IN_DAYS
    ):
        yield from _generate_week_based_months(timestamps)
    for cycle in _CYCLES_BY_UNIT[unit]:
        cycle_start = timestamps.view("M8[ns]").astype(f"M8[{cycle}]")
        cycle_end = cycle_start + np.ones(1, f"m8[{cycle}]")
        from_start = timestamps - cycle_start.astype("M8[ns]").view(np.int64)
        from_end = timestamps - cycle_end.astype("M8[ns]").view(np.int64)
        # The last day of a month, and any day after February, have a constant offset from the cycle's end.
        is_end_anchored = (from_end == -DAY) if cycle == "M" else (from_start >= _FEBRUARY_28_OFFSET)
        slots, counts = np.unique(np.where(is_end_anchored, from_end, from_start), return_counts=True)
        is_open = counts >= _MIN_OPEN_SLOT_RATIO * np.quantile(counts, _TYPICAL_COUNT_QUANTILE)
        if np.mean(counts[is_open] > 1) >= _MIN_RECURRING_SLOT_FRACTION:
            yield Frequency(unit, calendar=SlotCalendar(cycle, tuple(slots[is_open].tolist())))


def _generate_week_based_months(dates: Ints) -> Iterator[Frequency]:
    """Yield a 4-4-5 fiscal calendar (in any order) if it fits, and calendars such as the third Friday."""
    week_counts = np.diff(dates)[::-1] / _WEEK  # latest month first
    # A 53rd week extends one month every few years, so take each month's minimum over the last 24 months.
    pattern = np.array([week_counts[month:24:3].min() for month in (2, 1, 0)], np.int64)
    if np.isin(week_counts, (4, 5, 6)).all() and pattern.sum() == _WEEKS_PER_QUARTER:
        month_count = len(week_counts)
        extended_month_count = np.sum(week_counts != np.resize(pattern[::-1], month_count))
        # A year with 53 weeks occurs at most once in 60 months.
        if extended_month_count <= month_count // 60 + (month_count > 12):
            slots = (dates[-1] + _WEEK * np.cumsum(pattern)) % (_WEEKS_PER_QUARTER * _WEEK)
            yield Frequency(
                "month", calendar=SlotCalendar("13W", tuple(slots.tolist()), tuple(dates.tolist()))
            )
    last_date = pd.Timestamp(dates[-1])
    week_of_month = (last_date.day - 1) // 7
    if week_of_month < 4:
        yield Frequency(
            "month", calendar=offsets.WeekOfMonth(week=week_of_month, weekday=last_date.weekday())
        )
    yield Frequency("month", calendar=offsets.LastWeekOfMonth(weekday=last_date.weekday()))
