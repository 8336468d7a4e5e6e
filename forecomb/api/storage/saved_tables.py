"""Convert panels to and from the Parquet tables of a saved combiner. Column names are part of the format."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints, compute_offsets, compute_segment_indices
from forecomb.data.forecast_types import LossMatrix, PointForecasts
from forecomb.data.merging import build_actuals_panel
from forecomb.data.panel import Panel
from forecomb.data.series import Series
from forecomb.data.vintages import Vintages
from forecomb.tables.options import TableOptions
from forecomb.tables.time.encoding import TimeEncoding

_KEY_DTYPES = {"ds": np.int64, "cutoff": np.int64, "step": np.int64, "y": np.float64}


def serialize_series_metadata(history: Panel, ids: pd.Index, tuned_last_periods: Ints) -> pd.DataFrame:
    """Return the "series" table, with a row per series."""
    columns: dict[str, Any] = {"text": history.ids}
    for level in range(ids.nlevels):
        values = ids.get_level_values(level)
        # A Parquet column has one type.
        columns[_get_id_column_name(level)] = (
            values.map(str) if values.inferred_type.startswith("mixed") else values
        )
    columns |= {"tuned_end": tuned_last_periods, "group": history.groups, "importance": history.importance}
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None})


def deserialize_ids(metadata: pd.DataFrame, names: list[Any]) -> pd.Index:
    """Return the user's ids from the "series" table, with the column `names`."""
    levels = [metadata[_get_id_column_name(level)].array for level in range(len(names))]
    return (
        pd.Index(levels[0], name=names[0])
        if len(levels) == 1
        else pd.MultiIndex.from_arrays(levels, names=names)
    )


def build_empty_panel(metadata: pd.DataFrame, options: TableOptions, encoding: TimeEncoding) -> Panel:
    """Return a panel with the series of the "series" table, and no rows."""
    models = tuple(options.models or ())
    keys: dict[str, Any] = {name: np.zeros(0, dtype) for name, dtype in _KEY_DTYPES.items()}
    return Panel(
        ids=metadata["text"].to_numpy(object),
        models=models,
        offsets=np.zeros(len(metadata) + 1, np.int64),
        **keys,
        forecasts=np.zeros((len(models), 0)),
        dated=encoding.is_absolute or bool(options.shared_calendar),
        forecast_type=LossMatrix() if options.losses else PointForecasts(),
        groups=metadata["group"].to_numpy(object) if "group" in metadata else None,
        importance=metadata["importance"].to_numpy(np.float64, copy=True)
        if "importance" in metadata
        else None,
    )


def serialize_rows(panel: Panel, levels: tuple[float, ...]) -> pd.DataFrame:
    """Return the "history" or "waiting" table. Quantile columns are numbered by their index in `levels`."""
    columns = {
        "series": panel.owner,
        "ds": panel.ds,
        "cutoff": panel.cutoff,
        "step": panel.step,
        "y": panel.y,
    }
    if panel.issue_date is not None:
        columns["issue_date"] = panel.issue_date
    if panel.context is not None:
        columns |= {f"context_{index}": values for index, values in enumerate(panel.context)}
    columns |= {f"model_{model}": values for model, values in enumerate(panel.forecasts)}
    for level in panel.levels:
        for model, values in enumerate(panel.at_level(level).forecasts):
            columns[f"model_{model}_level_{levels.index(level)}"] = values
    return pd.DataFrame(columns, copy=False)


def deserialize_rows(table: pd.DataFrame, empty_panel: Panel, levels: tuple[float, ...]) -> Panel:
    """Invert `serialize_rows`. The result has the forecast type of `empty_panel`."""

    def read_models(suffix: str) -> Floats:
        return np.array(
            [table[f"model_{model}{suffix}"] for model in range(len(empty_panel.models))], np.float64
        )

    keys: dict[str, Any] = {
        name: table[name].to_numpy(dtype, copy=True) for name, dtype in _KEY_DTYPES.items()
    }
    suffixes = {
        level: f"_level_{index}" for index, level in enumerate(levels) if f"model_0_level_{index}" in table
    }
    forecasts = read_models("")
    context = [table[name] for name in table if name.startswith("context_")]
    quantiles = np.array([read_models(suffix) for suffix in suffixes.values()]) if suffixes else None
    return replace(
        empty_panel,
        offsets=_read_offsets(table, empty_panel.n_series),
        **keys,
        forecasts=forecasts,
        issue_date=table["issue_date"].to_numpy(np.int64, copy=True) if "issue_date" in table else None,
        context=np.array(context, np.float64) if context else None,
        levels=tuple(suffixes),
        quantiles=quantiles,
    )


def serialize_components(components: Floats) -> pd.DataFrame:
    """Return a "*_components" table: a column per model, and a row per component and row of the panel."""
    columns = {f"model_{model}": values.ravel() for model, values in enumerate(components.swapaxes(0, 1))}
    return pd.DataFrame(columns, copy=False)


def deserialize_components(table: pd.DataFrame, rows: Panel) -> Floats:
    """Invert `serialize_components`. `rows` is the panel, with its forecast type."""
    shape = len(rows.component_labels), rows.n_rows
    columns = (table[f"model_{model}"].to_numpy(np.float64) for model in range(len(rows.models)))
    return np.stack([column.reshape(shape) for column in columns], axis=1)


def serialize_raw_series(series: Series) -> pd.DataFrame:
    """Return the "raw" table."""
    columns = {"series": compute_segment_indices(series.offsets), "ds": series.ds, "y": series.y}
    return pd.DataFrame(columns if series.bridged is None else columns | {"bridged": series.bridged})


def deserialize_raw_series(table: pd.DataFrame, empty_panel: Panel, seasons: tuple[int, ...]) -> Series:
    """Invert `serialize_raw_series`."""
    ds, y = (table[name].to_numpy(_KEY_DTYPES[name], copy=True) for name in ("ds", "y"))
    is_imputed = table["bridged"].to_numpy(np.bool_) if "bridged" in table else None
    offsets = _read_offsets(table, empty_panel.n_series)
    return Series(empty_panel.ids, offsets, ds, y, empty_panel.dated, seasons, is_imputed)


def serialize_unassigned_actuals(panel: Panel) -> pd.DataFrame:
    """Return the "unassigned" table. Its series are not in the "series" table, so it holds their ids."""
    return pd.DataFrame({"text": panel.ids[panel.owner], "ds": panel.ds, "y": panel.y})


def deserialize_unassigned_actuals(table: pd.DataFrame, empty_panel: Panel) -> Panel:
    """Invert `serialize_unassigned_actuals`."""
    series_index, ids = pd.factorize(table["text"])
    offsets = _read_offsets(table.assign(series=series_index), len(ids))
    ds, y = (table[name].to_numpy(_KEY_DTYPES[name], copy=True) for name in ("ds", "y"))
    return build_actuals_panel(ids.to_numpy(object), offsets, ds, y, empty_panel.dated)


def serialize_vintages(vintages: Vintages) -> pd.DataFrame:
    """Return the "vintages" table. Its series need not be in the "series" table, so it holds their ids."""
    ids = vintages.ids[vintages.series_index]
    return pd.DataFrame({"text": ids, "ds": vintages.ds, "as_of": vintages.as_of, "y": vintages.y})


def deserialize_vintages(table: pd.DataFrame) -> Vintages:
    """Invert `serialize_vintages`."""
    series_index, ids = pd.factorize(table["text"])
    ds, as_of = (table[name].to_numpy(np.int64) for name in ("ds", "as_of"))
    return Vintages.from_versions(
        ids.to_numpy(object), series_index, ds, as_of, table["y"].to_numpy(np.float64)
    )


def _get_id_column_name(level: int) -> str:
    return f"id_{level}" if level else "id"


def _read_offsets(table: pd.DataFrame, series_count: int) -> Ints:
    series_index = table["series"]
    if not (series_index.is_monotonic_increasing and series_index.between(0, series_count - 1).all()):
        raise ValueError("its rows are out of order")
    return compute_offsets(np.bincount(series_index, minlength=series_count))
