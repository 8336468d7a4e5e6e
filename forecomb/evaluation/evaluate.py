"""Evaluation of combination methods on a task, together with the task's models.

A forecaster is anything that is scored: a method, a model, a rival or the benchmark.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from forecomb.arrays import Bools, Floats, Ints, compute_offsets
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import prepare_model_quantiles
from forecomb.engine.method import Method
from forecomb.errors import InputError, make_unknown_name_error
from forecomb.evaluation.imputation import impute_losses, impute_worst_forecasts
from forecomb.evaluation.pooled_scores import sum_by_unit
from forecomb.evaluation.results import MethodResult
from forecomb.evaluation.sample_losses import score_model_samples
from forecomb.evaluation.task import BENCHMARK, Task
from forecomb.methods.registry import METHODS, make_method
from forecomb.progress import map_in_threads
from forecomb.scoring.bootstrap import ScoreSample
from forecomb.scoring.losses import ProbabilityScore
from forecomb.scoring.metrics import (
    BiasMetric,
    Coverage,
    CustomMetric,
    Metric,
    PooledMetric,
    RelativeMetric,
    SampleMetric,
    normalize_series_importance,
)
from forecomb.scoring.sample_scores import SampleLoss
from forecomb.threads import get_thread_count

BASELINE_METHODS = ("mean", "median")
# Much of a walk-forward evaluation is serial array code, so a few concurrent methods use the idle cores.
_MAX_CONCURRENT_METHODS = 3


@dataclass(frozen=True)
class Evaluation:
    """The forecasts of all forecasters on the rows of a task."""

    task: Task
    results: dict[str, MethodResult]
    """The result of each method, by name."""
    rows: Panel
    """The task's rows. Its `models` are the methods, the task's models, the rivals and the benchmark."""
    quantiles: dict[str, Floats]
    """Shape (n_levels, n_rows), for each forecaster that has quantiles."""
    scales: dict[Metric, Floats]
    """Shape (n_series,), for each component of the task's metrics."""
    baselines: list[str]
    """The methods that were added only for the comparison in the conclusion."""
    sample_losses: dict[SampleLoss, Floats] = field(default_factory=dict)
    """Shape (n_forecasters, n_rows), NaN where a forecast is missing."""
    _loss_cache: dict[Metric, Floats] = field(default_factory=dict, init=False)

    @property
    def names(self) -> list[str]:
        """The names of all forecasters. The first is the featured method."""
        return list(self.rows.models)

    @property
    def ranking_metric(self) -> Metric | RelativeMetric:
        return self.task.metrics[self.task.ranking_metric]

    def take_rows(self, row_indices: Ints) -> Self:
        """Return the evaluation of the rows at the ascending `row_indices`, for scoring only."""
        task, series = self.task, np.unique(self.rows.owner[row_indices])
        offsets = np.append(np.searchsorted(row_indices, self.rows.offsets[series]), len(row_indices))

        def select_rows(panel: Panel) -> Panel:
            panel = panel if panel.holds_probabilities else panel.points()
            return replace(panel, series=None).with_series(series).with_rows(row_indices, offsets)

        # The timeline needs only the last row of each series.
        history = replace(task.history.points(), series=None)
        is_nonempty = history.lengths[series] > 0
        last_rows = history.offsets[series[is_nonempty] + 1] - 1
        task = replace(
            task,
            history=history.with_series(series).with_rows(
                last_rows, compute_offsets(is_nonempty.astype(np.int64))
            ),
            rows=select_rows(task.rows),
            naive2=None if task.naive2 is None else task.naive2[row_indices],
        )
        return replace(
            self,
            task=task,
            rows=select_rows(self.rows),
            quantiles={name: values[:, row_indices] for name, values in self.quantiles.items()},
            sample_losses={loss: values[:, row_indices] for loss, values in self.sample_losses.items()},
            scales={metric: values[series] for metric, values in self.scales.items()},
        )

    def find_missing(self) -> Bools:
        """Return the mask (n_forecasters, n_rows) of missing forecasts.

        Outside a competition, a ranking by a quantile metric uses the mask of missing quantiles instead.
        """
        component = self.ranking_metric.components[0]
        if isinstance(component, SampleMetric):
            return np.isnan(self.sample_losses[component.sample_loss])
        if self.task.naive2 is not None or not component.levels:
            return np.isnan(self.rows.forecasts)
        return np.isnan(self._compute_quantile_losses(component))

    def compute_losses(self, metric: Metric) -> Floats:
        """Return the losses (n_forecasters, n_rows) under `metric`, with missing values imputed."""
        if metric in self._loss_cache:
            return self._loss_cache[metric]
        rows, task = self.rows, self.task
        if isinstance(metric.loss, ProbabilityScore) and rows.holds_probabilities:
            losses = metric.loss.compute_scores(rows)
        elif isinstance(metric, SampleMetric):
            losses = self.sample_losses[metric.sample_loss]
        elif metric.levels:
            losses = self._compute_quantile_losses(metric)
        else:
            forecasts = rows.forecasts if task.naive2 is None else impute_worst_forecasts(rows, task)
            losses = metric.loss.compute_values(rows.y, forecasts)
        if isinstance(metric.loss, Coverage):
            with np.errstate(invalid="ignore"):
                mean_coverage = np.nansum(losses, axis=1) / np.isfinite(losses).sum(axis=1)
            return np.where(np.isnan(losses), mean_coverage[:, None], losses)
        weights = np.nan_to_num(
            normalize_series_importance(rows) / np.maximum(rows.lengths, 1) / self.scales[metric]
        )
        model_indices = slice(len(self.results), len(self.results) + len(task.rows.models))
        losses = impute_losses(losses, model_indices, weights[rows.owner])
        if metric in self.ranking_metric.components:
            self._loss_cache[metric] = losses
        return losses

    def decompose_by_series(self, metric: Metric | RelativeMetric) -> ScoreSample:
        """Decompose the scores under `metric` into one term per series.

        The term of a series without rows or without a scale is 0.
        """
        rows = self.rows
        if isinstance(metric, PooledMetric):
            return self.decompose_pooled(metric, rows.owner, rows.n_series)
        if isinstance(metric, CustomMetric):
            # The score is not a sum over series, so every series has the same term.
            has_rows = (rows.lengths > 0).astype(np.float64)
            terms = np.outer(metric.compute_scores(rows.y, rows.forecasts), has_rows)
            return ScoreSample(terms[None], has_rows[None])
        importance = normalize_series_importance(rows) * np.count_nonzero(rows.lengths)
        numerators, denominators = [], []
        for component in metric.components:
            scales = self.scales[component]
            denominator = weights = np.where(np.isnan(scales), 0, importance)
            scores = component.score_series(self.compute_losses(component), rows.offsets, scales)
            if isinstance(metric, RelativeMetric):
                benchmark_scores = np.nan_to_num(self._score_benchmark(metric, component, scores))
                weights = weights * metric.compute_weights(benchmark_scores, rows.lengths)
                denominator = weights * benchmark_scores
            numerators.append(np.where(weights > 0, scores, 0) * weights)
            denominators.append(denominator)
        return ScoreSample(np.array(numerators), np.array(denominators))

    def decompose_pooled(self, metric: PooledMetric, unit_index: Ints, unit_count: int) -> ScoreSample:
        """Decompose the scores under `metric` by the units `unit_index` (n_rows,)."""
        rows = self.rows
        if isinstance(metric, BiasMetric):
            terms = metric.compute_errors(rows.y, rows.forecasts)
        else:
            terms = self.compute_losses(metric)
        return sum_by_unit(metric, rows, terms, unit_index, unit_count)

    def _score_benchmark(self, metric: RelativeMetric, component: Metric, scores: Floats) -> Floats:
        """Return the benchmark's scores (n_series,), given `scores` (n_forecasters, n_series)."""
        if self.task.naive2 is None:
            return scores[self.names.index(metric.benchmark)]
        # A model named Naive2 may be clipped or have non-default options, so it cannot be the benchmark.
        losses = component.loss.compute_values(self.rows.y, self.task.naive2[None])
        return component.score_series(losses, self.rows.offsets, self.scales[component])[0]

    def _compute_quantile_losses(self, metric: Metric) -> Floats:
        """Return the losses (n_forecasters, n_rows), which are NaN where quantiles are missing."""
        losses = np.full(self.rows.forecasts.shape, np.nan)
        level_indices = [self.task.levels.index(level) for level in metric.levels]
        for name, quantiles in self.quantiles.items():
            losses[self.names.index(name)] = metric.loss.compute_values(
                self.rows.y, quantiles[level_indices, None]
            )[0]
        return losses


def evaluate(
    task: Task,
    methods: Mapping[str, Method],
    *,
    combine: Callable[[Method], MethodResult] | None = None,
    against: str | None = None,
    baselines: bool = True,
    jobs: int | None = None,
    progress: bool = True,
) -> Evaluation:
    """Combine the rows of `task` with each of `methods`, by `combine` or else by walk-forward evaluation.

    The registered method named by `against` is added if it is absent, and so are the `BASELINE_METHODS` if
    `baselines` is true. A method with the name of a model gets the suffix " (combiner)".
    """
    if task.sample_losses and not task.rows.holds_samples:
        raise InputError(
            'The metrics "crps" and "energy" require a table of samples. For quantiles, use metric="wis".'
        )
    model_names = [*task.rows.models, *(task.rivals.models if task.rivals else ())]
    names = [*methods, *model_names] if task.naive2 is None else [*methods, *model_names, BENCHMARK]
    if against not in (None, *names):
        if not isinstance(against, str) or against not in METHODS:
            raise make_unknown_name_error("benchmark", against, dict.fromkeys([*names, *METHODS]))
        methods = {**methods, against: make_method(against)}
    requested_count = len(methods)
    if baselines:
        methods = {**methods, **{name: make_method(name) for name in BASELINE_METHODS if name not in methods}}
    labels = [f"{name} (combiner)" if name in model_names else name for name in methods]
    methods = dict(zip(labels, methods.values(), strict=True))

    thread_count = min(jobs or get_thread_count(), _MAX_CONCURRENT_METHODS)
    outputs = map_in_threads(
        combine or task.replay, methods.values(), thread_count, "Methods", show_progress=progress
    )
    results = dict(zip(methods, outputs, strict=True))

    forecasts = {name: result.values for name, result in results.items()}
    quantiles = {name: result.quantiles for name, result in results.items() if result.quantiles is not None}
    losses = {name: result.sample_losses for name, result in results.items()}
    for panel in filter(None, (task.rows, task.rivals)):
        losses |= dict(score_model_samples(panel, task.sample_losses))
        forecasts |= dict(zip(panel.models, panel.forecasts, strict=True))
        quantiles |= dict(_interpolate_model_quantiles(panel, task.levels))
    if task.naive2 is not None:
        forecasts.setdefault(BENCHMARK, task.naive2)
    rows = replace(task.rows.points(), models=tuple(forecasts), forecasts=np.array(list(forecasts.values())))
    if task.rows.holds_probabilities:
        blocks = [result.components[:, None] for result in results.values() if result.components is not None]
        blocks += [panel.get_probabilities() for panel in filter(None, (task.rows, task.rivals))]
        rows = replace(rows, forecast_type=task.rows.forecast_type, components=np.concatenate(blocks, axis=1))
    sample_losses = {
        loss: np.array([losses[name][loss] for name in forecasts]) for loss in task.sample_losses
    }
    return Evaluation(
        task, results, rows, quantiles, _compute_scales(task), list(results)[requested_count:], sample_losses
    )


def _compute_scales(task: Task) -> dict[Metric, Floats]:
    """Return the scales (n_series,) of each metric component. Each kind of scale is computed once."""
    components = {component for metric in task.metrics.values() for component in metric.components}
    component_by_kind = {component.scale: component for component in components}
    scales_by_kind = {
        kind: component.compute_scales(task.history) for kind, component in component_by_kind.items()
    }
    return {component: scales_by_kind[component.scale] for component in components}


def _interpolate_model_quantiles(panel: Panel, levels: tuple[float, ...]) -> Iterator[tuple[str, Floats]]:
    """Yield each model's name and monotone quantiles (n_levels, n_rows) at `levels`, NaN where missing."""
    if not levels or not panel.levels:
        return
    model_quantiles = prepare_model_quantiles(panel, levels, exclude_outliers=False)
    level_indices = [model_quantiles.levels.index(level) for level in levels]
    for model_index in np.flatnonzero(model_quantiles.has_quantiles.any(axis=0)):
        quantiles = model_quantiles.quantiles[:, model_index, level_indices].T
        is_present = model_quantiles.has_quantiles[:, model_index]
        yield panel.models[model_index], np.where(is_present, quantiles, np.nan)
