"""The first stage of `predict_rows`: exclude broken models and outlying distributions from the rows."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Bools, Ints
from forecomb.data.merging import concatenate_panels
from forecomb.data.panel import Panel
from forecomb.engine.broken_models.detection import BrokenModels, find_broken_models, select_test_series
from forecomb.engine.method import Blend
from forecomb.engine.outliers import find_outliers_walk_forward
from forecomb.engine.timeline import Timeline
from forecomb.pipeline.fitted import FittedPipeline


def detect_broken_models(pipeline: FittedPipeline, rows: Panel, timeline: Timeline) -> BrokenModels:
    """Run the panel-wide test on a bounded sample of the series of `rows`."""
    series = select_test_series(rows)
    # A chunk lacks the series that were added after it, which are last.
    history = concatenate_panels(
        [_select_points(chunk, series[series < chunk.n_series]) for chunk in pipeline.chunks]
    )
    sample_timeline = replace(timeline, zero_periods=timeline.zero_periods[series])
    return find_broken_models(history, _select_points(rows, series), sample_timeline)


def find_excluded_forecasts(
    pipeline: FittedPipeline, rows: Panel, timeline: Timeline, broken_models: BrokenModels | None
) -> Bools | None:
    """Return the forecasts (n_models, n_rows) to hide from the method, or None if there are none.

    Methods test each row of point forecasts themselves, against the statistics in their state. The medians
    of distributions get that test here, because the pooling rules do not use that state.
    """
    if not pipeline.tuned_method.learns or pipeline.last_chunk.holds_losses or len(rows.models) < 2:
        return None
    broken_models = broken_models or detect_broken_models(pipeline, rows, timeline)
    mask = None
    if broken_models.is_broken.any():
        mask = broken_models.build_mask(rows, timeline.get_origins(rows))
    if rows.holds_distributions:
        is_outlier = find_outliers_walk_forward(pipeline.history, hide_forecasts(rows, mask))
        mask = is_outlier if mask is None else mask | is_outlier
    return mask if mask is not None and mask.any() else None


def hide_forecasts(rows: Panel, mask: Bools | None) -> Panel:
    """Return `rows` with NaN for every value of the forecasts in `mask` (n_models, n_rows)."""
    if mask is None:
        return rows
    quantiles, components = (
        None if values is None else np.where(mask, np.nan, values)
        for values in (rows.quantiles, rows.components)
    )
    return replace(
        rows, forecasts=np.where(mask, np.nan, rows.forecasts), quantiles=quantiles, components=components
    )


def record_exclusions(blend: Blend, mask: Bools | None) -> Blend:
    if mask is None:
        return blend
    return replace(blend, left_out=mask if blend.left_out is None else mask | blend.left_out)


def _select_points(panel: Panel, series: Ints) -> Panel:
    return replace(panel.points(), series=None).select(series)
