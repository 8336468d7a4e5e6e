"""Decide whether a table holds the probabilities of a binary event, and convert its panel."""

import re
from dataclasses import replace

import numpy as np

from forecomb.data.forecast_types import BINARY_FORECASTS
from forecomb.data.panel import Panel
from forecomb.errors import InputError
from forecomb.tables.columns.names import normalize_column_name
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import format_option
from forecomb.tables.plan import ReadPlan

# Slow-moving demand can have the values of a binary event, so these names rule the inference out.
_DEMAND_NAME = re.compile(
    "croston|adida|imapa|(^|_)(tsb|sba|demand|sales|sold|units|qty|quantity|orders)(_|$)"
)
# The first rows are tested first, which rules out most tables without a pass over all of them.
_HEAD_ROW_COUNT = 1000


def may_be_binary(panel: Panel, plan: ReadPlan) -> bool:
    """Return whether nothing in the options, the names or the values rules out a binary event."""
    options = plan.options
    if options.probabilities is not None:
        return options.probabilities
    if options.losses or panel.levels or panel.components is not None:
        return False
    for rows in (slice(_HEAD_ROW_COUNT), slice(None)):
        if (
            _find_invalid_actuals(panel.y[rows]).any()
            or _find_invalid_forecasts(panel.forecasts[:, rows]).any()
        ):
            return False
    names = [*panel.models, *options.get_column_names("target_col", "value_col")]
    return not any(_DEMAND_NAME.search(normalize_column_name(name)) for name in names)


def is_binary(panel: Panel, plan: ReadPlan) -> bool:
    """Return whether the history `panel` is binary: by the option, or else by `may_be_binary` with evidence.

    The evidence is an actual, and a forecast strictly between 0 and 1.
    """
    return may_be_binary(panel, plan) and bool(
        plan.options.probabilities
        or (not np.isnan(panel.y).all() and ((panel.forecasts > 0) & (panel.forecasts < 1)).any())
    )


def convert_to_binary(panel: Panel, keys: RowKeys) -> Panel:
    """Return `panel` as the probabilities of an event. Raise `InputError` for a value that is none."""
    advice = BINARY_FORECASTS.get_override_advice().strip()
    if panel.levels or panel.holds_losses:
        raise InputError(f"A table of {format_option('probabilities')} has no quantiles or losses. {advice}")
    check_binary_actuals(panel.y, keys)
    if (is_invalid := _find_invalid_forecasts(panel.forecasts)).any():
        model, row = np.argwhere(is_invalid)[0]
        raise InputError(
            f"A probability lies in [0, 1], but {panel.models[model]!r} has "
            f"{panel.forecasts[model, row]:.10g} for {keys.format_row(row)}. {advice}"
        )
    components = np.stack([1 - panel.forecasts, panel.forecasts])
    return replace(panel, forecast_type=BINARY_FORECASTS, components=components)


def check_binary_actuals(y: np.ndarray, keys: RowKeys) -> None:
    """Raise `InputError` unless each of `y` is 0, 1 or NaN."""
    if (is_invalid := _find_invalid_actuals(y)).any():
        raise InputError(
            f"The actual of a binary event is 0 or 1, but is {y[is_invalid.argmax()]:.10g} for "
            f"{keys.format_first_row(is_invalid)}.{BINARY_FORECASTS.get_override_advice()}"
        )


def _find_invalid_actuals(y: np.ndarray) -> np.ndarray:
    return (y != 0) & (y != 1) & ~np.isnan(y)


def _find_invalid_forecasts(forecasts: np.ndarray) -> np.ndarray:
    return (forecasts < 0) | (forecasts > 1)
