"""The one test that every check uses: a statistic's latest value against its own earlier values.

With m the median of the n earlier values, d the 90th percentile of their |value - m|, and r the number of
rows in the tested period, the limits are m ± max(0.15, 3 * d * (1 + 3 / sqrt(r)) * (1 + (2 / n)**2)).
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from forecomb.arrays import Bools, Floats, Ints

# Chosen on the real pools, with `experiments/monitoring.py`.
_DEVIATION_FACTOR = 3.0
_DEVIATION_QUANTILE = 0.9
# A statistic of few rows has heavy tails, and a percentile of few periods is imprecise.
_HEAVY_TAIL_FACTOR = 3.0
_PRIOR_PERIOD_COUNT = 2.0
# Every statistic is a fraction or a log ratio, so this is a change of about 15%.
_MIN_DEVIATION = 0.15
_MIN_PERIOD_COUNT = 3
_MAX_TESTED_FRACTION = 0.6
# An interval that has always covered its few actuals is still expected to miss some.
_MAX_EXPECTED_FRACTION = 0.8


@dataclass(frozen=True)
class Statistic:
    """The values of one check in consecutive periods."""

    check: str
    labels: tuple[str | None, ...]
    """The model or the forecast that each row of `values` describes. None stands for the actuals."""
    values: Floats
    """Shape (n_labels, n_periods): fractions or log ratios, NaN where they are undefined."""
    row_counts: Floats | Ints
    """The number of rows behind each value, broadcastable to `values`."""
    is_fraction: bool
    direction: Literal[-1, 0, 1]
    """The sign of a change that is a fault, or 0 if both signs are."""
    is_per_model: bool = False


@dataclass(frozen=True)
class Limits:
    """The result of the test. Arrays have the shape (n_labels,)."""

    statistic: Statistic
    values: Floats
    """The tested value that is furthest from `centers`."""
    centers: Floats
    deviations: Floats
    """The largest distance from `centers` that is no alert. NaN if there are too few earlier values."""
    pool_deviation: float
    """A lower bound for `deviations` that allows for testing many models.

    It is a multiple of the second largest distance of any model in the earlier periods.
    """

    @property
    def distances(self) -> Floats:
        return _compute_distances(self.values - self.centers, self.statistic.direction)

    def exceeds(self, fraction: float = 1.0) -> Bools:
        """Return where the value is beyond `fraction` of the way from its center to its limit."""
        return self.distances > fraction * self.deviations


def compute_limits(statistic: Statistic, period_count: int = 1) -> Limits:
    """Test the last `period_count` periods of `statistic` against the periods before them."""
    values, row_counts = statistic.values, np.broadcast_to(statistic.row_counts, statistic.values.shape)
    max_tested_count = min(
        int(_MAX_TESTED_FRACTION * values.shape[1]), values.shape[1] - _MIN_PERIOD_COUNT - 1
    )
    split = values.shape[1] - max(min(period_count, max_tested_count), 1)
    reference, label_indices = values[:, :split], np.arange(len(values))
    reference_counts = np.count_nonzero(~np.isnan(reference), axis=1)
    centers = _compute_quantiles(reference, reference_counts, 0.5)
    distances = _compute_distances(values - centers[:, None], statistic.direction)
    tested = split + np.where(np.isnan(values[:, split:]), -np.inf, distances[:, split:]).argmax(axis=1)
    tested_counts = np.maximum(row_counts[label_indices, tested], 1)

    spreads = _compute_quantiles(np.abs(reference - centers[:, None]), reference_counts, _DEVIATION_QUANTILE)
    divisors = np.maximum(reference_counts, 1)
    # A period with fewer rows than usual is noisier.
    spreads *= np.sqrt(np.maximum(row_counts[:, :split].sum(axis=1) / divisors / tested_counts, 1))
    spreads *= 1 + _HEAVY_TAIL_FACTOR / np.sqrt(tested_counts)
    if statistic.is_fraction:
        # A fraction of few rows has binomial noise, which a percentile misses if the event is rare.
        means = np.nansum(reference, axis=1) / divisors
        means = means.clip(max=_MAX_EXPECTED_FRACTION)
        spreads = np.maximum(spreads, np.sqrt(means * (1 - means) / tested_counts))
    spreads *= 1 + (_PRIOR_PERIOD_COUNT / divisors) ** 2
    deviations = np.maximum(_DEVIATION_FACTOR * spreads, _MIN_DEVIATION)
    deviations[reference_counts < _MIN_PERIOD_COUNT] = np.nan

    pool_deviation = 0.0
    if statistic.is_per_model and split:
        maxima = np.sort(np.fmax.reduce(distances[:, :split], axis=0, initial=0))
        pool_deviation = _DEVIATION_FACTOR * maxima[max(split - 2, 0)]
    return Limits(statistic, values[label_indices, tested], centers, deviations, pool_deviation)


def _compute_distances(differences: Floats, direction: int) -> Floats:
    return direction * differences if direction else np.abs(differences)


def _compute_quantiles(values: Floats, counts: Ints, level: float) -> Floats:
    """Return the nearest quantile at `level` of the `counts` values that are not NaN in each row."""
    if not values.shape[1]:
        return np.full(len(values), np.nan)
    return np.sort(values, axis=1)[np.arange(len(values)), np.rint(level * (counts - 1)).astype(np.int64)]
