"""Convert time columns of any dtype to int64 periods with one `TimeEncoding`."""

import datetime as dt
import re
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from forecomb.arrays import Bools, Ints
from forecomb.errors import InputError
from forecomb.tables.columns.names import split_words
from forecomb.tables.columns.numbers import RowFormatter, has_fractions, is_numeric
from forecomb.tables.columns.rows import factorize
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import PeriodHints
from forecomb.tables.time.dates import is_date_like, is_evenly_spaced, parse_dates, parse_dates_with_format
from forecomb.tables.time.encoding import DAY, UNIX_EPOCH_SERIAL, YEARS_AS_DATES, TimeEncoding
from forecomb.tables.time.labels import (
    LABEL_FIELD_PATTERN,
    TOTAL_LABEL_PATTERN,
    infer_time_unit,
    parse_period_labels,
)

# Spreadsheet serial days from 1990 to 2050, and from 1970 to 2099 for a column that is named as a date.
_SERIAL_RANGE = (32_874, 55_153)
_NAMED_SERIAL_RANGE = (25_569, 73_050)
_TEXT_SAMPLE_SIZE = 200
_MAX_INTEGER_PERIOD = 1 << 61

_INTEGER = re.compile(r"-?\d{1,18}(\.0*)?", re.ASCII)
_DIGIT_FORMATS = ("%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d")
_VALID_DATE = "a date between the years 1678 and 2261"


class ParsedPeriods(NamedTuple):
    periods: list[Ints]
    """One array per column, which may share memory with the column."""
    clock: TimeEncoding
    date_options: dict[str, Any]
    """The values of `dayfirst` and `date_format` that the columns revealed, for reading a later table."""

    @property
    def label_cycle(self) -> int | None:
        """The number of labels per year, if the periods are labels that include the year."""
        return self.clock.cycle if self.clock.is_absolute and not self.clock.has_dates else None


def is_date_column(column: pd.Series) -> bool:
    """Return whether `column` has a date dtype, or one of its first two distinct texts is a date."""
    if _is_text_or_object(column):
        return any(map(is_date_like, sample_texts(column, 2)))
    return column.dtype.kind in "MO"


def has_periods(column: pd.Series, column_name: str = "") -> bool:
    """Return whether `column` can be parsed as periods: whole numbers, dates or period labels."""
    if is_numeric(column):
        return not has_fractions(column) or _convert_fractional_times(column) is not None
    return is_date_column(column) or bool(
        (texts := sample_texts(column)) and parse_period_labels(texts, column_name)
    )


def are_unambiguous_periods(texts: list[str]) -> bool:
    """Return whether `texts` can only be periods: dates, years, or labels with a time unit."""
    if all(is_date_like(text) or re.fullmatch(r"(19|20)\d\d(\d\d){0,2}", text) for text in texts[:20]):
        return bool(texts)
    if (parsed_labels := parse_period_labels(texts)) is None:
        return False
    clock = parsed_labels[1]
    has_calendar_fields = re.search(r"\{month|\{weekday|\{year\}.\{[np]", clock.detail)
    return bool(
        has_calendar_fields
        or infer_time_unit(LABEL_FIELD_PATTERN.sub(" ", texts[0]), allow_initials=clock.cycle > 1)
    )


def sample_texts(column: pd.Series, limit: int | None = None) -> list[str]:
    """Return up to `limit` distinct texts from the first rows of `column`, without the labels of totals."""
    cells = np.asarray(column.array[:_TEXT_SAMPLE_SIZE], object)
    texts = dict.fromkeys(map(str.strip, map(str, cells[pd.notna(cells)])))
    return list(islice((text for text in texts if text and not TOTAL_LABEL_PATTERN.search(text)), limit))


def parse_periods(
    columns: list[pd.Series], options: TableOptions, hints: PeriodHints, format_row: RowFormatter
) -> ParsedPeriods:
    """Parse `columns`: the time column, optionally followed by the cutoff column.

    The encoding is detected while parsing, because only a full parse tells whether a format fits every row.
    """
    if len(columns) == 2 and is_date_column(columns[1]) and not is_date_column(columns[0]):
        # Integers such as 2024 or 202401 can be compared with dates only after they are decoded.
        period_options = replace(options, date_format=None) if is_numeric(columns[0]) else options
        first = parse_periods(
            columns[:1], period_options, replace(hints, has_years_as_dates=True), format_row
        )
        if first.clock.has_dates:
            last = parse_periods(columns[1:], options, hints, format_row)
            _check_comparable(columns, first, last)
            return ParsedPeriods(
                first.periods + last.periods, first.clock, last.date_options | first.date_options
            )
    text_columns = [column for column in columns if _is_text_or_object(column)]
    parsed_texts = iter(_parse_text_columns(text_columns, options, hints, format_row) if text_columns else ())
    parsed = [
        next(parsed_texts) if _is_text_or_object(column) else _parse_typed_column(column, format_row)
        for column in columns
    ]
    first, last = parsed[0], parsed[-1]
    _check_comparable(columns, first, last)
    periods, clock = [result.periods[0] for result in parsed], first.clock
    if clock.kind == "integer":
        periods, clock = _decode_integers(periods, str(columns[0].name), options, hints)
    date_options = {**last.date_options, **first.date_options}
    if clock == TimeEncoding("digits", "%y%m%d"):
        # A later table may be too short to show that 240131 is a date.
        date_options["date_format"] = clock.detail
    return ParsedPeriods(periods, clock, date_options)


def _check_comparable(columns: list[pd.Series], first: ParsedPeriods, last: ParsedPeriods) -> None:
    first.clock.check_comparable(last.clock, f"Column {columns[0].name!r}", f"column {columns[-1].name!r}")


def _convert_fractional_times(column: pd.Series) -> pd.Series | None:
    """Convert spreadsheet times such as 45322.375, or R's months and quarters such as 2024.083."""
    numbers = column.astype(float)
    if _SERIAL_RANGE[0] <= numbers.min() <= numbers.max() <= _SERIAL_RANGE[1]:
        return pd.to_datetime(numbers - UNIX_EPOCH_SERIAL, unit="D").dt.round("s")
    if not numbers.between(1900, 2100).all() or (12 * numbers - (12 * numbers).round()).abs().max() > 0.05:
        return None
    months = (12 * (numbers - 1970)).round().astype(int).to_numpy()
    periods = pd.PeriodIndex.from_ordinals(months, freq="M").asfreq("M" if np.any(months % 3) else "Q")
    return pd.Series(periods, name=column.name)


def _decode_integers(
    periods: list[Ints], column_name: str, options: TableOptions, hints: PeriodHints
) -> tuple[list[Ints], TimeEncoding]:
    """Decode integers as counts, years, serial days, dates like 20240131, or weeks like 202352 and 2352."""
    is_count = str(options.freq).isdecimal() and not hints.label_cycle
    if is_count and hints.is_format_inherited:
        return periods, TimeEncoding("integer")
    low, high = min(values.min() for values in periods), max(values.max() for values in periods)
    unit = infer_time_unit(column_name)
    is_subannual = unit in ("week", "month", "quarter")
    is_year = (1900 <= low <= high <= 2100 and not is_subannual) or (unit == "year" and low > 1000)
    if is_year and hints.has_years_as_dates and 1678 <= low <= high <= 2261:
        years = [(values - 1970).astype("datetime64[Y]") for values in periods]
        return [values.astype("datetime64[ns]").view(np.int64) for values in years], YEARS_AS_DATES
    if is_year or hints.label_cycle == 1:
        return periods, TimeEncoding("integer", cycle=1)
    if low < (1001 if is_subannual else 10_001) or is_count:
        return periods, TimeEncoding("integer")
    first_serial, last_serial = _NAMED_SERIAL_RANGE if "date" in split_words(column_name) else _SERIAL_RANGE
    if first_serial <= low <= high <= last_serial and unit != "hour" and not options.date_format:
        return [(values - UNIX_EPOCH_SERIAL) * DAY for values in periods], TimeEncoding("serial")
    codes, distinct = pd.factorize(np.concatenate(periods), sort=True)
    may_be_weeks = hints.label_cycle or unit in ("week", "quarter")
    if low > 10**6 or not may_be_weeks:
        for date_format in filter(None, (options.date_format, *_DIGIT_FORMATS)):
            dates = _parse_digit_dates(distinct, date_format, is_explicit=date_format == options.date_format)
            if dates is not None:
                return np.split(dates[codes], len(periods)), TimeEncoding("digits", date_format)
    has_year_prefix = (high < 2200_00 and (unit or low > 1900_00)) or (unit == "period" and high < 2200_000)
    if has_year_prefix:
        year_width = 4 if low > 10**4 else 2
        labels = [f"{text[:year_width]}\0{text[year_width:]}" for text in distinct.astype(str)]
        if parsed_labels := parse_period_labels(labels, column_name, hints.label_cycle):
            counts, clock = parsed_labels
            return np.split(counts[codes], len(periods)), clock
    return periods, TimeEncoding("integer")


def _parse_digit_dates(numbers: Ints, date_format: str, *, is_explicit: bool) -> Ints | None:
    """Parse the ascending `numbers` as dates, or return None unless `date_format` fits them all.

    A format without a century must also give evenly spaced dates, unless the user passed it (`is_explicit`).
    """
    width = len(f"{dt.date(2000, 1, 1):{date_format}}")
    extremes = [str(number).zfill(width if is_explicit else 0) for number in numbers[[0, -1]]]
    if (
        any(len(text) != width for text in extremes)
        or parse_dates_with_format(extremes, date_format)[0].hasnans
    ):
        return None
    dates = parse_dates_with_format([str(number).zfill(width) for number in numbers], date_format)[0]
    if dates.hasnans or dates.year.min() < 1900 or dates.year.max() > 2199:
        return None
    # 200101 to 200131 may be the days of January 2020 or the weeks of 2001.
    may_be_weeks = 1900_00 < numbers[0] < 2200_00 and np.ptp(numbers) < 53
    if is_explicit or "%y" not in date_format or (is_evenly_spaced(dates.to_series()) and not may_be_weeks):
        return dates.as_unit("ns").asi8
    return None


def _is_text_or_object(column: pd.Series) -> bool:
    return column.dtype.kind in "OUS" and not isinstance(column.dtype, pd.PeriodDtype)


def _raise_if_invalid(is_invalid: Bools, column: pd.Series, format_row: RowFormatter, expected: str) -> None:
    if not is_invalid.any():
        return
    row = int(is_invalid.argmax())
    cell = column.iloc[row]
    if pd.isna(cell) is True or not str(cell).strip():
        raise InputError(f"Column {column.name!r} is empty for {format_row(row)}.")
    raise InputError(
        f"Column {column.name!r} holds {str(cell)[:60]!r} for {format_row(row)}: not {expected}."
    )


def _is_out_of_bounds(dates: pd.Index) -> Bools:
    """Return a mask of the `dates` that are missing or that int64 nanoseconds cannot represent."""
    return ~np.asarray((dates.year >= 1678) & (dates.year <= 2261))


def _parse_typed_column(column: pd.Series, format_row: RowFormatter) -> ParsedPeriods:
    _raise_if_invalid(np.asarray(pd.isna(column.array)), column, format_row, "a period")
    if has_fractions(column) and (times := _convert_fractional_times(column)) is not None:
        column = times
    if is_numeric(column):
        numbers = column.to_numpy()
        if (
            numbers.dtype.kind == "f"
            or max(-float(numbers.min()), float(numbers.max())) > _MAX_INTEGER_PERIOD
        ):
            is_invalid = (numbers != np.floor(numbers)) | (
                np.abs(numbers.astype(float)) > _MAX_INTEGER_PERIOD
            )
            _raise_if_invalid(is_invalid, column, format_row, "a date or a whole number of up to 18 digits")
        return ParsedPeriods([numbers.astype(np.int64, copy=False)], TimeEncoding("integer"), {})
    if isinstance(column.dtype, pd.PeriodDtype):
        codes, periods = pd.factorize(column)
        _raise_if_invalid(_is_out_of_bounds(periods)[codes], column, format_row, _VALID_DATE)
        starts = periods.to_timestamp().as_unit("ns").asi8
        return ParsedPeriods([starts[codes]], TimeEncoding("period", periods.freqstr), {})
    if column.dtype.kind != "M":
        raise InputError(f"Column {column.name!r} has dtype {column.dtype}; expected dates or whole numbers.")
    arrow_type = column.dtype.pyarrow_dtype if isinstance(column.dtype, pd.ArrowDtype) else None
    timestamps = (column if arrow_type is None else pa.array(column).to_pandas(date_as_object=False)).array
    ticks, nanoseconds_per_tick = timestamps.view(np.int64), pd.Timedelta(1, timestamps.unit).value
    if _is_out_of_bounds(timestamps[[ticks.argmin(), ticks.argmax()]]).any():
        _raise_if_invalid(_is_out_of_bounds(timestamps), column, format_row, _VALID_DATE)
    if arrow_type is not None and pa.types.is_date(arrow_type):
        clock = TimeEncoding("date")
    else:
        clock = TimeEncoding("datetime", timestamps.unit, pa.timestamp("ns", timestamps.tz).tz)
    return ParsedPeriods([ticks if nanoseconds_per_tick == 1 else ticks * nanoseconds_per_tick], clock, {})


def _parse_text_columns(
    columns: list[pd.Series], options: TableOptions, hints: PeriodHints, format_row: RowFormatter
) -> list[ParsedPeriods]:
    """Parse text or object `columns` jointly, since one may resolve the day-month order of the other."""
    column_codes: list[Ints] = []
    cells: list[object] = []
    for column in columns:
        codes, distinct = factorize(column)
        _raise_if_invalid(codes < 0, column, format_row, "a period")
        column_codes.append(codes + len(cells))
        cells += distinct.tolist()
    texts, column_name = [str(cell).strip() for cell in cells], str(columns[0].name)
    is_integer = np.array(list(map(_INTEGER.fullmatch, texts)), bool)
    date_options: dict[str, Any] = {}
    if 2 * is_integer.sum() > len(texts) and not options.date_format:
        integers = [
            int(text.split(".")[0]) if is_valid else 0
            for text, is_valid in zip(texts, is_integer, strict=True)
        ]
        periods, clock = np.array(integers), TimeEncoding("integer")
        is_invalid, expected = ~is_integer, "a whole number"
    elif parsed_labels := _parse_labels(texts, column_name, options, hints):
        periods, clock = parsed_labels
        is_invalid, expected = np.zeros(len(texts), bool), "a label"
    else:
        may_be_years = infer_time_unit(column_name) == "year"
        dates, clock, date_options = _parse_date_texts(texts, options, hints, may_be_years=may_be_years)
        is_invalid = _is_out_of_bounds(dates)
        periods = dates.where(~is_invalid).as_unit("ns").asi8
        expected = (
            f"{_VALID_DATE} or a label, in the format of the other rows. "
            f"Correct it, or set {format_option('date_format')}"
        )
        if all(type(cell) is dt.date for cell in cells):
            clock = TimeEncoding("date")
    for column, codes in zip(columns, column_codes, strict=True):
        _raise_if_invalid(is_invalid[codes], column, format_row, expected)
    return [ParsedPeriods([periods[codes]], clock, date_options) for codes in column_codes]


def _parse_date_texts(
    texts: list[str], options: TableOptions, hints: PeriodHints, *, may_be_years: bool
) -> tuple[pd.DatetimeIndex, TimeEncoding, dict[str, Any]]:
    return parse_dates(
        texts,
        date_format=options.date_format,
        dayfirst=options.dayfirst,
        is_format_optional=hints.is_format_inherited,
        may_be_years=may_be_years,
    )


def _parse_labels(
    texts: list[str], column_name: str, options: TableOptions, hints: PeriodHints
) -> tuple[Ints, TimeEncoding] | None:
    """Parse `texts` as period labels, or return None if they are dates.

    Some labels resemble dates: '2001-02' followed by '2002-03' is a fiscal year, and '2023-37' is a week.
    """
    resembles_date = is_date_like(texts[0])
    if options.date_format or (resembles_date and len(LABEL_FIELD_PATTERN.findall(texts[0])) > 2):
        return None
    parsed_labels = parse_period_labels(texts, column_name, hints.label_cycle)
    if parsed_labels is None or not resembles_date:
        return parsed_labels
    cycle = parsed_labels[1].cycle
    is_fiscal_year = cycle == 1 and len(texts) > 1
    if cycle == hints.label_cycle or is_fiscal_year:
        return parsed_labels
    dates = _parse_date_texts(texts, options, hints, may_be_years=True)[0]
    return parsed_labels if dates.hasnans else None
