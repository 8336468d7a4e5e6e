"""The progress bar class. It has its own module so that tqdm is imported only when a bar is needed."""

import os
import threading
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):
    """A progress bar without a multiprocessing lock or a monitor thread. TQDM_DISABLE=1 always hides it.

    Under the start methods forkserver and spawn, tqdm's default lock is a named semaphore. It starts a
    resource tracker process, which outlives a killed run and then warns about a leak.
    """

    monitor_interval = 0

    def __init__(self, *arguments: Any, disable: bool | None = False, **options: Any) -> None:
        # An explicit `disable` would override tqdm's own reading of the variable.
        super().__init__(*arguments, disable=bool(os.environ.get("TQDM_DISABLE")) or disable, **options)


def _reset_lock() -> None:
    ProgressBar.set_lock(threading.RLock())


_reset_lock()
if hasattr(os, "register_at_fork"):
    # A forked child may inherit the lock while it is held.
    os.register_at_fork(after_in_child=_reset_lock)
