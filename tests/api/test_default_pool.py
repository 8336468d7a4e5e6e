"""The default models of `forecast` on each kind of series that it distinguishes."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.backtest.baselines import SeasonalProfile
from forecomb.backtest.series_kinds import SERIES_KINDS, find_dominant_season_lengths
from tests.backtest.fake_models import (
    make_pool_entry,
    make_random_walks,
    make_series_from_values,
    run_backtest,
)

# Monthly demand of a product that sells only in winter, and of one that sells all year with a spring peak.
WINTER_PROFILE = np.array([150, 220, 60, 0, 0, 0, 0, 0, 0, 0, 0, 90.0])
SPRING_PROFILE = np.array([30, 35, 80, 190, 240, 150, 90, 80, 70, 50, 35, 40.0])


def forecast_holdout(values, h, freq, **options):
    """Forecast the last `h` periods of `values` (n_series, n_periods) from the earlier ones.

    Return the combined forecasts (n_series, h) and the mean weight of each model.
    """
    training_values = np.atleast_2d(values)[:, :-h]
    n_series, n_periods = training_values.shape
    table = pd.DataFrame(
        {
            "unique_id": np.arange(n_series).repeat(n_periods),
            "ds": np.tile(pd.date_range("2019-01-01", periods=n_periods, freq=freq), n_series),
            "y": training_values.ravel(),
        }
    )
    result, weights = forecomb.forecast(table, h, jobs=1, return_weights=True, **options)
    return result["combined"].to_numpy().reshape(-1, h), weights.groupby("model")["weight"].mean()


def make_seasonal_values(profile, n_periods, relative_noise, n_series=4):
    """Return `profile` repeated to the shape (n_series, n_periods), with multiplicative noise."""
    noise = np.random.default_rng(0).normal(size=(n_series, n_periods))
    return np.resize(profile, n_periods) * (1 + relative_noise * noise)


@pytest.mark.parametrize("n_months", [35, 59])
@pytest.mark.parametrize("base_demand", [0, 4])
def test_seasonal_product_is_not_treated_as_intermittent(n_months, base_demand):
    sales = make_seasonal_values(WINTER_PROFILE + base_demand, n_months + 3, 0.06)
    forecasts, weights = forecast_holdout(sales, 3, "MS")
    assert forecasts.sum() == pytest.approx(sales[:, -3:].sum(), rel=0.1)
    assert "CrostonSBA" not in weights


def test_accurate_preset_outperforms_seasonal_naive_on_a_short_history():
    sales = make_seasonal_values(SPRING_PROFILE, 30 + 6, 0.05)
    forecasts, weights = forecast_holdout(sales, 6, "MS", preset="accurate")
    expected = np.resize(SPRING_PROFILE, 36)[-6:]
    seasonal_naive = sales[:, -18:-12]
    assert np.abs(forecasts - expected).mean() < np.abs(seasonal_naive - expected).mean()
    assert weights["SeasonalProfile"] > 0.05


def test_off_season_backtest_does_not_determine_the_weights():
    sales = make_seasonal_values(WINTER_PROFILE, 62, 0.06)
    _, weights = forecast_holdout(sales, 3, "MS", models=["Naive", "SeasonalNaive", "WindowAverage"])
    assert weights["SeasonalNaive"] > 0.9


def test_weekly_data_gets_a_season_that_starts_within_the_horizon():
    demand = 80 * np.maximum(np.sin(2 * np.pi * np.arange(168) / 52.18) - 0.5, 0)
    sales = np.random.default_rng(0).poisson(demand, (4, 168)).astype(float)
    forecasts, _ = forecast_holdout(sales, 8, "W")
    assert forecasts.sum() == pytest.approx(sales[:, -8:].sum(), rel=0.15)


@pytest.mark.parametrize("n_months", [24, 30, 36])
def test_default_models_outperform_seasonal_naive_on_low_noise_seasonal_data(n_months):
    sales = make_seasonal_values(SPRING_PROFILE, n_months + 12, 0.04, n_series=12)
    forecasts, _ = forecast_holdout(sales, 12, "MS")
    seasonal_naive, actuals = sales[:, -24:-12], sales[:, -12:]
    assert np.abs(forecasts - actuals).mean() < np.abs(seasonal_naive - actuals).mean()


@pytest.mark.parametrize("season_length", [None, [7, 365]])
def test_daily_data_gets_weekly_and_yearly_seasonality(season_length):
    n_days = 1160
    yearly_level = 200 + 70 * np.cos(2 * np.pi * np.arange(n_days) / 365.25)
    demand = yearly_level * np.resize([1, 1, 1, 1, 1.2, 1.3, 0.9], n_days)
    sales = demand + np.random.default_rng(0).normal(0, 6, n_days)
    forecasts, _ = forecast_holdout(sales, 60, "D", season_length=season_length)
    assert np.abs(forecasts - demand[-60:]).mean() < 3


@pytest.mark.parametrize(("n_series", "expects_global_model"), [(5, False), (30, True)])
def test_global_model_is_included_only_for_many_series(n_series, expects_global_model):
    values = make_random_walks([20] * n_series).y.reshape(n_series, 20)
    _, weights = forecast_holdout(values, 2, "YS", origins=1)
    assert ("PooledLinear" in weights) == expects_global_model


@pytest.mark.parametrize("seed", range(5))
def test_season_length_is_detected_only_in_seasonal_series(seed):
    rng = np.random.default_rng(seed)
    nonseasonal_values = [
        rng.normal(size=72),
        rng.normal(size=72).cumsum(),
        rng.poisson(0.3, 72),
        np.arange(72.0),
        np.ones(72),
    ]
    seasonal_values = [
        1e12 * make_seasonal_values(SPRING_PROFILE, 18, 0.05)[0],
        make_seasonal_values(WINTER_PROFILE, 72, 0.2)[0],
        np.resize(SPRING_PROFILE, 48) - 9 * np.arange(48),
    ]
    series = make_series_from_values(
        [*seasonal_values, *nonseasonal_values, [], SPRING_PROFILE], seasons=(12,)
    )
    assert find_dominant_season_lengths(series).tolist() == [12] * 3 + [0] * 7
    assert np.flatnonzero(SERIES_KINDS["intermittent"](series)).tolist() == [5]
    assert np.flatnonzero(SERIES_KINDS["hard_season"](series)).tolist() == [0]


def test_only_and_unless_filter_the_series_of_a_model():
    intermittent, seasonal = np.resize([0, 0, 5, 0, 0, 0, 2], 40), np.resize(SPRING_PROFILE, 40)
    series = make_series_from_values([intermittent, seasonal, np.arange(1.0, 41)], seasons=(12,))
    models = [
        make_pool_entry("Drift", "a", only=["intermittent", "seasonal"]),
        make_pool_entry("TrainingReporter", "b", unless="seasonal"),
        make_pool_entry("Drift", "c", only="many"),
    ]
    result = run_backtest(series, models, horizon=2, origins=[0])
    assert result.panel.models == ("a", "b")
    assert result.failures == {}
    assert np.isfinite(result.panel.forecasts[:, ::2]).tolist() == [[True, True, False], [True, False, True]]
    with pytest.raises(forecomb.InputError, match="Did you mean 'seasonal'"):
        run_backtest(series, [make_pool_entry("Drift", only="seasnal")])


@pytest.mark.parametrize(
    "profile", [WINTER_PROFILE, SPRING_PROFILE, SPRING_PROFILE - 100, np.zeros(12), np.full(12, -3.0)]
)
@pytest.mark.parametrize("n_periods", [12, 17, 24, 100])
def test_seasonal_profile_extrapolates_a_noiseless_season_exactly(profile, n_periods):
    y = np.resize(profile, n_periods + 15)
    forecasts = SeasonalProfile(12).forecast(y[:n_periods], 15)["mean"]
    np.testing.assert_allclose(forecasts, y[n_periods:], atol=1e-6)
