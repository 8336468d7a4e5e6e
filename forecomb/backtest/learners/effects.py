"""A regression of each window on its covariates, with coefficients shrunk towards those of the panel."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.backtest.learners.numerics import Float32s, compute_nanmean, divide_or_zero

# See the package docstring for the origin of these settings.
_MIN_CYCLES_PER_PHASE = 3  # A phase of the season needs this many differences to get its own mean.
_EM_ITERATION_COUNT = 20
_INITIAL_PRIOR_VARIANCE = 100.0
_MIN_PRIOR_VARIANCE = 1e-6
_RESIDUAL_RIDGE = 1e-3  # The penalty of the regression that estimates the residual variance.


class NormalEquations(NamedTuple):
    """The normal equations of each window, divided by its residual variance σ²."""

    gram: Floats
    """(n_windows, n_regressors, n_regressors): XᵀX / σ²."""
    moments: Floats
    """(n_windows, n_regressors, 1): Xᵀy / σ²."""


@dataclass(frozen=True)
class CoefficientPrior:
    """The normal distribution of each coefficient across the series of the panel."""

    means: Floats
    variances: Floats

    def compute_posterior(self, equations: NormalEquations) -> tuple[Floats, Floats]:
        """Return the posterior means and variances, both of shape (n_windows, n_regressors)."""
        covariance = np.linalg.inv(equations.gram + np.diag(1 / self.variances))
        coefficients = covariance @ (equations.moments + (self.means / self.variances)[:, None])
        return coefficients[:, :, 0], np.diagonal(covariance, axis1=1, axis2=2)


def fit_coefficient_prior(equations: NormalEquations) -> CoefficientPrior:
    """Estimate the prior by empirical Bayes, with the EM algorithm. An irrelevant covariate shrinks to 0."""
    window_count, regressor_count, _ = equations.moments.shape
    prior = CoefficientPrior(np.zeros(regressor_count), np.full(regressor_count, _INITIAL_PRIOR_VARIANCE))
    for _ in range(_EM_ITERATION_COUNT):
        coefficients, variances = prior.compute_posterior(equations)
        # One pseudo-observation with coefficients of 0 keeps the variance of a small panel from collapsing.
        means = coefficients.sum(axis=0) / (window_count + 1)
        sum_of_squares = ((coefficients - means) ** 2 + variances).sum(axis=0) + means**2
        prior = CoefficientPrior(means, sum_of_squares / (window_count + 1) + _MIN_PRIOR_VARIANCE)
    return prior


def build_normal_equations(
    past: Float32s, regressors: Float32s, season_lengths: tuple[int, ...]
) -> NormalEquations:
    """Regress differences on differences, so that a trend is not attributed to a covariate.

    `past` has shape (n_windows, lookback), and `regressors` (n_windows, lookback, n_regressors).
    """
    columns = np.concatenate([past[:, :, None], regressors], axis=2)
    differences = compute_centered_differences(columns, season_lengths)
    products = (differences.mT @ differences).astype(float)
    total_squares, gram, moments = products[:, :1, :1], products[:, 1:, 1:], products[:, 1:, :1]
    regressor_count = gram.shape[1]
    explained_squares = moments.mT @ np.linalg.solve(
        gram + _RESIDUAL_RIDGE * np.eye(regressor_count), moments
    )
    degrees_of_freedom = np.maximum(np.isfinite(past).sum(axis=1) - 1 - regressor_count, 1)[:, None, None]
    residual_variance = np.maximum(total_squares - explained_squares, 0) / degrees_of_freedom
    # This term keeps a short window that fits exactly from overriding the prior.
    residual_variance += 1 / degrees_of_freedom**2
    return NormalEquations(gram / residual_variance, moments / residual_variance)


def compute_centered_differences(values: Float32s, season_lengths: tuple[int, ...]) -> Float32s:
    """Difference `values` along axis 1 and subtract the mean. Rows where column 0 is NaN become 0.

    With enough cycles of the shortest season, each phase has its own mean, which removes the seasonality.
    """
    differences = np.diff(values, axis=1)
    differences[np.isnan(differences[:, :, 0])] = np.nan
    means = compute_nanmean(differences)[:, None]
    if season_lengths:
        phases = np.arange(differences.shape[1]) % season_lengths[0]
        phase_indicators = (phases == np.arange(season_lengths[0])[:, None]).astype(np.float32)
        counts = phase_indicators @ np.isfinite(differences).astype(np.float32)
        phase_means = divide_or_zero(phase_indicators @ np.nan_to_num(differences), counts)
        means = np.where(counts >= _MIN_CYCLES_PER_PHASE, phase_means, means)[:, phases]
    return np.nan_to_num(differences - means)
