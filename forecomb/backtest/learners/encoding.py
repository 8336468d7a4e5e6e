"""Standardizes numeric covariates and one-hot encodes categorical ones."""

from dataclasses import dataclass, fields

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.backtest.learners.numerics import Float32s, divide_or_zero, quantize_values

_MAX_CATEGORY_COUNT = 16  # Only this many of a covariate's most frequent categories get a column.


@dataclass(frozen=True)
class CovariateEncoder:
    """Maps a numeric covariate to one column, and a categorical one to a column per category."""

    source_indices: Ints
    """(n_columns,): the covariate from which each column is derived."""
    category_codes: Floats
    """(n_columns,): the category that each column indicates, or NaN for a numeric column."""
    means: Floats
    scales: Floats
    bounds: Floats
    """(2, n_columns): the training range, extended by its width on each side. Values are clipped to it."""
    is_positive: Bools
    """(n_columns,): whether a column was strictly positive in training, so relative changes are defined."""

    def __len__(self) -> int:
        return len(self.source_indices)

    def select_columns(self, mask: Bools) -> CovariateEncoder:
        """Return the encoder of the columns in `mask`."""
        return CovariateEncoder(*(getattr(self, entry.name)[..., mask] for entry in fields(self)))

    def transform(self, values: Floats) -> Float32s:
        """Map `values` (n_rows, n_covariates) to standardized columns. A missing number stays NaN."""
        columns = np.clip(_expand_columns(values, self.source_indices, self.category_codes), *self.bounds)
        return quantize_values((columns - self.means) / self.scales)

    @property
    def encoded_zeros(self) -> Float32s:
        """(n_columns,): the standardized value of 0."""
        return quantize_values(-self.means / self.scales)


def fit_encoder(values: Floats, is_categorical: list[bool]) -> CovariateEncoder:
    """Fit an encoder to `values` (n_rows, n_covariates). Constant columns are dropped."""
    source_list, code_list = [], []
    for index, has_categories in enumerate(is_categorical):
        for code in _find_frequent_categories(values[:, index]) if has_categories else [np.nan]:
            source_list.append(index)
            code_list.append(code)
    source_indices, category_codes = np.array(source_list, int), np.array(code_list)
    columns = _expand_columns(values, source_indices, category_codes)
    minima = np.fmin.reduce(columns, axis=0, initial=np.inf)
    maxima = np.fmax.reduce(columns, axis=0, initial=-np.inf)
    is_varying = maxima > minima
    columns, minima, maxima = columns[:, is_varying], minima[is_varying], maxima[is_varying]
    counts = np.isfinite(columns).sum(axis=0)
    means = divide_or_zero(np.nansum(columns, axis=0), counts)
    return CovariateEncoder(
        source_indices=source_indices[is_varying],
        category_codes=category_codes[is_varying],
        means=means,
        scales=np.sqrt(divide_or_zero(np.nansum((columns - means) ** 2, axis=0), counts)),
        bounds=np.array([2 * minima - maxima, 2 * maxima - minima]),
        is_positive=minima > 0,
    )


def _find_frequent_categories(codes: Floats) -> Floats:
    """Return the most frequent codes. Ties go by first occurrence, since code values depend on later data."""
    distinct, first_rows, counts = np.unique(codes[~np.isnan(codes)], return_index=True, return_counts=True)
    return distinct[np.lexsort((first_rows, -counts))][:_MAX_CATEGORY_COUNT]


def _expand_columns(values: Floats, source_indices: Ints, category_codes: Floats) -> Floats:
    columns = values[:, source_indices]
    return np.where(np.isnan(category_codes), columns, columns == category_codes)
