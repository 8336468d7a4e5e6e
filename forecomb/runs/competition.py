"""The M4 competition's scoring protocol: errors relative to Naive2, per group and over all series."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.data.panel import Panel
from forecomb.distributions.levels import RequestedLevels
from forecomb.evaluation.leaderboard import SeriesScores, concatenate_scores
from forecomb.evaluation.task import Task, choose_scored_levels
from forecomb.report.section import Section, build_section
from forecomb.runs.groups import format_group_title
from forecomb.scoring.bootstrap import ScoreSample
from forecomb.scoring.metrics import (
    METRICS,
    OWA,
    Metric,
    RelativeMetric,
    build_interval_metrics,
    build_quantile_metrics,
    resolve_metric,
)
from forecomb.scoring.naive2 import naive2
from forecomb.tables.datasets import DATASETS, get_group_names

TOTAL_GROUP = "Total"
_LEADING_COLUMNS = ["dataset", "group", "method", "n_series", "smape", "mase", "owa"]
_NO_LEVELS = RequestedLevels()


class GroupLabels(NamedTuple):
    """The values of the columns `dataset`, `group` and `complete` in scores.csv."""

    dataset: str
    group: str
    is_complete: bool
    """Whether all series of the group are scored on the official test period."""


def build_competition_task(
    history: Panel, rows: Panel, requested_levels: RequestedLevels = _NO_LEVELS, metric: str | None = None
) -> Task:
    """Build the task of forecasting `rows` from the end of `rows.series`, ranked by `metric` or by OWA."""
    assert rows.series is not None
    metrics: dict[str, Metric | RelativeMetric] = {
        "owa": OWA,
        "smape": METRICS["smape"],
        "mase": METRICS["mase"],
    }
    for percent in requested_levels.percents:
        metrics |= build_interval_metrics(percent)
    levels = choose_scored_levels(requested_levels.levels, metric)
    metrics |= build_quantile_metrics(levels)
    if metric not in (None, "owa"):
        metrics = dict([resolve_metric(metric, None, levels)]) | metrics
    benchmark = naive2(rows.series, int(rows.step.max()))[rows.owner, rows.step - 1]
    return Task(history, rows, metrics, benchmark)


def get_period_name(validation: bool) -> str:
    return "validation period" if validation else "test period"


def build_group_section(
    scores: SeriesScores,
    samples: list[ScoreSample],
    scope: str,
    labels: GroupLabels,
    against: str | None = None,
) -> Section:
    """Build the section of a group, with the columns of scores.csv. There, `n_missing` counts series."""
    section = build_section(format_group_title(labels.dataset, labels.group), scope, scores, samples, against)
    incomplete_series = dict(zip(scores.names, np.count_nonzero(scores.missing_counts, axis=1), strict=True))
    leaderboard = section.leaderboard.assign(
        dataset=labels.dataset,
        group=labels.group,
        n_series=np.count_nonzero(scores.row_counts),
        n_missing=section.leaderboard["method"].map(incomplete_series),
        complete=labels.is_complete,
    )
    columns = [*_LEADING_COLUMNS, *leaderboard.columns.drop(_LEADING_COLUMNS)]
    return replace(section, leaderboard=leaderboard[columns])


def build_total_section(group_scores: list[SeriesScores], sections: list[Section]) -> Section | None:
    """Build the section over all series, or return None unless every group of the data set is complete."""
    leaderboards = pd.concat([section.leaderboard for section in sections])
    dataset = leaderboards["dataset"].iloc[0]
    if "complete" not in leaderboards or dataset not in DATASETS:
        return None
    if set(leaderboards["group"][leaderboards["complete"]]) != set(get_group_names(dataset)):
        return None
    scores = concatenate_scores(group_scores)
    scope = f"all {len(scores.row_counts):,} series, test period"
    labels = GroupLabels(dataset, TOTAL_GROUP, is_complete=True)
    return build_group_section(
        scores, [scores.samples[scores.ranking_metric]], scope, labels, sections[0].against
    )
