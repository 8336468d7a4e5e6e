"""Selects the adapter for a third-party model. An adapter is imported only when it is needed."""

import copy
from typing import Any


def adapt_model(model: Any) -> Any:
    """Wrap an `MLForecast` or a scikit-learn regressor as a global model. Return other models unchanged."""
    if _is_mlforecast(model):
        from forecomb.backtest.adapters.mlforecast import MLForecaster

        return MLForecaster(model)
    if _is_sklearn_regressor(model):
        from forecomb.backtest.adapters.regressor import Regressor

        return Regressor(estimator=model)
    return model


def expand_entry(entry: Any) -> list[Any]:
    """Split the pool entry of an `MLForecast` into one entry per estimator. Return `[entry]` for others."""
    options = entry if isinstance(entry, dict) else {"model": entry}
    model: Any = options.get("model")
    if not _is_mlforecast(model):
        return [entry]
    entries = []
    for name, estimator in model.models.items():
        single_estimator_model = copy.copy(model)
        single_estimator_model.models = {name: estimator}
        if "name" in options:
            name = options["name"] if len(model.models) == 1 else f"{options['name']}-{name}"
        entries.append({**options, "name": name, "model": single_estimator_model})
    return entries


def _is_mlforecast(model: Any) -> bool:
    return any(base.__module__ == "mlforecast.forecast" for base in type(model).__mro__)


def _is_sklearn_regressor(model: Any) -> bool:
    if hasattr(model, "forecast") or hasattr(model, "train") or not hasattr(model, "get_params"):
        return False
    if hasattr(model, "predict"):
        return True
    # A meta-estimator such as StackingRegressor may expose `predict` only after it is fitted.
    get_tags = getattr(model, "__sklearn_tags__", None)
    return get_tags is not None and get_tags().estimator_type == "regressor"
