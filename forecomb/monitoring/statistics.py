"""The statistics of the checks. Each is a fraction of the rows, or a log ratio."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from forecomb.arrays import Bools, Floats, Ints, mask_run_starts, sum_segments
from forecomb.distributions.categories import normalize_probabilities
from forecomb.monitoring.limits import Statistic
from forecomb.monitoring.sample import INTERVAL_LEVELS, Sample, compute_medians
from forecomb.scoring.probabilities import replace_probabilities_with_scores

MEDIAN = "median"
COMBINED = "combined"

# A period's error counts as at least these fractions of the median's mean error and of the series' magnitude.
_MIN_RELATIVE_ERROR = 0.1
_MIN_SCALED_ERROR = 1e-6

type _Labels = tuple[str | None, ...]


@dataclass(frozen=True)
class Periods:
    """An assignment of some of a sample's rows to consecutive periods."""

    sample: Sample
    row_indices: Ints
    """The rows, ordered by period."""
    starts: Ints
    """Shape (n_periods,): the index in `row_indices` of each period's first row."""

    @classmethod
    def group_by_origin(cls, sample: Sample) -> Self:
        return cls._group(sample, np.arange(sample.rows.n_rows), sample.origins)

    @classmethod
    def group_by_arrival(cls, sample: Sample) -> Self:
        """A period is the rows whose actuals became available between two consecutive origins."""
        row_indices = np.flatnonzero(~np.isnan(sample.rows.y))
        return cls._group(
            sample, row_indices, np.searchsorted(np.unique(sample.origins), sample.available_at)
        )

    @classmethod
    def _group(cls, sample: Sample, row_indices: Ints, keys: Ints) -> Self:
        row_indices = row_indices[np.argsort(keys[row_indices], kind="stable")]
        return cls(sample, row_indices, np.flatnonzero(mask_run_starts(keys[row_indices])))

    @property
    def last_rows(self) -> Ints:
        return self.row_indices[self.starts[-1] :]

    def sum_rows(self, values: Floats | Bools) -> Floats:
        """Return the sums (n_labels, n_periods) of `values` (n_labels, n_rows) or (n_rows,)."""
        ordered_values = np.atleast_2d(values).take(self.row_indices, axis=1)
        return np.add.reduceat(ordered_values, self.starts, axis=1, dtype=np.float64)

    def compute_fraction(
        self, check: str, labels: _Labels, is_true: Bools, is_counted: Bools, direction: Literal[-1, 1] = 1
    ) -> Statistic:
        counts = self.sum_rows(is_counted)
        fractions = self.sum_rows(is_true & is_counted) / np.where(counts > 0, counts, np.nan)
        return Statistic(check, labels, fractions, counts, True, direction, labels is self.sample.rows.models)

    def compute_median_ratio(
        self, check: str, labels: _Labels, values: Floats, baselines: Floats
    ) -> Statistic:
        """Return the median of log(values / baselines), over the rows where that is finite.

        On retail data its noise is a quarter of that of a ratio of sums, which promotions dominate.
        """
        with np.errstate(all="ignore"):
            ratios = np.atleast_2d(values / baselines).take(self.row_indices, axis=1)
        ratios[~((ratios > 0) & (ratios < np.inf))] = np.nan
        lengths = np.diff(self.starts, append=len(self.row_indices))
        padded = np.full((len(labels), len(lengths), lengths.max()), np.nan)
        padded[:, np.arange(lengths.max()) < lengths[:, None]] = ratios
        medians, counts = compute_medians(padded)
        return Statistic(check, labels, np.log(medians), counts, False, 0, labels is self.sample.rows.models)


def compute_forecast_statistics(periods: Periods) -> list[Statistic]:
    """Return the statistics by origin that need no actuals."""
    rows, medians = periods.sample.rows, periods.sample.medians
    is_missing = np.isnan(rows.forecasts)
    missing = periods.compute_fraction("missing", rows.models, is_missing, np.ones(rows.n_rows, np.bool_))
    # A model is not missing before its first forecast.
    missing.values[np.logical_and.accumulate(missing.values == 1, axis=1)] = np.nan
    if rows.holds_losses:
        return [missing]
    previous_rows = _find_previous_rows(rows.owner * (rows.step.max() + 1) + rows.step)
    previous = np.where(previous_rows < 0, np.nan, rows.forecasts.take(previous_rows, axis=1))
    statistics = [
        missing,
        periods.compute_fraction(
            "frozen",
            rows.models,
            (rows.forecasts == previous) & (previous != 0),
            ~is_missing & ~np.isnan(previous),
        ),
        periods.compute_fraction("zero", rows.models, rows.forecasts == 0, ~is_missing),
    ]
    if rows.holds_probabilities:
        # Probabilities have no scale, and commonly differ by large factors.
        return statistics
    return [
        *statistics,
        periods.compute_median_ratio("scale", rows.models, rows.forecasts, medians),
        periods.compute_median_ratio("drift", (MEDIAN,), medians, np.append(medians, np.nan)[previous_rows]),
    ]


def compute_distance_statistic(periods: Periods) -> Statistic:
    """Return the log of each model's mean distance from the median, which an exclusion requires to rise."""
    sample = periods.sample
    distances = np.abs(sample.rows.forecasts - sample.medians) * sample.row_weights
    is_counted = ~np.isnan(distances)
    counts = periods.sum_rows(is_counted)
    means = periods.sum_rows(np.where(is_counted, distances, 0)) / np.where(counts > 0, counts, np.nan)
    return Statistic("distance", sample.rows.models, np.log(means + _MIN_SCALED_ERROR), counts, False, 1)


def compute_exclusion_statistic(periods: Periods, is_excluded: Bools) -> Statistic:
    rows = periods.sample.rows
    return periods.compute_fraction("excluded", rows.models, is_excluded, ~np.isnan(rows.forecasts))


def compute_actual_statistics(periods: Periods) -> list[Statistic]:
    """Return the statistics by arrival of the actuals, of the models and of their median."""
    rows, medians = periods.sample.rows, periods.sample.medians
    if rows.holds_probabilities:
        return [compute_score_statistic(periods, rows.models, rows.get_probabilities())]
    statistics = [
        _compute_error_ratio(periods, rows.models, rows.forecasts),
        periods.compute_median_ratio("bias", (MEDIAN,), medians, rows.y),
        periods.compute_fraction("zero", (None,), rows.y == 0, ~np.isnan(rows.y)),
        periods.compute_median_ratio("drift", (None,), *_compute_period_means(periods)),
    ]
    if rows.quantiles is not None and len(rows.levels) > 1:
        statistics.append(_compute_coverage(periods, rows.models, rows.quantiles[0], rows.quantiles[-1]))
    return statistics


def compute_combined_statistics(periods: Periods, values: Floats, bounds: Floats | None) -> list[Statistic]:
    """Return the statistics by arrival of the combined forecasts `values` and their `bounds` (2, n_rows)."""
    if bounds is None:
        bounds = _estimate_bounds(periods, values)
    return [
        _compute_error_ratio(periods, (COMBINED,), values),
        periods.compute_median_ratio("bias", (COMBINED,), values, periods.sample.rows.y),
        _compute_coverage(periods, (COMBINED,), bounds[0], bounds[1]),
    ]


def compute_score_statistic(periods: Periods, labels: _Labels, probabilities: Floats) -> Statistic:
    """Return the log ratio of the root scores of `probabilities` and of the models' median, in the same rows.

    `probabilities` has the shape (n_categories, n_labels, n_rows). A root score is like an absolute error.
    """
    rows = periods.sample.rows
    medians = normalize_probabilities(compute_medians(rows.get_probabilities().swapaxes(1, 2))[0])[:, None]
    errors, median_errors = (
        np.sqrt(
            replace_probabilities_with_scores(replace(rows, forecasts=values[0], components=values)).forecasts
        )
        for values in (probabilities, medians)
    )
    return _compare_errors(periods, labels, errors, median_errors)


def _compute_error_ratio(periods: Periods, labels: _Labels, forecasts: Floats) -> Statistic:
    """Return the log ratio of the absolute errors of `forecasts` and of the median, in the same rows."""
    sample, y = periods.sample, periods.sample.rows.y
    errors, median_errors = (
        np.abs(values - y) * sample.row_weights for values in (forecasts, sample.medians)
    )
    return _compare_errors(periods, labels, errors, median_errors)


def _compare_errors(periods: Periods, labels: _Labels, errors: Floats, median_errors: Floats) -> Statistic:
    is_counted = ~np.isnan(errors)
    counts = periods.sum_rows(is_counted)
    sums, median_sums = (
        periods.sum_rows(np.where(is_counted, values, 0)) for values in (errors, median_errors)
    )
    min_sums = _MIN_RELATIVE_ERROR * median_sums.mean(axis=1, keepdims=True) + _MIN_SCALED_ERROR * counts
    min_sums[counts == 0] = np.nan
    log_ratios = np.log(np.maximum(sums, min_sums) / np.maximum(median_sums, min_sums))
    return Statistic("error", labels, log_ratios, counts, False, 1, labels is periods.sample.rows.models)


def _compute_coverage(periods: Periods, labels: _Labels, lower: Floats, upper: Floats) -> Statistic:
    y = periods.sample.rows.y
    is_covered = (lower <= y) & (y <= upper)
    return periods.compute_fraction("coverage", labels, is_covered, ~np.isnan(lower + upper), direction=-1)


def _estimate_bounds(periods: Periods, values: Floats) -> Floats:
    """Return bounds (2, n_rows) from the residuals before the last period, scaled by series and by step.

    Replaying the residual model of `predict` would cost ten times as much as all other checks.
    """
    rows = periods.sample.rows
    residuals = rows.y - values
    residuals[periods.last_rows] = np.nan
    is_known, scales = ~np.isnan(residuals), np.ones(rows.n_rows)
    if not is_known.any():
        return np.full((2, rows.n_rows), np.nan)
    for keys in (rows.owner, rows.step):
        magnitudes = np.where(is_known, np.abs(residuals) / scales, 0)
        means = np.bincount(keys, magnitudes) / np.maximum(np.bincount(keys, is_known), 1)
        scales *= np.where(means > 0, means, np.nan)[keys]
        is_known &= ~np.isnan(scales)
    if not is_known.any():
        return np.full((2, rows.n_rows), np.nan)
    return values + scales * np.quantile((residuals / scales)[is_known], INTERVAL_LEVELS)[:, None]


def _find_previous_rows(keys: Ints) -> Ints:
    """Return the index of the last earlier row with the same key, or -1."""
    order, previous_rows = np.argsort(keys, kind="stable"), np.empty_like(keys)
    previous_rows[order] = np.where(mask_run_starts(keys[order]), -1, np.roll(order, 1))
    return previous_rows


def _compute_period_means(periods: Periods) -> Floats:
    """Return (2, n_rows): the mean actual of each row's series in its period, and in the previous one."""
    rows, row_indices = periods.sample.rows, periods.row_indices
    # Within a period, the rows are ordered by series.
    is_start = mask_run_starts(rows.owner[row_indices])
    is_start[periods.starts] = True
    offsets = np.append(np.flatnonzero(is_start), len(row_indices))
    means = sum_segments(rows.y[row_indices], offsets) / np.diff(offsets)
    previous_means = np.append(means, np.nan)[_find_previous_rows(rows.owner[row_indices[offsets[:-1]]])]
    result = np.full((2, rows.n_rows), np.nan)
    result[:, row_indices] = np.repeat([means, previous_means], np.diff(offsets), axis=1)
    return result
