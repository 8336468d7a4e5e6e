"""A small residual network in single precision, trained by AdamW on any loss whose gradient is supplied.

scikit-learn's perceptron supports only squared error, and takes twice as long per batch.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Bools
from forecomb.backtest.learners.numerics import Float32s

# Adam's default decay rates.
_BETA_1 = 0.9
_BETA_2 = 0.999
# See the package docstring for the origin of these settings.
_EPSILON = 1e-6
_WARMUP_FRACTION = 0.03  # The learning rate rises linearly over this fraction of the training.
_COOLDOWN_SLOPE = 1.5  # It falls linearly to 0 over the last 1 / this of the training.
_INITIAL_PRECISION_PER_INPUT = 1.5  # The initial weights have variance 1 / (this * fan-in).


class Activations(NamedTuple):
    """The intermediate results of a forward pass that backpropagation needs."""

    layer_inputs: list[Float32s]
    relu_masks: list[Bools]


class Network:
    """`depth` ReLU layers of equal `width`, with skip connections after the first, and a linear output."""

    def __init__(
        self, input_count: int, width: int, depth: int, output_count: int, rng: np.random.Generator
    ) -> None:
        # The last row of a layer holds its biases. All layers are views of one vector that Adam updates.
        sizes = [input_count, *[width] * depth, output_count]
        shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(sizes)]
        stops = np.cumsum([row_count * column_count for row_count, column_count in shapes])
        vectors = np.zeros((4, stops[-1]), np.float32)
        self._weights, self._gradient, self._first_moment, self._second_moment = vectors

        def split_layers(vector: Float32s) -> list[Float32s]:
            blocks = np.split(vector, stops[:-1])
            return [block.reshape(shape) for block, shape in zip(blocks, shapes, strict=True)]

        self.layers, self._layer_gradients = split_layers(self._weights), split_layers(self._gradient)
        # The output layer starts at zero, so with little data the network stays near the baseline.
        for layer in self.layers[:-1]:
            layer[:-1] = rng.normal(0, (_INITIAL_PRECISION_PER_INPUT * len(layer)) ** -0.5, layer[:-1].shape)
        self._update_count = 0

    def __call__(self, inputs: Float32s) -> Float32s:
        return self.forward(inputs)[0]

    def forward(self, inputs: Float32s) -> tuple[Float32s, Activations]:
        """Map `inputs` (n_rows, input_count) to outputs (n_rows, output_count) and the activations."""
        layer_inputs, relu_masks = [inputs], []
        for index, layer in enumerate(self.layers[:-1]):
            hidden = layer_inputs[-1] @ layer[:-1]
            hidden += layer[-1]
            relu_masks.append(hidden > 0)
            hidden *= relu_masks[-1]
            if index:
                hidden += layer_inputs[-1]
            layer_inputs.append(hidden)
        output_layer = self.layers[-1]
        return layer_inputs[-1] @ output_layer[:-1] + output_layer[-1], Activations(layer_inputs, relu_masks)

    def backward(self, output_gradient: NDArray, activations: Activations) -> list[Float32s]:
        """Backpropagate `output_gradient` (n_rows, output_count). Store and return each layer's gradient."""
        gradient, skip_gradient = output_gradient, None
        ones = np.ones(len(gradient), np.float32)
        for index in reversed(range(len(self.layers))):
            np.matmul(activations.layer_inputs[index].T, gradient, out=self._layer_gradients[index][:-1])
            np.matmul(ones, gradient, out=self._layer_gradients[index][-1])
            if index:
                input_gradient = gradient @ self.layers[index][:-1].T
                if skip_gradient is not None:
                    input_gradient += skip_gradient
                skip_gradient = input_gradient
                gradient = input_gradient * activations.relu_masks[index - 1]
        return self._layer_gradients

    def update_weights(self, learning_rate: float, progress: float, weight_decay: float = 0) -> None:
        """Take one AdamW step along the stored gradient. `progress` in [0, 1] drives the rate schedule."""
        self._update_count += 1
        learning_rate *= min(1, (progress + 1e-3) / _WARMUP_FRACTION, _COOLDOWN_SLOPE * (1 - progress))
        self._first_moment += (1 - _BETA_1) * (self._gradient - self._first_moment)
        self._second_moment += (1 - _BETA_2) * (self._gradient**2 - self._second_moment)
        bias_correction = (1 - _BETA_2**self._update_count) ** 0.5 / (1 - _BETA_1**self._update_count)
        step_size = learning_rate * bias_correction
        self._weights *= 1 - learning_rate * weight_decay
        self._weights -= step_size * self._first_moment / (np.sqrt(self._second_moment) + _EPSILON)
