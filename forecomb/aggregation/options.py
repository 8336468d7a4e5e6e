"""`Aggregation`: the options `cumulative` and `hierarchy`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from forecomb.aggregation.hierarchy import Hierarchy, read_hierarchy
from forecomb.checks import check_flag
from forecomb.data.panel import Panel
from forecomb.engine.method import Method
from forecomb.errors import InputError

AGGREGATION_OPTION_NAMES = ("cumulative", "hierarchy")


@dataclass(frozen=True)
class Aggregation:
    cumulative: bool = False
    """Whether each row's result is the sum of its window's steps up to that row."""
    hierarchy: Hierarchy | None = None
    first_step: int | None = 1
    """The step at which a sum starts. With None, sums skip absent steps, such as closed days."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Validate the values of `AGGREGATION_OPTION_NAMES` in `options`, and read the hierarchy."""
        cumulative, hierarchy = options.get("cumulative"), options.get("hierarchy")
        if cumulative is not None:
            check_flag("cumulative", cumulative)
        if hierarchy is not None and options.get("losses"):
            raise InputError("`hierarchy` requires past forecasts and actuals, so it excludes losses=True.")
        return cls(bool(cumulative), None if hierarchy is None else read_hierarchy(hierarchy))

    def with_delay(self, delay: int | None, history: Panel) -> Self:
        """Start the sums at the lowest step of `history`, since a `delay` may leave the first steps empty."""
        if not delay:
            return self
        return replace(self, first_step=int(history.step.min(initial=1 + delay)))

    def check_support(self, method: Method, rows: Panel) -> None:
        """Raise `InputError` if the forecasts that `method` makes of `rows` cannot be added."""
        if rows.components is not None and (self.cumulative or self.hierarchy is not None):
            raise InputError(
                "`cumulative` and `hierarchy` require point or quantile forecasts, not samples or "
                "probabilities. If the values are amounts, set probabilities=False (--no-probabilities)."
            )
        if self.hierarchy is not None and method.target_level not in (None, 0.5):
            raise InputError(
                f"With loss=Pinball({method.target_level:g}) the forecasts are quantiles, which do not add "
                "up, so `hierarchy` does not apply. Remove `loss`, and request `quantiles` instead."
            )


NO_AGGREGATION = Aggregation()
