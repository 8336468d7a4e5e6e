"""Least squares regressions of the actuals on all the forecasts, or on subsets, with an intercept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from math import ceil, comb
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.checks import check_choice, check_count
from forecomb.jit import kernel
from forecomb.methods.solvers.base import ErrorBatch, ShrinkageSolver
from forecomb.methods.solvers.cholesky import solve_cholesky_in_place
from forecomb.methods.solvers.linalg import MIN_POSITIVE, RANK_TOLERANCE, multiply_vectors, project_vectors
from forecomb.methods.solvers.moments import CANCELLATION_TOLERANCE, center_vector, compute_means
from forecomb.methods.solvers.residual_regression import ResidualRegression

# If there are more subsets than this, a deterministic sample of about this many is used.
_MAX_SUBSET_COUNT = 1024
# The lower bound on the softmax temperature, which applies when the subsets' scores are all equal.
_MIN_SCORE_TEMPERATURE = 1e-6
# The penalty of each information criterion for k coefficients and n rows, as in the R package ForecastComb.
_CRITERION_PENALTIES: dict[str, Callable[[Ints, Ints], np.ndarray]] = {
    "aic": lambda k, n: 2 * k,
    "aicc": lambda k, n: 2 * k + 2 * (k + 1) * (k + 2) / np.maximum(n - k - 1, 1),
    "bic": lambda k, n: k * np.log(n),
    "hq": lambda k, n: k * np.log(np.log(np.maximum(n, 3))),
}


@dataclass(frozen=True, kw_only=True)
class OrdinaryLeastSquares(ShrinkageSolver):
    """Ordinary least squares: minimize ‖y − Fw − b‖² over w and b (Granger and Ramanathan, 1984)."""

    def solve(self, batch: ErrorBatch) -> Floats:
        regression = ResidualRegression(batch, self.shrink)
        basis = regression.compute_whitening_basis()
        coordinates = project_vectors(basis, regression.compute_moments(regression.residuals))
        return regression.build_coefficients(multiply_vectors(basis, coordinates))


class _SubsetRegressions(NamedTuple):
    """The normal equations of problems that have the same number of active models."""

    gram_matrices: Floats
    """Shape (n_problems, n_models, n_models): the cross-products of the centered forecasts."""
    moments: Floats
    """Shape (n_problems, n_models): the cross-products of the centered forecasts with the centered y."""
    active_models: Ints
    """Shape (n_problems, n_active): the indices of the active models."""
    subsets: Bools
    """Shape (n_subsets, n_active): which active models each subset contains."""


@dataclass(frozen=True, kw_only=True)
class CompleteSubsets(ShrinkageSolver):
    """The mean of the OLS fits on every subset of `size` models (Elliott, Gargano and Timmermann, 2013)."""

    size: int = 3
    """The number of models in a subset."""
    criterion: str | None = None
    """An information criterion. If set, subsets of every size are used, weighted by their scores."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("size", self.size, required=True)
        if self.criterion is not None:
            check_choice("criterion", self.criterion, tuple(_CRITERION_PENALTIES))

    def solve(self, batch: ErrorBatch) -> Floats:
        regression = ResidualRegression(batch, self.shrink)
        centered_y, _ = center_vector(batch.y, batch)
        moments = regression.compute_moments(centered_y)
        y_variances = compute_means(centered_y[None] ** 2, batch)
        row_weight_sums, row_counts = batch.row_weight_sums[:, None], batch.row_counts[:, None]
        active_counts = regression.is_active.sum(axis=1)
        weights = np.zeros(moments.shape)
        for n_active in np.unique(active_counts).tolist():
            problems = np.flatnonzero(active_counts == n_active)
            subsets = _enumerate_subsets(n_active, None if self.criterion else min(self.size, n_active))
            regressions = _SubsetRegressions(
                gram_matrices=regression.gram_matrices[problems],
                moments=moments[problems],
                active_models=np.nonzero(regression.is_active[problems])[1].reshape(-1, n_active).copy(),
                subsets=subsets,
            )
            subset_weights = np.full((len(problems), len(subsets)), 1 / len(subsets))
            if self.criterion and len(subsets) > 1:
                _, explained_squares = _fit_subsets(regressions, subset_weights)
                residual_variances = np.maximum(
                    y_variances[problems] - explained_squares / row_weight_sums[problems],
                    CANCELLATION_TOLERANCE * y_variances[problems] + MIN_POSITIVE,
                )
                penalties = _CRITERION_PENALTIES[self.criterion](
                    subsets.sum(axis=1) + 1, row_counts[problems]
                )
                scores = row_counts[problems] * np.log(residual_variances) + penalties
                subset_weights = _compute_subset_weights(scores)
            weights[problems], _ = _fit_subsets(regressions, subset_weights)
        return regression.build_coefficients(weights - regression.prior_weights)


def _compute_subset_weights(scores: Floats) -> Floats:
    """Return weights (n_problems, n_subsets) proportional to exp(−z / 2) for the standardized `scores` z."""
    temperature = np.maximum(2 * scores.std(axis=1, ddof=1, keepdims=True), _MIN_SCORE_TEMPERATURE)
    unnormalized_weights = np.exp((scores.min(axis=1, keepdims=True) - scores) / temperature)
    return unnormalized_weights / unnormalized_weights.sum(axis=1, keepdims=True)


@lru_cache(64)
def _enumerate_subsets(n_models: int, subset_size: int | None) -> Bools:
    """Return masks (n_subsets, n_models) of the subsets of `subset_size`, or of every size if it is None."""
    subset_count = comb(n_models, subset_size) if subset_size else 2**n_models - 1
    if subset_count > _MAX_SUBSET_COUNT:
        return _sample_subsets(n_models, subset_size)
    models = range(n_models)
    sizes = [subset_size] if subset_size else range(1, n_models + 1)
    return np.array([np.isin(models, subset) for size in sizes for subset in combinations(models, size)])


def _sample_subsets(n_models: int, subset_size: int | None) -> Bools:
    """Draw about `_MAX_SUBSET_COUNT` subsets with a fixed seed, such that each model occurs equally often."""
    rng = np.random.default_rng(0)
    draw_count = ceil(_MAX_SUBSET_COUNT / n_models)
    sizes = subset_size or rng.binomial(n_models, 0.5, (draw_count, 1)).clip(1)
    subsets = rng.random((draw_count, n_models)).argsort(axis=1) < sizes
    return np.concatenate([np.roll(subsets, shift, axis=1) for shift in range(n_models)])


@kernel
def _fit_subsets(regressions: _SubsetRegressions, subset_weights: Floats) -> tuple[Floats, Floats]:
    """Solve the normal equations of every subset of every problem.

    Return the coefficients (n_problems, n_models), averaged by `subset_weights`, and the explained sums of
    squares (n_problems, n_subsets).
    """
    gram_matrices, moments, active_models, subsets = regressions
    weights, explained_squares = np.zeros(moments.shape), np.zeros(subset_weights.shape)
    n_active = active_models.shape[1]
    indices = np.empty(n_active, np.int64)
    submatrix, solution = np.empty((n_active, n_active)), np.empty(n_active)
    for subset in range(len(subsets)):
        subset_size = 0
        for index in range(n_active):
            indices[subset_size] = index
            subset_size += subsets[subset, index]
        for problem in range(len(weights)):
            for i in range(subset_size):
                model = active_models[problem, indices[i]]
                solution[i] = moments[problem, model]
                for j in range(i + 1):
                    submatrix[i, j] = gram_matrices[problem, model, active_models[problem, indices[j]]]
            solve_cholesky_in_place(submatrix, solution[:subset_size], RANK_TOLERANCE, 0)
            for i in range(subset_size):
                model = active_models[problem, indices[i]]
                weights[problem, model] += subset_weights[problem, subset] * solution[i]
                explained_squares[problem, subset] += moments[problem, model] * solution[i]
    return weights, explained_squares
