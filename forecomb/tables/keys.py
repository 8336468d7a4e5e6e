"""The keys of a table's rows in canonical order: by the text of the id, then by period, then by cutoff."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Bools, Ints, compute_segment_indices
from forecomb.errors import InputError
from forecomb.tables.time.encoding import TimeEncoding


@dataclass(frozen=True)
class RowKeys:
    """Rows `offsets[i]:offsets[i + 1]` belong to series `ids[i]`."""

    ids: NDArray
    offsets: Ints
    ds: Ints
    cutoff: Ints | None
    order: Ints | None
    """The index in the table of each row, or None if the table is in canonical order."""
    clock: TimeEncoding
    date_options: Mapping[str, Any]
    """The values of `dayfirst` and `date_format` that the time column revealed."""
    label_cycle: int | None
    """The number of period labels per year, if the labels include the year."""
    has_ids: bool
    is_cutoff_relative: bool = False
    """Whether `cutoff` holds the negated horizon, which gives the same sort order."""

    def take(self, rows: Ints) -> Self:
        """Return the keys of `rows`, which must be ascending."""
        cutoff = None if self.cutoff is None else self.cutoff[rows]
        offsets = np.searchsorted(rows, self.offsets)
        return replace(
            self, offsets=offsets, ds=self.ds[rows], cutoff=cutoff, order=self.get_table_rows(rows)
        )

    def get_table_rows(self, rows: Ints) -> Ints:
        """Convert indices in canonical order to indices in the table."""
        return rows if self.order is None else self.order[rows]

    def find_rows(self, series_index: Ints, ds: Ints) -> Ints:
        """Return the row of each (`series_index`, `ds`) pair, or -1. No period may be repeated."""
        index = pd.MultiIndex.from_arrays([compute_segment_indices(self.offsets), self.ds])
        return index.get_indexer(pd.MultiIndex.from_arrays([series_index, ds]))

    def has_previous_row(self) -> Bools:
        """Return a mask of the rows that are not the first of their series."""
        mask = np.ones(len(self.ds), bool)
        mask[self.offsets[:-1]] = False
        return mask

    def find_repeats(self, *, with_cutoff: bool) -> Bools:
        """Return a mask of the rows with the previous row's series, period and, if `with_cutoff`, cutoff."""
        is_repeat = self.has_previous_row()
        is_repeat[1:] &= self.ds[1:] == self.ds[:-1]
        if with_cutoff and self.cutoff is not None:
            is_repeat[1:] &= self.cutoff[1:] == self.cutoff[:-1]
        return is_repeat

    def format_series(self, row: int) -> str:
        series_index = np.searchsorted(self.offsets, row, "right") - 1
        return f"series {self.ids[series_index]!r}" if self.has_ids else "the series"

    def format_row(self, row: int) -> str:
        """Format the series, period and cutoff of `row` for a message."""
        prefix = "" if self.clock.has_dates else "period "
        location = f"{self.format_series(row)} at {prefix}{self.clock.format_period(self.ds[row])}"
        if self.cutoff is None:
            return location
        if self.is_cutoff_relative:
            return f"{location} (horizon {-self.cutoff[row]})"
        return f"{location} (cutoff {self.clock.format_period(self.cutoff[row])})"

    def format_first_row(self, mask: Bools) -> str:
        return self.format_row(int(mask.argmax()))

    def format_table_row(self, table_row: int) -> str:
        """Apply `format_row` to a row given by its index in the table."""
        return (
            self.format_row(table_row)
            if self.order is None
            else self.format_first_row(self.order == table_row)
        )

    def raise_if_any(self, is_invalid: Bools, problem: str, advice: str = "") -> None:
        """Raise an `InputError` that names the first row for which `is_invalid` is true, if there is one."""
        if is_invalid.any():
            raise InputError(f"{problem} for {self.format_first_row(is_invalid)}. {advice}".strip())
