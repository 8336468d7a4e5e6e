"""Find the columns that hold the period, by their names or else by how their values count."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.names import format_names
from forecomb.tables.columns.numbers import has_fractions, is_numeric
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.inference.roles import find_unassigned_columns
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.time.dates import TIME_OF_DAY_PATTERN
from forecomb.tables.time.labels import LABEL_FIELD_PATTERN, infer_time_unit
from forecomb.tables.time.periods import are_unambiguous_periods, has_periods, is_date_column, sample_texts

# Heuristic thresholds.
# Only this many leading columns are searched for counters, which keeps wide tables fast.
_SEARCHED_COLUMN_COUNT = 12
# The fraction of a counter's changes that must be regular increments or wraparounds.
_MIN_REGULAR_CHANGE_FRACTION = 0.7
# The number of distinct values that a counter with an arbitrary name must have.
_MIN_COUNTER_VALUE_COUNT = 8
# No value of such a counter may have more rows than this multiple of the median.
_MAX_ROW_COUNT_RATIO = 1.5
# A time-of-day column must multiply the number of distinct keys by more than this.
_MIN_ROWS_PER_DAY = 1.5

_UNIT_BY_MAXIMUM = {4: "quarter", 12: "month", 13: "period", 52: "week", 53: "week"}


class TimeColumns(NamedTuple):
    columns: list[str]
    """The column of periods, or the columns that each hold a component of the period."""
    warning: str | None = None
    """A message for the user, if the columns were identified by their values alone."""


def find_time_columns(table: InputTable, options: TableOptions) -> TimeColumns:
    """Find the columns that hold the period, except for a separate time of day."""
    if conventional := find_unassigned_columns(table, options, names.TIME):
        return TimeColumns(conventional[:1])
    unassigned = find_unassigned_columns(table, options)
    if date_columns := _find_date_columns(table, unassigned):
        return TimeColumns(date_columns)
    unit_named = [
        name for name in unassigned if infer_time_unit(name) and has_periods(table.columns[name], name)
    ]
    column_by_unit = {infer_time_unit(name): name for name in reversed(unit_named)}
    if "time" in column_by_unit:
        return TimeColumns([column_by_unit["time"]])
    label_columns = _find_label_columns(table, [name for name in unassigned if name not in unit_named])
    counter_by_unit, warning = find_calendar_columns(table, unassigned), None
    if "year" in counter_by_unit:
        column_by_unit.setdefault("year", counter_by_unit["year"])
        if len(column_by_unit) == 1 and not label_columns:
            _validate_calendar_columns(table, counter_by_unit, unassigned)
            column_by_unit, warning = counter_by_unit, _describe_guesses(counter_by_unit)
    if {"year", "month", "day"} <= column_by_unit.keys():
        return TimeColumns([column_by_unit[unit] for unit in ("year", "month", "day")], warning)
    subannual = [
        column_by_unit[unit] for unit in ("week", "month", "period", "quarter") if unit in column_by_unit
    ]
    subannual += label_columns
    if subannual and "year" in column_by_unit:
        year_col, subannual_col = column_by_unit["year"], subannual[0]
        is_sufficient = _is_unique_across_years(table, year_col, subannual_col)
        return TimeColumns([subannual_col] if is_sufficient else [year_col, subannual_col], warning)
    if "period" in column_by_unit:
        return TimeColumns([column_by_unit["period"]], warning)
    if len(column_by_unit) > 1:
        raise InputError(
            f"The period appears to be spread over the columns {format_names(unit_named)}. "
            f"Combine them into one column of dates, or set {format_option('time_col')}."
        )
    columns = [*column_by_unit.values(), *label_columns][:1] or _find_period_counter(table, unassigned)
    return TimeColumns(columns, warning)


def _find_date_columns(table: InputTable, unassigned: list[str]) -> list[str]:
    """Return the only column of dates, or none. An issue date is a candidate only if there is no other."""
    dated = [
        name
        for name in unassigned
        if names.normalize_column_name(name) not in names.CUTOFF and is_date_column(table.columns[name])
    ]
    dated = [name for name in dated if not names.is_issue_date(name)] or dated
    if len(dated) > 1:
        raise InputError(
            f"Columns {format_names(dated)} all hold dates. Set {format_option('time_col')} to the period "
            f"and, if one is the date on which a forecast was made, set {format_option('cutoff_col')}."
        )
    return dated


def _find_label_columns(table: InputTable, candidates: list[str]) -> list[str]:
    """Return the `candidates` that hold period labels such as 'Jan' or 'Week 1'."""
    columns = table.columns
    candidates = [name for name in candidates if not (names.is_row_label(name) or is_numeric(columns[name]))]
    # If no other column can be the id, a label that repeats in the second row is an id, such as M4's Q1.
    if candidates and (
        len(columns) <= 2 or sum(not has_fractions(column) for column in columns.values()) < 2
    ):
        candidates = [name for name in candidates if columns[name].iloc[:2].map(str).is_unique]
    return [name for name in candidates if are_unambiguous_periods(sample_texts(columns[name]))]


def _is_unique_across_years(table: InputTable, year_col: str, subannual_col: str) -> bool:
    """Return whether `subannual_col` includes the year, or keeps counting from one year to the next."""
    column = table.columns[subannual_col]
    if not is_numeric(column):
        return len(LABEL_FIELD_PATTERN.findall(sample_texts(column)[0])) > 1
    ranges = column.groupby(table.columns[year_col].to_numpy()).agg(["min", "max"]).to_numpy()
    return ranges.max() > 53 or (len(ranges) > 1 and bool(np.all(ranges[1:, 0] > ranges[:-1, 1])))


def _find_counters(table: InputTable, candidates: list[str]) -> dict[str, int]:
    """Return the integer `candidates` that mostly count up or down, each with its number of changes."""
    change_counts = {}
    for name in candidates[:_SEARCHED_COLUMN_COUNT]:
        column = table.columns[name].dropna()
        if is_numeric(column) and len(column) and not has_fractions(column) and np.isfinite(column).all():
            values = column.to_numpy(float)
            changes = np.diff(values)[values[1:] != values[:-1]]
            # Dates such as 45322 and 20240131 may be a week or a month apart.
            increment = np.median(changes).clip(-100, 100) if len(changes) and values.min() > 25_000 else 1
            is_wraparound = np.abs(changes) == np.ptp(values)
            regular_count = max(np.sum(is_wraparound | (changes == step)) for step in (increment, -increment))
            if regular_count >= _MIN_REGULAR_CHANGE_FRACTION * len(changes):
                change_counts[name] = len(changes)
    return change_counts


def _may_be_time_column(name: str) -> bool:
    return not (
        names.is_row_label(name) or names.normalize_column_name(name) in (*names.METADATA, *names.VALUE)
    )


def find_calendar_columns(table: InputTable, candidates: list[str]) -> dict[str, str]:
    """Map "year", "month" and other units to the `candidates` whose values count them."""
    candidates = [name for name in candidates[:_SEARCHED_COLUMN_COUNT] if is_numeric(table.columns[name])]
    first_values = {name: table.columns[name].iloc[:1].sum() for name in candidates}
    year_candidates = [name for name in candidates if 1900 <= first_values[name] <= 2100]
    if not year_candidates:
        return {}
    change_counts = _find_counters(table, list(filter(_may_be_time_column, candidates)))
    year_col = next((name for name in year_candidates if name in change_counts), None)
    if year_col is None:
        return {}
    years = table.columns[year_col].dropna()
    if years.nunique() <= np.ptp(years.to_numpy(float)):
        return {}
    column_by_unit, year_change_count = {"year": year_col}, change_counts[year_col]
    counters = list(change_counts)
    # A constant year is recognized only if it precedes the other components.
    for name in counters if year_change_count else counters[counters.index(year_col) :]:
        low, high = table.columns[name].agg(["min", "max"])
        if change_counts[name] <= year_change_count or low < 1 or high > 53:
            continue
        if "month" in column_by_unit and 28 <= high <= 31:
            column_by_unit.setdefault("day", name)
        elif high in _UNIT_BY_MAXIMUM:
            column_by_unit.setdefault(_UNIT_BY_MAXIMUM[high], name)
        elif not year_change_count and len(column_by_unit) == 1:
            column_by_unit["month" if high < 12 else "week"] = name
    # Among several columns of year-like magnitude, a short run of consecutive values may be a coincidence.
    has_similar_columns = sum(1500 < value < 2500 for value in first_values.values()) > 1
    may_be_coincidence = (
        has_similar_columns and year_change_count < 15 and table.n_rows < 12 * year_change_count
    )
    return (
        column_by_unit
        if len(column_by_unit) > 1 or (year_change_count > 1 and not may_be_coincidence)
        else {}
    )


def _validate_calendar_columns(
    table: InputTable, column_by_unit: dict[str, str], unassigned: list[str]
) -> None:
    """Raise `InputError` if a column may be either a component of the period or the series id."""
    if len(column_by_unit) > 1:
        # 12 or 52 values per year are months or weeks, but 4 or 13 may equally be regions.
        if not {"month", "week"} & column_by_unit.keys():
            raise _make_ambiguous_counter_error(table, list(column_by_unit.values())[:2])
        return
    for name in filter(_may_be_time_column, unassigned):
        may_be_months = infer_time_unit(name) == "month" or not infer_time_unit(column_by_unit["year"])
        if may_be_months and is_text_column(table.columns[name]) and table.count_distinct([name]) == 12:
            raise InputError(
                f"Column {name!r} has 12 labels in a table of years. If they are months, write them "
                f"as numbers or in English. If they are series ids, set {format_option('id_col')}."
            )


def _describe_guesses(column_by_unit: dict[str, str]) -> str | None:
    guesses = ", ".join(
        f"{name!r} for the {unit}" for unit, name in column_by_unit.items() if not infer_time_unit(name)
    )
    return f"Taken by its values: {guesses}. If wrong, set {format_option('time_col')}." if guesses else None


def _make_ambiguous_counter_error(table: InputTable, time_cols: list[str]) -> InputError:
    counter = time_cols[-1]
    return InputError(
        f"Column {counter!r} repeatedly counts up to {table.columns[counter].max():g}. If it is a "
        f"component of the period, set {format_option('time_col')} to {','.join(time_cols)!r}. "
        f"If it numbers series, set {format_option('id_col')}."
    )


def _find_period_counter(table: InputTable, unassigned: list[str]) -> list[str]:
    """Return the only column, under any name, that numbers the periods like 1, 2, 3 or 202401, 202402."""
    numeric = [name for name, column in table.columns.items() if is_numeric(column)]
    change_counts = _find_counters(table, [name for name in numeric if not names.is_auxiliary(name)])
    row_counts = {
        name: table.columns[name].value_counts() for name in change_counts if not names.is_row_label(name)
    }
    # Unlike a cumulative sum, a period counter has a similar number of rows for each value.
    counters = [
        name
        for name, counts in row_counts.items()
        if len(counts) >= _MIN_COUNTER_VALUE_COUNT and counts.max() <= _MAX_ROW_COUNT_RATIO * counts.median()
    ]
    if len(numeric) < 2 or not all(name in unassigned and _may_be_time_column(name) for name in counters):
        return []
    repeating = [name for name in counters if row_counts[name].median() > 1]
    if len(repeating) > 1:
        raise InputError(
            f"Any of {format_names(repeating)} may count the periods. Set {format_option('time_col')}."
        )
    # If another column may be the id, a counter without repeats is a row number.
    is_only_key = np.count_nonzero(list(change_counts.values())) == 1 and len(numeric) == len(table.columns)
    return repeating or (counters if is_only_key else [])


def are_date_columns(table: InputTable, time_cols: list[str]) -> bool:
    """Return whether `time_cols` are one column of dates, or the year, the month and the day."""
    return len(time_cols) == 3 or (len(time_cols) == 1 and is_date_column(table.columns[time_cols[0]]))


def is_time_of_day(name: str, column: pd.Series) -> bool:
    """Return whether `column` holds times such as 14:30, or integers under a name such as 'hour'."""
    first_cell = str(column.iloc[0]).lower()
    is_hour = first_cell.isdecimal() and re.match("(hour|hr|he)(_|$)", names.normalize_column_name(name))
    return bool(is_hour or (TIME_OF_DAY_PATTERN.fullmatch(first_cell) and not names.is_issue_date(name)))


def find_time_of_day_column(table: InputTable, options: TableOptions, date_cols: list[str]) -> list[str]:
    """Return the column of hours or times that distinguishes a series' rows within a day, or none."""
    if not are_date_columns(table, date_cols):
        return []
    keys = [*date_cols, *filter(names.is_row_label, table.columns)]
    candidates = [name for name in find_unassigned_columns(table, options) if not names.is_horizon(name)]
    explicit = [name for name in candidates if is_time_of_day(name, table.columns[name])]
    counters = [
        name
        for name in candidates[:_SEARCHED_COLUMN_COUNT]
        if name not in date_cols and _is_hour_counter(table, name)
    ]
    for name in explicit + counters:
        if table.count_distinct([*keys, name]) > _MIN_ROWS_PER_DAY * table.count_distinct(keys):
            if name not in explicit and table.columns[name].max() == 24:
                raise _make_ambiguous_counter_error(table, [*date_cols, name])
            return [name]
    return []


def _is_hour_counter(table: InputTable, name: str) -> bool:
    column = table.columns[name]
    if not _may_be_time_column(name) or column.dtype.kind not in "iu" or column.hasnans:
        return False
    return (column.min(), column.max()) in ((0, 23), (1, 24)) and _find_counters(table, [name]).get(
        name, 0
    ) > 23
