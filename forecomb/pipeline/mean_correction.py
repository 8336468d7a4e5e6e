"""The stage that makes point forecasts estimate the mean, so that they add up to the total of the actuals.

Methods limit the influence of spikes, which leaves their forecasts of skewed series below the mean. With the
method's out-of-sample forecasts f, discounted by round, the stage adds `factor * abs(f)`, where

    ratio  = sum(y - f) / sum(abs(f))
    factor = ratio * max(1 - _MIN_SQUARED_Z * variance(ratio) / ratio ** 2, 0)

The factor is then moved toward 0 by `_VOLUME_TOLERANCE`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.calibration.residual_calibrator import CalibrationTarget, OutOfSampleForecasts
from forecomb.calibration.rounds import Rounds, split_into_rounds
from forecomb.calibration.series_statistics import RowsByCutoff
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend
from forecomb.jit import kernel
from forecomb.methods.order_statistics import compute_row_medians

# Chosen on the point pools of the accuracy benchmark, including orange_juice and groceries.
# The factor is 0 below this squared z-score of the ratio. One outlying round alone gives about 1.
_MIN_SQUARED_Z = 1.25
# A total within this fraction of the actuals' is left as it is. Correcting less than that only adds noise.
_VOLUME_TOLERANCE = 0.01
# A series' factor is at most this fraction of its relative absolute error, or else its own relative bias.
_MAX_ERROR_FRACTION = 0.5
# A residual is clipped to this multiple of the larger of its forecast and its series' level.
_MAX_RESIDUAL_RATIO = 50.0


class _SeriesErrors(NamedTuple):
    """Means (n_rows,) over each row's series up to its cutoff, for the models' median m. 0 without rows."""

    level: Floats
    """The mean of (|y| + |m|) / 2."""
    absolute_error: Floats
    signed_error: Floats
    """The mean of y - m."""


class _PastRows(NamedTuple):
    offsets: Ints
    ds: Ints
    y: Floats
    medians: Floats


@dataclass(frozen=True)
class MeanCorrection:
    rounds: Rounds
    factors: Floats
    """The running table (n_rounds + 1,)."""

    def predict(self, history: Panel, target: CalibrationTarget, blend: Blend) -> Blend:
        """Return `blend` with its values and its correction shifted by the factor at each row's origin."""
        factors = self.factors[self.rounds.count_completed(target.origins)]
        if not factors.any():
            return blend
        # The factor is shared, so it is limited in a series whose forecasts are more accurate than it is.
        errors = _compute_series_errors(history, target.rows)
        limits = np.maximum(
            _MAX_ERROR_FRACTION * errors.absolute_error, np.sign(factors) * errors.signed_error
        )
        limits /= np.where(errors.level > 0, errors.level, np.inf)
        change = factors.clip(-limits, limits) * np.where(np.isfinite(blend.values), np.abs(blend.values), 0)
        correction = change if blend.correction is None else blend.correction + change
        return replace(blend, values=blend.values + change, correction=correction)


def fit_mean_correction(forecasts: OutOfSampleForecasts) -> MeanCorrection:
    """Fit the running table of factors. The variance of the ratio treats each round as one observation."""
    sample, values = forecasts.rows, forecasts.blend.values
    is_finite = np.isfinite(values)
    volumes = np.where(is_finite, np.abs(values), 0)
    limits = _MAX_RESIDUAL_RATIO * np.maximum(volumes, _compute_series_errors(sample, sample).level)
    residuals = np.where(is_finite, sample.y - values, 0).clip(-limits, limits)

    rounds = split_into_rounds(sample)
    round_sums = rounds.sum_by_round(np.column_stack([residuals, volumes]))
    residual_sum, volume_sum = rounds.accumulate(round_sums).T
    products = rounds.accumulate(round_sums[:, :, None] * round_sums[:, None, :], decay_power=2)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = residual_sum / volume_sum
        squared_deviations = (
            products[:, 0, 0] - 2 * ratios * products[:, 0, 1] + ratios**2 * products[:, 1, 1]
        )
        # The denominator includes Bessel's correction, and is 0 with one round.
        denominators = volume_sum**2 - products[:, 1, 1]
        variances = np.where(denominators > 0, squared_deviations.clip(0) / denominators, np.inf)
        factors = ratios * (1 - _MIN_SQUARED_Z * variances / ratios**2).clip(0)
    factors -= factors.clip(-_VOLUME_TOLERANCE, _VOLUME_TOLERANCE)
    # A factor of at most 1 in magnitude keeps the sign of every forecast.
    return MeanCorrection(rounds, np.nan_to_num(factors).clip(-1, 1))


def _compute_series_errors(history: Panel, rows: Panel) -> _SeriesErrors:
    medians = compute_row_medians(history.forecasts, 0, history.n_rows)
    errors = _SeriesErrors(*np.zeros((len(_SeriesErrors._fields), rows.n_rows)))
    past_rows = _PastRows(history.offsets, history.ds, history.y, medians)
    _fill_series_errors(past_rows, RowsByCutoff.from_panel(rows), errors)
    return errors


@kernel
def _fill_series_errors(past_rows: _PastRows, rows: RowsByCutoff, output: _SeriesErrors) -> None:
    offsets, ds, y, medians = past_rows
    for series in range(len(rows.offsets) - 1):
        index, row_count = offsets[series], 0
        level_sum = absolute_sum = signed_sum = 0.0
        for row in rows.order[rows.offsets[series] : rows.offsets[series + 1]]:
            while index < offsets[series + 1] and ds[index] <= rows.cutoff[row]:
                if np.isfinite(medians[index]):
                    level_sum += (abs(y[index]) + abs(medians[index])) / 2
                    absolute_sum += abs(y[index] - medians[index])
                    signed_sum += y[index] - medians[index]
                    row_count += 1
                index += 1
            if row_count:
                output.level[row] = level_sum / row_count
                output.absolute_error[row] = absolute_sum / row_count
                output.signed_error[row] = signed_sum / row_count
