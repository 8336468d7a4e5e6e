"""Match the rows and the values of panels that are aligned to each other."""

from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Floats, Ints
from forecomb.data.merging import align_components, reindex_levels
from forecomb.data.panel import Panel

# A value that passed through float32, or through a text file with 7 digits, is still the same value.
_RELATIVE_TOLERANCE = 1e-6

EVERY_STEP = 0
"""Where actuals may differ by step, the step of one that was given without a cutoff."""


def find_rows(rows: Panel, reference: Panel, *extra_keys: str) -> Ints:
    """Return, for each row, the last row of `reference` with its series, `ds` and `extra_keys`; or -1."""
    keys = np.append(reference.owner, rows.owner)
    for name in ("ds", *extra_keys):
        codes, values = pd.factorize(np.append(getattr(reference, name), getattr(rows, name)), sort=True)
        keys = keys * len(values) + codes
    # The keys are nearly sorted already, so sorting is much faster than hashing.
    reference_keys, row_keys = np.split(keys, [reference.n_rows])
    order = np.append(-1, np.argsort(reference_keys, kind="stable"))
    candidates = order[np.searchsorted(reference_keys[order[1:]], row_keys, "right")]
    return np.where(np.append(reference_keys, -1)[candidates] == row_keys, candidates, -1)


def find_actuals(rows: Panel, actuals: Panel, *, by_step: bool) -> Ints:
    """Return, for each row, the last row of `actuals` with its series and period; or -1.

    With `by_step`, it must also have the row's step, or `EVERY_STEP`.
    """
    if not by_step:
        return find_rows(rows, actuals)
    any_step_rows = replace(rows, step=np.full(rows.n_rows, EVERY_STEP))
    return np.maximum(find_rows(rows, actuals, "step"), find_rows(any_step_rows, actuals, "step"))


def has_forecast(rows: Panel) -> Bools:
    return np.isnan(rows.forecasts).sum(axis=0) < len(rows.models)


def filter_rows(rows: Panel, mask: Bools) -> Panel:
    return rows if mask.all() else rows.take(np.flatnonzero(mask))


def is_lost(old_values: Floats, new_values: Floats) -> Bools:
    """Return where `old_values` is not NaN, and `new_values` is NaN or differs beyond rounding."""
    return ~np.isnan(old_values) & ~np.isclose(new_values, old_values, rtol=_RELATIVE_TOLERANCE, atol=0)


def find_lost_actuals(rows: Panel, reference: Panel, *, by_step: bool = False) -> Bools:
    """Return a mask of the `rows` whose actual `reference` lacks or has another value for."""
    reference = filter_rows(reference, ~np.isnan(reference.y))
    matches = find_actuals(rows, reference, by_step=by_step)
    matches = np.where(rows.step == EVERY_STEP, find_rows(rows, reference), matches) if by_step else matches
    return is_lost(rows.y, np.append(reference.y, np.nan)[matches])


def find_lost_forecasts(rows: Panel, reference: Panel, matches: Ints) -> Bools:
    """Return a mask (n_models, n_rows) of the forecasts of `rows` that `reference` lacks or has changed.

    `matches` holds each row's index in `reference`, or -1. Both panels have the same models.
    """
    rows, reference = align_components([rows, reindex_levels(reference, rows.levels)])
    pairs = [(rows.forecasts, reference.forecasts)]
    if rows.quantiles is not None and reference.quantiles is not None:
        pairs += zip(rows.quantiles, reference.quantiles, strict=True)
    if rows.components is not None and reference.components is not None:
        pairs += zip(rows.components, reference.components, strict=True)
    mask = np.zeros(rows.forecasts.shape, np.bool_)
    for values, reference_values in pairs:
        for model in range(len(rows.models)):
            mask[model] |= is_lost(values[model], np.append(reference_values[model], np.nan)[matches])
    return mask
