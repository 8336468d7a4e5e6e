"""Convert model scores to benchmark weights, which ignore the correlations between models."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.jit import kernel
from forecomb.methods.race.loss_statistics import LossTracker
from forecomb.methods.race.loss_sums import ModelScores

# Tuned constants, chosen on simulated data, the real pools or the validation periods of M3 and M4.
# A benchmark weight is proportional to mean_loss ** -LOSS_EXPONENT.
LOSS_EXPONENT = 12.0
# A score from n rows is shrunk by n / (n + _PRIOR_ROW_COUNT).
_PRIOR_ROW_COUNT = 40.0
# A log relative loss within `_NOISE_MARGIN / row_count` of 0 is treated as sampling noise.
_NOISE_MARGIN = 2.0


class RaceInputs(NamedTuple):
    """The scores and the active models of a batch of races."""

    series_scores: ModelScores
    series_index: Ints
    """Shape (n_races,): each race's index into `series_scores`."""
    group_scores: ModelScores
    group_index: Ints
    """Shape (n_races,): each race's index into `group_scores`."""
    is_active: Bools
    """Shape (n_races, n_models)."""

    @classmethod
    def from_groups(cls, group_scores: ModelScores, group_index: Ints, is_active: Bools) -> RaceInputs:
        """Create the inputs of races that use the scores of their groups alone."""
        return cls(group_scores, group_index, group_scores, group_index, is_active)


def compute_benchmark(
    inputs: RaceInputs, tracker: LossTracker, *, pooling: float = 1.0, temperature: float = 1.0
) -> Floats:
    """Return softmax(−LOSS_EXPONENT · score / temperature) over the active models, as (n_races, n_models).

    With the shrunk scores of the group and the series, and the model's row count n in the series,

        score = group_score + (1 − pooling) · n / max(n) · (series_score − group_score).
    """
    # A short window or half-life caps the row count by design, so it caps the prior row count too.
    max_row_count = min(tracker.window or np.inf, (tracker.half_life or np.inf) / np.log(2))
    prior_row_count = float(min(_PRIOR_ROW_COUNT, max_row_count))
    weights = np.empty(inputs.is_active.shape)
    _fill_loss_advantages(inputs, float(pooling), prior_row_count, weights)
    np.exp(LOSS_EXPONENT / temperature * weights, out=weights)
    return weights / np.einsum("rm->r", weights)[:, None]


@kernel
def _fill_loss_advantages(
    inputs: RaceInputs, pooling: float, prior_row_count: float, advantages: Floats
) -> None:
    """Fill `advantages` (n_races, n_models) with min(score) − score, or −inf for an inactive model."""
    series_losses, series_row_counts = inputs.series_scores
    group_losses, group_row_counts = inputs.group_scores
    series_index, group_index, is_active = inputs.series_index, inputs.group_index, inputs.is_active
    race_count, model_count = advantages.shape
    for race in range(race_count):
        series, group = series_index[race], group_index[race]
        series_max_rows, series_margin = _compute_shrinkage_limits(series_row_counts, series)
        group_max_rows, group_margin = _compute_shrinkage_limits(group_row_counts, group)
        best_score = np.inf
        for model in range(model_count):
            series_rows, group_rows = series_row_counts[series, model], group_row_counts[group, model]
            series_score = _shrink_score(
                series_losses[series, model], series_rows, series_max_rows, series_margin, prior_row_count
            )
            score = _shrink_score(
                group_losses[group, model], group_rows, group_max_rows, group_margin, prior_row_count
            )
            if series_rows > 0:
                score += (1 - pooling) * series_rows / series_max_rows * (series_score - score)
            advantages[race, model] = score if is_active[race, model] else np.inf
            best_score = min(best_score, advantages[race, model])
        for model in range(model_count):
            advantages[race, model] = best_score - advantages[race, model]


@kernel(inline="always")
def _compute_shrinkage_limits(row_counts: Floats, index: int) -> tuple[float, float]:
    """Return the maximum of `row_counts[index]`, and the noise margin `_NOISE_MARGIN + ln(k)`.

    k is the number of models with fewer rows than the maximum, any of which may lead by chance.
    """
    max_row_count = incomplete_count = 0.0
    for model in range(row_counts.shape[1]):
        max_row_count = max(max_row_count, row_counts[index, model])
    for model in range(row_counts.shape[1]):
        incomplete_count += 0 < row_counts[index, model] < max_row_count
    return max_row_count, _NOISE_MARGIN + np.log(incomplete_count) if incomplete_count else _NOISE_MARGIN


@kernel(inline="always")
def _shrink_score(
    score: float, row_count: float, max_row_count: float, noise_margin: float, prior_row_count: float
) -> float:
    """Shrink `score` towards 0 by row_count / (row_count + prior_row_count).

    A negative score from more than one row keeps its excess over `noise_margin / row_count`, up to the
    value that it would keep with `max_row_count` rows.
    """
    shrunk = score * row_count / (row_count + prior_row_count)
    if score < 0 and 1 < row_count < max_row_count:
        beyond_noise = score + noise_margin / row_count
        least_shrunk = score * max_row_count / (max_row_count + prior_row_count)
        return min(shrunk, max(beyond_noise, least_shrunk))
    return shrunk
