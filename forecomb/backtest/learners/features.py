"""Computes the inputs of a learner from a window: summary features and a set of simple forecasts."""

from dataclasses import dataclass

import numpy as np

from forecomb.backtest.learners.numerics import (
    Float32s,
    compute_decay_weights,
    compute_nanmean,
    compute_nanmedian,
    divide_or_zero,
)
from forecomb.backtest.learners.windows import WindowConfig, Windows

# See the package docstring for the origin of these settings. The unnamed offsets and factors in the feature
# formulas below only bring each feature to about unit size.
_MAX_RECENT_DIFFERENCES = 20  # The number of latest differences that are features.
_LAG_FEATURE_COUNT = 10  # The number of geometrically spaced lags that are features.
_MAX_CYCLE_COUNT = 7  # The number of past cycles that the seasonal forecasts aggregate.
_REPEATED_CYCLE_COUNT = 3  # The number of past cycles that are also separate forecasts.
_SEASONAL_NOISE_PENALTY = 1.5  # The multiple of its sampling variance that a seasonal effect must exceed.
_MIN_UNIT = 0.02  # Added to `unit`, so that an exactly seasonal window has a positive one.


@dataclass(frozen=True)
class WindowFeatures:
    """The inputs of a learner, whose target is `(future - baseline) / unit`."""

    baseline: Float32s
    """(n_windows, horizon): the last seasonally adjusted value plus the seasonal effects."""
    unit: Float32s
    """(n_windows, 1): the mean absolute difference of the seasonally adjusted window."""
    features: Float32s
    """(n_windows, n_features), each of about unit size."""
    base_forecasts: Float32s
    """(n_windows, n_base_forecasts, horizon): simple forecasts on the scale of the target."""


def compute_features(windows: Windows, config: WindowConfig) -> WindowFeatures:
    past, horizon, lookback = windows.past, config.horizon, config.lookback
    adjusted, baseline = past, np.zeros((len(past), horizon), np.float32)
    shrinkage_factors, seasonal_forecasts = [], []
    for season_length in config.season_lengths:
        effects, shrinkage = _estimate_seasonal_effects(adjusted, season_length)
        future_effects = effects[:, np.arange(horizon) % season_length]
        seasonal_forecasts.append(future_effects)
        shrinkage_factors.append(shrinkage)
        baseline = baseline + shrinkage[:, None] * future_effects
        adjusted = adjusted - shrinkage[:, None] * effects[:, np.arange(-lookback, 0) % season_length]

    unit = _compute_ewm(np.abs(np.diff(adjusted)), lookback / 3)[:, None] + _MIN_UNIT
    adjusted = adjusted / unit
    forecasts = [forecast / unit for forecast in seasonal_forecasts] + _forecast_trends(adjusted, horizon)
    features = [windows.series_features, np.log(unit), *shrinkage_factors]
    features += _compute_difference_features(adjusted, horizon)
    for season_length in config.season_lengths:
        forecasts += _forecast_cycles(adjusted, season_length, horizon)
        seasonal_naive = _take_same_phase(past, season_length, horizon)[:, -1]
        forecasts.append(np.nan_to_num(seasonal_naive - baseline) / unit)
        features += _compute_seasonal_features(adjusted, season_length)
        features += _compute_seasonal_features(past / unit, season_length)
    if windows.dynamic_covariates.shape[2]:
        forecasts.append(windows.future_effects / unit)
    base_forecasts = np.stack(forecasts, axis=1, dtype=np.float32)
    features.append(np.arcsinh(base_forecasts.mean(axis=2) / horizon**0.5))
    return WindowFeatures(baseline, unit, np.column_stack(features).astype(np.float32), base_forecasts)


def _compute_ewm(values: Float32s, time_constant: float) -> Float32s:
    """Compute the exponentially weighted mean along axis 1, ignoring NaN."""
    return compute_nanmean(values, compute_decay_weights(values.shape[1], time_constant))


def _split_cycles(values: Float32s, season_length: int) -> Float32s:
    """Reshape the last full cycles to (n_windows, n_cycles, season_length)."""
    return values[:, values.shape[1] % season_length :].reshape(len(values), -1, season_length)


def _take_same_phase(past: Float32s, season_length: int, horizon: int) -> Float32s:
    """Return the value at each step's phase in every past cycle, as (n_windows, n_cycles, horizon)."""
    return _split_cycles(past, season_length)[:, :, np.arange(horizon) % season_length]


def _estimate_seasonal_effects(past: Float32s, season_length: int) -> tuple[Float32s, Float32s]:
    """Return the next cycle's effects (n_windows, season_length), ending at 0, and their shrinkage factor."""
    differences = _split_cycles(np.diff(past), season_length)
    time_constant = max(differences.shape[1] / 2, 3)
    phase_means = _compute_ewm(differences, time_constant)
    cycle_count = (differences == differences).sum(axis=(1, 2), dtype=np.float32) / season_length
    noise_variance = _compute_ewm((differences - phase_means[:, None]) ** 2, time_constant).mean(axis=1)
    phase_means -= phase_means.mean(axis=1, keepdims=True)
    signal_variance = (phase_means**2).mean(axis=1)
    penalty = _SEASONAL_NOISE_PENALTY * noise_variance / np.maximum(cycle_count - 1, 0.1)
    shrinkage = np.clip(divide_or_zero(signal_variance - penalty, signal_variance), 0, 1)
    effects = phase_means.cumsum(axis=1) * (cycle_count >= 1)[:, None]
    return effects, shrinkage * np.clip(cycle_count - 1, 0, 1)


def _forecast_trends(adjusted: Float32s, horizon: int) -> list[Float32s]:
    """Return smoothed levels, the median and smoothed drifts, each of shape (n_windows, horizon)."""
    differences, steps = np.diff(adjusted), np.arange(1, horizon + 1, dtype=np.float32)
    forecasts = []
    for time_constant in (1, horizon / 2, 3 * horizon):
        forecasts.append(np.repeat(_compute_ewm(adjusted, time_constant)[:, None], horizon, axis=1))
    forecasts.append(np.repeat(compute_nanmedian(adjusted[:, :, None]), horizon, axis=1))
    for time_constant in (horizon / 2, 3 * horizon):
        forecasts.append(_compute_ewm(differences, time_constant)[:, None] * steps)
    return forecasts


def _forecast_cycles(adjusted: Float32s, season_length: int, horizon: int) -> list[Float32s]:
    """Return forecasts that repeat the changes or the values of past cycles, singly and aggregated."""
    cycle_count = min((adjusted.shape[1] - 1) // season_length, _MAX_CYCLE_COUNT)
    starts = adjusted.shape[1] - 1 - season_length * np.arange(1, cycle_count + 1)
    elapsed_cycles, phases = np.divmod(np.arange(horizon), season_length)
    changes = adjusted[:, starts[:, None] + phases + 1] - adjusted[:, starts, None]
    change_per_cycle = adjusted[:, starts + season_length] - adjusted[:, starts]
    changes += change_per_cycle[:, :, None] * elapsed_cycles.astype(np.float32)
    values = _take_same_phase(adjusted, season_length, horizon)[:, -cycle_count:]
    repeats = [np.nan_to_num(changes[:, age]) for age in range(min(cycle_count, _REPEATED_CYCLE_COUNT))]
    return [*repeats, compute_nanmedian(changes), compute_nanmedian(values), _compute_ewm(values, 2)]


def _compute_difference_features(adjusted: Float32s, horizon: int) -> list[Float32s]:
    """Return recent differences, lagged values, the range, volatility, direction and autocorrelation."""
    differences = np.diff(adjusted)
    count, magnitudes = differences.shape[1], np.abs(differences)
    slow_weights = compute_decay_weights(count, count / 2)
    lags = np.unique(np.geomspace(2, count, _LAG_FEATURE_COUNT).round().astype(int))
    centered = np.arcsinh(differences - compute_nanmean(differences, slow_weights)[:, None])
    variance = compute_nanmean(centered**2, slow_weights)
    features = [
        np.arcsinh(np.nan_to_num(differences[:, -min(_MAX_RECENT_DIFFERENCES, 2 * horizon + 2) :])),
        np.arcsinh(np.nan_to_num(adjusted[:, -1 - lags]) / np.sqrt(lags, dtype=np.float32)),
        np.arcsinh(np.fmax.reduce(adjusted, axis=1)),
        np.arcsinh(np.fmin.reduce(adjusted, axis=1)),
        np.log(np.nan_to_num(np.fmax.reduce(magnitudes, axis=1)) + 1) - 1,
        np.log(variance + 0.01),
        2 * compute_nanmean(np.sign(differences), slow_weights),
        2 * _compute_ewm(np.sign(differences), horizon / 2),
        3 * compute_nanmean(np.sign(magnitudes), slow_weights) - 3,
    ]
    features += [np.log(_compute_ewm(magnitudes, time_constant) + 0.05) for time_constant in (2, horizon)]
    for lag in (1, 2, 3):
        autocovariance = compute_nanmean(centered[:, lag:] * centered[:, :-lag], slow_weights[lag:])
        features.append(2 * autocovariance / (variance + 0.01))
    for lag in (max(horizon // 2, 2), horizon + 2):
        mean_absolute_change = compute_nanmean(np.abs(adjusted[:, lag:] - adjusted[:, :-lag]))
        features.append(np.log(mean_absolute_change / lag**0.5 + 0.1))
    return features


def _compute_seasonal_features(values: Float32s, season_length: int) -> list[Float32s]:
    """Return the size of the seasonal differences: the latest, a recent mean and a long-run mean."""
    seasonal_differences = values[:, season_length:] - values[:, :-season_length]
    double_differences, latest = np.diff(seasonal_differences), seasonal_differences[:, -1]
    features = [np.arcsinh(np.nan_to_num(latest) / 2), np.isnan(latest).astype(np.float32)]
    for time_constant in (season_length / 2, seasonal_differences.shape[1]):
        features.append(np.log(_compute_ewm(np.abs(seasonal_differences), time_constant) + 0.1))
        features.append(2 * np.log(_compute_ewm(np.abs(double_differences), time_constant) + 0.1))
    return features
