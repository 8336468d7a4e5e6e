"""Experiment configs: TOML files that are validated before any computation."""

import os
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from forecomb.backtest.loading import format_exception
from forecomb.backtest.pool import resolve_pool
from forecomb.backtest.spec import ModelSpec
from forecomb.engine.method import Method
from forecomb.errors import InputError, make_unknown_name_error
from forecomb.evaluation.task import BENCHMARK
from forecomb.methods.registry import get_method_name, make_method, split_spec
from forecomb.report.text import make_figure_name
from forecomb.runs.backtesting import Backtester
from forecomb.scoring.metrics import QUANTILE_METRICS, resolve_metric
from forecomb.tables.options import TableOptions, get_option_fields

# The configs are inside the package in a wheel, and next to it in a checkout.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_BUILTIN_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not _BUILTIN_DIRECTORY.is_dir():
    _BUILTIN_DIRECTORY = _PACKAGE_DIRECTORY.parent / "configs"
_MAX_CONFIG_BYTES = 1_000_000
_MAX_EXTENDS_DEPTH = 20
_RESERVED_COLUMNS = ("group", "unique_id", "ds", "cutoff", "quantile", "y")

# The keys that are valid only with some data sources, by the key that selects the source.
_BACKTEST_KEYS = {"sample", "origins", "models", "timeout", "nonnegative", "levels", "sweep"}
_FILE_KEYS = {"horizon", "season_length", "columns", "future", "covariates"}
_KEYS_BY_SOURCE = {
    "dataset": _BACKTEST_KEYS | {"groups"},
    "pools": {"groups", "columns", "warmup"},
    "file": _BACKTEST_KEYS | _FILE_KEYS,
}
_SOURCE_SPECIFIC_KEYS = set().union(*_KEYS_BY_SOURCE.values())

type TomlTable = dict[str, Any]

Count = Annotated[int, Field(ge=1, le=10_000_000)]
NonemptyString = Annotated[str, Field(pattern=r"^[^\x00]+$")]
SpecList = Annotated[list[str | dict[str, Any]], Field(min_length=1, max_length=2000)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


_COLUMN_FIELDS: dict[str, Any] = {
    name: (option.type, None) for name, option in get_option_fields().items() if name != "losses"
}
ColumnsConfig = create_model("ColumnsConfig", __base__=_StrictModel, **_COLUMN_FIELDS)


class SweepConfig(_StrictModel):
    """Fit on `draws` random samples of each of `sizes` series, and score on `held_out` other series."""

    held_out: Count = 200
    sizes: Annotated[list[Count], Field(min_length=1, max_length=100)] = [5, 10, 20, 50, 200]
    draws: Annotated[int, Field(ge=1, le=10_000)] = 25


class PoolConfig(_StrictModel):
    """A file of precomputed forecasts. Its settings override those of the enclosing config."""

    file: NonemptyString
    name: NonemptyString | None = None
    actuals: NonemptyString | None = None
    score_on: Literal["latest", "first_release"] = "latest"
    rivals: NonemptyString | None = None
    against: NonemptyString | None = None
    metric: NonemptyString | None = None
    ranked: bool = True
    future: list[str] | None = None
    covariates: bool | list[str] | None = None
    columns: ColumnsConfig = ColumnsConfig()  # type: ignore[valid-type]


_NESTED_MODELS: dict[str, type[_StrictModel]] = {
    "columns": ColumnsConfig,
    "sweep": SweepConfig,
    "pools": PoolConfig,
}


class Config(_StrictModel):
    """An experiment. Each field is a key of the TOML file."""

    description: str = ""
    dataset: NonemptyString | None = None
    groups: Annotated[list[str], Field(min_length=1)] | None = None
    file: NonemptyString | None = None
    pools: Annotated[list[PoolConfig], Field(min_length=1, max_length=1000)] | None = None
    warmup: Annotated[float, Field(ge=0, le=0.99)] | None = None
    horizon: Count | None = None
    season_length: Count | Annotated[list[Count], Field(min_length=1)] | None = None
    future: list[str] | None = None
    covariates: bool | list[str] | None = None
    columns: ColumnsConfig = ColumnsConfig()  # type: ignore[valid-type]
    sample: Count | dict[str, Count] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    origins: Annotated[int, Field(ge=0, le=1000)] = 4
    models: SpecList | None = None
    timeout: Annotated[float, Field(gt=0, le=1e6)] = 600
    nonnegative: bool = False
    methods: SpecList = ["auto", "race", "mean", "median"]
    levels: Annotated[list[Annotated[float, Field(ge=1, le=99.99)]], Field(max_length=20)] = [80, 95]
    quantiles: Annotated[list[Annotated[float, Field(ge=1e-6, le=1 - 1e-6)]], Field(max_length=200)] = []
    metric: NonemptyString | None = None
    against: NonemptyString | None = None
    figure_format: Literal["png", "svg", "pdf"] = "png"
    sweep: SweepConfig | None = None

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        sources = [key for key in _KEYS_BY_SOURCE if getattr(self, key) is not None]
        if len(sources) != 1:
            raise ValueError("exactly one of `dataset`, `file` and `pools` is required")
        if self.file is not None and self.horizon is None:
            raise ValueError("`file` requires `horizon`")
        if self.pools is None and self.models is None:
            raise ValueError("`models` is missing")
        if invalid_keys := self.model_fields_set & (_SOURCE_SPECIFIC_KEYS - _KEYS_BY_SOURCE[sources[0]]):
            raise ValueError(f"`{min(invalid_keys)}` cannot be used with `{sources[0]}`")
        for metric in (self.metric, *(pool.metric for pool in self.pools or ())):
            if self.pools or metric != "owa":
                resolve_metric(metric, None)
        if not self.origins and (self.quantiles or str(self.metric).lower() in QUANTILE_METRICS):
            raise ValueError("quantiles are estimated from earlier origins, so `origins` cannot be 0")
        if self.sweep is not None and (self.metric or self.against):
            raise ValueError("`metric` and `against` cannot be used with `sweep`, which is scored by sMAPE")
        if self.sweep is not None and self.origins:
            raise ValueError(f"`sweep` fits on other series and requires `origins = 0`, not {self.origins}")
        return self

    def resolve_models(self) -> tuple[ModelSpec, ...]:
        return () if self.models is None else resolve_pool(self.models)

    def build_pipeline(self, **backtest_options: Any) -> Backtester:
        return Backtester(
            self.resolve_models(),
            self.origins,
            self.nonnegative,
            seed=self.seed,
            timeout=self.timeout,
            **backtest_options,
        )

    def get_table_options(self, pool: PoolConfig | None = None) -> TableOptions:
        """Return the options in `columns`, overridden by those in `pool.columns`."""
        options = [*self.columns, *(pool.columns if pool else ())]
        return TableOptions(**{name: value for name, value in options if value is not None})

    def get_pools_by_name(self) -> dict[str, PoolConfig]:
        """Return the pools by `name` or else file stem. The names must give distinct figure file names."""
        pools = self.pools or []
        names = [pool.name or Path(pool.file).stem for pool in pools]
        figure_names = [make_figure_name(name, "") for name in names]
        if len(set(figure_names)) < len(names):
            duplicate = names[figure_names.index(Counter(figure_names).most_common(1)[0][0])]
            raise InputError(
                f"Two pools have the same name, {duplicate!r}, apart from case and punctuation. "
                "Set another `name` for one of them."
            )
        return dict(zip(names, pools, strict=True))

    def get_featured_method(self) -> tuple[str, dict[str, Any]]:
        """Return the name and the options of the first entry of `methods`."""
        _, spec = _parse_method_entry(self.methods[0])
        return split_spec(spec)

    def build_methods(self, model_names: tuple[str, ...] = ()) -> dict[str, Method]:
        """Return the methods by name. The names must differ from each other and from `model_names`."""
        entries = [_parse_method_entry(entry) for entry in self.methods]
        column_names = [*_RESERVED_COLUMNS, *{*model_names, BENCHMARK}, *(name for name, _ in entries)]
        for name, count in Counter(column_names).items():
            if count > 1:
                raise InputError(
                    f"The name {name!r} is already in use. Set another `name` for that method or model."
                )
        return {name: make_method(spec) for name, spec in entries}


def list_builtin_configs() -> list[str]:
    return sorted(path.stem for path in _BUILTIN_DIRECTORY.glob("*.toml"))


def find_config(name: str | Path, directory: Path = Path()) -> Path:
    """Return the path of the built-in config `name`, or else of the file `name` relative to `directory`."""
    if str(name) in list_builtin_configs():
        return _BUILTIN_DIRECTORY / f"{name}.toml"
    path = directory / name
    try:
        if path.is_file():
            return path
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config {str(name)[:200]!r}: {format_exception(error)}") from error
    if Path(name).suffix or len(Path(name).parts) > 1:
        raise InputError(f"There is no config file {path}.")
    raise make_unknown_name_error("config", str(name), list_builtin_configs())


def load_config(path: Path, **overrides: Any) -> Config:
    """Read and validate the config at `path`, after applying the `overrides` that are not None."""
    settings = _read_settings(path, ()) | {
        key: value for key, value in overrides.items() if value is not None
    }
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"{path}: {_format_validation_error(error)}") from None


def _read_settings(path: Path, visited_paths: tuple[Path, ...]) -> TomlTable:
    """Read `path` and merge in the config that it `extends`. `visited_paths` are those that extend `path`."""
    if path.resolve() in visited_paths:
        raise InputError(f"{path} extends itself.")
    if len(visited_paths) > _MAX_EXTENDS_DEPTH:
        raise InputError(f"The chain of `extends` exceeds {_MAX_EXTENDS_DEPTH} configs at {path}.")
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise InputError(f"it is larger than the limit of {_MAX_CONFIG_BYTES:,} bytes")
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 TOML: {error}") from error
    settings = _resolve_paths(settings, path.parent)
    if "extends" not in settings:
        return settings
    if not isinstance(base_name := settings.pop("extends"), str):
        raise InputError(f"{path}: `extends` must be the name or path of a config, not {base_name!r:.80}.")
    inherited = _read_settings(find_config(base_name, path.parent), (*visited_paths, path.resolve()))
    inherited.pop("description", None)
    # A config with a data source of its own inherits no key that describes the base config's data.
    for source in _KEYS_BY_SOURCE.keys() & settings.keys():
        invalid_keys = _SOURCE_SPECIFIC_KEYS - _KEYS_BY_SOURCE[source]
        for key in (*_KEYS_BY_SOURCE, *invalid_keys, *_FILE_KEYS, "groups", "sample"):
            inherited.pop(key, None)
    return inherited | settings


def _resolve_paths(settings: TomlTable, directory: Path) -> TomlTable:
    """Return `settings` with each relative path resolved against the config's `directory`."""

    def resolve_path(path: str) -> str:
        return str(directory / os.path.expanduser(path))  # noqa: PTH111 - Path's raises on an unknown user

    def resolve_specs(entry: Any) -> Any:
        """Resolve each "file.py:Class" string in the nested `entry`."""
        match entry:
            case dict():
                return {key: value if key == "name" else resolve_specs(value) for key, value in entry.items()}
            case list():
                return [resolve_specs(item) for item in entry]
            case str() if ".py:" in entry and "\0" not in entry:
                return resolve_path(entry)
        return entry

    resolved = settings | {
        key: resolve_specs(settings[key]) for key in ("models", "methods") if key in settings
    }
    for key in ("file", "actuals", "rivals"):
        if isinstance(file := settings.get(key), str) and file and "\0" not in file:
            resolved[key] = resolve_path(file)
    if isinstance(entries := settings.get("pools"), list):
        pools = [{"file": entry} if isinstance(entry, str) else entry for entry in entries]
        resolved["pools"] = [
            _resolve_paths(pool, directory) if isinstance(pool, dict) else pool for pool in pools
        ]
    return resolved


def _format_validation_error(error: ValidationError) -> str:
    """Describe one of the errors in `error` in terms of config keys."""
    # A misspelled key also causes a "missing" error, so unknown keys take precedence.
    detail = min(error.errors(), key=lambda candidate: candidate["type"] != "extra_forbidden")
    location = [str(component) for component in detail["loc"]]
    if not location:
        return detail["msg"].removeprefix("Value error, ") + "."
    top_level_keys = [*Config.model_fields, "extends"]
    nested_model = _NESTED_MODELS.get(location[0]) if len(location) > 1 else None
    if detail["type"] == "extra_forbidden":
        if location[-2:-1] == ["columns"]:
            nested_model = ColumnsConfig
        if nested_model and location[-1] in top_level_keys and location[0] != "pools":
            return f"`{location[-1]}` is inside [{location[0]}]. Move it above the first table."
        valid_keys = nested_model.model_fields if nested_model else top_level_keys
        return str(make_unknown_name_error("key", location[-1], valid_keys))
    depth = 3 if location[0] == "pools" else 2 if nested_model else 1
    key = ".".join(location[:depth])
    if detail["type"] == "missing":
        return f"`{key}` is missing. The keys are {', '.join(top_level_keys)}."
    return f"`{key}` cannot be {detail['input']!r:.80}: {detail['msg'].lower()}."


def _parse_method_entry(entry: str | TomlTable) -> tuple[str, TomlTable]:
    """Split an entry of `methods` into its display name and its method spec."""
    spec: TomlTable = dict(entry) if isinstance(entry, dict) else {"method": entry}
    name = spec.pop("name", None)
    if not isinstance(spec.setdefault("method", name), str | dict) or not isinstance(name, str | None):
        raise InputError(
            f"The `methods` entry {entry!r} requires a `method`, and its `name` must be a string."
        )
    return name or get_method_name(spec), spec
