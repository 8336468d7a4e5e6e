"""Recalibrate pooled probabilities by an online multinomial logistic regression on their past outcomes.

    recalibratedₖ ∝ pooledₖ · exp(offsetₖ + Σⱼ θⱼ · featuresⱼₖ)

The features extremize the pool, shift it, and shift it by the series' last residual. They are scaled so that
θ has a standard normal prior, and the offset holds the prior means. After each period θ takes one Newton step
on the discounted log score of the earlier out-of-sample forecasts, so one pass gives θ at every origin.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints, mask_run_starts
from forecomb.calibration.residual_calibrator import CalibrationTarget, OutOfSampleForecasts
from forecomb.data.forecast_types import CategoricalForecasts
from forecomb.data.panel import Panel
from forecomb.distributions.categories import LOG_OFFSET, normalize_probabilities, pool_equally
from forecomb.engine.method import Blend
from forecomb.engine.timeline import Timeline
from forecomb.jit import kernel

# Tuned constants, chosen on simulated pools, the C1 solar flares and the 2024-25 FluSight categories.
# An average is less confident than its members. The mean applies in proportion to 1 − Σw².
_SLOPE_PRIOR_MEAN, _SLOPE_PRIOR_SD = 0.15, 0.15
_SHIFT_PRIOR_SD = 0.15
_RESIDUAL_PRIOR_MEAN, _RESIDUAL_PRIOR_SD = 0.4, 0.6
_HALF_LIFE_PERIODS = 400.0

# Cost limits. With more unordered categories, they have no intercepts.
_MAX_INTERCEPT_COUNT = 20
_SWEEP_COUNT = 30


class _TrainingRows(NamedTuple):
    """Rows in the order in which their actuals became available."""

    probabilities: Floats
    """Shape (n_rows, n_categories): the result for θ = 0, up to a factor."""
    features: Floats
    """Shape (n_rows, n_categories, n_features)."""
    observed: Ints
    period_offsets: Ints


@dataclass(frozen=True)
class ProbabilityCalibrator:
    history: Panel
    times: Ints
    """The times at which actuals became available, ascending."""
    coefficients: Floats
    """Shape (1 + n_times, n_features): θ before the first time, and after each."""

    def predict(self, target: CalibrationTarget, blend: Blend) -> Floats:
        """Return the probabilities (n_categories, n_rows) of `blend`, recalibrated at each row's origin."""
        steps = target.rows.step if target.horizon_steps is None else target.horizon_steps
        probabilities, features = _compute_features(self.history, target.rows, steps, blend)
        if len(self.times):
            coefficients = self.coefficients[np.searchsorted(self.times, target.origins, "right")]
            probabilities *= np.exp(np.einsum("jkr,rj->kr", features, coefficients))
        return normalize_probabilities(probabilities)


def fit_probability_calibrator(
    history: Panel, forecasts: OutOfSampleForecasts | None
) -> ProbabilityCalibrator:
    """Fit to the `forecasts` of some series of `history`, which are None if it is empty."""
    if forecasts is None:
        return ProbabilityCalibrator(history, np.zeros(0, np.int64), np.zeros((1, 0)))
    sample, blend = forecasts
    probabilities, features = _compute_features(sample, sample, sample.step, blend)
    available_at = Timeline.from_history(sample).get_availability_times(sample)
    order = np.argsort(available_at, kind="stable")
    order = order[np.isfinite(blend.values[order])]
    starts = np.flatnonzero(mask_run_starts(available_at[order]))
    rows = _TrainingRows(
        np.ascontiguousarray(probabilities.T[order]),
        np.ascontiguousarray(features.T[order]),
        sample.y[order].astype(np.int64),
        np.append(starts, len(order)),
    )
    coefficients = np.zeros((len(starts) + 1, len(features)))
    _fill_coefficients(rows, 0.5 ** (1 / _HALF_LIFE_PERIODS), coefficients)
    return ProbabilityCalibrator(history, available_at[order][starts], coefficients)


def _compute_features(history: Panel, rows: Panel, steps: Ints, blend: Blend) -> tuple[Floats, Floats]:
    """Return pooled · exp(offset), and the features (n_features, n_categories, n_rows)."""
    pooled, forecast_type = blend.components, rows.forecast_type
    assert pooled is not None
    assert isinstance(forecast_type, CategoricalForecasts)
    category_count = len(pooled)
    log_pooled = np.log(pooled + LOG_OFFSET / category_count)
    last_pooled, is_observed = _find_last_forecasts(history, rows)
    if forecast_type.is_ordered or forecast_type.is_binary:
        shifts = [_compute_ranks(pooled)]
        residuals = shifts[0] * (_compute_ranks(last_pooled) * is_observed).sum(axis=0) / steps
    else:
        intercept_count = category_count if category_count <= _MAX_INTERCEPT_COUNT else 0
        shifts = [np.broadcast_to(unit[:, None], pooled.shape) for unit in np.eye(intercept_count)]
        residuals = (is_observed - last_pooled) / (2 * steps)
    diversity = 1 - np.einsum("mr,mr->r", blend.weights, blend.weights)
    offsets = _SLOPE_PRIOR_MEAN * diversity * log_pooled + _RESIDUAL_PRIOR_MEAN * residuals
    features = [_SLOPE_PRIOR_SD * log_pooled, _RESIDUAL_PRIOR_SD * residuals]
    return pooled * np.exp(offsets), np.array(features + [_SHIFT_PRIOR_SD * shift for shift in shifts])


def _compute_ranks(probabilities: Floats) -> Floats:
    """Return P(K < k) − P(K > k) for each category k. For a binary event it is k − p."""
    return 2 * probabilities.cumsum(axis=0) - probabilities - 1


def _find_last_forecasts(history: Panel, rows: Panel) -> tuple[Floats, Floats]:
    """Return the models' mean and the one-hot actual of each series' last row known at each row's cutoff.

    Both have the shape (n_categories, n_rows), and are 0 where there is no such row.
    """
    periods, ranks = np.unique(np.append(history.ds, rows.cutoff), return_inverse=True)
    history_keys, row_keys = np.split(
        np.append(history.owner, rows.owner) * len(periods) + ranks, [history.n_rows]
    )
    last_rows = np.asarray(np.searchsorted(history_keys, row_keys, "right")) - 1
    is_found = last_rows >= history.offsets[rows.owner]
    distinct_rows, inverse = np.unique(last_rows[is_found], return_inverse=True)
    means, is_observed = np.zeros((2, len(rows.component_labels), rows.n_rows))
    means[:, is_found] = pool_equally(history.get_probabilities().take(distinct_rows, axis=2))[:, inverse]
    is_observed[history.y[last_rows[is_found]].astype(np.int64), is_found] = 1
    return means, is_observed * means.any(axis=0)


@kernel
def _fill_coefficients(rows: _TrainingRows, decay: float, coefficients: Floats) -> None:
    """Minimize θ'θ / 2 plus the decayed quadratic approximations of the log scores, after each period."""
    category_count, feature_count = rows.features.shape[1:]
    hessian, target = np.zeros((feature_count, feature_count)), np.zeros(feature_count)
    probabilities, means = np.empty(category_count), np.empty(feature_count)
    for period in range(len(rows.period_offsets) - 1):
        start, stop = rows.period_offsets[period], rows.period_offsets[period + 1]
        # The rows of a period are correlated, so together they count as one.
        theta, weight = coefficients[period], 1 / (stop - start)
        hessian *= decay
        target *= decay
        for row in range(start, stop):
            features, total = rows.features[row], 0.0
            for category in range(category_count):
                exponent = 0.0
                for i in range(feature_count):
                    exponent += theta[i] * features[category, i]
                probabilities[category] = rows.probabilities[row, category] * np.exp(exponent)
                total += probabilities[category]
            for i in range(feature_count):
                means[i] = 0.0
                for category in range(category_count):
                    means[i] += probabilities[category] / total * features[category, i]
            for i in range(feature_count):
                target[i] += weight * (features[rows.observed[row], i] - means[i])
                for j in range(feature_count):
                    covariance = -means[i] * means[j]
                    for category in range(category_count):
                        covariance += (
                            probabilities[category] / total * features[category, i] * features[category, j]
                        )
                    hessian[i, j] += weight * covariance
                    target[i] += weight * covariance * theta[j]
        # Gauss-Seidel sweeps from the previous solution solve (I + hessian) θ = target.
        solution = coefficients[period + 1]
        for i in range(feature_count):
            solution[i] = theta[i]
        for _ in range(_SWEEP_COUNT):
            for i in range(feature_count):
                residual = target[i] - solution[i]
                for j in range(feature_count):
                    residual -= hessian[i, j] * solution[j]
                solution[i] += residual / (1 + hessian[i, i])
