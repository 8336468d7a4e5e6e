"""Encode, sort and gather the rows of long columns."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from forecomb.arrays import Bools, Ints, compute_offsets, concatenate_ranges, mask_run_starts
from forecomb.errors import InputError
from forecomb.threads import run_in_chunks

BLOCK_SIZE = 1 << 16
"""The number of rows that a thread processes at a time."""


class RowCodes(NamedTuple):
    codes: Ints
    """A code for each row. Equal rows have equal codes, numbered in order of first appearance."""
    first_rows: Ints
    """The first row with each code."""


def factorize(column: pd.Series) -> tuple[Ints, pd.Index]:
    """Return a code for each cell, -1 where it is missing, and the distinct values."""
    try:
        return pd.factorize(column)
    except (TypeError, UnicodeError, pa.ArrowException) as error:
        raise InputError(f"Column {column.name!r} must hold scalars such as text or numbers.") from error


def _find_changes(column: pd.Series) -> Bools:
    """Return a mask of the rows that may differ from the previous row."""
    values = column.array if isinstance(column.dtype, pd.api.extensions.ExtensionDtype) else column.to_numpy()
    if column.dtype == object:
        # Equal pointers imply equal objects, and comparing pointers is much faster than comparing strings.
        values = np.frombuffer(np.ascontiguousarray(values).data, np.intp)
    differs = values[1:] != values[:-1]
    return np.append(True, differs.to_numpy(bool, na_value=True) if hasattr(differs, "isna") else differs)


def encode_rows(columns: list[pd.Series]) -> RowCodes:
    """Give equal codes to the rows that are equal in all `columns`."""
    row_count = len(columns[0])
    starts = np.flatnonzero(reduce(np.logical_or, map(_find_changes, columns)))
    if 2 * len(starts) < row_count:
        # Only the first row of each run is hashed, which makes sorted tables fast.
        codes, first_rows = encode_rows([column.iloc[starts] for column in columns])
        return RowCodes(np.repeat(codes, np.diff(starts, append=row_count)), starts[first_rows])
    if len(columns) == 1:
        codes = factorize(columns[0])[0]
    else:
        codes = _pack_codes([encode_rows([column]) for column in columns])
    if len(columns) > 1 or codes.min() < 0:
        codes = pd.factorize(codes)[0]
    # Codes are assigned in order, so no new code appears after the first row with the maximum.
    running_maximum = np.maximum.accumulate(codes[: codes.argmax() + 1])
    return RowCodes(codes, np.flatnonzero(mask_run_starts(running_maximum)))


def _pack_codes(encoded_columns: list[RowCodes]) -> Ints:
    """Return each row as one mixed-radix integer, with a digit for each column."""
    packed, size = np.zeros(1, np.int64), 1
    for codes, first_rows in encoded_columns:
        radix = len(first_rows)
        if size * radix >= 1 << 62:
            packed, size = pd.factorize(packed)[0], len(packed)
        packed, size = packed * radix + codes, size * radix
    return packed


def count_combinations(encoded_columns: list[RowCodes]) -> int:
    """Count the distinct combinations of the columns' codes."""
    if len(encoded_columns) == 1:
        return len(encoded_columns[0].first_rows)
    # Sorting is several times faster than hashing.
    return int(mask_run_starts(np.sort(_pack_codes(encoded_columns))).sum())


def number_within_groups(groups: Ints) -> Ints:
    """Return each row's 1-based position in its group."""
    return pd.Series(groups).groupby(groups).cumcount().to_numpy() + 1


def sort_rows(series_index: Ints, series_count: int, periods: list[Ints]) -> tuple[Ints | None, Ints]:
    """Sort by `series_index` and then by `periods`, which holds `ds` and optionally the cutoff.

    Return the row order, or None if the rows are already sorted, and the offsets of the series.
    """
    ds, cutoff, is_first = periods[0], periods[-1], mask_run_starts(series_index)
    starts = np.flatnonzero(is_first)
    if len(starts) == series_count:
        is_ascending = is_first[1:] | (ds[1:] > ds[:-1])
        if is_ascending.all() or (is_ascending | ((ds[1:] == ds[:-1]) & (cutoff[1:] >= cutoff[:-1]))).all():
            run_order = np.argsort(series_index[starts])
            lengths = np.diff(starts, append=len(series_index))[run_order]
            order = concatenate_ranges(starts[run_order], lengths) if (np.diff(run_order) < 0).any() else None
            return order, compute_offsets(lengths)
    key, size, offsets = series_index.copy(), series_count, compute_offsets(np.bincount(series_index))
    row_bits = len(key).bit_length()
    for values in periods:
        ranks, distinct = pd.factorize(values, sort=True)
        size *= len(distinct)
        if size << row_bits >= 1 << 63:
            return np.lexsort([*reversed(periods), series_index]), offsets
        key *= len(distinct)
        key += ranks
    # With the row index in the low bits, an in-place sort replaces argsort and is several times faster.
    key <<= row_bits
    key |= np.arange(len(key))
    key.sort()
    key &= (1 << row_bits) - 1
    return key, offsets


def gather_rows(columns: Sequence[NDArray | None], order: Ints | None, dtype: type = np.float64) -> NDArray:
    """Return a new array (n_columns, n_rows) with the rows in `order`. A column that is None is all NaN."""
    row_count = len(next(column for column in columns if column is not None) if order is None else order)
    gathered: NDArray = np.empty((len(columns), row_count), dtype)

    def copy_rows(start: int, stop: int) -> None:
        for target, column in zip(gathered[:, start:stop], columns, strict=True):
            if column is None:
                target[:] = np.nan
            elif order is not None and column.dtype == dtype and column.flags.c_contiguous:
                column.take(order[start:stop], out=target, mode="clip")
            else:
                target[:] = column[start:stop] if order is None else column[order[start:stop]]

    run_in_chunks(copy_rows, row_count, min_chunk_size=max(4 * BLOCK_SIZE // len(columns), 4096))
    return gathered
