"""Single-threaded BLAS. Its rounding depends on the thread count, and a race must be reproducible."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

# BLAS does not parallelize products or decompositions of matrices up to this dimension.
_MAX_SERIAL_DIMENSION = 32
# The thread limit is process-wide, so only one thread at a time may set and restore it.
_THREAD_LIMIT_LOCK = RLock()


@cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def limit_blas_threads(max_dimension: int) -> Iterator[None]:
    """Run BLAS on one thread, for matrices whose largest dimension is `max_dimension`."""
    if max_dimension <= _MAX_SERIAL_DIMENSION:
        yield
        return
    with _THREAD_LIMIT_LOCK, _get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield
