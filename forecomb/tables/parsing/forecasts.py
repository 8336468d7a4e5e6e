"""Parse a tidy table of forecasts by its `ReadPlan`."""

import numpy as np

from forecomb.arrays import Floats
from forecomb.tables.input_table import InputTable
from forecomb.tables.parsing.keys import parse_unique_keys
from forecomb.tables.parsing.limits import check_cell_count
from forecomb.tables.parsing.long import parse_long_table
from forecomb.tables.parsing.values import (
    ActualsLookup,
    ParsedTable,
    parse_actuals,
    parse_groups,
    parse_importance,
    parse_value_columns,
)
from forecomb.tables.plan import POINT_LEVEL, ReadPlan


def parse_table(table: InputTable, plan: ReadPlan, lookup: ActualsLookup | None = None) -> ParsedTable:
    """Convert `table` to arrays. `lookup` supplies the actuals if they do not come from `table`."""
    parse = parse_long_table if plan.is_long_format else _parse_wide_table
    parsed = parse(table, plan, lookup)
    if parsed.levels:
        _fill_missing_points(parsed.values, parsed.levels)
    return parsed


def _parse_wide_table(table: InputTable, plan: ReadPlan, lookup: ActualsLookup | None) -> ParsedTable:
    options, model_columns = plan.options, plan.model_columns
    keys = parse_unique_keys(table, plan, table.diagnostics.warn)
    levels = tuple(model_columns.levels)
    row_count = len(keys.ds)
    check_cell_count(
        1 + len(levels), len(model_columns.models), row_count, len(model_columns.columns) * row_count
    )
    names = [
        model_columns.columns.get((level, model))
        for level in (POINT_LEVEL, *levels)
        for model in model_columns.models
    ]
    values = parse_value_columns(table, names, options, keys).reshape(1 + len(levels), -1, len(keys.ds))
    y = parse_actuals(table, options, keys, lookup)
    groups, importance = parse_groups(table, options, keys), parse_importance(table, options, keys, y)
    return ParsedTable(keys, levels, values, y, groups, importance)


def _fill_missing_points(values: Floats, levels: tuple[float, ...]) -> None:
    """Fill each NaN in the point forecasts `values[0]` with the median of the quantiles `values[1:]`.

    The median is interpolated linearly between the nearest levels on each side of 0.5. If all levels are on
    one side, it is the quantile at the nearest level.
    """
    points = values[0]
    if 0.5 in levels:
        np.copyto(points, values[1 + levels.index(0.5)], where=np.isnan(points))
    is_missing = np.isnan(points) & ~np.isnan(np.fmax.reduce(values[1:]))
    if not is_missing.any():
        return
    quantiles, level_offsets = values[1:, is_missing], np.array(levels)[:, None] - 0.5
    nearest, weights = np.zeros((2, 2, quantiles.shape[1]))
    for side, is_on_side in enumerate((level_offsets < 0, level_offsets > 0)):
        distances = np.where(is_on_side & np.isfinite(quantiles), np.abs(level_offsets), np.inf)
        nearest[side] = quantiles[distances.argmin(axis=0), np.arange(quantiles.shape[1])]
        weights[side] = 1 / distances.min(axis=0)
    with np.errstate(invalid="ignore"):
        points[is_missing] = (np.where(weights > 0, nearest, 0) * (weights / weights.sum(axis=0))).sum(axis=0)
