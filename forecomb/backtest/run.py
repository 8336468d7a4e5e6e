"""Runs a pool of forecasters at rolling origins."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints, compute_offsets
from forecomb.backtest.executors import execute_shards
from forecomb.backtest.grid import BacktestGrid, resolve_future_periods
from forecomb.backtest.plan import Shard, plan_shards
from forecomb.backtest.pool import resolve_pool
from forecomb.backtest.spec import ModelSpec
from forecomb.backtest.store import LossStore, read_shard
from forecomb.backtest.task import TaskResult
from forecomb.checks import check_count, check_number
from forecomb.data.forecast_types import infer_forecast_type
from forecomb.data.panel import Panel
from forecomb.data.series import Series
from forecomb.errors import InputError
from forecomb.progress_bar import ProgressBar
from forecomb.tables.datasets import MIN_TRAINING_LENGTH
from forecomb.threads import get_thread_count

MAX_FORECASTS = 2_000_000_000
"""The limit on models × series × origins × horizon × (1 + levels): 16 GB of forecasts."""
_MAX_PERIODS = 10_000_000
_MAX_UNCAPPED_SEASON_LENGTH = 1000


class Failure(NamedTuple):
    missing: int
    """The number of (series, origin) pairs without a forecast."""
    reason: str
    """The error of the first such pair."""
    series: Any
    """The series id of the first such pair."""


@dataclass(frozen=True)
class Backtest:
    panel: Panel
    """The forecasts from all origins. `y` is NaN in exactly the rows of origin 0."""
    failures: dict[str, Failure] = field(default_factory=dict)
    """The failures of each model that had any."""
    fitted: int = 0
    """The number of shards computed."""
    reused: int = 0
    """The number of shards read from the loss store."""
    files: tuple[Path, ...] = ()
    """The files of this backtest in the loss store."""


def default_origins(horizon: int, count: int = 4) -> tuple[int, ...]:
    """Return the origins `max(i, ceil(i * horizon / 2))` for i = 0, ..., `count`."""
    check_count("The horizon", horizon or 0, _MAX_PERIODS)
    check_count("The number of origins", count, 100_000, low=0)
    return tuple(max(index, -(-index * horizon // 2)) for index in range(count + 1))


def backtest(
    series: Series,
    pool: Sequence[ModelSpec],
    *,
    horizon: int,
    origins: Sequence[int],
    seed: int = 0,
    store: Path | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = 600,
    progress: bool = False,
    future_ds: Ints | None = None,
    levels: Sequence[float] = (),
) -> Backtest:
    """Forecast `horizon` periods with every model, from each of `origins` periods before a series' end.

    `timeout` is the time limit in seconds for one model on one series, and a tenth of the limit for one
    training. `jobs=1` with `timeout=None` runs everything in this process. `future_ds`, of shape
    (n_series, horizon), holds the periods after each series. `levels` are the probabilities of the
    quantiles to request from the models that support them.
    """
    pool = resolve_pool(pool)
    check_count("jobs", jobs, 4096)
    check_number("The timeout", timeout, 0, exclusive_low=True)
    check_count("The horizon", horizon, _MAX_PERIODS, required=True)
    check_count("The seed", seed, 2**31 - 1, low=0, required=True)
    for origin in origins:
        check_count("An origin", origin, _MAX_PERIODS, low=0, required=True)
    distinct_origins = tuple(sorted({int(origin) for origin in origins}, reverse=True))
    if not distinct_origins:
        raise InputError("`origins` is empty, but a backtest needs at least one origin.")
    for level in levels:
        check_number(
            "A quantile's level", level, 0, 1, exclusive_low=True, exclusive_high=True, required=True
        )
    levels = tuple(sorted({float(level) for level in levels}))
    forecast_count = len(pool) * len(series) * len(distinct_origins) * int(horizon) * (1 + len(levels))
    if forecast_count > MAX_FORECASTS:
        raise InputError(
            f"This backtest would make {forecast_count:,} forecasts; the limit is {MAX_FORECASTS:,}."
        )
    if not np.isfinite(series.y).all():
        raise InputError("`series.y` contains missing or infinite values.")
    series = _cap_season_lengths(series, int(horizon))
    future_ds = resolve_future_periods(series, horizon, future_ds)
    grid = BacktestGrid(series, int(horizon), distinct_origins, future_ds, int(seed), levels)
    if not grid.context_lengths.any():
        raise InputError(
            f"No series has the required {MIN_TRAINING_LENGTH} values before any of the "
            f"origins {distinct_origins}."
        )
    shards = plan_shards(grid, pool)
    if not shards:
        raise InputError("No model in the pool applies to these series: `only` or `unless` excludes each.")
    collector = _ResultCollector(grid, tuple(sorted({shard.spec.name for shard in shards})))
    loss_store = None if store is None else LossStore(Path(store), grid)

    pending = []
    for shard in shards:
        if loss_store and (result := read_shard(loss_store.get_path(shard), shard)):
            collector.add_result(shard, result)
        else:
            pending.append(shard)
    completed = execute_shards(pending, jobs=jobs or get_thread_count(), timeout=timeout, scheduler=scheduler)
    with closing(completed), _create_progress_bar(pending, is_visible=progress) as progress_bar:
        for shard, result in completed:
            if loss_store:
                loss_store.write_shard(shard, result)
            collector.add_result(shard, result)
            progress_bar.update(shard.estimated_milliseconds)

    return Backtest(
        panel=collector.build_panel(),
        failures=collector.summarize_failures(),
        fitted=len(pending),
        reused=len(shards) - len(pending),
        files=tuple(sorted(loss_store.get_path(shard) for shard in shards)) if loss_store else (),
    )


def _cap_season_lengths(series: Series, horizon: int) -> Series:
    """Shorten the seasons that no series completes, because models allocate an array of a season's length."""
    max_length = max(int(series.lengths.max(initial=0)) + horizon, _MAX_UNCAPPED_SEASON_LENGTH)
    if max(series.seasons) <= max_length:
        return series
    return replace(series, seasons=tuple(dict.fromkeys(min(length, max_length) for length in series.seasons)))


def _create_progress_bar(shards: list[Shard], *, is_visible: bool) -> ProgressBar:
    return ProgressBar(
        total=sum(shard.estimated_milliseconds for shard in shards),
        bar_format="Backtesting {percentage:3.0f}% |{bar:30}| {elapsed} elapsed, {remaining} remaining",
        # Refresh rarely if stderr is a log file or a notebook.
        mininterval=0.2 if is_visible and sys.stderr.isatty() else 5,
        miniters=1,
        smoothing=0,
        file=sys.stderr,
        disable=not (is_visible and shards),
    )


class _ResultCollector:
    """Collects the results of shards, in any order, into one panel."""

    def __init__(self, grid: BacktestGrid, models: tuple[str, ...]) -> None:
        self.grid, self.models = grid, models
        self.rows = grid.build_rows(np.arange(len(grid.series)), np.arange(len(grid.origins)))
        # (n_series, n_origins, horizon): the panel row of each forecast, or -1 if it has none.
        self.row_indices = np.full((*grid.context_lengths.shape, grid.horizon), -1)
        self.row_indices[self.rows.cell_indices] = np.arange(len(self.rows.ds))
        self.forecasts = np.full((len(models), len(self.rows.ds)), np.nan)
        self.quantiles: Floats | None = None
        # By model name: (series index, origin index, reason).
        self.failed_forecasts: dict[str, list[tuple[int, int, str]]] = {}

    def add_result(self, shard: Shard, result: TaskResult) -> None:
        row_indices = self.row_indices[np.ix_(shard.series_indices, shard.origin_indices)]
        model_index, has_row = self.models.index(shard.spec.name), row_indices >= 0
        self.forecasts[model_index, row_indices[has_row]] = result.forecasts[has_row]
        if result.quantiles is not None:
            if self.quantiles is None:
                self.quantiles = np.full((len(self.grid.levels), *self.forecasts.shape), np.nan)
            self.quantiles[:, model_index, row_indices[has_row]] = result.quantiles[:, has_row]
        index_pairs = product(shard.series_indices, shard.origin_indices)
        pair_has_rows = has_row.any(axis=2).ravel()
        for pair, reason, has_rows in zip(index_pairs, result.failure_reasons, pair_has_rows, strict=True):
            if reason and has_rows:
                self.failed_forecasts.setdefault(shard.spec.name, []).append((*pair, reason))

    def summarize_failures(self) -> dict[str, Failure]:
        ids, failures = self.grid.series.ids.tolist(), {}
        for name, failed_forecasts in sorted(self.failed_forecasts.items()):
            series_index, _, reason = min(failed_forecasts)
            failures[name] = Failure(len(failed_forecasts), reason, ids[series_index])
        return failures

    def build_panel(self) -> Panel:
        series, rows = self.grid.series, self.rows
        return Panel(
            ids=series.ids,
            models=self.models,
            offsets=compute_offsets(np.bincount(rows.series_index, minlength=len(series))),
            ds=rows.ds,
            cutoff=rows.cutoff,
            step=rows.step_index + 1,
            y=rows.y,
            forecasts=self.forecasts,
            dated=series.dated,
            forecast_type=infer_forecast_type(self.forecasts, self.grid.levels, self.quantiles),
            levels=() if self.quantiles is None else self.grid.levels,
            quantiles=self.quantiles,
            series=series if series.covariates is None else replace(series, covariates=None),
        )
