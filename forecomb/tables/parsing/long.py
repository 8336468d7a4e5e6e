"""Parse a long table, in which each row holds the forecast of one model, one level or one sample."""

from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints
from forecomb.errors import InputError
from forecomb.tables.columns.levels import SUPPORT_BOUND_LEVEL, parse_levels
from forecomb.tables.columns.rows import encode_rows, number_within_groups
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import TableOptions
from forecomb.tables.parsing.duplicates import make_duplicate_error
from forecomb.tables.parsing.keys import parse_keys, raise_if_id_is_misspelled
from forecomb.tables.parsing.limits import check_cell_count
from forecomb.tables.parsing.samples import add_samples, split_sample_rows
from forecomb.tables.parsing.values import (
    ActualsLookup,
    ParsedTable,
    parse_actuals,
    parse_groups,
    parse_importance,
)
from forecomb.tables.plan import POINT_LEVEL, ReadPlan


def parse_long_table(table: InputTable, plan: ReadPlan, lookup: ActualsLookup | None) -> ParsedTable:
    """Parse a table that has a `model_col`, a `quantile_col`, a `sample_col` or several of them."""
    options = plan.options
    model_codes = None if options.model_col is None else table.encode_labels(options.model_col).codes
    model_index = _get_model_index(table, plan)
    if plan.model_columns.actuals_label is not None:
        table, options = _add_actuals_column(table, options, plan.model_columns.actuals_label)
    row_numbers, component_cols = None, options.get_column_names("quantile_col", "sample_col")
    if options.time_col is None or is_text_column(table.columns[options.time_col]):
        # Repeats are numbered where there is no period, or where a label may recur a year later.
        row_keys = table.get_columns(
            options.key_cols + options.get_column_names("model_col") + component_cols
        )
        row_numbers = number_within_groups(encode_rows(row_keys).codes)
    # The keys and the actuals are the same in all rows of a forecast, so they are parsed from its first.
    if component_cols:
        shared = table.get_columns(
            options.key_cols + options.get_column_names("target_col", "group_col", "importance_col")
        )
        shared += [pd.Series(codes) for codes in (model_codes, row_numbers) if codes is not None]
        forecast_codes, first_rows = encode_rows(shared)
        key_table = table.take_rows(first_rows)
    else:
        forecast_codes = first_rows = np.arange(table.n_rows)
        key_table = table
    keys = parse_keys(key_table, plan, None if row_numbers is None else row_numbers[first_rows])
    raise_if_id_is_misspelled(table, options, keys.ids)
    # The rows of all models for one series, period and cutoff become one panel row.
    order = keys.get_table_rows(np.arange(len(first_rows)))
    is_new_row = ~keys.find_repeats(with_cutoff=True)
    starts, panel_rows = np.flatnonzero(is_new_row), np.empty(len(order), np.int64)
    panel_rows[order] = np.cumsum(is_new_row) - 1
    panel_keys = replace(keys, order=first_rows[order]).take(starts)
    model_index = model_index[first_rows] if component_cols else model_index
    cells = np.where(model_index < 0, -1, model_index * len(starts) + panel_rows)[forecast_codes]
    sample_rows = None
    if options.sample_col is not None:
        sample_rows, is_other_row = split_sample_rows(table, options.sample_col, cells)
        table, cells = table.take_rows(np.flatnonzero(is_other_row)), cells[is_other_row]
    levels, values = _scatter_values(table, plan, panel_keys, cells)
    # Duplicate rows are reported first, since they are the cause if their actuals conflict.
    y = parse_actuals(key_table, options, keys, lookup)
    groups, importance = parse_groups(key_table, options, keys), parse_importance(key_table, options, keys, y)
    parsed = ParsedTable(panel_keys, levels, values, y[starts], groups, importance)
    return parsed if sample_rows is None else add_samples(parsed, sample_rows, plan)


def _add_actuals_column(
    table: InputTable, options: TableOptions, label: str
) -> tuple[InputTable, TableOptions]:
    """Copy the values of the rows whose model is `label` into a new `target_col`."""
    assert options.model_col is not None and options.value_col is not None
    labels, codes = table.encode_labels(options.model_col)
    y = table.columns[options.value_col].where((labels == label)[codes]).rename(label)
    return table.with_columns({**table.columns, label: y}), replace(options, target_col=label)


def _get_model_index(table: InputTable, plan: ReadPlan) -> Ints:
    """Return each row's index into the models: -1 for an unused row, and 0 if the columns name the models."""
    models = plan.model_columns.models
    if plan.options.model_col is None:
        return np.full(table.n_rows, 0 if models else -1)
    labels, codes = table.encode_labels(plan.options.model_col)
    index_by_label = {label: index for index, label in enumerate(models.values())}
    return np.array([index_by_label.get(label, -1) for label in labels])[codes]


def _scatter_values(
    table: InputTable, plan: ReadPlan, keys: RowKeys, cells: Ints
) -> tuple[tuple[float, ...], Floats]:
    """Return the levels, and the values with shape (1 + n_levels, n_models, n_rows).

    `cells` gives each table row's flat index into (n_models, n_rows), or -1 to skip it. It is overwritten.
    """
    options, models = plan.options, list(plan.model_columns.models)
    row_count, is_skipped = len(keys.ds), cells < 0
    cells_per_level = len(models) * row_count
    row_levels, level_codes = np.array([POINT_LEVEL]), np.zeros(1, np.int64)
    if options.quantile_col is not None and len(cells):
        row_levels, level_codes = parse_levels(table.columns[options.quantile_col])
        if np.isnan(row_levels).any():
            location = table.format_row(int(np.isnan(row_levels)[level_codes].argmax()))
            raise InputError(f"Column {options.quantile_col!r} holds no probability in {location}.")
        if (is_bound := row_levels == SUPPORT_BOUND_LEVEL).any():
            table.diagnostics.warn(f"Left out: the rows with {options.quantile_col} 0 or 1")
            is_skipped |= is_bound[level_codes]
            row_levels = np.where(is_bound, POINT_LEVEL, row_levels)
    all_levels = sorted({POINT_LEVEL, *plan.model_columns.levels, *row_levels.tolist()})
    cell_count = len(all_levels) * cells_per_level
    check_cell_count(len(all_levels), len(models), row_count, len(cells) * len(plan.model_columns.columns))
    cells += (np.searchsorted(all_levels, row_levels) * cells_per_level)[level_codes]
    # Skipped rows are written to padding after the last cell.
    cells[is_skipped] = cell_count
    is_written = np.zeros(cell_count + 1, bool)
    is_written[cells] = True
    if np.count_nonzero(is_written[:cell_count]) + np.count_nonzero(is_skipped) < len(cells):
        duplicate = cells[(pd.Index(cells).duplicated() & ~is_skipped).argmax()]
        model_index, row = divmod(duplicate % cells_per_level, row_count)
        model = f"of model {models[model_index]!r} " if options.model_col else ""
        table_rows = np.flatnonzero(cells == duplicate)[:2]
        raise make_duplicate_error(table, plan, table_rows, f"{model}for {keys.format_row(int(row))}")
    values = np.full(cell_count + cells_per_level + 1, np.nan)
    for (level, model), name in plan.model_columns.columns.items() if len(cells) else ():
        offset = all_levels.index(level) * cells_per_level + (models.index(model) * row_count if model else 0)
        # A column with a level in its name is read only in the rows that have no level.
        rows = slice(None) if level == POINT_LEVEL else cells < cells_per_level
        values[offset:][cells[rows]] = table.read_numbers(name, options)[rows]
    return tuple(all_levels[1:]), values[:cell_count].reshape(len(all_levels), -1, row_count)
