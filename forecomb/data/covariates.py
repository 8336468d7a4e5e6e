"""The covariates of a `Series`, as flat arrays."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from forecomb.arrays import Floats, Ints, concatenate_ranges


@dataclass(frozen=True)
class Covariates:
    """Known, past-only and static covariates. Truncating a `Series` truncates them to the same cutoff."""

    known: Floats
    """(n_values, n_known): covariates known in advance, in the row order of `Series.y`. Never NaN."""
    ahead: Floats
    """(n_series, horizon, n_known): the same covariates for the periods after the end of each series."""
    past: Floats
    """(n_values, n_past): covariates observed only at the end of their period. NaN before the first value."""
    static: Floats
    """(n_series, n_static): covariates that are constant within a series. NaN where missing."""
    known_names: tuple[str, ...] = ()
    past_names: tuple[str, ...] = ()
    static_names: tuple[str, ...] = ()
    categorical: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The labels of each categorical covariate, whose values are indices into them."""
    calendar: frozenset[str] = frozenset()
    """The subset of `known_names` that is derived from the timestamps."""

    def select_prefixes(self, offsets: Ints, indices: Ints, lengths: Ints) -> Self:
        """Return the covariates of the first `lengths` values of the series at `indices`.

        `offsets` is `Series.offsets` before the selection. `ahead` moves to the periods after each new end.
        """
        starts, stops = offsets[indices], offsets[indices + 1]
        future_rows = (starts + lengths)[:, None] + np.arange(self.ahead.shape[1])
        steps_after_end = future_rows - stops[:, None]
        is_in_history = steps_after_end < 0
        ahead = self.ahead[indices[:, None], np.maximum(steps_after_end, 0)]
        ahead[is_in_history] = self.known[future_rows[is_in_history]]
        rows = concatenate_ranges(starts, lengths)
        return replace(
            self, known=self.known[rows], ahead=ahead, past=self.past[rows], static=self.static[indices]
        )

    def build_design_matrix(self) -> Floats:
        """Return the known covariates of a single series as (n_values + horizon, n_columns).

        Calendar covariates are excluded. Categorical ones are one-hot encoded without their first label.
        """
        values = np.vstack([self.known, self.ahead[0]])
        columns = [np.empty((len(values), 0))]
        for name, column in zip(self.known_names, values.T[:, :, None], strict=True):
            if name not in self.calendar:
                labels = self.categorical.get(name)
                columns.append(column if labels is None else column == np.arange(1, len(labels)))
        return np.hstack(columns)

    def compute_digest(self) -> str:
        """Compute the hexadecimal SHA-256 of all names, roles and values."""
        header = [
            self.known_names,
            self.past_names,
            self.static_names,
            self.categorical,
            sorted(self.calendar),
        ]
        hasher = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
        for values in (self.known, self.ahead, self.past, self.static):
            hasher.update(np.ascontiguousarray(values, "<f8").ravel().data)
        return hasher.hexdigest()
