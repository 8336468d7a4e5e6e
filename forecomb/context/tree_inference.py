"""Evaluate LightGBM trees on blocks of rows, which is much faster than LightGBM's row-by-row prediction."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats
from forecomb.jit import kernel

_BLOCK_SIZE = 512
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
# A split moves a row from `left_leaf` to `right_leaf` if its `feature` is above `threshold`, or if that is
# NaN and `nan_goes_right` is set. Each subtree is identified by the index of its leftmost leaf.
_SPLIT_DTYPE = np.dtype(
    [
        ("feature", "i4"),
        ("left_leaf", "i4"),
        ("right_leaf", "i4"),
        ("nan_goes_right", "?"),
        ("threshold", "f4"),
    ],
    align=True,
)


class Tree(NamedTuple):
    splits: NDArray
    """Records of `_SPLIT_DTYPE`, in pre-order."""
    leaf_values: Floats
    """From left to right."""


def extract_trees(booster: Any) -> list[Tree]:
    """Convert the trees of a `lightgbm.Booster`."""
    trees = []
    for tree_info in booster.dump_model()["tree_info"]:
        leaf_values: list[float] = []
        splits = _collect_splits(tree_info["tree_structure"], leaf_values)
        trees.append(Tree(np.array(splits, _SPLIT_DTYPE), np.array(leaf_values, np.float64)))
    return trees


def predict_trees(trees: list[Tree], features: NDArray[np.float32]) -> Floats:
    """Return the sum of the trees' leaf values for each row of `features` (n_rows, n_features)."""
    predictions = np.zeros(len(features))
    columns = np.ascontiguousarray(features.T)
    for tree in trees:
        _add_leaf_values(tree, columns, predictions)
    return predictions


def _collect_splits(node: dict[str, Any], leaf_values: list[float]) -> list[tuple]:
    """Return the splits under `node` of LightGBM's JSON dump, and append its leaves to `leaf_values`."""
    if "leaf_value" in node:
        leaf_values.append(node["leaf_value"])
        return []
    # LightGBM treats NaN as 0 in a feature that had no NaN in training.
    nan_goes_right = not node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] < 0
    left_leaf = len(leaf_values)
    left_splits = _collect_splits(node["left_child"], leaf_values)
    right_leaf = len(leaf_values)
    right_splits = _collect_splits(node["right_child"], leaf_values)
    split = node["split_feature"], left_leaf, right_leaf, nan_goes_right, _round_down(node["threshold"])
    return [split, *left_splits, *right_splits]


def _round_down(threshold: float) -> np.float32:
    """Return the float32 that splits float32 features as `threshold` does, and compares twice as fast."""
    rounded = np.float32(min(max(threshold, -_MAX_FLOAT32), _MAX_FLOAT32))
    return np.nextafter(rounded, np.float32(-np.inf)) if float(rounded) > threshold else rounded


@kernel
def _add_leaf_values(tree: Tree, columns: NDArray[np.float32], predictions: Floats) -> None:
    splits, leaf_values = tree
    leaves = np.empty(_BLOCK_SIZE, np.int32)
    for start in range(0, len(predictions), _BLOCK_SIZE):
        row_count = min(_BLOCK_SIZE, len(predictions) - start)
        leaves.fill(0)
        for split in splits:
            column = columns[split.feature, start:]
            threshold, nan_goes_right = split.threshold, split.nan_goes_right
            left_leaf, right_leaf = split.left_leaf, split.right_leaf
            for row in range(row_count):
                goes_right = (column[row] > threshold) | (nan_goes_right & np.isnan(column[row]))
                leaves[row] = right_leaf if goes_right & (leaves[row] == left_leaf) else leaves[row]
        for row in range(row_count):
            predictions[start + row] += leaf_values[leaves[row]]
