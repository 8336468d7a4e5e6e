"""Parsing of date strings. pandas parses them with explicit formats, which are inferred here."""

import datetime as dt
import re
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from forecomb.errors import InputError
from forecomb.tables.options import format_option
from forecomb.tables.time.encoding import HOUR, MINUTE, NAIVE_DATETIME, SECOND, TimeEncoding

type InferredOptions = dict[str, bool | str]
"""The inferred values of the table options `dayfirst` and `date_format`, by name."""

# Heuristic thresholds.
_MAX_EVEN_STEP_RATIO = 5  # the longest step over the median step in evenly spaced dates; allows long weekends
_MIN_YEARLY_STEP_DAYS = 300  # dates are yearly if their median step is longer
_MIN_PARSED_FRACTION = 0.8  # if day-first and month-first both parse fewer dates, year-first is considered
_MAX_DATE_LENGTH = 80  # the number of characters that `is_date_like` examines
_MIN_RANGE_ENDPOINT_LENGTH = 8  # the minimum number of characters on each side of a date range
_MAX_OFFSET_CHECKS = 40  # the number of recent timestamps that are compared with each candidate time zone

# The formats apply to the output of `_normalize_date`: lowercase tokens separated by single spaces.
_DAY_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%Y %b %d", "%G w %V %u")
_MONTH_FORMATS = ("%Y %m", "%Y m %m", "%m %Y", "%b %Y", "%b %y", "%Y %b", "%y %b")
_QUARTER_FORMATS = ("%Y q %m", "q %m %Y", "q %m %y")
_FORMATS_BY_DAYFIRST = {True: ("%d %m %Y", "%d %m %y"), False: ("%m %d %Y", "%m %d %y")}
_AMBIGUOUS_FORMATS = {"%y %m %d": "%d %m %y", "%b %d": "%b %y", "%d %b": "%y %b"}
"""Maps a format to the one that reads the same strings with the day as the year."""

_MONTH_NAME_PATTERN = (
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|t?ember|ober|ust|[eyt])?"
)
_TOKEN_PATTERN = re.compile(r"\d+(?:(?:st|nd|rd|th)\b)?|[a-z]+|[^-/.,' 年月日]")
_PREFIX_PATTERN = re.compile(r"^w/?[ce]\b|^week (?:of|[a-z]+ing)|^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*")
"""Matches a prefix such as 'w/c', 'week ending' or a weekday."""
_SIGNATURE_SYMBOLS = {
    r"\b\d{4}\b|%[YG]": "Y",
    r"\b\d\d?\b|%[dmyVu]": "N",
    rf"\b{_MONTH_NAME_PATTERN}\b|%b": "B",
}
TIME_OF_DAY_PATTERN = re.compile(
    r"([01]?\d|2[0-4])(?::([0-5]\d)|(?= ?[ap]m))(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)? ?"
    r"(z|utc|[-+]\d\d(?::?\d\d)?)?"
)
"""Matches a lowercase time of day. The groups are hour, minute, second, am or pm, and UTC offset."""
_TIME_SUFFIX_PATTERN = re.compile(rf"(?:t|,? +|:(?=\d\d:\d\d:))({TIME_OF_DAY_PATTERN.pattern})$")
"""Matches the time of day after a date. SAS separates the two with a colon."""
_DOTTED_TIME_SUFFIX_PATTERN = re.compile(r"(?<=\d\d[ t])\d\d?(?:\.\d\d){1,2}$")
"""Matches a time such as 18.00 or 18.00.00 after a date."""
_ISO_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:[T ](?!24)\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?", re.ASCII)
_NUMBER_PATTERN = re.compile(r"[-+].*|[\d,]*(\.\d{0,3})?")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_PREFERRED_ZONES = (
    "Europe/London",
    "Europe/Berlin",
    "America/New_York",
    "America/Chicago",
    "America/Los_Angeles",
)
"""Many time zones have identical offsets, so these well-known ones are tried first."""


@lru_cache(maxsize=4096)
def _compute_signature(text: str) -> str:
    """Replace the tokens of a normalized date or a format by Y (year), B (month name) and N (number)."""
    for pattern, symbol in _SIGNATURE_SYMBOLS.items():
        text = re.sub(pattern, symbol, text)
    return text


_DATE_SIGNATURES = {
    _compute_signature(date_format)
    for date_format in (*_DAY_FORMATS, *_MONTH_FORMATS, *_QUARTER_FORMATS, *_FORMATS_BY_DAYFIRST[True])
}


@lru_cache(maxsize=4096)
def _normalize_token(token: str) -> str:
    """Shorten 'september' to 'sep' and '1st' to '1'."""
    return token[:3] if re.fullmatch(_MONTH_NAME_PATTERN, token) else re.sub(r"(?<=\d)\D+", "", token)


def _normalize_date(text: str) -> str:
    """Convert a lowercase date to space-separated tokens. Represent an ISO week by its Monday."""
    tokens = list(map(_normalize_token, _TOKEN_PATTERN.findall(_PREFIX_PATTERN.sub("", text))))
    is_iso_week = tokens[-2:-1] == ["w"]
    return " ".join([*tokens, "1"] if is_iso_week else tokens)


def _split_date_and_time(text: str) -> tuple[str, str]:
    """Split `text`, in lowercase. Represent a range such as '1 May 2024 - 7 May 2024' by its start."""
    text = text.lower()
    start, _, end = text.partition(" - ")
    if min(len(start), len(end)) >= _MIN_RANGE_ENDPOINT_LENGTH and not TIME_OF_DAY_PATTERN.fullmatch(end):
        text = start
    text = _DOTTED_TIME_SUFFIX_PATTERN.sub(lambda time: time[0].replace(".", ":"), text)
    match = _TIME_SUFFIX_PATTERN.search(text) if ":" in text or text.endswith("m") else None
    return (text[: match.start()], match[1]) if match else (text, "")


def is_date_like(text: str) -> bool:
    """Return whether the tokens of `text` match a supported date format. The values are not validated."""
    date, _ = _split_date_and_time(text[:_MAX_DATE_LENGTH].strip())
    return (
        not _NUMBER_PATTERN.fullmatch(date) and _compute_signature(_normalize_date(date)) in _DATE_SIGNATURES
    )


def parse_time_of_day(text: str) -> tuple[int, str]:
    """Return the nanoseconds since midnight and the UTC offset string, or (0, "") if `text` is no time."""
    match = TIME_OF_DAY_PATTERN.match(text)
    if match is None:
        return 0, ""
    hour, minute, second, meridiem, utc_offset = match.groups("")
    hours = int(hour) % 12 + 12 * (meridiem == "pm") if meridiem else int(hour)
    nanoseconds = hours * HOUR + int(minute or 0) * MINUTE + round(float(second or 0) * SECOND)
    return nanoseconds, "Z" if utc_offset in ("z", "utc") else utc_offset


def parse_dates(
    texts: list[str],
    *,
    date_format: str | None,
    dayfirst: bool | None,
    may_be_years: bool,
    is_format_optional: bool = False,
) -> tuple[pd.DatetimeIndex, TimeEncoding, InferredOptions]:
    """Return the dates (NaT for an invalid text), their encoding, and the options that were inferred.

    If `is_format_optional` and `date_format` does not match every text, infer the format instead. Unless
    `may_be_years`, raise `InputError` for yearly dates whose year could be a day, such as 'Jan-10'.
    """
    if date_format is not None:
        dates, encoding = parse_dates_with_format(texts, date_format)
        if not (is_format_optional and dates.hasnans):
            return dates, encoding, {}
    if all(map(_ISO_PATTERN.fullmatch, texts)):
        return pd.to_datetime(texts, format="ISO8601", errors="coerce"), NAIVE_DATETIME, {}

    date_texts, time_texts = np.array(list(map(_split_date_and_time, texts)), object).T
    date_codes, distinct_dates = pd.factorize(date_texts)
    parser = _DateParser(list(distinct_dates), may_be_years)
    for formats, frequency in ((_MONTH_FORMATS, "M"), (_QUARTER_FORMATS, "Q")):
        months = parser.parse(formats)
        if 2 * months.count() > len(months):
            parser.check_year_is_unambiguous(months)
            if frequency == "Q":
                # Quarter q was parsed as month q. Adding 62 * (q - 1) days moves it into quarter q.
                months = months + pd.to_timedelta(62 * (months.dt.month - 1), "D")
            period_starts = pd.DatetimeIndex(months).to_period(frequency).to_timestamp()
            return period_starts[date_codes], TimeEncoding("period", frequency), {}

    days, inferred_options = parser.parse_days(dayfirst)
    time_codes, distinct_times = pd.factorize(time_texts)
    nanoseconds, offset_texts = zip(*map(parse_time_of_day, distinct_times), strict=True)
    times = pd.to_timedelta(pd.Index(nanoseconds)[time_codes], "ns")
    local_times = pd.DatetimeIndex(days.to_numpy()[date_codes]) + times
    dates, encoding = _apply_utc_offsets(local_times, pd.Index(offset_texts)[time_codes], texts)
    return dates, encoding, inferred_options


def _apply_utc_offsets(
    local_times: pd.DatetimeIndex, offset_texts: pd.Index, texts: list[str]
) -> tuple[pd.DatetimeIndex, TimeEncoding]:
    """Convert `local_times` to UTC and infer the time zone, unless all `offset_texts` are empty."""
    has_offset = offset_texts != ""
    if not has_offset.any():
        return local_times, NAIVE_DATETIME
    is_naive = ~has_offset & local_times.notna()
    if is_naive.any():
        aware_text, naive_text = texts[has_offset.argmax()], texts[is_naive.argmax()]
        raise InputError(f"Some dates have a time zone ({aware_text!r}) and some have none ({naive_text!r}).")
    codes, distinct_offsets = pd.factorize(offset_texts)
    midnights = pd.to_datetime(
        "2000-01-01T00:00" + distinct_offsets, format="ISO8601", errors="coerce", utc=True
    )
    utc_offsets = pd.Timestamp(2000, 1, 1, tz="UTC") - midnights[codes]
    dates = (local_times - utc_offsets).tz_localize("UTC")
    return dates, TimeEncoding(
        "datetime", "ns", _infer_time_zone(pd.Series(utc_offsets, dates)[dates.notna()])
    )


def _infer_time_zone(utc_offsets: pd.Series) -> str:
    """Return a time zone that has `utc_offsets` at the timestamps in its index.

    If there is none, return the maximum offset, which keeps every local midnight on its original date.
    """
    if utc_offsets.empty:
        return "UTC"
    if utc_offsets.nunique() > 1:
        utc_offsets = utc_offsets.sort_index()
        is_at_transition = (utc_offsets != utc_offsets.shift()) | (utc_offsets != utc_offsets.shift(-1))
        transitions = list(utc_offsets[is_at_transition].tail(_MAX_OFFSET_CHECKS).items())
        for name in (*_PREFERRED_ZONES, *sorted(available_timezones())):
            zone = ZoneInfo(name)
            if all(timestamp.astimezone(zone).utcoffset() == offset for timestamp, offset in transitions):
                return name
    return str(dt.timezone(utc_offsets.max()))


def parse_dates_with_format(texts: list[str], date_format: str) -> tuple[pd.DatetimeIndex, TimeEncoding]:
    """Parse `texts` with `date_format`. If it has no year, assign years that decoding omits again."""
    if re.search("%[YyG]", date_format):
        return _parse_strictly(texts, date_format), TimeEncoding(
            "datetime", "ns", "UTC" if "%z" in date_format else None
        )
    format_with_year = f"%Y {date_format}"
    leap_year_dates = _parse_strictly([f"2000 {text}" for text in texts], format_with_year)
    day_of_year = np.nan_to_num(leap_year_dates.dayofyear.to_numpy(float))
    years = (np.unwrap(day_of_year, period=366) - day_of_year).astype(int) // 366
    # February 29 must fall in a leap year.
    is_leap_day = day_of_year == 60
    years += 2000 - years[is_leap_day][0] if is_leap_day.any() else 2002
    texts_with_year = [f"{year} {text}" for year, text in zip(years, texts, strict=True)]
    return _parse_strictly(texts_with_year, format_with_year), TimeEncoding("digits", date_format)


def _parse_strictly(texts: list[str], date_format: str) -> pd.DatetimeIndex:
    try:
        return pd.to_datetime(texts, format=date_format, errors="coerce", utc="%z" in date_format)
    except (ValueError, re.error) as error:
        raise InputError(
            f"{format_option('date_format')} must be a format such as '%d.%m.%Y': {error}."
        ) from error


class _Candidate(NamedTuple):
    """The dates that result from one order of day, month and year, and the options that select it."""

    dates: pd.Series
    options: InferredOptions


class _DateParser:
    """Parses distinct date strings, given in row order. Each result is a Series indexed by the strings."""

    def __init__(self, texts: list[str], may_be_years: bool) -> None:
        self.normalized = pd.Series(list(map(_normalize_date, texts)), texts)
        # Replacing the digits makes nearly every call of `_compute_signature` a cache hit.
        self.signatures = np.array(
            [_compute_signature(text.translate(_DIGITS_TO_ZERO)) for text in self.normalized]
        )
        self.separator = re.sub(r"\w", "", texts[0])[:1]
        self.may_be_years = may_be_years

    def parse(self, formats: tuple[str, ...], *, append_leap_year: bool = False) -> pd.Series:
        """Parse each string with the first of `formats` that matches it."""
        text_suffix, format_suffix = (" 2000", " %Y") if append_leap_year else ("", "")
        dates = np.full(len(self.normalized), "NaT", "datetime64[ns]")
        for date_format in formats:
            mask = np.isnat(dates) & (self.signatures == _compute_signature(date_format))
            if mask.any():
                texts = self.normalized[mask] + text_suffix
                dates[mask] = pd.to_datetime(texts, format=date_format + format_suffix, errors="coerce")
        return pd.Series(dates, self.normalized.index)

    def parse_days(self, dayfirst: bool | None) -> _Candidate:
        """Use the order of day, month and year that parses the most strings. Break ties by even spacing."""
        unambiguous_dates = self.parse(_DAY_FORMATS)

        def parse_in_order(dayfirst: bool) -> _Candidate:
            dates = unambiguous_dates.fillna(self.parse(_FORMATS_BY_DAYFIRST[dayfirst]))
            return _Candidate(dates, {"dayfirst": dayfirst})

        if dayfirst is not None:
            return parse_in_order(dayfirst)
        day_first, month_first = parse_in_order(True), parse_in_order(False)
        candidates = [day_first, month_first]
        year_first_dates = self.parse(("%y %m %d",))
        # A single mistyped date is no evidence that the year comes first.
        parsed_count = max(day_first.dates.count(), month_first.dates.count())
        is_plausible = is_evenly_spaced(year_first_dates) or parsed_count < _MIN_PARSED_FRACTION * len(
            year_first_dates
        )
        if is_plausible and not year_first_dates.hasnans and not _is_yearly(year_first_dates):
            year_first_format = self.separator.join(["%y", "%m", "%d"])
            candidates.append(_Candidate(year_first_dates, {"date_format": year_first_format}))

        scores = [(candidate.dates.count(), is_evenly_spaced(candidate.dates)) for candidate in candidates]
        best = candidates[scores.index(max(scores))]
        self.check_year_is_unambiguous(best.dates)
        is_tied = scores[0] == scores[1] == max(scores)
        if not is_tied:
            return best
        is_ambiguous = day_first.dates.notna() & (day_first.dates != month_first.dates)
        if is_ambiguous.any():
            date = day_first.dates[is_ambiguous].iloc[0]
            raise InputError(
                f"The date {is_ambiguous.idxmax()!r} may be day first ({date.day} {date:%B}) or month first, "
                "and no other date determines the order. "
                "Set dayfirst=True or False (--dayfirst or --monthfirst)."
            )
        return _Candidate(best.dates, {})

    def check_year_is_unambiguous(self, dates: pd.Series) -> None:
        """Raise `InputError` for yearly `dates` whose year could be the day, as in 'Jan-10' or '24-01-10'."""
        if self.may_be_years or not _is_yearly(dates):
            return
        for daily_format, yearly_format in _AMBIGUOUS_FORMATS.items():
            if not self.parse((daily_format,), append_leap_year="%y" not in daily_format).hasnans:
                raise InputError(
                    f"Dates such as {self.normalized.index[0]!r} may be days or years apart. Set "
                    f"{format_option('date_format')}: "
                    f"{daily_format.replace(' ', self.separator)!r} for days, "
                    f"or {yearly_format.replace(' ', self.separator)!r} for years."
                )


def _compute_steps_in_days(dates: pd.Series) -> pd.Series:
    return dates.dt.as_unit("s").diff().abs().dt.days.dropna()


def _is_yearly(dates: pd.Series) -> bool:
    return bool(_compute_steps_in_days(dates).median() > _MIN_YEARLY_STEP_DAYS)


def is_evenly_spaced(dates: pd.Series) -> bool:
    """Return whether there are at least 4 `dates`, and no step between them is far above the median step."""
    if len(dates) < 4:
        return False
    steps = _compute_steps_in_days(dates)
    return bool(steps.max() <= _MAX_EVEN_STEP_RATIO * steps.median())
