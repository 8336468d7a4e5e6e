"""Parse columns of horizons."""

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.labels import read_labels
from forecomb.tables.columns.numbers import RowFormatter
from forecomb.tables.options import MAX_STEP
from forecomb.tables.time.encoding import TimeEncoding
from forecomb.tables.time.frequency import Frequency
from forecomb.tables.time.spacing import parse_frequency


def extract_horizons(column: pd.Series) -> Floats:
    """Return the integer in each cell, such as 2, 'h2' or '2 weeks', or a duration's nanoseconds, or NaN."""
    if column.dtype.kind == "m":
        return (column / pd.Timedelta(1, "ns")).to_numpy(float, na_value=np.nan)
    texts, codes = read_labels(column)
    return pd.Series(texts).str.extract(r"^(?:\D*[^\d-])?(-?\d{1,9})\D*$")[0].to_numpy(float)[codes]


def parse_horizons(column: pd.Series, format_row: RowFormatter) -> Ints:
    """Return `extract_horizons(column)` as integers. A missing or excessive horizon is an error."""
    horizons = extract_horizons(column)
    is_valid = np.abs(horizons) <= (np.inf if column.dtype.kind == "m" else MAX_STEP)
    if not is_valid.all():
        raise InputError(
            f"Column {column.name!r} has no horizon for {format_row(int(is_valid.argmin()))}. "
            f"Expected a whole number of at most {MAX_STEP:,} periods."
        )
    return horizons.astype(np.int64)


def get_horizon_unit(column_name: str | None, clock: TimeEncoding) -> Frequency | None:
    """Return the time unit in a name such as 'lead_hours', or None if the horizon counts periods."""
    words = [word.removesuffix("s") for word in names.split_words(str(column_name))]
    unit = next((names.UNITS[word] for word in words if word in names.UNITS), None)
    return parse_frequency(unit, clock) if unit and clock.has_dates else None
