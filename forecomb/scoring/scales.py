"""Per-series scales, which make the errors of series in different units comparable."""

from collections.abc import Callable

import numpy as np

from forecomb.arrays import Floats, compute_offsets, compute_segment_indices, mask_run_starts, sum_segments
from forecomb.data.panel import Panel
from forecomb.data.series import Series
from forecomb.scoring.losses import ROUNDING_RTOL


def extract_actuals(history: Panel) -> Series:
    """Extract the actuals of `history`, with one value per series and period."""
    is_first_row = mask_run_starts(history.owner, history.ds)
    offsets = compute_offsets(sum_segments(is_first_row, history.offsets))
    return Series(history.ids, offsets, history.ds[is_first_row], history.y[is_first_row], history.dated)


def compute_series_statistic(history: Panel, statistic: Callable[[Series], Floats]) -> Floats:
    """Compute `statistic` on each raw series if available, and otherwise on its actuals in `history`."""
    from_actuals = statistic(extract_actuals(history))
    if history.series is None:
        return from_actuals
    return np.where(history.series.lengths > 0, statistic(history.series), from_actuals)


def compute_seasonal_naive_losses(series: Series, loss: np.ufunc) -> Floats:
    """Compute each series' mean of `loss(yₜ − yₜ₋ₘ)` over observed values, for the season length m.

    The result has shape (n_series,). It is NaN where the mean is 0 up to rounding, or has no terms.
    """
    season_length = series.seasons[0]
    observed = series.observed
    differences = np.zeros(len(series.y))
    differences[season_length:] = observed[season_length:] - observed[:-season_length]
    positions = np.arange(len(series.y)) - series.offsets[compute_segment_indices(series.offsets)]
    is_valid = (positions >= season_length) & ~np.isnan(differences)
    loss_sums = sum_segments(np.where(is_valid, loss(differences), 0), series.offsets)
    mean_losses = loss_sums / np.maximum(sum_segments(is_valid, series.offsets), 1)
    return np.where(mean_losses > loss(ROUNDING_RTOL * _compute_mean_magnitudes(series)), mean_losses, np.nan)


def compute_series_levels(history: Panel) -> Floats:
    """Compute each series' mean absolute value, or `compute_series_scales` where that is 0."""
    levels = compute_series_statistic(history, _compute_mean_magnitudes)
    return levels if levels.all() else np.where(levels > 0, levels, compute_series_scales(history))


def compute_series_scales(history: Panel) -> Floats:
    """Compute a positive scale for every series, for methods to learn with. Metrics have their own scales.

    The scale is the first positive one of: the MASE scale of the raw series, the MASE scale of the actuals,
    the mean absolute actual, the smallest nonzero mean absolute forecast of a model, and 1.
    """
    actuals = extract_actuals(history)
    scales = levels = _compute_mean_magnitudes(actuals)
    for series in (actuals, history.series):
        if series is not None:
            naive_errors = compute_seasonal_naive_losses(series, np.abs)
            scales = np.where(naive_errors > ROUNDING_RTOL * levels, naive_errors, scales)
    zero_indices = np.flatnonzero((scales == 0) & (history.lengths > 0))
    if zero_indices.size:
        rows = history.select(zero_indices)
        magnitudes = np.where(np.isfinite(rows.forecasts), np.abs(rows.forecasts), 0)
        mean_magnitudes = sum_segments(magnitudes, rows.offsets) / rows.lengths
        scales[zero_indices] = np.where(mean_magnitudes > 0, mean_magnitudes, np.inf).min(axis=0)
    return np.where((scales > 0) & (scales < np.inf), scales, 1.0)


def _compute_mean_magnitudes(series: Series) -> Floats:
    return sum_segments(np.abs(series.y), series.offsets) / np.maximum(series.lengths, 1)
