"""End-to-end runs on a user's file of series."""

import json

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError
from forecomb.runs.record import open_run
from tests.runs.helpers import make_random_walks, run_config, run_file_config, write_file_config

pytestmark = pytest.mark.usefixtures("stub_figures")

PLUGIN_SOURCE = """
import numpy as np
from forecomb import Blend

class Shifted:
    def __init__(self, by):
        self.by = by

    def forecast(self, y, h):
        return {"mean": np.full(h, y[-1] + self.by)}

class Highest:
    def fit(self, history):
        return {}

    def apply(self, state, rows):
        return Blend.of(rows, np.eye(len(rows.models))[rows.forecasts.argmax(axis=0)].T)
"""


def test_scores_match_their_definitions(tmp_path):
    run = run_file_config(tmp_path)
    y = make_random_walks()["y"].to_numpy().reshape(8, 30)
    train, test = y[:, :-3], y[:, -3:]
    naive = train[:, -1:] + np.zeros(3)
    drift = naive + (train[:, -1:] - train[:, :1]) / 26 * np.arange(1, 4)
    mean = (naive + drift + train[:, -2:].mean(axis=1, keepdims=True)) / 3

    def compute_errors(forecast):
        scale = np.abs(np.diff(train)).mean(axis=1, keepdims=True)
        return np.array(
            [(200 * abs(test - forecast) / (test + forecast)).mean(), (abs(test - forecast) / scale).mean()]
        )

    row = run.scores.set_index("method").loc["mean"]
    assert [row["smape"], row["mase"]] == pytest.approx(compute_errors(mean))
    assert row["owa"] == pytest.approx((compute_errors(mean) / compute_errors(naive)).mean())
    assert row["owa_low"] < row["owa"] < row["owa_high"]
    assert (row["effective_models"], row["turnover"]) == pytest.approx((3, 0))
    assert list(run.scores.columns[:7]) == ["dataset", "group", "method", "n_series", "smape", "mase", "owa"]
    np.testing.assert_allclose(run.forecasts["mean"], mean.ravel())
    weights = run.weights.query("method == 'race'").pivot(index="unique_id", columns="model", values="weight")
    model_forecasts = run.forecasts[list(weights.columns)].to_numpy()
    np.testing.assert_allclose(
        (model_forecasts * weights.to_numpy().repeat(3, axis=0)).sum(axis=1), run.forecasts["race"]
    )


@pytest.mark.parametrize("validation", [False, True])
@pytest.mark.parametrize("dated", [False, True])
def test_scored_period_does_not_affect_weights_or_forecasts(tmp_path, validation, dated):
    frame = make_random_walks()
    is_scored = frame["ds"] > 27 - 3 * validation
    if dated:
        frame["ds"] = pd.date_range("2020-01-01", periods=31, freq="MS")[frame["ds"]]
    scrambled = frame.assign(
        y=frame["y"].mask(is_scored, np.random.default_rng(1).normal(0, 900, len(frame)))
    )
    extra_toml = 'nonnegative = true\nmethods = ["race", "nnls", "boa", "best"]'
    first = run_file_config(tmp_path / "a", frame, extra_toml=extra_toml, validation=validation)
    second = run_file_config(tmp_path / "b", scrambled, extra_toml=extra_toml, validation=validation)
    assert first.weights.equals(second.weights)
    assert first.forecasts.drop(columns="y").equals(second.forecasts.drop(columns="y"))
    assert not first.forecasts["y"].equals(second.forecasts["y"])


def test_run_restores_dates_and_reports_dropped_series(tmp_path):
    frame = make_random_walks(3).rename(columns={"unique_id": "Shop", "ds": "Day", "y": "Sold"}).iloc[:-26]
    frame["Day"] = pd.date_range("2024-01-01", periods=31)[frame["Day"]].strftime("%d/%m/%Y")
    run = run_file_config(
        tmp_path, frame, extra_toml='[columns]\nid_col = "Shop"\ntarget_col = "Sold"\ndayfirst = true'
    )
    assert list(run.forecasts["ds"][:3]) == list(pd.date_range("2024-01-29", periods=3))
    assert "sales: 2 of 3 series, test period" in repr(run)
    assert "too little data to test" in run.conclusion
    assert run.scores["in_mcs"].isna().all()
    assert repr(open_run(run.folder)) == repr(run)


def test_config_loads_custom_forecaster_and_method(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    models = '["Naive", { name = "up", model = "plugin.py:Shifted", by = 2 }]'
    forecasts = run_file_config(
        tmp_path, models=models, extra_toml='methods = ["plugin.py:Highest"]', jobs=1
    ).forecasts
    np.testing.assert_allclose(forecasts["Highest"], forecasts["Naive"] + 2)


def test_failed_fits_are_penalized_and_reported(tmp_path):
    frame = make_random_walks().query("unique_id == 's00' or ds > 10")
    partial, broken = ({"model": "WindowAverage", "window_size": size} for size in (25, 99))
    models = ["RandomWalkWithDrift", {"name": "partial", **partial}, {"name": "broken", **broken}]
    run = run_file_config(tmp_path, frame, models=json.dumps(models).replace(":", " ="))
    scores = run.scores.set_index("method")
    assert scores.loc[["partial", "broken", "race"], "n_missing"].tolist() == [7, 8, 0]
    assert scores.at["partial", "owa"] > max(1, scores.at["RandomWalkWithDrift", "owa"])
    assert scores.index[-1] == "broken" and np.isnan(scores.at["broken", "owa"])
    assert run.forecasts["broken"].isna().all()
    assert [line for line in repr(run).splitlines() if "Failed" in line] == [
        "Failed fits, which are common on very short series (the report has the reasons): "
        "broken 40, partial 38."
    ]


def test_only_benchmark_is_scored_when_every_model_fails(tmp_path):
    scores = run_file_config(tmp_path, models='[{ model = "WindowAverage", window_size = 99 }]').scores
    assert scores.dropna(subset="owa")["method"].tolist() == ["Naive2"]


def test_combination_of_one_model_equals_that_model(tmp_path):
    run = run_file_config(tmp_path, models='["RandomWalkWithDrift"]')
    np.testing.assert_allclose(run.forecasts["race"], run.forecasts["RandomWalkWithDrift"])
    assert run.scores.set_index("method").loc[["race", "mean", "median"], "mcs_p"].nunique() == 1


def test_weights_are_uniform_when_origins_is_zero(tmp_path):
    run = run_file_config(tmp_path, extra_toml='origins = 0\nmethods = ["race", "nnls", "mean"]')
    np.testing.assert_allclose(run.weights["weight"], 1 / 3, atol=0.01)
    assert "msis" not in run.scores


def test_owa_is_nan_for_constant_series(tmp_path):
    run = run_file_config(tmp_path, make_random_walks().assign(y=5.0))
    assert run.scores["owa"].isna().all() and (run.scores["n_unscaled"] == 8).all()
    assert run.conclusion.startswith("There is no OWA")


def test_open_run_round_trips_the_returned_run(tmp_path):
    extra_toml = (
        'methods = [{ name = "=1+1", method = "mean" }, { name = "NA", method = "race", half_life = inf }]'
    )
    run = run_file_config(tmp_path, extra_toml=extra_toml)
    reopened = open_run(tmp_path / "out")
    pd.testing.assert_frame_equal(reopened.scores, run.scores, check_dtype=False)
    assert repr(reopened) == repr(run)
    assert "'=1+1" in (tmp_path / "out" / "scores.csv").read_text()
    run_config(tmp_path, write_file_config(tmp_path))
    with pytest.raises(InputError, match="Another run"):
        _ = reopened.forecasts


def test_run_ranks_and_tests_by_quantile_metric(tmp_path):
    extra_toml = 'methods = ["mean"]\nmetric = "sql"\nlevels = [80]\nquantiles = [0.5]\nagainst = "Naive"'
    run = run_file_config(tmp_path, extra_toml=extra_toml)
    scores, quantiles = run.scores.set_index("method"), open_run(run.folder).quantiles
    errors = quantiles["y"] - quantiles["mean"]
    wis = 2 * (errors * (quantiles["quantile"] - (errors < 0))).groupby(quantiles["unique_id"]).mean()
    scales = (
        make_random_walks().query("ds <= 27").groupby("unique_id")["y"].agg(lambda y: y.diff().abs().mean())
    )
    assert scores.loc["mean", ["wis", "sql"]].tolist() == pytest.approx([wis.mean(), (wis / scales).mean()])
    assert scores.at["mean", "gap"] == pytest.approx(scores.at["mean", "sql"] - scores.at["Naive", "sql"])
    assert scores.at["mean", "gap_low"] < scores.at["mean", "gap"] < scores.at["mean", "gap_high"]
    assert np.isnan(scores.at["Naive2", "sql"]) and scores.at["Naive2", "owa"] == pytest.approx(1)
    assert "median" in run.conclusion and "median" not in {
        *scores.index,
        *run.forecasts,
        *run.weights["method"],
    }


def test_specialist_is_not_penalized_for_other_series(tmp_path):
    frame = make_random_walks()
    frame["y"] = frame["y"].mask((frame["unique_id"] < "s04") & (frame["ds"] % 3 > 0), 0)
    models = '["Naive", "HistoricAverage", { name = "restricted", model = "Naive", unless = "intermittent" }]'
    scores = run_file_config(
        tmp_path, frame, models=models, extra_toml='methods = ["mean"]'
    ).scores.set_index("method")
    assert scores.loc["restricted", ["kind", "n_missing", "coverage"]].tolist() == ["specialist", 4, 0.5]
    assert scores.index[-1] == "restricted"
    assert scores.at["restricted", "mase"] < scores.at["HistoricAverage", "mase"] and pd.isna(
        scores.at["restricted", "gap"]
    )
