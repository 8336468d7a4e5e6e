"""Exclude outlying forecasts, clip spikes in the actuals, and detect intermittent demand.

Each row of a history is tested against its series' earlier rows only, so filtering it in chunks gives the
same result as filtering it at once.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import (
    BATCH_CELLS,
    Bools,
    Floats,
    Ints,
    compute_segment_maxima,
    pad_with_zeros,
    split_into_batches,
)
from forecomb.data.merging import reindex_models
from forecomb.data.panel import Panel
from forecomb.engine.groups import group_series
from forecomb.engine.row_checks import (
    SERIES_STATISTICS_DTYPE,
    RowBuffers,
    allocate_row_buffers,
    can_have_outliers,
    clip_spike,
    compute_median_error,
    mark_row_outliers,
    read_row,
    update_demand,
)
from forecomb.engine.timeline import argsort_by_cutoff
from forecomb.jit import inner_kernel, kernel
from forecomb.threads import run_ranges

# A model's error is a running mean that turns exponential after this many rows.
_ERROR_WINDOW_ROWS = 32
_UPDATE_RATES = 1 / np.arange(1, _ERROR_WINDOW_ROWS + 1)


class OutlierStatistics(NamedTuple):
    """The running statistics that outliers are tested against."""

    series: NDArray
    """Shape (n_series,), of `SERIES_STATISTICS_DTYPE`."""
    model_errors: Floats
    """Shape (n_series, n_models): the recent mean absolute error."""
    row_counts: Floats
    """Shape (n_series, n_models)."""
    outlier_scores: Floats
    """Shape (n_series, n_models): the outliers closer to the actual than the consensus, less the rest."""
    is_trusted: Bools
    """Shape (n_models,): whether the model's outliers were mostly right, as a promotion model's are."""

    @property
    def is_intermittent(self) -> Bools:
        return self.series["demand"] > 0


class FilteredHistory(NamedTuple):
    rows: Panel
    """The rows, with NaN for the outliers that were further from the actual than the consensus."""
    y: Floats
    """The actuals, with spikes clipped."""
    demand: Floats
    """Shape (n_rows,): the mean demand where the series is intermittent, and otherwise 0."""
    statistics: OutlierStatistics


class _FilterInput(NamedTuple):
    offsets: Ints
    ds: Ints
    forecasts: Floats


class _FilterOutput(NamedTuple):
    y: Floats
    demand: Floats
    is_excluded: Bools


def filter_outliers(history: Panel, previous: OutlierStatistics | None = None) -> FilteredHistory:
    """Filter `history`, continuing from the `previous` statistics of its earlier rows."""
    rows, statistics, output = _allocate_filter(history, previous)

    def filter_batch(start: int, stop: int) -> None:
        _filter_series(rows, start, stop, statistics, output)

    if not history.holds_losses:
        run_ranges(filter_batch, split_into_batches(history.lengths * len(history.models), BATCH_CELLS))
    if (scores := statistics.outlier_scores).any() or output.is_excluded.any():
        history = replace(history, forecasts=np.where(output.is_excluded, np.nan, rows.forecasts))
        statistics = statistics._replace(
            is_trusted=scores[group_series(history).sampled_series].sum(axis=0) > 0
        )
    return FilteredHistory(history, output.y, output.demand, statistics)


def find_outliers_walk_forward(history: Panel, rows: Panel) -> Bools:
    """Return the outliers (n_models, n_rows) of `rows`, each by the part of `history` up to its cutoff."""
    past, statistics, output = _allocate_filter(history, None)
    tested = _FilterInput(rows.offsets, rows.cutoff, np.ascontiguousarray(rows.forecasts))
    is_outlier = np.zeros(rows.forecasts.shape, np.bool_)
    _mark_outliers_walk_forward(past, tested, argsort_by_cutoff(rows), statistics, output, is_outlier)
    return is_outlier


def drop_empty_rows(filtered: FilteredHistory) -> Panel:
    """Return the filtered rows that still have a forecast."""
    has_forecast = ~np.isnan(filtered.rows.forecasts).all(axis=0)
    return filtered.rows if has_forecast.all() else filtered.rows.take(np.flatnonzero(has_forecast))


def drop_absent_models(history: Panel) -> Panel:
    """Drop the models without any forecast in `history`, so that one that joins later changes nothing."""
    models = tuple(
        name
        for name, forecasts in zip(history.models, history.forecasts, strict=True)
        if not (np.isnan(forecasts[:1]).all() and np.isnan(forecasts).all())
    )
    return reindex_models(history, models or history.models)


def find_usable_forecasts(rows: Panel, statistics: OutlierStatistics) -> tuple[Bools, Bools]:
    """Return two masks (n_models, n_rows): the forecasts to use, and those that are excluded as outliers."""
    is_present, is_outlier = ~np.isnan(rows.forecasts), np.zeros(rows.forecasts.shape, np.bool_)
    forecasts = np.ascontiguousarray(rows.forecasts)
    if not rows.holds_losses:
        _mark_outliers(rows.offsets, forecasts, statistics, is_outlier)
    if not is_outlier.any():
        return is_present, is_outlier
    if (raw := rows.series) is not None:
        # A backtest may cover only one season, so a value near the raw series' range is kept.
        model, row = np.nonzero(is_outlier)
        maximum = compute_segment_maxima(raw.y, raw.offsets, -np.inf)[rows.owner[row]]
        minimum = -compute_segment_maxima(-raw.y, raw.offsets, -np.inf)[rows.owner[row]]
        value = forecasts[model, row]
        is_outlier[model, row] = (value > maximum + np.abs(maximum)) | (value < minimum - np.abs(minimum) / 2)
    return is_present & ~is_outlier, is_outlier


def _allocate_filter(
    history: Panel, previous: OutlierStatistics | None
) -> tuple[_FilterInput, OutlierStatistics, _FilterOutput]:
    model_count = len(history.models)
    arrays = (
        previous[:4] if previous else (np.zeros(0, SERIES_STATISTICS_DTYPE), *np.zeros((3, 0, model_count)))
    )
    series, model_errors, row_counts, scores = (pad_with_zeros(array, history.n_series) for array in arrays)
    return (
        _FilterInput(history.offsets, history.ds, np.ascontiguousarray(history.forecasts)),
        OutlierStatistics(series, model_errors, row_counts, scores, np.zeros(model_count, np.bool_)),
        _FilterOutput(
            history.y.copy(), np.zeros(history.n_rows), np.zeros(history.forecasts.shape, np.bool_)
        ),
    )


@kernel
def _filter_series(
    rows: _FilterInput, start: int, stop: int, statistics: OutlierStatistics, output: _FilterOutput
) -> None:
    buffers = allocate_row_buffers(len(rows.forecasts))
    for index in range(start, stop):
        _filter_rows(rows, index, rows.offsets[index], rows.offsets[index + 1], statistics, output, buffers)


@inner_kernel
def _filter_rows(
    rows: _FilterInput,
    index: int,
    first_row: int,
    last_row: int,
    statistics: OutlierStatistics,
    output: _FilterOutput,
    buffers: RowBuffers,
) -> None:
    """Filter consecutive rows of series `index`, and add them to its `statistics`."""
    _, ds, all_forecasts = rows
    y, demand, is_excluded = output
    forecasts, model_count = buffers.forecasts, len(all_forecasts)
    series = statistics.series[index]
    model_errors, row_counts = statistics.model_errors[index], statistics.row_counts[index]
    for row in range(first_row, last_row):
        low, high = read_row(all_forecasts, row, forecasts)
        if can_have_outliers(low, high, series):
            consensus = mark_row_outliers(buffers, series, model_errors, statistics.is_trusted)
            low, high = np.inf, -np.inf
            for model in range(model_count):
                if buffers.is_outlier[model]:
                    forecasts[model] = all_forecasts[model, row]
                    was_right = abs(y[row] - forecasts[model]) < abs(y[row] - consensus)
                    statistics.outlier_scores[index, model] += 1 if was_right else -1
                    if not was_right:
                        forecasts[model], is_excluded[model, row] = np.nan, True
                if not np.isnan(forecasts[model]):
                    low, high = min(low, forecasts[model]), max(high, forecasts[model])
        if not low <= high or np.isnan(y[row]):
            continue
        actual = y[row]
        demand[row] = update_demand(series, actual, forecasts)
        y[row] = clip_spike(series, actual, ds[row], low, high)
        for model in range(model_count):
            if not np.isnan(forecasts[model]):
                rate = _UPDATE_RATES[min(int(row_counts[model]), _ERROR_WINDOW_ROWS - 1)]
                model_errors[model] += rate * (abs(y[row] - forecasts[model]) - model_errors[model])
                row_counts[model] += 1
        series.row_count, series.last_actual, series.last_period = series.row_count + 1, actual, ds[row]
        # A median costs as much as several rows, so it is not updated in every row.
        is_due = series.row_count in (1, 2, 4, 8) or int(series.row_count) % 16 == 0
        if is_due or y[row] != actual or series.median_error == 0:
            series.median_error = compute_median_error(model_errors, row_counts, buffers.sort.values)


@kernel
def _mark_outliers(
    offsets: Ints, forecasts: Floats, statistics: OutlierStatistics, is_outlier: Bools
) -> None:
    buffers = allocate_row_buffers(len(forecasts))
    for index in range(len(statistics.series)):
        for row in range(offsets[index], offsets[index + 1]):
            _mark_row(forecasts, index, row, statistics, buffers, is_outlier)


@kernel
def _mark_outliers_walk_forward(
    history: _FilterInput,
    rows: _FilterInput,
    order: Ints,
    statistics: OutlierStatistics,
    output: _FilterOutput,
    is_outlier: Bools,
) -> None:
    """`rows.ds` holds cutoffs, and `order` sorts each series' rows by them."""
    buffers = allocate_row_buffers(len(rows.forecasts))
    for index in range(len(statistics.series)):
        first_row = last_row = history.offsets[index]
        for row in order[rows.offsets[index] : rows.offsets[index + 1]]:
            while last_row < history.offsets[index + 1] and history.ds[last_row] <= rows.ds[row]:
                last_row += 1
            _filter_rows(history, index, first_row, last_row, statistics, output, buffers)
            _mark_row(rows.forecasts, index, row, statistics, buffers, is_outlier)
            first_row = last_row


@inner_kernel(forceinline=True)
def _mark_row(
    forecasts: Floats,
    index: int,
    row: int,
    statistics: OutlierStatistics,
    buffers: RowBuffers,
    is_outlier: Bools,
) -> None:
    low, high = read_row(forecasts, row, buffers.forecasts)
    if can_have_outliers(low, high, statistics.series[index]):
        mark_row_outliers(
            buffers, statistics.series[index], statistics.model_errors[index], statistics.is_trusted
        )
        for model in range(len(forecasts)):
            is_outlier[model, row] = buffers.is_outlier[model]
