"""A local model on one series, from its earliest origin to its latest."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.backtest.adapters.preprocessing import InverseTransform, select_boxcox_lambda, transform_series
from forecomb.backtest.catalog import STATSFORECAST_MODULE
from forecomb.backtest.forecaster import Forecaster, Forecasts, validate_shape
from forecomb.backtest.loading import get_parameter_names
from forecomb.backtest.spec import Preprocessing
from forecomb.data.covariates import Covariates
from forecomb.data.series import Series

LOCAL_ADAPTER_REVISION = 1
"""Part of every loss store key. Increment it when a change here or in `preprocessing` alters forecasts."""

# Ratios of the current length to the length at the last fit. Stale parameters on a short series would make
# a model's backtest worse than its final forecast. See `experiments/backtest_speed.py compare`.
_REESTIMATION_GROWTH = 1.1  # Above this ratio, estimate the parameters of the same structure again.
_RESELECTION_GROWTH = 2.0  # Above this ratio, repeat the model selection.

_COLLINEARITY_TOLERANCE = 1e-8


class _CachedFit(NamedTuple):
    model: Any
    start_index: int
    """The index of the first fitted value. The model's initial states refer to that period."""
    fitted_length: int
    selection_length: int
    """The number of values on which the model's structure was selected."""
    boxcox_lambda: float | None


class RollingForecaster(Forecaster):
    """Forecasts growing prefixes of one series, and reuses earlier fits where `preprocessing` allows."""

    def __init__(
        self, model: Any, preprocessing: Preprocessing, season_lengths: tuple[int, ...], full_length: int
    ) -> None:
        """The final forecast, made from all `full_length` values, never reuses a fit."""
        self.model = copy.copy(model)
        self.preprocessing = preprocessing
        self.season_lengths = season_lengths
        self.full_length = full_length
        self.cached_fit: _CachedFit | None = None

    def predict(self, context: Series, horizon: int, levels: tuple[float, ...]) -> Forecasts:
        y, preprocessing = context.y, self.preprocessing
        start_index = max(0, len(y) - (preprocessing.max_history or len(y)))
        covariate_arguments = _build_covariate_arguments(self.model, context.covariates, start_index)
        must_refit = (
            len(y) == self.full_length
            or preprocessing.refit
            or bool(covariate_arguments)
            or not hasattr(self.model, "forward")
        )
        if not must_refit and self.cached_fit is not None:
            # If the cached structure cannot fit the new values, fall back to a full model selection.
            with suppress(Exception):
                forecasts = self._predict_from_cache(y, self.cached_fit, horizon, levels)
                if forecasts is not None and np.isfinite(forecasts.mean).all():
                    return forecasts
        self.cached_fit = None
        y = y[start_index:]
        boxcox_lambda = select_boxcox_lambda(y, preprocessing.transform, self.season_lengths[0])
        values, invert = transform_series(y, horizon, preprocessing, self.season_lengths, boxcox_lambda)
        # A structure selected on constant values is arbitrary, so it is not cached.
        if must_refit or values.min() == values.max():
            forecast = partial(self.model.forecast, y=values, **covariate_arguments)
            return _call_model(forecast, invert, horizon, levels)
        fitted_model = copy.copy(self.model).fit(y=values)
        self.cached_fit = _CachedFit(fitted_model, start_index, len(values), len(values), boxcox_lambda)
        return _call_model(fitted_model.predict, invert, horizon, levels)

    def _predict_from_cache(
        self, y: Floats, fit: _CachedFit, horizon: int, levels: tuple[float, ...]
    ) -> Forecasts | None:
        """Forecast with the cached structure and, if they are recent, parameters. None if both are stale."""
        y = y[fit.start_index :]
        became_nonpositive = y[: fit.fitted_length].min() > 0 >= y.min()
        if len(y) > _RESELECTION_GROWTH * fit.selection_length or became_nonpositive:
            return None
        values, invert = transform_series(
            y, horizon, self.preprocessing, self.season_lengths, fit.boxcox_lambda
        )
        # The parameters of CES become stale too quickly to reuse, and they are cheap to estimate.
        if len(y) <= _REESTIMATION_GROWTH * fit.fitted_length and type(self.model).__name__ != "AutoCES":
            return _call_model(partial(fit.model.forward, y=values), invert, horizon, levels)
        fitted_model = _copy_with_structure(self.model, fit.model).fit(y=values)
        self.cached_fit = fit._replace(model=fitted_model, fitted_length=len(values))
        return _call_model(fitted_model.predict, invert, horizon, levels)


def has_undeclared_regressors(model: Any) -> bool:
    """Return whether a statsforecast model uses `X` although its `uses_exog` is False."""
    base_names = {base.__name__ for base in type(model).__mro__ if base.__module__ == STATSFORECAST_MODULE}
    if "MSTL" in base_names:
        return _uses_regressors(model.trend_forecaster)
    return "AutoMFLES" in base_names


def _uses_regressors(model: Any) -> bool:
    # Every statsforecast model has the parameter `X`, including those that ignore it.
    return getattr(model, "uses_exog", True) or has_undeclared_regressors(model)


def get_covariate_parameters(model: Any) -> frozenset[str]:
    """Return the parameters of `model.forecast` through which the model uses covariates."""
    candidates = {"covariates", "X", "X_future"} if _uses_regressors(model) else {"covariates"}
    return get_parameter_names(model.forecast) & candidates


def _build_covariate_arguments(model: Any, covariates: Covariates | None, start_index: int) -> dict[str, Any]:
    """Return the keyword arguments that pass the covariates from `start_index` on to `model.forecast`."""
    if covariates is None:
        return {}
    covariates = replace(covariates, known=covariates.known[start_index:], past=covariates.past[start_index:])
    regressors, history_length = covariates.build_design_matrix(), len(covariates.known)
    if type(model).__module__ == STATSFORECAST_MODULE:
        regressors = regressors[:, _find_independent_columns(regressors[:history_length])]
    arguments: dict[str, Any] = {"covariates": covariates}
    if regressors.size:
        arguments |= {"X": regressors[:history_length], "X_future": regressors[history_length:]}
    return {name: arguments[name] for name in get_covariate_parameters(model) & arguments.keys()}


def _find_independent_columns(matrix: Floats) -> Ints:
    """Return the columns that are linearly independent of a constant and the columns before them.

    ARIMA fails on collinear regressors.
    """
    residual_norms = np.abs(np.diag(np.linalg.qr(matrix - matrix.mean(axis=0), "r")))
    column_norms = np.linalg.norm(matrix, axis=0)[: len(residual_norms)]
    return np.flatnonzero(residual_norms > _COLLINEARITY_TOLERANCE * column_norms)


def _call_model(
    forecast: Callable[..., Any], invert: InverseTransform, horizon: int, levels: tuple[float, ...]
) -> Forecasts:
    """Call `forecast`, and read quantiles from statsforecast's interval keys, such as "lo-80" for 0.1."""
    coverages = [round(abs(200 * level - 100), 8) for level in levels]
    coverages = [int(coverage) if coverage.is_integer() else coverage for coverage in coverages]
    result = None
    if any(coverages):
        # Many models accept `level` but raise unless they were configured for conformal intervals.
        with suppress(Exception):
            result = forecast(h=horizon, level=sorted(set(coverages) - {0}))
    if result is None:
        result = forecast(h=horizon)
    if not isinstance(result, dict) or "mean" not in result:
        raise TypeError(f'a forecast must be a dict with the key "mean", not a {type(result).__name__}')
    mean = invert(validate_shape(result["mean"], (horizon,)))[None]
    keys = [
        f"{'lo' if level < 0.5 else 'hi'}-{coverage}" if coverage else "mean"
        for level, coverage in zip(levels, coverages, strict=True)
    ]
    if not any(key != "mean" and key in result for key in keys):
        return Forecasts(mean)
    quantiles = [validate_shape(result.get(key, np.full(horizon, np.nan)), (horizon,)) for key in keys]
    return Forecasts(mean, invert(np.array(quantiles))[:, None])


def _copy_with_structure(model: Any, fitted_model: Any) -> Any:
    """Return a copy of `model` that skips model selection and uses the structure of `fitted_model`."""
    model = copy.copy(model)
    if type(model).__module__ != STATSFORECAST_MODULE:
        return model
    from statsforecast import models

    match model:
        case models.AutoETS():
            components = fitted_model.model_["components"]
            model.model, model.damped = components[:3], components[3] == "D"
        case models.AutoCES():
            model.model = fitted_model.model_["seasontype"]
        case models.AutoTheta():
            model.model = fitted_model.model_["modeltype"]
        case models.AutoARIMA():
            p, q, seasonal_p, seasonal_q, season_length, d, seasonal_d = map(int, fitted_model.model_["arma"])
            return models.ARIMA(
                order=(p, d, q),
                season_length=season_length,
                seasonal_order=(seasonal_p, seasonal_d, seasonal_q),
                include_constant=bool({"intercept", "drift"} & fitted_model.model_["coef"].keys()),
                method=model.method or "CSS-ML",
                distribution=model.distribution,
            )
    return model
