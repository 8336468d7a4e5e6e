"""Detect a time column that holds the date on which a forecast was made, and not the period forecast."""

from dataclasses import replace
from functools import partial

from forecomb.tables.columns import names
from forecomb.tables.inference import ids, roles
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions
from forecomb.tables.time.periods import has_periods, is_date_column
from forecomb.tables.time.spacing import sample_rows

_PERIOD_WORDS = {*names.CALENDAR, *names.MAYBE_TIME, "date"}


def find_target_period_column(table: InputTable, options: TableOptions) -> str | None:
    """Return the column of the periods forecast, if the inferred `options.time_col` holds issue dates.

    That column has several periods for one series and date. The actuals follow it and not the date; without
    actuals, the date must be named like an issue date.
    """
    time_col = options.time_col
    if time_col is None or options.cutoff_col or roles.find_unassigned_columns(table, options, names.CUTOFF):
        return None
    options = replace(options, horizon_col=None)
    for name in roles.find_unassigned_columns(table, options):
        if _may_hold_target_periods(table, name, time_col) and _is_target_period(table, options, name):
            return name
    return None


def _may_hold_target_periods(table: InputTable, name: str, time_col: str) -> bool:
    """Return whether column `name` holds periods that are not a function of `time_col`, as its year is."""
    if names.is_horizon(name) or names.normalize_column_name(name) in names.ORIGIN:
        return False
    column = table.columns[name]
    is_named_as_period = not _PERIOD_WORDS.isdisjoint(names.split_words(name))
    if not (has_periods(column, name) if is_named_as_period else is_date_column(column)):
        return False
    sample = table.with_columns({key: table.columns[key] for key in (time_col, name)})
    sample = sample.take_rows(sample_rows(table.n_rows))
    return sample.count_distinct([time_col, name]) > sample.count_distinct([time_col])


def _is_target_period(table: InputTable, options: TableOptions, name: str) -> bool:
    date_col = str(options.time_col)
    options = roles.infer_long_format_columns(table, replace(options, time_col=name, cutoff_col=date_col))
    options = ids.infer_id_columns(table, options)
    count_distinct = partial(table.count_distinct, cache={})
    date_keys = [*options.id_cols, date_col]
    if count_distinct([*date_keys, name]) == count_distinct(date_keys):
        return False
    if options.target_col is None:
        return names.is_issue_date(date_col) and not names.is_issue_date(name)
    return ids.has_shared_actuals(table, replace(options, id_col=date_keys), date_col)
