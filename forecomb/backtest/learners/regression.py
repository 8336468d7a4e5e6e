"""A pooled regression of all series on their covariates, by gradient-boosted trees."""

from dataclasses import dataclass

import numpy as np

from forecomb.backtest.learners.base import Learner, WindowPredictor
from forecomb.backtest.learners.numerics import (
    Float32s,
    compute_decay_weights,
    compute_nanmean,
    divide_or_zero,
    quantize_values,
)
from forecomb.backtest.learners.trees import train_booster
from forecomb.backtest.learners.windows import WindowExtractor, Windows
from forecomb.checks import check_count

# See the package docstring for the origin of these settings.
_MIN_LOOKBACK = 24
_MAX_HISTORY_LENGTH = 1500  # The number of latest values per series that are used.
_MIN_ROW_COUNT = 10  # With fewer training rows, there is no forecast.
_ROUND_COUNT = 100
_LEARNING_RATE = 0.15
_TARGET_LEAF_COUNT = 100  # A leaf holds at least n_rows / this rows,
_LEAF_SIZE_RANGE = (3, 20)  # clipped to this range.
_LEVEL_DECAY_HORIZONS = 4  # The level's time constant is this many horizons,
_MIN_LEVEL_DECAY_PERIODS = 12  # and at least this many periods.
_LEVEL_WINDOW_TIME_CONSTANTS = 3  # The level averages over this many time constants.


@dataclass(frozen=True, kw_only=True)
class PooledRegression(Learner):
    """A smoothed level per series, plus one LightGBM model of the covariates' relative effect on any series.

    It has no trend, and suits sales driven by prices and promotions. It is fitted to about `max_rows` values.
    """

    logs: bool = True
    max_rows: int = 200_000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_rows", self.max_rows)

    def compute_lookback(self, horizon: int, season_lengths: tuple[int, ...], max_length: int) -> int:
        return 1 + max(_MIN_LOOKBACK, min(max_length, _MAX_HISTORY_LENGTH) + horizon)

    def fit(self, extractor: WindowExtractor, rng: np.random.Generator) -> WindowPredictor | None:
        lookback, horizon = extractor.config.lookback, extractor.config.horizon
        indices, lengths = extractor.get_final_origins()
        if not len(indices):
            return None
        sampling_rate = self.max_rows / np.minimum(lengths, lookback).sum()
        batches = []
        for _, windows in extractor.iterate_batches(indices, lengths):
            values, unit = _compute_values_and_unit(windows)
            is_sampled = np.isfinite(values) & (rng.random(values.shape) < sampling_rate)
            deviations = divide_or_zero(values - compute_nanmean(values)[:, None], unit)
            batches.append((_stack_covariates(windows)[:, :lookback][is_sampled], deviations[is_sampled]))
        rows, targets = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
        if len(rows) < _MIN_ROW_COUNT:
            return None
        min_leaf_size = int(np.clip(len(rows) // _TARGET_LEAF_COUNT, *_LEAF_SIZE_RANGE))
        parameters = {"objective": "l1", "learning_rate": _LEARNING_RATE, "min_data_in_leaf": min_leaf_size}
        predict_rows = train_booster(rows, targets, round_count=_ROUND_COUNT, parameters=parameters, rng=rng)

        time_constant = max(_LEVEL_DECAY_HORIZONS * horizon, _MIN_LEVEL_DECAY_PERIODS)
        level_window = min(_LEVEL_WINDOW_TIME_CONSTANTS * time_constant, lookback)
        level_weights = compute_decay_weights(level_window, time_constant)

        def predict_windows(windows: Windows) -> Float32s:
            values, unit = _compute_values_and_unit(windows)
            features = _stack_covariates(windows)[:, -level_window - horizon :]
            effects = unit * predict_rows(features.reshape(-1, features.shape[2])).reshape(features.shape[:2])
            level = compute_nanmean(values[:, -level_window:] - effects[:, :level_window], level_weights)
            return level[:, None] + effects[:, level_window:] - windows.future_effects

        return predict_windows


def _compute_values_and_unit(windows: Windows) -> tuple[Float32s, Float32s]:
    """Return the past values including the covariates' effects, and the size of a 100% change in them."""
    values = windows.observed + windows.effects[:, : windows.past.shape[1]]
    mean_level = compute_nanmean(np.abs(divide_or_zero(windows.last_value, windows.scale)[:, None] + values))
    unit = np.where(windows.is_log, divide_or_zero(np.ones(len(values)), windows.scale), mean_level)
    return values, quantize_values(unit)[:, None]


def _stack_covariates(windows: Windows) -> Float32s:
    """Return the dynamic and the static covariates as (n_windows, lookback + horizon, n_features)."""
    dynamic = windows.dynamic_covariates
    # Add a column of zeros, because LightGBM needs at least one feature.
    static = np.pad(windows.static_covariates, ((0, 0), (0, 1)))[:, None]
    return np.concatenate([dynamic, static.repeat(dynamic.shape[1], axis=1)], axis=2)
