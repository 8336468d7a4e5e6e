"""A saved combiner: a zip file with its settings as JSON and its history as Parquet.

No fitted state is stored. Loading refits with the stored hyperparameters, which gives the same weights and
keeps the format independent of any method's internals. Each version only adds keys, members and columns.
"""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from forecomb import __version__
from forecomb.aggregation.hierarchy import read_hierarchy
from forecomb.api.options import TABLE_OPTION_NAMES, make_table_method, split_options
from forecomb.api.state import CombinerState
from forecomb.api.storage import saved_tables, serializers
from forecomb.api.storage.locking import locked
from forecomb.api.storage.lost_data import StoredData, describe_lost_data
from forecomb.arrays import Ints
from forecomb.atomic import replace_atomically
from forecomb.data.forecast_types import infer_forecast_type
from forecomb.data.panel import Panel
from forecomb.engine.method import Method
from forecomb.engine.per_step import PerStep, get_weighted_steps
from forecomb.errors import InputError
from forecomb.methods.registry import Spec, get_spec, make_method
from forecomb.pipeline.fitted import FittedPipeline, tune_pipeline
from forecomb.scoring.losses import Pinball
from forecomb.tables.schema import TableSchema

FORMAT = "forecomb-combiner"
FORMAT_VERSION = 3
_MANIFEST_NAME = "combiner.json"
# Stored in place of an object of the user's, such as a method or a loss function.
_USER_CODE_MARKER = "<own>"
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, pa.ArrowException, EOFError),
    *(LookupError, TypeError, ValueError, RuntimeError),
)


_OVERWRITE_ADVICE = "To replace it, pass overwrite=True (--force)."

type Checksums = tuple[int, ...]
"""The CRC-32 of each member of a saved combiner, which together identify its contents."""


class SavedCombiner(NamedTuple):
    method: Spec
    options: dict[str, Any]
    state: CombinerState
    checksums_by_path: Mapping[str, Checksums]
    """The contents of each file, by real path, when this combiner last loaded or saved it."""


def is_combiner(path: Path) -> bool:
    try:
        return zipfile.Path(path, _MANIFEST_NAME).exists()
    except (OSError, *_CORRUPTION_ERRORS):
        return False


def check_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` is a non-empty file other than a saved combiner."""
    if path.is_file() and path.stat().st_size and not is_combiner(path):
        raise InputError(f"{path} is not a saved combiner, so it is not overwritten. Choose another name.")


def check_readable(path: Path) -> None:
    """Raise `InputError` unless `path` is a saved combiner."""
    with _open_archive(path):
        pass


def save_combiner(path: Path, combiner: SavedCombiner, *, overwrite: bool = False) -> Mapping[str, Checksums]:
    """Write `combiner` to `path` atomically, and return its new `checksums_by_path`.

    Unless `overwrite` is set, raise `InputError` if data of a combiner at `path` would be lost.
    """
    check_replaceable(path)
    with locked(path):
        if not overwrite and is_combiner(path):
            _raise_if_data_is_lost(path, combiner)
        return {**combiner.checksums_by_path, os.path.realpath(path): _write_archive(path, combiner)}


def _raise_if_data_is_lost(path: Path, combiner: SavedCombiner) -> None:
    with _open_archive(path, advice=f" {_OVERWRITE_ADVICE}") as (archive, manifest):
        if _get_checksums(archive) in combiner.checksums_by_path.values():
            return
        if os.path.realpath(path) in combiner.checksums_by_path:
            raise InputError(
                f"{path} has changed since this combiner loaded or saved it. Load it again and repeat the "
                f"update. {_OVERWRITE_ADVICE}"
            )
        old_data, _ = _read_data(archive, manifest)
    state = combiner.state
    new_data = StoredData(state.schema, state.pipeline.history, state.pending_rows, state.unassigned_actuals)
    if description := describe_lost_data(old_data, new_data):
        raise InputError(
            f"{path} holds values that the new combiner lacks: {description}. To keep them, update that "
            f"combiner. {_OVERWRITE_ADVICE}"
        )


def _write_archive(path: Path, combiner: SavedCombiner) -> Checksums:
    pipeline, schema, pending_rows = (
        combiner.state.pipeline,
        combiner.state.schema,
        combiner.state.pending_rows,
    )
    history = pipeline.history
    levels = tuple(sorted({*history.levels, *pending_rows.levels}))
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "forecomb_version": __version__,
        "method": combiner.method,
        "options": {name: value for name, value in combiner.options.items() if name != "hierarchy"},
        "settings": get_spec(pipeline.tuned_method),
        "steps": get_weighted_steps(pipeline.tuned_method),
        "layout": serializers.serialize_read_plan(schema.plan),
        "clock": serializers.serialize_time_encoding(schema.time_encoding),
        "polars": schema.is_polars,
        "description": schema.description,
        "id_names": list(schema.id_values.names),
        "levels": levels,
        "forecast_types": {
            "history": serializers.serialize_forecast_type(history.forecast_type),
            "waiting": serializers.serialize_forecast_type(pending_rows.forecast_type),
        },
        "seasons": None if history.series is None else history.series.seasons,
    }
    tables = {
        "series": saved_tables.serialize_series_metadata(
            history, schema.id_values, pipeline.tuned_last_periods
        ),
        "history": saved_tables.serialize_rows(history, levels),
        "waiting": saved_tables.serialize_rows(pending_rows, levels),
    }
    for name, rows in (("history", history), ("waiting", pending_rows)):
        if rows.components is not None:
            tables[f"{name}_components"] = saved_tables.serialize_components(rows.components)
    if history.series is not None:
        tables["raw"] = saved_tables.serialize_raw_series(history.series)
    if (actuals := combiner.state.unassigned_actuals) is not None:
        manifest["has_unassigned"] = True
        tables["unassigned"] = saved_tables.serialize_unassigned_actuals(actuals)
    if history.vintages is not None:
        manifest["has_vintages"] = True
        tables["vintages"] = saved_tables.serialize_vintages(history.vintages)
    if "hierarchy" in combiner.options:
        manifest["has_hierarchy"] = True
        tables["hierarchy"] = combiner.options["hierarchy"].to_frame()
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            # `ZipInfo` has a fixed date, so an update without new data writes the same bytes.
            archive.writestr(
                zipfile.ZipInfo(_MANIFEST_NAME), json.dumps(manifest, indent=2, default=_convert_to_json)
            )
            for name, table in tables.items():
                archive.writestr(zipfile.ZipInfo(f"{name}.parquet"), table.to_parquet(index=False))
        # The file may be the only copy of the history, so it must survive a power failure.
        file.flush()
        os.fsync(file.fileno())
    return _get_checksums(archive)


def _get_checksums(archive: zipfile.ZipFile) -> Checksums:
    return tuple(member.CRC for member in archive.infolist())


def load_combiner(path: Path, user_code: dict[str, Any]) -> SavedCombiner:
    """Read the combiner at `path`. `user_code` holds the user's objects again, by argument name."""
    with _open_archive(path) as (archive, manifest):
        data, tuned_last_periods = _read_data(archive, manifest)
        spec, options, pipeline = _restore_pipeline(manifest, data.history, user_code)
        if manifest.get("has_hierarchy"):
            options["hierarchy"] = read_hierarchy(_read_member(archive, "hierarchy"))
        pipeline = replace(pipeline, tuned_last_periods=tuned_last_periods)
        state = CombinerState(pipeline, data.schema, data.pending_rows, data.unassigned_actuals)
        return SavedCombiner(spec, options, state, {os.path.realpath(path): _get_checksums(archive)})


@contextmanager
def _open_archive(path: Path, advice: str = "") -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """Yield the archive and its manifest, and convert the errors of reading them to `InputError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it was compressed after saving")
            manifest = json.loads(archive.read(_MANIFEST_NAME))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r:.40}")
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was saved by a later forecomb. Upgrade to open it.{advice}")
            yield archive, manifest
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _CORRUPTION_ERRORS as error:
        raise InputError(f"{path} is not a saved combiner, or is damaged: {error}.{advice}") from error


def _read_member(archive: zipfile.ZipFile, name: str) -> pd.DataFrame:
    return pd.read_parquet(io.BytesIO(archive.read(f"{name}.parquet")))


def _read_data(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> tuple[StoredData, Ints]:
    """Return the data in `archive`, and `FittedPipeline.tuned_last_periods`."""
    read_table = partial(_read_member, archive)
    metadata = read_table("series")
    plan = serializers.deserialize_read_plan(manifest["layout"])
    encoding = serializers.deserialize_time_encoding(manifest["clock"])
    empty_panel = saved_tables.build_empty_panel(metadata, plan.options, encoding)
    if manifest["seasons"] is not None:
        series = saved_tables.deserialize_raw_series(
            read_table("raw"), empty_panel, tuple(manifest["seasons"])
        )
        empty_panel = replace(empty_panel, series=series)
    if manifest.get("has_vintages"):
        empty_panel = replace(empty_panel, vintages=saved_tables.deserialize_vintages(read_table("vintages")))

    def read_rows(name: str) -> Panel:
        rows = saved_tables.deserialize_rows(read_table(name), empty_panel, tuple(manifest.get("levels", ())))
        if manifest["format_version"] > 2:
            forecast_type = serializers.deserialize_forecast_type(manifest["forecast_types"][name])
            rows = replace(rows, forecast_type=forecast_type)
            if not rows.component_labels:
                return rows
            components = saved_tables.deserialize_components(read_table(f"{name}_components"), rows)
            return replace(rows, components=components)
        if rows.holds_losses:
            return rows
        return replace(rows, forecast_type=infer_forecast_type(rows.forecasts, rows.levels, rows.quantiles))

    history = read_rows("history")
    pending_rows = read_rows("waiting") if manifest["format_version"] > 1 else empty_panel
    ids = saved_tables.deserialize_ids(metadata, manifest.get("id_names", [None]))
    plan = replace(plan, forecast_type=history.forecast_type, levels=history.levels)
    schema = TableSchema(plan, encoding, ids, manifest["polars"], manifest["description"])
    actuals = None
    if manifest.get("has_unassigned"):
        actuals = saved_tables.deserialize_unassigned_actuals(read_table("unassigned"), empty_panel)
    return StoredData(schema, history, pending_rows, actuals), metadata["tuned_end"].to_numpy(np.int64)


def _restore_pipeline(
    manifest: dict[str, Any], history: Panel, user_code: dict[str, Any]
) -> tuple[Spec, dict[str, Any], FittedPipeline]:
    """Return the method, its options, and the pipeline with the stored hyperparameters."""
    spec = _insert_user_code({"method": manifest["method"]}, user_code)["method"]
    options = _insert_user_code(manifest["options"], user_code)
    table_options, method_options = split_options(options)
    # The hyperparameters of a user's method are not stored, so it is tuned again.
    tuned_method = method = make_table_method(spec, method_options, table_options)
    if not _is_user_code(manifest["method"]):
        tuned_method = make_method({"method": spec, **_insert_user_code(manifest["settings"], user_code)})
    if isinstance(tuned_method, PerStep):
        tuned_method = replace(tuned_method, steps=tuple(manifest["steps"]))
    return spec, options, tune_pipeline(method, history, pinned=tuned_method)


def _convert_to_json(value: Any) -> Any:
    """Return the replacement for a `value` that `json` cannot serialize."""
    if isinstance(value, Method):
        spec = get_spec(value)
        return spec if isinstance(spec["method"], str) else _USER_CODE_MARKER
    if isinstance(value, Pinball):
        return value.name
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else _USER_CODE_MARKER


def _is_user_code(stored: Any) -> bool:
    """Return whether a stored value refers to the user's code. A class named in a file is never imported."""
    if isinstance(stored, list | dict):
        return any(map(_is_user_code, stored.values() if isinstance(stored, dict) else stored))
    return isinstance(stored, str) and (stored == _USER_CODE_MARKER or ":" in stored)


def _insert_user_code(stored: dict[str, Any], user_code: dict[str, Any]) -> dict[str, Any]:
    names = [
        name for name, value in stored.items() if name not in TABLE_OPTION_NAMES and _is_user_code(value)
    ]
    for name in names:
        if name not in user_code:
            raise InputError(f"This combiner was saved with your own {name}. Pass it again as {name}=.")
    return stored | {name: user_code[name] for name in names}
