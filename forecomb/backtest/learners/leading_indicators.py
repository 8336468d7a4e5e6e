"""Tests which past-only covariates lead the series, and by how many periods.

A covariate that only moves with the series, such as a count of visitors, explains the past but predicts
nothing. As in a Granger test, a covariate must therefore beat the series' own lags and the known covariates.
"""

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.backtest.learners.effects import compute_centered_differences
from forecomb.backtest.learners.numerics import Float32s, divide_or_zero

# See the package docstring for the origin of these settings.
_AR_LAGS = (1, 2, 3)
_RIDGE = 1e-3
_MIN_RESIDUAL_VARIANCE = 1e-3  # In squared mean absolute differences. It keeps exact fits comparable.
_MIN_DEGREES_OF_FREEDOM = 4  # A series with fewer gives no evidence.


def estimate_lags(
    targets: Float32s, known: Float32s, past: Float32s, season_lengths: tuple[int, ...], max_lag: int
) -> Ints:
    """Return the lag (n_past,) by which each column of `past` leads `targets`, or 0 if it does not.

    `targets` has shape (n_series, n_periods), and `known` and `past` (n_series, n_periods, n_columns). The
    lag maximizes the mean of `_compute_gains` over the series. That mean must exceed
    `1 + log(n_periods * n_candidates ** 2) / sqrt(n_series)`, a BIC penalty corrected for the search.
    """
    columns = np.concatenate([targets[:, :, None], known, past], axis=2)
    differences = compute_centered_differences(columns, season_lengths).astype(float)
    changes, known_changes, past_changes = np.split(differences, [1, 1 + known.shape[2]], axis=2)
    changes, is_observed = _compute_residuals(changes, known_changes), np.isfinite(np.diff(targets))
    gains = np.array(
        [
            _compute_gains(changes, past_changes, is_observed, lag).mean(axis=0)
            for lag in range(1, max_lag + 1)
        ]
    )
    threshold = 1 + np.log(targets.shape[1] * gains.size**2) / np.sqrt(len(targets))
    return np.where(gains.max(axis=0) > threshold, gains.argmax(axis=0) + 1, 0)


def estimate_persistence(past: Float32s, season_lengths: tuple[int, ...]) -> Floats:
    """Return the AR(1) coefficient (n_past,) in [0, 1] of each column, without its trend and season.

    The differences of an AR(1) process have the lag-1 autocorrelation `(coefficient - 1) / 2`.
    """
    coefficients = np.zeros(past.shape[2])
    for column in range(past.shape[2]):
        changes = compute_centered_differences(past[:, :, column, None], season_lengths)
        autocovariance = (changes[:, 1:] * changes[:, :-1]).sum()
        coefficients[column] = 1 + 2 * divide_or_zero(autocovariance, np.asarray((changes**2).sum()))
    return coefficients.clip(0, 1)


def _compute_gains(changes: Floats, past_changes: Floats, is_observed: Bools, lag: int) -> Floats:
    """Return `n * log(variance without / variance with)` (n_series, n_past) for each column at `lag`.

    The variance with a column is that of an autoregression of `changes` minus the column's effect. The
    variance without it also has the lags of `changes` that a mere copy of the series would add.
    """
    is_usable = (is_observed & _shift(is_observed, lag))[:, :, None]
    row_counts = is_usable.sum(axis=(1, 2))

    def compute_variances(values: Floats, lags: set[int], extra_parameter_count: int) -> Floats:
        design = np.concatenate([_shift(values, own_lag) for own_lag in sorted(lags)], axis=2)
        squares = (_compute_residuals(values * is_usable, design * is_usable) ** 2).sum(axis=(1, 2))
        degrees_of_freedom = np.maximum(row_counts - len(lags) - extra_parameter_count, 1)
        return squares / degrees_of_freedom + _MIN_RESIDUAL_VARIANCE

    baseline_lags = {*_AR_LAGS, *(lag + offset for offset in (0, *_AR_LAGS))}
    baseline_variances = compute_variances(changes, baseline_lags, 0)
    gains = np.zeros((len(changes), past_changes.shape[2]))
    for column in range(past_changes.shape[2]):
        regressor = _shift(past_changes[:, :, column, None], lag)
        remainder = _compute_residuals(changes * is_usable, regressor * is_usable)
        variances = compute_variances(remainder, set(_AR_LAGS), 1)
        gains[:, column] = row_counts * np.log(baseline_variances / variances)
    return gains * (row_counts >= len(baseline_lags) + _MIN_DEGREES_OF_FREEDOM)[:, None]


def _compute_residuals(values: Floats, design: Floats) -> Floats:
    """Regress `values` (n_series, n_periods, 1) on `design` (n_series, n_periods, n_columns) by series."""
    gram = design.mT @ design + _RIDGE * np.eye(design.shape[2])
    return values - design @ np.linalg.solve(gram, design.mT @ values)


def _shift(values: np.ndarray, lag: int) -> np.ndarray:
    """Delay `values` by `lag` periods along axis 1, and pad with zeros."""
    shifted = np.zeros_like(values)
    shifted[:, lag:] = values[:, :-lag]
    return shifted
