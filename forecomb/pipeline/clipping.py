"""The clipping stage: a series that has never been negative is not forecast below zero."""

from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Floats, Ints, compute_segment_maxima
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend

# An interval that reaches this level on each side contains the point forecast. A narrower one need not,
# because the point forecast may be a mean.
_OUTER_LEVEL = 0.25

# The floor at zero yields if every forecast is this many mean absolute errors below both zero and the lowest
# value that the models have agreed on before. Chosen on simulated pools.
_NEGATIVE_CONSENSUS_ERRORS = 3.0

_END_OF_TIME = np.iinfo(np.int64).max


def is_nonnegative(rows: Panel, history: Panel) -> Bools:
    """Return whether each row's series had no negative value by its cutoff, raw series included."""
    first_negative = np.full(rows.n_series, _END_OF_TIME)
    for actuals in (history, history.series):
        if actuals is not None:
            periods = _find_first_period(actuals.y < 0, actuals.ds, actuals.offsets)
            first_negative[: len(periods)] = np.minimum(first_negative[: len(periods)], periods)
    return rows.cutoff < first_negative[rows.owner]


def clip_points(blend: Blend, rows: Panel, history: Panel) -> Blend:
    """Raise the values of non-negative series to 0, and add the change to the correction.

    Unless the series has been exactly 0, as sales are, the floor is lowered to the smallest forecast used.
    It is lowered in any series if the models agree on a negative value that is without precedent.
    """
    floor = np.where(blend.weights != 0, rows.forecasts, 0).min(axis=0, initial=0)
    first_zero = _find_first_period(history.y == 0, history.ds, history.offsets)
    is_candidate = is_nonnegative(rows, history) & (blend.values < 0)
    highest = np.where(blend.weights != 0, rows.forecasts, -np.inf).max(axis=0, initial=-np.inf)
    keeps_zero_floor = rows.cutoff >= first_zero[rows.owner]
    if len(negative_rows := np.flatnonzero(is_candidate & keeps_zero_floor & (highest < 0))):
        limits = _compute_precedent_limits(rows.take(negative_rows), history)
        keeps_zero_floor[negative_rows] = highest[negative_rows] >= limits
    floor[keeps_zero_floor] = 0
    is_clipped = is_candidate & (blend.values < floor)
    if not is_clipped.any():
        return blend
    change = np.where(is_clipped, floor - blend.values, 0)
    correction = change if blend.correction is None else blend.correction + change
    return replace(blend, values=np.where(is_clipped, floor, blend.values), correction=correction)


def clip_quantiles_at_zero(quantiles: Floats, points: Floats, rows: Panel, history: Panel) -> Floats:
    """Raise `quantiles` (n_levels, n_rows) to 0 where the series and `points` (n_rows,) are non-negative."""
    if history.holds_losses or not (quantiles < 0).any():
        return quantiles
    return np.where(is_nonnegative(rows, history) & (points >= 0), quantiles.clip(0), quantiles)


def clip_quantiles(blend: Blend, rows: Panel, history: Panel) -> Blend:
    """Sort the quantiles, clip them at zero, and extend the outer ones to contain the point forecast."""
    assert blend.quantiles is not None
    levels = np.array(blend.levels)[:, None]
    quantiles = clip_quantiles_at_zero(np.sort(blend.quantiles, axis=0), blend.values, rows, history)
    lower_bounds = np.where(levels >= 1 - _OUTER_LEVEL, blend.values, -np.inf)
    upper_bounds = np.where(levels <= _OUTER_LEVEL, blend.values, np.inf)
    quantiles = np.clip(quantiles, lower_bounds, upper_bounds)
    return replace(blend, quantiles=np.where(np.isnan(quantiles) & (levels == 0.5), blend.values, quantiles))


def _compute_precedent_limits(rows: Panel, history: Panel) -> Floats:
    """Return the value below which all forecasts of each row must lie for the floor at zero to yield."""
    series = np.flatnonzero(rows.lengths)
    past = replace(history.points(), series=None).select(series)
    highest = np.fmax.reduce(past.forecasts, axis=0)
    running = (
        pd.DataFrame({"highest": highest.clip(max=0), "error": np.abs(past.y - highest)})
        .fillna(0)
        .groupby(past.owner)
    )
    limits = running["highest"].cummin() - _NEGATIVE_CONSENSUS_ERRORS * running["error"].cumsum() / (
        running.cumcount() + 1
    )
    known = pd.DataFrame({"series": series[past.owner], "time": past.ds, "limit": limits}).sort_values(
        "time", kind="stable"
    )
    queries = pd.DataFrame({"series": rows.owner, "time": rows.cutoff}).sort_values("time")
    matched = pd.merge_asof(queries, known, on="time", by="series").set_index(queries.index)
    return matched["limit"].sort_index().to_numpy()


def _find_first_period(mask: Bools, ds: Ints, offsets: Ints) -> Ints:
    """Return each series' first period where `mask` is true, or `_END_OF_TIME`."""
    return -compute_segment_maxima(np.where(mask, -ds, -_END_OF_TIME), offsets, -_END_OF_TIME)
