"""The Jacobian of a correlated race, from the density of ties.

Win probability moves between i and j only where they tie for the maximum, so for i ≠ j

    −∂wᵢ/∂θⱼ = (density of Xᵢ − Xⱼ at 0) · P(no other contributor is ahead | Xᵢ = Xⱼ).

The density has a closed form. The probability is estimated from draws conditioned on the tie, so it is as
accurate for near duplicates as for any other pair.
"""

import math
from functools import lru_cache, partial

import numpy as np

from forecomb.arrays import Floats
from forecomb.race._kernels.orthants import TieModel, scale_by_lead_probability
from forecomb.race._kernels.simd import pack_blocks
from forecomb.race._kernels.sobol import generate_spherical
from forecomb.race.blas import limit_blas_threads
from forecomb.threads import run_in_chunks

# Numerical settings, which are not fitted to data.
# The cost is cubic in the cluster count, so races with more clusters than this use fewer draws.
_MAX_SMALL_RACE_SIZE = 100
_SMALL_RACE_DRAW_COUNT = 16384
_LARGE_RACE_DRAW_COUNT = 4096
# Relative abilities are clipped here, so that their squares stay finite.
_MIN_RELATIVE_ABILITY = -1e15
_MIN_ROWS_PER_TASK = 8


def compute_tie_rates(
    abilities: Floats, loadings: Floats, draw_count: int | None, df: float | None
) -> Floats:
    """Return −∂wᵢ/∂θⱼ (n, n), with a zero diagonal, for noise `loadings` (n, n − 1) @ a spherical draw."""
    size = len(abilities)
    if size == 1:
        return np.zeros((1, 1))
    if draw_count is None:
        draw_count = _SMALL_RACE_DRAW_COUNT if size <= _MAX_SMALL_RACE_SIZE else _LARGE_RACE_DRAW_COUNT
    # Given a tie, Student-t noise has df + 1 degrees of freedom and a scale that depends on the ability gap.
    points = _generate_points(size - 1, draw_count, None if df is None else df + 1)
    with limit_blas_threads(draw_count):
        noise = pack_blocks(loadings @ points, (size, draw_count))
        covariance = loadings @ loadings.T
    relative_abilities = np.maximum(abilities - abilities.max(), _MIN_RELATIVE_ABILITY)
    variances = covariance.diagonal()
    # The identity avoids a division by 0 on the diagonal, which is discarded.
    difference_variances = variances[:, None] + variances - 2 * covariance + np.eye(size)
    squared_z = (relative_abilities[:, None] - relative_abilities) ** 2 / difference_variances
    if df is None:
        densities = np.exp(-squared_z / 2) / math.sqrt(2 * math.pi)
        conditional_scales = np.ones((size, size))
    else:
        mode_density = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(df * math.pi)
        densities = mode_density * (1 + squared_z / df) ** (-(df + 1) / 2)
        conditional_scales = np.sqrt((df + squared_z) / (df + 1))
    rates = np.tril(densities / np.sqrt(difference_variances), -1)
    model = TieModel(noise, covariance, relative_abilities, conditional_scales)
    run_in_chunks(partial(scale_by_lead_probability, model, rates), size, min_chunk_size=_MIN_ROWS_PER_TASK)
    return rates + rates.T


@lru_cache(1)
def _generate_points(dimension_count: int, draw_count: int, df: float | None) -> Floats:
    return np.array(list(generate_spherical(dimension_count, draw_count, df)))
