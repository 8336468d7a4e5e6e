"""Conversion of features and a target, from arrays or data frames, to numeric columns."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Floats
from forecomb.errors import InputError

MAX_FEATURES = 1_000_000
MAX_CATEGORIES = 200
# Results of `pandas.api.types.infer_dtype`.
_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_CATEGORICAL_TYPES = ("string", "bytes", "categorical")


class EncodedColumns(NamedTuple):
    values: Floats
    """Shape (n_columns, n_rows). A missing number is NaN. Categories, including missing, are codes from 0."""
    is_categorical: Bools
    """Shape (n_columns,)."""

    @property
    def is_varying(self) -> Bools:
        """Whether each column has at least 2 distinct values other than NaN."""
        return np.fmax.reduce(self.values, axis=1) > np.fmin.reduce(self.values, axis=1)

    def take(self, indices: np.ndarray | slice) -> EncodedColumns:
        return EncodedColumns(self.values[indices], self.is_categorical[indices])


def encode_dataset(X: Any, y: Any) -> tuple[EncodedColumns, EncodedColumns, pd.Index | None]:
    """Return the features and the target in the rows where `y` is present, and any column names of `X`."""
    features = _convert_to_frame(X, "X")
    target = _convert_to_frame(y, "y", is_single_column=True)
    if len(target) != len(features):
        raise InputError(f"X has {len(features):,} rows, but y has {len(target):,}.")
    if not 1 <= features.shape[1] <= MAX_FEATURES:
        raise InputError(f"X must have from 1 to {MAX_FEATURES:,} features, not {features.shape[1]:,}.")
    has_target = target.notna().to_numpy()[:, 0]
    if not has_target.all():
        features, target = features[has_target], target[has_target]
    if len(target) < 2 or (target.to_numpy() == target.iat[0, 0]).all():
        raise InputError("The target y must have at least 2 distinct values.")
    feature_names = features.columns if hasattr(X, "columns") else None
    return _encode_frame(features, "Feature {!r}"), _encode_frame(target, "The target"), feature_names


def _convert_to_frame(table: Any, name: str, *, is_single_column: bool = False) -> pd.DataFrame:
    if hasattr(table, "to_pandas"):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame | pd.Series | pd.Categorical | np.ndarray):
        try:
            table = np.array(table, dtype=object)
        except ValueError as error:
            raise InputError(f"{name} must be a table: {error}.") from error
    if is_single_column:
        is_valid, expected = table.ndim > 0 and table.shape[1:] in ((), (1,)), "one column"
    else:
        is_valid, expected = table.ndim == 2, "a table of shape (n_rows, n_features)"
    if not is_valid:
        raise InputError(f"{name} must be {expected}, not {type(table).__name__} of shape {table.shape}.")
    return pd.DataFrame(table, copy=False).infer_objects()


def _encode_frame(frame: pd.DataFrame, label_template: str) -> EncodedColumns:
    """Encode every column of `frame`. `label_template` formats a column name for error messages."""
    is_numeric = np.array([dtype.kind in "biuf" for dtype in frame.dtypes])
    is_categorical = np.zeros(len(is_numeric), bool)
    values = np.empty(frame.shape[::-1])
    numeric_frame = frame if is_numeric.all() else frame.iloc[:, is_numeric]
    values[is_numeric] = numeric_frame.to_numpy(np.float64, na_value=np.nan).T
    for index in np.flatnonzero(~is_numeric):
        label = label_template.format(frame.columns[index])
        values[index], is_categorical[index] = _encode_column(frame.iloc[:, index], label)
    if (has_infinity := np.isinf(values).any(axis=1)).any():
        label = label_template.format(frame.columns[has_infinity.argmax()])
        raise InputError(f"{label} has infinite values. Use NaN for missing values.")
    return EncodedColumns(values, is_categorical)


def _encode_column(column: pd.Series, label: str) -> tuple[Floats, bool]:
    """Convert a `column` of non-numeric dtype to floats, and return whether they are category codes."""
    inferred_type = pd.api.types.infer_dtype(column)
    if inferred_type in ("date", "datetime"):
        column = pd.to_datetime(column, utc=True)
    if column.dtype.kind in "mM":
        return (column - column.min()).dt.total_seconds().to_numpy(), False
    if inferred_type in _NUMERIC_TYPES:
        return column.to_numpy(np.float64, na_value=np.nan), False
    if inferred_type not in _CATEGORICAL_TYPES:
        raise InputError(f"{label} must contain numbers, dates or text, not {inferred_type} values.")
    codes, categories = pd.factorize(column, use_na_sentinel=False)
    if len(categories) > min(MAX_CATEGORIES, max(len(column) // 2, 2)):
        raise InputError(
            f"{label} is text with {len(categories):,} distinct values in {len(column):,} rows. "
            f"The limit is {MAX_CATEGORIES} categories, and half the row count. Drop it or encode it."
        )
    return codes.astype(np.float64), True
