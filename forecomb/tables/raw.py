"""Read a user's raw series into validated arrays, and return forecasts in the user's kind of table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints
from forecomb.checks import check_count
from forecomb.data.series import Series
from forecomb.errors import warn_about_input
from forecomb.tables.columns import names
from forecomb.tables.inference import roles
from forecomb.tables.inference.series import find_value_columns, infer_series_keys
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import DEFAULT_TABLE_OPTIONS, TableOptions, format_option, get_option_fields
from forecomb.tables.parsing.keys import parse_keys, parse_unique_keys
from forecomb.tables.parsing.values import parse_finite_column
from forecomb.tables.plan import ReadPlan, UnusedReason, split_plan
from forecomb.tables.reshaping.tidy import tidy_series, tidy_table
from forecomb.tables.reshaping.wide_format import stack_series_columns
from forecomb.tables.schema import TableSchema, describe_columns
from forecomb.tables.time.grid import TimeGrid, build_time_grid

_MAX_SEASON_LENGTH = 1_000_000


@dataclass(frozen=True)
class SeriesTable(TableSchema):
    """A table of raw series as arrays, in the order of `id_values`."""

    series: Series
    ignored: Mapping[str, UnusedReason]
    source: InputTable = field(repr=False)
    """The tidy table, from which covariates are read."""
    source_rows: Ints = field(repr=False)
    """The row of `source` for each value of `series`, or -1 for an imputed value."""
    _grid: TimeGrid = field(repr=False)
    _output_order: Ints = field(repr=False)
    """The series in order of first appearance in the table."""

    def get_schema_with_covariates(self, covariates: Any) -> TableSchema:
        """Return the schema, with a description that does not list `covariates` as unused."""
        used = covariates.known_names + covariates.past_names + covariates.static_names if covariates else ()
        ignored = {name: reason for name, reason in self.ignored.items() if name not in used}
        details = [self._grid.describe(), *self.source.diagnostics.messages]
        return replace(self.schema, description=describe_columns(self.options, ignored, details))

    def count_forecast_periods(self, horizon: int) -> int:
        """Count the grid periods to forecast for `horizon` output rows: more if the output skips some."""
        return max(horizon, int(self._grid.get_future_rows(horizon)[1].max()) + 1)

    def get_future_periods(self, period_count: int) -> Ints:
        """Return the periods after each series, with shape (n_series, period_count)."""
        return self._grid.get_next_periods(period_count)

    def warn_about_ended_series(self) -> None:
        """Name the series whose forecasts start at a period that other series have already observed."""
        if len(indices := np.flatnonzero(self._grid.find_ended_series())):
            first_end, table_end = self._grid.last_timestamps[indices[0]], self._grid.last_timestamps.max()
            warn_about_input(
                f"{len(indices):,} series end before the table does, at "
                f"{self.time_encoding.format_period(int(table_end))}, so their forecasts start in the past: "
                f"{names.format_names(self.series.ids[indices].tolist())}. The first ends at "
                f"{self.time_encoding.format_period(int(first_end))}. If their later values are zeros, set "
                f"{format_option('fill')} to 0."
            )

    def find_output_periods(self, horizon: int) -> Ints:
        """Return (n_series, horizon): the output rows' indices among each series' forecast periods."""
        return self._grid.get_future_rows(horizon)[1]

    def build_future_frame(
        self, horizon: int, columns: Mapping[str, NDArray], *, is_output_only: bool = False
    ) -> Any:
        """Return the ids and the future periods, followed by `columns`, as a frame of the user's type.

        Each of `columns` holds `count_forecast_periods(horizon)` values per series, or `horizon` values if
        `is_output_only`. The series are in order of first appearance in the table.
        """
        timestamps, period_indices = self._grid.get_future_rows(horizon)
        if is_output_only:
            period_indices = np.indices(period_indices.shape)[1]
        series_index = self._output_order.repeat(horizon)
        cells = series_index, period_indices[self._output_order].ravel()
        values = {name: np.reshape(column, (len(self.series), -1))[cells] for name, column in columns.items()}
        time_col = "ds" if names.is_unnamed(self.options.time_col or "") else self.options.time_col
        periods = self.time_encoding.decode_periods(timestamps[self._output_order].ravel())
        return self.build_result({**self.get_id_columns(series_index), time_col: periods}, values)

    def open_future_table(self, source: Any) -> tuple[InputTable, ReadPlan]:
        """Open and tidy a table of future covariates. It needs this table's time column, but not its ids."""
        options = replace(self.options, sheet=None)
        table, options, hints = tidy_table(InputTable(source, options), options, self.plan)
        options = roles.match_named_columns(table, options, required_roles=())
        roles.require_history_role(options, self.options, "time_col")
        return table, ReadPlan(options, hints)


class Observations(NamedTuple):
    """The values of a table of raw series in canonical order, before reindexing to a regular grid."""

    table: InputTable
    plan: ReadPlan
    ignored: dict[str, UnusedReason]
    keys: RowKeys
    y: Floats


def read_series(
    source: Any,
    options: TableOptions | ReadPlan = DEFAULT_TABLE_OPTIONS,
    *,
    season_length: int | Sequence[int] | None = None,
    freq: Any = None,
    covariates: Sequence[str] = (),
) -> SeriesTable:
    """Read a table with a row per series and period, or with a column or a row per series.

    `options` may be the plan of a table of forecasts. Its file format then applies, and so do its column
    names where they exist, but its frequency does not. `covariates` are never taken for the values.
    """
    season_lengths = _validate_season_lengths(season_length)
    options, history = split_plan(options)
    if freq is not None:
        options = replace(options, freq=freq)
    grid_options = options if history is None else replace(options, freq=freq)
    table = InputTable(source, options, is_sheet_optional=history is not None)
    table, plan, ignored, keys, y = read_observations(table, options, history, covariates)
    first_rows = np.minimum.reduceat(keys.get_table_rows(np.arange(len(y))), keys.offsets[:-1])
    grid = build_time_grid(
        keys, y, replace(grid_options, time_col=plan.options.time_col), season_lengths, table.diagnostics.warn
    )
    return SeriesTable(
        plan=plan,
        time_encoding=keys.clock,
        id_values=table.take_ids(plan.options, first_rows),
        is_polars=table.is_polars,
        polars_dtypes=table.polars_dtypes,
        description=describe_columns(plan.options, ignored, [grid.describe(), *table.diagnostics.messages]),
        series=replace(grid.series, time_zone=grid.clock.zone),
        ignored=ignored,
        source=table,
        source_rows=grid.table_rows,
        _grid=grid,
        _output_order=np.argsort(first_rows),
    )


def read_observations(
    table: InputTable,
    options: TableOptions,
    history: ReadPlan | None,
    covariates: Sequence[str] = (),
    *,
    as_of_col: str | None = None,
) -> Observations:
    """Tidy `table`, infer its columns and parse them. The periods may be irregular.

    With `as_of_col` a period may have several rows, and `keys.cutoff` holds their publication dates.
    """
    forecast_options: dict[str, Any] = dict.fromkeys(get_option_fields("forecasts")) | {
        "cutoff_col": as_of_col
    }
    table, options, hints = tidy_series(table, replace(options, **forecast_options), history)
    options = replace(infer_series_keys(table, options, hints), cutoff_col=as_of_col)
    value_cols, ignored = find_value_columns(table, options, covariates)
    if len(value_cols) > 1:
        if options.time_col and not as_of_col and table.count_distinct([options.time_col]) < table.n_rows:
            # Stacking drops the other columns, one of which may explain the duplicate rows.
            parse_unique_keys(table, ReadPlan(options, hints), lambda _: None)
        table, options = stack_series_columns(table, options, value_cols)
    else:
        options = replace(options, target_col=value_cols[0])
    plan = ReadPlan(options, hints)
    keys = parse_keys(table, plan) if as_of_col else parse_unique_keys(table, plan, table.diagnostics.warn)
    return Observations(
        table, plan, ignored, keys, parse_finite_column(table, options.target_col, options, keys)
    )


def _validate_season_lengths(season_length: Any) -> tuple[int, ...]:
    lengths = [] if season_length is None else np.ravel(np.array(season_length, object)).tolist()
    for length in lengths:
        check_count(format_option("season_length"), length or 0, _MAX_SEASON_LENGTH)
    return tuple(dict.fromkeys(map(int, lengths)))
