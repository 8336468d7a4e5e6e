"""`Combiner.explain` and `Combiner.weights_`."""

import numpy as np
import pandas as pd
import pytest

from forecomb import Combiner
from forecomb.attribution.redundancy import analyze_redundancy
from forecomb.report.details import summarize_redundancy
from forecomb.tables.forecasts import read_forecasts
from tests.synthetic_panels import get_shared_path, make_one_step_tables


def test_explain_reports_past_error_count_and_substitute_in_order_of_weight():
    history, future = (table.assign(b_copy=table["b"] + 0.1) for table in make_one_step_tables(periods=60))
    history.loc[::3, "c"] = np.nan
    explanation = Combiner().fit(history).explain(future)
    assert explanation.groupby("unique_id")["weight"].is_monotonic_decreasing.all()
    long_history = history.melt(["unique_id", "ds", "y"], var_name="model")
    long_history["error"] = (long_history["value"] - long_history["y"]).abs()
    errors = long_history.groupby(["unique_id", "model"])["error"]
    explanation = explanation.set_index(["unique_id", "model"]).sort_index()
    np.testing.assert_allclose(explanation["past_error"], errors.mean())
    np.testing.assert_array_equal(explanation["n_forecasts"], errors.count())
    assert explanation.loc["s0", "closest_substitute"][["b", "b_copy"]].tolist() == ["b_copy", "b"]


@pytest.mark.parametrize("seed", range(3))
def test_explain_and_report_agree_on_the_closest_substitutes(seed):
    history, future = make_one_step_tables(seed=seed)
    explanation = Combiner("mean").fit(history).explain(future)
    substitutes = explanation.groupby("model")["closest_substitute"].first()
    report_substitutes = summarize_redundancy(analyze_redundancy(read_forecasts(history).panel))["table"][
        "nearest"
    ]
    assert substitutes.fillna("").to_dict() == report_substitutes.to_dict()


def test_weighted_forecasts_plus_correction_equal_the_prediction():
    history, future = make_one_step_tables(periods=80, horizon=1)
    combiner = Combiner().fit(history.assign(y=history["y"] + 3))
    explanation = combiner.explain(future).merge(future.melt(["unique_id", "ds"], var_name="model"))
    weighted_sums = (explanation["weight"] * explanation["value"]).groupby(explanation["unique_id"]).sum()
    corrections = explanation.groupby("unique_id")["correction"].first()
    assert corrections.between(1.5, 4.5).all()
    np.testing.assert_allclose(weighted_sums + corrections, combiner.predict(future)["combined"])


@pytest.mark.parametrize("method", ["auto", "race", "mean", "nnls"])
def test_weights_exclude_a_discontinued_model_and_include_a_sparse_one(method):
    history, _ = make_one_step_tables(periods=60)
    history["a"] = history["a"].where(history["ds"] < 30)
    history["b"] = history["b"].where(history["ds"] % 10 == 3)
    weights = Combiner(method).fit(history).weights_
    assert set(weights["model"]) == {"b", "c", "d"}
    np.testing.assert_allclose(weights.groupby("unique_id")["weight"].sum(), 1)


def test_survey_weights_go_to_recently_active_forecasters():
    survey = pd.read_parquet(get_shared_path("pools/spf_us.parquet")).dropna(subset="y")
    recent_rows = survey[survey["cutoff"] >= np.sort(survey["cutoff"].unique())[-12]]
    weights = Combiner("inverse_loss").fit(survey).weights_
    is_active = recent_rows.notna().any()[weights["model"]].to_numpy()
    assert weights.loc[is_active, "weight"].sum() > 0.9 * weights["weight"].sum()
