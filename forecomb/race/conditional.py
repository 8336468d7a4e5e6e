"""The precise Gaussian race: each share is an orthant probability, computed by sequential conditioning.

This is the GHK method (Geweke, Hajivassiliou and Keane) with Genz and Bretz's ordering, tightest constraint
first. Its integrand is smooth, so Sobol points converge much faster than when counting wins, but each point
costs n_contributors times as much.
"""

from functools import lru_cache, partial

import numpy as np

from forecomb.arrays import Floats
from forecomb.race._kernels.orthants import CHUNK_POINTS, integrate_orthants
from forecomb.race._kernels.simd import Float32s, pack_blocks
from forecomb.race._kernels.sobol import generate_uniforms
from forecomb.race.blas import limit_blas_threads
from forecomb.race.correlated import CorrelatedSolver
from forecomb.race.solver import EXACT_TOLERANCE
from forecomb.threads import run_in_chunks

# Numerical settings, which are not fitted to data.
# The number of points for the contributors with the largest shares.
_DEFAULT_POINT_COUNT = 16384
# Each thread's task evaluates at least this many constraints, summed over points.
_MIN_CONSTRAINTS_PER_TASK = 2**23
# Newton steps that refine a calibration on counted wins.
_NEWTON_STEP_COUNT = 6
# Added to the diagonal of the Jacobian, which is singular.
_NEWTON_DAMPING = 1e-5
# The maximum change of an ability in one Newton step.
_MAX_NEWTON_STEP = 0.2


@lru_cache(8)
def _generate_uniform_blocks(dimension_count: int, point_count: int) -> Float32s:
    rows = (generate_uniforms(dimension, point_count) for dimension in range(dimension_count))
    return pack_blocks(rows, (dimension_count, point_count))


class ConditionalSolver(CorrelatedSolver):
    @property
    def calibration_tolerance(self) -> float:
        return EXACT_TOLERANCE

    def compute_shares(self, abilities: Floats, temperature: float) -> Floats:
        shares = np.empty_like(abilities)

        def process_races(start: int, stop: int) -> None:
            for race_index in range(start, stop):
                shares[race_index] = self._compute_race_shares(race_index, abilities[race_index], temperature)

        run_in_chunks(process_races, len(abilities))
        return shares

    def _compute_race_shares(self, race_index: int, abilities: Floats, temperature: float) -> Floats:
        cluster_indices, cluster_abilities, loadings = self.factorize_race(race_index, abilities)
        cluster_count = len(cluster_abilities)
        point_count = max(self.draw_count or _DEFAULT_POINT_COUNT, CHUNK_POINTS)
        points = _generate_uniform_blocks(len(abilities), point_count)
        # Cluster index −1 selects the extra 0 at the end.
        wins = np.zeros(cluster_count + 1)
        integrate = partial(integrate_orthants, cluster_abilities, temperature, loadings, points, wins)
        run_in_chunks(
            integrate,
            cluster_count,
            min_chunk_size=_MIN_CONSTRAINTS_PER_TASK // (point_count * cluster_count),
        )
        cluster_sizes = np.bincount(cluster_indices + 1)[cluster_indices + 1]
        return wins[cluster_indices] / (wins.sum() * cluster_sizes)

    def calibrate(self, weights: Floats) -> Floats:
        """Calibrate on counted wins, then refine by Newton steps on the precise shares."""
        abilities = CorrelatedSolver(self.corr).calibrate(weights)
        for race_index, (race_abilities, race_weights) in enumerate(zip(abilities, weights, strict=True)):
            is_active = race_weights > 0
            targets = race_weights / race_weights.max()
            targets /= targets.sum()
            cluster_indices, rates = self.compute_substitution_rates(race_index, race_abilities)
            active_clusters = cluster_indices[is_active]
            jacobian = np.diag(rates.sum(axis=1) + _NEWTON_DAMPING) - rates
            for _ in range(_NEWTON_STEP_COUNT):
                residuals = targets - self._compute_race_shares(race_index, race_abilities, 1.0)
                with limit_blas_threads(len(jacobian)):
                    steps = np.linalg.solve(jacobian, np.bincount(active_clusters, residuals[is_active]))
                race_abilities[is_active] += steps.clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)[active_clusters]
            race_abilities[is_active] -= race_abilities[is_active].mean()
        return abilities
