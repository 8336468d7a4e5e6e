"""Weights from each model's past weighted interval score, over the panel and within a series."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forecomb.arrays import BATCH_CELLS, Floats, Ints, split_into_batches
from forecomb.calibration.rounds import Rounds
from forecomb.calibration.series_statistics import RowsByCutoff
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import ModelQuantiles, prepare_model_quantiles
from forecomb.jit import FASTMATH_FLAGS, kernel
from forecomb.methods.order_statistics import compute_model_medians

# Chosen on the FluSight 2023-25 and US COVID-19 2024-26 hubs.
# A weight is proportional to the model's loss over the median model's, to minus this power.
_LOSS_EXPONENT = 12.0
# A log relative loss is shrunk by n / (n + prior), with n in full rounds, or in rows for one series.
_PRIOR_ROUNDS = 3.0
_PRIOR_SERIES_ROWS = 20.0
_MAX_LOG_RELATIVE_LOSS = 10.0
# The decay per row of a series' own statistics.
_SERIES_DECAY = 0.99
# Models are near duplicates if their quantiles are closer than this fraction of their width.
_DUPLICATE_DISTANCE = 0.06
# An error is clipped to this multiple of the median model's width before it enters the bias.
_MAX_ERROR_IN_WIDTHS = 3.0


class SeriesScores(NamedTuple):
    """The statistics of each row's series at the row's cutoff."""

    log_relative_loss: Floats
    shrinkage_factor: Floats
    """Both have the shape (n_rows, n_models)."""
    bias: Floats
    """Shape (n_rows,): the mean error of the median of the models' medians."""


def compute_pooled_log_losses(
    losses: Floats, median_losses: Floats, row_weights: Floats, rounds: Rounds
) -> Floats:
    """Return the running table of `log(losses / median_losses)`, summed over the rows of each model."""
    is_present = ~np.isnan(losses)
    loss_sums = rounds.accumulate(rounds.sum_by_round(np.where(is_present, losses, 0) * row_weights[:, None]))
    median_sums = rounds.accumulate(rounds.sum_by_round(is_present * (median_losses * row_weights)[:, None]))
    round_counts = rounds.count_effective_rounds(is_present)
    return _compute_log_ratio(loss_sums, median_sums) * round_counts / (round_counts + _PRIOR_ROUNDS)


def compute_series_scores_in_batches(history: Panel, rows: Panel) -> SeriesScores:
    """Return `compute_series_scores` for a `history` of any size, with bounded memory."""
    series = np.flatnonzero(rows.lengths)
    cell_counts = history.lengths[series] * len(history.models) * len(history.levels)
    batch_scores = []
    for start, stop in split_into_batches(cell_counts, 4 * BATCH_CELLS):
        batch = replace(history, series=None).select(series[start:stop])
        batch_scores.append(
            compute_series_scores(
                batch, prepare_model_quantiles(batch, rows.levels), rows.select(series[start:stop])
            )
        )
    return SeriesScores(*map(np.concatenate, zip(*batch_scores, strict=True)))


def compute_series_scores(history: Panel, models: ModelQuantiles, rows: Panel) -> SeriesScores:
    """Return the scores of `rows`, from `history` and its `models`."""
    losses = models.compute_interval_scores(history.y)
    is_present = ~np.isnan(losses)
    width = compute_model_medians(models.quantiles[..., -1] - models.quantiles[..., 0])
    max_error = _MAX_ERROR_IN_WIDTHS * width
    errors = np.clip(history.y - compute_model_medians(models.medians), -max_error, max_error)
    sorted_rows = RowsByCutoff.from_panel(rows)

    def sum_until_cutoff(values: Floats) -> Floats:
        sums = np.empty((rows.n_rows, values.shape[1]))
        _fill_decayed_sums(history.offsets, history.ds, values, sorted_rows, sums)
        return sums

    loss_sums, median_sums, row_counts = (
        sum_until_cutoff(np.where(is_present, values, 0.0))
        for values in (losses, compute_model_medians(losses)[:, None], 1)
    )
    error_sums, error_counts = sum_until_cutoff(np.column_stack([errors, width > 0])).T
    return SeriesScores(
        log_relative_loss=_compute_log_ratio(loss_sums, median_sums),
        shrinkage_factor=row_counts / (row_counts + _PRIOR_SERIES_ROWS),
        bias=error_sums / (error_counts + 1),
    )


def compute_deduplication_weights(models: ModelQuantiles) -> Floats:
    """Return (n_rows, n_models): 1 over each model's number of near duplicates in the row; 0 if absent."""
    level_count = len(models.levels)
    summary = models.quantiles[
        ..., [level_count // 6, models.median_index, level_count - 1 - level_count // 6]
    ]
    weights = np.zeros(models.is_present.shape)
    _fill_deduplication_weights(np.ascontiguousarray(summary.transpose(0, 2, 1)), weights)
    return weights


def compute_score_weights(log_relative_loss: Floats, deduplication_weights: Floats) -> Floats:
    """Return weights (n_rows, n_models) proportional to `deduplication_weights * relative_loss ** -12`."""
    weights = deduplication_weights * np.exp(-_LOSS_EXPONENT * log_relative_loss)
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)


def _compute_log_ratio(numerator: Floats, denominator: Floats) -> Floats:
    log_ratio = np.log(numerator + 1e-300) - np.log(denominator + 1e-300)
    return np.clip(log_ratio, -_MAX_LOG_RELATIVE_LOSS, _MAX_LOG_RELATIVE_LOSS)


@kernel
def _fill_decayed_sums(offsets: Ints, ds: Ints, values: Floats, rows: RowsByCutoff, output: Floats) -> None:
    for series in range(len(offsets) - 1):
        history_row, sums = offsets[series], np.zeros(values.shape[1])
        for row in rows.order[rows.offsets[series] : rows.offsets[series + 1]]:
            while history_row < offsets[series + 1] and ds[history_row] <= rows.cutoff[row]:
                for column in range(len(sums)):
                    sums[column] = _SERIES_DECAY * sums[column] + values[history_row, column]
                history_row += 1
            for column in range(len(sums)):
                output[row, column] = sums[column]


@kernel(fastmath=FASTMATH_FLAGS)
def _fill_deduplication_weights(summary: Floats, weights: Floats) -> None:
    """`summary` (n_rows, 3, n_models) holds a low quantile, the median and a high quantile."""
    for row in range(len(summary)):
        low, median, high = summary[row, 0], summary[row, 1], summary[row, 2]
        for i in range(len(low)):
            if not np.isnan(low[i]):
                duplicate_count = 0.0
                for j in range(len(low)):
                    distance = (
                        abs(low[i] - low[j]) + abs(median[i] - median[j]) + abs(high[i] - high[j])
                    ) / 3
                    bandwidth = _DUPLICATE_DISTANCE * (high[i] - low[i] + high[j] - low[j]) / 2 + 1e-300
                    duplicate_count += 1 - (distance / bandwidth) ** 2 if distance < bandwidth else 0.0
                weights[row, i] = 1 / duplicate_count
