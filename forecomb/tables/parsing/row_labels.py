"""Parse the columns that only label rows, such as the planner or the region, to one value per panel row."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from forecomb.errors import InputError
from forecomb.tables.columns.rows import encode_rows
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.plan import ReadPlan


def parse_row_labels(table: InputTable, plan: ReadPlan, keys: RowKeys, names: Sequence[str]) -> pd.DataFrame:
    """Return the columns `names` of `table`, with a row for each of `keys`.

    A long table has several rows per key. Those that have a label must agree, and the others may be empty.
    """
    table_rows = keys.get_table_rows(np.arange(len(keys.ds)))
    columns = {}
    for name in names:
        source_rows = np.arange(table.n_rows)
        if plan.is_long_format and plan.options.time_col is not None:
            key_codes = encode_rows(table.get_columns(plan.options.key_cols)).codes
            texts, codes = table.encode_labels(name)
            labeled_rows = np.flatnonzero((texts != "")[codes])
            row_by_key = np.empty(key_codes.max() + 1, np.int64)
            row_by_key[key_codes] = source_rows
            row_by_key[key_codes[labeled_rows]] = labeled_rows
            source_rows = row_by_key[key_codes]
            if len(conflicts := labeled_rows[codes[labeled_rows] != codes[source_rows[labeled_rows]]]):
                first, second = conflicts[0], source_rows[conflicts[0]]
                raise InputError(
                    f"Column {name!r} is {texts[codes[first]]!r} in {table.format_row(first)} and "
                    f"{texts[codes[second]]!r} in {table.format_row(second)}, for the same forecast. "
                    "To group the scores by it, it must be equal or empty in such rows."
                )
        columns[name] = table.take_cells(name, source_rows[table_rows])
    return pd.DataFrame(columns)
