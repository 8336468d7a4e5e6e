"""The weighted least-squares projection of forecasts onto the coherent ones, with lower bounds.

For leaves `x`, the parents `A @ x`, and forecasts `f` with the variances `v`, it minimizes
`sum((x - f_leaf)**2 / v_leaf) + sum((A @ x - f_parent)**2 / v_parent)`. Without bounds this is MinT with a
diagonal covariance (Wickramasuriya, Athanasopoulos and Hyndman, 2019).

The dual problem has one multiplier per parent, and a piecewise quadratic objective. Each Newton step solves
one sparse system whose size is the number of parents.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_NEWTON_STEPS = 100
_MAX_STEP_HALVINGS = 60
# A parent at its bound keeps this fraction of its variance in the Hessian, which is then positive definite.
_BOUND_VARIANCE_FRACTION = 1e-9
# The tolerance of a constraint, relative to the magnitudes of its terms.
_CONSTRAINT_RTOL = 1e-10


class Nodes(NamedTuple):
    """Arrays of shape (n_nodes,)."""

    forecast: Floats
    variance: Floats
    """Positive."""
    lower_bound: Floats
    """At most 0, or `-inf`."""
    problem_index: Ints
    """Nodes with different values are independent problems, each with its own line search."""

    def shift_forecasts(self, multipliers: Floats) -> Floats:
        return np.maximum(self.forecast + self.variance * multipliers, self.lower_bound)


def project_leaves(summing_matrix: csr_array, parents: Nodes, leaves: Nodes) -> Floats:
    """Return the optimal leaves (n_leaves,) for `summing_matrix` (n_parents, n_leaves)."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import splu

    transposed = summing_matrix.T.tocsr()

    def solve_primal(multipliers: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the parents, the leaves, and the gradient of the dual objective."""
        parent_values = parents.shift_forecasts(-multipliers)
        leaf_values = leaves.shift_forecasts(transposed @ multipliers)
        return parent_values, leaf_values, parent_values - summing_matrix @ leaf_values

    problem_count = int(parents.problem_index.max(initial=-1)) + 1

    def sum_by_problem(nodes: Nodes, values: NDArray) -> NDArray:
        return np.bincount(nodes.problem_index, values, problem_count)[parents.problem_index]

    multipliers = np.zeros(len(parents.forecast))
    parent_values, leaf_values, gradient = solve_primal(multipliers)
    magnitudes = np.abs(parents.forecast) + summing_matrix @ np.abs(leaves.forecast)
    is_unsolved = np.ones(len(multipliers), bool)
    for _ in range(_MAX_NEWTON_STEPS):
        is_unsolved &= sum_by_problem(parents, np.abs(gradient) > _CONSTRAINT_RTOL * magnitudes) > 0
        if not is_unsolved.any():
            break
        is_free_parent, is_free_leaf = parent_values > parents.lower_bound, leaf_values > leaves.lower_bound
        matrix, parent_variances = summing_matrix[is_unsolved], parents.variance[is_unsolved]
        parent_variances *= np.where(is_free_parent[is_unsolved], 1, _BOUND_VARIANCE_FRACTION)
        hessian = matrix @ diags_array(leaves.variance * is_free_leaf) @ matrix.T
        factors = splu((hessian + diags_array(parent_variances)).tocsc(), "MMD_AT_PLUS_A", 0)
        direction = np.zeros(len(multipliers))
        direction[is_unsolved] = factors.solve(gradient[is_unsolved])
        for halving_count in range(_MAX_STEP_HALVINGS):
            parent_values, leaf_values, gradient = solve_primal(multipliers + direction)
            change_counts = sum_by_problem(leaves, is_free_leaf != (leaf_values > leaves.lower_bound))
            change_counts += sum_by_problem(parents, is_free_parent != (parent_values > parents.lower_bound))
            if halving_count == 0:
                # A full step that activates or releases no bound reaches the optimum.
                is_unsolved &= change_counts > 0
            # The objective is concave, so it has risen if its slope is still positive.
            has_overshot = is_unsolved & (sum_by_problem(parents, gradient * direction) < 0)
            if not has_overshot.any():
                break
            direction[has_overshot] /= 2
        multipliers += direction
    return leaf_values
