"""Repeat the sweep of the M4 study over many samples, to compare each method's accuracy and stability.

Each group is forecast once, through the loss store, and the samples are drawn from those forecasts.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from m4_study_shared import (
    COMPLETE_GROUPS,
    CONFIG,
    IMAGE_DIRECTORY,
    create_parser,
    forecast_test_period,
    publish_table,
    run_study_trials,
)
from matplotlib.figure import Figure
from scipy import stats
from tqdm import trange

from forecomb.report.figures import COLORS, TEXT_COLOR, add_legend, create_figure, save_figure
from forecomb.report.sweep import aggregate_trials, configure_size_axis
from forecomb.runs.groups import LoadedGroup
from forecomb.tables.datasets import load_group

KEYS = ["group", "n_fitting"]


def estimate_means(per_sample: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the mean over samples of each column, and the half-width of its 95% interval."""
    groups = per_sample.groupby(KEYS, sort=False)
    return groups.mean(), groups.sem() * stats.t.ppf(0.975, groups.count() - 1)


def format_estimates(per_sample: pd.DataFrame, sign: str = "") -> pd.DataFrame:
    means, half_widths = estimate_means(per_sample)
    return means.map(f"{{:{sign}.2f}}".format) + " ± " + half_widths.map("{:.2f}".format)


def is_significantly_negative(per_sample: pd.DataFrame) -> pd.DataFrame:
    means, half_widths = estimate_means(per_sample)
    return means + half_widths < 0


def join_true_columns(mask: pd.DataFrame) -> pd.Series:
    return mask.apply(lambda row: ", ".join(row.index[row]) or "none", axis=1)


def find_most_stable(deviations: pd.DataFrame) -> pd.Series:
    """Return the method whose standard deviation is significantly the lowest, by paired intervals."""
    is_lowest = {
        name: is_significantly_negative(deviations.drop(columns=name).rsub(deviations[name], axis=0)).all(
            axis=1
        )
        for name in deviations
    }
    return join_true_columns(pd.DataFrame(is_lowest)).replace("none", "a tie")


def plot_samples(gaps: pd.DataFrame, deviations: pd.DataFrame) -> Figure:
    figure, subplots = create_figure(9, 5.6, 2, len(COMPLETE_GROUPS))
    colors = dict(zip(CONFIG.build_methods(), COLORS, strict=False))
    plotted_methods = [name for name in gaps if name != "min_variance"]
    rows = (("sMAPE minus that of equal weights", gaps), ("standard deviation over draws", deviations))
    for (title, values), axes_row in zip(rows, np.reshape(subplots, (2, -1)), strict=True):
        means, half_widths = estimate_means(values)
        for group, axes in zip(COMPLETE_GROUPS, axes_row, strict=True):
            mean, half_width = means.loc[group], half_widths.loc[group]
            bars = [
                axes.errorbar(
                    mean.index, mean[name], half_width[name], color=colors[name], marker="o", markersize=3.5
                )
                for name in plotted_methods
            ]
            axes.axhline(0, color=TEXT_COLOR, linewidth=0.6)
            configure_size_axis(axes, mean.index)
            axes.set_title(f"M4 {group}: {title}", fontsize=9, loc="left")
    for axes in subplots[-len(COMPLETE_GROUPS) :]:
        axes.set_xlabel("Fitting series")
    add_legend(figure, bars, plotted_methods, below=True)
    return figure


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--samples", type=int, default=50)
    parser.add_argument("--quarterly", type=int, default=24_000, help="how many Quarterly series to forecast")
    arguments = parser.parse_args()
    sample_trials = []
    for name in COMPLETE_GROUPS:
        loaded = LoadedGroup.from_benchmark(load_group("m4", name, arguments.data_dir))
        if name == "Quarterly":
            loaded = replace(loaded, group=loaded.group.sample(arguments.quarterly, CONFIG.seed))
        rows = forecast_test_period(loaded.group, arguments)
        for sample in trange(arguments.samples, desc=f"{loaded.title}, {loaded.extent}", mininterval=10):
            rng = np.random.default_rng([CONFIG.seed, sample])
            sample_rows = rows.select(rng.choice(rows.n_series, CONFIG.sample[name], replace=False))
            sample_trials.append(run_study_trials(sample_rows, name, rng).assign(sample=sample))

    summary = aggregate_trials(pd.concat(sample_trials), "sample")
    means, deviations = (
        summary.pivot_table(statistic, [*KEYS, "sample"], "method", sort=False)
        for statistic in ("mean", "sd")
    )
    gaps, deviations = means.drop(columns="mean").sub(means["mean"], axis=0), deviations.drop(columns="mean")
    tables = {
        "accuracy": format_estimates(gaps, "+").assign(
            **{"Beats equal weights": join_true_columns(is_significantly_negative(gaps))}
        ),
        "stability": format_estimates(deviations).assign(
            **{
                "Steadiest": find_most_stable(deviations),
                "Without ours": find_most_stable(deviations.drop(columns="race")),
            }
        ),
    }
    for name, table in tables.items():
        publish_table(name, table.rename_axis(["Group", "Fitting series"]).reset_index())
    save_figure(plot_samples(gaps, deviations), IMAGE_DIRECTORY / "m4-study-samples.png")


if __name__ == "__main__":
    main()
