"""Split the keywords of a public function into table options and method options."""

from collections.abc import Mapping
from typing import Any

from forecomb.aggregation.options import AGGREGATION_OPTION_NAMES
from forecomb.engine.method import Method
from forecomb.errors import InputError, make_unknown_name_error
from forecomb.methods.registry import (
    Spec,
    get_method_name,
    get_option_names,
    is_built_in,
    make_method,
    split_spec,
)
from forecomb.tables.options import TableOptions, get_option_fields

TABLE_OPTION_NAMES = tuple(get_option_fields())
# The method options that are explicit keywords of the public functions. Others are passed in `**options`.
_METHOD_OPTION_NAMES = (
    *("pooling", "temperature", "tilt", "half_life", "window", "loss", "metric"),
    *("correct", "benchmark", "law", "draws", "per_step", "tune", "weight_bounds"),
)


def collect_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are not None, from the `locals()` of a public function."""
    keywords = {
        name: arguments[name]
        for name in arguments
        if name in _METHOD_OPTION_NAMES + TABLE_OPTION_NAMES + AGGREGATION_OPTION_NAMES
    }
    return {name: value for name, value in (keywords | arguments["options"]).items() if value is not None}


def split_options(options: Mapping[str, Any]) -> tuple[TableOptions, dict[str, Any]]:
    """Return the table options among `options`, and the method options."""
    values = {
        name: value
        for name, value in options.items()
        if value is not None and name not in AGGREGATION_OPTION_NAMES
    }
    if (options.get("cumulative") or options.get("hierarchy") is not None) and "category_col" not in values:
        # Only amounts add up, so the sales of a slow item are not probabilities.
        values.setdefault("probabilities", False)
    method_options = {name: value for name, value in values.items() if name not in TABLE_OPTION_NAMES}
    return TableOptions(**{name: values[name] for name in values.keys() - method_options}), method_options


def make_table_method(spec: Spec, options: Mapping[str, Any], table_options: TableOptions) -> Method:
    """Build the method of `spec` with `options`, and with the defaults that `get_option_fields` imply."""
    target, options = split_spec(spec, options)
    valid_names = get_option_names(target, options)
    if is_built_in(target) and (invalid_names := options.keys() - valid_names):
        raise make_unknown_name_error(
            f"{target} option",
            min(invalid_names),
            [*valid_names, *TABLE_OPTION_NAMES, *AGGREGATION_OPTION_NAMES],
        )
    if table_options.losses and (options.get("loss", "absolute") != "absolute" or "metric" in options):
        raise InputError(
            "With losses=True the table already holds losses, so `loss` and `metric` do not apply."
        )
    implied_options = {
        "pooling": None if table_options.group_col is None else 1.0,
        # The actuals of a loss matrix are 0, so the absolute error is the loss itself.
        "loss": "absolute" if table_options.losses else None,
    }
    defaults = {name: value for name, value in implied_options.items() if name in valid_names}
    method = make_method(target, defaults | options)
    if table_options.losses and method.needs_forecasts:
        raise InputError(
            f"{get_method_name(spec)} needs forecasts and actuals, so it does not accept losses=True."
        )
    return method
