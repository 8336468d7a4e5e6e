"""The M4 competition's submission format: one row per series, with the columns `id` and `F1` to `F48`."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.numbers import convert_to_numbers, convert_to_texts, is_numeric
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions

MAX_HORIZON = 48
_STEP_COLUMNS = [f"F{step}" for step in range(1, MAX_HORIZON + 1)]


def pivot_to_submission(forecasts: pd.DataFrame) -> pd.DataFrame:
    """Pivot the last column of `forecasts`, whose rows are in step order per `unique_id`, to a submission.

    The result is indexed by `id`. It is NaN beyond a series' horizon and where a forecast is missing.
    """
    series_index, ids = pd.factorize(forecasts["unique_id"])
    steps = forecasts.groupby(series_index).cumcount() + 1
    if steps.max() > MAX_HORIZON:
        raise InputError(
            f"A submission has at most {MAX_HORIZON} steps, but these forecasts have {steps.max()}."
        )
    values = np.full((len(ids), MAX_HORIZON), np.nan)
    values[series_index, steps - 1] = forecasts.iloc[:, -1]
    return pd.DataFrame(values, pd.Index(ids, name="id"), _STEP_COLUMNS)


def read_submission(path: Path, options: TableOptions = TableOptions()) -> pd.DataFrame:  # noqa: B008
    """Read a CSV, Excel or Parquet submission. The columns may also be V1, V2, …, as in M4's test files."""
    table = InputTable(path, options)
    step_columns = _find_step_columns(table, path)
    ids = _read_ids(table, step_columns, path)
    values = np.full((len(ids), MAX_HORIZON), np.nan)
    for step_index, name in enumerate(step_columns):
        values[:, step_index] = convert_to_numbers(
            table.columns[name], options.decimal, lambda row: f"{ids[row]} in {path}"
        )
    if (is_infinite := np.isinf(values).any(axis=1)).any():
        raise InputError(f"{path} has an infinite forecast for {ids[is_infinite][0]!r}.")
    return pd.DataFrame(values, ids.rename("id"), _STEP_COLUMNS)


def _read_ids(table: InputTable, step_columns: list[str], path: Path) -> pd.Index:
    """Return the uppercase ids, from the column with an id name or else the first non-numeric column."""
    text_columns = [
        name for name, column in table.columns.items() if name not in step_columns and not is_numeric(column)
    ]
    candidates = table.find_by_aliases(names.ID) or text_columns
    if not candidates:
        raise InputError(f"{path} has no column of series ids, such as Y1.")
    ids = pd.Index(convert_to_texts(table.columns[candidates[0]]).fill_null("").to_numpy()).str.upper()
    if (is_empty := ids == "").any():
        raise InputError(f"{path} has no series id in {table.format_row(int(is_empty.argmax()))}.")
    if ids.has_duplicates:
        raise InputError(f"{path} lists the series {ids[ids.duplicated()][0]!r} more than once.")
    return ids


def _find_step_columns(table: InputTable, path: Path) -> list[str]:
    """Return the names of the columns F1, F2, … or else V2, V3, …, in step order."""
    for prefix, first_number in (("f", 1), ("v", 2)):
        numbered_columns = []
        for name in table.columns:
            match = re.fullmatch(rf"{prefix}_?(\d{{1,9}})", names.normalize_column_name(name))
            if match and int(match[1]) >= first_number:
                numbered_columns.append((int(match[1]), name))
        if not numbered_columns:
            continue
        numbers, column_names = zip(*sorted(numbered_columns), strict=True)
        if numbers != tuple(range(first_number, first_number + len(numbers))) or len(numbers) > MAX_HORIZON:
            raise InputError(
                f"The columns of {path} must be numbered from {prefix.upper()}{first_number}, without gaps "
                f"or duplicates, for at most {MAX_HORIZON} steps."
            )
        return list(column_names)
    raise InputError(
        f"{path} is not in M4's submission format, whose columns are id, F1, F2, …, F{MAX_HORIZON}."
    )
