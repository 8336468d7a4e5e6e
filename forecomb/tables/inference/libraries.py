"""Match the columns of a table against the conventions of forecasting libraries."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from forecomb.tables.columns import names
from forecomb.tables.columns.libraries import CONVENTIONS, ColumnRole, ColumnRule, Convention
from forecomb.tables.columns.numbers import is_numeric
from forecomb.tables.inference.column_types import is_text_column
from forecomb.tables.inference.quantiles import ColumnsByLevel, are_ordered
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions
from forecomb.tables.plan import ROLES

# A column that an option names keeps these roles, which do not conflict with the option.
_OPTION_ROLES = (ColumnRole.TIME, ColumnRole.MODEL, ColumnRole.MODEL_ID, ColumnRole.POINT)


class ColumnMatch(NamedTuple):
    convention: Convention
    rule: ColumnRule
    groups: dict[str, str]
    """The named groups of the rule's patterns that matched."""

    @property
    def role(self) -> ColumnRole:
        return self.rule.role

    @property
    def percent(self) -> float | None:
        """The level of a quantile or the width of an interval, if the groups give it."""
        if "probability" in self.groups:
            return 100 * float(self.groups["probability"])
        if "alpha" in self.groups:
            return 100 - 100 * float(self.groups["alpha"])
        return float(self.groups["percent"]) if "percent" in self.groups else None


def match_library_columns(table: InputTable, options: TableOptions) -> dict[str, ColumnMatch]:
    """Return the first matching rule of each column that has one. A column that `options` names has none."""
    requested = [*options.get_column_names(*ROLES), *(options.models or ())]
    named = {table.find_column(name) for name in requested}
    actuals = [*table.find_by_aliases(names.TARGET), *options.get_column_names("target_col")]
    available = table.columns.keys() - actuals
    matches: dict[str, ColumnMatch] = {}
    for convention in CONVENTIONS:
        if convention.signature and available.isdisjoint(convention.signature):
            continue
        for rule in convention.rules:
            for match in filter(None, map(re.compile(rule.pattern).fullmatch, _list_candidates(table, rule))):
                name = match.string
                if name in matches or (name in named and rule.role not in _OPTION_ROLES and not rule.cells):
                    continue
                if (groups := _check_conditions(table, rule, match, available)) is not None:
                    matches[name] = ColumnMatch(convention, rule, groups)
    rejected = {*_find_unordered_quantiles(table, matches, options), *_find_numbered_models(table, matches)}
    return {name: matches[name] for name in table.columns if name in matches and name not in rejected}


def _list_candidates(table: InputTable, rule: ColumnRule) -> list[str]:
    """Return the columns that `rule.between` and `rule.unless_ordered` allow."""
    if rule.unless_ordered and _list_span(table, rule.unless_ordered):
        return []
    return _list_span(table, rule.between) if rule.between else list(table.columns)


def _list_span(table: InputTable, markers: tuple[str, ...]) -> list[str]:
    """Return the columns from the first of `markers` to the last, or none unless all exist in that order."""
    column_names = list(table.columns)
    indices = [column_names.index(name) for name in markers if name in table.columns]
    is_in_order = len(indices) == len(markers) and indices == sorted(indices)
    return column_names[indices[0] : indices[-1]] if is_in_order else []


def _check_conditions(
    table: InputTable, rule: ColumnRule, match: re.Match[str], available: Collection[str]
) -> dict[str, str] | None:
    """Return the named groups of the column's name and first cell, or None if a condition of `rule` fails."""
    groups = match.groupdict("")
    if rule.requires and rule.requires.format(**groups) not in available:
        return None
    column = table.columns[match.string]
    if rule.role is ColumnRole.COMPONENT and is_text_column(column):
        return None
    if rule.cells is None:
        return groups
    if is_numeric(column):
        return None
    cell_match = re.fullmatch(rule.cells, str(column.iloc[int(column.notna().argmax())]))
    return groups | cell_match.groupdict("") if cell_match else None


def _find_unordered_quantiles(
    table: InputTable, matches: dict[str, ColumnMatch], options: TableOptions
) -> list[str]:
    """Return the `ORDERED_QUANTILE` columns that are models, unless `options.models` shows otherwise."""
    by_model: dict[str, ColumnsByLevel] = defaultdict(dict)
    for name, match in matches.items():
        if match.role is ColumnRole.ORDERED_QUANTILE:
            by_model[match.groups["model"]][float(match.groups["probability"])] = name
    return [
        name
        for model, columns in by_model.items()
        if model not in (options.models or ()) and not are_ordered(table, columns, max_crossing_fraction=0)
        for name in columns.values()
    ]


def _find_numbered_models(table: InputTable, matches: dict[str, ColumnMatch]) -> list[str]:
    """Return the `LATER_STEP` columns if they are models that are merely numbered, like yhat1 and yhat2.

    They are steps if another column has the same convention, or if each starts or ends after the previous.
    """
    steps = {name: match for name, match in matches.items() if match.role is ColumnRole.LATER_STEP}
    if not steps:
        return []
    first = next(iter(steps.values()))
    if any(match.convention is first.convention for name, match in matches.items() if name not in steps):
        return []
    ordered = sorted(steps, key=lambda name: int(steps[name].groups["step"]))
    columns = table.get_columns([first.rule.first_step.format(**first.groups), *ordered])
    extents = [rows[[0, -1]] for column in columns if len(rows := np.flatnonzero(column.notna()))]
    is_staggered = len(extents) > 1 and (np.diff(extents, axis=0) > 0).all(axis=0).any()
    return [] if is_staggered else ordered
