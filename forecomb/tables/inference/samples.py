"""Recognize the column that numbers the samples of a forecast."""

from dataclasses import replace
from functools import partial

import numpy as np

from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.numbers import is_numeric
from forecomb.tables.inference.ids import has_shared_actuals, infer_id_columns
from forecomb.tables.inference.roles import find_unassigned_columns
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option

# A table that is sorted by forecast shows its samples in this many first rows, which saves a full pass.
_HEAD_ROW_COUNT = 5000


def infer_sample_column(table: InputTable, options: TableOptions) -> TableOptions:
    """Set `sample_col` to a column with a conventional name, if it distinguishes rows of one forecast.

    A column with such a name may also be a label, which the keys do not need, or a series id, whose values
    have different actuals.
    """
    if options.sample_col is not None or options.time_col is None or not options.accepts_samples:
        return options
    aliases = names.SAMPLE + (names.MAYBE_SAMPLE if options.model_col else ())
    for name in find_unassigned_columns(table, options, aliases):
        candidate = replace(options, sample_col=name)
        if _has_repeated_forecasts(table, infer_id_columns(table, candidate)):
            return candidate
    return options


def raise_if_ids_are_samples(table: InputTable, options: TableOptions, inferred_ids: list[str]) -> None:
    """Raise `InputError` if one of `inferred_ids` is a number that does not affect the actuals.

    Treating samples as series would average paired draws, which understates the spread.
    """
    for name in inferred_ids if options.sample_col is None and options.accepts_samples else ():
        is_counter = is_numeric(table.columns[name]) and not names.is_row_label(name)
        if is_counter and has_shared_actuals(table, options, name):
            raise InputError(
                f"Rows that differ in {name!r} have the same actuals. If they are samples of one forecast, "
                f"set {format_option('sample_col')} to {name!r}. If they are separate series, set "
                f"{format_option('id_col')} to {','.join(options.id_cols)!r}."
            )


def _has_repeated_forecasts(table: InputTable, options: TableOptions) -> bool:
    """Return whether rows repeat their keys, and do so with other sample labels but the same actuals."""
    keys = options.key_cols + options.get_column_names("model_col", "quantile_col")
    for rows in (table.take_rows(np.arange(min(table.n_rows, _HEAD_ROW_COUNT))), table):
        count_distinct = partial(rows.count_distinct, cache={})
        forecast_count = count_distinct(keys)
        if repeat_count := count_distinct(keys + options.get_column_names("sample_col")) - forecast_count:
            conflict_count = count_distinct(keys + options.get_column_names("target_col")) - forecast_count
            return conflict_count < min(repeat_count, forecast_count) / 2
    return False
