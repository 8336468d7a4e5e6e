"""Writing of CSV, TSV, xlsx and Parquet files, and validation of output paths."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from forecomb.atomic import replace_atomically
from forecomb.errors import CONTROL_CHARACTER_PATTERN, InputError
from forecomb.tables.files.header import FORMULA_PATTERN
from forecomb.tables.files.xlsx import check_sheet_size, write_xlsx

type PathLike = str | os.PathLike[str]
type OptionalPaths = Iterable[PathLike | None]
type BatchWriter = Callable[[pd.DataFrame], None]

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def check_outputs(
    outputs: OptionalPaths, inputs: OptionalPaths, *, suffixes: Iterable[str] = TABLE_SUFFIXES
) -> None:
    """Require each output to have one of `suffixes`, be writable, and overwrite no input or other output."""
    reserved_paths = [(_resolve_path(path), f"input {path}") for path in inputs if path is not None]
    for output in outputs:
        if output is None:
            continue
        _check_suffix(Path(output), tuple(suffixes))
        target = _resolve_path(output)
        for reserved_path, description in reserved_paths:
            if _is_same_file(target, reserved_path):
                raise InputError(f"Writing {output} would overwrite the {description}. Choose another name.")
            if _is_inside(target, reserved_path):
                raise InputError(f"{output} is inside the {description}. Choose a path outside it.")
        if target.is_dir():
            raise InputError(f"Cannot write {output}: it is a directory.")
        ancestor = next(parent for parent in target.parents if parent.exists())
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise InputError(f"Cannot write {output}: {ancestor} is not a writable directory.")
        reserved_paths.append((target, f"output {output}"))


def _check_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}. Its name must end in one of {', '.join(suffixes)}.")


def _resolve_path(path: PathLike) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return first == second


def _is_inside(path: Path, directory: Path) -> bool:
    """Return whether `path` is under `directory`, or is the target of a link under it."""
    if any(_is_same_file(parent, directory) for parent in path.parents):
        return True
    return path.exists() and any(_is_same_file(path, entry) for entry in directory.rglob("*"))


def write_table(frame: pd.DataFrame, path: PathLike | None) -> None:
    """Write `frame` atomically in the format of the suffix of `path`, or as CSV to stdout if it is None."""
    with open_table_writer(path) as write_batch:
        write_batch(frame)


@contextmanager
def open_table_writer(path: PathLike | None) -> Iterator[BatchWriter]:
    """Yield a function that appends a batch of rows to `path`, which is interpreted as in `write_table`."""
    with ExitStack() as stack:
        if path is None:
            sys.stdout.flush()
            suffix, file = ".csv", sys.stdout.buffer
            stack.callback(file.flush)
        else:
            _check_suffix(Path(path), TABLE_SUFFIXES)
            temporary_path = stack.enter_context(replace_atomically(Path(path).expanduser()))
            suffix, file = temporary_path.suffix.lower(), stack.enter_context(temporary_path.open("wb"))
        yield stack.enter_context(_open_format_writer(file, suffix))


def _open_format_writer(file: IO[bytes], suffix: str) -> AbstractContextManager[BatchWriter]:
    match suffix:
        case ".xlsx":
            return _open_xlsx_writer(file)
        case ".parquet":
            return _open_parquet_writer(file)
        case _:
            return _open_delimited_writer(file, "\t" if suffix == ".tsv" else ",")


@contextmanager
def _open_xlsx_writer(file: IO[bytes]) -> Iterator[BatchWriter]:
    frames: list[pd.DataFrame] = []

    def write_batch(frame: pd.DataFrame) -> None:
        frames.append(frame)
        check_sheet_size(sum(map(len, frames)), frame.shape[1])

    yield write_batch
    write_xlsx(frames, file)


@contextmanager
def _open_parquet_writer(file: IO[bytes]) -> Iterator[BatchWriter]:
    from pyarrow.parquet import ParquetWriter

    with ExitStack() as stack:
        writer = None

        def write_batch(frame: pd.DataFrame) -> None:
            nonlocal writer
            table = _convert_to_arrow(frame)
            if writer is None:
                writer = stack.enter_context(ParquetWriter(file, table.schema))
            writer.write_table(table.cast(writer.schema))

        yield write_batch


def _convert_to_arrow(frame: pd.DataFrame) -> pa.Table:
    # A column from a spreadsheet may mix numbers and strings, which Arrow cannot represent.
    dtypes = {name: "string" for name in frame if pd.api.types.infer_dtype(frame[name]).startswith("mixed")}
    return pa.Table.from_pandas(frame.astype(dtypes).rename(columns=str), preserve_index=False)


@contextmanager
def _open_delimited_writer(file: IO[bytes], delimiter: str) -> Iterator[BatchWriter]:
    has_header = False

    def write_batch(frame: pd.DataFrame) -> None:
        nonlocal has_header
        if not has_header:
            _write_delimited_rows(pd.DataFrame([frame.columns.astype(str)]), file, delimiter)
            has_header = True
        _write_delimited_rows(frame, file, delimiter)

    yield write_batch


def _write_delimited_rows(frame: pd.DataFrame, file: IO[bytes], delimiter: str) -> None:
    """Write the rows of `frame`, with formulas escaped, and with quotes only if some string requires them."""
    columns, quoting_style = [], "none"
    for _, column in frame.items():
        if column.dtype.kind in "iuf":
            columns.append(pa.array(column, from_pandas=True))
            continue
        codes, distinct_values = pd.factorize(column)
        strings = pa.array(distinct_values.astype(str), "str")
        strings = pc.replace_substring_regex(strings, f"^({FORMULA_PATTERN})", r"'\1")
        if not file.seekable() or file.isatty():
            # A terminal, possibly at the end of a pipe, would interpret control characters.
            strings = pc.replace_substring_regex(strings, CONTROL_CHARACTER_PATTERN, "?")
        if pc.any(pc.match_substring_regex(strings, f'["\r\n{delimiter}]')).as_py():
            quoting_style = "needed"
        columns.append(strings.take(pa.array(codes, mask=codes < 0)))
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting_style)
    pyarrow.csv.write_csv(pa.table(columns, names=[""] * len(columns)), file, options)
