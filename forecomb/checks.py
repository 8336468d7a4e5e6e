"""Validation of option values. Each function raises an `InputError` that names the option and its value."""

import math
from numbers import Integral, Real
from typing import Any

from forecomb.errors import InputError, make_unknown_name_error


def check_number(
    name: str,
    value: Any,
    low: float,
    high: float = math.inf,
    *,
    exclusive_low: bool = False,
    exclusive_high: bool = False,
    required: bool = False,
) -> None:
    """Require a real number in [low, high]. Accept None unless `required`.

    `exclusive_low` and `exclusive_high` exclude the respective bound.
    """
    if value is None and not required:
        return
    is_number = isinstance(value, float | Real) and not isinstance(value, bool)
    if (
        is_number
        and (value > low if exclusive_low else value >= low)
        and (value < high if exclusive_high else value <= high)
    ):
        return
    bounds = f"above {low:g}" if exclusive_low else f"of at least {low:g}"
    if exclusive_high:
        bounds += f" and below {high:g}"
    elif high < math.inf:
        bounds += f" and at most {high:g}"
    raise InputError(f"{name} must be a number {bounds}, not {value!r}.")


def check_count(name: str, value: Any, high: int = 10**9, *, low: int = 1, required: bool = False) -> None:
    """Require an integer in [low, high]. Accept None unless `required`."""
    if value is None and not required:
        return
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and low <= value <= high):
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


def check_flag(name: str, value: object) -> None:
    """Require a `bool`."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    """Require one of `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise make_unknown_name_error(name, value, choices)
