"""Parse the id, time and cutoff columns, and sort the rows by them."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Ints
from forecomb.errors import InputError
from forecomb.tables.columns.labels import Labels, find_spelling_variants, join_labels, read_labels
from forecomb.tables.columns.numbers import RowFormatter
from forecomb.tables.columns.rows import encode_rows, gather_rows, number_within_groups, sort_rows
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import DiagnosticCallback, TableOptions
from forecomb.tables.parsing.duplicates import make_duplicate_error
from forecomb.tables.plan import ReadPlan
from forecomb.tables.time.encoding import TimeEncoding
from forecomb.tables.time.grid import drop_repeated_hour
from forecomb.tables.time.horizons import parse_horizons
from forecomb.tables.time.labels import infer_time_unit, unwrap_cyclic_periods
from forecomb.tables.time.periods import parse_periods

_PERIODS_PER_YEAR = {"week": (52, 53), "month": (12,), "quarter": (4,)}


def parse_keys(table: InputTable, plan: ReadPlan, row_numbers: Ints | None = None) -> RowKeys:
    """Parse and sort the key columns. Without a time column, `row_numbers` or else the row order is `ds`."""
    options = plan.options
    ids, series_index = _parse_ids(table, options.id_cols)
    has_ids = options.id_col is not None

    def format_row(row: int) -> str:
        return (
            f"series {ids[series_index[row]]!r} in {table.format_row(row)}"
            if has_ids
            else table.format_row(row)
        )

    date_options: dict[str, Any] = {}
    if options.time_col is None:
        periods = [number_within_groups(series_index) if row_numbers is None else row_numbers]
        clock, label_cycle = TimeEncoding("rows"), plan.period_hints.label_cycle
    else:
        time_columns = table.get_columns(options.get_column_names("time_col", "cutoff_col"))
        parsed = parse_periods(time_columns, options, plan.period_hints, format_row)
        (periods, clock, date_options), label_cycle = parsed, parsed.label_cycle
        if clock.kind == "label" and not clock.is_absolute:
            periods, clock = _unwrap_labels(table, options, series_index, periods, clock)
        elif clock == TimeEncoding("integer"):
            _raise_if_integers_wrap(table, options, series_index, periods)
    is_cutoff_relative = False
    if options.horizon_col is not None and len(periods) == 1:
        cutoff, is_cutoff_relative = _convert_horizons(
            table.columns[options.horizon_col], periods[0], format_row
        )
        periods = [periods[0], cutoff]
    order, offsets = sort_rows(series_index, len(ids), periods)
    ds, *cutoffs = gather_rows(periods, order, np.int64)
    return RowKeys(
        ids=ids,
        offsets=offsets,
        ds=ds,
        cutoff=cutoffs[0] if cutoffs else None,
        order=order,
        clock=clock,
        date_options=date_options,
        label_cycle=label_cycle,
        has_ids=has_ids,
        is_cutoff_relative=is_cutoff_relative,
    )


def parse_unique_keys(table: InputTable, plan: ReadPlan, warn: DiagnosticCallback) -> RowKeys:
    """Return `parse_keys` without a repeated daylight saving hour. Other duplicates are an error."""
    keys = drop_repeated_hour(parse_keys(table, plan), warn)
    raise_if_id_is_misspelled(table, plan.options, keys.ids)
    if (is_repeat := keys.find_repeats(with_cutoff=True)).any():
        row = int(is_repeat.argmax())
        rows = keys.get_table_rows(np.array([row - 1, row]))
        raise make_duplicate_error(table, plan, np.sort(rows), f"for {keys.format_row(row)}")
    return keys


def _parse_ids(table: InputTable, id_cols: list[str]) -> Labels:
    """Encode the ids in `id_cols`. A table without id columns is one series, named 'series'."""
    if not id_cols:
        return Labels(np.array(["series"], object), np.zeros(table.n_rows, np.int64))
    components = [read_labels(table.columns[name]) for name in id_cols]
    for name, (texts, codes) in zip(id_cols, components, strict=True):
        if texts[0] == "":
            location = table.format_row(int(codes.argmin()))
            raise InputError(f"Column {name!r} is empty in {location}: every row needs an id.")
    return join_labels(components)


def _unwrap_labels(
    table: InputTable, options: TableOptions, series_index: Ints, periods: list[Ints], clock: TimeEncoding
) -> tuple[list[Ints], TimeEncoding]:
    """Continue the count of labels without a year, such as 'Jan', each time that they wrap around."""
    lags = (periods[0] - periods[-1]) % (clock.cycle or np.max(periods, initial=1))
    other_keys = table.get_columns(options.get_column_names("model_col", "horizon_col"))
    groups = encode_rows([pd.Series(series_index), pd.Series(lags), *other_keys]).codes
    counts, clock = unwrap_cyclic_periods(periods[0], groups, clock)
    return [counts, counts - lags][: len(periods)] if clock.cycle else periods, clock


def _raise_if_integers_wrap(
    table: InputTable, options: TableOptions, series_index: Ints, periods: list[Ints]
) -> None:
    """Raise `InputError` if week, month or quarter numbers run into the next year."""
    unit = infer_time_unit(str(options.time_col))
    if unit not in _PERIODS_PER_YEAR or (last := periods[0].max()) not in _PERIODS_PER_YEAR[unit]:
        return
    if _unwrap_labels(table, options, series_index, periods, TimeEncoding("integer"))[1].cycle:
        raise InputError(
            f"Column {options.time_col!r} restarts at 1 after {last}, so its rows span several years. Add a "
            f"column 'year', or number the periods consecutively. If they are one year, sort the rows."
        )


def _convert_horizons(column: pd.Series, ds: Ints, format_row: RowFormatter) -> tuple[Ints, bool]:
    """Return `RowKeys.cutoff` and `RowKeys.is_cutoff_relative`. Only durations give absolute cutoffs."""
    horizons = parse_horizons(column, format_row)
    return (ds - horizons, False) if column.dtype.kind == "m" else (-horizons, True)


def raise_if_id_is_misspelled(table: InputTable, options: TableOptions, ids: NDArray) -> None:
    """Raise `InputError` if two of a file's `ids` are spelling variants whose rows share no other keys."""
    if not (table.is_file and options.time_col and (variants := find_spelling_variants(ids))):
        return
    other_keys = options.get_column_names(
        "time_col", "cutoff_col", "horizon_col", "model_col", "quantile_col", "sample_col"
    )
    series_index = _parse_ids(table, options.id_cols).codes
    key_codes = encode_rows(table.get_columns(other_keys)).codes[np.argsort(series_index, kind="stable")]
    codes_by_series = np.split(key_codes, np.cumsum(np.bincount(series_index)))
    for first, second in variants:
        if not np.isin(codes_by_series[first], codes_by_series[second]).any():
            raise InputError(
                f"The table has the ids {ids[first]!r} and {ids[second]!r}. Use one spelling for each."
            )
