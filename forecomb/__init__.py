"""Combine forecasts by each forecaster's probability of winning a correlated race."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from forecomb.errors import InputError, InputWarning

if TYPE_CHECKING:
    from forecomb.api.combiner import Combiner
    from forecomb.api.combining import combine
    from forecomb.api.comparing import compare
    from forecomb.api.forecasting import forecast
    from forecomb.data.panel import Panel
    from forecomb.engine.method import Blend, Method
    from forecomb.runs.runner import run

__version__ = "0.3.0"
__all__ = [
    "Blend",
    "Combiner",
    "InputError",
    "InputWarning",
    "Method",
    "Panel",
    "combine",
    "compare",
    "forecast",
    "run",
]

# The names are imported lazily, so that `forecomb --help` imports neither pandas nor Numba.
_MODULE_BY_NAME = {
    "Blend": "engine.method",
    "Combiner": "api.combiner",
    "Method": "engine.method",
    "Panel": "data.panel",
    "combine": "api.combining",
    "compare": "api.comparing",
    "forecast": "api.forecasting",
    "run": "runs.runner",
}


def __getattr__(name: str) -> Any:
    if name in ("race", "attribution"):
        return import_module(f"forecomb.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'forecomb' has no attribute {name!r}")
    return getattr(import_module(f"forecomb.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "attribution", "race"]
