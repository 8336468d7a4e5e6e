"""Choose a hub's round, and read its submissions and those of the earlier rounds."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from forecomb.arrays import Ints
from forecomb.errors import InputError, make_unknown_name_error, warn_about_input
from forecomb.tables.columns import names
from forecomb.tables.hubs.directory import HubDirectory
from forecomb.tables.hubs.files import is_iso_date, list_labels, map_labels, normalize_number, parse_dates
from forecomb.tables.hubs.model_output import (
    FilesByModel,
    compute_forecast_indices,
    describe_first_row,
    get_round_id,
    list_submissions,
    list_task_columns,
    raise_if_any_row,
    read_submissions,
)
from forecomb.tables.hubs.tasks import RoundGroup, TasksConfig, read_tasks_config
from forecomb.tables.hubs.validation import match_model_tasks
from forecomb.tables.options import TableOptions, format_option

logger = logging.getLogger("forecomb")


@dataclass(frozen=True)
class HubRound:
    hub: HubDirectory
    config: TasksConfig
    group: RoundGroup
    round_id: str
    rows: pd.DataFrame
    """The submissions of this round and of the earlier ones, as `read_submissions` returns them."""
    round_ids: pd.Series
    """The round of each of `rows`, from the name of its file."""

    @cached_property
    def current_rows(self) -> pd.DataFrame:
        return self.rows[self.round_ids == self.round_id]

    @cached_property
    def model_task_indices(self) -> Ints:
        """The model task of each of `current_rows`, or -1 if its forecast has a row that none allows."""
        indices = pd.Series(match_model_tasks(self.current_rows, self.group))
        return indices.groupby(compute_forecast_indices(self.current_rows)).transform("min").to_numpy()

    @cached_property
    def origin_column(self) -> str | None:
        """The task id that holds the issue date."""
        return self._find_date_column(names.ORIGIN) or (
            self.group.round_column if is_iso_date(self.round_id) else None
        )

    @cached_property
    def period_column(self) -> str | None:
        """The task id that holds the date of the target period."""
        return self._find_date_column(names.TIME, excluded=self.group.round_column)

    @property
    def horizon_column(self) -> str | None:
        return next(filter(names.is_horizon, self.group.task_ids), None)

    @property
    def derived_task_ids(self) -> list[str]:
        """Those that the hub declares, and in any case a period that follows from a horizon."""
        declared = self.group.derived_task_ids or self.config.derived_task_ids or []
        return [*declared, self.period_column] if self.period_column and self.horizon_column else declared

    def get_issue_dates(self, rows: pd.DataFrame) -> pd.Series:
        """Return the issue date of each of `rows`, a subset of `self.rows`, or NaT if it has none."""
        labels = rows[self.origin_column] if self.origin_column else self.round_ids.iloc[rows.index]
        return parse_dates(map_labels(labels, lambda label: label if is_iso_date(label) else ""))

    def _find_date_column(self, aliases: tuple[str, ...], excluded: str | None = None) -> str | None:
        by_alias = {
            names.normalize_column_name(name): name for name in self.group.task_ids if name != excluded
        }
        candidates = (by_alias[alias] for alias in aliases if alias in by_alias)
        return next((name for name in candidates if is_iso_date(list_labels(self.rows[name])[-1])), None)


def read_round(hub: HubDirectory, options: TableOptions, round_id: str | None, ensemble_id: str) -> HubRound:
    """Read the round `round_id`, by default the last with a submission. `ensemble_id` is never a member."""
    config = read_tasks_config(hub.tasks_path)
    files = list_submissions(hub, options.models, logger.info)
    files.pop(ensemble_id, None)
    if not files:
        raise InputError(f"{hub.model_output} has no model to combine other than {ensemble_id!r} itself.")
    round_by_path = {str(path): get_round_id(path, model) for model, paths in files.items() for path in paths}
    ordered_ids = _sort_round_ids(round_by_path, config)
    if round_id is None:
        round_id = ordered_ids[-1]
    elif round_id not in ordered_ids:
        raise make_unknown_name_error("round_id", round_id, reversed(ordered_ids))
    if (group := config.find_round(round_id)) is None:
        raise _make_unknown_round_error(round_id, round_by_path)
    if options.target is not None and "target" not in group.task_ids:
        raise InputError(f"{format_option('target')} requires the task id 'target', which tasks.json lacks.")
    known_ids = set(ordered_ids[: ordered_ids.index(round_id) + 1])
    known_files: FilesByModel = {
        model: [path for path in paths if round_by_path[str(path)] in known_ids]
        for model, paths in files.items()
    }
    rows = read_submissions(hub, known_files, options.target, options.encoding)
    column_types = config.infer_column_types()
    for name in group.task_ids:
        if name not in rows:
            rows[name] = pd.Series("", rows.index, "category")
        elif column_types[name] in ("int32", "double"):
            rows[name] = map_labels(rows[name], normalize_number)
    round_ids = map_labels(rows["source_file"], lambda path: round_by_path.get(path, ""))
    hub_round = HubRound(hub, config, group, round_id, rows, round_ids)
    _validate_members(hub_round)
    return hub_round


def _sort_round_ids(round_by_path: dict[str, str], config: TasksConfig) -> list[str]:
    """Sort dates chronologically, and other ids as `tasks.json` lists them."""
    round_ids = set(round_by_path.values())
    if all(map(is_iso_date, round_ids)):
        return sorted(round_ids)
    configured = dict.fromkeys(round_id for group in config.rounds for round_id in group.round_ids)
    if unknown_ids := round_ids.difference(configured):
        raise _make_unknown_round_error(min(unknown_ids, key=is_iso_date), round_by_path)
    return [round_id for round_id in configured if round_id in round_ids]


def _make_unknown_round_error(round_id: str, round_by_path: dict[str, str]) -> InputError:
    path = next(Path(path) for path, candidate in round_by_path.items() if candidate == round_id)
    return InputError(
        f"In {path}: the name must have the form ROUND-MODEL, but tasks.json has no round {round_id!r}."
    )


def _validate_members(hub_round: HubRound) -> None:
    """Report the rows of the current round that would make the ensemble invalid."""
    rows, group = hub_round.current_rows, hub_round.group
    if rows.empty:
        raise InputError(f"The submissions of round {hub_round.round_id} have no values to combine.")
    for name in list_task_columns(rows):
        if name not in group.task_ids:
            raise_if_any_row(rows, rows[name] != "", f"column {name!r} is not a task id in tasks.json")
    if (column := group.round_column) is not None:
        raise_if_any_row(rows, rows[column] != hub_round.round_id, f"{column} differs from the file's name")
    # Hubs edit tasks.json between seasons, so it may no longer allow a forecast that it once accepted.
    if (is_excluded := hub_round.model_task_indices < 0).any():
        is_invalid = match_model_tasks(rows, group) < 0
        message = describe_first_row(rows, is_invalid, "no model task in tasks.json allows the row")
        if is_excluded.all():
            raise InputError(message)
        warn_about_input(f"Left out the {is_excluded.sum():,} row(s) of invalid forecasts. {message}")
