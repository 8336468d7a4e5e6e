"""Encode columns of labels, such as series ids and model names, by their text."""

import unicodedata
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from forecomb.arrays import Ints, mask_run_starts
from forecomb.data.merging import normalize_spelling
from forecomb.tables.columns.numbers import convert_to_texts
from forecomb.tables.columns.rows import encode_rows


class Labels(NamedTuple):
    texts: NDArray
    """The distinct labels, sorted. A missing cell is the empty string."""
    codes: Ints
    """Each row's index into `texts`."""


def read_labels(column: pd.Series) -> Labels:
    """Encode `column` by the text of its cells, so that 1, 1.0 and '1' are one label and '007' is another."""
    codes, first_rows = encode_rows([column])
    texts = _format_labels(column.iloc[first_rows]).fill_null("")
    ranks = pc.rank(texts, tiebreaker="dense").to_numpy().astype(np.int64) - 1
    sorted_texts = np.empty(ranks.max() + 1, object)
    sorted_texts[ranks] = texts.to_numpy(zero_copy_only=False)
    return Labels(sorted_texts, ranks[codes])


def _format_labels(values: pd.Series) -> pa.Array:
    if values.dtype.kind in "iu":
        return pa.array(values).cast(pa.large_string())
    if pd.api.types.infer_dtype(values) != "string":
        cells = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in values]
        values = pd.Series(cells, dtype=object, name=values.name)
    texts = convert_to_texts(values).combine_chunks()
    if pc.all(pc.string_is_ascii(texts)).as_py():
        return texts
    # Labels that render identically must be equal, however their accents and spaces are encoded.
    normalized = [unicodedata.normalize("NFC", text or "").replace("\xa0", " ") for text in texts.to_pylist()]
    return pa.array(normalized, texts.type)


def join_labels(components: list[Labels]) -> Labels:
    """Join the labels of several columns into composite labels such as 'store/item'."""
    if len(components) == 1:
        return components[0]
    row_codes, first_rows = encode_rows([pd.Series(codes) for _, codes in components])
    escaped = [
        pd.Series(texts).str.replace("/", r"\/").to_numpy()[codes[first_rows]] for texts, codes in components
    ]
    texts, codes = read_labels(pd.Series(reduce(lambda left, right: left + "/" + right, escaped)))
    return Labels(texts, codes[row_codes])


def find_spelling_variants(texts: NDArray) -> list[tuple[int, int]]:
    """Return the index pairs of `texts` that differ only in case, character width or a trailing full stop."""
    codes = normalize_spelling(texts).dictionary_encode().indices.to_numpy()
    order = np.argsort(codes, kind="stable")
    return [(order[index - 1], order[index]) for index in np.flatnonzero(~mask_run_starts(codes[order]))]
