"""Check that a user's tables support the sums that an `Aggregation` requests."""

import numpy as np
from numpy.typing import NDArray

from forecomb.aggregation.hierarchy import Hierarchy
from forecomb.aggregation.reconciliation import Constraints
from forecomb.aggregation.windows import Windows, select_complete_sums
from forecomb.arrays import Ints, find_last_period_rows, mask_run_starts
from forecomb.data.merging import build_actuals_panel, check_ids_match, find_id_indices
from forecomb.data.panel import Panel
from forecomb.errors import InputError, warn_about_input
from forecomb.tables.columns.names import format_names
from forecomb.tables.options import format_option
from forecomb.tables.schema import TableSchema
from forecomb.tables.time.spacing import get_implied_frequency, infer_frequency, parse_frequency, sample_rows

# A parent's actuals may differ from its leaves' sums by this fraction in total, for rounding and revisions.
_MAX_ACTUALS_DISCREPANCY = 0.02
# Only the last periods are checked, since a hierarchy may have changed.
_CHECKED_PERIOD_COUNT = 4


def check_hierarchy_ids(hierarchy: Hierarchy, ids: NDArray) -> None:
    """Raise `InputError` unless every series of `hierarchy` is among `ids`."""
    check_ids_match(hierarchy.ids, ids)
    if len(unknown_ids := hierarchy.ids[find_id_indices(hierarchy.ids, ids) < 0]):
        raise InputError(
            f"`hierarchy` names {len(unknown_ids):,} series that the table lacks: "
            f"{format_names(unknown_ids.tolist())}. Parents and leaves all need rows of their own, under ids "
            f"such as {ids[0]!r}. Add their rows, or remove them from `hierarchy`."
        )


def check_hierarchy(hierarchy: Hierarchy, history: Panel, rows: Panel, schema: TableSchema) -> None:
    """Check `hierarchy` against the actuals of `history`, and warn if `rows` lack a leaf."""
    check_hierarchy_ids(hierarchy, rows.ids)
    _check_actuals_add_up(hierarchy, history, schema)
    constraints = Constraints.from_rows(hierarchy, rows, (rows.ds, rows.cutoff), np.zeros(rows.n_rows))
    if len(parents := np.flatnonzero(constraints.has_absent_leaf)):
        leaves = constraints.summing_matrix[parents[:1]].indices
        leaf_id = hierarchy.ids[constraints.leaf_nodes[leaves[constraints.leaf_rows[leaves] < 0][0]]]
        warn_about_input(
            f"{len(parents):,} row(s) of parents in `hierarchy` have a leaf without a row for "
            "the same cutoff "
            f"and period, so they need not equal the sum of their other leaves. The first is "
            f"{schema.format_row(rows, constraints.parent_rows[parents[0]])}, which lacks {leaf_id!r}."
        )


def _check_actuals_add_up(hierarchy: Hierarchy, history: Panel, schema: TableSchema) -> None:
    actuals = build_actuals_panel(history.ids, history.offsets, history.ds, history.y, history.dated)
    history = actuals.take(find_last_period_rows(history.offsets, history.ds, _CHECKED_PERIOD_COUNT))
    y = np.where(mask_run_starts(history.owner, history.ds), history.y, np.nan)
    constraints = Constraints.from_rows(hierarchy, history, (history.ds,), y)
    is_complete = ~constraints.has_absent_leaf
    rows = constraints.parent_rows[is_complete]
    leaf_values = y[constraints.leaf_rows]
    sums = (constraints.summing_matrix @ leaf_values)[is_complete]
    magnitudes = (constraints.summing_matrix @ np.abs(leaf_values))[is_complete]
    excess = np.abs(y[rows] - sums) - _MAX_ACTUALS_DISCREPANCY * magnitudes
    is_invalid = np.bincount(history.owner[rows], excess)[history.owner[rows]] > 0
    if is_invalid.any():
        index = np.argmax(np.where(is_invalid, excess, -np.inf))
        raise InputError(
            f"The actual of {schema.format_row(history, rows[index])} is {y[rows[index]]:g}, "
            "but its leaves in "
            f"`hierarchy` sum to {sums[index]:g}. List every leaf of each parent, so that the actuals add up."
        )


def check_consecutive_steps(
    rows: Panel, history: Panel, first_step: int | None, schema: TableSchema, *, has_cutoff: bool
) -> None:
    """Raise `InputError` if a window of `rows` lacks a step. `has_cutoff` describes the table of `rows`."""
    windows = Windows.from_panel(rows)
    if has_cutoff and first_step is not None:
        is_complete = windows.mask_complete_sums(rows.step, first_step)
    else:
        first_step, is_complete = 1, _count_steps(rows, windows, history, schema) == windows.term_count
    if not is_complete.all():
        row = int(is_complete.argmin())
        raise InputError(
            f"cumulative=True requires forecasts of every step from {first_step} on, but the sum for "
            f"{schema.format_row(rows, row)} lacks step {first_step + windows.term_count[row] - 1}. Add the "
            f"missing rows, or set {format_option('freq')} if the period length is wrong."
        )


def _count_steps(rows: Panel, windows: Windows, history: Panel, schema: TableSchema) -> Ints:
    """Return the steps of rows without cutoffs, counting from the first period of each window."""
    encoding = schema.time_encoding
    if not schema.has_time or windows.term_count.max() == 1:
        return windows.term_count
    if schema.options.freq is not None:
        frequency = parse_frequency(schema.options.freq, encoding)
    else:
        pairs = np.hstack([_sample_consecutive_periods(panel) for panel in (history, rows)])
        inferred = get_implied_frequency(encoding) or infer_frequency(pairs[0], pairs[1], encoding, gaps=True)
        if inferred is None:
            raise InputError(f"cumulative=True requires regular periods. Set {format_option('freq')}.")
        frequency = inferred
    period_counts = frequency.count_periods(rows.ds[windows.first_row], rows.ds, encoding)
    return np.where(windows.term_count == 1, 1, 1 + period_counts)


def _sample_consecutive_periods(panel: Panel) -> Ints:
    """Return (2, n_pairs): the periods of pairs of adjacent rows in a series."""
    rows = sample_rows(panel.n_rows)[1:]
    rows = rows[(panel.owner[rows] == panel.owner[rows - 1]) & (panel.ds[rows] > panel.ds[rows - 1])]
    return np.array([panel.ds[rows - 1], panel.ds[rows]])


def check_sum_lengths(rows: Panel, history: Panel, first_step: int | None, advice: str) -> None:
    """Raise `InputError` if `rows` have a longer sum than `history`, whose quantiles would be a guess."""
    length = int(Windows.from_panel(rows).term_count.max())
    known_lengths = Windows.from_panel(select_complete_sums(history, first_step)).term_count
    if (known_length := int(known_lengths.max(initial=0))) < length:
        raise InputError(
            f"With cumulative=True, the quantiles of a sum of {length} step(s) require past sums of that "
            f"length, but the longest with all its actuals has {known_length}. {advice}"
        )


def select_scored_sums(rows: Panel, first_step: int | None, schema: TableSchema) -> Panel:
    """Return the `rows` whose whole sum is known, which `compare` can score."""
    if not schema.has_cutoff:
        raise InputError(
            "cumulative=True sums the steps of each cutoff, but `history` has no cutoffs. Set "
            f"{format_option('cutoff_col')} or {format_option('horizon_col')}."
        )
    complete_rows = select_complete_sums(rows, first_step)
    if not complete_rows.n_rows:
        raise InputError(f"cumulative=True requires step {first_step}, but no scored row has it.")
    if excluded_count := rows.n_rows - complete_rows.n_rows:
        warn_about_input(
            f"With cumulative=True, {excluded_count:,} row(s) are not scored, because an earlier step of "
            "their cutoff has no forecast or no actual."
        )
    return complete_rows
