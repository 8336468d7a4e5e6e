"""The built-in forecasters, and the cost estimates that determine shard sizes and the progress bar."""

from typing import Any

from forecomb.arrays import Floats, Ints

STATSFORECAST_MODULE = "statsforecast.models"

_STATSFORECAST_NAMES = (
    *("AutoETS", "AutoTheta", "DynamicOptimizedTheta", "AutoARIMA", "RandomWalkWithDrift", "WindowAverage"),
    *("HistoricAverage", "Naive", "SeasonalNaive", "CrostonSBA", "ADIDA", "IMAPA"),
)
BUILT_IN_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (f"{STATSFORECAST_MODULE}:{name}", {}) for name in _STATSFORECAST_NAMES},
    "DampedETS": (f"{STATSFORECAST_MODULE}:AutoETS", {"model": "ZAZ", "damped": True}),
    "SES": (f"{STATSFORECAST_MODULE}:SimpleExponentialSmoothingOptimized", {}),
    # CES simulates its intervals, which takes 20 times as long as the fit.
    "CES": (f"{STATSFORECAST_MODULE}:AutoCES", {"quantiles": False}),
    "MSTL": (f"{STATSFORECAST_MODULE}:AutoETS", {"model": "ZZN", "deseasonalize": "stl", "cycles": "all"}),
    "Naive2": ("forecomb.backtest.baselines:Naive2", {}),
    "SeasonalProfile": ("forecomb.backtest.baselines:SeasonalProfile", {"cycles": "all"}),
    "Croston": (f"{STATSFORECAST_MODULE}:CrostonOptimized", {}),
    "TSB": (f"{STATSFORECAST_MODULE}:TSB", {"alpha_d": 0.1, "alpha_p": 0.1}),
}
"""The import path and the options of each built-in local model, by name."""
OPTIONAL_MODELS = {"Chronos": "forecomb.backtest.adapters.chronos:Chronos"}
"""The import path of each model that requires an optional dependency."""

# Approximate milliseconds per fit to 100 values, as (nonseasonal, seasonal). Shard boundaries, and so the
# file names in the loss store, depend on these. `experiments/backtest_speed.py models` measures the models.
_FIT_MILLISECONDS = {
    "AutoETS": (4, 30),
    "AutoCES": (0.5, 2.5),
    "AutoTheta": (4, 6),
    "DynamicOptimizedTheta": (1.5, 2),
    "AutoARIMA": (100, 250),
    "Chronos": (20, 20),
    "SeasonalProfile": (0.4, 0.5),
    "STL": (5, 5),
    "AutoTBATS": (300, 1000),
    "AutoMFLES": (300, 1000),
    **dict.fromkeys(["SimpleExponentialSmoothingOptimized", "CrostonOptimized", "CrostonSBA"], (0.1, 0.1)),
    **dict.fromkeys(["Naive", "Naive2", "SeasonalNaive", "RandomWalkWithDrift"], (0.02, 0.02)),
    **dict.fromkeys(["WindowAverage", "HistoricAverage"], (0.02, 0.02)),
}
_DEFAULT_FIT_MILLISECONDS = (5, 20)


def estimate_fit_seconds(target: str, lengths: Ints, *, seasonal: bool) -> Floats:
    """Estimate the seconds (n_series,) that the local model `target` takes per origin on each series."""
    milliseconds = _FIT_MILLISECONDS.get(target.rpartition(":")[2], _DEFAULT_FIT_MILLISECONDS)[seasonal]
    return milliseconds * (lengths + 50) / 150_000


def estimate_training_milliseconds(target: str, value_count: int) -> int:
    """Estimate the milliseconds that the global model `target` takes to train on `value_count` values."""
    is_fast = target.endswith((":ShrunkAR", ":PooledLinear", ":PooledRegression"))
    return (200 + int(min(value_count, 1_000_000)) // 30) // (10 if is_fast else 1)
