"""Measure the time and peak memory of every method, public function and command against a baseline.

    pip install ".[test]"
    python experiments/speed.py [SECTION ...]

The sections are shapes, survey, methods, functions, commands and streaming; the last writes 10 GB of
temporary files. `survey=FILE` evaluates a Parquet file instead of a synthetic survey.
Times are the minimum of a few warm calls. Memory is the increase in resident set size (Linux only), or for a
command its peak. The peers that need a separate environment are in race_speed.py and rival_speed.py.
"""

import copy
import ctypes
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from paper.study import format_duration, make_collinear_design, print_table, time_call
from workloads import combine_by_inverse_mae, make_overlapping_pool, make_pool, make_survey_pool

import forecomb
from forecomb import Combiner, race
from forecomb.attribution import RaceSelector, race_importance
from forecomb.methods.registry import METHODS

HEADER = ["Time", "Memory", "Baseline", "Ratio"]
PRINT_STATUS_AT_EXIT = (
    "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); "
)


class Measurement(NamedTuple):
    seconds: float
    megabytes: float


class Baseline(NamedTuple):
    """The simplest code that does a similar job to the measured function."""

    label: str
    call: Callable[[], object]
    work_fraction: float = 1
    """The fraction of the equivalent work that `call` does."""


def read_memory(field: str, status: str | None = None) -> float:
    """Return `field` in megabytes, from the text `status` or else from this process's /proc status."""
    return int(re.search(rf"{field}:\s+(\d+)", status or Path("/proc/self/status").read_text())[1]) / 1024


def measure_call(call: Callable[[], object]) -> Measurement:
    # Return freed heap memory to the system, so that `call` cannot reuse it unmeasured.
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    initial_memory = read_memory("VmRSS")
    _, first_seconds = time_call(call, repeats=1)
    megabytes = read_memory("VmHWM") - initial_memory
    _, warm_seconds = time_call(call, repeats=15, time_budget=1.0 if first_seconds > 0.1 else 0.2)
    return Measurement(min(first_seconds, warm_seconds), megabytes)


def measure_python(
    code: str, *arguments: object, repeats: int = 5, env: Mapping[str, str] | None = None
) -> Measurement:
    """Measure a Python subprocess that runs `code`."""
    command = [sys.executable, "-c", PRINT_STATUS_AT_EXIT + code, *map(str, arguments)]
    call = partial(subprocess.run, command, check=True, capture_output=True, text=True, env=env)
    process, seconds = time_call(call, repeats=repeats, time_budget=8)
    return Measurement(seconds, read_memory("VmHWM", process.stderr))


measure_command = partial(measure_python, "from forecomb.cli import main; main()")


def format_cells(measurement: Measurement, baseline_seconds: float) -> list[str]:
    """Return the cells under `HEADER`."""
    return [
        format_duration(measurement.seconds),
        f"{max(measurement.megabytes, 0):,.0f} MB",
        format_duration(baseline_seconds),
        f"{measurement.seconds / baseline_seconds:.3g}",
    ]


def make_ragged_pool() -> list[pd.DataFrame]:
    """Return the history and the future of 100,000 short series and one long series."""
    pairs = zip(make_pool(100_000, 4, 8), make_pool(1, 100_000, 8, first_id=100_000), strict=True)
    tables = [pd.concat(pair, ignore_index=True) for pair in pairs]
    periods = pd.concat(tables, ignore_index=True).groupby("unique_id").cumcount().to_numpy()
    return [
        table.assign(ds=ds) for table, ds in zip(tables, np.split(periods, [len(tables[0])]), strict=True)
    ]


def make_shuffled_pool() -> list[pd.DataFrame]:
    return [table.sample(frac=1, random_state=0) for table in make_pool(30_000, 48, 8)]


def benchmark_shapes() -> None:
    forecomb.combine(*make_pool(30, 30, 3, missing_fraction=0.3))
    # The label, the function that makes the pandas tables, and any conversion of forecomb's input.
    workloads: list[
        tuple[str, Callable[[], Sequence[pd.DataFrame]], Callable[[pd.DataFrame], Any] | None]
    ] = [
        ("1 × 100 × 8", partial(make_pool, 1, 100, 8), None),
        ("10,000 × 48 × 8", partial(make_pool, 10_000, 48, 8), None),
        ("100,000 × 48 × 8", partial(make_pool, 100_000, 48, 8), None),
        ("100,000 × 48 × 8, integer ids", partial(make_pool, 100_000, 48, 8, text_ids=False), None),
        ("100,000 × 48 × 8, polars", partial(make_pool, 100_000, 48, 8), pl.from_pandas),
        ("30,000 × 48 × 8, shuffled rows", make_shuffled_pool, None),
        ("30,000 × 48 × 8, 30% missing", partial(make_pool, 30_000, 48, 8, missing_fraction=0.3), None),
        ("100,000 × 48 × 3", partial(make_pool, 100_000, 48, 3), None),
        ("2,000 × 48 × 100", partial(make_pool, 2_000, 48, 100), None),
        ("100 × 48 × 500", partial(make_pool, 100, 48, 500), None),
        ("3,000 × 48 × 60, half missing", partial(make_pool, 3_000, 48, 60, missing_fraction=0.5), None),
        ("100 × 1,500 × 8", partial(make_pool, 100, 1_500, 8), None),
        ("1 × 1,000,000 × 8", partial(make_pool, 1, 1_000_000, 8), None),
        ("100,000 × 4 × 8, and one of 100,000 periods", make_ragged_pool, None),
        ("80 × 1,500 × 8, 28 steps from each period", partial(make_overlapping_pool, 80, 1_500, 28, 8), None),
    ]
    rows = []
    for label, make_tables, convert_table in workloads:
        tables = make_tables()
        inputs = [convert_table(table) for table in tables] if convert_table else tables
        input_megabytes = sum(table.memory_usage().sum() for table in tables) / 2**20
        auto = measure_call(partial(forecomb.combine, *inputs))
        baseline_seconds = measure_call(partial(combine_by_inverse_mae, *tables)).seconds
        race_ratio = measure_call(partial(forecomb.combine, *inputs, "race")).seconds / baseline_seconds
        rows.append(
            [label, f"{input_megabytes:,.0f} MB", *format_cells(auto, baseline_seconds), f"{race_ratio:.3g}"]
        )
    header = ["Series × periods × models", "Input", *HEADER, "Ratio of `race`"]
    print_table("`combine` against inverse-MAE weights in pandas", header, rows)


def benchmark_survey(path: str | None = None) -> None:
    """Time the walk-forward evaluation of a table in which few of many models are active at a time."""
    history = make_survey_pool() if path is None else pd.read_parquet(path)
    future = history.drop(columns="y")
    results = {
        name: measure_call(partial(forecomb.combine, history, future, name))
        for name in ("auto", "race", "boa")
    }
    rows = [[f"`{name}`", *format_cells(results[name], results["boa"].seconds)] for name in ("auto", "race")]
    print_table("Walk-forward evaluation of a survey, against `boa`", ["Method", *HEADER], rows)


def benchmark_methods() -> None:
    small_tables, large_tables = make_pool(1, 100, 8), make_pool(20_000, 48, 8)
    baseline_seconds = measure_call(partial(combine_by_inverse_mae, *large_tables)).seconds
    rows = []
    for method in METHODS:
        forecomb.combine(*small_tables, method)
        small = measure_call(partial(forecomb.combine, *small_tables, method))
        large = measure_call(partial(forecomb.combine, *large_tables, method))
        rows.append([f"`{method}`", format_duration(small.seconds), *format_cells(large, baseline_seconds)])
    print_table("Each method, on 1 × 100 × 8 and then on 20,000 × 48 × 8", ["Method", "Small", *HEADER], rows)


def forecast_with_statsforecast(series: pd.DataFrame) -> pd.DataFrame:
    from statsforecast import StatsForecast, models

    classes = models.AutoETS, models.AutoCES, models.AutoTheta, models.DynamicOptimizedTheta
    forecaster = StatsForecast([model_class(season_length=12) for model_class in classes], freq="MS")
    return forecaster.forecast(df=series, h=12)


def build_function_calls(
    series_count: int, directory: Path
) -> dict[str, tuple[Callable[[], object], Baseline]]:
    """Return a call of each public function with its baseline, by label."""
    history, future = make_pool(series_count, 48, 8)
    is_last = history["ds"] == history["ds"].max()
    fitted, outdated = Combiner().fit(history), Combiner().fit(history[~is_last])
    series = history[["unique_id", "ds", "y"]].head(48 * max(series_count // 50, 1))
    rng = np.random.default_rng(0)
    weights, corr = rng.dirichlet(np.full(8, 3), series_count), np.corrcoef(rng.normal(size=(8, 30)))
    abilities, draws = race.calibrate(weights), rng.normal(size=(16384, 8)) @ np.linalg.cholesky(corr).T
    X, y = make_collinear_design(0, row_count=max(10 * series_count, 200))
    combiner_path, parquet_path = directory / "combiner.zip", directory / "history.parquet"

    def count_winners() -> list[np.ndarray]:
        return [np.bincount((draws + row).argmax(axis=1)) for row in abilities[:200]]

    pandas = Baseline("pandas", partial(combine_by_inverse_mae, history, future))
    numpy_race = Baseline("NumPy race", count_winners, min(200 / series_count, 1))
    corrcoef = Baseline("`np.corrcoef`", partial(np.corrcoef, X.T))
    to_parquet = Baseline("`to_parquet`", partial(history.to_parquet, parquet_path))
    read_parquet = Baseline("`read_parquet`", partial(pd.read_parquet, parquet_path))
    statsforecast = Baseline("statsforecast, no backtest", partial(forecast_with_statsforecast, series))
    return {
        "`Combiner.fit`": (partial(Combiner().fit, history), pandas),
        "`predict`": (partial(fitted.predict, future), pandas),
        "`predict(level=…)`": (partial(fitted.predict, future, level=[80, 95]), pandas),
        "`update`": (lambda: copy.copy(outdated).update(history[is_last]), pandas),
        "`weights_`": (lambda: fitted.weights_, pandas),
        "`weight_history`": (fitted.weight_history, Baseline("pandas at 48 origins", pandas.call, 1 / 48)),
        "`redundancy`": (fitted.redundancy, pandas),
        "`save`": (partial(fitted.save, combiner_path), to_parquet),
        "`load`, and `weights_`": (lambda: Combiner.load(combiner_path).weights_, read_parquet),
        "`compare`": (
            partial(forecomb.compare, history),
            Baseline("pandas at 36 origins", pandas.call, 1 / 36),
        ),
        "`forecast` (1 series in 50)": (partial(forecomb.forecast, series, 12), statsforecast),
        "`race.calibrate`": (partial(race.calibrate, weights), numpy_race),
        "`race.win_probabilities`": (partial(race.win_probabilities, abilities, corr), numpy_race),
        "`race.tilt`": (partial(race.tilt, weights, corr), numpy_race),
        "`race.jacobian` (200 at most)": (
            partial(race.jacobian, abilities[:200], corr),
            Baseline("NumPy race", count_winners),
        ),
        "`race_importance` (10 rows a series)": (partial(race_importance, X, y), corrcoef),
        "`RaceSelector.fit`": (partial(RaceSelector().fit, X, y), corrcoef),
    }


def benchmark_functions() -> None:
    small_seconds, rows = {}, []
    with tempfile.TemporaryDirectory() as directory:
        for label, (call, _) in build_function_calls(1, Path(directory)).items():
            small_seconds[label] = measure_call(call).seconds
        for label, (call, baseline) in build_function_calls(10_000, Path(directory)).items():
            cells = format_cells(
                measure_call(call), measure_call(baseline.call).seconds / baseline.work_fraction
            )
            rows.append([label, format_duration(small_seconds[label]), *cells, baseline.label])
    header = ["Function", "Small", *HEADER, "The baseline"]
    print_table("Each function, on 1 × 48 × 8 and then on 10,000 × 48 × 8", header, rows)


def write_command_inputs(series_count: int, directory: Path) -> list[Path]:
    """Write CSV files of the history, the future, the raw series and the features, and return their paths."""
    history, future = make_pool(series_count, 48, 8)
    series, features = history.iloc[: 48 * 200, :3], history.iloc[:, 2:]
    paths = [directory / f"{series_count}-{stem}.csv" for stem in ("history", "future", "series", "features")]
    for table, path in zip((history, future, series, features), paths, strict=True):
        table.to_csv(path, index=False)
    return paths


def benchmark_commands() -> None:
    import_seconds = measure_python("import pandas, numba").seconds
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        paths = {
            "small": write_command_inputs(1, directory),
            "large": write_command_inputs(10_000, directory),
        }
        rows = [
            [f"`{name}`", *format_cells(measure_command(name), import_seconds)]
            for name in ("--help", "methods")
        ]
        empty_cache_env = {**os.environ, "NUMBA_CACHE_DIR": str(directory / "cache")}
        first_use = measure_command("combine", *paths["small"][:2], repeats=1, env=empty_cache_env)
        rows.append(["`combine`, first use", *format_cells(first_use, import_seconds)])
        for size, (history, future, series, features) in paths.items():
            baseline_seconds = import_seconds
            if size == "large":
                code = "import sys, pandas, numba; pandas.read_csv(sys.argv[1])"
                baseline_seconds = measure_python(code, history).seconds
            for arguments in [
                ("combine", history, future),
                ("compare", history),
                ("forecast", series, "--horizon", 12),
                ("attribute", features, "--target", "y"),
            ]:
                cells = format_cells(measure_command(*arguments), baseline_seconds)
                rows.append([f"`{arguments[0]}`, {size}", *cells])
        quickstart = (
            "run",
            "quickstart",
            "--validation",
            "--data-dir",
            directory,
            "--out",
            directory / "run",
        )
        for store_state in ("empty", "full"):
            cells = format_cells(measure_command(*quickstart, repeats=1), import_seconds)
            rows.append([f"`run quickstart`, {store_state} store", *cells])
    title = "Each command, against importing pandas and Numba and reading the large CSV file"
    print_table(title, ["Command", *HEADER], rows)


def benchmark_streaming() -> None:
    series_per_file, rows = 50_000, []
    with tempfile.TemporaryDirectory() as root:
        directories = [Path(root, "history"), Path(root, "future")]
        for file_index in range(20):
            tables = make_pool(series_per_file, 48, 8, first_id=series_per_file * file_index)
            for directory, table in zip(directories, tables, strict=True):
                directory.mkdir(exist_ok=True)
                table.to_parquet(directory / f"{file_index:02}.parquet")
            if file_index in (1, 19):
                output = Path(root, "combined.parquet")
                seconds, megabytes = measure_command(
                    "combine", *directories, "--level", 80, "-o", output, repeats=1
                )
                series_count = series_per_file * (file_index + 1)
                rows.append([f"{series_count:,}", format_duration(seconds), f"{megabytes:,.0f} MB"])
    title = "`forecomb combine --level 80` on Parquet, 48 periods × 8 models"
    print_table(title, ["Series", "Time", "Peak memory"], rows)


SECTIONS: dict[str, Callable[..., None]] = {
    "shapes": benchmark_shapes,
    "survey": benchmark_survey,
    "methods": benchmark_methods,
    "functions": benchmark_functions,
    "commands": benchmark_commands,
    "streaming": benchmark_streaming,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        name, *section_arguments = section.split("=")
        SECTIONS[name](*section_arguments)
