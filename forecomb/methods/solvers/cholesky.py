"""A Cholesky solver for positive semidefinite systems, for use inside kernels."""

import numpy as np

from forecomb.arrays import Floats
from forecomb.jit import FASTMATH_FLAGS, inner_kernel


@inner_kernel
def solve_cholesky_in_place(matrix: Floats, x: Floats, tolerance: float, factored_count: int) -> None:
    """Solve `matrix[:n, :n] @ solution = x` for `n = len(x)`, and overwrite `x` with the solution.

    Only the lower triangle of `matrix` is read, and it is overwritten with the Cholesky factor, which its
    first `factored_count` rows must hold already. A row whose squared pivot is at most `tolerance` times its
    diagonal entry depends linearly on the preceding rows: its pivot becomes infinite, and its solution 0.
    """
    for i in range(factored_count, len(x)):
        for j in range(i):
            matrix[i, j] = (matrix[i, j] - compute_dot_product(matrix[i], matrix[j], j)) / matrix[j, j]
        remainder = matrix[i, i] - compute_dot_product(matrix[i], matrix[i], i)
        matrix[i, i] = np.sqrt(remainder) if remainder > tolerance * matrix[i, i] else np.inf
    # Forward substitution.
    for i in range(len(x)):
        x[i] = (x[i] - compute_dot_product(matrix[i], x, i)) / matrix[i, i]
    # Back substitution, by rows of the factor.
    for i in range(len(x) - 1, -1, -1):
        value = x[i] = x[i] / matrix[i, i]
        for k in range(i):
            x[k] -= matrix[i, k] * value


@inner_kernel(fastmath=FASTMATH_FLAGS)
def compute_dot_product(left: Floats, right: Floats, length: int) -> float:
    """Return `left[:length] @ right[:length]`, without the overhead of a BLAS call."""
    total = 0.0
    for k in range(length):
        total += left[k] * right[k]
    return total
