"""Infer the frequency of a table of forecasts, and the delay with which its actuals are published."""

from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Ints
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import ReadPlan
from forecomb.tables.time.encoding import DAY, HOUR, TimeEncoding
from forecomb.tables.time.frequency import Frequency
from forecomb.tables.time.spacing import get_implied_frequency, infer_frequency, parse_frequency, sample_rows

# Heuristic thresholds.
# With integer periods, a constant lag below this is a horizon and not the length of a period.
_MAX_CONSTANT_HORIZON = 60
# Timestamps are irregular if the shortest interval exceeds this multiple of their common divisor.
_MAX_INTERVAL_TO_STRIDE_RATIO = 30
# Absent weekdays are holidays if the table has at least this many days for each of them.
_MIN_DAYS_PER_HOLIDAY = 10

_PERIOD_ALIASES = {"D": "D", "7D": "W", "MS": "M", "3MS": "Q", "12MS": "Y"}


def infer_forecast_frequency(keys: RowKeys, plan: ReadPlan) -> Frequency:
    """Return the frequency from `freq`, or else from the spacing of the periods and of their cutoffs."""
    clock, options = keys.clock, plan.options
    # An inherited `freq` of the wrong type is skipped: comparing the time encodings gives a clearer error.
    is_wrong_type = str(options.freq).isdecimal() == clock.has_dates
    if options.freq is not None and not (plan.period_hints.is_format_inherited and is_wrong_type):
        return parse_frequency(options.freq, clock)
    if implied := get_implied_frequency(clock):
        return implied
    rows = sample_rows(len(keys.ds))
    successors = rows[~keys.find_repeats(with_cutoff=False)[rows] & keys.has_previous_row()[rows]]
    previous_ds, next_ds = keys.ds[successors - 1], keys.ds[successors]
    from_periods = infer_frequency(previous_ds, next_ds, clock, gaps=True)
    if (
        from_periods
        and from_periods.alias.endswith("s")
        and np.min(next_ds - previous_ds) > _MAX_INTERVAL_TO_STRIDE_RATIO * from_periods.stride
    ):
        raise InputError(
            f"The times in {options.time_col!r} are irregular. Round them, or set {format_option('freq')}."
        )
    ds = keys.ds[rows]
    cutoff = ds if keys.is_cutoff_relative or keys.cutoff is None else keys.cutoff[rows]
    is_ahead = cutoff < ds
    if not is_ahead.all() and (from_periods or not is_ahead.any()):
        # Horizons and nowcasts carry no information about the period length.
        if not clock.has_dates:
            return Frequency("count")
        if from_periods is None:
            raise InputError(
                f"No series has two dates to infer the frequency from. Set {format_option('freq')}."
            )
        return from_periods
    cutoff, ds = cutoff[is_ahead], ds[is_ahead]
    joint = infer_frequency(np.append(cutoff, previous_ds), np.append(ds, next_ds), clock, gaps=True)
    assert joint is not None
    lags = ds - cutoff
    if not clock.has_dates:
        # Forecasts made every 3 periods for 3 periods ahead are likelier than periods that count in threes.
        return Frequency("count") if np.ptp(lags) == 0 and lags[0] < _MAX_CONSTANT_HORIZON else joint
    if from_periods is None or joint.unit == "month":
        return joint
    # Issue dates carry no information about the period length.
    if _may_be_issue_dates(options):
        return from_periods
    if joint.calendar and (from_periods.calendar or joint.alias != "B"):
        return joint
    return from_periods if from_periods.unit == "month" or np.ptp(lags) > 2 * HOUR else joint


def infer_origin_frequency(
    origins: Ints, horizons: Ints, clock: TimeEncoding, options: TableOptions
) -> Frequency:
    """Return the frequency of a table that has only the distinct sorted `origins` and `horizons`.

    Origins are assumed to be one period apart only if a wrong assumption would give conflicting actuals.
    """
    if options.freq is not None:
        return parse_frequency(options.freq, clock)
    if implied := get_implied_frequency(clock) if clock.has_dates else Frequency("count"):
        return implied
    is_verifiable = options.target_col is not None and (np.ptp(horizons) > 0 or horizons[0] <= 1)
    start, end = origins[:-1], origins[1:]
    frequency = infer_frequency(start, end, clock, gaps=True) if is_verifiable else None
    if frequency and np.median(frequency.count_periods(start, end, clock)) == 1:
        return frequency
    raise InputError(
        f"Column {options.cutoff_col!r} does not show how long a period is. Set {format_option('freq')}."
    )


def infer_holidays(frequency: Frequency, keys: RowKeys, origins: Ints) -> Frequency:
    """Add to a business-day `frequency` the weekdays that occur in no row, if there are few of them."""
    if frequency.alias != "B":
        return frequency
    days = keys.clock.to_local_time(np.union1d(pd.unique(keys.ds), pd.unique(origins))) // DAY
    absent_days = np.setdiff1d(np.arange(days[0], days[-1]), days)
    absent_days = absent_days[np.is_busday(absent_days.view("datetime64[D]"))]
    are_holidays = _MIN_DAYS_PER_HOLIDAY * len(absent_days) <= len(days)
    return replace(frequency, holidays=tuple(absent_days.tolist()) if are_holidays else ())


def infer_nowcast_delay(keys: RowKeys, origins: Ints) -> int | None:
    """Return 1 if at least half of the `origins` have a nowcast, 0 if fewer do, and None if none does.

    An origin with a nowcast is an issue date in a period whose actual was not yet available.
    """
    is_nowcast = origins >= keys.ds
    if not is_nowcast.any():
        return None
    return int(2 * len(pd.unique(origins[is_nowcast])) >= len(pd.unique(origins)))


def is_issued_mid_period(keys: RowKeys, options: TableOptions, frequency: Frequency) -> bool:
    """Return whether periods are labelled by their start, and some issue date lies inside a period."""
    alias = _PERIOD_ALIASES.get(frequency.alias)
    if alias is None or keys.cutoff is None or not _may_be_issue_dates(options):
        return False
    ds = pd.DatetimeIndex(keys.clock.to_local_time(pd.unique(keys.ds)))
    issue_dates = pd.DatetimeIndex(keys.clock.to_local_time(pd.unique(keys.cutoff)))
    issue_periods = issue_dates.to_period(alias)
    tolerance = pd.Timedelta(HOUR if alias == "D" else DAY, "ns")
    is_period_end = (issue_dates + tolerance).to_period(alias) > issue_periods
    is_mid_period = (issue_dates > issue_periods.start_time) & ~is_period_end
    return bool((ds == ds.to_period(alias).start_time).all() and is_mid_period.any())


def _may_be_issue_dates(options: TableOptions) -> bool:
    """Return whether `cutoff_col` may hold issue dates. A column named "cutoff" holds true cutoffs."""
    return options.cutoff_col is not None and not names.normalize_column_name(options.cutoff_col).startswith(
        "cut"
    )
