"""The run directory. Only the files that its manifest lists are ever replaced or deleted."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from forecomb.atomic import replace_atomically, translate_write_errors
from forecomb.errors import InputError
from forecomb.runs.manifest import Manifest
from forecomb.tables.files.writing import check_outputs

MANIFEST_FILE = "run.json"
FIGURES_DIRECTORY = "figures"
_FORMAT = "forecomb-run"
_FORMAT_VERSION = 2
# Restricts the manifest's file names, so that an edited manifest cannot delete files outside the directory.
_RUN_FILE_PATTERN = re.compile(rf"({FIGURES_DIRECTORY}/)?[a-z0-9-]+\.[a-z]+")
_TEMPORARY_NAME_PATTERN = re.compile(r"\.[a-z0-9_]{8,12}\.draft(\.json)?")
OTHER_DIRECTORY_HINT = "Pass another directory as `out` (--out)."


def read_manifest(directory: Path) -> Manifest:
    """Read the manifest in `directory`, and validate its format, version and file names."""
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_text("utf-8"))
    except OSError, ValueError, RecursionError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise InputError(f"{directory} is not a run directory: it has no valid {MANIFEST_FILE}.")
    if (version := manifest.get("format_version")) not in range(1, _FORMAT_VERSION + 1):
        raise InputError(
            f"{directory} has format_version {version!r:.20}, from a later release. Upgrade forecomb."
        )
    files = manifest.get("files")
    if not isinstance(files, list) or not all(_RUN_FILE_PATTERN.fullmatch(str(name)) for name in files):
        raise InputError(f"`files` in {directory / MANIFEST_FILE} is not a valid list of run files.")
    return cast(Manifest, manifest)


@contextmanager
def reserve_directory(
    directory: Path, file_names: list[str], *, inputs: Iterable[str | Path]
) -> Iterator[None]:
    """Verify that `file_names` can be written to `directory` without overwriting `inputs` or other files.

    A new or empty directory gets an unfinished manifest. That is undone if the body raises before any file
    is published.
    """
    with translate_write_errors(directory):
        existed = directory.exists()
        if existed and not directory.is_dir():
            raise InputError(f"{directory} is a file. {OTHER_DIRECTORY_HINT}")
        is_new = not existed or all(
            _TEMPORARY_NAME_PATTERN.fullmatch(path.name) for path in directory.iterdir()
        )
        try:
            previous_names = [] if is_new else read_manifest(directory)["files"]
        except InputError as error:
            raise InputError(f"{error} Pass an empty or new directory as `out` (--out).") from None
        outputs = [directory / name for name in {MANIFEST_FILE, *file_names, *previous_names}]
        check_outputs(outputs, inputs, suffixes={path.suffix for path in outputs})
        _raise_if_conflicting(directory, file_names, previous_names)
        if is_new:
            _write_manifest(directory, {"finished": False, "files": []})
        # Raises if the directory is not writable.
        tempfile.TemporaryFile(dir=directory).close()
    try:
        yield
    except BaseException:
        with suppress(OSError, InputError):
            if is_new and not read_manifest(directory)["files"] and len(list(directory.iterdir())) == 1:
                (directory / MANIFEST_FILE).unlink()
                if not existed:
                    directory.rmdir()
        raise


@contextmanager
def publish_files(directory: Path, manifest: Manifest) -> Iterator[Path]:
    """Yield a staging directory. When the body completes, its files replace those of the previous run."""
    with translate_write_errors(directory):
        _delete_temporary_files(directory)
        with tempfile.TemporaryDirectory(".draft", ".", directory) as staging_name:
            staging = Path(staging_name)
            yield staging
            file_names = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*.*"))
            previous_names = read_manifest(directory)["files"]
            _raise_if_conflicting(directory, file_names, previous_names)
            _write_manifest(staging, {"finished": True, "files": file_names, **manifest})
            # If the process is killed from here on, the next run can still identify the files of both runs.
            _write_manifest(directory, {"finished": False, "files": sorted({*previous_names, *file_names})})
            for name in set(previous_names) - set(file_names):
                (directory / name).unlink(missing_ok=True)
            with suppress(OSError):
                (directory / FIGURES_DIRECTORY).rmdir()
            for name in [*file_names, MANIFEST_FILE]:
                (directory / name).parent.mkdir(exist_ok=True)
                (staging / name).replace(directory / name)


def _delete_temporary_files(directory: Path) -> None:
    """Delete the temporary files and staging directories of an interrupted run."""
    for path in directory.iterdir():
        if not _TEMPORARY_NAME_PATTERN.fullmatch(path.name):
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _raise_if_conflicting(directory: Path, file_names: list[str], previous_names: list[str]) -> None:
    """Raise InputError if writing `file_names` would overwrite a file that is not in `previous_names`."""
    figures = directory / FIGURES_DIRECTORY
    if os.path.lexists(figures) and (figures.is_symlink() or not figures.is_dir()):
        raise InputError(f"{figures} must be a directory, not a file or a link. {OTHER_DIRECTORY_HINT}")
    for name in file_names:
        if name not in previous_names and os.path.lexists(directory / name):
            raise InputError(
                f"{directory / name} is not from an earlier run, and would be overwritten. "
                f"{OTHER_DIRECTORY_HINT}"
            )


def _write_manifest(directory: Path, content: Manifest) -> None:
    manifest = {"format": _FORMAT, "format_version": _FORMAT_VERSION, **content}
    with replace_atomically(directory / MANIFEST_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(manifest, indent=2, allow_nan=False) + "\n", "utf-8")
