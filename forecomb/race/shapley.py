"""Two Shapley values to compare with the race. Both are in units of performance, not shares."""

import numpy as np
from numpy.typing import ArrayLike

from forecomb.arrays import Floats
from forecomb.errors import InputError
from forecomb.race.inputs import parse_abilities, to_float_array
from forecomb.race.laws import Law, build_solver
from forecomb.race.solver import BLOCK_VALUE_COUNT


def aumann_shapley(
    abilities: ArrayLike, corr: ArrayLike | None = None, *, law: Law | None = None, draws: int | None = None
) -> Floats:
    """Compute the Aumann-Shapley values θᵢ ∫₀¹ W(tθ)ᵢ dt of the potential G.

    Parameters
    ----------
    abilities, corr, law, draws
        As for `win_probabilities`.

    Returns
    -------
    array with the shape of `abilities`
        Values that sum to G(θ) − G(0) in each race. An ability of −inf gets 0.

    Examples
    --------
    >>> from forecomb import race
    >>> race.aumann_shapley([1, 0]).round(2)
    array([0.64, 0.  ])
    """
    batch, shape = parse_abilities(abilities)
    solver = build_solver(batch, corr, law, draws)
    values = np.where(batch > -np.inf, batch, 0.0)
    for race_index, row in enumerate(batch):
        values[race_index] *= solver.compute_path_shares(race_index, row)
    return values.reshape(shape)


def max_shapley(performances: ArrayLike) -> Floats:
    """Compute the exact Shapley values of the game v(S) = mean over draws of maxᵢ∈S Xᵢ, with v(∅) = 0.

    In each draw, every increment of the sorted performances is divided equally among the contributors at or
    above it. The first increment is from 0 and may be negative. The cost is O(n_draws · n · log n) for n
    contributors.

    Parameters
    ----------
    performances : array of shape (n_draws, n_contributors)
        X, which must be finite. Higher values are better.

    Returns
    -------
    array of shape (n_contributors,)
        Values that sum to the mean maximum performance.

    Examples
    --------
    >>> from forecomb import race
    >>> race.max_shapley([[3, 1]])
    array([2.5, 0.5])
    """
    sample = to_float_array(performances, "performances")
    if sample.ndim != 2 or not sample.size:
        raise InputError(f"performances must have shape (n_draws, n_contributors), not {sample.shape}.")
    if not (is_finite := np.isfinite(sample)).all():
        raise InputError(f"performances must be finite, but contains {sample[~is_finite][0]}.")
    draw_count, contributor_count = sample.shape
    block_size = max(BLOCK_VALUE_COUNT // contributor_count, 1)
    counts_at_or_above = np.arange(contributor_count, 0, -1)
    values = np.zeros(contributor_count)
    for start in range(0, draw_count, block_size):
        block = sample[start : start + block_size]
        order = block.argsort(axis=1)
        increments = np.diff(np.take_along_axis(block, order, axis=1), axis=1, prepend=0)
        sorted_values = (increments / counts_at_or_above).cumsum(axis=1)
        values += np.bincount(order.ravel(), sorted_values.ravel())
    return values / draw_count
