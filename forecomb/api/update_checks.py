"""Refuse new rows that would merge two series, split one, or store one period under two dates."""

from collections.abc import Iterable

import numpy as np

from forecomb.api.state import CombinerState
from forecomb.arrays import Ints, compute_segment_maxima
from forecomb.data.merging import check_ids_match
from forecomb.data.panel import Panel
from forecomb.engine.timeline import NEVER
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.forecasts import ForecastTable
from forecomb.tables.schema import TableSchema
from forecomb.tables.time.encoding import DAY, TimeEncoding
from forecomb.tables.time.frequency import Frequency
from forecomb.tables.time.spacing import infer_frequency, parse_frequency

# The spacing of the stored periods is measured on this many series.
_SAMPLED_SERIES_COUNT = 256
# Names such as `run_id` identify a row as often as a series.
_SERIES_ID_WORDS = frozenset(names.MAYBE_ID) - {"id", "key"}


def check_series_identity(table: ForecastTable, state: CombinerState) -> None:
    """Raise `InputError` if `table` names its series and the history does not, or respells a stored id."""
    panel, reference = table.panel, state.pipeline.last_chunk
    # A cumulative table may have the stored spelling in its early periods, and another in its last one.
    last_periods = compute_segment_maxima(panel.ds, panel.offsets, NEVER)
    check_ids_match(panel.ids[last_periods == last_periods.max()], reference.ids)
    for name in (*table.ignored, *panel.models):
        words = names.split_words(name)
        is_id = "_".join(words) in names.ID or (words[-1] in names.MAYBE_ID and _SERIES_ID_WORDS & {*words})
        if is_id and name not in reference.models:
            require_id_column(state.schema, f"The new rows have the id column {name!r}")


def require_id_column(schema: TableSchema, problem: str) -> None:
    if not schema.options.id_cols:
        raise InputError(
            f"{problem}, but the history is one series without an id. If they continue that series, "
            "remove the id column. To add other series, fit again on a history that has it."
        )


def check_period_spacing(new_rows: Panel, state: CombinerState) -> None:
    """Raise `InputError` if a new date is closer to another of its series than any two stored dates are.

    Such a date is a stored period under another convention, such as the last day of its month.
    """
    pipeline, schema = state.pipeline, state.schema
    if not schema.time_encoding.has_dates or not new_rows.n_rows:
        return
    stored_panels = (*pipeline.chunks, state.pending_rows)
    spacing = _infer_min_spacing(stored_panels, schema)
    if spacing is None:
        return
    keys = [(rows.owner, rows.ds) for rows in (new_rows, state.pending_rows)]
    if pipeline.can_append(new_rows):
        series_index = np.flatnonzero(pipeline.last_periods > NEVER)
        keys.append((series_index, pipeline.last_periods[series_index]))
    else:
        keys += [(chunk.owner, chunk.ds) for chunk in pipeline.chunks]
    # Series that share a calendar need no comparison series by series.
    periods = np.unique(np.concatenate([np.unique(ds) for _, ds in keys]))
    if (_count_units(spacing, periods[:-1], periods[1:], schema.time_encoding) >= spacing.stride).all():
        return
    series_index, start, end = _pair_consecutive_periods(keys)
    for pair in np.flatnonzero(_count_units(spacing, start, end, schema.time_encoding) < spacing.stride):
        dates = np.array([start[pair], end[pair]])
        if not np.isin(dates, _get_stored_periods(stored_panels, series_index[pair])).all():
            first, second = map(schema.time_encoding.format_period, dates)
            raise InputError(
                f"Series {new_rows.ids[series_index[pair]]!r} would have both {first} and {second}, but its "
                f"periods come {spacing.describe()}. Date the new rows as the history is dated."
            )


def _get_stored_periods(panels: Iterable[Panel], series_index: int) -> Ints:
    return np.concatenate(
        [
            rows.ds[rows.offsets[series_index] : rows.offsets[series_index + 1]]
            if series_index < rows.n_series
            else rows.ds[:0]
            for rows in panels
        ]
    )


def _infer_min_spacing(panels: Iterable[Panel], schema: TableSchema) -> Frequency | None:
    """Return the shortest distance between the stored periods of a series, or None if they are irregular."""
    encoding, keys = schema.time_encoding, []
    for rows in panels:
        row_count = rows.offsets[min(rows.n_series, _SAMPLED_SERIES_COUNT)]
        keys.append((rows.owner[:row_count], rows.ds[:row_count]))
    _, start, end = _pair_consecutive_periods(keys)
    frequency = infer_frequency(start, end, encoding, gaps=False)
    if frequency is None:
        frequency = None if schema.options.freq is None else parse_frequency(schema.options.freq, encoding)
        return None if frequency is None or frequency.calendar else frequency
    distances = _count_units(frequency, start, end, encoding)
    if distances.min() < 1 or 2 * np.unique(distances, return_counts=True)[1].max() <= len(distances):
        return None
    return Frequency(frequency.unit, int(distances.min()))


def _pair_consecutive_periods(keys: list[tuple[Ints, Ints]]) -> tuple[Ints, Ints, Ints]:
    """Return the series, start and end of each interval between the periods in `keys`, (series, ds) pairs."""
    series_index, ds = (np.concatenate(arrays) for arrays in zip(*keys, strict=True))
    order = np.lexsort([ds, series_index])
    series_index, ds = series_index[order], ds[order]
    starts = np.flatnonzero((series_index[1:] == series_index[:-1]) & (ds[1:] > ds[:-1]))
    return series_index[starts], ds[starts], ds[starts + 1]


def _count_units(frequency: Frequency, start: Ints, end: Ints, encoding: TimeEncoding) -> Ints:
    """Count the boundaries of calendar months or days, or the nanoseconds, from each `start` to its `end`."""
    if frequency.unit not in ("month", "day"):
        return end - start
    days = encoding.to_local_time(np.stack([start, end])) // DAY
    first, last = days.view("M8[D]").astype("M8[M]").view(np.int64) if frequency.unit == "month" else days
    return last - first
