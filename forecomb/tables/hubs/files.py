"""Read a hub's CSV, Parquet and Arrow files into one frame of labels and values.

In such a frame, the columns in `VALUE_COLUMNS` are floats. Every other column is categorical text, in which
a missing cell is the empty string. Text is the only type on which the files of different teams agree.
"""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from forecomb.arrays import Bools, Ints
from forecomb.errors import InputError
from forecomb.tables.columns.names import is_unnamed
from forecomb.tables.files.parquet import PARQUET_SUFFIXES
from forecomb.tables.files.reading import MAX_TEXT_BYTES

HUB_FILE_SUFFIXES = (".csv", *PARQUET_SUFFIXES, ".arrow", ".feather")
VALUE_COLUMNS = ("value", "observation", "oracle_value")

_LABEL_TYPE = pa.dictionary(pa.int32(), pa.string())
# These columns are never part of a result, so they keep the compact encoding.
_DICTIONARY_COLUMNS = ("model_id", "source_file", "output_type", "output_type_id")
_MISSING_LABELS = ("", "NA", "__HIVE_DEFAULT_PARTITION__")
# A number with a leading zero, such as the location 06, is a code.
_NUMBER_PATTERN = re.compile(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?")
_INTEGER_PATTERN = re.compile(r"(0|-?[1-9]\d{0,14})(\.0)?")
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")


@contextmanager
def name_file_in_errors(path: Path | str) -> Iterator[None]:
    """Convert the exceptions from reading or interpreting a file to an `InputError` that names `path`."""
    try:
        yield
    except (OSError, ValueError, pa.ArrowException, csv.Error) as error:
        if isinstance(error, InputError) and str(path) in str(error):
            raise
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"In {path}: {reason}.") from error


def read_hub_file(path: Path, root: Path, encoding: str | None = None) -> pa.Table:
    """Read one file. Each directory named `key=value` between `root` and `path` adds a column."""
    with name_file_in_errors(path):
        table = _read_arrow_table(path, encoding)
        if len(set(table.column_names)) < table.num_columns:
            raise InputError("two columns have the same name")
        columns = {
            name: _convert_column(name, table[name]) for name in table.column_names if not is_unnamed(name)
        }
    for directory_name in path.relative_to(root).parts[:-1]:
        key, separator, label = directory_name.partition("=")
        if separator:
            columns.setdefault(unquote(key), repeat_label(unquote(label), table.num_rows))
    return pa.table(columns)


def encode_labels(columns: Mapping[str, pd.Series]) -> pd.DataFrame:
    """Convert the `columns` of a user's table to a frame of labels and values."""
    converted = {}
    for name, column in columns.items():
        # An object column may mix numbers and text, which Arrow cannot represent.
        is_mixed = column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed")
        try:
            array = pa.array(column.astype("string") if is_mixed else column, from_pandas=True)
            converted[name] = _convert_column(
                name, pa.chunked_array(array if hasattr(array, "chunks") else [array])
            )
        except pa.ArrowException as error:
            raise InputError(f"Cannot read column {name!r}: {error}.") from error
    return concatenate_hub_tables([pa.table(converted)])


def repeat_label(label: str, row_count: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), pa.array([label]))


def concatenate_hub_tables(tables: Sequence[pa.Table]) -> pd.DataFrame:
    """Concatenate results of `read_hub_file`. A column that a table lacks is missing in its rows."""
    frame = pa.concat_tables(tables, promote_options="default").to_pandas()
    for name in frame.columns.difference(VALUE_COLUMNS):
        frame[name] = map_labels(frame[name], lambda label: "" if label in _MISSING_LABELS else label)
    return frame


def map_labels(column: pd.Series, convert: Callable[[str], str], mask: Bools | None = None) -> pd.Series:
    """Apply `convert` to the categorical `column`, once per label, and only in the rows of any `mask`."""
    # The last label serves the code -1 of a missing cell.
    labels, codes = [*column.cat.categories, ""], column.cat.codes.to_numpy()
    new_codes, categories = pd.factorize(np.array([*labels, *map(convert, labels)], object), sort=True)
    unchanged, converted = np.split(new_codes.astype(np.int32), 2)
    codes = converted[codes] if mask is None else np.where(mask, converted[codes], unchanged[codes])
    return pd.Series(pd.Categorical.from_codes(codes, categories), column.index, name=column.name)


def list_labels(column: pd.Series) -> list[str]:
    """Return the labels that occur in the categorical `column`, sorted."""
    return sorted(column.cat.categories[_mask_used_categories(column)])


def remove_unused_labels(column: pd.Series) -> pd.Series:
    """Do what `cat.remove_unused_categories` does, without sorting the rows."""
    return column.cat.set_categories(column.cat.categories[_mask_used_categories(column)])


def _mask_used_categories(column: pd.Series) -> Bools:
    is_used = np.zeros(len(column.cat.categories), bool)
    is_used[column.cat.codes.to_numpy()] = True
    return is_used


def compute_group_indices(rows: pd.DataFrame, column_names: Sequence[str]) -> Ints:
    """Number the distinct combinations of `column_names` in sorted order. No columns give one group."""
    if not column_names:
        return np.zeros(len(rows), np.int64)
    return rows.groupby(list(column_names), observed=True).ngroup().to_numpy()


def normalize_number(label: str) -> str:
    """Return one spelling for all spellings of a number, such as '0.10' and '1e-01'. Keep other text."""
    return f"{float(label):.15g}" if _NUMBER_PATTERN.fullmatch(label) else label


def is_iso_date(label: str) -> bool:
    """Return whether `label` is YYYY-MM-DD, within the range of a timestamp in nanoseconds."""
    try:
        return bool(_DATE_PATTERN.fullmatch(label)) and 1677 < date.fromisoformat(label).year < 2262
    except ValueError:
        return False


def parse_dates(column: pd.Series) -> pd.Series:
    """Convert a column of ISO dates to timestamps. An empty label becomes NaT."""
    column = remove_unused_labels(column)
    dates = pd.to_datetime(column.cat.categories, format="ISO8601").as_unit("ns")
    return pd.Series(dates.to_numpy()[column.cat.codes.to_numpy()], column.index)


def decode_labels(frame: pd.DataFrame) -> pa.Table:
    """Convert each column of labels to dates or integers if all its labels are, and otherwise to strings."""
    columns = {}
    for name in frame.columns:
        if name in VALUE_COLUMNS:
            columns[name] = pa.array(frame[name])
            continue
        column = remove_unused_labels(frame[name])
        labels = [label or None for label in column.cat.categories]
        values = pa.array(labels, pa.string())
        if name in _DICTIONARY_COLUMNS:
            columns[name] = values.dictionary_encode().take(column.cat.codes.to_numpy())
            continue
        if all(map(_INTEGER_PATTERN.fullmatch, filter(None, labels))):
            values = values.cast(pa.float64()).cast(pa.int64())
        elif all(map(is_iso_date, filter(None, labels))):
            values = values.cast(pa.timestamp("ns"))
        columns[name] = values.take(column.cat.codes.to_numpy())
    return pa.table(columns)


def _read_arrow_table(path: Path, encoding: str | None) -> pa.Table:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        from pyarrow.parquet import ParquetFile

        return ParquetFile(path).read()
    if suffix != ".csv":
        from pyarrow.feather import read_table

        return read_table(str(path))
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"the file is above the limit of {MAX_TEXT_BYTES >> 20:,} MB")
    try:
        with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
            header = next(csv.reader(file), [])
    except LookupError as error:
        raise InputError(str(error)) from error
    column_types = {name: pa.float64() if name in VALUE_COLUMNS else _LABEL_TYPE for name in header}
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(encoding=encoding or "utf8", use_threads=False),
        convert_options=pyarrow.csv.ConvertOptions(column_types=column_types),
    )


def _convert_column(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    if name in VALUE_COLUMNS:
        return column.cast(pa.float64())
    if column.type == _LABEL_TYPE:
        return column
    if pa.types.is_timestamp(column.type) and pc.floor_temporal(column, unit="day").equals(column):
        column = column.cast(pa.date32())
    return column.cast(pa.string()).dictionary_encode()
