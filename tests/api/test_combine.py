"""`combine` and `Combiner` on the supported table formats."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest

import forecomb
from forecomb import Blend, Combiner, InputError
from tests.synthetic_panels import get_weight_matrix, make_backtest_tables, make_one_step_tables

MODELS = list("abcd")


@dataclass(frozen=True)
class SingleModel:
    """A custom method that gives all the weight to one model."""

    model_index: int

    def fit(self, history):
        return {"row_count": np.array([history.n_rows])}

    def apply(self, state, rows):
        assert np.isnan(rows.y).all()
        weights = np.zeros(rows.forecasts.shape)
        weights[self.model_index] = 1
        return Blend.of(rows, weights)


@dataclass(frozen=True)
class StubMethod:
    """A custom method whose `apply` returns `build_result(rows)`."""

    build_result: Callable

    def fit(self, history):
        return {}

    def apply(self, state, rows):
        return self.build_result(rows)


def test_result_equals_weighted_forecasts_and_outperforms_the_mean():
    history, future = make_one_step_tables(series=30, periods=60, horizon=20)
    full_history, _ = make_one_step_tables(series=30, periods=80, horizon=0)
    actuals = full_history.query("ds > 60")["y"].to_numpy()
    combiner = Combiner("race").fit(history)
    result = forecomb.combine(history, future, "race")
    assert list(result) == ["unique_id", "ds", "combined"]
    pd.testing.assert_frame_equal(result[["unique_id", "ds"]], future[["unique_id", "ds"]])
    pd.testing.assert_frame_equal(result, combiner.predict(future))
    weights = get_weight_matrix(combiner).loc[future["unique_id"]].to_numpy()
    np.testing.assert_allclose(result["combined"], (weights * future[MODELS]).sum(axis=1))
    baseline_mae = np.abs(future[MODELS].mean(axis=1) - actuals).mean()
    assert np.abs(result["combined"] - actuals).mean() < 0.9 * baseline_mae


def test_input_frames_are_neither_mutated_nor_aliased():
    history, future = make_one_step_tables()
    original_history, original_future = history.copy(), future.copy()
    combiner = Combiner().fit(history)
    expected = combiner.predict(future)
    pd.testing.assert_frame_equal(history, original_history)
    pd.testing.assert_frame_equal(future, original_future)
    history.loc[:, ["y", "a"]] = 0.0
    history.loc[:, "ds"] = 0
    pd.testing.assert_frame_equal(combiner.predict(future), expected)


def test_polars_input_gives_polars_output():
    history, future = make_one_step_tables(dated=True)
    result, weights = forecomb.combine(pl.from_pandas(history), pl.from_pandas(future), return_weights=True)
    pd.testing.assert_frame_equal(result.to_pandas(), forecomb.combine(history, future))
    assert isinstance(weights, pl.DataFrame)
    assert isinstance(forecomb.compare(pl.from_pandas(history), ["mean"]), pl.DataFrame)


@pytest.mark.parametrize("dropped_columns", [[], ["unique_id"], ["unique_id", "ds"]])
def test_single_table_is_split_at_the_rows_without_actuals(dropped_columns):
    n_series = 1 if dropped_columns else 4
    history, future = (table.drop(columns=dropped_columns) for table in make_one_step_tables(series=n_series))
    expected = forecomb.combine(history, future)
    pd.testing.assert_frame_equal(forecomb.combine(pd.concat([history, future], ignore_index=True)), expected)
    assert len(expected) == len(future)


def test_long_table_with_custom_column_names_equals_wide_table():
    history, future = make_one_step_tables(dated=True)
    column_names = {"unique_id": "sku", "ds": "week", "y": "sold"}
    long_history = history.melt(["unique_id", "ds", "y"], var_name="who", value_name="guess")
    long_future = future.melt(["unique_id", "ds"], var_name="who", value_name="guess")
    result = forecomb.combine(
        long_history.rename(columns=column_names),
        long_future.rename(columns=column_names),
        id_col="sku",
        time_col="week",
        target_col="sold",
        model_col="who",
        value_col="guess",
    )
    pd.testing.assert_frame_equal(result, forecomb.combine(history, future).rename(columns=column_names))


def test_summary_reports_columns_settings_and_weights():
    history, _ = make_backtest_tables()
    history = history.assign(horizon=history["ds"] - history["cutoff"], note="x")
    combiner = Combiner(temperature=2).fit(history)
    assert combiner.models_ == MODELS
    for expected_text in ("'horizon'", "'note'", "temperature=2,", "(chosen)", "Mean weights: a 0."):
        assert expected_text in combiner.summary()


def test_string_ids_and_time_zones_are_preserved():
    ids = {"s0": "007", "s1": "NA"}
    history, future = (
        table.assign(unique_id=table["unique_id"].map(ids), ds=table["ds"].dt.tz_localize("Asia/Tokyo"))
        for table in make_one_step_tables(2, dated=True)
    )
    combiner = Combiner().fit(history)
    pd.testing.assert_frame_equal(combiner.predict(future).iloc[:, :2], future.iloc[:, :2])
    assert set(combiner.weights_["unique_id"]) == {"007", "NA"}
    assert combiner.weight_history()["cutoff"].dtype == history["ds"].dtype


@pytest.fixture
def daily_series():
    history, _ = make_one_step_tables(series=3, periods=50, dated=True)
    return history[["unique_id", "ds", "y"]]


def test_statsforecast_output_is_accepted_unchanged(daily_series):
    from statsforecast import StatsForecast
    from statsforecast.models import HistoricAverage, Naive, RandomWalkWithDrift

    forecaster = StatsForecast([Naive(), RandomWalkWithDrift(), HistoricAverage()], freq="D")
    history = forecaster.cross_validation(df=daily_series, h=4, n_windows=8, step_size=2, level=[80])
    future = forecaster.forecast(df=daily_series, h=4, level=[80])
    result = forecomb.combine(history, future, series=daily_series)
    assert list(result) == ["unique_id", "ds", "combined", "combined-lo-80", "combined-hi-80"]
    assert (result["combined-lo-80"] < result["combined"]).all()


def test_mlforecast_output_is_accepted_unchanged(daily_series):
    from mlforecast import MLForecast
    from sklearn.linear_model import LinearRegression, Ridge

    forecaster = MLForecast([LinearRegression(), Ridge(alpha=1e6)], freq="D", lags=[1, 2])
    combiner = Combiner().fit(forecaster.cross_validation(daily_series, h=2, n_windows=8, step_size=1))
    assert get_weight_matrix(combiner).mean().idxmax() == "LinearRegression"
    assert len(combiner.predict(forecaster.fit(daily_series).predict(2))) == 6


def test_series_that_ends_early_ignores_later_rows_of_other_series():
    history, future = make_one_step_tables(periods=40, dated=True)
    end_date = pd.Timestamp("2020-01-25")
    is_after_end = (history["unique_id"] == "s0") & (history["ds"] > end_date)
    early_future = history[is_after_end].head(3).drop(columns="y")
    future = pd.concat([early_future, future[future["unique_id"] != "s0"]])
    history = history[~is_after_end]
    perturbed_history = history.assign(a=history["a"] + 50 * (history["ds"] > end_date))
    original = forecomb.combine(history, future)["combined"]
    perturbed = forecomb.combine(perturbed_history, future)["combined"]
    np.testing.assert_array_equal(perturbed[:3], original[:3])
    assert (perturbed[3:] != original[3:]).all()


def test_series_values_after_the_history_are_ignored():
    history, future = make_backtest_tables(windows=8)
    series = pd.DataFrame(
        [(f"s{index}", ds, 100.0 + (index + 1) * ds % 7) for index in range(8) for ds in range(40)],
        columns=["unique_id", "ds", "y"],
    )
    perturbed_series = series.assign(y=series["y"].mask(series["ds"] > history["ds"].max(), 1e6))
    expected = forecomb.combine(history, future, "nnls", pooling=1, series=series, level=80)
    result = forecomb.combine(history, future, "nnls", pooling=1, series=perturbed_series, level=80)
    pd.testing.assert_frame_equal(result, expected)


def test_weight_history_equals_a_fit_at_each_cutoff(tmp_path):
    history, _ = make_one_step_tables(periods=20)
    options = {"method": "race", "pooling": 0.5, "temperature": 1, "tilt": 1, "window": 6}
    combiner = Combiner(**options).fit(history)
    weights = combiner.weight_history().query("cutoff == 12").drop(columns="cutoff").reset_index(drop=True)
    expected = Combiner(**options).fit(history[history["ds"] <= 12]).weights_
    pd.testing.assert_frame_equal(weights, expected)
    assert combiner.plot_weights("s1", path=tmp_path / "weights.png").axes
    assert (tmp_path / "weights.png").read_bytes().startswith(b"\x89PNG")


def test_weight_history_has_observed_cutoffs_and_starts_uniform():
    dated_history, _ = make_one_step_tables(dated=True)
    assert Combiner().fit(dated_history).weight_history()["cutoff"].isin(dated_history["ds"]).all()
    history, _ = make_backtest_tables()
    np.testing.assert_allclose(Combiner("race").fit(history).weight_history()["weight"][:4], 0.25)


def test_update_accepts_late_rows_and_new_models_and_ignores_duplicates():
    history, future = make_one_step_tables()
    history.loc[history["ds"] <= 20, "d"] = np.nan
    combiner = Combiner().fit(history[(history["ds"] <= 20) & (history["ds"] != 7)].drop(columns="d"))
    combiner.update(history[history["ds"] > 20]).update(history[history["ds"] == 7])
    expected = Combiner(**combiner.settings_).fit(history).predict(future)
    combiner.update(history[history["ds"] == 30])
    pd.testing.assert_frame_equal(combiner.predict(future), expected)


def test_update_without_a_time_column_appends_rows_in_order():
    history, future = (table.drop(columns=["unique_id", "ds"]) for table in make_one_step_tables(series=1))
    combiner = Combiner().fit(history[:20]).update(history[20:])
    expected = Combiner(**combiner.settings_).fit(history).predict(future)
    pd.testing.assert_frame_equal(combiner.predict(future), expected)


def test_model_absent_from_history_is_excluded_with_a_warning():
    history, future = make_one_step_tables()
    with pytest.warns(UserWarning, match="not models of the history: 'e'"):
        result = forecomb.combine(history, future.assign(e=0.5))
    pd.testing.assert_frame_equal(result, forecomb.combine(history, future))


def test_custom_method_supports_predict_compare_and_save(tmp_path):
    history, future = make_one_step_tables()
    combiner = Combiner(SingleModel(1)).fit(history)
    np.testing.assert_array_equal(combiner.predict(future)["combined"], future["b"])
    leaderboard = forecomb.compare(history, [SingleModel(1)]).set_index("method")
    assert leaderboard.loc["SingleModel", "mase"] == leaderboard.loc["b", "mase"]
    combiner.save(tmp_path / "saved")
    with pytest.raises(InputError, match="Pass it again as method="):
        Combiner.load(tmp_path / "saved")
    assert get_weight_matrix(Combiner.load(tmp_path / "saved", method=SingleModel(1)))["b"].eq(1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "rase"}, "Did you mean 'race'"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"idcol": "x"}, "Did you mean 'id_col'"),
        ({"temperature": 0}, "temperature must be"),
        ({"pooling": "all"}, "pooling must be"),
        ({"window": 2.5}, "window must be a whole number"),
        ({"loss": "mape"}, "Unknown loss"),
        ({"level": 0.8}, "in percent"),
        ({"method": object()}, "an object with fit and apply"),
        ({"method": StubMethod(lambda rows: rows.ds)}, "must return forecomb.Blend"),
        ({"method": StubMethod(lambda rows: Blend.of(rows, [[1]]))}, r"shape \(4, 18\)"),
    ],
)
def test_invalid_option_raises_with_its_cause(options, message):
    with pytest.raises(InputError, match=message):
        forecomb.combine(*make_one_step_tables(), **options)


@pytest.mark.parametrize(
    ("corrupt_tables", "message"),
    [
        (lambda history, future: (history,), "nothing to combine"),
        (lambda history, future: (history, future.assign(ds=future["ds"] - 30)), "come before every actual"),
        (
            lambda history, future: (history, future.assign(**dict.fromkeys(MODELS, np.inf))),
            "series 's0' at 31",
        ),
        (lambda history, future: (history, make_one_step_tables(dated=True)[1]), "cannot be compared"),
        (lambda history, future: (pd.concat([history, history[:1]]), future), "s0"),
        (lambda history, future: (history.assign(y=1e200), future), "series 's0' at 1 is beyond the limit"),
    ],
)
def test_invalid_table_raises_with_its_cause(corrupt_tables, message):
    tables = corrupt_tables(*make_one_step_tables())
    with pytest.raises(InputError, match=message):
        forecomb.combine(*tables)


def test_predict_before_fit_raises():
    _, future = make_one_step_tables()
    with pytest.raises(InputError, match="not been fitted"):
        Combiner().predict(future)
