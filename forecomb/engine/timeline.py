"""A common time axis for the series of a panel, which defines what was available at each origin."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from forecomb.arrays import Ints, compute_segment_maxima
from forecomb.data.panel import Panel

NEVER = np.iinfo(np.int64).min


@dataclass(frozen=True)
class Timeline:
    """Map each series' periods to a common time.

    Dated series share their calendar. Other series are aligned so that each one ends at time 0.
    """

    zero_periods: Ints
    """Shape (n_series,): the period that maps to time 0."""
    now: int
    """The time of the last actual."""

    @classmethod
    def from_history(cls, history: Panel) -> Self:
        """Return the timeline of `history`."""
        return cls.from_last_periods(get_last_periods(history), history.dated)

    @classmethod
    def from_last_periods(cls, last_periods: Ints, dated: bool, rows: Panel | None = None) -> Self:
        """Return the timeline of series whose actuals end at `last_periods` (n_series,).

        A series without actuals is aligned by its last cutoff in `rows`.
        """
        if dated:
            return cls(np.zeros_like(last_periods), int(last_periods.max(initial=NEVER)))
        last_cutoffs = 0 if rows is None else compute_segment_maxima(rows.cutoff, rows.offsets, 0)
        return cls(np.where(last_periods == NEVER, last_cutoffs, last_periods), 0)

    def get_availability_times(self, panel: Panel) -> Ints:
        """Return the time at which each row's actual became available."""
        return panel.ds - self.zero_periods[panel.owner]

    def get_origins(self, panel: Panel) -> Ints:
        """Return the time at which each row was forecast."""
        return panel.cutoff - self.zero_periods[panel.owner]

    def truncate_raw_series(self, panel: Panel, time: int) -> Panel:
        """Return `panel` without the values of its raw series that come after `time`."""
        if panel.series is None:
            return panel
        return replace(panel, series=panel.series.truncate_at(self.zero_periods + time))


def argsort_by_cutoff(rows: Panel) -> Ints:
    """Return the row indices sorted by series and then by cutoff."""
    if ((rows.cutoff[1:] < rows.cutoff[:-1]) & (rows.owner[1:] == rows.owner[:-1])).any():
        return np.lexsort((rows.cutoff, rows.owner))
    return np.arange(rows.n_rows)


def get_last_periods(history: Panel) -> Ints:
    """Return the last period of each series, or `NEVER` for a series without rows."""
    last_periods = np.full(history.n_series, NEVER)
    is_nonempty = history.lengths > 0
    last_periods[is_nonempty] = history.ds[history.offsets[1:][is_nonempty] - 1]
    return last_periods
