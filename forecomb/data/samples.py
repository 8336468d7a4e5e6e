"""Sample forecasts in a panel: their size limit, their paths and the quantiles that methods learn from."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import BATCH_CELLS, Floats, Ints, mask_run_starts
from forecomb.errors import InputError

SUMMARY_LEVELS = (0.01, 0.025, *(twentieth / 20 for twentieth in range(1, 20)), 0.975, 0.99)
"""The levels of the forecast hubs, at which the weighted interval score approximates the CRPS."""

MAX_SAMPLE_CELLS = 200_000_000


class Paths(NamedTuple):
    """The rows of a panel, grouped by series and cutoff. Path i is `rows[offsets[i]:offsets[i + 1]]`."""

    rows: Ints
    """Shape (n_rows,): the row indices, ascending by period within each path."""
    offsets: Ints


def find_paths(series_index: Ints, cutoff: Ints) -> Paths:
    """Group the rows of a panel, given the `series_index` and the `cutoff` (n_rows,) of each."""
    rows = np.lexsort((cutoff, series_index))
    starts = np.flatnonzero(mask_run_starts(series_index[rows], cutoff[rows]))
    return Paths(rows, np.append(starts, len(rows)))


def check_sample_cell_count(sample_count: int, model_count: int, row_count: int) -> None:
    """Raise `InputError` if an array of samples with this shape is above `MAX_SAMPLE_CELLS`."""
    if (cell_count := sample_count * model_count * row_count) > MAX_SAMPLE_CELLS:
        raise InputError(
            f"{sample_count:,} samples, {model_count:,} model(s) and {row_count:,} rows make {cell_count:,} "
            f"cells, above the limit of {MAX_SAMPLE_CELLS:,}. Use fewer samples, or split the table."
        )


def compute_sample_quantiles(samples: Floats, levels: tuple[float, ...]) -> Floats:
    """Return the quantiles (n_levels, n_forecasts) of `samples` (n_samples, n_forecasts), ignoring NaN.

    A quantile inverts the empirical distribution function, and is the midpoint where that is flat.
    """
    quantiles = np.empty((len(levels), samples.shape[1]))
    batch_size = max(BATCH_CELLS // 4 // len(samples), 1)
    for start in range(0, samples.shape[1], batch_size):
        batch = samples[:, start : start + batch_size].T.copy()
        batch.sort(axis=1)
        ranks = (len(samples) - np.isnan(batch).sum(axis=1, keepdims=True)) * np.array(levels)
        lower, upper = (
            np.take_along_axis(batch, (ranks + margin).astype(np.int64), axis=1) for margin in (-1e-6, 1e-6)
        )
        with np.errstate(invalid="ignore"):
            quantiles[:, start : start + batch_size] = (lower / 2 + upper / 2).T
    return quantiles
