"""The lock that serializes the writers of a saved combiner."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import get_ident

from forecomb.atomic import find_temporary_files, translate_write_errors

_MAX_NAME_BYTE_COUNT = 255 - len("..lock")
# The (process, thread, path) of each lock that is held.
_held_locks: set[tuple[int, int, Path]] = set()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclude other threads and processes from writing the combiner at `path`. The lock is reentrant."""
    from filelock import FileLock

    target = Path(os.path.realpath(path))
    key = (os.getpid(), get_ident(), target)
    if key in _held_locks:
        yield
        return
    name = os.fsencode(target.name)[:_MAX_NAME_BYTE_COUNT].decode(errors="ignore")
    with translate_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        # The lock file stays, is empty, and must be writable by everyone who may update the combiner.
        lock = FileLock(target.with_name(f".{name}.lock"), mode=0o666).acquire()
    with lock:
        try:
            _held_locks.add(key)
            # Only a writer that was killed can have left these.
            for temporary_path in find_temporary_files(target):
                temporary_path.unlink(missing_ok=True)
            yield
        finally:
            _held_locks.discard(key)
