"""Download and parsing of the M4 competition's files, with datasetsforecast's URLs and directory layout."""

import logging
from http import HTTPStatus
from pathlib import Path

import numpy as np
import pandas as pd
import requests
import tenacity
from numpy.typing import NDArray

from forecomb.arrays import Floats
from forecomb.atomic import replace_atomically
from forecomb.errors import InputError
from forecomb.progress_bar import ProgressBar

TIMEOUT_SECONDS = 30.0
"""A download fails after this long without receiving data."""
MAX_ATTEMPTS = 3
RETRY_WAIT = tenacity.wait_exponential(multiplier=2, exp_base=4)
"""2 seconds before the second attempt and 8 seconds before the third."""

_BYTES_PER_MEGABYTE = 1 << 20

logger = logging.getLogger("forecomb")


def read_m4(group: str, split: str, data_dir: Path) -> tuple[NDArray, Floats]:
    """Read the "train" or "test" file of `group`, and download it first if it is missing.

    Return the ids (n_series,) and the values (n_series, max_length), right-padded with NaN.
    """
    path = data_dir / "m4" / "datasets" / f"{group}-{split}.csv"
    if path.exists():
        return _parse_file(path, f"{path} is not an M4 file. Delete it to download it again.")
    return _download(path, split)


def _parse_file(path: Path, error_message: str) -> tuple[NDArray, Floats]:
    try:
        table = pd.read_csv(path, engine="pyarrow")
        ids = table.pop("V1").astype(str).to_numpy(object)
        return ids, table.to_numpy(np.float64)
    except (ValueError, LookupError, OSError) as error:
        raise InputError(f"{error_message} ({str(error)[:200]})") from error


def _download(path: Path, split: str) -> tuple[NDArray, Floats]:
    """Download and parse a file. Create `path` only if both succeed."""
    url = f"{_get_base_url()}/{split.capitalize()}/{path.name}"
    hint = f"Check the connection, or copy the file to {path} manually."
    # urllib3's `Retry` does not cover a failure while the response body is being streamed.
    call_with_retries = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=RETRY_WAIT,
        retry=tenacity.retry_if_exception(_is_retryable),
        before_sleep=lambda _: logger.warning(f"The download of {path.name} failed. Retrying."),
        reraise=True,
    )
    with replace_atomically(path) as temporary_path:
        try:
            call_with_retries(_fetch_url, url, temporary_path)
        except requests.RequestException as error:
            raise InputError(f"Cannot download {url}. {hint} ({error})") from error
        return _parse_file(temporary_path, f"The download of {url} is not an M4 file. {hint}")


def _get_base_url() -> str:
    # Importing datasetsforecast configures the root logger unless that already has a handler.
    null_handler = logging.NullHandler()
    logging.root.addHandler(null_handler)
    try:
        from datasetsforecast.m4 import M4
    finally:
        logging.root.removeHandler(null_handler)
    return M4.source_url.rstrip("/")


def _is_retryable(error: BaseException) -> bool:
    if not isinstance(error, requests.RequestException):
        return False
    return error.response is None or error.response.status_code != HTTPStatus.NOT_FOUND


def _fetch_url(url: str, path: Path) -> None:
    """Stream `url` to `path`. datasetsforecast's own downloader is not used because it has no timeout."""
    with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        response.raise_for_status()
        chunks = response.iter_content(_BYTES_PER_MEGABYTE)
        file.writelines(ProgressBar(chunks, url.rpartition("/")[2], unit="MB", disable=None))
