"""Running sums within forecast windows. A window is the rows of one series that share a cutoff."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from forecomb.arrays import Bools, Floats, Ints, mask_run_starts
from forecomb.data.panel import Panel
from forecomb.engine.timeline import argsort_by_cutoff
from forecomb.jit import kernel


@dataclass(frozen=True)
class Windows:
    """The windows of a panel's rows. Arrays have the shape (n_rows,)."""

    window_index: Ints
    first_row: Ints
    """The first row of each row's window."""
    previous_row: Ints
    """The preceding row in the window, which has a lower index, or -1."""
    term_count: Ints
    """The number of the window's rows up to and including each row."""

    @classmethod
    def from_panel(cls, rows: Panel) -> Self:
        order = argsort_by_cutoff(rows)
        is_start = mask_run_starts(rows.owner[order], rows.cutoff[order])
        window_index = np.cumsum(is_start) - 1
        starts = np.flatnonzero(is_start)[window_index]
        previous_row = np.where(is_start, -1, np.roll(order, 1))
        fields = np.empty((4, rows.n_rows), np.int64)
        fields[:, order] = window_index, order[starts], previous_row, np.arange(rows.n_rows) - starts + 1
        return cls(*fields)

    def compute_running_sums(self, values: Floats | Bools) -> Floats:
        """Sum `values` (..., n_rows) over each window's rows up to each row. NaN propagates."""
        return self._accumulate(values, use_maximum=False)

    def compute_running_maxima(self, values: Floats) -> Floats:
        """Return the running maxima of `values` (..., n_rows) within each window. NaN stays NaN."""
        return self._accumulate(values, use_maximum=True)

    def mask_complete_sums(self, step: Ints, first_step: int | None) -> Bools:
        """Return whether each row's window has every step from `first_step` up to the row's `step`."""
        if first_step is None:
            return np.ones(len(step), bool)
        return self.compute_running_sums(step != first_step + self.term_count - 1) == 0

    def _accumulate(self, values: Floats | Bools, *, use_maximum: bool) -> Floats:
        result = np.array(values, np.float64, order="C")
        _accumulate_in_place(np.atleast_2d(result), self.previous_row, use_maximum)
        return result


def sum_panel(rows: Panel, windows: Windows) -> Panel:
    """Return `rows` with running sums as its actuals and forecasts. Quantiles do not add up."""
    return replace(
        rows.points(),
        y=windows.compute_running_sums(rows.y),
        forecasts=windows.compute_running_sums(rows.forecasts),
    )


def select_complete_sums(rows: Panel, first_step: int | None) -> Panel:
    """Return `rows` without those that follow a missing step of their window."""
    is_complete = Windows.from_panel(rows).mask_complete_sums(rows.step, first_step)
    return rows if is_complete.all() else rows.take(np.flatnonzero(is_complete))


def expand_to_windows(rows: Panel, indices: Ints) -> Ints:
    """Return the ascending indices of all `rows` that share a window with a row at `indices`."""
    window_index = Windows.from_panel(rows).window_index
    return np.flatnonzero(np.isin(window_index, window_index[indices]))


@kernel
def _accumulate_in_place(values: Floats, previous_row: Ints, use_maximum: bool) -> None:
    for vector in values:
        for row in range(len(previous_row)):
            if previous_row[row] >= 0:
                previous = vector[previous_row[row]]
                if not use_maximum:
                    vector[row] += previous
                elif previous > vector[row]:
                    vector[row] = previous
