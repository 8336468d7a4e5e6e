"""The base class of the learners: from series to windows, and from normalized predictions to forecasts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats
from forecomb.backtest.forecaster import Forecasts
from forecomb.backtest.learners.covariates import (
    CovariateModel,
    CovariateWindowExtractor,
    fit_covariate_model,
)
from forecomb.backtest.learners.features import compute_features
from forecomb.backtest.learners.quantiles import QuantileModel, compute_step_basis, fit_quantile_model
from forecomb.backtest.learners.windows import WindowConfig, WindowExtractor, Windows, select_season_lengths
from forecomb.checks import check_flag, check_number
from forecomb.data.series import Series

type WindowPredictor = Callable[[Windows], NDArray]
"""Maps windows to normalized forecasts (n_windows, horizon)."""
type _SeriesPredictor = Callable[[Series], Floats]
"""Maps series to the point forecasts followed by the quantiles, as (1 + n_levels, n_series, horizon)."""

# See the package docstring for the origin of these settings.
_MAX_QUANTILE_PAST_VALUES = 3_000_000  # Limits n_windows * lookback in the quantile model's training set.
_MAX_QUANTILE_FUTURE_VALUES = 240_000  # Limits n_windows * horizon in the same set.
_LOWER_BOUND_DIVISOR = 10  # Forecasts of a nonnegative series are at least its minimum divided by this.


@dataclass(frozen=True, kw_only=True)
class Learner(ABC):
    """A global model that learns from all series of a panel and from their covariates."""

    logs: bool = False
    """Whether to take the logarithm of each strictly positive series."""

    def __post_init__(self) -> None:
        check_flag("logs", self.logs)

    @abstractmethod
    def compute_lookback(self, horizon: int, season_lengths: tuple[int, ...], max_length: int) -> int:
        """Return the number of past values per window. `max_length` is the length of the longest series."""

    @abstractmethod
    def fit(self, extractor: WindowExtractor, rng: np.random.Generator) -> WindowPredictor | None:
        """Fit the point forecast model. Return None if there is too little training data."""

    def train(
        self, series: Series, horizon: int, seed: int, levels: Sequence[float] = ()
    ) -> Callable[[Series], Floats | Forecasts]:
        """Train the model to forecast `horizon` periods.

        Parameters
        ----------
        series : Series
            The training data, with any covariates.
        horizon : int
            The number of periods to forecast.
        seed : int
            The random seed. The same seed gives the same forecasts.
        levels : sequence of float
            The probabilities of the quantiles to forecast. They do not change the point forecasts.

        Returns
        -------
        callable
            Maps series to forecasts (n_series, horizon). With `levels`, it returns `Forecasts`, with the
            point forecasts as `mean`, and `quantiles` of shape (n_levels, n_series, horizon).

        Examples
        --------
        >>> from forecomb.backtest.learners.autoregression import ShrunkAR
        >>> from forecomb.tables.datasets import load_group
        >>> series = load_group("m3", "Other", "data").train
        >>> ShrunkAR().train(series, 8, seed=0, levels=[0.1, 0.9])(series).quantiles.shape
        (2, 174, 8)
        """
        for level in levels:
            check_number("A quantile's level", level, 1e-9, 1 - 1e-9)
        season_lengths = select_season_lengths(series)
        lookback = self.compute_lookback(horizon, season_lengths, int(series.lengths.max(initial=0)))
        config = WindowConfig(horizon, lookback, season_lengths, self.logs)
        predict = self._train_by_lag(series, config, seed, levels)

        def forecast(series: Series) -> Floats | Forecasts:
            values = _clip_to_lower_bounds(predict(series), series)
            return Forecasts(values[0], values[1:]) if len(levels) else values[0]

        return forecast

    def _train_by_lag(
        self, series: Series, config: WindowConfig, seed: int, levels: Sequence[float], min_lag: int = 1
    ) -> _SeriesPredictor:
        """Train with the past-only covariates that lead the series by at least `min_lag` periods.

        A covariate with lag k is observed only for steps 1 to k. Later steps come from a model without it,
        plus the difference between both models at step k, which decays with the covariate's autocorrelation.
        """
        model = fit_covariate_model(series, config, min_lag)
        predict = self._train_with_covariates(series, config, model, seed, levels)
        if model is None or (lag := int(model.lags.min(initial=config.horizon))) == config.horizon:
            return predict
        predict_later_steps = self._train_by_lag(series, config, seed, levels, lag + 1)
        decay = model.autocorrelations[model.lags == lag].min() ** np.arange(1, config.horizon - lag + 1)

        def predict_all_steps(series: Series) -> Floats:
            values, later_values = predict(series), predict_later_steps(series)
            difference = (values - later_values)[0, :, lag - 1, None]
            values[:, :, lag:] = later_values[:, :, lag:] + difference * decay
            return values

        return predict_all_steps

    def _train_with_covariates(
        self,
        series: Series,
        config: WindowConfig,
        covariate_model: CovariateModel | None,
        seed: int,
        levels: Sequence[float],
    ) -> _SeriesPredictor:
        def create_extractor(series: Series) -> WindowExtractor:
            if covariate_model is None:
                return WindowExtractor(series, config)
            return CovariateWindowExtractor(series, config, covariate_model)

        extractor, rng = create_extractor(series), np.random.default_rng(seed)
        predictor = self.fit(extractor, rng)
        if predictor is None:
            return lambda series: np.full((1 + len(levels), len(series), config.horizon), np.nan)
        quantile_model = _fit_error_quantiles(predictor, extractor, rng) if len(levels) else None
        return lambda series: _predict_series(create_extractor(series), predictor, quantile_model, levels)


def _fit_error_quantiles(
    predictor: WindowPredictor, extractor: WindowExtractor, rng: np.random.Generator
) -> QuantileModel | None:
    """Fit a quantile model to the in-sample errors of `predictor`. Return None if there are none."""
    config = extractor.config
    max_count = min(
        _MAX_QUANTILE_PAST_VALUES // config.lookback, _MAX_QUANTILE_FUTURE_VALUES // config.horizon
    )
    indices, lengths, _ = extractor.sample_origins(max(max_count, 1), rng)
    batches = []
    for _, windows in extractor.iterate_batches(indices, lengths):
        inputs, forecasts = compute_features(windows, config), predictor(windows).astype(np.float32)
        errors = (windows.future - forecasts) / inputs.unit
        basis = compute_step_basis((forecasts + windows.future_effects) / inputs.unit)
        # A constant window has a scale of 0, so its errors cannot be normalized.
        is_usable = (windows.scale > 0) & ~np.isnan(errors).all(axis=1)
        batches.append((inputs.features[is_usable], basis[is_usable], errors[is_usable]))
    if not any(len(errors) for *_, errors in batches):
        return None
    features, basis, errors = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    return fit_quantile_model(features, basis, errors, rng)


def _predict_series(
    extractor: WindowExtractor,
    predictor: WindowPredictor,
    quantile_model: QuantileModel | None,
    levels: Sequence[float],
) -> Floats:
    """Return the point forecasts followed by the quantiles, as (1 + n_levels, n_series, horizon)."""
    series = extractor.series
    values = np.full((1 + len(levels), len(series), extractor.config.horizon), np.nan)
    for indices, windows in extractor.iterate_batches(*extractor.get_final_origins()):
        forecasts = predictor(windows)
        values[0, indices] = windows.denormalize(forecasts)
        if quantile_model:
            inputs = compute_features(windows, extractor.config)
            scaled_forecasts = ((forecasts + windows.future_effects) / inputs.unit).astype(np.float32)
            offsets = quantile_model.predict_offsets(inputs, scaled_forecasts, levels)
            values[1:, indices] = windows.denormalize(forecasts + offsets)
    return values


def _clip_to_lower_bounds(values: Floats, series: Series) -> Floats:
    """Clip `values` (..., n_series, horizon) of the series that have never been negative, in place."""
    nonempty_indices = np.flatnonzero(series.lengths)
    minima = np.minimum.reduceat(series.y, series.offsets[nonempty_indices])
    lower_bounds = np.where(minima >= 0, minima / _LOWER_BOUND_DIVISOR, -np.inf)
    values[:, nonempty_indices] = np.maximum(values[:, nonempty_indices], lower_bounds[:, None])
    return values
