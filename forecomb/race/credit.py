"""Shares from abilities, abilities from shares, and the tilt that composes the two."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from forecomb.arrays import Floats
from forecomb.checks import check_number
from forecomb.race.independent import IndependentSolver
from forecomb.race.inputs import parse_abilities, parse_weights
from forecomb.race.laws import Draws, Law, build_solver


class Credit(NamedTuple):
    """The result of `tilt_with_outside`. In each race, `shares` and `outside` together sum to 1.

    Attributes
    ----------
    shares : array of shape (n_contributors,) or (n_races, n_contributors)
        The contributors' shares.
    outside : float or array of shape (n_races,)
        The share of the outside option.
    """

    shares: Floats
    outside: Floats


def win_probabilities(
    abilities: ArrayLike, corr: ArrayLike | None = None, *, law: Law | None = None, draws: int | None = None
) -> Floats:
    """Compute the shares W(θ)ᵢ = P(θᵢ + ηᵢ = maxⱼ (θⱼ + ηⱼ)), for abilities θ and noise η.

    `corr` may be singular or indefinite. Exact duplicates race as one contributor, and those of equal ability
    split its share equally. See Peter Cotton, "Winning Probabilities as Credit".

    Parameters
    ----------
    abilities : array of shape (n_contributors,) or (n_races, n_contributors)
        θ. Higher values win more often, and −inf excludes a contributor.
    corr : array of shape (n_contributors, n_contributors), optional
        The correlation matrix of η, or one matrix per race along a leading axis. By default η is independent.
    law : Law, optional
        The distribution of η. The default is `Gaussian()`.
    draws : int, optional
        The number of draws of a sampled race, rounded up to a power of 2. More draws reduce the error.

    Returns
    -------
    array with the shape of `abilities`
        Shares that sum to 1 in each race.

    Examples
    --------
    >>> from forecomb import race
    >>> race.win_probabilities([1, 0]).round(2)
    array([0.76, 0.24])
    """
    batch, shape = parse_abilities(abilities)
    return build_solver(batch, corr, law, draws).compute_shares(batch, 1.0).reshape(shape)


def calibrate(
    weights: ArrayLike, corr: ArrayLike | None = None, *, law: Law | None = None, draws: int | None = None
) -> Floats:
    """Compute the abilities θ = W⁻¹(w / Σw), whose win probabilities are proportional to `weights`.

    Parameters
    ----------
    weights : array of shape (n_contributors,) or (n_races, n_contributors)
        w, non-negative and on any scale. Unequal weights on exact duplicates raise `InputError`.
    corr, law, draws
        As for `win_probabilities`.

    Returns
    -------
    array with the shape of `weights`
        Abilities with mean 0. A weight of 0 gives −inf, which is excluded from the mean.

    Examples
    --------
    >>> from forecomb import race
    >>> race.calibrate([0.76, 0.24, 0]).round(2)
    array([ 0.5, -0.5, -inf])
    """
    batch, shape = parse_weights(weights, "weights")
    return build_solver(batch, corr, law, draws).calibrate(batch).reshape(shape)


def tilt(
    benchmark: ArrayLike,
    corr: ArrayLike | None = None,
    temperature: float = 1.0,
    *,
    law: Law | None = None,
    reference: ArrayLike | None = None,
    reference_law: Law | None = None,
    draws: int | None = None,
) -> Floats:
    """Compute W(W₀⁻¹(benchmark) / temperature), which reduces the weights of correlated contributors.

    The abilities are calibrated under the reference race W₀, and then raced under W. See Peter Cotton,
    "Winning Probabilities as Credit".

    Parameters
    ----------
    benchmark : array of shape (n_contributors,) or (n_races, n_contributors)
        Each contributor's standalone score, non-negative and on any scale.
    corr, law, draws
        The race W, as for `win_probabilities`.
    temperature : float
        Values below 1 concentrate the shares, and values above 1 flatten them.
    reference, reference_law
        The correlation matrix and the law of W₀. By default its noise is independent and Gaussian.

    Returns
    -------
    array with the shape of `benchmark`
        Shares that sum to 1 in each race.

    Examples
    --------
    >>> from forecomb import race
    >>> near_duplicates = [[1, 0.99, 0], [0.99, 1, 0], [0, 0, 1]]
    >>> race.tilt([0.25, 0.25, 0.5], near_duplicates).round(1)
    array([0.2, 0.2, 0.6])
    """
    batch, shape = parse_weights(benchmark, "benchmark")
    check_number("temperature", temperature, 0, exclusive_low=True, exclusive_high=True, required=True)
    solver = build_solver(batch, corr, law, draws)
    if reference is None and reference_law is None:
        abilities = IndependentSolver().calibrate(batch, solver.calibration_tolerance)
    else:
        abilities = build_solver(batch, reference, reference_law, draws).calibrate(batch)
    return solver.compute_shares(abilities, float(temperature)).reshape(shape)


def tilt_with_outside(
    benchmark: ArrayLike,
    corr: ArrayLike | None = None,
    temperature: float = 1.0,
    *,
    outside: float,
    law: Law | None = None,
    draws: int | None = None,
) -> Credit:
    """Compute `tilt` with an outside option: one more contributor, which is independent of the others.

    For a benchmark b, the extended benchmark is ((1 − outside) · b / Σb, outside).

    Parameters
    ----------
    benchmark, corr, temperature, law, draws
        As for `tilt`.
    outside : float
        The outside option's share of the benchmark, in [0, 1).

    Returns
    -------
    Credit
        The contributors' `shares`, and the share of the `outside` option.

    Examples
    --------
    >>> from forecomb import race
    >>> race.tilt_with_outside([3, 1], outside=0.2).shares.round(2)
    array([0.6, 0.2])
    """
    batch, shape = parse_weights(benchmark, "benchmark")
    check_number("temperature", temperature, 0, exclusive_low=True, exclusive_high=True, required=True)
    check_number("outside", outside, 0, 1, exclusive_high=True, required=True)
    solver = build_solver(batch, corr, law, draws).add_outside_option()
    # Dividing by the maximum first keeps the sum from overflowing.
    weights = batch / batch.max(axis=1, keepdims=True)
    weights *= (1 - outside) / weights.sum(axis=1, keepdims=True)
    weights = np.pad(weights, ((0, 0), (0, 1)), constant_values=outside)
    abilities = IndependentSolver().calibrate(weights, solver.calibration_tolerance)
    shares = solver.compute_shares(abilities, float(temperature))
    return Credit(shares[:, :-1].reshape(shape), shares[:, -1].reshape(shape[:-1])[()])


def win_frequency(performances: ArrayLike, *, weights: ArrayLike | None = None) -> Floats:
    """Compute the weighted fraction of draws in which each contributor has the maximum performance.

    Ties split a draw equally. Unlike in `tilt`, the slightly better of two near duplicates wins every draw.

    Parameters
    ----------
    performances : array of shape (n_draws, n_contributors) or (n_races, n_draws, n_contributors)
        Higher values are better. NaN excludes a contributor from a draw.
    weights : array of shape (n_draws,), optional
        The non-negative weight of each draw.

    Returns
    -------
    array of shape (n_contributors,) or (n_races, n_contributors)
        Fractions that sum to 1 in each race.

    Examples
    --------
    >>> from forecomb import race
    >>> race.win_frequency([[2, 1], [3, 3]])
    array([0.75, 0.25])
    """
    law = Draws(performances, weights=weights)
    *batch_shape, _, contributor_count = law.noise.shape
    return win_probabilities(np.zeros((*batch_shape, contributor_count)), law=law)
