"""Split a round into pools: the forecasts of one target and output type, with their history and actuals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from forecomb.api.hubs.rounds import HubRound
from forecomb.tables.columns.labels import Labels, join_labels
from forecomb.tables.hubs.files import compute_group_indices, list_labels, parse_dates
from forecomb.tables.hubs.model_output import raise_if_any_row
from forecomb.tables.hubs.tasks import ModelTask, OutputType, TargetMetadata

TIME_UNITS = {"day": "D", "week": "7D", "month": None}
"""The values of `time_unit`, each with its `freq`. Months may be dated by any day, so theirs is inferred."""


@dataclass(frozen=True)
class Pool:
    hub_round: HubRound
    model_task: ModelTask
    target: dict[str, str]
    """The label of each task id that names the target."""
    output_type: str
    rows: pd.DataFrame
    """The submitted rows of all rounds, with the index that they have in `hub_round.rows`."""

    @property
    def name(self) -> str:
        return f"the {self.output_type} output" + "".join(f" of {label!r}" for label in self.target.values())

    @property
    def specification(self) -> OutputType:
        return self.model_task.output_types[self.output_type]

    @property
    def metadata(self) -> TargetMetadata:
        return self.model_task.get_target_metadata(self.target)

    @cached_property
    def is_current(self) -> np.ndarray:
        return (self.hub_round.round_ids.iloc[self.rows.index] == self.hub_round.round_id).to_numpy()

    @cached_property
    def issue_dates(self) -> pd.Series:
        return self.hub_round.get_issue_dates(self.rows)

    @cached_property
    def periods(self) -> pd.Series:
        """The date of each row's target period: given, derived from the horizon, or NaT."""
        period_column, horizon_column = self.hub_round.period_column, self.hub_round.horizon_column
        if period_column is not None:
            return parse_dates(self.rows[period_column])
        periods = pd.Series(pd.NaT, self.rows.index, "datetime64[ns]")
        if horizon_column is not None and (unit := self.metadata.time_unit) in TIME_UNITS:
            for label in list_labels(self.rows[horizon_column]):
                if label.removeprefix("-").isdecimal():
                    offset = pd.DateOffset(**{f"{unit}s": int(label)})
                    periods = periods.mask(self.rows[horizon_column] == label, self.issue_dates + offset)
        return periods

    @cached_property
    def has_dates(self) -> np.ndarray:
        return (self.periods.notna() & self.issue_dates.notna()).to_numpy()

    @property
    def is_dated(self) -> bool:
        """Whether the current rows have a period and an issue date, without which no actual can be used."""
        return bool(self.has_dates[self.is_current].all())

    @cached_property
    def id_columns(self) -> list[str]:
        """The task ids that identify a series."""
        hub_round = self.hub_round
        excluded = {hub_round.group.round_column, *self.target}
        if self.is_dated:
            excluded |= {hub_round.origin_column, hub_round.period_column, hub_round.horizon_column}
        return [name for name in hub_round.group.task_ids if name not in excluded and self._is_used(name)]

    @cached_property
    def keys(self) -> pd.DataFrame:
        """The columns `unique_id` and `ds` of each row, and its `reference_date` if the pool is dated."""
        keys = pd.DataFrame(
            {"unique_id": build_series_ids(self.rows, self.id_columns), "ds": 1}, self.rows.index
        )
        if self.is_dated:
            return keys.assign(ds=self.periods.to_numpy(), reference_date=self.issue_dates.to_numpy())
        return keys

    @cached_property
    def current_tasks(self) -> pd.DataFrame:
        """The distinct task ids of the current round, indexed by their `unique_id` and `ds`."""
        rows, keys = self.rows[self.is_current], self.keys[self.is_current]
        task_ids = self.hub_round.group.task_ids
        task_index = compute_group_indices(rows, task_ids)
        index = pd.MultiIndex.from_arrays([keys["unique_id"].astype(str), keys["ds"]])
        # Of two tasks with one period, the one with fewer rows is the likelier mistake.
        order = np.unique(task_index, return_index=True)[1][
            np.argsort(-np.bincount(task_index), kind="stable")
        ]
        problem = "another row has the same period with a different horizon"
        raise_if_any_row(rows.iloc[order], index[order].duplicated(), problem)
        return rows[task_ids].iloc[order].astype(str).set_axis(index[order])

    def with_rows(self, rows: pd.DataFrame) -> Self:
        return replace(self, rows=rows)

    def _is_used(self, task_id: str) -> bool:
        return self.model_task.get_allowed_values(task_id).labels != [""]


def build_series_ids(rows: pd.DataFrame, id_columns: Sequence[str]) -> pd.Categorical:
    """Join the labels of `id_columns`. Without any, all rows are one series."""
    if not id_columns or rows.empty:
        return pd.Categorical(["series"] * len(rows))
    columns = [rows[name].cat for name in id_columns]
    texts, codes = join_labels(
        [Labels(cat.categories.to_numpy(), cat.codes.to_numpy(np.int64)) for cat in columns]
    )
    return pd.Categorical.from_codes(codes, [text or "none" for text in texts])


def iterate_pools(hub_round: HubRound, model_task_index: int) -> Iterator[Pool]:
    """Yield a pool for each target and output type that the round's members gave for one model task."""
    task, all_rows = hub_round.group.model_tasks[model_task_index], hub_round.rows
    current_rows = hub_round.current_rows[hub_round.model_task_indices == model_task_index]
    if current_rows.empty:
        return
    # The dates of earlier rounds need not be listed with this round's.
    dates = {hub_round.group.round_column, hub_round.origin_column, hub_round.period_column}
    is_allowed = (hub_round.round_ids != hub_round.round_id).to_numpy()
    for name in set(hub_round.group.task_ids) - dates:
        is_allowed &= all_rows[name].isin(task.get_allowed_values(name).labels).to_numpy()
    is_allowed[current_rows.index] = True
    key_names = [*task.target_columns, "output_type"]
    current_keys = set(current_rows[key_names].drop_duplicates().itertuples(index=False, name=None))
    for key, rows in all_rows[is_allowed].groupby(key_names, observed=True):
        if key in current_keys:
            pool = Pool(hub_round, task, dict(zip(task.target_columns, key[:-1], strict=True)), key[-1], rows)
            is_usable = pool.has_dates if pool.is_dated else pool.is_current
            yield pool if is_usable.all() else pool.with_rows(rows[is_usable])
