"""Parse quantile levels from the cells of a long table."""

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints
from forecomb.tables.columns import names
from forecomb.tables.columns.labels import read_labels
from forecomb.tables.plan import POINT_LEVEL

SUPPORT_BOUND_LEVEL = 1.0
"""Stands for the levels 0 and 1, a minimum and a maximum, which no score can evaluate."""


def convert_to_probabilities(numbers: Floats, *, is_percentage: bool) -> Floats:
    """Divide `numbers` by 100 if `is_percentage`, if any exceeds 1, or if all equal 1."""
    is_percentage = is_percentage or np.fmax.reduce(numbers) > 1 or bool((numbers == 1).all())
    # Rounding removes the error of levels that were stored as float32.
    return (numbers / 100 if is_percentage else numbers).round(6)


def parse_levels(column: pd.Series) -> tuple[Floats, Ints]:
    """Return the level of each distinct cell of `column`, and each row's index into those levels.

    An empty cell or a word such as 'mean' gives `POINT_LEVEL`, 0 and 1 give `SUPPORT_BOUND_LEVEL`, and an
    invalid cell gives NaN.
    """
    texts, codes = read_labels(column)
    words = pd.Series(texts).str.lower()
    digits = words.str.replace("^[qp][-_]?|%$", "", regex=True)
    numbers = pd.to_numeric(digits, errors="coerce").to_numpy(float)
    levels = convert_to_probabilities(numbers, is_percentage=any(text.endswith("%") for text in texts))
    levels = np.where(
        levels == 0, SUPPORT_BOUND_LEVEL, np.where((levels > 0) & (levels <= 1), levels, np.nan)
    )
    return np.where(words.isin(["", "na", *names.POINT]), POINT_LEVEL, levels), codes
