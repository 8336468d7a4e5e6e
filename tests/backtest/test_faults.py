import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from forecomb.backtest import worker
from tests.backtest.fake_models import (
    FAULT_TRIGGER,
    assert_same_backtest,
    is_running,
    make_pool_entry,
    make_series_from_values,
    run_backtest,
    wait_until,
)
from tests.backtest.fault_scenarios import POOL, SERIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, fork and /proc")

SERIES_WITH_TRIGGER = make_series_from_values([[1, 2, 3, 4], [FAULT_TRIGGER, 2, 3, 4], [5, 6, 7, 8]])


@pytest.fixture
def start_scenario(request, tmp_path):
    processes = []

    def start_scenario(name):
        command = [sys.executable, "-m", "tests.backtest.fault_scenarios", name, tmp_path]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(
            subprocess.Popen(command, cwd=request.config.rootpath, start_new_session=True, **pipes)
        )
        return processes[-1]

    yield start_scenario
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def test_run_killed_twenty_times_resumes_to_the_same_result(start_scenario, tmp_path):
    stdout, stderr = start_scenario("kill_twenty_runs").communicate(timeout=200)
    assert stdout.split() == ["-9"] * 20, stderr
    assert len(pd.read_parquet(tmp_path)) > 0
    resumed = run_backtest(SERIES, POOL, store=tmp_path)
    assert resumed.reused >= 20
    assert_same_backtest(resumed, run_backtest(SERIES, POOL))


def test_concurrent_runs_share_a_store(start_scenario, tmp_path):
    stdout, stderr = start_scenario("run_concurrently").communicate(timeout=200)
    assert stdout.split() == ["0", "0"], stderr
    result = run_backtest(SERIES, POOL, store=tmp_path)
    assert result.fitted == 0
    assert_same_backtest(result, run_backtest(SERIES, POOL))


def test_write_error_names_the_path_and_keeps_finished_shards(start_scenario, tmp_path):
    stdout, stderr = start_scenario("exceed_file_size_limit").communicate(timeout=200)
    assert stdout.startswith(f"Cannot write {tmp_path}"), stderr
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 3
    assert run_backtest(SERIES, POOL[:5], store=tmp_path).reused == 3


@pytest.mark.parametrize("interruption", ["Ctrl-C", "SIGKILL"])
def test_no_worker_outlives_its_run(start_scenario, tmp_path, interruption):
    process = start_scenario("run_hanging_models")
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    if interruption == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.kill()
    assert process.communicate(timeout=20) == ("interrupted\n" if interruption == "Ctrl-C" else "", "")
    wait_until(lambda: not any(is_running(path.name) for path in tmp_path.iterdir()), 10)


@pytest.mark.parametrize(("fault", "reason"), [("crash", "exit code -9"), ("hang", "Timed out after 1.5 s")])
def test_fault_affects_only_its_series_and_is_retried(tmp_path, fault, reason):
    flag_path = tmp_path / "flag"
    flag_path.touch()
    pool = [make_pool_entry("Drift"), make_pool_entry("Faulty", fault=fault, flag_path=str(flag_path))]
    result = run_backtest(SERIES_WITH_TRIGGER, pool, store=tmp_path / "store", timeout=1.5)
    expected, faulty = result.panel.forecasts
    np.testing.assert_array_equal(faulty, np.where(result.panel.owner == 1, np.nan, expected))
    assert result.failures["Faulty"].missing == 2
    assert reason in result.failures["Faulty"].reason

    flag_path.unlink()
    retried = run_backtest(SERIES_WITH_TRIGGER, pool, store=tmp_path / "store")
    assert (retried.fitted, retried.failures) == (1, {})


def test_timeout_applies_per_series():
    series = make_series_from_values([[1, 2, 3]] * 25)
    assert not run_backtest(
        series, [make_pool_entry("Drift", delay_seconds=0.1)], origins=[0], timeout=2
    ).failures


def test_model_is_skipped_after_repeated_crashes(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_MAX_FAULTS_WITHOUT_RESULT", 1)
    pool = [make_pool_entry("Faulty", fault="crash", pid_directory=str(tmp_path))]
    result = run_backtest(make_series_from_values([[FAULT_TRIGGER, 1]] * 50), pool, timeout=60)
    assert result.failures["Faulty"].missing == 50
    assert len(list(tmp_path.iterdir())) == 2


def test_crashed_training_does_not_affect_other_models():
    result = run_backtest(
        SERIES_WITH_TRIGGER,
        [make_pool_entry("Untrainable", crash=True), make_pool_entry("TrainingReporter")],
        origins=[0],
        timeout=60,
    )
    assert {name: failure[:2] for name, failure in result.failures.items()} == {
        "Untrainable": (3, "Crashed its process (exit code 7).")
    }
