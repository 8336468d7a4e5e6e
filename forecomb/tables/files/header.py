"""Detection of the header row among the first rows of a file."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.time.dates import is_date_like

type Rows = list[list[str]]
type DiagnosticCallback = Callable[[str], None]
"""Receives a message about input that was ignored."""

SAMPLE_ROW_COUNT = 60
"""The number of leading rows in which the header is searched for."""
MAX_COLUMNS = 100_000
MAX_QUOTED_LENGTH = 60
"""The number of characters of an ignored row that a diagnostic quotes."""
_SAMPLE_COLUMN_COUNT = 20
"""The number of leading cells of a row that are compared with the standard column names."""

UNNAMED_PREFIX = "Unnamed: "
NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
FORMULA_PATTERN = r"\s*(?:[=+@]|-.*[^\d.])"
"""Matches CSV text that a spreadsheet would evaluate. The writer escapes it with a leading apostrophe."""

_STANDARD_NAMES = {*names.ID, *names.TIME, *names.TARGET}


class Header(NamedTuple):
    column_names: list[str]
    row_index: int
    data_rows: Rows
    """The nonempty sample rows below the header."""


def find_header(rows: Rows, path: Path, add_diagnostic: DiagnosticCallback) -> Header:
    """Find the header in `rows`, the first rows of the file at `path`."""
    row_index = _find_header_index(rows, path)
    data_rows = [row for row in rows[row_index + 1 :] if any(row)]
    if not data_rows:
        raise InputError(f"{path} has no rows below its column names.")
    if preamble := [" ".join(filter(None, row)) for row in rows[:row_index] if any(row)]:
        example = preamble[0][:MAX_QUOTED_LENGTH]
        add_diagnostic(f"Ignored {len(preamble)} row(s) above the column names, starting with {example!r}.")
    return Header(_build_column_names(rows[row_index], data_rows, path), row_index, data_rows)


def _build_column_names(cells: list[str], data_rows: Rows, path: Path) -> list[str]:
    """Return one unique name for each column of `data_rows`, from the header's `cells`."""
    if all(len(row) == len(cells) + 1 and row[-1] for row in data_rows):
        # R writes no header cell for its row names.
        cells = ["", *cells]
    # Either the header or the data rows may have a trailing delimiter.
    column_count = Counter(map(len, data_rows)).most_common(1)[0][0]
    if any(cells[column_count:]) or any(any(row[len(cells) :]) for row in data_rows):
        column_count = len(cells)
    if column_count > MAX_COLUMNS:
        raise InputError(f"{path} has {column_count:,} columns, above the limit of {MAX_COLUMNS:,}.")
    cells = cells[:column_count] + [""] * (column_count - len(cells))
    unescaped = [re.sub(f"^'(?={FORMULA_PATTERN})", "", cell) for cell in cells]
    column_names = [cell or f"{UNNAMED_PREFIX}{index}" for index, cell in enumerate(unescaped)]
    name, count = Counter(column_names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} has {count} columns named {name!r}.")
    return column_names


def _find_header_index(rows: Rows, path: Path) -> int:
    """Return the index of the header, which is typically the widest text row above the first numeric row."""
    widths = [sum(map(bool, row)) for row in rows]
    if not any(widths):
        raise InputError(f"{path} is empty.")
    # Titles and notes have at most half as many nonempty cells as the widest row.
    candidates = [index for index, width in enumerate(widths) if 2 * width > max(widths)]
    match_counts = {index: _count_standard_names(rows[index]) for index in candidates}
    named_rows = sorted(filter(match_counts.get, candidates), key=lambda index: -match_counts[index])
    if named_rows and match_counts[named_rows[0]] > 1 and not _has_number(rows[named_rows[0]]):
        return named_rows[0]

    first_numeric = next((index for index in candidates if _has_number(rows[index])), None)
    if first_numeric is None:
        return (named_rows or candidates)[0]
    max_width_above = max(widths[:first_numeric], default=0)
    widest_above = [index for index in range(first_numeric) if widths[index] == max_width_above > 0]
    # The top left cell of a table with row labels is often empty.
    if widest_above and max_width_above + (not rows[widest_above[-1]][0]) >= widths[first_numeric]:
        last_run = [index for index in widest_above if {*range(index, widest_above[-1])} <= {*widest_above}]
        return next((index for index in named_rows if index in last_run), last_run[0])
    if first_numeric in named_rows or not _is_data_row(rows[first_numeric]):
        # Either the column names are numbers, or the header is above and has empty cells.
        return next((index for index in named_rows if index in widest_above), first_numeric)
    if widest_above and 2 * max_width_above > widths[first_numeric]:
        return widest_above[-1]
    raise InputError(f"{path} has no row of column names above its values.")


def _count_standard_names(row: list[str]) -> int:
    return len(_STANDARD_NAMES.intersection(map(names.normalize_column_name, row[:_SAMPLE_COLUMN_COUNT])))


def _has_number(row: list[str]) -> bool:
    return any(map(NUMBER_PATTERN.fullmatch, row))


def _is_data_row(row: list[str]) -> bool:
    """Return whether a row with numbers is data, as opposed to a header of years, dates or product codes."""
    if len(row) > 4 and all(map(is_date_like, row[2:5])):
        return False
    has_non_integer = any(NUMBER_PATTERN.fullmatch(cell) and not cell.isdecimal() for cell in row)
    return has_non_integer or row[0].isdecimal() or any(map(is_date_like, row))
