"""Imputation of missing forecasts and losses, so that all forecasters are scored on the same rows."""

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.panel import Panel
from forecomb.engine.outliers import filter_outliers
from forecomb.evaluation.task import Task

# Cap on a loss's contribution to the difficulty of its row, as a multiple of the row's median loss.
_MAX_LOSS_TO_MEDIAN = 100.0


def impute_worst_forecasts(scored_rows: Panel, task: Task) -> Floats:
    """Return `scored_rows.forecasts` (n_forecasters, n_rows) with missing values imputed for a competition.

    A missing forecast is replaced by the forecast with the largest absolute error in its row, among Naive2
    and the models' forecasts that are not outliers. The forecasts of `task.specialists` stay missing.
    """
    assert task.naive2 is not None
    forecasts = scored_rows.forecasts
    is_required = np.array([name not in task.specialists for name in scored_rows.models])
    is_missing = np.isnan(forecasts) & is_required[:, None]
    incomplete_rows = np.flatnonzero(is_missing.any(axis=0))
    if not len(incomplete_rows):
        return forecasts
    inliers = filter_outliers(task.rows).rows.forecasts
    candidates = np.vstack([inliers[:, incomplete_rows], task.naive2[incomplete_rows]])
    errors = np.nan_to_num(np.abs(candidates - task.rows.y[incomplete_rows]), nan=-1)
    worst_forecasts = np.zeros(task.rows.n_rows)
    worst_forecasts[incomplete_rows] = candidates[errors.argmax(axis=0), np.arange(len(incomplete_rows))]
    return np.where(is_missing, worst_forecasts, forecasts)


def impute_losses(losses: Floats, model_indices: slice, row_weights: Floats) -> Floats:
    """Return `losses` (n_forecasters, n_rows) with each missing loss imputed as `ratio * difficulty[row]`.

    The difficulty of a row is the mean loss of the other models at `model_indices`. A forecaster's ratio is
    `sum(row_weights * loss) / sum(row_weights * difficulty)` over the rows that it forecast. Omitting
    difficult rows therefore does not improve a score, and omitting easy rows does not worsen it.
    """
    is_present = ~np.isnan(losses)
    incomplete_forecasters = np.flatnonzero(is_present.any(axis=1) & ~is_present.all(axis=1))
    if not len(incomplete_forecasters):
        return losses
    is_reference = np.zeros_like(is_present)
    is_reference[model_indices] = is_present[model_indices]
    if not is_reference.any():
        is_reference = is_present
    reference_counts = is_reference.sum(axis=0)
    sorted_losses = np.sort(np.where(is_reference, losses, np.inf), axis=0)
    medians = np.take_along_axis(sorted_losses, reference_counts[None] // 2, 0)
    capped_losses = np.where(is_reference, np.minimum(losses, _MAX_LOSS_TO_MEDIAN * medians), 0)
    loss_sums = capped_losses.sum(axis=0)
    imputed = losses.copy()
    for index in incomplete_forecasters:
        other_counts = reference_counts - is_reference[index]
        difficulty = (loss_sums - capped_losses[index]) / np.maximum(other_counts, 1)
        common_rows = np.flatnonzero(is_present[index] & (other_counts > 0))
        weights = row_weights[common_rows]
        difficulty_sum = weights @ difficulty[common_rows]
        ratio = weights @ losses[index, common_rows] / difficulty_sum if difficulty_sum > 0 else 1.0
        imputed[index] = np.where(is_present[index], losses[index], ratio * difficulty)
    return imputed
