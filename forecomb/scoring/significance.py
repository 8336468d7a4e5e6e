"""Significance tests for differences in forecast accuracy."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from forecomb.arrays import Floats
from forecomb.errors import InputError
from forecomb.scoring.bootstrap import CONFIDENCE_LEVEL

# Losses with a smaller relative difference are equal up to rounding.
SCORE_RTOL = 1e-9
# Losses are ranked with their binary mantissas rounded to this many decimals, so that rounding errors tie.
_RANK_DECIMALS = 9
# With fewer units, the model confidence set also applies a Bonferroni-corrected t-test.
_MIN_LARGE_SAMPLE_UNITS = 50
_MIN_STANDARD_ERROR = 1e-300


class DieboldMariano(NamedTuple):
    """The result of `diebold_mariano`."""

    statistic: float
    """Positive if the second forecast has the lower mean loss."""
    p_value: float


def diebold_mariano(first: ArrayLike, second: ArrayLike, *, horizon: int = 1) -> DieboldMariano:
    """Run the two-sided test of equal accuracy of Diebold and Mariano (1995).

    The statistic is mean(d) / √((γ₀ + 2·(γ₁ + … + γₕ₋₁)) / T) for the T loss differences d and their
    autocovariances γ, with the small-sample correction of Harvey, Leybourne and Newbold (1997). As in R's
    `dm.test`, a non-positive variance estimate is recomputed with `horizon=1`.

    Parameters
    ----------
    first, second : arrays of shape (n_periods,)
        The finite losses of two forecasts, in time order.
    horizon : int
        The forecast horizon h, from 1 to n_periods − 1.

    Returns
    -------
    DieboldMariano
        The `statistic`, which is positive if `second` has the lower mean loss, and its `p_value`.
    """
    from scipy.special import stdtr

    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    if first.ndim != 1 or first.shape != second.shape:
        raise InputError(
            f"first and second must both have shape (n_periods,), not {first.shape} and {second.shape}."
        )
    if not np.isfinite([first, second]).all():
        raise InputError("first and second must be finite, but contain NaN or infinite losses.")
    period_count = len(first)
    if not 1 <= horizon < period_count:
        raise InputError(f"horizon must be at least 1 and below the {period_count} periods, not {horizon}.")
    differences = np.where(np.isclose(first, second, rtol=SCORE_RTOL, atol=0), 0, first - second)
    if not differences.any():
        return DieboldMariano(0.0, 1.0)
    differences /= np.abs(differences).max()
    centered = differences - differences.mean()
    autocovariances = [
        centered[lag:] @ centered[: period_count - lag] / period_count for lag in range(horizon)
    ]
    variance = (2 * sum(autocovariances) - autocovariances[0]) / period_count
    if variance <= 0 and horizon > 1:
        return diebold_mariano(first, second)
    correction = (period_count + 1 - 2 * horizon + horizon * (horizon - 1) / period_count) / period_count
    with np.errstate(divide="ignore"):
        statistic = float(differences.mean() * np.sqrt(correction / variance))
    return DieboldMariano(statistic, float(2 * stdtr(period_count - 1, -abs(statistic))))


def mean_ranks(losses: Floats) -> Floats:
    """Compute each forecast's mean rank in `losses` (n_forecasts, n_units). Ties get their average rank."""
    from scipy import stats

    mantissas, exponents = np.frexp(losses)
    rounded_losses = np.ldexp(mantissas.round(_RANK_DECIMALS), exponents)
    return stats.rankdata(rounded_losses.T, axis=1).mean(axis=0)


def critical_distance(count: int, units: int, *, level: float = CONFIDENCE_LEVEL) -> float:
    """Compute Nemenyi's critical distance between mean ranks, q·√(k(k + 1) / 12n).

    k is the `count` of forecasts, n the number of `units`, and q the studentized range's `level` quantile.
    """
    if count < 2:
        return np.nan
    return float(_compute_range_quantile(level, count) * np.sqrt(count * (count + 1) / 12 / units))


@cache
def _compute_range_quantile(level: float, count: int) -> float:
    """Return the studentized range's quantile, which SciPy finds by slow numerical integration."""
    from scipy import stats

    return float(stats.studentized_range.ppf(level, count, np.inf))


def confidence_set(scores: Floats, replicates: Floats, *, units: int | None = None) -> Floats:
    """Compute the p-values of the model confidence set (Hansen, Lunde and Nason, 2011; range statistic).

    `replicates` (n_forecasts, n_draws) are the bootstrap draws of `scores` (n_forecasts,). The set at level
    1 − α contains the forecasts with a p-value of at least α. Duplicates get equal p-values.

    The bootstrap treats its standard errors as exact, so it rejects too often if `units` is small.
    Below 50 units, each elimination must also pass a t-test with Bonferroni's correction for the pairs.
    """
    from scipy.special import ndtri, stdtr, stdtrit

    deviations = replicates - scores[:, None]
    standard_errors = np.array([np.sqrt(((deviations - row) ** 2).mean(axis=1)) for row in deviations])
    rounding_errors = SCORE_RTOL * np.abs(scores[:, None] + scores) + _MIN_STANDARD_ERROR
    standard_errors = np.maximum(standard_errors, rounding_errors)
    t_statistics = (scores[:, None] - scores) / standard_errors
    t_statistics[np.isclose(scores[:, None], scores, rtol=SCORE_RTOL, atol=0)] = 0

    remaining = list(range(len(scores)))
    elimination_order, range_statistics = [], []
    while remaining:
        max_t_statistics = t_statistics[np.ix_(remaining, remaining)].max(axis=1)
        range_statistics.append(max_t_statistics.max())
        elimination_order.append(remaining.pop(int(max_t_statistics.argmax())))

    # The elimination order is the same in every draw, so the sets can be built up in reverse order.
    p_values, null_ranges = np.empty(len(scores)), np.zeros(deviations.shape[1])
    for step in reversed(range(len(elimination_order))):
        eliminated, members = elimination_order[step], elimination_order[step:]
        differences = np.abs(deviations[members] - deviations[eliminated])
        null_t_statistics = differences / standard_errors[eliminated, members, None]
        null_ranges = np.maximum(null_ranges, null_t_statistics.max(axis=0))
        p_values[step] = (null_ranges >= range_statistics[step]).mean()
    if units is not None and units < _MIN_LARGE_SAMPLE_UNITS:
        # Undo the widening of the replicates from the normal distribution to Student's t.
        upper_level = (1 + CONFIDENCE_LEVEL) / 2
        t_values = np.multiply(range_statistics, stdtrit(units - 1, upper_level) / ndtri(upper_level))
        set_sizes = np.arange(len(scores), 0, -1)
        bonferroni_p_values = set_sizes * (set_sizes - 1) * stdtr(units - 1, -t_values)
        p_values = np.clip(bonferroni_p_values, p_values, 1)
    return np.maximum.accumulate(p_values)[np.argsort(elimination_order)]
