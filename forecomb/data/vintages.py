"""Every published version of the actuals, as flat arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints, compute_segment_indices, mask_run_starts

END_OF_TIME = np.iinfo(np.int64).max
"""A date by which every version has been published."""


@dataclass(frozen=True)
class Vintages:
    """Versions of actuals, sorted by series, period and publication date. Arrays are (n_versions,).

    The series are identified by `ids` and not by a panel's indices, so a panel can be reordered without
    them, and versions can precede the first forecast of their series. An *observation* is a (series, period)
    pair. Arrays by observation have one extra element at the end, which the index -1 selects.
    """

    ids: NDArray
    """Shape (n_series,), sorted."""
    series_index: Ints
    ds: Ints
    as_of: Ints
    """The publication date, in the units of `ds`."""
    y: Floats
    """Never NaN."""

    @classmethod
    def from_versions(cls, ids: NDArray, series_index: Ints, ds: Ints, as_of: Ints, y: Floats) -> Self:
        """Sort versions and drop those that are NaN. Of several with the same keys, the last is kept.

        `series_index` points into `ids`, which may have duplicates.
        """
        id_codes, distinct_ids = pd.factorize(np.asarray(ids, object), sort=True)
        series_index = id_codes.astype(np.int64)[series_index]
        order = np.lexsort((as_of, ds, series_index))
        order = order[~np.isnan(y[order])]
        order = order[np.roll(mask_run_starts(series_index[order], ds[order], as_of[order]), -1)]
        return cls(distinct_ids, series_index[order], ds[order], as_of[order], y[order])

    def merge(self, other: Vintages) -> Self:
        """Return the versions of both. Where their keys are equal, the value of `other` is kept."""
        return self.from_versions(
            np.append(self.ids, other.ids),
            np.append(self.series_index, other.series_index + len(self.ids)),
            np.append(self.ds, other.ds),
            np.append(self.as_of, other.as_of),
            np.append(self.y, other.y),
        )

    @cached_property
    def first_versions(self) -> Ints:
        """Shape (n_observations,): the index of each observation's first version."""
        return np.flatnonzero(mask_run_starts(self.series_index, self.ds))

    @property
    def observation_index(self) -> Ints:
        """Shape (n_versions,): the observation of each version."""
        return compute_segment_indices(np.append(self.first_versions, len(self.y)))

    @property
    def first_release_dates(self) -> Ints:
        """By observation: the date of its first version."""
        return np.append(self.as_of[self.first_versions], END_OF_TIME)

    @property
    def first_release_values(self) -> Floats:
        """By observation: the value of its first version."""
        return np.append(self.y[self.first_versions], np.nan)

    def get_values_as_of(self, date: int = END_OF_TIME) -> Floats:
        """Return, by observation, the value of the last version with `as_of <= date`, or NaN."""
        counts = np.add.reduceat(self.as_of <= date, self.first_versions, dtype=np.int64)
        return np.append(np.where(counts > 0, self.y[self.first_versions + counts - 1], np.nan), np.nan)

    def find_observations(self, ids: NDArray, series_index: Ints, ds: Ints) -> Ints:
        """Return the observation of each period `ds` of the series `ids[series_index]`, or -1."""
        id_indices = pd.Index(self.ids, dtype=object).get_indexer(pd.Index(ids, dtype=object))
        return self._observation_keys.get_indexer(pd.MultiIndex.from_arrays([id_indices[series_index], ds]))

    @cached_property
    def _observation_keys(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays([keys[self.first_versions] for keys in (self.series_index, self.ds)])
