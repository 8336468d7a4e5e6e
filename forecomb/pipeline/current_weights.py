"""The weights that a fitted pipeline would give to its next forecasts, before any arrive."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Bools, Floats, compute_segment_maxima
from forecomb.data.forecast_types import QuantileForecasts
from forecomb.data.panel import Panel
from forecomb.data.vintages import END_OF_TIME
from forecomb.engine.method import Blend
from forecomb.engine.outliers import filter_outliers
from forecomb.engine.per_step import get_weighted_steps
from forecomb.engine.timeline import NEVER, Timeline
from forecomb.pipeline.fitted import FittedPipeline
from forecomb.pipeline.predict import predict_rows

# A model is inactive once it has not forecast for this many times its mean gap between origins.
_INACTIVE_AFTER_GAPS = 4


def compute_current_blend(pipeline: FittedPipeline) -> tuple[Panel, Blend]:
    """Return placeholder rows for each series' next forecast by the active models, and their blend."""
    rows = _build_placeholder_rows(pipeline)
    return rows, predict_rows(pipeline, rows)


def _build_placeholder_rows(pipeline: FittedPipeline) -> Panel:
    """Return a row for each series and each step that has weights, repeating the series' last forecasts."""
    history, steps = pipeline.history, np.array(get_weighted_steps(pipeline.tuned_method) or (1,), np.int64)
    is_nonempty = history.lengths > 0
    last_period = pipeline.last_periods.max(initial=NEVER) if history.dated and is_nonempty.any() else 0
    cutoff = np.repeat(np.where(is_nonempty, pipeline.last_periods, last_period), len(steps))
    step = np.tile(steps, history.n_series)
    rows = replace(
        history.points(),
        offsets=np.arange(history.n_series + 1) * len(steps),
        ds=cutoff + step,
        cutoff=cutoff,
        step=step,
        issue_date=None if history.vintages is None else np.full(len(step), END_OF_TIME),
        context=None,
        y=np.full(len(step), np.nan),
        forecasts=np.repeat(_build_placeholder_forecasts(pipeline), len(steps), axis=1),
    )
    if history.holds_probabilities:
        # Weights depend only on which models are present, so uniform probabilities suffice.
        category_count = len(history.component_labels)
        uniform = np.where(
            np.isnan(rows.forecasts), np.nan, np.full((category_count, 1, 1), 1 / category_count)
        )
        return replace(rows, forecast_type=history.forecast_type, components=uniform)
    if history.quantiles is None or not history.holds_distributions:
        return rows
    quantiles = history.quantiles[..., history.offsets[1:][rows.owner] - 1]
    quantiles = np.where(np.isnan(rows.forecasts) | ~is_nonempty[rows.owner], np.nan, quantiles)
    quantiles[history.levels.index(0.5)] = rows.forecasts
    return replace(rows, forecast_type=QuantileForecasts(), levels=history.levels, quantiles=quantiles)


def _build_placeholder_forecasts(pipeline: FittedPipeline) -> Floats:
    """Return (n_models, n_series): the last forecasts, with their mean for missing ones; NaN if inactive."""
    history = pipeline.history
    is_nonempty = history.lengths > 0
    last_forecasts = filter_outliers(history.take(history.offsets[1:][is_nonempty] - 1)).rows.forecasts
    is_present = ~np.isnan(last_forecasts)
    means = np.where(is_present, last_forecasts, 0).sum(axis=0) / np.maximum(is_present.sum(axis=0), 1)
    forecasts = np.zeros((len(history.models), history.n_series))
    forecasts[:, is_nonempty] = np.where(
        is_present & (not pipeline.tuned_method.ignores_ranks_in_reports), last_forecasts, means
    )
    forecasts[~_find_active_models(history)] = np.nan
    return forecasts


def _find_active_models(history: Panel) -> Bools:
    """Return (n_models, n_series): whether the model was still active at the series' last origin."""
    origins, origin_index = np.unique(
        Timeline.from_history(history).get_origins(history), return_inverse=True
    )
    active_until = np.full(len(history.models), -1.0)
    for model, forecasts in enumerate(history.forecasts):
        if len(model_origins := np.flatnonzero(np.bincount(origin_index[~np.isnan(forecasts)]))):
            span = model_origins[-1] - model_origins[0] + 1
            active_until[model] = model_origins[-1] + _INACTIVE_AFTER_GAPS * span / len(model_origins)
    last_origin = np.where(
        history.lengths > 0, compute_segment_maxima(origin_index, history.offsets, 0), len(origins) - 1
    )
    is_active = active_until[:, None] >= last_origin
    return is_active | ~is_active.any(axis=0)
