"""Races of independent normal contributors, by quadrature.

With F(x) = Π Φ(x − θⱼ), the CDF of the maximum performance, and the reversed hazard rates
hᵢ(x) = φ(x − θᵢ)/Φ(x − θᵢ),

    wᵢ = ∫ hᵢ F dx,    ∂wᵢ/∂θⱼ = δᵢⱼ ∫ hᵢ (Σ hₖ) F dx − ∫ hᵢ hⱼ F dx.

All contributors use the same product F, so the cost is linear in their number (Cotton, 2021). The integrands
are smooth and vanish at both ends, so a uniform grid converges exponentially.
"""

import math
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.jit import kernel
from forecomb.race._kernels.normal import MAX_Z, compute_density_and_cdf
from forecomb.race._kernels.simd import (
    FLOAT64_LANES,
    LANE_INDICES,
    broadcast,
    get_last_lane,
    load,
    multiply_add,
    store,
    sum_lanes,
)

# Numerical settings, which are not fitted to data.
# Smaller positive weights are calibrated as this value, which keeps the integrands from underflowing.
_MIN_WEIGHT = 1e-250
# Integration stops where the integrand falls below this fraction of its integral.
_RELATIVE_TOLERANCE = 1e-11
# A calibration with a larger step tolerance than this uses a coarse grid.
_COARSE_GRID_TOLERANCE = 1e-3
# The spacing of the coarse grid, relative to the default.
_COARSE_GRID_FACTOR = 1.7
_MAX_NEWTON_STEPS = 60
# For n contributors, the grid spacing is _SPACING_SCALE / (log n + _SPACING_LOG_OFFSET).
_SPACING_SCALE = 0.9
_SPACING_LOG_OFFSET = 0.7
# The grid starts where the upper tail of the maximum is about exp(−_TAIL_EXPONENT).
_TAIL_EXPONENT = 21
# The race at a factor node has an error of exp(−e), e = max(_MAX_ERROR_EXPONENT + log weight, the minimum).
_MAX_ERROR_EXPONENT = 25.0
_MIN_ERROR_EXPONENT = 4.0
# At a factor node, this value over e replaces _SPACING_SCALE.
_NODE_SPACING_SCALE = 24


class FactorQuadrature(NamedTuple):
    """A factor model of the noise, and a quadrature rule over its factors."""

    loadings: Floats
    """Shape (n_contributors, rank)."""
    residual_stds: Floats
    """Shape (n_contributors,)."""
    nodes: Floats
    """Shape (n_nodes, rank)."""
    node_weights: Floats
    """Shape (n_nodes,)."""


@kernel
def integrate_race(
    abilities: Floats, count: int, workspace: Floats, substitution_rates: Floats | None, coarseness: float
) -> float:
    """Race the first `count` of `abilities`, and return the expected maximum performance.

    `workspace` has shape (3, n_contributors, FLOAT64_LANES). On return, `workspace[0, i]` sums to wᵢ and
    `workspace[1, i]` to ∫ hᵢ (Σ hₖ) F dx. If given, `substitution_rates` has ∫ hᵢ hⱼ F dx added below its
    diagonal. A `coarseness` of 1 gives about 11 digits; a larger value is faster and less accurate.
    """
    max_ability, weakest = abilities[0], 0
    slope_offset = workspace.shape[1] * FLOAT64_LANES
    hazard_offset = 2 * slope_offset
    for i in range(count):
        max_ability = max(max_ability, abilities[i])
        weakest = i if abilities[i] < abilities[weakest] else weakest
        store(workspace, i * FLOAT64_LANES, broadcast(0.0))
        store(workspace, slope_offset + i * FLOAT64_LANES, broadcast(0.0))
    # The maximum of more contributors has a smaller variance and a higher mean.
    spacing = coarseness * _SPACING_SCALE / (math.log(count) + _SPACING_LOG_OFFSET)
    upper_node = math.sqrt(2 * (math.log(count) + _TAIL_EXPONENT / coarseness))
    tolerance = _RELATIVE_TOLERANCE ** (1 / coarseness)
    expected_excess = broadcast(0.0)
    while upper_node > -MAX_Z:
        nodes = multiply_add(load(LANE_INDICES, 0), -spacing, upper_node)
        weighted_cdf, hazard_sum = broadcast(spacing), broadcast(0.0)
        for i in range(count):
            density, cdf = compute_density_and_cdf(nodes - (abilities[i] - max_ability))
            hazard = density / cdf
            store(workspace, hazard_offset + i * FLOAT64_LANES, hazard)
            weighted_cdf = weighted_cdf * cdf
            hazard_sum = hazard_sum + hazard
        expected_excess = multiply_add(nodes, weighted_cdf * hazard_sum, expected_excess)
        for i in range(count):
            offset = i * FLOAT64_LANES
            wins = load(workspace, hazard_offset + offset) * weighted_cdf
            store(workspace, offset, load(workspace, offset) + wins)
            slopes = multiply_add(wins, hazard_sum, load(workspace, slope_offset + offset))
            store(workspace, slope_offset + offset, slopes)
            if substitution_rates is not None:
                for j in range(i):
                    other_hazard = load(workspace, hazard_offset + j * FLOAT64_LANES)
                    substitution_rates[i, j] += sum_lanes(wins * other_hazard)
        upper_node -= FLOAT64_LANES * spacing
        # The weakest contributor's integrand is log-concave and has the lowest mode, so it vanishes last.
        integrand = get_last_lane(load(workspace, hazard_offset + weakest * FLOAT64_LANES) * weighted_cdf)
        integral = sum_lanes(load(workspace, weakest * FLOAT64_LANES))
        if integrand < tolerance * integral or get_last_lane(weighted_cdf) == 0:
            break
    return max_ability + sum_lanes(expected_excess)


@kernel
def race_rows(abilities: Floats, temperature: float, shares: Floats) -> None:
    """Write the win probabilities of `abilities / temperature` (n_races, n_contributors) to `shares`."""
    size = abilities.shape[1]
    workspace = np.empty((3, size, FLOAT64_LANES))
    relative_abilities, wins, active_indices = np.empty(size), np.empty(size), np.empty(size, np.int64)
    for race in range(len(abilities)):
        max_ability, active_count = -np.inf, 0
        for i in range(size):
            max_ability = max(max_ability, abilities[race, i])
        for i in range(size):
            shares[race, i] = 0.0
            relative_ability = (abilities[race, i] - max_ability) / temperature
            if relative_ability > -2 * MAX_Z:
                relative_abilities[active_count] = relative_ability
                active_indices[active_count] = i
                active_count += 1
        integrate_race(relative_abilities, active_count, workspace, None, 1.0)
        total_wins = 0.0
        for i in range(active_count):
            wins[i] = sum_lanes(load(workspace, i * FLOAT64_LANES))
            total_wins += wins[i]
        for i in range(active_count):
            shares[race, active_indices[i]] = wins[i] / total_wins


@kernel
def calibrate_rows(weights: Floats, tolerance: float, abilities: Floats) -> None:
    """Write the zero-mean abilities that reproduce `weights` (n_races, n_contributors) to `abilities`.

    This is a diagonal Newton iteration on the log weights, which stops at a step below `tolerance`.
    """
    size = weights.shape[1]
    workspace, targets, estimates = np.empty((3, size, FLOAT64_LANES)), np.empty(size), np.empty(size)
    coarseness = _COARSE_GRID_FACTOR if tolerance > _COARSE_GRID_TOLERANCE else 1.0
    for race in range(len(weights)):
        max_weight, target_sum, active_count = 0.0, 0.0, 0
        for i in range(size):
            max_weight = max(max_weight, weights[race, i])
        for i in range(size):
            if weights[race, i] > 0:
                targets[active_count] = max(weights[race, i] / max_weight, _MIN_WEIGHT)
                target_sum += targets[active_count]
                active_count += 1
        # The initial estimate solves log w = slope·θ − 0.375·θ², relative to the largest weight.
        slope = math.sqrt(2 * math.log(target_sum) + 0.5)
        for i in range(active_count):
            estimates[i] = (slope - math.sqrt(slope * slope - 1.5 * math.log(targets[i]))) / 0.75
            targets[i] /= target_sum
        for _ in range(_MAX_NEWTON_STEPS):
            integrate_race(estimates, active_count, workspace, None, coarseness)
            max_step = 0.0
            for i in range(active_count):
                share = sum_lanes(load(workspace, i * FLOAT64_LANES))
                share_slope = sum_lanes(load(workspace, (size + i) * FLOAT64_LANES))
                step = math.log(targets[i] / share) * share / share_slope
                estimates[i] += step
                max_step = max(max_step, abs(step))
            if max_step < tolerance:
                break
        mean = 0.0
        for i in range(active_count):
            mean += estimates[i] / active_count
        active_index = 0
        for i in range(size):
            abilities[race, i] = -np.inf
            if weights[race, i] > 0:
                abilities[race, i] = estimates[active_index] - mean
                active_index += 1


@kernel
def accumulate_node_races(relative_abilities: Floats, quadrature: FactorQuadrature, sums: Floats) -> float:
    """Add the weighted independent race at each factor node to `sums`, and return Σ node_weight·G.

    `sums` (2, n_contributors, FLOAT64_LANES) has the layout of `workspace[:2]` in `integrate_race`.
    """
    loadings, residual_stds, nodes, node_weights = quadrature
    size = len(relative_abilities)
    slope_offset = size * FLOAT64_LANES
    means, hazards = np.empty(size), np.empty(size * FLOAT64_LANES)
    active_indices = np.empty(size, np.int64)
    min_std, expected_maximum = residual_stds.min(), broadcast(0.0)
    for node in range(len(nodes)):
        # A node with a small weight needs fewer digits, so its grid is coarser and shorter.
        error_exponent = max(_MAX_ERROR_EXPONENT + math.log(node_weights[node]), _MIN_ERROR_EXPONENT)
        spacing = min_std * _NODE_SPACING_SCALE / (math.log(size) + _SPACING_LOG_OFFSET) / error_exponent
        max_z, upper_point = math.sqrt(2 * (error_exponent + 2)), -np.inf
        for i in range(size):
            means[i] = relative_abilities[i]
            for factor in range(nodes.shape[1]):
                means[i] += loadings[i, factor] * nodes[node, factor]
            upper_point = max(upper_point, means[i] + max_z * residual_stds[i])
        remaining_probability = 1.0
        while remaining_probability > math.exp(-error_exponent):
            points = multiply_add(load(LANE_INDICES, 0), -spacing, upper_point)
            upper_point -= FLOAT64_LANES * spacing
            active_count = 0
            for i in range(size):
                active_indices[active_count] = i
                active_count += means[i] + max_z * residual_stds[i] > upper_point
            maximum_cdf, hazard_sum = broadcast(1.0), broadcast(0.0)
            for index in range(active_count):
                inverse_std = 1 / residual_stds[active_indices[index]]
                density, cdf = compute_density_and_cdf((points - means[active_indices[index]]) * inverse_std)
                hazard = density * inverse_std / cdf
                store(hazards, index * FLOAT64_LANES, hazard)
                maximum_cdf = maximum_cdf * cdf
                hazard_sum = hazard_sum + hazard
            remaining_probability = get_last_lane(maximum_cdf)
            weighted_cdf = maximum_cdf * (spacing * node_weights[node])
            expected_maximum = multiply_add(points, weighted_cdf * hazard_sum, expected_maximum)
            for index in range(active_count):
                offset = active_indices[index] * FLOAT64_LANES
                wins = load(hazards, index * FLOAT64_LANES) * weighted_cdf
                store(sums, offset, load(sums, offset) + wins)
                slopes = multiply_add(wins, hazard_sum, load(sums, slope_offset + offset))
                store(sums, slope_offset + offset, slopes)
    return sum_lanes(expected_maximum)
