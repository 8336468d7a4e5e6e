"""Limits on the extent of a sheet: the rectangle around its nonempty cells, which the reader allocates."""

import re
import zipfile
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

from forecomb.errors import InputError

MAX_SHEET_CELLS = 50_000_000
MAX_SPARSE_SHEET_CELLS = 5_000_000
MAX_CELLS_PER_VALUE = 20
"""An extent above `MAX_SPARSE_SHEET_CELLS` may have this many cells for each nonempty one."""

_CHUNK_BYTES = 1 << 20
_HEADER_BYTES = 1 << 12
_DIMENSION_PATTERN = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_NONEMPTY_CELL_PATTERN = re.compile(rb'[<:]c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)><(?!/)')


def check_extent(path: Path, row_count: int, column_count: int, value_count: int | None = None) -> None:
    """Raise `InputError` if a sheet of this extent, with `value_count` nonempty cells, exceeds a limit."""
    cell_count = row_count * column_count
    extent = f"A sheet of {path} extends to row {row_count:,} and column {column_count:,}"
    if value_count is not None and cell_count > max(
        MAX_SPARSE_SHEET_CELLS, MAX_CELLS_PER_VALUE * value_count
    ):
        raise InputError(
            f"{extent} with only {value_count:,} nonempty cells, above the limit of "
            f"{MAX_SPARSE_SHEET_CELLS:,} cells for a sparse sheet. Delete the cells outside the table."
        )
    if cell_count > MAX_SHEET_CELLS:
        raise InputError(
            f"{extent}, above the limit of {MAX_SHEET_CELLS:,} cells. Save it as CSV or Parquet."
        )


def check_xlsx_extent(path: Path, sheet_name: str) -> None:
    """Apply `check_extent` to a sheet of an xlsx file before it is loaded, in constant memory."""
    with zipfile.ZipFile(path) as archive, archive.open(_find_sheet_member(archive, sheet_name)) as file:
        # The declared dimension includes cells that are only formatted, so it is an upper bound.
        if (declared := _DIMENSION_PATTERN.search(file.read(_HEADER_BYTES))) and (
            _parse_column_number(declared[1]) * int(declared[2]) <= MAX_SPARSE_SHEET_CELLS
        ):
            return
        file.seek(0)
        check_extent(path, *_measure_sheet(file))


def _find_sheet_member(archive: zipfile.ZipFile, sheet_name: str) -> str:
    """Return the name of the archive member that holds the sheet."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = {sheet.get("name"): sheet.attrib for sheet in sheets}[sheet_name]
    relationship_ids = [value for key, value in attributes.items() if key.endswith("}id")]
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {entry.get("Id"): entry.attrib["Target"] for entry in relationships}[relationship_ids[0]]
    return f"xl/{target.removeprefix('/').removeprefix('xl/')}"


def _measure_sheet(file: IO[bytes]) -> tuple[int, int, int]:
    """Return the last row, the last column and the number of the nonempty cells in a sheet's XML."""
    last_row = last_column = value_count = 0
    remainder = b""
    while chunk := file.read(_CHUNK_BYTES):
        complete_rows, _, remainder = (remainder + chunk).rpartition(b"row>")
        if cells := _NONEMPTY_CELL_PATTERN.findall(complete_rows):
            last_row = max(last_row, int(cells[-1][1]))
            last_column = max(last_column, *map(_parse_column_number, {letters for letters, _ in cells}))
            value_count += len(cells)
    return last_row, last_column, value_count


def _parse_column_number(letters: bytes) -> int:
    """Convert b'A' to 1 and b'AB' to 28."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
