"""CRPS learning: online weights for each level, smoothed across levels (Berrisch and Ziel, 2023)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.calibration.rounds import (
    HALF_LIFE_ROUNDS,
    Rounds,
    compute_scale_free_weights,
    split_into_rounds,
)
from forecomb.calibration.sample import select_calibration_sample
from forecomb.checks import check_number
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import ModelQuantiles, prepare_model_quantiles
from forecomb.engine.groups import group_series
from forecomb.engine.method import Blend, Method
from forecomb.jit import inner_kernel, kernel
from forecomb.methods.order_statistics import compute_model_medians
from forecomb.methods.quantiles.blends import attach_quantiles

# The bandwidth of the smoother across levels. Chosen on the FluSight 2023-25 and US COVID-19 2024-26 hubs.
_DEFAULT_SMOOTHING = 0.15


@dataclass(frozen=True)
class CrpsState:
    levels: tuple[float, ...]
    group_index: Ints
    """Shape (n_series,)."""
    level_weights: Floats
    """Shape (n_groups, n_models, n_levels)."""


class _TrainingRows(NamedTuple):
    quantiles: Floats
    """Shape (n_rows, n_models, n_levels)."""
    prior_weights: Floats
    """Shape (n_rows, n_models)."""
    y: Floats
    row_weights: Floats
    arrival_round: Ints


@dataclass(frozen=True, kw_only=True)
class CrpsLearning(Method[CrpsState]):
    """Online weights for each quantile level under the pinball loss, smoothed across the levels."""

    smoothing: float = _DEFAULT_SMOOTHING
    """The bandwidth, in probability, of the Gaussian kernel that smooths the weights across levels."""
    half_life: float = HALF_LIFE_ROUNDS
    """The half-life of past regrets, in full rounds of actuals."""

    needs_forecasts = True

    def __post_init__(self) -> None:
        check_number("smoothing", self.smoothing, 0, 1e6, required=True)
        check_number("half_life", self.half_life, 0.01, required=True)

    def fit(self, history: Panel) -> CrpsState:
        groups = group_series(history)
        group_histories = (
            history.select(np.flatnonzero(groups.group_index == group)) for group in range(groups.group_count)
        )
        level_weights = np.array([self._fit_group(group_history) for group_history in group_histories])
        return CrpsState(tuple(sorted({*history.levels, 0.5})), groups.group_index, level_weights)

    def apply(self, state: CrpsState, rows: Panel) -> Blend:
        models = prepare_model_quantiles(rows)
        nearest_level = np.abs(np.subtract.outer(models.levels, state.levels)).argmin(axis=1)
        level_weights = np.ascontiguousarray(state.level_weights[..., nearest_level])
        prior_weights = models.is_present.astype(np.float64)
        quantiles, weights = pool_by_level(
            models, prior_weights, level_weights, state.group_index[rows.owner]
        )
        blend = Blend.of(rows, weights.T, left_out=models.is_outlier.T)
        return blend if rows.quantiles is None else attach_quantiles(blend, rows, models, weights, quantiles)

    def _fit_group(self, history: Panel) -> Floats:
        sample = select_calibration_sample(history)
        models, rounds = prepare_model_quantiles(sample), split_into_rounds(sample, self.half_life)
        row_weights = compute_scale_free_weights(
            sample, compute_model_medians(models.compute_interval_scores(sample.y))
        )
        prior_weights = models.is_present.astype(np.float64)
        return learn_level_weights(models, sample.y, prior_weights, row_weights, rounds, self.smoothing)[-1]


def learn_level_weights(
    models: ModelQuantiles,
    y: Floats,
    prior_weights: Floats,
    row_weights: Floats,
    rounds: Rounds,
    smoothing: float = _DEFAULT_SMOOTHING,
) -> Floats:
    """Return the running table (n_rounds + 1, n_models, n_levels) of factors for `prior_weights`.

    As in Bernstein online aggregation, a factor is `exp(R / sqrt(V + mean(V)))`, where R is the sum of the
    model's regrets under the linearized pinball loss and V is the sum of their squares.
    """
    levels = np.array(models.levels)
    smoother = np.exp(-0.5 * (np.subtract.outer(levels, levels) / max(smoothing, 1e-12)) ** 2)
    smoother /= smoother.sum(axis=0)
    round_count, shape = len(rounds.times), models.quantiles.shape[1:]
    table, regrets = np.ones((round_count + 1, *shape)), np.zeros((round_count, *shape))
    regret_sum, squared_regret_sum = np.zeros((2, *shape))
    training_rows = _TrainingRows(models.quantiles, prior_weights, y, row_weights, rounds.arrival_round)
    order = np.argsort(rounds.completed_at_origin, kind="stable")
    offsets = np.searchsorted(rounds.completed_at_origin[order], np.arange(round_count + 1))
    for index, decay in enumerate(rounds.decay):
        _add_regrets(training_rows, order[offsets[index] : offsets[index + 1]], table[index], levels, regrets)
        regret_sum = decay * regret_sum + regrets[index]
        squared_regret_sum = decay * squared_regret_sum + regrets[index] ** 2
        # Models without any forecast so far must not affect the others.
        if (has_regrets := squared_regret_sum.any(axis=1)).any():
            variance = squared_regret_sum + squared_regret_sum[has_regrets].mean(axis=0) + 1e-300
            weights = np.exp(regret_sum / np.sqrt(variance))
            table[index + 1] = weights / weights[has_regrets].sum(axis=0) @ smoother
    return table


def pool_by_level(
    models: ModelQuantiles, prior_weights: Floats, table: Floats, entries: Ints
) -> tuple[Floats, Floats]:
    """Average each level with `prior_weights` (n_rows, n_models) times each row's entry of `table`.

    Return the sorted quantiles (n_levels, n_rows) and the weights (n_rows, n_models) at the median.
    """
    quantiles = np.empty((len(prior_weights), len(models.levels)))
    _fill_level_means(models.quantiles, prior_weights, table, entries, quantiles)
    weights = prior_weights * table[entries, :, models.median_index]
    return np.sort(quantiles, axis=1).T, weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)


@inner_kernel(forceinline=True)
def _average_row(
    quantiles: Floats, prior_weights: Floats, level_weights: Floats, weight_sums: Floats, means: Floats
) -> None:
    for level in range(len(means)):
        means[level] = weight_sums[level] = 0.0
    for model in range(len(prior_weights)):
        if prior_weights[model] > 0:
            for level in range(len(means)):
                weight = prior_weights[model] * level_weights[model, level]
                means[level] += weight * quantiles[model, level]
                weight_sums[level] += weight
    for level in range(len(means)):
        means[level] /= weight_sums[level]


@kernel
def _fill_level_means(
    quantiles: Floats, prior_weights: Floats, table: Floats, entries: Ints, means: Floats
) -> None:
    weight_sums = np.empty(means.shape[1])
    for row in range(len(means)):
        _average_row(quantiles[row], prior_weights[row], table[entries[row]], weight_sums, means[row])


@kernel
def _add_regrets(
    training_rows: _TrainingRows, row_indices: Ints, level_weights: Floats, levels: Floats, regrets: Floats
) -> None:
    quantiles, prior_weights, y, row_weights, arrival_round = training_rows
    means, weight_sums, gradients = np.empty(len(levels)), np.empty(len(levels)), np.empty(len(levels))
    for row in row_indices:
        _average_row(quantiles[row], prior_weights[row], level_weights, weight_sums, means)
        for level in range(len(levels)):
            gradients[level] = row_weights[row] * ((y[row] < means[level]) - levels[level])
        for model in range(len(level_weights)):
            if prior_weights[row, model] > 0:
                for level in range(len(levels)):
                    difference = means[level] - quantiles[row, model, level]
                    # Regrets are normalized by their own magnitude, so rounding errors must be exactly 0.
                    difference = difference if abs(difference) > 1e-12 * abs(means[level]) else 0.0
                    regrets[arrival_round[row], model, level] += gradients[level] * difference
