"""Array operations that the learners share. NaN marks a missing value."""

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats

type Float32s = NDArray[np.float32]

_QUANTIZATION_STEPS_PER_UNIT = 2.0**14
_MAX_QUANTIZED_MAGNITUDE = 1e4


def compute_nanmean(values: NDArray, weights: NDArray | None = None) -> NDArray:
    """Compute the weighted mean along axis 1, ignoring NaN. It is 0 where all values are NaN."""
    weights = np.ones(values.shape[1], values.dtype) if weights is None else weights.astype(values.dtype)
    is_present = values == values
    weighted_sum = np.einsum("ij...,j->i...", np.where(is_present, values, 0), weights)
    return divide_or_zero(weighted_sum, np.einsum("ij...,j->i...", is_present.astype(values.dtype), weights))


def compute_nanmedian(values: Float32s) -> Float32s:
    """Compute the median along axis 1, ignoring NaN, faster than `np.nanmedian`. It is 0 if all are NaN."""
    sorted_values = np.sort(values, axis=1)
    count = (values == values).sum(axis=1, keepdims=True)
    lower = np.take_along_axis(sorted_values, (count - 1) // 2, axis=1)
    upper = np.take_along_axis(sorted_values, count // 2, axis=1)
    return np.nan_to_num(lower + upper)[:, 0] / 2


def divide_or_zero(numerator: NDArray, denominator: NDArray) -> NDArray:
    """Return `numerator / denominator`, or 0 where `denominator` is 0."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def compute_decay_weights(count: int, time_constant: float) -> Floats:
    """Return `exp(-age / time_constant)` for `count` values in time order. The last value has age 0."""
    return np.exp(np.arange(1 - count, 1) / time_constant)


def quantize_values(values: Floats) -> Float32s:
    """Clip and round to a fixed grid, which removes the rounding differences caused by rescaling a series."""
    clipped = np.clip(values, -_MAX_QUANTIZED_MAGNITUDE, _MAX_QUANTIZED_MAGNITUDE)
    return (np.rint(clipped * _QUANTIZATION_STEPS_PER_UNIT) / _QUANTIZATION_STEPS_PER_UNIT).astype(np.float32)
