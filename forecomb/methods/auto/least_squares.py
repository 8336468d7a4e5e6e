"""Solve for the constrained least squares weights of each group, which the option `gradient` refers to."""

import numpy as np

from forecomb.arrays import Floats
from forecomb.methods.auto.pooled_sums import ABSOLUTE, SQUARED, GroupSums
from forecomb.methods.solvers.simplex import solve_on_simplex

# Tuned constants, chosen on the real pools, the validation periods of M3 and M4, and simulated pools.
# The ridge penalty, which shrinks towards uniform weights, equals the best model's loss on this many rows.
_RIDGE_ROW_COUNT = 8.0
# A model that forecast less than this fraction of the recent rows is inactive.
_MIN_PRESENCE = 0.01


def solve_least_squares_weights(sums: GroupSums) -> Floats:
    """Minimize `w.T @ (error_products + ridge * I) @ w` subject to `w >= 0` and `sum(w) == 1`.

    The result is (2 · n_groups, n_models), indexed like `sums`. An entry without rows takes the mean weights
    of those with the same loss, or else of all. If no entry has rows, all weights are 0.
    """
    is_active = sums.model_presence > _MIN_PRESENCE * sums.total_presence[:, None]
    has_rows = is_active.any(axis=1)
    weights = np.zeros(is_active.shape)
    if not has_rows.any():
        return weights
    entries, models = np.flatnonzero(has_rows), np.flatnonzero(is_active.any(axis=0))
    is_active = is_active[np.ix_(entries, models)]

    # The error of model i is d_y − d_i, so e_i·e_j = d_i·d_j − d_i·d_y − d_j·d_y + d_y².
    products = sums.deviation_products
    actual_squares = products[entries, -1:, -1:]
    cross_products = products[entries[:, None], models, -1:]
    error_products = (
        products[np.ix_(entries, models, models)] - cross_products - cross_products.mT + actual_squares
    )

    # The small terms keep the matrix positive definite despite cancellation.
    diagonal = np.arange(len(models))
    squared_errors = np.maximum(error_products[:, diagonal, diagonal], 1e-9 * actual_squares[:, 0]) + 1e-20
    effective_row_count = sums.weight_sum[entries] ** 2 / sums.squared_weight_sum[entries]
    ridge = _RIDGE_ROW_COUNT / effective_row_count * np.where(is_active, squared_errors, np.inf).min(axis=1)
    error_products[:, diagonal, diagonal] = squared_errors * (1 + 1e-9) + ridge[:, None]
    solutions = np.zeros(is_active.shape)
    solve_on_simplex(np.ascontiguousarray(error_products), np.ascontiguousarray(is_active), False, solutions)
    weights[np.ix_(entries, models)] = solutions

    for loss_index in (ABSOLUTE, SQUARED):
        has_loss = np.arange(len(weights)) % 2 == loss_index
        is_source = has_rows & has_loss if (has_rows & has_loss).any() else has_rows
        weights[has_loss & ~has_rows] = weights[is_source].mean(axis=0)
    return weights
