"""The distribution of a combination's residuals, as in normalized split conformal prediction.

Past residuals are divided by their expected magnitude (`scale_model.py`). The weighted quantiles of these
standardized residuals, times a new row's expected magnitude, are the quantiles of its residual.
"""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Floats, Ints, split_into_batches
from forecomb.calibration.features import ResidualFeatures
from forecomb.calibration.scale_model import (
    INFORMATIVE_COUNT,
    MAX_STANDARDIZED_RESIDUAL,
    MIN_REGRESSION_ROWS,
    BaselineScale,
    ScaleRegression,
    divide_or_zero,
    fit_baseline_scale,
    fit_scale_regression,
)
from forecomb.distributions.levels import compute_normal_scores
from forecomb.threads import run_ranges

# Chosen on the validation periods of M3 and M4 and on the point pools of the accuracy benchmark.
# The half-life of a residual's weight is this fraction of all residuals, but at least this many.
_HALF_LIFE_FRACTION = 0.2
_MIN_HALF_LIFE_ROWS = 400
# An imbalance between positive and negative residuals is kept in full from this z-score.
_IMBALANCE_Z_THRESHOLD = 1.25
# The standard error of the imbalance is at least this, divided by the number of independent periods.
_MIN_IMBALANCE_ERROR = 0.25
# The error of the seasonal naive forecast is a prior with the weight of this many residuals.
_SEASONAL_NAIVE_PRIOR_ROWS = 50.0

# The width of the central 80% interval of a normal distribution, over its mean absolute value.
_NORMAL_INTERVAL_TO_MEAN = 3.2
# The median absolute deviation of the standard normal distribution.
_NORMAL_MEDIAN_DEVIATION = 0.6745
_BATCH_ROWS = 8192


@dataclass(frozen=True)
class ResidualModel:
    baseline: BaselineScale
    regression: ScaleRegression | None
    """None with fewer than `MIN_REGRESSION_ROWS` residuals."""
    standardized_residuals: Floats
    """Ascending."""
    weights: Floats
    """The weights of `standardized_residuals`, which sum to the effective sample size."""

    def predict(self, features: ResidualFeatures, levels: tuple[float, ...]) -> Floats:
        """Return the quantiles (n_levels, n_rows) of each row's residual."""
        if not self.standardized_residuals.any():
            # Residuals that are all 0, as before a launch, have no scale. The models' disagreement has one.
            normal_scores = compute_normal_scores(levels)[:, None]
            return normal_scores * features.model_dispersion / _NORMAL_MEDIAN_DEVIATION
        row_count = len(features.step)
        scales = np.empty((2, row_count))

        def fill_batch(start: int, stop: int) -> None:
            regressors = self.baseline.build_regressors(features.take(slice(start, stop)))
            scales[:, start:stop] = _predict_scales(self.regression, *regressors)

        run_ranges(fill_batch, split_into_batches(np.ones(row_count), _BATCH_ROWS))
        scales *= np.sqrt(np.maximum(features.step / self.baseline.max_step, 1))
        if (season_length := self.baseline.season_length or 1) > 1:
            scales *= self._compute_seasonal_shrinkage(features, scales, season_length)
        standardized = self._compute_standardized_quantiles(np.array(levels))
        quantiles = standardized[:, None] * scales[(standardized > 0).astype(np.intp)]
        return features.widen_for_missing_leader(quantiles, levels)

    def _compute_seasonal_shrinkage(
        self, features: ResidualFeatures, scales: Floats, season_length: int
    ) -> Floats:
        """Return factors that shrink `scales` (2, n_rows) down towards the seasonal naive forecast's error.

        The residuals of a short history come from models that had seen few seasons, and overstate later ones.
        """
        series = features.series
        naive_error = np.fmax(series.mean_difference, series.recent_difference)
        naive_error *= np.sqrt(np.ceil(features.step / season_length))
        naive_error *= self.baseline.compute_level_factor(
            features, np.abs(features.combined), series.mean_magnitude
        )
        # A mean of few differences may be small by chance.
        naive_error *= 1 + INFORMATIVE_COUNT / np.maximum(series.difference_count, 1)
        interval_width = np.abs(self._compute_standardized_quantiles(np.array([0.1, 0.9]))) @ scales
        model_error = interval_width / _NORMAL_INTERVAL_TO_MEAN
        is_shrunk = (series.difference_count >= INFORMATIVE_COUNT) & (model_error > naive_error)
        prior_weight = _SEASONAL_NAIVE_PRIOR_ROWS / (_SEASONAL_NAIVE_PRIOR_ROWS + self.weights.sum())
        return np.where(is_shrunk, divide_or_zero(naive_error, model_error), 1.0) ** prior_weight

    def _compute_standardized_quantiles(self, levels: Floats) -> Floats:
        cumulative_weights = np.cumsum(self.weights)
        sample_size = cumulative_weights[-1]
        # The conformal correction: the next residual is one of `sample_size + 1`.
        ranks = levels * (sample_size + 1) - 0.5
        quantiles = np.interp(ranks, cumulative_weights - self.weights / 2, self.standardized_residuals)
        if (is_beyond_sample := (ranks < 0) | (ranks > sample_size)).any():
            from scipy.special import stdtrit

            deviation = np.sqrt(self.weights @ self.standardized_residuals**2 / sample_size)
            student_quantiles = stdtrit(sample_size, levels) * deviation
            is_wider = np.abs(student_quantiles) > np.abs(quantiles)
            quantiles = np.where(is_beyond_sample & is_wider, student_quantiles, quantiles)
        return quantiles


def fit_residual_model(
    features: ResidualFeatures, residuals: Floats, available_at: Ints, season_length: int | None
) -> ResidualModel:
    """Fit to out-of-sample `residuals` (n_rows,) that were observed at the times `available_at`."""
    baseline = fit_baseline_scale(features, residuals, season_length)
    _, time_index, row_counts = np.unique(available_at, return_inverse=True, return_counts=True)
    weights = _compute_row_weights(baseline, features, time_index, row_counts)
    scale, regressors = baseline.build_regressors(features)
    regression = None
    if len(residuals) >= MIN_REGRESSION_ROWS:
        regression = fit_scale_regression(regressors, divide_or_zero(residuals, scale), weights)
    lower_scale, upper_scale = _predict_scales(regression, scale, regressors)
    standardized = divide_or_zero(residuals, np.where(residuals > 0, upper_scale, lower_scale))
    if regression is not None:
        # In-sample residuals understate new ones, as in Akaike's final prediction error.
        standardized *= 1 + len(regressors) / (weights.sum() + MIN_REGRESSION_ROWS)
    if standardized.any():
        limit = MAX_STANDARDIZED_RESIDUAL * np.median(np.abs(standardized[standardized != 0]))
        standardized, weights = _symmetrize(
            standardized.clip(-limit, limit), weights, time_index, baseline.max_step
        )
    order = np.argsort(standardized)
    return ResidualModel(baseline, regression, standardized[order], weights[order])


def _predict_scales(regression: ScaleRegression | None, baseline_scale: Floats, regressors: Floats) -> Floats:
    """Return the expected magnitudes (2, n_rows) of a negative and of a positive residual."""
    if regression is None:
        return np.array([baseline_scale, baseline_scale])
    return baseline_scale * regression.predict(regressors)


def _compute_row_weights(
    baseline: BaselineScale, features: ResidualFeatures, time_index: Ints, row_counts: Ints
) -> Floats:
    """Return weights that decay with age and discount a series' first rows and its off-season rows."""
    row_count = len(time_index)
    later_row_counts = row_count - np.cumsum(row_counts)
    half_life = max(_HALF_LIFE_FRACTION * row_count, _MIN_HALF_LIFE_ROWS)
    weights = 0.5 ** (later_row_counts / half_life)[time_index]
    difference_count, error_count = features.series.difference_count, features.recent.row_count
    level_factor = baseline.compute_series_scales(features).level_factor
    weights *= (difference_count + 0.1) / (difference_count + INFORMATIVE_COUNT) * np.minimum(level_factor, 1)
    weights *= (error_count + 0.25) / (error_count + 1)
    weights *= _compute_effective_count(weights) / weights.sum()
    return weights


def _symmetrize(residuals: Floats, weights: Floats, time_index: Ints, horizon: int) -> tuple[Floats, Floats]:
    """Return `residuals` and their negations, weighted so that the imbalance of signs is shrunk towards 0.

    Residuals are autocorrelated for `horizon` periods, so a run of one sign is weak evidence of a bias. The
    negations get the weight of at most `MIN_REGRESSION_ROWS` rows, which fills in a sparse tail.
    """
    signs = np.sign(residuals)
    weight_sum = weights @ np.abs(signs)
    imbalance = weights @ signs / weight_sum
    period_deviations = np.bincount(time_index, weights * (signs - imbalance * np.abs(signs))) / weight_sum
    independent_count = _compute_effective_count(np.bincount(time_index, weights).astype(float)) / horizon
    standard_error = np.sqrt(
        horizon * period_deviations @ period_deviations + (_MIN_IMBALANCE_ERROR / independent_count) ** 2
    )
    shrunk_imbalance = imbalance * np.minimum(np.abs(imbalance) / standard_error / _IMBALANCE_Z_THRESHOLD, 1)
    mirror_weight = min(MIN_REGRESSION_ROWS / len(signs), 1.0)
    signs, weights = np.r_[signs, -signs], np.r_[weights, mirror_weight * weights] / (1 + mirror_weight)
    for sign in (-1, 1):
        weights[signs == sign] *= (
            weight_sum * (1 + sign * shrunk_imbalance) / 2 / weights[signs == sign].sum()
        )
    return np.r_[residuals, -residuals], weights


def _compute_effective_count(weights: Floats) -> float:
    """Return Kish's effective sample size, `sum(w)**2 / sum(w**2)`."""
    return float(weights.sum() ** 2 / (weights @ weights))
