import itertools

import numpy as np
import pytest

from forecomb import InputError, race
from forecomb.attribution import blend_shapley


def make_forecasts(model_count, row_count, missing_fraction=0.0):
    rng = np.random.default_rng(model_count)
    y = rng.normal(size=row_count)
    forecasts = (
        y
        + rng.normal(size=(model_count, 1))
        + rng.uniform(0.5, 2, (model_count, 1)) * rng.normal(size=(model_count, row_count))
    )
    forecasts[1:][rng.random((model_count - 1, row_count)) < missing_fraction] = np.nan
    return forecasts, y


def enumerate_shapley_values(forecasts, y, loss, weights):
    mean_model_losses = np.nanmean(loss(forecasts - y), axis=0)

    def compute_coalition_value(members):
        blend = np.ma.masked_invalid(forecasts[list(members)]).mean(axis=0)
        return np.average((mean_model_losses - loss(blend - y)).filled(0), weights=weights)

    permutations = list(itertools.permutations(range(len(forecasts))))
    values = np.zeros(len(forecasts))
    for permutation in permutations:
        values[list(permutation)] += np.diff(
            [compute_coalition_value(permutation[: end + 1]) for end in range(len(permutation))], prepend=0
        )
    return values / len(permutations)


@pytest.mark.parametrize("model_count", [1, 2, 4])
@pytest.mark.parametrize(("name", "loss"), [("absolute", np.abs), ("squared", np.square)])
def test_exact_values_match_enumeration_with_missing_forecasts_and_weights(model_count, name, loss):
    forecasts, y = make_forecasts(model_count, 1200, missing_fraction=0.3)
    weights = np.random.default_rng(0).random(1200)
    values = blend_shapley(forecasts, y, loss=name, weights=weights)
    np.testing.assert_allclose(values, enumerate_shapley_values(forecasts, y, loss, weights), atol=1e-12)


def test_sampled_values_approximate_exact_values_and_are_reproducible(monkeypatch):
    forecasts, y = make_forecasts(9, 2000, missing_fraction=0.1)
    sampled = blend_shapley(forecasts, y, permutations=2000)
    np.testing.assert_allclose(sampled, blend_shapley(forecasts, y), atol=3e-3)
    monkeypatch.setenv("FORECOMB_THREADS", "1")
    assert (sampled == blend_shapley(forecasts, y, permutations=2000)).all()
    assert (sampled != blend_shapley(forecasts, y, permutations=2000, seed=1)).any()


def test_values_sum_to_total_gain_and_are_zero_for_missing_model():
    forecasts, y = make_forecasts(40, 100)
    total_gain = np.abs(forecasts[1:] - y).mean() - np.abs(forecasts[1:].mean(axis=0) - y).mean()
    forecasts[0] = np.nan
    values = blend_shapley(forecasts, y)
    assert values.sum() == pytest.approx(total_gain) and values[0] == 0


def test_pure_diversifier_has_shapley_value_but_zero_win_frequency():
    rng = np.random.default_rng(0)
    errors = np.r_[rng.uniform(0.9, 1.1, (5, 200)), rng.uniform(-1.6, -1.4, (1, 200))]
    assert race.win_frequency(-np.abs(errors.T))[-1] == 0
    assert blend_shapley(errors, np.zeros(200)).argmax() == 5


def test_rows_without_actuals_are_excluded():
    forecasts, y = make_forecasts(3, 20)
    y[:5] = np.nan
    assert (blend_shapley(forecasts, y) == blend_shapley(forecasts[:, 5:], y[5:])).all()


@pytest.mark.parametrize(
    ("forecasts", "y", "options", "message"),
    [
        ([[1, 2]], [1], {}, "shape"),
        ([[np.inf]], [1], {}, "finite"),
        ([[np.nan]], [1], {}, "No row"),
        ([[1]], [1], {"loss": "square"}, "Did you mean 'squared'"),
        ([[1]], [1], {"permutations": 0}, "permutations"),
        ([[1]], [1], {"seed": -1}, "seed"),
        ([[1]], [1], {"weights": [-1]}, "non-negative"),
        (np.ones((1001, 1)), [1], {}, "at most 1,000"),
    ],
)
def test_invalid_input_raises_input_error(forecasts, y, options, message):
    with pytest.raises(InputError, match=message):
        blend_shapley(forecasts, y, **options)
