"""A user's frame or file as an immutable collection of pandas columns."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from forecomb.arrays import Bools, Floats, Ints
from forecomb.errors import InputError, make_unknown_name_error, warn_about_input
from forecomb.tables.columns.labels import Labels, read_labels
from forecomb.tables.columns.libraries import LEVEL_SEPARATOR, MULTI_INDEX_RULES
from forecomb.tables.columns.names import normalize_column_name
from forecomb.tables.columns.numbers import convert_to_numbers
from forecomb.tables.columns.rows import RowCodes, count_combinations, encode_rows
from forecomb.tables.files.reading import (
    convert_arrow_to_pandas,
    move_index_to_columns,
    read_arrow_backed_table,
)
from forecomb.tables.options import TableOptions
from forecomb.tables.plan import UnusedReason


class Diagnostics:
    """A log of the input that was excluded or imputed, for the table's description."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add_note(self, message: str) -> None:
        self.messages.append(message)

    def warn(self, message: str) -> None:
        """Add `message` to the log and emit it as an `InputWarning`."""
        self.add_note(message)
        warn_about_input(message)


class InputTable:
    """The columns of a frame or a file, keyed by their names as text.

    Each column's `name` attribute is the user's original label. Methods that change rows or columns return
    a new table, which shares `diagnostics` with this one.
    """

    def __init__(self, source: Any, options: TableOptions, *, is_sheet_optional: bool = False) -> None:
        """Load `source`. With `is_sheet_optional`, `options.sheet` is ignored for a one-sheet workbook."""
        self.is_file = isinstance(source, str | os.PathLike)
        self._is_pandas = isinstance(source, pd.DataFrame | pd.Series)
        self.is_polars = False
        self.polars_dtypes: Mapping[str, Any] = {}
        """The dtypes of the polars columns whose type does not survive conversion to pandas."""
        self.diagnostics = Diagnostics()
        self.ignored: Mapping[str, UnusedReason] = {}
        """The columns that reshaping removed, each with the reason."""
        if self.is_file:
            frame = read_arrow_backed_table(
                source, options, self.diagnostics.warn, is_sheet_optional=is_sheet_optional
            )
        elif isinstance(source, pd.Series):
            frame = source.to_frame("y" if source.name is None else source.name)
        elif isinstance(source, pd.DataFrame):
            frame = source
        else:
            frame, self.is_polars, self.polars_dtypes = _convert_to_pandas(source)
        columns = _split_columns(frame)
        is_blank = _find_blank_rows(columns, len(frame) if columns else 0)
        if is_blank.all():
            raise InputError("The table has no rows.")
        self._original_rows: Ints | None = None
        if is_blank.any():
            self._original_rows = np.flatnonzero(~is_blank)
            columns = {name: column.iloc[self._original_rows] for name, column in columns.items()}
        self._set_columns(columns)

    def _set_columns(self, columns: Mapping[str, pd.Series]) -> None:
        self.columns = columns
        self.n_rows = max(map(len, columns.values()), default=0)
        self._label_cache: dict[str, Labels] = {}
        self._by_normalized_name: dict[str, list[str]] = {}
        for name in columns:
            self._by_normalized_name.setdefault(normalize_column_name(name), []).append(name)

    def with_columns(self, columns: Mapping[str, pd.Series]) -> Self:
        """Return a table of only these `columns`."""
        table = copy(self)
        table._set_columns(columns)
        if table.n_rows != self.n_rows:
            table._original_rows = None
        return table

    def with_ignored(self, ignored: Mapping[str, UnusedReason]) -> Self:
        """Return a table that also lists the removed columns `ignored`."""
        table = copy(self)
        table.ignored = {**self.ignored, **ignored}
        return table

    def take_rows(self, rows: Ints) -> Self:
        """Return a table of these `rows`. Messages still use the row numbers of the user's table."""
        table = copy(self)
        table.columns = {name: column.iloc[rows] for name, column in self.columns.items()}
        table.n_rows = len(rows)
        table._original_rows = rows if self._original_rows is None else self._original_rows[rows]
        table._label_cache = {}
        return table

    def drop_rows(self, rows: Ints) -> Self:
        return self.take_rows(np.delete(np.arange(self.n_rows), rows))

    def get_columns(self, names: Iterable[str]) -> list[pd.Series]:
        return [self.columns[name] for name in names]

    def list_names_except(self, excluded: Iterable[str]) -> list[str]:
        excluded = set(excluded)
        return [name for name in self.columns if name not in excluded]

    def read_numbers(self, name: str, options: TableOptions) -> Floats:
        return np.asarray(convert_to_numbers(self.columns[name], options.decimal, self.format_row), float)

    def encode_labels(self, name: str) -> Labels:
        """Return the labels of column `name`. They are cached, since inference and parsing both need them."""
        if name not in self._label_cache:
            self._label_cache[name] = read_labels(self.columns[name])
        return self._label_cache[name]

    def count_distinct(self, names: list[str], cache: dict[str, RowCodes] | None = None) -> int:
        """Count the distinct rows of the columns `names`. Pass one `cache` to encode each column once."""
        cache = {} if cache is None else cache
        cache |= {name: encode_rows([self.columns[name]]) for name in names if name not in cache}
        return count_combinations([cache[name] for name in names])

    def format_row(self, row: int) -> str:
        """Format the index `row` for a message, as a row number of the user's table."""
        return f"data row {1 + (row if self._original_rows is None else self._original_rows[row])}"

    def find_column(self, name: object) -> str | None:
        """Return the column `name`, or else the only column with the same normalized name, or None."""
        text = str(name).strip()
        if text in self.columns:
            return text
        matches = self._by_normalized_name.get(normalize_column_name(text), [])
        return matches[0] if len(matches) == 1 else None

    def require_column(self, name: object) -> str:
        """Return the result of `find_column`, and raise `InputError` if there is none."""
        if (match := self.find_column(name)) is None:
            raise make_unknown_name_error("column", name, self.columns)
        return match

    def find_by_aliases(self, aliases: Iterable[str]) -> list[str]:
        """Return the columns whose normalized name is in `aliases`, in the order of `aliases`."""
        matches = []
        for alias in aliases:
            if names := self._by_normalized_name.get(alias):
                matches += sorted(names, key=lambda name: (name != alias, name))
        return matches

    def take_ids(self, options: TableOptions, rows: Ints) -> pd.Index:
        """Return the user's ids in `rows`, as a MultiIndex if there are several id columns."""
        levels = [self.take_cells(name, rows) for name in options.id_cols] or [pd.Index(["series"])]
        return pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]

    def take_cells(self, name: str, rows: Ints) -> pd.Index:
        """Return `rows` of column `name` under its original label, in the dtype that results should have."""
        column = self.columns[name]
        cells, dtype = column.array.take(rows), column.dtype
        if isinstance(dtype, pd.StringDtype) and not self._is_pandas and not self.is_polars:
            cells, dtype = pa.array(cells).to_pandas().array, None
        return pd.Index(cells, dtype, copy=False, name=column.name, tupleize_cols=False)


def _split_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the columns and the meaningful index levels of `frame`, keyed by their stripped names."""
    if frame.columns.nlevels > 1:
        frame = frame.set_axis(list(map(_flatten_label, frame.columns)), axis=1)
    frame = move_index_to_columns(frame)
    names = [str(label).strip() for label in frame.columns]
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise InputError(f"The table has {count} columns named {name!r}.")
    return dict(zip(names, (column for _, column in frame.items()), strict=True))


def _flatten_label(label: tuple) -> str:
    """Join the nonempty levels of a MultiIndex `label`. Several must have a form in `MULTI_INDEX_RULES`."""
    levels = [str(level) for level in label if level != ""]
    name = LEVEL_SEPARATOR.join(levels)
    if len(levels) > 1 and not any(re.fullmatch(rule.pattern, name) for rule in MULTI_INDEX_RULES):
        raise InputError(
            f"The table has several levels of column names, as in {label!r}, and they are not sktime's "
            "quantiles or intervals. Flatten them to one."
        )
    return name


def _find_blank_rows(columns: Mapping[str, pd.Series], row_count: int) -> Bools:
    """Return a mask of the rows in which every cell is missing or whitespace."""
    candidates = np.arange(row_count)
    # Typed columns are fast to test and usually eliminate every candidate, so object columns come last.
    for column in sorted(columns.values(), key=lambda column: column.dtype == object):
        if not len(candidates):
            break
        cells = column if len(candidates) == row_count else column.iloc[candidates]
        is_missing = np.asarray(pd.isna(cells.array))
        if cells.dtype == object:
            is_missing = is_missing | np.array([isinstance(cell, str) and not cell.strip() for cell in cells])
        candidates = candidates[is_missing]
    is_blank = np.zeros(row_count, bool)
    is_blank[candidates] = True
    return is_blank


def _convert_to_pandas(source: Any) -> tuple[pd.DataFrame, bool, Mapping[str, Any]]:
    """Return `source` as a pandas frame, whether it is a polars frame, and the polars dtypes to restore."""
    import narwhals as nw

    frame = nw.from_native(source, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        raise InputError(f"Expected a pandas or polars frame or a path, not {type(source).__name__}.")
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    is_polars, polars_dtypes = frame.implementation.is_polars(), {}
    if is_polars:
        lossy = [name for name, dtype in frame.schema.items() if dtype in (nw.Enum, nw.Int128, nw.UInt128)]
        polars_dtypes = frame.select(lossy).to_native().schema
        frame = nw.from_native(_cast_to_arrow_dtypes(frame.to_native()))
    try:
        return convert_arrow_to_pandas(frame.to_arrow()), is_polars, polars_dtypes
    except pa.ArrowException as error:
        raise InputError(f"The frame has a column with an unsupported dtype: {error}") from error


def _cast_to_arrow_dtypes(frame: Any) -> Any:
    """Cast the columns of a polars `frame` that Arrow cannot represent: Object and 128-bit integers.

    An integer column becomes Int64 if its values fit. Any other such column becomes text.
    """
    import polars as pl

    for name, dtype in frame.schema.items():
        if dtype in (pl.Int128, pl.UInt128):
            narrowed = frame[name].cast(pl.Int64, strict=False)
            is_lossless = narrowed.null_count() == frame[name].null_count()
            frame = frame.with_columns(narrowed if is_lossless else frame[name].cast(pl.String))
        elif dtype == pl.Object or (dtype.is_nested() and not _is_arrow_compatible(frame[name])):
            texts = [None if cell is None else str(cell) for cell in frame[name].to_list()]
            frame = frame.with_columns(pl.Series(name, texts, pl.String))
    return frame


def _is_arrow_compatible(polars_column: Any) -> bool:
    try:
        polars_column.clear().to_arrow()
    except pa.ArrowException:
        return False
    return True
