import threading

import numpy as np
import pytest
from statsforecast import models

from forecomb import InputError
from forecomb.backtest.catalog import BUILT_IN_MODELS
from forecomb.backtest.pool import model_names, resolve_pool
from forecomb.scoring.naive2 import naive2
from tests.backtest.fake_models import (
    Drift,
    TrainingReporter,
    assert_same_backtest,
    make_pool_entry,
    make_random_walks,
    make_series_from_values,
    run_backtest,
)

QUARTERLY_FACTORS = np.tile([0.8, 1.1, 1.3, 0.8], 12)
SEASONAL_SERIES = make_series_from_values([make_random_walks([48]).y * QUARTERLY_FACTORS], seasons=(4,))


def get_final_forecast(series, entry, horizon=4):
    result = run_backtest(series, [entry], horizon=horizon, origins=[0])
    assert not result.failures
    return result.panel.forecasts[0]


def get_forecast_at_cutoff(panel, cutoff):
    return panel.forecasts[0, panel.cutoff == cutoff]


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_every_built_in_model_forecasts_at_every_origin(name):
    assert resolve_pool([name]) == resolve_pool([{"name": name, "transform": None}])
    result = run_backtest(SEASONAL_SERIES, [name], origins=[0, 8, 10, 16])
    assert not result.failures
    assert np.abs(result.panel.forecasts / SEASONAL_SERIES.y[-16:].mean() - 1).max() < 0.5


@pytest.mark.parametrize(
    ("entry", "model"),
    [
        ("AutoETS", models.AutoETS(4)),
        ("DampedETS", models.AutoETS(4, "ZAZ", damped=True)),
        ("CES", models.AutoCES(4)),
        ("WindowAverage", models.WindowAverage(4)),
        ("HoltWinters", models.HoltWinters(4)),
        ({"model": "AutoETS", "options": {"model": "ANN"}}, models.AutoETS(4, "ANN")),
        ({"model": "SeasonalNaive", "season_length": 3}, models.SeasonalNaive(3)),
        ({"model": "ARIMA", "order": [1, 1, 0]}, models.ARIMA((1, 1, 0), 4)),
        (models.Theta(2, alias="custom"), models.Theta(2)),
    ],
)
def test_final_forecast_matches_statsforecast(entry, model):
    panel = run_backtest(SEASONAL_SERIES, [entry], horizon=4, origins=[0, 2, 4]).panel
    np.testing.assert_array_equal(
        get_forecast_at_cutoff(panel, 48), model.forecast(SEASONAL_SERIES.y, 4)["mean"]
    )


def test_naive2_matches_the_benchmark():
    np.testing.assert_array_equal(
        get_final_forecast(SEASONAL_SERIES, "Naive2"), naive2(SEASONAL_SERIES, 4)[0]
    )


def test_cached_fit_is_reused_until_the_series_grows():
    y = SEASONAL_SERIES.y
    panel = run_backtest(SEASONAL_SERIES, ["AutoTheta"], origins=[28, 26, 20, 4]).panel
    first_fit = models.AutoTheta(4).fit(y[:20])
    same_structure = models.AutoTheta(4, model=first_fit.model_["modeltype"])
    np.testing.assert_array_equal(get_forecast_at_cutoff(panel, 20), first_fit.predict(2)["mean"])
    np.testing.assert_array_equal(get_forecast_at_cutoff(panel, 22), first_fit.forward(y[:22], 2)["mean"])
    np.testing.assert_array_equal(
        get_forecast_at_cutoff(panel, 28), same_structure.forecast(y[:28], 2)["mean"]
    )
    np.testing.assert_array_equal(
        get_forecast_at_cutoff(panel, 44), models.AutoTheta(4).forecast(y[:44], 2)["mean"]
    )


@pytest.mark.parametrize("name", ["AutoETS", "CES", "AutoTheta", "AutoARIMA"])
def test_cached_structure_skips_model_selection(name, monkeypatch):
    is_model_selection = []
    for function in ("ets_f", "auto_ces", "auto_theta", "auto_arima_f"):

        def record_call(*args, original=getattr(models, function), **options):  # noqa: B008
            is_model_selection.append(options.get("model") in (None, "Z", "ZZZ"))
            return original(*args, **options)

        monkeypatch.setattr(models, function, record_call)
    assert not run_backtest(SEASONAL_SERIES, [name], origins=[0, 4, 12, 20]).failures
    assert sum(is_model_selection) == 2


def test_refit_fits_at_every_origin():
    panel = run_backtest(SEASONAL_SERIES, [{"model": "AutoETS", "refit": True}], origins=[4, 2]).panel
    np.testing.assert_array_equal(
        get_forecast_at_cutoff(panel, 46), models.AutoETS(4).forecast(SEASONAL_SERIES.y[:46], 2)["mean"]
    )


@pytest.mark.parametrize(("cycles", "expected"), [("first", 24), ("longest", 168), ("all", 24 + 168)])
def test_cycles_and_max_history_reach_the_model(cycles, expected):
    series = make_random_walks([50], seasons=(24, 168))
    assert get_final_forecast(
        series, make_pool_entry("LengthReporter", cycles=cycles, max_history=30), 2
    ).tolist() == [
        30,
        expected,
    ]


def test_log_transform_applies_only_to_positive_series():
    series = make_series_from_values([2.0 ** np.arange(6), np.arange(6.0)])
    forecasts = get_final_forecast(series, {"model": "RandomWalkWithDrift", "transform": "log"}, 2)
    np.testing.assert_allclose(forecasts, [64, 128, 6, 7])


@pytest.mark.parametrize("length", [1, 2, 3, 9, 48])
def test_boxcox_transform_is_inverted(length):
    series = SEASONAL_SERIES.head(np.array([length]))
    forecasts = get_final_forecast(series, {"model": "Naive", "transform": "boxcox"})
    np.testing.assert_allclose(forecasts, series.y[-1])


def test_deseasonalized_naive_equals_naive2():
    forecasts = get_final_forecast(SEASONAL_SERIES, {"model": "Naive", "deseasonalize": True})
    np.testing.assert_allclose(forecasts, naive2(SEASONAL_SERIES, 4)[0])


@pytest.mark.parametrize("deseasonalize", [True, "stl"])
def test_deseasonalize_restores_two_seasons(deseasonalize):
    time = np.arange(28 * 10 + 5 + 30)
    y = 100 * (1 + 0.2 * np.sin(time * np.pi / 2)) * np.where(time % 28 < 8, 0.7, 1.0)
    entry = {"model": "Naive", "deseasonalize": deseasonalize, "cycles": "all"}
    np.testing.assert_allclose(
        get_final_forecast(make_series_from_values([y[:-30]], seasons=(4, 28)), entry, 30), y[-30:], rtol=0.02
    )


def test_source_file_is_sent_to_workers(tmp_path):
    source_path = tmp_path / "custom.py"
    source_path.write_text(
        "from dataclasses import dataclass\n@dataclass\nclass Flat:\n    level: float\n"
        "    def forecast(self, y, h):\n        return {'mean': [self.level] * h}\n"
    )
    pool = resolve_pool([{"model": "custom.py:Flat", "level": 3}], base_dir=tmp_path)
    source_path.unlink()
    panel = run_backtest(SEASONAL_SERIES, pool, timeout=60).panel
    assert panel.models == ("Flat",)
    assert (panel.forecasts == 3).all()


def test_learners_are_global():
    assert {spec.name for spec in resolve_pool(model_names()) if spec.is_global} >= {"PooledLinear"}


def test_model_with_train_and_forecast_is_global():
    class GlobalAndLocal(TrainingReporter, Drift):
        pass

    trained = run_backtest(SEASONAL_SERIES, [{"model": GlobalAndLocal(), "name": "TrainingReporter"}])
    assert_same_backtest(trained, run_backtest(SEASONAL_SERIES, [make_pool_entry("TrainingReporter")]))


class Unpicklable(Drift):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "no models"),
        ("Naive", "list of models"),
        (["AutoEts"], "Did you mean 'AutoETS'"),
        (["Naive", "Naive"], "2 models"),
        ([{"name": "y", "model": "Naive"}], "cannot be the name"),
        ([{"transform": "log"}], "needs a `model`"),
        ([{"model": "AutoETS", "dampd": True}], "Did you mean 'damped'"),
        ([{"model": "Naive", "max_histroy": 5}], "Did you mean 'max_history'"),
        ([{"model": "Naive", "max_history": 0}], "whole number"),
        ([{"model": "Naive", "transform": "sqrt"}], "boxcox"),
        ([{"model": "Naive", "deseasonalize": 1}], "stl"),
        ([{"model": "Naive", "options": 3}], "options"),
        ([{"model": "Naive2", "season_length": "12"}], "whole number"),
        ([{"model": "Naive2", "season_length": []}], "whole number"),
        ([{"model": "Naive", "retrain_every": 2}], "local model"),
        ([make_pool_entry("TrainingReporter", transform="log")], "global model"),
        ([{"model": "AutoETS", "cycles": "all"}], "one season length"),
        ([{"model": "AutoETS", "phi": 7.0}], "Cannot build the model AutoETS"),
        ([{"model": "AutoETS", "phi": object()}], "model instance"),
        ([{"model": Drift(), "slope": 2}], "is an instance"),
        (["SeasonalWindowAverage"], "window_size"),
        (["absent.py:Model"], "Cannot read"),
        (["absent.module:Model"], "Cannot load"),
        ([make_pool_entry("Drfit")], "Did you mean 'Drift'"),
        (["fractions:Fraction"], "not a forecaster"),
        ([3], "not a forecaster"),
        ([Drift], "Pass an instance"),
        ([Unpicklable()], "cannot be pickled"),
    ],
)
def test_invalid_pool_raises_input_error(entries, message):
    with pytest.raises(InputError, match=message):
        resolve_pool(entries)


def test_random_entry_resolves_or_raises_input_error():
    rng = np.random.default_rng(0)
    keys = [
        "name",
        "model",
        "options",
        "cycles",
        "transform",
        "refit",
        "max_history",
        "season_length",
        "x",
        1,
    ]
    values = [
        "Naive",
        "AutoETS",
        "log",
        "all",
        "",
        ":",
        ".py:",
        "a:b:c",
        0,
        2,
        -1.5,
        None,
        True,
        [],
        [2, 3],
        {},
    ]
    values += [{"model": "ANN"}, {1: 2}, np.arange(2), "\0.py:A"]
    resolved_count = 0
    for _ in range(1500):
        entry = {"model": "AutoETS"} | {
            keys[rng.integers(len(keys))]: values[rng.integers(len(values))]
            for _ in range(rng.integers(1, 3))
        }
        try:
            resolved_count += len(resolve_pool([entry]))
        except InputError:
            continue
    assert 0 < resolved_count < 1500
