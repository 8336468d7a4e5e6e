"""The report's figure of actuals and forecasts for a few example series."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints
from forecomb.data.panel import Panel
from forecomb.evaluation.evaluate import Evaluation
from forecomb.report.figures import (
    COLORS,
    MUTED_COLOR,
    TEXT_COLOR,
    add_legend,
    configure_time_axis,
    create_figure,
    format_label,
)
from forecomb.scoring.scales import extract_actuals
from forecomb.tables.time.encoding import TimeEncoding

# The examples are at fixed percentiles of the error, which prevents selection bias.
_ERROR_PERCENTILES = (10, 30, 50, 70, 90, 99)
_MAX_SUBPLOT_COLUMNS = 3
_MAX_PLOTTED_MODELS = 30
_MIN_PLOTTED_PERIODS = 24
_MAX_ONE_STEP_PERIODS = 60


def plot_example_series(evaluation: Evaluation, series_by_error: Ints, time_encoding: TimeEncoding) -> Figure:
    """Plot the series at the `_ERROR_PERCENTILES` of `series_by_error`, which is in ascending order."""
    ranks = sorted({len(series_by_error) * percentile // 100 for percentile in _ERROR_PERCENTILES})
    row_count = math.ceil(len(ranks) / _MAX_SUBPLOT_COLUMNS)
    figure, subplots = create_figure(
        9, 0.6 + 2.1 * row_count, row_count, min(len(ranks), _MAX_SUBPLOT_COLUMNS)
    )
    for axes, rank in zip(subplots, ranks, strict=False):
        series_index = series_by_error[rank]
        _draw_series(axes, evaluation, series_index, time_encoding)
        suffix = f", error percentile {100 * rank // len(series_by_error)}" if rank else ""
        axes.set_title(format_label(evaluation.rows.ids[series_index]) + suffix, fontsize=9, loc="left", y=1)
    for axes in subplots[len(ranks) :]:
        axes.remove()
    lines = subplots[0].lines
    add_legend(figure, [lines[0], lines[-1], lines[1]], ["actual", evaluation.names[0], "models"], below=True)
    return figure


def _draw_series(axes: Axes, evaluation: Evaluation, series_index: int, time_encoding: TimeEncoding) -> None:
    rows, featured = evaluation.task.rows, evaluation.results[evaluation.names[0]]
    windows = _select_forecast_windows(rows, series_index)
    actuals = _select_actuals(evaluation, series_index, windows)
    x = configure_time_axis(axes, time_encoding.decode_periods(actuals.index))
    axes.plot(x, actuals, color=TEXT_COLOR, lw=1.2, zorder=2.5)
    for window in windows:
        x = configure_time_axis(axes, time_encoding.decode_periods(rows.ds[window]))
        marker = "o" if len(window) == 1 else ""
        if featured.quantiles is not None:
            _draw_quantile_bands(axes, x, featured.quantiles[:, window])
        forecasts = rows.forecasts[:, window]
        forecasts = forecasts[~np.isnan(forecasts).all(axis=1)][:_MAX_PLOTTED_MODELS]
        axes.plot(x, forecasts.T, color=MUTED_COLOR, lw=0.6, alpha=0.7, marker=marker, markersize=2)
        axes.plot(x, featured.values[window], color=COLORS[0], lw=2, marker=marker, markersize=4, zorder=3)
    # Limit the y axis, so that an outlying model does not compress the actuals.
    low, high = np.nanpercentile(np.r_[actuals, featured.values[windows[-1]]], [0, 100])
    if high > low:
        axes.set_ylim(*np.clip(axes.get_ylim(), 2 * low - high, 2 * high - low))
    axes.locator_params(axis="y", nbins=4)


def _select_actuals(evaluation: Evaluation, series_index: int, windows: list[Ints]) -> pd.Series:
    """Return the actuals by period, from some periods before the first window to the end of the last."""
    rows, selection = evaluation.task.rows, np.array([series_index])
    if rows.series is None:
        series = extract_actuals(evaluation.task.history.select(selection))
    else:
        series = rows.series.select(selection)
    first_period, last_period = rows.ds[windows[0][0]], rows.ds[windows[-1][-1]]
    context_length = math.ceil(max(_MIN_PLOTTED_PERIODS, 3 * len(windows[0])) / len(windows))
    context_periods = series.ds[series.ds < first_period][-context_length:]
    start = context_periods[0] if len(context_periods) else first_period
    row_indices = np.concatenate(windows)
    scored_actuals = pd.Series(rows.y[row_indices], rows.ds[row_indices])
    return scored_actuals.combine_first(pd.Series(series.observed, series.ds)).loc[start:last_period]


def _draw_quantile_bands(axes: Axes, x: NDArray, quantiles: Floats) -> None:
    """Draw nested bands of `quantiles` (n_levels, n_periods). Two or more have a total opacity of 0.5."""
    band_count = len(quantiles) // 2
    opacity = 1 - 0.5 ** (1 / max(band_count, 2))
    for index in range(band_count):
        axes.fill_between(x, quantiles[index], quantiles[-1 - index], color=COLORS[0], alpha=opacity, lw=0)


def _select_forecast_windows(rows: Panel, series_index: int) -> list[Ints]:
    """Return the row indices of the latest non-overlapping full-horizon forecasts, in time order.

    One-step forecasts are returned as a single window.
    """
    series_rows = np.arange(rows.offsets[series_index], rows.offsets[series_index + 1])
    cutoffs, step_counts = np.unique(rows.cutoff[series_rows], return_counts=True)
    if step_counts.max() == 1:
        steps = rows.step[series_rows]
        return [series_rows[steps == steps.min()][-_MAX_ONE_STEP_PERIODS:]]
    windows: list[Ints] = []
    for cutoff in cutoffs[step_counts == step_counts.max()][::-1]:
        window = series_rows[rows.cutoff[series_rows] == cutoff]
        if not windows or rows.ds[window[-1]] < rows.ds[windows[0][0]]:
            windows.insert(0, window)
        if len(windows) * len(window) >= _MIN_PLOTTED_PERIODS:
            break
    return windows
