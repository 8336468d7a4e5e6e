"""The race under independent standard normal noise, and its inverse, by quadrature."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Floats
from forecomb.race._kernels.quadrature import calibrate_rows, integrate_race, race_rows
from forecomb.race._kernels.simd import FLOAT64_LANES
from forecomb.race.solver import EXACT_TOLERANCE, RaceSolver, SubstitutionRates, run_race_slices


@dataclass(frozen=True)
class IndependentSolver(RaceSolver):
    def compute_shares(self, abilities: Floats, temperature: float) -> Floats:
        shares = np.empty_like(abilities)
        run_race_slices(lambda races: race_rows(abilities[races], temperature, shares[races]), abilities)
        return shares

    def calibrate(self, weights: Floats, tolerance: float = EXACT_TOLERANCE) -> Floats:
        abilities = np.empty_like(weights)
        run_race_slices(lambda races: calibrate_rows(weights[races], tolerance, abilities[races]), weights)
        return abilities

    def compute_potential(self, race_index: int, abilities: Floats) -> float:
        return _integrate(abilities[abilities > -np.inf], None)

    def compute_substitution_rates(self, race_index: int, abilities: Floats) -> SubstitutionRates:
        is_active = abilities > -np.inf
        active_count = int(is_active.sum())
        lower_triangle = np.zeros((active_count, active_count))
        _integrate(abilities[is_active], lower_triangle)
        cluster_indices = np.where(is_active, is_active.cumsum() - 1, -1)
        return SubstitutionRates(cluster_indices, lower_triangle + lower_triangle.T)

    def add_outside_option(self) -> RaceSolver:
        return self


def _integrate(abilities: Floats, substitution_rates: Floats | None) -> float:
    workspace = np.empty((3, len(abilities), FLOAT64_LANES))
    return integrate_race(abilities, len(abilities), workspace, substitution_rates, 1.0)
