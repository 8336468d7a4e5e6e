"""Running statistics of each series' actuals, as they were at each row's cutoff."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.data.panel import Panel
from forecomb.engine.timeline import argsort_by_cutoff
from forecomb.jit import kernel
from forecomb.scoring.scales import extract_actuals
from forecomb.threads import run_in_chunks

# Chosen on the validation periods of M3 and M4 and on the point pools of the accuracy benchmark.
# A difference is clipped to this multiple of the series' mean absolute difference.
_MAX_DIFFERENCE_RATIO = 20.0
# A value or a residual beyond this multiple of its scale is a data error.
DATA_ERROR_RATIO = 100.0
# The half-life of the recent statistics is half the horizon, but at least this many periods.
_MIN_HALF_LIFE = 4

SERIES_PER_THREAD = 500


class SeriesStatistics(NamedTuple):
    """Arrays of shape (n_rows,), NaN without data. Differences are seasonal once one season is observed."""

    difference_count: Floats
    """The number of nonzero seasonal differences."""
    last_value: Floats
    mean_magnitude: Floats
    mean_difference: Floats
    """The mean absolute difference."""
    recent_difference: Floats
    """The exponentially weighted mean absolute difference."""
    recent_second_difference: Floats
    """The same for the change of the differences, which a linear trend does not raise."""
    minimum: Floats
    positive_minimum: Floats

    def take(self, rows: Ints | slice) -> SeriesStatistics:
        return SeriesStatistics._make(array[rows] for array in self)

    def snap_to_zero(self, quantiles: Floats) -> Floats:
        """Set `quantiles` (n_levels, n_rows) below `positive_minimum / 2` to 0 where `minimum` is 0."""
        is_zero_inflated = (self.minimum == 0) & (self.positive_minimum < np.inf)
        return np.where(is_zero_inflated & (quantiles < self.positive_minimum / 2), 0.0, quantiles)


class _Actuals(NamedTuple):
    offsets: Ints
    ds: Ints
    y: Floats
    season_length: int


class RowsByCutoff(NamedTuple):
    """Rows `order[offsets[i]:offsets[i + 1]]` are those of series i, by ascending `cutoff`."""

    offsets: Ints
    order: Ints
    cutoff: Ints

    @classmethod
    def from_panel(cls, rows: Panel) -> RowsByCutoff:
        return cls(rows.offsets, argsort_by_cutoff(rows), rows.cutoff)


def compute_series_statistics(history: Panel, rows: RowsByCutoff, horizon: int = 1) -> SeriesStatistics:
    """Return the statistics at each row's cutoff, from the raw series of `history` or else its actuals."""
    series = history.series or extract_actuals(history)
    actuals = _Actuals(series.offsets, series.ds, series.y, series.seasons[0])
    decay = 0.5 ** (1 / max(horizon / 2, _MIN_HALF_LIFE))
    statistics = SeriesStatistics(*np.empty((len(SeriesStatistics._fields), len(rows.cutoff))))

    def fill_batch(start: int, stop: int) -> None:
        _fill_statistics(actuals, rows, decay, start, stop, statistics)

    run_in_chunks(fill_batch, len(rows.offsets) - 1, min_chunk_size=SERIES_PER_THREAD)
    return statistics


@kernel
def _fill_statistics(
    actuals: _Actuals, rows: RowsByCutoff, decay: float, start: int, stop: int, output: SeriesStatistics
) -> None:
    offsets, ds, y, season_length = actuals
    slow_decay = np.sqrt(decay)
    for series in range(start, stop):
        first, value_count = offsets[series], 0
        magnitude_sum = nonzero_count = previous_difference = 0.0
        difference_count = difference_sum = recent_sum = recent_weight = second_sum = second_weight = 0.0
        minimum = positive_minimum = np.inf
        for row in rows.order[rows.offsets[series] : rows.offsets[series + 1]]:
            while first + value_count < offsets[series + 1] and ds[first + value_count] <= rows.cutoff[row]:
                value = y[first + value_count]
                if value_count == season_length:
                    # Seasonal differences replace the first differences from here on.
                    difference_count = difference_sum = recent_sum = recent_weight = 0.0
                    second_sum = second_weight = 0.0
                if value_count:
                    has_scale = difference_count > 2 and difference_sum > 0
                    limit = _MAX_DIFFERENCE_RATIO * difference_sum / difference_count if has_scale else np.inf
                    lag = season_length if value_count >= season_length else 1
                    difference = min(max(value - y[first + value_count - lag], -limit), limit)
                    second_difference = difference - previous_difference if difference_count else difference
                    second_sum = slow_decay * second_sum + abs(second_difference)
                    second_weight = slow_decay * second_weight + 1
                    recent_sum = decay * recent_sum + abs(difference)
                    recent_weight = decay * recent_weight + 1
                    difference_sum += abs(difference)
                    difference_count += 1
                    nonzero_count += difference != 0 and value_count >= season_length
                    previous_difference = difference
                is_spike = value_count > 2 and abs(value) * value_count > DATA_ERROR_RATIO * magnitude_sum > 0
                magnitude_sum += DATA_ERROR_RATIO * magnitude_sum / value_count if is_spike else abs(value)
                minimum = min(minimum, value)
                positive_minimum = min(positive_minimum, value) if value > 0 else positive_minimum
                value_count += 1
            output.difference_count[row] = nonzero_count
            output.last_value[row] = y[first + value_count - 1] if value_count else np.nan
            output.mean_magnitude[row] = np.divide(magnitude_sum, value_count)
            output.mean_difference[row] = np.divide(difference_sum, difference_count)
            output.recent_difference[row] = np.divide(recent_sum, recent_weight)
            output.recent_second_difference[row] = np.divide(second_sum, second_weight)
            output.minimum[row], output.positive_minimum[row] = minimum, positive_minimum
