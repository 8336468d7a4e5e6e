"""The last stages of `predict_rows`: reconcile the series of a hierarchy, and sum over the steps."""

from dataclasses import replace

import numpy as np

from forecomb.aggregation.hierarchy import Hierarchy
from forecomb.aggregation.reconciliation import BaseForecasts, reconcile_forecasts
from forecomb.aggregation.windows import Windows
from forecomb.arrays import Bools, Ints
from forecomb.calibration.features import compute_residual_features
from forecomb.data.panel import Panel
from forecomb.engine.blends import take_blend_rows
from forecomb.engine.method import Blend
from forecomb.pipeline.clipping import clip_quantiles, is_nonnegative
from forecomb.pipeline.fitted import FittedPipeline

# The horizon that sets the length of the rolling window of past errors.
_ERROR_HORIZON = 32


def reconcile_blend(blend: Blend, rows: Panel, history: Panel, hierarchy: Hierarchy) -> Blend:
    """Make the values coherent, and add their change to the correction.

    Each row is weighted by the errors of its weights on the actuals that were available at its cutoff.
    """
    features = compute_residual_features(history, rows, blend, _ERROR_HORIZON)
    # A series without actuals has no known sign.
    floor = np.where(np.isnan(features.series.last_value), np.minimum(blend.values, 0), 0)
    lower_bound = np.where(is_nonnegative(rows, history), floor, -np.inf)
    base = BaseForecasts(blend.values, features.recent.mean_error, features.recent.row_count, lower_bound)
    values = reconcile_forecasts(hierarchy, rows, base)
    change = np.nan_to_num(values - blend.values)
    correction = change if blend.correction is None else blend.correction + change
    return replace(blend, values=values, correction=correction)


def calibrate_sums(
    steps: Blend,
    pipeline: FittedPipeline,
    rows: Panel,
    levels: tuple[float, ...],
    *,
    origins: Ints,
    is_tuned: Bools,
    first_step: int | None,
) -> Blend:
    """Return `steps` with the quantiles of its running sums, which `sum_blend` completes.

    `is_tuned` (n_rows,) marks the `origins` from the time of tuning on.
    """
    sums = replace(steps, values=Windows.from_panel(rows).compute_running_sums(steps.values))
    quantiles = np.full((len(levels), rows.n_rows), np.nan)
    partitions = (is_tuned, pipeline.tuned_calibrators), (~is_tuned, pipeline.untuned_calibrators)
    for mask, calibrators in partitions:
        if len(indices := np.flatnonzero(mask)) and calibrators.has_residuals:
            quantiles[:, indices] = calibrators.get_sum_calibrator(first_step).predict(
                pipeline.history, rows.take(indices), origins[indices], take_blend_rows(sums, indices), levels
            )
    return replace(steps, levels=levels, quantiles=quantiles)


def sum_blend(blend: Blend, rows: Panel, history: Panel) -> Blend:
    """Replace the values by their running sums, and clip any quantiles, which are those of the sums.

    The weights and the correction still describe single steps.
    """
    windows = Windows.from_panel(rows)
    sums = replace(blend, values=windows.compute_running_sums(blend.values))
    if sums.quantiles is None:
        return sums
    quantiles = np.asarray(clip_quantiles(sums, rows, history).quantiles)
    # A further non-negative term cannot lower a quantile.
    is_monotone = is_nonnegative(rows, history) & (windows.compute_running_sums(blend.values < 0) == 0)
    return replace(
        sums, quantiles=np.where(is_monotone, windows.compute_running_maxima(quantiles), quantiles)
    )
