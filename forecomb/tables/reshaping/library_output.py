"""Rewrite the output of a forecasting library as a table with standard column names."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pandas as pd

from forecomb.data.samples import check_sample_cell_count
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.columns.libraries import ColumnRole
from forecomb.tables.inference.libraries import ColumnMatch, match_library_columns
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions, format_option
from forecomb.tables.plan import UnusedReason

type _Matches = dict[str, ColumnMatch]

_UNUSED_REASONS = {
    ColumnRole.COMPONENT: UnusedReason.COMPONENT,
    ColumnRole.LATER_STEP: UnusedReason.LATER_STEP,
    ColumnRole.METADATA: UnusedReason.LIBRARY_METADATA,
    ColumnRole.STANDARD_ERROR: UnusedReason.LIBRARY_METADATA,
    ColumnRole.UNSUPPORTED: UnusedReason.UNSUPPORTED,
}
# Bounds are normal if their distance in standard errors is the same in every row, within this tolerance.
_Z_SCORE_RTOL = 0.02


def standardize_library_output(table: InputTable, options: TableOptions) -> tuple[InputTable, TableOptions]:
    """Rename quantiles and bounds, move the unused columns to `ignored`, and set the roles of key columns."""
    matches = match_library_columns(table, options)
    if not matches:
        return table, options
    _raise_if_unsupported(matches, options)
    table = _merge_steps(table, matches, options)
    options = _assign_roles(table, matches, options)
    table, ignored = _label_models(table, matches, options)
    columns: dict[str, pd.Series] = {}
    for name, column in table.columns.items():
        match = matches.get(name)
        if match and match.role in _UNUSED_REASONS:
            ignored[name] = _UNUSED_REASONS[match.role]
            continue
        for standard_name, values in _rename_column(table, name, matches, options):
            if columns.setdefault(standard_name, values) is not values:
                raise InputError(
                    f"Columns {columns[standard_name].name!r} and {column.name!r} both give "
                    f"{standard_name!r}. Keep one variable, or pass a dict with a table per model."
                )
    return _stack_samples(table.with_columns(columns).with_ignored(ignored), matches, options)


def _stack_samples(
    table: InputTable, matches: _Matches, options: TableOptions
) -> tuple[InputTable, TableOptions]:
    """Replace the `SAMPLE` columns with a row per sample, a column per model and a column of labels."""
    columns_by_model: dict[str, dict[int, str]] = {}
    for name, match in matches.items():
        if match.role is ColumnRole.SAMPLE:
            # Darts names the samples after the series, whose actuals the table may also have.
            model = match.groups["model"] + ("_samples" if match.groups["model"] in table.columns else "")
            columns_by_model.setdefault(model, {})[int(match.groups["sample"])] = name
    requested = [*(options.models or ()), *options.get_column_names("value_col")]
    selects_other_columns = any(map(table.find_column, requested)) and columns_by_model.keys().isdisjoint(
        requested
    )
    if not columns_by_model or selects_other_columns:
        return table, options
    labels = sorted({label for columns in columns_by_model.values() for label in columns})
    check_sample_cell_count(len(labels), len(columns_by_model), table.n_rows)
    sample_col = options.sample_col or "sample"
    stacked = {sample_col: np.tile(labels, table.n_rows)}
    for model, columns in columns_by_model.items():
        values = np.full((table.n_rows, len(labels)), np.nan)
        for index, label in enumerate(labels):
            if label in columns:
                values[:, index] = table.read_numbers(columns[label], options)
        stacked[model] = values.ravel()
    other_names = table.list_names_except(
        name for columns in columns_by_model.values() for name in columns.values()
    )
    if sample_col in other_names:
        raise InputError(
            f"The table has samples both in columns and in the rows of {sample_col!r}. Keep one."
        )
    repeated = table.with_columns({name: table.columns[name] for name in other_names}).take_rows(
        np.repeat(np.arange(table.n_rows), len(labels))
    )
    new_columns = {name: column.reset_index(drop=True) for name, column in repeated.columns.items()}
    new_columns |= {name: pd.Series(values, name=name) for name, values in stacked.items()}
    return repeated.with_columns(new_columns), replace(options, sample_col=sample_col)


def _find_by_role(matches: _Matches, role: ColumnRole) -> str | None:
    return next((name for name, match in matches.items() if match.role is role), None)


def _raise_if_unsupported(matches: _Matches, options: TableOptions) -> None:
    """Raise `InputError` for an `UNSUPPORTED` column, unless `options` select the forecasts."""
    if (name := _find_by_role(matches, ColumnRole.UNSUPPORTED)) and not (options.models or options.value_col):
        match = matches[name]
        raise InputError(
            f"In the output of {match.convention.library}, column {name!r} is {match.rule.problem}. "
            f"If the table has point forecasts, name them in {format_option('models')} or, for a table per "
            f"model, in {format_option('value_col')}."
        )


def _merge_steps(table: InputTable, matches: _Matches, options: TableOptions) -> InputTable:
    """Fill the gaps in each column at step 1 from the lowest later step that has a value.

    That is the meaning of a table without cutoffs: history rows are at step 1, and later rows at 1, 2, 3.
    """
    steps = {name: match for name, match in matches.items() if match.role is ColumnRole.LATER_STEP}
    if not steps:
        return table
    origins = options.get_column_names("cutoff_col", "horizon_col") + table.find_by_aliases(names.ORIGIN)
    if origins := [name for name in table.columns if name in origins or names.is_horizon(name)]:
        raise InputError(
            f"Columns such as {next(iter(steps))!r} each hold one step of a model, but column {origins[0]!r} "
            "also gives each row's step. Keep one column with the forecast at that row's step."
        )
    columns = dict(table.columns)
    for name, match in sorted(steps.items(), key=lambda item: int(item[1].groups["step"])):
        first_step = match.rule.first_step.format(**match.groups)
        earlier = table.with_columns(columns).read_numbers(first_step, options)
        merged = np.where(np.isnan(earlier), table.read_numbers(name, options), earlier)
        columns[first_step] = pd.Series(merged, columns[first_step].index, name=first_step)
    return table.with_columns(columns)


def _assign_roles(table: InputTable, matches: _Matches, options: TableOptions) -> TableOptions:
    """Set the `time_col`, `model_col`, `sample_col` and `value_col` that `options` leaves open."""
    time_col = options.time_col or _find_by_role(matches, ColumnRole.TIME)
    if (model_col := _find_by_role(matches, ColumnRole.MODEL)) is None:
        return replace(options, time_col=time_col)
    return replace(
        options,
        time_col=time_col,
        model_col=options.model_col or model_col,
        sample_col=options.sample_col or _find_by_role(matches, ColumnRole.SAMPLE_LABEL),
        value_col=options.value_col or _find_by_role(matches, ColumnRole.POINT),
    )


def _label_models(
    table: InputTable, matches: _Matches, options: TableOptions
) -> tuple[InputTable, dict[str, UnusedReason]]:
    """Merge the `MODEL` and `MODEL_ID` columns into `model_col`. Also return the one that is dropped.

    A name that several ids share gets the id as a prefix. A row without an id, an actual, keeps its name.
    """
    name_col, id_col = _find_by_role(matches, ColumnRole.MODEL), _find_by_role(matches, ColumnRole.MODEL_ID)
    model_col = table.find_column(options.model_col)
    if name_col is None or id_col is None or model_col is None or model_col not in (name_col, id_col):
        return table, {}
    model_names, model_ids = (
        pd.Series(texts[codes]) for texts, codes in map(table.encode_labels, (name_col, id_col))
    )
    if model_col == id_col:
        labels, dropped = model_ids.mask(model_ids.isin(["", "NA"]), model_names), name_col
    else:
        is_shared = model_ids.groupby(model_names).transform("nunique") > 1
        labels, dropped = model_names.mask(is_shared, model_ids + "_" + model_names), id_col
    columns = {name: table.columns[name] for name in table.list_names_except([dropped])}
    columns[model_col] = labels.rename(model_col).set_axis(columns[model_col].index)
    return table.with_columns(columns), {dropped: UnusedReason.LIBRARY_METADATA}


def _rename_column(
    table: InputTable, name: str, matches: _Matches, options: TableOptions
) -> Iterator[tuple[str, pd.Series]]:
    """Yield the standard name and the values of column `name`, or of both bounds if it holds intervals."""
    column, match = table.columns[name], matches.get(name)
    if match is None:
        yield name, column
        return
    point_col = table.find_column(options.value_col) if options.value_col else None
    point_col = point_col or _find_by_role(matches, ColumnRole.POINT)
    model = match.groups.get("model") or point_col
    prefix = f"{model}-" if model else ""
    match match.role:
        case ColumnRole.QUANTILE | ColumnRole.ORDERED_QUANTILE:
            yield f"{prefix}q-{_format_percent(match.percent or 50)}", column
        case ColumnRole.BOUND:
            width = match.percent or _infer_normal_width(table, name, matches, options)
            width = width or options.interval_width or match.convention.interval_width
            side = "lo" if match.groups["side"].startswith("l") else "hi"
            yield f"{prefix}{side}-{_format_percent(width)}", column
        case ColumnRole.INTERVAL:
            cells = column.astype("string")
            fields = cells.str.extract(f"^{match.rule.cells}$")
            is_valid = (fields["percent"] == match.groups["percent"]).fillna(False)
            for side, group in (("lo", "lower"), ("hi", "upper")):
                # An invalid cell is kept, so that parsing reports it.
                yield (
                    f"{prefix}{side}-{match.groups['percent']}",
                    fields[group].where(is_valid, cells).rename(name),
                )
        case _:
            yield name, column


def _format_percent(percent: float) -> str:
    """Format `percent` without an exponent, and without the error of a level that was stored as float32."""
    return np.format_float_positional(percent, precision=4, trim="-")


def _infer_normal_width(
    table: InputTable, name: str, matches: _Matches, options: TableOptions
) -> float | None:
    """Return the width in percent of the bound `name`, if it is `point ± z * standard_error` for one `z`."""
    model = matches[name].groups.get("model")
    siblings = {other: match for other, match in matches.items() if match.groups.get("model") == model}
    point_col = model or _find_by_role(siblings, ColumnRole.POINT)
    error_col = _find_by_role(siblings, ColumnRole.STANDARD_ERROR)
    if point_col is None or error_col is None:
        return None
    bounds, points, errors = (table.read_numbers(column, options) for column in (name, point_col, error_col))
    with np.errstate(all="ignore"):
        z_scores = np.abs(bounds - points) / errors
    z_scores = z_scores[np.isfinite(z_scores)]
    if not len(z_scores) or not np.allclose(z_scores, z_score := np.median(z_scores), rtol=_Z_SCORE_RTOL):
        return None
    width = 200 * NormalDist().cdf(z_score) - 100
    # Rounding gives both bounds the same width, even if the file's values are rounded.
    return round(2 * width) / 2 if width < 99.6 else min(round(width, 2), 99.99)
