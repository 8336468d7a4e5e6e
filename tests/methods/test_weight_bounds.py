"""Floors, caps and fixed weights."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from typer.testing import CliRunner

import forecomb
from forecomb.cli import app
from forecomb.methods.registry import METHODS, load_method_class
from forecomb.methods.weight_bounds import project_weights

pytestmark = pytest.mark.filterwarnings("ignore::forecomb.InputWarning")

NOISE = {"good": 1.0, "fair": 1.5, "poor": 2.5, "planner": 2.0}
BOUNDS = {"good": (None, 0.2), "planner": (0.3, 0.5), "poor": 0.1}
NONNEGATIVE_METHODS = [
    name for name in METHODS if not getattr(load_method_class(name), "allows_negative_weights", False)
]


@pytest.fixture(scope="module")
def tables():
    """The history, and one future row per series."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"unique_id": np.repeat(range(5), 31), "ds": np.tile(range(31), 5)})
    table["y"] = 100 + 3 * rng.normal(size=len(table)).cumsum()
    for model, noise in NOISE.items():
        table[model] = table["y"] + rng.normal(0, noise, len(table))
    return table.query("ds < 30"), table.query("ds == 30").drop(columns="y")


def convert_to_quantiles(table):
    long = table.melt([name for name in table if name not in NOISE], var_name="model")
    noise = long["model"].map(NOISE)
    return pd.concat(
        long.assign(quantile=level, value=long["value"] + score * noise)
        for level, score in {0.1: -1.28, 0.5: 0, 0.9: 1.28}.items()
    )


def pivot_weights(weights):
    return weights.pivot(index="unique_id", columns="model", values="weight")


def assert_within_bounds(weights):
    weights = pivot_weights(weights).round(8)
    assert (weights["good"] <= 0.2).all() and weights["planner"].between(0.3, 0.5).all()
    np.testing.assert_allclose(weights["poor"], 0.1)
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-6)


def test_projection_matches_a_root_search():
    rng = np.random.default_rng(0)
    for _ in range(30):
        weights = rng.dirichlet(np.full(6, 0.7), 8).T
        feasible = rng.dirichlet(np.ones(6))
        floors, caps = feasible * rng.uniform(size=6), feasible * rng.uniform(1, 2, 6)
        projected = project_weights(weights, weights > 0, floors[:, None], caps[:, None])
        for row, result in zip(weights.T, projected.T, strict=True):
            arguments = row, floors, caps
            log_factor = brentq(lambda x, w, a, b: (np.exp(x) * w).clip(a, b).sum() - 1, -50, 50, arguments)
            np.testing.assert_allclose(result, (np.exp(log_factor) * row).clip(floors, caps), atol=1e-8)


@pytest.mark.parametrize("method", NONNEGATIVE_METHODS)
def test_point_forecast_is_the_sum_under_the_bounded_weights(tables, method):
    history, future = tables
    combiner = forecomb.Combiner(method, weight_bounds=BOUNDS).fit(history)
    explanation = combiner.explain(future)
    assert_within_bounds(explanation)
    assert_within_bounds(combiner.weights_)
    expected = (pivot_weights(explanation) * future.set_index("unique_id")[list(NOISE)]).sum(axis=1)
    expected += explanation.groupby("unique_id")["correction"].first()
    np.testing.assert_allclose(combiner.predict(future)["combined"], expected)


@pytest.mark.parametrize(
    "method", ["auto", "race", "median", "linear_pool", "quantile_median", "crps_learning"]
)
def test_quantiles_obey_the_bounds(tables, method):
    history, future = map(convert_to_quantiles, tables)
    result, weights = forecomb.combine(history, future, method, weight_bounds=BOUNDS, return_weights=True)
    assert_within_bounds(weights)
    assert result.sort_values("quantile").groupby("unique_id")["combined"].is_monotonic_increasing.all()
    fixed = forecomb.combine(history, future, method, weight_bounds={"good": 0.75, "fair": 0.25})
    values = future.pivot(index=["unique_id", "quantile"], columns="model", values="value")
    np.testing.assert_allclose(fixed["combined"], 0.75 * values["good"] + 0.25 * values["fair"])


@pytest.mark.parametrize("convert", [pd.DataFrame, convert_to_quantiles])
def test_inactive_bounds_change_nothing(tables, convert):
    history, future = map(convert, tables)
    pd.testing.assert_frame_equal(
        forecomb.combine(history, future, level=80, weight_bounds={"poor": (0, 0.99)}),
        forecomb.combine(history, future, level=80),
    )


@pytest.mark.parametrize("options", [{}, {"pool": "log"}, {"method": "median"}])
def test_probabilities_obey_the_bounds(tables, options):
    history, future = (table.assign(**{m: table[m] / 1000 for m in NOISE}) for table in tables)
    history = history.assign(y=history["ds"] % 2)
    combiner = forecomb.Combiner(weight_bounds=BOUNDS, recalibrate=False, **options).fit(history)
    assert_within_bounds(combiner.explain(future))
    result = forecomb.combine(history, future, "race", weight_bounds={"poor": 1})
    np.testing.assert_allclose(result["combined"], future["poor"])


def test_models_of_weight_zero_share_the_excess_equally(tables):
    weights = forecomb.Combiner("best", weight_bounds={"good": (0, 0.4)}).fit(tables[0]).weights_
    np.testing.assert_allclose(pivot_weights(weights)[list(NOISE)], [[0.4, 0.2, 0.2, 0.2]] * 5)


@pytest.mark.parametrize("value", [np.nan, -99999.0])
def test_floor_does_not_apply_to_a_missing_or_excluded_forecast(tables, value):
    history, future = tables
    future = future.assign(planner=future["planner"].mask(future["unique_id"] == 0, value))
    weights = pivot_weights(forecomb.combine(history, future, weight_bounds=BOUNDS, return_weights=True)[1])
    assert weights.loc[0, "planner"] == 0 and weights.loc[0, "poor"] == pytest.approx(0.1)
    assert (weights.loc[1:, "planner"] >= 0.3 - 1e-9).all()


def test_caps_are_normalized_with_a_warning_where_the_other_models_are_missing(tables):
    history, future = tables
    future = future.assign(fair=np.nan, planner=np.nan)
    with pytest.warns(forecomb.InputWarning, match="caps in weight_bounds"):
        result = forecomb.combine(history, future, "mean", weight_bounds=BOUNDS)
    np.testing.assert_allclose(result["combined"], (2 * future["good"] + future["poor"]) / 3)


@pytest.mark.parametrize(
    ("method", "bounds", "message"),
    [
        ("auto", {"good": (0.6, 1), "fair": 0.5}, "floors sum to 1.1"),
        ("mean", dict.fromkeys(NOISE, (0, 0.2)), "caps of all 4 models sum to 0.8"),
        ("auto", {"good": (0.5, 0.2)}, "above its cap"),
        ("auto", {"good": 30}, "at most 1"),
        ("auto", {"good": (0.1,)}, "fixed weight or a pair"),
        ("auto", (0.1, 0.5), "must map models"),
        ("auto", {"planer": 0.5}, "Did you mean 'planner'"),
        ("ols", {"good": 0.5}, "can be negative"),
    ],
)
def test_invalid_bounds_are_an_error(tables, method, bounds, message):
    with pytest.raises(forecomb.InputError, match=message):
        forecomb.combine(*tables, method, weight_bounds=bounds)


def test_saved_combiner_keeps_the_bounds_through_an_update(tables, tmp_path):
    history, future = tables
    options = {"weight_bounds": BOUNDS, "per_step": True, "tune": {"pooling": [0, 1]}}
    combiner = forecomb.Combiner("nnls", **options).fit(history.query("ds < 28"))
    combiner.save(tmp_path / "combiner.zip")
    loaded = forecomb.Combiner.load(tmp_path / "combiner.zip").update(history.query("ds >= 28"))
    assert_within_bounds(loaded.explain(future))
    assert_within_bounds(loaded.weight_history().query("cutoff == 10"))
    pd.testing.assert_frame_equal(loaded.predict(future), combiner.update(history).predict(future))


def test_compare_bounds_every_requested_method(tables):
    scores = forecomb.compare(tables[0], ["race", "mean"], weight_bounds={"poor": 1}).set_index("method")
    np.testing.assert_allclose(scores.loc[["race", "mean"], "mae"], scores.loc["poor", "mae"])


def test_forecast_accepts_bounds(tables):
    series = tables[0][["unique_id", "ds", "y"]]
    options = {"models": ["Naive", "HistoricAverage"], "weight_bounds": {"Naive": 0.25}, "jobs": 1}
    weights = forecomb.forecast(series, 2, return_weights=True, **options)[1]
    np.testing.assert_allclose(pivot_weights(weights)["Naive"], 0.25)


def test_command_parses_the_bounds(tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.concat(tables).to_csv("table.csv", index=False)
    command = "combine table.csv -o out.csv --weights w.csv --weight-bounds good=:0.2,planner=0.3:0.5"
    assert CliRunner().invoke(app, f"{command} --weight-bounds poor=0.1").exit_code == 0
    assert_within_bounds(pd.read_csv("w.csv"))
    assert "MODEL=FLOOR:CAP" in str(CliRunner().invoke(app, f"{command},poor").exception)
