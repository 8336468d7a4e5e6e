"""Methods that pool the models' quantiles with the weights of another method."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import ModelQuantiles, prepare_model_quantiles
from forecomb.distributions.pooling import pool_by_mean, pool_by_median, pool_by_mixture
from forecomb.engine.method import Blend, Method, normalize_weights
from forecomb.engine.quantile_pooling import QuantilePooling, WeightedMeanPooling
from forecomb.engine.wrapper import MethodWrapper
from forecomb.methods.quantiles.blends import attach_quantiles
from forecomb.methods.registry import make_method

_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class _QuantilePool(MethodWrapper):
    base: Any = "race"
    """The method that weights the models, such as "mean" for equal weights."""

    combines_quantiles = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "base", make_method(self.base))

    @property
    def inner(self) -> Method:
        return self.base

    @property
    def quantile_pooling(self) -> QuantilePooling:
        return WeightedMeanPooling()

    def replace_inner(self, inner: Method) -> Self:
        return replace(self, base=inner)

    def combine_points(self, rows: Panel, base_blend: Blend) -> Blend:
        return base_blend

    def pool_quantiles(self, models: ModelQuantiles, weights: Floats) -> Floats:
        """Return the quantiles (n_levels, n_rows) for `weights` (n_rows, n_models)."""
        raise NotImplementedError

    def combine_rows(self, state: Any, rows: Panel, arrivals: Panel | None) -> Blend:
        base_blend = super().combine_rows(state, rows, arrivals)
        blend = self.combine_points(rows, base_blend)
        if rows.quantiles is None:
            return blend
        models = prepare_model_quantiles(rows)
        weights = np.ascontiguousarray(normalize_weights(base_blend.weights.clip(0), models.is_present.T).T)
        return attach_quantiles(blend, rows, models, weights, self.pool_quantiles(models, weights))


class QuantileMean(_QuantilePool):
    """The weighted mean of the models' quantiles at each level."""

    def pool_quantiles(self, models: ModelQuantiles, weights: Floats) -> Floats:
        return pool_by_mean(models, weights)


@dataclass(frozen=True, kw_only=True)
class WeightedMedian(_QuantilePool):
    """The weighted median of the forecasts, with the weights of the `base` method."""

    base: Any = "inverse_mse"

    needs_forecasts = True

    def combine_points(self, rows: Panel, base_blend: Blend) -> Blend:
        base_weights = normalize_weights(base_blend.weights.clip(0), np.isfinite(rows.forecasts))
        return Blend.of(
            rows, _select_weighted_median(rows.forecasts, base_weights), left_out=base_blend.left_out
        )

    def pool_quantiles(self, models: ModelQuantiles, weights: Floats) -> Floats:
        return pool_by_median(models, weights)


@dataclass(frozen=True, kw_only=True)
class QuantileMedian(WeightedMedian):
    """The weighted median of the models' quantiles at each level."""

    base: Any = "race"


class LinearPool(_QuantilePool):
    """The weighted mixture of the models' distributions, which is wider where they disagree."""

    def pool_quantiles(self, models: ModelQuantiles, weights: Floats) -> Floats:
        return pool_by_mixture(models, weights)


def _select_weighted_median(forecasts: Floats, weights: Floats) -> Floats:
    """Return weights (n_models, n_rows) of 1 on each row's weighted median, or 0.5 on each side of a tie."""
    order = np.argsort(np.where(weights > 0, forecasts, np.inf), axis=0, kind="stable")
    cumulative_weights = np.take_along_axis(weights, order, axis=0).cumsum(axis=0)
    selection, rows = np.zeros(weights.shape), np.arange(weights.shape[1])
    for threshold in (0.5 - _TIE_TOLERANCE, 0.5 + _TIE_TOLERANCE):
        median_model = order[(cumulative_weights > threshold).argmax(axis=0), rows]
        selection[median_model, rows] += cumulative_weights[-1].round() / 2
    return selection
