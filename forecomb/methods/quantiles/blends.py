"""Build a `Blend` from pooled quantiles."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import ModelQuantiles
from forecomb.engine.method import Blend


def build_median_blend(
    rows: Panel, models: ModelQuantiles, weights: Floats, quantiles: Floats, levels: tuple[float, ...]
) -> Blend:
    """Return a blend whose point forecast is the median of `quantiles` (n_levels, n_rows).

    Its correction is that median minus the mean of the models' medians under `weights` (n_rows, n_models).
    """
    weighted = Blend.of(replace(rows, forecasts=np.ascontiguousarray(models.medians.T)), weights.T)
    medians = quantiles[levels.index(0.5)]
    return Blend(medians, weighted.weights, medians - weighted.values, models.is_outlier.T, levels, quantiles)


def attach_quantiles(
    blend: Blend, rows: Panel, models: ModelQuantiles, weights: Floats, quantiles: Floats
) -> Blend:
    """Add `quantiles` to `blend` in the rows where most of `weights` is on models with their own quantiles.

    For `QuantileForecasts`, the pooled median also replaces the point forecast.
    """
    if rows.holds_distributions:
        blend = build_median_blend(rows, models, weights, quantiles, models.levels)
    is_supported = models.compute_quantile_weight(weights) > 0.5
    return replace(blend, levels=models.levels, quantiles=np.where(is_supported, quantiles, np.nan))
