"""Methods whose weights depend only on the row being combined: the mean and its robust variants."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Floats
from forecomb.checks import check_number
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, Method, normalize_weights
from forecomb.engine.quantile_pooling import LevelwisePooling, QuantilePooling

# Added before rounding down, so that a product such as 0.29 · 100 gives 29 and not 28.
_FLOOR_TOLERANCE = 1e-9


@dataclass(frozen=True)
class RowwiseState:
    """The empty state of a method that does not depend on the history."""


class _RowwiseMethod(Method[RowwiseState]):
    learns = False

    def fit(self, history: Panel) -> RowwiseState:
        return RowwiseState()

    def update(self, state: RowwiseState, new_rows: Panel) -> RowwiseState:
        return state

    @property
    def quantile_pooling(self) -> QuantilePooling:
        return LevelwisePooling()


@dataclass(frozen=True, kw_only=True)
class Mean(_RowwiseMethod):
    """The arithmetic mean: w = 1 / K for the K forecasts in the row."""

    def apply(self, state: RowwiseState, rows: Panel) -> Blend:
        is_present = ~np.isnan(rows.forecasts)
        return Blend.of(rows, normalize_weights(is_present.astype(np.float64), is_present))


class _OrderStatisticMethod(_RowwiseMethod):
    """A weighted sum of the sorted finite forecasts of each row. Infinite forecasts are excluded."""

    needs_forecasts = True

    def compute_rank_weights(self, forecast_count: int) -> Floats:
        """Return the weights (forecast_count,) of the forecasts in ascending order."""
        raise NotImplementedError

    def apply(self, state: RowwiseState, rows: Panel) -> Blend:
        n_models = len(rows.models)
        is_finite = np.isfinite(rows.forecasts)
        forecast_counts = is_finite.sum(axis=0)
        # Column k holds the rank weights of a row with k finite forecasts.
        rank_weights = np.zeros((n_models, n_models + 1))
        for count in np.flatnonzero(np.bincount(forecast_counts)).tolist():
            if count:
                rank_weights[:count, count] = self.compute_rank_weights(count)
        model_order = np.argsort(np.where(is_finite, rows.forecasts, np.inf), axis=0, kind="stable")
        weights = np.empty(rows.forecasts.shape)
        np.put_along_axis(weights, model_order, rank_weights.take(forecast_counts, axis=1), axis=0)
        return Blend.of(rows, weights, left_out=np.isinf(rows.forecasts))


def _compute_interpolation_weights(forecast_count: int, fractional_rank: float) -> Floats:
    """Return the weights (forecast_count,) that interpolate sorted forecasts at `fractional_rank`."""
    return np.maximum(1 - np.abs(np.arange(forecast_count) - fractional_rank), 0.0)


@dataclass(frozen=True, kw_only=True)
class Median(_OrderStatisticMethod):
    """The median of the forecasts in the row."""

    def compute_rank_weights(self, forecast_count: int) -> Floats:
        return _compute_interpolation_weights(forecast_count, (forecast_count - 1) / 2)


@dataclass(frozen=True, kw_only=True)
class _TrimmingMethod(_OrderStatisticMethod):
    trim: float = 0.2
    """The fraction of the forecasts in each tail that is removed or clipped."""

    def __post_init__(self) -> None:
        check_number("trim", self.trim, 0, 0.5)


@dataclass(frozen=True, kw_only=True)
class TrimmedMean(_TrimmingMethod):
    """The mean of the K forecasts in the row, without the ⌊`trim` · K⌋ lowest and highest."""

    def compute_rank_weights(self, forecast_count: int) -> Floats:
        tail_count = min(int(self.trim * forecast_count + _FLOOR_TOLERANCE), (forecast_count - 1) // 2)
        weights = np.zeros(forecast_count)
        weights[tail_count : forecast_count - tail_count] = 1 / (forecast_count - 2 * tail_count)
        return weights


@dataclass(frozen=True, kw_only=True)
class WinsorizedMean(_TrimmingMethod):
    """The mean of the forecasts in the row, after clipping them to their `trim` and 1 − `trim` quantiles."""

    def compute_rank_weights(self, forecast_count: int) -> Floats:
        max_rank = forecast_count - 1
        clipped_ranks = np.clip(np.arange(forecast_count), self.trim * max_rank, (1 - self.trim) * max_rank)
        weights = [_compute_interpolation_weights(forecast_count, rank) for rank in clipped_ranks.tolist()]
        return np.stack(weights).mean(axis=0)
