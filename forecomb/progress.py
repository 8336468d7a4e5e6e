"""Progress bars on stderr that appear after a delay, and cooperative cancellation of worker threads."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import chain

# The delay before a bar appears and the interval between updates, in seconds, by where stderr is written.
_IN_TERMINAL = (2.0, 0.2)
_IN_LOG = (10.0, 10.0)


class _ThreadState(threading.local):
    show_progress = True
    cancellation = threading.Event()


_thread_state = _ThreadState()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Collection[Item],
    thread_count: int,
    label: str,
    *,
    show_progress: bool,
) -> list[Result]:
    """Apply `function` to `items` in `thread_count` threads, and return the results in order.

    After an exception or an interrupt, each thread stops at its next iteration of `track_progress`.
    """
    cancellation = threading.Event()

    def initialize_thread() -> None:
        _thread_state.show_progress = show_progress
        _thread_state.cancellation = cancellation

    with ThreadPoolExecutor(thread_count, initializer=initialize_thread) as executor:
        try:
            results = executor.map(function, items)
            return list(track_progress(results, len(items), label) if show_progress else results)
        finally:
            cancellation.set()


def track_progress[Item](items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """Yield the `total` elements of `items`, with a progress bar after a delay. TQDM_DISABLE=1 hides it."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    delay, interval = _IN_TERMINAL if is_terminal else _IN_LOG
    start_time = time.monotonic()
    iterator = map(_raise_if_cancelled, items)
    for index, item in enumerate(iterator):
        if _thread_state.show_progress and time.monotonic() - start_time > delay:
            from forecomb.progress_bar import ProgressBar

            remaining = chain([item], iterator)
            yield from ProgressBar(
                remaining, label, total, leave=False, mininterval=interval, initial=index, position=0
            )
            return
        yield item


def _raise_if_cancelled[Item](item: Item) -> Item:
    if _thread_state.cancellation.is_set():
        raise CancelledError
    return item
