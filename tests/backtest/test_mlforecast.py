from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from mlforecast import MLForecast
from mlforecast.lag_transforms import Offset, RollingMean
from mlforecast.target_transforms import Differences, GlobalSklearnTransformer
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from forecomb.arrays import compute_segment_indices
from forecomb.backtest.adapters.timestamps import get_local_periods
from forecomb.backtest.covariates.reading import attach_covariates
from forecomb.backtest.pool import resolve_pool
from forecomb.tables.raw import read_series
from tests.backtest.fake_models import make_random_walks, make_series_from_values, run_backtest

HORIZON = 2


def make_frame(periods, series_count=1):
    """Return random walks on `periods`. The static column `brand` splits the series into two groups."""
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame({"ds": periods, "y": 50 + 9 * index + rng.normal(size=len(periods)).cumsum()}).assign(
            unique_id=f"s{index}", brand=float(index % 2)
        )
        for index in range(series_count)
    ]
    return pd.concat(frames, ignore_index=True)


def read_frame(frame, covariates=None):
    return attach_covariates(read_series(frame), HORIZON, None, covariates)


def forecast_series(series, model):
    result = run_backtest(series, [model], origins=[0])
    assert not result.failures
    return result.panel.forecasts[0]


def forecast_with_mlforecast(frame, model, static_features=()):
    columns = ["unique_id", "ds", "y", *static_features]
    forecasts = model.fit(frame[columns], static_features=list(static_features)).predict(HORIZON)
    return forecasts[next(iter(model.models))].to_numpy()


def test_each_estimator_matches_mlforecast():
    series = make_random_walks([30, 26, 22])
    model = MLForecast([LinearRegression(), Ridge(50)], 1, lags=[1, 2], target_transforms=[Differences([1])])
    panel = run_backtest(series, [model], origins=[0, 4]).panel
    training = series.head(series.lengths - 4)
    frame = pd.DataFrame(
        {"unique_id": compute_segment_indices(training.offsets), "ds": training.ds, "y": training.y}
    )
    expected = model.fit(frame).predict(HORIZON)
    assert panel.models == ("LinearRegression", "Ridge")
    np.testing.assert_allclose(panel.forecasts[:, ~np.isnan(panel.y)], expected[list(panel.models)].T)


def test_date_features_receive_dates():
    days = pd.date_range("2024-01-01", periods=28)
    series = replace(make_series_from_values([10.0 * days.dayofweek]), ds=days.asi8, dated=True)
    model = MLForecast(LinearRegression(), "D", date_features=["dayofweek"])
    np.testing.assert_allclose(forecast_series(series, model), [0, 10], atol=1e-6)


def test_series_shorter_than_the_features_does_not_fail_others():
    model = MLForecast(Ridge(), 1, lags=[3], lag_transforms={1: [RollingMean(8)]})
    panel = run_backtest(
        make_random_walks([30, 2, 6]), [{"name": "custom", "model": model}], origins=[0]
    ).panel
    assert (panel.models, np.isnan(panel.forecasts[0]).tolist()) == (("custom",), [0, 0, 1, 1, 1, 1])


@pytest.mark.parametrize("start", ["2024-01-01", "2024-03-07", "2024-10-31"])
def test_hour_feature_uses_local_time_across_daylight_saving(start):
    hours = pd.date_range(start, periods=144 + HORIZON, freq="h", tz="America/New_York")
    series = read_frame(pd.DataFrame({"ds": hours[:144], "y": 10.0 * hours.hour[:144]}))
    model = MLForecast(LinearRegression(), "h", date_features=["hour"])
    # The tolerance allows for the imputed value in the hour that is skipped in March.
    np.testing.assert_allclose(forecast_series(series, model), 10.0 * hours.hour[144:], atol=0.5)


def test_local_periods_are_regular_in_a_skipped_hour():
    timestamps = pd.date_range("2024-03-09", periods=150, freq="30min", tz="America/New_York")
    periods = get_local_periods(read_frame(make_frame(timestamps)))
    assert set(np.diff(periods)) == {1800 * 10**9}


def test_callable_date_feature_receives_timezone_aware_timestamps():
    def get_utc_hour(timestamps):
        return timestamps.tz_convert("UTC").hour

    frame = make_frame(pd.date_range("2024-01-01", periods=72, freq="h", tz="Asia/Tokyo"))
    model = MLForecast(LinearRegression(), "h", lags=[1], date_features=[get_utc_hour])
    np.testing.assert_allclose(
        forecast_series(read_frame(frame), model), forecast_with_mlforecast(frame, model)
    )


def test_date_feature_receives_original_integer_periods():
    def get_phase(periods):
        return periods % 7

    frame = make_frame(np.arange(10, 400, 10), series_count=2)
    model = MLForecast(LinearRegression(), 10, lags=[1], date_features=[get_phase])
    np.testing.assert_allclose(
        forecast_series(read_frame(frame), model), forecast_with_mlforecast(frame, model)
    )


@pytest.mark.parametrize(
    ("pandas_freq", "polars_freq", "feature"),
    [("MS", "1mo", "month"), ("ME", "1mo", "month"), ("W-WED", "1w", "week"), ("D", "1d", "ordinal_day")],
)
def test_polars_frequency_matches_mlforecast(pandas_freq, polars_freq, feature):
    frame = pl.from_pandas(make_frame(pd.date_range("2020-01-01", periods=40, freq=pandas_freq), 2))
    model = MLForecast(LinearRegression(), polars_freq, lags=[1], date_features=[feature])
    np.testing.assert_allclose(
        forecast_series(read_frame(frame), model), forecast_with_mlforecast(frame, model)
    )
    assert np.isfinite(forecast_series(read_frame(frame, ["brand"]), model)).all()


def test_mismatched_frequency_is_reported():
    series = read_frame(make_frame(pd.date_range("2020-01-01", periods=30, freq="MS")))
    result = run_backtest(series, [MLForecast(Ridge(), "D", date_features=["month"])], origins=[0])
    assert "freq='D'" in result.failures["Ridge"].reason


@pytest.mark.parametrize("options", [{"global_": True}, {"groupby": ["brand"]}])
def test_pooled_transform_matches_mlforecast(options):
    frame = make_frame(np.arange(40), series_count=4).query("unique_id != 's2' or ds > 9")
    model = MLForecast(Ridge(), 1, lags=[1], lag_transforms={1: [RollingMean(3, **options)]})
    forecasts = forecast_series(read_frame(frame, ["brand"]), model)
    np.testing.assert_allclose(forecasts, forecast_with_mlforecast(frame, model, ["brand"]))


@pytest.mark.parametrize(
    "options",
    [
        {"lag_transforms": {1: [RollingMean(3, global_=True)]}},
        {"lag_transforms": {1: [Offset(RollingMean(3, groupby=["brand"]), 1)]}},
        {"target_transforms": [GlobalSklearnTransformer(StandardScaler())]},
    ],
)
def test_cross_series_transform_has_no_look_ahead(options):
    days = pd.date_range("2024-01-01", periods=40)
    frame = make_frame(days, series_count=6)
    frame = frame[frame.ds <= days[-1 - frame.unique_id.str[1].astype(int)]]
    limit = days[-7]
    modified = frame.assign(y=frame.y.where(frame.ds <= limit, frame.y + 100))
    model = MLForecast(Ridge(), "D", lags=[1], **options)
    before, after = (
        run_backtest(read_frame(table, ["brand"]), [model], origins=[0, 2]).panel
        for table in (frame, modified)
    )
    is_early = before.cutoff <= limit.value
    assert is_early.any() and np.isfinite(before.forecasts).all()
    np.testing.assert_array_equal(after.forecasts[:, is_early], before.forecasts[:, is_early])


def test_estimator_can_select_covariates_by_name():
    series = read_frame(make_frame(np.arange(30), series_count=4), ["brand"])
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["brand"])), LinearRegression())
    forecasts = forecast_series(series, MLForecast({"pipeline": pipeline}, 1, lags=[1])).reshape(2, 2, -1)
    np.testing.assert_allclose(forecasts[0], forecasts[1])


@pytest.mark.parametrize("name", ["lag1", 'size: "XL"'])
def test_reserved_or_invalid_covariate_name_is_replaced(name):
    frame = make_frame(np.arange(30), series_count=4)
    model = MLForecast(LGBMRegressor(n_estimators=5, verbose=-1), 1, lags=[1])
    expected = forecast_series(read_frame(frame, ["brand"]), model)
    renamed = read_frame(frame.rename(columns={"brand": name}), [name])
    np.testing.assert_array_equal(forecast_series(renamed, model), expected)


def test_store_key_covers_time_zone_and_adapter_revision(tmp_path):
    series = read_frame(make_frame(pd.date_range("2024-01-01", periods=48, freq="h", tz="UTC")))
    pool = resolve_pool([MLForecast(Ridge(), "h", date_features=["hour"])])
    reused_counts = [
        run_backtest(replace(series, time_zone=time_zone), pool, origins=[0], store=tmp_path).reused
        for time_zone in ("UTC", "Asia/Tokyo", "UTC")
    ]
    assert reused_counts == [0, 0, 1]
    assert pool[0].version.endswith("adapter 2")
