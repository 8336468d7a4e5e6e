"""The table, conclusion and figure of a sweep. `trials` has the columns of sweep.csv."""

from collections.abc import Mapping
from itertools import cycle, product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from forecomb.arrays import Ints
from forecomb.report.figures import COLORS, GRID_COLOR, add_legend, create_figure, format_label
from forecomb.report.text import join_with_and

# The detail row of the figure omits a method whose sMAPE exceeds this multiple of the group's median.
_MAX_DETAIL_RATIO = 1.5


def aggregate_trials(trials: pd.DataFrame, *extra_keys: str) -> pd.DataFrame:
    """Return the `mean` and `sd` of sMAPE over draws, by `group`, `extra_keys`, `n_fitting` and `method`."""
    smape = trials.groupby(["group", *extra_keys, "n_fitting", "method"], sort=False)["smape"]
    return pd.DataFrame({"mean": smape.mean(), "sd": smape.std(ddof=0)}).reset_index()


def tabulate_sweep(trials: pd.DataFrame) -> pd.DataFrame:
    """Return "mean ± sd" strings, with one row per group and sample size and one column per method."""
    summary = aggregate_trials(trials)
    summary["cell"] = [f"{row.mean:.2f} ± {row.sd:.2f}" for row in summary.itertuples()]
    table = summary.pivot_table("cell", ["group", "n_fitting"], "method", "first", sort=False)
    table = table.rename_axis(index=["Group", "Fitting series"], columns=None)
    return table.reset_index(allow_duplicates=True)


def format_sweep_conclusion(trials: pd.DataFrame) -> str:
    """State in how many (group, sample size) settings each method has the lowest mean sMAPE."""
    settings = aggregate_trials(trials).set_index("method").groupby(["group", "n_fitting"], sort=False)
    win_counts = settings["mean"].idxmin().value_counts()
    winners = join_with_and([f"{method} in {count}" for method, count in win_counts.items()])
    noun = "settings" if len(settings) > 1 else "setting"
    return f"Of the sweep's {win_counts.sum()} {noun}, the lowest held-out sMAPE is that of {winners}."


def plot_sweep(trials: pd.DataFrame, group_titles: Mapping[str, str]) -> Figure:
    """Plot held-out sMAPE against the number of fitting series, with one column per group.

    If some methods have a much higher sMAPE than the others, a second row shows only the others.
    """
    summary = aggregate_trials(trials)
    group_medians = summary.groupby("group")["mean"].transform("median")
    outlying_methods = summary["method"][summary["mean"] > _MAX_DETAIL_RATIO * group_medians]
    is_in_detail = ~summary["method"].isin(outlying_methods)
    views = [summary, summary[is_in_detail]] if 0 < is_in_detail.sum() < len(summary) else [summary]
    groups, methods = summary["group"].unique(), summary["method"].unique()
    colors = dict(zip(methods, cycle(COLORS)))
    figure, subplots = create_figure(max(9, 3 * len(groups)), 1 + 2.3 * len(views), len(views), len(groups))
    for axes, (view, group) in zip(subplots, product(views, groups), strict=True):
        _draw_group(axes, view[view["group"] == group], colors)
        if view is summary:
            title = "\n".join(map(format_label, group_titles[group].split("\n")))
            axes.set_title(title, fontsize=9, loc="left", y=1)
        if view is views[-1]:
            axes.set_xlabel("Fitting series")
        if group == groups[0]:
            axes.set_ylabel("Held-out sMAPE" if view is summary else "Held-out sMAPE (detail)")
    add_legend(figure, subplots[0].lines, methods, below=True)
    return figure


def _draw_group(axes: Axes, summary: pd.DataFrame, colors: Mapping[str, str]) -> None:
    for method, rows in summary.groupby("method", sort=False):
        sizes, mean, color = rows["n_fitting"], rows["mean"], colors[str(method)]
        axes.plot(sizes, mean, color=color, marker="o", markersize=3.5, linewidth=1.5)
        axes.fill_between(sizes, mean - rows["sd"], mean + rows["sd"], color=color, alpha=0.13, linewidth=0)
    configure_size_axis(axes, summary["n_fitting"].unique())


def configure_size_axis(axes: Axes, sizes: Ints) -> None:
    """Make the x axis logarithmic, with a tick at each of `sizes`."""
    axes.set_xscale("log")
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y", color=GRID_COLOR)
