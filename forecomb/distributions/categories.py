"""Pool probabilities over categories.

`members` has the shape (n_categories, n_models, n_rows), and is NaN where a model gave no forecast. `weights`
has the shape (n_models, n_rows), and pooled `probabilities` have the shape (n_categories, n_rows).
"""

import numpy as np

from forecomb.arrays import Floats

# Added, divided by the number of categories, before a logarithm, so that one member's 0 is not a veto.
LOG_OFFSET = 0.02
# A pooled probability is at least this fraction of the largest member's.
_MIN_MEMBER_FRACTION = 1e-9


def compute_expected_indices(probabilities: Floats) -> Floats:
    """Return Σₖ k · `probabilities[k]`, which for a binary event is its probability."""
    return np.einsum("k,k...->...", np.arange(len(probabilities), dtype=np.float64), probabilities)


def pool_linearly(members: Floats, weights: Floats) -> Floats:
    """Return Σₘ wₘ · pₘ, which is 0 in a row without weights."""
    return np.einsum("kmr,mr->kr", np.where(weights != 0, members, 0.0), weights)


def pool_equally(members: Floats) -> Floats:
    """Return the mean of the members, which is 0 in a row without any."""
    is_present = ~np.isnan(members[0])
    return pool_linearly(members, is_present / np.maximum(is_present.sum(axis=0), 1))


def pool_logarithmically(members: Floats, weights: Floats) -> Floats:
    """Return the normalized Πₘ (pₘ + c) ^ wₘ − c, for c = `LOG_OFFSET` / n_categories.

    Subtracting c again makes the pool of equal members equal to them.
    """
    offset = LOG_OFFSET / len(members)
    geometric_means = np.exp(pool_linearly(np.log(members + offset), weights))
    return normalize_probabilities(np.maximum(geometric_means - offset, 0))


def normalize_probabilities(values: Floats) -> Floats:
    """Divide the non-negative `values` by their sum over the first axis. A sum of 0 gives equal values."""
    sums = values.sum(axis=0)
    return np.divide(values, sums, out=np.full(values.shape, 1 / len(values)), where=sums != 0)


def match_support(probabilities: Floats, members: Floats) -> Floats:
    """Normalize `probabilities` so that each is exactly 0 or 1 only if every member's is.

    A row without members is NaN.
    """
    largest = np.fmax.reduce(members, axis=1)
    floors = np.maximum(_MIN_MEMBER_FRACTION * largest, np.finfo(np.float64).tiny)
    bounded = normalize_probabilities(np.where(largest == 0, 0.0, np.maximum(probabilities, floors)))
    return np.where(np.fmin.reduce(members, axis=1) < 1, np.minimum(bounded, np.nextafter(1, 0)), bounded)
