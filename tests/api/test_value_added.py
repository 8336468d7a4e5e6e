"""WAPE, MAPE, bias, custom metrics, and scores by group."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

import forecomb
from forecomb.cli import app

PERIOD_COUNT, SERIES_COUNT = 41, 24


@pytest.fixture(scope="module")
def history():
    """Ann halves the error of the statistical forecast, and Bob adds noise and a positive bias."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "unique_id": np.repeat(range(SERIES_COUNT), PERIOD_COUNT),
            "ds": np.tile(range(PERIOD_COUNT), SERIES_COUNT),
        }
    )
    is_ann = table["unique_id"] % 2 == 0
    error, noise = rng.normal(0, 4, (2, len(table)))
    y = (20 + table["unique_id"] + rng.normal(0, 6, len(table))).mask(table["ds"] % 13 == 12, 0)
    return table.assign(
        planner=np.where(is_ann, "ann", "bob"),
        y=y,
        statistical=y + error,
        final=y + np.where(is_ann, error / 2, error + noise + 1),
    )


def run_compare(table, **options):
    return forecomb.compare(table, ["mean"], warmup=0, **options)


def compute_wape(y, forecast):
    return 100 * np.abs(y - forecast).sum() / np.abs(y).sum()


def compute_mape(y, forecast):
    return 100 * np.abs((y - forecast)[y != 0] / y[y != 0]).mean()


def compute_bias(y, forecast):
    return 100 * (forecast - y).sum() / np.abs(y).sum()


@pytest.mark.parametrize(
    ("metric", "column", "formula"),
    [
        ("wape", "wape", compute_wape),
        ("mape", "mape", compute_mape),
        ("mase", "bias", compute_bias),
        (compute_wape, "metric", compute_wape),
        (lambda y, forecast: (y - forecast) ** 4, "metric", lambda y, f: ((y - f) ** 4).mean()),
    ],
)
def test_scores_equal_their_formulas(history, metric, column, formula):
    scores, scored = run_compare(history, metric=metric).set_index("method"), history.query("ds > 0")
    for model in ("statistical", "final"):
        assert scores.loc[model, column] == pytest.approx(formula(scored["y"], scored[model]))


def test_bias_is_ranked_and_tested_by_its_magnitude(history):
    table = history.assign(low=history["statistical"] - 5)
    scores = run_compare(table, metric="bias", against="statistical").set_index("method")
    assert scores.index[-1] == "low" and scores.loc["low", "bias"] < 0
    assert np.allclose(scores["abs_bias"], scores["bias"].abs())
    assert scores.loc["low", "gap_low"] > 0


def test_bias_of_an_incomplete_model_covers_its_own_rows(history):
    table = history.assign(final=history["final"].where(history["unique_id"] > 10))
    scored = table.query("ds > 0").dropna()
    bias = run_compare(table).set_index("method").loc["final", "bias"]
    assert bias == pytest.approx(compute_bias(scored["y"], scored["final"]))


def test_jackknife_interval_of_a_function_matches_the_built_in_metric(history):
    built_in, custom = (
        run_compare(history, metric=metric, against="statistical").set_index("method").loc["final"]
        for metric in ("wape", compute_wape)
    )
    assert custom["gap"] == pytest.approx(built_in["gap"])
    width = built_in["gap_high"] - built_in["gap_low"]
    assert custom["gap_high"] - custom["gap_low"] == pytest.approx(width, rel=0.2)


@pytest.mark.parametrize("function", [lambda y, f: -1.0, lambda y, f: "good", lambda y, f: y[:2]])
def test_invalid_result_of_a_metric_function_is_an_error(history, function):
    with pytest.raises(forecomb.InputError, match="metric function must return"):
        run_compare(history, metric=function)


@pytest.mark.parametrize("metric", ["wape", "mape", "bias", compute_wape])
def test_combiner_learns_by_the_metric_and_loads(history, metric, tmp_path):
    combiner = forecomb.Combiner("race", metric=metric).fit(history.query("ds < 40"))
    combiner.save(tmp_path / "combiner.zip")
    loaded = forecomb.Combiner.load(tmp_path / "combiner.zip", metric=metric)
    future = history.query("ds == 40").drop(columns="y")
    pd.testing.assert_frame_equal(loaded.predict(future), combiner.predict(future))


@pytest.mark.parametrize("metric", ["wape", "mase", compute_wape])
def test_value_added_separates_a_helpful_planner_from_a_harmful_one(history, metric):
    scores = run_compare(history, metric=metric, by="planner", against="statistical")
    final = scores.query("method == 'final'").set_index("planner")
    assert final.loc["ann", "value_added"] > 0 > final.loc["bob", "value_added"]
    assert final["is_significant"].all()
    alone = run_compare(history.query("planner == 'bob'"), metric=metric, against="statistical")
    pd.testing.assert_frame_equal(
        scores.query("planner == 'bob'").filter(regex="method|bias|gap|value").reset_index(drop=True),
        alone.filter(regex="method|bias|gap|value"),
    )


def test_numeric_labels_that_vary_within_a_series_are_not_a_model(history):
    table = history.assign(price=np.where(history["ds"] % 3 == 0, 29.5, np.nan)).sample(
        frac=1, random_state=0
    )
    scores = run_compare(table, metric="wape", by=["planner", "price", "step"])
    assert set(scores["method"]) == {"mean", "statistical", "final"}
    groups = table.query("ds > 0").groupby(["planner", "price"], dropna=False)
    expected = [compute_wape(group["y"], group["final"]) for _, group in groups]
    assert scores.query("method == 'final'")["wape"].tolist() == pytest.approx(expected)


def test_label_named_like_a_model_column_does_not_make_the_table_long(history):
    scores = run_compare(history.rename(columns={"planner": "forecaster"}), by="forecaster")
    assert scores["forecaster"].tolist() == ["ann"] * 3 + ["bob"] * 3


def test_long_table_takes_the_label_from_any_model(history):
    table = history.melt(["unique_id", "ds", "y", "planner"], var_name="model")
    table["planner"] = table["planner"].where(table["model"] == "final")
    result = run_compare(pl.from_pandas(table), by="planner").to_pandas()
    pd.testing.assert_frame_equal(result, run_compare(history, by="planner"), check_dtype=False)
    with pytest.raises(forecomb.InputError, match="must be equal or empty"):
        run_compare(table.fillna({"planner": "system"}), by="planner")


def test_unknown_or_conflicting_column_is_an_error(history):
    with pytest.raises(forecomb.InputError, match="Did you mean 'planner'"):
        run_compare(history, by="planer")
    with pytest.raises(forecomb.InputError, match="rename that column"):
        run_compare(history.rename(columns={"planner": "kind"}), by="kind")


def test_command_prints_and_reports_the_value_added(history, tmp_path):
    history.to_csv(tmp_path / "history.csv", index=False)
    arguments = ["--methods=mean", "--metric=wape", "--by=planner", "--against=statistical", "--report"]
    result = CliRunner().invoke(
        app, ["compare", str(tmp_path / "history.csv"), *arguments, str(tmp_path / "report.html")]
    )
    assert result.exit_code == 0, result.output
    for text in (result.stdout, (tmp_path / "report.html").read_text("utf-8")):
        assert all(word in text for word in ("WAPE", "bias", "value added", "ann", "bob"))
