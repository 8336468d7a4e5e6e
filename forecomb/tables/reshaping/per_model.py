"""Concatenate one table per model, from a dict or a directory, into one long table."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from forecomb.data.merging import check_ids_match
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.labels import read_labels
from forecomb.tables.columns.numbers import has_fractions, is_numeric
from forecomb.tables.columns.rows import encode_rows
from forecomb.tables.files.parquet import is_parquet, list_visible_files
from forecomb.tables.inference import roles
from forecomb.tables.inference.models import ForecastColumnFinder, assign_columns_to_models
from forecomb.tables.inference.quantiles import ColumnsByLevel
from forecomb.tables.inference.samples import infer_sample_column
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import POINT_LEVEL, ReadPlan, UnusedReason
from forecomb.tables.reshaping.library_output import standardize_library_output
from forecomb.tables.reshaping.tidy import tidy_table

type _Block = dict[str, pd.Series]
"""The columns of the long table's rows for one model."""

_SHARED_ROLES = (
    "id_col",
    "time_col",
    "cutoff_col",
    "horizon_col",
    "issue_date_col",
    "target_col",
    "quantile_col",
    "category_col",
    "sample_col",
)


def list_table_files(directory: Path) -> list[Path]:
    return list_visible_files(directory, (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".xls", ".ods"))


def list_model_tables(
    source: Any, options: TableOptions, history: ReadPlan | None = None
) -> list[tuple[str, Any]]:
    """Return (model name, table) pairs, or none if `source` is a single table or a Parquet data set."""
    if isinstance(source, Mapping):
        return [(str(name), table) for name, table in source.items()]
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(directory := Path(source).expanduser()):  # noqa: PTH112
        return []
    files = list_table_files(directory)
    if any(map(is_parquet, files)) and _is_partitioned_table(directory, files, options, history):
        return []
    return [(file.relative_to(directory).parts[0].removesuffix(file.suffix), file) for file in files]


def open_forecast_tables(
    source: Any, options: TableOptions, history: ReadPlan | None, *, needs_actuals: bool
) -> tuple[InputTable, TableOptions]:
    """Open `source`. Several tables become one, with the columns `model` and `value` and any quantiles.

    Unless `needs_actuals`, a model's only column of values holds forecasts, even if it is named like `y`.
    """
    is_sheet_optional = history is not None
    model_tables = list_model_tables(source, options, history)
    if not model_tables:
        return standardize_library_output(
            InputTable(source, options, is_sheet_optional=is_sheet_optional), options
        )
    blocks: list[_Block] = []
    block_sources: list[str] = []
    ignored: dict[str, UnusedReason] = {}
    column_by_role: dict[str, str] = {}
    for model, model_source in model_tables:
        try:
            table = InputTable(model_source, options, is_sheet_optional=is_sheet_optional)
            finder = _inspect_table(table, options, history)
            if not needs_actuals and not _find_model_columns(finder, model):
                # sktime and Darts name a forecast after the series.
                finder = replace(finder, options=replace(finder.options, value_col=finder.options.target_col))
            blocks += _build_blocks(finder, model, column_by_role)
        except InputError as error:
            raise InputError(f"In the table of {model!r}: {error}") from error
        block_sources += [model] * (len(blocks) - len(block_sources))
        ignored |= finder.table.ignored
    row_sources = pd.Series(block_sources, dtype="category").repeat([len(block["model"]) for block in blocks])
    columns = _concatenate_blocks(blocks)
    long_options = replace(options, model_col="model", value_col="value" if "value" in columns else None)
    long_options = replace(long_options, sample_col=column_by_role.get("sample_col", options.sample_col))
    table = table.with_columns(columns).with_ignored(ignored)
    key_cols = [name for role, name in column_by_role.items() if role != "target_col"]
    _raise_if_models_collide(table, row_sources.reset_index(drop=True), key_cols)
    return table, long_options


def _raise_if_models_collide(table: InputTable, row_sources: pd.Series, key_cols: list[str]) -> None:
    """Raise `InputError` if two tables have the same model and keys. `row_sources` names each row's table."""
    if table.count_distinct(["model"]) == len(encode_rows([table.columns["model"], row_sources]).first_rows):
        return
    key_columns = [
        column
        for name, column in table.columns.items()
        if name.partition("-q-")[0] != "value" and (name in key_cols or not has_fractions(column))
    ]
    codes, first_rows = encode_rows(key_columns)
    source_codes = row_sources.cat.codes.to_numpy()
    if len(collisions := np.flatnonzero(source_codes != source_codes[first_rows[codes]])):
        row = collisions[0]
        raise InputError(
            f"The tables {row_sources[first_rows[codes[row]]]!r} and {row_sources[row]!r} have duplicate "
            f"rows of model {table.columns['model'].iloc[row]!r}. If each table is one model, keep one "
            f"variable in it, and set {format_option('value_col')} to its column of forecasts. "
            "Otherwise rename the model in one table, or remove the overlap."
        )


def _is_partitioned_table(
    directory: Path, files: list[Path], options: TableOptions, history: ReadPlan | None
) -> bool:
    """Return whether Parquet `files` are partitions of one table, whose columns or keys name the models."""
    # Imported here because pyarrow.dataset is slow to import.
    from forecomb.tables.files.buckets import TableScanner

    largest = max(filter(is_parquet, files), key=lambda file: file.stat().st_size)
    head = InputTable(TableScanner(largest, options).read_first_batch(), options)
    finder = _inspect_table(head, options, history)
    point_columns = finder.find_likely_point_columns()
    if (
        finder.options.model_col is not None
        or len(point_columns) > 1
        or "=" in str(largest.relative_to(directory))
    ):
        return True
    if (
        not point_columns
        or names.normalize_column_name(point_columns[0]) in names.VALUE
        or not all(map(is_parquet, files))
    ):
        return False
    return all(TableScanner(file, options).dataset.schema.names == list(head.columns) for file in files)


def _inspect_table(
    table: InputTable, options: TableOptions, history: ReadPlan | None
) -> ForecastColumnFinder:
    """Tidy one model's table and infer its roles. Unconventional ids are inferred after concatenation."""
    table, options = standardize_library_output(table, replace(options, models=None))
    table, options, hints = tidy_table(table, options, history)
    options = roles.match_named_columns(table, options, required_roles=())
    options = roles.infer_target_column(table, options, future=True)
    options = roles.infer_long_format_columns(table, options)
    options = roles.infer_origin_columns(table, options, is_time_col_explicit=False)
    options = roles.infer_cutoff_column(table, options, hints)
    options = infer_sample_column(table, options)
    options = replace(
        options, id_col=options.id_col or table.find_by_aliases((*names.ID, *names.MAYBE_ID))[:1]
    )
    return ForecastColumnFinder(
        table, options, history.is_on_scale if history else {}, check_quantile_order=False
    )


def _find_model_columns(finder: ForecastColumnFinder, table_name: str) -> dict[str, ColumnsByLevel]:
    """Return each model's columns by level. A table with a single model gives it the name `table_name`."""
    aliases = [names.normalize_column_name(table_name), *names.VALUE]
    named = finder.options.get_column_names("value_col") or roles.find_unassigned_columns(
        finder.table, finder.options, aliases
    )
    by_model = assign_columns_to_models(
        named[:1] or finder.find_likely_point_columns(), finder.group_quantiles()
    )
    if named:
        return {table_name: by_model[named[0]]}
    return {table_name: by_model.popitem()[1]} if len(by_model) == 1 else by_model


def _build_blocks(
    finder: ForecastColumnFinder, table_name: str, column_by_role: dict[str, str]
) -> Iterator[_Block]:
    """Yield a block per model. `column_by_role` records the first name of each role, which all blocks use."""
    table, options = finder.table, finder.options
    by_model = _find_model_columns(finder, table_name)
    if not by_model:
        raise InputError(f"Found no column of forecasts among {names.format_names(list(table.columns))}.")
    excluded = {name for columns in by_model.values() for name in columns.values()}
    excluded |= {"model", "value", *options.get_column_names("model_col")}
    shared = {
        name: column.reset_index(drop=True)
        for name, column in table.columns.items()
        if name not in excluded and column.notna().any()
    }
    for role in _SHARED_ROLES:
        for name in options.get_column_names(role)[:1]:
            if name in shared and column_by_role.setdefault(role, name) not in shared:
                shared[column_by_role[role]] = shared.pop(name)
    for model, columns in by_model.items():
        labels = table.columns[options.model_col].array if options.model_col else [model] * table.n_rows
        block = {**shared, "model": pd.Series(labels)}
        for level, name in columns.items():
            long_name = "value" if level == POINT_LEVEL else f"value-q-{100 * level:.10g}"
            block[long_name] = pd.Series(table.read_numbers(name, options))
        yield block


def _concatenate_blocks(blocks: list[_Block]) -> _Block:
    """Concatenate `blocks`, whose dicts are modified. A column that a block lacks is missing in its rows."""
    column_names = list(dict.fromkeys(name for block in blocks for name in block))
    indices, time_columns = [block["model"].index for block in blocks], {}
    for name in column_names:
        blocks_with_column = [block for block in blocks if name in block]
        _unify_dtypes(blocks_with_column, name)
        if (dtype := blocks_with_column[0][name].dtype).kind in "mM":
            # For these dtypes, concatenating frames can create a NaT without a unit, which NumPy deprecates.
            columns = [
                block.pop(name, pd.Series(pd.NaT, index, dtype))
                for block, index in zip(blocks, indices, strict=True)
            ]
            time_columns[name] = pd.concat(columns, ignore_index=True)
    frame = pd.concat([pd.DataFrame(block, copy=False) for block in blocks], ignore_index=True)
    return {
        name: time_columns[name].rename(name) if name in time_columns else frame[name]
        for name in column_names
    }


def _unify_dtypes(blocks: list[_Block], name: str) -> None:
    """Convert column `name` to text in all `blocks` if its type differs between them."""
    if len({is_numeric(block[name]) or block[name].dtype.kind for block in blocks}) > 1:
        labels = [read_labels(block[name]) for block in blocks]
        for block, (texts, codes) in zip(blocks, labels, strict=True):
            check_ids_match(texts, labels[0].texts)
            block[name] = pd.Series(texts[codes]).where((texts != "")[codes])
