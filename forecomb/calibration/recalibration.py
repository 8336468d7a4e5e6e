"""Shift and scale pooled quantiles where their out-of-sample coverage is significantly off.

A recalibrated quantile is `median + shift * iqr + bias_slope * series_bias + scale * (quantile - median)`.
Standard errors are clustered by round, because the actuals of a round are correlated and the turn of an
epidemic can make a well-calibrated forecast miss for weeks.
"""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.calibration.rounds import Rounds
from forecomb.calibration.scale_model import MAX_STANDARDIZED_RESIDUAL, divide_or_zero
from forecomb.distributions.levels import interpolate_quantiles

# Chosen on the FluSight 2023-25 and US COVID-19 2024-26 hubs.
# An adjustment grows linearly from none to full between these z-scores.
_MIN_Z_SCORE = 2.5
_FULL_Z_SCORE = 4.0
# The sign of a residual persists longer than its magnitude, so tests of bias inflate the variance by this.
_BIAS_VARIANCE_INFLATION = 3
_MAX_BIAS_SLOPE = 1.5
# Residuals are clipped to this many interquartile ranges.
_MAX_RESIDUAL_IN_IQRS = 10.0


@dataclass(frozen=True)
class _RunningEstimator:
    """Estimate running tables over `rounds`, whose residuals are correlated for `horizon` rounds."""

    rounds: Rounds
    horizon: int

    def estimate_ratio(
        self, numerators: Floats | Bools, denominators: Floats | Bools
    ) -> tuple[Floats, Floats]:
        """Return the running ratio of the decayed sums of two (n_rows,) arrays, and its variance."""
        numerator, denominator = self.rounds.sum_by_round(np.column_stack([numerators, denominators])).T
        denominator_sum = self.rounds.accumulate(denominator)
        ratio = divide_or_zero(self.rounds.accumulate(numerator), denominator_sum)
        products = np.column_stack([numerator**2, numerator * denominator, denominator**2])
        numerator_squares, cross_products, denominator_squares = self.rounds.accumulate(
            products, decay_power=2
        ).T
        residual_squares = numerator_squares - 2 * ratio * cross_products + ratio**2 * denominator_squares
        clustered_variance = divide_or_zero(residual_squares, denominator_sum**2).clip(0)
        # A few rounds can agree by chance, so the standard error is at least 1 / (4 * effective rounds).
        inverse_round_count = divide_or_zero(denominator_squares, denominator_sum**2)
        variance_floor = np.where(denominator_sum > 0, inverse_round_count**2 / 16, np.inf)
        return ratio, self.horizon * (clustered_variance + variance_floor)

    def estimate_quantile(
        self, scores: Floats, level: float, default: float, variance_inflation: int = 1
    ) -> Floats:
        """Return the running `level` quantile of `scores` (n_rows,), shrunk towards `default`."""
        is_valid = np.abs(scores) < MAX_STANDARDIZED_RESIDUAL
        fraction_below, variance = self.estimate_ratio(is_valid & (scores < default), is_valid)
        fraction_at_or_below, _ = self.estimate_ratio(is_valid & (scores <= default), is_valid)
        default_level = np.clip(level, fraction_below, fraction_at_or_below)
        shrinkage = _compute_shrinkage_factor(np.abs(default_level - level), variance_inflation * variance)
        target_levels = default_level + shrinkage * (level - default_level)
        estimates = np.full(len(default_level), default)
        if shrinkage.any():
            order = np.flatnonzero(is_valid)[np.argsort(scores[is_valid])]
            arrival_round, log_decay = self.rounds.arrival_round[order], np.cumsum(np.log(self.rounds.decay))
            for entry in np.flatnonzero(shrinkage):
                round_weights = np.zeros(len(log_decay))
                round_weights[:entry] = np.exp(log_decay[entry - 1] - log_decay[:entry])
                cumulative = np.cumsum(round_weights[arrival_round])
                estimates[entry] = scores[
                    order[np.searchsorted(cumulative, target_levels[entry] * cumulative[-1])]
                ]
        return estimates


@dataclass(frozen=True)
class Recalibrator:
    levels: tuple[float, ...]
    estimator: _RunningEstimator
    shift: Floats
    shared_bias: Floats
    bias_slope: Floats
    """Running tables. `shift` and `shared_bias` are in interquartile ranges."""
    quantile_offsets: Floats
    """Shape (n_levels, n_rows): the out-of-sample quantiles minus their median."""
    residuals: Floats
    """Shape (n_rows,): the actuals minus the shifted medians."""

    def predict(
        self, quantiles: Floats, series_bias: Floats, entries: Ints, levels: tuple[float, ...]
    ) -> Floats:
        """Recalibrate `quantiles` with each row's table entry, and interpolate them to `levels`."""
        median, iqr = _compute_median_and_iqr(quantiles, self.levels)
        offsets = interpolate_quantiles(quantiles, self.levels, levels) - median
        past_offsets = interpolate_quantiles(self.quantile_offsets, self.levels, levels)
        for level, offset, past_offset in zip(levels, offsets, past_offsets, strict=True):
            # Each tail is scaled by the residuals on its side of the median.
            ratios = divide_or_zero(np.abs(self.residuals), np.abs(past_offset))
            scores = np.where(self.residuals * past_offset > 0, ratios, np.nan)
            offset *= self.estimator.estimate_quantile(scores, abs(2 * level - 1), default=1.0)[entries]
        specific_bias = series_bias - self.shared_bias[entries] * iqr
        return median + self.bias_slope[entries] * specific_bias + self.shift[entries] * iqr + offsets


def fit_recalibrator(
    quantiles: Floats, levels: tuple[float, ...], y: Floats, series_bias: Floats, rounds: Rounds, horizon: int
) -> Recalibrator:
    """Fit to out-of-sample `quantiles` (n_levels, n_rows). `series_bias` is each row's mean past error."""
    estimator, entries = _RunningEstimator(rounds, horizon), rounds.completed_at_origin
    median, iqr = _compute_median_and_iqr(quantiles, levels)
    residuals = y - median
    scores = np.where(iqr > 0, divide_or_zero(residuals, iqr), np.nan)
    shift = estimator.estimate_quantile(scores, 0.5, default=0.0, variance_inflation=_BIAS_VARIANCE_INFLATION)
    residuals -= shift[entries] * iqr
    # The shift removes the bias that all series share, which leaves each series' specific bias.
    shared_bias = estimator.estimate_ratio(_divide_by_iqr(series_bias, iqr), iqr > 0)[0]
    specific_bias = series_bias - shared_bias[entries] * iqr
    regressor, response = _divide_by_iqr(specific_bias, iqr), _divide_by_iqr(residuals, iqr)
    slope, variance = estimator.estimate_ratio(regressor * response, regressor**2)
    bias_slope = slope.clip(0, _MAX_BIAS_SLOPE) * _compute_shrinkage_factor(
        slope, _BIAS_VARIANCE_INFLATION * variance
    )
    residuals -= bias_slope[entries] * specific_bias
    return Recalibrator(levels, estimator, shift, shared_bias, bias_slope, quantiles - median, residuals)


def _compute_median_and_iqr(quantiles: Floats, levels: tuple[float, ...]) -> tuple[Floats, Floats]:
    lower, median, upper = interpolate_quantiles(quantiles, levels, (0.25, 0.5, 0.75))
    return median, upper - lower


def _compute_shrinkage_factor(estimate: Floats, variance: Floats) -> Floats:
    z_score = estimate / np.sqrt(variance + 1e-300)
    return np.clip((z_score - _MIN_Z_SCORE) / (_FULL_Z_SCORE - _MIN_Z_SCORE), 0, 1)


def _divide_by_iqr(values: Floats, iqr: Floats) -> Floats:
    return np.clip(divide_or_zero(values, iqr), -_MAX_RESIDUAL_IN_IQRS, _MAX_RESIDUAL_IN_IQRS)
