"""Summaries of a method's combined forecasts and weights, for leaderboards and reports."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forecomb.arrays import Floats, Ints, mask_run_starts, sum_segments
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, Method
from forecomb.engine.timeline import Timeline
from forecomb.evaluation.sample_losses import SampleLosses
from forecomb.methods.registry import get_settings


@dataclass(frozen=True)
class OriginWeights:
    """The weights of each (series, origin) pair, averaged over the horizon steps."""

    series_index: Ints
    """Shape (n_pairs,): the index of the series."""
    cutoff: Ints
    """Shape (n_pairs,), increasing within each series."""
    weights: Floats
    """Shape (n_models, n_pairs)."""

    def compute_turnover(self) -> float:
        """Return the mean of `sum(abs(w[t] - w[t - 1])) / 2` over consecutive origins of a series."""
        is_same_series = self.series_index[1:] == self.series_index[:-1]
        if not is_same_series.any():
            return np.nan
        distances = sum(np.abs(np.diff(model_weights)) for model_weights in self.weights)
        return float(np.mean(distances, where=is_same_series) / 2)

    def average_over_series(self, timeline: Timeline) -> tuple[Ints, Floats]:
        """Return the distinct origins on `timeline`, and the mean weights (n_models, n_origins) at each."""
        origins, origin_index = np.unique(
            self.cutoff - timeline.zero_periods[self.series_index], return_inverse=True
        )
        weight_sums = np.array([np.bincount(origin_index, model_weights) for model_weights in self.weights])
        return origins, weight_sums / np.bincount(origin_index)


def average_weights_by_origin(rows: Panel, weights: Floats) -> OriginWeights:
    """Average `weights` (n_models, n_rows) over the rows of each (series, cutoff) pair."""
    series_index, cutoff = rows.owner, rows.cutoff
    if ((cutoff[1:] < cutoff[:-1]) & (series_index[1:] == series_index[:-1])).any():
        order = np.lexsort((cutoff, series_index))
        cutoff, weights = cutoff[order], weights.take(order, axis=1)
    starts = np.flatnonzero(mask_run_starts(series_index, cutoff))
    if len(starts) < len(series_index):
        weights = average_weights_by_series(np.r_[starts, len(series_index)], weights)
    return OriginWeights(series_index[starts], cutoff[starts], weights)


def average_weights_by_series(offsets: Ints, weights: Floats) -> Floats:
    """Average `weights` (n_models, n_rows) to (n_models, n_series). A series without rows gets NaN."""
    with np.errstate(invalid="ignore"):
        return sum_segments(weights, offsets) / np.diff(offsets)


@dataclass(frozen=True)
class MethodResult:
    """One method's combined forecasts and weight statistics on the scored rows."""

    values: Floats
    """Shape (n_rows,)."""
    quantiles: Floats | None
    """Shape (n_levels, n_rows)."""
    weights: Floats
    """Shape (n_models, n_series): the mean over each series' scored rows."""
    origins: Ints
    """Shape (n_origins,): every origin, including those that are not scored."""
    origin_weights: Floats
    """Shape (n_models, n_origins): the mean over series."""
    turnover: float
    effective_models: float
    """The mean over rows of `sum(abs(w)) ** 2 / sum(w ** 2)`."""
    outlier_count: int
    """The number of model forecasts that were excluded as outliers."""
    settings: dict[str, Any]
    """The method's options after tuning, by name."""
    combines_quantiles: bool
    weights_point_models: bool
    """Whether, in most rows, at least half of the weight is on models without their own quantiles."""
    components: Floats | None = None
    """Shape (n_components, n_rows)."""
    sample_losses: SampleLosses = field(default_factory=dict)
    """The losses of the combined samples, if the task has metrics of samples."""


def summarize_combination(
    method: Method, rows: Panel, combination: Blend, timeline: Timeline, scored_indices: Ints | None = None
) -> MethodResult:
    """Summarize the `combination` of `rows`. `scored_indices` selects the scored rows, by default all."""
    selection = slice(None) if scored_indices is None else scored_indices
    offsets = rows.offsets if scored_indices is None else np.searchsorted(scored_indices, rows.offsets)
    weights = combination.weights[:, selection]
    squared_norms = np.einsum("kr,kr->r", weights, weights)
    with np.errstate(invalid="ignore"):
        effective_counts = np.abs(weights).sum(axis=0) ** 2 / squared_norms
    by_origin = average_weights_by_origin(rows, combination.weights)
    origins, origin_weights = by_origin.average_over_series(timeline)
    return MethodResult(
        values=combination.values[selection],
        quantiles=None if combination.quantiles is None else combination.quantiles[:, selection],
        weights=average_weights_by_series(offsets, weights),
        origins=origins,
        origin_weights=origin_weights,
        turnover=by_origin.compute_turnover(),
        effective_models=(
            float(np.mean(effective_counts, where=squared_norms > 0)) if squared_norms.any() else np.nan
        ),
        outlier_count=0 if combination.left_out is None else int(combination.left_out[:, selection].sum()),
        settings=get_settings(method),
        combines_quantiles=method.combines_quantiles or rows.holds_samples,
        weights_point_models=_has_weight_on_point_models(rows, weights, selection),
        components=None if combination.components is None else combination.components[:, selection],
    )


def _has_weight_on_point_models(rows: Panel, weights: Floats, selection: Ints | slice) -> bool:
    """Return `MethodResult.weights_point_models` for the `weights` of the rows in `selection`."""
    if rows.quantiles is None:
        return False
    has_quantiles = np.zeros(weights.shape, bool)
    for level, quantiles in zip(rows.levels, rows.quantiles, strict=True):
        if level != 0.5:
            has_quantiles |= np.isfinite(quantiles[:, selection])
    magnitudes = np.abs(weights)
    is_point_row = 2 * magnitudes.sum(axis=0, where=has_quantiles) < magnitudes.sum(axis=0) * (1 + 1e-9)
    return bool(2 * is_point_row.sum() > len(is_point_row))
