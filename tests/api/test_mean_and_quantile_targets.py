"""With squared loss the point forecast estimates the mean, and with a pinball loss a quantile."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import forecomb
from forecomb.cli import app
from forecomb.scoring.losses import Pinball
from tests.synthetic_panels import get_shared_path

pytestmark = pytest.mark.filterwarnings("ignore::forecomb.InputWarning")


@pytest.fixture(scope="module")
def table():
    """Sales that are 2.5 times as high in a fifth of the periods, which no model predicts."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"unique_id": np.repeat(range(60), 40), "ds": np.tile(range(40), 60)})
    table["cutoff"], level = table["ds"] - 1, 50 + table["unique_id"]
    table["y"] = level * rng.normal(1, 0.05, len(table)) * np.where(rng.random(len(table)) < 0.2, 2.5, 1)
    for model in "abc":
        table[model] = level * rng.normal(1, 0.05, len(table))
    return table


def replay(table, first_period=10, **options):
    return forecomb.combine(table, table[table["ds"] >= first_period].drop(columns="y"), **options)


@pytest.mark.parametrize("options", [{"loss": "squared"}, {"metric": "rmse", "per_step": True}])
def test_total_matches_the_actuals_under_squared_loss(table, options):
    total = table.query("ds >= 10")["y"].sum()
    assert replay(table, **options)["combined"].sum() == pytest.approx(total, rel=0.05)
    assert replay(table, correct=False, **options)["combined"].sum() < 0.88 * total


def test_mean_correction_does_not_look_ahead(table):
    changed = table.assign(y=table["y"].mask(table["ds"] >= 25, 1000.0))
    results = [
        replay(history, loss="squared").query("ds <= 25").reset_index(drop=True)
        for history in (table, changed, table.query("ds <= 25"))
    ]
    pd.testing.assert_frame_equal(results[0], results[1])
    pd.testing.assert_frame_equal(results[0], results[2])


def test_shift_is_reported_as_correction_and_lies_within_the_intervals(table):
    future = table.query("ds == 39").drop(columns="y")
    combiner = forecomb.Combiner(loss="squared").fit(table.query("ds < 39"))
    result, explanation = combiner.predict(future, level=80), combiner.explain(future)
    weights = explanation.pivot(index="unique_id", columns="model", values="weight")
    weighted_sums = (weights * future.set_index("unique_id")[["a", "b", "c"]]).sum(axis=1)
    corrections = explanation.groupby("unique_id")["correction"].first()
    np.testing.assert_allclose(result["combined"], weighted_sums + corrections)
    np.testing.assert_allclose(result["combined"], combiner.predict(future)["combined"])
    assert result["combined"].between(result["combined-lo-80"], result["combined-hi-80"]).all()


def test_accurate_series_does_not_inherit_the_bias_of_the_others(table):
    accurate = table.query("unique_id == 0").assign(unique_id=99)
    accurate = accurate.assign(y=accurate["a"], a=accurate["a"] + 0.1, b=accurate["a"] - 0.1, c=accurate["a"])
    result = replay(pd.concat([table, accurate]), loss="squared").query("unique_id == 99")
    np.testing.assert_allclose(result["combined"], accurate.query("ds >= 10")["y"], rtol=0.01)


def test_one_wrong_actual_does_not_shift_the_forecasts(table):
    series = table.query("unique_id == 0")
    series = series.assign(y=series[["a", "b", "c"]].mean(axis=1).mask(series["ds"] == 20, 1e9))
    assert replay(series, 21, loss="squared")["combined"].mean() == pytest.approx(50, rel=0.03)


def test_pinball_loss_has_a_name_that_is_saved(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history, future = table.query("ds < 39"), table.query("ds == 39").drop(columns="y")
    combiner = forecomb.Combiner(loss=Pinball(0.8)).fit(history)
    combiner.save("combiner.zip")
    expected = combiner.predict(future, quantiles=0.8)["combined-q-80"]
    np.testing.assert_allclose(forecomb.Combiner.load("combiner.zip").predict(future)["combined"], expected)
    pd.concat([history, future]).to_parquet("table.parquet", index=False)
    assert CliRunner().invoke(app, "combine table.parquet --loss pinball_0.8 -o out.csv").exit_code == 0
    np.testing.assert_allclose(pd.read_csv("out.csv")["combined"], expected)


@pytest.mark.parametrize("loss", ["pinball_90", "pinball_high", "pinball_1", Pinball(0)])
def test_invalid_pinball_level_is_an_error(table, loss):
    with pytest.raises(forecomb.InputError, match="level"):
        replay(table, loss=loss)


def test_orange_juice_has_the_right_total_and_coverage():
    table = pd.read_parquet(get_shared_path("pools/orange_juice.parquet"))
    scored = table[table["cutoff"] >= np.unique(table["cutoff"])[2]]
    mean, quantile = (
        forecomb.combine(table, scored.drop(columns="y"), loss=loss)["combined"].to_numpy()
        for loss in ("squared", "pinball_0.9")
    )
    assert mean.sum() == pytest.approx(scored["y"].sum(), rel=0.03)
    assert (scored["y"] <= quantile).mean() == pytest.approx(0.9, abs=0.03)
