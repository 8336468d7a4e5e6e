"""Pool the series' model scores and loss correlations within each group."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.engine.groups import SeriesGroups
from forecomb.methods.order_statistics import compute_model_medians
from forecomb.methods.race.duplicates import find_representatives, is_representative
from forecomb.methods.race.loss_sums import COUNT, ModelScores, compute_scores, pool_correlations

# Tuned constants, chosen on simulated data, the real pools or the validation periods of M3 and M4.
# Scores are averaged as asinh(score / _SCORE_SCALE), which limits the influence of extreme series.
_SCORE_SCALE = 0.1
# A series with n rows has the weight n / (n + _PRIOR_ROW_COUNT) in its group.
_PRIOR_ROW_COUNT = 3.0
# A reference model's log relative loss exceeds the best one by less than this.
_MAX_REFERENCE_EXCESS = np.log(2.5)


@dataclass(frozen=True)
class GroupStatistics:
    group_index: Ints
    """Shape (n_series,): the group of each series."""
    scores: ModelScores
    """Arrays of shape (n_groups, n_models)."""
    correlations: Floats
    """Shape (n_groups, n_models, n_models): the correlations of the losses."""
    is_reference: Bools
    """Shape (n_groups, n_models): the models whose median score is defined as 0."""


def pool_statistics(
    model_sums: Floats,
    groups: SeriesGroups,
    *,
    pair_sums: Floats,
    pair_sample: SeriesGroups,
    demand_sizes: Floats | None,
) -> GroupStatistics:
    """Pool `model_sums` (one entry per series) and `pair_sums` (one per series of `pair_sample`).

    `demand_sizes` (n_series,) is positive for intermittent series, which then form separate groups. With
    None, they get no special treatment.
    """
    if demand_sizes is not None:
        groups = groups.split_by(demand_sizes > 0)
    pair_weights = _compute_series_weights(model_sums[pair_sample.sampled_series, COUNT], pair_sample)
    correlations = pool_correlations(
        pair_sums, pair_weights, groups.group_index[pair_sample.sampled_series], groups.group_count
    )

    # The scores depend on the duplicates, so here duplicates are identified by correlation alone.
    shape = correlations.shape[:2]
    representative = find_representatives(correlations, np.zeros(shape), np.ones(shape, np.bool_))
    series_scores = compute_scores(model_sums, groups.sampled_series)
    if demand_sizes is not None:
        _merge_intermittent_scores(series_scores, model_sums, groups, demand_sizes)
    scores, is_reference = _pool_scores(series_scores, groups, is_representative(representative))
    return GroupStatistics(groups.group_index, scores, correlations, is_reference)


def center_scores(scores: ModelScores, is_reference: Bools) -> Floats:
    """Subtract the reference models' median from each series' scores. A model without rows gets 0."""
    has_rows = scores.effective_row_count > 0
    medians = compute_model_medians(np.where(has_rows & is_reference, scores.log_relative_loss, np.nan))
    return np.where(has_rows, scores.log_relative_loss - medians[:, None], 0.0)


def _pool_scores(
    series_scores: ModelScores, groups: SeriesGroups, is_distinct: Bools
) -> tuple[ModelScores, Bools]:
    """Return each group's scores and reference models, from the scores of its sampled series.

    With s = _SCORE_SCALE, a group's score is s · sinh(weighted mean of asinh(centered series score / s)).
    `is_distinct` (n_groups, n_models) is True for one model of each duplicate cluster.
    """
    model_count = is_distinct.shape[1]
    group_index = groups.group_index[groups.sampled_series]
    flat_index = (group_index[:, None] * model_count + np.arange(model_count)).ravel()
    series_weights = _compute_series_weights(series_scores.effective_row_count, groups)

    def sum_by_group(values: Floats) -> Floats:
        sums = np.bincount(flat_index, values.ravel(), is_distinct.size)
        return sums.reshape(is_distinct.shape).astype(np.float64)

    has_rows_in_group = sum_by_group(series_weights) > 0

    def sum_with_panel_fallback(values: Floats) -> Floats:
        sums = sum_by_group(values)
        return np.where(has_rows_in_group, sums, sums.sum(axis=0))

    row_counts = sum_with_panel_fallback(series_scores.effective_row_count)
    weight_sums = sum_with_panel_fallback(series_weights)
    has_rows = weight_sums > 0

    def average_scores(is_reference: Bools) -> Floats:
        centered = center_scores(series_scores, is_reference[group_index])
        sums = sum_with_panel_fallback(series_weights * np.arcsinh(centered / _SCORE_SCALE))
        return _SCORE_SCALE * np.sinh(sums / np.where(has_rows, weight_sums, 1))

    def fill_with_max(values: Floats) -> Floats:
        return np.where(has_rows, values, values.max(axis=1, keepdims=True))

    # Duplicates and very inaccurate models must not shift the median. The best score is taken among frequent
    # models, because a rare one could disqualify all the models that most series have.
    pooled = average_scores(is_distinct)
    max_weight_sum = (weight_sums * is_distinct).max(axis=1, keepdims=True)
    is_frequent = is_distinct & (2 * weight_sums >= max_weight_sum)
    best_score = np.where(is_frequent, pooled, np.inf).min(axis=1, keepdims=True)
    is_reference = is_distinct & (pooled < best_score + _MAX_REFERENCE_EXCESS)
    if (is_reference != is_distinct).any():
        pooled = average_scores(is_reference)
    # A model without rows in any group gets the worst score.
    return ModelScores(fill_with_max(pooled), fill_with_max(row_counts)), is_reference


def _merge_intermittent_scores(
    series_scores: ModelScores, model_sums: Floats, groups: SeriesGroups, demand_sizes: Floats
) -> None:
    """Overwrite each intermittent series' log relative losses with those of its group's summed losses.

    Most intermittent series have few non-zero actuals, so separately they favor the lowest forecast.
    """
    intermittent = np.flatnonzero(demand_sizes[groups.sampled_series])
    if not len(intermittent):
        return
    series_indices = groups.sampled_series[intermittent]
    distinct_groups, group_index = np.unique(groups.group_index[series_indices], return_inverse=True)
    scales = groups.sample_weights[intermittent] / demand_sizes[series_indices]
    group_sums = np.zeros((len(distinct_groups), *model_sums.shape[1:]))
    np.add.at(group_sums, group_index, model_sums[series_indices] * scales[:, None, None])
    series_scores.log_relative_loss[intermittent] = compute_scores(group_sums, group_index).log_relative_loss


def _compute_series_weights(row_counts: Floats, sample: SeriesGroups) -> Floats:
    """Return the pooling weights for `row_counts` (n_sampled_series, n_models)."""
    return sample.sample_weights[:, None] * row_counts / (row_counts + _PRIOR_ROW_COUNT)
