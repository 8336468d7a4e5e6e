"""The losses that the context model's trees minimize."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.context.features import RowDescriptions

# Tuned constants, chosen on `orange_juice`, the power prices and simulated pools.
# In units of the mean absolute residual, absolute error is smoothed to sqrt(residual² + this²),
_SMOOTHING = 0.2
# and squared error turns linear beyond this.
_MAX_RESIDUAL = 20.0
# The prior gives this fraction of the weight to all usable models, so that any of them can gain weight.
_PRIOR_SMOOTHING = 0.05
_MAX_LOG_FACTOR = 8.0
MAX_LOG_WIDTH_FACTOR = 2.0


@dataclass(frozen=True)
class ResidualLoss:
    """A smooth loss of the residuals, actual minus forecast. Arrays have the shape (n_rows,)."""

    residuals: Floats
    """In units of each row's scale."""
    unit: float
    """Their typical magnitude."""
    is_squared: Bools
    row_weights: Floats

    def take(self, rows: Ints) -> ResidualLoss:
        return ResidualLoss(self.residuals[rows], self.unit, self.is_squared[rows], self.row_weights[rows])

    def subtract(self, changes: Floats) -> Self:
        return replace(self, residuals=self.residuals - changes)

    def evaluate(self, changes: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the loss after adding `changes` to the forecasts, its gradient, and a bound on its Hessian.

        The derivatives are with respect to `changes / unit`.
        """
        errors = (changes - self.residuals) / self.unit
        losses = np.sqrt(errors * errors + _SMOOTHING**2)
        hessian = 1 / losses
        if self.is_squared.any():
            magnitudes = np.abs(errors)
            clipped = np.minimum(magnitudes, _MAX_RESIDUAL)
            losses = np.where(self.is_squared, clipped * (magnitudes - clipped / 2) / 2, losses)
            hessian = np.where(self.is_squared, 0.5 / np.maximum(magnitudes / _MAX_RESIDUAL, 1), hessian)
        hessian *= self.row_weights
        return losses * self.row_weights, errors * hessian, hessian


@dataclass(frozen=True)
class CorrectionObjective:
    """The scores are added to the forecasts, in multiples of `loss.unit`."""

    loss: ResidualLoss

    @property
    def example_rows(self) -> Ints:
        return np.arange(len(self.loss.residuals))

    def evaluate(self, scores: Floats) -> tuple[Floats, Floats, Floats]:
        return self.loss.evaluate(scores * self.loss.unit)


class UsableForecasts(NamedTuple):
    """The usable forecasts of some rows, as arrays of shape (n_forecasts,) in the order of the rows."""

    row: Ints
    model: Ints
    prior_weights: Floats
    deviations: Floats
    row_count: int

    @classmethod
    def from_rows(cls, rows: RowDescriptions) -> Self:
        # The smoothing falls with a forecast's deviation, so that a wild one cannot move the combination.
        smoothing = rows.is_usable / (1 + rows.deviations**2) / np.maximum(rows.is_usable.sum(axis=0), 1)
        prior_weights = rows.weights + _PRIOR_SMOOTHING * smoothing
        row, model = np.nonzero(rows.is_usable.T)
        return cls(row, model, prior_weights[model, row], rows.deviations[model, row], len(rows.step))

    def compute_weights(self, log_factors: Floats) -> Floats:
        """Return weights ∝ prior_weights · exp(log_factors) that sum to 1 in each row."""
        weights = self.prior_weights * np.exp(log_factors.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))
        return weights / self.sum_by_row(weights)[self.row]

    def sum_by_row(self, values: Floats) -> Floats:
        return np.bincount(self.row, values, self.row_count)


@dataclass(frozen=True)
class WeightObjective:
    """The scores are log factors on the weights.

    With change = Σ w · deviation, ∂change / ∂score_i = w_i · (deviation_i − change). The magnitude of that
    replaces the Hessian, which gives all leaves steps of similar size.
    """

    loss: ResidualLoss
    forecasts: UsableForecasts

    @property
    def example_rows(self) -> Ints:
        return self.forecasts.row

    @cached_property
    def _jitter(self) -> Floats:
        # Each row's gradients sum to 0, so a feature of the row has no gain at the root, and LightGBM would
        # drop it from the whole tree. A slight jitter keeps it as a candidate.
        return np.random.default_rng(0).uniform(0.99, 1.01, len(self.forecasts.row))

    def evaluate(self, scores: Floats) -> tuple[Floats, Floats, Floats]:
        forecasts = self.forecasts
        weights = forecasts.compute_weights(scores)
        changes = forecasts.sum_by_row(weights * forecasts.deviations)
        losses, gradient, _ = self.loss.evaluate(changes)
        sensitivity = weights * (forecasts.deviations - changes[forecasts.row]) / self.loss.unit
        sensitivity *= self._jitter
        return (
            losses,
            gradient[forecasts.row] * sensitivity,
            np.abs(sensitivity) * self.loss.row_weights[forecasts.row] + 1e-6,
        )


@dataclass(frozen=True)
class WidthObjective:
    """The scores are the log mean of `magnitudes` (n_rows,), fitted by the exponential likelihood."""

    magnitudes: Floats

    @property
    def example_rows(self) -> Ints:
        return np.arange(len(self.magnitudes))

    def evaluate(self, scores: Floats) -> tuple[Floats, Floats, Floats]:
        scores = scores.clip(-MAX_LOG_WIDTH_FACTOR, MAX_LOG_WIDTH_FACTOR)
        ratios = self.magnitudes * np.exp(-scores)
        return scores + ratios, 1 - ratios, (1 + ratios) / 2
