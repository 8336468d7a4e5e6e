"""Classify a single column by its dtype and values."""

import numpy as np
import pandas as pd

from forecomb.tables.columns import names
from forecomb.tables.columns.numbers import convert_to_texts, get_numeric_fraction, has_fractions, is_numeric
from forecomb.tables.plan import UnusedReason
from forecomb.tables.time.periods import is_date_column

# A text column counts as numeric if at least this fraction of its distinct cells are numbers.
_MIN_NUMERIC_FRACTION = 0.5
_SAMPLE_SIZE = 2000


def get_non_numeric_reason(column: pd.Series) -> UnusedReason | None:
    """Return why `column` is not numeric, or None if it is. A minority of text cells is tolerated."""
    if is_numeric(column):
        return UnusedReason.EMPTY if pd.isna(column.array[0]) and column.isna().all() else None
    if is_date_column(column):
        return UnusedReason.DATES
    if column.dtype.kind not in "OU":
        return UnusedReason.BOOLEANS if column.dtype.kind == "b" else UnusedReason.OTHER_DTYPE
    numeric_fraction = get_numeric_fraction(convert_to_texts(column.iloc[:_SAMPLE_SIZE]))
    if np.isnan(numeric_fraction):
        numeric_fraction = get_numeric_fraction(convert_to_texts(column.dropna()))
    if np.isnan(numeric_fraction):
        return UnusedReason.EMPTY
    return UnusedReason.TEXT if numeric_fraction < _MIN_NUMERIC_FRACTION else None


def is_text_column(column: pd.Series) -> bool:
    return get_non_numeric_reason(column) is UnusedReason.TEXT


def is_auxiliary_column(name: str, column: pd.Series) -> bool:
    """Return whether `column` numbers or annotates rows. A one-letter name with fractions is a model."""
    return names.is_auxiliary(name) and not (len(name) == 1 and has_fractions(column))
