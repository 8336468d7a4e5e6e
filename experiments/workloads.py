"""Synthetic tables of forecasts for the speed benchmarks, and the pandas baseline."""

import numpy as np
import pandas as pd

HORIZON = 12


def make_pool(
    series_count: int,
    period_count: int,
    model_count: int,
    *,
    first_id: int = 0,
    text_ids: bool = True,
    missing_fraction: float = 0.0,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a dated history of one-step forecasts, and the forecasts of the next `HORIZON` periods."""
    rng = np.random.default_rng(first_id)
    numbers = np.arange(first_id, first_id + series_count)
    ids = np.array([f"s{number}" for number in numbers], object) if text_ids else numbers
    dates = pd.date_range(
        "2000-01-01", periods=period_count + HORIZON, freq="MS" if period_count < 1000 else "h"
    )

    def make_table(ds: pd.DatetimeIndex) -> pd.DataFrame:
        y, common_error = 100 + rng.standard_normal((2, series_count * len(ds))) * 3
        frame = {"unique_id": np.repeat(ids, len(ds)), "ds": np.tile(ds, series_count), "y": y}
        for model in range(model_count):
            frame[f"m{model}"] = (
                y + (common_error - 100) / 3 + (1 + model / model_count) * rng.standard_normal(len(y))
            )
            if missing_fraction and model:
                frame[f"m{model}"][rng.random(len(y)) < missing_fraction] = np.nan
        return pd.DataFrame(frame)

    return make_table(dates[:period_count]), make_table(dates[period_count:]).drop(columns="y")


def make_overlapping_pool(
    series_count: int, cutoff_count: int, step_count: int, model_count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a history of multi-step forecasts from every period, and the forecasts from the last period."""
    rng = np.random.default_rng(0)
    series_index, cutoff, step = np.indices((series_count, cutoff_count, step_count)).reshape(3, -1)
    y = 100 + rng.normal(size=(series_count, cutoff_count + step_count)).cumsum(axis=1)
    frame = {
        "unique_id": series_index,
        "ds": cutoff + step + 1,
        "cutoff": cutoff,
        "y": y[series_index, cutoff + step + 1],
    }
    for model in range(model_count):
        frame[f"m{model}"] = y[series_index, cutoff] + (1 + model / model_count) * rng.standard_normal(
            len(step)
        )
    table = pd.DataFrame(frame)
    return table[table["ds"] < cutoff_count], table[cutoff == cutoff_count - 1].drop(columns=["y", "cutoff"])


def make_survey_pool(
    series_count: int = 5,
    origin_count: int = 222,
    step_count: int = 5,
    model_count: int = 351,
    tenure: int = 25,
) -> pd.DataFrame:
    """Return multi-step forecasts of models that are each active for `tenure` origins, with 10% missing."""
    rng = np.random.default_rng(0)
    series_index, cutoff, step = np.indices((series_count, origin_count, step_count)).reshape(3, -1)
    y = rng.normal(size=(series_count, origin_count + step_count + 1)).cumsum(axis=1)
    origins_since_entry = np.arange(origin_count) - np.linspace(-tenure, origin_count, model_count)[:, None]
    is_present = (
        (origins_since_entry >= 0)
        & (origins_since_entry < tenure)
        & (rng.random(origins_since_entry.shape) < 0.9)
    )
    forecasts = np.where(
        is_present[:, cutoff], y[series_index, cutoff] + rng.normal(size=(model_count, len(step))), np.nan
    )
    keys = {
        "unique_id": series_index,
        "ds": cutoff + step + 1,
        "cutoff": cutoff,
        "y": y[series_index, cutoff + step + 1],
    }
    return pd.DataFrame({**keys, **{f"m{model}": values for model, values in enumerate(forecasts)}})


def combine_by_inverse_mae(history: pd.DataFrame, future: pd.DataFrame) -> pd.DataFrame:
    """Combine with inverse-MAE weights per series, renormalized over the forecasts that are present."""
    models = [name for name in future if name not in ("unique_id", "ds")]
    errors = history[models].sub(history["y"], axis=0).abs()
    weights = (1 / errors.groupby(history["unique_id"]).mean()).loc[future["unique_id"]].to_numpy()
    forecasts = future[models].to_numpy()
    if np.isnan(forecasts).any():
        weights, forecasts = np.where(np.isnan(forecasts), 0, weights), np.nan_to_num(forecasts)
    return future[["unique_id", "ds"]].assign(
        combined=(weights * forecasts).sum(axis=1) / weights.sum(axis=1)
    )
