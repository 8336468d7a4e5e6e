"""The interface of every forecaster inside a backtest, and the protocol of a user's global model.

A user's local model has statsforecast's `forecast(y, h)`. It also receives `level`, `X`, `X_future` or
`covariates` if its signature has those parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.series import Series


class Forecasts(NamedTuple):
    mean: Floats
    """(n_series, horizon), NaN where there is no forecast."""
    quantiles: Floats | None = None
    """(n_levels, n_series, horizon), or None if the model has only point forecasts."""


class Forecaster(ABC):
    """Forecasts many series in one call. `levels` are the probabilities of the requested quantiles."""

    adapter_revision: int | None = None
    """Part of the loss store's key. Increment it with any change of an adapter that alters a forecast."""
    aggregates_series: bool = False
    """Whether a global model's forecast of one series depends on the other series in `context`. If so, and
    if the series are dated, `predict` is called once per cutoff, with all series truncated at that cutoff."""

    def fit(self, training: Series, horizon: int, levels: tuple[float, ...], seed: int) -> Forecaster:
        """Train on all series of `training` and return the fitted forecaster. The default does nothing."""
        return self

    def get_pinned_options(self) -> dict[str, Any]:
        """Return resolved constructor arguments, such as a revision, to add to the loss store's key."""
        return {}

    @abstractmethod
    def predict(self, context: Series, horizon: int, levels: tuple[float, ...]) -> Forecasts:
        """Forecast the `horizon` periods after each series of `context`, which ends at the origin."""


@runtime_checkable
class GlobalModel(Protocol):
    """A model that is trained on all series at once."""

    def train(self, series: Series, horizon: int, seed: int) -> Callable[[Series], Floats | Forecasts]:
        """Return a function from series to forecasts (n_series, horizon), NaN where there is none.

        The function may receive later values than `series` has, and must forecast each series independently.
        If `train` has a parameter `levels`, the function may return `Forecasts` with those quantiles.
        """


def validate_shape(forecasts: Any, shape: tuple[int, ...]) -> Floats:
    """Convert a model's output to floats of exactly `shape`. Broadcasting would hide an error."""
    values = np.asarray(forecasts, np.float64)
    if values.shape != shape:
        raise ValueError(f"the forecasts have shape {values.shape}, expected {shape}")
    return values
