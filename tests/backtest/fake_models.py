"""Series builders, fake forecasters with predictable output, and helpers for the backtest tests."""

import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np

from forecomb.arrays import compute_offsets
from forecomb.backtest.run import backtest
from forecomb.data.series import Series

FAULT_TRIGGER = 666.0
"""`Faulty` fails on a series that starts with this value."""


def make_series_from_values(values, *, starts=None, **options):
    lengths = np.array([len(y) for y in values], np.int64)
    starts = np.ones(len(values), np.int64) if starts is None else starts
    ds = np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)])
    ids = np.array([f"s{index:03}" for index in range(len(values))], object)
    return Series(ids, compute_offsets(lengths), ds, np.concatenate(values, dtype=float), **options)


def make_random_walks(lengths, seed=0, **options):
    rng = np.random.default_rng(seed)
    return make_series_from_values(
        [100 + rng.normal(0.3, 1, length).cumsum() for length in lengths], **options
    )


def make_pool_entry(model, name=None, **options):
    return {"name": name or model, "model": f"{__name__}:{model}", **options}


def run_backtest(series, pool, **options):
    """Run a small backtest, by default without worker processes."""
    return backtest(
        series, pool, **{"horizon": 2, "origins": [0, 1, 3], "jobs": 1, "timeout": None} | options
    )


def assert_same_backtest(first, second):
    assert first.panel.models == second.panel.models
    assert first.failures == second.failures
    for field in ("offsets", "ds", "cutoff", "step", "y", "forecasts"):
        assert getattr(first.panel, field).tobytes() == getattr(second.panel, field).tobytes(), field


class Drift:
    def __init__(self, slope=1.0, delay_seconds=0.0):
        self.slope, self.delay_seconds = slope, delay_seconds

    def forecast(self, y, h):
        time.sleep(self.delay_seconds)
        return {"mean": y[-1] + self.slope * np.arange(1, h + 1)}


class LengthReporter:
    """Forecasts `len(y)` at step 1 and the sum of its season lengths at step 2."""

    def __init__(self, season_length=1):
        self.season_length = season_length

    def forecast(self, y, h):
        return {"mean": np.resize([len(y), np.sum(self.season_length)], h)}


class SideEffects:
    """Prints to stdout, overwrites its input and draws from the global random generator."""

    def forecast(self, y, h):
        print("model output")
        last_value = y[-1]
        y[:] = 0
        return {"mean": last_value + np.random.normal(size=h)}  # noqa: NPY002


class Faulty(Drift):
    def __init__(self, fault, flag_path=None, pid_directory=None):
        super().__init__()
        self.fault, self.flag_path, self.pid_directory = fault, flag_path, pid_directory

    def forecast(self, y, h):
        if y[0] != FAULT_TRIGGER or (self.flag_path and not Path(self.flag_path).exists()):
            return super().forecast(y, h)
        if self.pid_directory:
            Path(self.pid_directory, str(os.getpid())).touch()
        match self.fault:
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                # Holds the GIL, as a model blocked in native code would.
                ctypes.PyDLL(None).sleep(600)
            case "raise":
                raise ArithmeticError("no good")
            case "exit":
                raise SystemExit(3)
            case "memory":
                raise MemoryError
            case "array":
                return np.zeros(h)
        return {"mean": {"nan": [1, np.nan], "inf": [np.inf, 1], "short": [1.0]}[self.fault]}


class TrainingReporter:
    """A global model that forecasts its last training period, and then the sum of its inputs."""

    def train(self, series, horizon, seed):
        def predict(context):
            sums = [series.y.sum() + context.values(index).sum() + seed for index in range(len(context))]
            return np.column_stack([np.full(len(context), series.ds.max()), sums])

        return predict


class Untrainable:
    def __init__(self, crash=False):
        self.crash = crash

    def train(self, series, horizon, seed):
        if self.crash:
            os._exit(7)
        raise ArithmeticError("singular")


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
