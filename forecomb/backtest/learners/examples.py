"""The base class of the learners that fit one regression to the features and targets of past windows."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.backtest.learners.base import Learner, WindowPredictor
from forecomb.backtest.learners.features import compute_features
from forecomb.backtest.learners.numerics import Float32s, divide_or_zero
from forecomb.backtest.learners.windows import WindowExtractor, Windows
from forecomb.checks import check_count, check_flag, check_number

# See the package docstring for the origin of these settings.
_MIN_LOOKBACK = 24  # The default lookback is the longest of this many periods,
_LOOKBACK_HORIZONS = 6  # this many horizons
_LOOKBACK_CYCLES = 4  # and this many cycles of the longest season.
_MIN_WINDOW_COUNT = 10  # With fewer training windows, there is no forecast.
_MAX_BASELINE_ERROR = 50  # Caps each target's contribution to the baseline's loss.
_MAX_RELATIVE_WEIGHT = 8  # Caps a window's loss weight, as a multiple of the mean.


class ModelInputs(NamedTuple):
    features: Float32s
    """(n_windows, n_features)."""
    base_forecasts: Float32s
    """(n_windows, n_base_forecasts, horizon)."""
    covariates: Float32s
    """(n_windows, horizon, n_dynamic)."""


type TargetPredictor = Callable[[ModelInputs], Float32s]
"""Predicts the targets (n_windows, horizon) that `WindowFeatures` defines."""


@dataclass(frozen=True)
class TrainingExamples:
    inputs: ModelInputs
    targets: Float32s
    """(n_windows, horizon), 0 where there is no actual."""
    weights: Float32s
    """(n_windows, horizon), 0 where there is no actual. The weighted absolute error approximates OWA."""


@dataclass(frozen=True, kw_only=True)
class WindowLearner(Learner):
    """A global model that fits one regression to the recent windows of all series."""

    lookback: float = 1.0
    """A multiplier of the default window length, which is six horizons or four of the longest season."""
    mirror: bool = False
    """Whether to negate half of the training windows, so that the model does not learn the panel's drift."""
    max_values: int = 40_000_000
    """The limit on the total number of values in the training windows. It bounds time and memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("lookback", self.lookback, 0.25, 100, required=True)
        check_flag("mirror", self.mirror)
        check_count("max_values", self.max_values, 10**10)

    @abstractmethod
    def fit_examples(self, examples: TrainingExamples, rng: np.random.Generator) -> TargetPredictor: ...

    def compute_lookback(self, horizon: int, season_lengths: tuple[int, ...], max_length: int) -> int:
        longest_season = max(season_lengths, default=0)
        default = max(_MIN_LOOKBACK, _LOOKBACK_HORIZONS * horizon, _LOOKBACK_CYCLES * longest_season)
        return 1 + min(round(self.lookback * default), max(_MIN_LOOKBACK, max_length + horizon))

    def fit(self, extractor: WindowExtractor, rng: np.random.Generator) -> WindowPredictor | None:
        examples = self._build_examples(extractor, rng)
        if examples is None:
            return None
        predict_targets, config = self.fit_examples(examples, rng), extractor.config
        feature_range = examples.inputs.features.min(axis=0), examples.inputs.features.max(axis=0)

        def predict_windows(windows: Windows) -> Float32s:
            window_features = compute_features(windows, config)
            inputs = ModelInputs(
                features=np.clip(window_features.features, *feature_range),
                base_forecasts=window_features.base_forecasts,
                covariates=windows.dynamic_covariates[:, config.lookback :],
            )
            return window_features.baseline + window_features.unit * predict_targets(inputs)

        return predict_windows

    def _build_examples(
        self, extractor: WindowExtractor, rng: np.random.Generator
    ) -> TrainingExamples | None:
        """Return the training set, or None if there are too few windows or all are constant."""
        max_count = self.max_values // extractor.values_per_window
        indices, lengths, origin_weights = extractor.sample_origins(max_count, rng)
        if len(indices) < _MIN_WINDOW_COUNT:
            return None
        batches = []
        for _, windows in extractor.iterate_batches(indices, lengths):
            if self.mirror:
                windows = windows.mirror(rng.random(len(windows.past)) < 0.5)
            inputs = compute_features(windows, extractor.config)
            loss_per_unit = np.column_stack([windows.mase_per_unit, windows.smape_per_unit]) * inputs.unit
            targets = (windows.future - inputs.baseline) / inputs.unit
            covariates = windows.dynamic_covariates[:, extractor.config.lookback :].copy()
            batches.append((inputs.features, inputs.base_forecasts, covariates, targets, loss_per_unit))
        features, base_forecasts, covariates, targets, loss_per_unit = (
            np.concatenate(arrays) for arrays in zip(*batches, strict=True)
        )
        has_actual = ~np.isnan(targets)
        targets[~has_actual] = 0
        # As in OWA, MASE and sMAPE are each divided by the baseline's value.
        baseline_errors = np.minimum(np.abs(targets), _MAX_BASELINE_ERROR).sum(axis=1)
        baseline_losses = (origin_weights * baseline_errors) @ loss_per_unit
        weights = divide_or_zero(loss_per_unit, baseline_losses).sum(axis=1)
        if not weights.any():
            return None
        weights = origin_weights * np.minimum(weights, _MAX_RELATIVE_WEIGHT * weights.mean())
        weights = (weights / weights.mean()).astype(np.float32)
        model_inputs = ModelInputs(features, base_forecasts, covariates)
        return TrainingExamples(model_inputs, targets, has_actual * weights[:, None])
