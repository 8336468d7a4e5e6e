"""Assign series to the groups that share statistics, and sample a bounded number of series per group.

The sample is a priority sample (Duffield, Lund and Thorup, 2007), so weighted sums over it are unbiased.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Bools, Floats, Ints, compute_offsets
from forecomb.data.panel import Panel

# The sample size, which is divided evenly among the groups.
MAX_POOLED_SERIES = 25_000
# However many groups there are, each keeps this many series, or about 1/8 of the sample size if that is less.
_MIN_GROUP_QUOTA = 50


@dataclass(frozen=True)
class SeriesGroups:
    """The groups of a panel and their sampled series. A panel without group labels is one group."""

    group_count: int
    group_index: Ints
    """Shape (n_series,): the group index of each series."""
    sampled_series: Ints
    """The indices of the sampled series, ascending."""
    sample_weights: Floats
    """The sample weight of each sampled series."""

    def split_by(self, mask: Bools) -> SeriesGroups:
        """Split each group g into 2g + 1 for the series in `mask` (n_series,), and 2g for the others."""
        return replace(self, group_count=2 * self.group_count, group_index=2 * self.group_index + mask)


@dataclass(frozen=True, eq=False)
class _SeriesKey:
    """A cache key that compares its arrays by identity. Row subsets of one panel share these arrays."""

    ids: NDArray
    groups: NDArray | None
    importance: Floats | None

    def __hash__(self) -> int:
        return id(self.ids)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _SeriesKey)
            and self.ids is other.ids
            and self.groups is other.groups
            and self.importance is other.importance
        )


class _Ranking(NamedTuple):
    """The series' sampling order. Arrays have the shape (n_series,)."""

    group_count: int
    group_index: Ints
    priority: Floats
    rank: Ints
    """The zero-based rank of `priority` within the group."""

    def compute_quota(self, sample_size: int) -> int:
        """Return the number of series to sample from each group."""
        return max(sample_size // self.group_count, min(sample_size // 8 + 1, _MIN_GROUP_QUOTA))


def group_series(panel: Panel, max_series: int | None = None) -> SeriesGroups:
    """Group the series of `panel`, and sample about `max_series` of them, or the default sample size."""
    ranking = _rank_series(_SeriesKey(panel.ids, panel.groups, panel.importance))
    quota = ranking.compute_quota(min(max_series or MAX_POOLED_SERIES, MAX_POOLED_SERIES))
    is_first_excluded = ranking.rank == quota
    thresholds = np.full(ranking.group_count, np.inf)
    thresholds[ranking.group_index[is_first_excluded]] = ranking.priority[is_first_excluded]
    sampled_series = np.flatnonzero(ranking.rank < quota)
    weights = compute_sample_weights(panel, sampled_series, thresholds[ranking.group_index[sampled_series]])
    return SeriesGroups(ranking.group_count, ranking.group_index, sampled_series, weights)


def select_pooled_series(panel: Panel) -> Ints:
    """Return the series that determine all pooled statistics: each group's sample and first excluded series.

    Any subset of `panel` that contains them has the same sample and sample weights.
    """
    ranking = _rank_series(_SeriesKey(panel.ids, panel.groups, panel.importance))
    return np.flatnonzero(ranking.rank <= ranking.compute_quota(MAX_POOLED_SERIES))


def compute_sampling_priorities(panel: Panel | _SeriesKey, series: Ints | slice = slice(None)) -> Floats:
    """Return u / importance for `series`, where u in (0, 1] is a hash of the id. The lowest are sampled."""
    hashes = pd.util.hash_array(np.asarray(panel.ids[series], object), categorize=False)
    uniform = (hashes + 1.0) / 2.0**64
    with np.errstate(divide="ignore"):
        return uniform if panel.importance is None else uniform / panel.importance[series]


def compute_sample_weights(panel: Panel, sampled_series: Ints, threshold: Floats | float) -> Floats:
    """Return max(importance, 1 / threshold), where `threshold` is the lowest priority not sampled."""
    importance = (
        np.ones(len(sampled_series)) if panel.importance is None else panel.importance[sampled_series]
    )
    return np.maximum(importance, 1 / np.asarray(threshold))


@lru_cache(4)
def _rank_series(key: _SeriesKey) -> _Ranking:
    series_count = len(key.ids)
    if key.groups is None:
        group_index = np.zeros(series_count, np.int64)
    else:
        group_index = pd.factorize(key.groups, sort=True, use_na_sentinel=False)[0].astype(np.int64)
    group_sizes = np.bincount(group_index, minlength=1)
    priority = compute_sampling_priorities(key)
    order = np.lexsort((priority, group_index))
    rank = np.empty(series_count, np.int64)
    rank[order] = np.arange(series_count) - compute_offsets(group_sizes)[group_index[order]]
    return _Ranking(len(group_sizes), group_index, priority, rank)
