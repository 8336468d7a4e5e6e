"""Tests of the Chronos-3 pipeline, on a small checkpoint with random weights."""

from dataclasses import replace

import numpy as np
import pytest

from forecomb.backtest.pool import resolve_pool
from forecomb.data.covariates import Covariates
from tests.backtest.fake_models import make_random_walks, run_backtest


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    torch, chronos = pytest.importorskip("torch"), pytest.importorskip("chronos")
    torch.manual_seed(0)
    forecasting_config = {
        "context_length": 256,
        "input_patch_size": 8,
        "input_patch_stride": 8,
        "output_patch_size": 8,
        "max_output_patches": 4,
        "quantiles": [decile / 10 for decile in range(1, 10)],
    }
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = chronos.Chronos3Model(chronos.Chronos3Config(**sizes, chronos_config=forecasting_config))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    directory = tmp_path_factory.mktemp("chronos3")
    model.save_pretrained(directory)
    return resolve_pool([{"model": "Chronos", "checkpoint": str(directory), "device": "cpu"}])


def test_forecast_is_independent_of_other_series_in_the_batch(pool):
    series = make_random_walks([30, 40])
    modified = replace(series, y=np.append(series.y[:60], 5 * series.y[60:]))
    before, after = (run_backtest(data, pool, origins=[0]).panel.forecasts[0] for data in (series, modified))
    assert np.isfinite(before).all()
    np.testing.assert_allclose(after[:2], before[:2])


def test_forecast_depends_on_future_covariates(pool):
    prices = np.random.default_rng(0).normal(size=(40, 1))
    forecasts = []
    for future_price in (-3.0, 3.0):
        ahead = np.full((1, 2, 1), future_price)
        covariates = Covariates(prices, ahead, np.empty((40, 0)), np.empty((1, 0)), ("price",))
        forecasts.append(
            run_backtest(make_random_walks([40], covariates=covariates), pool, origins=[0]).panel.forecasts
        )
    assert (np.abs(forecasts[0] - forecasts[1]) > 0).all()


def test_version_includes_adapter_revision(pool):
    assert pool[0].version.endswith("adapter 2")
