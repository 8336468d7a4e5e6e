"""Infer the key and value columns of a tidy table of raw series."""

from collections.abc import Sequence
from dataclasses import replace

from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.inference import ids, roles
from forecomb.tables.inference.column_types import get_non_numeric_reason, is_auxiliary_column
from forecomb.tables.inference.times import find_calendar_columns
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import PeriodHints, UnusedReason


def infer_series_keys(table: InputTable, options: TableOptions, hints: PeriodHints) -> TableOptions:
    """Set `id_col`. A cutoff or a horizon is not part of the id, and has no role in the result."""
    options = ids.infer_id_columns(table, roles.infer_cutoff_column(table, options, hints))
    roles.validate_time_roles(options)
    return replace(options, cutoff_col=None, horizon_col=None)


def find_value_columns(
    table: InputTable, options: TableOptions, covariates: Sequence[str]
) -> tuple[list[str], dict[str, UnusedReason]]:
    """Return the column of values, or one per series in a wide table, and why each other column is unused."""
    unassigned = roles.find_unassigned_columns(table, options)
    reasons = {name: reason for name in unassigned if (reason := get_non_numeric_reason(table.columns[name]))}
    numeric = [
        name
        for name in unassigned
        if name not in reasons and not is_auxiliary_column(name, table.columns[name])
    ]
    if len(numeric) > 1 and options.time_col is not None:
        # A date column may be accompanied by its year and month.
        calendar_columns = find_calendar_columns(table, unassigned).values()
        numeric = [name for name in numeric if name not in calendar_columns] or numeric
    covariate_columns = set(map(table.find_column, covariates))
    numeric = [name for name in numeric if name not in covariate_columns] or numeric
    conventional = roles.find_unassigned_columns(table, options, (*names.ACTUAL, "value"))
    value_columns = options.get_column_names("target_col") or conventional[:1] or numeric
    text_columns = [name for name, reason in reasons.items() if reason is UnusedReason.TEXT]
    if not value_columns and text_columns:
        name = text_columns[-1]
        example = str(table.columns[name].dropna().iloc[0])[:60]
        raise InputError(f"Found no column of numbers. Column {name!r} holds text, such as {example!r}.")
    if not value_columns or (len(value_columns) > 1 and options.id_col is not None):
        candidates = names.format_names(numeric or list(table.columns))
        raise InputError(
            f"Cannot infer which of {candidates} holds the values. Set {format_option('target_col')}."
        )
    used = {*value_columns, *covariate_columns}
    ignored = {
        name: reasons.get(name, UnusedReason.NOT_VALUE_COLUMN) for name in unassigned if name not in used
    }
    return value_columns, ignored
