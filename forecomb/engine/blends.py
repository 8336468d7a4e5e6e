"""Row-wise operations on a `Blend`."""

from dataclasses import replace
from typing import Any

import numpy as np

from forecomb.arrays import Ints
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend


def take_blend_rows(blend: Blend, row_indices: Ints) -> Blend:
    """Return the rows of `blend` at `row_indices`."""
    return replace(blend, **{name: array.take(row_indices, -1) for name, array in _get_arrays(blend).items()})


def merge_blends(parts: list[tuple[Ints, Blend]], rows: Panel) -> Blend:
    """Return one blend of `rows` from `parts`, pairs of row indices and their blend that partition `rows`."""
    if len(parts) == 1:
        return parts[0][1]
    arrays: dict[str, Any] = {"values": np.empty(rows.n_rows), "weights": np.empty(rows.forecasts.shape)}
    for row_indices, blend in parts:
        for name, array in _get_arrays(blend).items():
            if name not in arrays:
                fill_value = np.nan if name == "quantiles" else 0
                arrays[name] = np.full((*array.shape[:-1], rows.n_rows), fill_value, array.dtype)
            arrays[name][..., row_indices] = array
    return Blend(**arrays, levels=max((blend.levels for _, blend in parts), default=()))


def _get_arrays(blend: Blend) -> dict[str, Any]:
    return {name: value for name, value in vars(blend).items() if isinstance(value, np.ndarray)}
