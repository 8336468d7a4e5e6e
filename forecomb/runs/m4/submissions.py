"""Scoring and combination of external forecasts of the M4 series, in the competition's submission format."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints
from forecomb.data.panel import Panel
from forecomb.data.series import Series
from forecomb.engine.method import Method
from forecomb.errors import InputError
from forecomb.evaluation.evaluate import evaluate
from forecomb.evaluation.leaderboard import compute_series_scores
from forecomb.evaluation.resampling import build_bootstrap_samples
from forecomb.evaluation.task import BENCHMARK
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.report.section import Section
from forecomb.runs.competition import (
    GroupLabels,
    build_competition_task,
    build_group_section,
    build_total_section,
    get_period_name,
)
from forecomb.runs.groups import LoadedGroup
from forecomb.runs.m4.submission_files import MAX_HORIZON, pivot_to_submission, read_submission
from forecomb.tables.datasets import DatasetGroup, get_group_names, load_group, match_name
from forecomb.tables.options import TableOptions

logger = logging.getLogger("forecomb")

type Submissions = dict[str, pd.DataFrame]


def read_submissions(paths: Sequence[Path], options: TableOptions = TableOptions()) -> Submissions:  # noqa: B008
    """Read `paths`. Each submission is named by its file stem, or by its path if the stem is ambiguous."""
    if len(set(paths)) < len(paths):
        raise InputError(f"{Counter(paths).most_common(1)[0][0]} is given twice.")
    stem_counts = Counter([*(path.stem for path in paths), BENCHMARK])
    return {
        str(path) if stem_counts[path.stem] > 1 else path.stem: read_submission(path, options)
        for path in paths
    }


def score_submissions(
    submissions: Submissions,
    *,
    groups: list[str] | None = None,
    validation: bool = False,
    data_dir: Path = Path("data"),
) -> tuple[list[Section], dict[str, str]]:
    """Return a section for each forecast group and for any total, and the reason for each skipped group."""
    group_scores, sections, skipped = [], [], {}
    for name, ids in _split_ids_by_group(submissions, groups).items():
        try:
            full_group = load_group("m4", name, data_dir)
        except InputError as error:
            skipped[name] = str(error)
            continue
        _validate_ids(ids, full_group)
        group = full_group.for_validation() if validation else full_group
        series_indices = np.flatnonzero(pd.Index(group.train.ids).isin(ids))
        if not len(series_indices):
            skipped[name] = "None of the submitted series is in the local data."
            continue
        group = group.select(series_indices)
        rows = _build_panel(submissions, group.train, group.horizon, group.test)
        evaluation = evaluate(build_competition_task(_take_no_rows(rows), rows), {}, baselines=False)
        scores = compute_series_scores(evaluation)
        extent = replace(LoadedGroup.from_benchmark(full_group), group=group).extent
        scope = f"{extent}, {get_period_name(validation)}"
        labels = GroupLabels("m4", name, group.is_complete)
        sections.append(build_group_section(scores, build_bootstrap_samples(evaluation), scope, labels))
        group_scores.append(scores)
    if not sections:
        raise InputError(" ".join(f"{name} cannot be scored: {reason}" for name, reason in skipped.items()))
    if (total := build_total_section(group_scores, sections)) is not None:
        sections.append(total)
    for section in sections:
        section.leaderboard.loc[section.leaderboard["method"].isin(submissions), "kind"] = "file"
    return sections, skipped


def combine_submissions(
    submissions: Submissions,
    method: Method,
    *,
    history: Sequence[pd.DataFrame] = (),
    groups: list[str] | None = None,
    data_dir: Path = Path("data"),
) -> pd.DataFrame:
    """Combine `submissions` into one. `history` has their validation-period forecasts, in the same order."""
    if history and len(history) != len(submissions):
        raise InputError(
            f"--history is given {len(history)} time(s), but is required once for each of the "
            f"{len(submissions)} files, in the same order."
        )
    if not history and getattr(method, "learns", True):
        raise InputError(
            "This method learns from past errors. Pass each file's forecasts of the validation period with "
            "--history, or set --method to mean, median, trimmed or winsorized."
        )
    tables = []
    for name, ids in _split_ids_by_group(submissions, groups).items():
        if history:
            group = load_group("m4", name, data_dir)
            _validate_ids(ids, group)
            series_indices = pd.Index(group.train.ids).get_indexer(ids)
            series = group.train.select(series_indices[series_indices >= 0])
            history_rows = _build_history(dict(zip(submissions, history, strict=True)), series, group)
            rows = _build_panel(submissions, series, group.horizon, np.nan)
        else:
            empty_series = Series(ids, np.zeros(len(ids) + 1, np.int64), np.zeros(0, np.int64), np.zeros(0))
            rows = _build_panel(submissions, empty_series, MAX_HORIZON, np.nan)
            history_rows = _take_no_rows(rows)
        present_indices = np.flatnonzero(np.isfinite(rows.forecasts).any(axis=0))
        combined = np.full(rows.n_rows, np.nan)
        pipeline = fit_pipeline(method, history_rows)
        combined[present_indices] = predict_rows(pipeline, rows.take(present_indices)).values
        tables.append(pd.DataFrame({"unique_id": rows.ids[rows.owner], "combined": combined}))
    return pivot_to_submission(pd.concat(tables, ignore_index=True))


def _build_history(submissions: Submissions, series: Series, group: DatasetGroup) -> Panel:
    """Pair the validation-period `submissions` with their actuals, the last horizon of `series`."""
    horizon = group.horizon
    actuals = series.y[np.maximum(series.offsets[1:, None] + np.arange(-horizon, 0), 0)]
    rows = _build_panel(submissions, series, horizon, actuals, periods_before_end=horizon)
    rows = rows.take(np.flatnonzero(np.isfinite(rows.forecasts).any(axis=0) & (rows.cutoff > 0)))
    if not rows.n_rows:
        raise InputError(f"The --history files forecast none of the {group.name} series.")
    return rows


def _split_ids_by_group(submissions: Submissions, requested_groups: list[str] | None) -> dict[str, NDArray]:
    """Return the forecast ids of each group in numeric order. An id is the group's initial and a number."""
    all_groups = get_group_names("m4")
    ids = pd.Index(np.concatenate([table.dropna(how="all").index for table in submissions.values()]))
    ids = ids.unique().astype(str)
    initials = "".join(name[0] for name in all_groups)
    if len(invalid_ids := ids[~ids.str.fullmatch(f"[{initials}][0-9]{{1,9}}")]):
        raise InputError(f"{invalid_ids[0]!r:.80} is not the id of an M4 series, such as Y1 or Q24000.")
    ids = ids[ids.str[1:].astype(int).argsort(kind="stable")]
    selected_groups = all_groups
    if requested_groups is not None:
        selected_groups = tuple(match_name("group", name, all_groups) for name in requested_groups)
    ids_by_group = {name: ids[ids.str[0] == name[0]].to_numpy(object) for name in selected_groups}
    if not any(map(len, ids_by_group.values())):
        raise InputError(f"The files forecast no series of {', '.join(ids_by_group) or 'an empty --groups'}.")
    return {name: group_ids for name, group_ids in ids_by_group.items() if len(group_ids)}


def _validate_ids(ids: NDArray, group: DatasetGroup) -> None:
    """Raise for an id that a complete `group` lacks. If the local data is a subset, log a warning."""
    unknown_ids = ids[~pd.Index(ids).isin(group.train.ids)]
    if not len(unknown_ids):
        return
    if group.is_complete:
        raise InputError(f"M4 has no series {unknown_ids[0]}.")
    logger.warning(f"{len(unknown_ids):,} {group.name} series are not in the local data, and are excluded.")


def _take_no_rows(panel: Panel) -> Panel:
    return panel.take(np.zeros(0, np.int64))


def _build_panel(
    submissions: Submissions,
    series: Series,
    horizon: int,
    actuals: Floats | float,
    *,
    periods_before_end: int = 0,
) -> Panel:
    """Build a panel with one model per submission. `actuals` is broadcast to (n_series, horizon)."""
    models = tuple(sorted(submissions))
    step: Ints = np.tile(np.arange(1, horizon + 1), len(series))
    cutoff = (series.lengths - periods_before_end).repeat(horizon)
    y = np.broadcast_to(actuals, (len(series), horizon)).flatten()
    forecasts = np.array(
        [submissions[name].reindex(series.ids).to_numpy()[:, :horizon].ravel() for name in models]
    )
    offsets = np.arange(len(series) + 1) * horizon
    return Panel(series.ids, models, offsets, cutoff + step, cutoff, step, y, forecasts, series=series)
