"""Methods that minimize a quadratic form in the weights, given by the cross-products of the errors."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Bools, Floats
from forecomb.checks import check_flag
from forecomb.methods.solvers.base import ErrorBatch, ShrinkageSolver, WeightSolver, append_zero_intercept
from forecomb.methods.solvers.linalg import (
    compute_eigendecomposition,
    equilibrate_matrices,
    find_min_positive,
    multiply_vectors,
    project_vectors,
)
from forecomb.methods.solvers.moments import center_variables, compute_combined_errors, compute_cross_products
from forecomb.methods.solvers.prior import compute_prior_penalty, compute_prior_weights, is_underdetermined
from forecomb.methods.solvers.simplex import solve_on_simplex

# These constants are numerical tolerances.
# A zero-loss combination exists if the squared projection of the ones vector on the null space exceeds this.
_MIN_VARIANCE_NULL_TOLERANCE = 1e-10
# The same threshold for `eigenvector`, whose matrix is not equilibrated.
_EIGENVECTOR_NULL_TOLERANCE = 1e-8
# An eigenvector can be normalized only if the absolute sum of its entries exceeds this.
_MIN_EIGENVECTOR_SUM = 1e-8
# `eigenvector` excludes a model whose loss exceeds this multiple of the smallest positive loss.
_MAX_LOSS_RATIO = 1e10
# Non-negative weights can be normalized only if their sum is at least this.
_MIN_WEIGHT_SUM = 1e-12


@dataclass(frozen=True, kw_only=True)
class _CovarianceSolver(ShrinkageSolver):
    """A solver that derives its weights from the second moments of the errors."""

    center: bool = False
    """Whether to subtract each model's mean error first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("center", self.center)

    def _compute_loss_matrices(self, errors: Floats, batch: ErrorBatch) -> Floats:
        """Return S (n_problems, n_models, n_models) such that wᵀSw is the penalized loss if Σw = 1."""
        loss_matrices = compute_cross_products(errors, batch)
        if self.shrink:
            prior_weights = compute_prior_weights(batch)
            # If Σw = 1, then w − prior_weights = deviation_matrices @ w.
            identity = np.eye(batch.n_models)
            deviation_matrices = (identity - prior_weights[:, :, None]) * batch.is_active[:, None, :]
            penalty = compute_prior_penalty(compute_combined_errors(prior_weights, batch), batch)
            loss_matrices += penalty[:, None, None] * (deviation_matrices.mT @ deviation_matrices)
        return loss_matrices

    def _normalize_weights(self, weights: Floats, batch: ErrorBatch) -> Floats:
        """Scale `weights` to sum to 1. Without shrinkage, an underdetermined problem gets the prior's."""
        if not self.shrink:
            uses_prior = is_underdetermined(batch, extra_row_count=int(self.center))
            if uses_prior.any():
                weights[uses_prior] = compute_prior_weights(batch)[uses_prior]
        return weights / weights.sum(axis=1, keepdims=True)


@dataclass(frozen=True, kw_only=True)
class MinVariance(_CovarianceSolver):
    """Minimum variance: w = S⁻¹1 / 1ᵀS⁻¹1 for the error covariance S (Newbold and Granger, 1974).

    Weights may be negative. If S is singular, the result is a combination with zero loss if one exists, and
    otherwise uses the pseudo-inverse.
    """

    def solve(self, batch: ErrorBatch) -> Floats:
        errors = center_variables(batch.errors, batch)[0] if self.center else batch.errors
        scaled, factors = equilibrate_matrices(self._compute_loss_matrices(errors, batch), batch.is_active)
        eigenvalues, eigenvectors, is_null = compute_eigendecomposition(scaled)
        projected_ones = project_vectors(eigenvectors, factors / factors.max(axis=1, keepdims=True))
        # The pseudo-inverse ignores the null space, which contains any combination with zero loss.
        has_zero_loss = (projected_ones**2 * is_null).sum(
            axis=1, keepdims=True
        ) > _MIN_VARIANCE_NULL_TOLERANCE
        pseudo_inverse_solution = projected_ones * ~is_null / np.where(is_null, 1, eigenvalues)
        coordinates = np.where(has_zero_loss, projected_ones * is_null, pseudo_inverse_solution)
        weights = factors * multiply_vectors(eigenvectors, coordinates)
        return append_zero_intercept(self._normalize_weights(weights, batch))


@dataclass(frozen=True, kw_only=True)
class Eigenvector(_CovarianceSolver):
    """w = v / Σv for the error covariance's eigenvector v with the least λ / (Σv)² (Hsiao and Wan, 2014).

    Weights may be negative. With `center`, the weighted mean error is added as an intercept.
    """

    def solve(self, batch: ErrorBatch) -> Floats:
        errors, mean_errors = center_variables(batch.errors, batch) if self.center else (batch.errors, 0.0)
        loss_matrices, is_active = self._compute_loss_matrices(errors, batch), batch.is_active
        # A model with a very large loss would reduce the other eigenvalues to rounding error.
        model_losses = np.einsum("pii->pi", loss_matrices)
        is_included = is_active & (
            model_losses <= _MAX_LOSS_RATIO * find_min_positive(model_losses, is_active)
        )
        weights = self._normalize_weights(_select_eigenvectors(loss_matrices, is_included), batch)
        return np.column_stack([weights, (weights * mean_errors).sum(axis=1)])


def _select_eigenvectors(loss_matrices: Floats, is_included: Bools) -> Floats:
    """Return the eigenvector (n_problems, n_models) with the lowest loss after normalization to Σv = 1."""
    masked_matrices = loss_matrices * is_included[:, :, None] * is_included[:, None, :]
    eigenvalues, eigenvectors, is_null = compute_eigendecomposition(masked_matrices)
    eigenvectors = eigenvectors * is_included[:, :, None]
    sums = eigenvectors.sum(axis=1)
    is_candidate = ~is_null & (np.abs(sums) > _MIN_EIGENVECTOR_SUM)
    losses = np.where(is_candidate, eigenvalues / np.where(is_candidate, sums, 1) ** 2, np.inf)
    best_eigenvectors = eigenvectors[np.arange(len(losses)), :, losses.argmin(axis=1)]
    # The basis of the null space is arbitrary, so use the projection of the ones vector on that space.
    has_zero_loss = (sums**2 * is_null).sum(axis=1, keepdims=True) > _EIGENVECTOR_NULL_TOLERANCE
    return np.where(has_zero_loss, multiply_vectors(eigenvectors, sums * is_null), best_eigenvectors)


@dataclass(frozen=True, kw_only=True)
class SimplexLeastSquares(WeightSolver):
    """Constrained least squares: minimize ‖y − Fw‖² subject to w ≥ 0 and Σw = 1."""

    def solve(self, batch: ErrorBatch) -> Floats:
        weights = np.zeros((batch.n_problems, batch.n_models))
        solve_on_simplex(compute_cross_products(batch.errors, batch), batch.is_active, False, weights)
        return append_zero_intercept(weights)


@dataclass(frozen=True, kw_only=True)
class NonNegativeLeastSquares(WeightSolver):
    """Non-negative least squares: minimize ‖y − Fw‖² subject to w ≥ 0 (Lawson and Hanson, 1974)."""

    normalize: bool = True
    """Whether to divide the weights by their sum. If they are all 0, those of `cls` are used."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("normalize", self.normalize)

    def solve(self, batch: ErrorBatch) -> Floats:
        # A slack model that forecasts 0, and so has the error y, takes the unconstrained weight 1 − Σw. The
        # problem then needs only cross-products of errors, which lose no precision when y has a high level.
        products = compute_cross_products(np.vstack([batch.errors, batch.y]), batch)
        is_active = np.column_stack([batch.is_active, np.ones(batch.n_problems, np.bool_)])
        weights_with_slack = np.zeros(is_active.shape)
        solve_on_simplex(products, is_active, True, weights_with_slack)
        weights = weights_with_slack[:, :-1]
        if self.normalize:
            degenerate_problems = np.flatnonzero(weights.sum(axis=1) < _MIN_WEIGHT_SUM)
            if len(degenerate_problems):
                error_products = products[degenerate_problems, :-1, :-1].copy()
                simplex_weights = np.zeros((len(degenerate_problems), batch.n_models))
                solve_on_simplex(error_products, batch.is_active[degenerate_problems], False, simplex_weights)
                weights[degenerate_problems] = simplex_weights
            weights /= weights.sum(axis=1, keepdims=True)
        return append_zero_intercept(weights)
