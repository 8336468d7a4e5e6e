"""The rows of a backtest: which series is forecast at which origin, and for which periods."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.backtest.series_kinds import SERIES_KINDS
from forecomb.backtest.spec import ModelSpec
from forecomb.data.series import Series
from forecomb.errors import InputError
from forecomb.scoring.metrics import mase_scales
from forecomb.tables.datasets import MIN_TRAINING_LENGTH


class GridRows(NamedTuple):
    """Rows in `Panel` order. The first three fields index an array (n_series, n_origins, horizon)."""

    series_index: Ints
    origin_index: Ints
    step_index: Ints
    ds: Ints
    cutoff: Ints
    y: Floats

    @property
    def cell_indices(self) -> tuple[Ints, Ints, Ints]:
        return self.series_index, self.origin_index, self.step_index


@dataclass(frozen=True)
class BacktestGrid:
    """The series, origins and steps of one backtest."""

    series: Series
    horizon: int
    origins: tuple[int, ...]
    """The number of periods before the end of each series, earliest origin first."""
    future_ds: Ints
    seed: int
    levels: tuple[float, ...] = ()
    _kind_masks: dict[str, Bools | bool] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def context_lengths(self) -> Ints:
        """(n_series, n_origins): the number of values up to each origin, or 0 if they are too few."""
        origins = np.array(self.origins)
        lengths = self.series.lengths[:, None] - origins
        return np.where((lengths >= MIN_TRAINING_LENGTH) | (origins == 0), lengths, 0)

    @cached_property
    def scales(self) -> Floats:
        """(n_series, n_origins): the MASE scale of the values up to each origin."""
        return np.stack(
            [mase_scales(self.series.head(lengths)) for lengths in self.context_lengths.T], axis=1
        )

    def is_eligible(self, spec: ModelSpec) -> Bools:
        """Return whether each series passes the options `only` and `unless` of `spec`."""
        only, unless = spec.preprocessing.only, spec.preprocessing.unless
        return (self._has_any_kind(only) | (not only)) & ~self._has_any_kind(unless)

    def _has_any_kind(self, kinds: str | list[str] | None) -> Bools:
        mask = np.zeros(len(self.series), bool)
        for kind in filter(None, kinds if isinstance(kinds, list) else [kinds]):
            if kind not in self._kind_masks:
                self._kind_masks[kind] = SERIES_KINDS[kind](self.series)
            mask |= self._kind_masks[kind]
        return mask

    def build_rows(self, series_indices: Ints, origin_indices: Ints) -> GridRows:
        """Return the rows of the selected series and origins, with indices relative to that selection.

        Only origin 0 has rows after the end of a series. An imputed period has no row.
        """
        series = self.series
        # The (origin, step) pairs that all series share, sorted by target period and then by origin.
        origin_index, step_index = np.indices((len(origin_indices), self.horizon)).reshape(2, -1)
        origin = np.array(self.origins)[origin_indices][origin_index]
        steps_after_end = step_index + 1 - origin
        order = np.lexsort((origin_index, steps_after_end))
        order = order[(steps_after_end[order] <= 0) | (origin[order] == 0)]

        has_context = self.context_lengths[np.ix_(series_indices, origin_indices)] > 0
        series_index, pair_rank = np.nonzero(has_context[:, origin_index[order]])
        pair_index = order[pair_rank]
        last_rows = series.offsets[series_indices + 1] - 1
        if series.bridged is not None:
            is_imputed = series.bridged[last_rows[series_index] + np.minimum(steps_after_end[pair_index], 0)]
            is_kept = (steps_after_end[pair_index] > 0) | ~is_imputed
            series_index, pair_index = series_index[is_kept], pair_index[is_kept]

        last_row = last_rows[series_index]
        is_future = steps_after_end[pair_index] > 0
        target_row = last_row + np.minimum(steps_after_end[pair_index], 0)
        future_ds = self.future_ds[series_indices[series_index], step_index[pair_index]]
        return GridRows(
            series_index=series_index,
            origin_index=origin_index[pair_index],
            step_index=step_index[pair_index],
            ds=np.where(is_future, future_ds, series.ds[target_row]),
            cutoff=series.ds[last_row - origin[pair_index]],
            y=np.where(is_future, np.nan, series.y[target_row]),
        )


def resolve_future_periods(series: Series, horizon: int, future_ds: Ints | None) -> Ints:
    """Validate `future_ds` (n_series, horizon). If it is None, repeat the last step of each series."""
    nonempty_indices = np.flatnonzero(series.lengths)
    last_rows = series.offsets[nonempty_indices + 1] - 1
    last_periods, expected_shape = series.ds[last_rows], (len(series), horizon)
    if future_ds is None:
        steps = np.where(series.lengths[nonempty_indices] > 1, last_periods - series.ds[last_rows - 1], 1)
        periods = np.zeros(expected_shape, np.int64)
        periods[nonempty_indices] = last_periods[:, None] + steps[:, None] * np.arange(1, horizon + 1)
    else:
        periods = np.asarray(future_ds)
        if periods.shape != expected_shape or periods.dtype.kind not in "iu":
            raise InputError(
                f"future_ds must be an integer array of shape {expected_shape}, "
                f"not {periods.dtype} of shape {periods.shape}."
            )
        periods = np.ascontiguousarray(periods, np.int64)
    sequences = np.column_stack([last_periods, periods[nonempty_indices]])
    if (sequences[:, 1:] <= sequences[:, :-1]).any():
        raise InputError("future_ds must increase strictly from the last period of each series.")
    return periods
