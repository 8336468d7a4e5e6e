"""Atomic file replacement."""

import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forecomb.errors import InputError

_TEMPORARY_MARKER = ".draft"
_RANDOM_BYTE_COUNT = 3


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path in the directory of `path`, and rename it to `path` on success."""
    target = Path(os.path.realpath(path))
    stem = _compute_name_prefix(target) + secrets.token_hex(_RANDOM_BYTE_COUNT)
    temporary_path = target.with_name(f"{stem}{_TEMPORARY_MARKER}{path.suffix}")
    with translate_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            original_stat = target.stat() if target.is_file() else None
            if original_stat is not None:
                # The target may be private, and SIGKILL would leave the temporary file on disk.
                temporary_path.touch(0o600)
            yield temporary_path
            if original_stat is not None:
                _copy_permissions(original_stat, temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def find_temporary_files(target: Path) -> list[Path]:
    """Return the temporary files for `target`, both those in use and those left by a killed process."""
    random_pattern = "[0-9a-f]" * (2 * _RANDOM_BYTE_COUNT)
    return list(target.parent.glob(f"{_compute_name_prefix(target)}{random_pattern}{_TEMPORARY_MARKER}*"))


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def _copy_permissions(original_stat: os.stat_result, path: Path) -> None:
    """Copy the mode in `original_stat` to `path`, and the group and owner where that is permitted."""
    # Windows has no `chown`, and only root can change the owner.
    with suppress(AttributeError, OSError):
        os.chown(path, -1, original_stat.st_gid)
        os.chown(path, original_stat.st_uid, -1)
    path.chmod(original_stat.st_mode)


def _compute_name_prefix(target: Path) -> str:
    """Return a checksum of the file name, because the name itself may already have the maximum length."""
    return f".{zlib.crc32(os.fsencode(target.name)) % 16**6:06x}"
