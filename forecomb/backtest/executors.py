"""Executes shards in the calling process, in worker processes, or on a Dask cluster."""

import secrets
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice
from typing import Any

from forecomb.backtest.loading import format_exception
from forecomb.backtest.plan import Shard
from forecomb.backtest.task import BacktestTask, TaskResult, concatenate_results, run_task
from forecomb.backtest.versions import format_library_versions
from forecomb.backtest.worker import WorkerPool
from forecomb.errors import InputError

type CompletedShards = Generator[tuple[Shard, TaskResult]]

# Below this much estimated work, starting workers and importing statsforecast costs more than it saves.
_MIN_PARALLEL_SECONDS = 6
_CONNECT_TIMEOUT_SECONDS = 5
_WORKER_TIMEOUT_SECONDS = 60

# On a Dask worker: the worker pool of each run id. A closed pool is kept, so that it rejects late tasks.
_WORKER_POOLS: dict[str, WorkerPool] = {}


def execute_shards(
    shards: list[Shard], *, jobs: int, timeout: float | None, scheduler: str | None
) -> CompletedShards:
    """Yield each shard with its result as it completes. Closing the generator cancels the remaining work."""
    if shards and scheduler is not None:
        yield from _execute_on_cluster(shards, scheduler, timeout)
        return
    is_small_job = sum(shard.estimated_milliseconds for shard in shards) < 1000 * _MIN_PARALLEL_SECONDS
    is_in_process = jobs == 1 and timeout is None
    worker_shards = []
    for shard in shards:
        if is_in_process or (is_small_job and shard.spec.is_built_in):
            model = shard.spec.build(shard.grid.series.seasons)
            yield shard, concatenate_results(list(run_task(shard.build_task(), model)))
        else:
            worker_shards.append(shard)
    with ThreadPoolExecutor(jobs, "forecomb-backtest") as threads, closing(WorkerPool()) as workers:
        run_in_worker = partial(workers.run_task, timeout=timeout)
        yield from _submit_and_collect(worker_shards, partial(threads.submit, run_in_worker), lambda: jobs)


def _submit_and_collect(
    shards: list[Shard], submit: Callable[[BacktestTask], Future], count_workers: Callable[[], int]
) -> CompletedShards:
    """Keep about two tasks per worker in flight, which bounds the memory that copies of the data take."""
    pending = iter(shards)
    running: dict[Future, Shard] = {}
    while True:
        free_capacity = max(2 * count_workers() + 2 - len(running), 0)
        for shard in islice(pending, free_capacity):
            running[submit(shard.build_task())] = shard
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            yield running.pop(future), future.result()


def _run_cluster_task(
    timeout: float | None, run_id: str, client_versions: str, task: BacktestTask
) -> TaskResult:
    if client_versions != _format_versions():
        raise InputError(
            f"A Dask worker has{_format_versions()}, but the client has{client_versions}. They must match."
        )
    return _WORKER_POOLS.setdefault(run_id, WorkerPool()).run_task(task, timeout)


def _close_worker_pool(run_id: str) -> None:
    _WORKER_POOLS.setdefault(run_id, WorkerPool()).close()


def _format_versions() -> str:
    return format_library_versions("forecomb", "statsforecast", "lightgbm", "scikit-learn")


def _execute_on_cluster(shards: list[Shard], address: str, timeout: float | None) -> CompletedShards:
    run_id = secrets.token_hex(8)
    with _connect_client(address) as client:
        executor = client.get_executor(pure=False)
        submit = partial(executor.submit, _run_cluster_task, timeout, run_id, _format_versions())
        try:
            yield from _submit_and_collect(shards, submit, lambda: sum(client.nthreads().values()))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The Dask cluster at {address} failed: {format_exception(error)}") from error
        finally:
            with suppress(Exception):
                executor.shutdown(wait=False)
                client.run(_close_worker_pool, run_id, on_error="ignore")


def _connect_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError('`scheduler` requires Dask: pip install "forecomb[dask]".') from error
    # A client that fails to connect must still be closed, or it blocks the interpreter's exit.
    client = Client.__new__(Client)
    with ExitStack() as cleanup:
        cleanup.callback(client.close)
        error_prefix = f"Cannot reach a Dask scheduler at {address}"
        try:
            Client.__init__(client, address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            error_prefix = f"The Dask scheduler at {address} has no workers"
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(f"{error_prefix}: {format_exception(error)}") from error
        cleanup.pop_all()
    return client
