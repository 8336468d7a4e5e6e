"""Infer which columns, or which rows of a long table, hold each model's forecasts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from forecomb.errors import InputError, make_unknown_name_error
from forecomb.tables.columns import names
from forecomb.tables.columns.labels import find_spelling_variants
from forecomb.tables.columns.numbers import has_fractions, is_numeric
from forecomb.tables.inference.column_types import get_non_numeric_reason, is_auxiliary_column
from forecomb.tables.inference.quantiles import ColumnsByLevel, group_quantile_columns, is_interval_bound
from forecomb.tables.inference.roles import find_unassigned_columns
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import MAX_MODELS, TableOptions, format_option
from forecomb.tables.plan import POINT_LEVEL, ROLES, ModelColumns, UnusedReason

# Statistics of a forecast, such as 'ETS error' or 'Lower Confidence Bound'. 'Error correction' is a model.
_DIAGNOSTIC = re.compile(
    "(^|_)(confidence_|conf_(lo|hi)|ape$|(abs|std|forecast)?(errors?|err|resid|residuals?)(?!_correct)(_|$))"
)
# A column is tested for being an error on its first rows with a value, of which it needs this many.
_MIN_ERROR_ROW_COUNT = 4
_MAX_ERROR_ROW_COUNT = 20
# The relative tolerance of that test, which allows for rounded values.
_ERROR_RTOL = 0.05


@dataclass(frozen=True)
class ForecastColumnFinder:
    """Finds the columns of forecasts among those that have no role in `options`."""

    table: InputTable
    options: TableOptions
    is_on_scale: Mapping[str, bool] = field(default_factory=dict)
    check_quantile_order: bool = True
    """False for a table that may be too short to confirm that columns such as P10 are quantiles."""

    def get_unused_reason(self, name: str) -> UnusedReason | None:
        """Return why column `name` cannot hold forecasts, or None if it can."""
        column, normalized_name = self.table.columns[name], names.normalize_column_name(name)
        if reason := get_non_numeric_reason(column):
            return reason
        is_diagnostic = not self.options.losses and _DIAGNOSTIC.search(normalized_name)
        if normalized_name in names.METADATA or is_diagnostic or is_auxiliary_column(name, column):
            return UnusedReason.METADATA_NAME
        if _is_error_column(self.table, name, self.options):
            return UnusedReason.FORECAST_ERROR
        return None if self.is_on_scale.get(name, True) else UnusedReason.EXCLUDED_FROM_HISTORY

    def group_quantiles(self, candidates: list[str] | None = None) -> dict[str, ColumnsByLevel]:
        """Group the quantile columns among `candidates`, by default all columns without a role."""
        if candidates is None:
            candidates = find_unassigned_columns(self.table, self.options)
        return group_quantile_columns(
            self.table, candidates, self.options, check_order=self.check_quantile_order
        )

    def find_point_columns(self) -> list[str]:
        """Return the columns that may hold point forecasts."""
        unassigned = find_unassigned_columns(self.table, self.options)
        candidates = [name for name in unassigned if not self.get_unused_reason(name)]
        quantile_columns = _collect_column_names(self.group_quantiles(candidates))
        return [name for name in candidates if name not in quantile_columns]

    def find_likely_point_columns(self) -> list[str]:
        """Return `find_point_columns()` without the integer columns, unless all are: those may be codes."""
        point_columns = self.find_point_columns()
        return [name for name in point_columns if has_fractions(self.table.columns[name])] or point_columns

    def find_value_column(self) -> str | None:
        """Return a long table's column of forecasts. None is allowed if the table has quantile columns."""
        if self.options.model_col is None:
            return None
        named = self.options.get_column_names("value_col") or find_unassigned_columns(
            self.table, self.options, names.VALUE
        )
        candidates = named[:1] or self.find_point_columns()
        if len(candidates) > 1 or not (candidates or self.group_quantiles()):
            raise InputError(
                f"Column {self.options.model_col!r} names models, so one column must hold their values. "
                f"Set {format_option('value_col')}."
            )
        return next(iter(candidates), None)

    def locate_models(self, *, allow_missing: bool) -> ModelColumns:
        """Locate the models of `options.models`, by default all.

        `allow_missing` is for a table that follows a history: a requested model may be absent from it.
        """
        table, options = self.table, self.options
        is_long = options.model_col is not None
        assigned, requested = (
            set(options.get_column_names(*ROLES)),
            {table.find_column(name) for name in options.models or ()},
        )
        if not is_long and not allow_missing and (conflicts := sorted(assigned & requested)):
            raise InputError(
                f"Column {conflicts[0]!r} has another role, so it cannot be in {format_option('models')}."
            )
        reasons = {name: self.get_unused_reason(name) for name in table.columns if name not in assigned}
        usable = [name for name, reason in reasons.items() if not reason and name not in requested]
        quantile_groups = self.group_quantiles(usable)
        quantile_columns = _collect_column_names(quantile_groups)
        actuals_label = None
        if is_long:
            by_model = assign_columns_to_models(options.get_column_names("value_col"), quantile_groups)
            available, actuals_label = _list_models(table, options)
        else:
            point_columns = [
                name
                for name, reason in reasons.items()
                if name in requested or not (reason or name in quantile_columns)
            ]
            by_model = assign_columns_to_models(point_columns, quantile_groups)
            available = list(by_model)
        models = _match_models(available, options, allow_missing=allow_missing)
        selected = {name: model for model, name in models.items() if name is not None}
        unselected = [name for name in available if name not in selected]
        if is_long:
            columns = {(level, ""): column for level, column in next(iter(by_model.values()), {}).items()}
        else:
            columns = {
                (level, model): column
                for name, model in selected.items()
                for level, column in by_model[name].items()
            }
            unselected = [column for name in unselected for column in by_model[name].values()]
        ignored = dict.fromkeys(
            unselected, UnusedReason.UNKNOWN_MODEL if allow_missing else UnusedReason.NOT_SELECTED
        )
        used = set(columns.values())
        for name, reason in reasons.items():
            if name not in used:
                is_quantile = name in quantile_columns
                fallback = (
                    UnusedReason.QUANTILE_WITHOUT_MODEL if is_quantile else UnusedReason.NOT_VALUE_COLUMN
                )
                ignored.setdefault(name, reason or fallback)
        return ModelColumns(models, columns, {**table.ignored, **ignored}, actuals_label)


def assign_columns_to_models(
    point_columns: list[str], quantile_groups: dict[str, ColumnsByLevel]
) -> dict[str, ColumnsByLevel]:
    """Return each model's columns by level. A group of quantiles can be a model without a point column."""
    by_model = {name: {POINT_LEVEL: name} for name in point_columns}
    # neuralforecast names the point forecast of NHITS "NHITS-median".
    model_by_prefix = {re.sub("[-_ ](median|mean)$", "", name.casefold()): name for name in point_columns}
    model_by_prefix |= {name.casefold(): name for name in point_columns}
    # Columns without a prefix, such as 0.1, belong to the only model or to one with a generic name.
    generic = [
        name
        for name in point_columns
        if len(point_columns) == 1 or names.normalize_column_name(name) in names.VALUE
    ]
    if generic:
        model_by_prefix[""] = generic[0]
    for prefix, group in quantile_groups.items():
        # Bounds alone are not a model, because they often remain after the model's column was dropped.
        is_distribution = min(group) <= 0.5 <= max(group) and not all(map(is_interval_bound, group.values()))
        if prefix.casefold() in model_by_prefix or not point_columns or is_distribution:
            by_model.setdefault(model_by_prefix.get(prefix.casefold(), prefix or "forecast"), {}).update(
                group
            )
    return by_model


def _collect_column_names(groups: dict[str, ColumnsByLevel]) -> set[str]:
    return {name for group in groups.values() for name in group.values()}


def _list_models(table: InputTable, options: TableOptions) -> tuple[list[str], str | None]:
    """Return the model names in `model_col`, and the label of the rows that hold the actuals, if any."""
    assert options.model_col is not None
    labels, codes = table.encode_labels(options.model_col)
    if labels[0] == "":
        raise InputError(f"Column {options.model_col!r} is empty in {table.format_row(int(codes.argmin()))}.")
    # Two spellings of one model would be read as two models, each with missing forecasts.
    if variants := find_spelling_variants(labels):
        first, second = labels[list(variants[0])]
        raise InputError(f"Column {options.model_col!r} has both {first!r} and {second!r}.")
    actuals_labels = [label for label in labels if names.normalize_column_name(label) in names.TARGET]
    has_listed_actuals = actuals_labels and options.target_col is None and options.value_col is not None
    models = [label for label in labels if label not in actuals_labels]
    return models, actuals_labels[0] if has_listed_actuals else None


def _match_models(
    available: list[str], options: TableOptions, *, allow_missing: bool
) -> dict[str, str | None]:
    """Map each model of `options.models`, by default all, to its name in `available`."""
    requested = options.models or available
    if len(requested) > MAX_MODELS:
        raise InputError(f"The table has {len(requested):,} models, above the limit of {MAX_MODELS:,}.")
    matches = names.match_names(sorted(requested), available)
    if allow_missing:
        return matches
    if missing := [model for model, name in matches.items() if name is None]:
        raise make_unknown_name_error("model", missing[0], available)
    return {name: name for name in sorted(map(str, matches.values()))}


def _is_error_column(table: InputTable, name: str, options: TableOptions) -> bool:
    """Return whether column `name` is `±(y - forecast)` for a forecast whose name is a part of `name`.

    The values alone cannot show which of the two columns is the forecast.
    """
    words = names.split_words(name)
    if options.target_col is None or len(words) < 2:
        return False
    affixes = ["_".join(affix) for index in range(1, len(words)) for affix in (words[:index], words[index:])]
    for model in table.find_by_aliases(affixes):
        columns = table.get_columns([name, model, options.target_col])
        if model == options.target_col or not all(map(is_numeric, columns)):
            continue
        rows = np.flatnonzero(columns[0].notna())[:_MAX_ERROR_ROW_COUNT]
        values, forecasts, y = (column.iloc[rows].to_numpy(float, na_value=np.nan) for column in columns)
        with np.errstate(all="ignore"):
            errors = np.abs(y - forecasts)
            is_valid = np.isfinite(errors) & (errors > 0) & (y != 0) & (forecasts != 0)
            mismatch = np.abs(np.abs(values) - errors)[is_valid].sum()
            if is_valid.sum() >= _MIN_ERROR_ROW_COUNT and mismatch < _ERROR_RTOL * errors[is_valid].sum():
                return True
    return False
