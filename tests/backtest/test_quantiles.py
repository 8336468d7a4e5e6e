import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from statsforecast import models

from forecomb import InputError
from forecomb.backtest.forecaster import Forecaster, Forecasts
from tests.backtest.fake_models import (
    FAULT_TRIGGER,
    assert_same_backtest,
    make_pool_entry,
    make_random_walks,
    make_series_from_values,
    run_backtest,
)
from tests.backtest.test_store import FORMAT_1_STORE

SERIES = make_random_walks([30, 24], seasons=(4,))
LEVELS = (0.025, 0.1, 0.9)


class LevelOffsets:
    """A global model whose quantiles are the last value plus the level."""

    def train(self, series, horizon, seed, levels=()):
        def predict(context):
            last_values = context.y[context.offsets[1:] - 1, None].repeat(horizon, axis=1)
            return Forecasts(last_values, last_values + np.reshape(levels, (-1, 1, 1)))

        return predict


class BatchSizeReporter(Forecaster):
    """Forecasts the number of series that it was given at once."""

    def predict(self, context, horizon, levels):
        return Forecasts(np.full((len(context), horizon), len(context)))


@pytest.mark.parametrize("cutoff", [26, 30])
@pytest.mark.parametrize("model", [models.AutoETS(4), models.AutoTheta(4), models.SeasonalNaive(4)])
def test_quantiles_match_statsforecast_intervals(model, cutoff):
    panel = run_backtest(SERIES, [model], origins=[0, 4], levels=LEVELS).panel
    expected = model.forecast(SERIES.y[:cutoff], 2, level=[80, 95])
    quantiles = panel.quantiles[:, 0, (panel.owner == 0) & (panel.cutoff == cutoff)]
    assert panel.levels == LEVELS
    np.testing.assert_allclose(quantiles, [expected["lo-95"], expected["lo-80"], expected["hi-80"]])


def test_quantiles_are_inverse_transformed():
    panel = run_backtest(SERIES, [{"model": "Naive", "transform": "log"}], origins=[0], levels=[0.9]).panel
    expected = models.Naive().forecast(np.log(SERIES.values(0)), 2, level=[80])
    np.testing.assert_allclose(panel.quantiles[0, 0, :2], np.exp(expected["hi-80"]))


def test_models_without_quantiles_keep_their_point_forecasts():
    pool = [
        "Naive",
        "WindowAverage",
        make_pool_entry("Drift"),
        LevelOffsets(),
        {"model": "HistoricAverage", "quantiles": False},
    ]
    result = run_backtest(SERIES, pool, levels=LEVELS)
    assert_same_backtest(result, run_backtest(SERIES, pool))
    quantiles = dict(zip(result.panel.models, result.panel.quantiles.swapaxes(0, 1), strict=True))
    assert {name for name, values in quantiles.items() if not np.isnan(values).all()} == {
        "Naive",
        "LevelOffsets",
    }
    naive = result.panel.forecasts[result.panel.models.index("Naive")]
    np.testing.assert_allclose(quantiles["LevelOffsets"], naive + np.array(LEVELS)[:, None])
    assert run_backtest(SERIES, ["WindowAverage"], levels=LEVELS).panel.quantiles is None


def test_store_keeps_quantiles_next_to_format_1_files(tmp_path):
    shutil.copytree(FORMAT_1_STORE, tmp_path, dirs_exist_ok=True)
    format_1_table = pd.read_parquet(tmp_path)
    pool = [LevelOffsets(), {"model": "Naive2", "quantiles": False}]
    first, second = (run_backtest(SERIES, pool, store=tmp_path, levels=LEVELS) for _ in range(2))
    assert second.fitted == 0
    np.testing.assert_array_equal(first.panel.quantiles, second.panel.quantiles)
    assert run_backtest(SERIES, pool, store=tmp_path, levels=[0.2]).reused == 1

    table = pd.read_parquet(list(first.files))
    quantile_rows = table[table.model == "LevelOffsets"].explode(["levels", "quantiles"])
    np.testing.assert_allclose(
        (quantile_rows.quantiles - quantile_rows.forecast).astype(float), quantile_rows.levels.astype(float)
    )
    assert {len(cell) for cell in table.quantiles[table.model == "Naive2"]} == {0}
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path)[: len(format_1_table)], format_1_table)


@pytest.mark.parametrize("level", [0, 1, 80, np.nan, None, "0.5"])
def test_level_must_be_a_probability(level):
    with pytest.raises(InputError, match="level"):
        run_backtest(SERIES, ["Naive"], levels=[level])


def test_batch_model_receives_all_series_in_one_call():
    assert (run_backtest(SERIES, [BatchSizeReporter()]).panel.forecasts == 2).all()


def test_imputed_period_has_no_row(tmp_path):
    series = make_series_from_values([[1, 2, 3, 4, 4, 6, 7], [FAULT_TRIGGER, 2, 3, 4, 4, 6, 7]])
    imputed_series = replace(series, bridged=series.ds == 5)
    pool = [make_pool_entry("Faulty", fault="raise")]
    complete_panel = run_backtest(series, pool, store=tmp_path).panel
    first, second = (run_backtest(imputed_series, pool, store=tmp_path) for _ in range(2))
    assert (first.reused, second.fitted) == (0, 0)
    assert_same_backtest(first, second)
    np.testing.assert_array_equal(first.panel.ds, complete_panel.ds[complete_panel.ds != 5])
    np.testing.assert_array_equal(first.panel.forecasts, complete_panel.forecasts[:, complete_panel.ds != 5])
