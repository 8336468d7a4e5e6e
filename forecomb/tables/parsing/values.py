"""Parse and validate the value columns of a table, in the canonical row order."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Floats, compute_segment_indices, sum_segments
from forecomb.errors import InputError
from forecomb.tables.columns.labels import read_labels
from forecomb.tables.columns.names import format_names
from forecomb.tables.columns.numbers import convert_to_numbers
from forecomb.tables.columns.rows import gather_rows
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import TableOptions, format_option

type ActualsLookup = Callable[[RowKeys], Floats]
"""Returns the actual of each row from somewhere other than the table of forecasts."""

# Two copies of an actual are equal within this relative tolerance, which allows for float32 storage.
_ACTUALS_RTOL = 1e-6


class ParsedTable(NamedTuple):
    """A table of forecasts as arrays in canonical row order."""

    keys: RowKeys
    levels: tuple[float, ...]
    values: Floats
    """Shape (1 + n_levels, n_models, n_rows): the point forecasts, then any quantiles or probabilities."""
    y: Floats
    groups: NDArray | None
    importance: Floats | None
    components: Floats | None = None
    """As in `Panel`."""


def parse_value_columns(
    table: InputTable, names: list[str | None], options: TableOptions, keys: RowKeys
) -> Floats:
    """Return the columns `names` with shape (n_columns, n_rows). A name that is None gives NaN."""
    if not any(names):
        return np.full((len(names), len(keys.ds)), np.nan)
    arrays = [
        None
        if name is None
        else convert_to_numbers(table.columns[name], options.decimal, keys.format_table_row)
        for name in names
    ]
    return gather_rows(arrays, keys.order)


def parse_finite_column(table: InputTable, name: str | None, options: TableOptions, keys: RowKeys) -> Floats:
    """Return column `name` in the order of `keys`. Raise `InputError` if a value is infinite."""
    values = parse_value_columns(table, [name], options, keys)[0]
    keys.raise_if_any(np.isinf(values), f"Column {name!r} is infinite")
    return values


def convert_boolean_column(table: InputTable, name: str) -> InputTable:
    """Return `table` with column `name` as 0 and 1, if it holds booleans."""
    if pd.api.types.infer_dtype(column := table.columns[name]) != "boolean":
        return table
    return table.with_columns({**table.columns, name: column.astype("boolean").astype(np.float64)})


def parse_actuals(
    table: InputTable, options: TableOptions, keys: RowKeys, lookup: ActualsLookup | None
) -> Floats:
    """Return each row's actual from `lookup`, or else from `target_col`.

    An actual that is given for one cutoff is copied to the other rows of its series and period. A category
    is not, since it may be defined relative to the cutoff, as a change is.
    """
    if lookup is not None:
        return lookup(keys)
    if options.target_col is None:
        raise InputError(
            f"Found no column of actual values (such as 'y') among {format_names(list(table.columns))}. "
            f"Set {format_option('target_col')}, pass a table of {format_option('actuals')} or, "
            "if the columns hold losses, set losses=True (--losses)."
        )
    table = convert_boolean_column(table, options.target_col)
    try:
        y = parse_finite_column(table, options.target_col, options, keys)
    except InputError as error:
        if not is_text_column(table.columns[options.target_col]):
            raise
        raise InputError(
            f"{error} If the actuals are categories, set {format_option('category_col')}."
        ) from None
    is_repeat = keys.find_repeats(with_cutoff=options.categories is not None)
    if not is_repeat.any() or not np.any(is_repeat[1:] & (y[1:] != y[:-1])):
        return y
    starts = np.flatnonzero(~is_repeat)
    low, high = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)
    # Halved so that the difference cannot overflow.
    has_conflict = high / 2 - low / 2 > _ACTUALS_RTOL / 2 * np.abs(high)
    if has_conflict.any():
        period = int(has_conflict.argmax())
        location = replace(keys, cutoff=None).format_row(int(starts[period]))
        is_period_derived = options.cutoff_col and options.horizon_col
        advice = (
            f" If the horizon has another unit, set {format_option('freq')}." if is_period_derived else ""
        )
        raise InputError(
            f"Column {options.target_col!r} has conflicting actuals for {location}: "
            f"{low[period]:.10g} and {high[period]:.10g}.{advice}"
        )
    # Only missing values are filled, so that a later window's copy cannot change an earlier window's.
    return np.where(np.isnan(y), np.repeat(high, np.diff(starts, append=len(y))), y)


def parse_groups(table: InputTable, options: TableOptions, keys: RowKeys) -> NDArray | None:
    """Return each series' group as text. One row suffices to name it, and a series without one gets ''."""
    if options.group_col is None:
        return None
    texts, codes = read_labels(table.columns[options.group_col])
    codes = gather_rows([codes], keys.order, np.int64)[0]
    series_codes = np.maximum.reduceat(codes, keys.offsets[:-1])
    has_conflict = (codes != np.repeat(series_codes, np.diff(keys.offsets))) & (texts != "")[codes]
    if has_conflict.any():
        series = keys.format_series(int(has_conflict.argmax()))
        raise InputError(f"Column {options.group_col!r} puts {series} in two groups. A series has one group.")
    return texts[series_codes]


def parse_importance(table: InputTable, options: TableOptions, keys: RowKeys, y: Floats) -> Floats | None:
    """Return each series' mean importance. Only a series without actuals may lack it, and gets 0."""
    if options.importance_col is None:
        return None
    values = parse_finite_column(table, options.importance_col, options, keys)
    means = pd.Series(values).groupby(compute_segment_indices(keys.offsets)).mean().to_numpy()
    has_actuals = sum_segments(~np.isnan(y), keys.offsets) > 0
    subject = f"Column {options.importance_col!r}, the importance,"
    for is_invalid, problem in (
        (np.isnan(means) & has_actuals, "is empty"),
        (means < 0, "is negative on average"),
    ):
        if is_invalid.any():
            raise InputError(
                f"{subject} {problem} for {keys.format_series(keys.offsets[is_invalid.argmax()])}."
            )
    if has_actuals.any() and not (means > 0).any():
        raise InputError(f"{subject} is zero for every series.")
    return np.nan_to_num(means)
