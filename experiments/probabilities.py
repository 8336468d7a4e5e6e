"""Score the methods on pools of probabilities, and time a replay.

    python experiments/probabilities.py DIRECTORY [--tuning]

NAME.parquet is a binary pool. NAME.pmf.parquet holds FluSight's categories, and NAME.official.parquet the
hub's ensemble. `--tuning` scores only the pools on which the settings were chosen.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from paper.study import measure_cpu_seconds
from simulated_probabilities import simulate_pool

import forecomb

METHODS = {
    "auto": {"method": "auto"},
    "auto, correct=False": {"method": "auto", "correct": False},
    "race": {"method": "race"},
    "mean": {"method": "mean"},
    "mean, pool=log": {"method": "mean", "pool": "log"},
    "median": {"method": "median"},
}
CATEGORIES = ["large_decrease", "decrease", "stable", "increase", "large_increase"]
CATEGORY_OPTIONS = {"category_col": "category", "categories": CATEGORIES}
KEYS = ["unique_id", "ds", "cutoff"]
TUNING_POOLS = ("solar_flares_c1", "flusight_2425")
SIMULATED_POOL_COUNT = 30


def score_pool(table: pd.DataFrame, methods: dict = METHODS, **options: object) -> pd.Series:
    """Return each method's default score over the mean's, after the first quarter of the origins."""
    leaderboard = forecomb.compare(table, methods, progress=False, **options).set_index("method")
    scores = leaderboard.loc[list(methods), "rps" if "rps" in leaderboard else "brier"]
    return scores / scores["mean"]


def compute_mean_rps(forecasts: pd.DataFrame, value_col: str, actuals: pd.Series) -> float:
    probabilities = forecasts.pivot(index=KEYS, columns="category", values=value_col).loc[actuals.index]
    is_reached = actuals.map(CATEGORIES.index).to_numpy()[:, None] <= np.arange(len(CATEGORIES))
    return ((probabilities[CATEGORIES].to_numpy().cumsum(axis=1) - is_reached) ** 2).sum(axis=1).mean()


def score_season(path: Path) -> pd.Series:
    """Return each method's RPS over the official ensemble's, on all rounds."""
    table, official = pd.read_parquet(path), pd.read_parquet(str(path).replace(".pmf.", ".official."))
    actuals = table.groupby(KEYS)["y"].first()
    scores = {
        name: compute_mean_rps(
            forecomb.combine(table, table.drop(columns="y"), spec, **CATEGORY_OPTIONS), "combined", actuals
        )
        for name, spec in METHODS.items()
    }
    return pd.Series(scores) / compute_mean_rps(official, "value", actuals)


def time_season(path: Path) -> dict[str, float]:
    table = pd.read_parquet(path)
    forecasts = table.drop(columns="y")
    seconds = {"groupby": measure_cpu_seconds(lambda: table.groupby([*KEYS, "category"])["value"].mean())}
    for method in ("mean", "auto"):
        seconds[method] = measure_cpu_seconds(
            lambda method=method: forecomb.combine(table, forecasts, method, **CATEGORY_OPTIONS)
        )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--tuning", action="store_true", help="only the pools that the settings were chosen on"
    )
    arguments = parser.parse_args()
    ratios, seconds = {}, {}
    for path in sorted(arguments.directory.glob("*.parquet")):
        name, _, kind = path.stem.partition(".")
        if arguments.tuning and name not in TUNING_POOLS:
            continue
        if not kind:
            ratios[name] = score_pool(pd.read_parquet(path))
        elif kind == "pmf":
            ratios[name], seconds[name] = score_season(path), time_season(path)
    print(pd.DataFrame(ratios).T.round(3).to_string(), pd.DataFrame(seconds).T.round(3), sep="\n\n")
    if arguments.tuning:
        methods = {name: METHODS[name] for name in ("auto", "mean")}
        pools = map(simulate_pool, range(SIMULATED_POOL_COUNT))
        simulated = pd.Series([score_pool(table, methods, **options)["auto"] for table, options in pools])
        print(f"\nSimulated: mean {simulated.mean():.3f}, worst {simulated.max():.3f}")


if __name__ == "__main__":
    main()
