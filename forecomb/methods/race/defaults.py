"""Derive the default values of the race's hyperparameters, and the alternatives that tuning evaluates."""

from dataclasses import replace

import numpy as np

from forecomb.data.panel import Panel
from forecomb.engine.groups import group_series
from forecomb.engine.tuning import Hyperparameter
from forecomb.engine.validation import sample_history
from forecomb.methods.race.loss_statistics import LossTracker
from forecomb.scoring.losses import AbsoluteError

# Tuned constants, chosen on the validation periods of M3 and M4.
DEFAULT_POOLING = 0.7
DEFAULT_TEMPERATURE = 1.0
DEFAULT_TILT = 1.0
_DEFAULT_HALF_LIFE = 32.0
_POOLING_ALTERNATIVES = (0.1, 0.4, 1.0)
_TEMPERATURE_ALTERNATIVES = (2.0, 5.0)
_TILT_ALTERNATIVES = (0.25,)
# For S series per group, the temperature is divided by 1 + S / (S + _PRIOR_SERIES_COUNT).
_PRIOR_SERIES_COUNT = 3000
# S is computed from at most this many series.
_MAX_SERIES_COUNT = 20_000
# The losses of forecasts of real series typically have at least this correlation.
_TYPICAL_CORRELATION = 0.4
# With independent errors, optimal weights are proportional to 1 / loss², which needs about this multiplier.
_INDEPENDENT_TEMPERATURE_FACTOR = 3.0
# The temperature for distributions, whose tails gain from more uniform weights.
_DISTRIBUTION_TEMPERATURE = 2.5
# The estimate of independence is phased in between this row count and twice as many.
_MIN_INDEPENDENCE_ROWS = 12

# Limits on the sample from which independence is estimated.
_MAX_INDEPENDENCE_SERIES = 200
_MAX_INDEPENDENCE_ROWS = 20_000


def build_race_hyperparameters(history: Panel) -> list[Hyperparameter]:
    """Return the race's hyperparameters for `history`, in the order in which they are tuned."""
    # More series make the pooled scores more reliable, so the temperature falls and the pooling rises.
    groups = group_series(history)
    series_count = min(int(np.count_nonzero(history.lengths[groups.sampled_series])), _MAX_SERIES_COUNT)
    series_per_group = series_count / groups.group_count
    reliability = series_per_group / (series_per_group + _PRIOR_SERIES_COUNT)
    base_temperature = round(float(DEFAULT_TEMPERATURE / (1 + reliability)), 2)

    if history.n_rows and history.holds_distributions:
        temperature = _DISTRIBUTION_TEMPERATURE
    else:
        factor = 1 + (_INDEPENDENT_TEMPERATURE_FACTOR - 1) * _estimate_independence(history)
        temperature = round(base_temperature * factor, 2)
    temperatures = tuple(
        value for value in (*_TEMPERATURE_ALTERNATIVES, base_temperature) if value != temperature
    )

    horizon = int(history.step.max(initial=1))
    half_life = max(_DEFAULT_HALF_LIFE, 2.0 * horizon)
    half_lives = [half_life / 16, half_life / 4]
    if history.lengths.max(initial=0) > 2 * half_life:
        half_lives.append(8 * half_life)

    pooling = round(1 - (1 - DEFAULT_POOLING) * base_temperature, 2)
    has_several_series = np.count_nonzero(history.lengths) > 1
    return [
        Hyperparameter("temperature", temperature, temperatures, is_log_scale=True),
        Hyperparameter("half_life", half_life, tuple(half_lives), is_log_scale=True, is_episodic=True),
        Hyperparameter("pooling", pooling, _POOLING_ALTERNATIVES if has_several_series else ()),
        Hyperparameter("tilt", DEFAULT_TILT, _TILT_ALTERNATIVES),
    ]


def _estimate_independence(history: Panel) -> float:
    """Return 1 − (mean loss correlation of the reference models) / _TYPICAL_CORRELATION, within [0, 1]."""
    if history.n_rows <= _MIN_INDEPENDENCE_ROWS:
        return 0.0
    sample = sample_history(history, max_series=_MAX_INDEPENDENCE_SERIES, max_rows=_MAX_INDEPENDENCE_ROWS)
    groups = LossTracker(AbsoluteError()).fit(replace(sample, groups=None)).groups
    reference_models = np.flatnonzero(groups.is_reference[0])
    if len(reference_models) < 2:
        return 0.0
    correlations = groups.correlations[0][np.ix_(reference_models, reference_models)]
    mean_correlation = correlations[np.triu_indices(len(reference_models), 1)].mean()
    shrinkage_factor = np.clip(sample.n_rows / _MIN_INDEPENDENCE_ROWS - 1, 0, 1)
    return float(shrinkage_factor * np.clip(1 - mean_correlation / _TYPICAL_CORRELATION, 0, 1))
