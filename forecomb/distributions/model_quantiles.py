"""The models' quantiles prepared for pooling: sorted, at common levels, and without outliers."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.data.forecast_types import QuantileForecasts
from forecomb.data.panel import Panel
from forecomb.distributions.levels import compute_normal_scores
from forecomb.jit import FASTMATH_FLAGS, inner_kernel, kernel
from forecomb.scoring.losses import AbsoluteError, Loss, Pinball
from forecomb.threads import run_in_chunks

# A distribution is an outlier if it extends this many times further from the row's center than the median
# model's does. The threshold is higher for two models, of which either may be wrong. Both were chosen on the
# FluSight 2023-25 and US COVID-19 2024-26 hubs.
_OUTLIER_EXTENT_RATIO = 20.0
_OUTLIER_EXTENT_RATIO_OF_TWO = 1000.0

_MAX_QUANTILE_MAGNITUDE = 1e100
_ROWS_PER_THREAD = 1000


class ModelQuantiles(NamedTuple):
    """Every model's distribution in some rows. The masks have the shape (n_rows, n_models)."""

    levels: tuple[float, ...]
    """Ascending, and always including 0.5."""
    quantiles: Floats
    """Shape (n_rows, n_models, n_levels), NaN where a model is not present."""
    is_present: Bools
    has_quantiles: Bools
    """Present with its own quantiles. A point forecast borrows the shape of the model of median width."""
    is_outlier: Bools

    @property
    def median_index(self) -> int:
        return self.levels.index(0.5)

    @property
    def medians(self) -> Floats:
        return self.quantiles[..., self.median_index]

    def compute_quantile_weight(self, weights: Floats | Bools) -> Floats:
        """Return the fraction of `weights` (n_rows, n_models) on models with their own quantiles."""
        return (weights * self.has_quantiles).sum(axis=1) / np.maximum(weights.sum(axis=1), 1e-300)

    def compute_interval_scores(self, y: Floats) -> Floats:
        """Return each model's weighted interval score, with shape (n_rows, n_models)."""
        return compute_interval_scores(self.quantiles, self.levels, y)


class _RawForecasts(NamedTuple):
    points: Floats
    """Shape (n_models, n_rows)."""
    quantiles: Floats
    """Shape (n_raw_levels, n_models, n_rows)."""
    level_indices: Ints
    """The index of each raw level among the output's levels."""


class _Batch(NamedTuple):
    """The arrays of `ModelQuantiles` for consecutive rows."""

    quantiles: Floats
    is_present: Bools
    has_quantiles: Bools
    is_outlier: Bools


def prepare_model_quantiles(
    rows: Panel, extra_levels: tuple[float, ...] = (), *, exclude_outliers: bool = True
) -> ModelQuantiles:
    """Return the distributions in `rows` at their levels, `extra_levels` and 0.5.

    Infinite distributions are always excluded, and other outliers only with `exclude_outliers`.
    """
    levels = tuple(sorted({*rows.levels, *extra_levels, 0.5}))
    median_index, normal_scores = levels.index(0.5), compute_normal_scores(levels)
    raw = _RawForecasts(
        np.ascontiguousarray(rows.forecasts),
        np.zeros((0, *rows.forecasts.shape))
        if rows.quantiles is None
        else np.ascontiguousarray(rows.quantiles),
        np.searchsorted(levels, rows.levels),
    )
    shape = rows.n_rows, len(rows.models)
    output = _Batch(np.empty((*shape, len(levels))), *np.zeros((3, *shape), np.bool_))

    def fill_batch(start: int, stop: int) -> None:
        batch = _Batch._make(array[start:stop] for array in output)
        _interpolate_batch(raw, start, normal_scores, median_index, batch)
        if exclude_outliers:
            _exclude_outliers(batch, median_index)
        _widen_point_forecasts(batch, median_index)

    run_in_chunks(fill_batch, rows.n_rows, min_chunk_size=_ROWS_PER_THREAD)
    return ModelQuantiles(levels, *output)


def convert_to_equivalent_points(rows: Panel, y: Floats, loss: Loss | None) -> tuple[Floats, Bools]:
    """Return point forecasts whose `loss` equals that of the models' quantiles, and the rows so converted.

    Under `Pinball` these are the quantiles at its level. Otherwise they are `y` plus the weighted interval
    score, which takes the place of the absolute error for `QuantileForecasts`.
    """
    is_quantile_loss = (
        rows.quantiles is not None and loss is not None and QuantileForecasts in loss.forecast_types
    )
    is_converted = is_quantile_loss or (rows.holds_distributions and isinstance(loss, AbsoluteError | None))
    if not is_converted:
        return rows.forecasts, np.zeros(rows.n_rows, np.bool_)
    if isinstance(loss, Pinball):
        models = prepare_model_quantiles(rows, (loss.level,))
        points = models.quantiles[..., models.levels.index(loss.level)].T
    else:
        points = y + prepare_model_quantiles(rows).compute_interval_scores(y).T
    return np.where(np.isnan(rows.forecasts), rows.forecasts, points), np.ones(rows.n_rows, np.bool_)


def compute_interval_scores(quantiles: Floats, levels: tuple[float, ...], y: Floats) -> Floats:
    """Return twice the mean pinball loss of `quantiles` (n_rows, n_models, n_levels) over the levels."""
    scores = np.empty(quantiles.shape[:2])
    _fill_interval_scores(np.ascontiguousarray(quantiles), np.array(levels), np.ascontiguousarray(y), scores)
    return scores


@kernel
def _interpolate_batch(
    raw: _RawForecasts, first_row: int, normal_scores: Floats, median_index: int, batch: _Batch
) -> None:
    """Sort each model's quantiles, and interpolate them to all levels linearly in `normal_scores`."""
    points, raw_quantiles, level_indices = raw
    quantiles, is_present, has_quantiles, is_outlier = batch
    knot_levels, knot_values = np.empty(len(normal_scores), np.int64), np.empty(len(normal_scores))
    for row in range(len(quantiles)):
        for model in range(quantiles.shape[1]):
            knot_count, has_median, point = 0, False, points[model, first_row + row]
            for raw_level in range(len(raw_quantiles)):
                value = raw_quantiles[raw_level, model, first_row + row]
                if not np.isnan(value):
                    # Insertion sort. Sorting crossed quantiles never raises their pinball loss.
                    index = knot_count
                    while index and knot_values[index - 1] > value:
                        knot_values[index] = knot_values[index - 1]
                        index -= 1
                    knot_levels[knot_count], knot_values[index] = level_indices[raw_level], value
                    has_median |= level_indices[raw_level] == median_index
                    knot_count += 1
            if not has_median and not np.isnan(point):
                # The point forecast is the median, clipped to its neighboring quantiles.
                index = knot_count
                while index and knot_levels[index - 1] > median_index:
                    knot_levels[index], knot_values[index] = knot_levels[index - 1], knot_values[index - 1]
                    index -= 1
                point = max(point, knot_values[index - 1]) if index else point
                point = min(point, knot_values[index + 1]) if index < knot_count else point
                knot_levels[index], knot_values[index] = median_index, point
                knot_count += 1
            is_outlier[row, model] = knot_count > 0 and not (
                max(-knot_values[0], knot_values[knot_count - 1]) < _MAX_QUANTILE_MAGNITUDE
            )
            is_present[row, model] = knot_count > 0 and not is_outlier[row, model]
            has_quantiles[row, model] = knot_count > 1 and is_present[row, model]
            knot = 0
            for level in range(len(normal_scores)):
                knot += knot + 1 < knot_count and knot_levels[knot + 1] <= level
                value = knot_values[knot] if is_present[row, model] else np.nan
                if knot_count > 1 and knot_levels[knot] != level:
                    lower = min(knot, knot_count - 2)
                    score_gap = normal_scores[knot_levels[lower + 1]] - normal_scores[knot_levels[lower]]
                    slope = (knot_values[lower + 1] - knot_values[lower]) / score_gap
                    value += slope * (normal_scores[level] - normal_scores[knot_levels[knot]])
                quantiles[row, model, level] = value


@kernel
def _exclude_outliers(batch: _Batch, median_index: int) -> None:
    """Exclude the distributions that extend far further from the row's center than the median one does."""
    quantiles, is_present, has_quantiles, is_outlier = batch
    extents = np.empty(quantiles.shape[1])
    for row in range(len(quantiles)):
        if not _can_have_outliers(quantiles[row], median_index, is_present[row]):
            continue
        models = np.flatnonzero(is_present[row])
        medians = np.sort(quantiles[row, :, median_index][models])
        lower, upper = medians[(len(models) - 1) // 2], medians[len(models) // 2]
        center = lower if abs(lower) < abs(upper) else upper
        for model in models:
            extents[model] = max(quantiles[row, model, -1] - center, center - quantiles[row, model, 0])
        sorted_extents = np.sort(extents[models])
        median_extent = sorted_extents[(len(models) - 1) // 2]
        if median_extent == 0 and len(models) > 2:
            # Most models are a point mass at the center, so the narrowest other model sets the scale.
            positive_extents = sorted_extents[sorted_extents > 0]
            median_extent = positive_extents[0] if len(positive_extents) > 1 else 0.0
        scale = max(median_extent, abs(center) / _OUTLIER_EXTENT_RATIO)
        threshold = scale * (_OUTLIER_EXTENT_RATIO if len(models) > 2 else _OUTLIER_EXTENT_RATIO_OF_TWO)
        for model in models:
            if extents[model] > threshold and (scale > 0 or len(models) > 2):
                is_outlier[row, model], is_present[row, model], has_quantiles[row, model] = True, False, False
                for level in range(quantiles.shape[2]):
                    quantiles[row, model, level] = np.nan


@inner_kernel(forceinline=True)
def _can_have_outliers(quantiles: Floats, median_index: int, is_present: Bools) -> bool:
    """Return a necessary condition for outliers in one row, which needs no sorting."""
    model_count, low, high, min_width, min_magnitude = 0, np.inf, -np.inf, np.inf, np.inf
    for model in range(len(is_present)):
        if is_present[model]:
            model_count += 1
            low, high = min(low, quantiles[model, 0]), max(high, quantiles[model, -1])
            min_width = min(min_width, quantiles[model, -1] - quantiles[model, 0])
            min_magnitude = min(min_magnitude, abs(quantiles[model, median_index]))
    return model_count > 1 and high - low > max(_OUTLIER_EXTENT_RATIO * min_width / 2, min_magnitude)


@kernel
def _widen_point_forecasts(batch: _Batch, median_index: int) -> None:
    """Give each model without quantiles the offsets from the median of the row's model of median width."""
    quantiles, is_present, has_quantiles, _ = batch
    for row in range(len(quantiles)):
        row_quantiles, distribution_count = quantiles[row], has_quantiles[row].sum()
        if 0 < distribution_count < is_present[row].sum():
            widths = np.where(has_quantiles[row], row_quantiles[:, -1] - row_quantiles[:, 0], np.inf)
            template = row_quantiles[np.argsort(widths)[(distribution_count - 1) // 2]]
            for model in range(len(row_quantiles)):
                if not has_quantiles[row, model]:
                    for level in range(len(template)):
                        row_quantiles[model, level] += template[level] - template[median_index]


@kernel(fastmath=FASTMATH_FLAGS)
def _fill_interval_scores(quantiles: Floats, levels: Floats, y: Floats, scores: Floats) -> None:
    for row in range(len(quantiles)):
        for model in range(quantiles.shape[1]):
            loss_sum = 0.0
            for level in range(len(levels)):
                error = y[row] - quantiles[row, model, level]
                loss_sum += error * (levels[level] - (error < 0))
            scores[row, model] = 2 * loss_sum / len(levels)
