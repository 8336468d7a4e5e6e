"""Kernels that test one row's forecasts and actual against the running statistics of its series."""

from typing import Any, NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats
from forecomb.data.intermittency import MAX_ZERO_FRACTION, is_intermittent_demand
from forecomb.engine.consensus import (
    SortBuffers,
    allocate_sort_buffers,
    find_consensus,
    has_agreeing_model,
    sort_buffers,
)
from forecomb.jit import inner_kernel

# Chosen on simulated faults, the point pools of the accuracy benchmark, and M3 and M4 validation periods.
# An outlier is this many typical errors from both the row's consensus and the last actual,
_OUTLIER_ERRORS = 10.0
# and at least this fraction of the consensus.
_MIN_RELATIVE_DISTANCE = 0.2
# This many typical errors suffice for a forecast of a non-negative series that is too small: below this
# fraction of the smallest actual so far, or negative by this fraction of the consensus.
_TOO_SMALL_ERRORS = 4.0
_TOO_SMALL_FRACTION = 0.25
_MIN_RANGE_ROW_COUNT = 5
# Agreement with another model, or a good record, excuses a forecast up to this multiple of the series' level.
_MAX_EXCUSED_RATIO = 50.0
# Two distinct forecasts agree if they are closer than this fraction of their distance from the center.
_AGREEMENT_FRACTION = 0.6
# A forecast beyond this multiple of the series' level and of the smallest forecast is always an outlier.
_ABSURD_RATIO = 1e6
# A spike is an actual that is this many typical errors beyond every forecast.
_SPIKE_ERRORS = 5.0
# A zero actual is explained if the mean forecast was below this fraction of the series' mean.
_EXPLAINED_ZERO_FRACTION = 0.3

SERIES_STATISTICS_DTYPE = np.dtype(
    [
        ("row_count", np.float64),
        # The median over the models of their mean absolute errors.
        ("median_error", np.float64),
        ("last_actual", np.float64),
        ("min_actual", np.float64),
        ("max_magnitude", np.float64),
        ("actual_sum", np.float64),
        ("positive_count", np.float64),
        ("unexplained_zero_count", np.float64),
        # The mean positive actual while the series is intermittent, and otherwise 0.
        ("demand", np.float64),
        # The number of consecutive periods with a spike.
        ("spike_count", np.float64),
        ("last_period", np.int64),
    ],
    align=True,
)


class RowBuffers(NamedTuple):
    """Reusable arrays of shape (n_models,)."""

    forecasts: Floats
    sort: SortBuffers
    is_outlier: Bools


@inner_kernel
def allocate_row_buffers(model_count: int) -> RowBuffers:
    return RowBuffers(
        np.empty(model_count), allocate_sort_buffers(model_count), np.zeros(model_count, np.bool_)
    )


@inner_kernel(forceinline=True)
def read_row(forecasts: Floats, row: int, output: Floats) -> tuple[float, float]:
    """Copy `forecasts[:, row]` to `output`, and return its minimum and maximum, ignoring NaN."""
    low, high = np.inf, -np.inf
    for model in range(len(output)):
        value = output[model] = forecasts[model, row]
        low, high = value if value < low else low, value if value > high else high
    return low, high


@inner_kernel(forceinline=True)
def can_have_outliers(low: float, high: float, series: Any) -> bool:
    """Return a necessary condition for outliers in a row whose forecasts range from `low` to `high`."""
    error_count = _TOO_SMALL_ERRORS if low < _TOO_SMALL_FRACTION * series.min_actual else _OUTLIER_ERRORS
    return not high - low <= error_count * series.median_error or (
        low == high and _is_placeholder(low, series)
    )


@inner_kernel
def mark_row_outliers(row: RowBuffers, series: Any, model_errors: Floats, is_trusted: Bools) -> float:
    """Set `row.is_outlier` and the absurd `row.forecasts` to infinity. Return the row's consensus."""
    forecasts, buffers, is_outlier = row
    min_magnitude, low, high = np.inf, np.inf, -np.inf
    for value in forecasts:
        min_magnitude = abs(value) if abs(value) < min_magnitude else min_magnitude
        low, high = value if value < low else low, value if value > high else high
    level = max(min_magnitude, abs(series.last_actual), series.median_error)
    is_placeholder = len(forecasts) > 1 and low == high and _is_placeholder(low, series)
    for model, value in enumerate(forecasts):
        is_outlier[model] = not np.isnan(value) and (
            is_placeholder or np.isinf(value) or abs(value) > _ABSURD_RATIO * level > 0
        )
        forecasts[model] = np.inf if is_outlier[model] else value
    consensus, count = find_consensus(forecasts, model_errors, series.last_actual, buffers)
    if count < 2:
        return consensus if count else series.last_actual

    for index in range(count):
        buffers.values[index] = abs(buffers.values[index] - consensus)
    sort_buffers(buffers, count)
    dispersion = buffers.values[count // 2] / 2 if count > 2 else 0.0
    for model, value in enumerate(forecasts):
        if series.row_count:
            scale = max(series.median_error, model_errors[model]) * (1 + 3 / series.row_count)
        else:
            scale = abs(consensus) * (0.4 if count > 2 else 10)
        scale = max(scale, dispersion)
        is_too_small = _is_too_small(value, consensus, series)
        threshold = (_TOO_SMALL_ERRORS if is_too_small else _OUTLIER_ERRORS) * scale
        threshold = max(threshold, _MIN_RELATIVE_DISTANCE * abs(consensus))
        distance = min(abs(value - consensus), abs(value - series.last_actual))
        if distance > threshold and (threshold > 0 or count > 2):
            is_plausible = not abs(value) > _MAX_EXCUSED_RATIO * max(abs(consensus), level, scale) > 0
            is_plausible &= not (is_too_small and value < 0)
            is_excused = is_trusted[model] or has_agreeing_model(
                forecasts, model_errors, model, _AGREEMENT_FRACTION * abs(value - consensus)
            )
            is_outlier[model] |= not (is_plausible and is_excused)
    return consensus


@inner_kernel(forceinline=True)
def _is_too_small(value: float, consensus: float, series: Any) -> bool:
    if series.row_count < _MIN_RANGE_ROW_COUNT or series.min_actual < 0 or consensus < 0:
        return False
    if series.min_actual == 0:
        return value < -_TOO_SMALL_FRACTION * consensus
    return value < _TOO_SMALL_FRACTION * min(series.min_actual, consensus)


@inner_kernel(forceinline=True)
def _is_placeholder(value: float, series: Any) -> bool:
    """Return whether `value`, the only one in its row, is far outside the range of the series' actuals."""
    ratio = 1 / _TOO_SMALL_FRACTION if value < 0 <= series.min_actual else _MAX_EXCUSED_RATIO
    return series.row_count >= _MIN_RANGE_ROW_COUNT and abs(value) > ratio * series.max_magnitude > 0


@inner_kernel(forceinline=True)
def clip_spike(series: Any, y: float, period: int, low: float, high: float) -> float:
    """Return `y`, or a value next to the forecasts if it is a spike.

    The threshold doubles with each consecutive period of spikes, which may be a level shift.
    """
    nearest_forecast = min(max(y, low), high)
    scale = max(series.median_error, (high - low) / 2 if series.row_count < 4 else 0.0)
    scale *= 1 + 2 / (series.row_count + 1)
    if not abs(y - nearest_forecast) > _SPIKE_ERRORS * scale > 0 or series.demand:
        series.spike_count = 0 if period != series.last_period else series.spike_count
        return y
    series.spike_count += period != series.last_period or not series.spike_count
    scale *= 2 ** (series.spike_count - 1)
    is_spike = abs(y - nearest_forecast) > _SPIKE_ERRORS * scale
    return nearest_forecast + np.sign(y - nearest_forecast) * scale if is_spike else y


@inner_kernel(forceinline=True)
def update_demand(series: Any, y: float, forecasts: Floats) -> float:
    """Count the actual `y`. Return the mean earlier demand if the series is intermittent, and otherwise 0."""
    actual_sum, positive_count = series.actual_sum, series.positive_count
    series.actual_sum, series.positive_count = actual_sum + y, positive_count + (y > 0)
    series.min_actual = min(series.min_actual, y) if series.row_count else y
    series.max_magnitude = max(series.max_magnitude, abs(y))
    if y and not series.unexplained_zero_count:
        return 0.0
    mean_forecast = forecast_count = 0.0
    for value in forecasts:
        forecast_count += not np.isnan(value)
        mean_forecast += 0.0 if np.isnan(value) else abs(value)
    mean_forecast /= forecast_count
    row_count = series.row_count + 1
    series.unexplained_zero_count += (
        y == 0 and mean_forecast * row_count > _EXPLAINED_ZERO_FRACTION * actual_sum
    )
    if not is_intermittent_demand(series.unexplained_zero_count, row_count, series.min_actual < 0):
        series.demand = 0.0
    elif positive_count or mean_forecast or y:
        # The lower bound keeps a first sale from being scaled by forecasts near zero.
        mean_demand = actual_sum / positive_count if positive_count else mean_forecast / MAX_ZERO_FRACTION
        series.demand = max(mean_demand, y / _OUTLIER_ERRORS)
    return series.demand


@inner_kernel(forceinline=True)
def compute_median_error(model_errors: Floats, row_counts: Floats, scratch: Floats) -> float:
    """Return the upper median of `model_errors` over the models with a positive row count."""
    count = 0
    for model in range(len(model_errors)):
        if row_counts[model]:
            scratch[count], count = model_errors[model], count + 1
    # Counting ranks is branch-free, so it is faster than sorting.
    median = -np.inf
    for model in range(count):
        rank = 0
        for other in range(count):
            rank += scratch[other] < scratch[model]
        median = max(median, scratch[model] if rank <= count // 2 else -np.inf)
    return median
