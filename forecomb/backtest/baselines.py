"""The local models that statsforecast lacks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.scoring.naive2 import forecast_naive2

# Heuristic settings of `SeasonalProfile`.
_PROFILE_CYCLE_COUNT = 5  # A profile averages this many cycles,
_PROFILE_PERIOD_COUNT = 200  # or the cycles within this many periods if those are more.
_MIN_SINGLE_CYCLE_LENGTH = 48  # From this season length, one cycle has enough harmonics to estimate noise.
_NOISE_WINDOW = 5  # The number of adjacent harmonics over which the noise power is averaged.
_MIN_SEASONAL_FACTOR = 0.1  # A smaller factor is treated as off-season, and values are not divided by it.
_NEGATIVE_SHIFT_RANGES = 10  # A series with negative values is shifted up by this multiple of its range.
_TREND_CYCLE_COUNT = 3  # The trend is fitted to this many cycles, or to two horizons if that is longer.
_SMOOTHING_RATES = (0.01, 0.03, 0.1, 0.2, 0.4, 0.8)  # The candidates for the level's smoothing parameter.


class Naive2:
    """The benchmark of the M4 competition: a naive forecast of the seasonally adjusted series."""

    def __init__(self, season_length: int = 1) -> None:
        self.season_length = season_length

    def forecast(self, y: Floats, h: int) -> dict[str, Floats]:
        return {"mean": forecast_naive2(y, h, self.season_length)}


class SeasonalProfile:
    """A smoothed level and trend, multiplied by the mean profile of each season.

    It needs only one full cycle, supports long seasons such as 365 days, and allows an off-season of zeros.
    """

    def __init__(self, season_length: int | Sequence[int] = 1) -> None:
        self.season_lengths = sorted(np.atleast_1d(season_length).tolist())

    def forecast(self, y: Floats, h: int) -> dict[str, Floats]:
        length = len(y)
        decomposition = decompose_series(y, self.season_lengths, h)
        longest_season = max((season for season in self.season_lengths if season <= length), default=1)
        recent_trend = decomposition.trend[-max(_TREND_CYCLE_COUNT * longest_season, 2 * h) :]
        factors = decomposition.factors * _compute_trend_factors(recent_trend, length, h)
        level = _estimate_level(y + decomposition.shift, factors[:length], longest_season, h)
        return {"mean": level * factors[length:] - decomposition.shift}


class Decomposition(NamedTuple):
    """`y + shift == adjusted * factors[:len(y)]`, except in an off-season."""

    shift: float
    adjusted: Floats
    trend: Floats
    factors: Floats
    """(len(y) + horizon,): the product of the seasonal profiles."""


def decompose_series(y: Floats, season_lengths: Sequence[int], horizon: int) -> Decomposition:
    """Divide `y` by the profile of each season that it covers at least once, in the given order."""
    # Far from zero, ratios approximate differences, which are valid for values of either sign.
    shift = _NEGATIVE_SHIFT_RANGES * np.ptp(y) - y.min() if y.min() < 0 else 0.0
    y, length = y + shift, len(y)
    factors, adjusted, trend = np.ones(length + horizon), y, y
    for season_length in season_lengths:
        if not 1 < season_length <= length:
            continue
        trend = _compute_centered_mean(adjusted, season_length)
        ratios = np.divide(adjusted, trend, out=np.ones(length), where=trend > 0)
        factors *= _estimate_profile(ratios, season_length)[np.arange(-length, horizon) % season_length]
        in_season = factors[:length] > _MIN_SEASONAL_FACTOR
        adjusted = np.divide(y, factors[:length], out=trend.copy(), where=in_season)
    return Decomposition(shift, adjusted, trend, factors)


def _compute_centered_mean(y: Floats, window: int) -> Floats:
    """Compute the centered moving average of `y`, extrapolated linearly to both ends."""
    sums = np.append(0, np.cumsum(y))
    means = (sums[window:] - sums[:-window]) / window
    positions = np.arange(len(y)) - (window - 1) / 2
    slope_span = min(window, len(means) - 1)
    first_slope = (means[slope_span] - means[0]) / window
    last_slope = (means[-1] - means[-1 - slope_span]) / window
    extrapolation = first_slope * np.minimum(positions, 0)
    extrapolation += last_slope * np.maximum(positions - len(means) + 1, 0)
    interpolated = np.interp(positions, np.arange(len(means)), means)
    return np.maximum(interpolated + extrapolation, interpolated / 2)


def _estimate_profile(ratios: Floats, season_length: int) -> Floats:
    """Average the latest cycles, shrinking each harmonic by `max(0, 1 - threshold / power)`."""
    max_cycle_count = max(_PROFILE_CYCLE_COUNT, _PROFILE_PERIOD_COUNT // season_length)
    cycle_count = min(len(ratios) // season_length, max_cycle_count)
    cycles = ratios[-cycle_count * season_length :].reshape(cycle_count, season_length)
    harmonics = np.fft.rfft(cycles)
    mean_harmonics = harmonics.mean(axis=0)
    power = np.abs(mean_harmonics) ** 2
    noise_power = np.zeros(len(power))
    if cycle_count > 1:
        variances = harmonics[:, 1:].var(axis=0, ddof=1) / cycle_count
        padded_variances = np.pad(variances, _NOISE_WINDOW // 2, "symmetric")
        noise_power[1:] = np.convolve(padded_variances, np.full(_NOISE_WINDOW, 1 / _NOISE_WINDOW), "valid")
    elif season_length >= _MIN_SINGLE_CYCLE_LENGTH:
        # The power of white noise is exponentially distributed, so its mean is median / ln 2.
        noise_power[1:] = np.median(power) / np.log(2)
    # The threshold grows with the number of harmonics, as a correction for multiple comparisons.
    threshold = max(1, np.log(len(power)) - 1) * noise_power
    gains = 1 - np.divide(threshold, power, out=np.ones(len(power)), where=power > threshold)
    profile = np.maximum(np.fft.irfft(gains * mean_harmonics, season_length), 0)
    # Smoothing leaks into phases that were zero in every cycle, so reset those to zero.
    is_always_zero = ~cycles.any(axis=0)
    return np.where(is_always_zero & (profile < _MIN_SEASONAL_FACTOR), 0, profile)


def _compute_trend_factors(trend: Floats, length: int, horizon: int) -> Floats:
    """Return relative levels (length + horizon,) on the line fitted to `trend`, its slope shrunk by R²."""
    if len(trend) < 3 or trend.min() == trend.max():
        return np.ones(length + horizon)
    positions = np.arange(len(trend))
    correlation = np.corrcoef(positions, trend / trend.max())[0, 1]
    growth_rate = correlation**3 * np.std(trend / trend.mean()) / positions.std()
    distances = np.arange(length + horizon) - (length - 1 - positions.mean())
    return np.maximum(1 + growth_rate * distances, _MIN_SEASONAL_FACTOR)


def _estimate_level(y: Floats, factors: Floats, season_length: int, horizon: int) -> float:
    """Return smoothed `y` over smoothed `factors`, at the smoothing rate with the lowest in-sample error."""
    from scipy.signal import lfilter

    window = max(_PROFILE_CYCLE_COUNT * season_length, _PROFILE_PERIOD_COUNT)
    y, factors = y[-window:], factors[-window:]
    signals = np.array([y, factors])
    # A fraction of the mean over the last cycle keeps the level defined during an off-season.
    sums = np.cumsum(np.pad(signals, ((0, 0), (season_length, 0)), "mean", stat_length=season_length), axis=1)
    cycle_means = (sums[:, season_length:] - sums[:, :-season_length]) / season_length
    smoothed = [
        lfilter([rate], [1, rate - 1], signals) + _MIN_SEASONAL_FACTOR * cycle_means
        for rate in _SMOOTHING_RATES
    ]
    levels = np.array([values / np.maximum(weights, 1e-12) for values, weights in smoothed])
    errors = np.zeros(len(levels))
    for step in {1, (horizon + 1) // 2, horizon}:
        errors += np.abs(levels[:, :-step] * factors[step:] - y[step:]).sum(axis=1)
    return levels[errors.argmin(), -1]
