"""`Hierarchy`: which series are sums of which others."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Ints
from forecomb.errors import InputError
from forecomb.tables.columns.names import format_names, normalize_column_name
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import DEFAULT_TABLE_OPTIONS

COLUMN_NAMES = ("parent", "leaf")


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """Each parent is the sum of its leaves. No series is both, and a leaf may have any number of parents."""

    ids: NDArray
    """Shape (n_nodes,): the series ids as text, sorted."""
    parents: Ints
    leaves: Ints
    """Shape (n_edges,): indices into `ids`, sorted by parent and then by leaf."""

    @classmethod
    def from_edges(cls, parent_ids: NDArray, child_ids: NDArray) -> Self:
        """Build the hierarchy of edges whose children are leaves, or parents that stand for their leaves."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        codes, ids = pd.factorize(np.concatenate([parent_ids, child_ids]), sort=True)
        parents, children = codes.reshape(2, -1)
        # A summing matrix lists each leaf as its own parent.
        parents, children = parents[parents != children], children[parents != children]
        if not len(parents):
            raise InputError("`hierarchy` has no row whose `parent` differs from its `leaf`.")
        edges = csr_array((np.ones(len(parents), bool), (parents, children)), shape=(len(ids), len(ids)))
        components = connected_components(edges, connection="strong")[1]
        if (is_cyclic := np.bincount(components)[components] > 1).any():
            raise InputError(f"`hierarchy` has a cycle through {format_names(ids[is_cyclic].tolist())}.")
        while (descendants := edges + edges @ edges).nnz > edges.nnz:
            edges = descendants
        edges.sort_indices()
        ancestors, nodes = np.array(edges.nonzero(), np.int64)
        is_leaf = ~np.isin(nodes, parents)
        return cls(ids, ancestors[is_leaf], nodes[is_leaf])

    def __repr__(self) -> str:
        return f"<hierarchy of {len(self.ids):,} series>"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"parent": self.ids[self.parents], "leaf": self.ids[self.leaves]})


def read_hierarchy(source: Any) -> Hierarchy:
    """Read a frame or a file with the columns `parent` and `leaf`, which hold series ids."""
    if isinstance(source, Hierarchy):
        return source
    try:
        table = InputTable(source, DEFAULT_TABLE_OPTIONS)
    except InputError as error:
        raise InputError(f"Cannot read `hierarchy`. {error}") from error
    names = {normalize_column_name(name): name for name in table.columns}
    if not names.keys() >= set(COLUMN_NAMES):
        raise InputError(
            f"`hierarchy` requires the columns 'parent' and 'leaf', but has {format_names([*table.columns])}."
        )
    columns = []
    for name in COLUMN_NAMES:
        texts, codes = table.encode_labels(names[name])
        if (is_empty := texts[codes] == "").any():
            location = table.format_row(int(is_empty.argmax()))
            raise InputError(f"Column {name!r} of `hierarchy` is empty in {location}.")
        columns.append(texts[codes])
    return Hierarchy.from_edges(*columns)
