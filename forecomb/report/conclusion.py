"""The conclusion of a report: one or two sentences on the rank of the featured method."""

import numpy as np
import pandas as pd

from forecomb.evaluation.evaluate import BASELINE_METHODS
from forecomb.evaluation.leaderboard import is_comparable
from forecomb.report.section import Section
from forecomb.report.text import format_heading, format_number, join_with_and
from forecomb.scoring.significance import SCORE_RTOL


def format_conclusion(sections: list[Section]) -> str:
    """State the winner and the gaps for one section, or the featured method's rank in each of several."""
    if len(sections) == 1:
        return _describe_section(sections[0])
    featured, metric = sections[0].featured_method, format_heading(sections[0].metric)
    scored_sections = [section for section in sections if featured in _get_comparable_scores(section)]
    if not scored_sections:
        return f"{featured} has no {metric} in any group."
    titles_by_rank: dict[int, list[str]] = {}
    for section in scored_sections:
        rank = _compute_rank(_get_ranked_scores(section), featured)
        titles_by_rank.setdefault(rank, []).append(section.title)
    ranks = ", ".join(
        f"{_format_ordinal(rank)} on {join_with_and(titles)}"
        for rank, titles in sorted(titles_by_rank.items())
    )
    forecaster_count = (scored_sections[0].leaderboard["kind"] != "baseline").sum()
    sentence = f"By {metric}, of {forecaster_count} methods and models, {featured} ranks {ranks}."
    return f"{sentence} {_describe_baseline_gaps(scored_sections)}".strip()


def format_pools_conclusion(ranking: pd.DataFrame, sections: list[Section]) -> str:
    """State the featured method's position in `ranking`, the result of `rank_across_pools`."""
    ranking, featured = ranking.set_index("method"), sections[0].featured_method
    scores = ranking["geometric_mean"].dropna()
    if featured not in scores:
        return f"{featured} has no score on some of the pools."
    rank, row = _format_ordinal(_compute_rank(scores, featured)), ranking.loc[featured]
    sentence = (
        f"Over {len(sections)} pools, {featured} ranks {rank} of {len(ranking)} methods, with "
        f"{format_number(scores[featured])} of the benchmark's error, and {format_number(row['worst'])} at "
        f"worst, on {row['worst_pool']}."
    )
    return f"{sentence} {_describe_baseline_gaps(sections)}".strip()


def _describe_baseline_gaps(sections: list[Section]) -> str:
    """State the geometric mean gap to each baseline, and the number of sections where it is significant."""
    featured, clauses = sections[0].featured_method, []
    for baseline in _get_baseline_names(sections[0]):
        section_log_ratios, section_significance = [], []
        for section in sections:
            scores = _get_comparable_scores(section)
            if featured in scores and baseline in scores:
                with np.errstate(divide="ignore", invalid="ignore"):
                    section_log_ratios.append(np.log(np.divide(scores[featured], scores[baseline])))
                tests = section.significance
                section_significance.append(
                    tests is not None and tests.is_significant_difference(featured, baseline)
                )
        log_ratios = np.array(section_log_ratios)
        significant = log_ratios[np.array(section_significance, bool)]
        difference = _describe_difference(np.exp(np.nan_to_num(log_ratios).mean()), 1.0, baseline)
        clauses.append(
            f"{difference} (significantly better in {sum(significant < 0)} of {len(log_ratios)}, "
            f"worse in {sum(significant > 0)})"
        )
    return f"On average it is {join_with_and(clauses)}." if clauses else ""


def _describe_section(section: Section) -> str:
    scores, featured = _get_comparable_scores(section), section.featured_method
    metric = format_heading(section.metric)
    if scores.empty:
        return (
            f"There is no {metric} on {section.title}: no series has a scale, or the benchmark's error is 0."
        )
    ranked_scores = _get_ranked_scores(section)
    if ranked_scores.empty:
        return f"{featured} has no {metric} on {section.title}."
    is_featured_best = featured in scores and _compute_rank(ranked_scores, featured) == 1
    best = featured if is_featured_best else ranked_scores.index[0]
    sentence = f"{best} has the lowest {metric} on {section.title} ({format_number(scores[best])})"
    if len(scores) < section.leaderboard[section.metric].count():
        sentence = f"Among the forecasters that cover most rows, {sentence}"
    elif _compute_rank(scores, best) > 1:
        sentence = f"Among the requested methods and the models, {sentence}"
    if featured not in scores:
        return f"{sentence}; {featured} has no score."
    if not is_featured_best:
        rank = _format_ordinal(_compute_rank(ranked_scores, featured))
        sentence += f"; {featured} ranks {rank} of {len(ranked_scores)}"
    other_names = scores.drop(featured).index
    references = dict.fromkeys([*other_names[:1], section.against or featured, *_get_baseline_names(section)])
    gaps = join_with_and([_describe_gap(section, name) for name in references if name in other_names])
    return f"{sentence}, {gaps}." if gaps else f"{sentence}."


def _get_baseline_names(section: Section) -> list[str]:
    """Return the leaderboard names of the comparable `BASELINE_METHODS`, except the featured method."""
    is_method = section.leaderboard["kind"].isin(["combiner", "baseline"])
    methods = set(section.leaderboard["method"][is_method]) & set(_get_comparable_scores(section).index)
    candidates = (name for baseline in BASELINE_METHODS for name in (baseline, f"{baseline} (combiner)"))
    return [name for name in candidates if name in methods and name != section.featured_method]


def _get_comparable_scores(section: Section) -> pd.Series:
    """Return the scores of the forecasters that satisfy `is_comparable`, best first."""
    return section.scores[is_comparable(section.leaderboard, section.against).to_numpy()].dropna()


def _get_ranked_scores(section: Section) -> pd.Series:
    """Return the comparable scores without the added baselines, which the returned leaderboard lacks."""
    baselines = section.leaderboard["method"][section.leaderboard["kind"] == "baseline"]
    return _get_comparable_scores(section).drop(baselines, errors="ignore")


def _compute_rank(scores: pd.Series, name: str) -> int:
    """Return the 1-based rank of `name`. Scores that are equal within the tolerance share a rank."""
    return 1 + int((scores < scores[name] * (1 - SCORE_RTOL)).sum())


def _describe_gap(section: Section, reference: str) -> str:
    """Describe the featured method's score relative to that of `reference`, with its significance."""
    scores, featured = _get_comparable_scores(section), section.featured_method
    difference = _describe_difference(scores[featured], scores[reference], reference)
    if _is_tie(scores[featured], scores[reference]) or "gap" not in section.leaderboard:
        return difference
    if section.significance is None:
        return f"{difference} (too little data to test)"
    is_significant = section.significance.is_significant_difference(featured, reference)
    return f"{difference} ({'significant' if is_significant else 'not significant'})"


def _is_tie(score: float, reference_score: float) -> bool:
    return bool(np.isclose(score, reference_score, rtol=SCORE_RTOL, atol=0))


def _describe_difference(score: float, reference_score: float, reference: str) -> str:
    if _is_tie(score, reference_score):
        return f"tied with {reference}"
    with np.errstate(divide="ignore"):
        percent = 100 * abs(np.float64(score) / reference_score - 1)
    magnitude = "under 0.1%" if percent < 0.05 else f"{percent:.1f}%" if percent < 1000 else "far"
    return f"{magnitude} {'better' if score < reference_score else 'worse'} than {reference}"


def _format_ordinal(rank: int) -> str:
    suffix = "th" if 10 < rank % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(rank % 10, "th")
    return f"{rank}{suffix}"
