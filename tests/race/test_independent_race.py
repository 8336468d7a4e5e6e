import numpy as np
import pytest
from scipy import stats

from forecomb import race
from tests.race.oracles import compute_orthant_shares, integrate_share


@pytest.mark.parametrize("gap", [0, 0.3, 2, 10, 40])
def test_two_contributors_match_the_closed_form(gap):
    expected = stats.norm.cdf(np.array([gap, -gap]) / np.sqrt(2))
    np.testing.assert_allclose(race.win_probabilities([gap, 0]), expected, rtol=1e-8)
    np.testing.assert_allclose(race.calibrate(expected), [gap / 2, -gap / 2], atol=1e-8)


def test_three_contributors_match_the_bivariate_normal():
    abilities = np.array([0.4, -1.1, 0.2])
    np.testing.assert_allclose(
        race.win_probabilities(abilities), compute_orthant_shares(abilities, np.eye(3)), atol=1e-9
    )


@pytest.mark.parametrize("size", [3, 8, 30, 200, 100_000])
@pytest.mark.parametrize("ability_std", [0.01, 1.5])
def test_shares_match_adaptive_quadrature(size, ability_std):
    # Rounding leaves few distinct abilities, which keeps the oracle fast.
    abilities = ability_std * np.random.default_rng(size).normal(size=size).round(2)
    shares = race.win_probabilities(abilities)
    for i in (abilities.argmax(), abilities.argmin(), 0):
        assert shares[i] == pytest.approx(integrate_share(abilities, i), rel=1e-7, abs=0)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 32, 1000, 100_000])
@pytest.mark.parametrize("scenario", ["flat", "log_uniform", "one_large", "one_small"])
def test_round_trip_has_small_relative_error_for_tiny_weights(size, scenario):
    rng = np.random.default_rng(size)
    weights = {
        "flat": rng.uniform(0.9, 1, size),
        "log_uniform": 10 ** rng.uniform(-12, 0, size),
        "one_large": np.r_[1, np.full(size - 1, 1e-12)],
        "one_small": np.r_[np.ones(size - 1), 1e-12 * size],
    }[scenario]
    abilities = race.calibrate(weights)
    assert abs(abilities.mean()) < 1e-9
    np.testing.assert_allclose(race.win_probabilities(abilities), weights / weights.sum(), rtol=1e-7)


@pytest.mark.parametrize("size", [2, 3, 5, 20, 300])
def test_round_trip_holds_for_any_range_of_weights(size):
    rng = np.random.default_rng(size)
    decades = rng.choice([1, 10, 50, 240], (200, 1))
    weights = 10 ** (-decades * rng.random((200, size)) ** rng.choice([0.1, 1, 30], (200, 1)))
    weights /= weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(race.win_probabilities(race.calibrate(weights)), weights, rtol=1e-6)


def test_zero_weights_get_negative_infinite_ability():
    abilities = race.calibrate([3, 0, 1, 0])
    assert abilities[[1, 3]].tolist() == [-np.inf, -np.inf]
    assert abilities[[0, 2]].tolist() == race.calibrate([3, 1]).tolist()
    assert race.win_probabilities(abilities)[[1, 3]].tolist() == [0, 0]


def test_temperature_divides_abilities_and_preserves_ties():
    weights = np.array([0.4, 0.4, 0.15, 0.05])
    shares = race.tilt(weights, None, 0.25)
    np.testing.assert_allclose(shares, race.win_probabilities(race.calibrate(weights) * 4), rtol=1e-9)
    assert shares[0] == shares[1] > 0.49


def test_shares_are_shift_invariant_and_do_not_overflow():
    assert race.win_probabilities([1e15, 1e15 + 1]).tolist() == race.win_probabilities([0, 1]).tolist()
    assert race.win_probabilities([1e308, -1e308, 1e308]).tolist() == [0.5, 0, 0.5]
