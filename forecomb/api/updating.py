"""Merge later forecasts and actuals into a fitted history, in any order and idempotently."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from forecomb.api.rows import align_to_history, attach_raw_series, select_observed_rows
from forecomb.api.state import CombinerState
from forecomb.api.update_checks import check_period_spacing, check_series_identity, require_id_column
from forecomb.arrays import (
    Bools,
    Floats,
    Ints,
    compute_offsets,
    compute_segment_indices,
    compute_segment_maxima,
    mask_run_starts,
    sum_segments,
)
from forecomb.data.matching import (
    EVERY_STEP,
    filter_rows,
    find_actuals,
    find_lost_actuals,
    find_lost_forecasts,
    find_rows,
    has_forecast,
)
from forecomb.data.merging import (
    align_components,
    align_panel,
    build_actuals_panel,
    check_ids_match,
    concatenate_panels,
    find_id_indices,
    get_context_or_nan,
    reindex_levels,
    reindex_models,
)
from forecomb.data.panel import Panel
from forecomb.data.revisions import convert_to_vintages, merge_into_vintages
from forecomb.data.series import Series
from forecomb.data.vintages import Vintages
from forecomb.engine.timeline import NEVER
from forecomb.engine.walk_forward import RETUNING_GROWTH_FACTOR
from forecomb.errors import InputError, warn_about_input
from forecomb.pipeline.fitted import FittedPipeline, tune_pipeline
from forecomb.tables.actuals import Actuals, read_actuals
from forecomb.tables.columns.names import format_names, match_names
from forecomb.tables.forecasts import ForecastTable
from forecomb.tables.parsing.steps import compute_one_step_cutoffs


class Update(NamedTuple):
    state: CombinerState
    replaced_forecasts: Panel
    """The stored forecasts that the update changed. The other cells of their rows are NaN."""


def read_new_actuals(
    state: CombinerState, source: Any, table: ForecastTable | None
) -> tuple[Actuals, ForecastTable | None]:
    """Read the actuals that arrive with the new rows `table`, and return both.

    As in `fit`, actuals with publication dates take the place of a column of actuals beside the forecasts.
    """
    new_periods = np.zeros(0, np.int64) if table is None else table.panel.ds
    actuals = read_actuals(
        source, state.schema.plan, lambda: np.append(_get_stored_periods(state), new_periods)
    )
    if table is not None and actuals.vintages is not None and has_forecast(table.panel).any():
        table = replace(table, panel=replace(table.panel, y=np.full(table.panel.n_rows, np.nan)))
    return actuals, table


def add_table(state: CombinerState, table: ForecastTable, series: Any, season_length: Any) -> Update:
    """Add rows that may lack their actuals or their forecasts. Their values replace the stored ones."""
    pipeline, schema = state.pipeline, state.schema
    check_series_identity(table, state)
    stored_models = pipeline.last_chunk.models
    # Model names match as in `predict`, so 'ANN' is the stored 'Ann'.
    models = tuple(stored or name for name, stored in match_names(table.panel.models, stored_models).items())
    panel = replace(table.panel, models=models)
    if not select_observed_rows(panel, schema).n_rows and not {*models} & {*stored_models}:
        raise InputError(
            f"The new rows have no actuals, and none of the history's models, {format_names(stored_models)}. "
            "If they are actuals under another name, give them as actuals= (--actuals)."
        )
    panel = _merge_vintages(state, panel)
    # Unassigned actuals are stored without their steps.
    if not (schema.has_actuals_by_step and table.has_cutoff):
        state, panel = _store_unassigned_actuals(state, panel)
    new_rows, _ = align_to_history(table, panel, pipeline, schema)
    new_rows = _renumber_repeated_rows(new_rows, state)
    schema = table.extend_schema(schema, new_rows)
    # Without a cutoff, a row with an actual revises the period's last forecast, and one without is new.
    matches_by_step = schema.has_cutoff & (table.has_cutoff | np.isnan(new_rows.y))
    stored_series = None if series is None else new_rows.series
    if stored_series is not None and season_length is None:
        season_length = stored_series.seasons
    new_rows = attach_raw_series(new_rows, schema, series, season_length)
    if stored_series is not None and new_rows.series is not None:
        new_rows = replace(new_rows, series=_merge_raw_series(stored_series, new_rows.series))
    update = _merge_rows(replace(state, schema=schema), new_rows, matches_by_step)
    return update._replace(state=_store_vintages(update.state, panel.vintages))


def add_actuals(state: CombinerState, actuals: Actuals) -> CombinerState:
    """Add the actuals from a separate table."""
    schema, reference = state.schema, state.pipeline.last_chunk
    actuals.check_joinable(schema.time_encoding, reference.ids, _get_stored_periods(state))
    keys, y = actuals.keys, actuals.y
    panel = select_observed_rows(
        build_actuals_panel(keys.ids, keys.offsets, keys.ds, y, reference.dated), schema
    )
    panel = _merge_vintages(state, replace(panel, vintages=actuals.vintages))
    state, panel = _store_unassigned_actuals(state, panel)
    return _store_vintages(_merge_actual_rows(state, panel), panel.vintages)


def raise_if_scored(replaced_forecasts: Panel, state: CombinerState) -> None:
    """Raise `InputError` if `state` has the actual of any of `replaced_forecasts`."""
    if not replaced_forecasts.n_rows:
        return
    pending_forecasts = filter_rows(state.pending_rows, np.isnan(state.pending_rows.y))
    rows = filter_rows(replaced_forecasts, find_rows(replaced_forecasts, pending_forecasts) < 0)
    if rows.n_rows:
        model = rows.models[np.isnan(rows.forecasts[:, 0]).argmin()]
        raise InputError(
            f"The new rows change the stored forecasts in {rows.n_rows:,} row(s) whose actuals are known, "
            f"first that of {model!r} for {state.schema.format_row(rows, 0)}. A forecast that has seen its "
            "actual overstates the model's accuracy. To replace them, pass overwrite=True (--overwrite)."
        )


def retune_if_grown(pipeline: FittedPipeline) -> FittedPipeline:
    """Tune again if the history has grown by `RETUNING_GROWTH_FACTOR`, as a walk-forward evaluation does."""
    if pipeline.last_chunk.vintages is not None:
        # With vintages, `tune_pipeline` itself selects the rows of the last such growth.
        return tune_pipeline(pipeline.method, pipeline.history)
    tuned_row_count = sum(
        np.count_nonzero(chunk.ds <= pipeline.tuned_last_periods[chunk.owner]) for chunk in pipeline.chunks
    )
    has_grown = sum(chunk.n_rows for chunk in pipeline.chunks) > RETUNING_GROWTH_FACTOR * tuned_row_count
    return tune_pipeline(pipeline.method, pipeline.history) if has_grown else pipeline


def _merge_vintages(state: CombinerState, rows: Panel) -> Panel:
    """Return `rows` with all versions of the actuals, if they or the stored ones have publication dates."""
    stored = state.pipeline.last_chunk.vintages
    if stored is None and rows.vintages is not None:
        history = state.pipeline.history
        if state.schema.has_actuals_by_step and find_lost_actuals(history, history).any():
            raise InputError(
                "The stored categories differ by cutoff, so actuals cannot have a column `as_of`."
            )
        stored_panels = (*state.pipeline.chunks, state.pending_rows, state.unassigned_actuals)
        stored = convert_to_vintages(filter(None, stored_panels))
    return rows if stored is None else merge_into_vintages(stored, rows, state.schema.format_row)


def _store_vintages(state: CombinerState, vintages: Vintages | None) -> CombinerState:
    """Store `vintages`, and give every forecast the latest version of its actual."""
    if vintages is None:
        return state
    for rows in (state.pipeline.history, filter_rows(state.pending_rows, has_forecast(state.pending_rows))):
        latest = replace(reindex_models(rows.points(), ()), vintages=vintages).with_latest_versions()
        if (is_revised := ~np.isnan(latest.y) & (latest.y != rows.y)).any():
            state = _merge_actual_rows(
                state, select_observed_rows(filter_rows(latest, is_revised), state.schema)
            )
    history = replace(state.pipeline.history, vintages=vintages)
    return replace(state, pipeline=state.pipeline.replace_history(history))


def _merge_actual_rows(state: CombinerState, actuals: Panel) -> CombinerState:
    new_rows = align_panel(actuals, state.pipeline.last_chunk)[0]
    return _merge_rows(state, new_rows, matches_by_step=np.zeros(new_rows.n_rows, np.bool_)).state


def _merge_rows(state: CombinerState, new_rows: Panel, matches_by_step: Bools) -> Update:
    """Merge `new_rows` with the pending rows, and with the whole history if they change it."""
    check_period_spacing(new_rows, state)
    pipeline, by_step = state.pipeline, state.schema.has_actuals_by_step
    if by_step:
        new_rows = replace(
            new_rows, step=np.where(matches_by_step | has_forecast(new_rows), new_rows.step, EVERY_STEP)
        )
    state, stored_rows = _collect_pending_rows(state, new_rows)
    can_append = pipeline.can_append(new_rows)
    if not can_append:
        # An actual that is stored already, or that has no forecast, does not require a refit.
        history_rows = find_rows(new_rows, pipeline.history)
        is_kept = (
            has_forecast(new_rows)
            | (np.append(pipeline.history.y, np.nan)[history_rows] != new_rows.y)
            | by_step
        )
        is_scored = has_forecast(new_rows) | (history_rows >= 0)
        is_scored |= find_rows(new_rows, filter_rows(stored_rows, has_forecast(stored_rows))) >= 0
        can_append = pipeline.can_append(filter_rows(new_rows, is_kept & is_scored))
        new_rows, matches_by_step = filter_rows(new_rows, is_kept), matches_by_step[is_kept]
    if not can_append:
        stored_rows = concatenate_panels([*pipeline.chunks, stored_rows], in_order=False)

    actuals = _merge_actuals(stored_rows, new_rows, by_step=by_step)
    rows, replaced_forecasts = _merge_forecasts(
        filter_rows(stored_rows, has_forecast(stored_rows)), new_rows, matches_by_step
    )
    rows = replace(rows, y=np.append(actuals.y, np.nan)[find_actuals(rows, actuals, by_step=by_step)])
    observed_rows = _drop_missing_actuals(rows)
    matches = find_rows(_drop_missing_actuals(new_rows), observed_rows)
    if len(matches) and (matches < 0).all():
        warn_about_input("The combiner holds no forecast for these actuals, so they are pending.")

    is_matched = find_rows(actuals, rows) >= 0
    if by_step:
        is_matched &= (actuals.step == EVERY_STEP) | (find_rows(actuals, rows, "step") >= 0)
    unmatched_actuals = filter_rows(actuals, ~is_matched)
    pending_rows = concatenate_panels(
        [unmatched_actuals, filter_rows(rows, np.isnan(rows.y))], in_order=False
    )
    if not state.schema.has_cutoff:
        observed_rows = _assign_one_step_cutoffs(observed_rows, pipeline, can_append=can_append)
    pipeline = pipeline.append_rows(observed_rows) if can_append else pipeline.replace_history(observed_rows)
    return Update(replace(state, pipeline=pipeline, pending_rows=pending_rows), replaced_forecasts)


def _assign_one_step_cutoffs(rows: Panel, pipeline: FittedPipeline, *, can_append: bool) -> Panel:
    """Set each row's cutoff to its series' previous period, which for appended rows may be in the history."""
    is_first_row = mask_run_starts(rows.owner)
    cutoff = compute_one_step_cutoffs(rows.ds, np.flatnonzero(is_first_row))
    last_periods = pipeline.get_last_periods_for(rows)[rows.owner]
    cutoff = np.where(can_append & is_first_row & (last_periods > NEVER), last_periods, cutoff)
    return replace(rows, cutoff=cutoff, step=np.ones_like(rows.step))


def _renumber_repeated_rows(new_rows: Panel, state: CombinerState) -> Panel:
    """Move rows that were numbered to follow the history onto its last rows, if they are equal to those.

    Row numbers and labels without a year cannot identify a period, so only the values show a retry.
    """
    pipeline, schema = state.pipeline, state.schema
    label_cycle = 0 if schema.time_encoding.is_absolute else schema.time_encoding.cycle
    is_comparable = label_cycle or not (schema.has_time or state.pending_rows.n_rows)
    last_periods = pipeline.get_last_periods_for(new_rows)[new_rows.owner]
    if not is_comparable or np.isnan(new_rows.y).any() or (last_periods == NEVER).any():
        return new_rows
    shift = compute_segment_maxima(new_rows.ds, new_rows.offsets, NEVER)[new_rows.owner] - last_periods
    if (shift % label_cycle if label_cycle else ~has_forecast(new_rows)).any():
        return new_rows
    rows = replace(new_rows, ds=new_rows.ds - shift, cutoff=new_rows.cutoff - shift)
    history = reindex_models(pipeline.history, rows.models)
    is_changed = find_lost_forecasts(rows, history, find_rows(rows, history, "step")).any(axis=0)
    if (is_changed | find_lost_actuals(rows, history)).any():
        return new_rows
    warn_about_input("The new rows are equal to the last rows of the history, so they are not added again.")
    return rows


def _merge_actuals(stored_rows: Panel, new_rows: Panel, *, by_step: bool) -> Panel:
    """Return the last actual of each series, period and, if `by_step`, step, in a panel without models."""
    actuals = concatenate_panels(
        [_drop_missing_actuals(reindex_models(rows.points(), ())) for rows in (stored_rows, new_rows)]
    )
    return filter_rows(actuals, find_actuals(actuals, actuals, by_step=by_step) == np.arange(actuals.n_rows))


def _merge_forecasts(stored_rows: Panel, new_rows: Panel, matches_by_step: Bools) -> tuple[Panel, Panel]:
    """Overwrite matching stored rows with the values of `new_rows` that are not NaN, and add the others.

    The second result is `Update.replaced_forecasts`.
    """
    levels = tuple(sorted({*stored_rows.levels, *new_rows.levels}))
    stored_rows, new_rows = align_components(
        [reindex_levels(rows, levels) for rows in (stored_rows, new_rows)]
    )
    matches = np.where(
        matches_by_step, find_rows(new_rows, stored_rows, "step"), find_rows(new_rows, stored_rows)
    )
    sources = np.flatnonzero((matches >= 0) & has_forecast(new_rows))
    targets = matches[sources]

    def overwrite(stored_values: Floats, new_values: Floats) -> Floats:
        values, new_values = stored_values.copy(), new_values[..., sources]
        values[..., targets] = np.where(np.isnan(new_values), stored_values[..., targets], new_values)
        return values

    rows = replace(stored_rows, forecasts=overwrite(stored_rows.forecasts, new_rows.forecasts))
    if stored_rows.quantiles is not None and new_rows.quantiles is not None:
        rows = replace(rows, quantiles=overwrite(stored_rows.quantiles, new_rows.quantiles))
    if stored_rows.components is not None and new_rows.components is not None:
        # The components of one forecast belong together, so a new forecast replaces all of them.
        components = stored_rows.components.copy()
        components[..., targets] = np.where(
            np.isnan(new_rows.forecasts[:, sources]),
            components[..., targets],
            new_rows.components[..., sources],
        )
        rows = replace(rows, components=components)
    if stored_rows.issue_date is not None or new_rows.issue_date is not None:
        issue_date = stored_rows.issue_dates.copy()
        issue_date[targets] = np.maximum(issue_date[targets], new_rows.issue_dates[sources])
        rows = replace(rows, issue_date=issue_date)
    if new_rows.context is not None:
        stored_context = get_context_or_nan(stored_rows, len(new_rows.context))
        rows = replace(rows, context=overwrite(stored_context, new_rows.context))
    target_indices = np.sort(targets)
    target_rows = stored_rows.take(target_indices)
    is_replaced = find_lost_forecasts(target_rows, rows, target_indices)
    target_rows = replace(
        target_rows.points(), forecasts=np.where(is_replaced, target_rows.forecasts, np.nan)
    )
    added_rows = filter_rows(new_rows, (matches < 0) & has_forecast(new_rows))
    return (
        concatenate_panels([rows, added_rows], in_order=False),
        filter_rows(target_rows, is_replaced.any(axis=0)),
    )


def _store_unassigned_actuals(state: CombinerState, panel: Panel) -> tuple[CombinerState, Panel]:
    """Move the series that are not in the history and have only actuals from `panel` to the state."""
    stored_ids = state.pipeline.last_chunk.ids
    check_ids_match(panel.ids, stored_ids)
    is_kept = find_id_indices(panel.ids, stored_ids) >= 0
    is_kept |= sum_segments(has_forecast(panel), panel.offsets) > 0
    if is_kept.all():
        return state, panel
    actuals = _drop_missing_actuals(reindex_models(panel.select(np.flatnonzero(~is_kept)).points(), ()))
    id_list = format_names(list(actuals.ids))
    require_id_column(state.schema, f"The new actuals have the id {id_list}")
    warn_about_input(f"There are no forecasts yet for the actuals of {id_list}, so they are pending.")
    stored = actuals if state.unassigned_actuals is None else state.unassigned_actuals
    actuals = _merge_actuals(stored, align_panel(actuals, stored)[0], by_step=False)
    actuals = actuals.with_rows(np.lexsort([actuals.ds, actuals.owner]), actuals.offsets)
    return replace(state, unassigned_actuals=actuals), panel.select(np.flatnonzero(is_kept))


def _collect_pending_rows(state: CombinerState, new_rows: Panel) -> tuple[CombinerState, Panel]:
    """Return the pending rows aligned to `new_rows`, with the unassigned actuals of the series that join."""
    rows, actuals = align_panel(state.pending_rows, new_rows)[0], state.unassigned_actuals
    if actuals is None or not (is_joining := find_id_indices(actuals.ids, new_rows.ids) >= 0).any():
        return state, rows
    joining_actuals = align_panel(actuals.select(np.flatnonzero(is_joining)), new_rows)[0]
    if state.schema.has_actuals_by_step:
        joining_actuals = replace(joining_actuals, step=np.full(joining_actuals.n_rows, EVERY_STEP))
    remaining_actuals = None if is_joining.all() else actuals.select(np.flatnonzero(~is_joining))
    return replace(state, unassigned_actuals=remaining_actuals), concatenate_panels([joining_actuals, rows])


def _merge_raw_series(stored: Series, new: Series) -> Series:
    """Return the periods of both series. A `new` value replaces a `stored` one, unless it is imputed."""
    series_index = np.concatenate([compute_segment_indices(series.offsets) for series in (stored, new)])
    ds, y = np.append(stored.ds, new.ds), np.append(stored.y, new.y)
    is_imputed = np.isnan(np.append(stored.observed, new.observed))
    priority = 2 * is_imputed + (np.arange(len(ds)) < len(stored.ds))
    order = np.lexsort([priority, ds, series_index])
    order = order[mask_run_starts(series_index[order]) | mask_run_starts(ds[order])]
    offsets = compute_offsets(np.bincount(series_index[order], minlength=len(new)))
    return replace(new, offsets=offsets, ds=ds[order], y=y[order], bridged=is_imputed[order])


def _get_stored_periods(state: CombinerState) -> Ints:
    return np.concatenate([rows.ds for rows in (*state.pipeline.chunks, state.pending_rows)])


def _drop_missing_actuals(rows: Panel) -> Panel:
    return filter_rows(rows, ~np.isnan(rows.y))
