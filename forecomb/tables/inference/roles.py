"""Assign column roles, from the user's options first, then from column names, then from values.

Each function returns a copy of `options` with more roles set.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.numbers import has_fractions
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.inference.quantiles import is_level_column
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import ROLES, PeriodHints
from forecomb.tables.time.horizons import extract_horizons
from forecomb.tables.time.periods import has_periods, is_date_column, parse_periods

_KEY_ROLES = ("id_col", "time_col", "cutoff_col", "horizon_col")
_HORIZON_SAMPLE_SIZE = 1000
_CONTAINS_ACTUAL = re.compile("(^|_)actuals?(_|$)")


def find_unassigned_columns(
    table: InputTable, options: TableOptions, aliases: Sequence[str] | None = None
) -> list[str]:
    """Return the columns without a role, optionally only those whose normalized name is in `aliases`."""
    assigned = {
        *options.get_column_names(*ROLES),
        *(table.find_column(name) for name in options.models or ()),
    }
    candidates = table.columns if aliases is None else table.find_by_aliases(aliases)
    return [name for name in candidates if name not in assigned]


def match_named_columns(
    table: InputTable, options: TableOptions, *, required_roles: Collection[str]
) -> TableOptions:
    """Respell each column name in `options` as `table` spells it.

    If a column is missing, raise `InputError` for a role in `required_roles`, and otherwise unset the role.
    """
    matches: dict[str, Any] = {}
    role_by_column: dict[str, str] = {}
    for role in ROLES:
        requested = options.get_column_names(role)
        if role == "id_col" and len(requested) == 1 and table.find_column(requested[0]) is None:
            requested = str(requested[0]).split(",")
        columns = list(map(table.require_column if role in required_roles else table.find_column, requested))
        if not columns or None in columns:
            matches[role] = None
        else:
            matches[role] = columns if role in ("id_col", "context_cols") else columns[0]
        # Context may be a key, but not a value that is unknown at the cutoff or differs between the models.
        if role == "context_cols":
            columns = [name for name in columns if role_by_column.get(name or "") not in _KEY_ROLES]
        # These may share a column with another role: a series can be its own group, for example.
        if role in ("group_col", "importance_col", "issue_date_col"):
            continue
        for name in filter(None, columns):
            if (other_role := role_by_column.setdefault(name, role)) != role:
                raise InputError(
                    f"Column {name!r} cannot be both {format_option(other_role)} and {format_option(role)}."
                )
    return replace(options, **matches)


def infer_target_column(table: InputTable, options: TableOptions, *, future: bool) -> TableOptions:
    """Set `target_col`. A table of losses has none."""
    if options.target_col is not None or (options.losses and not future):
        return options
    candidates = find_unassigned_columns(table, options, names.ACTUAL)
    if not candidates:
        unassigned = find_unassigned_columns(table, options)
        candidates = [
            name for name in unassigned if _CONTAINS_ACTUAL.search(names.normalize_column_name(name))
        ]
        if len(candidates) != 1:
            targets = find_unassigned_columns(table, options, ["target"])
            candidates = [name for name in targets if not is_text_column(table.columns[name])]
    return replace(options, target_col=candidates[0]) if candidates else options


def infer_long_format_columns(table: InputTable, options: TableOptions) -> TableOptions:
    """Set `model_col` and `quantile_col`, if the table has a row per model or per level."""
    if options.model_col is None:
        for name in find_unassigned_columns(table, options, names.MODEL):
            if options.value_col or is_text_column(table.columns[name]):
                options = replace(options, model_col=name)
                break
    if (
        not (options.category_col or options.categories or options.probabilities)
        and options.quantile_col is None
    ):
        for name in find_unassigned_columns(table, options, names.LEVEL + names.MAYBE_LEVEL):
            if name == "output_type_id" or is_level_column(table.columns[name]):
                return replace(options, quantile_col=name)
    return options


def infer_origin_columns(
    table: InputTable, options: TableOptions, *, is_time_col_explicit: bool
) -> TableOptions:
    """Set `cutoff_col` and `horizon_col`, and unset `time_col`, if the table has no column of target periods.

    In such a table the only time column is the forecast origin, which may have been taken for `time_col`.
    """
    if options.time_col is not None and (
        is_time_col_explicit or names.normalize_column_name(options.time_col) not in names.ORIGIN
    ):
        return options
    candidates = options.get_column_names("cutoff_col", "time_col") + find_unassigned_columns(
        table, options, names.ORIGIN
    )
    candidates += options.get_column_names("issue_date_col")
    origin = next((name for name in candidates if has_periods(table.columns[name])), None)
    if origin and (horizon := options.horizon_col or _find_horizon_column(table, options)):
        return replace(options, time_col=None, cutoff_col=origin, horizon_col=horizon)
    return options


def infer_cutoff_column(
    table: InputTable, options: TableOptions, hints: PeriodHints, *, allow_horizon: bool = True
) -> TableOptions:
    """Set `cutoff_col` or, if there is none and `allow_horizon` is true, `horizon_col`.

    A table with neither has its `issue_date_col` as the cutoff.
    """
    if options.has_cutoff:
        return options
    if cutoff := _find_cutoff_column(table, options, hints):
        return replace(options, cutoff_col=cutoff)
    if options.time_col is not None and allow_horizon and (horizon := _find_horizon_column(table, options)):
        return replace(options, horizon_col=horizon)
    return replace(options, cutoff_col=options.issue_date_col)


def validate_time_roles(options: TableOptions) -> None:
    """Raise `InputError` if the table has a cutoff or a horizon but no time column."""
    if options.time_col is None and options.has_cutoff:
        column_name = options.get_column_names("cutoff_col", "horizon_col")[0]
        raise InputError(
            f"The table has a column {column_name!r} but no period. Set {format_option('time_col')}."
        )


def validate_context_roles(options: TableOptions) -> None:
    """Raise `InputError` if naming a column as context hid it from the inference of another role."""
    for name in options.context_cols or ():
        normalized_name = names.normalize_column_name(name)
        for role, is_hidden in (
            ("target_col", normalized_name in names.ACTUAL and options.target_col is None),
            ("id_col", normalized_name in names.ID and name not in options.id_cols),
            ("cutoff_col", normalized_name in names.CUTOFF and not options.has_cutoff),
            ("horizon_col", names.is_horizon(name) and not options.has_cutoff),
        ):
            if is_hidden:
                raise InputError(
                    f"Column {name!r} in {format_option('context_cols')} has a usual name of "
                    f"{format_option(role)}. Set that option too, or rename the column."
                )


def require_history_role(options: TableOptions, history_options: TableOptions, role: str) -> None:
    """Raise `InputError` if the history has a column for `role` and this table does not."""
    if (expected := getattr(history_options, role)) is not None and getattr(options, role) is None:
        raise InputError(f"This table needs a column {expected!r}, as the history has.")


def _find_horizon_column(table: InputTable, options: TableOptions) -> str | None:
    """Find a column named like a horizon, unless it holds forecasts, a counter or a supplier's lead time."""
    id_cols = options.id_cols or table.find_by_aliases((*names.ID, *names.MAYBE_ID))
    for name in filter(names.is_horizon, find_unassigned_columns(table, options)):
        column = table.columns[name]
        if has_fractions(column) or np.isnan(extract_horizons(column.iloc[:_HORIZON_SAMPLE_SIZE])).all():
            continue
        value_count, normalized_name = table.count_distinct([name]), names.normalize_column_name(name)
        if value_count == 1:
            return name
        may_count_periods = normalized_name in ("h", "step", "steps")
        if (
            may_count_periods
            and value_count >= table.count_distinct(options.get_column_names("time_col")) > 1
        ):
            continue
        # A supplier's lead time is constant within each series.
        may_be_lead_time = normalized_name.startswith("lead")
        if not may_be_lead_time or table.count_distinct([*id_cols, name]) > table.count_distinct(id_cols):
            return name
    return None


def _find_cutoff_column(table: InputTable, options: TableOptions, hints: PeriodHints) -> str | None:
    """Return a column named like a cutoff, or named like an issue date if its values overlap the periods."""
    unambiguous = find_unassigned_columns(table, options, names.CUTOFF)
    if unambiguous or options.time_col is None:
        return next(iter(unambiguous), None)
    time_column = table.columns[options.time_col]
    is_dated = is_date_column(time_column)
    has_same_type = is_date_column if is_dated else has_periods
    for name in find_unassigned_columns(table, options, names.MAYBE_CUTOFF):
        if has_same_type(table.columns[name]):
            return name
    for name in filter(names.is_issue_date, find_unassigned_columns(table, options)):
        # Integers under a name such as "survey" may be forecasts, unless the name also denotes a period.
        if has_same_type(table.columns[name]) and (
            is_date_column(table.columns[name]) or names.is_period(name)
        ):
            with suppress(InputError):
                ds, issued = parse_periods([time_column, table.columns[name]], options, hints, str).periods
                if np.ptp(issued) and issued.min() <= ds.min() + np.ptp(ds) / 2 and issued.max() >= ds.min():
                    return name
    return None
