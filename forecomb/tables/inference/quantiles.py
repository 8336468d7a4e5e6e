"""Recognize quantiles by their standard names, and by common spellings that no library defines."""

import re
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pandas as pd

from forecomb.data.panel import get_interval_levels
from forecomb.tables.columns import names
from forecomb.tables.columns.levels import SUPPORT_BOUND_LEVEL, convert_to_probabilities, parse_levels
from forecomb.tables.columns.numbers import is_numeric
from forecomb.tables.columns.rows import factorize
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions
from forecomb.tables.plan import POINT_LEVEL

type ColumnsByLevel = dict[float, str]

# The width in percent of bounds such as yhat_lower, which is Prophet's default.
_DEFAULT_INTERVAL_WIDTH = 80
# Columns such as P10 and P90 are forecasters if adjacent ones cross in more than this fraction of rows.
_MAX_CROSSING_FRACTION = 0.25
_SAMPLE_SIZE = 2000

_MODEL = r"(?:(?P<model>.+?)[-_ .]+)?"
_NUMBER = r"(?P<number>\d{1,2}(?:\.\d+)?|\.\d+)"
# ETS-lo-80, Hi 95, yhat_lower. Without a number, "low" and "high" may be scenarios.
_BOUND = re.compile(
    rf"{_MODEL}(?P<side>lower|upper|(?:low?|hi|high)(?=.?\d))(?:.bound|.ci)?[-_ .]?{_NUMBER}?%?", re.I
)
# ETS-q-10, p90, q0.1, 0.1, 10%
_QUANTILE = re.compile(
    rf"{_MODEL}(?:(?:quantile|ql|q|p)[-_ ]?|^(?=0?\.\d)|(?<!\d\.)(?=.*%)){_NUMBER}%?", re.I
)
# The number in Nixtla's suffixes, or before a percent sign, is a percentage even if it is below 1.
_PERCENTAGE = re.compile(r"-(q|lo|hi)-[\d.]+$|%$")


def is_interval_bound(name: str) -> bool:
    return _BOUND.fullmatch(name) is not None


def group_quantile_columns(
    table: InputTable, candidates: list[str], options: TableOptions, *, check_order: bool
) -> dict[str, ColumnsByLevel]:
    """Group the quantile columns among `candidates` by model name, which may be '', and by level.

    With `check_order`, an ambiguous name such as P10 counts only if the values increase with the level.
    """
    groups: dict[str, ColumnsByLevel] = defaultdict(dict)
    numbered: dict[str, dict[float, str]] = defaultdict(dict)
    for name in candidates:
        if match := _BOUND.fullmatch(name):
            width = float(match["number"] or 0)
            if width < 1 and not _PERCENTAGE.search(name):
                width *= 100
            low, high = get_interval_levels(width or options.interval_width or _DEFAULT_INTERVAL_WIDTH)
            groups[match["model"] or ""][low if match["side"].lower().startswith("l") else high] = name
        elif (match := _QUANTILE.fullmatch(name)) and float(match["number"]):
            numbered[match["model"] or ""][float(match["number"])] = name
    for model, columns_by_number in numbered.items():
        column_names = columns_by_number.values()
        is_percentage = all(map(_PERCENTAGE.search, column_names))
        levels = convert_to_probabilities(np.array(list(columns_by_number)), is_percentage=is_percentage)
        columns = dict(zip(levels.tolist(), column_names, strict=True))
        if not check_order or all("-q-" in name for name in column_names) or are_ordered(table, columns):
            groups[model] |= columns
    return groups


def are_ordered(
    table: InputTable, columns: ColumnsByLevel, max_crossing_fraction: float = _MAX_CROSSING_FRACTION
) -> bool:
    """Return whether the levels span the median and the values mostly increase with the level."""
    samples = [table.columns[columns[level]].iloc[:_SAMPLE_SIZE] for level in sorted(columns)]
    if len(samples) < 2 or not min(columns) <= 0.5 <= max(columns) or not all(map(is_numeric, samples)):
        return False
    crossing_fractions = [(low > high).sum() / len(low) for low, high in pairwise(samples)]
    return bool(np.mean(crossing_fractions) <= max_crossing_fraction)


def is_level_column(column: pd.Series) -> bool:
    """Return whether `column` repeats a few levels, which must span the median if its name is ambiguous."""
    distinct = pd.Series(factorize(column)[1], dtype=object)
    if not 0 < 2 * len(distinct) <= len(column):
        return False
    levels = parse_levels(distinct)[0]
    levels = levels[levels != SUPPORT_BOUND_LEVEL]
    lowest, highest = levels[levels != POINT_LEVEL].min(initial=1), levels.max(initial=0)
    return bool(
        lowest <= 0.5 <= highest
        or (highest > 0 and names.normalize_column_name(str(column.name)) in names.LEVEL)
    )
