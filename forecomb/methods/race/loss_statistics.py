"""Maintain the loss statistics of a history incrementally.

Model scores come from running sums. Correlations need sums over pairs of models, which take more memory than
a short history does. So either each series' rows are buffered until they outgrow those sums, or only a sample
of the series has pair sums. With a `window`, rows stay buffered and the sums are recomputed on each update.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.arrays import (
    BATCH_CELLS,
    Floats,
    Ints,
    compute_offsets,
    concatenate_ranges,
    find_last_period_rows,
    interleave_segments,
    pad_with_zeros,
    split_into_batches,
)
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import convert_to_equivalent_points
from forecomb.engine.groups import group_series
from forecomb.engine.outliers import FilteredHistory, OutlierStatistics, filter_outliers
from forecomb.methods.race import loss_sums
from forecomb.methods.race.duplicates import DuplicateClusters, find_duplicate_clusters
from forecomb.methods.race.loss_sums import N_MODEL_SUMS, N_PAIR_SUMS, ModelScores, SeriesLosses
from forecomb.methods.race.pooling import GroupStatistics, center_scores, pool_statistics
from forecomb.scoring.losses import MAX_LOSS, AbsoluteError, Loss
from forecomb.threads import run_ranges

# Limits on time and memory.
# The buffer is flushed into pair sums above this many rows per series and model.
_MAX_BUFFERED_ROWS_PER_MODEL = 8
# Pooled correlations use `_PAIR_BUDGET / n_models²` series, clipped to the two bounds below.
_PAIR_BUDGET = 500_000
_MIN_PAIR_SAMPLE_SIZE = 4
_MAX_PAIR_SAMPLE_SIZE = 1000


class LossRows(NamedTuple):
    """The columns of a panel that losses are computed from."""

    offsets: Ints
    ds: Ints
    y: Floats
    demand_size: Floats
    """The typical non-zero actual in rows where the series is intermittent, else 0."""
    forecasts: Floats

    def concatenate(self, later: LossRows) -> LossRows:
        """Return these rows with each series' `later` rows appended. `later` may have more series."""
        if not len(self.y):
            return later
        padded_offsets = np.pad(self.offsets, (0, len(later.offsets) - len(self.offsets)), "edge")
        offsets, order = interleave_segments(padded_offsets, later.offsets)
        column_pairs = zip(self[1:], later[1:], strict=True)
        return LossRows(offsets, *(np.concatenate(pair, -1).take(order, -1) for pair in column_pairs))

    def take(self, row_indices: Ints) -> LossRows:
        """Return the rows at `row_indices`, which must be ascending."""
        offsets = np.searchsorted(row_indices, self.offsets)
        return LossRows(
            offsets=offsets,
            ds=self.ds[row_indices],
            y=self.y[row_indices],
            demand_size=self.demand_size[row_indices],
            forecasts=self.forecasts.take(row_indices, axis=1),
        )


class PairSums(NamedTuple):
    series_indices: Ints
    """The series that have pair sums, ascending."""
    sums: Floats
    """Shape (len(series_indices), N_PAIR_SUMS, n_models, n_models)."""


@dataclass(frozen=True)
class LossStatistics:
    """The state of a `LossTracker`. `loss_sums` defines the layout of the sums."""

    outlier_statistics: OutlierStatistics
    model_sums: Floats
    """Shape (n_series, N_MODEL_SUMS, n_models), over all rows."""
    pair_sums: PairSums
    """Over the rows that are not in `buffered_rows`."""
    buffered_rows: LossRows
    groups: GroupStatistics

    def compute_scores(self, series_indices: Ints) -> ModelScores:
        """Return the scores of `series_indices`, centered on the reference models of each one's group."""
        scores = loss_sums.compute_scores(self.model_sums, series_indices)
        is_reference = self.groups.is_reference[self.groups.group_index[series_indices]]
        return ModelScores(center_scores(scores, is_reference), scores.effective_row_count)

    def find_duplicates(self) -> DuplicateClusters:
        """Cluster the models that are near duplicates in every group."""
        return find_duplicate_clusters(self.groups.correlations, self.groups.scores.log_relative_loss)


@dataclass(frozen=True)
class LossTracker:
    """Fits and updates `LossStatistics`. Equal trackers give equal statistics."""

    loss: Loss | None = None
    """None means absolute error, but squared error for intermittent series, where the former rewards 0."""
    window: int | None = None
    half_life: float | None = None
    has_series_correlations: bool = False
    """Whether correlations are available per series as well as per group."""

    @property
    def decay(self) -> float:
        """The factor by which a row's weight decreases per period."""
        return 0.5 ** (1 / self.half_life) if self.half_life else 1.0

    def fit(self, history: Panel) -> LossStatistics:
        return self.add_rows(None, filter_outliers(history))

    def update(self, statistics: LossStatistics, new_rows: Panel) -> LossStatistics:
        return self.add_rows(statistics, filter_outliers(new_rows, statistics.outlier_statistics))

    def add_rows(self, previous: LossStatistics | None, filtered: FilteredHistory) -> LossStatistics:
        """Return the `previous` statistics, or empty ones, with the outlier-filtered rows added."""
        panel = filtered.rows
        model_count = len(panel.models)
        no_indices = np.zeros(0, np.int64)

        new_rows = self._extract_rows(filtered)
        buffered_rows = new_rows if previous is None else previous.buffered_rows.concatenate(new_rows)
        if self.window is not None:
            in_window = find_last_period_rows(buffered_rows.offsets, buffered_rows.ds, self.window)
            new_rows = buffered_rows = buffered_rows.take(in_window)
        if previous is None or self.window is not None:
            model_sums = np.zeros((0, N_MODEL_SUMS, model_count))
            pair_sums = PairSums(no_indices, np.zeros((0, N_PAIR_SUMS, model_count, model_count)))
        else:
            model_sums, pair_sums = previous.model_sums, previous.pair_sums
        model_sums = self._add_model_sums(model_sums, new_rows)

        sample_size = min(max(_PAIR_BUDGET // model_count**2, _MIN_PAIR_SAMPLE_SIZE), _MAX_PAIR_SAMPLE_SIZE)
        pair_sample = group_series(panel, sample_size)
        was_flushed = len(pair_sums.series_indices) > 0
        is_buffer_full = len(buffered_rows.y) > _MAX_BUFFERED_ROWS_PER_MODEL * panel.n_series * model_count
        if self.window is None and (was_flushed or is_buffer_full or not self.has_series_correlations):
            tracked = (
                np.arange(panel.n_series) if self.has_series_correlations else pair_sample.sampled_series
            )
            pair_sums = PairSums(tracked, self._sum_pairs(pair_sums, buffered_rows, tracked))
            buffered_rows = buffered_rows.take(no_indices)

        groups = pool_statistics(
            model_sums,
            group_series(panel),
            pair_sums=self._sum_pairs(pair_sums, buffered_rows, pair_sample.sampled_series),
            pair_sample=pair_sample,
            demand_sizes=filtered.statistics.series["demand"] if self.loss is None else None,
        )
        return LossStatistics(filtered.statistics, model_sums, pair_sums, buffered_rows, groups)

    def compute_correlations(self, statistics: LossStatistics, series_indices: Ints) -> Floats:
        """Return the loss correlations of the ascending `series_indices`, with NaN where undefined."""
        pair_sums = self._sum_pairs(statistics.pair_sums, statistics.buffered_rows, series_indices)
        return loss_sums.compute_correlations(pair_sums)

    def compute_losses(self, rows: LossRows, series_indices: Ints) -> SeriesLosses:
        """Return the losses of the `rows` of `series_indices`."""
        loss = self.loss or AbsoluteError()
        starts = rows.offsets[series_indices]
        lengths = rows.offsets[series_indices + 1] - starts
        offsets = compute_offsets(lengths)
        is_contiguous = len(series_indices) > 0 and np.array_equal(starts - starts[0], offsets[:-1])
        selection: slice | Ints
        if is_contiguous:
            selection = slice(starts[0], starts[0] + offsets[-1])
            losses = loss.compute_values(rows.y, rows.forecasts, selection)
        else:
            selection = concatenate_ranges(starts, lengths)
            losses = loss.compute_values(rows.y[selection], rows.forecasts.take(selection, axis=1))
        if self.loss is None and (demand_size := rows.demand_size[selection]).any():
            # error² / demand_size has the same unit as the absolute error of the other rows.
            intermittent = np.flatnonzero(demand_size)
            errors = losses[:, intermittent]
            losses[:, intermittent] = np.minimum(errors / demand_size[intermittent] * errors, MAX_LOSS)
        return SeriesLosses(losses, rows.ds[selection], offsets)

    def _extract_rows(self, filtered: FilteredHistory) -> LossRows:
        panel = filtered.rows
        forecasts, is_scored_by_quantiles = convert_to_equivalent_points(panel, filtered.y, self.loss)
        demand_size = filtered.demand
        if is_scored_by_quantiles.any():
            demand_size = np.where(is_scored_by_quantiles, 0, demand_size)
        return LossRows(panel.offsets, panel.ds, filtered.y, demand_size, forecasts)

    def _add_model_sums(self, previous_sums: Floats, rows: LossRows) -> Floats:
        """Return `previous_sums` decayed, plus the sums of `rows`."""
        model_sums = pad_with_zeros(previous_sums, len(rows.offsets) - 1)

        def add_batch(start: int, stop: int) -> None:
            losses = self.compute_losses(rows, np.arange(start, stop))
            row_weights, series_decay = loss_sums.compute_decay_weights(losses.ds, losses.offsets, self.decay)
            model_sums[start:stop] *= series_decay[:, None, None]
            loss_sums.add_model_sums(losses, row_weights, model_sums[start:stop])

        run_ranges(add_batch, split_into_batches(np.diff(rows.offsets) * model_sums.shape[2], BATCH_CELLS))
        return model_sums

    def _sum_pairs(self, previous: PairSums, rows: LossRows, series_indices: Ints) -> Floats:
        """Return, for each of `series_indices`, any `previous` sums decayed, plus the pair sums of `rows`."""
        if not len(rows.y) and np.array_equal(series_indices, previous.series_indices):
            return previous.sums
        pair_sums = np.zeros((len(series_indices), *previous.sums.shape[1:]))
        previous_indices = np.searchsorted(previous.series_indices, series_indices)
        is_tracked = np.append(previous.series_indices, -1)[previous_indices] == series_indices
        previous_indices[~is_tracked] = -1

        def add_batch(start: int, stop: int) -> None:
            batch = slice(start, stop)
            losses = self.compute_losses(rows, series_indices[batch])
            row_weights, series_decay = loss_sums.compute_decay_weights(losses.ds, losses.offsets, self.decay)
            loss_sums.copy_decayed_sums(
                previous.sums, previous_indices[batch], series_decay, pair_sums[batch]
            )
            loss_sums.add_pair_sums(losses, row_weights, pair_sums[batch])

        model_count = pair_sums.shape[2]
        costs = model_count * (np.diff(rows.offsets)[series_indices] + N_PAIR_SUMS * model_count)
        run_ranges(add_batch, split_into_batches(costs, BATCH_CELLS))
        return pair_sums
