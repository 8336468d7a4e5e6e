import itertools
import math

import numpy as np
import pytest
from scipy import integrate, stats

from forecomb import race
from tests.race.oracles import compute_central_differences, make_random_corr, select_contributors

PRECISE = race.Gaussian(precise=True)


def make_block_corr(blocks, within, between=0.0):
    is_same_block = np.equal.outer(blocks, blocks)
    return np.where(np.eye(len(blocks)), 1, np.where(is_same_block, within, between))


@pytest.mark.parametrize(("rho", "tolerance"), [(None, 1e-9), (0.7, 5e-4)])
def test_potential_of_two_contributors_matches_clarks_formula(rho, tolerance):
    difference_std = np.sqrt(2 - 2 * (rho or 0))
    expected = (
        3 + 0.5 * stats.norm.cdf(0.5 / difference_std) + difference_std * stats.norm.pdf(0.5 / difference_std)
    )
    corr = rho and [[1, rho], [rho, 1]]
    assert race.potential([3.5, 3], corr) == pytest.approx(expected, abs=tolerance)


def test_potential_of_three_equal_abilities_matches_closed_form():
    assert race.potential([0, 0, -np.inf, 0]) == pytest.approx(1.5 / np.sqrt(np.pi), abs=1e-9)


@pytest.mark.parametrize(
    ("law", "tolerance"), [(None, 1e-3), (race.StudentT(4), 1e-3), (race.Factor(np.zeros((70, 1))), 1e-5)]
)
def test_shares_are_the_gradient_of_the_potential(law, tolerance):
    rng = np.random.default_rng(0)
    is_factor_law = isinstance(law, race.Factor)
    abilities, corr = (
        (rng.normal(size=70), None) if is_factor_law else (rng.normal(size=5), make_random_corr(rng, 5))
    )
    gradient = compute_central_differences(
        lambda point: race.potential(point, corr, law=law), abilities, 1e-3
    )
    np.testing.assert_allclose(gradient, race.win_probabilities(abilities, corr, law=law), atol=tolerance)


def test_independent_jacobian_matches_finite_differences():
    abilities = np.random.default_rng(1).normal(size=9)
    expected = compute_central_differences(race.win_probabilities, abilities, 1e-4)
    np.testing.assert_allclose(race.jacobian(abilities), expected, atol=1e-6)


@pytest.mark.parametrize("df", [None, 3])
@pytest.mark.parametrize("rho", [-1, 0.3, 0.999])
def test_jacobian_of_two_contributors_matches_closed_form(rho, df):
    difference_std = np.sqrt(2 - 2 * rho)
    rate = (stats.t(df) if df else stats.norm).pdf(0.1 / difference_std) / difference_std
    jacobian = race.jacobian([0.1, 0], [[1, rho], [rho, 1]], law=df and race.StudentT(df))
    np.testing.assert_allclose(jacobian, [[rate, -rate], [-rate, rate]], rtol=1e-4)


@pytest.mark.parametrize(("size", "row_count"), [(3, 24), (6, 24), (6, 4), (20, 24)])
def test_correlated_jacobian_matches_finite_differences(size, row_count):
    rng = np.random.default_rng(size)
    abilities, corr = rng.normal(size=size) / 3, make_random_corr(rng, size, row_count)
    expected = compute_central_differences(
        lambda point: race.win_probabilities(point, corr, law=PRECISE), abilities, 0.02
    )
    jacobian = race.jacobian(abilities, corr)
    np.testing.assert_allclose(jacobian, expected, atol=0.01)
    assert (jacobian == jacobian.T).all()
    np.testing.assert_allclose(jacobian.sum(axis=1), 0, atol=1e-14)


def test_student_t_jacobian_matches_finite_differences():
    rng = np.random.default_rng(2)
    abilities, corr, law = rng.normal(size=4), make_random_corr(rng, 4), race.StudentT(3)
    expected = compute_central_differences(
        lambda point: race.win_probabilities(point, corr, law=law, draws=2**18), abilities, 0.05
    )
    np.testing.assert_allclose(race.jacobian(abilities, corr, law=law), expected, atol=4e-3)


def test_factor_jacobian_with_zero_loadings_equals_independent_jacobian():
    abilities = np.random.default_rng(3).normal(size=70) / 2
    jacobian = race.jacobian(abilities, law=race.Factor(np.zeros((70, 1))))
    np.testing.assert_allclose(jacobian, race.jacobian(abilities), atol=5e-3)


def test_jacobian_merges_duplicates_and_excludes_inactive_contributors():
    corr, source_indices = make_random_corr(np.random.default_rng(4), 4), [0, 1, 1, 2, 3, 0]
    jacobian = race.jacobian([0.2, 0, 0, 0.1, -np.inf, -1], select_contributors(corr, source_indices))
    membership = np.equal.outer(range(3), source_indices)
    np.testing.assert_allclose(
        membership @ jacobian @ membership.T, race.jacobian([0.2, 0, 0.1], corr[:3, :3]), atol=1e-12
    )
    assert (jacobian[1] == jacobian[2]).all() and not jacobian[4:].any()


@pytest.mark.parametrize(
    "blocks", [[0, 0], [0, 1, 0, 2, 1, 3], [0] * 6 + list(range(1, 21)), [0] * 40 + [1, 2, 2]]
)
@pytest.mark.parametrize(("within", "between"), [(0.98, 0), (0.995, 0.5), (1, 0.3)])
def test_redundancy_groups_recover_near_duplicate_blocks(blocks, within, between):
    assert (
        race.redundancy_groups(np.zeros(len(blocks)), make_block_corr(blocks, within, between)).tolist()
        == blocks
    )


@pytest.mark.parametrize("size", [1, 2, 8, 100])
def test_independent_contributors_are_never_substitutes(size):
    abilities = np.random.default_rng(size).normal(size=(6, size)) * np.c_[[0, 0.1, 0.5, 1, 2, 5]]
    assert (race.redundancy_groups(abilities) == np.arange(size)).all()
    assert (race.redundancy_groups(abilities, np.eye(size)) == np.arange(size)).all()


def test_dominated_contributor_is_not_grouped_with_correlated_winner():
    corr = make_block_corr([0, 0, 0, 1, 2], 0.97)
    assert race.redundancy_groups([0, 0, -0.6, 0, -np.inf], corr).tolist() == [0, 0, 1, 2, 3]
    assert race.redundancy_groups([0, -0.6], corr[:2, :2]).tolist() == [0, 1]


def test_aumann_shapley_matches_quadrature():
    abilities = np.array([9, 8.5, -20, 1])
    path_shares = integrate.quad_vec(lambda t: race.win_probabilities(t * abilities), 0, 1, epsabs=1e-10)[0]
    np.testing.assert_allclose(race.aumann_shapley(abilities), abilities * path_shares, atol=1e-8)
    np.testing.assert_allclose(race.aumann_shapley(abilities, np.eye(4)), abilities * path_shares, atol=0.02)


@pytest.mark.parametrize("solver_name", ["independent", "gaussian", "student", "grid", "sampled", "draws"])
def test_aumann_shapley_sums_to_the_increase_in_potential(solver_name):
    rng = np.random.default_rng(5)
    source_indices = [*range(69), 0]
    abilities, corr = (
        rng.normal(size=69)[source_indices],
        select_contributors(make_random_corr(rng, 69), source_indices),
    )
    abilities[[0, -1]], abilities[5] = 2, -np.inf
    corr, law = {
        "independent": (None, None),
        "gaussian": (corr, None),
        "student": (corr, race.StudentT(4)),
        "grid": (None, race.Factor(rng.uniform(-0.6, 0.6, (69, 1))[source_indices])),
        "sampled": (None, race.Factor(np.eye(4)[rng.integers(4, size=69)][source_indices])),
        "draws": (None, race.Draws(rng.integers(3, size=(25, 69))[:, source_indices])),
    }[solver_name]
    values = race.aumann_shapley(abilities, corr, law=law)
    zero_abilities = np.where(abilities > -np.inf, 0, -np.inf)
    assert values.sum() == pytest.approx(
        race.potential(abilities, corr, law=law) - race.potential(zero_abilities, corr, law=law), abs=1e-7
    )
    assert values[0] == values[-1] and values[5] == 0


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("shift", [-10, 0])
def test_max_shapley_matches_enumeration(size, shift):
    sample = np.random.default_rng(size).normal(shift, 1, (30, size)).round(1)
    expected = np.zeros(size)
    for order in map(list, itertools.permutations(range(size))):
        expected[order] += np.diff(np.maximum.accumulate(sample[:, order], axis=1).mean(axis=0), prepend=0)
    np.testing.assert_allclose(race.max_shapley(sample), expected / math.factorial(size), atol=1e-12)
