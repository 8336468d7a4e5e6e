"""Extracts windows that are normalized for level and scale, so that one model can learn from all series."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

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
from forecomb.backtest.learners.numerics import (
    Float32s,
    compute_decay_weights,
    compute_nanmean,
    divide_or_zero,
    quantize_values,
)
from forecomb.data.series import Series

# See the package docstring for the origin of these settings.
MIN_CONTEXT_LENGTH = 3  # A shorter series gets no window.
_MAX_SEASON_LENGTH = 400  # A longer season is ignored.
_TARGET_WINDOW_COUNT = 300_000  # A small panel samples older origins until it has this many windows.
_MIN_ORIGIN_AGE_HORIZONS = 4  # Origins span at least this many horizons,
_MAX_ORIGIN_AGE_HORIZONS = 20  # and at most this many horizons
_MAX_ORIGIN_AGE_PERIODS = 100  # or this many periods, whichever is longer.
_ORIGIN_WEIGHT_DECAY = 3  # The oldest origin has exp(-this) times the weight of the newest.
_MAX_LOG_CHANGE = 5  # The limit on a forecast's change in logarithms.

_VALUES_PER_BATCH = 200_000
_DRIFT_COLUMN = 3  # The column of `Windows.series_features` that holds the drift of the whole history.


@dataclass(frozen=True)
class WindowConfig:
    """The window settings. They are fixed at training, and reused for prediction."""

    horizon: int
    lookback: int
    season_lengths: tuple[int, ...]
    logs: bool


@dataclass(frozen=True)
class Windows:
    """The values around some origins, as `(value - value at the origin) / scale`."""

    past: Float32s
    """(n_windows, lookback), NaN before the start of a series."""
    future: Float32s
    """(n_windows, horizon), NaN after the end of a series and where a value is imputed."""
    is_imputed: Bools
    """(n_windows, lookback): which values of `past` fill a gap."""
    series_features: Float32s
    """(n_windows, n_features): statistics of the whole history up to the origin."""
    effects: Float32s
    """(n_windows, lookback + horizon): the covariates' effect, 0 at the origin. The values exclude it."""
    dynamic_covariates: Float32s
    """(n_windows, lookback + horizon, n_dynamic)."""
    static_covariates: Float32s
    """(n_windows, n_static)."""
    mase_per_unit: Floats
    """(n_windows,): the MASE of an error of one `scale`."""
    smape_per_unit: Floats
    """(n_windows,): the sMAPE, in percent, of an error of one `scale`."""
    last_value: Floats
    """(n_windows,): the value at the origin, in the series' units."""
    scale: Floats
    """(n_windows,): the exponentially weighted mean absolute difference."""
    is_log: Bools
    """(n_windows,): whether the window holds logarithms."""

    @property
    def observed(self) -> Float32s:
        return np.where(self.is_imputed, np.nan, self.past)

    @property
    def future_effects(self) -> Float32s:
        return self.effects[:, self.past.shape[1] :]

    def mirror(self, mask: Bools) -> Windows:
        """Negate the windows selected by `mask`, so that an increase becomes a decrease."""
        sign = np.where(mask, -1, 1).astype(np.float32)[:, None]
        series_features = self.series_features.copy()
        series_features[:, _DRIFT_COLUMN] *= sign[:, 0]
        return replace(
            self,
            past=sign * self.past,
            future=sign * self.future,
            effects=sign * self.effects,
            series_features=series_features,
        )

    def denormalize(self, forecasts: NDArray) -> Floats:
        """Convert normalized `forecasts` (..., n_windows, horizon) to the series' units."""
        change = (forecasts + self.future_effects) * self.scale[:, None]
        growth = np.exp(np.clip(change, -_MAX_LOG_CHANGE, _MAX_LOG_CHANGE))
        last_value = self.last_value[:, None]
        return np.where(self.is_log[:, None], last_value * growth, last_value + change)


class WindowExtractor:
    """Extracts windows from one set of series."""

    def __init__(self, series: Series, config: WindowConfig) -> None:
        self.series, self.config = series, config
        self.values_per_window = config.lookback
        self._is_imputed = np.zeros(len(series.y), bool) if series.bridged is None else series.bridged
        self._is_log = config.logs & (sum_segments(series.y <= 0, series.offsets) == 0)
        self._values = np.log(
            series.y, out=series.y.copy(), where=self._is_log[compute_segment_indices(series.offsets)]
        )
        # The denominator of MASE over the values up to each period.
        self._mase_scales = np.zeros(len(series.y))
        for index, stop in enumerate(series.offsets[1:]):
            y = series.values(index)
            lag = series.seasons[0] if len(y) > series.seasons[0] else 1
            errors = np.abs(y[lag:] - y[:-lag])
            self._mase_scales[stop - len(errors) : stop] = errors.cumsum() / np.arange(1, len(errors) + 1)

    def sample_origins(self, max_count: int, rng: np.random.Generator) -> tuple[Ints, Ints, Floats]:
        """Sample about `max_count` past origins. Return their series indices, context lengths and weights."""
        series, horizon = self.series, self.config.horizon
        target_age = _TARGET_WINDOW_COUNT // max(len(series), 1)
        age_limit = max(_MAX_ORIGIN_AGE_HORIZONS * horizon, _MAX_ORIGIN_AGE_PERIODS)
        max_age = max(_MIN_ORIGIN_AGE_HORIZONS * horizon, min(target_age, age_limit))
        origin_counts = np.clip(series.lengths - MIN_CONTEXT_LENGTH, 0, max_age)
        indices = compute_segment_indices(compute_offsets(origin_counts))
        ages = concatenate_ranges(np.ones_like(origin_counts), origin_counts)
        weights = np.exp(-_ORIGIN_WEIGHT_DECAY * ages / max_age)
        # Each series has a total weight of 1, as in the evaluation metric.
        weights /= np.bincount(indices, weights)[indices]
        # Importance sampling: keep an origin in proportion to its weight, and divide by that probability.
        probabilities: Floats | int = 1
        if len(indices) > max_count:
            probabilities = np.minimum(max_count * divide_or_zero(weights, weights.sum()), 1)
        is_kept = rng.random(len(indices)) < probabilities
        return indices[is_kept], (series.lengths[indices] - ages)[is_kept], (weights / probabilities)[is_kept]

    def get_final_origins(self) -> tuple[Ints, Ints]:
        """Return the indices and the lengths of the series that are long enough to forecast."""
        indices = np.flatnonzero(self.series.lengths >= MIN_CONTEXT_LENGTH)
        return indices, self.series.lengths[indices]

    def iterate_batches(self, indices: Ints, lengths: Ints) -> Iterator[tuple[Ints, Windows]]:
        """Yield series indices and their windows, in batches that fit in the CPU cache."""
        batch_size = max(_VALUES_PER_BATCH // self.values_per_window, 1)
        for start in range(0, len(indices), batch_size):
            batch = slice(start, start + batch_size)
            yield indices[batch], self.extract_windows(indices[batch], lengths[batch])

    def extract_windows(self, indices: Ints, lengths: Ints) -> Windows:
        """Extract window i at the origin after the first `lengths[i]` values of series `indices[i]`."""
        series, lookback = self.series, self.config.lookback
        start, stop = series.offsets[indices], series.offsets[indices + 1]
        origin = start + lengths - 1
        rows = origin[:, None] + np.arange(1 - lookback, self.config.horizon + 1)
        values = self._values.take(rows, mode="clip") - self._values[origin, None]
        values[(rows < start[:, None]) | (rows >= stop[:, None])] = np.nan
        is_imputed = self._is_imputed.take(rows, mode="clip")
        values[:, lookback:][is_imputed[:, lookback:]] = np.nan
        recency_weights = compute_decay_weights(lookback - 1, lookback / 3)
        scale = compute_nanmean(np.abs(np.diff(values[:, :lookback])), recency_weights)
        values = quantize_values(divide_or_zero(values, scale[:, None]))

        is_log, last_value = self._is_log[indices], series.y[origin]
        absolute_scale = scale * np.where(is_log, last_value, 1)
        relative_scale = np.where(is_log, scale, divide_or_zero(scale, np.maximum(np.abs(last_value), scale)))
        mase_per_unit = divide_or_zero(absolute_scale, self._mase_scales[origin])
        drift = divide_or_zero(self._values[origin] - self._values[start], scale * (lengths - 1))
        # The offsets and factors bring each feature to about unit size.
        series_features = [
            np.log(lengths / lookback),
            np.log(mase_per_unit + 0.01),
            np.log(relative_scale + 1e-4) / 2 + 1.5,
            np.arcsinh(drift),
            np.sign(last_value) - 1,
        ]
        return Windows(
            past=values[:, :lookback],
            future=values[:, lookback:],
            is_imputed=is_imputed[:, :lookback],
            series_features=quantize_values(np.column_stack(series_features)),
            effects=np.zeros_like(values),
            dynamic_covariates=np.zeros((*values.shape, 0), np.float32),
            static_covariates=np.zeros((len(values), 0), np.float32),
            mase_per_unit=quantize_values(mase_per_unit).astype(float),
            smape_per_unit=quantize_values(relative_scale * 100).astype(float),
            last_value=last_value,
            scale=scale,
            is_log=is_log,
        )


def select_season_lengths(series: Series) -> tuple[int, ...]:
    """Return the season lengths that fit in a window and in the longest series, shortest first."""
    max_length = min(int(series.lengths.max(initial=0)), _MAX_SEASON_LENGTH)
    return tuple(sorted({length for length in series.seasons if 1 < length <= max_length}))
