"""The regression problem that `ols`, `lad` and `csr` share."""

import numpy as np

from forecomb.arrays import Floats, sum_segments
from forecomb.methods.solvers.base import ErrorBatch
from forecomb.methods.solvers.linalg import (
    RANK_TOLERANCE,
    compute_eigendecomposition,
    equilibrate_matrices,
    multiply_vectors,
)
from forecomb.methods.solvers.moments import (
    center_variables,
    center_vector,
    compute_autocorrelation_time,
    compute_combined_errors,
    compute_cross_products,
)
from forecomb.methods.solvers.prior import (
    INTERCEPT_PRIOR_ROW_COUNT,
    WEIGHT_SUM_PRECISION_RATIO,
    compute_prior_penalty,
    compute_prior_weights,
    is_underdetermined,
)


class ResidualRegression:
    """The regression of the prior combination's centered errors on the centered forecasts.

    Its solution is a change to the prior weights, so undetermined directions keep their prior value.
    """

    def __init__(self, batch: ErrorBatch, shrink: bool) -> None:
        self.batch = batch
        self.shrink = shrink
        self.is_active = batch.is_active
        self.centered_forecasts, self.forecast_means = center_variables(batch.y - batch.errors, batch)
        self.gram_matrices = compute_cross_products(self.centered_forecasts, batch)
        self.prior_weights = compute_prior_weights(batch)
        self.prior_errors = compute_combined_errors(self.prior_weights, batch)
        self.residuals, self.prior_bias = center_vector(self.prior_errors, batch)

    def compute_whitening_basis(self) -> Floats:
        """Return B (n_problems, n_models, n_models) such that Bᵀ @ centered_forecasts is orthonormal.

        Columns for the null space are 0. Without shrinkage, so is all of B for an underdetermined problem.
        """
        scaled, factors = equilibrate_matrices(self.gram_matrices, self.is_active)
        eigenvalues, eigenvectors, is_null = compute_eigendecomposition(scaled)
        inverse_roots = ~is_null / np.sqrt(np.where(is_null, 1, eigenvalues))
        basis = factors[:, :, None] * eigenvectors * inverse_roots[:, None, :]
        if not self.shrink:
            basis[is_underdetermined(self.batch, extra_row_count=2)] = 0
        return np.ascontiguousarray(basis)

    def compute_moments(self, target: Floats) -> Floats:
        """Return weighted sums (n_problems, n_models) of `centered_forecasts` times `target` (n_rows,)."""
        row_products = self.centered_forecasts * (target * self.batch.row_weights)
        return sum_segments(row_products, self.batch.offsets).T.copy()

    def build_coefficients(self, weight_changes: Floats, residual_intercepts: Floats | float = 0.0) -> Floats:
        """Convert a solution to weights and an intercept (n_problems, n_models + 1), and shrink them."""
        bias = self.prior_bias + residual_intercepts
        if self.shrink:
            weight_changes = self._solve_ridge(multiply_vectors(self.gram_matrices, weight_changes))
            row_counts = self.batch.row_weight_sums
            autocorrelation_time = compute_autocorrelation_time(self.prior_errors, self.batch)
            bias *= row_counts / (row_counts + INTERCEPT_PRIOR_ROW_COUNT * autocorrelation_time)
        intercepts = bias - (weight_changes * self.forecast_means).sum(axis=1)
        return np.column_stack([self.prior_weights + weight_changes, intercepts])

    def _solve_ridge(self, moments: Floats) -> Floats:
        """Solve (G + penalty · (I + WEIGHT_SUM_PRECISION_RATIO · 11ᵀ)) x = `moments` for Gram matrices G."""
        identity = np.eye(self.batch.n_models)
        penalty = compute_prior_penalty(self.prior_errors, self.batch)
        prior_precision = penalty[:, None, None] * (identity + WEIGHT_SUM_PRECISION_RATIO)
        scaled, factors = equilibrate_matrices(self.gram_matrices + prior_precision, self.is_active)
        scaled += RANK_TOLERANCE * identity
        return factors * np.linalg.solve(scaled, (factors * moments)[:, :, None])[:, :, 0]
