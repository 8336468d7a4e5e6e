"""Declare and validate the options that `Race` and `Auto` have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forecomb import race
from forecomb.checks import check_choice, check_count, check_flag, check_number
from forecomb.engine.method import Method
from forecomb.errors import InputError
from forecomb.methods.race.runner import NAMED_LAWS
from forecomb.methods.race.window_laws import WINDOW_LAWS
from forecomb.scoring.losses import LossSpec
from forecomb.scoring.metrics import resolve_metric


@dataclass(frozen=True, kw_only=True)
class RaceOptions[StateT](Method[StateT]):
    """The options of a method that runs a race. The field names and their order are stored in saved files.

    `tune` chooses each of `pooling`, `temperature`, `tilt` and `half_life` that is None.
    """

    pooling: float | None = None
    """The fraction of a series' scores that comes from its group or the panel."""
    temperature: float | None = None
    """Divides the abilities. Lower values favor the best model; higher values give more uniform weights."""
    tilt: float | None = None
    """Correlations are raised elementwise to the power 1 / tilt. With 0, the models race independently."""
    half_life: float | None = None
    """The number of periods after which the weight of a loss is halved."""
    window: int | None = None
    """The number of most recent periods to use."""
    loss: LossSpec | None = None
    """The loss that scores the models. Defaults to that of `metric`."""
    metric: str | None = None
    """The metric that `tune` minimizes. Defaults to that of `loss`."""
    law: str | race.Law | None = None
    """The noise distribution of the race, Gaussian by default."""
    draws: int | None = None
    """The number of draws per simulated race."""
    shared: bool | None = None
    """Whether one race per group tilts the benchmarks of all its series. The default with many models."""
    benchmark: str | None = None
    """The source of the benchmark: past "losses" (the default), or those corrected by "learned" trees."""
    strength: float | None = None
    """The fraction of the trees' validated change of the weights that is applied, 1 by default."""

    def __post_init__(self) -> None:
        check_number("pooling", self.pooling, 0, 1)
        check_number("temperature", self.temperature, 1e-6, 1e6)
        check_number("tilt", self.tilt, 0, 1)
        check_number("half_life", self.half_life, 0.01)
        check_count("window", self.window)
        check_count("draws", self.draws)
        check_flag("shared", self.shared or False)
        if not isinstance(self.law, race.Law | None):
            check_choice("law", self.law, (*NAMED_LAWS, *WINDOW_LAWS))
        # Raises InputError for an unknown metric or loss.
        resolve_metric(self.metric, self.loss)
        check_choice("benchmark", self.benchmark or "losses", ("losses", "learned"))
        check_number("strength", self.strength, 0, 1)
        if not self.uses_trees and self.strength is not None:
            raise InputError(
                f'strength={self.strength!r} requires benchmark="learned", not benchmark={self.benchmark!r}.'
            )
        if self.uses_trees and callable(self.loss):
            raise InputError(
                f'benchmark="learned" needs the gradient of the loss, so loss must be the name of a built-in '
                f"loss, not {self.loss!r:.80}."
            )

    @property
    def uses_trees(self) -> bool:
        return self.benchmark == "learned"

    @property
    def needs_forecasts(self) -> bool:
        return self.uses_trees

    @classmethod
    def option_names(cls, given: Mapping[str, Any]) -> list[str]:
        uses_trees = given.get("benchmark", cls.benchmark) == "learned"
        return [name for name in super().option_names(given) if uses_trees or name != "strength"]
