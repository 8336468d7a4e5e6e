"""A serializable description of a forecaster, used to build it in a worker and to key the loss store."""

import copy
import inspect
import pickle
from dataclasses import dataclass, field
from typing import Any, Literal

from forecomb.backtest.adapters.dispatch import adapt_model
from forecomb.backtest.catalog import STATSFORECAST_MODULE
from forecomb.backtest.loading import format_exception, load_class
from forecomb.backtest.series_kinds import SERIES_KINDS
from forecomb.checks import check_choice, check_count, check_flag
from forecomb.errors import InputError, make_unknown_name_error


@dataclass(frozen=True)
class Preprocessing:
    """The options of a pool entry that forecomb applies, as opposed to those of the model's constructor.

    The field names are user-facing options, and are stored in the metadata of the loss store.
    """

    cycles: str = "first"
    transform: str | None = None
    deseasonalize: bool | str = False
    max_history: int | None = None
    refit: bool = True
    retrain_every: int = 1
    covariates: bool = True
    quantiles: bool = True
    """Whether the model receives covariates, and whether quantiles are requested from it."""
    only: str | list[str] | None = None
    unless: str | list[str] | None = None
    """The kinds of series to which the model is restricted, and the kinds from which it is excluded."""

    def validate(self, model_name: str) -> None:
        check_choice(f"`cycles` of {model_name}", self.cycles, ("first", "longest", "all"))
        check_choice(f"`transform` of {model_name}", self.transform, (None, "log", "boxcox"))
        if not isinstance(self.deseasonalize, bool):
            check_choice(f"`deseasonalize` of {model_name}", self.deseasonalize, ("stl", "profile"))
        for kinds in (self.only, self.unless):
            for kind in kinds if isinstance(kinds, list) else [kinds]:
                check_choice(f"kind of series for {model_name}", kind, (None, *SERIES_KINDS))
        check_count(f"`max_history` of {model_name}", self.max_history)
        check_count(f"`retrain_every` of {model_name}", self.retrain_every or 0)
        for option in ("refit", "covariates", "quantiles"):
            check_flag(f"`{option}` of {model_name}", getattr(self, option))


@dataclass(frozen=True)
class ModelSpec:
    """One model of a pool, as returned by `resolve_pool`."""

    name: str
    target: str
    """The class to build: package.module:Class or path/to/file.py:Class."""
    options: dict[str, Any] = field(default_factory=dict)
    """The constructor's arguments, as JSON values."""
    preprocessing: Preprocessing = Preprocessing()
    kind: Literal["local", "global", "batch"] = "local"
    """Fitted to each series, trained on all series, or pretrained and applied to batches of series."""
    version: str = ""
    """A fingerprint of the model's code and library versions."""
    source: str | None = field(default=None, repr=False)
    """The source code, if `target` names a file."""
    pickled_model: bytes | None = field(default=None, repr=False)
    """The serialized model, if the pool entry was an instance."""
    aggregates_series: bool = False
    """See `Forecaster.aggregates_series`."""

    @property
    def is_global(self) -> bool:
        return self.kind == "global"

    @property
    def is_restricted(self) -> bool:
        """Whether `only` or `unless` limits the model to some kinds of series."""
        return bool(self.preprocessing.only or self.preprocessing.unless)

    @property
    def is_built_in(self) -> bool:
        """Whether the code is statsforecast's or forecomb's, and so needs no process isolation."""
        is_forecomb_model = self.target.startswith("forecomb.") and ".adapters." not in self.target
        return self.source is None and (
            is_forecomb_model or self.target.startswith(f"{STATSFORECAST_MODULE}:")
        )

    def get_season_lengths(self, seasons: tuple[int, ...]) -> tuple[int, ...]:
        """Return the season lengths that the model uses for series with `seasons`, shortest first."""
        default = {"first": seasons[0], "longest": max(seasons), "all": seasons}[self.preprocessing.cycles]
        configured = self.options.get("season_length", default)
        season_lengths = configured if isinstance(configured, list | tuple) else [configured]
        return tuple(sorted({int(length) for length in season_lengths} - {1})) or (1,)

    def build(self, seasons: tuple[int, ...]) -> Any:
        """Construct a new model for series with the season lengths `seasons`."""
        try:
            model = (
                self._construct(seasons) if self.pickled_model is None else pickle.loads(self.pickled_model)
            )
            return adapt_model(model)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot build the model {self.name}: {format_exception(error)}") from error

    def _construct(self, seasons: tuple[int, ...]) -> Any:
        factory = load_class(self.target, self.source)
        parameters = inspect.signature(factory).parameters
        options, season_lengths = copy.deepcopy(self.options), self.get_season_lengths(seasons)
        if self.preprocessing.deseasonalize:
            options.pop("season_length", None)
            season_lengths = (1,)
        if "season_length" in parameters:
            options.setdefault(
                "season_length", list(season_lengths) if len(season_lengths) > 1 else season_lengths[0]
            )
        if self.target == f"{STATSFORECAST_MODULE}:WindowAverage":
            options.setdefault("window_size", max(2, season_lengths[-1]))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for option in sorted(options.keys() - parameters.keys()):
                raise make_unknown_name_error(
                    f"{self.name} option", option, [*parameters, *vars(self.preprocessing)]
                )
        return factory(**options)
