"""The potential whose gradient is the shares, its Hessian, and the groups of substitutes that it implies."""

import numpy as np
from numpy.typing import ArrayLike

from forecomb.arrays import Floats, Ints
from forecomb.checks import check_number
from forecomb.race.independent import IndependentSolver
from forecomb.race.inputs import MAX_JACOBIAN_CONTRIBUTORS, parse_abilities, validate_contributor_count
from forecomb.race.laws import Law, build_solver
from forecomb.race.solver import SubstitutionRates

# Added to a share in the denominator of its elasticity, so that sampling noise in a tiny share has no effect.
_SHARE_OFFSET = 1e-4


def potential(
    abilities: ArrayLike, corr: ArrayLike | None = None, *, law: Law | None = None, draws: int | None = None
) -> Floats:
    """Compute the expected maximum performance G(θ) = E maxᵢ (θᵢ + ηᵢ), whose gradient is the shares W(θ).

    Parameters
    ----------
    abilities, corr, law, draws
        As for `win_probabilities`.

    Returns
    -------
    float or array of shape (n_races,)
        G(θ) for each race.

    Examples
    --------
    >>> from forecomb import race
    >>> print(race.potential([0, 0]).round(3))
    0.564
    """
    batch, shape = parse_abilities(abilities)
    solver = build_solver(batch, corr, law, draws)
    potentials = np.array([solver.compute_potential(race_index, row) for race_index, row in enumerate(batch)])
    return potentials.reshape(shape[:-1])[()]


def jacobian(
    abilities: ArrayLike, corr: ArrayLike | None = None, *, law: Law | None = None, draws: int | None = None
) -> Floats:
    """Compute the Jacobian Jᵢⱼ = ∂W(θ)ᵢ/∂θⱼ under a continuous law.

    Exact duplicates are merged, and each merged entry is divided equally among them. The sum of their columns
    is therefore the derivative for a joint change of their abilities.

    Parameters
    ----------
    abilities, corr, law, draws
        As for `win_probabilities`.

    Returns
    -------
    array of shape (n_contributors, n_contributors) or (n_races, n_contributors, n_contributors)
        A symmetric matrix for each race, whose rows sum to 0.

    Examples
    --------
    >>> from forecomb import race
    >>> race.jacobian([0, 0]).round(2)
    array([[ 0.28, -0.28],
           [-0.28,  0.28]])
    """
    batch, shape = parse_abilities(abilities)
    contributor_count = shape[-1]
    validate_contributor_count(contributor_count, MAX_JACOBIAN_CONTRIBUTORS, "jacobian")
    solver = build_solver(batch, corr, law, draws)
    jacobians = np.zeros((*batch.shape, contributor_count))
    for race_index, row in enumerate(batch):
        cluster_indices, rates = solver.compute_substitution_rates(race_index, row)
        is_active = cluster_indices >= 0
        active_clusters = cluster_indices[is_active]
        cluster_sizes = np.bincount(active_clusters)
        entries = (np.diag(rates.sum(axis=1)) - rates) / np.outer(cluster_sizes, cluster_sizes)
        jacobians[race_index][np.ix_(is_active, is_active)] = entries[
            np.ix_(active_clusters, active_clusters)
        ]
    return jacobians.reshape((*shape, contributor_count))


def redundancy_groups(
    abilities: ArrayLike,
    corr: ArrayLike | None = None,
    *,
    threshold: float = 2.0,
    law: Law | None = None,
    draws: int | None = None,
) -> Ints:
    """Group the contributors that are substitutes for each other.

    The elasticity eᵢ is Jᵢᵢ/wᵢ, divided by its value among equal, independent contributors. The closeness
    cᵢⱼ is −Jᵢⱼ, divided by the largest such entry of i or j. Two contributors are linked if
    cᵢⱼ · min(eᵢ, eⱼ) > `threshold`, and the groups are the connected components. A contributor's share barely
    depends on one that it dominates, so such a pair is not linked at any correlation.

    Parameters
    ----------
    abilities, corr, law, draws
        As for `win_probabilities`.
    threshold : float
        Higher values link fewer pairs. In a race of two equal contributors with correlation ρ, the score is
        1/√(1 − ρ), so they are linked if ρ > 1 − 1/threshold².

    Returns
    -------
    integer array with the shape of `abilities`
        Group labels, numbered from 0 in order of first appearance.

    Examples
    --------
    >>> from forecomb import race
    >>> near_duplicates = [[1, 0.99, 0], [0.99, 1, 0], [0, 0, 1]]
    >>> race.redundancy_groups([0, 0, 0], near_duplicates)
    array([0, 0, 1])
    """
    batch, shape = parse_abilities(abilities)
    validate_contributor_count(shape[-1], MAX_JACOBIAN_CONTRIBUTORS, "redundancy_groups")
    check_number("threshold", threshold, 0, exclusive_low=True, exclusive_high=True, required=True)
    solver = build_solver(batch, corr, law, draws)
    labels = np.empty(batch.shape, np.int64)
    for race_index, shares in enumerate(solver.compute_shares(batch, 1.0)):
        substitution = solver.compute_substitution_rates(race_index, batch[race_index])
        labels[race_index] = _label_groups(substitution, shares, threshold)
    return labels.reshape(shape)


def _label_groups(substitution: SubstitutionRates, shares: Floats, threshold: float) -> Ints:
    from scipy.sparse.csgraph import connected_components

    cluster_indices, rates = substitution
    is_active, cluster_count = cluster_indices >= 0, len(rates)
    # Among equal, independent contributors, Jᵢᵢ/wᵢ equals the expected maximum.
    reference_elasticity = IndependentSolver().compute_potential(0, np.zeros(max(cluster_count, 2)))
    cluster_shares = np.bincount(cluster_indices[is_active], shares[is_active])
    elasticities = rates.sum(axis=1) / (cluster_shares + _SHARE_OFFSET) / reference_elasticity
    max_rates = np.maximum.outer(rates.max(axis=1), rates.max(axis=1))
    is_linked = rates * np.minimum.outer(elasticities, elasticities) > threshold * max_rates
    _, cluster_components = connected_components(is_linked)
    singleton_components = cluster_count + np.arange(len(is_active))
    components = np.where(is_active, cluster_components[cluster_indices], singleton_components)
    labels: dict[int, int] = {}
    return np.array([labels.setdefault(component, len(labels)) for component in components.tolist()])
