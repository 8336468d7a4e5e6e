"""Parse a table that has a row for each category of a forecast, and actuals that are categories."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints
from forecomb.data.forecast_types import CategoricalForecasts
from forecomb.errors import InputError
from forecomb.tables.columns.labels import read_labels
from forecomb.tables.columns.names import format_names
from forecomb.tables.columns.rows import encode_rows, number_within_groups
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import format_option
from forecomb.tables.parsing.duplicates import make_duplicate_error
from forecomb.tables.parsing.forecasts import parse_table
from forecomb.tables.parsing.limits import check_cell_count
from forecomb.tables.parsing.values import ActualsLookup, ParsedTable
from forecomb.tables.plan import POINT_LEVEL, ReadPlan

MAX_CATEGORIES = 1_000
# The probabilities of a forecast may have been rounded, so their sum may differ from 1 by this much.
SUM_TOLERANCE = 0.025


def resolve_categories(table: InputTable, plan: ReadPlan) -> ReadPlan:
    """Return the plan of a history with its categories: the option's in order, or else the table's."""
    options = plan.options
    if options.category_col is None:
        if options.categories is not None:
            raise InputError(f"{format_option('categories')} requires {format_option('category_col')}.")
        return plan
    if options.categories is None:
        texts, codes = table.encode_labels(options.category_col)
        # Of the spellings that differ only in letter case, the first in the table is kept.
        spellings = {text.casefold(): text for text in texts[pd.unique(codes)[::-1]]}
        labels = tuple(text for text in texts if text and spellings.get(text.casefold()) == text)
    else:
        texts, codes = read_labels(pd.Series(options.categories, dtype=object, name="categories"))
        labels = tuple(texts[codes])
    if not 2 <= len(labels) <= MAX_CATEGORIES or len({*labels} - {""}) < len(labels):
        raise InputError(
            f"There must be 2 to {MAX_CATEGORIES:,} distinct, non-empty categories, "
            f"not {format_names(labels)}."
        )
    forecast_type = CategoricalForecasts(labels, is_ordered=options.categories is not None)
    return replace(plan.with_options(categories=labels), forecast_type=forecast_type)


def encode_categories(table: InputTable, name: str, plan: ReadPlan, *, allow_missing: bool) -> Ints:
    """Return each row's index into the categories of `plan`, or -1 where column `name` is empty."""
    categories = [str(label) for label in plan.options.categories or ()]
    texts, codes = table.encode_labels(name)
    # Letter case matters only among categories that differ in nothing else.
    counts = Counter(label.casefold() for label in categories)
    index_by_key = {
        label.casefold() if counts[label.casefold()] == 1 else label: index
        for index, label in enumerate(categories)
    }
    indices = np.array([index_by_key.get(text, index_by_key.get(text.casefold(), -1)) for text in texts], int)
    if (is_unknown := (indices < 0) & ~((texts == "") & allow_missing)).any():
        row = int(is_unknown[codes].argmax())
        raise InputError(
            f"Column {name!r} has {texts[codes[row]]!r:.60} in {table.format_row(row)}, which is none of the "
            f"categories {format_names(categories)}. {format_option('categories')} must list all of them."
        )
    return indices[codes]


def replace_with_indices(table: InputTable, name: str, indices: Ints) -> InputTable:
    """Return `table` with `indices` as column `name`, and NaN for those that are negative."""
    column = pd.Series(np.where(indices < 0, np.nan, indices), name=table.columns[name].name)
    return table.with_columns({**table.columns, name: column})


def parse_category_table(
    table: InputTable, plan: ReadPlan, lookup: ActualsLookup | None
) -> tuple[InputTable, ParsedTable]:
    """Return the first row of each forecast, and those rows parsed.

    The values are the expected index, then each category's probability, which is 0 if a forecast omits it.
    """
    options, value_columns = plan.options, plan.model_columns.columns
    category_count = len(options.categories or ())
    if any(level != POINT_LEVEL for level, _ in value_columns):
        raise InputError(f"A table with {format_option('category_col')} cannot have quantiles.")
    if options.category_col is not None:
        category_index = encode_categories(table, options.category_col, plan, allow_missing=False)
        forecast_index, first_rows = _encode_forecasts(table, plan, category_index)
    elif value_columns:
        raise InputError(f"This table needs the history's {format_option('category_col')}.")
    else:
        category_index, forecast_index = np.zeros(table.n_rows, np.int64), np.arange(table.n_rows)
        first_rows = forecast_index
    check_cell_count(category_count, len(value_columns), len(first_rows), table.n_rows * len(value_columns))
    cells = category_index * len(first_rows) + forecast_index
    if np.bincount(cells).max() > 1:
        rows = np.flatnonzero(cells == cells[pd.Index(cells).duplicated().argmax()])[:2]
        raise make_duplicate_error(table, plan, rows, f"for one category, in {table.format_row(rows[1])}")

    # Each value is replaced by the index of its forecast, which parsing moves to the forecast's cell.
    forecast_table, blocks = table.take_rows(first_rows), [np.full((category_count, 1), np.nan)]
    for position, name in enumerate(value_columns.values()):
        block = np.full((category_count, len(first_rows)), np.nan)
        block.ravel()[cells] = table.read_numbers(name, options)
        blocks.append(block)
        indices = 1 + position * len(first_rows) + np.arange(len(first_rows))
        is_present = ~np.isnan(block).all(axis=0)
        forecast_table = replace_with_indices(forecast_table, name, np.where(is_present, indices, -1))
    if options.target_col is not None and lookup is None:
        actuals = _parse_observed_categories(table, plan, forecast_index, len(first_rows))
        forecast_table = replace_with_indices(forecast_table, options.target_col, actuals)
    parsed = parse_table(forecast_table, plan.with_options(category_col=None), lookup)
    source_indices = np.nan_to_num(parsed.values[0]).astype(np.int64)
    probabilities = np.concatenate(blocks, axis=1).take(source_indices, axis=1)
    probabilities = _normalize_forecasts(probabilities, source_indices > 0, parsed, plan)
    expected_indices = np.einsum("k,kmr->mr", np.arange(float(category_count)), probabilities)
    return forecast_table, parsed._replace(values=np.concatenate([expected_indices[None], probabilities]))


def _encode_forecasts(table: InputTable, plan: ReadPlan, category_index: Ints) -> tuple[Ints, Ints]:
    """Return the index of each row's forecast, and the first row of each forecast."""
    options = plan.options
    keys = table.get_columns(options.key_cols + options.get_column_names("model_col"))
    if options.time_col is None or is_text_column(table.columns[options.time_col]):
        # Repeats are numbered where there is no period, or where a label may recur a year later.
        keys.append(pd.Series(number_within_groups(encode_rows([*keys, pd.Series(category_index)]).codes)))
    return encode_rows(keys)


def _parse_observed_categories(
    table: InputTable, plan: ReadPlan, forecast_index: Ints, forecast_count: int
) -> Ints:
    """Return each forecast's observed category, or -1. One of its rows suffices to name it."""
    name = str(plan.options.target_col)
    indices = encode_categories(table, name, plan, allow_missing=True)
    rows, observed = np.flatnonzero(indices >= 0), np.full(forecast_count, -1)
    observed[forecast_index[rows]] = indices[rows]
    if (has_conflict := observed[forecast_index[rows]] != indices[rows]).any():
        raise InputError(
            f"Column {name!r} must name the observed category, which is the same in all rows of a forecast, "
            f"but differs in {table.format_row(rows[has_conflict.argmax()])}."
        )
    return observed


def _normalize_forecasts(
    probabilities: Floats, is_present: np.ndarray, parsed: ParsedTable, plan: ReadPlan
) -> Floats:
    """Validate `probabilities`, and remove the rounding error from their sums."""
    probabilities[np.isnan(probabilities)] = 0
    sums, minima = probabilities.sum(axis=0), probabilities.min(axis=0)
    is_invalid = is_present & ((minima < 0) | ~(np.abs(sums - 1) <= SUM_TOLERANCE))
    if is_invalid.any():
        model, row = np.argwhere(is_invalid)[0]
        problem = (
            f"include {minima[model, row]:g}" if minima[model, row] < 0 else f"sum to {sums[model, row]:g}"
        )
        raise InputError(
            f"The probabilities of {list(plan.model_columns.models)[model]!r} for "
            f"{parsed.keys.format_row(row)} {problem}. They must be non-negative, "
            f"and sum to 1 within {SUM_TOLERANCE:g}."
        )
    return probabilities / np.where(is_present, sums, np.nan)
