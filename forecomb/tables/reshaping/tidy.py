"""Give a table one time column and one row per observation."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.tables.columns import names
from forecomb.tables.columns.rows import encode_rows
from forecomb.tables.inference import roles
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.inference.forecasts import get_required_roles
from forecomb.tables.inference.target_periods import find_target_period_column
from forecomb.tables.inference.times import find_time_columns, find_time_of_day_column
from forecomb.tables.inference.timing import infer_origin_frequency
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions
from forecomb.tables.plan import ROLES, PeriodHints, ReadPlan, inherit_period_hints
from forecomb.tables.reshaping.totals import drop_footnotes, drop_total_rows
from forecomb.tables.reshaping.wide_format import UnpivotedTable, unpivot_forecasts, unpivot_series
from forecomb.tables.time.frequency import Frequency
from forecomb.tables.time.horizons import get_horizon_unit, parse_horizons
from forecomb.tables.time.labels import PERIOD_SEPARATOR, infer_time_unit
from forecomb.tables.time.periods import has_periods, is_date_column, parse_periods, sample_texts

type Unpivoter = Callable[[InputTable, TableOptions, list[str]], UnpivotedTable | None]

_DOTTED_TIME = re.compile(r"([01]?\d|2[0-4])\.[0-5]\d\.[0-5]\d")
_YEAR_IN_LABEL = r"(?i)((?<!\d)(?:19|20)\d\d|(?<=fy)\d\d)(?!\d)"


class TidyTable(NamedTuple):
    table: InputTable
    options: TableOptions
    """The options, with the time column and the roles of any columns that reshaping created."""
    hints: PeriodHints


def tidy_forecasts(
    table: InputTable, options: TableOptions, history: ReadPlan | None, *, future: bool
) -> TidyTable:
    """Tidy a table of forecasts. `history` is the plan of the table that it follows, if any."""
    is_time_col_explicit = bool(options.time_col)
    unpivot = partial(unpivot_forecasts, allow_short=history is not None and options.model_col is not None)
    table, options, hints = tidy_table(table, options, history, unpivot)
    if history is None and not is_time_col_explicit:
        matched = roles.match_named_columns(table, options, required_roles=())
        if time_col := find_target_period_column(
            table, roles.infer_target_column(table, matched, future=future)
        ):
            return TidyTable(table, replace(options, time_col=time_col, cutoff_col=options.time_col), hints)
    if (
        options.time_col is not None
        and names.normalize_column_name(options.time_col) not in names.ORIGIN
        and table.find_column(options.time_col)
    ):
        return TidyTable(table, options, hints)
    # The table may have an origin and a horizon in place of a period.
    required_roles = get_required_roles(future=future) if history is None else ()
    matched = roles.match_named_columns(table, options, required_roles=required_roles)
    matched = roles.infer_target_column(table, matched, future=future)
    if history is None:
        matched = roles.infer_origin_columns(table, matched, is_time_col_explicit=is_time_col_explicit)
    return _derive_periods(table, matched, hints) or TidyTable(table, options, hints)


def tidy_series(table: InputTable, options: TableOptions, history: ReadPlan | None) -> TidyTable:
    """Tidy a table of raw series. The column names in `options` are optional if they come from `history`."""
    table, options, hints = tidy_table(table, options, history, unpivot_series, always_find_time=True)
    required_roles: Collection[str] = ROLES if history is None else ()
    options = roles.match_named_columns(table, options, required_roles=required_roles)
    options = roles.infer_origin_columns(table, options, is_time_col_explicit=False)
    return _derive_periods(table, options, hints) or TidyTable(table, options, hints)


def tidy_table(
    table: InputTable,
    options: TableOptions,
    history: ReadPlan | None,
    unpivot: Unpivoter | None = None,
    *,
    always_find_time: bool = False,
) -> TidyTable:
    """Find the time columns, apply `unpivot`, drop totals and footnotes, and merge the time columns into one.

    If `history` has no time column, none is searched for unless `always_find_time` is true.
    """
    table, hints = _convert_dotted_times(drop_footnotes(table)), inherit_period_hints(history)
    time_cols = _match_time_columns(table, options)
    if not time_cols and (options.time_col or history is None or always_find_time):
        time_cols, warning = find_time_columns(
            table, roles.match_named_columns(table, options, required_roles=())
        )
        if warning:
            table.diagnostics.warn(warning)
        if unpivot and (unpivoted := unpivot(table, options, time_cols)):
            table, options, time_cols = unpivoted
        if options.time_col and history is None and options.time_col not in time_cols:
            # The user named a column that does not exist, which `match_named_columns` reports.
            return TidyTable(table, options, hints)
        time_cols = time_cols + find_time_of_day_column(table, options, time_cols)
    table = drop_total_rows(table, time_cols)
    if len(time_cols) > 1:
        return _merge_time_columns(table, options, hints, time_cols)
    if time_cols and history is None and _is_opaque_label(table.columns[time_cols[0]], options):
        options, time_cols = replace(options, time_col=None), []
    if not time_cols:
        return TidyTable(_sort_oldest_first(table), options, hints)
    return TidyTable(table, replace(options, time_col=time_cols[0]), hints)


def _convert_dotted_times(table: InputTable) -> InputTable:
    """Rewrite times such as 18.00.00 as 18:00:00. A zero minute rules out dates such as 18.01.24."""
    converted = {}
    for name, column in table.columns.items():
        if column.dtype.kind == "O" and _DOTTED_TIME.fullmatch(str(column.iloc[0]).strip()):
            texts = sample_texts(column)
            if all(map(_DOTTED_TIME.fullmatch, texts)) and any(".00." in text for text in texts):
                converted[name] = column.str.replace(".", ":", regex=False)
    return table.with_columns({**table.columns, **converted}) if converted else table


def _match_time_columns(table: InputTable, options: TableOptions) -> list[str]:
    """Return the columns that `time_col` names, as one name or as 'Year,Month', or none if any is missing."""
    if not options.time_col:
        return []
    if name := table.find_column(options.time_col):
        return [name]
    matches = [table.find_column(component) for component in re.split(r" \+ |,", str(options.time_col))]
    return [] if None in matches else [name for name in matches if name is not None]


def _is_opaque_label(column: pd.Series, options: TableOptions) -> bool:
    """Return whether `column` holds text that cannot be parsed as periods, so that row order must be used."""
    must_be_parsed = options.date_format or re.search("date|stamp", str(column.name).lower())
    return not must_be_parsed and not has_periods(column, str(column.name)) and is_text_column(column)


def _sort_oldest_first(table: InputTable) -> InputTable:
    """Reverse the rows if the years in unparsed labels, such as 'Spring 2021', are descending."""
    for name, column in table.columns.items():
        is_label = (column.dtype.kind == "O" or infer_time_unit(name)) and not names.is_row_label(name)
        # A label that repeats in the second row is a series id.
        if not is_label or len(sample_texts(column.iloc[:2])) < 2:
            continue
        years = pd.Series(sample_texts(column)).str.extract(_YEAR_IN_LABEL)[0].astype(float)
        if years.nunique() > 1 and years.is_monotonic_decreasing:
            table.diagnostics.warn(
                f"The rows are taken to run newest first, as the years in column {name!r} do."
            )
            return table.take_rows(np.arange(table.n_rows)[::-1])
    return table


def _merge_time_columns(
    table: InputTable, options: TableOptions, hints: PeriodHints, time_cols: list[str]
) -> TidyTable:
    """Replace `time_cols`, which each hold a component of the period, with one column."""
    first_column, *other_columns = table.get_columns(time_cols)
    # A year or a date in a merged cell applies to all its rows.
    columns = [first_column.infer_objects().ffill(), *other_columns]
    codes, first_rows = encode_rows(columns)
    components = [_format_cells(column.iloc[first_rows]) for column in columns]
    is_date = len(time_cols) > 2 or is_date_column(columns[0])
    template = "{}-{}-{}" if len(time_cols) > 2 else "{}" if is_date else "{}" + PERIOD_SEPARATOR + "{}"
    # A remaining component is the time of day.
    if template.count("{}") < len(time_cols):
        template += " {}:00" if components[-1][0].isdecimal() else " {}"
    name = PERIOD_SEPARATOR.join(time_cols)
    periods = pd.Series(list(map(template.format, *components, strict=False)), name=name)
    if is_date:
        parsed = parse_periods([periods], options, hints, lambda row: table.format_row(first_rows[row]))
        periods = pd.Series(parsed.clock.decode_periods(parsed.periods[0]), name=name)
        options = replace(options, **parsed.date_options)
    other_columns_by_name = {other: table.columns[other] for other in table.list_names_except(time_cols)}
    merged = table.with_columns({**other_columns_by_name, name: periods.take(codes).reset_index(drop=True)})
    return TidyTable(merged, replace(options, time_col=name), hints)


def _format_cells(column: pd.Series) -> np.ndarray:
    """Convert each cell to text, without the '.0' of an integer or the midnight of a date."""
    codes, first_rows = encode_rows([column])
    texts = [re.sub(r"\.0$| 00:00:00$", "", str(cell)) for cell in column.iloc[first_rows]]
    return np.array(texts, object)[codes]


def _derive_periods(table: InputTable, options: TableOptions, hints: PeriodHints) -> TidyTable | None:
    """Add the column `ds = origin + horizon`. Return None unless the table has those two and no period."""
    if options.time_col is not None or not options.cutoff_col or not options.horizon_col:
        return None
    parsed = parse_periods([table.columns[options.cutoff_col]], options, hints, table.format_row)
    origins, clock = parsed.periods[0], parsed.clock
    horizon_column = table.columns[options.horizon_col]
    horizons = parse_horizons(horizon_column, table.format_row)
    is_duration = horizon_column.dtype.kind == "m"
    unit = Frequency("nanosecond") if is_duration else get_horizon_unit(options.horizon_col, clock)
    if unit is None:
        unit = infer_origin_frequency(np.unique(origins), horizons, clock, options)
        options = replace(options, freq=unit.alias)
    periods = pd.Series(clock.decode_periods(unit.shift_timestamps(origins, horizons, clock)), name="ds")
    return TidyTable(
        table.with_columns({**table.columns, "ds": periods}),
        replace(options, time_col="ds", **parsed.date_options),
        replace(hints, label_cycle=parsed.label_cycle),
    )
