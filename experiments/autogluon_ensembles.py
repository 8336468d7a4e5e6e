"""Compare AutoGluon-TimeSeries' ensembles with `auto`, on files of precomputed forecasts.

    pip install . autogluon.timeseries
    python experiments/autogluon_ensembles.py [--fits 3] [--keep DIRECTORY] POOL.parquet ...

The last three quarters of each pool's origins are scored. AutoGluon's ensembles are fitted at `--fits` evenly
spaced origins, on the data available then. `auto` is measured with those fits, and with its default schedule.
Times are CPU seconds on one thread, for fitting and predicting only.

AutoGluon needs complete tables, so each row is given to it as an item with one step, divided by its series'
past error, and a missing forecast is its row's median. It is fitted to the latest 20,000 rows.
"""

import argparse
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from paper.study import format_duration, print_table, time_call
from scipy.stats import gmean

from forecomb.arrays import Floats, sum_segments
from forecomb.data.panel import Panel
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import Schedule, plan_fits
from forecomb.methods.registry import make_method
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.tables.forecasts import read_forecasts

type EnsembleSpec = tuple[str, dict[str, Any]]
type Layers = list[list[EnsembleSpec]]

MAX_TRAINING_ROWS = 20_000
MAX_MODELS = 50
MAX_SERIES_FOR_RATIOS = 20
GREEDY, LINEAR = ("Greedy", {}), ("LinearStacker", {})
TREES = ("Tabular", {"model_name": "GBM", "model_hyperparameters": {"num_boost_round": 300}})
ENSEMBLES = {
    "greedy": [[GREEDY]],
    "linear stacker": [[LINEAR]],
    "multi-layer": [[("Median", {}), GREEDY, LINEAR, TREES], [GREEDY]],
}


def build_item_frame(columns: dict[str, Floats], steps: int = 1) -> pd.DataFrame:
    """Build a TimeSeriesDataFrame with one item per row, whose value is repeated for `steps` days."""
    from autogluon.timeseries import TimeSeriesDataFrame

    days = pd.date_range(end="2000-01-02", periods=steps)
    items = range(len(next(iter(columns.values()))))
    index = pd.MultiIndex.from_product([items, days], names=["item_id", "timestamp"])
    return TimeSeriesDataFrame(pd.DataFrame({name: columns[name].repeat(steps) for name in columns}, index))


def build_prediction_frames(forecasts: Floats) -> dict[str, pd.DataFrame]:
    return {
        f"m{index}": build_item_frame({"mean": values, "0.5": values})
        for index, values in enumerate(forecasts)
    }


def fit_ensemble(
    spec: EnsembleSpec, forecasts: Floats, y: Floats, future_forecasts: Floats
) -> tuple[Floats, float]:
    """Fit one ensemble. Return its combination of `future_forecasts` and the CPU seconds."""
    from autogluon.timeseries.models.ensemble import get_ensemble_class

    windows = {name: [frame] for name, frame in build_prediction_frames(forecasts).items()}
    scores = dict(zip(windows, -np.abs(forecasts - y).mean(axis=1), strict=True))
    actuals, future_frames = (
        [build_item_frame({"target": y}, steps=3)],
        build_prediction_frames(future_forecasts),
    )
    with tempfile.TemporaryDirectory() as directory:
        settings = {"freq": "D", "prediction_length": 1, "quantile_levels": [0.5], "eval_metric": "MAE"}
        ensemble = get_ensemble_class(spec[0])(path=directory, hyperparameters=spec[1], **settings)
        start = time.process_time()
        ensemble.fit(windows, actuals, scores)
        combined = ensemble.predict({name: future_frames[name] for name in ensemble.model_names})
        return combined["mean"].to_numpy(), time.process_time() - start


def fit_layers(
    layers: Layers, forecasts: Floats, y: Floats, future_forecasts: Floats
) -> tuple[Floats, float]:
    """Stack as AutoGluon does: fit the first layer on the first two thirds, and the second on the rest."""
    if len(layers) == 1:
        return fit_ensemble(layers[0][0], forecasts, y, future_forecasts)
    split_index = 2 * len(y) // 3
    remaining_forecasts = np.c_[forecasts[:, split_index:], future_forecasts]
    outputs, seconds = zip(
        *(
            fit_ensemble(spec, forecasts[:, :split_index], y[:split_index], remaining_forecasts)
            for spec in layers[0]
        ),
        strict=True,
    )
    held_out, future_forecasts = np.split(np.array(outputs), [len(y) - split_index], axis=1)
    combined, fit_seconds = fit_layers(layers[1:], held_out, y[split_index:], future_forecasts)
    return combined, sum(seconds) + fit_seconds


def evaluate_autogluon(
    layers: Layers, panel: Panel, median: Floats, schedule: Schedule
) -> tuple[Floats, float]:
    timeline = Timeline.from_history(panel)
    available_at, values, seconds = timeline.get_availability_times(panel), np.full(panel.n_rows, np.nan), 0.0
    for fit_time, row_indices in zip(
        schedule.times, schedule.assign_rows(timeline.get_origins(panel)), strict=True
    ):
        is_available = available_at <= fit_time
        past_errors = np.abs(median - panel.y) * is_available
        scales = sum_segments(past_errors, panel.offsets) / sum_segments(is_available, panel.offsets).clip(1)
        scale = np.where(scales > 0, scales, past_errors.sum() / is_available.sum())[panel.owner]
        training_rows = np.flatnonzero(is_available)[np.argsort(available_at[is_available], kind="stable")][
            -MAX_TRAINING_ROWS:
        ]
        # A survey has hundreds of models. Select those with the most forecasts in the last quarter.
        forecast_counts = np.isfinite(panel.forecasts[:, training_rows[-len(training_rows) // 4 :]]).sum(
            axis=1
        )
        selected = panel.forecasts[np.sort(np.argsort(-forecast_counts, kind="stable")[:MAX_MODELS])]
        forecasts = np.where(np.isnan(selected), median, selected) / scale
        combined, fit_seconds = fit_layers(
            layers, forecasts[:, training_rows], (panel.y / scale)[training_rows], forecasts[:, row_indices]
        )
        values[row_indices], seconds = combined * scale[row_indices], seconds + fit_seconds
    return values, seconds


def evaluate_auto(panel: Panel, schedule: Schedule) -> Floats:
    """Evaluate `auto` like AutoGluon's ensembles, without the actuals that arrive between fits."""
    timeline, values = Timeline.from_history(panel), np.full(panel.n_rows, np.nan)
    for fit_time, row_indices in zip(
        schedule.times, schedule.assign_rows(timeline.get_origins(panel)), strict=True
    ):
        pipeline = fit_pipeline(
            make_method("auto"),
            panel.take(np.flatnonzero(timeline.get_availability_times(panel) <= fit_time)),
        )
        values[row_indices] = predict_rows(pipeline, panel.take(row_indices)).values
    return values


def measure_pool(
    path: Path, fit_count: int, cache_directory: str
) -> tuple[dict[str, tuple[float, float]], int]:
    """Return each method's relative MAE and CPU seconds, and the number of fits in `auto`'s schedule."""
    panel = read_forecasts(pd.read_parquet(path)).panel.points()
    panel = panel.take(np.flatnonzero(np.isfinite(panel.y) & np.isfinite(panel.forecasts).any(axis=0)))
    timeline, median = Timeline.from_history(panel), np.nanmedian(panel.forecasts, axis=0)
    origins = np.unique(timeline.get_origins(panel))
    origins = origins[len(origins) // 4 :]
    schedule = Schedule(origins[np.arange(fit_count) * len(origins) // fit_count], np.ones(fit_count, bool))
    scored = np.flatnonzero(timeline.get_origins(panel) >= origins[0])
    rows = panel.take(scored)

    results = {}
    for name, layers in ENSEMBLES.items():
        cache_path = Path(cache_directory, f"{path.stem}, {name}, {fit_count} fits.npz")
        if not cache_path.exists():
            values, seconds = evaluate_autogluon(layers, panel, median, schedule)
            np.savez(cache_path, values=values[scored], seconds=seconds)
        results[name] = np.load(cache_path)["values"], float(np.load(cache_path)["seconds"])
    # The minimum of two runs, because the first loads the compiled kernels.
    time_cpu = partial(time_call, clock=time.process_time, time_budget=10)
    results["auto, same fits"] = time_cpu(lambda: evaluate_auto(panel, schedule)[scored], repeats=2)
    results["auto"] = time_cpu(
        lambda: predict_rows(fit_pipeline(make_method("auto"), panel), rows).values, repeats=1
    )

    def compute_relative_mae(values: Floats) -> float:
        errors = sum_segments(np.abs(values - rows.y), rows.offsets)
        median_errors = sum_segments(np.abs(median[scored] - rows.y), rows.offsets)
        return (
            (errors / median_errors).mean()
            if panel.n_series <= MAX_SERIES_FOR_RATIOS
            else errors.sum() / median_errors.sum()
        )

    refit_count = len(plan_fits(panel, timeline, timeline.get_origins(rows)).times)
    return {
        name: (compute_relative_mae(values), seconds) for name, (values, seconds) in results.items()
    }, refit_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", nargs="+", type=Path)
    parser.add_argument("--fits", type=int, default=3)
    parser.add_argument("--keep", help="a directory that caches AutoGluon's results")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temporary_directory:
        Path(cache_directory := arguments.keep or temporary_directory).mkdir(exist_ok=True)
        results, refit_counts = zip(
            *(measure_pool(path, arguments.fits, cache_directory) for path in arguments.pools), strict=True
        )
    pools, names = [path.stem for path in arguments.pools], list(results[0])
    errors, seconds = np.array([list(result.values()) for result in results]).transpose(2, 0, 1)
    for title, table, format_cell in [
        ("MAE relative to the median's", errors, float),
        ("CPU time", seconds, format_duration),
    ]:
        rows = zip([*pools, "Geometric mean"], [*table, gmean(table)], strict=True)
        print_table(title, ["Pool", *names], [[pool, *map(format_cell, row)] for pool, row in rows])
    per_fit = seconds[:, : len(ENSEMBLES)] / arguments.fits
    ratios = gmean(per_fit * (np.array(refit_counts) / seconds[:, -1])[:, None])
    title = (
        f"Estimated time over auto's, if fitted as often ({min(refit_counts)} to {max(refit_counts)} times)"
    )
    print_table(title, list(ENSEMBLES), [[f"{ratio:,.0f}x" for ratio in ratios]])
