"""Open a hub's forecasts and actuals as the tables from which the reader infers a `ReadPlan`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from forecomb.errors import InputError, warn_about_input
from forecomb.tables.columns import names
from forecomb.tables.files.parquet import is_parquet
from forecomb.tables.hubs.category_tables import open_categories
from forecomb.tables.hubs.directory import HubDirectory, find_hub
from forecomb.tables.hubs.files import decode_labels
from forecomb.tables.hubs.model_output import ALL_MODELS, list_submissions, read_submissions
from forecomb.tables.hubs.selection import select_hub_actuals, select_hub_forecasts
from forecomb.tables.hubs.target_data import (
    TargetData,
    find_target_data,
    list_target_data,
    read_target_data,
    select_target_data,
)
from forecomb.tables.input_table import Diagnostics, InputTable
from forecomb.tables.options import TableOptions
from forecomb.tables.plan import ReadPlan
from forecomb.tables.reshaping.per_model import open_forecast_tables


class OpenedForecasts(NamedTuple):
    table: InputTable
    options: TableOptions
    actuals: Any
    """The separate table of actuals or its path, if there is one and it applies to `table`."""
    is_hub: bool


def open_forecasts(
    source: Any, options: TableOptions, history: ReadPlan | None, actuals: Any, *, future: bool
) -> OpenedForecasts:
    """Open any `source` of forecasts. Of a hub's, keep one target and the output types that form one pool."""
    if (hub := find_hub(source)) is None:
        needs_actuals = actuals is None and not future
        table, options = open_forecast_tables(source, options, history, needs_actuals=needs_actuals)
    else:
        table, options = _open_model_output(hub, options, history)
        if actuals is None and not future and find_target_data(hub.target_data):
            actuals = hub.target_data
    table, options = select_hub_forecasts(table, options)
    if "output_type" not in table.columns:
        return OpenedForecasts(table, options, actuals, is_hub=False)
    if origin_col := _find_origin_of_undated_target(table, options):
        (table, options), actuals = _index_by_origin(table, options, origin_col), None
    if table.encode_labels("output_type").texts[0] in ("pmf", "cdf"):
        table, options, actuals = open_categories(table, options, actuals, hub)
    if hub is not None:
        table = table.with_columns(
            {name: table.columns[name] for name in table.list_names_except(["source_file"])}
        )
    return OpenedForecasts(table, options, actuals, is_hub=True)


def open_actuals(actuals: Any, options: TableOptions) -> tuple[InputTable, str | None]:
    """Open the actuals of `options.target`. If `actuals` is a directory, also return the path read."""
    source, path = actuals, None
    directory = Path(actuals).expanduser() if isinstance(actuals, str | os.PathLike) else None
    if directory is not None and (paths := list_target_data(directory)):
        data_sets = (TargetData(str(path), read_target_data(path, options.encoding)) for path in paths)
        target = {} if options.target is None else {"target": options.target}
        if (selected := select_target_data(data_sets, target, "quantile")) is None:
            raise InputError(f"{directory} has no observations of the target {options.target!r}.")
        source, path = decode_labels(selected.rows), selected.source
    elif directory is not None and (paths := find_target_data(directory)):
        # A directory of Parquet files is read as a whole, because its name may hold a partition key.
        source, path = actuals if is_parquet(paths[0]) else paths[0], str(paths[0])
    return select_hub_actuals(InputTable(source, options, is_sheet_optional=True), options), path


def _open_model_output(
    hub: HubDirectory, options: TableOptions, history: ReadPlan | None
) -> tuple[InputTable, TableOptions]:
    diagnostics = Diagnostics()
    # After a history, `models` holds the models found in it, which need not all have a directory.
    requested, known = (options.models, ()) if history is None else (None, options.models or ())
    files = list_submissions(hub, requested, diagnostics.add_note, known_models=known)
    rows = read_submissions(hub, files, options.target, options.encoding)
    table = InputTable(decode_labels(rows), options)
    table.diagnostics = diagnostics
    models = None if options.models == ALL_MODELS else options.models
    return table, replace(options, models=models, model_col="model_id", value_col="value")


def _find_origin_of_undated_target(table: InputTable, options: TableOptions) -> str | None:
    """Return the column of issue dates, if the table's columns of periods and horizons are all empty."""
    origins = table.find_by_aliases(names.ORIGIN)
    if not origins or options.time_col not in (None, *origins, *_list_period_columns(table)):
        return None
    columns = table.get_columns(_list_period_columns(table))
    return origins[0] if columns and all(column.isna().all() for column in columns) else None


def _list_period_columns(table: InputTable) -> list[str]:
    return [*table.find_by_aliases(names.TIME), *filter(names.is_horizon, table.columns)]


def _index_by_origin(
    table: InputTable, options: TableOptions, origin_col: str
) -> tuple[InputTable, TableOptions]:
    """Make `origin_col` the period of a target such as a season's peak, and remove the actuals.

    Nothing says when such a target became known, so learning from its actual could be look-ahead.
    """
    warn_about_input("The target has no end date, so it has no usable actuals and no weights are learned.")
    removed = [*_list_period_columns(table), *table.find_by_aliases(names.ACTUAL)]
    columns = {name: table.columns[name] for name in table.list_names_except(removed)}
    columns["y"] = pd.Series(np.nan, columns[origin_col].index, name="y")
    options = replace(
        options, time_col=origin_col, target_col="y", cutoff_col=None, horizon_col=None, delay=None
    )
    return table.with_columns(columns), options
