"""Reduce losses to exponentially decayed sums, and those sums to model scores and loss correlations.

With row weights w and losses L, each series has two arrays of sums:

- Model sums, (N_MODEL_SUMS, n_models). COUNT is Σ w, SUM is Σ w·L_i and MEDIAN_SUM is Σ w·median(L), over the
  rows that model i forecast. TOTAL_COUNT and TOTAL_MEDIAN_SUM are COUNT and MEDIAN_SUM over all rows.
- Pair sums, (N_PAIR_SUMS, n_models, n_models). Entry [:, i, j] covers the rows that both i and j forecast.
  COUNT and SUM are as above, SQUARE_SUM is Σ w·L_i², and CROSS_SUM is Σ w·L_i·L_j, stored only for j < i.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints
from forecomb.jit import FASTMATH_FLAGS, inner_kernel, kernel
from forecomb.methods.order_statistics import compute_row_medians

# Tuned constants, chosen on simulated data, the real pools or the validation periods of M3 and M4.
# The multiple of the median loss that a model is charged for skipping harder rows than it forecast.
_SKIPPED_LOSS_PENALTY = 1.5
# Twice the typical coefficient of variation of a row's median loss.
_MEDIAN_NOISE_MARGIN = 1.2

# Indices into the model sums and the pair sums.
COUNT, SUM, MEDIAN_SUM, TOTAL_COUNT, TOTAL_MEDIAN_SUM = range(5)
SQUARE_SUM, CROSS_SUM = 2, 3
N_MODEL_SUMS = 5
N_PAIR_SUMS = 4

# Keeps the score of a model with zero or unbounded loss finite.
_MAX_LOG_RELATIVE_LOSS = 30.0
# Smaller decay weights are flushed to zero.
_MIN_ROW_WEIGHT = 1e-160
# Pair sums are accumulated in blocks of rows that fit in the CPU cache.
_BLOCK_SIZE = 520


class SeriesLosses(NamedTuple):
    """The losses of several series. Rows `offsets[s]:offsets[s + 1]` belong to series s."""

    values: Floats
    """Shape (n_models, n_rows), NaN where a model has no forecast."""
    ds: Ints
    offsets: Ints


class ModelScores(NamedTuple):
    """Arrays of shape (n_series or n_groups, n_models)."""

    log_relative_loss: Floats
    """The log of the model's mean loss over a reference loss. Lower is better."""
    effective_row_count: Floats
    """The sum of the decay weights of the rows that the model forecast."""


class _LossBlock(NamedTuple):
    """Scratch arrays for one block of rows."""

    is_present: Floats
    """Shape (n_models, block_size): 1 where the model has a loss, else 0."""
    losses: Floats
    """Shape (n_models, block_size), 0 where the loss is missing."""
    row_ranges: NDArray[np.uint64]
    """Shape (n_models, 2): the start and stop of the rows that span each model's losses."""


@kernel
def compute_decay_weights(ds: Ints, offsets: Ints, decay: float) -> tuple[Floats, Floats]:
    """Return each row's weight `decay ** age`, and each series' factor `decay ** n_periods` for older sums.

    A row's age is the number of distinct later periods in its series.
    """
    row_weights = np.empty(len(ds))
    series_decay = np.empty(len(offsets) - 1)
    for series in range(len(series_decay)):
        weight = 1.0
        for row in range(offsets[series + 1] - 1, offsets[series] - 1, -1):
            row_weights[row] = weight
            if row == offsets[series] or ds[row - 1] != ds[row]:
                weight = weight * decay if weight > _MIN_ROW_WEIGHT else 0.0
        series_decay[series] = weight
    return row_weights, series_decay


@kernel(fastmath=FASTMATH_FLAGS)
def add_model_sums(series_losses: SeriesLosses, row_weights: Floats, model_sums: Floats) -> None:
    """Add `series_losses` to `model_sums` (n_series, N_MODEL_SUMS, n_models) in place."""
    losses, offsets = series_losses.values, series_losses.offsets
    medians = compute_row_medians(losses, 0, len(row_weights))
    for series in range(len(model_sums)):
        # Unsigned bounds let the loops vectorize.
        start, stop = np.uint64(offsets[series]), np.uint64(offsets[series + 1])
        total_count = total_median_sum = 0.0
        for row in range(start, stop):
            is_empty = np.isnan(medians[row])
            medians[row] = 0.0 if is_empty else medians[row]
            total_count += 0.0 if is_empty else row_weights[row]
            total_median_sum += row_weights[row] * medians[row]
        for model in range(len(losses)):
            count = loss_sum = median_sum = 0.0
            for row in range(start, stop):
                is_missing = np.isnan(losses[model, row])
                weight = 0.0 if is_missing else row_weights[row]
                count += weight
                loss_sum += weight * (0.0 if is_missing else losses[model, row])
                median_sum += weight * medians[row]
            for index, term in enumerate((count, loss_sum, median_sum, total_count, total_median_sum)):
                model_sums[series, index, model] += term


def compute_scores(model_sums: Floats, series_indices: Ints) -> ModelScores:
    """Score each model of `series_indices` against the median loss of the rows that it forecast.

    The score is log(ratio), where ratio = SUM / MEDIAN_SUM, and 0 for a model without rows. So that skipping
    hard rows never improves a score, let skipped = COUNT · TOTAL_MEDIAN_SUM / TOTAL_COUNT − MEDIAN_SUM. If
    that is positive, the ratio is at least (SUM + _SKIPPED_LOSS_PENALTY · skipped) / (MEDIAN_SUM + skipped).
    For a ratio below 1, skipped is first reduced by (1 − ratio) times the sum of its sampling noise and of
    the model's own effect on the median.
    """
    shape = len(series_indices), model_sums.shape[2]
    scores = ModelScores(np.empty(shape), np.empty(shape))
    _fill_scores(model_sums, series_indices, scores)
    return scores


@kernel
def _fill_scores(model_sums: Floats, series_indices: Ints, scores: ModelScores) -> None:
    log_relative_loss, effective_row_count = scores
    model_count = model_sums.shape[2]
    for index, series in enumerate(series_indices):
        # Loading a kernel that calls `sum` on an array imports SciPy, which slows start-up.
        forecast_count = 0.0
        for model in range(model_count):
            forecast_count += model_sums[series, COUNT, model]
        for model in range(model_count):
            count = model_sums[series, COUNT, model]
            loss_sum = model_sums[series, SUM, model]
            median_sum = model_sums[series, MEDIAN_SUM, model]
            total_count = model_sums[series, TOTAL_COUNT, model]
            ratio = 1.0 if loss_sum == median_sum else loss_sum / median_sum
            skipped = count * model_sums[series, TOTAL_MEDIAN_SUM, model] / total_count - median_sum
            if skipped > 0 and ratio < 1:
                missing_fraction = max(1 - count / total_count, 0.0)
                other_models_per_row = max((forecast_count - count) / total_count, 1.0)
                effect_on_median = missing_fraction * median_sum / other_models_per_row
                noise = _MEDIAN_NOISE_MARGIN * (median_sum + skipped) * np.sqrt(missing_fraction / count)
                skipped -= (1 - ratio) * (effect_on_median + noise)
            if skipped > 1e-9 * median_sum:
                ratio = max(ratio, (loss_sum + _SKIPPED_LOSS_PENALTY * skipped) / (median_sum + skipped))
            log_ratio = max(np.log(ratio), -_MAX_LOG_RELATIVE_LOSS)
            log_relative_loss[index, model] = min(log_ratio, _MAX_LOG_RELATIVE_LOSS)
            effective_row_count[index, model] = count


@kernel
def copy_decayed_sums(source: Floats, source_indices: Ints, series_decay: Floats, target: Floats) -> None:
    """Set `target[s] = series_decay[s] * source[source_indices[s]]` wherever that index is not −1."""
    for series, source_index in enumerate(source_indices):
        if source_index >= 0:
            source_cells, target_cells = source[source_index].reshape(-1), target[series].reshape(-1)
            for cell in range(len(source_cells)):
                target_cells[cell] = series_decay[series] * source_cells[cell]


@kernel(fastmath=FASTMATH_FLAGS)
def add_pair_sums(series_losses: SeriesLosses, row_weights: Floats, pair_sums: Floats) -> None:
    """Add `series_losses` to `pair_sums` (n_series, N_PAIR_SUMS, n_models, n_models) in place."""
    losses, offsets = series_losses.values, series_losses.offsets
    model_count = len(losses)
    is_present = np.empty((model_count, _BLOCK_SIZE))
    block_losses = np.empty((model_count, _BLOCK_SIZE))
    row_ranges = np.empty((model_count, 2), np.uint64)
    block = _LossBlock(is_present, block_losses, row_ranges)
    for series in range(len(pair_sums)):
        for block_start in range(offsets[series], offsets[series + 1], _BLOCK_SIZE):
            row_count = min(offsets[series + 1] - block_start, _BLOCK_SIZE)
            # The last row has the largest weight.
            if not row_weights[block_start + row_count - 1]:
                continue
            missing_count = 0
            for model in range(model_count):
                model_losses = losses[model, block_start:]
                for row in range(row_count):
                    is_missing = np.isnan(model_losses[row])
                    missing_count += is_missing
                    is_present[model, row] = 0.0 if is_missing else 1.0
                    block_losses[model, row] = 0.0 if is_missing else model_losses[row]
                start, stop = 0, row_count
                while start < stop and not is_present[model, start]:
                    start += 1
                while start < stop and not is_present[model, stop - 1]:
                    stop -= 1
                row_ranges[model, 0], row_ranges[model, 1] = start, stop
            _add_block(block, row_weights[block_start:], missing_count > 0, pair_sums[series])


@inner_kernel(fastmath=FASTMATH_FLAGS)
def _add_block(block: _LossBlock, row_weights: Floats, has_missing: bool, pair_sums: Floats) -> None:
    """Add `block` to one series' `pair_sums`, skipping pairs whose row ranges do not overlap."""
    is_present, losses, row_ranges = block
    model_count = len(losses)
    for i in range(model_count):
        count = loss_sum = square_sum = 0.0
        for j in range(model_count if row_ranges[i, 0] < row_ranges[i, 1] else 0):
            start = max(row_ranges[i, 0], row_ranges[j, 0])
            stop = min(row_ranges[i, 1], row_ranges[j, 1])
            if start >= stop:
                continue
            # Without missing losses, these three sums are the same for every j.
            if has_missing or j == 0:
                count = loss_sum = square_sum = 0.0
                for row in range(start, stop):
                    weight = row_weights[row] * is_present[i, row] * is_present[j, row]
                    count += weight
                    loss_sum += weight * losses[i, row]
                    square_sum += weight * losses[i, row] * losses[i, row]
            pair_sums[COUNT, i, j] += count
            pair_sums[SUM, i, j] += loss_sum
            pair_sums[SQUARE_SUM, i, j] += square_sum
            if j < i:
                cross_sum = 0.0
                for row in range(start, stop):
                    cross_sum += row_weights[row] * losses[i, row] * losses[j, row]
                pair_sums[CROSS_SUM, i, j] += cross_sum


@kernel
def compute_correlations(pair_sums: Floats) -> Floats:
    """Return each series' loss correlations, (n_series, n_models, n_models), with NaN where undefined."""
    correlations = np.empty((len(pair_sums), *pair_sums.shape[2:]))
    for series in range(len(pair_sums)):
        for i in range(correlations.shape[1]):
            correlations[series, i, i] = 1.0
            for j in range(i):
                correlation = _compute_correlation(pair_sums, series, i, j)
                correlations[series, i, j] = correlations[series, j, i] = correlation
    return correlations


@kernel
def pool_correlations(pair_sums: Floats, weights: Floats, group_index: Ints, group_count: int) -> Floats:
    """Average the series' loss correlations within each group, giving (n_groups, n_models, n_models).

    For the pair (i, j), series s has the weight min(weights[s, i], weights[s, j]). A pair that a group has
    not observed takes the mean over all groups, and a pair that no group has observed gets 0.
    """
    model_count = pair_sums.shape[2]
    correlations = np.zeros((group_count, model_count, model_count))
    group_sums, group_weights = np.empty(group_count), np.empty(group_count)
    for i in range(model_count):
        correlations[:, i, i] = 1.0
        for j in range(i):
            panel_sum = panel_weight = 0.0
            for series in range(len(pair_sums)):
                correlation = _compute_correlation(pair_sums, series, i, j)
                if np.isnan(correlation):
                    continue
                if not panel_weight:
                    group_sums[:] = 0.0
                    group_weights[:] = 0.0
                weight = min(weights[series, i], weights[series, j])
                group_sums[group_index[series]] += weight * correlation
                group_weights[group_index[series]] += weight
                panel_sum += weight * correlation
                panel_weight += weight
            for group in range(group_count if panel_weight else 0):
                if group_weights[group]:
                    mean = group_sums[group] / group_weights[group]
                else:
                    mean = panel_sum / panel_weight
                correlations[group, i, j] = correlations[group, j, i] = mean
    return correlations


@kernel(inline="always")
def _compute_correlation(pair_sums: Floats, series: int, i: int, j: int) -> float:
    """Return the regularized correlation of the losses of models i and j, for j < i.

    One pseudo-row of zero losses is added, and Σ w·(L_i − L_j)² / (COUNT + 1) is added to both sums of
    squares. That shrinks a correlation from few rows towards 0 and leaves that of exact duplicates at 1.
    """
    square_sum_i = pair_sums[series, SQUARE_SUM, i, j]
    if square_sum_i == 0 or pair_sums[series, SQUARE_SUM, j, i] == 0:
        return np.nan
    square_sum_j = pair_sums[series, SQUARE_SUM, j, i]
    cross_sum = pair_sums[series, CROSS_SUM, i, j]
    squared_distance = square_sum_i + square_sum_j - 2 * cross_sum
    if squared_distance <= 1e-13 * square_sum_i:
        return 1.0
    inverse_count = 1 / (pair_sums[series, COUNT, i, j] + 1)
    sum_i, sum_j = pair_sums[series, SUM, i, j], pair_sums[series, SUM, j, i]
    variance_i = square_sum_i + (squared_distance - sum_i**2) * inverse_count
    variance_j = square_sum_j + (squared_distance - sum_j**2) * inverse_count
    covariance = cross_sum - sum_i * sum_j * inverse_count
    return covariance / (np.sqrt(variance_i) * np.sqrt(variance_j))
