"""Reading of one sheet of an Excel or OpenDocument workbook."""

import datetime as dt
import zlib
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from forecomb.errors import InputError, make_unknown_name_error
from forecomb.tables.files.header import SAMPLE_ROW_COUNT, DiagnosticCallback, find_header
from forecomb.tables.files.sheet_extent import check_extent, check_xlsx_extent
from forecomb.tables.options import format_option

_XLSX_SUFFIXES = (".xlsx", ".xlsm")


def read_workbook(
    path: Path,
    requested_sheet: str | int | None,
    add_diagnostic: DiagnosticCallback,
    *,
    is_sheet_optional: bool,
) -> pd.DataFrame:
    """Read `requested_sheet` (a name or a 1-based number), or else the first visible sheet with a table."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheet = _select_sheet(workbook, path, requested_sheet, is_sheet_optional)
            check_extent(path, sheet.height, sheet.width)
            rows = sheet.to_python()
            other_names = ", ".join(repr(name) for name in workbook.sheet_names if name != sheet.name)
            if requested_sheet is None and other_names:
                add_diagnostic(
                    f"Read sheet {sheet.name!r}, not {other_names}. Select one with {format_option('sheet')}."
                )
    except (CalamineError, OverflowError, BadZipFile, zlib.error, ParseError, KeyError) as error:
        raise InputError(
            f"Cannot read {path} as a workbook: {str(error).rstrip('.')}. "
            "If it is delimited text, rename it to end in .csv or .tsv."
        ) from error
    sample_rows = [list(map(_format_cell, row)) for row in rows[:SAMPLE_ROW_COUNT]]
    header = find_header(sample_rows, path, add_diagnostic)
    nonempty_rows = (row for row in rows[header.row_index + 1 :] if row.count("") < len(row))
    columns = map(_convert_column, zip(*nonempty_rows, strict=True))
    return pd.DataFrame(dict(zip(header.column_names, columns, strict=True)))


def _select_sheet(
    workbook: Any, path: Path, requested_sheet: str | int | None, is_sheet_optional: bool
) -> Any:
    """Return the first candidate sheet of at least 2 × 2 cells, or else the one with the most rows."""
    candidates = [sheet.name for sheet in workbook.sheets_metadata if str(sheet.visible).endswith(".Visible")]
    if requested_sheet is not None and not (is_sheet_optional and len(candidates) == 1):
        candidates = [_resolve_sheet_name(str(requested_sheet), workbook.sheet_names)]
    small_sheets = []
    for name in candidates or workbook.sheet_names:
        if path.suffix.lower() in _XLSX_SUFFIXES:
            check_xlsx_extent(path, name)
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        if min(sheet.height, sheet.width) >= 2:
            return sheet
        small_sheets.append(sheet)
    return max(small_sheets, key=lambda sheet: sheet.height)


def _resolve_sheet_name(name_or_number: str, sheet_names: list[str]) -> str:
    name_by_key = {str(number): name for number, name in enumerate(sheet_names, 1)}
    name_by_key |= {name.casefold(): name for name in sheet_names}
    if name_or_number.casefold() not in name_by_key:
        raise make_unknown_name_error("sheet", name_or_number, sheet_names)
    return name_by_key[name_or_number.casefold()]


def _convert_cell(cell: Any) -> Any:
    """Restore integers and missing values, which a workbook stores as floats and as empty strings."""
    if isinstance(cell, str):
        return cell.strip() or None
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    if isinstance(cell, dt.datetime) and cell.year < dt.MAXYEAR:
        # Round to seconds, because formulas such as =A2+1/24 accumulate floating-point error.
        return (cell + dt.timedelta(milliseconds=500)).replace(microsecond=0)
    return cell


def _format_cell(cell: Any) -> str:
    value = _convert_cell(cell)
    return "" if value is None else str(value)


def _convert_column(cells: tuple[Any, ...]) -> pd.Series:
    column = pd.Series(np.array([_convert_cell(cell) for cell in cells], object))
    value_types = set(map(type, column)) - {type(None)}
    if value_types and value_types <= {dt.date, dt.datetime}:
        return pd.Series(column.to_numpy().astype("datetime64[us]"))
    return column.infer_objects()
