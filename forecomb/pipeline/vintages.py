"""Prediction from a history with vintages: each origin is the future of a pipeline fitted on its snapshot."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from forecomb.arrays import Ints, mask_run_starts
from forecomb.data.panel import Panel
from forecomb.engine.snapshots import LATEST, Origin, VersionedHistory
from forecomb.engine.walk_forward import select_spaced_times, thin_times
from forecomb.errors import warn_about_input
from forecomb.pipeline.fitted import FittedPipeline, tune_pipeline
from forecomb.progress import track_progress

# Cost limits for `thin_times`. Each fit starts from scratch, so its cost grows with the snapshot's cells.
_MIN_FIT_DENSITY = 6
_MAX_FIT_DENSITY = 100
_DENSITY_BUDGET_CELLS = 500_000_000


def iterate_snapshot_pipelines(
    pipeline: FittedPipeline, rows: Panel, max_fits: int | None = None
) -> Iterator[tuple[Ints, Panel, FittedPipeline]]:
    """Partition `rows`, and yield each part's indices, its rows and a pipeline without vintages for it.

    That pipeline has seen only what had been published at the origins of the part.
    """
    history = pipeline.history
    assert history.vintages is not None
    versions = VersionedHistory(history, history.vintages)
    fits = _plan_fits(versions, rows, max_fits)
    tuned_methods = {versions.find_tuning_origin(LATEST): pipeline.tuned_method}
    for origin, indices in track_progress(fits, len(fits), "Replaying vintages"):
        if (fitted := pipeline.snapshot_cache.get(origin)) is None:
            if (tuning_origin := versions.find_tuning_origin(origin)) not in tuned_methods:
                tuning_history = versions.take_snapshot(tuning_origin)
                tuned_methods[tuning_origin] = tune_pipeline(pipeline.method, tuning_history).tuned_method
            snapshot = versions.take_snapshot(origin)
            fitted = tune_pipeline(pipeline.method, snapshot, pinned=tuned_methods[tuning_origin])
            pipeline.snapshot_cache.clear()
            pipeline.snapshot_cache[origin] = fitted = fitted.ensure_fitted()
        hidden_y = np.full(len(indices), np.nan)
        part = replace(rows.take(indices), y=hidden_y, series=fitted.history.series, vintages=None)
        yield indices, part, fitted
    if fits and not len(versions.find_known_rows(origin)) and (history.ds <= origin.cutoff).any():
        warn_about_input(
            "No actual of the history has an `as_of` on or before the issue date of these forecasts, so "
            "nothing is learned. If they were made after their cutoff, set issue_date_col= "
            "(--issue-date-col). If `as_of` is not a publication date, remove that column."
        )


def _plan_fits(versions: VersionedHistory, rows: Panel, max_fits: int | None) -> list[tuple[Origin, Ints]]:
    """Return the origins to fit at, each with the ascending indices of the `rows` that use its fit.

    Without `max_fits`, whether an origin is fitted depends only on the origins before it.
    """
    issue_dates = versions.round_to_publications(rows.issue_dates)
    order = np.lexsort((rows.cutoff, issue_dates))
    starts = np.flatnonzero(mask_run_starts(issue_dates[order], rows.cutoff[order]))
    issue_dates, cutoffs = issue_dates[order[starts]], rows.cutoff[order[starts]]
    if max_fits is None:
        cell_counts = versions.count_published_rows(issue_dates) * len(rows.models) * (1 + len(rows.levels))
        densities = (_DENSITY_BUDGET_CELLS / (cell_counts + 1)).clip(_MIN_FIT_DENSITY, _MAX_FIT_DENSITY)
        scheduled = set(thin_times(np.arange(len(starts)), densities))
    else:
        scheduled = set(select_spaced_times(np.arange(len(starts)), max_fits))
    fitted: list[int] = []
    for index, cutoff in enumerate(cutoffs):
        # A fit with a later cutoff than this origin's would be look-ahead.
        if index in scheduled or cutoff < cutoffs[fitted[-1]]:
            fitted.append(index)
    return [
        (Origin(int(issue_dates[index]), int(cutoffs[index])), np.sort(indices))
        for index, indices in zip(fitted, np.split(order, starts[fitted])[1:], strict=True)
    ]
