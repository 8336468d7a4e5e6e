"""Express a hub's pmf and cdf outputs as probabilities of categories, and find the observed categories."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from forecomb.tables.hubs.files import (
    VALUE_COLUMNS,
    compute_group_indices,
    list_labels,
    map_labels,
    normalize_number,
)
from forecomb.tables.hubs.model_output import OUTPUT_COLUMNS, compute_forecast_indices, raise_if_any_row
from forecomb.tables.parsing.categories import SUM_TOLERANCE

UPPER_TAIL = "above the last threshold"
"""The category that completes the bins of a cdf. Each other bin is labelled by its upper threshold."""

# A member's cdf may decrease, or leave [0, 1], by this much because of rounding.
_CDF_TOLERANCE = 1e-6


def sort_ids(labels: Sequence[str]) -> list[str]:
    """Sort quantile levels or cdf thresholds as numbers, and keep the order of any other `labels`."""
    try:
        return sorted(labels, key=float)
    except ValueError:
        return list(labels)


def list_shared_thresholds(rows: pd.DataFrame, ids: Sequence[str]) -> list[str]:
    """Return the sorted `ids` that every cdf in `rows` has."""
    counts, forecast_count = rows["output_type_id"].value_counts(), compute_forecast_indices(rows).max() + 1
    thresholds = [label for label in sort_ids(ids) if counts.get(label, 0) >= forecast_count]
    raise_if_any_row(rows, np.array([not thresholds]), "the cdfs have no threshold in common")
    return thresholds


def raise_if_pmf_is_invalid(rows: pd.DataFrame) -> None:
    values = rows["value"]
    sums = values.groupby(compute_forecast_indices(rows)).transform("sum")
    raise_if_any_row(
        rows, (values < 0) | ((sums - 1).abs() > SUM_TOLERANCE), "a pmf must be non-negative and sum to 1"
    )


def convert_cdf_to_bins(rows: pd.DataFrame, thresholds: Sequence[str]) -> pd.DataFrame:
    """Return the probability of each bin, for the cdfs in `rows` that have all the sorted `thresholds`."""
    rows = rows[rows["output_type_id"].isin(thresholds)]
    _, first_rows, forecast_index = np.unique(compute_forecast_indices(rows), True, True)
    cdf = np.full((len(first_rows), len(thresholds)), np.nan)
    cdf[forecast_index, pd.Index(thresholds).get_indexer(rows["output_type_id"])] = rows["value"]
    is_complete = ~np.isnan(cdf).any(axis=1)
    forecasts, masses = rows.iloc[first_rows[is_complete]], np.diff(cdf[is_complete], prepend=0, append=1)
    raise_if_any_row(forecasts, (masses < -_CDF_TOLERANCE).any(axis=1), "a cdf must increase, within [0, 1]")
    bins = [*thresholds, UPPER_TAIL]
    return forecasts.iloc[np.arange(len(forecasts)).repeat(len(bins))].assign(
        output_type_id=pd.Categorical.from_codes(np.tile(np.arange(len(bins)), len(forecasts)), bins),
        value=masses.clip(0).ravel(),
    )


def find_observed_categories(target_rows: pd.DataFrame, categories: Sequence[str]) -> pd.DataFrame:
    """Return the labels of `target_rows` with a column `y`, which holds one of `categories`.

    `target_rows` hold an oracle's indicators, or numeric observations. The bins of a cdf end in `UPPER_TAIL`.
    """
    value_name = next(name for name in reversed(VALUE_COLUMNS) if name in target_rows)
    rows = target_rows[target_rows[value_name].notna()]
    values, is_cdf = rows[value_name], categories[-1] == UPPER_TAIL
    keys = rows.drop(columns=[*OUTPUT_COLUMNS, *VALUE_COLUMNS], errors="ignore")
    if "output_type" in rows and {"pmf", "cdf"} & set(list_labels(rows["output_type"])):
        indices = pd.Index(categories).get_indexer(map_labels(rows["output_type_id"], normalize_number))
        is_observed = (indices >= 0) & (values == 1)
        if is_cdf:
            # The observed bin is the first whose indicator is 1, provided that the previous one is 0.
            groups = compute_group_indices(keys, list(keys.columns))
            zero_counts = ((indices >= 0) & (values == 0)).groupby(groups).transform("sum").to_numpy()
            is_tail = (indices == len(categories) - 2) & (zero_counts == len(categories) - 1)
            is_observed = (is_observed & (indices == zero_counts)) | is_tail
            indices = indices + is_tail
    elif is_cdf:
        thresholds = pd.to_numeric(pd.Series(categories[:-1]), errors="coerce")
        indices = np.searchsorted(thresholds, values)
        is_observed = np.full(len(rows), not thresholds.hasnans)
    else:
        # Numbers are categories only if every one of them is, as for a count with a pmf.
        indices = pd.Index(categories).get_indexer([normalize_number(str(value)) for value in values])
        is_observed = np.full(len(rows), (indices >= 0).all())
    is_observed = np.asarray(is_observed)
    return keys[is_observed].assign(y=np.array(categories, object)[indices[is_observed]]).drop_duplicates()
