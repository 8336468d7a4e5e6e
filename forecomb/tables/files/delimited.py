"""Reading of CSV and TSV files. CleverCSV detects the delimiter, and Arrow parses the rows."""

import csv
import re
from functools import reduce
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, InvalidRow, ParseOptions, ReadOptions, read_csv

from forecomb.errors import InputError
from forecomb.tables.columns import names, numbers
from forecomb.tables.files.header import (
    FORMULA_PATTERN,
    MAX_QUOTED_LENGTH,
    NUMBER_PATTERN,
    SAMPLE_ROW_COUNT,
    DiagnosticCallback,
    find_header,
)
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.time.dates import is_date_like
from forecomb.tables.time.labels import infer_time_unit

# Sample sizes, which bound the time spent on inference.
_DELIMITER_SAMPLE_LINES = 30
_DELIMITER_SAMPLE_CHARACTERS = 500  # of a long line
_TYPE_SAMPLE_ROWS = 20
_DECIMAL_MARK_SAMPLE_CELLS = 5000
_INTEGER_SAMPLE_ROWS = 100
_NUMBER_SAMPLE_ROWS = 100_000

# The size of the blocks that Arrow parses, each of which must contain at least one whole row.
_MIN_BLOCK_BYTES = 1 << 22
_BLOCK_BYTES_PER_COLUMN = 1 << 13

_DELIMITERS = ",;\t|"
_FILLER_CHARACTERS = " \t\r\n\x1a-="
"""Whitespace, the DOS end-of-file marker and horizontal rules."""
_PLAIN_NUMBER_PATTERN = re.compile(rf"(?!0\d){NUMBER_PATTERN.pattern}", re.IGNORECASE)
_FOOTNOTE_PATTERN = re.compile(r'(?!"?-?\d|.*[,;\t|]\d).*\W.*')
"""Matches a line that is not data, such as 'Source: ONS' or '(60 rows affected)'."""
_DOTTED_PERIOD_PATTERN = re.compile(r"(19|20)\d\d\.\d\d|\d{1,3}\.(19|20)\d\d")
"""Matches a period that resembles a decimal number, such as 2024.10 or 010.2024."""


def read_delimited(path: Path, options: TableOptions, add_diagnostic: DiagnosticCallback) -> pa.Table:
    """Read a CSV or TSV file. Convert numeric columns, and keep labels and dates as strings."""
    try:
        with path.open(encoding=options.encoding or "utf-8", newline="") as file:
            sample_lines = [line.removeprefix("\ufeff") for line in islice(file, SAMPLE_ROW_COUNT)]
        return _parse_file(path, sample_lines, options, add_diagnostic)
    except (UnicodeError, LookupError, pa.ArrowInvalid, csv.Error) as error:
        message = f"Cannot read {path} as a table: {error}."
        # Arrow raises the same exception type for syntax errors and for encoding errors.
        if not isinstance(error, pa.ArrowInvalid) or "invalid UTF8" in str(error):
            message += (
                f" If it is not UTF-8, set {format_option('encoding')}, for example to cp1252 or utf-16."
            )
        raise InputError(message) from error


def _parse_file(
    path: Path, sample_lines: list[str], options: TableOptions, add_diagnostic: DiagnosticCallback
) -> pa.Table:
    delimiter = _detect_delimiter(sample_lines)
    reader = csv.reader(sample_lines, delimiter=delimiter, skipinitialspace=True)
    sample_rows, last_line_numbers = [], []
    for row in reader:
        sample_rows.append([cell.strip() for cell in row])
        last_line_numbers.append(reader.line_num)
    header = find_header(sample_rows, path, add_diagnostic)
    samples = {
        name: [row[index] for row in header.data_rows[:_TYPE_SAMPLE_ROWS] if index < len(row)]
        for index, name in enumerate(header.column_names)
    }
    label_columns = {name for name, cells in samples.items() if _is_label_column(name, cells, options)}

    # If the sample determines the decimal mark, Arrow can convert plain numbers while it parses.
    value_cells = [cell for name, cells in samples.items() if name not in label_columns for cell in cells]
    value_sample = pa.chunked_array([value_cells[:_DECIMAL_MARK_SAMPLE_CELLS]], pa.string())
    decimal_mark = options.decimal or numbers.infer_decimal_mark([value_sample])
    is_mark_known = decimal_mark is not None or delimiter == ","
    string_types = {
        name: pa.string()
        for name, cells in samples.items()
        if name in label_columns or not (is_mark_known and _are_plain_numbers(cells))
    }

    footnotes: list[str] = []

    def handle_invalid_row(row: InvalidRow) -> str:
        text = row.text.strip(delimiter + _FILLER_CHARACTERS)
        if not text:
            return "skip"
        footnotes.append(text)
        return "skip" if row.actual_columns == 1 and _FOOTNOTE_PATTERN.fullmatch(text) else "error"

    table = read_csv(
        path,
        ReadOptions(
            column_names=header.column_names,
            skip_rows=last_line_numbers[header.row_index],
            encoding=options.encoding or "utf8",
            block_size=max(_MIN_BLOCK_BYTES, len(header.column_names) * _BLOCK_BYTES_PER_COLUMN),
        ),
        ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=handle_invalid_row),
        ConvertOptions(
            column_types=string_types,
            null_values=numbers.MISSING_VALUE_MARKERS,
            decimal_point=decimal_mark or ".",
        ),
    )
    if footnotes:
        example = min(footnotes)[:MAX_QUOTED_LENGTH]
        add_diagnostic(f"Ignored {len(footnotes):,} line(s) with a single cell, such as {example!r}.")
    ambiguous_marks = ",." if delimiter == ";" else ","
    return _convert_columns(table, label_columns, decimal_mark, ambiguous_marks)


def _detect_delimiter(lines: list[str]) -> str:
    if lines and (declaration := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        return declaration[1]
    nonempty_lines = [line.rstrip("\r\n") for line in lines if line.strip()]
    long_lines = [line for line in nonempty_lines if len(line) > _DELIMITER_SAMPLE_CHARACTERS]
    if 2 * len(long_lines) > len(nonempty_lines):
        # Dialect detection is slow, and the start of a wide table's header is sufficient.
        sample = long_lines[0][:_DELIMITER_SAMPLE_CHARACTERS]
    else:
        sample = "\n".join(nonempty_lines[:_DELIMITER_SAMPLE_LINES])
    if "\0" in sample:
        raise csv.Error("it contains NUL bytes")
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in sample] or [","]
    if len(candidates) == 1:
        return candidates[0]
    from clevercsv import Detector

    dialect = Detector().detect(sample, delimiters=candidates)
    if dialect is None or not dialect.delimiter:
        raise csv.Error("its rows have no consistent delimiter")
    return dialect.delimiter


def _are_plain_numbers(cells: list[str]) -> bool:
    """Return whether all nonblank `cells` are numbers without a leading zero, which would indicate a code."""
    nonblank_cells = set(cells).difference(numbers.MISSING_VALUE_MARKERS)
    return bool(nonblank_cells) and all(map(_PLAIN_NUMBER_PATTERN.fullmatch, nonblank_cells))


def _is_label_column(name: str, cells: list[str], options: TableOptions) -> bool:
    """Return whether `cells` are ids or dates even if they resemble numbers, as 1.10 and 10.2024 do."""
    if all(map(_DOTTED_PERIOD_PATTERN.fullmatch, cells)) and infer_time_unit(name):
        return True
    normalized_name = names.normalize_column_name(name)
    configured_times = _get_configured_names(options, "time_col", "cutoff_col")
    if normalized_name in {*names.TIME, *names.CUTOFF, "period", "month", *configured_times}:
        return bool(cells) and is_date_like(cells[0])
    configured_ids = _get_configured_names(options, "id_col", "group_col", "model_col")
    return normalized_name in {*names.ID, *names.MAYBE_ID, *configured_ids}


def _get_configured_names(options: TableOptions, *roles: str) -> list[str]:
    """Return the normalized column names that `options` sets for `roles`, both split at commas and joined."""
    joined_names = ",".join(map(str, options.get_column_names(*roles)))
    return (
        [names.normalize_column_name(name) for name in (*joined_names.split(","), joined_names)]
        if joined_names
        else []
    )


def _convert_columns(
    table: pa.Table, label_columns: set[str], decimal_mark: str | None, ambiguous_marks: str
) -> pa.Table:
    """Trim the string columns, drop empty rows, and convert the columns that contain only numbers."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    string_columns = [
        name for name, column in columns.items() if column.type not in (pa.int64(), pa.float64())
    ]
    columns |= {name: _clean_strings(columns[name]) for name in string_columns}
    if all(column.null_count for column in columns.values()):
        # Drop empty rows before the conversion, because their nulls would turn integers into floats.
        is_nonempty = reduce(pc.or_, map(pc.is_valid, columns.values()))
        columns = {name: column.filter(is_nonempty) for name, column in columns.items()}
    numeric_columns = [
        name for name in string_columns if name not in label_columns and _is_numeric(columns[name])
    ]
    decimal_mark = decimal_mark or numbers.infer_decimal_mark(columns[name] for name in numeric_columns)
    for name in [*numeric_columns, *label_columns]:
        column = columns[name]
        if _are_canonical_integers(column[:_INTEGER_SAMPLE_ROWS]) and _are_canonical_integers(
            pc.unique(column)
        ):
            columns[name] = column.cast(pa.int64())
        elif name not in label_columns:
            if decimal_mark is None:
                numbers.raise_if_mark_is_ambiguous(column, name, ambiguous_marks)
            values, is_invalid = numbers.parse_numbers(column, decimal_mark or ".")
            if not is_invalid.any():
                columns[name] = pa.array(values, from_pandas=True)
    return pa.table(columns)


def _clean_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trim whitespace, unescape formulas, and replace empty strings with null."""
    strings = pc.utf8_trim_whitespace(column.cast(pa.string()))
    if pc.any(pc.starts_with(strings, "'")).as_py():
        strings = pc.replace_substring_regex(strings, f"^'({FORMULA_PATTERN})", r"\1")
    is_empty = pc.equal(strings, "")
    return pc.if_else(is_empty, None, strings) if pc.any(is_empty).as_py() else strings


def _is_numeric(strings: pa.ChunkedArray) -> bool:
    return (
        numbers.get_numeric_fraction(strings[:_NUMBER_SAMPLE_ROWS]) == 1
        and not numbers.has_leading_zero(strings).any()
    )


def _are_canonical_integers(strings: pa.ChunkedArray) -> bool:
    """Return whether `strings` convert to int64 and back without change."""
    return bool(pc.all(pc.match_substring_regex(strings, r"^(0|-?[1-9]\d{0,17})$")).as_py())
