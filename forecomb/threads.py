"""Parallel loops on a shared thread pool. Each of Numba's threading layers is unsafe with threads or fork."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

from forecomb.errors import InputError

_CHUNKS_PER_THREAD = 4
"""More chunks than threads balance the load when chunks take unequal time."""


class _ThreadState(threading.local):
    is_worker = False


_thread_state = _ThreadState()


def get_thread_count() -> int:
    """Return FORECOMB_THREADS if it is set, and otherwise the number of CPUs available to this process."""
    if setting := os.environ.get("FORECOMB_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise InputError(f"FORECOMB_THREADS must be a positive integer, not {setting!r}.")
        return int(setting)
    return os.process_cpu_count() or 1


def _initialize_worker() -> None:
    _thread_state.is_worker = True


@cache
def _get_executor(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "forecomb", _initialize_worker)


# A forked child inherits the executor but not its threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


def run_in_chunks(function: Callable[[int, int], object], count: int, *, min_chunk_size: int = 1) -> None:
    """Call `function(start, stop)` in parallel on chunks of `range(count)` of at least `min_chunk_size`.

    `function` should release the GIL and write only its own slice of the output. Nested calls run serially.
    """
    thread_count = get_thread_count()
    chunk_count = min(count // max(min_chunk_size, 1), thread_count * _CHUNKS_PER_THREAD)
    if chunk_count < 2 or thread_count == 1 or _thread_state.is_worker:
        function(0, count)
        return
    boundaries = [count * index // chunk_count for index in range(chunk_count + 1)]
    executor = _get_executor(thread_count)
    futures = [executor.submit(function, start, stop) for start, stop in pairwise(boundaries)]
    for future in futures:
        future.result()


def run_ranges(function: Callable[[int, int], object], ranges: list[tuple[int, int]]) -> None:
    """Call `function(start, stop)` in parallel, exactly once for each of `ranges`."""

    def run_chunk(chunk_start: int, chunk_stop: int) -> None:
        for start, stop in ranges[chunk_start:chunk_stop]:
            function(start, stop)

    run_in_chunks(run_chunk, len(ranges))
