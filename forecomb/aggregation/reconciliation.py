"""Make point forecasts coherent. The rows that share a cutoff and a period are reconciled together."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from forecomb.aggregation.hierarchy import Hierarchy
from forecomb.aggregation.projection import Nodes, project_leaves
from forecomb.arrays import Bools, Floats, Ints, concatenate_ranges, mask_run_starts
from forecomb.calibration.scale_model import divide_or_zero
from forecomb.data.merging import find_id_indices
from forecomb.data.panel import Panel

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Chosen on simulated pools and on hierarchies of the orange juice sales without their last 8 weeks.
# A forecast's variance is its mean absolute error to this power.
_ERROR_POWER = 1.5
# The error that is typical for a forecast's magnitude is a prior with the weight of this many errors.
_PRIOR_ERROR_COUNT = 1.0

# The variances of a forecast without errors and of an absent leaf, relative to the largest of their group.
_MIN_VARIANCE = 1e-10
_ABSENT_LEAF_VARIANCE = 1e6


class BaseForecasts(NamedTuple):
    """Arrays of shape (n_rows,)."""

    values: Floats
    mean_error: Floats
    """The mean absolute error of the forecasts that were scored by the row's cutoff."""
    error_count: Floats
    lower_bound: Floats


@dataclass(frozen=True)
class Constraints:
    """A hierarchy applied to rows: `values[parent_rows] == summing_matrix @ values[leaf_rows]`."""

    summing_matrix: csr_array
    parent_rows: Ints
    leaf_rows: Ints
    """-1 for a leaf that has no value in a group in which one of its parents has."""
    parent_groups: Ints
    leaf_groups: Ints
    """The index of each node's group of rows."""
    leaf_nodes: Ints
    """Indices into `Hierarchy.ids`."""

    @classmethod
    def from_rows(
        cls, hierarchy: Hierarchy, rows: Panel, group_keys: tuple[Ints, ...], values: Floats
    ) -> Self:
        """Group `rows` by `group_keys`. Of a series' finite `values` in one group, the last is used."""
        from scipy.sparse import csr_array

        node_count, nodes = len(hierarchy.ids), find_id_indices(rows.ids, hierarchy.ids)[rows.owner]
        order = np.flatnonzero((nodes >= 0) & np.isfinite(values))
        order = order[np.lexsort([nodes[order], *(key[order] for key in group_keys)])]
        groups = np.cumsum(mask_run_starts(*(key[order] for key in group_keys))) - 1
        is_last = np.roll(mask_run_starts(groups, nodes[order]), -1)
        order, groups = order[is_last], groups[is_last]
        nodes = nodes[order]
        edge_offsets = np.searchsorted(hierarchy.parents, np.arange(node_count + 1))
        edge_counts = np.diff(edge_offsets)[nodes]
        is_parent = edge_counts > 0
        edge_leaves = hierarchy.leaves[concatenate_ranges(edge_offsets[nodes], edge_counts)]
        leaf_keys, columns = np.unique(
            np.repeat(groups * node_count, edge_counts) + edge_leaves, return_inverse=True
        )
        row_keys = groups * node_count + nodes
        matches = np.searchsorted(row_keys, leaf_keys).clip(max=len(order) - 1)
        matrix = csr_array(
            (np.ones(len(columns)), columns, np.r_[0, np.cumsum(edge_counts[is_parent])]),
            shape=(np.count_nonzero(is_parent), len(leaf_keys)),
        )
        leaf_rows = np.where(row_keys[matches] == leaf_keys, order[matches], -1)
        return cls(matrix, order[is_parent], leaf_rows, groups[is_parent], *np.divmod(leaf_keys, node_count))

    @property
    def has_absent_leaf(self) -> Bools:
        """Shape (n_parents,)."""
        return self.summing_matrix @ (self.leaf_rows < 0) > 0


def reconcile_forecasts(hierarchy: Hierarchy, rows: Panel, base: BaseForecasts) -> Floats:
    """Return the coherent forecasts (n_rows,) nearest to `base.values`.

    A leaf without a forecast is an unknown, so its parents need not equal the sum of their other leaves.
    """
    constraints = Constraints.from_rows(hierarchy, rows, (rows.ds, rows.cutoff), base.values)
    parent_rows, is_present = constraints.parent_rows, constraints.leaf_rows >= 0
    if not len(parent_rows):
        return base.values
    leaf_rows = constraints.leaf_rows[is_present]
    node_rows = np.r_[parent_rows, leaf_rows]
    parent_variances, variances = np.split(
        _estimate_variances(
            BaseForecasts._make(array[node_rows] for array in base),
            np.r_[constraints.parent_groups, constraints.leaf_groups[is_present]],
        ),
        [len(parent_rows)],
    )

    def fill_leaves(values: Floats, absent_value: float) -> Floats:
        result = np.full(len(is_present), absent_value)
        result[is_present] = values
        return result

    leaves = Nodes(
        fill_leaves(base.values[leaf_rows], 0.0),
        fill_leaves(variances, _ABSENT_LEAF_VARIANCE),
        fill_leaves(base.lower_bound[leaf_rows], -np.inf),
        constraints.leaf_groups,
    )
    matrix, parent_bounds = constraints.summing_matrix, base.lower_bound[parent_rows]
    # A bound that the leaves' bounds imply would only make the dual problem degenerate.
    is_implied = matrix @ leaves.lower_bound >= parent_bounds
    parents = Nodes(
        base.values[parent_rows],
        parent_variances,
        np.where(is_implied, -np.inf, parent_bounds),
        constraints.parent_groups,
    )
    leaf_values, values = project_leaves(matrix, parents, leaves), base.values.copy()
    values[leaf_rows] = leaf_values[is_present]
    values[parent_rows] = np.maximum(matrix @ leaf_values, parent_bounds)
    return values


def _estimate_variances(base: BaseForecasts, groups: Ints) -> Floats:
    """Return the variances of `base`, relative to the largest in each of `groups` (n_rows,)."""
    magnitudes = np.abs(base.values)
    error_ratios = divide_or_zero(
        np.bincount(groups, base.error_count * base.mean_error),
        np.bincount(groups, base.error_count * magnitudes),
    )
    prior_errors = np.where(error_ratios > 0, error_ratios, 1)[groups] * magnitudes
    errors = (base.error_count * base.mean_error + _PRIOR_ERROR_COUNT * prior_errors) / (
        base.error_count + _PRIOR_ERROR_COUNT
    )
    max_errors = np.zeros(len(error_ratios))
    np.maximum.at(max_errors, groups, errors)
    return np.maximum(divide_or_zero(errors, max_errors[groups]) ** _ERROR_POWER, _MIN_VARIANCE)
