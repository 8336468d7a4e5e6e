"""Splits a backtest into shards. The split depends on the data and the model, never on the machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.backtest.catalog import estimate_fit_seconds, estimate_training_milliseconds
from forecomb.backtest.grid import BacktestGrid
from forecomb.backtest.spec import ModelSpec
from forecomb.backtest.task import BacktestTask

# These determine the shard boundaries, and so the file names in the loss store.
_TARGET_SHARD_SECONDS = 1.0  # The estimated duration of a local model's shard.
_MAX_SHARD_SERIES = 4096  # The most series in a local model's shard.
_BATCH_SERIES_COUNT = 128  # The number of series in a pretrained model's shard.
_MAX_TRAINING_DATES = 4  # The most trainings per origin when dated series have different cutoffs.
_MAX_FITS_WITH_REUSE = 2.5  # The estimated cost of all origins, in full fits, when fits are reused.


@dataclass(frozen=True, eq=False)
class Shard:
    """The work for one file of the loss store. It holds indices, and copies data only in `build_task`."""

    grid: BacktestGrid
    spec: ModelSpec
    label: str
    series_indices: Ints
    origin_indices: Ints
    estimated_milliseconds: int
    priority: float
    """Shards with lower values run first."""
    training_lengths: Ints | None = None
    """(n_series,) over the whole grid: the number of values on which a global model is trained."""

    @property
    def levels(self) -> tuple[float, ...]:
        return self.grid.levels if self.spec.preprocessing.quantiles else ()

    def build_task(self) -> BacktestTask:
        grid, spec, training = self.grid, self.spec, None
        series = grid.series if spec.preprocessing.covariates else replace(grid.series, covariates=None)
        if self.training_lengths is not None:
            training = series.head(self.training_lengths).select(np.flatnonzero(self.training_lengths))
        context_lengths = grid.context_lengths[np.ix_(self.series_indices, self.origin_indices)]
        return BacktestTask(
            spec=spec,
            series=series.select(self.series_indices).head(context_lengths.max(axis=1)),
            origins=tuple(grid.origins[index] for index in self.origin_indices),
            context_lengths=context_lengths,
            horizon=grid.horizon,
            seed=grid.seed,
            levels=self.levels,
            training=training,
            all_series=series if spec.aggregates_series and series.dated else None,
        )


def plan_shards(grid: BacktestGrid, pool: Sequence[ModelSpec]) -> list[Shard]:
    """Return the shards in execution order.

    Trainings come first, longest first. Local models are interleaved, which stabilizes the time estimate.
    """
    shards: list[Shard] = []
    for spec in pool:
        shards += _split_by_training(grid, spec) if spec.is_global else _split_by_series(grid, spec)
    return sorted(shards, key=lambda shard: (shard.priority, -shard.estimated_milliseconds))


def _split_by_series(grid: BacktestGrid, spec: ModelSpec) -> Iterator[Shard]:
    series_indices = np.flatnonzero(grid.context_lengths.any(axis=1) & grid.is_eligible(spec))
    if not len(series_indices):
        return
    seconds = _estimate_series_seconds(grid, spec, series_indices)
    shard_size = _BATCH_SERIES_COUNT
    if spec.kind == "local":
        nearest_power_of_two = 2 ** np.round(np.log2(_TARGET_SHARD_SECONDS / seconds.mean()))
        shard_size = int(np.clip(nearest_power_of_two, 1, _MAX_SHARD_SERIES))
    origin_indices = np.arange(len(grid.origins))
    for start in range(0, len(series_indices), shard_size):
        batch = series_indices[start : start + shard_size]
        label = f"series-{batch[0]:07}-{batch[-1]:07}"
        milliseconds = 1 + round(1000 * seconds[start : start + shard_size].sum())
        yield Shard(grid, spec, label, batch, origin_indices, milliseconds, start / len(series_indices))


def _estimate_series_seconds(grid: BacktestGrid, spec: ModelSpec, series_indices: Ints) -> Floats:
    """Estimate the seconds that the model takes on each selected series, summed over all origins."""
    preprocessing, origin_count = spec.preprocessing, len(grid.origins)
    lengths = grid.series.lengths[series_indices]
    lengths = np.minimum(lengths, preprocessing.max_history or lengths)
    is_seasonal = spec.get_season_lengths(grid.series.seasons) != (1,) and not preprocessing.deseasonalize
    fit_count = origin_count if preprocessing.refit else min(origin_count, _MAX_FITS_WITH_REUSE)
    seconds = fit_count * estimate_fit_seconds(spec.target, lengths, seasonal=is_seasonal)
    if preprocessing.deseasonalize == "stl":
        seconds += origin_count * estimate_fit_seconds(":STL", lengths, seasonal=True)
    return seconds


def _split_by_training(grid: BacktestGrid, spec: ModelSpec) -> Iterator[Shard]:
    """Yield one shard per training. No look-ahead: its data end at the earliest cutoff that it serves."""
    series, group_size = grid.series, spec.preprocessing.retrain_every
    past_origins = np.flatnonzero(np.array(grid.origins) > 0)
    origin_groups = [past_origins[i : i + group_size] for i in range(0, len(past_origins), group_size)]
    if grid.origins[-1] == 0:
        origin_groups.append(np.array([len(past_origins)]))
    for origin_indices in origin_groups:
        context_lengths = grid.context_lengths[:, origin_indices] * grid.is_eligible(spec)[:, None]
        series_indices = np.flatnonzero(context_lengths.any(axis=1))
        if not len(series_indices):
            continue
        earliest_origin = grid.origins[origin_indices[0]]
        if series.dated:
            first_requested = (context_lengths[series_indices] > 0).argmax(axis=1)
            shortest_lengths = context_lengths[series_indices, first_requested]
            cutoffs = series.ds[series.offsets[series_indices] + shortest_lengths - 1]
            dates = _select_training_dates(cutoffs)
            date_index = np.searchsorted(dates, cutoffs, side="right") - 1
            trainings = [
                (series_indices[date_index == index], series.truncate_at(np.full(len(series), date)).lengths)
                for index, date in enumerate(dates)
            ]
        else:
            trainings = [(series_indices, np.maximum(series.lengths - earliest_origin, 0))]
        for index, (served_indices, training_lengths) in enumerate(trainings):
            label = f"origin-{earliest_origin:04}-{index}"
            milliseconds = estimate_training_milliseconds(spec.target, int(training_lengths.sum()))
            yield Shard(grid, spec, label, served_indices, origin_indices, milliseconds, -1, training_lengths)


def _select_training_dates(cutoffs: Ints) -> Ints:
    """Start from the earliest cutoff, and greedily add those that most reduce Σ (cutoff − training date)."""
    dates, counts = np.unique(cutoffs, return_counts=True)
    cumulative_counts = np.concatenate([[0], np.cumsum(counts)])
    selected = np.array([0])
    while len(selected) < min(_MAX_TRAINING_DATES, len(dates)):
        next_selected = np.searchsorted(selected, np.arange(len(dates)), side="right")
        served_counts = cumulative_counts[np.append(selected, len(dates))[next_selected]]
        served_counts -= cumulative_counts[:-1]
        gains = served_counts * (dates.astype(float) - dates[selected[next_selected - 1]])
        gains[selected] = -1
        selected = np.sort(np.append(selected, gains.argmax()))
    return dates[selected]
