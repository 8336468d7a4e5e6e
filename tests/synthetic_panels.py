"""Made-up pools of forecasts, as arrays and as frames."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from forecomb.data.panel import Panel

SHARED = Path(__file__).parents[2] / "shared"


def get_shared_path(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not beside the checkout")
    return SHARED / name


def make_panel_from_arrays(y, forecasts, **more):
    """One-step forecasts: `y` is (series, periods) and `forecasts` (models, series, periods)."""
    y = np.atleast_2d(np.asarray(y, float))
    series, periods = y.shape
    forecasts = np.asarray(forecasts, float).reshape(-1, y.size)
    ds = np.tile(np.arange(periods), series)
    ids = np.array([f"s{index:05}" for index in range(series)], object)
    models = tuple(f"m{index:03}" for index in range(len(forecasts)))
    offsets = np.arange(series + 1) * periods
    return Panel(ids, models, offsets, ds, ds - 1, np.ones_like(ds), y.ravel(), forecasts.copy(), **more)


def make_one_step_tables(series=6, periods=30, horizon=3, noise=(1.0, 1.5, 2.0, 4.0), seed=0, dated=False):
    """A history and future forecasts by models a, b, c, …, whose errors have the given sizes."""
    rng = np.random.default_rng(seed)
    total = periods + horizon
    y = 100 + rng.normal(size=(series, total)).cumsum(axis=1)
    ds = pd.date_range("2020-01-01", periods=total, freq="D") if dated else np.arange(1, total + 1)
    frame = pd.DataFrame(
        {
            "unique_id": np.repeat([f"s{i}" for i in range(series)], total),
            "ds": np.tile(ds, series),
            "y": y.ravel(),
        }
    )
    common = 0.5 * rng.normal(size=y.size)
    for name, size in zip("abcdefghijkl", noise, strict=False):
        frame[name] = frame["y"] + common + size * rng.normal(size=y.size)
    past = np.tile(np.arange(total) < periods, series)
    return frame[past].reset_index(drop=True), frame[~past].drop(columns="y").reset_index(drop=True)


def make_backtest_tables(
    series=8, windows=6, horizon=4, stride=2, noise=(1.0, 1.5, 2.0, 4.0), seed=0, dated=False
):
    """Like `pool`, with cutoffs and overlapping windows whose errors grow with the step."""
    rng = np.random.default_rng(seed)
    end = 10 + stride * (windows - 1) + horizon
    y = 100 + rng.normal(size=(series, end + horizon + 1)).cumsum(axis=1)
    cutoffs = [*range(10, end - horizon + 1, stride), end]
    grid = np.array([(s, c, c + k) for s in range(series) for c in cutoffs for k in range(1, horizon + 1)])
    owner, cutoff, ds = grid.T
    clock = pd.date_range("2020-01-01", periods=y.shape[1], freq="MS") if dated else np.arange(y.shape[1])
    frame = pd.DataFrame(
        {"unique_id": [f"s{i}" for i in owner], "ds": clock[ds], "cutoff": clock[cutoff], "y": y[owner, ds]}
    )
    for name, size in zip("abcdefghijkl", noise, strict=False):
        frame[name] = frame["y"] + size * np.sqrt(ds - cutoff) * rng.normal(size=len(ds))
    future = frame[cutoff == end].drop(columns=["y", "cutoff"])
    return frame[cutoff < end].reset_index(drop=True), future.reset_index(drop=True)


def make_vintage_tables(week_count=12, seed=0):
    """Return weekly forecasts that are `due` 4 days after their cutoff, and the versions of their actuals.

    An actual is first published 3 or 10 days after its period, and is revised twice.
    """
    rng, day = np.random.default_rng(seed), pd.Timedelta(1, "D")
    weeks = pd.date_range("2024-01-06", periods=week_count + 2, freq="7D")
    actuals = pd.MultiIndex.from_product([["a", "b", "c"], weeks], names=["unique_id", "ds"]).to_frame(False)
    actuals["y"] = rng.normal(100, 10, len(actuals))
    table = pd.concat([actuals.assign(cutoff=actuals["ds"] - 7 * step * day) for step in (1, 2)])
    table = table[table["cutoff"].isin(weeks[:week_count])]
    table = table.sort_values(["unique_id", "ds", "cutoff"], ignore_index=True)
    y = table.pop("y")
    table["due"] = table["cutoff"] + 4 * day
    for model, bias in (("ann", -8), ("bob", 0), ("cat", 3)):
        table[model] = y + rng.normal(bias, 4, len(table))
    first_releases = actuals["ds"] + pd.Series(rng.choice([3, 3, 3, 10], len(actuals))) * day
    versions = [
        actuals.assign(as_of=first_releases + lag * day, y=actuals["y"] * fraction)
        for lag, fraction in ((0, 0.88), (7, 0.96), (28, 1))
    ]
    return table, pd.concat(versions, ignore_index=True)


def get_weight_matrix(combiner):
    return combiner.weights_.pivot(index="unique_id", columns="model", values="weight")
