"""The forecast types. A reader sets `Panel.forecast_type` once, and later stages dispatch on it."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Floats


@dataclass(frozen=True)
class PointForecasts:
    """`Panel.forecasts` holds point forecasts. Any `Panel.quantiles` are prediction intervals around them."""


@dataclass(frozen=True)
class QuantileForecasts:
    """`Panel.quantiles` holds predictive distributions, and `Panel.forecasts` holds their medians."""


@dataclass(frozen=True)
class LossMatrix:
    """`Panel.forecasts` holds each model's non-negative loss, and `Panel.y` is 0."""


@dataclass(frozen=True)
class ComponentForecasts:
    """The base of the types whose forecasts are vectors, which `Panel.components` holds.

    `Panel.forecasts` holds a scalar summary of each vector, and is NaN only where the model gave no forecast.
    """

    labels: tuple[str | int, ...]
    """The label of each index of the first axis of `Panel.components`."""


@dataclass(frozen=True)
class SampleForecasts(ComponentForecasts):
    """The components are draws, labelled 0, 1, .... A model with fewer draws has NaN for the others.

    `Panel.forecasts` and `Panel.quantiles` hold their medians and quantiles, from which methods learn. A
    model without draws has its own point forecasts and quantiles there.
    """


@dataclass(frozen=True)
class CategoricalForecasts(ComponentForecasts):
    """The components are the probabilities of the categories, and `Panel.y` is the observed one's index.

    `Panel.forecasts` holds the expected index, which for a binary event is its probability.
    """

    is_ordered: bool = False

    @property
    def is_binary(self) -> bool:
        """Whether the table has one probability per forecast. Other categories have text labels."""
        return self.labels == (0, 1)

    def get_override_advice(self) -> str:
        """Return a sentence to append to an error that the inference of a binary event may have caused."""
        advice = (
            " If the values are quantities, such as demand, set probabilities=False (--no-probabilities)."
        )
        return advice if self.is_binary else ""


BINARY_FORECASTS = CategoricalForecasts((0, 1))


type ForecastType = PointForecasts | QuantileForecasts | SampleForecasts | CategoricalForecasts | LossMatrix


def infer_forecast_type(
    forecasts: Floats, levels: tuple[float, ...], quantiles: Floats | None
) -> ForecastType:
    """Return the type of `forecasts` (n_models, n_rows) and `quantiles` (n_levels, n_models, n_rows).

    They are `QuantileForecasts` if, in most rows, most point forecasts are the model's own median, as in a
    forecast hub. Only readers call this function.
    """
    if quantiles is None or 0.5 not in levels or len(levels) == 1:
        return PointForecasts()
    median_count = (quantiles[levels.index(0.5)] == forecasts).sum(axis=0)
    forecast_count = (~np.isnan(forecasts)).sum(axis=0)
    quantile_row_count = np.count_nonzero(2 * median_count > forecast_count)
    return (
        QuantileForecasts() if 2 * quantile_row_count > np.count_nonzero(forecast_count) else PointForecasts()
    )
