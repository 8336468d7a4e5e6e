"""Converts `Series.ds` to the time column that an `MLForecast` object was configured for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from utilsforecast.processing import offset_times

from forecomb.arrays import Ints, compute_segment_indices
from forecomb.data.series import Series

type DateFeature = str | Callable[[Any], Any]
type TimeIndex = Any
"""A pandas Index or a polars Series."""

_SECOND = 10**9
_MAX_SKIPPED_SECONDS = 86_400
_POLARS_OFFSET = re.compile(r"\d+(ns|us|ms|s|m|h|d|w|mo|q|y)")
# The polars units that pandas either rejects or reads as another offset.
_POLARS_ONLY_UNITS = ("m", "w", "mo", "q", "y")
# `freq` must explain this fraction of the steps between periods. The rest may be holidays or closing hours.
_MIN_REGULAR_STEP_FRACTION = 0.5


@dataclass(frozen=True)
class TimeFormat:
    """The type of the time column, and the data frame library that holds it."""

    freq: Any
    has_timestamps: bool = False
    time_zone: str | None = None
    is_polars: bool = False

    def convert_periods(self, periods: Ints) -> NDArray:
        return periods.view("datetime64[ns]") if self.has_timestamps else periods

    def make_frame(self, columns: dict[str, Any]) -> Any:
        if not self.is_polars:
            return pd.DataFrame(columns)
        import polars

        return polars.DataFrame(columns)

    def make_index(self, periods: Ints) -> TimeIndex:
        """Return `periods` in the type that mlforecast passes to a date feature."""
        column = self.make_frame({"ds": self.convert_periods(periods)})["ds"]
        return column if self.is_polars else pd.Index(column)

    def adapt_feature(self, feature: DateFeature) -> DateFeature:
        """Make a callable date feature receive timezone-aware timestamps if the input had a time zone."""
        if self.time_zone is None or not callable(feature):
            return feature

        @wraps(feature)
        def compute_feature(timestamps: TimeIndex) -> Any:
            is_first_occurrence = np.ones(len(timestamps), bool)
            localized = pd.DatetimeIndex(timestamps.to_numpy()).tz_localize(
                self.time_zone, ambiguous=is_first_occurrence, nonexistent="shift_forward"
            )
            return feature(
                self.make_frame({"ds": pd.Series(localized)})["ds"] if self.is_polars else localized
            )

        return compute_feature

    def supports_features(self, features: Sequence[DateFeature], periods: Ints) -> bool:
        """Return whether all date features can be evaluated on `periods` in this format."""
        try:
            timestamps = self.make_index(periods)
            for feature in map(self.adapt_feature, features):
                if callable(feature):
                    feature(timestamps)
                elif self.is_polars or feature not in ("week", "weekofyear"):
                    getattr(timestamps.dt if self.is_polars else timestamps, feature)
        except Exception:
            return False
        return True


def get_local_periods(series: Series) -> Ints:
    """Return `series.ds`, converted to naive local time if the series have a time zone.

    `Series` has one value per local period, so naive local time stays regular across daylight saving time.
    """
    if series.time_zone is None:
        return series.ds
    # A period that daylight saving time skips is imputed. If it starts k seconds before the end of the
    # skipped hour, its `ds` is k nanoseconds before the transition.
    remainders = -series.ds % _SECOND
    is_skipped = np.isnan(series.observed) & (remainders <= _MAX_SKIPPED_SECONDS)
    skipped_seconds = np.where(is_skipped, remainders, 0)
    timestamps = pd.DatetimeIndex(series.ds + skipped_seconds, tz="UTC").tz_convert(series.time_zone)
    return timestamps.tz_localize(None).asi8 - skipped_seconds * _SECOND


def infer_time_format(series: Series, freq: Any, date_features: Sequence[DateFeature]) -> TimeFormat:
    """Choose pandas or polars from `freq` and `date_features`, and check `freq` against `series`."""
    time_format = TimeFormat(freq, series.has_dates, series.time_zone)
    periods = get_local_periods(series)
    if series.has_dates and isinstance(freq, str) and (match := _POLARS_OFFSET.fullmatch(freq)):
        # An offset such as "1h" is valid in both libraries, so the date features decide.
        polars_format, sample = replace(time_format, is_polars=True), periods[:2]
        prefers_polars = match[1] in _POLARS_ONLY_UNITS or not time_format.supports_features(
            date_features, sample
        )
        if prefers_polars and polars_format.supports_features(date_features, sample):
            time_format = polars_format

    rows = np.flatnonzero(np.diff(compute_segment_indices(series.offsets)) == 0)
    next_periods = offset_times(time_format.make_index(periods[rows]), freq, 1).to_numpy()
    is_regular = next_periods == time_format.convert_periods(periods[rows + 1])
    if is_regular.sum() < _MIN_REGULAR_STEP_FRACTION * len(rows):
        raise ValueError(f"freq={freq!r} of the MLForecast object does not match the periods of the series")
    return time_format
