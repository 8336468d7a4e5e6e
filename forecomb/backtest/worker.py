"""Worker processes that run backtest tasks, and their supervision against crashes and timeouts.

A worker is a new interpreter connected by two pipes. Unlike a `multiprocessing` process, it does not import
the caller's main module, and a daemon process such as a Dask worker can start it. It sends a result after
every series, so a fault is attributed to one series and the earlier results are kept.
"""

import ctypes
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from forecomb.backtest.task import BacktestTask, TaskResult, concatenate_results, run_task
from forecomb.errors import InputError

_MAX_FAULTS_WITHOUT_RESULT = 8  # After this many faults and no result, a model is skipped.
_TRAINING_TIMEOUT_FACTOR = 10  # A training or a batch may take this multiple of `timeout`.
_STARTUP_TIMEOUT_SECONDS = 300.0
_IDLE_TIMEOUT_SECONDS = 300.0
_POLL_INTERVAL_SECONDS = 0.1

_PR_SET_PDEATHSIG = 1
_THREAD_COUNT_VARIABLES = ("FORECOMB_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Ctrl-C sends SIGINT to the whole process group, and only the parent should handle it.
_WORKER_PROGRAM = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); import json, sys; "
    f"sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve_tasks; serve_tasks()"
)


class WorkerPool:
    """One worker process per calling thread, started on first use and restarted after a fault."""

    def __init__(self) -> None:
        self._process_by_thread: dict[int, subprocess.Popen] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._fault_count_by_model: Counter[str] = Counter()
        self._models_with_results: set[str] = set()

    def run_task(self, task: BacktestTask, timeout: float | None) -> TaskResult:
        """Run `task`. A series on which the model crashes twice or exceeds `timeout` gets NaN forecasts."""
        name, series_count, is_local = task.spec.name, len(task.series), task.spec.kind == "local"
        timeout = (timeout or float("inf")) * (1 if is_local else _TRAINING_TIMEOUT_FACTOR)
        results: list[TaskResult] = []
        next_index, retried_index = 0, -1
        while next_index < series_count:
            has_many_faults = self._fault_count_by_model[name] >= _MAX_FAULTS_WITHOUT_RESULT
            if has_many_faults and name not in self._models_with_results:
                reason = "Skipped: every call of the model crashed or timed out."
                results.append(task.make_failed_result(next_index, series_count, reason))
                break
            try:
                for result in self._stream_results(task.skip_series(next_index), timeout):
                    results.append(result)
                    next_index += len(result.forecasts)
                    self._models_with_results.add(name)
            except (TimeoutError, ChildProcessError) as fault:
                # Retry a crash once: its cause may be external, or memory corrupted on an earlier series.
                if isinstance(fault, ChildProcessError) and retried_index != next_index:
                    retried_index = next_index
                    continue
                stop = next_index + 1 if is_local else series_count
                results.append(task.make_failed_result(next_index, stop, str(fault)))
                next_index = stop
                self._fault_count_by_model[name] += 1
        return concatenate_results(results)

    def close(self) -> None:
        """Kill the workers and reject further tasks. This is thread-safe."""
        with self._lock:
            self._is_closed = True
        for process in self._process_by_thread.values():
            _kill_process(process)

    def _stream_results(self, task: BacktestTask, timeout: float) -> Iterator[TaskResult]:
        process, remaining_count = self._ensure_process(), len(task.series)
        assert process.stdin and process.stdout
        watchdog = _Watchdog(process)
        try:
            _send_message(process.stdin, task)
            build_error = pickle.load(process.stdout)
            while remaining_count and build_error is None:
                watchdog.remaining_seconds = timeout
                result = pickle.load(process.stdout)
                remaining_count -= len(result.forecasts)
                yield result
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            _kill_process(process)
            if watchdog.remaining_seconds <= 0:
                raise TimeoutError(f"Timed out after {timeout:g} s.") from None
            raise ChildProcessError(f"Crashed its process (exit code {process.returncode}).") from None
        finally:
            watchdog.cancelled.set()
        if build_error is not None:
            raise InputError(build_error)

    def _ensure_process(self) -> subprocess.Popen:
        """Return the running worker of the calling thread, and start one if there is none."""
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The worker pool is closed.")
            thread_id, processes = threading.get_ident(), self._process_by_thread
            if thread_id in processes and processes[thread_id].poll() is not None:
                _kill_process(processes.pop(thread_id))
            if thread_id not in processes:
                search_path = json.dumps([str(directory) for directory in sys.path])
                processes[thread_id] = subprocess.Popen(
                    [sys.executable, "-P", "-c", _WORKER_PROGRAM, search_path],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | dict.fromkeys(_THREAD_COUNT_VARIABLES, "1"),
                )
            return processes[thread_id]


class _Watchdog:
    """Kills a process when `remaining_seconds` reaches zero, unless `cancelled` is set first."""

    def __init__(self, process: subprocess.Popen) -> None:
        self.remaining_seconds = _STARTUP_TIMEOUT_SECONDS
        self.cancelled = threading.Event()
        threading.Thread(target=self._monitor_process, args=(process,), daemon=True).start()

    def _monitor_process(self, process: subprocess.Popen) -> None:
        # Count poll intervals instead of reading a clock, so a suspended run does not time out on resume.
        while self.remaining_seconds > 0:
            if self.cancelled.wait(_POLL_INTERVAL_SECONDS):
                return
            self.remaining_seconds -= _POLL_INTERVAL_SECONDS
        process.kill()


def _kill_process(process: subprocess.Popen) -> None:
    process.kill()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()


def _send_message(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def serve_tasks() -> None:
    """Run the worker's main loop. For each task, send either a build error, or None and then the results."""
    if sys.platform == "linux":
        # The kernel kills the worker when its parent exits, even if a model is blocked in native code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    task_pipe, result_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Redirect stdin and stdout, so that a model's own I/O cannot corrupt the pipes.
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_descriptor, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if hasattr(os, "register_at_fork"):
        # A process forked by a model would keep the pipe open, and the parent would miss this worker's exit.
        os.register_at_fork(after_in_child=lambda: os.dup2(null_descriptor, result_pipe.fileno()))
    tasks: queue.SimpleQueue[BacktestTask] = queue.SimpleQueue()

    def receive_tasks() -> None:
        try:
            while True:
                tasks.put(pickle.load(task_pipe))
        except EOFError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=receive_tasks, daemon=True).start()
    # The idle timeout ends the workers on a cluster whose client was killed.
    with suppress(BrokenPipeError, queue.Empty):
        while True:
            task = tasks.get(timeout=_IDLE_TIMEOUT_SECONDS)
            try:
                model = task.spec.build(task.series.seasons)
            except InputError as error:
                _send_message(result_pipe, str(error))
                continue
            _send_message(result_pipe, None)
            for result in run_task(task, model):
                _send_message(result_pipe, result)
    os._exit(0)
