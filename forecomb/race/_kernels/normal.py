"""The standard normal distribution on vectors, accurate to about 1e-12 in float64 and 1e-5 in float32."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from forecomb.jit import inner_kernel
from forecomb.race._kernels.simd import (
    Vector,
    evaluate_polynomial,
    get_exponent,
    get_mantissa,
    select,
    shift_into_exponent,
)

# Beyond this z-score the density approaches the smallest float64, and is treated as 0.
MAX_Z = 37.0
# The float32 CDF clips z-scores at this value.
_FLOAT32_MAX_Z = 5.5
# The float32 quantile function clips −log₂ 4p(1 − p) at this value.
_FLOAT32_LOG2_RANGE = 16.0
# The shift s in the variable 1/(z + s) of the Mills ratio's polynomial.
_MILLS_SHIFT = 4.0
_LOG_2 = math.log(2)
# Adding one of these rounds to an integer, and leaves it in the low bits with the exponent bias added.
_FLOAT64_ROUNDING_OFFSET = 1.5 * 2**52 + 1023
_FLOAT32_ROUNDING_OFFSET = 1.5 * 2**23 + 127


def _fit_polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> tuple[float, ...]:
    """Interpolate `function` at the Chebyshev nodes of [low, high]. The highest degree comes first."""
    angles = np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1)
    nodes = low + (high - low) * (1 + np.cos(angles)) / 2
    return tuple(np.linalg.solve(np.vander(nodes), [function(node) for node in nodes]).tolist())


def _compute_upper_tail(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def _compute_scaled_mills_ratio(t: float) -> float:
    """Return (z + s)·Φ(−z)/φ(z), which is nearly constant in t = 1/(z + s) − 1/(2s), s = _MILLS_SHIFT."""
    z = 1 / (t + 0.5 / _MILLS_SHIFT) - _MILLS_SHIFT
    return (z + _MILLS_SHIFT) * _compute_upper_tail(z) * math.exp(z * z / 2) * math.sqrt(2 * math.pi)


def _compute_quantile_ratio(t: float) -> float:
    """Return Φ⁻¹(p)/(2p − 1), which is smooth in t = log₂ 4p(1 − p) + _FLOAT32_LOG2_RANGE / 2."""
    central_probability = math.sqrt(1 - 2 ** (t - _FLOAT32_LOG2_RANGE / 2))
    return NormalDist().inv_cdf((1 + central_probability) / 2) / central_probability


_MILLS_COEFFICIENTS = _fit_polynomial(
    _compute_scaled_mills_ratio, 1 / (MAX_Z + _MILLS_SHIFT) - 0.5 / _MILLS_SHIFT, 0.5 / _MILLS_SHIFT, 15
)
_DENSITY_COEFFICIENTS = _fit_polynomial(lambda x: 2**x / math.sqrt(2 * math.pi), -0.5, 0.5, 9)
_LOG2_TAIL_COEFFICIENTS = _fit_polynomial(lambda z: math.log2(_compute_upper_tail(z)), 0, _FLOAT32_MAX_Z, 8)
_EXP2_COEFFICIENTS = _fit_polynomial(lambda x: 2**x, -0.5, 0.5, 4)
_LOG2_COEFFICIENTS = _fit_polynomial(lambda x: math.log2(x) + 2 + _FLOAT32_LOG2_RANGE / 2, 1, 2, 5)
_QUANTILE_COEFFICIENTS = _fit_polynomial(
    _compute_quantile_ratio, -_FLOAT32_LOG2_RANGE / 2, _FLOAT32_LOG2_RANGE / 2, 8
)


@inner_kernel(forceinline=True)
def compute_density_and_cdf(z: Vector) -> tuple[Vector, Vector]:
    """Return φ(z) and Φ(z) in float64. Below −MAX_Z both are clipped, so their ratio stays finite."""
    magnitude = abs(z)
    magnitude = select(magnitude > MAX_Z, MAX_Z, magnitude)
    exponent = magnitude * magnitude * (-0.5 / _LOG_2)
    rounded = exponent + _FLOAT64_ROUNDING_OFFSET
    fraction = exponent - (rounded - _FLOAT64_ROUNDING_OFFSET)
    density = evaluate_polynomial(_DENSITY_COEFFICIENTS, fraction) * shift_into_exponent(rounded)
    inverse = 1.0 / (magnitude + _MILLS_SHIFT)
    tail = density * inverse * evaluate_polynomial(_MILLS_COEFFICIENTS, inverse - 0.5 / _MILLS_SHIFT)
    return select(z > MAX_Z, 0.0, density), select(z > 0.0, 1.0 - tail, tail)


@inner_kernel(forceinline=True)
def compute_float32_cdf(z: Vector) -> Vector:
    """Return Φ(z) in float32."""
    magnitude = abs(z)
    magnitude = select(magnitude > _FLOAT32_MAX_Z, _FLOAT32_MAX_Z, magnitude)
    exponent = evaluate_polynomial(_LOG2_TAIL_COEFFICIENTS, magnitude)
    rounded = exponent + _FLOAT32_ROUNDING_OFFSET
    fraction = exponent - (rounded - _FLOAT32_ROUNDING_OFFSET)
    tail = evaluate_polynomial(_EXP2_COEFFICIENTS, fraction) * shift_into_exponent(rounded)
    return select(z > 0.0, 1.0 - tail, tail)


@inner_kernel(forceinline=True)
def compute_float32_quantile(p: Vector) -> Vector:
    """Return Φ⁻¹(p) in float32."""
    min_product = 2.0 ** (-2 - _FLOAT32_LOG2_RANGE)
    product = p * (1.0 - p)
    product = select(product > min_product, product, min_product)
    shifted_log2 = get_exponent(product) + evaluate_polynomial(_LOG2_COEFFICIENTS, get_mantissa(product))
    return (p * 2.0 - 1.0) * evaluate_polynomial(_QUANTILE_COEFFICIENTS, shifted_log2)
