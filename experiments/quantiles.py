"""Score quantile methods on real pools, measure their coverage, and time the evaluation of a forecast hub.

    python experiments/quantiles.py DIRECTORY [SECTION ...] [--vintages DIRECTORY]

The sections are hubs, sales and speed. A hub is a long table NAME.parquet with its official ensembles in
NAME.official.parquet. Methods learn from the versions in NAME.actuals.parquet that had been published by each
due date, and are scored on the final counts. The pools of sales are orange_juice.parquet and
groceries.parquet.
"""

import argparse
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from hubs import add_vintages_argument, get_vintages_path, read_hub_forecasts
from paper.study import measure_cpu_seconds, print_table

import forecomb
from forecomb.arrays import Bools
from forecomb.data.panel import get_interval_levels

KEYS = ["unique_id", "ds", "cutoff"]
PERCENTS = (50, 80, 95)
METHODS = {
    "`auto`": {},
    "`auto`, `correct=False`": {"correct": False},
    "`linear_pool`": {"method": "linear_pool"},
    "`crps_learning`": {"method": "crps_learning"},
    "`race`": {"method": "race"},
    "`quantile_median`": {"method": "quantile_median"},
    '`linear_pool`, `base="mean"`': {"method": "linear_pool", "base": "mean"},
}


def list_hub_files(directory: Path) -> list[Path]:
    return [
        path.with_name(path.name.replace(".official", "")) for path in sorted(directory.glob("*.official.*"))
    ]


def score_quantiles(quantiles: pd.DataFrame, y: pd.Series) -> tuple[float, Bools]:
    """Return the WIS of `quantiles`, which has a column per level, and the coverage (n_intervals, n_rows)."""
    levels = quantiles.columns.to_numpy()
    errors = y.to_numpy()[:, None] - quantiles.loc[y.index].to_numpy()
    bound_indices = [np.searchsorted(levels.round(6), get_interval_levels(percent)) for percent in PERCENTS]
    covered = [(errors[:, lower] >= 0) & (errors[:, upper] <= 0) for lower, upper in bound_indices]
    return 2 * np.mean(errors * (levels - (errors < 0))), np.array(covered)


def combine_hub(forecasts: pd.DataFrame, vintages_path: Path, **options: object) -> pd.DataFrame:
    return forecomb.combine(
        forecasts, forecasts, actuals=vintages_path, issue_date_col="issue_date", **options
    )


def report_hub_scores(directory: Path, vintages_directory: Path | None) -> None:
    results = {name: [] for name in ("The official ensemble", *METHODS)}
    for path in list_hub_files(directory):
        table, official = pd.read_parquet(path), pd.read_parquet(path.with_suffix(".official.parquet"))
        y, official = table.groupby(KEYS)["y"].first(), official[official["model"].str.endswith("-ensemble")]
        results["The official ensemble"].append(
            score_quantiles(official.pivot(index=KEYS, columns="quantile", values="value"), y)
        )
        forecasts = read_hub_forecasts(path)
        for name, options in METHODS.items():
            combined = combine_hub(forecasts, get_vintages_path(path, vintages_directory), **options)
            results[name].append(
                score_quantiles(combined.pivot(index=KEYS, columns="quantile", values="combined"), y)
            )
    rows, benchmark = [], np.array([wis for wis, _ in results["The official ensemble"]])
    for name, hub_results in results.items():
        ratios = np.array([wis for wis, _ in hub_results]) / benchmark
        coverage = np.hstack([covered for _, covered in hub_results]).mean(axis=1)
        rows.append(
            [name, *ratios, np.exp(np.log(ratios).mean()), *(f"{fraction:.1%}" for fraction in coverage)]
        )
    header = [
        "Method",
        *(path.stem for path in list_hub_files(directory)),
        "All",
        *(f"{percent}%" for percent in PERCENTS),
    ]
    print_table("WIS relative to the official ensemble's, and coverage", header, rows)


def report_sales_coverage(directory: Path) -> None:
    rows = []
    for name in ("orange_juice", "groceries"):
        table = pd.read_parquet(directory / f"{name}.parquet")
        combined = forecomb.combine(table, table.drop(columns="y"), level=PERCENTS)
        origins = np.sort(table["cutoff"].unique())
        scored_rows = combined.merge(table.loc[table["cutoff"] >= origins[len(origins) // 4], [*KEYS, "y"]])
        covered = (
            scored_rows["y"].between(
                scored_rows[f"combined-lo-{percent}"], scored_rows[f"combined-hi-{percent}"]
            )
            for percent in PERCENTS
        )
        rows.append([name, *(f"{inside.mean():.1%}" for inside in covered)])
    print_table(
        "Coverage in the last three quarters of the origins",
        ["Pool", *(f"{percent}%" for percent in PERCENTS)],
        rows,
    )


def compute_groupby_median(table: pd.DataFrame) -> pd.Series:
    return table.groupby([*KEYS, "quantile"])["value"].median()


def report_hub_speed(directory: Path) -> None:
    rows = []
    for path in list_hub_files(directory):
        table = pd.read_parquet(path)
        future = table.drop(columns="y")
        seconds = measure_cpu_seconds(partial(forecomb.combine, table, future), repeats=3)
        median = measure_cpu_seconds(partial(compute_groupby_median, future), repeats=3)
        tracemalloc.start()
        forecomb.combine(table, future)
        memory = tracemalloc.get_traced_memory()[1] / table.memory_usage().sum()
        tracemalloc.stop()
        rows.append(
            [path.stem, f"{len(table):,}", f"{seconds:.1f}", f"{seconds / median:.1f}", f"{memory:.1f}"]
        )
    header = [
        "Hub",
        "Rows",
        "CPU seconds",
        "Relative to a pandas groupby median",
        "Peak memory relative to the table's",
    ]
    print_table("Walk-forward evaluation with auto, without vintages", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sections", nargs="*", default=["hubs", "sales", "speed"])
    add_vintages_argument(parser)
    arguments = parser.parse_args()
    sections = {
        "hubs": partial(report_hub_scores, vintages_directory=arguments.vintages),
        "sales": report_sales_coverage,
        "speed": report_hub_speed,
    }
    warnings.simplefilter("ignore", UserWarning)
    for name in arguments.sections:
        sections[name](arguments.directory)


if __name__ == "__main__":
    main()
