"""Find and read the data sets in a hub's `target-data` directory."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from forecomb.errors import InputError
from forecomb.tables.columns.names import format_names
from forecomb.tables.files.parquet import list_visible_files
from forecomb.tables.hubs.files import (
    HUB_FILE_SUFFIXES,
    concatenate_hub_tables,
    encode_labels,
    read_hub_file,
)
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions
from forecomb.tables.reshaping.per_model import list_table_files

# The time series comes first, because only it holds every version of an observation.
_DATA_SET_NAMES = ("time-series", "oracle-output")


class TargetData(NamedTuple):
    source: str
    """The path of the data set, for messages."""
    rows: pd.DataFrame


def list_target_data(directory: Path) -> list[Path]:
    """Return the standard data sets in `directory`, each of which is a file or a partitioned directory."""
    data_sets = []
    for name in _DATA_SET_NAMES:
        paths = [directory / f"{name}{suffix}" for suffix in ("", *HUB_FILE_SUFFIXES)]
        paths = [path for path in paths if _list_partitions(path)]
        if len(paths) > 1:
            file_names = format_names([path.name for path in paths])
            raise InputError(f"{directory} has {name} more than once, as {file_names}. Keep one.")
        data_sets += paths
    return data_sets


def find_target_data(directory: Path) -> list[Path]:
    """Return the standard data sets in `directory`, or else its only table, whatever its name."""
    if data_sets := list_target_data(directory):
        return data_sets
    files = list_table_files(directory)
    return files if len(files) == 1 else []


def read_data_sets(actuals: Any, options: TableOptions) -> list[TargetData]:
    """Read a user's table of `actuals`, or the data sets in that directory."""
    if not isinstance(actuals, str | os.PathLike):
        return [TargetData("`actuals`", encode_labels(InputTable(actuals, options).columns))]
    source = Path(actuals).expanduser()
    return [
        TargetData(str(path), read_target_data(path, options.encoding))
        if path.is_dir() or path.suffix.lower() in HUB_FILE_SUFFIXES
        else TargetData(str(path), encode_labels(InputTable(path, options).columns))
        for path in find_target_data(source) or [source]
    ]


def read_target_data(path: Path, encoding: str | None = None) -> pd.DataFrame:
    """Read a file or a partitioned directory into a frame of labels and values."""
    return concatenate_hub_tables(
        [read_hub_file(file, path.parent, encoding) for file in _list_partitions(path) or [path]]
    )


def select_target_data(
    data_sets: Iterable[TargetData], target: Mapping[str, str], output_type: str
) -> TargetData | None:
    """Return the rows that are actuals for `output_type` of `target`, which maps task ids to labels.

    They come from the first data set that names the target, or else from the first without target columns.
    """
    unnamed = None
    for source, rows in data_sets:
        for name, label in target.items():
            if name in rows:
                rows = rows[rows[name] == label]
        if (selected := _select_output_type(rows, output_type)).empty:
            continue
        if all(name in rows for name in target):
            return TargetData(source, selected)
        unnamed = unnamed or TargetData(source, selected)
    return unnamed


def _select_output_type(rows: pd.DataFrame, output_type: str) -> pd.DataFrame:
    """Return the rows for `output_type`. The oracle's pmf and cdf rows hold indicators."""
    if "oracle_value" not in rows or "output_type" not in rows:
        return rows
    if output_type in ("pmf", "cdf") and (is_indicator := rows["output_type"] == output_type).any():
        return rows[is_indicator]
    return rows[~rows["output_type"].isin(["pmf", "cdf"])]


def _list_partitions(path: Path) -> list[Path]:
    if path.is_dir():
        return list_visible_files(path, HUB_FILE_SUFFIXES)
    return [path] if path.suffix and path.is_file() else []
