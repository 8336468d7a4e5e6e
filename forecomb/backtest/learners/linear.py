"""One linear combination of simple forecasts for all series."""

from dataclasses import dataclass

import numpy as np

from forecomb.backtest.learners.examples import TargetPredictor, TrainingExamples, WindowLearner
from forecomb.checks import check_number

# See the package docstring for the origin of these settings.
_IRLS_ITERATION_COUNT = 6  # Iterations of reweighted least squares.
_IRLS_SMOOTHING = 0.3  # A row's weight is divided by |residual| + this.


@dataclass(frozen=True, kw_only=True)
class PooledLinear(WindowLearner):
    """A least absolute deviations regression per step on the base forecasts, with a `ridge` penalty."""

    max_values: int = 5_000_000
    ridge: float = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("ridge", self.ridge, 0, exclusive_low=True)

    def fit_examples(self, examples: TrainingExamples, rng: np.random.Generator) -> TargetPredictor:
        _, forecast_count, horizon = examples.inputs.base_forecasts.shape
        coefficients, penalty = np.zeros((horizon, forecast_count)), self.ridge * np.eye(forecast_count)
        for step in range(horizon):
            design = examples.inputs.base_forecasts[:, :, step].astype(float)
            targets = examples.targets[:, step]
            for _ in range(_IRLS_ITERATION_COUNT):
                absolute_residuals = np.abs(targets - design @ coefficients[step])
                weighted = design.T * (examples.weights[:, step] / (absolute_residuals + _IRLS_SMOOTHING))
                coefficients[step] = np.linalg.solve(weighted @ design + penalty, weighted @ targets)
        return lambda inputs: np.einsum("wph,hp->wh", inputs.base_forecasts, coefficients)
