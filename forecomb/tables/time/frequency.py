"""Period arithmetic: counting the periods between timestamps, and shifting timestamps by periods."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Ints
from forecomb.tables.time.encoding import DAY, HOUR, MINUTE, SECOND, TimeEncoding

type TimeUnit = Literal["count", "month", "day", "nanosecond"]
type Cycle = Literal["D", "W", "M", "13W", "Y"]
"""A NumPy datetime unit."""

FREQUENCY_NAMES = {
    "MS": "monthly",
    "3MS": "quarterly",
    "12MS": "yearly",
    "D": "daily",
    "7D": "weekly",
    "h": "hourly",
}

_CYCLE_NAMES = {"D": "day", "W": "week", "M": "month", "13W": "quarter", "Y": "year"}
_CYCLES_PER_SEASON = {"D": 7, "W": 1, "M": 12, "13W": 4, "Y": 1}
"""The number of cycles in a week (for D and W) or in a year."""

# Tolerances for monthly dates, whose day varies with month lengths and weekends.
_MAX_DAY_OF_MONTH_DRIFT = 6  # a day of the month up to this much later does not start another month
_MONTH_BOUNDARY_DAYS = 4  # the first and last days of a month that are equivalent to its start and end


@dataclass(frozen=True)
class SlotCalendar:
    """A calendar whose timestamps recur at fixed offsets in every `cycle`."""

    cycle: Cycle
    offsets: tuple[int, ...]
    """Nanoseconds from the start of the cycle or, if negative, from its end. A week starts on Thursday."""
    history: tuple[int, ...] = ()
    """The observed timestamps, for a calendar whose past may deviate from `offsets`."""

    def list_timestamps(self, first: int, last: int, margin: int) -> Ints:
        """Return the slots of every cycle from `first` to `last`, and of `margin` cycles on each side."""
        dtype = f"M8[{self.cycle}]"
        first_cycle, last_cycle = np.array([first, last], "M8[ns]").astype(dtype).view(np.int64)
        cycles = np.arange(first_cycle - margin, last_cycle + margin + 2)
        boundaries = cycles.view(dtype).astype("M8[ns]").view(np.int64)
        offsets = np.array(self.offsets)
        slots = np.unique(np.where(offsets < 0, boundaries[1:, None], boundaries[:-1, None]) + offsets)
        return np.append(self.history, slots[slots > self.history[-1]]) if self.history else slots

    @property
    def freqstr(self) -> str:
        """A description, under the attribute name that pandas offsets use."""
        return f"{_CYCLE_NAMES[self.cycle]} in {len(self.offsets)} periods"

    @property
    def seasons(self) -> tuple[int, ...]:
        """The number of slots per day, if it is constant and above 1, and per week or year."""
        _, slots_per_day = np.unique(np.array(self.offsets) // DAY, return_counts=True)
        daily_season = (int(slots_per_day[0]),) if slots_per_day.min() == slots_per_day.max() > 1 else ()
        return (*daily_season, len(self.offsets) * _CYCLES_PER_SEASON[self.cycle])


@dataclass(frozen=True)
class Frequency:
    """A period of `stride` units. It has no anchor, so each series may have its own weekday or day."""

    unit: TimeUnit
    stride: int = 1
    calendar: Any = None
    """A `SlotCalendar` or a pandas offset. If set, one unit is the step between two of its timestamps."""
    holidays: tuple[int, ...] = ()
    """The days that are excluded from `calendar`, as days since 1970."""

    @property
    def alias(self) -> str:
        """The frequency string in the syntax of `parse_frequency`."""
        if self.calendar is not None:
            names = (
                name for name, frequency in NAMED_CALENDARS.items() if frequency.calendar == self.calendar
            )
            code = next(names, None) or self.calendar.freqstr
        elif self.unit == "nanosecond":
            return pd.tseries.frequencies.to_offset(pd.Timedelta(self.stride, "ns")).freqstr
        else:
            code = {"count": "", "month": "MS", "day": "D"}[self.unit]
        return code if code and self.stride == 1 else f"{self.stride}{code}"

    def describe(self) -> str:
        """Name the frequency for a message."""
        return {**FREQUENCY_NAMES, "B": "every business day"}.get(self.alias, f"every {self.alias}")

    @property
    def seasons(self) -> tuple[int, ...]:
        """The default season lengths in periods, shortest first."""
        if isinstance(self.calendar, SlotCalendar):
            unit_counts = self.calendar.seasons
        elif self.unit != "nanosecond":
            unit_counts = {"count": (), "month": (12,), "day": (7 if self.stride < 7 else 364,)}[self.unit]
        elif self.calendar:
            unit_counts = ()
        elif self.stride >= 5 * MINUTE:
            unit_counts = (DAY, 7 * DAY)
        else:
            unit_counts = (HOUR, DAY) if self.stride >= MINUTE else (MINUTE, HOUR)
        multiples = (count for count in unit_counts if count > self.stride and count % self.stride == 0)
        return tuple(count // self.stride for count in multiples) or (1,)

    def count_units(self, start: Ints, end: Ints, encoding: TimeEncoding) -> Ints:
        """Count the units from each `start` to its `end`, rounding up."""
        if self.calendar is not None:
            start, end = encoding.to_local_time(start), encoding.to_local_time(end)
            grid = self._build_grid(int(start.min()), int(end.max()))
            return np.searchsorted(grid, end, "right") - np.searchsorted(grid, start, "right")
        if self.unit == "day":
            # A daylight saving transition adds up to one hour.
            return (end - start + (DAY - HOUR - 1)) // DAY
        if self.unit == "month":
            first, last = (
                _split_dates(encoding.to_local_time(start)),
                _split_dates(encoding.to_local_time(end)),
            )
            return last.month - first.month + (last.day - first.day > _MAX_DAY_OF_MONTH_DRIFT)
        return end - start

    def count_periods(self, start: Ints, end: Ints, encoding: TimeEncoding) -> Ints:
        """Count the periods from each `start` to its `end`, rounding up, with a minimum of 1."""
        unit_counts = self.count_units(start, end, encoding)
        return np.maximum(unit_counts if self.stride == 1 else (unit_counts - 1) // self.stride + 1, 1)

    def is_aligned(self, start: Ints, end: Ints, encoding: TimeEncoding) -> Bools:
        """Return whether each `end` is an integer number of units after its `start`."""
        if self.calendar is not None:
            return self.is_on_calendar(encoding.to_local_time(start)) & self.is_on_calendar(
                encoding.to_local_time(end)
            )
        if self.unit == "day":
            return ((end - start + HOUR) % DAY <= 2 * HOUR) & (end - start > HOUR)
        if self.unit != "month":
            return np.ones(len(start), bool)
        month, day, days_remaining = _split_dates(
            encoding.to_local_time(np.append(start, end)).reshape(2, -1)
        )
        is_month_end = (day >= 28) | (days_remaining < _MONTH_BOUNDARY_DAYS)
        nominal_day = np.where(day <= _MONTH_BOUNDARY_DAYS, 1, np.where(is_month_end, 31, day))
        return (month[1] > month[0]) & ((day[0] == day[1]) | (nominal_day[0] == nominal_day[1]))

    def is_on_calendar(self, local_times: Ints) -> Bools:
        """Return whether each local time is on the calendar. Ignore the time of day for days and months."""
        codes, timestamps = pd.factorize(local_times)
        if self.unit != "nanosecond":
            timestamps = timestamps // DAY * DAY
        return np.isin(timestamps, self._build_grid(timestamps.min(), timestamps.max()))[codes]

    def _build_grid(self, first: int, last: int, margin: int = 1) -> Ints:
        """Return the calendar's local times from `first` to `last`, and `margin` more on each side."""
        if isinstance(self.calendar, SlotCalendar):
            margin_cycles = -(-margin // len(self.calendar.offsets))
            grid = self.calendar.list_timestamps(first, last, margin_cycles)
        else:
            grid = pd.date_range(
                pd.Timestamp(first) - margin * self.calendar,
                pd.Timestamp(last) + margin * self.calendar,
                freq=self.calendar,
                normalize=self.unit != "nanosecond",
            ).asi8
        return grid[~np.isin(grid // DAY, self.holidays)] if self.holidays else grid

    def advance_local_times(
        self, start: Ints, period_counts: Ints, reference: Ints, encoding: TimeEncoding
    ) -> Ints:
        """Return the encoded timestamps `period_counts` periods after the local times `start`.

        `reference` is another local time of the same series. It determines whether April 30 means the 30th
        or the end of the month. The three arrays are broadcast against each other.
        """
        unit_counts = period_counts * self.stride
        if self.calendar is not None:
            grid = self._build_grid(int(start.min()), int(start.max()), int(np.abs(unit_counts).max()) + 1)
            local_times = grid[np.searchsorted(grid, start, "right") - 1 + unit_counts]
        elif self.unit == "month":
            local_times = _add_months(start, unit_counts, reference)
        elif self.unit == "day":
            local_times = (start // DAY + unit_counts) * DAY
        else:
            local_times = start + unit_counts
        if self.unit in ("day", "month"):
            return encoding.from_local_time(local_times + start % DAY)
        if encoding.zone is None:
            return local_times
        # Map the local times that daylight saving skips to a few nanoseconds before the transition, in order.
        timestamps = encoding.from_local_time(local_times)
        return timestamps - (encoding.to_local_time(timestamps) - local_times) // SECOND

    def shift_timestamps(self, timestamps: Ints, period_counts: Ints, encoding: TimeEncoding) -> Ints:
        """Shift encoded `timestamps` by `period_counts` periods, which may be negative."""
        if self.calendar is None and self.unit in ("count", "nanosecond"):
            return timestamps + period_counts * self.stride
        local_times = encoding.to_local_time(timestamps)
        return self.advance_local_times(local_times, np.asarray(period_counts), local_times, encoding)


_BUSINESS_DAYS = tuple(day * DAY for day in (0, 1, 4, 5, 6))  # offsets from Thursday
_BUSINESS_HOURS = tuple(day + hour * HOUR for day in _BUSINESS_DAYS for hour in range(9, 17))
NAMED_CALENDARS = {
    "SMS-15": Frequency("day", calendar=SlotCalendar("M", (0, 14 * DAY))),
    "SME-15": Frequency("day", calendar=SlotCalendar("M", (-DAY, 14 * DAY))),
    "B": Frequency("day", calendar=SlotCalendar("W", _BUSINESS_DAYS)),
    "bh": Frequency("nanosecond", calendar=SlotCalendar("W", _BUSINESS_HOURS)),
}
"""The slot calendars that have a pandas alias."""


class _DateComponents(NamedTuple):
    month: Ints  # months since 1970-01
    day: Ints  # the day of the month, from 1
    days_remaining: Ints  # 0 on the last day of the month


def _split_dates(timestamps: Ints) -> _DateComponents:
    # Convert each day in the range once, because a long table repeats the same days.
    first_day = timestamps.min() // DAY
    days = np.arange(first_day, timestamps.max() // DAY + 1)
    months = days.view("M8[D]").astype("M8[M]").view(np.int64)
    indices = timestamps // DAY - first_day
    return _DateComponents(
        month=months[indices],
        day=(days - _get_first_day(months) + 1)[indices],
        days_remaining=(_get_first_day(months + 1) - days - 1)[indices],
    )


def _add_months(start: Ints, month_counts: Ints, reference: Ints) -> Ints:
    """Return midnight on the same day `month_counts` months after `start`, clipped to the month's end."""
    date, reference_date = _split_dates(start), _split_dates(reference)
    is_month_end = date.days_remaining + reference_date.days_remaining == 0
    day = np.where(is_month_end, 31, np.maximum(date.day, reference_date.day))
    month = date.month + month_counts
    return (np.minimum(_get_first_day(month) + day, _get_first_day(month + 1)) - 1) * DAY


def _get_first_day(months: Ints) -> Ints:
    """Convert months since 1970 to days since 1970."""
    return months.view("M8[M]").astype("M8[D]").view(np.int64)
