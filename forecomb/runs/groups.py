"""Loading of the groups of raw series that a config specifies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from forecomb.backtest.covariates.reading import attach_covariates, get_covariate_names
from forecomb.data.series import Series
from forecomb.errors import InputError
from forecomb.runs.config import Config
from forecomb.tables.datasets import (
    DATASETS,
    DatasetGroup,
    get_group_names,
    load_group,
    match_name,
    split_holdout,
)
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import SeriesTable, read_series
from forecomb.tables.time.encoding import TimeEncoding


@dataclass(frozen=True)
class LoadedGroup:
    """A group of series with a description of its source."""

    group: DatasetGroup
    """The series to backtest."""
    available_count: int
    """The number of series in the source, before sampling and before short series are dropped."""
    is_subset: bool = False
    """Whether the source itself has only some of the series of a competition's group."""
    time_encoding: TimeEncoding = field(default_factory=TimeEncoding)

    @classmethod
    def from_benchmark(cls, group: DatasetGroup) -> LoadedGroup:
        return cls(group, len(group.train), is_subset=not group.is_complete)

    @property
    def title(self) -> str:
        return format_group_title(self.group.dataset, self.group.name)

    @property
    def extent(self) -> str:
        """The number of series as text, such as "500 of 23,000 series"."""
        series_count = len(self.group.train)
        source = f"{'a subset of ' if self.is_subset else ''}{self.available_count:,} series"
        return source if series_count == self.available_count else f"{series_count:,} of {source}"


def format_group_title(dataset: str | None, group_name: str) -> str:
    """Prefix `group_name` with `dataset` if that is a built-in data set, as in "M4 Yearly"."""
    return f"{str(dataset).capitalize()} {group_name}" if str(dataset).lower() in DATASETS else group_name


def read_series_with_covariates(
    source: Any,
    layout: TableOptions,
    horizon: int,
    *,
    season_length: int | Sequence[int] | None,
    future: Any,
    covariates: bool | Sequence[str] | None,
    held_out: bool = False,
) -> tuple[SeriesTable, Series]:
    """Read raw series from `source`, and return the table and its series with their covariates attached.

    `future` and `covariates` are as in `forecast`. With `held_out`, the last `horizon` periods of `source`
    are the test period.
    """
    column_names = get_covariate_names(future, covariates, layout)
    table = read_series(source, layout, season_length=season_length, covariates=column_names)
    return table, attach_covariates(table, horizon, future, covariates, held_out=held_out)


def make_group_loaders(
    config: Config, requested_groups: list[str] | None, data_dir: Path, *, validation: bool
) -> dict[str, Callable[[], LoadedGroup]]:
    """Return a function for each selected group that loads and samples its series."""
    names = get_group_names(config.dataset) if config.dataset else (Path(str(config.file)).stem,)
    requested_sizes = (
        config.sample if isinstance(config.sample, dict) else dict.fromkeys(names, config.sample)
    )
    sample_sizes = {match_name("group", name, names): size for name, size in requested_sizes.items()}

    def load_sample(name: str) -> LoadedGroup:
        if config.dataset:
            loaded = LoadedGroup.from_benchmark(load_group(config.dataset, name, data_dir))
        else:
            loaded = _load_file(config, name)
        group = loaded.group
        if (sample_size := sample_sizes.get(name)) is not None:
            group = group.sample(sample_size, config.seed)
        return replace(loaded, group=group.for_validation() if validation else group)

    return {name: partial(load_sample, name) for name in select_groups(config, requested_groups, names)}


def select_groups(config: Config, requested_groups: list[str] | None, names: tuple[str, ...]) -> list[str]:
    """Resolve `requested_groups`, or else `config.groups`, against `names`. The default is all `names`."""
    if requested_groups is not None and not requested_groups:
        raise InputError(f"`groups` is empty. It must contain at least one of: {', '.join(names)}.")
    return [match_name("group", name, names) for name in requested_groups or config.groups or names]


def _load_file(config: Config, name: str) -> LoadedGroup:
    """Read `config.file`, and hold out the last `config.horizon` periods of each series."""
    assert config.horizon is not None
    table, series = read_series_with_covariates(
        config.file,
        config.get_table_options(),
        config.horizon,
        season_length=config.season_length,
        future=config.future,
        covariates=config.covariates,
        held_out=True,
    )
    return LoadedGroup(
        split_holdout(series, config.horizon, name), len(series), time_encoding=table.time_encoding
    )
