"""The features available at a row's origin that predict the magnitude of its residual."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints, mask_run_starts
from forecomb.calibration.series_statistics import (
    DATA_ERROR_RATIO,
    SERIES_PER_THREAD,
    RowsByCutoff,
    SeriesStatistics,
    compute_series_statistics,
)
from forecomb.data.panel import Panel
from forecomb.distributions.levels import compute_normal_scores
from forecomb.engine.method import Blend
from forecomb.jit import FASTMATH_FLAGS, kernel
from forecomb.threads import run_in_chunks

# Chosen on the validation periods of M3 and M4 and on the point pools of the accuracy benchmark.
# Recent errors come from a window of 3 horizons, within these numbers of rows.
_MIN_WINDOW_ROWS = 48
_MAX_WINDOW_ROWS = 256
# An absent model is a missing leader if it forecast this fraction of the window, and this many rows,
_MIN_LEADER_COVERAGE = 0.8
_MIN_LEADER_ROW_COUNT = 5
# and the present models' combined error was this multiple of its error.
_LEADER_ERROR_RATIO = 1.5


class RecentErrors(NamedTuple):
    """The errors of each row's weights on the last rows of its series. Arrays have the shape (n_rows,)."""

    mean_error: Floats
    """The mean absolute error per square root of the step."""
    row_count: Floats
    mean_magnitude: Floats
    """The mean absolute actual."""
    missing_leader: Ints
    """The index of an absent model that was far more accurate than the combination, or -1."""


class ResidualFeatures(NamedTuple):
    """The last axis of every array is the row."""

    series: SeriesStatistics
    recent: RecentErrors
    combined: Floats
    step: Ints
    model_dispersion: Floats
    """The median distance of the forecasts from `combined`."""
    origin_magnitude: Floats
    """The mean magnitude of the series' forecasts from the row's origin: the only scale of a new series."""
    quantile_offsets: Floats
    """Shape (2, n_rows): the pooled quantiles' mean distance below and above the median; or empty."""

    def take(self, rows: Ints | slice) -> ResidualFeatures:
        return ResidualFeatures(
            self.series.take(rows),
            RecentErrors._make(array[rows] for array in self.recent),
            self.combined[rows],
            self.step[rows],
            self.model_dispersion[rows],
            self.origin_magnitude[rows],
            self.quantile_offsets[:, rows],
        )

    def widen_for_missing_leader(self, residual_quantiles: Floats, levels: tuple[float, ...]) -> Floats:
        """Widen `residual_quantiles` (n_levels, n_rows) in place where a row has a missing leader.

        They become at least those of a normal distribution with the present models' mean absolute error.
        """
        rows = np.flatnonzero(self.recent.missing_leader >= 0)
        scores = compute_normal_scores(levels)[:, None]
        normal_quantiles = scores * np.sqrt(np.pi / 2 * self.step[rows]) * self.recent.mean_error[rows]
        is_narrower = np.abs(residual_quantiles[:, rows]) < np.abs(normal_quantiles)
        residual_quantiles[:, rows] = np.where(is_narrower, normal_quantiles, residual_quantiles[:, rows])
        return residual_quantiles


class _History(NamedTuple):
    offsets: Ints
    ds: Ints
    step: Ints
    y: Floats
    forecasts: Floats


class _WeightedRows(NamedTuple):
    series_index: Ints
    cutoff: Ints
    forecasts: Floats
    """Shape (n_models, n_rows), NaN where a forecast is missing or excluded."""
    weights: Floats
    max_error: Floats
    """Past errors above this are data errors, and are skipped."""


def compute_residual_features(
    history: Panel,
    rows: Panel,
    blend: Blend,
    horizon: int,
    quantile_offsets: Floats | None = None,
    leader_error_ratio: float = _LEADER_ERROR_RATIO,
) -> ResidualFeatures:
    """Return the features of `blend` on `rows`, from the part of `history` available at each row's cutoff."""
    sorted_rows = RowsByCutoff.from_panel(rows)
    statistics = compute_series_statistics(history, sorted_rows, horizon)
    forecasts = np.ascontiguousarray(rows.forecasts)
    past = _History(
        history.offsets, history.ds, history.step, history.y, np.ascontiguousarray(history.forecasts)
    )
    weighted_rows = _WeightedRows(
        series_index=rows.owner,
        cutoff=rows.cutoff,
        forecasts=np.ascontiguousarray(
            forecasts if blend.left_out is None else np.where(blend.left_out, np.nan, forecasts)
        ),
        weights=np.ascontiguousarray(blend.weights),
        max_error=DATA_ERROR_RATIO * (np.abs(blend.values) + np.nan_to_num(statistics.mean_difference)),
    )
    window = min(max(_MIN_WINDOW_ROWS, 3 * horizon), _MAX_WINDOW_ROWS)
    dispersion, mean_error, row_count, mean_magnitude = np.empty((4, rows.n_rows))
    recent = RecentErrors(mean_error, row_count, mean_magnitude, np.empty(rows.n_rows, np.int64))

    def fill_batch(first_series: int, last_series: int) -> None:
        start, stop = rows.offsets[first_series], rows.offsets[last_series]
        dispersion[start:stop] = _compute_median_distances(forecasts[:, start:stop], blend.values[start:stop])
        _fill_recent_errors(past, weighted_rows, window, leader_error_ratio, start, stop, recent)

    run_in_chunks(fill_batch, rows.n_series, min_chunk_size=SERIES_PER_THREAD)
    order, origin_index = sorted_rows.order, np.empty(rows.n_rows, np.int64)
    origin_index[order] = np.cumsum(mask_run_starts(rows.owner[order], rows.cutoff[order])) - 1
    magnitudes = np.nan_to_num(np.abs(blend.values)) + dispersion
    origin_magnitude = (np.bincount(origin_index, magnitudes) / np.bincount(origin_index))[origin_index]
    if quantile_offsets is None:
        quantile_offsets = np.zeros((0, rows.n_rows))
    return ResidualFeatures(
        statistics, recent, blend.values, rows.step, dispersion, origin_magnitude, quantile_offsets
    )


def _compute_median_distances(forecasts: Floats, centers: Floats) -> Floats:
    """Return the lower median of each row's finite `|forecasts - centers|`, or 0 if there is none."""
    distances = np.subtract(forecasts.T, centers[:, None], order="C")
    np.abs(distances, out=distances).sort()
    finite_count = np.isfinite(distances).sum(axis=1)
    return np.where(finite_count > 0, distances[np.arange(len(centers)), (finite_count - 1) // 2], 0.0)


@kernel(fastmath=FASTMATH_FLAGS)
def _fill_recent_errors(
    history: _History,
    rows: _WeightedRows,
    window: int,
    leader_error_ratio: float,
    first_row: int,
    last_row: int,
    output: RecentErrors,
) -> None:
    offsets, ds, step, y, past_forecasts = history
    series_index, cutoff, forecasts, weights, max_errors = rows
    error_sums, weight_sums, step_scales = np.empty(window), np.empty(window), np.empty(window)
    for row in range(first_row, last_row):
        start = offsets[series_index[row]]
        stop = start + np.searchsorted(ds[start : offsets[series_index[row] + 1]], cutoff[row], "right")
        start = max(start, stop - window)
        actuals, steps, max_error = y[start:stop], step[start:stop], max_errors[row]
        for index in range(len(actuals)):
            error_sums[index], weight_sums[index], step_scales[index] = 0.0, 0.0, np.sqrt(steps[index])
        leader, leader_error = -1, np.inf
        for model in range(len(past_forecasts)):
            weight, model_forecasts = weights[model, row], past_forecasts[model, start:stop]
            if weight != 0:
                for index in range(len(actuals)):
                    error = actuals[index] - model_forecasts[index]
                    error_sums[index] += weight * error if abs(error) <= max_error else 0.0
                    weight_sums[index] += abs(weight) if abs(error) <= max_error else 0.0
            elif not np.isfinite(forecasts[model, row]):
                error_sum = scale_sum = row_count = 0.0
                for index in range(len(actuals)):
                    error = abs(actuals[index] - model_forecasts[index])
                    error_sum += error if error <= max_error else 0.0
                    scale_sum += step_scales[index] if error <= max_error else 0.0
                    row_count += 1.0 if error <= max_error else 0.0
                is_regular = row_count >= max(_MIN_LEADER_COVERAGE * len(actuals), _MIN_LEADER_ROW_COUNT)
                if is_regular and error_sum / scale_sum < leader_error:
                    leader, leader_error = model, error_sum / scale_sum
        error_sum = scale_sum = row_count = magnitude_sum = 0.0
        for index in range(len(actuals)):
            magnitude_sum += abs(actuals[index]) if weight_sums[index] > 0 else 0.0
            error_sum += abs(error_sums[index]) / weight_sums[index] if weight_sums[index] > 0 else 0.0
            scale_sum += step_scales[index] if weight_sums[index] > 0 else 0.0
            row_count += 1.0 if weight_sums[index] > 0 else 0.0
        mean_error = error_sum / scale_sum if row_count else 0.0
        output.mean_error[row], output.row_count[row] = mean_error, row_count
        output.mean_magnitude[row] = magnitude_sum / max(row_count, 1)
        output.missing_leader[row] = leader if mean_error > leader_error_ratio * leader_error else -1
