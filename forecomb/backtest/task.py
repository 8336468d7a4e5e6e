"""The unit of work of a backtest: a deterministic function from arrays to forecasts."""

import os
import random
import sys
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from forecomb.arrays import Floats, Ints
from forecomb.backtest.adapters.local import RollingForecaster, get_covariate_parameters
from forecomb.backtest.adapters.trained import TrainedForecaster
from forecomb.backtest.forecaster import Forecaster, Forecasts, validate_shape
from forecomb.backtest.loading import format_exception, get_parameter_names
from forecomb.backtest.spec import ModelSpec
from forecomb.data.series import Series


class TaskResult(NamedTuple):
    forecasts: Floats
    """(n_series, n_origins, horizon)."""
    failure_reasons: list[str | None]
    """Why each forecast is missing, flattened from (n_series, n_origins)."""
    quantiles: Floats | None = None
    """(n_levels, n_series, n_origins, horizon), or None if the model returned no quantiles."""
    is_reusable: bool = True
    """False if a retry could succeed, as after a crash, a timeout or a MemoryError."""


@dataclass(frozen=True)
class BacktestTask:
    """One model on a subset of the series and origins."""

    spec: ModelSpec
    series: Series
    origins: tuple[int, ...]
    """Earliest first."""
    context_lengths: Ints
    """(n_series, n_origins): the number of values visible to each forecast, or 0 if none is requested."""
    horizon: int
    seed: int
    levels: tuple[float, ...] = ()
    training: Series | None = None
    """The training data of a global model."""
    all_series: Series | None = None
    """Every dated series of the backtest, if the model aggregates across series."""

    def skip_series(self, count: int) -> Self:
        """Return the task without its first `count` series."""
        indices = np.arange(count, len(self.series))
        return replace(
            self, series=self.series.select(indices), context_lengths=self.context_lengths[indices]
        )

    def get_context(self, series_indices: Ints, origin_index: int) -> Series:
        """Return the series at `series_indices`, truncated at one origin."""
        series, lengths = self.series, self.context_lengths[series_indices, origin_index]
        if len(series_indices) > 1 or series.covariates is not None or series.bridged is not None:
            return series.select(series_indices).head(lengths)
        # Slice a single series directly, because `select` takes longer than the fastest local models.
        start = series.offsets[series_indices[0]]
        rows, offsets = slice(start, start + lengths[0]), np.array([0, lengths[0]])
        ids = series.ids[series_indices]
        return replace(series, ids=ids, offsets=offsets, ds=series.ds[rows], y=series.y[rows])

    def make_failed_result(self, start: int, stop: int, reason: str) -> TaskResult:
        """Return the result of the series `start:stop` after a crash or a timeout."""
        lengths = self.context_lengths[start:stop]
        reasons = [reason if length else None for length in lengths.ravel()]
        return TaskResult(np.full((*lengths.shape, self.horizon), np.nan), reasons, is_reusable=False)


def concatenate_results(results: list[TaskResult]) -> TaskResult:
    """Concatenate `results` along the series axis. Quantiles are NaN for a result that has none."""
    quantiles = None
    level_count = max(0 if result.quantiles is None else len(result.quantiles) for result in results)
    if level_count:
        blocks = [
            np.full((level_count, *result.forecasts.shape), np.nan)
            if result.quantiles is None
            else result.quantiles
            for result in results
        ]
        quantiles = np.concatenate(blocks, axis=1)
    return TaskResult(
        forecasts=np.concatenate([result.forecasts for result in results]),
        failure_reasons=[reason for result in results for reason in result.failure_reasons],
        quantiles=quantiles,
        is_reusable=all(result.is_reusable for result in results),
    )


def run_task(task: BacktestTask, model: Any) -> Iterator[TaskResult]:
    """Yield one result per series for a local model, and a single result for any other model."""
    spec, series_indices = task.spec, np.arange(len(task.series))
    with _enforce_determinism():
        if spec.kind != "local":
            forecaster = model if isinstance(model, Forecaster) else TrainedForecaster(model)
            yield _forecast_origins(task, forecaster, series_indices)
            return
        covariates = task.series.covariates if get_covariate_parameters(model) else None
        levels = task.levels if "level" in get_parameter_names(model.forecast) else ()
        task = replace(task, series=replace(task.series, bridged=None, covariates=covariates), levels=levels)
        season_lengths = spec.get_season_lengths(task.series.seasons)
        full_lengths = task.context_lengths[:, -1] + task.origins[-1]
        for single_index, full_length in zip(series_indices[:, None], full_lengths, strict=True):
            forecaster = RollingForecaster(model, spec.preprocessing, season_lengths, full_length)
            yield _forecast_origins(task, forecaster, single_index)


def _forecast_origins(task: BacktestTask, forecaster: Forecaster, series_indices: Ints) -> TaskResult:
    """Forecast the series at `series_indices` from every origin. One non-finite step voids a forecast."""
    if not task.spec.is_built_in:
        # A user's model may draw from the global random generators.
        series_id = task.series.ids[series_indices[0]] if task.spec.kind == "local" else ""
        seed = zlib.crc32(f"{task.seed} {series_id}".encode(errors="replace"))
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
    is_requested = task.context_lengths[series_indices] > 0
    forecasts = np.full((*is_requested.shape, task.horizon), np.nan)
    quantiles = np.full((len(task.levels), *forecasts.shape), np.nan)
    errors_by_origin: dict[int, BaseException] = {}
    try:
        if task.training is not None:
            forecaster = forecaster.fit(task.training, task.horizon, task.levels, task.seed)
    except (Exception, SystemExit) as error:
        errors_by_origin = dict.fromkeys(range(len(task.origins)), error)
    for origin_index, mask in enumerate(is_requested.T):
        requested_indices = series_indices[mask]
        if origin_index in errors_by_origin or not len(requested_indices):
            continue
        try:
            context = task.get_context(requested_indices, origin_index)
            if task.all_series is None:
                prediction = _predict(task, forecaster, context)
            else:
                prediction = _predict_by_cutoff(task, forecaster, context, task.all_series)
            forecasts[mask, origin_index] = prediction.mean
            if prediction.quantiles is not None:
                quantiles[:, mask, origin_index] = prediction.quantiles
        except (Exception, SystemExit) as error:
            errors_by_origin[origin_index] = error

    is_missing = ~np.isfinite(forecasts).all(axis=2)
    forecasts[is_missing] = np.nan
    has_quantile = np.isfinite(quantiles) & ~is_missing[..., None]
    reasons: list[str | None] = [None] * is_requested.size
    messages = {origin_index: format_exception(error) for origin_index, error in errors_by_origin.items()}
    for flat_index in np.flatnonzero(is_missing & is_requested).tolist():
        reasons[flat_index] = messages.get(flat_index % len(task.origins), "The forecast is not finite.")
    # A batch model usually fails because of memory, a device or a download, and not because of its data.
    transient_type = Exception if task.spec.kind == "batch" else MemoryError
    is_reusable = not any(isinstance(error, transient_type) for error in errors_by_origin.values())
    valid_quantiles = np.where(has_quantile, quantiles, np.nan) if has_quantile.any() else None
    return TaskResult(forecasts, reasons, valid_quantiles, is_reusable)


def _predict(task: BacktestTask, forecaster: Forecaster, context: Series) -> Forecasts:
    """Call `forecaster.predict` and validate the shapes of its output."""
    prediction = forecaster.predict(context, task.horizon, task.levels)
    shape, quantiles = (len(context), task.horizon), None
    if task.levels and prediction.quantiles is not None:
        quantiles = validate_shape(prediction.quantiles, (len(task.levels), *shape))
    return Forecasts(validate_shape(prediction.mean, shape), quantiles)


def _predict_by_cutoff(
    task: BacktestTask, forecaster: Forecaster, context: Series, all_series: Series
) -> Forecasts:
    """Forecast each series of `context` together with `all_series`, truncated at that series' cutoff."""
    mean = np.full((len(context), task.horizon), np.nan)
    quantiles = np.full((len(task.levels), *mean.shape), np.nan)
    index_by_id = {series_id: index for index, series_id in enumerate(all_series.ids)}
    indices = np.array([index_by_id[series_id] for series_id in context.ids])
    cutoffs = context.ds[context.offsets[1:] - 1]
    for cutoff in np.unique(cutoffs):
        mask = cutoffs == cutoff
        prediction = _predict(task, forecaster, all_series.truncate_at(np.full(len(all_series), cutoff)))
        mean[mask] = prediction.mean[indices[mask]]
        if prediction.quantiles is not None:
            quantiles[:, mask] = prediction.quantiles[:, indices[mask]]
    return Forecasts(mean, quantiles)


@cache
def _get_process_lock(process_id: int) -> AbstractContextManager:
    """Return the lock for process-wide state. A forked child gets a new lock, since the old may be held."""
    return threading.RLock()


@lru_cache(1)
def _get_threadpool_controller(module_count: int) -> ThreadpoolController:
    """Scan the native libraries, which takes milliseconds, only when `module_count` changes."""
    return ThreadpoolController()


@contextmanager
def _enforce_determinism() -> Iterator[None]:
    """Use one thread for a fixed summation order, suppress warnings, and restore the random state on exit."""
    with ExitStack() as stack:
        stack.enter_context(_get_process_lock(os.getpid()))
        stack.enter_context(_get_threadpool_controller(len(sys.modules)).limit(limits=1))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        yield
