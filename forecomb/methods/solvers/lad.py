"""Median regression of the actuals on the forecasts, by a primal-dual interior-point method."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Floats
from forecomb.jit import FASTMATH_FLAGS, inner_kernel, kernel
from forecomb.methods.solvers.base import ErrorBatch, ShrinkageSolver
from forecomb.methods.solvers.cholesky import solve_cholesky_in_place
from forecomb.methods.solvers.linalg import multiply_vectors
from forecomb.methods.solvers.residual_regression import ResidualRegression

# These constants control the convergence of the interior-point method, and not its optimum.
# A step covers at most this fraction of the distance to the boundary of the feasible region.
_BOUNDARY_FRACTION = 0.9995
# The first iteration targets this fraction of the duality gap.
_INITIAL_CENTERING = 0.3
# Later iterations target max(1 − step_size, _MIN_CENTERING_ROOT)² of the duality gap.
_MIN_CENTERING_ROOT = 0.2
# The iteration stops when the mean duality gap is at most this.
_GAP_TOLERANCE = 1e-13
# The iteration stops when the step size is at most this.
_MIN_STEP_SIZE = 1e-8
# The iteration stops after this many steps.
_MAX_ITERATIONS = 80
# Relative squared pivots of the normal equations up to this value are treated as 0.
_PIVOT_TOLERANCE = 1e-15


@dataclass(frozen=True, kw_only=True)
class LeastAbsoluteDeviations(ShrinkageSolver):
    """Least absolute deviations: minimize Σ|y − Fw − b| over w and b (Portnoy and Koenker, 1997)."""

    def solve(self, batch: ErrorBatch) -> Floats:
        regression = ResidualRegression(batch, self.shrink)
        basis = regression.compute_whitening_basis()
        solutions = _solve_problems(batch, regression.centered_forecasts, basis, regression.residuals)
        return regression.build_coefficients(multiply_vectors(basis, solutions[:, :-1]), solutions[:, -1])


@kernel
def _solve_problems(batch: ErrorBatch, forecasts: Floats, basis: Floats, residuals: Floats) -> Floats:
    """Regress `residuals` (n_rows,) on `basis.T @ forecasts` and a constant, under weighted absolute loss.

    Return the coordinates in `basis`, then the intercept: (n_problems, n_models + 1).
    """
    offsets, row_weights, n_models = batch.offsets, batch.row_weights, len(forecasts)
    solutions = np.zeros((len(basis), n_models + 1))
    for problem in range(len(solutions)):
        start, n_rows = offsets[problem], offsets[problem + 1] - offsets[problem]
        design, target = np.zeros((n_models + 1, n_rows)), np.empty(n_rows)
        for j in range(n_models):
            for i in range(n_models):
                for row in range(n_rows):
                    design[j, row] += (
                        basis[problem, i, j] * forecasts[i, start + row] * row_weights[start + row]
                    )
        for row in range(n_rows):
            design[n_models, row] = row_weights[start + row]
            target[row] = residuals[start + row] * row_weights[start + row]
        scale = np.abs(target).mean()
        if scale > 0:
            _solve_interior_point(design, target / scale, solutions[problem])
            solutions[problem] *= scale
    return solutions


@inner_kernel(fastmath=FASTMATH_FLAGS)
def _solve_interior_point(design: Floats, y: Floats, coefficients: Floats) -> None:
    """Minimize Σ|y − design.T @ coefficients| in place, from `coefficients` = 0.

    This follows the central path of the dual program: maximize yᵀd subject to `design @ d = 0` and |d| ≤ 1.
    The residual is stored as `positive − negative`, where both parts stay above 0.
    """
    n_coefficients, n_rows = design.shape
    dual, positive, negative = np.zeros(n_rows), np.empty(n_rows), np.empty(n_rows)
    dual_step, positive_step, negative_step = np.empty(n_rows), np.empty(n_rows), np.empty(n_rows)
    newton_weights, newton_residuals = np.empty(n_rows), np.empty(n_rows)
    normal_matrix, coefficient_step = np.empty((n_coefficients, n_coefficients)), np.empty(n_coefficients)
    for row in range(n_rows):
        positive[row], negative[row] = max(y[row], 0.0) + 1, max(-y[row], 0.0) + 1
    centering = _INITIAL_CENTERING
    for _ in range(_MAX_ITERATIONS):
        gap = 0.0
        for row in range(n_rows):
            gap += (positive[row] * (1 - dual[row]) + negative[row] * (1 + dual[row])) / (2 * n_rows)
        if not gap > _GAP_TOLERANCE:
            return
        barrier = centering * gap

        # The Newton step of the coefficients solves a weighted least squares problem.
        for row in range(n_rows):
            upper_slack, lower_slack = 1 - dual[row], 1 + dual[row]
            newton_weights[row] = 1 / (positive[row] / upper_slack + negative[row] / lower_slack)
            newton_residuals[row] = (
                positive[row] - negative[row] - barrier / upper_slack + barrier / lower_slack
            )
        for i in range(n_coefficients):
            total = 0.0
            for row in range(n_rows):
                total += design[i, row] * (dual[row] + newton_weights[row] * newton_residuals[row])
            coefficient_step[i] = total
            for j in range(i + 1):
                total = 0.0
                for row in range(n_rows):
                    total += design[i, row] * design[j, row] * newton_weights[row]
                normal_matrix[i, j] = total
        solve_cholesky_in_place(normal_matrix, coefficient_step, _PIVOT_TOLERANCE, 0)
        for i in range(n_coefficients):
            for row in range(n_rows):
                newton_residuals[row] -= design[i, row] * coefficient_step[i]

        # The ratio test finds the largest ratio of a variable's step to its distance from the boundary.
        max_ratio = _BOUNDARY_FRACTION
        for row in range(n_rows):
            upper_slack, lower_slack = 1 - dual[row], 1 + dual[row]
            dual_change = dual_step[row] = newton_weights[row] * newton_residuals[row]
            positive_step[row] = (barrier + positive[row] * dual_change) / upper_slack - positive[row]
            negative_step[row] = (barrier - negative[row] * dual_change) / lower_slack - negative[row]
            max_ratio = max(max_ratio, dual_change / upper_slack, -dual_change / lower_slack)
            max_ratio = max(
                max_ratio, -positive_step[row] / positive[row], -negative_step[row] / negative[row]
            )
        step_size = _BOUNDARY_FRACTION / max_ratio
        if not step_size > _MIN_STEP_SIZE:
            return

        centering = max(1 - step_size, _MIN_CENTERING_ROOT) ** 2
        for i in range(n_coefficients):
            coefficients[i] += step_size * coefficient_step[i]
        for row in range(n_rows):
            dual[row] += step_size * dual_step[row]
            positive[row] += step_size * positive_step[row]
            negative[row] += step_size * negative_step[row]
