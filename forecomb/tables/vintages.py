"""Parse the publication dates of actuals, and the issue dates of forecasts."""

from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints, compute_segment_indices, mask_run_starts
from forecomb.data.vintages import Vintages
from forecomb.errors import InputError
from forecomb.tables.columns.rows import encode_rows
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.parsing.duplicates import make_duplicate_error
from forecomb.tables.plan import ReadPlan
from forecomb.tables.time.periods import parse_periods


def build_vintages(table: InputTable, plan: ReadPlan, keys: RowKeys, y: Floats) -> Vintages:
    """Return the versions `y` (n_rows,) in `table`, whose publication dates are `keys.cutoff`."""
    assert keys.cutoff is not None
    if keys.clock.cycle and not keys.clock.is_absolute:
        raise InputError(
            "The period labels have no year, so `as_of` cannot order the versions. Add the year."
        )
    rows = np.flatnonzero(~np.isnan(y))
    keys, y = keys.take(rows), y[rows]
    series_index = compute_segment_indices(keys.offsets)
    assert keys.cutoff is not None
    is_same_version = ~mask_run_starts(series_index, keys.ds, keys.cutoff)
    if (has_conflict := is_same_version & (y != np.roll(y, 1))).any():
        row = int(has_conflict.argmax())
        location, as_of = (
            replace(keys, cutoff=None).format_row(row),
            keys.clock.format_period(keys.cutoff[row]),
        )
        table_rows = keys.get_table_rows(np.array([row - 1, row]))
        raise make_duplicate_error(table, plan, table_rows, f"of actuals as of {as_of} for {location}")
    return Vintages.from_versions(keys.ids, series_index, keys.ds, keys.cutoff, y)


def parse_issue_dates(table: InputTable, plan: ReadPlan, keys: RowKeys) -> Ints:
    """Return `issue_date_col` for the rows of `keys`. A row of several models gets their last date."""
    options = plan.options
    codes, first_rows = encode_rows(table.get_columns(options.get_column_names("time_col", "issue_date_col")))
    distinct = table.take_rows(first_rows)
    columns = distinct.get_columns(options.get_column_names("time_col", "issue_date_col"))
    parsed = parse_periods(columns, options, plan.period_hints, distinct.format_row)
    keys.clock.check_comparable(parsed.clock, f"Column {options.time_col!r}", f"column {columns[1].name!r}")
    dates = parsed.periods[1][codes]
    if plan.is_long_format:
        row_codes = encode_rows(table.get_columns(options.key_cols)).codes
        dates = pd.Series(dates).groupby(row_codes).transform("max").to_numpy()
    return dates[keys.get_table_rows(np.arange(len(keys.ds)))]
