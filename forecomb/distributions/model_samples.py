"""The models' samples prepared for pooling, and the quantiles of their weighted mixture."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import BATCH_CELLS, Bools, Floats, Ints
from forecomb.data.panel import Panel
from forecomb.data.samples import check_sample_cell_count
from forecomb.distributions.levels import interpolate_quantiles
from forecomb.distributions.model_quantiles import prepare_model_quantiles
from forecomb.jit import kernel

DRAWS_PER_QUANTILE_FORECAST = 200
_DRAW_LEVELS = tuple((np.arange(DRAWS_PER_QUANTILE_FORECAST) + 0.5) / DRAWS_PER_QUANTILE_FORECAST)
# The tolerance of a tie between a cumulative weight and a level.
_TIE_TOLERANCE = 1e-10


class ModelSamples(NamedTuple):
    values: Floats
    """Shape (n_rows, n_models, n_samples), padded with NaN. In a path, an index is one trajectory."""
    counts: Ints
    """Shape (n_rows, n_models). It is 0 for a forecast that is missing or has an infinite value."""
    has_own_samples: Bools
    """Shape (n_rows, n_models): whether the samples were given, and not drawn from quantiles."""


def prepare_model_samples(rows: Panel) -> ModelSamples:
    """Return the samples of every forecast in `rows`, with draws for those that have only quantiles."""
    values = np.full((rows.n_rows, len(rows.models), 1), np.nan)
    if rows.components is not None:
        values = rows.components.T.copy()
    counts, is_present = np.empty(values.shape[:2], np.int64), ~np.isnan(rows.forecasts.T)
    _count_samples(values, counts)
    needs_draws = is_present & (counts == 0)
    if (is_unusable := (counts < 0) | ((counts > 0) & ~is_present)).any():
        values[is_unusable], counts[is_unusable] = np.nan, 0
    samples = ModelSamples(values, counts, counts > 0)
    return _draw_from_quantiles(samples, rows, needs_draws) if needs_draws.any() else samples


def compute_mixture_quantiles(samples: ModelSamples, weights: Floats, levels: tuple[float, ...]) -> Floats:
    """Return the quantiles (n_levels, n_rows) of the mixture `F = sum(w_m * F_m)`.

    `F_m` is a model's empirical distribution, so its weight does not depend on its number of samples.
    `weights` (n_rows, n_models) sum to 1, or to 0 in a row whose quantiles are NaN.
    """
    quantiles = np.full((len(weights), len(levels)), np.nan)
    _, model_count, sample_count = samples.values.shape
    sample_weights = np.ascontiguousarray(weights / np.maximum(samples.counts, 1))
    batch_size = max(BATCH_CELLS // 4 // (model_count * sample_count), 1)
    for start in range(0, len(weights), batch_size):
        batch = slice(start, start + batch_size)
        # NumPy's vectorized sort of each model, and a merge, are faster than one argsort of all models.
        sorted_values = np.sort(samples.values[batch], axis=2)
        _invert_mixture(
            sorted_values, samples.counts[batch], sample_weights[batch], np.array(levels), quantiles[batch]
        )
    return quantiles.T


def _draw_from_quantiles(samples: ModelSamples, rows: Panel, needs_draws: Bools) -> ModelSamples:
    """Add evenly spaced quantiles as the samples of the forecasts in `needs_draws` (n_rows, n_models).

    Quantiles do not define the dependence between steps, so the draws take the ranks of the row's model with
    the most samples, as in ensemble copula coupling. Without such a model, each draw keeps its level.
    """
    row_count, model_count, sample_count = samples.values.shape
    width = max(sample_count, DRAWS_PER_QUANTILE_FORECAST)
    check_sample_cell_count(width, model_count, row_count)
    models = prepare_model_quantiles(rows, exclude_outliers=False)
    row, model = np.nonzero(needs_draws & models.is_present)
    quantiles = models.quantiles[row, model].T
    draws = interpolate_quantiles(quantiles, models.levels, _DRAW_LEVELS)
    # An extrapolated tail does not cross zero if the given quantiles do not.
    lowest = rows.forecasts[model, row]
    if rows.quantiles is not None:
        lowest = np.fmin(lowest, np.fmin.reduce(rows.quantiles[:, model, row]))
    draws = np.where(lowest >= 0, draws.clip(0), draws)

    template_counts = samples.counts.max(axis=1, keepdims=True)
    columns = np.arange(DRAWS_PER_QUANTILE_FORECAST) % np.maximum(template_counts, 1)
    templates = samples.values[np.arange(row_count)[:, None], samples.counts.argmax(axis=1)[:, None], columns]
    ranks = templates.argsort(axis=1, kind="stable").argsort(axis=1)
    values = np.pad(samples.values, ((0, 0), (0, 0), (0, width - sample_count)), constant_values=np.nan)
    values[row, model, :DRAWS_PER_QUANTILE_FORECAST] = np.take_along_axis(draws.T, ranks[row], axis=1)
    counts = np.where(needs_draws & models.is_present, DRAWS_PER_QUANTILE_FORECAST, samples.counts)
    return ModelSamples(values, counts, samples.has_own_samples)


@kernel
def _count_samples(values: Floats, counts: Ints) -> None:
    """Fill `counts` (n_rows, n_models) with the number of values other than NaN, or -1 if one is infinite."""
    for row in range(values.shape[0]):
        for model in range(values.shape[1]):
            finite_count = infinite_count = 0
            for sample in range(values.shape[2]):
                magnitude = abs(values[row, model, sample])
                finite_count += magnitude < np.inf
                infinite_count += magnitude == np.inf
            counts[row, model] = -1 if infinite_count else finite_count


@kernel
def _invert_mixture(
    sorted_values: Floats, counts: Ints, sample_weights: Floats, levels: Floats, quantiles: Floats
) -> None:
    """Fill `quantiles` (n_rows, n_levels) by merging the models' sorted samples."""
    model_count = counts.shape[1]
    heads, next_ranks = np.empty(model_count), np.empty(model_count, np.int64)
    for row in range(len(quantiles)):
        for model in range(model_count):
            heads[model] = sorted_values[row, model, 0] if sample_weights[row, model] > 0 else np.inf
            next_ranks[model] = 1
        # The levels below `lower` have their lower bound, and those below `upper` are complete.
        cumulative_weight, lower, upper = 0.0, 0, 0
        while upper < len(levels):
            model, value = 0, heads[0]
            for other in range(1, model_count):
                if heads[other] < value:
                    model, value = other, heads[other]
            if value == np.inf:
                break
            cumulative_weight += sample_weights[row, model]
            while lower < len(levels) and cumulative_weight > levels[lower] - _TIE_TOLERANCE:
                quantiles[row, lower] = value
                lower += 1
            while upper < lower and cumulative_weight > levels[upper] + _TIE_TOLERANCE:
                quantiles[row, upper] = quantiles[row, upper] / 2 + value / 2
                upper += 1
            rank = next_ranks[model]
            heads[model] = sorted_values[row, model, rank] if rank < counts[row, model] else np.inf
            next_ranks[model] += 1
