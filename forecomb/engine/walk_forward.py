"""Walk-forward evaluation: each row is combined with only the actuals available at its origin."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats, Ints, compute_offsets, concatenate_ranges, sum_segments
from forecomb.data.panel import Panel
from forecomb.engine.blends import merge_blends
from forecomb.engine.groups import group_series, select_pooled_series
from forecomb.engine.method import Blend, Method, apply_method
from forecomb.engine.timeline import Timeline
from forecomb.progress import track_progress

# Cost limits. A method is refitted at each of its first origins, and then at a density that these bound.
_MIN_FIT_DENSITY = 6
_MAX_FIT_DENSITY = 150
_DENSITY_BUDGET_CELLS = 30_000_000
_DENSITY_BUDGET_SERIES = 60_000
# Hyperparameters are tuned again once the history has grown by this factor.
RETUNING_GROWTH_FACTOR = 1.5


@dataclass(frozen=True)
class Schedule:
    """The times at which a method is fitted. A row uses the last fit at or before its origin."""

    times: Ints
    should_tune: Bools
    """For each time, whether the method is tuned before it is fitted."""

    def assign_rows(self, origins: Ints) -> list[Ints]:
        """Return, for each time, the indices of the `origins` that use its fit."""
        return _group_indices(np.searchsorted(self.times, origins, "right") - 1, len(self.times))


class _ScheduledFit(NamedTuple):
    tuned_method: Method
    state: Any
    arrival_rows: Ints
    """The rows of the history whose actuals become available before the next fit."""


def plan_fits(
    history: Panel,
    timeline: Timeline,
    origins: Ints,
    max_fits: int | None = None,
    *,
    density: float | None = None,
) -> Schedule:
    """Return a schedule of `max_fits` evenly spaced `origins`, or else of `thin_times(origins, density)`.

    By default the density at an origin falls with the size of the history that was available then.
    """
    sample_times = timeline.get_availability_times(history)
    is_sampled = np.zeros(history.n_series, np.bool_)
    is_sampled[select_pooled_series(history)] = True
    available_at = np.sort(sample_times[is_sampled[history.owner]])
    if max_fits:
        times = select_spaced_times(origins, max_fits)
    else:
        times = np.unique(origins)
        first_times = np.sort(sample_times[history.offsets[:-1][is_sampled & (history.lengths > 0)]])
        cell_counts = np.searchsorted(available_at, times, "right") * len(history.models)
        series_counts = np.searchsorted(first_times, times, "right")
        densities = np.minimum(
            _DENSITY_BUDGET_CELLS / (cell_counts + 1), _DENSITY_BUDGET_SERIES / (series_counts + 1)
        )
        times = thin_times(times, density or densities.clip(_MIN_FIT_DENSITY, _MAX_FIT_DENSITY))
    should_tune = np.zeros(len(times), np.bool_)
    tuned_row_count = -1
    for index, row_count in enumerate(np.searchsorted(available_at, times, "right")):
        if row_count > RETUNING_GROWTH_FACTOR * tuned_row_count:
            should_tune[index], tuned_row_count = True, row_count
    return Schedule(times, should_tune)


def thin_times(times: Ints, density: float | Floats) -> Ints:
    """Thin the ascending, distinct `times`: after the one at index i, the next is `1 + i // density` later.

    So the first `density` times are all kept, and about `density` more each time their number grows e-fold.
    Whether a time is kept does not depend on later ones.
    """
    strides = (1 + np.arange(len(times)) // density).astype(np.int64)
    indices, index = [], 0
    while index < len(times):
        indices.append(index)
        index += strides[index]
    return times[indices]


def select_spaced_times(times: Ints, max_count: int) -> Ints:
    """Return the distinct `times`, or `max_count` evenly spaced quantiles of them if there are more."""
    distinct_times, row_counts = np.unique(times, return_counts=True)
    if len(distinct_times) <= max_count:
        return distinct_times
    ranks = np.linspace(1, len(times), max_count)
    return np.unique(distinct_times[np.searchsorted(np.cumsum(row_counts), ranks)])


def walk_forward(
    method: Method,
    history: Panel,
    rows: Panel,
    timeline: Timeline,
    *,
    schedule: Schedule | None = None,
    max_fits: int | None = None,
) -> Blend:
    """Combine `rows`, tuning and fitting `method` on the part of `history` available at their origins."""
    if not method.learns:
        return apply_method(method, method.fit(history.take(np.zeros(0, np.int64))), rows)
    origins = timeline.get_origins(rows)
    schedule = schedule or plan_fits(history, timeline, origins, max_fits)
    label = f"Replaying {type(method).__name__}"
    fits = track_progress(_iterate_fits(method, history, timeline, schedule), len(schedule.times), label)
    parts = []
    for time, row_indices, fit in zip(schedule.times, schedule.assign_rows(origins), fits, strict=True):
        if len(row_indices):
            arrivals = history.take(fit.arrival_rows) if origins[row_indices].max() > time else None
            fit_rows = timeline.truncate_raw_series(rows.take(row_indices), time)
            parts.append((row_indices, apply_method(fit.tuned_method, fit.state, fit_rows, arrivals)))
    return merge_blends(parts, rows)


def _iterate_fits(
    method: Method, history: Panel, timeline: Timeline, schedule: Schedule
) -> Iterator[_ScheduledFit]:
    """Yield the fit at each time of `schedule`, updating the state incrementally where the method can."""
    first_fit_index = np.searchsorted(schedule.times, timeline.get_availability_times(history))
    new_rows = _group_indices(first_fit_index, len(schedule.times) + 1)
    tuned_method, state = method, None
    for index, (time, should_tune) in enumerate(zip(schedule.times, schedule.should_tune, strict=True)):
        if state is not None and not should_tune and len(new_rows[index]):
            state = tuned_method.update(
                state, timeline.truncate_raw_series(history.take(new_rows[index]), time)
            )
        if state is None or should_tune:
            available_rows = timeline.truncate_raw_series(
                history.take(np.flatnonzero(first_fit_index <= index)), time
            )
            tuned_method = method.tune(available_rows) if should_tune else tuned_method
            state = tuned_method.fit(available_rows)
        yield _ScheduledFit(tuned_method, state, new_rows[index + 1])


def stack_folds(history: Panel, first_origins: Ints, last_origins: Ints) -> tuple[Panel, Panel]:
    """Return the training and validation rows of all folds, so that one `fit` and one `apply` cover them.

    Series `f * n_series + i` is series i in fold f, and is pooled only within that fold. It trains on the
    actuals available at `first_origins[f]`, and is validated on the origins up to `last_origins[f]`.
    """
    timeline, groups, fold_count = Timeline.from_history(history), group_series(history), len(first_origins)
    available_at, origins = timeline.get_availability_times(history), timeline.get_origins(history)
    source_series = np.tile(np.arange(history.n_series), fold_count)
    fold_groups = (groups.group_index + groups.group_count * np.arange(fold_count)[:, None]).ravel()
    stack = replace(history.with_series(source_series), groups=fold_groups)
    if stack.series is not None:
        last_periods = (timeline.zero_periods + first_origins[:, None]).ravel()
        stack = replace(stack, series=stack.series.truncate_at(last_periods))
    training_lengths = sum_segments(available_at <= first_origins[:, None], history.offsets).ravel()
    is_validated = (origins >= first_origins[:, None]) & (origins <= last_origins[:, None])
    validation_lengths = sum_segments(is_validated, history.offsets).ravel()
    return (
        stack.with_rows(
            concatenate_ranges(history.offsets[source_series], training_lengths),
            compute_offsets(training_lengths),
        ),
        stack.with_rows(np.nonzero(is_validated)[1], compute_offsets(validation_lengths)),
    )


def _group_indices(labels: Ints, label_count: int) -> list[Ints]:
    """Return the ascending indices of each label in `range(label_count)`."""
    # NumPy's stable sort of 16-bit integers is a radix sort.
    order = np.argsort(labels.astype(np.int16 if label_count < 2**15 else np.int64), kind="stable")
    return np.split(order, np.searchsorted(labels[order], np.arange(1, label_count + 1)))[:label_count]
