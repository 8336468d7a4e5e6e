"""Quadratic minimization over the simplex, by the active-set method of Lawson and Hanson (1974).

The minimizer of uᵀGu + (1 − Σu)² over u ≥ 0 is proportional to the minimizer of wᵀGw over the simplex. So
the constraint Σw = 1 becomes one more row of a non-negative least squares problem.
"""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.jit import inner_kernel, kernel
from forecomb.methods.solvers.cholesky import compute_dot_product, solve_cholesky_in_place

# Gradients and relative squared pivots of the scaled problem up to this value are treated as 0.
_TOLERANCE = 1e-13
# Gradients within this relative margin are tied, so that rounding does not choose between duplicate models.
_TIE_MARGIN = 1e-9
# The iteration limit is this number times (n_variables + 1).
_ITERATIONS_PER_VARIABLE = 5


class _Workspace(NamedTuple):
    """Scratch arrays of the active-set method, which are reused across problems."""

    passive_set: Ints
    """Shape (n_variables,): the indices of the variables that are not fixed at 0."""
    submatrix: Floats
    """Shape (n_variables, n_variables): the matrix restricted to `passive_set`, then its Cholesky factor."""
    candidate: Floats
    """Shape (n_variables,): the unconstrained minimizer over `passive_set`."""


@kernel
def solve_on_simplex(products: Floats, is_active: Bools, last_is_free: bool, weights: Floats) -> None:
    """Minimize `w.T @ G @ w` subject to `w >= 0` and `sum(w) == 1`, for each matrix G in `products`.

    Parameters
    ----------
    products : (n_problems, n_variables, n_variables)
        Positive semidefinite matrices.
    is_active : (n_problems, n_variables)
        False where the weight is fixed at 0.
    last_is_free
        Whether the last weight may be negative.
    weights : (n_problems, n_variables)
        The output, which must be 0 on entry.
    """
    n_variables = products.shape[1]
    n_bounded = n_variables - last_is_free
    matrix, scales, target = (
        np.empty((n_variables, n_variables)),
        np.empty(n_variables),
        np.empty(n_variables),
    )
    workspace = _Workspace(np.empty(n_variables, np.int64), np.empty(matrix.shape), np.empty(n_variables))
    for problem in range(len(products)):
        gram, solution = products[problem], weights[problem]
        min_diagonal = np.inf
        for i in range(n_bounded):
            if is_active[problem, i]:
                min_diagonal = min(min_diagonal, gram[i, i])
        if min_diagonal == 0 or (last_is_free and gram[-1, -1] == 0):
            # Variables with zero loss split the weight equally. Bounded ones take precedence.
            for i in range(n_variables):
                solution[i] = (
                    is_active[problem, i] and gram[i, i] == 0 and (i < n_bounded or min_diagonal > 0)
                )
        else:
            # Scale `gram` to a unit diagonal, and add the row for the sum constraint.
            for i in range(n_variables):
                scales[i] = 1 / np.sqrt(gram[i, i]) if is_active[problem, i] else 0.0
                target[i] = scales[i] * np.sqrt(min_diagonal)
            for i in range(n_variables):
                for j in range(n_variables):
                    matrix[i, j] = gram[i, j] * scales[i] * scales[j] + target[i] * target[j]
            _solve_nonnegative(matrix, target, n_bounded, workspace, solution)
            solution *= target
        # `solution.sum()` would import scipy.linalg whenever the cached kernel is loaded.
        weight_sum = 0.0
        for weight in solution:
            weight_sum += weight
        solution /= weight_sum


@inner_kernel
def _solve_nonnegative(
    matrix: Floats, target: Floats, n_bounded: int, workspace: _Workspace, x: Floats
) -> None:
    """Minimize `x.T @ matrix @ x − 2 * target @ x` subject to `x[:n_bounded] >= 0`, starting from x = 0."""
    passive_set, submatrix, candidate = workspace
    n_variables = len(x)
    # The free variable, if there is one, is always passive.
    n_passive = n_variables - n_bounded
    passive_set[0] = n_variables - 1
    # The leading rows of the Cholesky factor stay valid until one of their variables leaves.
    n_factored = 0
    for _ in range(_ITERATIONS_PER_VARIABLE * (n_variables + 1)):
        # Step toward the minimizer over the passive set, removing each variable that reaches its bound.
        while n_passive:
            for k in range(n_passive):
                candidate[k] = target[passive_set[k]]
            for k in range(n_factored, n_passive):
                for j in range(k + 1):
                    submatrix[k, j] = matrix[passive_set[k], passive_set[j]]
            solve_cholesky_in_place(submatrix, candidate[:n_passive], _TOLERANCE, n_factored)
            n_factored = n_passive
            if submatrix[n_passive - 1, n_passive - 1] == np.inf:
                # The variable that entered last depends linearly on the others.
                return
            step_size, leaving = 1.0, -1
            for k in range(n_passive):
                i = passive_set[k]
                if i < n_bounded and candidate[k] <= 0 and x[i] <= step_size * (x[i] - candidate[k]):
                    step_size = x[i] / (x[i] - candidate[k]) if x[i] > 0 else 0.0
                    leaving = k
            for k in range(n_passive):
                x[passive_set[k]] += step_size * (candidate[k] - x[passive_set[k]])
            if leaving < 0:
                break
            x[passive_set[leaving]] = 0.0
            n_passive -= 1
            passive_set[leaving], n_factored = passive_set[n_passive], leaving
        # Add the variable along which the objective decreases fastest.
        entering, max_descent = -1, _TOLERANCE
        for i in range(n_bounded):
            # A bounded variable is passive exactly when it is positive.
            descent = -np.inf if x[i] > 0 else target[i] - compute_dot_product(matrix[i], x, n_variables)
            if descent > max_descent * (1 + _TIE_MARGIN):
                entering, max_descent = i, descent
        if entering < 0:
            return
        passive_set[n_passive] = entering
        n_passive += 1
