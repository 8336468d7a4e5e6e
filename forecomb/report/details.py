"""The parts of a report section that are computed from the scored rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.attribution.redundancy import RedundancyAnalysis, analyze_redundancy, find_closest_substitutes
from forecomb.evaluation.breakdown import build_group_leaderboards
from forecomb.evaluation.evaluate import Evaluation
from forecomb.report.plots import plot_evaluation
from forecomb.report.section import RedundancySummary, Section
from forecomb.scoring.probabilities import replace_probabilities_with_scores
from forecomb.tables.time.encoding import TimeEncoding

_MAX_MODEL_COLUMNS = 16
_MAX_FAILURE_MESSAGES = 20
_MAX_HORIZON_STEPS = 60


def add_details(section: Section, evaluation: Evaluation, time_encoding: TimeEncoding) -> Section:
    """Return `section` with its per-step leaderboards, figures, weights, redundancy and failures."""
    step_leaderboards = None
    if np.ptp(evaluation.rows.step):
        steps = pd.DataFrame({"step": evaluation.rows.step})
        step_leaderboards = build_group_leaderboards(
            evaluation, steps, section.against, max_groups=_MAX_HORIZON_STEPS
        )
    failures = list(_describe_failures(evaluation))
    if len(failures) > _MAX_FAILURE_MESSAGES:
        failures[_MAX_FAILURE_MESSAGES:] = [f"And {len(failures) - _MAX_FAILURE_MESSAGES:,} more."]
    history = replace_probabilities_with_scores(evaluation.task.history).points()
    has_model_pairs = history.n_rows > 0 and len(history.models) > 1
    return replace(
        section,
        step_leaderboards=step_leaderboards,
        figures=dict(plot_evaluation(evaluation, section, step_leaderboards, time_encoding)),
        weights=_tabulate_weights(evaluation, section.leaderboard),
        redundancy=summarize_redundancy(analyze_redundancy(history)) if has_model_pairs else None,
        failures=failures,
    )


def _describe_failures(evaluation: Evaluation) -> Iterator[str]:
    for name, result in evaluation.results.items():
        if result.outlier_count:
            yield f"{name} excluded {result.outlier_count:,} forecasts as outliers."
    for name, forecasts in zip(evaluation.names, evaluation.rows.forecasts, strict=True):
        if missing_count := np.isnan(forecasts).sum():
            yield f"{name} has no forecast for {missing_count:,} of the {len(forecasts):,} scored rows."


def _tabulate_weights(evaluation: Evaluation, leaderboard: pd.DataFrame) -> pd.DataFrame:
    """Return the mean weights (n_methods, n_models).

    Methods are in `leaderboard` order. Models are sorted by the featured method's absolute weight, and those
    beyond `_MAX_MODEL_COLUMNS` are summed into one column.
    """
    rows = evaluation.task.rows
    is_scored = rows.lengths > 0
    means = {name: result.weights[:, is_scored].mean(axis=1) for name, result in evaluation.results.items()}
    featured_method = evaluation.names[0]
    weights = pd.DataFrame(means, list(rows.models)).sort_values(featured_method, key=abs, ascending=False)
    if len(remainder := weights[_MAX_MODEL_COLUMNS:]):
        remainder_sum = remainder.sum().to_frame(f"{len(remainder)} others").T
        weights = pd.concat([weights[:_MAX_MODEL_COLUMNS], remainder_sum])
    return weights.filter(leaderboard["method"]).T


def summarize_redundancy(analysis: RedundancyAnalysis) -> RedundancySummary:
    """Arrange `analysis` for the report, with the groups in descending order of total race credit."""
    models = analysis.models
    table = analysis.to_frame().set_index("model")
    nearest_indices = find_closest_substitutes(analysis.corr)
    nearest_correlations = analysis.corr[range(len(nearest_indices)), nearest_indices]
    # The index -1 means that a model has no substitute, and selects "".
    table["nearest"] = pd.Series(np.array([*models, ""])[nearest_indices], models)
    table["correlation"] = pd.Series(nearest_correlations, models).where(nearest_indices >= 0)
    credit_losses = pd.DataFrame(-analysis.jacobian, models, models).clip(lower=0)
    table["competitor"] = credit_losses.idxmax().where(credit_losses.max() > 0, "")
    table["group_credit"] = table.groupby("group")["credit"].transform("sum")
    table = table.sort_values(["group_credit", "group", "credit"], ascending=False, kind="stable")
    table["group"] = pd.factorize(table["group"])[0] + 1
    top_models = table.index[table["credit"].rank(ascending=False, method="first") <= _MAX_MODEL_COLUMNS]
    return RedundancySummary(
        table=table,
        correlations=pd.DataFrame(analysis.corr, models, models).loc[top_models, top_models],
        substitute_groups=[list(names) for names in table.groupby("group").groups.values() if len(names) > 1],
        droppable_models=list(table.index[table["droppable"]]),
    )
