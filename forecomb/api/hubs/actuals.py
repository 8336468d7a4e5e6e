"""Match a hub's target data to a pool, as it had been published by the round's issue date."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from forecomb.api.hubs.pools import Pool, build_series_ids
from forecomb.errors import InputError
from forecomb.tables.columns import names
from forecomb.tables.hubs.categories import find_observed_categories
from forecomb.tables.hubs.files import (
    VALUE_COLUMNS,
    map_labels,
    name_file_in_errors,
    normalize_number,
    parse_dates,
)
from forecomb.tables.hubs.target_data import TargetData, select_target_data
from forecomb.tables.options import format_option


def raise_if_target_is_ambiguous(pools: Sequence[Pool], data_sets: Sequence[TargetData]) -> None:
    """Raise `InputError` if a data set that names no target would supply the observations of several."""
    targets_by_source: dict[str, set[str]] = {}
    for pool in pools:
        selected = select_target_data(data_sets, pool.target, pool.output_type)
        is_numeric = pool.is_dated and pool.output_type != "pmf"
        if (
            is_numeric
            and selected
            and (absent := [name for name in pool.target if name not in selected.rows])
        ):
            targets = targets_by_source.setdefault(selected.source, set())
            targets.add("/".join(pool.target[name] for name in absent))
            if len(targets) > 1:
                raise InputError(
                    f"{selected.source} has no column {absent[0]!r}, so it does not say which of "
                    f"{names.format_names(sorted(targets))} it observes. Add the column, or set "
                    f"{format_option('target')}."
                )


def find_actuals(
    pool: Pool, data_sets: Sequence[TargetData], delay: int, categories: Sequence[str] = ()
) -> pd.DataFrame | None:
    """Return `unique_id, ds, y` and any `as_of`, or None if no actual of `pool` had been published.

    With `categories`, `y` is one of them, and there is a column `horizon` if the target data has one.
    """
    selected = select_target_data(data_sets, pool.target, pool.output_type) if pool.is_dated else None
    if selected is None:
        return None
    # An observation cannot be attributed to one value of a task id that it lacks, such as a scenario.
    absent_ids = [name for name in pool.id_columns if name not in selected.rows]
    if any(pool.rows[name].nunique() > 1 for name in absent_ids):
        return None
    constants = {
        name: pd.Series(pool.rows[name].iloc[0], selected.rows.index, "category") for name in absent_ids
    }
    with name_file_in_errors(selected.source):
        actuals = _standardize_columns(selected.rows.assign(**constants), pool, categories)
        issue_date = pool.issue_dates[pool.is_current].max()
        is_known = actuals["ds"].between(pool.periods.min(), issue_date, "left" if delay else "both")
        if "as_of" in actuals:
            is_known &= actuals["as_of"] <= issue_date
        actuals = actuals[is_known & actuals["y"].notna()].drop_duplicates()
        if (is_conflict := actuals.duplicated(actuals.columns.drop("y"))).any():
            series, period = actuals.loc[is_conflict, ["unique_id", "ds"]].iloc[0]
            raise InputError(f"there are different actuals for series {series!r} at {period:%Y-%m-%d}")
    return None if actuals.empty else actuals.reset_index(drop=True)


def look_up_categories(pool: Pool, actuals: pd.DataFrame) -> np.ndarray:
    """Return the latest version of the observed category for each row of `pool`, or NaN."""
    keys = pool.keys[["unique_id", "ds"]]
    if "horizon" in actuals:
        keys = keys.assign(horizon=pool.rows[pool.hub_round.horizon_column].array)
    if "as_of" in actuals:
        actuals = actuals.sort_values("as_of").drop_duplicates(list(keys.columns), keep="last")
    return keys.merge(actuals, how="left")["y"].to_numpy()


def _standardize_columns(rows: pd.DataFrame, pool: Pool, categories: Sequence[str]) -> pd.DataFrame:
    by_alias = {names.normalize_column_name(name): name for name in rows.columns}

    def find_column(*aliases: str | None) -> str | None:
        normalized = (names.normalize_column_name(alias) for alias in aliases if alias)
        return next((by_alias[alias] for alias in normalized if alias in by_alias), None)

    date_column = find_column(pool.hub_round.period_column, *names.TIME, *names.MAYBE_TIME)
    value_column = find_column("oracle_value", *names.ACTUAL, "value")
    if date_column is None or value_column is None:
        raise InputError("target data requires the columns 'target_end_date' or 'date', and 'observation'")
    values = rows[value_column]
    if value_column not in VALUE_COLUMNS:
        values = values.astype(str).replace("", "nan").astype(float)
    as_of_column, horizon_column = find_column(*names.AS_OF), find_column(pool.hub_round.horizon_column)
    label_names = [*pool.id_columns, date_column, *filter(None, [as_of_column, horizon_column])]
    if categories:
        indicator_names = [name for name in ("output_type", "output_type_id") if name in rows]
        rows = find_observed_categories(
            rows[label_names + indicator_names].assign(observation=values), categories
        )
        values = rows["y"]
    actuals = {"unique_id": build_series_ids(rows, pool.id_columns), "ds": parse_dates(rows[date_column])}
    if as_of_column is not None:
        actuals["as_of"] = parse_dates(rows[as_of_column])
    if categories and horizon_column is not None and (rows[horizon_column] != "").all():
        actuals["horizon"] = map_labels(rows[horizon_column], normalize_number)
    return pd.DataFrame(actuals | {"y": values}, rows.index)
