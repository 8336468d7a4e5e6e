"""Read actuals from a table that is separate from the forecasts."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints, compute_segment_indices
from forecomb.data.forecast_types import BINARY_FORECASTS
from forecomb.data.merging import check_ids_match, find_id_indices
from forecomb.data.vintages import Vintages
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.hubs.files import name_file_in_errors
from forecomb.tables.hubs.opening import open_actuals
from forecomb.tables.hubs.selection import select_latest_window
from forecomb.tables.inference.probabilities import check_binary_actuals
from forecomb.tables.input_table import InputTable
from forecomb.tables.joining import check_match_count, list_date_columns, select_matching_column
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import format_option
from forecomb.tables.parsing.categories import encode_categories, replace_with_indices
from forecomb.tables.parsing.values import convert_boolean_column
from forecomb.tables.plan import ReadPlan, inherit_period_hints
from forecomb.tables.raw import read_observations
from forecomb.tables.time.encoding import TimeEncoding
from forecomb.tables.vintages import build_vintages


class Actuals(NamedTuple):
    """A table of actuals, with a row of `keys` for each series and period."""

    keys: RowKeys
    y: Floats
    """The latest version of each actual."""
    vintages: Vintages | None
    """All versions, if the table has a column `as_of`."""

    def check_joinable(self, clock: TimeEncoding, ids: NDArray, ds: Ints) -> None:
        """Raise `InputError` unless the actuals can be joined to forecasts for `ids` and `ds`."""
        clock.check_comparable(self.keys.clock)
        clock.check_same_year(ds, self.keys.ds)
        check_ids_match(ids, self.keys.ids)

    def look_up(self, keys: RowKeys) -> Floats:
        """Return the actual of each row of `keys`, or NaN where there is none."""
        self.check_joinable(keys.clock, keys.ids, keys.ds)
        series_index = find_id_indices(keys.ids, self.keys.ids)[compute_segment_indices(keys.offsets)]
        rows = self.keys.find_rows(series_index, keys.ds)
        check_match_count(keys, self.keys, rows >= 0)
        return np.where(rows < 0, np.nan, self.y[rows])


def _encode_observed_categories(table: InputTable, plan: ReadPlan) -> InputTable:
    """Replace the observed categories of a table of actuals with their indices."""
    options = plan.options
    named_cols = map(table.find_column, options.get_column_names("cutoff_col", "horizon_col"))
    origin_cols = {*named_cols, *table.find_by_aliases(names.CUTOFF)} - {*table.find_by_aliases(names.AS_OF)}
    if origin_col := min(filter(None, origin_cols), default=None):
        raise InputError(
            f"{format_option('actuals')} has one category per series and period, so it takes no column "
            f"{origin_col!r}. Put categories that depend on the cutoff beside the forecasts, or pass them to "
            "`update` as new_rows."
        )
    candidates = [*options.get_column_names("target_col"), *names.ACTUAL, options.category_col]
    if (name := next(filter(None, map(table.find_column, candidates)), None)) is None:
        raise InputError(f"Found no column of observed categories. Set {format_option('target_col')}.")
    return replace_with_indices(table, name, encode_categories(table, name, plan, allow_missing=True))


def read_actuals(actuals: Any, plan: ReadPlan, get_periods: Callable[[], Ints]) -> Actuals:
    """Read the raw series `actuals`, which belong to the table of forecasts with `plan`.

    `get_periods` returns the periods of the forecasts. It is called only if several columns hold dates.
    """
    table, path = open_actuals(actuals, plan.options)
    with nullcontext() if path is None else name_file_in_errors(path):
        return _parse_actuals(table, plan, get_periods)


def _parse_actuals(table: InputTable, plan: ReadPlan, get_periods: Callable[[], Ints]) -> Actuals:
    if len(date_columns := list_date_columns(table, plan)) > 1 and (
        time_col := select_matching_column(table, date_columns, plan, get_periods())
    ):
        plan = plan.with_options(time_col=time_col)
    as_of_col = next(iter(table.find_by_aliases(names.AS_OF)), None)
    if plan.options.categories is not None:
        table = _encode_observed_categories(table, plan)
    for name in filter(None, map(table.find_column, [plan.options.target_col, *names.ACTUAL])):
        table = convert_boolean_column(table, name)
    if as_of_col is None:
        table = select_latest_window(table, plan.options, inherit_period_hints(plan))
    observations = read_observations(table, plan.options, plan, as_of_col=as_of_col)
    keys, y = observations.keys, observations.y
    if plan.forecast_type == BINARY_FORECASTS:
        check_binary_actuals(y, keys)
    if as_of_col is None:
        return Actuals(keys, y, None)
    vintages = build_vintages(observations.table, observations.plan, keys, y)
    keys = replace(keys.take(np.flatnonzero(~keys.find_repeats(with_cutoff=False))), cutoff=None)
    periods = vintages.find_observations(keys.ids, compute_segment_indices(keys.offsets), keys.ds)
    return Actuals(keys, vintages.get_values_as_of()[periods], vintages)
