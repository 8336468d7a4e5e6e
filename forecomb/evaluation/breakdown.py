"""A leaderboard for each group of rows, such as each horizon step or each planner."""

import math

import numpy as np
import pandas as pd

from forecomb.errors import InputError
from forecomb.evaluation.evaluate import Evaluation
from forecomb.evaluation.leaderboard import compute_series_scores
from forecomb.evaluation.resampling import build_bootstrap_samples
from forecomb.tables.columns.names import format_names

MAX_GROUP_COUNT = 10_000


def encode_groups(labels: pd.DataFrame) -> pd.Series:
    """Number the distinct rows of `labels` in sorted order. Missing labels form a group, which is last."""
    group_index = labels.groupby(list(labels), dropna=False, observed=True).ngroup()
    if (group_count := group_index.max() + 1) > MAX_GROUP_COUNT:
        raise InputError(
            f"by={format_names(list(labels))} gives {group_count:,} groups, above the limit of "
            f"{MAX_GROUP_COUNT:,}."
        )
    return group_index


def build_group_leaderboards(
    evaluation: Evaluation, labels: pd.DataFrame, against: str | None, *, max_groups: int | None = None
) -> pd.DataFrame:
    """Concatenate one leaderboard per distinct row of `labels`, with significance tests if `against` is set.

    `labels` has a row for each of `evaluation.rows`, and its columns lead the result. `max_groups` selects
    evenly spaced groups.
    """
    group_index = encode_groups(labels).to_numpy()
    groups = np.split(np.argsort(group_index, kind="stable"), np.bincount(group_index).cumsum()[:-1])
    groups = groups[:: math.ceil(len(groups) / (max_groups or len(groups)))]
    leaderboards = pd.concat(
        [_build_leaderboard(evaluation.take_rows(row_indices), against) for row_indices in groups],
        ignore_index=True,
    )
    if conflicts := [name for name in labels if name in leaderboards]:
        raise InputError(
            f"The leaderboard has a column {conflicts[0]!r}, so rename that column of the input."
        )
    first_rows = np.repeat([row_indices[0] for row_indices in groups], len(evaluation.names))
    return pd.concat([labels.iloc[first_rows].reset_index(drop=True), leaderboards], axis=1)


def _build_leaderboard(evaluation: Evaluation, against: str | None) -> pd.DataFrame:
    scores = compute_series_scores(evaluation)
    if against is None:
        return scores.build_leaderboard()
    return scores.test_significance(build_bootstrap_samples(evaluation), against)[0]
