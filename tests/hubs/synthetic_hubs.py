"""Build small hubs with a `tasks.json`, submissions of every output type, and both target data sets."""

import json
from statistics import NormalDist

import numpy as np
import pandas as pd

WEEKS = pd.date_range("2024-01-06", periods=14, freq="7D").strftime("%Y-%m-%d").tolist()
ROUND_IDS = WEEKS[2:10]
LATEST_ROUND = ROUND_IDS[-1]
LOCATIONS = ["01", "US"]
LEVELS = [0.1, 0.5, 0.9]
THRESHOLDS = [90, 110, 130]
CATEGORIES = ["low", "moderate", "high"]
BIASES = {"team-best": 3.0, "team-high": 12.0, "team-higher": 30.0}
SAMPLE_COUNT = 12
STANDARD_DEVIATION = 8
TASK_IDS = ["reference_date", "target", "horizon", "location", "target_end_date"]
COLUMNS = [*TASK_IDS, "output_type", "output_type_id", "value"]


def get_observation(location, week):
    return 100.0 + 10 * LOCATIONS.index(location) + 7 * WEEKS.index(week) % 11


def get_category(observation):
    return CATEGORIES[np.searchsorted([105, 115], observation)]


def make_output(output_type, center, location, levels):
    """Return {output_type_id: value} for a normal distribution around `center`."""
    distribution = NormalDist(center, STANDARD_DEVIATION)
    match output_type:
        case "mean" | "median":
            return {None: center}
        case "quantile":
            return {level: distribution.inv_cdf(np.clip(level, 1e-4, 1 - 1e-4)) for level in levels}
        case "cdf":
            return {threshold: distribution.cdf(threshold) for threshold in THRESHOLDS}
        case "pmf":
            return dict(zip(CATEGORIES, np.diff([0, *map(distribution.cdf, (105, 115)), 1]), strict=True))
    quantiles = distribution.quantiles(SAMPLE_COUNT + 1)
    return {f"{location}_{index}": value for index, value in enumerate(quantiles)}


def make_forecasts(output_types=("quantile",), *, horizons=(0, 1), levels=LEVELS):
    """Return the rows of all models. A pmf has the target 'category', and the other types 'admissions'."""
    rows = [
        (
            model,
            round_id,
            "category" if output_type == "pmf" else "admissions",
            horizon,
            location,
            week,
            output_type,
            *item,
        )
        for model, bias in BIASES.items()
        for round_id in ROUND_IDS
        for location in LOCATIONS
        for horizon in horizons
        for week in [WEEKS[WEEKS.index(round_id) + horizon]]
        for output_type in output_types
        for item in make_output(output_type, get_observation(location, week) + bias, location, levels).items()
    ]
    return pd.DataFrame(rows, columns=["model_id", *COLUMNS])


def make_time_series(last_week=ROUND_IDS[-2]):
    rows = [
        ("admissions", location, week, get_observation(location, week))
        for location in LOCATIONS
        for week in WEEKS[: WEEKS.index(last_week) + 1]
    ]
    return pd.DataFrame(rows, columns=["target", "location", "target_end_date", "observation"])


def make_oracle_output(last_week=ROUND_IDS[-2]):
    series = make_time_series(last_week).rename(columns={"observation": "oracle_value"})
    indicators = [
        series.assign(
            target="category",
            output_type="pmf",
            output_type_id=category,
            oracle_value=(series["oracle_value"].map(get_category) == category).astype(float),
        )
        for category in CATEGORIES
    ]
    return pd.concat([series.assign(output_type="quantile"), series.assign(output_type="mean"), *indicators])


def make_tasks_config(output_types=("quantile",), *, horizons=(0, 1), levels=LEVELS):
    ids = {"mean": None, "median": None, "quantile": levels, "cdf": THRESHOLDS, "pmf": CATEGORIES}

    def describe_output_type(name):
        value = {"type": "double", "minimum": 0} | ({"maximum": 1} if name in ("cdf", "pmf") else {})
        if name != "sample":
            return {"output_type_id": {"required": ids[name]}, "is_required": True, "value": value}
        parameters = {
            "type": "character",
            "max_length": 6,
            "min_samples_per_task": SAMPLE_COUNT,
            "max_samples_per_task": SAMPLE_COUNT,
            "compound_taskid_set": ["reference_date", "target", "location"],
        }
        return {"output_type_id_params": parameters, "is_required": False, "value": value}

    def describe_model_task(target, names):
        values = dict(zip(TASK_IDS, [WEEKS, [target], list(horizons), LOCATIONS, WEEKS], strict=True))
        metadata = {"target_keys": {"target": target}, "time_unit": "week", "is_step_ahead": True}
        return {
            "task_ids": {name: {"required": None, "optional": labels} for name, labels in values.items()},
            "output_type": {name: describe_output_type(name) for name in names},
            "target_metadata": [
                metadata | {"target_type": "ordinal" if target == "category" else "continuous"}
            ],
        }

    names_by_target = {
        "admissions": [name for name in output_types if name != "pmf"],
        "category": [name for name in output_types if name == "pmf"],
    }
    model_tasks = [describe_model_task(target, names) for target, names in names_by_target.items() if names]
    return {
        "rounds": [
            {"round_id_from_variable": True, "round_id": "reference_date", "model_tasks": model_tasks}
        ],
        "derived_task_ids": ["target_end_date"],
    }


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".json":
            path.write_text(json.dumps(content))
        case ".yml" | ".yaml":
            path.write_text(content)
        case ".csv":
            content.to_csv(path, index=False, na_rep="NA")
        case ".arrow":
            content.reset_index(drop=True).to_feather(path)
        case _:
            content.to_parquet(path)


def write_hub(directory, forecasts=None, config=None, target_data=None, *, round_column="reference_date"):
    """Write a hub. `target_data` maps paths in its `target-data` directory to tables."""
    forecasts = make_forecasts() if forecasts is None else forecasts
    for (model, round_id), rows in forecasts.groupby(["model_id", round_column]):
        write_file(get_submission_path(directory, model, round_id), rows.drop(columns="model_id"))
    write_file(directory / "hub-config/tasks.json", config or make_tasks_config())
    if target_data is None:
        target_data = {"time-series.csv": make_time_series(), "oracle-output.csv": make_oracle_output()}
    for name, table in target_data.items():
        write_file(directory / "target-data" / name, table)
    return directory


def get_submission_path(directory, model, round_id=LATEST_ROUND):
    return directory / "model-output" / model / f"{round_id}-{model}.csv"


def read_submission(path):
    return pd.read_csv(path, dtype={"location": str})
