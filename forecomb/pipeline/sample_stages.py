"""The stages for `SampleForecasts`: turn a method's weights into a mixture, and draw paths from it."""

import numpy as np

from forecomb.arrays import Bools, Floats, mask_run_starts, sum_segments
from forecomb.data.panel import Panel
from forecomb.data.samples import find_paths
from forecomb.distributions.model_samples import compute_mixture_quantiles, prepare_model_samples
from forecomb.distributions.resampling import Sampling, resample_paths
from forecomb.engine.method import Blend, normalize_weights


def pool_samples(blend: Blend, rows: Panel, levels: tuple[float, ...]) -> Blend:
    """Return the mixture of the models under the weights of `blend`: its median and quantiles at `levels`.

    Negative weights are raised to 0, and the correction of `blend` is dropped.
    """
    samples = prepare_model_samples(rows)
    is_usable = samples.counts.T > 0
    if blend.left_out is not None:
        is_usable &= ~blend.left_out
    weights = _average_along_paths(normalize_weights(blend.weights.clip(0), is_usable), is_usable, rows)
    all_levels = tuple(sorted({*levels, 0.5}))
    quantiles = compute_mixture_quantiles(samples, weights.T, all_levels)
    medians = quantiles[all_levels.index(0.5)]
    return Blend(
        medians,
        weights,
        correction=medians - Blend.of(rows, weights).values,
        left_out=~is_usable & ~np.isnan(rows.forecasts),
        levels=levels,
        quantiles=quantiles[np.searchsorted(all_levels, levels)] if levels else None,
    )


def draw_combined_samples(blend: Blend, rows: Panel, sampling: Sampling) -> Floats:
    """Return samples (n_rows, n_samples) of `blend`, the result of `predict_rows`, padded with NaN."""
    paths = find_paths(rows.owner, rows.cutoff)
    return resample_paths(prepare_model_samples(rows), blend.weights.T, paths, sampling)


def _average_along_paths(weights: Floats, is_usable: Bools, rows: Panel) -> Floats:
    """Average `weights` (n_models, n_rows) over the consecutive steps of a path that have the same models.

    A path can be drawn whole only if its model has the same weight at each step.
    """
    order = find_paths(rows.owner, rows.cutoff).rows
    starts = np.flatnonzero(mask_run_starts(rows.owner[order], rows.cutoff[order], *is_usable[:, order]))
    offsets = np.append(starts, rows.n_rows)
    lengths, averaged = np.diff(offsets), np.empty(weights.shape)
    averaged[:, order] = np.repeat(sum_segments(weights[:, order], offsets) / lengths, lengths, axis=1)
    return averaged
