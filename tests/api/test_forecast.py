"""`forecast`: from raw series to combined forecasts."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import forecomb

FAST_OPTIONS = {"models": ["Naive", "SeasonalNaive", "RandomWalkWithDrift", "HistoricAverage"], "jobs": 1}


def make_series_table(freq="MS", **values_by_id):
    """Return a long table of series that all end on 2024-12-01."""
    tables = []
    for unique_id, y in values_by_id.items():
        dates = pd.date_range(end="2024-12-01", periods=len(y), freq=freq)
        tables.append(pd.DataFrame({"unique_id": unique_id, "ds": dates, "y": y}))
    return pd.concat(tables)


def test_forecast_infers_seasonality_and_future_dates():
    profile = 100 + 20 * np.sin(np.arange(12) * np.pi / 6)
    sales = np.tile(profile, 6) + np.random.default_rng(0).normal(size=72)
    result = forecomb.forecast(make_series_table(sales=sales), h=12, level=[80, 95])
    assert list(result["ds"]) == list(pd.date_range("2025-01-01", periods=12, freq="MS"))
    np.testing.assert_allclose(result["combined"], profile, atol=2)
    ascending_columns = [f"combined{suffix}" for suffix in ("-lo-95", "-lo-80", "", "-hi-80", "-hi-95")]
    assert list(result.columns[[3, 4, 2, 5, 6]]) == ascending_columns
    assert (np.diff(result[ascending_columns], axis=1) > 0).all()


def test_forecast_handles_short_constant_decreasing_negative_and_intermittent_series():
    demand = np.random.default_rng(0).binomial(1, 0.25, 80) * 8.0
    series = make_series_table(
        "D",
        one_row=[5.0],
        two_rows=[5.0, 5.0],
        constant=[3.0] * 30,
        zero=[0.0] * 30,
        decreasing=np.arange(60.0, 0, -2),
        negative=-np.arange(30.0),
        intermittent=np.r_[demand, 0, 0],
    )
    result = forecomb.forecast(series, h=6, level=90).set_index("unique_id")
    for unique_id, expected in {"one_row": 5, "two_rows": 5, "constant": 3, "zero": 0}.items():
        np.testing.assert_allclose(result.loc[unique_id, "combined"], expected, atol=1e-6)
    assert result.drop(index="negative", columns="ds").min(axis=None) == 0
    np.testing.assert_allclose(result.loc["negative", "combined"], -np.arange(30, 36), atol=0.1)
    assert 1 < result.loc["intermittent", "combined"].mean() < 3


def test_forecast_accepts_polars_with_integer_periods():
    series = pl.DataFrame({"unique_id": [7] * 20, "ds": range(1, 21), "y": [1.0, 5.0] * 10})
    result, weights = forecomb.forecast(series, h=2, season_length=2, return_weights=True, **FAST_OPTIONS)
    assert result["ds"].to_list() == [21, 22]
    assert result["combined"].to_list() == pytest.approx([1, 5])
    assert weights.sort("weight").row(-1) == (7, "SeasonalNaive", pytest.approx(1))


def test_forecast_equals_combine_on_a_manual_backtest():
    y = 50 + np.random.default_rng(0).normal(size=30).cumsum()
    series = pd.DataFrame({"unique_id": "a", "ds": np.arange(30), "y": y})
    backtest = pd.DataFrame(
        [
            ("a", ds, cutoff, y[ds] if ds < 30 else np.nan, y[cutoff], y[: cutoff + 1].mean())
            for cutoff in range(25, 30)
            for ds in (cutoff + 1, cutoff + 2)
        ],
        columns=["unique_id", "ds", "cutoff", "y", "Naive", "HistoricAverage"],
    )
    future = backtest[backtest["cutoff"] == 29].drop(columns=["y", "cutoff"])
    expected = forecomb.combine(backtest.dropna(), future, series=series)
    pd.testing.assert_frame_equal(forecomb.forecast(series, 2, models=["Naive", "HistoricAverage"]), expected)


@pytest.mark.parametrize(
    ("dropped_rows", "options", "message"),
    [
        (range(3, 9), {}, "series 'a' at 2023-04-01.*fill="),
        ([], {"group_col": "unique_id"}, "group_col describes a table of forecasts"),
        ([], {"h": 0}, "horizon must be"),
        ([], {"preset": "acurate"}, "Did you mean 'accurate'"),
        (range(2, 24), {"models": ["AutoETS"]}, "Every model failed for series 'a'"),
    ],
)
def test_invalid_input_raises_with_its_cause(dropped_rows, options, message):
    series = make_series_table(a=np.arange(1.0, 25)).drop(index=dropped_rows)
    with pytest.raises(forecomb.InputError, match=message):
        forecomb.forecast(series, **{"h": 3, **FAST_OPTIONS, **options})


def test_accurate_preset_runs_on_a_small_panel():
    rng = np.random.default_rng(0)
    profile = 100 + 20 * np.sin(np.arange(4) * np.pi / 2)
    values_by_id = {unique_id: np.tile(profile, 10) + rng.normal(size=40) for unique_id in "abc"}
    series = make_series_table("QS-DEC", **values_by_id)
    result, weights = forecomb.forecast(series, h=4, preset="accurate", return_weights=True, jobs=1)
    np.testing.assert_allclose(result["combined"], np.tile(profile, 3), atol=2)
    assert {"CES", "PooledTrees"} < set(weights["model"])


@pytest.mark.parametrize(
    "long_values", [np.arange(1.0, 31), np.tile([0.0, 0, 4], 10)], ids=["smooth", "intermittent"]
)
def test_short_series_gets_intervals_from_the_errors_of_other_series(long_values):
    series = make_series_table(long=long_values, sparse=[0.0, 3], dense=[2.0, 3])
    result = forecomb.forecast(series, h=2, level=80, **FAST_OPTIONS)
    assert np.isfinite(result.iloc[:, 2:]).all(axis=None)
