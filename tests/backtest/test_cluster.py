import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import distributed
import pytest

from forecomb import InputError
from forecomb.backtest import executors, plan
from forecomb.backtest.pool import resolve_pool
from tests.backtest.fake_models import (
    assert_same_backtest,
    is_running,
    make_random_walks,
    run_backtest,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")

MODELS_SOURCE = """
import os, pathlib, time
import numpy as np

class Gated:
    '''Records its process ids, and then blocks until the file "open" exists.'''

    def __init__(self, directory):
        self.directory = pathlib.Path(directory)

    def forecast(self, y, h):
        (self.directory / f"{os.getppid()}-{os.getpid()}.busy").touch()
        while not (self.directory / "open").exists():
            time.sleep(0.02)
        return {"mean": np.full(h, y.mean())}

class Pooled:
    def train(self, series, horizon, seed):
        return lambda context: np.full((len(context), horizon), series.y.mean())
"""


@pytest.fixture
def cluster():
    """Yield a Dask cluster on the loopback interface, without workers."""
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **options) as cluster:
        yield cluster


@pytest.fixture
def workers(cluster, tmp_path):
    directory = tmp_path / "worker_directory"
    directory.mkdir()
    command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--host", "127.0.0.1"]
    command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command += ["--local-directory", directory]
    processes = [subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) for _ in range(2)]
    try:
        wait_until(lambda: len(cluster.scheduler.workers) == 2)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_cluster_result_equals_local_result_after_a_worker_dies(cluster, workers, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_SHARD_SERIES", 4)
    source_path = tmp_path / "models.py"
    source_path.write_text(MODELS_SOURCE)
    pool = resolve_pool(
        ["Naive2", f"{source_path}:Pooled", {"model": f"{source_path}:Gated", "directory": str(tmp_path)}]
    )
    source_path.unlink()
    series = make_random_walks(range(5, 29))
    cluster_options = {"scheduler": cluster.scheduler_address, "timeout": 120}

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_backtest, series, pool, store=tmp_path / "store", **cluster_options)
        try:
            wait_until(lambda: future.done() or list(tmp_path.glob(f"{workers[0].pid}-*.busy")))
            workers[0].kill()
        finally:
            (tmp_path / "open").touch()
        result = future.result()
    worker_pids = [path.stem.split("-")[1] for path in tmp_path.glob("*.busy")]
    assert len(worker_pids) == 2
    wait_until(lambda: not any(map(is_running, worker_pids)), 10)
    assert not result.failures
    assert_same_backtest(result, run_backtest(series, pool))
    assert run_backtest(series, pool, store=tmp_path / "store").fitted == 0

    monkeypatch.setattr(executors, "_format_versions", lambda: " numpy 0.1")
    with pytest.raises(InputError, match="must match"):
        run_backtest(series, pool, **cluster_options)


def test_scheduler_without_workers_raises(cluster, monkeypatch):
    monkeypatch.setattr(executors, "_WORKER_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(InputError, match="has no workers"):
        run_backtest(make_random_walks([9]), ["Naive2"], scheduler=cluster.scheduler_address)


UNREACHABLE_SCRIPT = """
import sys
from forecomb.backtest import executors
from tests.backtest.fake_models import make_random_walks, run_backtest

executors._CONNECT_TIMEOUT_SECONDS = 0.5
for address in sys.argv[1:]:
    try:
        run_backtest(make_random_walks([9]), ["Naive2"], scheduler=address)
    except ValueError as error:
        print(error)
"""


def test_unreachable_scheduler_raises_and_exits_cleanly(request):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        addresses = [f"tcp://127.0.0.1:{reserved_socket.getsockname()[1]}", "tcp://127.0.0.1:port"]
        command = [sys.executable, "-c", UNREACHABLE_SCRIPT, *addresses]
        process = subprocess.run(
            command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=90
        )
    assert process.stderr == ""
    for address in addresses:
        assert f"Cannot reach a Dask scheduler at {address}" in process.stdout
