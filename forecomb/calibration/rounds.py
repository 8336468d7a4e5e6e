"""A history divided into rounds of actuals, so that one pass gives the statistics at every origin."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Bools, Floats, Ints
from forecomb.data.panel import Panel
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import thin_times
from forecomb.jit import kernel

# Chosen on the FluSight 2023-25 and US COVID-19 2024-26 hubs.
# The actuals of a round are correlated, so a round of n rows counts as n / (n + this) of a full round.
_HALF_ROUND_ROWS = 10.0
# The half-life of past losses, in full rounds.
HALF_LIFE_ROUNDS = 16.0
# A row's weighted loss is at most this multiple of the typical loss,
_MAX_LOSS_RATIO = 50.0
# which is the median over its round and this many earlier rows.
_MEDIAN_WINDOW_ROWS = 100

# A cost limit: later rounds are merged, as by `thin_times` with this density.
_ROUND_DENSITY = 128


@dataclass(frozen=True)
class Rounds:
    """A running table has `n_rounds + 1` entries along its first axis. Entry k covers the first k rounds."""

    times: Ints
    """Shape (n_rounds,): the time at which each round is complete."""
    arrival_round: Ints
    """Shape (n_rows,): the round in which each row's actual became available."""
    completed_at_origin: Ints
    """Shape (n_rows,): the number of rounds that were complete at each row's origin."""
    decay: Floats
    """Shape (n_rounds,): the factor by which each round discounts the earlier ones."""

    def count_completed(self, origins: Ints) -> Ints:
        """Return the entry of a running table that is available at each of `origins`."""
        return np.searchsorted(self.times, origins, "right")

    def sum_by_round(self, values: NDArray) -> Floats:
        """Return the sums (n_rounds, n_columns) of `values` (n_rows, n_columns)."""
        sums = np.zeros((len(self.times), values.shape[1]))
        _add_by_round(self.arrival_round, np.ascontiguousarray(values, np.float64), sums)
        return sums

    def accumulate(self, round_sums: Floats, decay_power: int = 1) -> Floats:
        """Return the running table `table[k + 1] = decay[k] ** decay_power * table[k] + round_sums[k]`."""
        table = np.zeros((len(round_sums) + 1, *round_sums.shape[1:]))
        shape = -1, table[0].size
        _accumulate(
            np.ascontiguousarray(round_sums).reshape(shape), self.decay**decay_power, table.reshape(shape)
        )
        return table

    def count_effective_rounds(self, mask: Bools) -> Floats:
        """Return the running table of the number of full rounds in `mask` (n_rows, n_columns)."""
        row_counts = np.bincount(self.arrival_round, minlength=len(self.times))[:, None]
        return self.accumulate(self.sum_by_round(mask) / (row_counts + _HALF_ROUND_ROWS))

    def compute_capping_weights(self, losses: Floats) -> Floats:
        """Return row weights of 1, reduced where `losses` (n_rows,) exceed `_MAX_LOSS_RATIO` typical ones."""
        order = np.argsort(self.arrival_round, kind="stable")
        order = order[losses[order] > 0]
        offsets = np.searchsorted(self.arrival_round[order], np.arange(len(self.times) + 1))
        row_weights = np.ones(len(losses))
        for start, stop in pairwise(offsets):
            if stop > start:
                median_loss = np.median(losses[order[max(start - _MEDIAN_WINDOW_ROWS, 0) : stop]])
                rows = order[start:stop]
                row_weights[rows] = np.minimum(_MAX_LOSS_RATIO * median_loss / losses[rows], 1)
        return row_weights


def split_into_rounds(history: Panel, half_life: float = HALF_LIFE_ROUNDS) -> Rounds:
    """Return a round for each time at which actuals became available, merged in a long history."""
    timeline = Timeline.from_history(history)
    available_at = timeline.get_availability_times(history)
    times = np.unique(available_at)
    times = np.union1d(thin_times(times, _ROUND_DENSITY), times[-1:])
    arrival_round = np.searchsorted(times, available_at)
    row_counts = np.bincount(arrival_round, minlength=len(times))
    decay = 0.5 ** (row_counts / (row_counts + _HALF_ROUND_ROWS) / half_life)
    return Rounds(times, arrival_round, np.searchsorted(times, timeline.get_origins(history), "right"), decay)


def compute_scale_free_weights(history: Panel, losses: Floats) -> Floats:
    """Return row weights of 1 over the running mean of `losses` (n_rows,) in each series."""
    row_weights = np.empty(len(losses))
    _fill_scale_free_weights(history.offsets, np.nan_to_num(losses), row_weights)
    return row_weights


@kernel
def _add_by_round(arrival_round: Ints, values: Floats, sums: Floats) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            sums[arrival_round[row], column] += values[row, column]


@kernel
def _accumulate(round_sums: Floats, decay: Floats, table: Floats) -> None:
    for index in range(len(round_sums)):
        for column in range(round_sums.shape[1]):
            table[index + 1, column] = decay[index] * table[index, column] + round_sums[index, column]


@kernel
def _fill_scale_free_weights(offsets: Ints, losses: Floats, row_weights: Floats) -> None:
    # The mean turns exponential after `_MAX_LOSS_RATIO` rows, which also bounds each weighted loss.
    for series in range(len(offsets) - 1):
        loss_sum = 0.0
        for row in range(offsets[series], offsets[series + 1]):
            row_count = row + 1 - offsets[series]
            loss_sum += losses[row]
            row_weights[row] = min(row_count, _MAX_LOSS_RATIO) / loss_sum if loss_sum > 0 else 0.0
            loss_sum *= 1 - 1 / _MAX_LOSS_RATIO if row_count >= _MAX_LOSS_RATIO else 1.0
