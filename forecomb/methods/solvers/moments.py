"""Weighted means and cross-products over the rows of each problem in an `ErrorBatch`."""

import numpy as np

from forecomb.arrays import Floats, Ints, sum_segments
from forecomb.jit import FASTMATH_FLAGS, kernel
from forecomb.methods.solvers.base import ErrorBatch

# A difference of at most this fraction of its operands is treated as rounding error.
CANCELLATION_TOLERANCE = 1e-12


def compute_means(variables: Floats, batch: ErrorBatch) -> Floats:
    """Return the weighted means (n_problems, n_variables) of `variables` (n_variables, n_rows)."""
    return (sum_segments(variables * batch.row_weights, batch.offsets) / batch.row_weight_sums).T


def expand_to_rows(values: np.ndarray, batch: ErrorBatch) -> np.ndarray:
    """Repeat `values` (n_problems, n_variables) over each problem's rows, giving (n_variables, n_rows)."""
    return np.repeat(values.T, batch.row_counts, axis=1)


def center_variables(variables: Floats, batch: ErrorBatch) -> tuple[Floats, Floats]:
    """Return `variables` (n_variables, n_rows) minus their means, and the means (n_problems, n_variables).

    A variable that is constant within a problem becomes exactly 0.
    """
    means = compute_means(variables, batch)
    row_means = expand_to_rows(means, batch)
    deviations = variables - row_means
    deviations[np.abs(deviations) <= CANCELLATION_TOLERANCE * np.abs(row_means)] = 0
    return deviations, means


def center_vector(values: Floats, batch: ErrorBatch) -> tuple[Floats, Floats]:
    """Return `values` (n_rows,) minus their means, and the means (n_problems,)."""
    deviations, means = center_variables(values[None], batch)
    return deviations[0], means[:, 0]


def compute_combined_errors(weights: Floats, batch: ErrorBatch) -> Floats:
    """Return the errors (n_rows,) of the combination with `weights` (n_problems, n_models) that sum to 1."""
    return np.einsum("mr,mr->r", expand_to_rows(weights, batch), batch.errors)


def compute_autocorrelation_time(errors: Floats, batch: ErrorBatch) -> Floats:
    """Return the rows per independent observation (n_problems,): (1 + ρ) / (1 − ρ), within [1, row count].

    ρ is the lag-1 autocorrelation of `errors` (n_rows,).
    """
    deviations, _ = center_vector(errors, batch)
    differences = np.diff(deviations, prepend=0)
    differences[batch.offsets[:-1]] = 0
    variance, mean_squared_difference = compute_means(np.stack([deviations, differences]) ** 2, batch).T
    # mean_squared_difference = 2 (1 − ρ) · variance.
    denominator = np.where(mean_squared_difference > 0, mean_squared_difference, np.inf)
    return np.clip(4 * variance / denominator - 1, 1, batch.row_counts)


def compute_cross_products(variables: Floats, batch: ErrorBatch) -> Floats:
    """Return X diag(row_weights) Xᵀ (n_problems, n_variables, n_variables) for X = `variables`."""
    products = np.empty((batch.n_problems, len(variables), len(variables)))
    _fill_cross_products(np.ascontiguousarray(variables), batch.row_weights, batch.offsets, products)
    return products


@kernel(fastmath=FASTMATH_FLAGS)
def _fill_cross_products(variables: Floats, row_weights: Floats, offsets: Ints, products: Floats) -> None:
    for problem in range(len(products)):
        start, stop = offsets[problem], offsets[problem + 1]
        weights = row_weights[start:stop]
        for i in range(len(variables)):
            left = variables[i, start:stop]
            for j in range(i + 1):
                right, total = variables[j, start:stop], 0.0
                for row in range(len(weights)):
                    total += weights[row] * left[row] * right[row]
                products[problem, i, j] = products[problem, j, i] = total
