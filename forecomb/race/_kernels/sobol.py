"""The fixed draws of every sampled race: scrambled Sobol points, mapped to normal variates.

Importing `scipy.stats.qmc` takes longer than a small run, so this module generates the points itself. Each
dimension is generated independently, and a shorter sequence is a prefix of a longer one.
"""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from statistics import NormalDist

import numpy as np

from forecomb.arrays import Floats, Ints

# Points are the midpoints of 2^bit_count equal cells, with at least this many bits.
_MIN_BITS = 16
_SEED = 2021


@cache
def load_direction_numbers() -> Ints:
    """Load Joe and Kuo's (2008) direction numbers, of shape (24 bits, 4,001 dimensions).

    Row k holds odd integers: point 2ᵏ⁺¹ − 1 of `scipy.stats.qmc.Sobol(4001, scramble=False)`, times 2ᵏ⁺¹.
    """
    with (files(__package__) / "sobol_directions.npz").open("rb") as file:
        return np.load(file)["directions"].astype(np.int64)


def _get_bit_count(point_count: int) -> int:
    return max(_MIN_BITS, point_count.bit_length() - 1)


def _generate_cell_indices(dimension: int, point_count: int) -> Ints:
    """Return the cells of `point_count` points, a power of 2, after a linear scramble and a digital shift."""
    bit_count = _get_bit_count(point_count)
    random_words = np.random.PCG64([_SEED, dimension]).random_raw(bit_count + 1)
    random_bits = (random_words >> (64 - bit_count)).astype(np.int64)
    bit_indices = np.arange(bit_count)
    # Each bit flips itself and a random subset of the less significant bits.
    flip_masks = (1 << bit_indices) | (random_bits[:bit_count] & ((1 << bit_indices) - 1))
    directions = load_direction_numbers()[:bit_count, dimension] << bit_indices[::-1]
    direction_bits = (directions[:, None] >> bit_indices) & 1
    scrambled_directions = np.bitwise_xor.reduce(direction_bits * flip_masks, axis=1)
    cells = np.empty(point_count, np.int64)
    cells[0] = random_bits[bit_count]
    for bit in range(point_count.bit_length() - 1):
        cells[1 << bit : 2 << bit] = cells[: 1 << bit] ^ scrambled_directions[bit]
    return cells


@cache
def _tabulate_normal_quantiles(bit_count: int) -> Floats:
    midpoints = (np.arange(1 << (bit_count - 1)) + 0.5) / (1 << bit_count)
    lower_half = np.fromiter(map(NormalDist().inv_cdf, midpoints.tolist()), np.float64)
    return np.concatenate([lower_half, -lower_half[::-1]])


def generate_uniforms(dimension: int, point_count: int) -> Floats:
    return (_generate_cell_indices(dimension, point_count) + 0.5) / (1 << _get_bit_count(point_count))


def _generate_normals(dimension: int, point_count: int) -> Floats:
    quantiles = _tabulate_normal_quantiles(_get_bit_count(point_count))
    return quantiles[_generate_cell_indices(dimension, point_count)]


def generate_spherical(dimension_count: int, point_count: int, df: float | None) -> Iterator[Floats]:
    """Yield each dimension's draws of a standard normal vector, or of a Student-t vector if `df` is given."""
    if df is None:
        return (_generate_normals(dimension, point_count) for dimension in range(dimension_count))
    from scipy.special import gammaincinv

    scales = np.sqrt(df / (2 * gammaincinv(df / 2, generate_uniforms(0, point_count))))
    return (scales * _generate_normals(1 + dimension, point_count) for dimension in range(dimension_count))
