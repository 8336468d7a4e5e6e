"""Least squares with a penalty that shrinks the weights toward uniform weights."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Floats
from forecomb.checks import check_number
from forecomb.methods.solvers.base import ErrorBatch, WeightSolver, append_zero_intercept
from forecomb.methods.solvers.linalg import compute_eigendecomposition, multiply_vectors, project_vectors
from forecomb.methods.solvers.moments import (
    CANCELLATION_TOLERANCE,
    center_vector,
    compute_autocorrelation_time,
    compute_combined_errors,
    compute_cross_products,
    expand_to_rows,
)
from forecomb.methods.solvers.simplex import solve_on_simplex

# Each grid starts with the candidate closest to uniform weights, which wins ties.
# The candidates for the `penalty` of `ridge`.
_PENALTY_GRID = np.logspace(3, -4, 15)
# The candidates for the `budget` of `pelasso`.
_BUDGET_GRID = (1.0, 0.99, 0.97, 0.9, 0.8, 0.6, 0.3, 0.05)
# The cost of a degree of freedom in cross-validation. The standard value, 1, overfits short histories.
_DEGREE_OF_FREEDOM_COST = 4
# The tolerance for a zero lasso coefficient, for tied losses, and for a zero cross-validation denominator.
_TOLERANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class Ridge(WeightSolver):
    """Ridge regression: minimize ‖y − Fw‖² + λ‖w − 1/K‖² subject to Σw = 1, for K models.

    Weights may be negative.
    """

    penalty: float | None = None
    """λ, in units of the average model's sum of squared deviations from the mean forecast.

    By default, it is chosen by generalized cross-validation.
    """

    allows_negative_weights = True
    combines_quantiles = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("penalty", self.penalty, 0, 1e100)

    def solve(self, batch: ErrorBatch) -> Floats:
        is_active = batch.is_active
        active_counts = is_active.sum(axis=1, keepdims=True)
        uniform_weights = is_active / active_counts

        # Regress the mean forecast's error on each model's deviation from the mean forecast. The deviations
        # sum to 0 in each row, so their coefficients sum to 0.
        uniform_errors = compute_combined_errors(uniform_weights, batch)
        deviations = (uniform_errors - batch.errors) * expand_to_rows(is_active, batch)
        deviations[np.abs(deviations) <= CANCELLATION_TOLERANCE * np.abs(uniform_errors)] = 0
        products = compute_cross_products(np.vstack([deviations, uniform_errors]), batch)
        eigenvalues, eigenvectors, is_null = compute_eigendecomposition(products[:, :-1, :-1])
        moments = project_vectors(eigenvectors, products[:, :-1, -1])

        # `inverses` (n_penalties, n_problems, n_models) holds 1 / (eigenvalue + λ).
        penalties = _PENALTY_GRID if self.penalty is None else np.array([self.penalty])
        mean_eigenvalue = eigenvalues.sum(axis=1, keepdims=True) / active_counts
        inverses = ~is_null / np.where(is_null, 1, eigenvalues + penalties[:, None, None] * mean_eigenvalue)
        explained_squares = (moments**2 * inverses * (2 - eigenvalues * inverses)).sum(axis=2)
        scores = _compute_gcv_scores(
            residual_squares=products[:, -1, -1] - explained_squares,
            degrees_of_freedom=(eigenvalues * inverses).sum(axis=2),
            effective_row_counts=batch.row_weight_sums / compute_autocorrelation_time(uniform_errors, batch),
        )

        best_inverses = inverses[scores.argmin(axis=0), np.arange(batch.n_problems)]
        weight_changes = multiply_vectors(eigenvectors, moments * best_inverses) * is_active
        rounding_error = weight_changes.sum(axis=1, keepdims=True)
        return append_zero_intercept(uniform_weights + weight_changes - uniform_weights * rounding_error)


def _compute_gcv_scores(
    *, residual_squares: Floats, degrees_of_freedom: Floats, effective_row_counts: Floats
) -> Floats:
    """Return generalized cross-validation scores (n_penalties, n_problems): RSS / (1 − cost · df / n)²."""
    residual_fraction = 1 - _DEGREE_OF_FREEDOM_COST * degrees_of_freedom / effective_row_counts
    scores = residual_squares / np.maximum(residual_fraction, _TOLERANCE) ** 2
    return np.where(residual_fraction > 0, scores, np.inf)


@dataclass(frozen=True, kw_only=True)
class EgalitarianLasso(WeightSolver):
    """Partially egalitarian lasso: the mean of the models that a lasso selects (Diebold and Shin, 2019).

    The lasso minimizes ‖y − Fβ‖² subject to β ≥ 0 and Σβ = `budget`, after the mean of y is subtracted from
    y and F, so that the selection does not depend on the level of the series.
    """

    budget: float | None = None
    """Σβ. A smaller value selects fewer models. By default, the one that gives the least squared error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("budget", self.budget, 0, 1, exclusive_low=True)

    def solve(self, batch: ErrorBatch) -> Floats:
        is_active = batch.is_active
        centered_y, _ = center_vector(batch.y, batch)
        products = compute_cross_products(np.vstack([batch.errors, centered_y]), batch)
        error_products = products[:, :-1, :-1]
        mixed_products = products[:, :-1, -1:] + products[:, -1:, :-1]
        y_squares = products[:, -1:, -1:]

        selections = [is_active] if self.budget is None else []
        for budget in _BUDGET_GRID if self.budget is None else [self.budget]:
            # The lasso is least squares on the simplex for the forecasts times `budget`, whose errors are
            # budget · errors + slack · y.
            slack = 1 - budget
            scaled_products = (
                budget**2 * error_products + budget * slack * mixed_products + slack**2 * y_squares
            )
            lasso_weights = np.zeros(is_active.shape)
            solve_on_simplex(scaled_products, is_active, False, lasso_weights)
            selections.append(lasso_weights > _TOLERANCE)

        # `candidates` (n_candidates, n_problems, n_models) holds the uniform weights of each selection.
        is_selected = np.array(selections)
        candidates = is_selected / is_selected.sum(axis=2, keepdims=True)
        losses = np.einsum("cpi,pij,cpj->cp", candidates, error_products, candidates)
        is_optimal = losses <= losses.min(axis=0) + _TOLERANCE * np.abs(losses)
        return append_zero_intercept(candidates[is_optimal.argmax(axis=0), np.arange(batch.n_problems)])
