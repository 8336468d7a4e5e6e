"""Impute the missing periods of raw series, or raise if their meaning is ambiguous."""

from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Floats
from forecomb.data.series import Series
from forecomb.errors import InputError
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import DiagnosticCallback, format_option
from forecomb.tables.time.encoding import MINUTE, SECOND

# Heuristic thresholds, above which the user must set `fill`.
# The fraction of missing periods in any table.
_MAX_MISSING_FRACTION = 0.5
# The fraction of missing periods in positive counts, whose zeros may have been omitted.
_MAX_MISSING_FRACTION_OF_COUNTS = 0.1
# The same, if there are more than half as many ones as missing periods.
_MAX_MISSING_FRACTION_OF_LOW_COUNTS = 0.01
# Fewer missing periods than this are never taken for omitted zeros.
_MIN_OMITTED_ZERO_COUNT = 5


def fill_gaps(
    series: Series, is_unknown: Bools, fill: float | str | None, keys: RowKeys, warn: DiagnosticCallback
) -> Series:
    """Replace each NaN in `series.y` with `fill` if that is a number, and otherwise impute it.

    The periods in `is_unknown` had a missing-value code, so they are imputed whatever `fill` is.
    """
    if not np.isnan(series.y).any():
        return series
    is_missing = np.isnan(series.y) & ~is_unknown
    # An hour that daylight saving time skips has a timestamp just below a whole second, and is not reported.
    is_reported = is_missing if keys.clock.zone is None else is_missing & (series.ds % SECOND == 0)
    if gap_count := int(is_reported.sum()):
        first_gap = replace(keys, ds=series.ds, offsets=series.offsets).format_first_row(is_reported)
        summary = f"{gap_count:,} of {len(is_missing):,} periods have no value, the first being {first_gap}"
        if fill is None and (
            is_missing.mean() > _MAX_MISSING_FRACTION
            or _may_omit_zeros(series.y[~np.isnan(series.y)], gap_count)
        ):
            raise InputError(
                f"{summary}. {suggest_gap_fix(keys)} Otherwise set {format_option('fill')} to 0 if the "
                "missing values are zeros, or to 'bridge' if they are unknown."
            )
        if isinstance(fill, float):
            warn(f"{summary}. They were filled with {fill:g}.")
            series = replace(series, y=np.where(is_missing, fill, series.y))
        else:
            warn(f"{summary}. They were bridged from earlier values, and are not scored.")
    is_imputed = np.isnan(series.y)
    return replace(series, y=_impute_values(series), bridged=is_imputed) if is_imputed.any() else series


def suggest_gap_fix(keys: RowKeys) -> str:
    """Return a sentence on the likeliest cause of many missing periods."""
    if keys.clock.kind == "integer" and keys.ds.min() > 10_000:
        return f"If numbers such as {keys.ds[0]} are dates, give their {format_option('date_format')}."
    if keys.clock.has_dates and np.any(np.diff(keys.ds) % (5 * MINUTE)):
        return "If the rows are events at irregular times, aggregate them by hour or by day first."
    return f"If the inferred frequency is wrong, set {format_option('freq')}."


def _may_omit_zeros(values: Floats, gap_count: int) -> bool:
    """Return whether `values` look like counts from which the rows with zeros were omitted."""
    if gap_count < _MIN_OMITTED_ZERO_COUNT or values.min() < 1 or np.any(values % 1):
        return False
    missing_fraction = gap_count / (gap_count + len(values))
    if missing_fraction > _MAX_MISSING_FRACTION_OF_COUNTS:
        return True
    return bool(
        missing_fraction > _MAX_MISSING_FRACTION_OF_LOW_COUNTS and 2 * np.sum(values == 1) > gap_count
    )


def _impute_values(series: Series) -> Floats:
    """Fill each gap by the naive or the seasonal naive forecast, whichever has the lower error before it."""
    y, gaps = series.y, np.flatnonzero(np.isnan(series.y))
    naive = _get_lagged_values(series, 1)
    seasonal_naive = _get_lagged_values(series, min(series.seasons[0], len(y)))
    seasonal_gain = np.abs(y - naive) - np.abs(y - seasonal_naive)
    seasonal_gain[np.isnan(seasonal_gain)] = 0
    # The gain is summed over segments, each of which ends at a gap or at the end of a series.
    starts = np.union1d(series.offsets[:-1], gaps[gaps + 1 < len(y)] + 1)
    segment_series = np.searchsorted(series.offsets, starts, "right")
    cumulative_gain = pd.Series(np.add.reduceat(seasonal_gain, starts)).groupby(segment_series).cumsum()
    gap_segments = np.searchsorted(starts, gaps, "right") - 1
    is_seasonal = (cumulative_gain.to_numpy()[gap_segments] > 0) & ~np.isnan(seasonal_naive[gaps])
    imputed = y.copy()
    imputed[gaps] = np.where(is_seasonal, seasonal_naive[gaps], naive[gaps])
    return imputed


def _get_lagged_values(series: Series, lag: int) -> Floats:
    """Return for each period its series' latest value from a positive multiple of `lag` earlier, or NaN."""
    row_count = len(series.y)
    padded_row_count = -(-row_count // lag) * lag
    rows = np.arange(-lag, padded_row_count)
    rows[lag : lag + row_count][np.isnan(series.y)] = -1
    rows = np.maximum.accumulate(rows.reshape(-1, lag)).ravel()[:row_count]
    return np.where(rows >= series.offsets[:-1].repeat(series.lengths), series.y[rows], np.nan)
