"""Quantiles around a learner's point forecasts, from a small network trained on its errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from forecomb.arrays import Floats
from forecomb.backtest.learners.features import WindowFeatures
from forecomb.backtest.learners.network import Network
from forecomb.backtest.learners.numerics import Float32s, compute_nanmean

# See the package docstring for the origin of these settings.
_FITTED_LEVELS = np.array([0.005, 0.025, 0.1, 0.25, 0.75, 0.9, 0.975, 0.995], np.float32)
_NETWORK_WIDTH = 48
_NETWORK_DEPTH = 2
_BATCH_SIZE = 256
_EPOCH_COUNT = 8
_LEARNING_RATE = 4e-3
_NOISE_REFERENCE_COUNT = 8000  # The feature noise has range (this / n_windows) ** _NOISE_EXPONENT.
_NOISE_EXPONENT = 0.3
_BASIS_SCALE = 0.3  # The size of the basis functions over the steps.
_MAX_LOG_MULTIPLIER = 5.0  # The limit on the log of the factor by which the network scales a quantile.
_MIN_RELATIVE_WIDTH = 0.2  # A marginal quantile is at least this multiple of the normal quantile.


@dataclass(frozen=True)
class QuantileModel:
    """The marginal error quantiles at each step, and a network that rescales them for each window."""

    marginal_quantiles: Float32s
    """(n_fitted_levels, horizon), in multiples of `WindowFeatures.unit`."""
    network: Network

    def predict_offsets(self, inputs: WindowFeatures, forecasts: Float32s, levels: Sequence[float]) -> Floats:
        """Return quantile minus point forecast, as (n_levels, n_windows, horizon)."""
        fitted = self.scale_quantiles(self.network(inputs.features), compute_step_basis(forecasts))
        interpolation = _build_interpolation_matrix(levels)
        return np.einsum("lk,wkh->lwh", interpolation, np.sort(fitted, axis=1)) * inputs.unit

    def scale_quantiles(self, outputs: Float32s, basis: Float32s) -> Float32s:
        """Return `marginal_quantiles * exp(outputs @ basis)` as (n_windows, n_fitted_levels, horizon)."""
        log_multipliers = outputs.reshape(len(outputs), len(_FITTED_LEVELS), -1) @ basis
        log_multipliers = np.clip(log_multipliers, -_MAX_LOG_MULTIPLIER, _MAX_LOG_MULTIPLIER)
        return self.marginal_quantiles * np.exp(log_multipliers)


def compute_step_basis(forecasts: Float32s) -> Float32s:
    """Return the basis (n_windows, 4, horizon) of the log multiplier.

    Its functions are a constant, a decay, a slope and the centered forecast, as peaks may have larger errors.
    """
    steps = np.linspace(0, 1, forecasts.shape[1], dtype=np.float32)
    centered_forecasts = np.arcsinh(forecasts - forecasts.mean(axis=1, keepdims=True))
    functions = np.broadcast_arrays(np.float32(1), np.exp(-4 * steps), 1 - 2 * steps, centered_forecasts)
    return _BASIS_SCALE * np.stack(functions, axis=1)


def fit_quantile_model(
    features: Float32s, basis: Float32s, errors: Float32s, rng: np.random.Generator
) -> QuantileModel:
    """Fit the quantiles of `errors` (n_windows, horizon), which are NaN where there is no actual."""
    (window_count, feature_count), has_actual = features.shape, ~np.isnan(errors)
    output_count = len(_FITTED_LEVELS) * basis.shape[1]
    network = Network(feature_count, _NETWORK_WIDTH, _NETWORK_DEPTH, output_count, rng)
    model = QuantileModel(_estimate_marginal_quantiles(errors), network)
    # The pinball gradient is standardized per level, and signed so that too many exceedances widen a tail.
    level_weights = (np.sign(_FITTED_LEVELS - 0.5) / np.sqrt(_FITTED_LEVELS * (1 - _FITTED_LEVELS)))[:, None]
    # Feature noise regularizes the network, and a smaller training set needs more of it.
    noise_scale = (_NOISE_REFERENCE_COUNT / window_count) ** _NOISE_EXPONENT
    update_count = _EPOCH_COUNT * window_count // _BATCH_SIZE
    for update in range(update_count):
        rows = rng.integers(window_count, size=_BATCH_SIZE)
        noise = noise_scale * (rng.random((_BATCH_SIZE, feature_count), np.float32) - 0.5)
        outputs, activations = network.forward(features[rows] + noise)
        is_below = errors[rows, None] <= model.scale_quantiles(outputs, basis[rows])
        gradient = (is_below - _FITTED_LEVELS[:, None]) * level_weights * has_actual[rows, None]
        network.backward((gradient @ basis[rows].mT).reshape(_BATCH_SIZE, -1), activations)
        network.update_weights(_LEARNING_RATE, update / update_count)
    return model


def _estimate_marginal_quantiles(errors: Float32s) -> Float32s:
    """Return the quantiles of the standardized errors times each step's scale, (n_fitted_levels, horizon).

    After the last step that has errors, the scale grows as the square root of the step.
    """
    steps = np.arange(1, errors.shape[1] + 1)
    observed_indices = np.flatnonzero(~np.isnan(errors).all(axis=0))
    observed_steps = steps[observed_indices]
    scales = np.expm1(compute_nanmean(np.log1p(np.abs(errors[:, observed_indices].T)))) + 1e-4
    scales = np.interp(steps, observed_steps, scales) * np.sqrt(np.maximum(steps / observed_steps[-1], 1))
    empirical, normal = np.nanquantile(errors / scales, _FITTED_LEVELS), _compute_z_scores(_FITTED_LEVELS)
    # Keep each quantile away from zero and on its own side, because the network can only multiply it.
    return np.outer(normal * np.maximum(empirical / normal, _MIN_RELATIVE_WIDTH), scales).astype(np.float32)


def _build_interpolation_matrix(levels: Sequence[float]) -> Floats:
    """Return weights (n_levels, n_fitted_levels) that are linear in the z-score and give 0 at the median."""
    median_index, z_scores = len(_FITTED_LEVELS) // 2, _compute_z_scores(levels)
    knots = np.insert(_compute_z_scores(_FITTED_LEVELS), median_index, 0)
    weights = np.column_stack([np.interp(z_scores, knots, indicator) for indicator in np.eye(len(knots))])
    extrapolation_factors = np.maximum(np.abs(z_scores) / knots[-1], 1)
    return np.delete(weights, median_index, axis=1) * extrapolation_factors[:, None]


def _compute_z_scores(levels: Sequence[float] | Float32s) -> Floats:
    return np.array([NormalDist().inv_cdf(float(level)) for level in levels])
