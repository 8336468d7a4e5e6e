"""Raw series of any lengths, as flat arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import (
    Bools,
    Floats,
    Ints,
    compute_offsets,
    compute_segment_indices,
    concatenate_ranges,
    sum_segments,
)
from forecomb.data.covariates import Covariates


@dataclass(frozen=True)
class Series:
    """Series i is `y[offsets[i]:offsets[i + 1]]`, finite and in time order. It may be empty."""

    ids: NDArray
    offsets: Ints
    ds: Ints
    """Integer periods, or dates as nanoseconds since 1970."""
    y: Floats
    dated: bool = False
    """Whether the series share a calendar: of dates, or of counts such as years."""
    seasons: tuple[int, ...] = (1,)
    """Seasonal periods. The first is the m of MASE and Naive2."""
    bridged: Bools | None = None
    """Whether each value is imputed. Imputed values are derived from earlier ones, and are never scored."""
    covariates: Covariates | None = None
    time_zone: str | None = None
    """The time zone of the input timestamps, if they had one. `ds` is then in UTC."""
    has_integer_periods: bool = False
    """Whether `ds` is known to hold integers of any size, although the series are `dated`."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @cached_property
    def has_dates(self) -> bool:
        """Whether `ds` holds nanoseconds. Counts such as years would all lie in the first second of 1970."""
        if self.has_integer_periods:
            return False
        return self.dated and bool(self.ds.min(initial=0) < 0 or self.ds.max(initial=0) >= 10**9)

    @property
    def observed(self) -> Floats:
        """The values to score against: NaN where they are imputed."""
        return self.y if self.bridged is None else np.where(self.bridged, np.nan, self.y)

    def values(self, index: int) -> Floats:
        return self.y[self.offsets[index] : self.offsets[index + 1]]

    def head(self, lengths: Ints) -> Self:
        """Return the first `lengths[i]` values of each series."""
        return self.select_prefixes(np.arange(len(self)), np.clip(lengths, 0, self.lengths))

    def select(self, indices: Ints) -> Self:
        """Return the series at `indices`, in that order."""
        return self.select_prefixes(indices, self.lengths[indices])

    def truncate_at(self, last_periods: Ints) -> Self:
        """Return series i up to and including the period `last_periods[i]`."""
        return self.head(
            sum_segments(self.ds <= last_periods[compute_segment_indices(self.offsets)], self.offsets)
        )

    def select_prefixes(self, indices: Ints, lengths: Ints) -> Self:
        """Return the first `lengths` values of the series at `indices`."""
        rows = concatenate_ranges(self.offsets[indices], lengths)
        bridged = None if self.bridged is None else self.bridged[rows]
        covariates = self.covariates and self.covariates.select_prefixes(self.offsets, indices, lengths)
        truncated = replace(
            self, ids=self.ids[indices], offsets=compute_offsets(lengths), covariates=covariates
        )
        return replace(truncated, ds=self.ds[rows], y=self.y[rows], bridged=bridged)
