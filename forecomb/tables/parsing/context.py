"""Parse the `context_cols` of a table of forecasts into `Panel.context`."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from forecomb.arrays import Floats
from forecomb.data.context import MAX_CONTEXT_MAGNITUDE, encode_context_labels
from forecomb.errors import InputError
from forecomb.tables.columns.labels import read_labels
from forecomb.tables.columns.numbers import has_leading_zero, infer_decimal_mark, parse_numbers
from forecomb.tables.columns.rows import encode_rows
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import format_option
from forecomb.tables.plan import ReadPlan


def parse_context(table: InputTable, plan: ReadPlan, keys: RowKeys) -> Floats:
    """Return the context (n_context_columns, n_rows) of the rows of `keys`."""
    options, columns = plan.options, []
    row_codes = None
    # Without a time column, or with labels that recur each year, the key columns do not identify a row.
    if plan.is_long_format and options.time_col and (keys.clock.is_absolute or not keys.clock.cycle):
        row_codes = encode_rows(table.get_columns(options.key_cols)).codes
    table_rows = keys.get_table_rows(np.arange(len(keys.ds)))
    for name in options.context_cols or ():
        values = _encode_cells(table, name, options.decimal)
        if row_codes is None:
            columns.append(values[table_rows])
            continue
        # One model's row suffices to give the value.
        by_row = pd.Series(values).groupby(row_codes)
        low, high = (by_row.transform(function).to_numpy()[table_rows] for function in ("min", "max"))
        keys.raise_if_any(low < high, f"Context column {name!r} has conflicting values")
        columns.append(low)
    return np.array(columns)


def _encode_cells(table: InputTable, name: str, decimal: str | None) -> Floats:
    """Encode each cell by its own value, so that a file and a frame with the same cells agree."""
    column = table.columns[name]
    if column.dtype.kind in "mM" or pd.api.types.infer_dtype(column) in ("date", "datetime", "period"):
        raise InputError(
            f"Column {name!r} in {format_option('context_cols')} holds dates or durations. Use numbers or "
            "labels that recur, such as the hour or the weekday."
        )
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
        _raise_if_too_large(values, table, name)
        return values
    labels, codes = read_labels(column)
    texts = pa.chunked_array([labels], pa.string())
    values, is_label = parse_numbers(texts, decimal or infer_decimal_mark([texts]) or ".")
    is_label = is_label | has_leading_zero(texts)
    values = np.where(is_label, np.nan, values)
    _raise_if_too_large(values[codes], table, name)
    values[is_label] = encode_context_labels(labels[is_label])
    for value, text in enumerate(("false", "true")):
        values[pc.equal(pc.utf8_lower(texts), text).to_numpy()] = value
    return values[codes]


def _raise_if_too_large(values: Floats, table: InputTable, name: str) -> None:
    if (is_too_large := np.abs(values) > MAX_CONTEXT_MAGNITUDE).any():
        row = int(is_too_large.argmax())
        raise InputError(
            f"Context column {name!r} holds {values[row]:g} in {table.format_row(row)}, which is beyond the "
            f"limit of ±{MAX_CONTEXT_MAGNITUDE:g}."
        )
