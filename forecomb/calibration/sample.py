"""The bounded sample of a history that all calibration statistics are estimated on."""

import numpy as np

from forecomb.data.panel import Panel
from forecomb.engine.groups import compute_sampling_priorities, select_pooled_series

# Cost limits. The sample reaches both targets unless it would exceed one of the maxima.
_TARGET_ROW_COUNT = 30_000
_TARGET_SERIES_COUNT = 600
_MIN_SERIES_COUNT = 8
_MAX_ROW_COUNT = 120_000
_MAX_CELL_COUNT = 20_000_000


def select_calibration_sample(history: Panel) -> Panel:
    """Return the series of `history` with the lowest sampling priorities. Streaming selects the same ones."""
    candidates = select_pooled_series(history)
    candidates = candidates[history.lengths[candidates] > 0]
    candidates = candidates[np.argsort(compute_sampling_priorities(history, candidates), kind="stable")]
    cells_per_row = len(history.models) * (len(history.levels) + 1)
    row_limits = [_TARGET_ROW_COUNT, min(_MAX_ROW_COUNT, _MAX_CELL_COUNT // cells_per_row)]
    target_count, max_count = np.searchsorted(np.cumsum(history.lengths[candidates]), row_limits, "right")
    series_count = max(min(max(target_count, _TARGET_SERIES_COUNT), max_count), _MIN_SERIES_COUNT)
    selected = np.sort(candidates[:series_count])
    return history if len(selected) == history.n_series else history.select(selected)
