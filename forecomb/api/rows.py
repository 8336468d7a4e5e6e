"""Select the history and the rows to combine from a user's tables, and validate them against each other."""

from dataclasses import replace
from typing import Any

import numpy as np

from forecomb.arrays import Ints, compute_segment_maxima
from forecomb.data.forecast_types import CategoricalForecasts
from forecomb.data.merging import align_panel, check_ids_match, reindex_series
from forecomb.data.panel import Panel
from forecomb.engine.timeline import NEVER
from forecomb.errors import InputError
from forecomb.pipeline.fitted import FittedPipeline
from forecomb.tables.forecasts import ForecastTable
from forecomb.tables.raw import read_series
from forecomb.tables.schema import TableSchema

# Beyond this, the squares of squared errors overflow.
_MAX_ACTUAL_MAGNITUDE = 1e50


def select_observed_rows(panel: Panel, schema: TableSchema) -> Panel:
    """Validate the actuals or losses of `panel`, and return the rows that have an actual."""
    if panel.holds_losses and (negative_cells := np.argwhere(panel.forecasts < 0)).size:
        model, row = negative_cells[0]
        raise InputError(
            f"Column {panel.models[model]!r} has a negative loss for {schema.format_row(panel, row)}. "
            "Losses are compared by their ratios, so shift them until a perfect forecast scores zero."
        )
    if (is_too_large := np.abs(panel.y) > _MAX_ACTUAL_MAGNITUDE).any():
        raise InputError(
            f"The actual for {schema.format_row(panel, int(is_too_large.argmax()))} is beyond the limit "
            f"of ±{_MAX_ACTUAL_MAGNITUDE:g}."
        )
    is_missing = np.isnan(panel.y)
    return panel.take(np.flatnonzero(~is_missing)) if is_missing.any() else panel


def attach_raw_series(panel: Panel, schema: TableSchema, series: Any, season_length: Any) -> Panel:
    """Return `panel` with the user's table of raw `series`, if there is one."""
    if series is None:
        if season_length is not None:
            raise InputError("season_length describes the raw series, so it needs series= (--series).")
        return panel
    table = read_series(series, schema.plan, season_length=season_length)
    schema.time_encoding.check_comparable(table.time_encoding)
    schema.time_encoding.check_same_year(panel.ds, table.series.ds)
    check_ids_match(panel.ids, table.series.ids)
    raw_series = reindex_series(table.series, panel.ids)
    if raw_series is None or not len(raw_series.y):
        raise InputError("`series` and `history` have no series id in common.")
    return replace(panel, series=raw_series)


def find_future_rows(panel: Panel) -> Ints:
    """Return the indices of the rows after each series' last actual."""
    is_missing = np.isnan(panel.y)
    if not is_missing.any():
        return np.zeros(0, np.int64)
    last_periods = compute_segment_maxima(np.where(is_missing, NEVER, panel.ds), panel.offsets, NEVER)
    return np.flatnonzero(panel.ds > last_periods[panel.owner])


def find_default_rows(table: ForecastTable) -> Ints:
    """Return the rows to combine by default: the future rows, or else all if the actuals are separate."""
    rows = find_future_rows(table.panel)
    if table.has_separate_actuals and not len(rows):
        return np.arange(table.panel.n_rows)
    return rows if table.hindcast_rows is None else np.union1d(rows, table.hindcast_rows)


def align_to_history(
    table: ForecastTable,
    panel: Panel,
    pipeline: FittedPipeline,
    schema: TableSchema,
    *,
    renumber: bool = True,
) -> tuple[Panel, Ints | None]:
    """Align `panel`, rows of a later `table`, to the history of `pipeline`, as `align_panel` does.

    With `renumber`, relative periods continue from the end of the history.
    """
    schema.time_encoding.check_comparable(table.time_encoding)
    check_ids_match(panel.ids, pipeline.last_chunk.ids)
    rows, source_rows = align_panel(panel, pipeline.last_chunk)
    label_cycle = 0 if schema.time_encoding.is_absolute else schema.time_encoding.cycle
    if renumber and (label_cycle or not table.has_time):
        # A table without periods counts its rows from 1.
        shift = np.maximum(pipeline.get_last_periods_for(rows), 0)[rows.owner]
        if label_cycle:
            # A label without a year, such as 'Jan', is the next period with that label.
            shift = ((shift - rows.ds[rows.offsets[rows.owner]]) // label_cycle + 1) * label_cycle
        rows = replace(rows, ds=rows.ds + shift, cutoff=rows.cutoff + shift)
    return rows, source_rows


def raise_if_probabilities_have_levels(rows: Panel, levels: tuple[float, ...]) -> None:
    if levels and isinstance(rows.forecast_type, CategoricalForecasts):
        raise InputError(
            f"Probabilities have no `level` or `quantiles`.{rows.forecast_type.get_override_advice()}"
        )


def raise_if_before_history(rows: Panel, pipeline: FittedPipeline, schema: TableSchema) -> None:
    """Raise `InputError` if `rows` precede all actuals of their series, as misnumbered periods do."""
    past_rows = np.flatnonzero(rows.ds <= pipeline.get_last_periods_for(rows)[rows.owner])
    if not len(past_rows):
        return
    history = pipeline.history
    is_too_early = rows.cutoff[past_rows] < history.ds[history.offsets[rows.owner[past_rows]]]
    if is_too_early.any():
        raise InputError(
            f"The forecasts for {schema.format_row(rows, past_rows[is_too_early.argmax()])} "
            "come before every "
            "actual of that series, so no weights can be learned for them. Give them the periods that "
            "follow the history, or use `compare` to replay it."
        )
