"""Select the relevant rows of a forecast hub's tables, which mix targets and output types."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.errors import InputError, make_unknown_name_error
from forecomb.tables.columns import names
from forecomb.tables.columns.names import format_names
from forecomb.tables.columns.numbers import is_numeric
from forecomb.tables.columns.rows import encode_rows
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import PeriodHints
from forecomb.tables.time.periods import parse_periods

_NUMERIC_OUTPUT_TYPES = ("quantile", "mean", "median")


def select_hub_forecasts(table: InputTable, options: TableOptions) -> tuple[InputTable, TableOptions]:
    """Keep the rows of `options.target` and of one group of output types.

    A hub's only target becomes `options.target`, which then selects its actuals too.
    """
    table = _select_target(table, options)
    if "output_type" not in table.columns:
        return table, options
    output_types = _choose_output_types(table, options)
    table = _filter_by_label(table, "output_type", output_types)
    if "sample" in output_types:
        table, options = _split_sample_ids(table), replace(options, sample_col="sample")
    if (name := _find_target_column(table, options)) is not None:
        targets = list(table.encode_labels(name).texts)
        if len(targets) > 1:
            raise InputError(
                f"The table has the targets {format_names(targets)}. Choose {format_option('target')}."
            )
        options = replace(options, target=targets[0] or None)
    return _drop_redundant_medians(table), options


def select_hub_actuals(table: InputTable, options: TableOptions) -> InputTable:
    """Keep the actuals of `options.target`, and of an oracle output one row per observation."""
    table = _select_target(table, options)
    if "output_type" in table.columns:
        table = _filter_by_label(table, "output_type", (*_NUMERIC_OUTPUT_TYPES, "sample", ""))
    elif "oracle_value" not in table.columns:
        return table
    # An oracle output repeats an observation for each forecast that it scores.
    origins = table.find_by_aliases(names.ORIGIN) if table.find_by_aliases(names.TIME) else []
    repeating = {"output_type", "output_type_id", *filter(names.is_horizon, table.columns), *origins}
    kept = table.list_names_except(repeating.difference(table.find_by_aliases(names.AS_OF), options.id_cols))
    table = table.take_rows(np.sort(encode_rows(table.get_columns(kept)).first_rows))
    columns = {name: table.columns[name] for name in kept}
    if "oracle_value" in columns and options.target_col != "oracle_value":
        columns["observation"] = columns.pop("oracle_value").rename("observation")
    return table.with_columns(columns)


def _choose_output_types(table: InputTable, options: TableOptions) -> Sequence[str]:
    """Return the output types that form one pool: those that `options` imply, or else the first present."""
    present = set(table.encode_labels("output_type").texts)
    has_numbers = not present.isdisjoint(_NUMERIC_OUTPUT_TYPES)
    needs_categories = options.category_col is not None or options.categories is not None
    if "sample" in present and not needs_categories and (options.sample_col or not has_numbers):
        return (*_NUMERIC_OUTPUT_TYPES, "sample")
    if needs_categories or not has_numbers:
        return next(([name] for name in ("pmf", "cdf") if name in present), _NUMERIC_OUTPUT_TYPES)
    return _NUMERIC_OUTPUT_TYPES


def _find_target_column(table: InputTable, options: TableOptions) -> str | None:
    name = next(iter(table.find_by_aliases(names.TARGET_VARIABLE)), None)
    return name if name and is_text_column(table.columns[name]) and name not in options.id_cols else None


def _select_target(table: InputTable, options: TableOptions) -> InputTable:
    if options.target is None or (name := _find_target_column(table, options)) is None:
        return table
    if options.target not in (targets := list(table.encode_labels(name).texts)):
        raise make_unknown_name_error("target", options.target, targets)
    return _filter_by_label(table, name, [options.target])


def select_latest_window(table: InputTable, options: TableOptions, hints: PeriodHints) -> InputTable:
    """Keep the last copy of each actual, if the table repeats it for several values of a cutoff column."""
    cutoff_col = next(iter(table.find_by_aliases(names.CUTOFF)), None)
    if cutoff_col is None:
        return table
    cutoffs = parse_periods([table.columns[cutoff_col]], options, hints, table.format_row).periods[0]
    latest_first = np.argsort(cutoffs)[::-1]
    key_columns = [
        column.iloc[latest_first]
        for name, column in table.columns.items()
        if name != cutoff_col and (name in options.key_cols or not is_numeric(column))
    ]
    return (
        table.take_rows(np.sort(latest_first[encode_rows(key_columns).first_rows])) if key_columns else table
    )


def _split_sample_ids(table: InputTable) -> InputTable:
    """Move the samples' `output_type_id` to a column `sample`, so that the former holds only levels."""
    output_types, codes = table.encode_labels("output_type")
    is_sample, columns = (output_types == "sample")[codes], dict(table.columns)
    ids = columns.pop(table.require_column("output_type_id"))
    if "quantile" in output_types:
        columns["output_type_id"] = ids.mask(is_sample)
    return table.with_columns(columns | {"sample": ids.where(is_sample).rename("sample")})


def _drop_redundant_medians(table: InputTable) -> InputTable:
    """Drop the median wherever a model also gives a mean, which is then the point forecast."""
    output_types, codes = table.encode_labels("output_type")
    if not {"mean", "median"} <= set(output_types):
        return table
    mean_rows = np.flatnonzero((output_types == "mean")[codes])
    median_rows = np.flatnonzero((output_types == "median")[codes])
    point_table = table.take_rows(np.append(mean_rows, median_rows))
    key_columns = point_table.get_columns(table.list_names_except(["output_type", "value"]))
    is_duplicate = pd.Index(encode_rows(key_columns).codes).duplicated()
    return table.drop_rows(median_rows[is_duplicate[len(mean_rows) :]])


def _filter_by_label(table: InputTable, name: str, allowed: Sequence[str]) -> InputTable:
    labels, codes = table.encode_labels(name)
    is_allowed = np.isin(labels, allowed)
    if not is_allowed.any():
        raise InputError(
            f"Column {name!r} has none of {format_names(allowed)}, but {format_names(list(labels))}."
        )
    if is_allowed.all():
        return table
    table.diagnostics.add_note(f"Left out: the rows with {name} {format_names(list(labels[~is_allowed]))}")
    return table.take_rows(np.flatnonzero(is_allowed[codes]))
