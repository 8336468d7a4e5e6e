"""Squared correlation, generalized to categorical columns and to missing values.

A numeric column spans 1 dimension in the space of centered rows, and a column of c categories spans c − 1.
The association of two columns is the sum of the squared correlations between their basis vectors: r² for two
numeric columns, the correlation ratio η² for a numeric and a categorical one, and χ²/n for two categorical.
"""

import numpy as np

from forecomb.arrays import Floats, Ints, compute_offsets, sum_segments
from forecomb.attribution.columns import EncodedColumns
from forecomb.errors import InputError
from forecomb.race.blas import limit_blas_threads

MAX_CATEGORICAL_DIMENSIONS = 8_000
# A squared correlation from n shared rows is shrunk by n / min(this, n_rows / 2), if that is below 1.
_MIN_UNSHRUNK_ROWS = 30
# A column whose variance is below this fraction of its mean square is constant up to rounding.
_MIN_RELATIVE_VARIANCE = 1e-10
# Features are processed in blocks of about this many values.
_BLOCK_VALUE_COUNT = 2**22


def compute_explained_variance(features: EncodedColumns, target: EncodedColumns) -> Floats:
    """Compute the fraction of the target's variance that each feature explains alone, as (n_features,)."""
    feature_count, row_count = features.values.shape
    target_basis, target_dimension = _build_basis(target)
    block_size = max(_BLOCK_VALUE_COUNT // row_count, 1)
    blocks = []
    for start in range(0, feature_count, block_size):
        basis, dimensions = _build_basis(features.take(slice(start, start + block_size)))
        squared_correlations = _compute_squared_correlations(basis, target_basis).sum(axis=1)
        r_squared = sum_segments(squared_correlations, compute_offsets(dimensions)) / target_dimension
        # As in adjusted R², subtract what each dimension after the first explains by chance.
        chance_r_squared = (dimensions - 1) / max(row_count - 2, 1)
        blocks.append(((r_squared - chance_r_squared) / (1 - chance_r_squared)).clip(0))
    return np.concatenate(blocks)


def compute_similarity(features: EncodedColumns) -> Floats:
    """Compute the associations (n_features, n_features), scaled to a unit diagonal.

    Without missing values this is a Gram matrix, and therefore a valid correlation matrix.
    """
    basis, dimensions = _build_basis(features)
    associations = _compute_squared_correlations(basis, basis)
    if len(basis) > len(dimensions):
        offsets = compute_offsets(dimensions)
        associations = sum_segments(sum_segments(associations, offsets).T, offsets)
        associations /= np.sqrt(np.outer(dimensions, dimensions))
    np.fill_diagonal(associations, 1)
    return associations.clip(max=1)


def _build_basis(columns: EncodedColumns) -> tuple[Floats, Ints]:
    """Return each column's uncorrelated basis vectors, stacked as (n_vectors, n_rows), and their counts."""
    dimensions = np.where(columns.is_categorical, columns.values.max(axis=1).clip(1), 1).astype(np.int64)
    categorical_dimensions = dimensions[columns.is_categorical].sum()
    if categorical_dimensions > MAX_CATEGORICAL_DIMENSIONS:
        raise InputError(
            f"X has over {categorical_dimensions:,} categories; the limit is {MAX_CATEGORICAL_DIMENSIONS:,}."
        )
    basis, offsets = columns.values.repeat(dimensions, axis=0), compute_offsets(dimensions)
    for index in np.flatnonzero(columns.is_categorical & columns.is_varying):
        # Helmert contrasts compare each category with all preceding categories.
        codes, categories = columns.values[index], np.arange(1, dimensions[index] + 1)[:, None]
        is_current, is_preceding = codes == categories, codes < categories
        current_weights = is_current / is_current.sum(axis=1, keepdims=True)
        preceding_weights = is_preceding / is_preceding.sum(axis=1, keepdims=True)
        basis[offsets[index] : offsets[index + 1]] = current_weights - preceding_weights
    return basis, dimensions


def _center_vectors(vectors: Floats) -> tuple[Floats, Floats | None]:
    """Scale `vectors` (n_vectors, n_rows) to a range of 2, center them, and replace NaN with 0.

    Also return a 0/1 mask of the present values, or None if all are present.
    """
    # Halving first keeps the sum and the difference from overflowing.
    half_min = np.fmin.reduce(vectors, axis=1, keepdims=True) / 2
    half_max = np.fmax.reduce(vectors, axis=1, keepdims=True) / 2
    scaled = (vectors - (half_min + half_max)) / np.where(half_max > half_min, half_max - half_min, np.inf)
    is_present = ~np.isnan(scaled)
    if is_present.all():
        return scaled - scaled.mean(axis=1, keepdims=True), None
    scaled[~is_present] = 0
    means = scaled.sum(axis=1, keepdims=True) / is_present.sum(axis=1, keepdims=True).clip(1)
    scaled -= is_present * means
    return scaled, is_present.astype(np.float64)


def _compute_squared_correlations(left_vectors: Floats, right_vectors: Floats) -> Floats:
    """Compute r² (n_left, n_right) on the rows where both vectors are present; 0 if either is constant."""
    is_symmetric = right_vectors is left_vectors
    left, left_mask = _center_vectors(left_vectors)
    right, right_mask = (left, left_mask) if is_symmetric else _center_vectors(right_vectors)
    with limit_blas_threads(max(*left.shape, *right.shape)):
        products = left @ right.T
        if left_mask is None and right_mask is None:
            denominators = np.outer(np.einsum("ij,ij->i", left, left), np.einsum("ij,ij->i", right, right))
            return products**2 / np.where(denominators > 0, denominators, np.inf)
        left_mask = np.ones_like(left) if left_mask is None else left_mask
        right_mask = np.ones_like(right) if right_mask is None else right_mask
        shared_counts = (left_mask @ right_mask.T).clip(1)
        left_sums, left_squares = left @ right_mask.T, left**2 @ right_mask.T
        if is_symmetric:
            right_sums, right_squares = left_sums.T, left_squares.T
        else:
            right_sums, right_squares = left_mask @ right.T, left_mask @ (right**2).T
    left_variation = left_squares - left_sums**2 / shared_counts
    right_variation = right_squares - right_sums**2 / shared_counts
    denominators = left_variation * right_variation
    denominators[left_variation <= _MIN_RELATIVE_VARIANCE * left_squares] = np.inf
    denominators[right_variation <= _MIN_RELATIVE_VARIANCE * right_squares] = np.inf
    shrinkage = (shared_counts / min(left.shape[1] / 2, _MIN_UNSHRUNK_ROWS)).clip(max=1)
    return shrinkage * (products - left_sums * right_sums / shared_counts) ** 2 / denominators
