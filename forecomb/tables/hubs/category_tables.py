"""Present a hub's pmf or cdf rows to the reader as a table of categories, with their actuals."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from forecomb.errors import warn_about_input
from forecomb.tables.columns import names
from forecomb.tables.columns.numbers import is_numeric
from forecomb.tables.hubs.categories import (
    UPPER_TAIL,
    convert_cdf_to_bins,
    find_observed_categories,
    list_shared_thresholds,
    raise_if_pmf_is_invalid,
)
from forecomb.tables.hubs.directory import HubDirectory
from forecomb.tables.hubs.files import (
    VALUE_COLUMNS,
    decode_labels,
    encode_labels,
    list_labels,
    map_labels,
    normalize_number,
)
from forecomb.tables.hubs.target_data import read_data_sets, select_target_data
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions


def open_categories(
    table: InputTable, options: TableOptions, actuals: Any, hub: HubDirectory | None
) -> tuple[InputTable, TableOptions, Any]:
    """Return the table, options and actuals for `table`, whose rows all have the output type pmf, or cdf."""
    output_type = table.encode_labels("output_type").texts[0]
    for name in ("output_type_id", "value"):
        table.require_column(name)
    rows = encode_labels(table.columns)
    rows["output_type_id"] = map_labels(rows["output_type_id"], normalize_number)
    labels, categories = list_labels(rows["output_type_id"]), options.categories
    configured = (
        labels if hub is None or categories else _sort_as_configured(labels, hub, options.target, output_type)
    )
    if output_type == "cdf":
        given = [str(label) for label in categories or () if label != UPPER_TAIL]
        thresholds = given or list_shared_thresholds(rows, configured or labels)
        rows, categories = convert_cdf_to_bins(rows, thresholds), [*thresholds, UPPER_TAIL]
        table = _convert_actuals_to_bins(table.take_rows(rows.index.to_numpy()), options, categories)
    else:
        raise_if_pmf_is_invalid(rows)
        categories = categories or (configured if hub is not None else None)
    columns = {name: column.reset_index(drop=True) for name, column in table.columns.items()}
    columns |= {name: rows[name].reset_index(drop=True) for name in ("output_type_id", "value")}
    options = replace(options, category_col="output_type_id", categories=categories)
    if actuals is not None:
        options, actuals = _open_observed_categories(
            table, options, actuals, output_type, categories or labels
        )
        if actuals is None:
            warn_about_input(
                f"No actual is a category of the {output_type} output, so no weights are learned."
            )
            columns["y"], options = (
                pd.Series(np.nan, range(len(rows)), name="y"),
                replace(options, target_col="y"),
            )
    return table.with_columns(columns), options, actuals


def _sort_as_configured(
    labels: list[str], hub: HubDirectory, target: str | None, output_type: str
) -> list[str] | None:
    """Return `labels` in the order of `tasks.json`, or None if it gives them no order."""
    if not hub.tasks_path.is_file():
        return None
    # Imported here because pydantic is slow to import.
    from forecomb.tables.hubs.tasks import read_tasks_config

    for group in reversed(read_tasks_config(hub.tasks_path).rounds):
        for task in group.model_tasks:
            if (
                output_type in task.output_types
                and (target or "") in task.get_allowed_values("target").labels
            ):
                ordered = [label for label in task.output_types[output_type].id_labels if label in labels]
                metadata = task.get_target_metadata({"target": target or ""})
                if len(ordered) == len(labels) and metadata.has_ordered_categories:
                    return ordered
    return None


def _convert_actuals_to_bins(table: InputTable, options: TableOptions, bins: list[str]) -> InputTable:
    """Replace the numbers in the table's own column of actuals, if it has one, with their bins."""
    candidates = [
        *map(table.find_column, options.get_column_names("target_col")),
        *table.find_by_aliases(names.ACTUAL),
    ]
    name = next(filter(None, candidates), None)
    if name is None or not is_numeric(table.columns[name]):
        return table
    observations = pd.DataFrame(
        {"row": range(table.n_rows), "observation": table.read_numbers(name, options)}
    )
    observed = find_observed_categories(observations, bins)["y"].reindex(observations.index)
    return table.with_columns({**table.columns, name: observed.rename(table.columns[name].name)})


def _open_observed_categories(
    table: InputTable, options: TableOptions, actuals: Any, output_type: str, categories: Any
) -> tuple[TableOptions, Any]:
    """Convert target data to a table of observed categories, or to None if it implies none."""
    target = {} if options.target is None else {"target": options.target}
    if (selected := select_target_data(read_data_sets(actuals, options), target, output_type)) is None:
        return options, None
    if not set(VALUE_COLUMNS) & set(selected.rows):
        return options, actuals
    key_names = [
        name
        for name in selected.rows
        if name in (*table.columns, *VALUE_COLUMNS)
        or names.normalize_column_name(name) in names.TIME + names.AS_OF
    ]
    observed = find_observed_categories(selected.rows[key_names], list(map(str, categories)))
    if observed.empty:
        return options, None
    dates = [name for name in observed if names.normalize_column_name(name) in names.TIME + names.ORIGIN]
    id_names = [
        name
        for name in observed.columns.drop([*dates, "y", "target"], errors="ignore")
        if list_labels(observed[name]) != [""]
    ]
    if any(map(names.is_horizon, id_names)):
        # A category such as a change depends on the horizon, so each horizon is a series of its own.
        options = replace(options, id_col=options.id_col or id_names)
    observed = observed[[*id_names, *dates, "y"]].astype("category")
    return replace(options, target_col=None), decode_labels(observed)
