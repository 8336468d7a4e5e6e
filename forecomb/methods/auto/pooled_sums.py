"""Accumulate the sufficient statistics of the least squares weights and of the correction, across series.

Each row has the deviations d = (forecast_1, …, forecast_n, y) − median, with 0 for a missing forecast, and
the features x of `error_history`. The sums are weighted outer products, d·dᵀ and x·(x, d)ᵀ. A row's terms
depend only on the past of its own series, so the order in which series arrive does not matter.

Rows under absolute and under squared loss are summed separately: along the first axis of the sums, index
2·i + ABSOLUTE and 2·i + SQUARED belong to group i, or to block i of periods.
"""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import BATCH_CELLS, Floats, Ints, concatenate_ranges, pad_with_zeros, split_into_batches
from forecomb.data.panel import Panel
from forecomb.engine.groups import SeriesGroups
from forecomb.jit import inner_kernel, kernel
from forecomb.methods.auto.error_history import MAE_FEATURE, N_FEATURES, ErrorHistory
from forecomb.methods.auto.preprocessing import compute_dispersions

# Tuned constants, chosen on the real pools, the validation periods of M3 and M4, and simulated pools.
# Each of the first this many periods is a block. A later block spans 1 / this of the periods before it.
BLOCKS_PER_HISTORY = 32
# Presence weights a row by period_number ** this, so that it reflects the last few percent of the history.
_RECENCY_EXPONENT = 16
# In a row's typical error, a model has the weight cumulative_error ** -this.
_ACCURACY_EXPONENT = 4
# The fraction of a related magnitude that is added to an error before dividing by it.
_ERROR_FLOOR_FRACTION = 0.1

# An error below this fraction of the forecast is rounding error, and must not define a scale.
_ROUNDING_TOLERANCE = 1e-9
# With more columns, it is faster to skip those of absent models.
_MAX_DENSE_COLUMNS = 32

ABSOLUTE, SQUARED = range(2)


class SeriesTotals(NamedTuple):
    """Running totals for each sampled series."""

    period_count: Floats
    row_count: Floats
    error_sum: Floats
    """The sum of the rows' typical errors."""
    model_error_sums: Floats
    """Shape (n_sampled_series, n_models): absolute errors, with the median's where a model is absent."""
    model_row_counts: Floats
    """Shape (n_sampled_series, n_models)."""


class GroupSums(NamedTuple):
    """The inputs of the least squares weights. The first axis has the length 2 · n_groups."""

    deviation_products: Floats
    """Σ weight · d·dᵀ, with the trailing shape (n_models + 1, n_models + 1)."""
    weight_sum: Floats
    squared_weight_sum: Floats
    model_presence: Floats
    """The recency-weighted number of rows that each model forecast, with the trailing shape (n_models,)."""
    total_presence: Floats
    """The recency-weighted number of rows."""


class BlockSums(NamedTuple):
    """The inputs of the correction. The first axis has the length 2 · n_blocks."""

    feature_products: Floats
    """Σ weight · x·(x, d)ᵀ, with the trailing shape (N_FEATURES, N_FEATURES + n_models + 1)."""
    row_count: Floats
    period_sum: Floats
    """The sum of the rows' period numbers, which start at 1 in each series."""
    step_sum: Floats


class PooledSums(NamedTuple):
    series: SeriesTotals
    groups: GroupSums
    blocks: BlockSums

    @classmethod
    def create_empty(cls, model_count: int) -> PooledSums:
        scalars, by_model = np.zeros(0), np.zeros((0, model_count))
        deviation_products = np.zeros((0, model_count + 1, model_count + 1))
        feature_products = np.zeros((0, N_FEATURES, N_FEATURES + model_count + 1))
        return cls(
            SeriesTotals(scalars, scalars, scalars, by_model, by_model),
            GroupSums(deviation_products, scalars, scalars, by_model, scalars),
            BlockSums(feature_products, scalars, scalars, scalars),
        )

    def add_rows(
        self,
        rows: Panel,
        medians: Floats,
        *,
        squared_loss_scales: Floats,
        sample: SeriesGroups,
        error_history: ErrorHistory | None,
    ) -> PooledSums:
        """Return a copy with the `rows` of the series in `sample` added.

        `squared_loss_scales` (n_rows,) is 0 for a row under absolute loss. Under squared loss it is the scale
        of the row's errors, or NaN for the series' mean error. `error_history` must include `rows`; if it is
        None, the block sums stay empty.
        """
        lengths = rows.lengths[sample.sampled_series]
        totals = SeriesTotals(*(pad_with_zeros(array, len(lengths)) for array in self.series))
        max_period = (totals.period_count + lengths).max(initial=1)
        block_count = 0 if error_history is None else _get_block_index(max_period) + 1
        sums = PooledSums(
            totals,
            GroupSums(*(pad_with_zeros(array, 2 * sample.group_count) for array in self.groups)),
            BlockSums(*(pad_with_zeros(array, 2 * block_count) for array in self.blocks)),
        )
        for start, stop in split_into_batches(lengths * (len(rows.models) + N_FEATURES), BATCH_CELLS):
            series_indices = sample.sampled_series[start:stop]
            selected = rows if len(series_indices) == rows.n_series else rows.select(series_indices)
            row_indices = concatenate_ranges(rows.offsets[series_indices], lengths[start:stop])
            batch_medians, scales = medians[row_indices], squared_loss_scales[row_indices]
            dispersions = compute_dispersions(selected.forecasts, batch_medians)
            if error_history is None:
                features = np.zeros((0, N_FEATURES))
            else:
                features = error_history.compute_features(
                    series_indices, selected, batch_medians, dispersions
                )
            batch = _RowBatch(
                offsets=selected.offsets,
                series_weights=sample.sample_weights[start:stop],
                ds=selected.ds,
                step=selected.step,
                y=selected.y,
                forecasts=selected.forecasts,
                medians=batch_medians,
                dispersions=dispersions,
                features=features,
                squared_loss_scales=scales,
                sum_index=2 * sample.group_index[series_indices][selected.owner] + (scales != 0),
            )
            weighted_deviations = _add_batch(batch, start, sums)
            if selected.n_rows:
                _add_outer_products(sums.groups.deviation_products, batch.sum_index, weighted_deviations)
        return sums


class _RowBatch(NamedTuple):
    """The rows of consecutive sampled series."""

    offsets: Ints
    series_weights: Floats
    ds: Ints
    step: Ints
    y: Floats
    forecasts: Floats
    medians: Floats
    dispersions: Floats
    features: Floats
    """Shape (n_rows, N_FEATURES), or empty to skip the block sums."""
    squared_loss_scales: Floats
    sum_index: Ints
    """Each row's index into `GroupSums`."""


def _add_outer_products(products: Floats, sum_index: Ints, vectors: Floats) -> None:
    """Add the outer product of each row of `vectors` to `products[sum_index[row]]`."""
    order = np.argsort(sum_index, kind="stable")
    for row_indices in np.split(order, np.flatnonzero(np.diff(sum_index[order])) + 1):
        target = products[sum_index[row_indices[0]]]
        selected = vectors if len(row_indices) == len(vectors) else vectors[row_indices]
        if selected.shape[1] <= _MAX_DENSE_COLUMNS:
            target += selected.T @ selected
        else:
            columns = np.flatnonzero(selected.any(axis=0))
            target[np.ix_(columns, columns)] += selected[:, columns].T @ selected[:, columns]


@kernel
def _get_block_index(period: float) -> int:
    """Return the block of the one-based `period`: linear at first, then logarithmic."""
    log_growth = np.log(max(period / BLOCKS_PER_HISTORY, 1.0))
    return int(min(period, BLOCKS_PER_HISTORY) - 1 + BLOCKS_PER_HISTORY * log_growth)


@kernel
def _add_batch(batch: _RowBatch, first_series: int, sums: PooledSums) -> Floats:
    """Add `batch` to `sums` in place, except for `deviation_products`, which BLAS computes faster.

    Return sqrt(weight) · d for those, as (n_rows, n_models + 1). That weight is proportional to the period
    number, so that the distant past loses influence on any time scale.
    """
    offsets, ds, y, forecasts, medians = batch.offsets, batch.ds, batch.y, batch.forecasts, batch.medians
    dispersions, features, loss_scales = batch.dispersions, batch.features, batch.squared_loss_scales
    step, series_weights, sum_indices = batch.step, batch.series_weights, batch.sum_index
    period_counts, row_counts, error_sums, all_model_error_sums, all_model_row_counts = sums.series
    _, weight_sums, squared_weight_sums, model_presence, total_presence = sums.groups
    feature_products, block_row_counts, block_period_sums, block_step_sums = sums.blocks
    model_count = len(forecasts)
    weighted_deviations = np.empty((len(y), model_count + 1))
    # The vector (x, d) of the current row.
    terms = np.empty(N_FEATURES + model_count + 1)
    deviations = terms[N_FEATURES:]
    for index in range(len(series_weights)):
        series = first_series + index
        model_error_sums, model_row_counts = all_model_error_sums[series], all_model_row_counts[series]
        for row in range(offsets[index], offsets[index + 1]):
            is_empty = np.isnan(medians[row])
            for model in range(model_count):
                deviation = forecasts[model, row] - medians[row]
                deviations[model] = 0.0 if np.isnan(deviation) else deviation
                model_row_counts[model] += not np.isnan(deviation)
            residual = 0.0 if np.isnan(y[row] - medians[row]) else y[row] - medians[row]
            deviations[model_count] = residual

            # Update the series' totals, which normalize the row.
            rounding_error = 0.0 if is_empty else _ROUNDING_TOLERANCE * abs(medians[row])
            min_error = _ERROR_FLOOR_FRACTION * (abs(residual) + dispersions[row]) + rounding_error
            row_error = (
                _update_model_errors(deviations, min_error, model_error_sums, model_row_counts) + min_error
            )
            period_counts[series] += row == offsets[index] or ds[row] != ds[row - 1]
            row_counts[series] += 1
            error_sums[series] += row_error
            period = period_counts[series]
            mean_error = error_sums[series] / row_counts[series]
            weight = series_weights[index] if mean_error > 0 and not is_empty else 0.0
            mean_error = mean_error if mean_error else 1.0

            # Add the row to the sums of its group.
            sum_index = sum_indices[row]
            weight_sums[sum_index] += weight * period
            squared_weight_sums[sum_index] += (weight * period) ** 2
            recency = weight * period**_RECENCY_EXPONENT
            for model in range(model_count):
                model_presence[sum_index, model] += 0.0 if np.isnan(forecasts[model, row]) else recency
            total_presence[sum_index] += recency
            floored_error = row_error + _ERROR_FLOOR_FRACTION * mean_error
            factor = np.sqrt(weight * period) / _get_row_scale(loss_scales[row], mean_error, floored_error)
            for column in range(model_count + 1):
                weighted_deviations[row, column] = factor * deviations[column]
            if not len(features):
                continue

            # Add the row to the sums of its block of periods.
            block = 2 * _get_block_index(period) + sum_index % 2
            block_row_counts[block] += 1
            block_period_sums[block] += period
            block_step_sums[block] += step[row]
            for feature in range(N_FEATURES):
                terms[feature] = features[row, feature]
            common_error = (
                abs(residual)
                + features[row, MAE_FEATURE]
                + _ERROR_FLOOR_FRACTION * dispersions[row]
                + 1e-3 * mean_error
            )
            factor = np.sqrt(weight) / _get_row_scale(loss_scales[row], mean_error, common_error)
            _add_feature_products(terms, factor, feature_products[block])
    return weighted_deviations


@inner_kernel
def _update_model_errors(
    deviations: Floats, min_error: float, error_sums: Floats, row_counts: Floats
) -> float:
    """Add the row's absolute errors to `error_sums`, and return the row's typical error.

    That is their mean with the weights error_sums ** -_ACCURACY_EXPONENT, over the models seen so far.
    """
    model_count, residual = len(deviations) - 1, deviations[-1]
    lowest_sum = np.inf
    for model in range(model_count):
        error_sums[model] += abs(residual - deviations[model]) + 0.01 * min_error
        lowest_sum = min(lowest_sum, error_sums[model]) if row_counts[model] else lowest_sum
    weighted_error_sum = weight_sum = 0.0
    for model in range(model_count):
        weight = (lowest_sum / error_sums[model]) ** _ACCURACY_EXPONENT if lowest_sum else 1.0
        weight = weight if row_counts[model] else 0.0
        weighted_error_sum += weight * abs(residual - deviations[model])
        weight_sum += weight
    return weighted_error_sum / weight_sum if weight_sum else 0.0


@inner_kernel
def _get_row_scale(squared_loss_scale: float, mean_error: float, row_error: float) -> float:
    """Return the divisor of a row's terms.

    Under absolute loss it is sqrt(mean_error · row_error). As in iteratively reweighted least squares,
    error² / (mean_error · row_error) then approximates |error| / mean_error.
    """
    if squared_loss_scale == 0:
        return np.sqrt(mean_error) * np.sqrt(row_error)
    return mean_error if np.isnan(squared_loss_scale) else squared_loss_scale


@inner_kernel
def _add_feature_products(terms: Floats, factor: float, products: Floats) -> None:
    """Multiply `terms` = (x, d) by `factor` in place, and add x·(x, d)ᵀ to `products`."""
    for column in range(len(terms)):
        terms[column] *= factor
    for feature in range(N_FEATURES):
        value = terms[feature]
        for column in range(len(terms)):
            products[feature, column] += value * terms[column]
