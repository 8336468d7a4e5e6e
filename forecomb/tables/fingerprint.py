"""A content hash of a set of series."""

import hashlib
import json

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.series import Series


def compute_fingerprint(series: Series, *extra_arrays: Floats) -> str:
    """Return the hexadecimal SHA-256 of the ids, periods, values, season lengths and `extra_arrays`."""
    header = [
        [str(series_id) for series_id in series.ids],
        bool(series.dated),
        [int(season_length) for season_length in series.seasons],
        [values.shape for values in extra_arrays],
    ]
    digest = hashlib.sha256(json.dumps(header).encode())
    for integers in (series.offsets, series.ds):
        digest.update(np.ascontiguousarray(integers, "<i8").data)
    for values in (series.observed, *extra_arrays):
        digest.update(np.ascontiguousarray(values, "<f8").ravel().data)
    return digest.hexdigest()
