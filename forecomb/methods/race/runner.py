"""Tilt benchmark weights by the loss correlations, with one race per series or one shared race per group."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from forecomb import race
from forecomb.arrays import BATCH_CELLS, Bools, Floats, Ints, mask_run_starts, split_into_batches
from forecomb.data.panel import Panel
from forecomb.methods.race.benchmark import LOSS_EXPONENT, RaceInputs, compute_benchmark
from forecomb.methods.race.duplicates import find_representatives, is_representative, split_among_duplicates
from forecomb.methods.race.loss_statistics import LossStatistics, LossTracker
from forecomb.methods.race.pooling import GroupStatistics
from forecomb.methods.race.window_laws import WINDOW_LAWS, fill_window_weights
from forecomb.threads import run_ranges

NAMED_LAWS = {"gaussian": race.Gaussian(), "student": race.StudentT(5), "factor": race.LowRank(2)}

# Smooths a shared race's tilt factors towards 1 for weights below this fraction of a uniform weight.
_TILT_SMOOTHING = 0.01
# Shared races are padded to a power of two of at least this many models.
_MIN_PADDED_SIZE = 32
_MAX_CORRELATION_EXPONENT = 1000.0


@dataclass(frozen=True)
class RaceRunner:
    """Computes race weights from `LossStatistics`. The fields are the resolved options of `Race`."""

    tracker: LossTracker
    """Races are shared within each group unless it has series correlations."""
    pooling: float
    temperature: float
    tilt: float
    law: str | race.Law | None
    draws: int | None

    def compute_row_weights(self, statistics: LossStatistics, rows: Panel, is_usable: Bools) -> Floats:
        """Return the weights of the forecasts of `rows`. Both they and `is_usable` are (n_models, n_rows)."""
        # Consecutive rows of a series with the same usable models share one race.
        is_new_race = mask_run_starts(rows.owner, *is_usable)
        is_active = np.ascontiguousarray(is_usable[:, is_new_race].T)
        weights = self.compute_weights(statistics, rows.owner[is_new_race], is_active)
        return weights.T.take(np.cumsum(is_new_race) - 1, axis=1)

    def compute_weights(
        self,
        statistics: LossStatistics,
        series_indices: Ints,
        is_active: Bools,
    ) -> Floats:
        """Return the weights of one race for each of `series_indices`, which must be non-decreasing.

        The other arrays and the result are (n_races, n_models). A race without active models gets zeros.
        """
        model_count = is_active.shape[1]
        weights = np.zeros(is_active.shape)
        races = np.flatnonzero(is_active.any(axis=1))
        series_indices, is_active = series_indices[races], is_active[races]
        groups = statistics.groups
        group_index = groups.group_index[series_indices]
        if self.tracker.has_series_correlations:
            buffered_counts = np.diff(statistics.buffered_rows.offsets)[series_indices]
            costs = model_count * (buffered_counts * mask_run_starts(series_indices) + 2 * model_count)
        else:
            shared_races, shared_index = _find_distinct_races(group_index, is_active)
            tilt_factors = self._run_shared_races(groups, group_index[shared_races], is_active[shared_races])
            costs = np.full(len(races), 4 * model_count)

        def run_batch(start: int, stop: int) -> None:
            batch = slice(start, stop)
            is_new_series = mask_run_starts(series_indices[batch])
            distinct_series = series_indices[batch][is_new_series]
            inputs = RaceInputs(
                series_scores=statistics.compute_scores(distinct_series),
                series_index=np.cumsum(is_new_series) - 1,
                group_scores=groups.scores,
                group_index=group_index[batch],
                is_active=is_active[batch],
            )
            if self.tracker.has_series_correlations:
                weights[races[batch]] = self._run_series_races(statistics, inputs, distinct_series)
            else:
                benchmark = compute_benchmark(
                    inputs, self.tracker, pooling=self.pooling, temperature=self.temperature
                )
                unnormalized = benchmark * tilt_factors[shared_index[batch]]
                weights[races[batch]] = unnormalized / np.einsum("rm->r", unnormalized)[:, None]

        run_ranges(run_batch, split_into_batches(costs, BATCH_CELLS))
        return weights

    def _run_series_races(
        self, statistics: LossStatistics, inputs: RaceInputs, distinct_series: Ints
    ) -> Floats:
        """Run each race with the correlations group + (1 − pooling)² · (series − group).

        The factor is squared because a series' correlations are noisier than its scores.
        """
        benchmark = compute_benchmark(inputs, self.tracker, pooling=self.pooling)
        if isinstance(self.law, race.Factor | race.Draws):
            return race.tilt(benchmark, None, self.temperature, law=self.law, draws=self.draws)
        by_series = self.tracker.compute_correlations(statistics, distinct_series)
        by_group = statistics.groups.correlations[statistics.groups.group_index[distinct_series]]
        mixed = by_group + (1 - self.pooling) ** 2 * (by_series - by_group)
        correlations = _attenuate_correlations(np.where(np.isnan(by_series), by_group, mixed), self.tilt)
        weights, representative = self._run_deduplicated(
            benchmark, correlations[inputs.series_index], inputs.is_active
        )
        if self.law in WINDOW_LAWS:
            fill_window_weights(
                self.tracker,
                statistics.buffered_rows,
                distinct_series[inputs.series_index],
                benchmark * is_representative(representative),
                temperature=self.temperature,
                use_win_frequency=self.law == "frequency",
                out=weights,
            )
        return split_among_duplicates(weights, representative)

    def _run_shared_races(self, groups: GroupStatistics, group_index: Ints, is_active: Bools) -> Floats:
        """Return the tilt factors, race weight / benchmark weight, of races on the groups' statistics."""
        inputs = RaceInputs.from_groups(groups.scores, group_index, is_active)
        benchmark = compute_benchmark(inputs, self.tracker)
        tempered_benchmark = compute_benchmark(inputs, self.tracker, temperature=self.temperature)
        tilt_factors = np.zeros(is_active.shape)
        for race_indices, models in _batch_by_active_count(is_active):
            races = race_indices[:, None]
            correlations = groups.correlations[
                group_index[races, None], models[:, :, None], models[:, None, :]
            ]
            weights, representative = self._run_deduplicated(
                benchmark[races, models],
                _attenuate_correlations(correlations, self.tilt),
                is_active[races, models],
            )
            is_distinct = is_active[races, models] & is_representative(representative)
            untilted = tempered_benchmark[races, models] * is_distinct
            untilted /= untilted.sum(axis=1, keepdims=True)
            # A model with a negligible weight in the group may be the best in some series.
            smoothing = _TILT_SMOOTHING / is_distinct.sum(axis=1, keepdims=True)
            ratios = (weights + smoothing) / (untilted + smoothing)
            tilt_factors[races, models] = split_among_duplicates(ratios, representative)
        return tilt_factors

    def _run_deduplicated(
        self, benchmark: Floats, correlations: Floats, is_active: Bools
    ) -> tuple[Floats, Ints]:
        """Race one model per duplicate cluster. Return the weights, and each model's representative."""
        loss_advantages = np.log(benchmark + 1e-300) / LOSS_EXPONENT
        representative = find_representatives(correlations, loss_advantages, is_active)
        benchmark = benchmark * is_representative(representative)
        law = self.law if isinstance(self.law, race.Law) else NAMED_LAWS.get(self.law or "gaussian")
        weights = race.tilt(benchmark, correlations, self.temperature, law=law, draws=self.draws)
        if self.law is None:
            # An independent race needs no draws, so equal models get exactly equal weights.
            is_independent = np.count_nonzero(correlations, axis=(1, 2)) == correlations.shape[1]
            if is_independent.any():
                weights[is_independent] = race.tilt(benchmark[is_independent], None, self.temperature)
        return weights, representative


def _attenuate_correlations(correlations: Floats, tilt: float) -> Floats:
    """Raise `correlations` (n_races, n_models, n_models) elementwise to the power 1 / `tilt`.

    A fractional power is interpolated linearly between the two nearest integer powers. By the Schur product
    theorem those are correlation matrices, so the result is one too.
    """
    correlations = correlations.clip(-1, 1)
    if tilt == 1:
        return correlations
    if tilt == 0:
        return np.zeros(correlations.shape) + np.eye(correlations.shape[1])
    exponent, fraction = divmod(min(1 / tilt, _MAX_CORRELATION_EXPONENT), 1)
    integer_power = np.abs(correlations) ** exponent * np.where(correlations < 0, (-1) ** exponent, 1)
    return integer_power * (1 + fraction * (correlations - 1))


def _batch_by_active_count(is_active: Bools) -> Iterator[tuple[Ints, Ints]]:
    """Yield race indices (n,) and model indices (n, size) that list each race's active models first.

    `size` is a power of two that covers the active models, so that most inactive ones cost nothing.
    """
    active_counts = np.maximum(is_active.sum(axis=1), _MIN_PADDED_SIZE)
    padded_sizes = 2 ** np.ceil(np.log2(active_counts)).astype(np.int64)
    for size in np.unique(padded_sizes):
        races = np.flatnonzero(padded_sizes == size)
        costs = np.full(len(races), min(size, is_active.shape[1]) ** 2)
        for start, stop in split_into_batches(costs, 4 * BATCH_CELLS):
            batch = races[start:stop]
            yield batch, np.argsort(~is_active[batch], axis=1, kind="stable")[:, :size]


def _find_distinct_races(group_index: Ints, is_active: Bools) -> tuple[Ints, Ints]:
    """Return one race index per distinct (group, active models), and each race's index into those."""
    keys = group_index.copy()
    for mask_byte in np.packbits(is_active, axis=1).T:
        if mask_byte.any():
            keys = pd.factorize(keys * 256 + mask_byte)[0]
    distinct_races = np.empty(keys.max(initial=-1) + 1, np.int64)
    distinct_races[keys] = np.arange(len(keys))
    return distinct_races, keys
