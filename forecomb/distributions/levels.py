"""The quantile levels that a user requests, and interpolation between sets of levels."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.checks import check_number
from forecomb.data.panel import get_interval_levels

type Numbers = float | Sequence[float] | None


class RequestedLevels(NamedTuple):
    """Central intervals as percentages, and quantiles as probabilities, both ascending."""

    percents: tuple[float, ...] = ()
    quantiles: tuple[float, ...] = ()

    @property
    def levels(self) -> tuple[float, ...]:
        """The probabilities of all interval bounds and quantiles, ascending."""
        bounds = [level for percent in self.percents for level in get_interval_levels(percent)]
        return tuple(sorted({*bounds, *self.quantiles}))


def parse_requested_levels(level: Numbers = None, quantiles: Numbers = None) -> RequestedLevels:
    """Validate and sort the arguments `level` and `quantiles` of the public functions."""
    percents, probabilities = _convert_to_list(level), _convert_to_list(quantiles)
    for percent in percents:
        check_number("level (in percent)", percent, 1, 99.99, required=True)
    for probability in probabilities:
        check_number("A quantile (a probability, such as 0.9)", probability, 1e-6, 1 - 1e-6, required=True)
    return RequestedLevels(
        tuple(sorted({float(percent) for percent in percents})),
        tuple(sorted({round(float(probability), 10) for probability in probabilities})),
    )


def compute_normal_scores(levels: Sequence[float]) -> Floats:
    """Return the standard normal quantiles at `levels`, which are clipped to [1e-9, 1 - 1e-9]."""
    return np.array([NormalDist().inv_cdf(min(max(level, 1e-9), 1 - 1e-9)) for level in levels])


def interpolate_quantiles(quantiles: Floats, levels: Sequence[float], new_levels: Sequence[float]) -> Floats:
    """Interpolate `quantiles` (n_levels, n_rows) to `new_levels`, linearly in normal scores."""
    if tuple(levels) == tuple(new_levels):
        return quantiles
    if len(levels) == 1:
        return np.repeat(quantiles, len(new_levels), axis=0)
    scores, new_scores = compute_normal_scores(levels), compute_normal_scores(new_levels)
    lower = np.clip(np.searchsorted(scores, new_scores, "right") - 1, 0, len(scores) - 2)
    fraction = ((new_scores - scores[lower]) / (scores[lower + 1] - scores[lower]))[:, None]
    interpolated = quantiles[lower] + fraction * (quantiles[lower + 1] - quantiles[lower])
    return np.where(fraction == 1, quantiles[lower + 1], interpolated)


def _convert_to_list(numbers: Numbers) -> list:
    if isinstance(numbers, str) or not np.iterable(numbers):
        return [] if numbers is None else [numbers]
    return list(numbers)
