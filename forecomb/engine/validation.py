"""Build walk-forward validation sets of bounded size inside a history, and score predictions on them.

A case is one series in one fold.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from forecomb.arrays import Floats, Ints, compute_offsets, concatenate_ranges, mask_run_starts
from forecomb.data.panel import Panel
from forecomb.engine.groups import compute_sample_weights, compute_sampling_priorities, select_pooled_series
from forecomb.engine.outliers import drop_empty_rows, filter_outliers
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import select_spaced_times, stack_folds
from forecomb.scoring.metrics import CustomMetric, normalize_series_importance, resolve_metric
from forecomb.scoring.scales import compute_series_scales

# Limits on time and memory, whatever the size of the panel.
MIN_CASES = 8
_MAX_CASES = 2400
_MIN_FOLDS = 3
_MAX_FOLDS = 40
_MAX_ORIGINS_PER_FOLD = 6
_MAX_PERIODS = 1500
_MAX_SAMPLE_ROWS = 125_000
# Each fold copies the sample. Only multi-step forecasts from many cutoffs approach this limit.
_MAX_STACKED_ROWS = 3_600_000
# Beyond `_MAX_PERIODS` rows, this many rows of a series count as one against the limit on sample rows.
_ROWS_PER_PERIOD = 10
# Up to this many models the sample is constant, so that adding duplicates cannot change the tuned values.
_MAX_FULL_BUDGET_MODELS = 24


class ValidationSet:
    """The folds of a sample, stacked into one panel with a series for each case."""

    def __init__(
        self, sample: Panel, first_origins: Ints, last_origins: Ints, options: Mapping[str, Any]
    ) -> None:
        """Create a fold for each origin range. The `metric` or `loss` in `options` scores them."""
        self.history, rows = stack_folds(sample, first_origins, last_origins)
        self.filtered_history = filter_outliers(self.history)
        outlier_statistics = self.filtered_history.statistics
        # One outlier that only some candidates exclude would decide the comparison.
        self.rows = drop_empty_rows(filter_outliers(rows, outlier_statistics))
        self.series_count = sample.n_series

        self._metric = resolve_metric(options.get("metric"), options.get("loss"))[1]
        # A series whose scale the metric leaves undefined still needs weights, so it gets a fallback scale.
        scales = self._metric.compute_scales(sample)
        fallback_scales = compute_series_scales(sample) ** (1 / self._metric.power)
        self._scales = np.resize(np.where(np.isnan(scales), fallback_scales, scales), self.history.n_series)
        has_default_loss = options.keys().isdisjoint({"metric", "loss"})
        self._squared_rows = np.flatnonzero(
            outlier_statistics.is_intermittent[self.rows.owner] & has_default_loss
        )

        weights = normalize_series_importance(self.rows)
        self._scored_cases = np.flatnonzero(weights > 0)
        self.case_weights = weights[self._scored_cases]
        self.fold_index, self.series_index = np.divmod(self._scored_cases, sample.n_series)

    @classmethod
    def from_history(cls, history: Panel, options: Mapping[str, Any]) -> Self:
        """Sample series and folds of `history` within the limits on cases and rows."""
        case_count = max(int(_MAX_CASES * compute_budget_fraction(history) ** 2), MIN_CASES)
        sample = sample_history(history, max_series=case_count // _MIN_FOLDS, max_rows=_MAX_SAMPLE_ROWS)
        fold_count = min(case_count // sample.n_series, _MAX_STACKED_ROWS // sample.n_rows, _MAX_FOLDS)
        first_origins, last_origins = choose_folds(sample, max(fold_count, _MIN_FOLDS))
        return cls(sample, first_origins, last_origins, options)

    def score(self, predictions: Floats) -> Floats:
        """Return each case's metric for `predictions` of `rows`.

        Without an explicit metric or loss, intermittent series are scored by squared error.
        """
        if isinstance(self._metric, CustomMetric):
            cases = (slice(*self.rows.offsets[case : case + 2]) for case in self._scored_cases)
            scores = [
                self._metric.compute_scores(self.rows.y[rows], predictions[None, rows]) for rows in cases
            ]
            # A case without a score, as where the function divides by actuals of 0, favors no candidate.
            return np.nan_to_num(np.ravel(scores))
        losses = self._metric.loss.compute_values(self.rows.y, predictions[None])
        squared = self._squared_rows
        losses[0, squared] *= losses[0, squared] / self._scales[self.rows.owner[squared]]
        return self._metric.score_series(losses, self.rows.offsets, self._scales)[0, self._scored_cases]


def choose_folds(history: Panel, max_folds: int) -> tuple[Ints, Ints]:
    """Return the first and last origin of each fold, among the later origins with at least one actual."""
    timeline = Timeline.from_history(history)
    row_origins = timeline.get_origins(history)
    row_origins = row_origins[row_origins >= timeline.get_availability_times(history).min()]
    origins = np.unique(row_origins)
    if len(origins) > 2 * _MIN_FOLDS:
        origins = origins[len(origins) // 4 :]
    if len(origins) <= max_folds:
        return origins, origins
    # The last fold ends at the last origin, where a change in the models matters most.
    boundaries = np.searchsorted(
        origins, select_spaced_times(row_origins[row_origins >= origins[0]], max_folds + 1)
    )
    last_indices = boundaries[1:] if len(boundaries) > 1 else boundaries
    previous_last_indices = np.r_[-1, last_indices[:-1]]
    first_indices = np.maximum(last_indices - _MAX_ORIGINS_PER_FOLD, previous_last_indices) + 1
    return origins[first_indices], origins[last_indices]


def compute_budget_fraction(history: Panel) -> float:
    """Return the factor, at most 1, that scales sample sizes down for a history with many models."""
    return min(_MAX_FULL_BUDGET_MODELS / len(history.models), 1.0)


def sample_history(history: Panel, *, max_series: int, max_rows: int) -> Panel:
    """Return the latest periods of a priority sample of the non-empty series, weighted by `importance`."""
    candidates = select_pooled_series(history)
    candidates = candidates[history.lengths[candidates] > 0]
    priority = compute_sampling_priorities(history, candidates)
    order = np.argsort(priority, kind="stable")
    series_indices = candidates[order[:max_series]]

    stops, lengths = history.offsets[series_indices + 1], history.lengths[series_indices]
    for index in np.flatnonzero(lengths > _MAX_PERIODS):
        ds = history.ds[stops[index] - lengths[index] : stops[index]]
        period_starts = np.flatnonzero(mask_run_starts(ds))
        lengths[index] -= period_starts[-_MAX_PERIODS:][0]
    costs = np.maximum(np.minimum(lengths, _MAX_PERIODS), lengths // _ROWS_PER_PERIOD)
    count_within_budget = int(np.searchsorted(np.cumsum(costs), max_rows * compute_budget_fraction(history)))
    series_count = min(max_series, max(count_within_budget, 2))

    selected = np.argsort(series_indices[:series_count])
    series_indices, stops, lengths = series_indices[selected], stops[selected], lengths[selected]
    sample = history.with_series(series_indices).with_rows(
        concatenate_ranges(stops - lengths, lengths), compute_offsets(lengths)
    )
    if len(candidates) < 2:
        return sample
    threshold = priority[order[series_count]] if series_count < len(order) else np.inf
    return replace(sample, importance=compute_sample_weights(history, series_indices, threshold))
