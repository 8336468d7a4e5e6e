"""The features of the context model. All but the user's context are unit-free, and known at the cutoff."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Bools, Floats, Ints, mask_run_starts
from forecomb.context.running_means import Observations, Origins, RunningMeans, compute_running_means
from forecomb.data.context import get_context_numbers, is_context_label
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, normalize_weights
from forecomb.engine.timeline import argsort_by_cutoff
from forecomb.scoring.losses import ROUNDING_RTOL
from forecomb.scoring.scales import extract_actuals

# Only this many of a column's most frequent labels get an indicator.
MAX_LABEL_COUNT = 32
# The trees distinguish this many models, and know the others only by their features.
_MAX_LEADING_MODEL_COUNT = 12
_MAX_MAGNITUDE = 1e6

type FeatureMatrix = NDArray[np.float32]
"""Shape (n_features, n_examples), NaN where a value is missing."""


class FeatureLayout(NamedTuple):
    """The features that were chosen on the training rows."""

    labels: list[Floats]
    """For each context column, the codes of the labels that have an indicator."""
    leading_models: Ints
    """The indices of the models with the largest mean weights."""
    uses_recent_actuals: bool

    @classmethod
    def from_training_rows(cls, rows: RowDescriptions, *, uses_recent_actuals: bool) -> Self:
        labels = []
        for column in rows.context:
            codes, counts = np.unique(column[is_context_label(column)], return_counts=True)
            labels.append(codes[np.argsort(-counts, kind="stable")[:MAX_LABEL_COUNT]])
        mean_weights = rows.weights.mean(axis=1)
        leading_models = np.argsort(-mean_weights, kind="stable")[:_MAX_LEADING_MODEL_COUNT]
        return cls(labels, np.sort(leading_models[mean_weights[leading_models] > 0]), uses_recent_actuals)


@dataclass(frozen=True)
class SeriesSummaries:
    """The running means of the history at each distinct pair of a series and a cutoff of some rows."""

    origin_index: Ints
    """Shape (n_rows,): each row's index into the last axis of the means."""
    actuals: RunningMeans
    """Of the actuals, and of their first differences."""
    error_observations: Observations
    origins: Origins
    context_means: Floats

    @classmethod
    def from_history(cls, history: Panel, rows: Panel) -> Self:
        order = argsort_by_cutoff(rows)
        is_new_origin = mask_run_starts(rows.owner[order], rows.cutoff[order])
        origins = Origins(rows.owner[order[is_new_origin]], rows.cutoff[order[is_new_origin]])
        origin_index = np.empty(rows.n_rows, np.int64)
        origin_index[order] = np.cumsum(is_new_origin) - 1
        errors = Observations(history.offsets, history.ds, history.step, history.forecasts, history.y)
        context = np.zeros((0, history.n_rows)) if history.context is None else history.context
        context_values = errors._replace(
            values=get_context_numbers(context), centers=np.zeros(history.n_rows)
        )
        return cls(
            origin_index,
            _summarize_actuals(history, origins),
            errors,
            origins,
            compute_running_means(context_values, origins).slow,
        )

    @cached_property
    def errors(self) -> RunningMeans:
        """The means of each model's forecast minus the actual."""
        return compute_running_means(self.error_observations, self.origins)

    @cached_property
    def scale(self) -> Floats:
        """Shape (n_rows,): the recent mean absolute change of the actuals. NaN if it is unknown or 0."""
        level, scale = self.actuals.slow_magnitude
        return np.where(scale > ROUNDING_RTOL * level, scale, np.nan)[self.origin_index]


@dataclass(frozen=True)
class RowDescriptions:
    """Rows with a scale and a base forecast. Arrays are (n_rows,) or (n_models, n_rows)."""

    summaries: SeriesSummaries
    origin_index: Ints
    step: Ints
    scale: Floats
    values: Floats
    """The base method's forecasts."""
    context: Floats
    is_usable: Bools
    weights: Floats
    """The positive part of the base method's weights, normalized."""
    deviations: Floats
    """(forecast − Σ weights · forecasts) / scale, and 0 where a forecast is not usable."""

    @classmethod
    def from_blend(cls, summaries: SeriesSummaries, rows: Panel, blend: Blend, indices: Ints) -> Self:
        """Describe the rows at `indices`, which are among those of `find_adjustable_rows`."""
        forecasts, origin_index = rows.forecasts[:, indices], summaries.origin_index[indices]
        is_usable = np.isfinite(forecasts)
        if blend.left_out is not None:
            is_usable &= ~blend.left_out[:, indices]
        forecasts = np.where(is_usable, forecasts, 0)
        weights = normalize_weights(blend.weights[:, indices].clip(0), is_usable)
        scale = summaries.actuals.slow_magnitude[1, origin_index]
        deviations = (forecasts - (weights * forecasts).sum(axis=0)) / scale
        is_usable &= np.abs(deviations) < _MAX_MAGNITUDE
        context = np.zeros((0, len(indices))) if rows.context is None else rows.context[:, indices]
        return cls(
            summaries,
            origin_index,
            rows.step[indices],
            scale,
            blend.values[indices],
            context,
            is_usable,
            weights * is_usable,
            np.where(is_usable, deviations, 0),
        )

    @cached_property
    def dispersion(self) -> Floats:
        return (self.weights * np.abs(self.deviations)).sum(axis=0) + 1e-6

    def build_context_features(self, layout: FeatureLayout) -> FeatureMatrix:
        """Return the step, each number, its distance from the series' recent mean, and the indicators."""
        numbers = get_context_numbers(self.context)
        anomalies = numbers - self.summaries.context_means[: len(numbers), self.origin_index]
        indicators = [
            column == labels[:, None] for column, labels in zip(self.context, layout.labels, strict=True)
        ]
        return np.vstack([self.step, numbers, anomalies, *indicators], dtype=np.float32)

    def build_row_features(self, layout: FeatureLayout) -> FeatureMatrix:
        """Return the context features, and those of the series and the combination."""
        actuals, index = self.summaries.actuals, self.origin_index
        columns = [self._drift, actuals.slow_magnitude[0, index] / self.scale, self.dispersion]
        if layout.uses_recent_actuals:
            columns += [
                (self.values - actuals.last[0, index]) / self.scale,
                (actuals.fast[0, index] - actuals.slow[0, index]) / self.scale,
                self._combined_bias,
            ]
        return np.vstack([self.build_context_features(layout), convert_to_features(columns)])

    def build_correction_features(self, layout: FeatureLayout) -> FeatureMatrix:
        """Return the row features and the deviations of the leading models."""
        deviations = np.where(self.is_usable, self.deviations, np.nan)[layout.leading_models]
        return np.vstack([self.build_row_features(layout), convert_to_features(deviations)])

    def build_forecast_features(self, layout: FeatureLayout, row: Ints, model: Ints) -> FeatureMatrix:
        """Return the features of the forecasts at the index pairs (`row`, `model`). The last is the model."""
        deviations = self.deviations[model, row]
        standardized = deviations / self.dispersion[row]
        columns = [standardized, np.abs(standardized)]
        if layout.uses_recent_actuals:
            errors, direction = self.summaries.errors, np.sign(deviations.round(9))
            columns += [
                standardized * np.sign(self._drift.round(9))[row],
                deviations,
                direction * self._biases[model, row],
                direction * self._combined_bias[row],
                self._divide_by_weighted_mean(errors.fast_magnitude)[model, row],
                self._divide_by_weighted_mean(errors.slow_magnitude)[model, row],
            ]
        model_labels = np.full(len(self.weights), -1)
        model_labels[layout.leading_models] = np.arange(len(layout.leading_models))
        columns.append(model_labels[model])
        row_features = self.build_row_features(layout)
        features = np.empty((len(row_features) + len(columns), len(row)), np.float32)
        row_features.take(row, axis=1, out=features[: len(row_features)], mode="clip")
        features[len(row_features) :] = convert_to_features(columns)
        return features

    @cached_property
    def _drift(self) -> Floats:
        return (self.values - self.summaries.actuals.slow[0, self.origin_index]) / self.scale

    @cached_property
    def _biases(self) -> Floats:
        return self.summaries.errors.fast[:, self.origin_index] / self.scale

    @cached_property
    def _combined_bias(self) -> Floats:
        return np.nansum(self.weights * self._biases, axis=0)

    def _divide_by_weighted_mean(self, means: Floats) -> Floats:
        values = means[:, self.origin_index] / self.scale
        return values / (np.nansum(self.weights * values, axis=0) + 1e-6)


def find_adjustable_rows(summaries: SeriesSummaries, blend: Blend) -> Ints:
    """Return the indices of the rows that have a scale and a base forecast."""
    return np.flatnonzero(np.isfinite(summaries.scale) & np.isfinite(blend.values))


def convert_to_features(columns: list | Floats) -> FeatureMatrix:
    """Clip and round `columns`, so that a change of units does not move a value across a split."""
    return np.clip(columns, -_MAX_MAGNITUDE, _MAX_MAGNITUDE).round(6).astype(np.float32)


def _summarize_actuals(history: Panel, origins: Origins) -> RunningMeans:
    """Summarize each raw series if it has two values by the cutoff, and otherwise the history's actuals."""
    horizons = history.step[mask_run_starts(history.owner, history.ds)]
    summary = None
    for series in (extract_actuals(history), history.series):
        if series is None:
            break
        differences = np.diff(series.y, prepend=np.nan)
        differences[series.offsets[:-1][series.lengths > 0]] = np.nan
        steps = horizons if summary is None else np.full(len(series.y), series.seasons[0])
        values = np.array([series.y, differences])
        means = np.array(
            compute_running_means(
                Observations(series.offsets, series.ds, steps, values, np.zeros(len(series.y))), origins
            )
        )
        summary = means if summary is None else np.where(np.isnan(means[0, 1]), summary, means)
    assert summary is not None
    return RunningMeans(*summary)
