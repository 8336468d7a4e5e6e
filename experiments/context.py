"""Measure the gain from `context_cols`, the cost of irrelevant context, and the time on 10,000 series.

    python experiments/context.py POOLS_DIRECTORY --pools orange_juice,epf_lago,epex_lear,simulated
    python experiments/context.py HOLDOUT_DIRECTORY --pools victoria_load
    python experiments/context.py --speed

Each history is replayed without look-ahead, and the last three quarters of its origins are scored.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import forecomb

FIXED_HOLIDAYS = (101, 501, 1224, 1225, 1226, 1231)


class Pool(NamedTuple):
    table: pd.DataFrame
    context_cols: list[str]
    """The first is boolean. Coverage is also reported for the rows where it is true."""


def simulate_load(seed: int = 0, day_count: int = 600) -> Pool:
    """Simulate day-ahead forecasts of an hourly load by models that ignore holidays, temperature or both."""
    rng, hours = np.random.default_rng(seed), np.arange(24 * day_count)

    def simulate_noise(span: int) -> np.ndarray:
        values = pd.Series(rng.normal(size=len(hours))).ewm(span=span).mean().to_numpy()
        return values / values.std()

    daily = np.sin(2 * np.pi * hours / 24)
    temperature = 16 + 6 * np.sin(2 * np.pi * hours / 8766) + 4 * daily + 4 * simulate_noise(72)
    holiday = np.repeat(rng.random(day_count) < 0.03, 24)
    weather = 0.15 * np.abs(temperature - 17) ** 2
    holiday_effect = holiday * (-8 - 5 * daily) * np.repeat(rng.uniform(0.3, 1.7, day_count), 24)
    base = 100 + 15 * daily
    y = base + weather + holiday_effect + (2 + 0.1 * weather) * simulate_noise(12)
    table = pd.DataFrame({"unique_id": "load", "ds": hours + 1, "cutoff": hours // 24 * 24, "y": y})
    table["last_week"] = pd.Series(y).shift(168)
    table["yesterday"] = pd.Series(y).shift(24)
    table["weather"] = base + 0.7 * weather + 2 + 2 * simulate_noise(24)
    table["regression"] = base + 0.9 * weather + 0.5 * holiday_effect + 3 * simulate_noise(24)
    return Pool(table.assign(holiday=holiday, temperature=temperature).dropna(), ["holiday", "temperature"])


def load_pool(directory: Path, name: str) -> Pool:
    if name == "simulated":
        return simulate_load()
    table = pd.read_parquet(directory / f"{name}.parquet")
    if name == "orange_juice":
        sales = pd.read_parquet(directory / "orange_juice.sales.parquet")
        table = table.merge(sales[["unique_id", "ds", "deal", "feat", "price"]], how="left")
        return Pool(table, ["deal", "feat", "price"])
    if name == "victoria_load":
        context = pd.read_parquet(directory / "victoria_load.context.parquet")
        return Pool(table.merge(context, on="ds", how="left"), ["holiday", "temperature"])
    dates = table["ds"].dt
    holiday = (100 * dates.month + dates.day).isin(FIXED_HOLIDAYS)
    return Pool(table.assign(holiday=holiday, weekday=dates.day_name()), ["holiday", "weekday"])


def replace_context_by_noise(pool: Pool) -> Pool:
    """Give `pool` independent numbers and labels, and a flag and a random walk that all series share."""
    rng, table = np.random.default_rng(0), pool.table.drop(columns=pool.context_cols)
    period_index, periods = pd.factorize(table["ds"], sort=True)
    noise = {
        "flag": (rng.random(len(periods)) < 0.1)[period_index],
        "walk": rng.normal(size=len(periods)).cumsum()[period_index],
        "number": rng.normal(size=len(table)),
        "label": rng.choice(list("abcdefgh"), len(table)),
    }
    return Pool(table.assign(**noise), list(noise))


def score_replay(pool: Pool, method: str, *, uses_context: bool) -> dict[str, float]:
    """Return the MAE, and the 90% interval's score and coverage."""
    table = pool.table if uses_context else pool.table.drop(columns=pool.context_cols)
    cutoffs = np.unique(table["cutoff"])
    is_scored = table["cutoff"] >= cutoffs[len(cutoffs) // 4]
    start = time.process_time()
    result = forecomb.combine(
        table,
        table[is_scored].drop(columns="y"),
        method,
        level=90,
        context_cols=pool.context_cols if uses_context else None,
    )
    y = table.loc[is_scored, "y"].to_numpy()
    lower, upper = result["combined-lo-90"].to_numpy(), result["combined-hi-90"].to_numpy()
    excess = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    is_flagged = pool.table.loc[is_scored, pool.context_cols[0]].to_numpy() == 1
    return {
        "mae": np.abs(y - result["combined"].to_numpy()).mean(),
        "interval_score": (upper - lower + 20 * excess).mean(),
        "coverage": (excess == 0).mean(),
        "flagged_coverage": (excess == 0)[is_flagged].mean(),
        "seconds": time.process_time() - start,
    }


def simulate_promotions(series_count: int, window_count: int, horizon: int = 6) -> Pool:
    """Simulate sales with promotions, which two of eight models know of. The last window has no actuals."""
    rng = np.random.default_rng(0)
    series, period = np.divmod(np.arange(series_count * window_count * horizon), window_count * horizon)
    promotion, price = rng.random(len(series)) < 0.15, rng.uniform(0.8, 1.2, len(series))
    level = rng.lognormal(4, 1, series_count)[series]
    lift = 0.8 * promotion - (price - 1)
    table = pd.DataFrame({"unique_id": series, "ds": period + 1, "cutoff": period // horizon * horizon})
    y = level * np.exp(lift + rng.normal(0, 0.2, len(series)))
    table["y"] = np.where(table["cutoff"] < table["cutoff"].max(), y, np.nan)
    for model in range(8):
        table[f"model_{model}"] = level * np.exp(0.7 * lift * (model < 2) + rng.normal(0, 0.15, len(series)))
    region = np.array(["north", "south", "east", "west"])[series % 4]
    return Pool(
        table.assign(promotion=promotion, price=price, region=region), ["promotion", "price", "region"]
    )


def measure_speed() -> None:
    """Print the CPU seconds of `combine` on 10,000 series: the least of three calls, after compilation."""
    for window_count in (5, 25):
        pool = simulate_promotions(10_000, window_count)
        plain = pool.table.drop(columns=pool.context_cols)
        for level in (None, 90):
            seconds = np.zeros((3, 2))
            for repeat, index in np.ndindex(seconds.shape):
                table, context_cols = ((plain, None), pool)[index]
                start = time.process_time()
                forecomb.combine(table, level=level, context_cols=context_cols)
                seconds[repeat, index] = time.process_time() - start
            without, with_context = seconds.min(axis=0)
            print(
                f"{len(plain):,} rows, level={level}: {without:.2f} s without context, "
                f"{with_context:.2f} s with, ratio {with_context / without:.1f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, nargs="?", default=Path())
    parser.add_argument("--pools", default="orange_juice,epf_lago,epex_lear,simulated", help="as A,B")
    parser.add_argument("--variants", default="none,context,irrelevant", help="as A,B")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--speed", action="store_true", help="measure the time instead")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", forecomb.InputWarning)
    if arguments.speed:
        measure_speed()
        return
    for name in arguments.pools.split(","):
        pool = load_pool(arguments.directory, name)
        for variant in arguments.variants.split(","):
            scores = score_replay(
                replace_context_by_noise(pool) if variant == "irrelevant" else pool,
                arguments.method,
                uses_context=variant != "none",
            )
            print(name, variant, *(f"{key}={value:.5g}" for key, value in scores.items()), flush=True)


if __name__ == "__main__":
    main()
