"""An autoregression per series, shrunk towards a pooled autoregression."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.backtest.learners.base import Learner, WindowPredictor
from forecomb.backtest.learners.numerics import Float32s, compute_decay_weights, divide_or_zero
from forecomb.backtest.learners.windows import WindowExtractor, Windows
from forecomb.checks import check_number

# See the package docstring for the origin of these settings.
_MIN_ROW_COUNT = 72  # A series' regression uses the longest of this many periods,
_ROW_COUNT_HORIZONS = 12  # this many horizons
_ROW_COUNT_CYCLES = 8  # and this many cycles of the longest season,
_MAX_ROW_COUNT = 500  # up to this many periods.
_MAX_NESTED_CYCLE_COUNT = 7  # The most cycles of a season within the next longer one that get lags.
_LONG_SEASON_LENGTH = 100  # From this length, the longest season gets lags for one cycle instead of two.
_IRLS_ITERATION_COUNT = 3  # Iterations of reweighted least squares.
_NEWEST_ROW_WEIGHT = 1.6
_ROW_WEIGHT_DECAY = 1.5  # The oldest row has about exp(-this) times the weight of the newest.
_PRIOR_RESIDUAL = 0.3  # A pseudo-observation in the estimate of the residual scale.
_MIN_RESIDUAL_SCALE = 0.01
_MAX_RANGE_GROWTH = 2  # Per step, a forecast may exceed the past range by this * range / n_values.


class _WindowFit(NamedTuple):
    coefficients: Floats
    """(n_windows, n_lags, 1)."""
    gram: Floats
    """(n_windows, n_lags, n_lags): XᵀWX."""
    moments: Floats
    """(n_windows, n_lags, 1): XᵀWy."""


@dataclass(frozen=True, kw_only=True)
class ShrunkAR(Learner):
    """A least absolute deviations regression of each difference on short and seasonal lags.

    `shrinkage` is the precision of the prior on a series' coefficients. Its mean is the pooled estimate.
    """

    logs: bool = True
    shrinkage: float = 60.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("shrinkage", self.shrinkage, 0, exclusive_low=True)

    def compute_lookback(self, horizon: int, season_lengths: tuple[int, ...], max_length: int) -> int:
        longest_season = max(season_lengths, default=0)
        row_count = max(_MIN_ROW_COUNT, _ROW_COUNT_HORIZONS * horizon, _ROW_COUNT_CYCLES * longest_season)
        max_lag = int(_select_lags(season_lengths)[-1])
        return min(row_count, _MAX_ROW_COUNT, max_length + horizon + 1) + max_lag

    def fit(self, extractor: WindowExtractor, rng: np.random.Generator) -> WindowPredictor:
        lags, horizon = _select_lags(extractor.config.season_lengths), extractor.config.horizon
        pooled_gram, pooled_moments = np.eye(len(lags)), np.zeros((len(lags), 1))
        for _, windows in extractor.iterate_batches(*extractor.get_final_origins()):
            fit = _fit_windows(windows.past, lags, np.zeros((len(lags), 1)), self.shrinkage)
            # Weight each series by its length, independently of its residual scale.
            lengths = np.isfinite(windows.past).sum(axis=1)
            series_weights = divide_or_zero(lengths, np.trace(fit.gram, axis1=1, axis2=2))
            pooled_gram += np.tensordot(series_weights, fit.gram, 1)
            pooled_moments += np.tensordot(series_weights, fit.moments, 1)
        prior_mean = np.linalg.solve(pooled_gram, pooled_moments).astype(float)

        def predict_windows(windows: Windows) -> Floats:
            coefficients = _fit_windows(windows.past, lags, prior_mean, self.shrinkage).coefficients
            return _forecast_recursively(windows.past, lags, coefficients, horizon)

        return predict_windows


def _select_lags(season_lengths: tuple[int, ...]) -> Ints:
    """Return lags 1 to 3, the lags around each season length, and those at multiples of it."""
    lags = {1, 2, 3}
    for length, next_length in zip_longest(season_lengths, season_lengths[1:]):
        lags |= {length - 1, length, length + 1, length + 2}
        if next_length:
            cycle_count = min(next_length // length, _MAX_NESTED_CYCLE_COUNT)
        else:
            cycle_count = 2 if length < _LONG_SEASON_LENGTH else 1
        lags |= {cycle * length + offset for cycle in range(2, cycle_count + 1) for offset in (0, 1)}
    return np.array(sorted(lags))


def _build_design(values: Floats, positions: Ints, lags: Ints) -> Floats:
    """Return `y[t - lag] - y[t - 1]` as (n_windows, n_positions, n_lags), with an intercept for lag 1."""
    design = values[:, positions[:, None] - lags] - values[:, positions - 1, None]
    design[np.isnan(design)] = 0
    design[:, :, 0] = 1
    return design


def _fit_windows(past: Float32s, lags: Ints, prior_mean: Floats, shrinkage: float) -> _WindowFit:
    """Fit each window by iteratively reweighted least squares, with a Gaussian prior on the coefficients."""
    values = past.astype(float)
    design = _build_design(values, np.arange(lags[-1], values.shape[1]), lags)
    targets = np.diff(values)[:, lags[-1] - 1 :, None]
    row_count = targets.shape[1]
    decay_weights = compute_decay_weights(row_count, row_count / _ROW_WEIGHT_DECAY)
    row_weights = _NEWEST_ROW_WEIGHT * decay_weights[:, None] * np.isfinite(targets)
    targets = np.nan_to_num(targets)
    absolute_residuals, penalty = np.abs(targets), shrinkage * np.eye(len(lags))
    for _ in range(_IRLS_ITERATION_COUNT):
        # The pseudo-observation keeps a short series that fits exactly from overriding the prior.
        residual_sum = (absolute_residuals * row_weights).sum(axis=1) + _PRIOR_RESIDUAL
        scale = (_MIN_RESIDUAL_SCALE + residual_sum / (row_weights.sum(axis=1) + 1))[:, None]
        weighted_design = (design * (2 * row_weights / (absolute_residuals + scale) / scale)).mT
        gram, moments = weighted_design @ design, weighted_design @ targets
        coefficients = np.linalg.solve(gram + penalty, moments + penalty @ prior_mean)
        absolute_residuals = np.abs(targets - design @ coefficients)
    return _WindowFit(coefficients, gram, moments)


def _forecast_recursively(past: Float32s, lags: Ints, coefficients: Floats, horizon: int) -> Floats:
    """Iterate the autoregression. It may be explosive, so clip it to a linearly widening range."""
    minima, maxima = np.nanmin(past, axis=1), np.nanmax(past, axis=1)
    margin_per_step = _MAX_RANGE_GROWTH * (maxima - minima) / (np.isfinite(past).sum(axis=1) - 1)
    values = np.hstack([past, np.zeros((len(past), horizon))])
    for step, position in enumerate(range(past.shape[1], values.shape[1]), start=1):
        difference = (_build_design(values, np.array([position]), lags) @ coefficients)[:, 0, 0]
        margin = margin_per_step * step
        values[:, position] = np.clip(values[:, position - 1] + difference, minima - margin, maxima + margin)
    return values[:, -horizon:]
