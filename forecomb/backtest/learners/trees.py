"""Gradient-boosted trees with the forecast step as a feature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Ints
from forecomb.backtest.learners.examples import ModelInputs, TargetPredictor, TrainingExamples, WindowLearner
from forecomb.backtest.learners.numerics import Float32s
from forecomb.boosting import import_lightgbm
from forecomb.checks import check_count

# Imported with the module, so that an import error rejects the pool before the backtest starts.
lightgbm = import_lightgbm()

# These make LightGBM silent, and its trees identical on every machine.
_SHARED_PARAMETERS = {
    "max_bin": 63,
    "bin_construct_sample_cnt": 30_000,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,
    "verbose": -1,
}

# See the package docstring for the origin of these settings.
_MAX_ROWS_PER_WINDOW = 4  # The mean number of steps sampled from a window.
_BASE_ROUND_COUNT = 30  # Boosting runs for this many rounds plus sqrt(n_rows) / _ROUND_COUNT_DIVISOR.
_ROUND_COUNT_DIVISOR = 3
_MIN_LEAF_COUNT = 4  # A tree has at least this many leaves, or else sqrt(n_rows) / _LEAF_COUNT_DIVISOR.
_LEAF_COUNT_DIVISOR = 6
_TREE_PARAMETERS = {
    "objective": "huber",
    "alpha": 0.3,
    "boost_from_average": False,
    "learning_rate": 0.15,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.5,
    "extra_trees": True,
}


@dataclass(frozen=True, kw_only=True)
class PooledTrees(WindowLearner):
    """One LightGBM model for all steps, fitted to at most about `max_rows` (window, step) pairs."""

    logs: bool = True
    max_rows: int = 600_000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_rows", self.max_rows)

    def fit_examples(self, examples: TrainingExamples, rng: np.random.Generator) -> TargetPredictor:
        window_count, horizon = examples.targets.shape
        # Errors grow about as sqrt(step). The targets are divided by it, and the weights multiplied.
        step_scales = np.sqrt(np.arange(1, horizon + 1))
        weights: NDArray = examples.weights * step_scales
        max_row_count = min(self.max_rows, _MAX_ROWS_PER_WINDOW * window_count)
        probabilities = np.minimum(weights * max_row_count / weights.sum(), 1)
        window_index, step_index = np.nonzero(rng.random(probabilities.shape) < probabilities)
        weights = weights[window_index, step_index] / probabilities[window_index, step_index]
        root_row_count = len(window_index) ** 0.5
        leaf_count = max(int(root_row_count / _LEAF_COUNT_DIVISOR), _MIN_LEAF_COUNT)
        predict_rows = train_booster(
            _build_rows(examples.inputs, window_index, step_index),
            examples.targets[window_index, step_index] / step_scales[step_index],
            weights=weights / weights.mean(),
            round_count=_BASE_ROUND_COUNT + int(root_row_count / _ROUND_COUNT_DIVISOR),
            parameters=_TREE_PARAMETERS | {"num_leaves": leaf_count},
            rng=rng,
        )

        def predict_targets(inputs: ModelInputs) -> Float32s:
            window_index, step_index = np.divmod(np.arange(len(inputs.features) * horizon), horizon)
            predictions = predict_rows(_build_rows(inputs, window_index, step_index))
            return (predictions.reshape(-1, horizon) * step_scales).astype(np.float32)

        return predict_targets


def _build_rows(inputs: ModelInputs, window_index: Ints, step_index: Ints) -> Float32s:
    """Return one row of features for each (window, step) pair."""
    steps = step_index[:, None].astype(np.float32) + 1
    base_forecasts = inputs.base_forecasts[window_index, :, step_index] / np.sqrt(steps)
    covariates = inputs.covariates[window_index, step_index]
    return np.hstack([inputs.features[window_index], base_forecasts, covariates, steps])


def train_booster(
    rows: NDArray,
    targets: NDArray,
    *,
    round_count: int,
    parameters: dict[str, Any],
    rng: np.random.Generator,
    weights: NDArray | None = None,
) -> Callable[[NDArray], Float32s]:
    """Train a LightGBM model, and return the function from rows to its predictions."""
    parameters = _SHARED_PARAMETERS | parameters | {"seed": int(rng.integers(2**31))}
    booster = lightgbm.train(parameters, lightgbm.Dataset(rows, targets, weight=weights), round_count)
    return lambda rows: np.asarray(booster.predict(rows, num_threads=1), np.float32)
