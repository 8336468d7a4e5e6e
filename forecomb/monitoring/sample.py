"""The bounded sample of recent rows that the checks are computed on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from forecomb.arrays import (
    Floats,
    Ints,
    compute_offsets,
    compute_segment_maxima,
    concatenate_ranges,
    mask_run_starts,
    sum_segments,
)
from forecomb.data.matching import filter_rows, has_forecast
from forecomb.data.merging import concatenate_panels
from forecomb.data.panel import Panel
from forecomb.engine.timeline import NEVER, Timeline
from forecomb.pipeline.fitted import FittedPipeline

INTERVAL_LEVELS = (0.1, 0.9)
"""The probabilities of the bounds of the interval whose coverage is checked."""

# Cost limits: the origins, the series, and the forecasts of all models.
_MAX_ORIGIN_COUNT = 40
_MIN_SERIES_COUNT = 24
_MAX_SERIES_COUNT = 256
_MAX_CELL_COUNT = 80_000
# A larger forecast counts as missing, so that no sum overflows.
_MAX_MAGNITUDE = 1e100


@dataclass(frozen=True)
class Sample:
    """The forecasts of some series at their last origins. Per-row arrays have the shape (n_rows,)."""

    rows: Panel
    """`y` is NaN in the rows that are not part of the history."""
    series_indices: Ints
    """The index in the history of each series of `rows`."""
    origins: Ints
    available_at: Ints

    @cached_property
    def medians(self) -> Floats:
        """The median of the models' forecasts."""
        return compute_medians(self.rows.forecasts.T)[0]

    @cached_property
    def row_weights(self) -> Floats:
        """The inverse of the mean magnitude of each row's series, so that all series count equally."""
        rows = self.rows
        sums = sum_segments(np.abs(self.medians) + np.nan_to_num(np.abs(rows.y)), rows.offsets)
        return (rows.lengths / np.where(sums > 0, sums, np.inf))[rows.owner]


def compute_medians(values: Floats) -> tuple[Floats, Ints]:
    """Return the median and the number of the values that are not NaN, along the last axis."""
    counts = np.count_nonzero(~np.isnan(values), axis=-1)
    sorted_values = np.array(values, order="C")
    sorted_values.sort()
    starts = np.arange(counts.size).reshape(counts.shape) * values.shape[-1]
    lower, upper = (sorted_values.take(starts + index // 2) for index in (np.maximum(counts - 1, 0), counts))
    return (lower + upper) / 2, counts


def select_sample(
    pipeline: FittedPipeline, pending_rows: Panel, new_rows: Panel | None = None, *, has_cutoff: bool
) -> Sample:
    """Sample the active series of the history and of `pending_rows`, or else the series of `new_rows`.

    `new_rows` are aligned to the history, and replace the stored rows from their first cutoff on.
    """
    last_rows = pending_rows if new_rows is None else new_rows
    last_periods = pipeline.get_last_periods_for(last_rows)
    is_active = last_rows.lengths > 0
    if new_rows is None and (is_observed := last_periods > NEVER).any():
        periods = np.sort(_thin(last_periods[is_observed], _MAX_SERIES_COUNT))
        is_active |= last_periods >= (periods[len(periods) // 2] if last_rows.dated else NEVER + 1)
    series = _thin(np.flatnonzero(is_active), _MAX_SERIES_COUNT)
    horizon = _find_horizon([pipeline.last_chunk, last_rows], series) if has_cutoff else 1
    max_length = _MAX_ORIGIN_COUNT * horizon
    series = _thin(series, max(_MAX_CELL_COUNT // (max_length * len(last_rows.models)), _MIN_SERIES_COUNT))
    levels = _select_levels(last_rows.levels or pipeline.last_chunk.levels)

    def take_history(chunk: Panel) -> Panel:
        rows = _take_last_rows(chunk, series, max_length, levels)
        return rows if has_cutoff else _assign_unit_steps(rows)

    def take_forecasts(panel: Panel) -> Panel:
        rows = _take_last_rows(panel, series, panel.n_rows, levels)
        rows = replace(rows, y=np.full(rows.n_rows, np.nan))
        if has_cutoff:
            return rows
        # The history has only one-step forecasts, so the later steps of a cutoff have no reference.
        return _assign_unit_steps(
            filter_rows(rows, mask_run_starts(rows.owner) | mask_run_starts(rows.cutoff))
        )

    panels = [*map(take_history, pipeline.chunks[-max_length:]), take_forecasts(pending_rows)]
    if new_rows is not None:
        rows = take_forecasts(new_rows)
        first_cutoffs = -compute_segment_maxima(-rows.cutoff, rows.offsets, 0)
        panels = [*(filter_rows(panel, panel.cutoff < first_cutoffs[panel.owner]) for panel in panels), rows]
    rows = concatenate_panels([*(panel for panel in panels[:-1] if panel.n_rows), panels[-1]], in_order=False)
    forecasts = np.where(np.abs(rows.forecasts) < _MAX_MAGNITUDE, rows.forecasts, np.nan)
    rows = replace(rows, forecasts=forecasts)

    zero_periods = Timeline.from_last_periods(last_periods[series], rows.dated, rows).zero_periods[rows.owner]
    origins, is_kept = rows.cutoff - zero_periods, has_forecast(rows)
    if is_kept.any():
        is_kept &= origins >= np.unique(origins[is_kept])[-_MAX_ORIGIN_COUNT:][0]
    return Sample(filter_rows(rows, is_kept), series, origins[is_kept], (rows.ds - zero_periods)[is_kept])


def _assign_unit_steps(rows: Panel) -> Panel:
    """Give the rows of a table without cutoffs the same cutoff whether or not they have an actual."""
    return replace(rows, cutoff=rows.ds - 1, step=np.ones_like(rows.step))


def _thin(values: Ints, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced elements of `values`."""
    return values if len(values) <= max_count else values[np.arange(max_count) * len(values) // max_count]


def _find_horizon(panels: list[Panel], series: Ints) -> int:
    """Return the largest step among the last rows of `series`."""
    row_indices = (_get_last_row_indices(panel, series, _MAX_ORIGIN_COUNT)[0] for panel in panels)
    return max(int(panel.step[rows].max(initial=1)) for panel, rows in zip(panels, row_indices, strict=True))


def _select_levels(levels: tuple[float, ...]) -> tuple[float, ...]:
    """Return the `levels` that are closest to the median and to `INTERVAL_LEVELS`."""
    targets = (*INTERVAL_LEVELS, 0.5) if levels else ()
    return tuple(sorted({min(levels, key=lambda level: abs(level - target)) for target in targets}))


def _get_last_row_indices(panel: Panel, series: Ints, max_length: int) -> tuple[Ints, Ints]:
    """Return the indices of the last `max_length` rows of each of `series` in `panel`, and their offsets."""
    # A chunk lacks the series that were added after it, which are last.
    series = series[series < panel.n_series]
    stops = panel.offsets[series + 1]
    lengths = np.minimum(stops - panel.offsets[series], max_length)
    return concatenate_ranges(stops - lengths, lengths), compute_offsets(lengths)


def _take_last_rows(panel: Panel, series: Ints, max_length: int, levels: tuple[float, ...]) -> Panel:
    row_indices, offsets = _get_last_row_indices(panel, series, max_length)
    points = replace(panel, levels=(), quantiles=None, issue_date=None, vintages=None)
    rows = points.with_series(series[: len(offsets) - 1]).with_rows(row_indices, offsets)
    if rows.holds_probabilities:
        return rows
    if panel.quantiles is None or not (levels := tuple(level for level in levels if level in panel.levels)):
        return rows.points()
    quantiles = [panel.quantiles[panel.levels.index(level)].take(row_indices, axis=1) for level in levels]
    return replace(rows, levels=levels, quantiles=np.array(quantiles))
