"""A pipeline's current and past weights, as tables and as a figure."""

from dataclasses import replace
from typing import Any

import numpy as np

from forecomb.arrays import mask_run_starts
from forecomb.engine.per_step import get_weighted_steps
from forecomb.engine.timeline import Timeline
from forecomb.errors import InputError, make_unknown_name_error
from forecomb.evaluation.results import OriginWeights, average_weights_by_origin
from forecomb.pipeline.current_weights import compute_current_blend
from forecomb.pipeline.fitted import FittedPipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.tables.schema import TableSchema


def build_current_weight_table(pipeline: FittedPipeline, schema: TableSchema) -> Any:
    """Return the table of `Combiner.weights_`."""
    rows, blend = compute_current_blend(pipeline)
    row, model = np.nonzero(~np.isnan(rows.forecasts.T))
    columns = {"step": rows.step[row]} if get_weighted_steps(pipeline.tuned_method) else {}
    columns |= {"model": np.array(rows.models, object)[model], "weight": blend.weights[model, row]}
    return schema.convert_to_input_type(schema.build_frame(rows.owner[row], columns))


def compute_past_weights(pipeline: FittedPipeline, schema: TableSchema) -> OriginWeights:
    """Return the weights at every origin of the history, with a fit at each."""
    rows = pipeline.history
    if rows.dated and not schema.has_cutoff:
        # Without cutoffs, a row's origin is the previous row's date, which a series' first row lacks.
        rows = rows.take(np.flatnonzero(~mask_run_starts(rows.owner)))
    if not rows.n_rows:
        raise InputError("The history is too short to have any past weights.")
    origin_count = len(np.unique(Timeline.from_history(pipeline.history).get_origins(rows)))
    return average_weights_by_origin(rows, predict_rows(pipeline, rows, max_fits=origin_count).weights)


def plot_past_weights(pipeline: FittedPipeline, schema: TableSchema, unique_id: Any) -> Any:
    """Plot one series, given by its id, a tuple of id columns or its text; or the mean if None."""
    from forecomb.report.figures import plot_weights_over_time

    past, timeline = compute_past_weights(pipeline, schema), Timeline.from_history(pipeline.history)
    if unique_id is not None:
        ids = pipeline.last_chunk.ids
        is_requested = schema.id_values.to_flat_index().isin([unique_id]) | (ids == str(unique_id))
        if not is_requested.any():
            raise make_unknown_name_error("series", unique_id, ids[:1000])
        mask = is_requested[past.series_index]
        past = OriginWeights(past.series_index[mask], past.cutoff[mask], past.weights[:, mask])
    if unique_id is not None or pipeline.last_chunk.n_series == 1:
        timeline = replace(timeline, zero_periods=np.zeros_like(timeline.zero_periods))
    times, weights = past.average_over_series(timeline)
    return plot_weights_over_time(
        schema.time_encoding.decode_periods(times), weights, pipeline.last_chunk.models
    )
