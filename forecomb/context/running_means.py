"""Running means of each series' values, as of the cutoffs of the rows to combine."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.jit import kernel

# The windows of the fast and the slow means, in origins. Chosen on `orange_juice` and the power prices.
_FAST_WINDOW = 2
_SLOW_WINDOW = 24


class Observations(NamedTuple):
    """Rows `offsets[i]:offsets[i + 1]` belong to series i, in the order of `ds`."""

    offsets: Ints
    ds: Ints
    step: Ints
    """An origin is taken to have as many rows as the largest step so far."""
    values: Floats
    """Shape (n_variables, n_rows). Values that are not finite are skipped."""
    centers: Floats
    """Shape (n_rows,): subtracted from `values`."""


class Origins(NamedTuple):
    """Pairs of a series and a cutoff, sorted by series and then by cutoff."""

    series_index: Ints
    cutoff: Ints


class RunningMeans(NamedTuple):
    """Arrays of shape (n_variables, n_origins), NaN before a variable's first value."""

    last: Floats
    fast: Floats
    slow: Floats
    fast_magnitude: Floats
    slow_magnitude: Floats


def compute_running_means(observations: Observations, origins: Origins) -> RunningMeans:
    """Average the `observations` with `ds <= cutoff`, equally within a window and exponentially beyond it."""
    means = np.full((len(RunningMeans._fields), len(observations.values), len(origins.cutoff)), np.nan)
    _fill_means(observations._replace(values=np.ascontiguousarray(observations.values)), origins, means)
    return RunningMeans(*means)


@kernel
def _fill_means(observations: Observations, origins: Origins, means: Floats) -> None:
    offsets, ds, step, values, centers = observations
    for variable in range(len(values)):
        series, row, count, horizon = -1, 0, 0, 1
        last = fast = slow = fast_magnitude = slow_magnitude = 0.0
        for origin in range(len(origins.cutoff)):
            if origins.series_index[origin] != series:
                series = origins.series_index[origin]
                row, count, horizon = offsets[series], 0, 1
                last = fast = slow = fast_magnitude = slow_magnitude = 0.0
            while row < offsets[series + 1] and ds[row] <= origins.cutoff[origin]:
                value = values[variable, row] - centers[row]
                horizon = max(horizon, step[row])
                row += 1
                if np.isfinite(value):
                    last, count = value, count + 1
                    fast_rate = 1 / min(count, _FAST_WINDOW * horizon)
                    slow_rate = 1 / min(count, _SLOW_WINDOW * horizon)
                    fast += fast_rate * (value - fast)
                    slow += slow_rate * (value - slow)
                    fast_magnitude += fast_rate * (abs(value) - fast_magnitude)
                    slow_magnitude += slow_rate * (abs(value) - slow_magnitude)
            if count:
                for index, mean in enumerate((last, fast, slow, fast_magnitude, slow_magnitude)):
                    means[index, variable, origin] = mean
