"""Run races whose noise is a series' own window of losses, instead of a fitted distribution."""

import numpy as np

from forecomb import race
from forecomb.arrays import (
    BATCH_CELLS,
    Floats,
    Ints,
    compute_segment_indices,
    mask_run_starts,
    split_into_batches,
)
from forecomb.methods.race.loss_statistics import LossRows, LossTracker

WINDOW_LAWS = ("empirical", "frequency")
DEFAULT_WINDOW = 256
"""The number of periods that these laws use if `window` is None."""


def fill_window_weights(
    tracker: LossTracker,
    rows: LossRows,
    series_indices: Ints,
    benchmark: Floats,
    *,
    temperature: float,
    use_win_frequency: bool,
    out: Floats,
) -> None:
    """Overwrite `out` (n_races, n_models) for each race with at least 2 `rows` that have an active loss.

    A model is active where `benchmark` is positive. The centered losses are the draws that tilt `benchmark`.
    With `use_win_frequency`, a weight is instead the frequency with which the model had the lowest loss.
    """
    lengths = np.diff(rows.offsets)[series_indices]
    # Batching windows of similar length minimizes padding.
    order = np.argsort(lengths, kind="stable")
    order = order[lengths[order] > 1]
    for start, stop in split_into_batches(lengths[order] * benchmark.shape[1], BATCH_CELLS // 4):
        races = np.sort(order[start:stop])
        losses, row_weights = _build_padded_windows(tracker, rows, series_indices[races])
        losses = np.where(benchmark[races, None] > 0, losses, np.nan)
        has_enough_rows = (~np.isnan(losses).all(axis=2)).sum(axis=1) > 1
        if not has_enough_rows.any():
            continue
        races = races[has_enough_rows]
        losses, row_weights = losses[has_enough_rows], row_weights[has_enough_rows]
        if use_win_frequency:
            out[races] = race.win_frequency(-losses, weights=row_weights)
        else:
            law = race.Draws.of_losses(losses, weights=row_weights)
            out[races] = race.tilt(benchmark[races], None, temperature, law=law)


def _build_padded_windows(
    tracker: LossTracker, rows: LossRows, series_indices: Ints
) -> tuple[Floats, Floats]:
    """Return NaN-padded losses (n_races, max_length, n_models) and row weights (n_races, max_length)."""
    is_new_series = mask_run_starts(series_indices)
    losses, ds, offsets = tracker.compute_losses(rows, series_indices[is_new_series])
    window_index = compute_segment_indices(offsets)
    position = np.arange(len(ds)) - offsets[window_index]
    period = np.cumsum(mask_run_starts(window_index, ds))
    age = period[offsets[window_index + 1] - 1] - period

    windows = np.full((len(offsets) - 1, position.max() + 1, len(losses)), np.nan)
    windows[window_index, position] = losses.T
    row_weights = np.zeros(windows.shape[:2])
    row_weights[window_index, position] = tracker.decay**age
    window_of_race = np.cumsum(is_new_series) - 1
    return windows[window_of_race], row_weights[window_of_race]
