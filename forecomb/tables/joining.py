"""Join a separate table of actuals to forecasts: choose its time column, and check that its rows match."""

from contextlib import suppress

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Ints
from forecomb.errors import InputError, warn_about_input
from forecomb.tables.columns import names
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import format_option
from forecomb.tables.plan import ReadPlan, inherit_period_hints
from forecomb.tables.time.periods import is_date_column, parse_periods

# Within the time span of both tables, this fraction of the keys of one of them must match. A weekly and a
# monthly calendar share at most a seventh of theirs.
_MIN_OVERLAP_MATCH_FRACTION = 0.25
# A valid join that leaves the forecasts' keys with fewer actuals than this fraction emits a warning.
_MIN_OBSERVED_FRACTION = 0.1


def list_date_columns(table: InputTable, plan: ReadPlan) -> list[str]:
    """Return the columns of `table` that may be the period, or none if it has the time column of `plan`."""
    if plan.options.time_col is None or table.find_column(plan.options.time_col):
        return []
    return [
        name
        for name, column in table.columns.items()
        if names.normalize_column_name(name) not in names.ORIGIN and is_date_column(column)
    ]


def select_matching_column(table: InputTable, candidates: list[str], plan: ReadPlan, ds: Ints) -> str | None:
    """Return the only one of `candidates` that has dates among the forecasts' periods `ds`, or None."""
    periods, hints, matches = pd.unique(ds), inherit_period_hints(plan), []
    for name in candidates:
        with suppress(InputError):
            dates = parse_periods([table.columns[name].dropna()], plan.options, hints, str).periods[0]
            if np.isin(periods, pd.unique(dates)).any():
                matches.append(name)
    return matches[0] if len(matches) == 1 else None


def check_match_count(keys: RowKeys, actual_keys: RowKeys, is_matched: Bools) -> None:
    """Raise `InputError` if `is_matched`, a mask of the rows of `keys`, shows that the join has failed."""
    is_distinct = ~keys.find_repeats(with_cutoff=False)
    ds, match_count = keys.ds[is_distinct], np.count_nonzero(is_matched & is_distinct)
    overlap_count = min(_count_within_span(ds, actual_keys.ds), _count_within_span(actual_keys.ds, ds))
    summary = f"{format_option('actuals')} matches {match_count:,} of the forecasts' {len(ds):,} periods"
    if match_count < max(_MIN_OVERLAP_MATCH_FRACTION * overlap_count, 1):
        raise InputError(
            f"{summary}. The forecasts have {_describe_keys(keys)}, and the actuals have "
            f"{_describe_keys(actual_keys)}. Write the ids and the periods of both tables in the same way."
        )
    if match_count < _MIN_OBSERVED_FRACTION * len(ds):
        warn_about_input(f"{summary}, so the weights are learned from few rows.")


def _count_within_span(ds: Ints, reference_ds: Ints) -> int:
    return int(np.count_nonzero((ds >= reference_ds.min()) & (ds <= reference_ds.max())))


def _describe_keys(keys: RowKeys) -> str:
    first, last = map(keys.clock.format_period, (int(keys.ds.min()), int(keys.ds.max())))
    ids = f"the ids {names.format_names(list(keys.ids), 3)}" if keys.has_ids else "no id column"
    return f"{ids} and periods from {first} to {last}"
