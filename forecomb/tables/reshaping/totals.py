"""Drop the totals and footnotes that spreadsheets add for human readers."""

import re

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Floats
from forecomb.errors import InputError
from forecomb.tables.columns.names import format_names
from forecomb.tables.columns.numbers import convert_to_texts, is_numeric
from forecomb.tables.columns.rows import encode_rows
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import DiagnosticCallback
from forecomb.tables.time.labels import LABEL_FIELD_PATTERN, TOTAL_LABEL_PATTERN, YEAR_PATTERN
from forecomb.tables.time.periods import has_periods

# Heuristic thresholds.
# Subtotals occur in small tables, so only this many trailing rows are searched.
_SEARCHED_ROW_COUNT = 20_000
# The maximum number of rows without a period whose labels are inspected.
_MAX_CANDIDATE_COUNT = 1000
# The relative tolerance for a row that is labelled as a total.
_LABELLED_TOTAL_RTOL = 0.003
# The tolerance for each period of such a row, relative to its largest value.
_PERIOD_TOTAL_RTOL = 0.05
# The relative tolerance for a last row without such a label.
_UNLABELLED_TOTAL_RTOL = 0.001


def drop_footnotes(table: InputTable) -> InputTable:
    """Drop the trailing rows that have only a long text in the first column, such as 'Source: ONS'."""
    first_column, *other_columns = table.columns.values()
    row_count = table.n_rows
    while other_columns and row_count > 1:
        row = row_count - 1
        text = str(first_column.iloc[row])
        is_prose = (
            re.search(r"[^\W\d]{2}", LABEL_FIELD_PATTERN.sub("", text))
            and len(text) > len(str(first_column.iloc[0])) + 3
        )
        if not is_prose or any(column.iloc[row : row + 1].count() for column in other_columns):
            break
        table.diagnostics.warn(f"Left out as a footnote: {text[:60]!r}")
        row_count = row
    return table if row_count == table.n_rows else table.take_rows(np.arange(row_count))


def drop_total_rows(table: InputTable, time_cols: list[str]) -> InputTable:
    """Drop each row without a period that is labelled as a total, or is the last and sums the others."""
    text_columns = [column for column in table.columns.values() if column.dtype.kind == "O"]
    numeric_columns = [
        column for name, column in table.columns.items() if is_numeric(column) and name not in time_cols
    ]
    last_row, lacks_period = table.n_rows - 1, np.zeros(table.n_rows, bool)
    lacks_period[last_row] = bool(text_columns) and not time_cols
    for column in table.get_columns(time_cols):
        lacks_period[-_SEARCHED_ROW_COUNT:] |= _is_blank_or_total(column.iloc[-_SEARCHED_ROW_COUNT:])
        lacks_period[last_row] |= not has_periods(column.iloc[-1:], str(column.name))
    match_label = TOTAL_LABEL_PATTERN.search if time_cols else TOTAL_LABEL_PATTERN.fullmatch
    candidates = np.flatnonzero(lacks_period)[-_MAX_CANDIDATE_COUNT:]
    total_rows = {
        row for row in candidates if any(match_label(str(column.iloc[row])) for column in text_columns)
    }
    if lacks_period[last_row] and (
        summed := [column for column in numeric_columns if pd.notna(column.iloc[-1])]
    ):
        values = np.column_stack([column.to_numpy(float, na_value=np.nan) for column in summed])
        if _is_sum_of_rows(values[-1], values[:-1]):
            total_rows.add(last_row)
    if text_columns and numeric_columns and not time_cols:
        _raise_if_outline_form(text_columns[0])
    if not 0 < len(total_rows) < table.n_rows:
        return table
    table.diagnostics.warn(f"Left out as totals: {', '.join(map(table.format_row, sorted(total_rows)[:12]))}")
    return table.drop_rows(np.array(list(total_rows)))


def _is_blank_or_total(periods: pd.Series) -> Bools:
    if periods.dtype.kind != "O":
        return periods.isna().to_numpy()
    codes, first_rows = encode_rows([periods])
    texts = convert_to_texts(periods.iloc[first_rows]).to_pylist()
    return np.array([not text or bool(TOTAL_LABEL_PATTERN.search(text)) for text in texts])[codes]


def _raise_if_outline_form(labels: pd.Series) -> None:
    """Raise `InputError` for a pivot table in outline form, where a year's total precedes its months."""
    heading, *following = map(str, labels.iloc[:4])
    if YEAR_PATTERN.fullmatch(heading) and following and not any(map(str.isdecimal, following)):
        raise InputError(
            f"Column {labels.name!r} has the year {heading} as a heading above {following[0]!r}. "
            "Move the years to a separate column, as in a pivot table's tabular form."
        )


def find_total_series(labels: list[str], values: Floats, warn: DiagnosticCallback) -> Bools:
    """Return a mask of the totals among the series `values` (n_series, n_periods).

    A total is labelled as one and sums adjacent series, or is the last series and sums all others.
    """
    is_total = np.array([bool(TOTAL_LABEL_PATTERN.search(label)) for label in labels])
    finite_values = np.nan_to_num(values, posinf=0, neginf=0)
    components = finite_values[~is_total]
    component_counts = np.cumsum(~is_total)
    cumulative_sums = np.append(0, np.cumsum(components.sum(axis=1)))
    for row in np.flatnonzero(is_total):
        # Matching sums over all periods select the few ranges of neighbors to compare period by period.
        index, total = component_counts[row], finite_values[row]
        adjacent_sums = np.abs(cumulative_sums - cumulative_sums[index])
        bounds = np.flatnonzero(np.isclose(adjacent_sums, abs(total.sum()), rtol=_LABELLED_TOTAL_RTOL))
        is_total[row] = any(
            _is_rounded_sum(total, components[min(index, bound) : max(index, bound)]) for bound in bounds
        )
    is_total[-1] |= _is_sum_of_rows(np.nan_to_num(values[-1]), values[:-1][~is_total[:-1]])
    if is_total.any():
        warn(f"Left out as totals: {format_names(list(np.array(labels, object)[is_total]))}")
    return is_total


def _is_rounded_sum(total: Floats, components: Floats) -> bool:
    """Return whether `total` is the sum of the rows of `components` in every period, up to their rounding."""
    if len(components) == 1:
        return np.allclose(components[0], total, rtol=1e-9, atol=0)
    tolerance = _PERIOD_TOTAL_RTOL * np.abs(total).max()
    return np.allclose(components.sum(axis=0), total, rtol=0, atol=tolerance)


def _is_sum_of_rows(total: Floats, values: Floats) -> bool:
    """Return whether `total` is the sum of the rows of `values`, and of too many for a coincidence."""
    min_row_count = 4 if len(total) == 1 else 3
    if np.count_nonzero(np.nansum(values, axis=1)) < min_row_count:
        return False
    return np.allclose(np.nansum(values, axis=0), total, rtol=_UNLABELLED_TOTAL_RTOL)
