"""The loss store: one Parquet file per shard, under a path derived from every input of its content."""

import hashlib
import json
import re
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import forecomb
from forecomb.arrays import Floats
from forecomb.atomic import replace_atomically
from forecomb.backtest.adapters.local import LOCAL_ADAPTER_REVISION
from forecomb.backtest.grid import BacktestGrid
from forecomb.backtest.plan import Shard
from forecomb.backtest.task import TaskResult
from forecomb.errors import InputError
from forecomb.scoring.losses import PercentError
from forecomb.tables.fingerprint import compute_fingerprint

STORE_FORMAT = 2
_MAX_TEMPORARY_FILE_AGE_SECONDS = 3600
_PARQUET_OPTIONS = {
    "compression": "zstd",
    "use_dictionary": [
        "unique_id",
        "model",
        "origin",
        "cutoff",
        "ds",
        "step",
        "failure",
        "levels.list.element",
    ],
    "write_statistics": False,
    "write_page_checksum": True,
}


class LossStore:
    """The directory of one backtest: one combination of series, horizon, origins and seed."""

    def __init__(self, root: Path, grid: BacktestGrid) -> None:
        series = grid.series
        series_digest = compute_fingerprint(series, series.observed)
        covariates_digest = None if series.covariates is None else series.covariates.compute_digest()
        future_digest = hashlib.sha256(grid.future_ds.astype("<i8").tobytes()).hexdigest()
        data_key = _compute_key(
            series_digest, covariates_digest, future_digest, grid.horizon, grid.origins, grid.seed
        )
        self.directory = root / f"v{STORE_FORMAT}" / data_key
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot use {root} as a loss store: {error.strerror}.") from error
        # A killed run leaves its temporary file behind. A recent one may belong to a concurrent run.
        for temporary_path in self.directory.glob("*/.*.draft.parquet"):
            with suppress(OSError):
                if time.time() - temporary_path.stat().st_mtime > _MAX_TEMPORARY_FILE_AGE_SECONDS:
                    temporary_path.unlink()

    def get_path(self, shard: Shard) -> Path:
        spec = shard.spec
        # The key omits the path of a source file, because `spec.version` covers its content.
        target = spec.target if spec.source is None else spec.target.rpartition(":")[2]
        settings = [spec.options, asdict(spec.preprocessing), shard.levels]
        components = [spec.name, target, *settings, spec.version, _get_code_version()]
        time_zone = shard.grid.series.time_zone
        if time_zone is not None and spec.kind != "local" and not spec.is_built_in:
            # These models can read the time zone, which the data key does not cover.
            components.append(time_zone)
        # Parquet readers skip directories whose names start with a dot or an underscore.
        safe_name = re.sub(r"[^A-Za-z0-9]+", "-", spec.name).strip("-")[:40] or "model"
        return self.directory / f"{safe_name}-{_compute_key(*components)}" / f"{shard.label}.parquet"

    def write_shard(self, shard: Shard, result: TaskResult) -> None:
        with replace_atomically(self.get_path(shard)) as temporary_path:
            pq.write_table(_build_table(shard, result), temporary_path, **_PARQUET_OPTIONS)


def read_shard(path: Path, shard: Shard) -> TaskResult | None:
    """Read the stored result. Return None if the file is missing, corrupt or marked for a retry."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            metadata = json.loads((file.schema_arrow.metadata or {})[b"forecomb"])
            if (
                metadata["format"] != STORE_FORMAT
                or metadata["shard"] != shard.label
                or not metadata["lasting"]
            ):
                return None
            # Read every column, so that all page checksums are verified.
            table = file.read(use_threads=False)
        rows = shard.grid.build_rows(shard.series_indices, shard.origin_indices)
        row_forecasts = table["forecast"].to_numpy().reshape(len(rows.ds))
        flat_quantiles = pc.list_flatten(table["quantiles"]).to_numpy()
        row_quantiles = (
            flat_quantiles.reshape(len(rows.ds), len(shard.levels)) if len(flat_quantiles) else None
        )
        row_failures = table["failure"]
    except OSError, pa.ArrowException, KeyError, ValueError:
        return None
    forecasts = np.full((len(shard.series_indices), len(shard.origin_indices), shard.grid.horizon), np.nan)
    forecasts[rows.cell_indices] = row_forecasts
    quantiles = None
    if row_quantiles is not None:
        quantiles = np.full((len(shard.levels), *forecasts.shape), np.nan)
        quantiles[:, *rows.cell_indices] = row_quantiles.T
    failed_rows = np.flatnonzero(np.isnan(row_forecasts))
    failed_cells = rows.series_index[failed_rows], rows.origin_index[failed_rows]
    reasons = np.full(forecasts.shape[:2], None)
    reasons[failed_cells] = row_failures.take(failed_rows).to_pylist()
    return TaskResult(forecasts, reasons.ravel().tolist(), quantiles)


def _build_table(shard: Shard, result: TaskResult) -> pa.Table:
    grid, spec = shard.grid, shard.spec
    rows = grid.build_rows(shard.series_indices, shard.origin_indices)
    forecast = result.forecasts[rows.cell_indices]
    quantiles = np.empty((len(forecast), 0))
    if result.quantiles is not None:
        quantiles = result.quantiles[:, *rows.cell_indices].T
    levels = np.broadcast_to(shard.levels[: quantiles.shape[1]], quantiles.shape)
    grid_series_index = shard.series_indices[rows.series_index]
    grid_origin_index = shard.origin_indices[rows.origin_index]
    ids = pa.array([str(series_id) for series_id in grid.series.ids[shard.series_indices]])
    reasons = pa.array(result.failure_reasons, pa.string())
    period_type = pa.timestamp("ns") if grid.series.has_dates else pa.int64()
    with np.errstate(over="ignore"):
        absolute_error = np.abs(rows.y - forecast)
        columns = {
            "unique_id": ids.take(rows.series_index),
            "model": pa.repeat(spec.name, len(forecast)),
            "origin": np.array(grid.origins)[grid_origin_index],
            "cutoff": pa.array(rows.cutoff, period_type),
            "ds": pa.array(rows.ds, period_type),
            "step": rows.step_index + 1,
            "y": rows.y,
            "forecast": forecast,
            "absolute": absolute_error,
            "squared": absolute_error**2,
            "smape": PercentError().compute_values(rows.y, forecast[None])[0],
            "scaled": absolute_error / grid.scales[grid_series_index, grid_origin_index],
            "failure": reasons.take(rows.series_index * len(shard.origin_indices) + rows.origin_index),
            "levels": _build_list_array(levels),
            "quantiles": _build_list_array(quantiles),
        }
    metadata = {
        "format": STORE_FORMAT,
        "shard": shard.label,
        "lasting": result.is_reusable,
        "model": {"target": spec.target, "options": spec.options, **asdict(spec.preprocessing)},
        "versions": f"{_get_code_version()} {spec.version}",
        "seed": grid.seed,
    }
    return pa.table(columns, metadata={"forecomb": json.dumps(metadata)})


def _build_list_array(matrix: Floats) -> pa.ListArray:
    """Convert each row of `matrix` to a list, so that all shards have the same schema for any `levels`."""
    offsets = matrix.shape[1] * np.arange(len(matrix) + 1, dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


def _get_code_version() -> str:
    return f"forecomb {forecomb.__version__}.{LOCAL_ADAPTER_REVISION}"


def _compute_key(*components: Any) -> str:
    return hashlib.sha256(json.dumps(components, sort_keys=True).encode()).hexdigest()[:20]
