"""Infer the `ReadPlan` of a tidy table of forecasts, or adapt the plan of a history to a later table."""

from collections.abc import Sequence
from dataclasses import replace

from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.inference import ids, roles
from forecomb.tables.inference.models import ForecastColumnFinder
from forecomb.tables.inference.samples import infer_sample_column, raise_if_ids_are_samples
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import ROLES, PeriodHints, ReadPlan
from forecomb.tables.time.periods import is_date_column

_NO_HINTS = PeriodHints()


def get_required_roles(*, future: bool) -> tuple[str, ...]:
    """Return the roles whose columns must exist if the user names them."""
    return ("id_col", "time_col") if future else tuple(ROLES)


def infer_read_plan(
    table: InputTable,
    options: TableOptions,
    hints: PeriodHints = _NO_HINTS,
    *,
    future: bool = False,
    label_cols: Sequence[str] = (),
) -> ReadPlan:
    """Infer the role of every column that `options` leaves open. With `future`, actuals are optional.

    `table`, `options` and `hints` are the result of `tidy_forecasts`, which sets `time_col`.
    `label_cols` may be keys, but are not taken for forecasts or for the names of models.
    """
    inferred = roles.match_named_columns(table, options, required_roles=get_required_roles(future=future))
    has_explicit_ids = inferred.id_col is not None
    inferred = roles.infer_target_column(table, inferred, future=future)
    inferred = roles.infer_long_format_columns(table, inferred)
    if options.model_col is None and inferred.model_col in label_cols:
        # A label such as 'forecaster' in a wide table only has the name of a `model_col`.
        inferred = replace(inferred, model_col=None)
    inferred = roles.infer_cutoff_column(table, inferred, hints)
    inferred = ids.infer_id_columns(table, infer_sample_column(table, inferred))
    roles.validate_time_roles(inferred)
    roles.validate_context_roles(inferred)
    if not options.quantile_col and _is_quantile_column_redundant(table, inferred):
        inferred = replace(inferred, quantile_col=None)
    if not has_explicit_ids:
        inferred = _check_inferred_ids(table, inferred)
    if inferred.model_col is None and inferred.value_col is not None:
        raise InputError(f"{format_option('value_col')} requires {format_option('model_col')}.")
    finder = ForecastColumnFinder(table, inferred, dict.fromkeys(label_cols, False))
    inferred = replace(inferred, value_col=finder.find_value_column())
    model_columns = replace(finder, options=inferred).locate_models(allow_missing=False)
    if inferred.cutoff_col is not None and is_date_column(table.columns[inferred.cutoff_col]):
        hints = replace(hints, has_years_as_dates=True)
    return ReadPlan(inferred, hints, model_columns=model_columns)


def adapt_read_plan(
    table: InputTable, options: TableOptions, hints: PeriodHints, history: ReadPlan, *, future: bool = False
) -> ReadPlan:
    """Adapt the plan `history` to a later `table`, for which reshaping returned `options` and `hints`.

    The table must have the history's id and time columns. It may lack any other column, or be wide where
    the history is long. Decisions that need many rows are taken from `history` and are not repeated.
    """
    adapted = roles.match_named_columns(table, options, required_roles=())
    adapted = roles.infer_target_column(table, adapted, future=future)
    adapted = roles.infer_long_format_columns(table, adapted)
    if adapted.time_col is not None:
        adapted = roles.infer_cutoff_column(table, adapted, hints, allow_horizon=history.options.has_cutoff)
    adapted = infer_sample_column(table, adapted)
    if history.options.id_col is not None:
        adapted = ids.infer_id_columns(table, adapted)
    if len(adapted.id_cols) != len(history.options.id_cols):
        adapted = replace(adapted, id_col=None)
    for role in ("id_col", "time_col"):
        roles.require_history_role(adapted, history.options, role)
    roles.validate_time_roles(adapted)
    is_on_scale = history.is_on_scale
    if adapted.value_col and adapted.model_col is None and adapted.target_col is None and not future:
        # A long table without its `model_col` holds only actuals, so none of its columns is a model.
        adapted, is_on_scale = (
            replace(adapted, target_col=adapted.value_col),
            dict.fromkeys(table.columns, False),
        )
    finder = ForecastColumnFinder(table, adapted, is_on_scale, check_quantile_order=False)
    adapted = replace(adapted, value_col=finder.find_value_column())
    model_columns = replace(finder, options=adapted).locate_models(allow_missing=True)
    if any(model_columns.models.values()):
        roles.require_history_role(adapted, history.options, "issue_date_col")
        for name in history.options.context_cols or ():
            if table.find_column(name) is None:
                raise InputError(f"This table needs the context column {name!r}, as the history has.")
    return replace(history, options=adapted, period_hints=hints, model_columns=model_columns)


def _is_quantile_column_redundant(table: InputTable, options: TableOptions) -> bool:
    """Return whether `quantile_col` has an ambiguous name, and the rows are unique without it."""
    if not options.quantile_col or names.normalize_column_name(options.quantile_col) in names.LEVEL:
        return False
    return table.count_distinct(options.key_cols + options.get_column_names("model_col")) == table.n_rows


def _check_inferred_ids(table: InputTable, options: TableOptions) -> TableOptions:
    """Reassign an id column that identifies forecasters, and reject one that identifies windows."""
    inferred_ids = [name for name in options.id_cols if names.normalize_column_name(name) not in names.ID]
    if inferred_ids and options.model_col is None and not options.models:
        finder = ForecastColumnFinder(table, options)
        if options.value_col is not None or len(finder.find_likely_point_columns()) == 1:
            options = ids.infer_forecaster_column(table, options, inferred_ids)
    inferred_ids = [name for name in inferred_ids if name in options.id_cols]
    ids.raise_if_ids_are_windows(table, options, inferred_ids)
    raise_if_ids_are_samples(table, options, inferred_ids)
    return options
