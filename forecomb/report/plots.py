"""The report's figures of leaderboards, calibration and weights."""

from collections.abc import Iterator
from itertools import cycle
from typing import TypedDict

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from forecomb.data.panel import Panel, find_interval_percents, get_interval_levels
from forecomb.evaluation.evaluate import Evaluation
from forecomb.report.examples import plot_example_series
from forecomb.report.figures import (
    COLORS,
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    add_legend,
    create_figure,
    format_label,
    plot_weights_over_time,
)
from forecomb.report.section import Section
from forecomb.report.text import format_heading
from forecomb.scoring.probabilities import compute_reliability
from forecomb.tables.time.encoding import TimeEncoding

FIGURE_KINDS = ("ranking", "horizon", "calibration", "reliability", "weights", "forecasts")
_COLOR_BY_KIND = {"combiner": COLORS[0], "model": "#7a828e", "specialist": MUTED_COLOR, "rival": COLORS[1]}
_MAX_RANKING_ROWS = 24
# The gap axis ends at this multiple of the median interval bound, so that one outlier does not compress it.
_MAX_GAP_TO_MEDIAN = 5
_MAX_PLOTTED_RATIO = 1.5


class _LineStyle(TypedDict):
    color: str
    linewidth: float


def plot_evaluation(
    evaluation: Evaluation,
    section: Section,
    step_leaderboards: pd.DataFrame | None,
    time_encoding: TimeEncoding,
) -> Iterator[tuple[str, Figure]]:
    """Yield (kind, figure) for each of the `FIGURE_KINDS` except "ranking" for which there is data."""
    task, featured_result = evaluation.task, evaluation.results[section.featured_method]
    if step_leaderboards is not None and section.leaderboard[section.metric].notna().any():
        yield "horizon", _plot_horizon(section, step_leaderboards)
    if evaluation.quantiles:
        names = _select_plotted_names(section, list(evaluation.quantiles))
        yield "calibration", _plot_calibration(evaluation, names)
    if evaluation.rows.holds_probabilities:
        yield (
            "reliability",
            _plot_reliability(evaluation.rows, _select_plotted_names(section, evaluation.names)),
        )
    if len(featured_result.origins) > 1:
        time_offsets = np.unique(task.timeline.zero_periods)
        origins = featured_result.origins + (time_offsets[0] if len(time_offsets) == 1 else 0)
        figure = plot_weights_over_time(
            time_encoding.decode_periods(origins), featured_result.origin_weights, task.rows.models
        )
        if len(time_offsets) > 1:
            figure.axes[0].set_xlabel("Origin, in periods from the end of each series")
        yield "weights", figure
    if evaluation.rows.holds_probabilities and not evaluation.rows.holds_binary_probabilities:
        # Categories have no value to plot.
        return
    component = evaluation.ranking_metric.components[0]
    featured_losses = evaluation.compute_losses(component)[:1]
    series_scores = component.score_series(featured_losses, task.rows.offsets, evaluation.scales[component])[
        0
    ]
    if scored_count := np.count_nonzero(~np.isnan(series_scores)):
        series_by_error = np.argsort(series_scores, kind="stable")[:scored_count]
        yield "forecasts", plot_example_series(evaluation, series_by_error, time_encoding)


def plot_ranking(section: Section) -> Figure:
    """Plot the gaps with their paired intervals, and the mean ranks with the critical distance."""
    table = section.leaderboard.dropna(subset="gap_low")
    is_required = table["method"].isin([section.featured_method, section.against])
    table = table[(np.arange(len(table)) < _MAX_RANKING_ROWS) | is_required]
    positions = np.arange(len(table))
    colors = table["kind"].map(_COLOR_BY_KIND).fillna(COLORS[0])
    figure, (gap_axes, rank_axes) = create_figure(9, 1 + 0.23 * len(table), columns=2)

    gaps, lows, highs = table["gap"], table["gap_low"], table["gap_high"]
    magnitudes = np.maximum(highs, -lows)
    limit = 1.05 * max(min(magnitudes.max(), _MAX_GAP_TO_MEDIAN * magnitudes.median()), -gaps.min()) or 1
    gap_axes.hlines(positions, lows, highs.clip(upper=limit), colors, lw=2, alpha=0.5)
    for marker, mask in (("o", gaps <= limit), (">", gaps > limit)):
        x = gaps[mask].clip(upper=limit)
        gap_axes.scatter(
            x, positions[mask], 24, colors[mask].tolist(), marker=marker, clip_on=False, zorder=3
        )
    gap_axes.axvline(0, color=TEXT_COLOR, linewidth=0.6)
    left, right = np.clip([lows.min(), highs.max()], -limit, limit)
    gap_axes.set_xlim(left - 0.03 * limit, min(right + 0.03 * limit, limit))
    reference = format_label(section.against or "the best")
    gap_axes.set_xlabel(f"{format_heading(section.metric)} gap to {reference},\nwith its 95% interval")

    best_rank, critical_distance = table["mean_rank"].min(), table["critical_distance"].iloc[0]
    rank_axes.axvspan(best_rank, best_rank + critical_distance, color=COLORS[0], alpha=0.12, linewidth=0)
    rank_axes.scatter(table["mean_rank"], positions, 24, colors.tolist(), zorder=3)
    rank_axes.set_xlabel("Mean rank;\nthe band is the critical distance")

    for axes, labels in ((gap_axes, map(format_label, table["method"])), (rank_axes, [""] * len(table))):
        axes.set_yticks(positions, list(labels))
        axes.set_ylim(len(table) - 0.5, -0.5)
        axes.grid(axis="y", color=GRID_COLOR)
    return figure


def _plot_horizon(section: Section, step_leaderboards: pd.DataFrame) -> Figure:
    """Plot the score at each step, and its relative difference from the benchmark or the featured method."""
    names = _select_plotted_names(section, list(section.leaderboard["method"]))
    reference = section.against or section.featured_method
    # A relative score would duplicate the right subplot, so the left one shows the underlying metric.
    columns = list(step_leaderboards)
    metric = columns[columns.index("relative") + 1] if "relative" in columns else section.metric
    ranking_scores = step_leaderboards.pivot(index="step", columns="method", values=section.metric)
    absolute_scores = step_leaderboards.pivot(index="step", columns="method", values=metric)
    steps, reference_scores = ranking_scores.index, ranking_scores[reference]
    figure, (score_axes, gap_axes) = create_figure(9, 3.2, columns=2)
    for name, style in _assign_line_styles(names):
        score_axes.plot(steps, absolute_scores[name], **style)
        gap_axes.plot(steps, ranking_scores[name] / reference_scores - 1, **style)
    if section.against is not None:
        featured = step_leaderboards[step_leaderboards["method"] == section.featured_method].set_index("step")
        low, high = featured["gap_low"] / reference_scores, featured["gap_high"] / reference_scores
        gap_axes.fill_between(steps, low, high, color=COLORS[0], alpha=0.15, linewidth=0)
    score_axes.set_ylabel(format_heading(metric))
    gap_axes.set_ylabel(f"Relative to {format_label(reference)}")
    gap_axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (score_axes, gap_axes):
        axes.set_xlabel("Horizon step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.grid(axis="y", color=GRID_COLOR)
    add_legend(figure, score_axes.lines, names)
    return figure


def _plot_calibration(evaluation: Evaluation, names: list[str]) -> Figure:
    """Plot the fraction of actuals below each quantile, and inside each central interval."""
    levels = evaluation.task.levels
    percents = find_interval_percents(levels)
    figure, subplots = create_figure(9, 3.8, columns=2 if percents else 1)
    for name, style in _assign_line_styles(names):
        is_present = ~np.isnan(evaluation.quantiles[name]).any(axis=0)
        quantiles = dict(zip(levels, evaluation.quantiles[name][:, is_present], strict=True))
        y = evaluation.rows.y[is_present]
        row_count = max(len(y), 1)
        # A tie, which is common for count data, counts as 0.5.
        below = [((y < values).sum() + (y == values).sum() / 2) / row_count for values in quantiles.values()]
        subplots[0].plot(levels, below, marker="o", markersize=3, **style)
        if percents:
            bounds = ([quantiles[level] for level in get_interval_levels(percent)] for percent in percents)
            coverage = [((lower <= y) & (y <= upper)).sum() / row_count for lower, upper in bounds]
            subplots[1].plot(np.divide(percents, 100), coverage, marker="o", markersize=3, **style)
    add_legend(figure, subplots[0].lines, names)
    axis_labels = (
        ("Quantile level", "Actuals below the quantile"),
        ("Nominal coverage", "Empirical coverage"),
    )
    for axes, (x_label, y_label) in zip(subplots, axis_labels, strict=False):
        axes.plot([0, 1], [0, 1], color=TEXT_COLOR, linewidth=0.7, linestyle="--", zorder=1)
        axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1), ylim=(0, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return figure


def _plot_reliability(rows: Panel, names: list[str]) -> Figure:
    """Plot the observed frequency against the mean probability of each bin, and the bins' sizes."""
    figure, (frequency_axes, count_axes) = create_figure(9, 3.8, columns=2)
    for name, style in _assign_line_styles(names):
        means, frequencies, counts = compute_reliability(rows, rows.models.index(name))
        frequency_axes.plot(means, frequencies, marker="o", markersize=3, clip_on=False, **style)
        count_axes.plot(means, counts / counts.sum(), marker="o", markersize=3, clip_on=False, **style)
    add_legend(figure, frequency_axes.lines, names)
    frequency_axes.plot([0, 1], [0, 1], color=TEXT_COLOR, linewidth=0.7, linestyle="--", zorder=1)
    frequency_axes.set(ylabel="Observed frequency", ylim=(0, 1))
    count_axes.set(ylabel="Fraction of the forecasts", ylim=(0, None))
    for axes in (frequency_axes, count_axes):
        axes.set(xlabel="Forecast probability", xlim=(0, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_pool_ranking(ranking: pd.DataFrame, ratios: pd.DataFrame) -> Figure:
    """Plot the geometric means and intervals in `ranking`, and the `ratios` (n_methods, n_pools)."""
    ranking = ranking.dropna(subset="geometric_mean").head(_MAX_RANKING_ROWS)
    ratios = ratios.loc[ranking["method"]]
    positions = np.arange(len(ranking))
    figure, (axes,) = create_figure(9, max(1.2 + 0.3 * len(ranking), 0.24 * ratios.shape[1]))
    value_range = np.nanpercentile(np.c_[ratios, ranking[["low", "high"]]], [0, 100])
    left, right = np.clip(value_range, 0, _MAX_PLOTTED_RATIO)
    for (_, pool_ratios), color in zip(ratios.items(), cycle(COLORS)):
        axes.scatter(pool_ratios.clip(upper=right), positions + 0.2, 14, color, clip_on=False)
    add_legend(figure, axes.collections, ratios.columns)
    axes.hlines(positions, ranking["low"], ranking["high"], TEXT_COLOR, linewidth=1.5, alpha=0.5)
    axes.scatter(ranking["geometric_mean"].clip(upper=right), positions, 30, TEXT_COLOR, marker="D", zorder=3)
    axes.axvline(1, color=TEXT_COLOR, linewidth=0.6)
    axes.set_yticks(positions, list(map(format_label, ranking["method"])))
    axes.set(ylim=(len(ranking) - 0.5, -0.5), xlim=(left - 0.01, right + 0.01))
    axes.set_xlabel("Error relative to the benchmark: geometric mean with its 95% interval, and each pool")
    axes.grid(axis="y", color=GRID_COLOR)
    return figure


def _select_plotted_names(section: Section, candidates: list[str]) -> list[str]:
    """Select from `candidates` the featured method, the best two of each kind, "mean" and the benchmark."""
    table = section.leaderboard[section.leaderboard["method"].isin(candidates)].dropna(subset=section.metric)
    table = table[table["coverage"] >= min(0.5, table["coverage"].max())]
    best_names = table[table["kind"] != "baseline"].groupby("kind").head(2)["method"]
    names = [section.featured_method, *best_names, "mean", section.against]
    return [name for name in dict.fromkeys(names) if name is not None and name in candidates]


def _assign_line_styles(names: list[str]) -> Iterator[tuple[str, _LineStyle]]:
    """Yield each name with its line style. The first name gets a wider line."""
    for name, color in zip(names, COLORS, strict=False):
        yield name, _LineStyle(color=color, linewidth=2.2 if name == names[0] else 1.3)
