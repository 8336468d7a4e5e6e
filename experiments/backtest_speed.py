"""Time the backtest against `StatsForecast.cross_validation`, and measure the cost of each built-in model.

    python experiments/backtest_speed.py compare
    python experiments/backtest_speed.py models

Both use samples of M4 with the validation period held out, so the test period is never scored.
"""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from statsforecast import StatsForecast

from forecomb.arrays import compute_segment_indices
from forecomb.backtest.catalog import BUILT_IN_MODELS
from forecomb.backtest.pool import resolve_pool
from forecomb.backtest.run import backtest, default_origins
from forecomb.data.panel import Panel
from forecomb.methods.registry import make_method
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.scoring.metrics import mase_scales, score
from forecomb.scoring.naive2 import naive2
from forecomb.tables.datasets import DatasetGroup, load_group

MODELS = ["AutoETS", "AutoTheta", "CES", "DynamicOptimizedTheta", "RandomWalkWithDrift", "SeasonalNaive"]
COMPARISON_SAMPLE_SIZES = {"Yearly": 6000, "Quarterly": 800, "Weekly": 48, "Hourly": 24}
COST_SAMPLE_SIZES = {"Yearly": 200, "Quarterly": 40, "Weekly": 10, "Hourly": 3}

app = typer.Typer(help=__doc__)


def time_wall_and_cpu[T](function: Callable[[], T]) -> tuple[T, float, float]:
    """Return the result, the wall-clock seconds, and the CPU seconds of this process and its children."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    result = function()
    return result, time.perf_counter() - wall, sum(os.times()[:4]) - cpu


def drop_short_series(group: DatasetGroup) -> DatasetGroup:
    """Drop the series that are too short for a model, because one of them aborts `cross_validation`."""
    series_indices = np.flatnonzero(group.train.lengths >= 2 * group.horizon + 8)
    return replace(
        group, train=group.train.select(series_indices), test=group.test[series_indices], test_ds=None
    )


def cross_validate(group: DatasetGroup) -> pd.DataFrame:
    series = group.train
    # The last window must be the held-out period, so that period is appended. No model is fitted on it.
    frames = [
        pd.DataFrame({"unique_id": compute_segment_indices(series.offsets), "ds": series.ds, "y": series.y}),
        pd.DataFrame(
            {
                "unique_id": np.repeat(np.arange(len(series)), group.horizon),
                "ds": (series.lengths[:, None] + np.arange(1, group.horizon + 1)).ravel(),
                "y": group.test.ravel(),
            }
        ),
    ]
    models = [spec.build(series.seasons) for spec in resolve_pool(MODELS)]
    for name, model in zip(MODELS, models, strict=True):
        model.alias = name
    return StatsForecast(models, freq=1, n_jobs=2).cross_validation(
        df=pd.concat(frames), h=group.horizon, n_windows=5, step_size=group.horizon // 2
    )


def compute_race_owa(panel: Panel, group: DatasetGroup) -> float:
    is_future = np.isnan(panel.y)
    history = panel.take(np.flatnonzero(~is_future))
    combined = predict_rows(
        fit_pipeline(make_method("race"), history), panel.take(np.flatnonzero(is_future))
    ).values
    benchmark = naive2(group.train, group.horizon)
    return score(group.test, combined.reshape(group.test.shape), benchmark, mase_scales(group.train)).owa


@app.command("compare")
def compare_with_statsforecast(
    data_dir: Path = Path("data"), scale: float = 1, groups: str = ",".join(COMPARISON_SAMPLE_SIZES)
) -> None:
    """Time six models at five origins on two processes, and print the race's OWA on each result."""
    print("group      series  ours s (CPU)  theirs s (CPU)  ratio (CPU)  OWA ours  theirs")
    for name in groups.split(","):
        group = drop_short_series(load_group("m4", name, data_dir).for_validation())
        group = group.sample(round(COMPARISON_SAMPLE_SIZES[name] * scale), seed=7)
        origins = [number * (group.horizon // 2) for number in range(5)]
        result, our_wall, our_cpu = time_wall_and_cpu(
            partial(backtest, group.train, MODELS, horizon=group.horizon, origins=origins, jobs=2)
        )
        table, wall, cpu = time_wall_and_cpu(partial(cross_validate, group))
        panel = result.panel
        rows = pd.MultiIndex.from_arrays([panel.owner, panel.ds, panel.cutoff])
        forecasts = table.set_index(["unique_id", "ds", "cutoff"]).loc[rows, list(panel.models)]
        peer_panel = replace(panel, forecasts=np.ascontiguousarray(forecasts.to_numpy(float).T))
        print(
            f"{name:10} {len(group.train):6} {our_wall:6.1f} ({our_cpu:4.0f}) {wall:8.1f} ({cpu:4.0f})"
            f" {wall / our_wall:5.2f} ({cpu / our_cpu:4.2f}) {compute_race_owa(panel, group):9.4f}"
            f" {compute_race_owa(peer_panel, group):7.4f}",
            flush=True,
        )


@app.command("models")
def measure_model_costs(data_dir: Path = Path("data"), scale: float = 1) -> None:
    """Print CPU milliseconds per series at five origins. AutoARIMA gets fewer series, and no hourly ones."""
    groups = [load_group("m4", name, data_dir).for_validation() for name in COST_SAMPLE_SIZES]
    in_process_options = {"jobs": 1, "timeout": None}
    backtest(groups[1].sample(1, 0).train, ["Naive2", "MSTL"], horizon=1, origins=[0], **in_process_options)
    print(f"{'':22}", *(f"{name:>10}" for name in COST_SAMPLE_SIZES))
    for model in BUILT_IN_MODELS:
        costs = []
        for group in groups:
            if (model, group.name) == ("AutoARIMA", "Hourly"):
                continue
            count = COST_SAMPLE_SIZES[group.name] * scale * (0.2 if model == "AutoARIMA" else 1)
            series = group.sample(max(1, round(count)), seed=7).train
            start = time.process_time()
            backtest(
                series,
                [model],
                horizon=group.horizon,
                origins=default_origins(group.horizon),
                **in_process_options,
            )
            costs.append(1000 * (time.process_time() - start) / len(series))
        print(f"{model:22}", *(f"{cost:10.2f}" for cost in costs), flush=True)


if __name__ == "__main__":
    app()
