"""Reading of a table file in any supported format into a pandas DataFrame."""

import os
from pathlib import Path

import pandas as pd
import pyarrow as pa

from forecomb.errors import InputError
from forecomb.tables.files.delimited import read_delimited
from forecomb.tables.files.header import UNNAMED_PREFIX, DiagnosticCallback
from forecomb.tables.files.parquet import (
    PARQUET_SUFFIXES,
    is_parquet,
    open_parquet_dataset,
    translate_parquet_errors,
)
from forecomb.tables.files.workbook import read_workbook
from forecomb.tables.options import DEFAULT_TABLE_OPTIONS, TableOptions

type PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 8 << 30
MAX_WORKBOOK_BYTES = 256 << 20
MAX_PARQUET_CELLS = 2_000_000_000

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TIME_INDEX_TYPES = (pd.DatetimeIndex, pd.PeriodIndex)
_ARROW_BACKED_DTYPES = {
    pa.string(): pd.StringDtype("pyarrow"),
    pa.large_string(): pd.StringDtype("pyarrow"),
    pa.date32(): pd.ArrowDtype(pa.date32()),
}


def read_table(path: PathLike, options: TableOptions = DEFAULT_TABLE_OPTIONS) -> pd.DataFrame:
    """Read a CSV, TSV, Excel or Parquet file, or a directory of Parquet files."""
    frame = read_arrow_backed_table(path, options)
    strings = frame.select_dtypes("string")
    return frame.assign(**{name: strings[name].to_numpy(object, na_value=None) for name in strings})


def read_arrow_backed_table(
    path: PathLike,
    options: TableOptions,
    add_diagnostic: DiagnosticCallback = lambda _: None,
    *,
    is_sheet_optional: bool = False,
) -> pd.DataFrame:
    """Read a table as `read_table` does, but keep strings in Arrow memory, which is much faster.

    Report ignored sheets and rows to `add_diagnostic`. If `is_sheet_optional`, ignore `options.sheet` for a
    workbook with one visible sheet.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    try:
        size = path.stat().st_size
        max_size = MAX_WORKBOOK_BYTES if suffix in _WORKBOOK_SUFFIXES else MAX_TEXT_BYTES
        if is_parquet(path):
            frame = _read_parquet(path)
        elif suffix not in _TEXT_SUFFIXES + _WORKBOOK_SUFFIXES:
            supported = ", ".join(_TEXT_SUFFIXES + _WORKBOOK_SUFFIXES + PARQUET_SUFFIXES)
            raise InputError(
                f"Cannot infer the file format of {path}. Its name must end in one of {supported}."
            )
        elif size > max_size:
            raise InputError(f"{path} is above the limit of {max_size >> 20:,} MB. Save it as Parquet.")
        elif suffix in _WORKBOOK_SUFFIXES:
            frame = read_workbook(path, options.sheet, add_diagnostic, is_sheet_optional=is_sheet_optional)
        else:
            frame = convert_arrow_to_pandas(read_delimited(path, options, add_diagnostic))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    frame = move_index_to_columns(frame)
    empty_columns = [
        name for name in frame if str(name).startswith(UNNAMED_PREFIX) and frame[name].isna().all()
    ]
    return frame.drop(columns=empty_columns) if empty_columns else frame


def convert_arrow_to_pandas(table: pa.Table) -> pd.DataFrame:
    """Convert `table` without creating a Python object for each string or date."""
    return table.to_pandas(types_mapper=_ARROW_BACKED_DTYPES.get, split_blocks=True)


def move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Move the index levels that have a name or contain dates to columns, and discard the other levels."""
    levels = [frame.index.get_level_values(index) for index in range(frame.index.nlevels)]
    frame = frame.copy(deep=False)
    # An unnamed level outside a time level may identify the series, as in sktime's panels.
    outer_level_name = "id" if isinstance(levels[-1], _TIME_INDEX_TYPES) else None
    for level in reversed(levels):
        name = level.name
        if name is None:
            name = "ds" if isinstance(level, _TIME_INDEX_TYPES) else outer_level_name
        if name is not None and name not in frame.columns:
            frame.insert(0, name, level)
    frame.index = pd.RangeIndex(len(frame))
    return frame


def _read_parquet(path: Path) -> pd.DataFrame:
    with translate_parquet_errors(path):
        dataset = open_parquet_dataset(path)
        cell_count = dataset.count_rows() * len(dataset.schema)
        if cell_count > MAX_PARQUET_CELLS:
            raise InputError(f"{path} has {cell_count:,} cells, above the limit of {MAX_PARQUET_CELLS:,}.")
        table = dataset.to_table()
        # The Parquet reader does not check that strings are valid UTF-8.
        table.validate(full=True)
        return convert_arrow_to_pandas(table)
