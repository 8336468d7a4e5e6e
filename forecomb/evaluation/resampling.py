"""Decomposition of an evaluation's ranking score into the units that the bootstrap resamples."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Ints, sum_segments
from forecomb.evaluation.evaluate import Evaluation
from forecomb.evaluation.pooled_scores import compute_jackknife_sample
from forecomb.scoring.bootstrap import ScoreSample
from forecomb.scoring.metrics import CustomMetric, PooledMetric, RelativeMetric

# Series are not resampled if they are fewer than this and fewer than the independent time blocks.
_MIN_SERIES = 20
# With fewer independent time blocks than this, time is resampled only if the series have common shocks.
_MIN_TIME_BLOCKS = 3
# Variance of per-period sign sums, over its value under independence, that indicates common shocks.
_COMMON_SHOCK_VARIANCE_RATIO = 2.0


def build_bootstrap_samples(evaluation: Evaluation) -> list[ScoreSample]:
    """Decompose the ranking score by time, by series or by both, depending on the number of units.

    Only resampling over time accounts for shocks that are common to the series. A few long series are
    treated as fixed, and are not resampled.
    """
    rows, timeline, metric = evaluation.rows, evaluation.task.timeline, evaluation.ranking_metric
    all_series = evaluation.decompose_by_series(metric)
    is_scored = all_series.denominators.any(axis=0) | (all_series.numerators > 0).any(axis=(0, 1))
    if isinstance(metric, PooledMetric):
        is_scored = rows.lengths > 0
    series_sample = replace(
        all_series,
        numerators=all_series.numerators[..., is_scored],
        denominators=all_series.denominators[:, is_scored],
    )
    if isinstance(metric, CustomMetric):
        series_sample = compute_jackknife_sample(
            metric, rows, (np.cumsum(is_scored) - 1)[rows.owner], series_sample
        )

    available_at = timeline.get_availability_times(rows)
    origins, origin_index = np.unique(timeline.get_origins(rows), return_inverse=True)
    overlap = int((np.searchsorted(origins, available_at) - origin_index).max())
    time_sample = _decompose_by_time(evaluation, all_series, origin_index, "origins", overlap)
    # A test on few blocks has low power, so it requires evidence of common shocks.
    if time_sample.independent_count < _MIN_TIME_BLOCKS:
        has_common_timeline = rows.dated or time_sample.independent_count > 1
        if not (has_common_timeline and _has_common_shocks(evaluation, available_at)):
            return [series_sample]
    if time_sample.independent_count < 2:
        # Errors from one origin are autocorrelated, so only the two halves are treated as independent.
        half_index = (available_at > np.median(np.unique(available_at))).astype(np.int64)
        time_sample = _decompose_by_time(evaluation, all_series, half_index, "halves of the period", None)
    if series_sample.unit_count < min(_MIN_SERIES, time_sample.independent_count):
        return [time_sample]
    return [time_sample, series_sample]


def _decompose_by_time(
    evaluation: Evaluation, series_sample: ScoreSample, unit_index: Ints, unit_name: str, overlap: int | None
) -> ScoreSample:
    """Decompose the ranking score by the units `unit_index` (n_rows,), which are in time order."""
    metric = evaluation.ranking_metric
    if isinstance(metric, PooledMetric):
        sample = evaluation.decompose_pooled(metric, unit_index, int(unit_index.max()) + 1)
    else:
        sample = _linearize(evaluation, series_sample, unit_index)
    sample = replace(sample, unit_name=unit_name, overlap=overlap)
    if isinstance(metric, CustomMetric):
        return compute_jackknife_sample(metric, evaluation.rows, unit_index, sample)
    return sample


def _linearize(evaluation: Evaluation, series_sample: ScoreSample, unit_index: Ints) -> ScoreSample:
    """Express the scores as means over the units `unit_index` (n_rows,), by a first-order expansion."""
    rows, metric = evaluation.rows, evaluation.ranking_metric
    unit_count = unit_index.max() + 1
    scores = series_sample.compute_scores()[:, None]
    deviations = np.zeros((len(rows.models), unit_count))
    denominators = series_sample.denominators.sum(axis=1)
    for component, terms, denominator in zip(
        metric.components, series_sample.numerators, denominators, strict=True
    ):
        losses = evaluation.compute_losses(component)
        loss_sums = sum_segments(losses, rows.offsets)
        gradients = (
            component.power * terms / np.where(loss_sums > 0, loss_sums, np.inf) / (denominator or np.nan)
        )
        mean_losses = loss_sums / np.maximum(rows.lengths, 1)
        for index in range(len(deviations)):
            centered_losses = losses[index] - mean_losses[index][rows.owner]
            deviations[index] += np.bincount(
                unit_index, gradients[index][rows.owner] * centered_losses, unit_count
            )
    if isinstance(metric, RelativeMetric):
        deviations -= scores * deviations[evaluation.names.index(metric.benchmark)]
    return ScoreSample(
        (scores + unit_count * deviations / len(metric.components))[None], np.ones((1, unit_count))
    )


def _has_common_shocks(evaluation: Evaluation, periods: Ints) -> bool:
    """Test whether the signs of errors or of loss differences are correlated within a (period, step) cell."""
    rows = evaluation.rows
    cell_index = np.unique(periods, return_inverse=True)[1] * (rows.step.max() + 1) + rows.step
    losses = evaluation.compute_losses(evaluation.ranking_metric.components[0])
    error_signs = np.nan_to_num(np.sign(evaluation.task.rows.forecasts - rows.y))
    difference_signs = np.nan_to_num(np.sign(losses[0] - losses))
    centered_signs = difference_signs - difference_signs.mean(axis=1, keepdims=True)
    return any(
        (np.bincount(cell_index, signs) ** 2).sum() > _COMMON_SHOCK_VARIANCE_RATIO * (signs @ signs)
        for signs in np.vstack([error_signs, centered_signs])
    )
