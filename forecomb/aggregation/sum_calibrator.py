"""Quantiles of the sum over a window's first h steps, from the out-of-sample residuals of past sums.

The residual of a sum of h terms is divided by `h**exponent`, where the exponent is 0.5 for independent
errors, 1 for a constant bias and 1.5 for a random walk. Sums of similar lengths then share a `ResidualModel`.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from forecomb.aggregation.windows import Windows, select_complete_sums, sum_panel
from forecomb.arrays import Floats, Ints
from forecomb.calibration.features import ResidualFeatures, compute_residual_features
from forecomb.calibration.residual_calibrator import MIN_RESIDUAL_COUNT, OutOfSampleForecasts
from forecomb.calibration.residual_model import ResidualModel, fit_residual_model
from forecomb.calibration.scale_model import INFORMATIVE_COUNT, divide_or_zero
from forecomb.data.panel import Panel
from forecomb.engine.blends import take_blend_rows
from forecomb.engine.method import Blend
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import thin_times
from forecomb.scoring.scales import extract_actuals

# Chosen on simulated pools and on the orange juice and grocery pools.
# The exponent's prior has the weight of this many windows.
_PRIOR_EXPONENT = 1.0
_PRIOR_WINDOW_COUNT = 4.0
_EXPONENT_BOUNDS = (0.0, 1.5)
# A model's range of sum lengths is widened until it has this many residuals, from this many periods.
# One promotion would otherwise set the quantiles of the sums whose length it happened to fall in.
_MIN_MODEL_ROWS = 200
_MIN_MODEL_PERIODS = 16
# The sums of one window share their terms, so they count as at most this many independent residuals.
_MAX_WINDOW_WEIGHT = 2.0
# A series with zeros has a pseudo-count added to its scales: this fraction of a small positive actual, which
# is this quantile of them, times the fraction of all actuals that are 0.
_PSEUDO_COUNT_FRACTION = 0.5
_SMALL_ACTUAL_LEVEL = 0.1
# The horizon that sets the length of the features' rolling windows.
_FEATURE_HORIZON = 16
# A cost limit, as a density for `thin_times`.
_MODEL_DENSITY = 10


class _SumModel(NamedTuple):
    exponent: float
    pseudo_count: float
    residual_model: ResidualModel


@dataclass(frozen=True)
class SumCalibrator:
    """Past sums, each in the row of its last step. Arrays have the shape (n_rows,)."""

    sample: Panel
    windows: Windows
    features: ResidualFeatures
    residuals: Floats
    available_at: Ints
    """The time of the actual of each sum's last step."""
    first_step: int | None
    _models: dict[tuple[int, int], _SumModel] = field(default_factory=dict, init=False)

    def predict(
        self, history: Panel, rows: Panel, origins: Ints, sums: Blend, levels: tuple[float, ...]
    ) -> Floats:
        """Return the quantiles (n_levels, n_rows) around `sums`, the running sums of the blend of `rows`.

        They are NaN where fewer than `MIN_RESIDUAL_COUNT` sums of that length were known at the origin.
        """
        windows = Windows.from_panel(rows)
        term_count = windows.term_count
        features = _compute_features(select_complete_sums(history, self.first_step), rows, windows, sums)
        quantiles = np.full((len(levels), rows.n_rows), np.nan)
        times = np.unique(self.available_at)
        # A model is refitted at least whenever a longer sum has become usable.
        usable_at = self._find_usable_times()
        times = np.union1d(thin_times(times, _MODEL_DENSITY), [*usable_at, *times[-1:]])
        time_index = np.searchsorted(times, origins, "right") - 1
        is_usable = np.searchsorted(usable_at, origins, "right") >= term_count
        length_bins = _compute_length_bins(term_count)
        for index in np.unique(time_index[is_usable]):
            is_at_time = is_usable & (time_index == index)
            for length_bin in np.unique(length_bins[is_at_time]):
                indices = np.flatnonzero(is_at_time & (length_bins == length_bin))
                exponent, pseudo_count, model = self._get_model(int(times[index]), int(length_bin))
                offsets = model.predict(_add_pseudo_count(features.take(indices), pseudo_count), levels)
                quantiles[:, indices] = sums.values[indices] + offsets * term_count[indices] ** exponent
        return features.series.snap_to_zero(quantiles)

    def _find_usable_times(self) -> Ints:
        """Return, for the lengths 1, 2, ..., the time at which `MIN_RESIDUAL_COUNT` such sums were known."""
        is_known = np.isfinite(self.residuals)
        term_count, available_at = self.windows.term_count[is_known], self.available_at[is_known]
        order = np.lexsort((available_at, term_count))
        ranks = np.arange(len(order)) - np.searchsorted(term_count[order], term_count[order])
        return available_at[order[ranks == MIN_RESIDUAL_COUNT - 1]]

    def _get_model(self, time: int, length_bin: int) -> _SumModel:
        if (time, length_bin) not in self._models:
            self._models[time, length_bin] = self._fit_model(time, length_bin)
        return self._models[time, length_bin]

    def _fit_model(self, time: int, length_bin: int) -> _SumModel:
        known_rows = np.flatnonzero((self.available_at <= time) & np.isfinite(self.residuals))
        exponent = self._estimate_exponent(known_rows)
        rows = self._select_similar_lengths(known_rows, length_bin)
        pseudo_count = _estimate_pseudo_count(self.sample.y[known_rows])
        model = fit_residual_model(
            _add_pseudo_count(self.features.take(rows), pseudo_count),
            self.residuals[rows] / self.windows.term_count[rows] ** exponent,
            self.available_at[rows],
            season_length=None if self.sample.series is None else self.sample.series.seasons[0],
        )
        window_count = len(np.unique(self.windows.window_index[rows]))
        weights = model.weights * min(_MAX_WINDOW_WEIGHT * window_count / model.weights.sum(), 1.0)
        return _SumModel(exponent, pseudo_count, replace(model, weights=weights))

    def _select_similar_lengths(self, rows: Ints, length_bin: int) -> Ints:
        """Return the `rows` in `length_bin`, and in as many adjacent bins as a model needs."""
        distances = np.abs(_compute_length_bins(self.windows.term_count[rows]) - length_bin)
        # Single steps differ most in shape from sums, above all for intermittent demand.
        min_period_count = _MIN_MODEL_PERIODS if length_bin else 0
        for max_distance in range(distances.max()):
            selected = rows[distances <= max_distance]
            if (
                len(selected) >= _MIN_MODEL_ROWS
                and len(np.unique(self.available_at[selected])) >= min_period_count
            ):
                return selected
        return rows

    def _estimate_exponent(self, rows: Ints) -> float:
        """Regress the log of the mean magnitude of the residuals at `rows` on the log of their length."""
        term_count, series_index = self.windows.term_count[rows], self.sample.owner[rows]
        magnitudes = np.abs(self.residuals[rows])
        scales = np.bincount(series_index, magnitudes / term_count)[series_index]
        magnitudes = divide_or_zero(magnitudes * np.bincount(series_index)[series_index], scales)
        counts = np.bincount(term_count)
        mean_magnitudes = divide_or_zero(np.bincount(term_count, magnitudes), counts.astype(float))
        if len(lengths := np.flatnonzero(mean_magnitudes)) < 2:
            return _PRIOR_EXPONENT
        slope = np.polyfit(
            np.log(lengths), np.log(mean_magnitudes[lengths]), 1, w=np.sqrt(counts[lengths] / lengths)
        )[0]
        weight = counts[lengths[1]] / (counts[lengths[1]] + _PRIOR_WINDOW_COUNT)
        return float(np.clip(weight * slope + (1 - weight) * _PRIOR_EXPONENT, *_EXPONENT_BOUNDS))


def fit_sum_calibrator(forecasts: OutOfSampleForecasts, first_step: int | None) -> SumCalibrator:
    """Fit to the sums of `forecasts` that have every step from `first_step` on."""
    sample, blend = forecasts
    timeline = Timeline.from_history(sample)
    indices = np.flatnonzero(Windows.from_panel(sample).mask_complete_sums(sample.step, first_step))
    rows, blend = sample.take(indices), take_blend_rows(blend, indices)
    windows = Windows.from_panel(rows)
    sums = replace(blend, values=windows.compute_running_sums(blend.values))
    return SumCalibrator(
        rows,
        windows,
        _compute_features(rows, rows, windows, sums),
        windows.compute_running_sums(rows.y) - sums.values,
        timeline.get_availability_times(rows),
        first_step,
    )


def _estimate_pseudo_count(y: Floats) -> float:
    if not (y > 0).any():
        return 0.0
    return float(_PSEUDO_COUNT_FRACTION * np.quantile(y[y > 0], _SMALL_ACTUAL_LEVEL) * (y == 0).mean())


def _add_pseudo_count(features: ResidualFeatures, pseudo_count: float) -> ResidualFeatures:
    """Raise the scales of the series with zeros or without actuals.

    A few periods without demand give a scale near 0, although any sale in a later sum is a whole unit.
    """
    series, recent = features.series, features.recent
    has_zero = series.minimum == 0
    offsets = (has_zero | np.isinf(series.minimum)) * np.minimum(pseudo_count, series.positive_minimum)
    return features._replace(
        series=series._replace(
            difference_count=series.difference_count + INFORMATIVE_COUNT * (has_zero & (offsets > 0)),
            last_value=series.last_value + offsets,
            mean_magnitude=series.mean_magnitude + offsets,
            mean_difference=series.mean_difference + offsets,
            recent_difference=series.recent_difference + offsets,
            recent_second_difference=series.recent_second_difference + offsets,
        ),
        recent=recent._replace(
            mean_error=recent.mean_error + offsets, mean_magnitude=recent.mean_magnitude + offsets
        ),
        combined=features.combined + offsets,
        origin_magnitude=features.origin_magnitude + offsets,
    )


def _compute_length_bins(term_count: Ints) -> Ints:
    """Return the bin of each sum's length: 1, 2, 3 to 4, 5 to 8, and so on."""
    return np.ceil(np.log2(term_count)).astype(np.int64)


def _compute_features(history: Panel, rows: Panel, windows: Windows, sums: Blend) -> ResidualFeatures:
    """Return the features of the sums per term, which are on the scale of a single period."""
    past_means = _average_windows(history, Windows.from_panel(history))
    past_means = replace(past_means, series=history.series or extract_actuals(history))
    means = replace(sums, values=sums.values / windows.term_count)
    features = compute_residual_features(past_means, _average_windows(rows, windows), means, _FEATURE_HORIZON)
    # A mean over the whole window would depend on which of its later steps have actuals.
    return features._replace(origin_magnitude=np.nan_to_num(np.abs(means.values)) + features.model_dispersion)


def _average_windows(rows: Panel, windows: Windows) -> Panel:
    """Return `rows` with the running mean of each window as a one-step forecast."""
    sums, term_count = sum_panel(rows, windows), windows.term_count
    return replace(
        sums, y=sums.y / term_count, forecasts=sums.forecasts / term_count, step=np.ones_like(sums.step)
    )
