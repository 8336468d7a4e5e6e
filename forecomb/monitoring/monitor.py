"""`Monitor`: run the checks on a sample, and report their results."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.arrays import Ints
from forecomb.data.matching import filter_rows
from forecomb.engine.method import Blend
from forecomb.engine.timeline import NEVER
from forecomb.errors import InputError, InputWarning, warn_about_input
from forecomb.monitoring import statistics
from forecomb.monitoring.limits import Limits, Statistic, compute_limits
from forecomb.monitoring.sample import Sample
from forecomb.monitoring.statistics import Periods
from forecomb.pipeline.fitted import FittedPipeline, fit_pipeline, tune_pipeline
from forecomb.pipeline.predict import predict_rows

# Cost limits. The fits are at the first origin, the last one, and evenly between them.
_MAX_FIT_COUNT = 3
# For warnings, the method is replayed only if a statistic without it is this far towards its limit.
_SCREENING_FRACTION = 0.5
_MAX_LISTED_ALERTS = 8

_DESCRIPTIONS = {
    "missing": "{label} is missing in {value:.0%} of the rows (limit {threshold:.0%})",
    "frozen": "{label} repeats its previous forecast in {value:.0%} of the rows (limit {threshold:.0%})",
    "zero": "{value:.0%} of the values of {label} are 0 (limit {threshold:.0%})",
    "excluded": "{label} is excluded in {value:.0%} of the rows (limit {threshold:.0%})",
    "scale": "the scale of {label} is {value:.2f} times the median's (limit {threshold:.2f})",
    "error": "the error of {label} is {value:.2f} times the median's (limit {threshold:.2f})",
    "bias": "{label} has a bias, at {value:.2f} times the actuals (limit {threshold:.2f})",
    "coverage": "the interval coverage of {label} is {value:.0%} (limit {threshold:.0%})",
    "drift": "there is drift in {label}, to {value:.2f} times the previous level (limit {threshold:.2f})",
}


class CheckResult(NamedTuple):
    check: str
    model: str | None
    value: float
    threshold: float
    is_alert: bool

    def describe(self) -> str:
        label = "the actuals" if self.model is None else repr(self.model)
        return _DESCRIPTIONS[self.check].format(label=label, value=self.value, threshold=self.threshold)


@dataclass(frozen=True)
class Monitor:
    pipeline: FittedPipeline
    sample: Sample
    checked_periods: Ints | None = None
    """Shape (n_series,): the last actuals before an update. Every later period is tested."""

    def run_checks(self) -> list[CheckResult]:
        """Return the result of each check that has a value in the last period."""
        limits = [*self._forecast_limits, *self._actual_limits]
        return self._build_results(limits + self._test_replay(forecasts=True, actuals=True))

    def find_alerts(self, *, forecasts: bool, actuals: bool) -> list[CheckResult]:
        """Return the alerts among the checks of the `forecasts`, the `actuals` or both."""
        forecast_limits = self._forecast_limits if forecasts else []
        actual_limits = self._actual_limits if actuals else []
        # The combination cannot fail, nor a model be excluded, unless one of these is unusual too.
        screening_limits = list(actual_limits)
        if forecast_limits and self._has_actuals:
            screening_limits.append(self._test(statistics.compute_distance_statistic(self._origin_periods)))
        if not any(entry.exceeds().any() for entry in forecast_limits) and not any(
            entry.exceeds(_SCREENING_FRACTION).any() for entry in screening_limits
        ):
            return []
        limits = forecast_limits + actual_limits + self._test_replay(forecasts=forecasts, actuals=actuals)
        return [result for result in self._build_results(limits) if result.is_alert]

    @cached_property
    def _tested_period_count(self) -> int:
        if self.checked_periods is None or not self._has_actuals:
            return 1
        rows, series = self.sample.rows, self.sample.series_indices
        # The rows of a series that joins with a history are not new periods.
        last_periods = np.append(self.checked_periods, NEVER)[series.clip(max=len(self.checked_periods))][
            rows.owner
        ]
        is_new = (rows.ds > last_periods) & (last_periods > NEVER)
        return int(np.count_nonzero(self._arrival_periods.sum_rows(is_new)))

    def _test(self, statistic: Statistic) -> Limits:
        return compute_limits(statistic, self._tested_period_count)

    @cached_property
    def _origin_periods(self) -> Periods:
        return Periods.group_by_origin(self.sample)

    @cached_property
    def _arrival_periods(self) -> Periods:
        return Periods.group_by_arrival(self.sample)

    @property
    def _has_actuals(self) -> bool:
        return not self.sample.rows.holds_losses and not np.isnan(self.sample.rows.y).all()

    @cached_property
    def _replay(self) -> Blend | None:
        """The out-of-sample combination of the sample's rows, or None if the method refuses them."""
        # The sample has too few origins to train a context model, so the method is checked without one.
        rows, method = replace(self.sample.rows, context=None), self.pipeline.tuned_method
        history = filter_rows(rows, ~np.isnan(rows.y))
        has_future_rows = history.n_rows < rows.n_rows
        if not history.n_rows:
            return None
        with warnings.catch_warnings(action="ignore", category=InputWarning), suppress(InputError):
            pipeline = (fit_pipeline if has_future_rows else tune_pipeline)(method, history)
            levels = rows.levels if rows.holds_distributions else ()
            return predict_rows(pipeline, rows, levels, max_fits=_MAX_FIT_COUNT)
        return None

    @property
    def _forecast_limits(self) -> list[Limits]:
        if not self.sample.rows.n_rows:
            return []
        return [self._test(entry) for entry in statistics.compute_forecast_statistics(self._origin_periods)]

    @property
    def _actual_limits(self) -> list[Limits]:
        if not self._has_actuals:
            return []
        return [self._test(entry) for entry in statistics.compute_actual_statistics(self._arrival_periods)]

    def _test_replay(self, *, forecasts: bool, actuals: bool) -> list[Limits]:
        if not self._has_actuals or (blend := self._replay) is None:
            return []
        entries = []
        if actuals and self.sample.rows.holds_probabilities and blend.components is not None:
            labels, probabilities = (statistics.COMBINED,), blend.components[:, None]
            entries.append(statistics.compute_score_statistic(self._arrival_periods, labels, probabilities))
        elif actuals:
            bounds = None if blend.quantiles is None else blend.quantiles[[0, -1]]
            entries += statistics.compute_combined_statistics(self._arrival_periods, blend.values, bounds)
        if forecasts:
            is_excluded = (
                np.zeros(blend.weights.shape, np.bool_) if blend.left_out is None else blend.left_out
            )
            entries.append(statistics.compute_exclusion_statistic(self._origin_periods, is_excluded))
        return [self._test(entry) for entry in entries]

    @cached_property
    def lead_model_index(self) -> int:
        """The index of the model with the most weight in the last quarter of the origins, or -1."""
        if not self._has_actuals or self._replay is None:
            return -1
        periods = self._origin_periods
        weights = periods.sum_rows(self._replay.weights)[:, :-1]
        return int(weights[:, -max(len(periods.starts) // 4, 1) :].sum(axis=1).argmax())

    def _build_results(self, limits: list[Limits]) -> list[CheckResult]:
        results = []
        for entry in limits:
            statistic, deviations = entry.statistic, entry.deviations
            if statistic.is_per_model:
                # In a large pool some model deviates in most periods, which matters only for the lead model.
                is_lead = np.arange(len(deviations)) == self.lead_model_index
                deviations = np.where(is_lead, deviations, np.maximum(deviations, entry.pool_deviation))
            signs = statistic.direction or np.where(entry.values < entry.centers, -1, 1)
            thresholds, values = entry.centers + signs * deviations, entry.values
            if statistic.is_fraction:
                thresholds = thresholds.clip(0, 1)
            else:
                thresholds, values = np.exp(thresholds.clip(max=100)), np.exp(values)
            is_alert = entry.distances > deviations
            results += [
                CheckResult(
                    statistic.check,
                    label,
                    float(values[index]),
                    float(thresholds[index]),
                    bool(is_alert[index]),
                )
                for index, label in enumerate(statistic.labels)
                if not np.isnan(values[index])
            ]
        return sorted(results, key=lambda result: list(_DESCRIPTIONS).index(result.check))


def warn_about_alerts(monitor: Monitor, *, forecasts: bool, actuals: bool) -> None:
    """Emit one warning for all the alerts among the checks of the `forecasts`, the `actuals` or both."""
    if alerts := monitor.find_alerts(forecasts=forecasts, actuals=actuals):
        descriptions = [alert.describe() for alert in alerts[:_MAX_LISTED_ALERTS]]
        if len(alerts) > _MAX_LISTED_ALERTS:
            descriptions.append(f"and {len(alerts) - _MAX_LISTED_ALERTS:,} more")
        warn_about_input(f"The latest rows differ from the history: {'; '.join(descriptions)}.")


def build_status_table(monitor: Monitor) -> pd.DataFrame:
    """Return the table of `Combiner.get_status`."""
    table = pd.DataFrame(monitor.run_checks(), columns=CheckResult._fields)
    return table.astype({"check": "str", "value": np.float64, "threshold": np.float64, "is_alert": np.bool_})
