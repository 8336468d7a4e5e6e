"""Parse columns of numbers, whether they are stored as numbers, objects or formatted text."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import lru_cache
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from forecomb.arrays import Bools, Floats
from forecomb.errors import InputError
from forecomb.tables.options import format_option

type RowFormatter = Callable[[int], str]
"""Formats a row index for an error message."""

_DASHES_AND_DOTS = ("", "-", ".", "..", "...", ":")
MISSING_VALUE_MARKERS = (
    *_DASHES_AND_DOTS,
    *("NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NAN", "null", "NULL", "None"),
)
"""The texts that denote a missing value."""

_FRACTION_SAMPLE_SIZE = 1000
_DISTINCT_SAMPLE_SIZE = 200

# Currency symbols, Unicode minus signs, accounting negatives such as (5) and 5-, and a leading plus.
_SIGN_REPLACEMENTS = (
    (r"[$€£¥₹]\s*|\s*[$€£¥₹]", ""),
    ("[−–]", "-"),
    (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2"),
    (r"^\+", ""),
)
_THOUSANDS_MARK = {".": ",", ",": "."}


def _build_number_pattern(decimal: str) -> str:
    """Return a regex for numbers with the mark `decimal`, and Western, Indian or no digit grouping."""
    separator = rf"[{_THOUSANDS_MARK[decimal]}'’ \x{{a0}}\x{{202f}}]"
    integer = rf"(\d+|[1-9]\d{{0,2}}({separator}\d{{3}})+|[1-9]\d?({separator}\d\d)+{separator}\d{{3}})"
    return rf"(?i)^-?(({integer}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?( ?%)?|inf|infinity)$"


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def has_fractions(column: pd.Series) -> bool:
    """Return whether the first rows hold a non-integer, which rules out a counter or a code."""
    if column.dtype.kind != "f":
        return False
    sample = np.asarray(column.array[:_FRACTION_SAMPLE_SIZE], float)
    return bool((np.abs(np.modf(sample)[0]) > 0).any())


def convert_to_texts(column: pd.Series) -> pa.ChunkedArray:
    """Convert each cell to stripped text, or to null if it is missing."""
    if pd.api.types.infer_dtype(column) != "string":
        column = column.astype(object).map(str, na_action="ignore").astype(object)
    try:
        texts = pa.chunked_array(pa.array(column, pa.large_string(), from_pandas=True))
    except UnicodeError as error:
        raise InputError(f"Column {column.name!r} holds text that is not valid Unicode.") from error
    return pc.utf8_trim_whitespace(texts)


def _normalize_texts(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace missing-value markers with null, and every notation for a negative with a leading minus."""
    texts = pc.if_else(pc.is_in(texts, pa.array(MISSING_VALUE_MARKERS)), None, texts)
    if pc.any(pc.match_substring_regex(texts, r"^[(+]|-$|[^ -#%-~]")).as_py():
        for pattern, replacement in _SIGN_REPLACEMENTS:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _match_numbers(texts: pa.ChunkedArray, decimal: str) -> Bools:
    return pc.match_substring_regex(texts, _build_number_pattern(decimal)).fill_null(False).to_numpy()


def get_numeric_fraction(texts: pa.ChunkedArray) -> float:
    """Return the fraction of the first distinct non-missing `texts` that are numbers, or NaN."""
    return _compute_numeric_fraction(tuple(texts.unique()[:_DISTINCT_SAMPLE_SIZE].to_pylist()))


# Cached because the files of a directory repeat the same cells, and Arrow recompiles a regex on each call.
@lru_cache(maxsize=256)
def _compute_numeric_fraction(cells: tuple[str | None, ...]) -> float:
    texts = _normalize_texts(pa.chunked_array([cells], pa.string())).drop_null()
    is_number = (_match_numbers(texts, ".") | _match_numbers(texts, ",")) & ~has_leading_zero(texts)
    return float(is_number.mean()) if len(texts) else np.nan


def has_leading_zero(texts: pa.ChunkedArray) -> Bools:
    """Return a mask of the `texts` that are digits with a leading zero, such as 007."""
    return pc.match_substring_regex(texts, r"^0\d+$").fill_null(False).to_numpy()


def infer_decimal_mark(columns: Iterable[pa.ChunkedArray]) -> str | None:
    """Infer the decimal mark from the unambiguous cells: 12,5 is unambiguous and 1,250 is not."""
    counts = dict.fromkeys(_THOUSANDS_MARK, 0)
    for texts in map(_normalize_texts, columns):
        fits_point, fits_comma = _match_numbers(texts, "."), _match_numbers(texts, ",")
        counts["."] += int(np.sum(fits_point & ~fits_comma))
        counts[","] += int(np.sum(fits_comma & ~fits_point))
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def parse_numbers(texts: pa.ChunkedArray, decimal: str) -> tuple[Floats, Bools]:
    """Return the numbers in `texts`, NaN where there is none, and a mask of the invalid cells."""
    texts = _normalize_texts(texts)
    is_number = _match_numbers(texts, decimal)
    digits = pc.replace_substring_regex(pc.if_else(is_number, texts, None), rf"[^\w{decimal}+-]", "")
    values = pc.replace_substring(digits, ",", ".").cast(pa.float64())
    is_percentage = pc.ends_with(texts, "%").fill_null(False).to_numpy()
    return values.to_numpy() / np.where(is_percentage, 100, 1), ~is_number & texts.is_valid().to_numpy()


def raise_if_mark_is_ambiguous(texts: pa.ChunkedArray, column_name: str, marks: str) -> None:
    """Raise `InputError` if one of `marks` may be either a decimal or a thousands mark, as in 1,250."""
    pattern = rf"^-?[1-9]\d{{0,2}}[{marks}]\d{{3}}$"
    ambiguous = texts.filter(pc.match_substring_regex(_normalize_texts(texts), pattern))
    if len(ambiguous):
        raise InputError(
            f"In column {column_name!r}, {ambiguous[0].as_py()!r} may have a decimal mark or a thousands "
            f"mark. Set {format_option('decimal')} to '.' or ','."
        )


def convert_to_numbers(column: pd.Series, decimal: str | None, format_row: RowFormatter) -> np.ndarray:
    """Convert `column` to an array of real numbers, which may share memory with it."""
    if is_numeric(column):
        is_numpy_dtype = isinstance(column.dtype, np.dtype)
        return column.to_numpy() if is_numpy_dtype else column.to_numpy(np.float64, na_value=np.nan)
    values = np.full(len(column), np.nan)
    is_text = column.notna().to_numpy(copy=True)
    if not isinstance(column.dtype, pd.StringDtype):
        cells = column.to_numpy(object)
        is_real = np.array(
            [isinstance(cell, Real | Decimal) and type(cell) is not bool for cell in cells], bool
        )
        try:
            values[is_real] = cells[is_real].astype(np.float64)
        except OverflowError as error:
            raise InputError(f"Column {column.name!r} holds a number beyond 1e308.") from error
        is_text &= ~is_real
    texts = convert_to_texts(column[is_text])
    decimal = decimal or infer_decimal_mark([texts])
    if decimal is None:
        raise_if_mark_is_ambiguous(texts, str(column.name), ",")
    values[is_text], is_invalid = parse_numbers(texts, decimal or ".")
    if is_invalid.any():
        index = int(is_invalid.argmax())
        fits_other_mark = get_numeric_fraction(texts[index : index + 1]) == 1
        hint = f" with {decimal!r} as the decimal mark" if fits_other_mark else ""
        location = format_row(int(np.flatnonzero(is_text)[index]))
        raise InputError(
            f"Column {column.name!r} holds {texts[index].as_py()[:60]!r} for {location}, "
            f"which is not a number{hint}. Correct the cell or leave it empty."
        )
    return values
