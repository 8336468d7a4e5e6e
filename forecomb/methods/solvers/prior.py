"""The normal prior toward which a `ShrinkageSolver` shrinks. Its mean is the inverse-MSE weights."""

import numpy as np

from forecomb.arrays import Bools, Floats
from forecomb.methods.solvers.base import ErrorBatch
from forecomb.methods.solvers.moments import compute_autocorrelation_time, compute_means

# These constants were chosen on the validation periods of M3 and M4 and on five real pools of forecasts.
# The prior standard deviation of each weight.
WEIGHT_PRIOR_STD = 0.2
# The prior precision of the sum of the weights, relative to that of one weight.
WEIGHT_SUM_PRECISION_RATIO = 100.0
# An intercept fitted on n independent rows is shrunk by n / (n + INTERCEPT_PRIOR_ROW_COUNT).
INTERCEPT_PRIOR_ROW_COUNT = 25.0


def compute_prior_weights(batch: ErrorBatch) -> Floats:
    """Return weights (n_problems, n_models) proportional to 1 / MSE. Models with MSE 0 split the weight."""
    mse, is_active = compute_means(batch.errors**2, batch), batch.is_active
    min_mse = np.where(is_active, mse, np.inf).min(axis=1, keepdims=True)
    unnormalized_weights = np.where(mse > 0, min_mse / np.where(mse > 0, mse, 1), 1) * is_active
    return unnormalized_weights / unnormalized_weights.sum(axis=1, keepdims=True)


def compute_prior_penalty(prior_errors: Floats, batch: ErrorBatch) -> Floats:
    """Return the equivalent ridge penalty (n_problems,): MSE · autocorrelation time / WEIGHT_PRIOR_STD².

    `prior_errors` (n_rows,) are the errors of the prior weights. The penalty does not grow with the row
    count, so its effect decays as rows are added.
    """
    mse = compute_means(prior_errors[None] ** 2, batch)[:, 0]
    return mse * compute_autocorrelation_time(prior_errors, batch) / WEIGHT_PRIOR_STD**2


def is_underdetermined(batch: ErrorBatch, *, extra_row_count: int) -> Bools:
    """Return whether each problem has fewer rows than its active models plus `extra_row_count`.

    Some weights then fit the rows exactly, whatever the forecasts are.
    """
    return batch.row_counts < batch.is_active.sum(axis=1) + extra_row_count
