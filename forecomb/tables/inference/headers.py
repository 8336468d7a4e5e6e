"""Find the periods among the column names of a wide table."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.arrays import Floats
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.inference.roles import find_unassigned_columns
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions
from forecomb.tables.time.dates import TIME_OF_DAY_PATTERN, parse_time_of_day
from forecomb.tables.time.encoding import MINUTE
from forecomb.tables.time.labels import LABEL_FIELD_PATTERN, parse_period_labels
from forecomb.tables.time.periods import are_unambiguous_periods

# Columns form a daily profile if adjacent ones differ by less than this fraction of opposite ones.
_MAX_ADJACENT_DISTANCE_RATIO = 0.75

_MINUTES_PER_DAY = 24 * 60


class PeriodHeaders(NamedTuple):
    columns: list[str]
    is_unambiguous: bool = False
    """True for names such as 'Week 1' or dates, and false for mere numbering such as 'V2'."""


def find_period_headers(table: InputTable, options: TableOptions, *, allow_short: bool) -> PeriodHeaders:
    """Find the largest group of columns whose names may be periods.

    A group needs two unambiguous or three numbered names, unless `allow_short` is true.
    """
    headers = _find_largest_name_group(table, find_unassigned_columns(table, options))
    if not headers or (len(headers) == 1 and not allow_short):
        return PeriodHeaders([])
    if are_unambiguous_periods(headers):
        # pandas appends ".1" to the second of two columns with the same name.
        if f"{headers[0]}.1" in table.columns:
            raise InputError(f"Two columns are named {headers[0]!r}. Add the year to each period's name.")
        _raise_if_period_is_misspelled(table, headers)
        return PeriodHeaders(headers, is_unambiguous=True)
    if (len(headers) == 2 and not allow_short) or names.is_row_label(LABEL_FIELD_PATTERN.sub("", headers[0])):
        return PeriodHeaders([])
    parsed_labels = parse_period_labels(headers)
    # Spreadsheet serial days may be a week or a month apart.
    increments = (1, 7, 28, 29, 30, 31) if headers[0].isdecimal() else (1,)
    is_consecutive = parsed_labels and np.isin(np.abs(np.diff(parsed_labels[0])), increments).all()
    return PeriodHeaders(headers if is_consecutive else [])


def _find_largest_name_group(table: InputTable, candidates: list[str]) -> list[str]:
    """Return the most `candidates` whose names differ only in numbers, month names or weekday names."""
    names_by_pattern = defaultdict(list)
    for name in candidates:
        names_by_pattern[LABEL_FIELD_PATTERN.sub("#", name.lower())].append(name)
    groups = [
        group
        for pattern, group in names_by_pattern.items()
        if "#" in pattern and not names.is_unnamed(group[0])
    ]
    # In M4's files the id column V1 is numbered like the periods.
    groups = [group[1:] if is_text_column(table.columns[group[0]]) else group for group in groups]
    return max(groups, key=len, default=[])


def _raise_if_period_is_misspelled(table: InputTable, headers: list[str]) -> None:
    """Raise `InputError` if other columns occupy exactly the positions of periods that `headers` skips."""
    if not (parsed_labels := parse_period_labels(headers)):
        return
    column_names = list(table.columns)
    distances = np.diff(pd.Index(column_names).get_indexer(headers))
    is_before_gap = (distances > 1) & (distances == np.diff(parsed_labels[0]))
    if is_before_gap.any():
        previous = headers[is_before_gap.argmax()]
        raise InputError(
            f"Column {column_names[column_names.index(previous) + 1]!r} is between periods such as "
            f"{previous!r}, but has another format. "
            "Months must have English names, or be written like '2024-05'."
        )


def find_time_of_day_headers(table: InputTable, options: TableOptions) -> dict[str, int]:
    """Map each column that is named by a time of day to its minutes since midnight."""
    unassigned = find_unassigned_columns(table, options)
    minutes = {
        name: parse_time_of_day(name.lower())[0] // MINUTE
        for name in unassigned
        if TIME_OF_DAY_PATTERN.match(name.lower())
    }
    if len(minutes) > 2:
        # If the last time is midnight, each time labels the end of its interval.
        last = list(minutes)[-1]
        return minutes | {last: minutes[last] or _MINUTES_PER_DAY}
    headers = _find_largest_name_group(table, unassigned)
    count = len(headers)
    numbers = [int(match[0]) for name in headers if (match := re.search(r"\d{1,9}", name))]
    if count not in (24, 48, 96) or numbers not in ([*range(count)], [*range(1, count + 1)]):
        return {}
    prefix = names.normalize_column_name(LABEL_FIELD_PATTERN.sub("", headers[0]))
    is_named_hour = prefix in ("h", "he", "hr", "hour")
    if is_named_hour or _is_cyclic_profile(np.array([table.read_numbers(name, options) for name in headers])):
        return {
            name: number * _MINUTES_PER_DAY // count for name, number in zip(headers, numbers, strict=True)
        }
    if prefix:
        return {}
    raise InputError(
        f"Columns {headers[0]!r} to {headers[-1]!r} may be the times of each day, or series. "
        f"Rename them like 'Hour {headers[0]}' or like 'Series {headers[0]}'."
    )


def _is_cyclic_profile(values: Floats) -> bool:
    """Return whether `values` (n_columns, n_days) vary smoothly and cyclically along the first axis."""
    adjacent_distances = np.nansum(np.abs(values - np.roll(values, 1, axis=0)), axis=1)
    opposite_distances = np.nansum(np.abs(values - np.roll(values, len(values) // 2, axis=0)), axis=1)
    return bool(adjacent_distances.max() < _MAX_ADJACENT_DISTANCE_RATIO * opposite_distances.mean())
