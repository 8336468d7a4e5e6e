"""Backtests that run as separate processes: python -m tests.backtest.fault_scenarios NAME DIRECTORY."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np

from forecomb import InputError
from forecomb.backtest.pool import resolve_pool
from tests.backtest.fake_models import (
    FAULT_TRIGGER,
    make_pool_entry,
    make_random_walks,
    make_series_from_values,
    run_backtest,
)

SERIES = make_random_walks([12] * 20)
POOL = [make_pool_entry("Drift", f"drift {slope}", slope=slope) for slope in range(90)]


def run_in_child(function):
    """Call `function` in a forked child, which avoids repeating the imports. Return the child's pid."""
    if pid := os.fork():
        return pid
    exit_code = 1
    try:
        function()
        exit_code = 0
    finally:
        os._exit(exit_code)


def kill_twenty_runs(store):
    rng = np.random.default_rng(0)
    pool = resolve_pool(POOL)
    for _ in range(20):
        target_count = len(list(store.rglob("series-*"))) + 1
        pid = run_in_child(lambda: (run_backtest(SERIES, pool, store=store), time.sleep(60)))
        while len(list(store.rglob("series-*"))) < min(target_count, len(pool)):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.004))
        os.kill(pid, signal.SIGKILL)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def run_concurrently(store):
    pids = [run_in_child(lambda: run_backtest(SERIES, POOL, store=store)) for _ in range(2)]
    print(*(os.waitpid(pid, 0)[1] for pid in pids))


def exceed_file_size_limit(store):
    run_backtest(SERIES, POOL[:3], store=store)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    try:
        run_backtest(SERIES, POOL, store=store)
    except InputError as error:
        print(error)


def run_hanging_models(directory):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pool = [make_pool_entry("Faulty", name, fault="hang", pid_directory=str(directory)) for name in "abc"]
    try:
        run_backtest(make_series_from_values([[FAULT_TRIGGER, 1, 2, 3]]), pool, jobs=2)
    except KeyboardInterrupt:
        print("interrupted")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
