"""Classifies series into the kinds that the options `only` and `unless` of a pool entry refer to."""

from collections.abc import Callable

import numpy as np

from forecomb.arrays import Bools, Floats, Ints, compute_segment_indices, sum_segments
from forecomb.data.intermittency import is_intermittent_demand
from forecomb.data.series import Series

# Heuristic thresholds of the classification.
_MIN_CLASSIFIED_LENGTH = 6  # A shorter series is not tested for intermittency.
# A season is dominant if the seasonal naive error is below this multiple of a moving average's error.
# The ratio is 1.4 for white noise, 1 for sparse noise, and higher for a random walk.
_MAX_SEASONAL_ERROR_RATIO = 0.65
_MAX_CLASSICAL_SEASON_LENGTH = 24  # The longest season that exponential smoothing supports.
_MIN_CLASSICAL_CYCLE_COUNT = 3  # Exponential smoothing and Theta need more than this many cycles.
_BLOCKS_PER_LONG_SEASON = 12  # A long season is tested on the means of this many blocks.
_MANY_SERIES_COUNT = 30  # The smallest panel of the kind "many".


def find_dominant_season_lengths(series: Series) -> Ints:
    """Return the longest dominant season length (n_series,) of each series, or 0 if it has none."""
    dominant_lengths = np.zeros(len(series), np.int64)
    for season_length in sorted(set(series.seasons) - {1}):
        dominant_lengths[_is_season_dominant(series, season_length)] = season_length
    return dominant_lengths


def is_intermittent(series: Series) -> Bools:
    """Return whether each series has many zeros that no dominant season explains."""
    zero_count, negative_count = (
        sum_segments(mask, series.offsets) for mask in (series.y == 0, series.y < 0)
    )
    intermittent = is_intermittent_demand(zero_count, series.lengths, negative_count)
    if intermittent.any():
        intermittent &= find_dominant_season_lengths(series) == 0
    # A short series is intermittent only if all long series are, so its kind always includes long series.
    is_long_enough = series.lengths >= _MIN_CLASSIFIED_LENGTH
    return np.where(is_long_enough, intermittent, is_long_enough.any() and intermittent[is_long_enough].all())


def has_hard_cycle(series: Series) -> Bools:
    """Return whether each series covers a season that is too long, or has too few cycles, for ETS."""
    season_lengths, lengths = np.array(series.seasons)[:, None], series.lengths
    is_hard = (season_lengths > _MAX_CLASSICAL_SEASON_LENGTH) | (
        lengths <= _MIN_CLASSICAL_CYCLE_COUNT * season_lengths
    )
    return (is_hard & (season_lengths > 1) & (lengths >= season_lengths)).any(axis=0)


def has_hard_season(series: Series) -> Bools:
    """Return whether each series has a dominant season that the classical models cannot fit."""
    first_season, dominant_lengths = series.seasons[0], find_dominant_season_lengths(series)
    is_classical = (series.lengths > _MIN_CLASSICAL_CYCLE_COUNT * first_season) & (
        1 < first_season <= _MAX_CLASSICAL_SEASON_LENGTH
    )
    # A daily season can account for a weekly one, but a weekly season cannot account for a yearly one.
    is_classical &= _is_season_dominant(series, first_season) & (
        dominant_lengths < _BLOCKS_PER_LONG_SEASON * first_season
    )
    return (dominant_lengths > 0) & ~is_classical


def has_usable_covariates(series: Series) -> bool:
    """Return whether there are covariates, unless the user's are all past-only and none leads the series."""
    if (covariates := series.covariates) is None:
        return False
    if (
        set(covariates.known_names) - covariates.calendar
        or covariates.static_names
        or not covariates.past_names
    ):
        return True
    from forecomb.backtest.learners.covariates import has_leading_covariate

    return has_leading_covariate(series, covariates.ahead.shape[1])


def _is_season_dominant(series: Series, season_length: int) -> Bools:
    """Return whether the seasonal naive forecast clearly beats a moving average over at least 1.5 cycles."""
    if season_length > series.lengths.max(initial=0):
        return np.zeros(len(series), bool)
    series_index = compute_segment_indices(series.offsets)
    # Normalize each series, so that a large one does not degrade the cumulative sums of the others.
    y = (
        series.y
        / np.maximum(sum_segments(np.abs(series.y), series.offsets), np.finfo(float).tiny)[series_index]
    )
    # In sparse daily data, a yearly season is detectable only in monthly means.
    block_length = (
        season_length // _BLOCKS_PER_LONG_SEASON if season_length > 2 * _MAX_CLASSICAL_SEASON_LENGTH else 1
    )
    y = _compute_trailing_means(y, block_length)
    has_previous_cycle = np.arange(len(y)) - series.offsets[series_index] >= season_length + block_length - 1
    pair_counts = sum_segments(has_previous_cycle, series.offsets)

    def average(values: Floats) -> Floats:
        return sum_segments(np.where(has_previous_cycle, values, 0), series.offsets) / np.maximum(
            pair_counts, 1
        )

    seasonal_differences, moving_average = (
        y - np.roll(y, season_length),
        _compute_trailing_means(y, season_length),
    )
    seasonal_naive_error = np.minimum(
        average(np.abs(seasonal_differences)),
        average(np.abs(seasonal_differences - average(seasonal_differences)[series_index])),
    )
    # An even window is centered half a period away from the compared value, so correct for the drift.
    moving_average_error = average(
        np.abs(
            np.roll(y, season_length // 2)
            - moving_average
            + average(seasonal_differences)[series_index] / season_length * (1 - season_length % 2) / 2
        )
    )
    is_varying = moving_average_error > 1e-6 * average(np.abs(y))
    return (
        (pair_counts >= max(season_length / 2, 4))
        & is_varying
        & (seasonal_naive_error < _MAX_SEASONAL_ERROR_RATIO * moving_average_error)
    )


def _compute_trailing_means(values: Floats, window: int) -> Floats:
    sums = np.cumsum(values)
    return (sums - np.append(np.zeros(window), sums)[: len(sums)]) / window


SERIES_KINDS: dict[str, Callable[[Series], Bools | bool]] = {
    "intermittent": is_intermittent,
    "seasonal": lambda series: find_dominant_season_lengths(series) > 0,
    "hard_season": has_hard_season,
    "hard_cycle": has_hard_cycle,
    "many": lambda series: len(series) >= _MANY_SERIES_COUNT,
    "covariates": has_usable_covariates,
}
"""The predicate of each kind of series, by the name used in `only` and `unless`."""
