"""Large races with a few common factors, ηᵢ = vᵢ·f + σᵢ εᵢ with σᵢ² = 1 − |vᵢ|², at linear cost.

Given the factors f, the contributors are independent, so the race is the independent race averaged over a
grid of factor values. The grid grows with the rank and as σ shrinks. If it is too large, the race is sampled.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats
from forecomb.errors import InputError
from forecomb.race._kernels.dense import DUPLICATE_TOLERANCE
from forecomb.race._kernels.quadrature import FactorQuadrature, accumulate_node_races
from forecomb.race._kernels.simd import FLOAT64_LANES
from forecomb.race._kernels.sobol import generate_spherical
from forecomb.race.blas import limit_blas_threads
from forecomb.race.correlated import CorrelatedSolver
from forecomb.race.independent import IndependentSolver
from forecomb.race.samples import NoiseBlock, SamplingSolver
from forecomb.race.solver import (
    BLOCK_VALUE_COUNT,
    EXACT_TOLERANCE,
    RaceSolver,
    SubstitutionRates,
    slice_parameters,
)
from forecomb.race.wins import accumulate_wins, compute_relative_abilities, normalize_wins
from forecomb.threads import run_in_chunks

# Numerical settings, which are not fitted to data.
# The grid covers factor vectors up to this norm.
_GRID_RADIUS = 6.6
# The grid spacing is 1 / √(_BASE_GRID_DENSITY + (_GRID_DENSITY_SLOPE · max(|vᵢ| / σᵢ) / rank)²).
_BASE_GRID_DENSITY = 1.2
_GRID_DENSITY_SLOPE = 4
# A race beyond any of these three limits is sampled.
_MAX_GRID_NODES = 40_000
_MAX_GRID_RANK = 3
_MIN_GRID_RESIDUAL_STD = 0.1
# Nodes are summed in this many groups at any thread count, so that rounding is reproducible.
_NODE_GROUP_COUNT = 8
_DEFAULT_DRAW_COUNT = 32768
# The number of normal variates in the table from which residual noise is read.
_NORMAL_TABLE_SIZE = 2**22
# Smaller weights, relative to the largest, are calibrated as this value.
_MIN_TARGET = 1e-10
# Calibration uses Anderson acceleration with this many iterations and stored steps.
_MAX_ITERATIONS = 200
_ANDERSON_MEMORY = 8


class _GridRace(NamedTuple):
    shares: Floats
    slopes: Floats
    """∫ hᵢ (Σ hₖ) F dx, the approximation of ∂wᵢ/∂θᵢ that calibration uses."""
    potential: float


def compute_implied_correlations(loadings: Floats) -> Floats:
    """Return V Vᵀ with a unit diagonal, for `loadings` V of shape (n_races, n_contributors, rank)."""
    with limit_blas_threads(max(loadings.shape[1:])):
        corr = loadings @ loadings.mT
    corr[:, np.eye(corr.shape[1], dtype=bool)] = 1
    return corr


def _compute_residual_stds(loadings: Floats) -> Floats:
    variances = 1 - np.square(loadings).sum(axis=1)
    return np.sqrt(np.where(variances > DUPLICATE_TOLERANCE, variances, 0))


@cache
def _generate_normal_table() -> Floats:
    return np.random.default_rng(0).standard_normal(_NORMAL_TABLE_SIZE)


def _build_grid(loadings: Floats) -> FactorQuadrature | None:
    """Return the quadrature grid for `loadings` (n_contributors, rank), or None if it exceeds the limits."""
    residual_stds, rank = _compute_residual_stds(loadings), loadings.shape[1]
    if rank > _MAX_GRID_RANK or residual_stds.min() < _MIN_GRID_RESIDUAL_STD:
        return None
    # A loading common to all contributors does not affect the winner.
    loadings = loadings - loadings.mean(axis=0)
    max_loading_ratio = (np.linalg.norm(loadings, axis=1) / residual_stds).max()
    # At a low rank, a finer grid is both cheaper and more necessary.
    spacing = 1 / math.sqrt(_BASE_GRID_DENSITY + (_GRID_DENSITY_SLOPE * max_loading_ratio / rank) ** 2)
    center_index = int(_GRID_RADIUS / spacing)
    nodes_per_axis = 2 * center_index + 1
    if nodes_per_axis**rank > _MAX_GRID_NODES:
        return None
    lattice = spacing * (np.indices((nodes_per_axis,) * rank).reshape(rank, -1).T - center_index)
    nodes = np.ascontiguousarray(lattice[np.linalg.norm(lattice, axis=1) <= _GRID_RADIUS], np.float64)
    densities = np.exp(-np.square(nodes).sum(axis=1) / 2)
    return FactorQuadrature(loadings, residual_stds, nodes, densities / densities.sum())


def _race_on_grid(grid: FactorQuadrature, relative_abilities: Floats) -> _GridRace:
    sums = np.zeros((_NODE_GROUP_COUNT, 2, len(relative_abilities), FLOAT64_LANES))
    potentials = np.zeros(_NODE_GROUP_COUNT)

    def process_groups(start: int, stop: int) -> None:
        for group in range(start, stop):
            members = slice(group, None, _NODE_GROUP_COUNT)
            subgrid = grid._replace(
                nodes=grid.nodes[members].copy(), node_weights=grid.node_weights[members].copy()
            )
            potentials[group] = accumulate_node_races(relative_abilities, subgrid, sums[group])

    run_in_chunks(process_groups, _NODE_GROUP_COUNT)
    wins, slopes = sums.sum(axis=(0, 3))
    return _GridRace(wins / wins.sum(), slopes, potentials.sum() / wins.sum())


def _calibrate_on_grid(grid: FactorQuadrature, weights: Floats) -> Floats:
    from scipy.optimize import root

    targets = np.maximum(weights / weights.max(), _MIN_TARGET)
    targets /= targets.sum()
    # Small shares have fewer accurate digits, so this scaling reduces their influence on the solver.
    scales = np.sqrt(targets)
    share_offset, slope_offset = _MIN_TARGET / 100, _MIN_TARGET / 10

    def compute_newton_step(scaled_abilities: Floats) -> Floats:
        result = _race_on_grid(grid, compute_relative_abilities(scaled_abilities / scales))
        shares, slopes = result.shares + share_offset, result.slopes + slope_offset
        return scales * np.log((targets + share_offset) / shares) * shares / slopes

    initial_abilities = IndependentSolver().calibrate(targets[None])[0]
    options = {
        "fatol": EXACT_TOLERANCE,
        "tol_norm": lambda step: np.abs(step * scales).max(),
        "maxiter": _MAX_ITERATIONS,
        "line_search": None,
        "jac_options": {"alpha": 1, "M": _ANDERSON_MEMORY},
    }
    with limit_blas_threads(len(targets)):
        solution = root(compute_newton_step, scales * initial_abilities, method="anderson", options=options)
    if not solution.success:
        raise InputError(
            f"Calibration under these loadings did not converge in {_MAX_ITERATIONS} iterations."
        )
    abilities = solution.x / scales
    return abilities - abilities.mean()


@dataclass(frozen=True)
class FactorSolver(SamplingSolver):
    loadings: Floats
    """Shape (n_races or 1, n_contributors, rank)."""
    draw_count: int | None = None

    def _build_race_grid(self, race_index: int, is_active: Bools) -> FactorQuadrature | None:
        return _build_grid(self.loadings[race_index % len(self.loadings)][is_active])

    def compute_shares(self, abilities: Floats, temperature: float) -> Floats:
        wins = np.zeros_like(abilities)
        for race_index, race_abilities in enumerate(compute_relative_abilities(abilities, temperature)):
            is_active = race_abilities > -np.inf
            if grid := self._build_race_grid(race_index, is_active):
                wins[race_index, is_active] = _race_on_grid(grid, race_abilities[is_active]).shares
                continue
            for noise, draw_weights in self.generate_noise(race_index, race_abilities):
                accumulate_wins(noise[None], draw_weights[None], race_abilities[None], wins[race_index][None])
        return normalize_wins(wins)

    def calibrate(self, weights: Floats) -> Floats:
        abilities = np.full_like(weights, -np.inf)
        for race_index, race_weights in enumerate(weights):
            is_active = race_weights > 0
            if grid := self._build_race_grid(race_index, is_active):
                abilities[race_index, is_active] = _calibrate_on_grid(grid, race_weights[is_active])
            else:
                solver = self.select_race(race_index)
                abilities[race_index] = SamplingSolver.calibrate(solver, race_weights[None])[0]
        return abilities

    def compute_potential(self, race_index: int, abilities: Floats) -> float:
        is_active = abilities > -np.inf
        if grid := self._build_race_grid(race_index, is_active):
            relative_abilities = compute_relative_abilities(abilities[is_active])
            return abilities.max() + _race_on_grid(grid, relative_abilities).potential
        return super().compute_potential(race_index, abilities)

    def compute_path_shares(self, race_index: int, abilities: Floats) -> Floats:
        if self._build_race_grid(race_index, abilities > -np.inf):
            return RaceSolver.compute_path_shares(self, race_index, abilities)
        return super().compute_path_shares(race_index, abilities)

    def generate_noise(self, race_index: int, abilities: Floats) -> Iterator[NoiseBlock]:
        loadings = self.loadings[race_index % len(self.loadings)]
        contributor_count, rank = loadings.shape
        point_count = (self.draw_count or _DEFAULT_DRAW_COUNT) // 2
        factors = np.array(list(generate_spherical(rank, point_count, None))).T
        # Residual noise is read from one table. The XOR gives each contributor a distinct entry in each draw.
        rng = np.random.default_rng(1)
        contributor_keys = rng.choice(_NORMAL_TABLE_SIZE, contributor_count, replace=False)
        draw_keys = rng.integers(_NORMAL_TABLE_SIZE, size=(point_count, 1))
        residual_stds = _compute_residual_stds(loadings)
        block_size = max(BLOCK_VALUE_COUNT // contributor_count, 1)
        for start in range(0, point_count, block_size):
            block = slice(start, start + block_size)
            # Unlike BLAS, einsum gives exact duplicates bitwise equal noise.
            noise = np.einsum("dr,cr->dc", factors[block], loadings)
            noise += residual_stds * _generate_normal_table()[contributor_keys ^ draw_keys[block]]
            yield NoiseBlock(noise, np.ones(len(noise)))
            yield NoiseBlock(-noise, np.ones(len(noise)))

    def compute_substitution_rates(self, race_index: int, abilities: Floats) -> SubstitutionRates:
        corr = compute_implied_correlations(self.select_race(race_index).loadings)
        return CorrelatedSolver(corr, self.draw_count).compute_substitution_rates(0, abilities)

    def add_outside_option(self) -> RaceSolver:
        return replace(self, loadings=np.pad(self.loadings, ((0, 0), (0, 1), (0, 0))))

    def select_race(self, race_index: int) -> FactorSolver:
        return replace(self, loadings=slice_parameters(self.loadings, slice(race_index, race_index + 1)))
