"""Amazon's pretrained Chronos models. Only the process that forecasts imports torch."""

import hashlib
import os
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.backtest.forecaster import Forecaster, Forecasts
from forecomb.backtest.loading import format_exception
from forecomb.checks import check_count
from forecomb.data.covariates import Covariates
from forecomb.data.series import Series
from forecomb.errors import InputError

# Weights in any other format are pickles, which can execute code when loaded.
_CHECKPOINT_PATTERNS = ("*.json", "*.safetensors")


class Chronos(Forecaster):
    """A pretrained model that forecasts without being fitted. It needs the extra `forecomb[chronos]`.

    Parameters
    ----------
    checkpoint : str or path
        A model's name on Hugging Face, or a directory with its `config.json` and `model.safetensors`.
    revision : str, optional
        A branch, tag or commit of a model on Hugging Face. By default its latest.
    device : str, optional
        A torch device, such as "cpu" or "cuda:1". By default a CUDA GPU if there is one.
    threads : int
        The number of threads per worker process.

    Examples
    --------
    >>> pool = ["AutoETS", {"model": "Chronos", "checkpoint": "amazon/chronos-bolt-tiny"}]
    """

    adapter_revision = 2

    def __init__(
        self,
        checkpoint: str | os.PathLike[str] = "amazon/chronos-2",
        revision: str | None = None,
        device: str | None = None,
        threads: int = 1,
    ) -> None:
        check_count("threads", threads, 4096, required=True)
        if find_spec("chronos") is None:
            raise InputError('Chronos requires an extra: pip install "forecomb[chronos]".')
        directory = Path(checkpoint).expanduser()
        if directory.is_dir():
            _validate_checkpoint(directory)
            self.checkpoint, self.revision = str(directory.absolute()), _hash_checkpoint(directory)
        else:
            directory = _download_checkpoint(str(checkpoint), revision)
            _validate_checkpoint(directory)
            self.checkpoint, self.revision = str(checkpoint), directory.name
        self.device, self.threads = device, threads

    def get_pinned_options(self) -> dict[str, Any]:
        return {"checkpoint": self.checkpoint, "revision": self.revision}

    def predict(self, context: Series, horizon: int, levels: tuple[float, ...]) -> Forecasts:
        import chronos
        import torch

        torch.set_num_threads(self.threads)
        pipeline = _load_pipeline(self.checkpoint, self.revision, self.device)
        # The first generation of Chronos samples its forecasts.
        torch.manual_seed(0)
        targets = np.split(context.observed.astype(np.float32), context.offsets[1:-1])
        inputs: list[Any] = [torch.from_numpy(target) for target in targets]
        options = {}
        if isinstance(pipeline, chronos.Chronos2Pipeline | chronos.Chronos3Pipeline):
            # The series of a batch have different cutoffs, so cross-learning would be look-ahead.
            options["cross_learning"] = False
            if context.covariates is not None:
                inputs = [
                    {"target": target, **_format_covariates(context.covariates, context.offsets, index)}
                    for index, target in enumerate(inputs)
                ]
        # Outside the levels that it was trained on, a model only repeats its outermost quantile.
        trained_levels = getattr(pipeline, "quantiles", (0, 1))
        supported_levels = [level for level in levels if min(trained_levels) <= level <= max(trained_levels)]
        tensors, _ = pipeline.predict_quantiles(
            inputs, horizon, quantile_levels=[0.5, *supported_levels], **options
        )
        values = torch.stack(list(tensors)).double().numpy()
        values = values.reshape(len(context), horizon, -1).transpose(2, 0, 1)
        quantiles = np.full((len(levels), len(context), horizon), np.nan)
        quantiles[np.isin(levels, supported_levels)] = values[1:]
        return Forecasts(values[0], quantiles)


def _format_covariates(covariates: Covariates, offsets: Ints, index: int) -> dict[str, dict[str, Any]]:
    """Return the time-varying covariates of series `index` in Chronos's format: categories are strings."""

    def split_columns(names: tuple[str, ...], values: Floats) -> dict[str, Any]:
        return {
            name: column.astype(str if name in covariates.categorical else np.float32)
            for name, column in zip(names, values.T, strict=True)
            if name not in covariates.calendar
        }

    rows = slice(offsets[index], offsets[index + 1])
    known_columns = split_columns(covariates.known_names, covariates.known[rows])
    past_columns = split_columns(covariates.past_names, covariates.past[rows])
    return {
        "past_covariates": known_columns | past_columns,
        "future_covariates": split_columns(covariates.known_names, covariates.ahead[index]),
    }


@cache
def _download_checkpoint(name: str, revision: str | None) -> Path:
    """Return the model's directory in the Hugging Face cache. Its name is the commit hash."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(_CHECKPOINT_PATTERNS)))
    except Exception as error:
        raise InputError(
            f"checkpoint={name!r} is not a directory, and its download from Hugging Face failed: "
            f"{format_exception(error)}"
        ) from error


def _validate_checkpoint(directory: Path) -> None:
    config_path = directory / "config.json"
    has_chronos_config = config_path.is_file() and b'"chronos_config"' in config_path.read_bytes()
    if not (has_chronos_config and any(directory.glob("*.safetensors"))):
        raise InputError(
            f"{directory} is not a Chronos checkpoint: it must contain config.json and model.safetensors."
        )


def _hash_checkpoint(directory: Path) -> str:
    paths = sorted(path for pattern in _CHECKPOINT_PATTERNS for path in directory.glob(pattern))
    return _hash_files(tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths))


@cache
def _hash_files(files: tuple[tuple[Path, int, int], ...]) -> str:
    """Hash the contents of `(path, mtime, size)` entries. `mtime` and `size` only invalidate the cache."""
    hasher = hashlib.sha256()
    for path, _, _ in files:
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:40]


@lru_cache(4)
def _load_pipeline(checkpoint: str, revision: str, device: str | None) -> Any:
    import torch
    from chronos import BaseChronosPipeline
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    directory = checkpoint if Path(checkpoint).is_dir() else _download_checkpoint(checkpoint, revision)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return BaseChronosPipeline.from_pretrained(str(directory), device_map=device, use_safetensors=True)
