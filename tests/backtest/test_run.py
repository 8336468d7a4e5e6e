import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from forecomb import InputError
from forecomb.backtest import executors, plan
from forecomb.backtest.run import backtest, default_origins
from tests.backtest.fake_models import (
    FAULT_TRIGGER,
    assert_same_backtest,
    make_pool_entry,
    make_random_walks,
    make_series_from_values,
    run_backtest,
)


@pytest.mark.parametrize(
    ("horizon", "origins"),
    [(1, (0, 1, 2, 3, 4)), (2, (0, 1, 2, 3, 4)), (6, (0, 3, 6, 9, 12)), (13, (0, 7, 13, 20, 26))],
)
def test_default_origins(horizon, origins):
    assert default_origins(horizon) == origins


@pytest.mark.parametrize("seed", range(20))
def test_rows_match_a_reference_loop(seed):
    rng = np.random.default_rng(seed)
    series = make_random_walks([20, *rng.integers(0, 12, 6)], seed, starts=rng.integers(-5, 5, 7))
    horizon, origins = int(rng.integers(1, 5)), rng.integers(0, 9, 3).tolist()
    panel = run_backtest(
        series,
        [make_pool_entry("Drift", "b"), make_pool_entry("Drift", "a", slope=0)],
        horizon=horizon,
        origins=origins,
    ).panel

    expected = []
    for index in range(len(series)):
        y, first = series.values(index), series.offsets[index]
        for origin in set(origins):
            context_length = len(y) - origin
            if context_length >= (3 if origin else 1):
                cutoff = series.ds[first + context_length - 1]
                for step in range(1, (min(origin, horizon) if origin else horizon) + 1):
                    actual = y[context_length + step - 1] if origin else np.nan
                    expected.append(
                        (
                            index,
                            cutoff + step,
                            cutoff,
                            step,
                            actual,
                            y[context_length - 1],
                            y[context_length - 1] + step,
                        )
                    )
    rows = np.column_stack([panel.owner, panel.ds, panel.cutoff, panel.step, panel.y, *panel.forecasts])
    np.testing.assert_array_equal(rows, sorted(expected))
    assert panel.models == ("a", "b")
    assert panel.series is series


def test_future_ds_is_used_or_extrapolated():
    series = replace(make_random_walks([4]), ds=np.array([0, 31, 59, 90]), dated=True)
    assert run_backtest(series, ["Naive2"], origins=[0]).panel.ds.tolist() == [121, 152]
    panel = run_backtest(series, ["Naive2"], origins=[0], future_ds=np.array([[120, 151]])).panel
    assert (panel.ds.tolist(), panel.cutoff.tolist(), panel.dated) == ([120, 151], [90, 90], True)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise", "ArithmeticError: no good"),
        ("exit", "SystemExit"),
        ("nan", "not finite"),
        ("inf", "not finite"),
        ("short", "shape"),
        ("array", '"mean"'),
    ],
)
def test_failed_forecast_is_nan_and_counted(fault, reason):
    series = make_series_from_values(
        [[1, 2, 3, 4, 5, 6], [FAULT_TRIGGER, 2, 3, 4], [FAULT_TRIGGER, 2, 3, 4, 5, 6]]
    )
    result = run_backtest(series, [make_pool_entry("Drift"), make_pool_entry("Faulty", fault=fault)])
    expected, faulty = result.panel.forecasts
    np.testing.assert_array_equal(faulty, np.where(result.panel.owner == 0, expected, np.nan))
    assert list(result.failures) == ["Faulty"]
    failure = result.failures["Faulty"]
    assert (failure.missing, failure.series) == (5, "s001")
    assert reason in failure.reason


def test_failed_training_makes_every_forecast_nan():
    result = run_backtest(make_random_walks([8, 9]), [make_pool_entry("Untrainable")])
    assert np.isnan(result.panel.forecasts).all()
    assert result.failures["Untrainable"][:2] == (6, "ArithmeticError: singular")


def test_global_model_aligns_undated_series_by_their_ends():
    series = make_random_walks([12, 7, 4])
    panel = run_backtest(series, [make_pool_entry("TrainingReporter")], origins=[0, 2, 4], seed=5).panel
    for row in np.flatnonzero(panel.step == 2):
        series_index = panel.owner[row]
        truncated = series.head(series.lengths - (series.lengths[series_index] - panel.cutoff[row]))
        assert panel.forecasts[0, row] == pytest.approx(
            truncated.y.sum() + truncated.values(series_index).sum() + 5
        )


def test_retrain_every_shares_trainings_except_at_origin_zero():
    result = run_backtest(
        make_random_walks([20]),
        [make_pool_entry("TrainingReporter", retrain_every=3)],
        origins=[0, 2, 4, 6, 8],
    )
    first = result.panel.step == 1
    training_ends = dict(zip(result.panel.cutoff[first], result.panel.forecasts[0, first], strict=True))
    assert training_ends == {12: 12, 14: 12, 16: 12, 18: 18, 20: 20}
    assert result.fitted == 3


@pytest.mark.parametrize("retrain_every", [1, 2])
def test_global_model_is_not_trained_on_later_dates(retrain_every):
    rng = np.random.default_rng(0)
    starts = np.append(rng.integers(0, 30, 30), np.full(30, 40))
    series = make_random_walks([*rng.integers(4, 20, 30), *[20] * 30], starts=starts, dated=True)
    result = run_backtest(
        series, [make_pool_entry("TrainingReporter", retrain_every=retrain_every)], origins=[0, 2, 4]
    )
    panel = result.panel
    first = panel.step == 1
    assert (panel.forecasts[0, first] <= panel.cutoff[first]).all()
    assert result.fitted <= 4 * 3
    # The end date that most series share gets a separate training.
    assert (panel.forecasts[0, first & (panel.cutoff == 59)] == 59).all()


@pytest.mark.parametrize("dated", [False, True])
def test_forecasts_have_no_look_ahead(dated):
    series = make_random_walks([30, 26, 22, 30], starts=np.array([0, 2, 9, -3]), dated=dated, seasons=(4,))
    pool = [
        *[
            "AutoETS",
            "CES",
            "AutoTheta",
            "Naive2",
            "MSTL",
            make_pool_entry("TrainingReporter", retrain_every=2),
        ],
        {
            "name": "preprocessed",
            "model": "AutoTheta",
            "transform": "boxcox",
            "deseasonalize": True,
            "max_history": 16,
        },
    ]
    last_periods = series.ds[series.offsets[1:] - 1]
    limits = np.full(4, 24) if dated else last_periods - 4
    is_after_limit = series.ds > np.repeat(limits, series.lengths)
    changed = replace(series, y=np.where(is_after_limit, -3 * series.y, series.y))
    before, after = (run_backtest(data, pool, origins=[0, 2, 4, 5, 8]).panel for data in (series, changed))
    is_early = before.cutoff <= limits[before.owner]
    np.testing.assert_array_equal(before.forecasts[:, is_early], after.forecasts[:, is_early])
    assert np.isfinite(before.forecasts[:, is_early]).all()
    assert (before.forecasts[:, ~is_early] != after.forecasts[:, ~is_early]).any(axis=1).all()


def test_results_are_independent_of_jobs_and_shard_size(monkeypatch, capfd):
    series = make_random_walks(range(8, 20), seasons=(4,))
    pool = [
        "AutoETS",
        "Naive2",
        "PooledLinear",
        make_pool_entry("SideEffects"),
        make_pool_entry("TrainingReporter"),
    ]
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    serial_result = run_backtest(series, pool)
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002
    assert (series.y > 0).all()
    capfd.readouterr()
    monkeypatch.setattr(executors, "_MIN_PARALLEL_SECONDS", 0)
    monkeypatch.setattr(plan, "_MAX_SHARD_SERIES", 5)
    assert_same_backtest(serial_result, run_backtest(series, pool, jobs=2, timeout=600))
    assert capfd.readouterr().out == ""
    assert (
        run_backtest(series, [make_pool_entry("SideEffects")], seed=1).panel.forecasts
        != serial_result.panel.forecasts[2]
    ).all()


def test_small_job_starts_no_process(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    series = make_random_walks([10, 12])
    assert_same_backtest(
        backtest(series, ["Naive2"], horizon=2, origins=[0, 1, 3]), run_backtest(series, ["Naive2"])
    )


def test_concurrent_calls_give_equal_results():
    series, pool = make_random_walks([15] * 5), ["SES", make_pool_entry("SideEffects")]
    with ThreadPoolExecutor(3) as threads:
        results = list(
            threads.map(lambda timeout: run_backtest(series, pool, timeout=timeout), [None, 60, None, 60])
        )
    for result in results[1:]:
        assert_same_backtest(results[0], result)


UNGUARDED_SCRIPT = """
import multiprocessing
from forecomb.backtest.run import backtest
from tests.backtest.fake_models import make_series_from_values

class Constant:
    def forecast(self, y, h):
        return {"mean": [VALUE] * h}

def run(_):
    result = backtest(make_series_from_values([[1, 2]]), [Constant()], horizon=1, origins=[0])
    return result.panel.forecasts.item()

VALUE = 7
print(run(0))
with multiprocessing.get_context("fork").Pool(1) as process_pool:
    print(*process_pool.map(run, [0]))
"""


def test_script_needs_no_main_guard_and_may_fork(tmp_path, request):
    script = tmp_path / "script.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r})\n{UNGUARDED_SCRIPT}")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert process.stdout.split() == ["7.0", "7.0"], process.stderr


def test_progress_is_written_to_stderr_only_if_enabled(capsys):
    run_backtest(make_random_walks([9]), [make_pool_entry("Drift")])
    assert capsys.readouterr() == ("", "")
    run_backtest(make_random_walks([9]), [make_pool_entry("Drift")], progress=True)
    stdout, stderr = capsys.readouterr()
    assert (stdout, "100%" in stderr, "remaining" in stderr) == ("", True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 0}, "horizon"),
        ({"horizon": 1.5}, "horizon"),
        ({"origins": []}, "at least one origin"),
        ({"origins": [-1]}, "origin"),
        ({"origins": [50]}, "No series"),
        ({"seed": -1}, "seed"),
        ({"jobs": 0}, "jobs"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"horizon": 10**7, "origins": range(500)}, "limit"),
        ({"future_ds": np.array([[10]])}, "shape"),
        ({"future_ds": np.array([[9, 10]])}, "increase"),
    ],
)
def test_invalid_argument_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        run_backtest(make_random_walks([9]), ["Naive2"], **options)
