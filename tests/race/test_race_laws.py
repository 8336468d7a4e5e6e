import numpy as np
import pytest
from scipy import stats

from forecomb import InputError, race
from tests.race.oracles import compute_orthant_shares, make_random_corr, select_contributors, simulate_shares

PRECISE = race.Gaussian(precise=True)


def compute_implied_corr(loadings):
    return loadings @ loadings.T + np.diag(1 - np.square(loadings).sum(axis=1))


@pytest.mark.parametrize("df", [1, 3, 30])
def test_student_t_matches_its_closed_form_and_scipy(df):
    shares = race.win_probabilities([1.5, 0], [[1, 0.5], [0.5, 1]], law=race.StudentT(df))
    assert shares[0] == pytest.approx(stats.t.cdf(1.5, df), abs=2e-3)
    rng = np.random.default_rng(df)
    abilities, corr = rng.normal(size=4), make_random_corr(rng, 4)
    shares = race.win_probabilities(abilities, corr, law=race.StudentT(df))
    np.testing.assert_allclose(shares, compute_orthant_shares(abilities, corr, df), atol=6e-3)


@pytest.mark.parametrize(
    ("size", "rank", "tolerance"), [(8, 2, 6e-3), (70, 1, 4e-5), (70, 2, 4e-5), (70, 3, 4e-5), (70, 6, 4e-3)]
)
def test_factor_law_matches_the_dense_race(size, rank, tolerance):
    rng = np.random.default_rng(rank)
    abilities, loadings = rng.normal(size=size) / 2, rng.uniform(-0.8, 0.8, (size, rank)) / np.sqrt(rank)
    abilities[3] = -np.inf
    law = race.Factor(loadings)
    expected = race.win_probabilities(abilities, compute_implied_corr(loadings), law=PRECISE, draws=2**16)
    np.testing.assert_allclose(race.win_probabilities(abilities, law=law), expected, atol=tolerance)
    assert race.potential(abilities, law=law) == pytest.approx(
        race.potential(abilities, compute_implied_corr(loadings)), abs=0.01
    )


def test_constant_loadings_equal_independent_race_at_lower_temperature():
    abilities = np.random.default_rng(0).normal(size=5000) / 2
    shares = race.win_probabilities(abilities, law=race.Factor(np.full((5000, 1), 0.8)))
    np.testing.assert_allclose(shares, race.win_probabilities(abilities / 0.6), atol=1e-9)


def test_duplicates_in_large_factor_race_get_equal_shares():
    rng = np.random.default_rng(1)
    loadings = rng.uniform(-0.5, 0.5, (100, 2))
    loadings[[0, 50, 99]] = 0.6, 0.8
    shares = race.win_probabilities(np.zeros(100), law=race.Factor(loadings))
    expected = simulate_shares(rng, np.zeros(100), compute_implied_corr(loadings), 200_000)
    assert shares[0] == shares[50] == shares[99] == pytest.approx(expected[[0, 50, 99]].sum() / 3, abs=1e-3)


def test_low_rank_uses_leading_components_and_preserves_duplicates():
    rng = np.random.default_rng(2)
    corr, weights = make_random_corr(rng, 6), rng.uniform(1, 2, 6)
    eigenvalues, eigenvectors = np.linalg.eigh(corr)
    expected = race.tilt(weights, compute_implied_corr(eigenvectors[:, -2:] * np.sqrt(eigenvalues[-2:])))
    np.testing.assert_allclose(race.tilt(weights, corr, law=race.LowRank(2)), expected, atol=3e-4)
    np.testing.assert_allclose(
        race.tilt(weights, corr, law=race.LowRank(9)), race.tilt(weights, corr), atol=3e-4
    )
    shares = race.tilt(np.ones(4), select_contributors(corr, [0, 1, 2, 2]), law=race.LowRank(1))
    assert shares[2] == shares[3] < 0.2


def test_draws_law_handles_missing_values_and_ties():
    noise = [[1, 0, 0], [2, 2, 0], [np.nan, -5, -6], [np.nan] * 3]
    np.testing.assert_allclose(race.win_frequency(noise), [1.5 / 3, 1.5 / 3, 0])
    np.testing.assert_allclose(race.win_frequency(noise, weights=[2, 0, 1, 9]), [2 / 3, 1 / 3, 0])
    np.testing.assert_allclose(
        race.win_probabilities([0, -np.inf, 1.5], law=race.Draws(noise)), [1 / 3, 0, 2 / 3]
    )


def test_of_losses_negates_and_standardizes_losses():
    losses = np.random.default_rng(3).gamma(2, [1, 1e-200, 1e200], (30, 3))
    expected = -stats.zscore(losses / [1, 1e-200, 1e200])
    padded = np.pad(
        np.c_[losses, np.full(30, 0.1), np.full(30, np.nan)], ((0, 2), (0, 0)), constant_values=np.nan
    )
    noise = race.Draws.of_losses(padded).noise
    np.testing.assert_allclose(noise[:30], np.c_[expected, np.zeros((30, 2))], atol=1e-12)
    assert np.isnan(noise[30:]).all()


def test_every_law_accepts_per_race_parameters():
    rng = np.random.default_rng(4)
    weights, corr = rng.uniform(1, 2, (3, 70)), np.array([make_random_corr(rng, 70) for _ in range(3)])
    loadings, windows = rng.uniform(-0.5, 0.5, (3, 70, 2)), rng.normal(size=(3, 40, 70))
    lengths = [40, 7, 19]
    windows[np.arange(40) >= np.c_[lengths]] = np.nan
    for batch_corr, batch_law, last_corr, last_law in [
        (corr, race.StudentT(5), corr[-1], race.StudentT(5)),
        (corr, race.LowRank(2), corr[-1], race.LowRank(2)),
        (None, race.Factor(loadings), None, race.Factor(loadings[-1])),
        (None, race.Draws.of_losses(windows), None, race.Draws.of_losses(windows[-1, : lengths[-1]])),
    ]:
        for function in (race.tilt, race.aumann_shapley, race.potential):
            batch_result = function(weights, batch_corr, law=batch_law)
            np.testing.assert_allclose(
                batch_result[-1], function(weights[-1], last_corr, law=last_law), atol=1e-12
            )


@pytest.mark.parametrize(("law", "tolerance"), [(None, 1e-3), (race.StudentT(3), 1e-3), (PRECISE, 2e-5)])
@pytest.mark.parametrize("rho", [0, 0.9, 0.999, 0.999999])
def test_tilting_with_the_reference_law_returns_the_benchmark(law, tolerance, rho):
    weights, corr = np.array([0.3, 0.05, 0.2, 0.15, 0.2, 0.1 - 1e-9, 1e-9, 0]), np.eye(8)
    corr[0, 1] = corr[1, 0] = rho
    shares = race.tilt(weights, corr, law=law, reference=corr, reference_law=law)
    np.testing.assert_allclose(shares, weights, atol=tolerance)
    assert shares[-1] == 0


def test_correlated_calibration_recovers_true_abilities():
    rng = np.random.default_rng(5)
    abilities, corr = rng.normal(size=5) / 3, make_random_corr(rng, 5)
    weights = compute_orthant_shares(abilities, corr)
    np.testing.assert_allclose(race.calibrate(weights, corr), abilities - abilities.mean(), atol=0.03)
    np.testing.assert_allclose(
        race.calibrate(weights, corr, law=PRECISE), abilities - abilities.mean(), atol=5e-4
    )


@pytest.mark.parametrize("size", [2, 3, 12, 40])
@pytest.mark.parametrize("row_count", [3, 10, 100])
def test_correlated_calibration_converges_on_singular_and_indefinite_matrices(size, row_count):
    rng = np.random.default_rng(size + row_count)
    weights, corr = (
        rng.dirichlet(np.full(size, 0.3)),
        make_random_corr(rng, size, row_count, common_loading=0.5),
    )
    corr = corr.round(1).clip(-1, 0.9) + 0.1 * np.eye(size) if row_count == 10 else corr
    np.testing.assert_allclose(race.tilt(weights, corr, reference=corr), weights, atol=1e-3)


@pytest.mark.parametrize(
    ("rank", "max_loading", "tolerance"), [(1, 0.97, 1e-8), (2, 0.6, 1e-8), (5, 0.4, 1e-3)]
)
def test_calibration_round_trips_under_large_factor_law(rank, max_loading, tolerance):
    rng = np.random.default_rng(rank)
    weights, law = (
        rng.dirichlet(np.full(100, 0.2)),
        race.Factor(rng.uniform(-max_loading, max_loading, (100, rank))),
    )
    np.testing.assert_allclose(race.tilt(weights, law=law, reference_law=law), weights, atol=tolerance)


def test_calibration_under_draws_law_is_within_a_few_draws():
    rng = np.random.default_rng(6)
    weights, law = rng.dirichlet(np.ones(5)), race.Draws(1e4 * rng.exponential(size=(1000, 5)))
    np.testing.assert_allclose(race.tilt(weights, law=law, reference_law=law), weights, atol=3e-3)


def test_infeasible_weights_raise_input_error():
    corr = select_contributors(np.eye(2), [0, 1, 1])
    np.testing.assert_allclose(race.tilt([2, 1, 1], corr, reference=corr), [0.5, 0.25, 0.25], atol=1e-3)
    with pytest.raises(InputError, match="1 and 2 are exact duplicates"):
        race.calibrate([2, 1, 1.1], corr)
    noise = np.random.default_rng(7).normal(size=(200, 2))
    noise[20:, 0] = np.nan
    with pytest.raises(InputError, match="No abilities reproduce"):
        race.calibrate([1, 1], law=race.Draws(noise))


def test_outside_option_equals_an_extra_independent_contributor():
    corr = select_contributors(np.eye(2), [0, 0, 1])
    shares, outside = race.tilt_with_outside([2, 2, 1], corr, 0.5, outside=0.5)
    assert [*shares, outside] == race.tilt(
        [2, 2, 1, 5], select_contributors(np.eye(3), [0, 0, 1, 2]), 0.5
    ).tolist()
    np.testing.assert_allclose(race.tilt_with_outside([[3, 1]] * 2, outside=0.2).outside, [0.2, 0.2])
    assert (
        race.tilt_with_outside([2, 2, 1], corr, outside=0).shares.tolist()
        == race.tilt([2, 2, 1], corr).tolist()
    )
    assert race.tilt_with_outside(
        np.ones(70), law=race.Factor(np.zeros((70, 1))), outside=0.3
    ).outside == pytest.approx(0.3)
    assert race.tilt_with_outside([1], law=race.Draws([[1], [-1], [np.nan]]), outside=0.5).outside == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: race.StudentT(0.5), "df"),
        (lambda: race.potential([0, 0], law=race.StudentT(1)), "infinite"),
        (lambda: race.LowRank(0), "rank"),
        (lambda: race.tilt([1, 1], law=race.LowRank(1)), "Pass corr"),
        (lambda: race.tilt([1, 1], [[1, 0], [1, 1]], law=race.LowRank(1)), "symmetric"),
        (lambda: race.Factor([[0.9, 0.9]]), "at most 1"),
        (lambda: race.tilt([1, 1], law=race.Factor([[0.5]])), "shape"),
        (lambda: race.tilt([1], [[1]], law=race.Factor([[0.5]])), "corr must be None"),
        (lambda: race.Draws([[np.inf]]), "finite"),
        (lambda: race.Draws([[1]], weights=[-1]), "non-negative"),
        (lambda: race.tilt([1, 0], law=race.Draws([[np.nan, 1]])), "No draw"),
        (lambda: race.calibrate([1, 0], law=race.Draws([[np.nan, 1]])), "No draw"),
        (lambda: race.jacobian([0], law=race.Draws([[1]])), "no Jacobian"),
        (lambda: race.tilt([1], law="student"), "law must be"),
        (lambda: race.tilt_with_outside([1], outside=1), "outside"),
    ],
)
def test_invalid_law_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
