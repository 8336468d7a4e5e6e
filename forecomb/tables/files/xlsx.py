"""Writing of a table as an xlsx workbook. A table that exceeds a limit of the format raises `InputError`."""

import datetime as dt
import io
from typing import IO, Any

import pandas as pd

from forecomb.errors import InputError

# The limits of Excel.
_MAX_DATA_ROWS = 1_048_575  # below the header row
_MAX_COLUMNS = 16_384
_MAX_STRING_LENGTH = 32_767  # UTF-16 code units
_MAX_COLUMN_WIDTH = 255
_MAX_INTEGER = 10**15 - 1  # 15 significant digits
_MAX_FLOAT = 9.99999999999999e307
_MIN_YEAR = 1901  # serial dates treat 1900 as a leap year

_MIN_COLUMN_WIDTH = 12
_MIN_DATETIME_COLUMN_WIDTH = 20
_HINT = "Write the table as CSV or Parquet."


def check_sheet_size(row_count: int, column_count: int) -> None:
    """Raise `InputError` if a table of this size does not fit in a sheet."""
    if row_count > _MAX_DATA_ROWS or column_count > _MAX_COLUMNS:
        raise InputError(
            f"An xlsx sheet is limited to {_MAX_DATA_ROWS:,} rows and {_MAX_COLUMNS:,} columns. The table "
            f"has at least {row_count:,} rows and {column_count:,} columns. {_HINT}"
        )


def write_xlsx(frames: list[pd.DataFrame], file: IO[bytes]) -> None:
    """Write the rows of `frames`, which have the same columns, to `file` as a workbook with one sheet."""
    from xlsxwriter import Workbook

    # Build the workbook in memory, so that a full disk raises a plain OSError from `file.write`.
    buffer = io.BytesIO()
    options = {"in_memory": True, "use_zip64": True, "default_date_format": "yyyy-mm-dd"}
    with Workbook(buffer, options) as workbook:
        sheet = workbook.add_worksheet()
        sheet.add_write_handler(str, _write_literal_string)
        sheet.freeze_panes(1, 0)
        header_format = workbook.add_format({"bold": True})
        datetime_format = workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        for index, name in enumerate(map(str, frames[0].columns)):
            chunks = [frame.iloc[:, index] for frame in frames]
            has_time = any(map(_has_time_of_day, chunks))
            min_width = _MIN_DATETIME_COLUMN_WIDTH if has_time else _MIN_COLUMN_WIDTH
            cells = [_convert_value(value) for chunk in chunks for value in chunk.tolist()]
            return_codes = (
                sheet.write(0, index, name, header_format),
                sheet.write_column(1, index, cells, datetime_format if has_time else None),
                sheet.set_column(index, index, min(max(len(name) + 2, min_width), _MAX_COLUMN_WIDTH)),
            )
            # xlsxwriter does not raise. It returns a nonzero code and skips the rest of the column.
            if any(return_codes):
                raise InputError(f"Cannot write column {name!r}: xlsxwriter returned {return_codes}. {_HINT}")
    file.write(buffer.getbuffer())


def _has_time_of_day(column: pd.Series) -> bool:
    return column.dtype.kind == "M" and any(" " in text for text in column.dropna().astype(str))


def _write_literal_string(sheet: Any, row: int, column: int, text: str, cell_format: Any = None) -> int:
    """Write `text` as a string. By default, xlsxwriter converts some strings to formulas and hyperlinks."""
    length = len(text.encode("utf-16-le", "surrogatepass")) // 2
    if length > _MAX_STRING_LENGTH:
        raise InputError(
            f"An xlsx cell is limited to {_MAX_STRING_LENGTH:,} characters, and the string {text[:20]!r}… "
            f"in row {row + 1}, column {column + 1} has {length:,}. {_HINT}"
        )
    return sheet.write_string(row, column, text, cell_format)


def _convert_value(value: object) -> object:
    """Return `value` if a cell can represent it, None if it is missing, and otherwise its string form."""
    if pd.isna(value) is True:
        return None
    match value:
        case dt.date() if getattr(value, "tzinfo", None) is None and value.year >= _MIN_YEAR:
            return value
        case int() if abs(value) <= _MAX_INTEGER:
            return value
        case float() if abs(value) <= _MAX_FLOAT:
            return value
    return str(value)
