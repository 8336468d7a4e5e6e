"""Multilayer perceptrons that output a weight for each base forecast and an additive correction."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Ints
from forecomb.backtest.learners.examples import ModelInputs, TargetPredictor, TrainingExamples, WindowLearner
from forecomb.backtest.learners.network import Network
from forecomb.backtest.learners.numerics import Float32s, divide_or_zero
from forecomb.checks import check_count


class _EnsembleSize(NamedTuple):
    network_count: int
    width: int
    batch_size: int


class _NetworkVariant(NamedTuple):
    depth: int
    noise_scale: float


# See the package docstring for the origin of these settings.
_MAX_SAMPLE_COUNT = 1_600_000  # The most windows that one network draws, over all epochs.
_LONG_TRAINING_SAMPLE_COUNT = 900_000  # Above this many draws, a training counts as long.
_LONG_TRAINING_SIZE = _EnsembleSize(network_count=2, width=128, batch_size=512)
_SHORT_TRAINING_SIZE = _EnsembleSize(network_count=6, width=64, batch_size=256)
_VARIANTS = (_NetworkVariant(2, 1.0), _NetworkVariant(3, 0.6))  # Used in turn, to diversify the ensemble.
_MIN_UPDATE_COUNT = 5
_HUBER_DELTA = 0.1  # The loss is quadratic for errors below this, and linear above.
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.4
_NOISE_REFERENCE_COUNT = 500_000  # The feature noise is scaled by (this / n_windows) ** _NOISE_EXPONENT.
_NOISE_EXPONENT = 0.12
_NOISE_BUFFER_BATCHES = 16  # The noise is drawn once for this many batches, and then sliced.
_BASIS_SCALE = 0.1  # The size of the basis functions over the steps.


@dataclass(frozen=True, kw_only=True)
class PooledMLP(WindowLearner):
    """The mean of `networks` perceptrons, trained on an absolute error that is weighted to approximate OWA.

    By default, a long training uses two wide networks, and a short one uses six narrow networks.
    """

    networks: int | None = None
    epochs: int = 6
    """The mean number of times that a network sees each window. It is reduced on a large panel."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("networks", self.networks, 1000)
        check_count("epochs", self.epochs, required=True)

    def fit_examples(self, examples: TrainingExamples, rng: np.random.Generator) -> TargetPredictor:
        head = OutputHead(*examples.inputs.base_forecasts.shape[1:])
        sample_count = min(self.epochs * len(examples.targets), _MAX_SAMPLE_COUNT)
        size = _LONG_TRAINING_SIZE if sample_count > _LONG_TRAINING_SAMPLE_COUNT else _SHORT_TRAINING_SIZE
        variants = islice(cycle(_VARIANTS), self.networks or size.network_count)
        networks = [_train_network(examples, head, sample_count, size, variant, rng) for variant in variants]

        def predict_targets(inputs: ModelInputs) -> Float32s:
            forecasts = [
                head.forward(network(inputs.features), inputs.base_forecasts) for network in networks
            ]
            return np.mean(forecasts, axis=0)

        return predict_targets


@dataclass(frozen=True, kw_only=True)
class PooledLogMLP(PooledMLP):
    """`PooledMLP` on logarithms."""

    logs: bool = True


class OutputHead:
    """Maps a network's outputs to forecasts: one correction per step, then 3 coefficients per base forecast.

    The coefficients multiply smooth basis functions of the step, so the weights share data across steps.
    """

    def __init__(self, forecast_count: int, horizon: int) -> None:
        steps = np.arange(horizon, dtype=np.float32)
        self._horizon = horizon
        self._step_scales = np.sqrt(steps + 1)
        self._basis = _BASIS_SCALE * np.array(
            [np.ones_like(steps), np.exp(-steps / 2), 1 - 2 * steps / horizon]
        )
        self.output_count = horizon + forecast_count * len(self._basis)

    def forward(self, outputs: Float32s, base_forecasts: Float32s) -> Float32s:
        """Map `outputs` (n_windows, output_count) to forecasts (n_windows, horizon)."""
        weights = outputs[:, self._horizon :].reshape(-1, len(self._basis)) @ self._basis
        combination = np.einsum("wph,wph->wh", weights.reshape(base_forecasts.shape), base_forecasts)
        return outputs[:, : self._horizon] * self._step_scales + combination

    def backward(self, gradient: Float32s, base_forecasts: Float32s) -> Float32s:
        """Map the `gradient` with respect to the forecasts to the gradient with respect to the outputs."""
        coefficient_gradient = (base_forecasts * gradient[:, None]).reshape(-1, self._horizon) @ self._basis.T
        return np.hstack([gradient * self._step_scales, coefficient_gradient.reshape(len(gradient), -1)])


def _train_network(
    examples: TrainingExamples,
    head: OutputHead,
    sample_count: int,
    size: _EnsembleSize,
    variant: _NetworkVariant,
    rng: np.random.Generator,
) -> Network:
    features, base_forecasts, _ = examples.inputs
    (window_count, feature_count), batch_size = features.shape, size.batch_size
    network = Network(feature_count, size.width, variant.depth, head.output_count, rng)
    update_count = max(sample_count // batch_size, _MIN_UPDATE_COUNT)
    # Importance sampling: draw windows by the square root of their weight, and divide the weight by it.
    sampling_weights = np.sqrt(examples.weights.max(axis=1, keepdims=True))
    loss_weights = divide_or_zero(examples.weights, sampling_weights)
    # Feature noise regularizes the network, and a smaller training set needs more of it.
    noise_scale = variant.noise_scale * (_NOISE_REFERENCE_COUNT / window_count) ** _NOISE_EXPONENT
    noise = noise_scale * (rng.random((_NOISE_BUFFER_BATCHES * batch_size, feature_count), np.float32) - 0.5)
    samples = _sample_systematically(sampling_weights[:, 0], update_count * batch_size, rng)
    for update, rows in enumerate(samples.reshape(update_count, batch_size)):
        noise_start = rng.integers(len(noise) - batch_size)
        noisy_features = features.take(rows, axis=0) + noise[noise_start : noise_start + batch_size]
        batch_forecasts = base_forecasts.take(rows, axis=0)
        outputs, activations = network.forward(noisy_features)
        errors = head.forward(outputs, batch_forecasts) - examples.targets.take(rows, axis=0)
        gradient = np.clip(errors / _HUBER_DELTA, -1, 1) * loss_weights.take(rows, axis=0)
        network.backward(head.backward(gradient, batch_forecasts), activations)
        network.update_weights(_LEARNING_RATE, update / update_count, _WEIGHT_DECAY)
    return network


def _sample_systematically(weights: Float32s, count: int, rng: np.random.Generator) -> Ints:
    """Draw `count` shuffled indices. Index i occurs `count * weights[i] / sum(weights)` times, within 1."""
    cumulative_weights = weights.cumsum(dtype=float)
    positions = (np.arange(count) + rng.random()) * cumulative_weights[-1] / count
    return rng.permutation(np.searchsorted(cumulative_weights, positions))
