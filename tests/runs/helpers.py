"""Small data sets and configs, written to a test's temporary directory."""

import numpy as np
import pandas as pd

import forecomb
from forecomb.tables import datasets

MODELS = '["Naive", "RandomWalkWithDrift", "WindowAverage"]'
HORIZONS = {"Yearly": 6, "Quarterly": 8, "Monthly": 18, "Weekly": 13, "Daily": 14, "Hourly": 48}
SERIES_COUNTS = {"Yearly": 12, "Quarterly": 6, "Monthly": 9, "Weekly": 3, "Daily": 5, "Hourly": 4}


def make_random_walks(series_count=8, period_count=30, seed=0):
    y = 100 + np.random.default_rng(seed).normal(0.5, 2, (series_count, period_count)).cumsum(axis=1)
    return pd.DataFrame(
        {
            "unique_id": np.repeat([f"s{index:02}" for index in range(series_count)], period_count),
            "ds": np.tile(np.arange(1, period_count + 1), series_count),
            "y": y.ravel(),
        }
    )


def write_file_config(directory, frame=None, *, models=MODELS, extra_toml=""):
    """Write `frame` to sales.csv, and return the path of a config for it."""
    directory.mkdir(exist_ok=True)
    (make_random_walks() if frame is None else frame).to_csv(directory / "sales.csv", index=False)
    path = directory / "custom.toml"
    path.write_text(f'file = "sales.csv"\nhorizon = 3\nmodels = {models}\n{extra_toml}', "utf-8")
    return path


def run_config(directory, config, **options):
    defaults = {"data_dir": directory / "data", "out": directory / "out", "progress": False}
    return forecomb.run(config, **defaults | options)


def run_file_config(directory, frame=None, *, models=MODELS, extra_toml="", **options):
    config = write_file_config(directory, frame, models=models, extra_toml=extra_toml)
    return run_config(directory, config, **options)


def write_fake_m4(directory, monkeypatch):
    """Write six small groups and register them as complete. Return each group's (train, test) values."""
    dataset_directory = directory / "data" / "m4" / "datasets"
    dataset_directory.mkdir(parents=True)
    rng, values_by_group = np.random.default_rng(0), {}
    for group, horizon in HORIZONS.items():
        series_count = SERIES_COUNTS[group]
        y = 500 + rng.normal(0.5, rng.uniform(1, 8), (series_count, 4 * horizon)).cumsum(axis=1)
        values_by_group[group] = y[:, :-horizon], y[:, -horizon:]
        for split, values in zip(("train", "test"), values_by_group[group], strict=True):
            table = pd.DataFrame(values, columns=[f"V{column + 2}" for column in range(values.shape[1])])
            table.insert(0, "V1", [f"{group[0]}{number + 1}" for number in range(series_count)])
            table.to_csv(dataset_directory / f"{group}-{split}.csv", index=False)
        spec = datasets._GroupSpec(series_count, horizon, (1,))
        monkeypatch.setitem(datasets._GROUP_SPECS["m4"], group, spec)
    return values_by_group


def write_m4_config(directory, extra_toml=""):
    path = directory / "six.toml"
    path.write_text(f'dataset = "m4"\norigins = 2\nmodels = {MODELS}\n{extra_toml}')
    return path


def read_files(directory):
    """Return the content of every file under `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
