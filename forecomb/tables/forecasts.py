"""Read a user's table of forecasts into a validated `Panel`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints
from forecomb.data.forecast_types import BINARY_FORECASTS
from forecomb.data.merging import find_id_indices
from forecomb.data.panel import Panel, find_interval_percents
from forecomb.errors import InputError
from forecomb.tables.actuals import Actuals, read_actuals
from forecomb.tables.columns.names import format_names
from forecomb.tables.hubs.categories import UPPER_TAIL
from forecomb.tables.hubs.hindcasts import admit_hindcasts
from forecomb.tables.hubs.opening import open_forecasts
from forecomb.tables.inference.alignment import END_ALIGNMENT_NOTE
from forecomb.tables.inference.forecasts import adapt_read_plan, infer_read_plan
from forecomb.tables.inference.probabilities import convert_to_binary, is_binary
from forecomb.tables.inference.scale import exclude_off_scale_columns
from forecomb.tables.input_table import Diagnostics, InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import DEFAULT_TABLE_OPTIONS, TableOptions, format_option
from forecomb.tables.panel_builder import build_panel
from forecomb.tables.parsing.categories import parse_category_table, resolve_categories
from forecomb.tables.parsing.context import parse_context
from forecomb.tables.parsing.forecasts import parse_table
from forecomb.tables.parsing.keys import parse_keys
from forecomb.tables.parsing.row_labels import parse_row_labels
from forecomb.tables.parsing.steps import merge_weekly_submissions
from forecomb.tables.parsing.values import ActualsLookup
from forecomb.tables.plan import ReadPlan, UnusedReason, split_plan
from forecomb.tables.reshaping.tidy import tidy_forecasts
from forecomb.tables.schema import TableSchema, describe_columns
from forecomb.tables.time.encoding import TimeEncoding
from forecomb.tables.vintages import parse_issue_dates

type _EmptyRowPolicy = Literal["keep", "drop", "raise"]


@dataclass(frozen=True)
class ForecastTable(TableSchema):
    """A table of forecasts as a panel, in the order of `id_values`."""

    panel: Panel
    ignored: Mapping[str, UnusedReason]
    """Why each unused column or model was excluded."""
    has_separate_actuals: bool
    """Whether the actuals came from a separate table."""
    row_labels: pd.DataFrame | None = field(default=None, kw_only=True, repr=False)
    """The columns `label_cols`, with a row for each row of `panel`."""
    _key_table: InputTable = field(repr=False)
    """The columns that results repeat."""
    _keys: RowKeys = field(repr=False)
    _category_dtype: Any = field(default=None, repr=False, kw_only=True)
    with_hindcasts: ForecastTable | None = field(default=None, repr=False)
    """This table plus the hindcasts of a hub's latest round, which are combined but never learned from."""
    hindcast_rows: Ints | None = field(default=None, repr=False)
    """In the table `with_hindcasts`, the indices of those rows."""

    def extend_schema(self, schema: TableSchema, panel: Panel) -> TableSchema:
        """Return `schema` with the new ids and models of this table. `panel` is its aligned form."""
        new_series = find_id_indices(panel.ids[len(schema.id_values) :], self.panel.ids)
        id_values = (
            schema.id_values.append(self.id_values[new_series]) if len(new_series) else schema.id_values
        )
        return replace(schema, id_values=id_values, plan=schema.plan.with_options(models=panel.models))

    def build_row_frame(self, rows: Ints, columns: Mapping[str, NDArray]) -> Any:
        """Return the keys of the panel's `rows`, followed by `columns`, in the user's row order."""
        rows = np.asarray(rows, np.int64)
        table_rows = self._keys.get_table_rows(rows)
        if np.any(table_rows[1:] < table_rows[:-1]):
            order = np.argsort(table_rows, kind="stable")
            rows, table_rows = rows[order], table_rows[order]
            columns = {name: np.asarray(values)[order] for name, values in columns.items()}
        # Dates that a file stores as text are returned as datetimes. Months and zoned times stay text.
        returns_datetimes = self._key_table.is_file and self.time_encoding == TimeEncoding("datetime", "ns")
        periods = {self.options.time_col: self._keys.ds, self.options.cutoff_col: self._keys.cutoff}
        key_columns = {}
        for name, column in self._key_table.columns.items():
            if returns_datetimes and column.dtype.kind == "O" and (values := periods.get(name)) is not None:
                key_columns[column.name] = self.time_encoding.decode_periods(values[rows])
            else:
                key_columns[column.name] = self._key_table.take_cells(name, table_rows)
        return self.build_result(key_columns, columns)

    def build_category_frame(self, rows: Ints, probabilities: Floats) -> Any:
        """Return `probabilities` (n_categories, n_rows) in long format, with the keys of `rows`."""
        labels = np.array(self.panel.component_labels, object)
        if labels[-1] == UPPER_TAIL:
            # The categories are the bins of a hub's cdf.
            labels, probabilities = labels[:-1], probabilities[:-1].cumsum(axis=0).clip(max=1)
        if pd.api.types.is_any_real_numeric_dtype(self._category_dtype):
            with suppress(ValueError):
                labels = pd.to_numeric(labels)
        columns = {
            str(self.options.category_col): np.tile(labels, len(rows)),
            "combined": probabilities.T.ravel(),
        }
        return self.build_row_frame(np.repeat(rows, len(labels)), columns)

    def build_quantile_frame(self, rows: Ints, levels: Sequence[float], quantiles: Floats) -> Any:
        """Return `quantiles` (n_levels, n_rows) in long format, with the keys of the panel's `rows`."""
        level_col = self.options.quantile_col or "quantile"
        columns = {level_col: np.tile(levels, len(rows)), "combined": quantiles.T.ravel()}
        return self.build_row_frame(np.repeat(rows, len(levels)), columns)

    def build_sample_frame(self, rows: Ints, samples: Floats) -> Any:
        """Return `samples` (n_rows, n_samples) in long format, with the keys of the panel's `rows`."""
        order = np.argsort(self._keys.get_table_rows(rows), kind="stable")
        samples = samples[order]
        is_drawn = ~np.isnan(samples)
        index, labels = np.nonzero(is_drawn)
        columns = {self.options.sample_col or "sample": labels, "combined": samples[is_drawn]}
        return self.build_row_frame(rows[order][index], columns)


def read_forecasts(
    source: Any,
    options: TableOptions | ReadPlan = DEFAULT_TABLE_OPTIONS,
    *,
    future: bool = False,
    partial: bool = False,
    actuals: Any = None,
    check_scale: bool = True,
    label_cols: Sequence[str] = (),
) -> ForecastTable:
    """Read a frame or a file, or a dict or a directory with one table per model.

    Parameters
    ----------
    options : TableOptions or ReadPlan
        The user's options, or the `plan` of the history that this table follows.
    future : bool
        Whether the rows are forecasts to combine, which need no actuals.
    partial : bool
        Whether the table extends a history, so that its rows need neither actuals nor forecasts.
    actuals : table
        The actuals, if they are in a separate table.
    check_scale : bool
        Whether to exclude the columns that are not on the scale of the actuals.
    label_cols : list of str
        The columns to return as `row_labels`. "step" is the panel's step, unless the table has that column.
    """
    options, history = split_plan(options)
    table, options, actuals, is_hub = open_forecasts(source, options, history, actuals, future=future)
    target_col = options.target_col
    if actuals is not None:
        # The user's `target_col` may exist only in the table of actuals.
        options = replace(options, target_col=table.find_column(target_col))
    table, options, hints = tidy_forecasts(table, options, history, future=future)

    label_names = [
        table.require_column(name) for name in label_cols if name != "step" or table.find_column(name)
    ]
    if history is None:
        plan = infer_read_plan(table, options, hints, future=future, label_cols=label_names)
        plan = resolve_categories(table, plan)
    else:
        plan = adapt_read_plan(table, options, hints, history, future=future)

    if actuals is not None:
        actuals = read_actuals(
            actuals, plan.with_options(target_col=target_col), lambda: parse_keys(table, plan).ds
        )
    lookup = _choose_actuals_lookup(plan, actuals, future=future, partial=partial)
    if plan.options.categories is None:
        parsed = parse_table(table, plan, lookup)
    else:
        table, parsed = parse_category_table(table, plan, lookup)
    if not partial:
        _require_a_model(plan)
    id_values = table.take_ids(plan.options, parsed.keys.get_table_rows(parsed.keys.offsets[:-1]))
    parsed = merge_weekly_submissions(parsed)
    panel, plan = build_panel(
        parsed, plan, future=future, is_history=history is None, allows_hindcasts=is_hub
    )
    if plan.options.issue_date_col is not None:
        panel = replace(panel, issue_date=parse_issue_dates(table, plan, parsed.keys))
    if plan.options.context_cols:
        panel = replace(panel, context=parse_context(table, plan, parsed.keys))
    if actuals is not None and actuals.vintages is not None:
        panel = replace(panel, vintages=actuals.vintages)
    # A rare event has no scale in its first periods, so probabilities are not checked.
    if check_scale and not panel.holds_probabilities and not (history is None and is_binary(panel, plan)):
        # A revision must not change which columns were models before it.
        checked, plan = exclude_off_scale_columns(panel.with_first_releases(), plan)
        panel = replace(checked, y=panel.y)
    hindcast_table_rows = None
    if is_hub:
        panel, hindcast_table_rows = admit_hindcasts(panel, parsed.keys, plan.options.freq, future=future)
    if history is None and not panel.holds_probabilities and is_binary(panel, plan):
        panel = convert_to_binary(panel, parsed.keys)
        plan = replace(plan, forecast_type=panel.forecast_type)
    if plan.options.context_cols and (panel.holds_losses or panel.components is not None):
        raise InputError(
            f"{format_option('context_cols')} requires point or quantile forecasts with their actuals, "
            "not losses, probabilities or samples."
            + (BINARY_FORECASTS.get_override_advice() if panel.holds_binary_probabilities else "")
        )
    # A period may be listed only for its actual, even in a table of forecasts to combine.
    may_be_empty = (plan.is_long_format and not future) or plan.model_columns.actuals_label is not None
    if_empty: _EmptyRowPolicy = "keep" if partial else "drop" if may_be_empty else "raise"
    panel, keys = _drop_unusable_rows(panel, parsed.keys, if_empty, table.diagnostics)
    plan = plan.with_options(models=panel.models or None)

    ignored, key_cols = dict(plan.model_columns.ignored), plan.options.key_cols
    if label_col := _find_period_label_column(table, plan, panel.n_rows):
        del ignored[label_col]
        key_cols.append(label_col)
        table.diagnostics.add_note(f"Periods are labelled by {label_col!r}")
    row_labels = None
    if label_cols:
        columns = parse_row_labels(table, plan, keys, label_names)
        row_labels = pd.DataFrame(
            {name: columns.get(table.find_column(name), panel.step) for name in label_cols}
        )
        ignored = {name: reason for name, reason in ignored.items() if name not in label_names}
    details = _describe_forecasts(panel, plan.options) + table.diagnostics.messages
    forecast_table = ForecastTable(
        plan=plan,
        time_encoding=keys.clock,
        id_values=id_values,
        is_polars=table.is_polars,
        polars_dtypes=table.polars_dtypes,
        description=describe_columns(plan.options, ignored, details),
        panel=panel,
        ignored=ignored,
        has_separate_actuals=actuals is not None,
        _key_table=table.with_columns({name: table.columns[name] for name in key_cols}),
        _keys=keys,
        _category_dtype=table.columns[name].dtype if (name := plan.options.category_col) else None,
        row_labels=row_labels,
    )
    if future or hindcast_table_rows is None or not len(hindcast_table_rows):
        return forecast_table
    return _separate_hindcasts(forecast_table, hindcast_table_rows)


def _separate_hindcasts(table: ForecastTable, hindcast_table_rows: Ints) -> ForecastTable:
    """Return `table` without its hindcasts, which have the series, period and cutoff of earlier forecasts."""
    is_hindcast = np.isin(table._keys.get_table_rows(np.arange(table.panel.n_rows)), hindcast_table_rows)
    rows = np.flatnonzero(~is_hindcast)
    with_hindcasts = replace(table, hindcast_rows=np.flatnonzero(is_hindcast))
    return replace(
        table, panel=table.panel.take(rows), _keys=table._keys.take(rows), with_hindcasts=with_hindcasts
    )


def _choose_actuals_lookup(
    plan: ReadPlan, actuals: Actuals | None, *, future: bool, partial: bool
) -> ActualsLookup | None:
    """Return the source of the actuals, or None if it is the table of forecasts itself."""
    if plan.options.losses and not future:
        if plan.options.target_col is not None or actuals is not None:
            raise InputError(
                f"A table of losses has no actuals, so it takes no {format_option('target_col')}."
            )
        return lambda keys: np.zeros(len(keys.ds))
    if actuals is not None:
        return actuals.look_up
    if (future or partial) and plan.options.target_col is None:
        return lambda keys: np.full(len(keys.ds), np.nan)
    return None


def _require_a_model(plan: ReadPlan) -> None:
    if any(plan.model_columns.models.values()):
        return
    reasons = "".join(f" {name!r} {reason}." for name, reason in list(plan.model_columns.ignored.items())[:8])
    if requested := plan.options.models:
        raise InputError(f"The table has none of the history's models, {format_names(requested)}.{reasons}")
    raise InputError(
        f"The table has no column of forecasts.{reasons} Name them with {format_option('models')}."
    )


def _drop_unusable_rows(
    panel: Panel, keys: RowKeys, if_empty: _EmptyRowPolicy, diagnostics: Diagnostics
) -> tuple[Panel, RowKeys]:
    """Drop the rows with `cutoff >= ds`, and apply `if_empty` to the rows without any forecast.

    Even with "raise", an empty row is dropped if it has an actual or follows the table's last forecast.
    """
    is_hindcast, is_empty = panel.cutoff >= panel.ds, np.zeros(panel.n_rows, bool)
    if if_empty != "keep":
        # Only the rows that the first model lacks can be empty.
        is_empty = np.isnan(panel.forecasts[0])
        is_empty[is_empty] = np.isnan(panel.forecasts[:, is_empty]).all(axis=0)
    is_error = is_empty
    if is_empty.any() and not is_empty.all():
        is_requested = np.isnan(panel.y) & (panel.ds <= panel.ds[~is_empty].max())
        is_error = is_empty & is_requested & (if_empty == "raise")
    is_empty = is_empty & ~is_hindcast
    keys.raise_if_any(
        is_error & ~is_hindcast,
        "There is no forecast",
        f"Fill {format_names(panel.models)} or remove the row.",
    )
    for mask, reason, report in (
        (is_hindcast, "whose actual was already known", diagnostics.add_note),
        (is_empty, "without a forecast", diagnostics.warn if if_empty == "raise" else diagnostics.add_note),
    ):
        if mask.any():
            report(f"Left out {mask.sum():,} row(s) {reason}: {keys.format_first_row(mask)}")
    is_dropped = is_hindcast | is_empty
    if not is_dropped.any():
        return panel, keys
    if is_dropped.all():
        raise InputError(f"Every row's actual was known at its cutoff. Check {format_option('delay')}.")
    rows = np.flatnonzero(~is_dropped)
    return panel.take(rows), keys.take(rows)


def _find_period_label_column(table: InputTable, plan: ReadPlan, row_count: int) -> str | None:
    """Return, for a table without a time column, the first text column that is unique within each series."""
    if plan.options.time_col is not None:
        return None
    for name, reason in plan.model_columns.ignored.items():
        is_complete_text = reason is UnusedReason.TEXT and not table.columns[name].hasnans
        if is_complete_text and table.count_distinct([*plan.options.id_cols, name]) == row_count:
            return name
    return None


def _describe_forecasts(panel: Panel, options: TableOptions) -> list[str]:
    lines = [
        f"{'Losses' if panel.holds_losses else 'Forecasts'} of: {format_names(panel.models, 30) or 'none'}"
    ]
    if panel.holds_binary_probabilities:
        lines.append("The forecasts are probabilities that the actual is 1")
    elif panel.holds_probabilities:
        lines.append(f"Categories: {format_names([str(label) for label in panel.component_labels], 30)}")
    percents = find_interval_percents(panel.levels)
    if panel.holds_samples:
        lines.append(f"Samples: up to {len(panel.component_labels):,} per forecast")
    elif 2 * len(percents) < len(panel.levels):
        lines.append(f"Quantiles: {', '.join(f'{level:g}' for level in panel.levels)}")
    elif percents:
        lines.append(f"Intervals: {', '.join(f'{percent:g}%' for percent in percents)}")
    if not panel.dated and options.time_col is not None and panel.n_series > 1:
        lines.append(END_ALIGNMENT_NOTE)
    if options.delay:
        lines.append(f"Actuals count as known {options.delay} period(s) after their own")
    return lines
