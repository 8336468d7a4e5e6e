"""Explain two rows with the same keys: the column in which they differ, and the option that settles it."""

import re

import pandas as pd

from forecomb.arrays import Ints
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.labels import read_labels
from forecomb.tables.columns.names import format_names
from forecomb.tables.columns.numbers import has_fractions
from forecomb.tables.inference.column_types import get_non_numeric_reason, is_text_column
from forecomb.tables.inference.quantiles import is_level_column
from forecomb.tables.inference.times import is_time_of_day
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import ReadPlan, UnusedReason
from forecomb.tables.time.labels import PERIOD_SEPARATOR, infer_time_unit
from forecomb.tables.time.periods import is_date_column

_VERSION_NAME = re.compile("(^|_)(version|revision|revised|updated?|release|status)(_|$)")
# The cells of at most this many columns are compared, which keeps the error quick for a wide table.
_MAX_COMPARED_COLUMNS = 50
# The most combinations of keys and labels, as a multiple of the row count, for a numeric column of labels.
_MAX_GRID_RATIO = 1.5


def make_duplicate_error(table: InputTable, plan: ReadPlan, rows: Ints, subject: str) -> InputError:
    """Return the error for two `rows` of `table` that have the same keys, which `subject` describes."""
    options = plan.options
    value_cols = {*plan.model_columns.columns.values(), *options.get_column_names("target_col", "value_col")}
    compared = sorted(table.columns, key=value_cols.__contains__)[:_MAX_COMPARED_COLUMNS]
    cells = {name: _format_cells(table.columns[name].iloc[rows]) for name in compared}
    differing = [name for name, (first, second) in cells.items() if first != second]
    keys = format_names(
        options.key_cols + options.get_column_names("model_col", "category_col", "quantile_col", "sample_col")
    )
    problem = f"There are duplicate rows {subject}."
    if not differing:
        return InputError(f"{problem} They are identical. Rows must be unique in {keys}, so remove one.")
    labels = [name for name in differing if _may_be_key(table, options, name, is_value=name in value_cols)]
    # A named role explains the rows better than a label, and a label better than a row number.
    advice_by_column = {name: advice for name in labels if (advice := _suggest_role(table, plan, name))}
    repeating = [
        name for name in labels if not names.is_unnamed(name) and table.count_distinct([name]) < table.n_rows
    ]
    if advice_by_column:
        name, advice = next(iter(advice_by_column.items()))
    elif repeating:
        name = min(repeating, key=lambda name: table.count_distinct([name]))
        advice = _suggest_label_role(plan, name)
    else:
        name = next((name for name in differing if name in value_cols), differing[0])
        advice = (
            f"No other column identifies them, and rows must be unique in {keys}. Remove or aggregate the "
            f"duplicates, or add the missing column to the table and to {format_option('id_col')}."
        )
    others = [other for other in differing if other != name]
    remainder = f", and in {format_names(others, 4)}" if others else ""
    first, second = cells[name]
    return InputError(
        f"{problem} They differ in {name!r} ({first[:60]!r} and {second[:60]!r}){remainder}. {advice}"
    )


def _format_cells(cells: pd.Series) -> list[str]:
    try:
        texts, codes = read_labels(cells)
    except InputError:
        return [str(cell) for cell in cells]
    return [str(text) for text in texts[codes]]


def _may_be_key(table: InputTable, options: TableOptions, name: str, *, is_value: bool) -> bool:
    """Return whether column `name` may label rows. With `is_value`, it was read as forecasts or actuals."""
    column = table.columns[name]
    if is_value:
        # A numeric label that was taken for a model repeats its few values for most keys.
        grid_size = table.count_distinct([name]) * table.count_distinct(options.key_cols or [name])
        if name in (options.target_col, options.value_col) or grid_size > _MAX_GRID_RATIO * table.n_rows:
            return False
    if get_non_numeric_reason(column) is UnusedReason.OTHER_DTYPE:
        return column.dtype.kind == "m"
    return not has_fractions(column) or is_level_column(column)


def _suggest_role(table: InputTable, plan: ReadPlan, name: str) -> str | None:
    """Return the advice for column `name`, if its name or type shows a role other than an id."""
    options, column, normalized_name = plan.options, table.columns[name], names.normalize_column_name(name)
    has_forecasts = bool(plan.model_columns.models)
    if name in options.key_cols or name in (options.quantile_col, options.sample_col):
        return "Both are read as the same value. Remove or aggregate the duplicates."
    if has_forecasts and normalized_name in names.SAMPLE + names.MAYBE_SAMPLE:
        return f"If it labels samples, {_format_setting('sample_col', name)}."
    if is_date_column(column) or names.is_issue_date(name) or _VERSION_NAME.search(normalized_name):
        return _suggest_date_role(table, options, name, has_forecasts=has_forecasts)
    if (
        (names.is_horizon(name) or "lag" in names.split_words(name))
        and has_forecasts
        and not options.has_cutoff
    ):
        return f"If it counts the periods ahead, {_format_setting('horizon_col', name)}."
    if (
        options.time_col
        and not names.is_horizon(name)
        and (infer_time_unit(name) or is_time_of_day(name, column))
    ):
        time_cols = ",".join([*options.time_col.split(PERIOD_SEPARATOR), name])
        return f"If it is a component of the period, {_format_setting('time_col', time_cols)}."
    if has_forecasts and not options.quantile_col and has_fractions(column):
        return f"If it holds quantile levels, {_format_setting('quantile_col', name)}."
    if normalized_name in names.TARGET_VARIABLE and is_text_column(column) and has_forecasts:
        return f"Choose one with {format_option('target')}."
    return None


def _suggest_date_role(table: InputTable, options: TableOptions, name: str, *, has_forecasts: bool) -> str:
    is_date = is_date_column(table.columns[name])
    has_dated_periods = options.time_col is not None and is_date_column(table.columns[options.time_col])
    if not has_forecasts:
        advice = (
            "If the rows are versions of one value, keep one or, in a table of actuals, give their dates "
        )
        advice += "in a column named 'as_of'."
    elif is_date or (names.is_issue_date(name) and not has_dated_periods):
        advice = f"If it dates the forecasts, {_format_setting('cutoff_col', name)}."
    else:
        advice = f"Keep one version of each forecast, or date the versions in {format_option('cutoff_col')}."
    if is_date and not names.is_issue_date(name):
        advice += f" If it is the period, {_format_setting('time_col', name)}."
    return advice


def _suggest_label_role(plan: ReadPlan, name: str) -> str:
    id_cols = ",".join([*plan.options.id_cols, name])
    advice = f"If it identifies series, {_format_setting('id_col', id_cols)}."
    if plan.model_columns.models and plan.options.model_col is None:
        advice += f" If it names models, {_format_setting('model_col', name)}."
    if plan.model_columns.models and plan.options.category_col is None:
        advice += f" If the forecasts are its values' probabilities, {_format_setting('category_col', name)}."
    return f"{advice} Otherwise keep the rows with one of its values, or aggregate them."


def _format_setting(option: str, value: str) -> str:
    return f"set {format_option(option)} to {value!r}"
