"""Take the context of a backtest's rows from the covariates of its raw series."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, compute_segment_indices
from forecomb.data.context import encode_context_labels
from forecomb.data.panel import Panel
from forecomb.data.series import Series
from forecomb.errors import InputError
from forecomb.tables.columns.names import format_names
from forecomb.tables.options import format_option


def check_context_covariates(series: Series, names: Sequence[str]) -> None:
    """Raise `InputError` unless each of `names` is a covariate of `series` that is known in advance."""
    covariates = series.covariates
    valid_names = [] if covariates is None else [*covariates.known_names, *covariates.static_names]
    for name in names:
        if name not in valid_names:
            raise InputError(
                f"{format_option('context_cols')} names {name!r}, which is not among the covariates known in "
                f"advance: {format_names(valid_names) or 'none'}. Give it in {format_option('future')}."
            )


def look_up_context(rows: Panel, series: Series, names: Sequence[str]) -> Floats:
    """Return the covariates `names` (n_names, n_rows) at the periods of `rows`, a backtest of `series`."""
    covariates = series.covariates
    assert covariates is not None
    periods = pd.MultiIndex.from_arrays([compute_segment_indices(series.offsets), series.ds])
    positions = periods.get_indexer(pd.MultiIndex.from_arrays([rows.owner, rows.ds]))
    is_future = positions < 0
    context = np.empty((len(names), rows.n_rows))
    for name, values in zip(names, context, strict=True):
        if name in covariates.static_names:
            values[:] = covariates.static[rows.owner, covariates.static_names.index(name)]
        else:
            index = covariates.known_names.index(name)
            values[:] = covariates.known[positions, index]
            values[is_future] = covariates.ahead[rows.owner[is_future], rows.step[is_future] - 1, index]
        if labels := covariates.categorical.get(name):
            is_present = ~np.isnan(values)
            values[is_present] = encode_context_labels(labels)[values[is_present].astype(np.int64)]
    return context
