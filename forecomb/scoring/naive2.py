"""Naive2, the benchmark of the M4 competition, with its seasonality test and seasonal indices.

The definitions are those of the organizers' R code, which produced the published scores.
"""

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.data.series import Series
from forecomb.jit import FASTMATH_FLAGS, kernel

# The constants of the organizers' seasonality test.
# The critical value of a two-sided test at the 90% level.
_CRITICAL_Z = 1.645
# A series with fewer complete seasons is not seasonal.
_MIN_SEASON_COUNT = 3


def naive2(series: Series, horizon: int) -> Floats:
    """Forecast with the M4 competition's Naive2: f(n + h) = y(n) · s(n + h) / s(n), for seasonal indices s.

    Parameters
    ----------
    series : Series
        The training series. The season length is the first of `series.seasons`.
    horizon : int
        The number of steps to forecast.

    Returns
    -------
    array of shape (n_series, horizon)
        A non-seasonal series repeats its last value, and an empty series gives NaN.
    """
    nonempty = np.flatnonzero(series.lengths)
    # No series is seasonal with a longer season, whose indices would only take memory.
    season_length = series.seasons[0] if series.seasons[0] <= series.lengths.max(initial=0) else 1
    indices = compute_index_matrix(series.y, series.offsets, season_length)[nonempty]
    last_values = series.y[series.offsets[nonempty + 1] - 1]
    forecasts = np.full((len(series), horizon), np.nan)
    forecasts[nonempty] = _extrapolate(last_values, series.lengths[nonempty], indices, horizon)
    return forecasts


def forecast_naive2(y: Floats, horizon: int, season_length: int) -> Floats:
    """Forecast the single series `y` with `naive2`. The result has shape (horizon,)."""
    return _extrapolate(
        y[-1:], np.array([len(y)]), compute_seasonal_indices(y, season_length)[None], horizon
    )[0]


def _extrapolate(last_values: Floats, lengths: Ints, indices: Floats, horizon: int) -> Floats:
    # Column 0 is the last observed period, and the other columns are the forecast periods.
    seasons = (lengths[:, None] + np.arange(-1, horizon)) % indices.shape[1]
    factors = np.take_along_axis(indices, seasons, axis=1)
    return last_values[:, None] / factors[:, :1] * factors[:, 1:]


def compute_index_matrix(values: Floats, offsets: Ints, season_length: int) -> Floats:
    """Compute multiplicative seasonal indices (n_series, season_length) of the segments of `values`.

    Value t of a series, counted from 0, has index `t % season_length`. All indices are 1 for a series that
    fails `is_seasonal`, or whose indices are not all positive because it touches or crosses 0.
    """
    indices = np.ones((len(offsets) - 1, season_length))
    if season_length > 1:
        _fill_indices(np.require(values, np.float64, ["C", "W"]), np.array(offsets), season_length, indices)
    return indices


def compute_seasonal_indices(y: Floats, season_length: int) -> Floats:
    """Compute the seasonal indices (season_length,) of the single series `y`, as `compute_index_matrix`."""
    return compute_index_matrix(y, np.array([0, len(y)]), season_length)[0]


def is_seasonal(y: Floats, season_length: int) -> bool:
    """Return whether n ≥ 3m and |r_m| > 1.645·√((1 + 2·Σ_{k<m} r_k²)/n), for the autocorrelations r."""
    return season_length > 1 and _is_seasonal(np.array(y, np.float64), season_length)


@kernel(fastmath=FASTMATH_FLAGS)
def _is_seasonal(y: Floats, season_length: int) -> bool:
    length = len(y)
    if length < _MIN_SEASON_COUNT * season_length:
        return False
    mean = 0.0
    for t in range(length):
        mean += y[t]
    mean /= length
    variance = squared_autocorrelation_sum = autocorrelation = 0.0
    for lag in range(season_length + 1):
        covariance = 0.0
        shifted = y[lag:]
        for t in range(length - lag):
            covariance += (y[t] - mean) * (shifted[t] - mean)
        if lag == 0:
            variance = covariance
        else:
            squared_autocorrelation_sum += autocorrelation * autocorrelation
            autocorrelation = covariance / variance
    return abs(autocorrelation) > _CRITICAL_Z * np.sqrt((1 + 2 * squared_autocorrelation_sum) / length)


@kernel
def _fill_indices(values: Floats, offsets: Ints, season_length: int, indices: Floats) -> None:
    """Fill `indices` with each season's mean ratio to a centered moving average, normalized to mean 1."""
    half_window = season_length // 2
    for i in range(len(offsets) - 1):
        y = values[offsets[i] : offsets[i + 1]]
        if not _is_seasonal(y, season_length):
            continue
        index_sum, is_valid = 0.0, True
        for season in range(season_length):
            ratio_sum, ratio_count = 0.0, 0
            start = season if season >= half_window else season + season_length
            for t in range(start, len(y) - half_window, season_length):
                # With an even season length, both ends of the window have weight 1/2.
                window_sum = (
                    -0.5 * (y[t - half_window] + y[t + half_window]) if season_length % 2 == 0 else 0.0
                )
                for k in range(t - half_window, t + half_window + 1):
                    window_sum += y[k]
                ratio_sum += y[t] * season_length / window_sum
                ratio_count += 1
            indices[i, season] = ratio_sum / ratio_count
            index_sum += indices[i, season]
            is_valid = is_valid and 0 < indices[i, season] < np.inf
        for season in range(season_length):
            indices[i, season] = indices[i, season] * season_length / index_sum if is_valid else 1.0
