"""Infer whether periods without a date or a year are one calendar for all series, or count within each."""

import re

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.time.encoding import TimeEncoding
from forecomb.tables.time.labels import infer_time_unit

END_ALIGNMENT_NOTE = (
    "Series are aligned by their ends. If a period is the same time in every series, "
    f"set {format_option('shared_calendar')}."
)

_GENERIC_UNITS = ("", "time", "period")
_PLACEHOLDER_PATTERN = re.compile(r"\{.*?\}")


def get_series_ends(offsets: Ints, ds: Ints, y: Floats) -> tuple[Ints, int]:
    """Return the last period of each nonempty series, and the last period with an actual in any series."""
    last_rows = offsets[1:][np.diff(offsets) > 0] - 1
    observed_periods = ds[~np.isnan(y)] if np.isnan(y[last_rows]).any() else ds[last_rows]
    return ds[last_rows], int(observed_periods.max() if len(observed_periods) else ds.min())


def infer_shared_calendar(options: TableOptions, keys: RowKeys, y: Floats) -> bool:
    """Return whether a period of `keys` is the same time in every series. `y` holds the rows' actuals."""
    if keys.clock.is_absolute:
        return True
    return decide_shared_calendar(options, keys.clock, *get_series_ends(keys.offsets, keys.ds, y))


def decide_shared_calendar(
    options: TableOptions, clock: TimeEncoding, last_periods: Ints, last_observed_period: int
) -> bool:
    """Return `options.shared_calendar`, or infer it from the result of `get_series_ends`.

    The periods are a calendar if they are named for a unit of time, or if at least half of the series reach
    `last_observed_period`. Otherwise each series counts its own periods, as in M4.
    """
    if options.shared_calendar is not None or clock.kind == "rows":
        return bool(options.shared_calendar)
    # Labels that wrap around are counted from each series' first year, which may differ between series.
    has_wrapped = 0 < clock.cycle <= last_periods.max()
    if not has_wrapped and _names_a_time_unit(str(options.time_col), clock):
        return True
    return bool(2 * np.count_nonzero(last_periods >= last_observed_period) >= len(last_periods))


def _names_a_time_unit(column_name: str, clock: TimeEncoding) -> bool:
    """Return whether the column's name has a unit, as 'sales_week' does, or its labels do, as 'd_1' does."""
    units = [infer_time_unit(word.removesuffix("s")) for word in re.findall(r"[^\W\d_]+", column_name)]
    units.append(
        infer_time_unit(_PLACEHOLDER_PATTERN.sub(" ", clock.detail), allow_initials=clock.detail[:2] == "d_")
    )
    return clock.cycle > 1 or any(unit not in _GENERIC_UNITS for unit in units)
