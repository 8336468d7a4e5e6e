"""Parse a frequency that the user names, or infer it from the spacing of the periods."""

from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from forecomb.arrays import Ints, concatenate_ranges
from forecomb.errors import InputError
from forecomb.tables.options import format_option
from forecomb.tables.time.encoding import YEARS_AS_DATES, TimeEncoding
from forecomb.tables.time.frequency import FREQUENCY_NAMES, NAMED_CALENDARS, Frequency

# The fraction of pairs that must be whole months or days apart for that to be the unit.
_MIN_ALIGNED_FRACTION = 0.5
_MIN_ALIGNED_FRACTION_WITH_GAPS = 0.9
# This many pairs rule out most calendars, before all pairs are tested.
_PRECHECK_PAIR_COUNT = 50

_MONTHS_PER_PERIOD = {"M": 1, "Q": 3, "Y": 12}
# Only the period length is used, so the aliases that pandas has deprecated are mapped without a warning.
_ALIASES = {"m": "MS", "q": "QS", "y": "YS", "a": "YS", "t": "min"}
_ALIASES |= {name: alias for alias, name in FREQUENCY_NAMES.items()}


def sample_rows(row_count: int, run_count: int = 64, run_length: int = 256) -> Ints:
    """Return the indices of `run_count` evenly spaced runs of consecutive rows, or all rows if fewer."""
    if row_count <= run_count * run_length:
        return np.arange(row_count)
    starts = np.linspace(0, row_count - run_length, run_count).astype(np.int64)
    return concatenate_ranges(starts, np.full(run_count, run_length))


def parse_frequency(freq: object, clock: TimeEncoding) -> Frequency:
    """Parse a pandas frequency such as 'MS' or 'W-MON', or a whole number for integer periods.

    Period labels define their own frequency, so for them a pandas frequency is only validated.
    """
    if not clock.has_dates and (str(freq).isdecimal() or not clock.cycle):
        if not str(freq).isdecimal() or not 0 < int(str(freq)) < 1 << 61:
            raise InputError(
                f"With integer periods, {format_option('freq')} must be a whole number, not {freq!r}."
            )
        return Frequency("count", int(str(freq)))
    alias = "h" if str(freq) == "H" else _ALIASES.get(str(freq).lower(), freq)
    try:
        offset = None if str(alias).isdecimal() else pd.tseries.frequencies.to_offset(alias)
    except ValueError, TypeError, OverflowError:
        offset = None
    if offset is None or offset.n < 1 or type(offset) is pd.DateOffset:
        raise InputError(
            f"{format_option('freq')} must be a pandas frequency such as 'MS' or 'h', not {freq!r}."
        )
    if not clock.has_dates:
        return Frequency("count")
    prefix = offset.name.split("-")[0].removeprefix("B")
    if prefix[:1] in _MONTHS_PER_PERIOD and prefix[1:] in ("S", "E"):
        return Frequency("month", offset.n * _MONTHS_PER_PERIOD[prefix[0]])
    if isinstance(offset, offsets.Week | offsets.Day):
        return Frequency("day", offset.n * (7 if isinstance(offset, offsets.Week) else 1))
    if isinstance(offset, offsets.Tick):
        return Frequency("nanosecond", offset.nanos)
    for name, calendar_frequency in NAMED_CALENDARS.items():
        if offset.base == name:
            return replace(calendar_frequency, stride=offset.n)
    return Frequency("nanosecond", offset.n, offset.base)


def get_implied_frequency(clock: TimeEncoding) -> Frequency | None:
    """Return the frequency that the encoding of a time column implies, if any."""
    if clock.kind == "period":
        return parse_frequency(pd.PeriodDtype(clock.detail).freq, clock)
    if clock == YEARS_AS_DATES:
        return Frequency("month", 12)
    return Frequency("month") if clock == TimeEncoding("digits", "%Y%m") else None


def infer_frequency(start: Ints, end: Ints, clock: TimeEncoding, *, gaps: bool) -> Frequency | None:
    """Infer the frequency at which `end[i]` follows `start[i]`. Return None if there are no pairs.

    With `gaps`, a pair may be any number of periods apart, and the stride is the greatest common divisor of
    the distances. Otherwise it is their mode, so that one misplaced date does not change the frequency.
    """
    if not len(start):
        return None
    base = Frequency("nanosecond" if clock.has_dates else "count")
    for candidate in (Frequency("month"), Frequency("day")) if clock.has_dates else ():
        is_aligned = candidate.is_aligned(start, end, clock)
        if is_aligned.mean() > (_MIN_ALIGNED_FRACTION_WITH_GAPS if gaps else _MIN_ALIGNED_FRACTION):
            base, start, end = candidate, start[is_aligned], end[is_aligned]
            break
    distances = base.count_units(start, end, clock)
    stride = int(np.gcd.reduce(distances) if gaps else pd.Series(distances).mode()[0])
    for candidate in NAMED_CALENDARS.values() if np.ptp(distances) > 0 else ():
        if candidate.unit != base.unit or not _fits_all_pairs(candidate, start, end, clock):
            continue
        calendar_distances = candidate.count_units(start, end, clock)
        closes_a_gap = np.any(calendar_distances * np.gcd.reduce(distances) < distances)
        if closes_a_gap and (gaps or np.median(calendar_distances) == 1):
            return replace(candidate, stride=int(np.gcd.reduce(calendar_distances)))
    return replace(base, stride=stride)


def _fits_all_pairs(frequency: Frequency, start: Ints, end: Ints, clock: TimeEncoding) -> bool:
    return all(
        frequency.is_aligned(start[:stop], end[:stop], clock).all() for stop in (_PRECHECK_PAIR_COUNT, None)
    )
