"""The encoding of `Panel.context`: one float per cell, which is a number, a label's code, or NaN.

A label's code is a hash of its text, in a range that no number may use. So the tables of one history share
no dictionary, and a later cell cannot change the encoding of an earlier one. Saved combiners store the codes.
"""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from forecomb.arrays import Bools, Floats

MAX_CONTEXT_MAGNITUDE = 1e30
_MIN_LABEL_CODE = 2.0**1000


def encode_context_labels(texts: Iterable[str]) -> Floats:
    """Return the code of each of `texts`: 2¹⁰⁰⁰ · (1 + u), where u in [0, 1) is a 48-bit hash."""
    hashes = [int.from_bytes(blake2b(text.encode(), digest_size=6).digest()) for text in texts]
    return _MIN_LABEL_CODE * (1 + np.array(hashes, np.float64) / 2.0**48)


def is_context_label(context: Floats) -> Bools:
    return context >= _MIN_LABEL_CODE


def get_context_numbers(context: Floats) -> Floats:
    """Return `context` with NaN in place of the labels."""
    return np.where(is_context_label(context), np.nan, context)
