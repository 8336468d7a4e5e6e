"""Infer the columns that identify a series, and detect those that identify a forecaster or a window."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.names import format_names
from forecomb.tables.columns.numbers import has_fractions, is_numeric
from forecomb.tables.columns.rows import encode_rows
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.inference.roles import find_unassigned_columns
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option

# Heuristic thresholds.
# The number of series on which a conventionally named id column is tested for uniqueness.
_SAMPLED_SERIES_COUNT = 50
# The number of dates on which an integer id is tested for being a horizon.
_SAMPLED_DATE_COUNT = 12
# Keys that distinguish this fraction of the rows suffice, and the remaining rows are duplicates.
_MIN_DISTINCT_FRACTION = 0.9
# A column with fewer rows per value than this is a row number, unless the table has a single period.
_MIN_ROWS_PER_ID = 1.5
# Forecasters or windows must give at least this many rows per series and period on average.
_MIN_ROWS_PER_ACTUAL = 1.5


class _Candidates(NamedTuple):
    """The columns that may be part of the id, in order of preference."""

    id_named: list[str]
    text: list[str]
    integer: list[str]

    @property
    def columns(self) -> list[str]:
        return self.id_named + self.text + self.integer


def infer_id_columns(table: InputTable, options: TableOptions) -> TableOptions:
    """Set `id_col`, if it is unset, to the fewest unassigned columns that make each row's keys unique."""
    return (
        options if options.id_col is not None else replace(options, id_col=_find_id_columns(table, options))
    )


def _find_id_columns(table: InputTable, options: TableOptions) -> list[str]:
    conventional = find_unassigned_columns(table, options, names.ID)[:1]
    candidates = _collect_candidates(table, options, excluded=conventional)
    keys = (
        options.get_column_names(
            "time_col", "cutoff_col", "horizon_col", "model_col", "quantile_col", "category_col", "sample_col"
        )
        + conventional
    )
    if not candidates.columns or (conventional and (options.time_col is None or _are_unique(table, keys))):
        return conventional
    if options.time_col is not None and (additional := _select_key_columns(table, keys, candidates)):
        return [name for name in table.columns if name in conventional + additional]
    # No period repeats. A candidate whose values rarely repeat is a row number.
    id_cols = conventional or [
        name for name in candidates.id_named if 2 * table.count_distinct([name]) <= table.n_rows
    ]
    if options.time_col is None and not id_cols:
        id_cols = [name for name in candidates.text if _has_equal_groups(table, name)]
        if len(id_cols) > 1:
            raise InputError(
                f"Any of {format_names(id_cols)} may name the series. Set {format_option('id_col')}."
            )
    return id_cols


def _collect_candidates(table: InputTable, options: TableOptions, excluded: list[str]) -> _Candidates:
    candidates = _Candidates([], [], [])
    for name in find_unassigned_columns(table, options):
        column = table.columns[name]
        if name in excluded or has_fractions(column):
            continue
        if names.split_words(name)[-1] in names.MAYBE_ID:
            candidates.id_named.append(name)
        elif not names.is_auxiliary(name) and not column.hasnans:
            if is_text_column(column):
                candidates.text.append(name)
            elif is_numeric(column) and names.normalize_column_name(name) not in names.VALUE:
                candidates.integer.append(name)
    return candidates


def _has_equal_groups(table: InputTable, name: str) -> bool:
    """Return whether column `name` splits the rows into several groups of the same size, above 1."""
    group_sizes = np.bincount(encode_rows([table.columns[name]]).codes)
    return bool(len(group_sizes) > 1 and group_sizes.min() == group_sizes.max() > 1)


def _are_unique(table: InputTable, keys: list[str]) -> bool:
    """Return whether `keys`, of which the last is the id, are unique in the first series."""
    series_codes = encode_rows([table.columns[keys[-1]]]).codes
    sample = table.take_rows(np.flatnonzero(series_codes < _SAMPLED_SERIES_COUNT))
    return sample.count_distinct(keys) == sample.n_rows


def _select_key_columns(table: InputTable, keys: list[str], candidates: _Candidates) -> list[str]:
    """Return the fewest `candidates` to add to `keys`, by backward elimination."""
    count_distinct = partial(table.count_distinct, cache={})
    period_count, row_count = count_distinct(keys), table.n_rows
    if period_count == row_count:
        return []
    cardinalities = {name: count_distinct([name]) for name in candidates.columns}
    max_cardinality = row_count / min(period_count, _MIN_ROWS_PER_ID)
    eligible = [name for name, cardinality in cardinalities.items() if cardinality <= max_cardinality]
    selected = [name for name in eligible if name not in candidates.integer]
    distinct_count = count_distinct(keys + selected)
    # Integer columns are added only if many rows repeat, so that a flag or a count cannot hide duplicates.
    if distinct_count < _MIN_DISTINCT_FRACTION * row_count:
        selected, distinct_count = eligible, count_distinct(keys + eligible)

    def get_preference(name: str) -> tuple[bool, bool, int]:
        return name in candidates.id_named, name in candidates.text, -cardinalities[name]

    for name in sorted(selected, key=get_preference):
        remaining = [other for other in selected if other != name]
        if count_distinct(keys + remaining) == distinct_count:
            selected = remaining
    # Integers are ids only if their series cover at least half of the periods on average. Forecasters are
    # exempt, since they enter and leave a survey.
    series_cols = [name for name in selected if not names.is_forecaster(name)]
    if distinct_count == row_count and count_distinct(series_cols) * period_count <= 2 * row_count:
        return selected
    return [name for name in selected if name not in candidates.integer]


def infer_forecaster_column(
    table: InputTable, options: TableOptions, inferred_ids: list[str]
) -> TableOptions:
    """Move one of `inferred_ids` to `model_col` if its name or the actuals show it to be a forecaster."""
    for name in sorted(inferred_ids, key=names.is_forecaster, reverse=True):
        if names.is_forecaster(name) or has_shared_actuals(table, options, name):
            return replace(
                options, id_col=[other for other in options.id_cols if other != name], model_col=name
            )
    return options


def raise_if_ids_are_windows(table: InputTable, options: TableOptions, inferred_ids: list[str]) -> None:
    """Raise `InputError` if one of `inferred_ids` numbers backtest windows or lags.

    Treating those as series would hide the cutoffs and allow look-ahead.
    """
    if options.time_col is None or options.has_cutoff:
        return
    count_distinct = partial(table.count_distinct, cache={})
    for name in inferred_ids:
        full_grid_size = count_distinct([options.time_col]) * count_distinct([name])
        is_staggered = count_distinct([options.time_col, name]) < full_grid_size
        is_window = (is_staggered or "lag" in names.split_words(name)) and has_shared_actuals(
            table, options, name
        )
        if is_window or _is_horizon_after_issue_date(table, options, name):
            raise InputError(
                f"Rows that differ in {name!r} have the same actuals, so they appear to be forecasts of one "
                f"series that were made at different times. Set {format_option('cutoff_col')} (to "
                f"{options.time_col!r} if that is when they were made) or "
                f"{format_option('horizon_col')} or, if they are separate series, {format_option('id_col')}."
            )


def _is_horizon_after_issue_date(table: InputTable, options: TableOptions, id_col: str) -> bool:
    """Return whether the actual depends only on the sum of the date's index and the integer `id_col`."""
    column = table.columns[id_col]
    if options.target_col is None or not is_numeric(column) or names.is_row_label(id_col):
        return False
    date_index = encode_rows(table.get_columns(options.get_column_names("time_col"))).codes
    rows = np.flatnonzero(date_index < _SAMPLED_DATE_COUNT)
    columns = {name: table.columns[name].iloc[rows] for name in (*options.id_cols, options.target_col)}
    # Dates are indexed in order of appearance, which may be ascending or descending.
    return any(
        has_shared_actuals(
            table.with_columns({**columns, str(options.time_col): pd.Series(columns[id_col] + offsets)}),
            options,
            id_col,
        )
        for offsets in (date_index[rows], -date_index[rows])
    )


def has_shared_actuals(table: InputTable, options: TableOptions, id_col: str) -> bool:
    """Return whether rows that differ only in `id_col` are common and always have the same actual."""
    if options.target_col is None or options.time_col is None:
        return False
    observed = table.take_rows(np.flatnonzero(table.columns[options.target_col].notna()))
    count_distinct = partial(observed.count_distinct, cache={})
    if observed.n_rows < 4 or count_distinct([options.target_col]) < 2:
        return False
    other_keys = [name for name in options.id_cols if name != id_col] + [options.time_col]
    period_count = count_distinct(other_keys)
    if count_distinct([*other_keys, id_col]) < _MIN_ROWS_PER_ACTUAL * period_count:
        return False
    return count_distinct([*other_keys, options.target_col]) == period_count
