"""Unpivot tables that have a column per period or a column per series."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.names import format_names
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.inference.headers import PeriodHeaders, find_period_headers, find_time_of_day_headers
from forecomb.tables.inference.times import are_date_columns, is_time_of_day
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import ROLES
from forecomb.tables.reshaping.totals import find_total_series
from forecomb.tables.time.dates import is_date_like
from forecomb.tables.time.labels import YEAR_PATTERN, infer_time_unit
from forecomb.tables.time.periods import has_periods


class UnpivotedTable(NamedTuple):
    table: InputTable
    options: TableOptions
    """The options, with the roles of the new columns."""
    time_cols: list[str]


def unpivot_series(table: InputTable, options: TableOptions, time_cols: list[str]) -> UnpivotedTable | None:
    """Unpivot raw series that have a column per period. Return None for any other table."""
    if _has_target_column(table, options):
        return None
    has_dates = are_date_columns(table, time_cols)
    if has_dates and (minutes := find_time_of_day_headers(table, options)):
        times = pd.Index([f"{minute // 60}:{minute % 60:02}" for minute in minutes.values()], name="Time")
        return UnpivotedTable(*_stack_periods(table, options, list(minutes), times, time_cols), time_cols)
    headers = find_period_headers(table, options, allow_short=False)
    if (
        headers.is_unambiguous
        and not has_dates
        and (result := _unpivot_crosstab(table, options, headers.columns, time_cols))
    ):
        return result
    label_cols = _find_label_columns(table, options, headers.columns + time_cols)
    has_unique_labels = table.count_distinct(label_cols) == table.n_rows
    if has_unique_labels and not headers.columns and not time_cols:
        _raise_if_headers_are_unparsed(table, options, label_cols)
    if not _are_headers_periods(table, headers, time_cols, label_cols):
        return None
    if not headers.is_unambiguous and not has_unique_labels:
        return None
    periods = pd.Index(headers.columns, name=options.time_col or "ds")
    return UnpivotedTable(*_stack_periods(table, options, headers.columns, periods, []), [periods.name])


def unpivot_forecasts(
    table: InputTable, options: TableOptions, time_cols: list[str], *, allow_short: bool = False
) -> UnpivotedTable | None:
    """Unpivot forecasts that have a row per forecaster and a column per period. Return None otherwise.

    With `allow_short`, a single period column suffices.
    """
    if _has_target_column(table, options):
        return None
    headers = find_period_headers(table, options, allow_short=allow_short)
    if not headers.columns:
        return None
    label_cols = _find_label_columns(table, options, headers.columns + time_cols)
    if not _are_headers_periods(table, headers, time_cols, label_cols):
        return None
    if not (model_col := _find_model_column(table, options, label_cols, headers)):
        return None
    periods = pd.Index(headers.columns, name=options.time_col or "ds")
    table, values = _extract_values(table, options, headers.columns, label_cols)
    period_indices, rows = np.nonzero(~np.isnan(values.T))
    forecasts = pd.Index(values[rows, period_indices], name="forecast")
    table = _build_long_table(
        table, table.list_names_except(headers.columns), rows, periods[period_indices], forecasts
    )
    return UnpivotedTable(table, replace(options, model_col=model_col, value_col="forecast"), [periods.name])


def stack_series_columns(
    table: InputTable, options: TableOptions, value_cols: list[str]
) -> tuple[InputTable, TableOptions]:
    """Unpivot `value_cols`, each of which holds one series, into the columns `unique_id` and `y`."""
    values = np.array([table.read_numbers(name, options) for name in value_cols])
    is_series = ~find_total_series(value_cols, values, table.diagnostics.warn)
    ids = pd.Index([table.columns[name].name for name in value_cols], name="unique_id")[is_series]
    table.diagnostics.add_note(f"A series in each of: {format_names(list(ids))}")
    rows, y = np.tile(np.arange(table.n_rows), len(ids)), pd.Index(values[is_series].ravel(), name="y")
    key_cols = options.get_column_names("time_col", "cutoff_col")
    table = _build_long_table(table, key_cols, rows, ids.repeat(table.n_rows), y)
    return table, replace(options, id_col="unique_id", target_col="y")


def _has_target_column(table: InputTable, options: TableOptions) -> bool:
    return bool(
        table.find_by_aliases(names.ACTUAL) or (options.target_col and table.find_column(options.target_col))
    )


def _are_headers_periods(
    table: InputTable, headers: PeriodHeaders, time_cols: list[str], label_cols: list[str]
) -> bool:
    """Return whether `headers` are the periods. Beside `time_cols`, that requires uniquely labelled rows."""
    if not headers.columns or not time_cols:
        return bool(headers.columns)
    return headers.is_unambiguous and bool(label_cols) and table.count_distinct(label_cols) == table.n_rows


def _find_label_columns(table: InputTable, options: TableOptions, excluded: list[str]) -> list[str]:
    """Return the columns that may identify a row: those with a role or a label's name, then other text."""
    candidates = table.list_names_except(excluded)
    assigned = [table.find_column(name) for name in options.get_column_names(*ROLES)]
    named = [name for name in candidates if name in assigned or names.is_row_label(name)]
    return named + [name for name in candidates if name not in named and is_text_column(table.columns[name])]


def _raise_if_headers_are_unparsed(table: InputTable, options: TableOptions, label_cols: list[str]) -> None:
    """Raise `InputError` if the table has a row per series but its column names are not periods."""
    if not label_cols or len(table.columns) <= len(label_cols) + 3:
        return
    name = label_cols[0]
    if (names.is_row_label(name) or name in options.id_cols) and is_text_column(table.columns[name]):
        raise InputError(
            f"Column {name!r} names each row, but no other is named by a period, such as 'Week 1'. "
            f"Rename the columns or, if the rows are periods, set {format_option('target_col')}."
        )


def _unpivot_crosstab(
    table: InputTable, options: TableOptions, headers: list[str], time_cols: list[str]
) -> UnpivotedTable | None:
    """Unpivot a table whose rows and columns each give a component of the period, such as years by months."""
    time_of_day_cols = [
        name for name in table.list_names_except(headers) if is_time_of_day(name, table.columns[name])
    ]
    if time_of_day_cols and is_date_like(headers[0]):
        days = pd.Index(headers, name="ds")
        return UnpivotedTable(*_stack_periods(table, options, headers, days, time_of_day_cols[:1]), ["ds"])
    if len(time_cols) != 1:
        return None
    time_col = time_cols[0]
    rows_are_years = infer_time_unit(time_col) == "year" or bool(
        YEAR_PATTERN.fullmatch(str(table.columns[time_col].iloc[0]))
    )
    headers_are_years = headers[0][-4:].isdecimal()
    if rows_are_years == headers_are_years:
        return None
    periods = pd.Index(headers, name="Period" if rows_are_years else "Year")
    components = [time_col, "Period"] if rows_are_years else ["Year", time_col]
    return UnpivotedTable(*_stack_periods(table, options, headers, periods, time_cols), components)


def _find_model_column(
    table: InputTable, options: TableOptions, label_cols: list[str], headers: PeriodHeaders
) -> str | None:
    """Return the column of forecasters: by its name, by a row for the actuals, or else the last label."""
    if options.model_col and (explicit := table.find_column(options.model_col)):
        return explicit
    candidates = table.find_by_aliases(names.MODEL)
    for name in reversed(label_cols):
        if table.columns[name].astype(str).map(names.normalize_column_name).isin(names.TARGET).any():
            candidates.append(name)
    if headers.is_unambiguous:
        candidates += label_cols[-1:]
    return next(iter(candidates), None)


def _stack_periods(
    table: InputTable, options: TableOptions, headers: list[str], periods: pd.Index, time_cols: list[str]
) -> tuple[InputTable, TableOptions]:
    """Unpivot the columns `headers` into `periods` and `y`. `time_cols` hold any other period components."""
    label_cols = _find_label_columns(table, options, headers + time_cols)
    first_col = next(iter(table.columns))
    table, values = _extract_values(table, options, headers, label_cols + time_cols)
    id_cols = label_cols
    # Without labels, a first column of integers may hold the ids.
    if not id_cols and first_col not in headers + time_cols and has_periods(table.columns[first_col]):
        id_cols = [first_col]
    id_cols = next(
        ([name] for name in id_cols if table.count_distinct([name, *time_cols]) == table.n_rows), id_cols
    )
    if time_cols and table.count_distinct(time_cols) == table.n_rows:
        id_cols = list(filter(names.is_row_label, id_cols))
    if unused := table.list_names_except(headers + id_cols + time_cols):
        table.diagnostics.warn(f"Not used: {format_names(unused)} (is neither a period nor the series' name)")
    if not id_cols and not time_cols and table.n_rows > 1:
        id_cols = ["unique_id"]
        row_numbers = pd.Series(np.arange(table.n_rows) + 1, name="unique_id")
        table = table.with_columns({**table.columns, "unique_id": row_numbers})
    rows, period_indices = np.divmod(np.arange(values.size), len(headers))
    y = pd.Index(values.ravel(), name="y")
    table = _build_long_table(table, id_cols + time_cols, rows, periods.astype("category")[period_indices], y)
    return table, replace(
        options, id_col=options.id_col or (id_cols if len(id_cols) == 1 else None), target_col="y"
    )


def _build_long_table(
    table: InputTable, kept_cols: list[str], rows: Ints, *new_columns: pd.Index
) -> InputTable:
    """Return a table of `kept_cols` at the indices `rows`, followed by `new_columns`."""
    all_rows = np.arange(table.n_rows)
    columns = {name: table.take_cells(name, all_rows)[rows] for name in table.columns if name in kept_cols}
    columns |= {column.name: column for column in new_columns}
    return table.with_columns({name: pd.Series(cells, dtype=cells.dtype) for name, cells in columns.items()})


def _extract_values(
    table: InputTable, options: TableOptions, headers: list[str], label_cols: list[str]
) -> tuple[InputTable, Floats]:
    """Drop empty rows and totals. Return the table and the values of `headers`, shape (n_rows, n_periods)."""
    values = np.array([table.read_numbers(name, options) for name in headers]).T
    label_cells = zip(*table.get_columns(label_cols), [None] * table.n_rows, strict=True)
    labels = np.array([" ".join(map(str, filter(pd.notna, cells))) for cells in label_cells], object)
    is_nonempty = ~np.isnan(values).all(axis=1)
    if not is_nonempty.any():
        raise InputError(f"There are no values in the columns {format_names(headers)}.")
    if not is_nonempty.all():
        table.diagnostics.warn(
            f"Left out, as they have no values: {format_names(list(labels[~is_nonempty]))}"
        )
    rows = np.flatnonzero(is_nonempty)
    rows = rows[~find_total_series(list(labels[rows]), values[rows], table.diagnostics.warn)]
    # There may be thousands of period columns. One is kept so that the table retains its row count.
    columns = {name: table.columns[name] for name in table.list_names_except(headers[1:])}
    # A merged cell labels only the first row of its group.
    for name in sorted(label_cols, key=list(table.columns).index)[:-1]:
        column = columns[name]
        columns[name] = column.ffill() if column[:1].count() else column.astype("string").fillna("-")
    return table.with_columns(columns).take_rows(rows), values[rows]
