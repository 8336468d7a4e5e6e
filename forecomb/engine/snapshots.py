"""A history with vintages as it was known on a past date."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints, compute_segment_indices, compute_segment_maxima
from forecomb.data.panel import Panel
from forecomb.data.series import Series
from forecomb.data.vintages import END_OF_TIME, Vintages
from forecomb.engine.timeline import NEVER
from forecomb.engine.walk_forward import RETUNING_GROWTH_FACTOR


class Origin(NamedTuple):
    """A forecast may use the versions with `as_of <= issue_date` of the periods with `ds <= cutoff`."""

    issue_date: int
    cutoff: int


LATEST = Origin(END_OF_TIME, END_OF_TIME)


@dataclass(frozen=True)
class VersionedHistory:
    """Builds the snapshots of `history`. Each depends only on what had been published by its origin."""

    history: Panel
    vintages: Vintages

    def take_snapshot(self, origin: Origin) -> Panel:
        """Return the rows and the raw series that were known at `origin`, with their values at that time."""
        values, rows = self.vintages.get_values_as_of(origin.issue_date), self.find_known_rows(origin)
        snapshot = replace(self.history.take(rows), y=values[self._observations[rows]], vintages=None)
        if snapshot.series is None:
            return snapshot
        series = _restore_raw_series(snapshot.series, self._raw_observations, values, origin.cutoff)
        return replace(snapshot, series=series)

    def find_known_rows(self, origin: Origin) -> Ints:
        """Return the indices of the rows whose forecasts and actual had been published at `origin`."""
        return np.flatnonzero((self._known_at <= origin.issue_date) & (self.history.ds <= origin.cutoff))

    def find_tuning_origin(self, origin: Origin) -> Origin:
        """Return the origin of the snapshot that tunes the hyperparameters for `origin`.

        It is the last date on which the known rows had grown by `RETUNING_GROWTH_FACTOR` since the previous
        such date.
        """
        rows = self.find_known_rows(origin)
        dates, issue_date, next_index = np.sort(self._known_at[rows]), NEVER, 0
        while next_index < len(dates):
            issue_date = int(dates[next_index])
            next_index = int(RETUNING_GROWTH_FACTOR * np.searchsorted(dates, issue_date, "right"))
        periods = self.history.ds[rows[self._known_at[rows] <= issue_date]]
        return Origin(issue_date, int(periods.max(initial=NEVER)))

    def count_published_rows(self, dates: Ints) -> Ints:
        """Count, for each of `dates`, the rows whose forecasts and actual had been published by then."""
        return np.searchsorted(np.sort(self._known_at), dates, "right")

    def round_to_publications(self, dates: Ints) -> Ints:
        """Return the last date up to each of `dates` on which a snapshot changed, or `NEVER`."""
        publications = np.unique(np.concatenate([[NEVER], self.vintages.as_of, self._known_at]))
        return publications[np.searchsorted(publications, dates, "right") - 1]

    @cached_property
    def _observations(self) -> Ints:
        return self.vintages.find_observations(self.history.ids, self.history.owner, self.history.ds)

    @cached_property
    def _raw_observations(self) -> Ints:
        series = self.history.series
        assert series is not None
        return self.vintages.find_observations(series.ids, compute_segment_indices(series.offsets), series.ds)

    @cached_property
    def _known_at(self) -> Ints:
        """Shape (n_rows,): the date by which both the row's forecasts and its actual had been published."""
        return np.maximum(self.vintages.first_release_dates[self._observations], self.history.issue_dates)


def select_tuning_history(history: Panel) -> Panel:
    """Return the rows that tune the current hyperparameters: all of them, unless `history` has vintages."""
    if history.vintages is None:
        return history
    versions = VersionedHistory(history, history.vintages)
    return versions.take_snapshot(versions.find_tuning_origin(LATEST))


def _restore_raw_series(series: Series, observations: Ints, values: Floats, cutoff: int) -> Series:
    """Return `series` with the published `values` of its `observations`, up to its last one by `cutoff`.

    A period without any version keeps its value. An unpublished or imputed value becomes the previous one.
    """
    series_index = compute_segment_indices(series.offsets)
    y = np.where(observations < 0, series.observed, values[observations])
    is_missing = np.isnan(y)
    is_published = (observations >= 0) & ~is_missing & (series.ds <= cutoff)
    last_periods = compute_segment_maxima(np.where(is_published, series.ds, NEVER), series.offsets, NEVER)
    sources = np.maximum.accumulate(np.where(is_missing, -1, np.arange(len(y))))
    rows = np.flatnonzero(
        (sources >= series.offsets[series_index]) & (series.ds <= last_periods[series_index])
    )
    return replace(
        series,
        offsets=np.searchsorted(rows, series.offsets),
        ds=series.ds[rows],
        y=y[sources[rows]],
        bridged=is_missing[rows],
    )
