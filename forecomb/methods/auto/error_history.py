"""Track exponentially decayed sums of each series' errors and actuals, and derive the correction's features.

An error is `y − median forecast`, so a series' sums depend on its own rows alone. The features of a row must
use the sums as of its cutoff. The sums therefore stop at the earliest cutoff that later rows may have, and
the observations after it are buffered.

For each of the half-lives there are three features:

1. the mean error, Σ w·clip(error) / (Σ w + _PRIOR_ROW_COUNT);
2. the same over the errors at the row's horizon step;
3. the row's median forecast minus the mean actual, Σ w·y / Σ w.

The last two features are the mean absolute error and the dispersion of the row's forecasts.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints, compute_segment_indices, interleave_segments, pad_with_zeros
from forecomb.data.panel import Panel
from forecomb.engine.timeline import NEVER, argsort_by_cutoff
from forecomb.jit import inner_kernel, kernel
from forecomb.threads import run_in_chunks

# Tuned constants, chosen on the real pools, the validation periods of M3 and M4, and simulated pools.
# The short, medium and long half-life, in periods. The mean absolute error uses the medium one.
_HALF_LIVES = (0.5, 8.0, 64.0)
# An error is clipped at this multiple of the mean absolute error.
_MAX_ERROR_RATIO = 2.0
# The dispersion feature is capped at this multiple of the mean absolute error.
_MAX_DISPERSION_RATIO = 5
# A mean error is shrunk by this many pseudo-rows with zero error.
_PRIOR_ROW_COUNT = 2.0
# The decay of the level features per period of extrapolation.
_LEVEL_DECAY = 0.5
# All features fade to 0 as the median forecast leaves the range of the series' past actuals and medians,
# between these distances in units of that range.
_FADE_START = 0.5
_FADE_END = 1.0

# Later horizon steps share the sums of this one.
_MAX_STEP = 168
_MIN_SERIES_PER_THREAD = 1000

_DECAYS = tuple(0.5 ** (1 / half_life) for half_life in _HALF_LIVES)
_N_DECAYS = len(_DECAYS)
_MEDIUM, _LONG = 1, 2
_STEP_WEIGHT, _STEP_ERROR = range(2)
N_FEATURES = 3 * _N_DECAYS + 2
MAE_FEATURE = N_FEATURES - 2
_DISPERSION_FEATURE = N_FEATURES - 1

_SERIES_SUMS_DTYPE = np.dtype(
    [
        ("weight", np.float64, _N_DECAYS),
        ("error", np.float64, _N_DECAYS),
        ("absolute_error", np.float64, _N_DECAYS),
        ("y", np.float64, _N_DECAYS),
        ("min_value", np.float64),
        ("max_value", np.float64),
        ("period_count", np.int64),
        ("first_ds", np.int64),
        ("last_ds", np.int64),
        ("max_step", np.int64),
    ]
)


class Observations(NamedTuple):
    """Rows with known actuals, as arrays of shape (n_rows,)."""

    ds: Ints
    step: Ints
    y: Floats
    medians: Floats


class _Queries(NamedTuple):
    """The rows to compute features for. Rows `offsets[i]:offsets[i + 1]` belong to `series_indices[i]`."""

    series_indices: Ints
    offsets: Ints
    cutoff_order: Ints
    """The row indices, sorted by cutoff within each series."""
    ds: Ints
    cutoff: Ints
    step: Ints
    medians: Floats
    dispersions: Floats


class ErrorHistory(NamedTuple):
    """The decayed sums and buffered observations of each series. It is a tuple so that kernels accept it."""

    series_sums: NDArray
    """Shape (n_series,), records of `_SERIES_SUMS_DTYPE`."""
    step_sums: Floats
    """Shape (n_series, n_steps, 2, n_decays): the sums of weights and of errors at each horizon step."""
    summed_until: Ints
    """Shape (n_series,): the last `ds` that the sums cover."""
    buffer_offsets: Ints
    buffer: Observations
    """The observations after `summed_until`, partitioned into series by `buffer_offsets`."""

    @classmethod
    def create_empty(cls) -> ErrorHistory:
        no_integers, no_floats = np.zeros(0, np.int64), np.zeros(0)
        return cls(
            series_sums=np.zeros(0, _SERIES_SUMS_DTYPE),
            step_sums=np.zeros((0, 1, 2, _N_DECAYS)),
            summed_until=no_integers,
            buffer_offsets=np.zeros(1, np.int64),
            buffer=Observations(no_integers, no_integers, no_floats, no_floats),
        )

    def is_ahead_of(self, rows: Panel) -> bool:
        """Return whether the sums already cover actuals after the cutoff of any of `rows`."""
        is_known_series = rows.owner < len(self.summed_until)
        return bool((rows.cutoff[is_known_series] < self.summed_until[rows.owner[is_known_series]]).any())

    def buffer_rows(self, rows: Panel, medians: Floats) -> ErrorHistory:
        """Return a copy with the later `rows` appended to the buffer. `rows` may have more series."""
        offsets, buffer = rows.offsets, Observations(rows.ds, rows.step, rows.y, medians)
        new_series_count = rows.n_series - len(self.series_sums)
        if len(self.buffer.y):
            offsets, order = interleave_segments(
                np.pad(self.buffer_offsets, (0, new_series_count), "edge"), offsets
            )
            column_pairs = zip(self.buffer, buffer, strict=True)
            buffer = Observations(*(np.concatenate(pair)[order] for pair in column_pairs))
        step_count = min(int(rows.step.max(initial=1)), _MAX_STEP)
        return ErrorHistory(
            series_sums=pad_with_zeros(self.series_sums, rows.n_series),
            step_sums=pad_with_zeros(self.step_sums, rows.n_series, step_count),
            summed_until=np.pad(self.summed_until, (0, new_series_count), constant_values=NEVER),
            buffer_offsets=offsets,
            buffer=buffer,
        )

    def flush_buffer(self, rows: Panel) -> ErrorHistory:
        """Return a copy summed up to the earliest cutoff of each series' last period in `rows`."""
        flushed = self._replace(
            series_sums=self.series_sums.copy(),
            step_sums=self.step_sums.copy(),
            summed_until=self.summed_until.copy(),
        )
        _advance_to_open_cutoffs(rows.offsets, rows.ds, rows.cutoff, flushed.summed_until)
        remaining_counts = np.zeros(len(self.series_sums) + 1, np.int64)

        def flush_range(start: int, stop: int) -> None:
            _flush_series(flushed, start, stop, remaining_counts[1:])

        run_in_chunks(flush_range, len(self.series_sums), min_chunk_size=_MIN_SERIES_PER_THREAD)
        offsets = np.cumsum(remaining_counts)
        remaining_rows = (
            np.arange(offsets[-1]) + (self.buffer_offsets[1:] - offsets[1:])[compute_segment_indices(offsets)]
        )
        buffer = Observations(*(column[remaining_rows] for column in self.buffer))
        return flushed._replace(buffer_offsets=offsets, buffer=buffer)

    def compute_features(
        self, series_indices: Ints, rows: Panel, medians: Floats, dispersions: Floats
    ) -> Floats:
        """Return (n_rows, N_FEATURES) in the units of the data. Series i of `rows` is `series_indices[i]`."""
        features = np.zeros((rows.n_rows, N_FEATURES))
        queries = _Queries(
            series_indices,
            rows.offsets,
            argsort_by_cutoff(rows),
            rows.ds,
            rows.cutoff,
            rows.step,
            medians,
            dispersions,
        )

        def fill_range(start: int, stop: int) -> None:
            _fill_features(self, queries, start, stop, features)

        run_in_chunks(fill_range, len(series_indices), min_chunk_size=_MIN_SERIES_PER_THREAD)
        return features


@kernel
def _advance_to_open_cutoffs(offsets: Ints, ds: Ints, cutoff: Ints, summed_until: Ints) -> None:
    """Raise each series' `summed_until` to the cutoff of the first row of its last period."""
    for series in range(len(summed_until)):
        start, stop = offsets[series], offsets[series + 1]
        if start < stop:
            row = stop - 1
            while row > start and ds[row - 1] == ds[row]:
                row -= 1
            summed_until[series] = max(summed_until[series], cutoff[row])


@kernel
def _flush_series(history: ErrorHistory, start: int, stop: int, remaining_counts: Ints) -> None:
    """Add the buffer up to `summed_until` to the sums in place, and count the observations that remain."""
    series_sums, step_sums, summed_until, offsets, buffer = history
    for series in range(start, stop):
        end = offsets[series + 1]
        position = _add_observations(
            series_sums[series], step_sums[series], buffer, offsets[series], end, summed_until[series]
        )
        remaining_counts[series] = end - position


@kernel
def _fill_features(history: ErrorHistory, queries: _Queries, start: int, stop: int, features: Floats) -> None:
    """Fill the features of series `start:stop` of `queries`, advancing a copy of the sums to each cutoff."""
    series_sums, all_step_sums, _, buffer_offsets, buffer = history
    series_indices, offsets, cutoff_order, ds, cutoff, step, medians, dispersions = queries
    scratch, step_sums = series_sums[:1].copy(), np.empty(all_step_sums.shape[1:])
    flat_step_sums = step_sums.reshape(-1)
    for index in range(start, stop):
        if offsets[index] == offsets[index + 1]:
            continue
        series = series_indices[index]
        scratch[0] = series_sums[series]
        sums = scratch[0]
        for cell, value in enumerate(all_step_sums[series].reshape(-1)):
            flat_step_sums[cell] = value
        position, end = buffer_offsets[series], buffer_offsets[series + 1]
        for row in cutoff_order[offsets[index] : offsets[index + 1]]:
            position = _add_observations(sums, step_sums, buffer, position, end, cutoff[row])
            if sums.period_count and not np.isnan(medians[row]):
                _fill_row(sums, step_sums, ds[row], step[row], medians[row], dispersions[row], features, row)


@inner_kernel(forceinline=True)
def _add_observations(
    sums: Any, step_sums: Floats, buffer: Observations, position: int, end: int, max_ds: int
) -> int:
    """Add the rows `position:end` of `buffer` up to `max_ds`. Return the position of the first row left."""
    ds, step, y, medians = buffer
    while position < end and ds[position] <= max_ds:
        _add_observation(sums, step_sums, ds[position], step[position], y[position], medians[position])
        position += 1
    return position


@inner_kernel
def _add_observation(sums: Any, step_sums: Floats, ds: int, step: int, y: float, median: float) -> None:
    error = y - median
    if np.isnan(error):
        return
    is_new_period = not sums.period_count or ds != sums.last_ds
    sums.min_value = min(y, median, sums.min_value if sums.period_count else y)
    sums.max_value = max(y, median, sums.max_value if sums.period_count else y)
    sums.first_ds = sums.first_ds if sums.period_count else ds
    sums.last_ds = ds
    sums.period_count += is_new_period
    sums.max_step = max(sums.max_step, step)
    for k in range(_N_DECAYS):
        decay = _DECAYS[k] if is_new_period else 1.0
        sums.weight[k] = decay * sums.weight[k] + 1
        sums.absolute_error[k] = decay * sums.absolute_error[k] + abs(error)
        sums.y[k] = decay * sums.y[k] + y
        sums.error[k] *= decay
    limit = _MAX_ERROR_RATIO * sums.absolute_error[_MEDIUM] / sums.weight[_MEDIUM]
    clipped_error = min(max(error, -limit), limit)
    step_index = min(step, _MAX_STEP) - 1
    for k in range(_N_DECAYS):
        sums.error[k] += clipped_error
        step_sums[step_index, _STEP_WEIGHT, k] = _DECAYS[k] * step_sums[step_index, _STEP_WEIGHT, k] + 1
        step_sums[step_index, _STEP_ERROR, k] = (
            _DECAYS[k] * step_sums[step_index, _STEP_ERROR, k] + clipped_error
        )


@inner_kernel
def _fill_row(
    sums: Any,
    step_sums: Floats,
    ds: int,
    step: int,
    median: float,
    dispersion: float,
    features: Floats,
    row: int,
) -> None:
    """Fill `features[row]`.

    A row may be further from the last actual than any training row was. For each period of that extrapolation
    the level features decay to 0, and the shorter mean errors decay to the persistent bias.
    """
    step = min(step, sums.max_step)
    step_index = min(step, _MAX_STEP) - 1
    has_spacing = sums.period_count > 1
    period_length = (sums.last_ds - sums.first_ds) / (sums.period_count - 1) if has_spacing else np.inf
    extra_periods = max(int((ds - sums.last_ds) / period_length + 0.5) - step, 0)
    level_factor = _LEVEL_DECAY**extra_periods if extra_periods else 1.0
    mae = sums.absolute_error[_MEDIUM] / sums.weight[_MEDIUM]
    # A bias persists in proportion to the fraction of the squared error that it explains.
    persistent_bias = sums.error[_LONG] / (sums.weight[_LONG] + _PRIOR_ROW_COUNT)
    persistent_bias *= min((persistent_bias / mae) ** 2, 1.0) if extra_periods and mae else 0.0
    for k in range(_N_DECAYS):
        mean_error = sums.error[k] / (sums.weight[k] + _PRIOR_ROW_COUNT)
        step_weight = step_sums[step_index, _STEP_WEIGHT, k]
        mean_step_error = step_sums[step_index, _STEP_ERROR, k] / (step_weight + _PRIOR_ROW_COUNT)
        retained = _DECAYS[k] ** extra_periods if extra_periods and k != _LONG else 1.0
        # The bias gets the same shrinkage as the mean error that it replaces.
        bias_weight = (1 - retained) * sums.weight[k] / (sums.weight[k] + _PRIOR_ROW_COUNT)
        features[row, k] = retained * mean_error + bias_weight * persistent_bias
        features[row, _N_DECAYS + k] = retained * mean_step_error + bias_weight * persistent_bias
        features[row, 2 * _N_DECAYS + k] = level_factor * (median - sums.y[k] / sums.weight[k])
    features[row, MAE_FEATURE] = mae
    features[row, _DISPERSION_FEATURE] = min(dispersion, _MAX_DISPERSION_RATIO * mae)
    distance = max(median - sums.max_value, sums.min_value - median)
    past_range = sums.max_value - sums.min_value
    if distance > _FADE_START * past_range:
        factor = max(_FADE_END - distance / past_range, 0.0) / (_FADE_END - _FADE_START)
        for feature in range(N_FEATURES):
            features[row, feature] *= factor
