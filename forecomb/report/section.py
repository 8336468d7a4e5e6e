"""The report's content for one leaderboard. It holds no reference to the scored rows."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import pandas as pd

from forecomb.errors import InputError
from forecomb.evaluation.leaderboard import SeriesScores
from forecomb.report.text import LeaderboardMetadata, join_with_and
from forecomb.scoring.bootstrap import ScoreSample
from forecomb.scoring.significance_results import SignificanceResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class RedundancySummary(TypedDict):
    """The report's tables of model redundancy."""

    table: pd.DataFrame
    """One row per model, sorted so that each group of substitutes is contiguous."""
    correlations: pd.DataFrame
    """The loss correlations of the models with the highest race credit."""
    substitute_groups: list[list[str]]
    droppable_models: list[str]


@dataclass(frozen=True)
class Section:
    """A leaderboard with its significance tests, and optionally the details from `add_details`."""

    title: str
    scope: str
    """A description of the scored data, such as "300 of 645 series, test period"."""
    metric: str
    """The column that determines the ranking."""
    leaderboard: pd.DataFrame
    """One row per forecaster, best first, with significance columns if tests were requested."""
    significance: SignificanceResults | None
    featured_method: str
    """The method that the conclusion and the figures describe."""
    notes: list[str] = field(default_factory=list)
    against: str | None = None
    """The benchmark that gaps are measured to, or None for the best forecaster."""
    step_leaderboards: pd.DataFrame | None = None
    group_leaderboards: pd.DataFrame | None = None
    """The result of `compare` with `by`: the columns before `method` label the groups."""
    figures: dict[str, Figure] = field(default_factory=dict)
    """The figures by kind."""
    weights: pd.DataFrame | None = None
    """Shape (n_methods, n_models): the mean weights."""
    redundancy: RedundancySummary | None = None
    failures: list[str] = field(default_factory=list)

    @property
    def scores(self) -> pd.Series:
        """The ranking metric by forecaster name, best first."""
        return self.leaderboard.set_index("method")[self.metric]

    @property
    def metadata(self) -> LeaderboardMetadata:
        return LeaderboardMetadata(
            title=self.title, scope=self.scope, metric=self.metric, against=self.against, notes=self.notes
        )


def build_section(
    title: str,
    scope: str,
    scores: SeriesScores,
    samples: list[ScoreSample] | None,
    against: str | None = None,
) -> Section:
    """Build the section for `scores`, with significance tests on `samples` unless that is None."""
    metric = scores.ranking_metric
    if samples is None:
        leaderboard, significance = scores.build_leaderboard(), None
    else:
        leaderboard, significance = scores.test_significance(samples, against)
    ranking_scores = leaderboard.set_index("method")[metric]
    if against is not None and np.isnan(ranking_scores[against]) and ranking_scores.notna().any():
        raise InputError(f"against={against!r} has no {metric} on {title}, so it cannot be the benchmark.")
    notes = []
    if scores.unscaled_count:
        notes.append(
            f"{scores.unscaled_count:,} series are constant or too short to have a scale, and are excluded "
            "from the scaled metrics."
        )
    if scores.point_methods:
        notes.append(
            f"These methods have no form for quantiles: {join_with_and(scores.point_methods)}. They combine "
            "the point forecasts, and their quantiles are estimated from their past errors."
        )
    if scores.point_weighted_methods:
        notes.append(
            "These methods mostly weight models that have no quantiles, so their quantiles are estimated "
            f"from their past errors: {join_with_and(scores.point_weighted_methods)}."
        )
    return Section(title, scope, metric, leaderboard, significance, scores.names[0], notes, against)


def describe_walk_forward_scope(scores: SeriesScores) -> str:
    """Return the `Section.scope` of a walk-forward evaluation."""
    series_count, row_count = np.count_nonzero(scores.row_counts), scores.row_counts.sum()
    return f"{series_count:,} series, {row_count:,} forecasts out of sample"
