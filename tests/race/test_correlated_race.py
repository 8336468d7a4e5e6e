import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from forecomb import InputError, race
from tests.race.oracles import compute_orthant_shares, make_random_corr, select_contributors, simulate_shares

PRECISE = race.Gaussian(precise=True)
INDEFINITE = np.array([[1, 0.9, -0.6, 0.1], [0.9, 1, 0.9, 0.2], [-0.6, 0.9, 1, 0], [0.1, 0.2, 0, 1]])


@pytest.mark.parametrize(("law", "tolerance"), [(None, 5e-4), (PRECISE, 2e-5)])
@pytest.mark.parametrize("rho", [-1, -0.5, 0, 0.9, 0.9999])
def test_two_contributors_match_the_closed_form(rho, law, tolerance):
    shares = race.win_probabilities([0.02, 0], [[1, rho], [rho, 1]], law=law)
    assert shares[0] == pytest.approx(stats.norm.cdf(0.02 / np.sqrt(2 - 2 * rho)), abs=tolerance)


@pytest.mark.parametrize(("law", "tolerance"), [(None, 3e-3), (PRECISE, 1e-5)])
def test_three_equal_abilities_match_the_arcsine_formula(law, tolerance):
    corr = np.array([[1, 0.8, -0.2], [0.8, 1, 0.3], [-0.2, 0.3, 1]])
    expected = []
    for i, j, k in [(0, 1, 2), (1, 2, 0), (2, 0, 1)]:
        difference_corr = (1 - corr[i, j] - corr[i, k] + corr[j, k]) / (
            2 * np.sqrt((1 - corr[i, j]) * (1 - corr[i, k]))
        )
        expected.append(0.25 + np.arcsin(difference_corr) / (2 * np.pi))
    np.testing.assert_allclose(race.win_probabilities(np.zeros(3), corr, law=law), expected, atol=tolerance)


def test_more_draws_and_precise_law_converge_to_scipy():
    rng = np.random.default_rng(0)
    abilities, corr = rng.normal(size=6) / 2, make_random_corr(rng, 6)
    expected = compute_orthant_shares(abilities, corr)
    np.testing.assert_allclose(race.win_probabilities(abilities, corr), expected, atol=5e-3)
    np.testing.assert_allclose(race.win_probabilities(abilities, corr, draws=10**6), expected, atol=3e-4)
    np.testing.assert_allclose(race.win_probabilities(abilities, corr, law=PRECISE), expected, atol=4e-5)


@pytest.mark.parametrize("size", [2, 4, 5, 8, 10, 11, 32, 64, 65])
@pytest.mark.parametrize(("row_count", "common_loading"), [(6, 0), (24, 1), (200, 3)])
def test_error_is_below_that_of_16384_pseudorandom_draws(size, row_count, common_loading):
    rng = np.random.default_rng(size)
    race_count = 20 if size < 32 else 4
    corr = np.array([make_random_corr(rng, size, row_count, common_loading) for _ in range(race_count)])
    abilities = 0.2 * rng.normal(size=(race_count, size))
    expected = race.win_probabilities(abilities, corr, law=PRECISE)
    assert (
        np.square(race.win_probabilities(abilities, corr) - expected).sum()
        < (expected * (1 - expected)).sum() / 16384
    )


def test_singular_race_of_500_contributors_matches_simulation():
    rng = np.random.default_rng(1)
    abilities, corr, draws = 0.1 * rng.normal(size=500), make_random_corr(rng, 500), 100_000
    expected = simulate_shares(rng, abilities, corr, draws)
    squared_error = np.square(race.win_probabilities(abilities, corr) - expected).sum()
    assert squared_error < (expected * (1 - expected)).sum() * (1 / 16384 + 1 / draws)


@pytest.mark.parametrize("law", [None, PRECISE, race.StudentT(4)])
def test_exact_duplicates_split_one_share_equally(law):
    rng = np.random.default_rng(2)
    abilities, corr, source_indices = rng.normal(size=4) / 3, make_random_corr(rng, 4), [0, 0, 1, 2, 0, 3, 2]
    shares = race.win_probabilities(
        abilities[source_indices], select_contributors(corr, source_indices), law=law
    )
    deduplicated_shares = race.win_probabilities(abilities, corr, law=law)
    np.testing.assert_allclose(
        shares, (deduplicated_shares / np.bincount(source_indices))[source_indices], rtol=1e-12
    )


def test_weaker_duplicate_gets_zero_unless_within_tie_tolerance():
    assert race.win_probabilities([0, 0.01], np.ones((2, 2))).tolist() == [0, 1]
    assert race.tilt([0.1 + 0.2, 0.3], np.ones((2, 2)), 1e-9).tolist() == [0.5, 0.5]


def test_zero_weight_contributor_and_its_correlations_are_ignored():
    corr = make_random_corr(np.random.default_rng(3), 5)
    expected = race.tilt([4, 3, 2, 1], select_contributors(corr, [1, 2, 3, 4]))
    corr[0] = corr[:, 0] = np.nan
    assert race.tilt([0, 4, 3, 2, 1], corr).tolist() == [0, *expected]


def test_indefinite_matrix_is_projected_to_valid_differences():
    abilities, centering = np.array([0.1, 0.3, 0, -0.2]), np.eye(4) - 1 / 4
    eigenvalues, eigenvectors = np.linalg.eigh(centering @ INDEFINITE @ centering)
    assert eigenvalues[0] < -0.1
    expected = simulate_shares(
        np.random.default_rng(0), abilities, eigenvectors * eigenvalues.clip(0) @ eigenvectors.T, 10**6
    )
    for law in (None, PRECISE):
        np.testing.assert_allclose(
            race.win_probabilities(abilities, INDEFINITE, law=law), expected, atol=5e-3
        )
    duplicated_shares = race.win_probabilities(
        abilities[[0, 1, 1, 2, 3]], select_contributors(INDEFINITE, [0, 1, 1, 2, 3])
    )
    np.testing.assert_allclose(
        np.bincount([0, 1, 1, 2, 3], duplicated_shares), race.win_probabilities(abilities, INDEFINITE)
    )


def test_shares_are_continuous_from_definite_to_indefinite_corr():
    rng = np.random.default_rng(4)
    singular, off_diagonal = make_random_corr(rng, 8, row_count=5), make_random_corr(rng, 8) - np.eye(8)
    corr_path = singular + np.linspace(-1e-3, 1e-3, 401)[:, None, None] * (
        off_diagonal - singular + np.eye(8)
    )
    shares = race.tilt(np.tile(rng.uniform(1, 2, 8), (401, 1)), corr_path)
    assert np.abs(np.diff(shares, axis=0)).max() < 2e-3


def test_shares_are_continuous_as_a_near_duplicate_is_perturbed():
    rng = np.random.default_rng(5)
    data, direction = rng.normal(size=(6, 12)), rng.normal(size=12)
    corr_path = []
    for offset in np.linspace(-1e-3, 1e-3, 200):
        data[1] = data[0] + offset * direction
        corr_path.append(np.corrcoef(data))
    assert np.abs(np.diff(race.tilt(np.ones((200, 6)), corr_path), axis=0)).max() < 2e-3


@pytest.mark.parametrize("size", [8, 70])
def test_results_are_independent_of_thread_count_and_batch(size, monkeypatch):
    rng = np.random.default_rng(6)
    race_count = 2400 // size
    weights = rng.dirichlet(np.ones(size), race_count) * (rng.random((race_count, size)) > 0.1)
    corr = np.array([make_random_corr(rng, size).round(rng.choice([1, 15])) for _ in range(race_count)])
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("FORECOMB_THREADS", threads)
        results.append(race.tilt(weights, corr))
    assert (results[0] == results[1]).all()
    assert (
        results[0][::7] == [race.tilt(*arguments) for arguments in zip(weights[::7], corr[::7], strict=True)]
    ).all()
    assert (race.tilt(weights, corr[0]) == race.tilt(weights, np.broadcast_to(corr[0], corr.shape))).all()


@pytest.mark.parametrize("law", [None, PRECISE, race.StudentT(1), race.LowRank(2)])
@pytest.mark.parametrize("temperature", [5e-324, 1e-9, 1, 1e308])
@pytest.mark.parametrize("corr", [np.eye(4), np.ones((4, 4)), INDEFINITE])
def test_extreme_benchmarks_and_temperatures_give_valid_shares(law, temperature, corr):
    weights = np.array([[1, 1e-300, 5e-324, 0], [0, 0, 1, 0], [1e308, 1e308, 1, 1e-308], [5e-324] * 4])
    shares = race.tilt(weights, corr, temperature, law=law)
    np.testing.assert_allclose(shares.sum(axis=1), 1, rtol=1e-12)
    assert (shares >= 0).all() and (shares[weights == 0] == 0).all()


@pytest.mark.parametrize("law", [None, PRECISE, race.StudentT(3), race.LowRank(2)])
def test_single_contributor_and_empty_batch_are_supported(law):
    assert race.tilt([2], [[1]], law=law).tolist() == [1]
    assert race.calibrate([2], [[1]], law=law).tolist() == [0]
    assert race.jacobian([2], [[1]], law=law).tolist() == [[0]]
    assert race.potential([2], [[1]], law=law) == 2
    assert race.tilt(np.ones((0, 3)), np.ones((0, 3, 3)), law=law).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: race.calibrate([1, -1]), "non-negative"),
        (lambda: race.calibrate([[1, 1], [1, np.nan]]), r"finite.*race 1"),
        (lambda: race.tilt([[1, 1], [0, 0]]), r"benchmark must not be all zero \(race 1"),
        (lambda: race.calibrate([]), "shape"),
        (lambda: race.calibrate(["a"]), "real numbers"),
        (lambda: race.calibrate([1j]), "real numbers"),
        (lambda: race.calibrate([[1], [1, 2]]), "real numbers"),
        (lambda: race.win_probabilities([np.inf, 0]), "finite"),
        (lambda: race.win_probabilities([-np.inf]), "not all"),
        (lambda: race.tilt([1, 1], np.eye(3)), r"shape \(2, 2\)"),
        (lambda: race.tilt([1, 1], 2 * np.eye(2)), "diagonal"),
        (lambda: race.tilt([1, 1], [[1, 2], [2, 1]]), "between -1 and 1"),
        (lambda: race.jacobian([1, 1], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: race.tilt(np.ones((2, 2)), [np.eye(2), np.full((2, 2), np.nan)]), "race 1 must be finite"),
        (lambda: race.tilt([1, 1], np.eye(2), 0), "temperature"),
        (lambda: race.tilt([1, 1], np.eye(2), np.nan), "temperature"),
        (lambda: race.tilt([1, 1], np.eye(2), draws=10**9), "draws"),
        (lambda: race.tilt(np.ones(100), np.eye(100), draws=2**24), "fewer draws"),
        (lambda: race.calibrate(np.ones(1_000_001)), "at most 1,000,000"),
        (lambda: race.tilt(np.ones(5000), np.broadcast_to(1.0, (5000, 5000))), "at most 4,000"),
        (lambda: race.jacobian(np.ones(1001)), "at most 1,000"),
        (lambda: race.tilt(np.ones(201), np.eye(201), law=PRECISE), "at most 200"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_tilt_does_not_import_slow_modules():
    race.tilt([1, 2], np.eye(2))
    script = "import sys; from forecomb import race; race.tilt([1, 2], [[1, 0], [0, 1]]); print(*sys.modules)"
    loaded_modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"scipy.stats", "scipy.special", "scipy.optimize", "sklearn", "pandas"} & set(
        loaded_modules.split()
    )


@pytest.mark.parametrize("size", [2, 3, 8, 40])
@pytest.mark.parametrize(("concentration", "temperature"), [(0.1, 1), (0.1, 5), (3, 1), (3, 0.2)])
def test_tilt_calibration_error_is_below_sampling_error(size, concentration, temperature):
    rng = np.random.default_rng(size)
    weights, corr = rng.dirichlet(np.full(size, concentration), 100), make_random_corr(rng, size, 2 * size)
    expected = race.win_probabilities(race.calibrate(weights) / temperature, corr)
    assert np.sqrt(np.square(race.tilt(weights, corr, temperature) - expected).mean()) < 1e-4
