"""A `GlobalModel` as a `Forecaster`: trained once on all series, then used at one or more origins."""

from forecomb.backtest.forecaster import Forecaster, Forecasts, GlobalModel
from forecomb.backtest.loading import get_parameter_names
from forecomb.data.series import Series


class TrainedForecaster(Forecaster):
    def __init__(self, model: GlobalModel) -> None:
        self.model = model

    def fit(self, training: Series, horizon: int, levels: tuple[float, ...], seed: int) -> Forecaster:
        accepts_levels = bool(levels) and "levels" in get_parameter_names(self.model.train)
        options = {"levels": levels} if accepts_levels else {}
        self.forecast_function = self.model.train(training, horizon, seed, **options)
        return self

    def predict(self, context: Series, horizon: int, levels: tuple[float, ...]) -> Forecasts:
        result = self.forecast_function(context)
        return result if isinstance(result, Forecasts) else Forecasts(result)
