"""The schema of a user's table, by which results get the user's ids, column names and frame type."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from forecomb.arrays import Floats, Ints
from forecomb.data.panel import Panel
from forecomb.errors import InputError
from forecomb.tables.columns.names import format_names
from forecomb.tables.options import TableOptions
from forecomb.tables.plan import ROLES, ReadPlan, UnusedReason
from forecomb.tables.time.encoding import TimeEncoding
from forecomb.tables.time.labels import split_period_column


@dataclass(frozen=True)
class TableSchema:
    """The metadata of a table. The readers return subclasses that add the data."""

    plan: ReadPlan
    time_encoding: TimeEncoding
    id_values: pd.Index
    """The user's ids, in the order of the series."""
    is_polars: bool
    description: str
    polars_dtypes: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """The dtypes of the polars columns whose type does not survive conversion to pandas."""

    @property
    def schema(self) -> TableSchema:
        """The metadata alone, without a subclass's data."""
        return TableSchema(**{entry.name: getattr(self, entry.name) for entry in fields(TableSchema)})

    @property
    def options(self) -> TableOptions:
        """The user's options, completed with the inferred values."""
        return self.plan.options

    @property
    def has_time(self) -> bool:
        """False if the row order is the time axis. Each series' `ds` then counts from 1."""
        return self.options.time_col is not None

    @property
    def has_cutoff(self) -> bool:
        return self.options.has_cutoff

    @property
    def has_actuals_by_step(self) -> bool:
        """Whether a period's actual may differ by cutoff, as a category of change does."""
        return self.has_cutoff and self.options.categories is not None

    def describe(self) -> str:
        """Return the role of each column, and what was excluded or imputed."""
        return self.description

    def format_row(self, panel: Panel, row: int) -> str:
        """Format the series and the period of `row` for a message."""
        return f"series {panel.ids[panel.owner[row]]!r} at {self.time_encoding.format_period(panel.ds[row])}"

    def get_id_columns(self, series_index: Ints) -> dict[Any, pd.Index]:
        """Return the ids of the series `series_index` by column label, or nothing if the table has no ids."""
        ids, id_cols = self.id_values[series_index], self.options.id_cols
        labels = id_cols if None in ids.names else ids.names[: len(id_cols)]
        return {label: ids.get_level_values(level) for level, label in enumerate(labels)}

    def build_frame(self, series_index: Ints, columns: dict[str, Any]) -> pd.DataFrame:
        """Return a pandas frame with the ids of the series `series_index`, followed by `columns`."""
        id_columns = self.get_id_columns(series_index)
        if not id_columns or id_columns.keys() & columns.keys():
            id_columns = {"unique_id": self.id_values[series_index].to_flat_index()}
        return pd.DataFrame({**id_columns, **columns})

    def build_weight_frame(
        self, series_index: Ints, models: tuple[str, ...], weights: Floats, **keys: Any
    ) -> Any:
        """Return `weights` (n_models, n_rows) in long format. `series_index` and `keys` identify each row."""
        rows = np.repeat(np.arange(len(series_index)), len(models))
        columns = {name: values[rows] for name, values in keys.items()}
        columns |= {
            "model": np.tile(np.array(models, object), len(series_index)),
            "weight": weights.T.ravel(),
        }
        return self.convert_to_input_type(self.build_frame(series_index[rows], columns))

    def build_result(self, key_columns: Mapping[Any, Any], columns: Mapping[str, Any]) -> Any:
        """Return `key_columns` followed by `columns`, as a frame of the user's type."""
        keys: dict[Any, Any] = {}
        for name, values in key_columns.items():
            keys.update(split_period_column(name, values))
        if conflicts := [name for name in columns if name in keys]:
            raise InputError(f"The result has a column {conflicts[0]!r}, so rename that column of the input.")
        frame = self.convert_to_input_type(pd.DataFrame({**keys, **columns}, copy=False))
        dtypes = {name: dtype for name, dtype in self.polars_dtypes.items() if name in keys}
        return frame.cast(dtypes) if dtypes else frame

    def convert_to_input_type(self, frame: pd.DataFrame) -> Any:
        """Convert `frame` to polars if the user's table is a polars frame."""
        if not self.is_polars:
            return frame
        import narwhals as nw

        return nw.from_arrow(pa.Table.from_pandas(frame, preserve_index=False), backend="polars").to_native()


def describe_columns(options: TableOptions, ignored: Mapping[str, UnusedReason], details: list[str]) -> str:
    """Return a table's description: the roles in `options`, then `details`, then the `ignored` columns."""
    roles = [
        f"{label} = {format_names(names)}"
        for role, label in ROLES.items()
        if (names := options.get_column_names(role))
    ]
    if options.time_col is None:
        roles.append("period = the order of the rows")
    names_by_reason = defaultdict(list)
    for name, reason in ignored.items():
        names_by_reason[reason].append(name)
    unused = [f"Not used: {format_names(names)} ({reason})" for reason, names in names_by_reason.items()]
    return "\n".join([f"Columns: {', '.join(roles)}", *details, *unused])
