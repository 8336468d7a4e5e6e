from dataclasses import replace

import numpy as np
import pytest
from mlforecast import MLForecast
from sklearn.ensemble import StackingRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsforecast.models import ARIMA, MSTL, AutoMFLES

from forecomb import InputError
from forecomb.backtest.adapters.local import get_covariate_parameters
from forecomb.backtest.pool import resolve_pool
from forecomb.data.covariates import Covariates
from tests.backtest.fake_models import make_series_from_values, run_backtest


def make_promotion_series(horizon=2):
    """Return six series that a binary promotion raises by 30, and their actuals over `horizon`."""
    rng = np.random.default_rng(0)
    promotion = rng.integers(0, 2, (6, 80 + horizon)).astype(float)
    sales = 50 + 30 * promotion + rng.normal(size=promotion.shape)
    known, ahead = promotion[:, :80].reshape(-1, 1), promotion[:, 80:, None]
    covariates = Covariates(known, ahead, np.empty((480, 0)), np.empty((6, 0)), ("promotion",))
    return replace(make_series_from_values(sales[:, :80]), covariates=covariates), sales[:, 80:].ravel()


@pytest.mark.parametrize(
    "entry",
    [
        MLForecast(Ridge(), 1, lags=[1]),
        Ridge(),
        KNeighborsRegressor(),
        StackingRegressor([("ridge", Ridge())], cv=2),
        make_pipeline(StandardScaler(), StackingRegressor([("ridge", Ridge())], cv=2)),
        {"model": "sklearn.tree:DecisionTreeRegressor", "min_samples_leaf": 20},
    ],
)
def test_third_party_model_uses_covariates(entry):
    series, actuals = make_promotion_series()
    result = run_backtest(series, [entry], origins=[0])
    assert not result.failures
    assert np.abs(result.panel.forecasts[0] - actuals).mean() < 3


def test_sklearn_transformer_is_rejected():
    with pytest.raises(InputError, match="not a forecaster"):
        resolve_pool([make_pipeline(StandardScaler())])


@pytest.mark.parametrize("model", [MSTL(7, ARIMA((1, 0, 0))), AutoMFLES(test_size=2, n_windows=1)])
def test_model_receives_regressors_although_uses_exog_is_false(model):
    series = make_promotion_series()[0].select(np.array([0]))
    expected = model.forecast(series.y, 2, X=series.covariates.known, X_future=series.covariates.ahead[0])
    np.testing.assert_allclose(
        run_backtest(series, [model], origins=[0]).panel.forecasts[0], expected["mean"]
    )
    assert resolve_pool([model])[0].version.endswith("with regressors")


def test_mstl_with_ets_trend_receives_no_regressors():
    assert not get_covariate_parameters(MSTL(7))


def test_regressor_learns_across_series_and_its_parameters_key_the_store(tmp_path):
    series = make_series_from_values(100 + 10 * np.sin(np.arange(60) + np.arange(8)[:, None]))
    results = [
        run_backtest(series, [Ridge(alpha)], store=tmp_path, origins=[2], levels=[0.9])
        for alpha in (0.1, 1, 0.1)
    ]
    assert [result.reused for result in results] == [0, 0, 1]
    np.testing.assert_allclose(results[0].panel.forecasts[0], results[0].panel.y, atol=0.5)
    assert np.isfinite(results[0].panel.quantiles).all()
