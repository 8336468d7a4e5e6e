"""The encoding of a table's time values as int64 periods, and their decoding to the original format."""

import datetime as dt
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from forecomb.arrays import Ints
from forecomb.errors import InputError

# Durations in nanoseconds.
SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

UNIX_EPOCH_SERIAL = 25_569
"""The spreadsheet serial number of 1970-01-01."""
ISO_WEEK_CYCLE = 52
"""The cycle length that marks labels as ISO weeks, whose periods are weeks since 1970."""


@dataclass(frozen=True)
class TimeEncoding:
    """Dates are encoded as nanoseconds since 1970, in UTC if they have a time zone; others as ordinals."""

    kind: Literal["rows", "integer", "label", "datetime", "date", "period", "digits", "serial"] = "integer"
    """`rows` means no time column, `digits` dates such as 20240131, and `serial` spreadsheet day numbers."""
    detail: str = ""
    """The resolution for `datetime`, the frequency for `period`, or the format for `digits` and `label`."""
    zone: str | None = None
    cycle: int = 0
    """The number of periods after which labels repeat: 4 for 'Q1 FY21', 1 for years, 0 if they never do."""

    @property
    def has_dates(self) -> bool:
        return self.kind not in ("rows", "integer", "label")

    @property
    def is_absolute(self) -> bool:
        """Whether a period is the same time in every series. If not, series are aligned at their ends."""
        has_year_field = "{y" in self.detail
        return self.has_dates or self.cycle == 1 or has_year_field

    def decode_periods(self, periods: ArrayLike) -> pd.Index:
        """Return `periods` in the original format. Round down within a period, as for a cutoff `ds - 1`."""
        periods = np.asarray(periods, np.int64)
        if self.kind in ("rows", "integer"):
            return pd.Index(periods)
        if self.kind == "serial":
            return pd.Index(periods // DAY + UNIX_EPOCH_SERIAL)
        timestamps = pd.DatetimeIndex(periods.view("datetime64[ns]"))
        if self.kind == "datetime":
            timestamps = timestamps.as_unit(self.detail)
            return timestamps if self.zone is None else timestamps.tz_localize("UTC").tz_convert(self.zone)
        if self.kind == "period":
            return timestamps.to_period(pd.PeriodDtype(self.detail).freq)
        codes, distinct = pd.factorize(timestamps)
        if self.kind == "date":
            return pd.Index(distinct.date)[codes]
        if self.kind == "label":
            texts = pd.Index(map(self._format_label, distinct.asi8))
        else:
            texts = distinct.strftime(self.detail)
        return convert_to_integers_if_lossless(texts)[codes]

    def _format_label(self, period: int) -> str:
        """Fill the label template, whose field names are stored in saved combiners."""
        if self.cycle == ISO_WEEK_CYCLE and self.is_absolute:
            # NumPy's weeks start on Thursday, four days before the Monday that they contain.
            monday = np.datetime64(int(period), "W").item() + dt.timedelta(days=4)
            year, week, _ = monday.isocalendar()
            index_in_cycle = week - 1
        elif self.cycle:
            year, index_in_cycle = divmod(int(period), self.cycle)
        else:
            year, index_in_cycle = 0, int(period) - 1
        return self.detail.format(
            part=index_in_cycle + 1,
            month=dt.date(2001, index_in_cycle % 12 + 1, 1),
            weekday=dt.date(2001, 1, index_in_cycle % 7 + 1),  # 2001-01-01 is a Monday
            year=year,
            yy=year % 100,
            next=year + 1,
            nn=(year + 1) % 100,
        )

    def format_period(self, period: int) -> str:
        """Format one period for a message."""
        return str(self.decode_periods([period]).astype(str)[0])

    def to_local_time(self, periods: Ints) -> Ints:
        """Convert `periods` from UTC to naive local time."""
        if self.zone is None:
            return periods
        timestamps = pd.DatetimeIndex(periods.ravel(), tz="UTC").tz_convert(self.zone)
        return timestamps.tz_localize(None).asi8.reshape(periods.shape)

    def from_local_time(self, local_times: Ints) -> Ints:
        """Invert `to_local_time`. Take an ambiguous time's first occurrence; shift a skipped time forward."""
        if self.zone is None:
            return local_times
        timestamps = pd.DatetimeIndex(local_times.ravel()).tz_localize(
            self.zone, ambiguous=np.ones(local_times.size, bool), nonexistent="shift_forward"
        )
        return timestamps.asi8.reshape(local_times.shape)

    def describe(self) -> str:
        """Name the type of the time values for a message."""
        if self.has_dates:
            return "dates without a time zone" if self.zone is None else "dates with a time zone"
        if self.cycle > 1:
            return f"labels {'with' if self.is_absolute else 'without'} a year, in cycles of {self.cycle}"
        return "no time column" if self.kind == "rows" else "integer periods"

    def check_comparable(
        self, other: TimeEncoding, name: str = "One table", other_name: str = "the other"
    ) -> None:
        """Raise `InputError` unless the periods of two tables or columns can be compared."""
        if not self._is_comparable(other):
            raise InputError(
                f"{name} has {self.describe()}, but {other_name} has {other.describe()}, "
                "so they cannot be compared."
            )

    def _is_comparable(self, other: TimeEncoding) -> bool:
        if self.has_dates or other.has_dates:
            return self.has_dates == other.has_dates and (self.zone is None) == (other.zone is None)
        if self.cycle > 1 or other.cycle > 1:
            return self.cycle == other.cycle and self.is_absolute == other.is_absolute
        return (self.kind == "rows") == (other.kind == "rows")

    def check_same_year(self, periods: Ints, other_periods: Ints) -> None:
        """Raise `InputError` if labels without a year, such as 'Jan', match another table's ambiguously."""
        labels_repeat = not self.is_absolute and 0 < self.cycle <= max(periods.max(), other_periods.max())
        last_unambiguous = max(periods.max(), periods.min() + self.cycle - 1)
        if labels_repeat and (other_periods.min() > periods.min() or other_periods.max() > last_unambiguous):
            raise InputError(
                "The period labels have no year, so the two tables cannot be joined. Add the year."
            )


NAIVE_DATETIME = TimeEncoding("datetime", "ns")
"""The encoding of timestamps that are already in local time."""
YEARS_AS_DATES = TimeEncoding("digits", "%Y")
"""The encoding of years beside cutoffs that are dates. Each year is its 1 January."""


def convert_to_integers_if_lossless(texts: pd.Index) -> pd.Index:
    """Convert `texts` to int64 if all are non-negative integers without leading zeros."""
    return texts.astype(np.int64) if texts.str.fullmatch(r"0|[1-9]\d{0,17}").all() else texts
