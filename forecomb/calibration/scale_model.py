"""The expected magnitude of a residual: a baseline scale, times a gamma regression on the features."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.calibration.features import ResidualFeatures

# Chosen on the validation periods of M3 and M4 and on the point pools of the accuracy benchmark.
# The number of differences or recent errors from which a series' own statistics are informative.
INFORMATIVE_COUNT = 3.0
# The series' statistics are used if they are informative in this fraction of the rows.
_MIN_INFORMATIVE_FRACTION = 0.25
# A regression needs this many residuals.
MIN_REGRESSION_ROWS = 20
# The ridge penalty is this many rows plus a fraction of all rows, which is larger for each tail's adjustment.
_RIDGE_ROWS = 80.0
_RIDGE_FRACTION = 0.01
_TAIL_RIDGE_FRACTION = 0.1
# Fisher scoring clips standardized residuals to this magnitude, and takes this many damped steps.
_MAX_WORKING_RESIDUAL = 5.0
_FISHER_STEP_COUNT = 7
_FISHER_STEP_SIZE = 0.8
# With an unknown season length, a series' mean difference counts for at most this multiple of its error.
_MAX_DIFFERENCE_TO_ERROR = 4.0
# Added to a ratio so that its logarithm is finite.
_LOG_OFFSET = 0.05
# This fraction of the baseline scale is added to the models' dispersion, since models that agree still err.
_MIN_DISPERSION_FRACTION = 0.2
# A standardized residual beyond this reflects a misestimated scale, not the width of the tail.
MAX_STANDARDIZED_RESIDUAL = 100.0
# Residuals are multiplicative if that gains this log likelihood per row, plus this much in total.
_MIN_GAIN_PER_ROW = 0.05
_MIN_TOTAL_GAIN = 2.0


class SeriesScales(NamedTuple):
    """Arrays of shape (n_rows,)."""

    recent_error: Floats
    """The series' recent one-step error, at its mean level."""
    one_step_scale: Floats
    """The geometric mean of `recent_error` and the series' differences, or 0 if there is neither."""
    level_factor: Floats
    """The row's forecast over the series' mean level, if residuals are multiplicative; otherwise 1."""


@dataclass(frozen=True)
class BaselineScale:
    """The scale of a residual before regression: `one_step_scale * level_factor * sqrt(step)`."""

    max_step: int
    season_length: int | None
    uses_series_statistics: bool
    is_multiplicative: bool = False
    scale_per_magnitude: float = 1.0
    """The median ratio of `one_step_scale` to the forecasts' magnitude, for series without a scale."""

    def compute_series_scales(self, features: ResidualFeatures) -> SeriesScales:
        series, recent = features.series, features.recent
        difference = np.nan_to_num(series.mean_difference + series.recent_difference) / 2
        error = recent.mean_error / self.compute_level_factor(
            features, recent.mean_magnitude, series.mean_magnitude
        )
        if self.season_length is None:
            # Differences far above the errors may be seasonal, and the models predict those.
            has_errors = (recent.row_count >= INFORMATIVE_COUNT) & (error > 0)
            difference = np.where(
                has_errors, np.minimum(difference, _MAX_DIFFERENCE_TO_ERROR * error), difference
            )
        # The prior is two errors of half the mean difference.
        error = (error * recent.row_count + difference) / (recent.row_count + 2)
        scale = self.uses_series_statistics * np.where(
            difference > 0, np.sqrt(difference) * np.sqrt(error), error
        )
        mean_level = np.where(scale > 0, series.mean_magnitude, features.origin_magnitude)
        return SeriesScales(
            error, scale, self.compute_level_factor(features, np.abs(features.combined), mean_level)
        )

    def compute_level_factor(self, features: ResidualFeatures, level: Floats, mean_level: Floats) -> Floats:
        """Return `level / mean_level` for multiplicative residuals of a non-negative series, else 1."""
        if not self.is_multiplicative:
            return np.ones(len(level))
        is_positive = (features.series.minimum >= 0) & (mean_level > 0)
        return np.where(is_positive, divide_or_zero(level, mean_level) + _LOG_OFFSET, 1.0)

    def build_regressors(self, features: ResidualFeatures) -> tuple[Floats, Floats]:
        """Return the scale (n_rows,) and unit-free regressors (n_regressors, n_rows), NaN if unknown."""
        series, step = features.series, np.minimum(features.step, self.max_step)
        error, one_step_scale, level_factor = self.compute_series_scales(features)
        fallback_scale = self.scale_per_magnitude * features.origin_magnitude
        scale = level_factor * np.sqrt(step) * np.where(one_step_scale > 0, one_step_scale, fallback_scale)
        past = np.array(
            [series.mean_difference, series.recent_difference, series.recent_second_difference, error]
        )
        dispersion = features.model_dispersion + _MIN_DISPERSION_FRACTION * scale
        present = np.array([dispersion, np.abs(features.combined), *features.quantile_offsets])
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            ratios = [past / one_step_scale + _LOG_OFFSET, present / scale + _LOG_OFFSET, step, level_factor]
            # A rising multi-step forecast has a wider upper tail.
            drift = (
                np.arcsinh((features.combined - series.last_value) / scale)
                if self.max_step > 1
                else 0 * scale
            )
            regressors = np.vstack([np.log(np.vstack(ratios)), drift])
        regressors[np.isinf(regressors)] = np.nan
        return scale, regressors


@dataclass(frozen=True)
class ScaleRegression:
    """`E|residual| = baseline scale * exp(coefficients @ design)`, for each sign of the residual."""

    means: Floats
    lower_bounds: Floats
    upper_bounds: Floats
    """Shape (n_regressors, 1). Regressors are clipped to the bounds, which limits extrapolation."""
    coefficients: Floats
    """Shape (2, 1 + n_regressors), for negative and for positive residuals."""

    def build_design(self, regressors: Floats) -> Floats:
        centered = np.clip(regressors, self.lower_bounds, self.upper_bounds) - self.means
        centered[np.isnan(centered)] = 0
        return np.vstack([np.ones(regressors.shape[1]), centered])

    def predict(self, regressors: Floats) -> Floats:
        """Return the factors (2, n_rows) of the baseline scale."""
        return np.exp(self.coefficients @ self.build_design(regressors))


def fit_baseline_scale(
    features: ResidualFeatures, residuals: Floats, season_length: int | None
) -> BaselineScale:
    """Residuals are multiplicative if `season_length > 1` or, if it is None, by a likelihood ratio test."""
    informative_fraction = (features.series.difference_count >= INFORMATIVE_COUNT).mean()
    baseline = BaselineScale(
        int(features.step.max()), season_length, bool(informative_fraction > _MIN_INFORMATIVE_FRACTION)
    )
    is_multiplicative = (
        _is_multiplicative(baseline, features, residuals) if season_length is None else season_length > 1
    )
    baseline = replace(baseline, is_multiplicative=is_multiplicative)
    scale, magnitude = baseline.compute_series_scales(features).one_step_scale, features.origin_magnitude
    if (has_both := (scale > 0) & (magnitude > 0)).any():
        return replace(baseline, scale_per_magnitude=np.median(scale[has_both] / magnitude[has_both]))
    return baseline


def fit_scale_regression(
    regressors: Floats, scaled_residuals: Floats, row_weights: Floats
) -> ScaleRegression:
    """Regress `|scaled_residuals|` on `regressors` (n_regressors, n_rows), then adjust for each sign."""
    is_known = ~np.isnan(regressors)
    means = divide_or_zero(np.where(is_known, regressors, 0) @ row_weights, is_known @ row_weights)[:, None]
    imputed = np.where(is_known, regressors, means)
    bounds = imputed.min(axis=1, keepdims=True) - 1, imputed.max(axis=1, keepdims=True) + 1
    regression = ScaleRegression(means, *bounds, coefficients=np.zeros(0))
    design = regression.build_design(regressors)
    shared = _fit_gamma_regression(design, np.abs(scaled_residuals), row_weights, _RIDGE_FRACTION)
    magnitudes = np.abs(scaled_residuals) * np.exp(-shared @ design)
    coefficients = np.array([shared, shared])
    for tail, is_in_tail in enumerate((scaled_residuals < 0, scaled_residuals > 0)):
        if is_in_tail.sum() >= MIN_REGRESSION_ROWS:
            coefficients[tail] += _fit_gamma_regression(
                design[:, is_in_tail], magnitudes[is_in_tail], row_weights[is_in_tail], _TAIL_RIDGE_FRACTION
            )
    return replace(regression, coefficients=coefficients)


def divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """Return `numerator / denominator` where the denominator is positive, and 0 elsewhere."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


def _is_multiplicative(baseline: BaselineScale, features: ResidualFeatures, residuals: Floats) -> bool:
    """Compare the Laplace likelihoods of `residuals` under the additive and the multiplicative scale."""
    candidates = []
    for is_multiplicative in (False, True):
        scales = replace(baseline, is_multiplicative=is_multiplicative).compute_series_scales(features)
        candidates.append(scales.one_step_scale * scales.level_factor * np.sqrt(features.step))
    is_usable = (np.min(candidates, axis=0) > 0) & (features.recent.row_count > 0) & (residuals != 0)
    if not is_usable.any():
        return False
    candidate_scales = np.array(candidates)[:, is_usable]
    magnitudes = np.abs(residuals[is_usable]) / candidate_scales
    magnitudes = np.minimum(
        magnitudes, MAX_STANDARDIZED_RESIDUAL * np.median(magnitudes, axis=1, keepdims=True)
    )
    additive_loss, multiplicative_loss = np.log(magnitudes.mean(axis=1)) + np.log(candidate_scales).mean(
        axis=1
    )
    return bool(additive_loss - multiplicative_loss > _MIN_GAIN_PER_ROW + _MIN_TOTAL_GAIN / is_usable.sum())


def _fit_gamma_regression(
    design: Floats, targets: Floats, row_weights: Floats, ridge_fraction: float
) -> Floats:
    """Fit a ridge gamma regression with a log link by Fisher scoring. `design[0]` is the intercept."""
    coefficients = np.zeros(len(design))
    if not targets.any():
        return coefficients
    coefficients[0] = np.log(np.median(targets[targets > 0]))
    ridge = np.r_[0, np.full(len(design) - 1, _RIDGE_ROWS + ridge_fraction * row_weights.sum())]
    inverse_information = np.linalg.inv((design * row_weights) @ design.T + np.diag(ridge))
    for _ in range(_FISHER_STEP_COUNT):
        ratios = np.minimum(targets * np.exp(-coefficients @ design), _MAX_WORKING_RESIDUAL)
        gradient = design @ (row_weights * (ratios - 1)) - ridge * coefficients
        coefficients += _FISHER_STEP_SIZE * inverse_information @ gradient
    return coefficients
