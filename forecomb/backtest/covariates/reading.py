"""Builds `Covariates` from the extra columns of a table of series and from a table of future values."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints
from forecomb.backtest.covariates.periods import CovariatePeriods
from forecomb.data.covariates import Covariates
from forecomb.data.series import Series
from forecomb.errors import InputError, warn_about_input
from forecomb.tables.columns.labels import find_spelling_variants, read_labels
from forecomb.tables.columns.names import format_names, is_unnamed
from forecomb.tables.columns.numbers import convert_to_numbers
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.inference.roles import find_unassigned_columns
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.parsing.missing_codes import find_missing_codes, format_code_warning
from forecomb.tables.raw import SeriesTable
from forecomb.tables.time.periods import is_date_column

log = logging.getLogger("forecomb")


class _ColumnSource(NamedTuple):
    """A covariate's column in one table."""

    column: pd.Series
    source: InputTable
    rows: Ints
    """The row of `source` for each period, or -1."""


def get_covariate_names(future: Any, names: bool | Sequence[str] | None, layout: TableOptions) -> list[str]:
    """Return the columns that are declared as covariates, either in `names` or by values in `future`."""
    if not isinstance(future, list | tuple | None):
        columns = InputTable(future, replace(layout, sheet=None)).columns
        future = [name for name, column in columns.items() if column.notna().any()]
    other_names = [names] if isinstance(names, str) else names if isinstance(names, Sequence) else ()
    return [*(future or ()), *other_names]


def attach_covariates(
    table: SeriesTable,
    horizon: int,
    future: Any,
    names: bool | Sequence[str] | None,
    *,
    held_out: bool = False,
) -> Series:
    """Return `table.series` with covariates, or unchanged if neither `future` nor `names` is set.

    `future` is a table of future values, or a list of columns of `table`. `names` selects the other
    covariates, by default all. With `held_out`, the periods to forecast are each series' last `horizon`.
    """
    if future is None and (names is None or names is False):
        return table.series
    if not isinstance(names, bool | str | Sequence | None):
        raise InputError(
            f"{format_option('covariates')} must be a list of columns, or true for all, not {names!r:.80}."
        )
    periods = CovariatePeriods(table, horizon, held_out)
    known = {} if future is None else _find_known_columns(table, periods, future)
    # The components of a composite id, such as store and item, are static covariates.
    id_components = table.options.id_cols if len(table.options.id_cols) > 1 else ()
    all_names = [*_find_extra_columns(table.source, table.options), *id_components]
    other_names = all_names if names is None or names is True else names or ()
    other_names = [
        _resolve_covariate_column(table, name)
        for name in ([other_names] if isinstance(other_names, str) else other_names)
    ]

    columns: dict[str, dict[str, Floats]] = {"known": {}, "past": {}, "static": {}}
    labels = {}
    for name in sorted({*known, *other_names}):
        column_sources = known.get(name, [])
        if name in table.source.columns:
            column_sources = [
                *column_sources,
                _ColumnSource(table.source.columns[name], table.source, periods.table_rows),
            ]
        values, labels[name] = _read_values(column_sources, periods, is_id=name in id_components)
        by_series = pd.Series(values).groupby(periods.series_index)
        forward_filled = by_series.ffill()
        if name in known:
            periods.validate_known_values(name, values)
            periods.warn_about_unknown_effect(name, values)
            columns["known"][name] = forward_filled.fillna(by_series.bfill()).to_numpy()
        # A constant that first appears after the start of a series is not static: it was unknown before.
        elif forward_filled.equals(by_series.transform("first")):
            columns["static"][name] = by_series.first().to_numpy()
        else:
            columns["past"][name] = forward_filled.to_numpy()[~periods.is_future]
    for role, role_columns in columns.items():
        log.info(f"Covariates, {role}: {format_names(list(role_columns)) or 'none'}")
    calendar = {
        name: values for name, values in periods.compute_calendar_covariates().items() if name not in labels
    }
    columns["known"] |= calendar

    def stack_columns(role: str, length: int) -> Floats:
        return np.column_stack([np.empty((length, 0)), *columns[role].values()])

    series, known_values = table.series, stack_columns("known", len(periods.ds))
    covariates = Covariates(
        known=known_values[~periods.is_future],
        ahead=known_values[periods.is_future].reshape(
            len(series), periods.future_count, known_values.shape[1]
        ),
        past=stack_columns("past", len(series.y)),
        static=stack_columns("static", len(series)),
        known_names=tuple(columns["known"]),
        past_names=tuple(columns["past"]),
        static_names=tuple(columns["static"]),
        categorical={name: category_labels for name, category_labels in labels.items() if category_labels},
        calendar=frozenset(calendar),
    )
    return replace(series, covariates=covariates)


def _find_known_columns(
    table: SeriesTable, periods: CovariatePeriods, future: Any
) -> dict[str, list[_ColumnSource]]:
    """Return the column with the future values of each known covariate, by its name in `table`."""
    source, plan = table.source, table.plan
    if isinstance(future, list | tuple):
        names = [_resolve_covariate_column(table, name) for name in future]
    else:
        source, plan = table.open_future_table(future)
        names = _find_extra_columns(source, plan.options)
    rows = periods.table_rows if periods.held_out else periods.find_rows(source, plan)
    return {
        table.source.find_column(name) or name: [_ColumnSource(source.columns[name], source, rows)]
        for name in names
    }


def _find_extra_columns(source: InputTable, layout: TableOptions) -> list[str]:
    """Return the columns that have no role, except date columns and a saved index."""
    unassigned_names = find_unassigned_columns(source, layout)
    return [
        name for name in unassigned_names if not (is_unnamed(name) or is_date_column(source.columns[name]))
    ]


def _resolve_covariate_column(table: SeriesTable, name: str) -> str:
    column_name = table.source.require_column(name)
    if column_name in (table.options.target_col, table.options.time_col):
        raise InputError(f"Column {column_name!r} is the target or the time column, so it is no covariate.")
    return column_name


def _read_values(
    column_sources: list[_ColumnSource], periods: CovariatePeriods, *, is_id: bool
) -> tuple[Floats, tuple[str, ...]]:
    """Return each period's value from the last source that has one, and any category labels."""
    column = column_sources[-1].column
    if is_id or isinstance(column.dtype, pd.CategoricalDtype) or is_text_column(column):
        return _read_categories(column_sources, periods)
    values = np.full(len(periods.ds), np.nan)
    for column, source, rows in column_sources:
        cells = column.astype(float) if column.dtype.kind == "b" else column
        numbers = convert_to_numbers(cells, periods.table.options.decimal, source.format_row)
        values = np.where((rows >= 0) & ~np.isnan(numbers[rows]), numbers[rows], values)
        if (is_infinite := np.isinf(values)).any():
            location = periods.format_location(int(is_infinite.argmax()))
            raise InputError(f"Column {column.name!r} is infinite for {location}.")
    return _remove_missing_codes(str(column.name), values, periods), ()


def _remove_missing_codes(name: str, values: Floats, periods: CovariatePeriods) -> Floats:
    """Replace the missing-value codes among the `values` of the covariate `name` by NaN."""

    def format_location(period_index: int) -> str:
        return f"{name!r} of {periods.format_location(period_index)}"

    is_code = find_missing_codes(values, periods.offsets, periods.table.options, format_location)
    if is_code.any():
        warn_about_input(format_code_warning(values, is_code, format_location))
    return np.where(is_code, np.nan, values)


def _read_categories(
    column_sources: list[_ColumnSource], periods: CovariatePeriods
) -> tuple[Floats, tuple[str, ...]]:
    period_labels = np.full(len(periods.ds), None)
    for column, _, rows in column_sources:
        labels, codes = read_labels(column)
        period_labels[rows >= 0] = labels[codes[rows[rows >= 0]]]
    # In a column such as the names of holidays, an empty cell is a category.
    if not (period_labels[~periods.is_future] == "").any():
        period_labels[period_labels == ""] = None
    _match_future_labels(str(column.name), period_labels, periods)
    # Number the categories in order of first occurrence, so that a later one changes no earlier code.
    order = np.argsort(periods.aligned_time, kind="stable")
    codes, labels = pd.factorize(period_labels[order])
    values = np.empty(len(order))
    values[order] = np.where(codes < 0, np.nan, codes)
    return values, tuple(labels)


def _match_future_labels(name: str, period_labels: NDArray, periods: CovariatePeriods) -> None:
    """Give each future label the spelling that it has in the history, in place. Raise if it has none."""
    is_planned = periods.is_future & periods.is_required & pd.notna(period_labels)
    past_labels = sorted(set(period_labels[~periods.is_future]) - {None})
    if not past_labels:
        return
    for label in sorted(set(period_labels[is_planned]) - set(past_labels)):
        is_label, texts = period_labels == label, np.array([label, *past_labels], object)
        pairs = find_spelling_variants(texts)
        matches = [second for first, second in pairs if first == 0]
        # A second variant follows the first in `pairs`, and makes the match ambiguous.
        if not matches or any(first == matches[0] for first, _ in pairs):
            location = periods.format_location(int((is_label & is_planned).argmax()))
            raise InputError(
                f"{name!r} is {label!r} for {location}, a category that the history lacks, so its effect is "
                f"unknown. In {format_option('future')}, use the most similar of {format_names(past_labels)}."
            )
        period_labels[is_label] = texts[matches[0]]
