"""The historical and future periods of a table of series, to which covariate values are aligned."""

import logging

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints, compute_segment_indices, interleave_segments
from forecomb.data.merging import find_id_indices
from forecomb.errors import InputError, warn_about_input
from forecomb.tables.columns.names import format_names
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import format_option
from forecomb.tables.parsing.keys import parse_unique_keys
from forecomb.tables.plan import ReadPlan
from forecomb.tables.raw import SeriesTable
from forecomb.tables.time.encoding import DAY

log = logging.getLogger("forecomb")

# Above this fraction of empty cells, an empty cell may mean "none" instead of "not recorded".
_MAX_MISSING_FRACTION = 0.2
# Each calendar covariate is added only if the periods are less than this many days apart.
_CALENDAR_MAX_SPACING_DAYS = {"hour": 0.9, "day_of_week": 6, "day": 6, "month": 360}


class CovariatePeriods:
    """The periods of each series, followed by its `future_count` future periods, as flat arrays."""

    def __init__(self, table: SeriesTable, horizon: int, held_out: bool) -> None:
        series = table.series
        self.table, self.held_out = table, held_out
        self.future_count = horizon if held_out else table.count_forecast_periods(horizon)
        future_ds = table.get_future_periods(self.future_count)
        offsets, order = interleave_segments(series.offsets, self.future_count * np.arange(len(series) + 1))
        self.offsets = offsets
        self.series_index = compute_segment_indices(offsets)
        self.is_future = order >= len(series.y)
        self.ds = np.append(series.ds, future_ds)[order]
        # The row of `table.source` for each period, or -1.
        self.table_rows = np.append(table.source_rows, np.full(future_ds.size, -1))[order]
        periods_to_end = offsets[self.series_index + 1] - np.arange(len(order))
        # A time that is comparable across series. Undated series are aligned by their ends.
        self.aligned_time = self.ds if series.dated else -periods_to_end
        if held_out:
            self.is_required = (periods_to_end <= 2 * horizon) & (self.table_rows >= 0)
        else:
            # A period that daylight saving time skips has no output row, so it needs no value.
            output_frame = table.build_future_frame(horizon, {"period_index": np.flatnonzero(self.is_future)})
            self.is_required = np.isin(np.arange(len(order)), np.asarray(output_frame["period_index"]))

    def find_rows(self, source: InputTable, plan: ReadPlan) -> Ints:
        """Return the row of `source` for each period, or -1. A table without ids applies to every series."""
        series = self.table.series
        keys = parse_unique_keys(source, plan, log.debug)
        self.table.time_encoding.check_comparable(keys.clock)
        key_index = np.zeros_like(self.series_index)
        if keys.has_ids:
            key_index = find_id_indices(series.ids, keys.ids)[self.series_index]
        ds, is_separate_table = self.ds, source is not self.table.source
        if is_separate_table and plan.options.time_col is None:
            # Without a time column, the rows of `source` are numbered from the end of each series.
            ds = ds - series.lengths[self.series_index]
        label_cycle, last_period = 0 if keys.clock.is_absolute else keys.clock.cycle, series.ds.max()
        if is_separate_table and label_cycle and keys.ds.max() <= last_period:
            # A label without a year, such as 'Jan', refers to the next period with that label.
            ds = ds - (last_period + label_cycle - keys.ds.min()) // label_cycle * label_cycle
        if is_separate_table and keys.has_ids:
            is_new = find_id_indices(keys.ids, series.ids) < 0
            if is_new.any():
                warn_about_input(
                    f"{is_new.sum():,} series in {format_option('future')} have no history, so they get no "
                    f"forecast: {format_names(keys.ids[is_new].tolist())}."
                )
        key_rows = keys.find_rows(key_index, ds)
        return np.where(key_rows < 0, -1, keys.get_table_rows(key_rows))

    def format_location(self, period_index: int) -> str:
        series_id = self.table.series.ids[self.series_index[period_index]]
        return f"series {series_id!r} at {self.table.time_encoding.format_period(self.ds[period_index])}"

    def validate_known_values(self, name: str, values: Floats) -> None:
        """Raise unless the known covariate `name` has a value in every future and most historical periods."""
        if (is_missing := np.isnan(values) & self.is_required).any():
            location = self.format_location(int(is_missing.argmax()))
            raise InputError(
                f"The future value of {name!r} is missing for {location} ({is_missing.sum():,} missing in "
                f"total). {format_option('future')} must cover every period to forecast."
            )
        has_row = self.table_rows >= 0
        is_empty_cell = np.isnan(values) & has_row
        has_no_values = np.bincount(self.series_index, ~np.isnan(values)) == 0
        if is_empty_cell.sum() > _MAX_MISSING_FRACTION * has_row.sum() or has_no_values.any():
            raise InputError(
                f"{name!r} is known in advance, but is missing in {is_empty_cell.sum():,} historical rows, "
                f"first for {self.format_location(int(is_empty_cell.argmax()))}. "
                "Give its past values too, with 0 for none."
            )

    def warn_about_unknown_effect(self, name: str, values: Floats) -> None:
        """Warn if the known covariate `name` changes for the first time in a period to forecast."""
        history = values[~self.is_future & ~np.isnan(values)]
        if len(history) and np.ptp(history) == 0 and (values[self.is_required] != history[0]).any():
            warn_about_input(
                f"{name!r} is {history[0]:g} throughout the history, so its effect is unknown, and the "
                "forecast ignores its future changes."
            )

    def compute_calendar_covariates(self) -> dict[str, Floats]:
        """Return the local date components that vary at the series' frequency."""
        if not self.table.time_encoding.has_dates:
            return {}
        spacing_days = np.diff(self.ds)[self.is_future[1:]].min() / DAY
        dates = pd.DatetimeIndex(self.table.time_encoding.to_local_time(self.ds))
        return {
            name: getattr(dates, name).to_numpy(float)
            for name, max_spacing_days in _CALENDAR_MAX_SPACING_DAYS.items()
            if spacing_days < max_spacing_days
        }
