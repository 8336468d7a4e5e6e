"""Test the gradient-boosted trees of `learned`, and of `race` with benchmark="learned"."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import Combiner, InputError
from forecomb.boosting import import_lightgbm
from forecomb.context.tree_inference import extract_trees, predict_trees
from forecomb.methods.race.combiner import Race
from tests.synthetic_panels import make_backtest_tables


def split_last_window(table):
    """Return the history, the last window's forecasts, and the actuals of those."""
    is_last = table["cutoff"] == table["cutoff"].max()
    return table[~is_last], table[is_last].drop(columns="y"), table.loc[is_last, "y"].to_numpy()


def compute_mae(combiner, history, future, actuals):
    return np.abs(combiner.fit(history).predict(future)["combined"] - actuals).mean()


def scale_values(table, factor):
    return table.assign(**(table.filter(["y", *"abcd"]) * factor))


@pytest.fixture(scope="module")
def contaminated_split():
    """Equally accurate models with occasional large errors, which only the row's other forecasts reveal."""
    table, _ = make_backtest_tables(series=250, windows=6, stride=4, noise=(1, 1, 1, 1))
    rng, shape = np.random.default_rng(0), (len(table), 4)
    table[list("abcd")] += (rng.random(shape) < 0.12) * rng.choice([-25, 25], shape)
    return split_last_window(table)


@pytest.mark.parametrize(
    ("method", "options"),
    [("learned", {}), ("race", {"benchmark": "learned"}), ("learned", {"loss": "squared"})],
)
def test_trees_beat_the_race_when_past_losses_are_uninformative(contaminated_split, method, options):
    combiner = Combiner(method, **options)
    race_mae = compute_mae(Combiner("race"), *contaminated_split)
    assert compute_mae(combiner, *contaminated_split) < 0.85 * race_mae
    assert combiner.settings_["strength"] > 0


def test_trees_without_a_gain_hardly_change_the_race():
    table, _ = make_backtest_tables(series=150, stride=4, noise=(1, 1))
    table[["y", "a", "b"]] += np.random.default_rng(0).normal(0, 100, (len(table), 1))
    split = split_last_window(table)
    race_mae = compute_mae(Combiner("race"), *split)
    assert compute_mae(Combiner("race", benchmark="learned"), *split) == pytest.approx(race_mae, rel=1e-3)


def test_strength_interpolates_between_the_race_and_the_trees(contaminated_split):
    history, future, _ = contaminated_split
    half, full = (
        forecomb.combine(history, future, "learned", strength=value)["combined"] for value in (0.5, 1)
    )
    np.testing.assert_allclose(half, (full + forecomb.combine(history, future, "race")["combined"]) / 2)


def test_trees_have_no_look_ahead_and_are_scale_equivariant(contaminated_split):
    history = contaminated_split[0]
    origin = np.sort(history["cutoff"].unique())[-2]
    rows = history[history["cutoff"] == origin].drop(columns="y")
    expected = Combiner("learned").fit(history).predict(rows)["combined"]
    modified = history.assign(y=history["y"].mask(history["ds"] > origin, 0.0))
    np.testing.assert_array_equal(Combiner("learned").fit(modified).predict(rows)["combined"], expected)
    scaled = Combiner("learned").fit(scale_values(history, 1024)).predict(scale_values(rows, 1024))
    np.testing.assert_allclose(scaled["combined"], 1024 * expected)


def test_callable_loss_raises():
    with pytest.raises(InputError, match="loss must be the name of a built-in loss"):
        Combiner("learned", loss=lambda y, forecast: abs(y - forecast))


def test_strength_without_learned_benchmark_raises():
    with pytest.raises(InputError, match=r'strength=0\.5 requires benchmark="learned"'):
        Race(strength=0.5)


def test_learned_benchmark_is_equal_by_name_and_as_an_object(contaminated_split):
    history, future, _ = contaminated_split
    by_name = Combiner("race", benchmark="learned", strength=0.5).fit(history).predict(future)
    as_object = Combiner(Race(benchmark="learned", strength=0.5)).fit(history).predict(future)
    pd.testing.assert_frame_equal(as_object, by_name)
    assert not by_name.equals(Combiner("race").fit(history).predict(future))


def test_predictions_are_equal_after_save_and_load(contaminated_split, tmp_path):
    history, future, _ = contaminated_split
    combiner = Combiner("learned").fit(history)
    combiner.save(tmp_path / "saved")
    predictions = Combiner.load(tmp_path / "saved").predict(future)
    pd.testing.assert_frame_equal(predictions, combiner.predict(future), check_exact=True)
    assert not predictions.equals(Combiner("learned", strength=0).fit(history).predict(future))


@pytest.mark.parametrize("min_data_in_leaf", [5, 5000])
def test_predict_trees_matches_lightgbm(min_data_in_leaf):
    lightgbm, rng = import_lightgbm(), np.random.default_rng(0)
    features = rng.normal(size=(1500, 4)).round(1).astype(np.float32)
    features[rng.random(1500) < 0.2, 0] = np.nan
    target = np.nan_to_num(features, nan=3).prod(axis=1) + features[:, 1]
    parameters = {
        "min_data_in_leaf": min_data_in_leaf,
        "feature_pre_filter": False,
        "num_threads": 1,
        "verbose": -1,
    }
    booster = lightgbm.train(parameters, lightgbm.Dataset(features, target), 10)
    features[rng.random(features.shape) < 0.1] = np.nan
    expected = booster.predict(features)
    np.testing.assert_allclose(predict_trees(extract_trees(booster), features), expected, atol=1e-12)
