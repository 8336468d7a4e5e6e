"""Detect the numeric columns that are not forecasts: covariates, flags, counters and copies of the actuals.

A column is judged on its first periods only, so later rows cannot change the result. A model that breaks
later is left to the pipeline's outlier filter.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Floats, Ints, compute_segment_maxima
from forecomb.data.merging import reindex_levels, reindex_models
from forecomb.data.panel import Panel
from forecomb.errors import warn_about_input
from forecomb.tables.columns.names import format_names
from forecomb.tables.options import format_option
from forecomb.tables.plan import ReadPlan, UnusedReason
from forecomb.tables.time.spacing import sample_rows

# Heuristic thresholds.
# A column is off scale if it is smaller or larger than the actuals by this factor.
_SCALE_FACTOR = 2.5
# The factor for a column that is correlated with the actuals.
_SCALE_FACTOR_IF_CORRELATED = 5
# The correlation with the actuals above which the larger factor applies.
_MIN_CORRELATION = 0.5
# The number of periods, from a column's first value, on which it is judged.
_WINDOW_PERIOD_COUNT = 20
# With n rows, the factors are multiplied by 1 + this / n ** 2, because small samples differ by chance.
_SMALL_SAMPLE_MARGIN = 40
# The number of rows in which a binary column must have a value to be a flag.
_MIN_FLAG_ROW_COUNT = 20
# A column is a copy of the actuals if it equals them in every row, with this many distinct values.
_MIN_COPIED_VALUE_COUNT = 12
# The fraction of actuals with the same sign above which a forecast can be too small.
_MIN_SAME_SIGN_FRACTION = 0.8
# A binary column is a forecast if it has this correlation with the rounded median of the other columns.
_MIN_ROUNDED_CORRELATION = 0.7
# The fraction of increments that must equal 1 in a counter.
_MIN_UNIT_INCREMENT_FRACTION = 0.7

_MAX_MAGNITUDE = 1e100
_COPY_RTOL = 1e-6
_NEVER = np.iinfo(np.int64).max


def exclude_off_scale_columns(panel: Panel, plan: ReadPlan) -> tuple[Panel, ReadPlan]:
    """Return `panel` without the columns that are not forecasts, and `plan` with the result for each column.

    Models that the user selected are not checked, and those that `model_col` names are checked only for being
    a copy of the actuals. A result in `plan` is final.
    """
    if plan.options.models or plan.options.losses:
        return panel, plan
    is_unchecked = np.array([name not in plan.is_on_scale for name in panel.models], bool)
    reasons: dict[str, UnusedReason] = {}
    for models, rows, is_first_period in _iterate_start_windows(panel, is_unchecked):
        forecasts = panel.forecasts[:, rows].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        y = panel.y[rows].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        masks = {UnusedReason.COPY_OF_ACTUALS: _find_copies(forecasts, y)}
        if not plan.options.model_col:
            masks[UnusedReason.OFF_SCALE] = _find_off_scale_models(forecasts, y, is_first_period)
        for reason, mask in masks.items():
            reasons |= {panel.models[model]: reason for model in models[mask[models]]}
    if len(reasons) == len(panel.models):
        reasons = {}
    for reason in dict.fromkeys(reasons.values()):
        excluded = format_names([name for name in reasons if reasons[name] is reason])
        warn_about_input(
            f"A column that {reason} in its first periods is no forecast, so not used: {excluded}. "
            f"Name a column in {format_option('models')} to use it."
        )
    reasons |= {
        name: UnusedReason.EXCLUDED_FROM_HISTORY
        for name in panel.models
        if not plan.is_on_scale.get(name, True)
    }
    plan = replace(
        plan, is_on_scale={**plan.is_on_scale, **{name: name not in reasons for name in panel.models}}
    )
    if not reasons:
        return panel, plan
    panel = reindex_models(panel, tuple(name for name in panel.models if name not in reasons))
    if panel.quantiles is not None:
        has_values = ~np.isnan(panel.quantiles).all(axis=(1, 2))
        panel = reindex_levels(panel, tuple(np.array(panel.levels)[has_values].tolist()))
    ignored = {**plan.model_columns.ignored, **reasons}
    return panel, replace(plan, model_columns=replace(plan.model_columns, ignored=ignored))


def _iterate_start_windows(panel: Panel, is_selected: Bools) -> Iterator[tuple[Ints, Ints, Bools]]:
    """Group the models in `is_selected` (n_models,) by the first period in which they can be scored.

    Yield the models, a sample of the observed rows of `_WINDOW_PERIOD_COUNT` periods from that one, and a
    mask of the sampled rows in the first period with a nonzero actual.
    """
    is_observed = ~np.isnan(panel.y)
    if not (is_selected.any() and is_observed.any()):
        return
    times = panel.ds
    if not panel.dated:
        ends = compute_segment_maxima(np.where(is_observed, times, times.min()), panel.offsets, 0)
        times = times - np.repeat(ends, panel.lengths)
    if not is_observed.all():
        times = np.where(is_observed, times, _NEVER)
    first_time, sampled_times = times.min(), times[sample_rows(len(times))]
    starts = np.where(is_selected, first_time, _NEVER)
    for model in np.flatnonzero(
        is_selected & np.isnan(panel.forecasts[:, np.flatnonzero(times == first_time)]).all(axis=1)
    ):
        starts[model] = times.min(where=~np.isnan(panel.forecasts[model]), initial=_NEVER)
    for start in np.unique(starts[starts < _NEVER]):
        # The window of a sample ends no earlier than that of all rows, which saves hashing them all.
        rows = np.flatnonzero((times >= start) & (times <= _find_window_end(sampled_times, start)))
        last_period = _find_window_end(times[rows], start)
        rows = rows[times[rows] <= last_period]
        rows = rows[sample_rows(len(rows), 32, 48)]
        first_period = times[rows].min(where=panel.y[rows] != 0, initial=times[rows].max())
        yield np.flatnonzero(starts == start), rows, times[rows] == first_period


def _find_window_end(times: Ints, start: int) -> int:
    """Return the last of `_WINDOW_PERIOD_COUNT` distinct `times` from `start`, or else an upper bound."""
    periods = np.sort(pd.unique(times))
    periods = periods[(periods >= start) & (periods < _NEVER)]
    return int(periods[_WINDOW_PERIOD_COUNT - 1]) if len(periods) >= _WINDOW_PERIOD_COUNT else _NEVER - 1


def _find_copies(forecasts: Floats, y: Floats) -> Bools:
    """Return a mask of the models in `forecasts` (n_models, n_rows) that are copies of the actuals."""
    is_copy = ~(np.abs(forecasts - y) > _COPY_RTOL * np.ptp(y)).any(axis=1)
    for model in np.flatnonzero(is_copy):
        is_copy[model] = len(np.unique(y[~np.isnan(forecasts[model])])) >= _MIN_COPIED_VALUE_COUNT
    return is_copy


def _find_off_scale_models(forecasts: Floats, y: Floats, is_first_period: Bools) -> Bools:
    """Return a mask of the models in `forecasts` (n_models, n_rows) that are off scale, counters or flags.

    A model that is on scale in the rows `is_first_period` is on scale, whatever the other rows hold.
    """
    is_present = ~np.isnan(forecasts)
    row_counts = is_present.sum(axis=1)
    # Vectorized passes clear almost all columns, and only the rest are tested individually.
    starts_on_scale = is_present[:, is_first_period].any(axis=1) & ~_is_mostly_off_scale(
        forecasts[:, is_first_period], y[is_first_period]
    )
    is_excluded = _is_mostly_off_scale(forecasts, y) & ~starts_on_scale
    for model in np.flatnonzero(is_excluded):
        is_excluded[model] = _is_off_scale(forecasts[model, is_present[model]], y[is_present[model]])
    mean_errors = np.nansum(np.abs(forecasts - y), axis=1) / np.maximum(row_counts, 1)
    is_inaccurate = mean_errors > 2 * mean_errors.min(where=row_counts > 0, initial=np.inf)
    for model in np.flatnonzero(is_inaccurate & (np.diff(forecasts) == 1).any(axis=1)):
        is_excluded[model] |= _is_counter(forecasts[model, is_present[model]])
    is_excluded |= _find_small_for_intermittent_demand(forecasts, y)
    # If every column is off scale, the actuals are the anomaly.
    if is_excluded[row_counts > 0].all():
        is_excluded[:] = False
    remaining = np.flatnonzero((row_counts >= _MIN_FLAG_ROW_COUNT) & ~is_excluded)
    is_excluded[remaining] = _find_flags(forecasts[remaining], y)
    return is_excluded


def _find_small_for_intermittent_demand(forecasts: Floats, y: Floats) -> Bools:
    """Return a mask of the models whose nonzero values are far below the mean actual and the other models.

    It is empty unless the median actual is 0. Zeros are skipped, because they are then a valid forecast.
    """
    if y.min() < 0 or np.median(y) > 0:
        return np.zeros(len(forecasts), bool)
    magnitudes = pd.DataFrame(np.abs(forecasts.T))
    nonzero_means = magnitudes.where(magnitudes > 0).mean()
    return (_SCALE_FACTOR * nonzero_means < min(y.mean(), magnitudes.mean().median())).to_numpy()


def _is_mostly_off_scale(forecasts: Floats, y: Floats) -> Bools:
    """Return, for each model, whether most of its values are beyond `_SCALE_FACTOR` of the actuals."""
    typical_actual, large_actual = _measure_actuals(y)
    magnitudes = np.abs(forecasts)
    is_beyond = (_SCALE_FACTOR * magnitudes < typical_actual) | (magnitudes > _SCALE_FACTOR * large_actual)
    return 2 * is_beyond.sum(axis=1) > (~np.isnan(forecasts)).sum(axis=1)


def _measure_actuals(y: Floats) -> tuple[float, float]:
    """Return `abs(median(y))` and the 90th percentile of the nonzero `abs(y)`.

    The first is 0 for intermittent demand and for data of both signs, where it is no lower limit.
    """
    if not y.any():
        return 0, np.inf
    has_one_sign = max(np.mean(y >= 0), np.mean(y <= 0)) > _MIN_SAME_SIGN_FRACTION
    return float(abs(np.median(y)) * has_one_sign), float(np.quantile(np.abs(y[y != 0]), 0.9))


def _is_off_scale(values: Floats, y: Floats) -> bool:
    """Return whether three quarters of `values` are far below the typical actual or far above a large one."""
    lower_quartile, upper_quartile = np.quantile(np.abs(values), [0.25, 0.75])
    typical_actual, large_actual = _measure_actuals(y)
    is_correlated = np.cov(values, y, ddof=0)[0, 1] > _MIN_CORRELATION * values.std() * y.std()
    factor = (_SCALE_FACTOR_IF_CORRELATED if is_correlated else _SCALE_FACTOR) * (
        1 + _SMALL_SAMPLE_MARGIN / len(y) ** 2
    )
    return bool(typical_actual > factor * upper_quartile or lower_quartile > factor * large_actual)


def _find_flags(forecasts: Floats, y: Floats) -> Bools:
    """Return a mask of the binary models in `forecasts` (n_models, n_rows) that are not plausible forecasts.

    A binary column is plausible if `y` is binary, or if it resembles the other forecasts after rounding.
    """
    is_one, is_zero = forecasts == 1, forecasts == 0
    is_binary = (
        (is_one | is_zero | np.isnan(forecasts)).all(axis=1) & is_one.any(axis=1) & is_zero.any(axis=1)
    )
    if not is_binary.any() or is_binary.all() or np.isin(y, (0, 1)).all():
        return np.zeros_like(is_binary)
    rounded_median = pd.DataFrame(forecasts[~is_binary]).median().round().clip(0, 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = pd.DataFrame(forecasts.T).corrwith(rounded_median).to_numpy()
    return is_binary & ~(correlations > _MIN_ROUNDED_CORRELATION)


def _is_counter(values: Floats) -> bool:
    """Return whether `values` are integers that mostly increase by 1."""
    if len(values) <= 3 or (values % 1).any():
        return False
    return bool(np.mean(np.diff(values) == 1) >= _MIN_UNIT_INCREMENT_FRACTION)
