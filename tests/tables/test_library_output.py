"""Reading the output of forecasting libraries by their column conventions."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.api import OLS, add_constant
from statsmodels.tsa.api import ARIMA, AutoReg, ETSModel

import forecomb
from forecomb import InputError
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions

MONTHS = pd.date_range("2020-01-01", periods=24, freq="MS")
Y, POINT, OTHER = 100 + np.random.default_rng(0).normal(0, 5, (3, 24))
ACTUALS = pd.DataFrame({"ds": MONTHS, "y": Y})
EIGHTY = {0.1: -7, 0.9: 7}
NINETY_FIVE = {0.025: -7, 0.975: 7}


def make_frame(offsets):
    """Return a frame whose columns are at `offsets` from POINT."""
    return pd.DataFrame({name: POINT + offset for name, offset in offsets.items()}, MONTHS)


def assert_forecasts(panel, model, quantile_offsets):
    index = panel.models.index(model)
    np.testing.assert_allclose(panel.forecasts[index], POINT)
    assert panel.levels == pytest.approx(tuple(quantile_offsets))
    for level_index, offset in enumerate(quantile_offsets.values()):
        np.testing.assert_allclose(panel.quantiles[level_index, index], POINT + offset)


@pytest.mark.parametrize(
    ("offsets", "model", "expected"),
    [
        ({"m_0.1": -7, "m_0.5": 0, "m_0.9": 7}, "m", {0.1: -7, 0.5: 0, 0.9: 7}),
        ({"m_q0.100": -7, "m_q0.500": 0, "m_q0.900": 7, "m_q1.000": 9}, "m", {0.1: -7, 0.5: 0, 0.9: 7}),
        ({"m": 0, "m_q0.9": 7}, "m", {0.9: 7}),
        ({"m": 0, "m-median": -1, "m-lo-80": -7, "m-hi-80": 7}, "m", {0.1: -7, 0.5: -1, 0.9: 7}),
        ({"m-median": 0, "m-lo-80": -7, "m-hi-80": 7}, "m-median", EIGHTY),
        ({"m": 0, "m-loc": 1, "m-scale": 2, "m-df": 3, "m-mu-1": 1, "m-total_count-2": 4}, "m", {}),
        ({"m": 0, "m-ql0.1": -7, "m_ql0.8999999761581421": 7}, "m", EIGHTY),
        ({"m_q0.5_d1.0": 0}, "m", {0.5: 0}),
        ({"mean": 0, "0.9": 7}, "mean", {0.9: 7}),
        ({"predicted_mean": 0, "lower y": -7, "upper y": 7}, "predicted_mean", NINETY_FIVE),
        ({"m": 0, "lower m": -7, "upper m": 7}, "m", NINETY_FIVE),
        ({"m_mean": 0, "m_mean_ci_lower": -7, "m_mean_ci_upper": 7}, "m_mean", NINETY_FIVE),
        ({"m": 0, "m_sd": 1}, "m", {}),
        ({"fit": 0, "lwr": -7, "upr": 7, "se.fit": 1}, "fit", NINETY_FIVE),
        ({".mean": 0, "X80._lower": -7, "X80._upper": 7}, ".mean", EIGHTY),
        ({"yhat1": 0, "yhat1 10.0%": -7, "yhat1 90.0%": 7, "ar1": 1, "season_weekly": 2}, "yhat1", EIGHTY),
        ({"yhat1": 0, "trend": 1, "event_sale": 1, "lagged_regressor_heat1": 2}, "yhat1", {}),
        ({"yhat": 0, "additive_terms": 1, "heat": 1, "heat_lower": 1, "heat_upper": 1}, "yhat", {}),
    ],
)
def test_library_columns_give_one_model(offsets, model, expected):
    frame = make_frame(offsets)
    history = read_forecasts(frame.assign(y=Y, other=OTHER))
    assert set(history.panel.models) == {model, "other"}
    assert_forecasts(history.panel, model, expected)
    later = read_forecasts(frame.assign(other=OTHER), history.plan, future=True)
    assert_forecasts(later.panel, model, expected)
    tables = {"first": frame, "second": frame + 1}
    assert_forecasts(read_forecasts(tables, actuals=ACTUALS).panel, "first", expected)


@pytest.mark.parametrize("models", [("ses_0.1", "ses_0.9"), ("yhat1", "yhat2"), ("error_correction", "m")])
def test_similar_names_without_the_convention_are_models(models):
    table = ACTUALS.assign(**dict(zip(models, (POINT, OTHER), strict=True)))
    assert read_forecasts(table).panel.models == models


def test_darts_samples_are_one_model_unless_their_columns_are_named():
    frame = make_frame({"m_s0": 0, "m_s1": 1, "m_s2": 2})
    assert read_forecasts(frame, actuals=ACTUALS).panel.components.shape[:2] == (3, 1)
    panel = read_forecasts(frame, TableOptions(models=["m_s0"]), actuals=ACTUALS).panel
    assert (panel.models, panel.components) == (("m_s0",), None)


def test_unsupported_output_is_refused_unless_models_are_named():
    columns, message = ["m_mu", "m_sigma"], "'m_sigma'.*parameter"
    frame = make_frame(dict.fromkeys(columns, 0))
    for source in (frame, {"first": frame, "second": frame}):
        with pytest.raises(InputError, match=message):
            read_forecasts(source, actuals=ACTUALS)
    options = TableOptions(models=columns[:1])
    assert read_forecasts(frame, options, actuals=ACTUALS).panel.models == (columns[0],)


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [
        ({("y", 0.1): -7, ("y", 0.5): 0, ("y", 0.9): 7}, {0.1: -7, 0.5: 0, 0.9: 7}),
        ({(0, 0.8, "lower"): -7, (0, 0.8, "upper"): 7}, EIGHTY),
    ],
)
def test_sktime_quantiles_and_intervals(offsets, expected):
    frame = make_frame(offsets).to_period("M")
    tables = {"naive": frame, "theta": frame + 1}
    for source in (tables, pd.concat(tables, axis=1)):
        assert_forecasts(read_forecasts(source, actuals=ACTUALS).panel, "naive", expected)


def test_other_multiindex_columns_are_refused():
    with pytest.raises(InputError, match="several levels of column names"):
        read_forecasts(make_frame({("a", "b"): 0}), actuals=ACTUALS)


@pytest.mark.parametrize("name", [None, "y", "sales"])
def test_point_forecast_named_after_the_series(name):
    tables = {"naive": pd.Series(POINT, MONTHS, name=name), "theta": pd.Series(OTHER, MONTHS, name=name)}
    assert_forecasts(read_forecasts(tables, actuals=ACTUALS).panel, "naive", {})


def test_statsmodels_summary_frames():
    y = pd.Series(Y, MONTHS)
    frames = {
        "arima": ARIMA(y, order=(1, 0, 0)).fit().get_prediction().summary_frame(alpha=0.2).round(2),
        "ar": AutoReg(y, 0).fit().get_prediction().summary_frame(),
        "ets": ETSModel(y).fit(disp=False).get_prediction().summary_frame(),
        "ols": OLS(y, add_constant(POINT)).fit().get_prediction().summary_frame().set_axis(MONTHS),
    }
    panel = read_forecasts(frames, actuals=ACTUALS).panel
    assert panel.levels == pytest.approx((0.025, 0.1, 0.9, 0.975))
    expected = {"arima": (1, "mean_ci"), "ar": (0, "mean_ci"), "ets": (0, "pi"), "ols": (0, "obs_ci")}
    for model, (level_index, prefix) in expected.items():
        index = panel.models.index(model)
        np.testing.assert_allclose(panel.forecasts[index], frames[model]["mean"])
        np.testing.assert_allclose(panel.quantiles[level_index, index], frames[model][f"{prefix}_lower"])


@pytest.mark.parametrize("components", [{}, {"trend": 50.0}])
def test_neuralprophet_steps_are_one_model(components):
    """With n_forecasts=3, the forecasts from the last origin lie on a diagonal."""
    table = ACTUALS.assign(other=POINT, **components)
    for step in (1, 2, 3):
        table[f"yhat{step}"] = pd.Series(POINT + 2 * step)[: 21 + step]
    table.loc[21:, "y"] = np.nan
    result = forecomb.combine(table, method="mean")
    np.testing.assert_allclose(result["combined"], POINT[21:] + np.array([1, 2, 3]))
    with pytest.raises(InputError, match=r"'yhat2'.*'horizon'"):
        read_forecasts(table.assign(horizon=2))


@pytest.mark.parametrize("is_packed", [True, False])
def test_fable_csv(tmp_path, is_packed):
    frames = []
    for model, point in {"ETS(y)": POINT, "naive": OTHER}.items():
        frame = pd.DataFrame(
            {".model": model, "Month": MONTHS.strftime("%Y %b"), "y": "N(100, 30)", ".mean": point}
        )
        if is_packed:
            frame["80%"] = [f"[{value - 7}, {value + 7}]80" for value in point]
        else:
            frame["80%_lower"], frame["80%_upper"] = point - 7, point + 7
        frames.append(frame)
    pd.concat(frames).to_csv(tmp_path / "fable.csv", index=False)
    for options in (TableOptions(), TableOptions(target_col="y")):
        assert_forecasts(
            read_forecasts(tmp_path / "fable.csv", options, actuals=ACTUALS).panel, "ETS(y)", EIGHTY
        )


def make_modeltime_table(names=("ETS", "GLMNET")):
    blocks = [
        (np.nan, "ACTUAL", "actual", Y),
        (1, names[0], "prediction", POINT),
        (2, names[1], "prediction", OTHER),
    ]
    table = pd.concat(
        pd.DataFrame(
            {".model_id": model_id, ".model_desc": name, ".key": key, ".index": MONTHS, ".value": values}
        )
        for model_id, name, key, values in blocks
    )
    point = table[".value"].where(table[".key"] == "prediction")
    return table.assign(**{".conf_lo": point - 7, ".conf_hi": point + 7})


@pytest.mark.parametrize(
    ("names", "model_col", "expected_models"),
    [
        (("ETS", "GLMNET"), None, ("ETS", "GLMNET")),
        (("LM", "LM"), None, ("1_LM", "2_LM")),
        (("ETS", "GLMNET"), ".model_id", ("1", "2")),
    ],
)
def test_modeltime_table(names, model_col, expected_models):
    panel = read_forecasts(make_modeltime_table(names), TableOptions(model_col=model_col)).panel
    assert panel.models == expected_models
    np.testing.assert_array_equal(panel.y, Y)
    assert_forecasts(panel, expected_models[0], NINETY_FIVE)


def test_modeltime_forecasts_may_repeat_the_actuals():
    table = make_modeltime_table()
    is_past, is_actual = table[".index"] < MONTHS[20], table[".key"] == "actual"
    result = forecomb.combine(table[is_past], table[is_past == is_actual], method="mean")
    np.testing.assert_allclose(result["combined"], (POINT + OTHER)[20:] / 2)


@pytest.mark.parametrize("template", ["error_actual_less_{}", "{} abs err (pp)", "{}_miss", "fe_{}"])
def test_error_columns_are_not_models(template):
    y, staff, survey = np.random.default_rng(1).normal(0.3, 0.6, (3, 24))
    table = pd.DataFrame({"ds": MONTHS, "y": y, "staff": staff, "staff_survey": survey})
    table[template.format("staff")] = (y - staff).round(2)
    assert read_forecasts(table).panel.models == ("staff", "staff_survey")


def test_tables_with_the_same_unknown_columns_need_value_col():
    tables = {
        "gam": make_frame({"estimate": 0, "spread": 1}),
        "glm": make_frame({"estimate": 2, "spread": 1}),
    }
    with pytest.raises(InputError, match=r"'gam' and 'glm'.*'estimate'.*value_col"):
        read_forecasts(tables, actuals=ACTUALS)
    assert_forecasts(
        read_forecasts(tables, TableOptions(value_col="estimate"), actuals=ACTUALS).panel, "gam", {}
    )
    partitions = {"early": tables["gam"][:9], "late": tables["gam"][9:]}
    assert_forecasts(read_forecasts(partitions, actuals=ACTUALS).panel, "estimate", {})


def test_small_covariate_is_not_a_model_of_intermittent_demand():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"ds": range(60), "y": np.tile([0, 0, 3], 20), "rebate": rng.choice([0, 0.1, 0.2], 60)}
    )
    table = table.assign(croston=rng.normal(0.9, 0.1, 60), tsb=rng.normal(1, 0.1, 60), zero=0.0)
    with pytest.warns(forecomb.InputWarning, match="'rebate'"):
        assert read_forecasts(table).panel.models == ("croston", "tsb", "zero")
