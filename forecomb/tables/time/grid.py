"""Reindex raw series to a regular time grid, and compute the periods that follow them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Floats, Ints, compute_offsets, compute_segment_indices, concatenate_ranges
from forecomb.data.series import Series
from forecomb.errors import InputError
from forecomb.tables.inference.alignment import infer_shared_calendar
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import DiagnosticCallback, TableOptions, format_option
from forecomb.tables.parsing.missing_codes import find_missing_codes, format_code_warning
from forecomb.tables.time.calendars import infer_calendar
from forecomb.tables.time.encoding import DAY, HOUR, MINUTE, NAIVE_DATETIME, SECOND, TimeEncoding
from forecomb.tables.time.frequency import Frequency, SlotCalendar
from forecomb.tables.time.gaps import fill_gaps, suggest_gap_fix
from forecomb.tables.time.spacing import parse_frequency, sample_rows

# Heuristic thresholds.
# A series needs this many weeks before a time of the week without any value counts as closed.
_MIN_WEEKS_TO_INFER_CLOSURE = 5
# Timestamps are snapped to the grid if their offsets span at most the period length divided by this.
_JITTER_DIVISOR = 5

_MAX_PERIODS = 500_000_000
_DIVISORS_OF_60 = np.array([1, 2, 3, 5, 10, 15, 20, 30])
_DIVISORS_OF_24 = np.array([1, 2, 3, 4, 6, 8, 12, 24])
_COMMON_PERIOD_LENGTHS = np.r_[SECOND * _DIVISORS_OF_60, MINUTE * _DIVISORS_OF_60, HOUR * _DIVISORS_OF_24]
_REPEATED_HOUR_WARNING = "Left out: the second pass of an hour that the clocks repeat, first for {}."


@dataclass(frozen=True)
class TimeGrid:
    """Series with a value for every period in local time, so that each day has the same hours."""

    series: Series
    table_rows: Ints
    """The table's row for each value, or -1 for an imputed value."""
    frequency: Frequency
    clock: TimeEncoding
    last_timestamps: Ints
    """The end of each series. It may lie in the second pass of a repeated hour, which `series` omits."""

    def describe(self) -> str:
        season_lengths = " and ".join(map(str, self.series.seasons))
        return f"Frequency: {self.frequency.describe()}, season length {season_lengths}"

    def get_next_periods(self, period_count: int) -> Ints:
        """Return the grid periods after each series, with shape (n_series, period_count)."""
        frequency, ds, offsets = self.frequency, self.series.ds, self.series.offsets[:, None]
        max_length = {"month": 31 * DAY, "day": DAY}.get(frequency.unit, 1) * frequency.stride
        if frequency.calendar:
            max_length = max(max_length, 16 * DAY)
        if int(self.last_timestamps.max()) + period_count * max_length >= 2**63:
            raise InputError(
                f"A horizon of {period_count} exceeds the last representable period (for dates, in 2261)."
            )
        last = self.clock.to_local_time(ds[np.maximum(offsets[1:] - 1, offsets[:-1])])
        second_last = self.clock.to_local_time(ds[np.maximum(offsets[1:] - 2, offsets[:-1])])
        return frequency.advance_local_times(last, np.arange(1, period_count + 1), second_last, self.clock)

    def get_future_rows(self, horizon: int) -> tuple[Ints, Ints]:
        """Return the `horizon` timestamps after each series, and their indices into `get_next_periods`.

        They differ from the grid at a daylight saving change and where a series is closed. Both arrays have
        shape (n_series, horizon).
        """
        stride = self.frequency.stride
        if self.clock.zone is None or self.frequency != Frequency("nanosecond", stride) or HOUR % stride:
            indices = self._find_open_periods(horizon)
            return np.take_along_axis(self.get_next_periods(int(indices.max()) + 1), indices, axis=1), indices
        first_period = self.clock.to_local_time(self.series.ds[self.series.offsets[1:, None] - 1]) + stride
        timestamps = self.last_timestamps[:, None] + stride * np.arange(1, horizon + 1)
        return timestamps, np.maximum(self.clock.to_local_time(timestamps) - first_period, 0) // stride

    def find_ended_series(self) -> Bools:
        """Return a mask of the dated series whose next period is not after the table's last."""
        return self.series.dated & (self.get_future_rows(1)[0][:, 0] <= self.last_timestamps.max())

    def _find_open_periods(self, horizon: int) -> Ints:
        """Return the indices of the next periods, except weekly slots that a series never observed."""
        series, slot_count = self.series, self.frequency.seasons[-1]
        if series.bridged is None or self.frequency.unit in ("count", "month"):
            return np.broadcast_to(np.arange(horizon), (len(series), horizon))
        series_index = compute_segment_indices(series.offsets)
        slots = (np.arange(len(series_index)) - series.offsets[series_index + 1]) % slot_count
        observed_counts = np.bincount(
            series_index * slot_count + slots, ~series.bridged, len(series) * slot_count
        )
        is_long_enough = series.lengths[:, None] >= _MIN_WEEKS_TO_INFER_CLOSURE * slot_count
        is_closed = (observed_counts.reshape(-1, slot_count) == 0) & is_long_enough
        week_count = -(-horizon // (slot_count - is_closed.sum(axis=1).max()))
        return np.argsort(np.tile(is_closed, week_count), axis=1, kind="stable")[:, :horizon]


def build_time_grid(
    keys: RowKeys, y: Floats, options: TableOptions, season_lengths: tuple[int, ...], warn: DiagnosticCallback
) -> TimeGrid:
    """Reindex `y` to a grid. `options.freq` and `season_lengths` are inferred if they are not set."""
    keys, y = _filter_rows(keys, y, ~np.isnan(y))
    keys, y = _remove_missing_codes(keys, y, options, warn)
    keys = _remove_jitter(keys, warn)
    last_timestamps, clock = keys.ds[keys.offsets[1:] - 1], _choose_grid_encoding(keys)
    codes, timestamps = pd.factorize(keys.ds) if clock.zone else (slice(None), keys.ds)
    distinct_local_times = clock.to_local_time(timestamps)
    local_times = distinct_local_times[codes]
    is_repeated = (clock.from_local_time(distinct_local_times) != timestamps)[codes]
    if is_repeated.any():
        warn(_REPEATED_HOUR_WARNING.format(keys.format_first_row(is_repeated)))
        keys, y = _filter_rows(keys, y, ~is_repeated)
        local_times = local_times[~is_repeated]
    if options.freq is None:
        is_pair = keys.has_previous_row()[1:]
        frequency = infer_calendar(local_times[:-1][is_pair], local_times[1:][is_pair], clock)
    else:
        frequency = parse_frequency(options.freq, clock)
    if frequency is None:
        raise InputError(f"No series has two dates to infer the frequency from. Set {format_option('freq')}.")
    if options.freq is None and isinstance(frequency.calendar, SlotCalendar):
        is_closed = ~frequency.is_on_calendar(local_times)
        if is_closed.any():
            location = keys.format_first_row(is_closed)
            warn(f"Left out: {is_closed.sum():,} rows in closed slots, first {location}.")
            keys, y = _filter_rows(keys, y, ~is_closed)
            local_times = local_times[~is_closed]
    is_shared_calendar = infer_shared_calendar(options, keys, y)
    pad_to_end = is_shared_calendar and isinstance(options.fill, float)
    series, grid_indices = _allocate_series(keys, local_times, frequency, clock, pad_to_end=pad_to_end)
    # If all series end together, aligning them by their ends is equivalent.
    if is_shared_calendar and not clock.is_absolute and np.ptp(series.ds[series.offsets[1:] - 1]):
        series = replace(series, dated=True, has_integer_periods=True)
    series.y[grid_indices] = y
    table_rows = np.full(len(series.y), -1)
    table_rows[grid_indices] = keys.get_table_rows(np.arange(len(y)))
    season_lengths = season_lengths or _infer_season_lengths(frequency, clock, int(series.lengths.max()))
    is_unknown = np.isnan(series.y) & (table_rows >= 0)
    series = fill_gaps(replace(series, seasons=season_lengths), is_unknown, options.fill, keys, warn)
    last_timestamps = np.maximum(last_timestamps, series.ds[series.offsets[1:] - 1])
    return TimeGrid(series, table_rows, frequency, clock, last_timestamps)


def drop_repeated_hour(keys: RowKeys, warn: DiagnosticCallback) -> RowKeys:
    """Drop the duplicates that the end of daylight saving time causes in timestamps without a time zone."""
    is_repeat = keys.find_repeats(with_cutoff=True)
    if keys.clock.has_dates and keys.clock.zone is None and is_repeat.any():
        # From 23:00 on Saturday to 03:00 on Sunday. Day 3 of the epoch was a Sunday.
        is_transition_night = (keys.ds + HOUR - 3 * DAY) % (7 * DAY) <= 4 * HOUR
        is_hourly = keys.ds - np.roll(keys.ds, 2) <= HOUR
        if np.all((is_transition_night & is_hourly & ~np.roll(is_repeat, 1))[is_repeat]):
            warn(_REPEATED_HOUR_WARNING.format(keys.format_first_row(is_repeat)))
            return keys.take(np.flatnonzero(~is_repeat))
    return keys


def _remove_missing_codes(
    keys: RowKeys, y: Floats, options: TableOptions, warn: DiagnosticCallback
) -> tuple[RowKeys, Floats]:
    """Replace missing-value codes by NaN, and drop those that precede the first value of their series.

    Codes at the end keep their rows: those periods have passed, so the forecast starts after them.
    """
    is_code = find_missing_codes(y, keys.offsets, options, keys.format_row)
    if not is_code.any():
        return keys, y
    warn(format_code_warning(y, is_code, keys.format_row))
    value_counts = np.append(0, np.cumsum(~is_code))
    has_started = value_counts[1:] > value_counts[keys.offsets[:-1]].repeat(np.diff(keys.offsets))
    return _filter_rows(keys, np.where(is_code, np.nan, y), has_started)


def _remove_jitter(keys: RowKeys, warn: DiagnosticCallback) -> RowKeys:
    """Snap slightly early or late timestamps, such as a data logger's, to the start of their period."""
    rows = sample_rows(len(keys.ds))
    rows = rows[keys.has_previous_row()[rows]]
    if not keys.clock.has_dates or len(rows) < 3:
        return keys
    intervals = keys.clock.to_local_time(keys.ds[rows]) - keys.clock.to_local_time(keys.ds[rows - 1])
    length = _COMMON_PERIOD_LENGTHS[np.abs(_COMMON_PERIOD_LENGTHS - np.median(intervals)).argmin()]
    # A daylight saving change is not jitter, so days may deviate by an hour either way.
    is_regular = (intervals + HOUR) % DAY <= 2 * HOUR if length == DAY else intervals % min(length, HOUR) == 0
    if is_regular.all():
        return keys
    local_times = keys.clock.to_local_time(keys.ds)
    # Offsets from the previous or from the nearest period start, whichever have the smaller range.
    offsets = min(local_times % length, (local_times + length // 2) % length - length // 2, key=np.ptp)
    if np.ptp(offsets) > length // _JITTER_DIVISOR:
        return keys
    if np.any(np.diff(keys.ds - offsets)[keys.has_previous_row()[1:]] <= 0):
        return keys
    warn(f"Times were moved to the start of their period, first {keys.format_first_row(offsets != 0)}.")
    return replace(
        keys, ds=keys.clock.from_local_time(local_times - offsets) if length == DAY else keys.ds - offsets
    )


def _choose_grid_encoding(keys: RowKeys) -> TimeEncoding:
    """Return the table's encoding, without its time zone if multi-hour periods are regular only in UTC."""
    if keys.clock.zone is None or not (is_pair := keys.has_previous_row()[1:]).any():
        return keys.clock
    intervals = np.diff(keys.ds)[is_pair]
    is_regular_in_utc = HOUR < intervals.min() < DAY and not np.any(intervals % intervals.min())
    if is_regular_in_utc and np.any(intervals != np.diff(keys.clock.to_local_time(keys.ds))[is_pair]):
        return NAIVE_DATETIME
    return keys.clock


def _filter_rows(keys: RowKeys, y: Floats, mask: Bools) -> tuple[RowKeys, Floats]:
    """Keep the rows in `mask`. Raise `InputError` if that leaves a series empty."""
    if mask.all():
        return keys, y
    filtered = keys.take(np.flatnonzero(mask))
    if not (lengths := np.diff(filtered.offsets)).all():
        raise InputError(f"There are no values for {keys.format_series(keys.offsets[lengths.argmin()])}.")
    return filtered, y[mask]


def _infer_season_lengths(
    frequency: Frequency, clock: TimeEncoding, max_series_length: int
) -> tuple[int, ...]:
    if clock.cycle:
        return (clock.cycle if frequency.stride == 1 else 1,)
    season_lengths = frequency.seasons
    # Daily data also get a yearly season once a series spans two years.
    year_length = round(season_lengths[0] * 365.25 / 7)
    is_daily = frequency.unit == "day" and frequency.stride == 1 and 1 < season_lengths[0] <= 7
    return (
        (*season_lengths, year_length)
        if is_daily and max_series_length >= 2 * year_length
        else season_lengths
    )


def _allocate_series(
    keys: RowKeys, start: Ints, frequency: Frequency, clock: TimeEncoding, *, pad_to_end: bool
) -> tuple[Series, Ints]:
    """Return all-NaN series with every grid period, and the index in them of each row of `keys`.

    `start` holds the rows' local times. With `pad_to_end`, each series extends to the table's last period.
    """
    is_last = ~np.append(keys.has_previous_row()[1:], False)
    # Each row is paired with the next. A series' last row is paired with the table's end or with itself.
    end = np.where(is_last, start.max() if pad_to_end else start, np.roll(start, -1))
    # Calendar arithmetic is slow, so it is done once per distinct timestamp.
    has_fixed_length = frequency.calendar is None and frequency.unit != "month"
    codes, timestamps = (slice(None), start) if has_fixed_length else pd.factorize(start)
    steps = np.ones(len(start), np.int64)
    next_start = frequency.advance_local_times(timestamps, steps[:1], timestamps, NAIVE_DATETIME)[codes]
    # Padding follows a last row even if the table ends one period later.
    irregular = np.flatnonzero((next_start != end) | is_last)
    # A holiday may shift the date of a week by one day.
    tolerance = int(frequency == Frequency("day", 7))
    distances = frequency.count_units(start[irregular], end[irregular], NAIVE_DATETIME)
    steps[irregular], remainders = np.divmod(distances + tolerance, frequency.stride)
    is_off_grid = (remainders > 2 * tolerance) | (steps[irregular] == 0)
    is_off_grid |= ~frequency.is_aligned(start[irregular], end[irregular], NAIVE_DATETIME)
    is_off_grid &= ~is_last[irregular]
    if is_off_grid.any():
        row = irregular[is_off_grid.argmax()]
        period, next_period = map(keys.clock.format_period, keys.ds[row : row + 2])
        raise InputError(
            f"The periods come {frequency.describe()}, but {keys.format_series(row)} goes from {period} to "
            f"{next_period}. Correct the period, or set {format_option('freq')}."
        )
    steps += is_last
    if steps.sum(dtype=float) > min(_MAX_PERIODS, 1000 * len(steps) + 10**6):
        raise InputError(
            f"Periods that come {frequency.describe()} are mostly absent. {suggest_gap_fix(keys)}"
        )
    grid_indices, ds = compute_offsets(steps), np.repeat(keys.ds, steps)
    if len(ds) > len(steps):
        previous_rows = irregular.repeat(steps[irregular] - 1)
        gaps = concatenate_ranges(grid_indices[irregular] + 1, steps[irregular] - 1)
        ds[gaps] = frequency.advance_local_times(
            start[previous_rows], gaps - grid_indices[previous_rows], end[previous_rows], clock
        )
    series = Series(
        keys.ids, grid_indices[keys.offsets], ds, np.full(len(ds), np.nan), keys.clock.is_absolute
    )
    return series, grid_indices[:-1]
