"""Box-Cox transforms and seasonal adjustment around a local model."""

from collections.abc import Callable

import numpy as np

from forecomb.arrays import Floats
from forecomb.backtest.baselines import decompose_series
from forecomb.backtest.spec import Preprocessing
from forecomb.scoring.naive2 import compute_seasonal_indices

type InverseTransform = Callable[[Floats], Floats]
"""Maps forecasts (..., horizon) of a transformed series to the original scale."""

# As in R's `stl`, the smoothers are evaluated this many times per window and interpolated in between.
_STL_EVALUATIONS_PER_WINDOW = 10


def select_boxcox_lambda(y: Floats, transform: str | None, season_length: int) -> float | None:
    """Return the Box-Cox λ for `transform`: 0 for the logarithm, and None for no transform."""
    if transform is None or y.min() <= 0:
        return None
    if transform == "log":
        return 0.0
    from coreforecast.scalers import boxcox_lambda

    # Guerrero's method compares the variance of at least two segments of the series.
    segment_length = max(2, season_length) if len(y) >= 2 * season_length else 2
    estimate = boxcox_lambda(y, method="guerrero", season_length=segment_length, lower=0, upper=1)
    return float(estimate) if np.isfinite(estimate) else None


def transform_series(
    y: Floats,
    horizon: int,
    preprocessing: Preprocessing,
    season_lengths: tuple[int, ...],
    boxcox_lambda: float | None,
) -> tuple[Floats, InverseTransform]:
    """Return a transformed and seasonally adjusted copy of `y`, and the inverse for its forecasts."""
    length, y = len(y), y.copy()
    seasonal_factors, seasonal_terms, shift = np.ones(horizon), np.zeros(horizon), 0.0
    # Multiplicative adjustments precede the Box-Cox transform, and STL's additive adjustment follows it.
    if preprocessing.deseasonalize is True:
        for season_length in season_lengths:
            seasonal_indices = compute_seasonal_indices(y, season_length)[
                np.arange(length + horizon) % season_length
            ]
            y /= seasonal_indices[:length]
            seasonal_factors *= seasonal_indices[length:]
    elif preprocessing.deseasonalize == "profile":
        decomposition = decompose_series(y, season_lengths, horizon)
        y, shift = decomposition.adjusted, decomposition.shift
        seasonal_factors = decomposition.factors[length:]
    if boxcox_lambda is not None:
        y = np.log(y) if boxcox_lambda == 0 else np.expm1(boxcox_lambda * np.log(y)) / boxcox_lambda
    if preprocessing.deseasonalize == "stl":
        y, seasonal_terms = _remove_stl_seasonality(y, horizon, season_lengths)

    def invert(forecast: Floats) -> Floats:
        forecast = forecast + seasonal_terms
        if boxcox_lambda == 0:
            forecast = np.exp(forecast)
        elif boxcox_lambda is not None:
            forecast = np.exp(np.log1p(np.maximum(boxcox_lambda * forecast, -1)) / boxcox_lambda)
        return forecast * seasonal_factors - shift

    return y, invert


def _remove_stl_seasonality(
    y: Floats, horizon: int, season_lengths: tuple[int, ...]
) -> tuple[Floats, Floats]:
    """Subtract each season shorter than `len(y) / 2`. Also return its seasonal naive forecast (horizon,)."""
    from statsforecast.mstl import mstl

    usable_lengths = [length for length in season_lengths if 1 < length < len(y) / 2]
    future_terms = np.zeros(horizon)
    if not usable_lengths:
        return y, future_terms
    jump = -(-usable_lengths[0] // _STL_EVALUATIONS_PER_WINDOW)
    components = mstl(y, usable_lengths, stl_kwargs={"trend_jump": jump, "low_pass_jump": jump})
    for length in usable_lengths:
        seasonal = components["seasonal" if len(usable_lengths) == 1 else f"seasonal{length}"].to_numpy()
        y = y - seasonal
        future_terms += np.resize(seasonal[-length:], horizon)
    return y, future_terms
