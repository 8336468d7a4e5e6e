"""Read the submissions in a hub's `model-output` directory."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from forecomb.arrays import Bools, Ints
from forecomb.errors import InputError, make_unknown_name_error
from forecomb.tables.columns import names
from forecomb.tables.columns.names import format_names
from forecomb.tables.columns.rows import RowCodes, count_combinations, encode_rows
from forecomb.tables.files.parquet import list_visible_files
from forecomb.tables.hubs.directory import HubDirectory
from forecomb.tables.hubs.files import (
    HUB_FILE_SUFFIXES,
    VALUE_COLUMNS,
    compute_group_indices,
    concatenate_hub_tables,
    is_iso_date,
    list_labels,
    map_labels,
    normalize_number,
    read_hub_file,
    repeat_label,
)
from forecomb.tables.options import DiagnosticCallback, format_option

OUTPUT_TYPES = ("mean", "median", "quantile", "cdf", "pmf", "sample")
OUTPUT_COLUMNS = ("output_type", "output_type_id", "value")
SOURCE_COLUMNS = ("model_id", "source_file")
"""The columns that the reader adds to those of the files."""
ALL_MODELS = ("all",)
"""The value of `models` that selects every model. A hub's model ids have the form team-model."""

type FilesByModel = dict[str, list[Path]]


def list_submissions(
    hub: HubDirectory,
    models: Sequence[str] | None,
    add_note: DiagnosticCallback,
    *,
    known_models: Collection[str] = (),
) -> FilesByModel:
    """Return the files of `models`, or by default those of the designated models and of `known_models`."""
    files: FilesByModel = defaultdict(list)
    for path in list_visible_files(hub.model_output, HUB_FILE_SUFFIXES):
        directory_name = path.relative_to(hub.model_output).parts[0]
        files[directory_name.removesuffix(path.suffix).removeprefix("model_id=")].append(path)
    if not files:
        raise InputError(f"{hub.model_output} has no CSV, Parquet or Arrow file.")
    if models is not None and tuple(models) != ALL_MODELS:
        matches = names.match_names(models, list(files))
        if unknown_models := [name for name, match in matches.items() if match is None]:
            raise make_unknown_name_error("model", unknown_models[0], files)
        return {model: paths for model, paths in files.items() if model in matches.values()}
    if models is not None or (designated := hub.read_designated_models()) is None:
        return dict(files)
    excluded = [model for model in files if model not in designated and model not in known_models]
    if len(excluded) == len(files):
        raise InputError(
            f"No model in {hub.model_output} has `designated_model: true` in its metadata. Set "
            f"{format_option('models')} to the models to combine, or to 'all'."
        )
    if excluded:
        add_note(f"Left out: the models that are not designated, {format_names(excluded)}")
    return {model: paths for model, paths in files.items() if model not in excluded}


def get_round_id(path: Path, model: str) -> str:
    """Return the round id in a file name of the form ROUND-MODEL.SUFFIX."""
    return path.stem[:10] if is_iso_date(path.stem[:10]) else path.stem.removesuffix(f"-{model}")


def read_submissions(
    hub: HubDirectory, files: FilesByModel, target: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """Return the rows of `files` that have a value, with `SOURCE_COLUMNS`. `target` selects one target."""
    tables, targets = [], set()
    for model, paths in files.items():
        for path in paths:
            table = read_hub_file(path, hub.model_output, encoding)
            if missing_names := [name for name in OUTPUT_COLUMNS if name not in table.column_names]:
                raise InputError(f"In {path}: a submission requires the column {missing_names[0]!r}.")
            if target is not None and "target" in table.column_names:
                targets.update(pc.unique(table["target"]).drop_null().to_pylist())
                table = table.filter(pc.is_in(table["target"], pa.array([target])))
            columns = dict(zip(table.column_names, table.columns, strict=True))
            for name, label in zip(SOURCE_COLUMNS, (model, str(path)), strict=True):
                columns[name] = repeat_label(label, table.num_rows)
            tables.append(pa.table(columns))
    if targets and target not in targets:
        raise make_unknown_name_error("target", target, sorted(targets))
    frame = concatenate_hub_tables(tables)
    if frame["value"].hasnans:
        frame = frame[frame["value"].notna()].reset_index(drop=True)
    if frame.empty:
        raise InputError(f"The submissions in {hub.model_output} have no values.")
    is_sample = (frame["output_type"] == "sample").to_numpy()
    frame["output_type_id"] = map_labels(frame["output_type_id"], normalize_number, ~is_sample)
    for name in filter(names.is_horizon, list_task_columns(frame)):
        frame[name] = map_labels(frame[name], normalize_number)
    _validate_rows(frame)
    return frame


def list_task_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame.columns if name not in OUTPUT_COLUMNS + SOURCE_COLUMNS]


def compute_forecast_indices(rows: pd.DataFrame) -> Ints:
    """Number the forecasts in `rows`, each of which has a row per `output_type_id`."""
    return compute_group_indices(
        rows, [name for name in rows.columns if name not in ("output_type_id", *VALUE_COLUMNS)]
    )


def format_row(frame: pd.DataFrame, row: int, column_names: Sequence[str]) -> str:
    """Format the nonempty cells of the row at position `row` for a message."""
    cells = frame.iloc[row]
    return ", ".join(f"{name}={cells[name]!r:.60}" for name in column_names if cells[name] != "")


def describe_first_row(frame: pd.DataFrame, mask: Bools | pd.Series, problem: str) -> str:
    """Return a message with `problem`, and the file and the cells of the first row in `mask`."""
    row = int(np.argmax(mask))
    cells = format_row(frame, row, [*list_task_columns(frame), "output_type", "output_type_id"])
    source = frame["source_file"].iloc[row] if "source_file" in frame else "the table"
    return f"In {source}: {problem}: {cells}."


def raise_if_any_row(frame: pd.DataFrame, mask: Bools | pd.Series, problem: str) -> None:
    if np.any(mask):
        raise InputError(describe_first_row(frame, mask, problem))


def _validate_rows(frame: pd.DataFrame) -> None:
    def mask_invalid(name: str, is_valid: Callable[[str], bool]) -> pd.Series:
        return frame[name].isin([label for label in list_labels(frame[name]) if not is_valid(label)])

    output_types, task_columns = frame["output_type"], list_task_columns(frame)
    problem = f"output_type must be one of {', '.join(OUTPUT_TYPES)}"
    raise_if_any_row(frame, ~output_types.isin(OUTPUT_TYPES), problem)
    is_invalid = (output_types == "quantile") & mask_invalid("output_type_id", _is_probability)
    raise_if_any_row(frame, is_invalid, "a quantile's output_type_id must be a number from 0 to 1")
    is_invalid = output_types.isin(["pmf", "cdf", "sample"]) & (frame["output_type_id"] == "")
    raise_if_any_row(frame, is_invalid, "output_type_id is empty")
    for name in task_columns:
        labels = list(filter(None, list_labels(frame[name])))
        if 2 * sum(map(is_iso_date, labels)) > len(labels):
            is_invalid = mask_invalid(name, lambda label: not label or is_iso_date(label))
            raise_if_any_row(frame, is_invalid, f"{name} must be a date in the format YYYY-MM-DD")
    # Rounds may have the same task ids, unless one of those is a date.
    has_dates = any(is_iso_date(list_labels(frame[name])[-1]) for name in task_columns)
    key_names = ["model_id" if has_dates else "source_file", *task_columns, "output_type", "output_type_id"]
    columns = [frame[name].cat for name in key_names]
    encoded = [RowCodes(column.codes.to_numpy(), np.arange(len(column.categories))) for column in columns]
    if count_combinations(encoded) < len(frame):
        codes, first_rows = encode_rows([column.codes for column in columns])
        is_repeat = first_rows[codes] != np.arange(len(frame))
        other_file = frame["source_file"].iloc[first_rows[codes[is_repeat.argmax()]]]
        raise_if_any_row(frame, is_repeat, f"a row duplicates one of {Path(other_file).name}")


def _is_probability(label: str) -> bool:
    try:
        return 0 <= float(label) <= 1
    except ValueError:
        return False
