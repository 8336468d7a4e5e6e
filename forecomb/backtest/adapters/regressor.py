"""A scikit-learn regressor as a global model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from forecomb.backtest.learners.examples import ModelInputs, TargetPredictor, TrainingExamples, WindowLearner
from forecomb.backtest.learners.numerics import Float32s

# The fraction of targets winsorized in each tail. Outliers would otherwise dominate a squared loss.
_WINSORIZED_FRACTION = 0.005


@dataclass(frozen=True, kw_only=True)
class Regressor(WindowLearner):
    """Fits a clone of `estimator` for each step, on the same inputs as the built-in learners."""

    estimator: Any
    max_values: int = 2_000_000

    def fit_examples(self, examples: TrainingExamples, rng: np.random.Generator) -> TargetPredictor:
        estimators: list[Any] = []
        accepts_weights = has_fit_parameter(self.estimator, "sample_weight")
        for step, (targets, weights) in enumerate(zip(examples.targets.T, examples.weights.T, strict=True)):
            has_actual = weights > 0
            if not has_actual.any():
                # No series is long enough for this step, so reuse the estimator of the previous step.
                estimators.append(estimators[-1])
                continue
            features, targets = _build_features(examples.inputs, step)[has_actual], targets[has_actual]
            bounds = np.quantile(targets, [_WINSORIZED_FRACTION, 1 - _WINSORIZED_FRACTION])
            options = {"sample_weight": weights[has_actual]} if accepts_weights else {}
            estimators.append(
                clone(self.estimator, safe=False).fit(features, targets.clip(*bounds), **options)
            )
        return lambda inputs: np.column_stack(
            [estimator.predict(_build_features(inputs, step)) for step, estimator in enumerate(estimators)]
        )


def _build_features(inputs: ModelInputs, step: int) -> Float32s:
    columns = [inputs.features, inputs.base_forecasts[:, :, step], inputs.covariates[:, step]]
    return np.nan_to_num(np.hstack(columns))
