"""Calibration on a sample: the abilities with which each contributor wins its target fraction of the draws.

They minimize the convex function G(θ) − w·θ, which is piecewise linear on a sample. The maximum is therefore
smoothed to a log-sum-exp, minimized by damped Newton steps, and annealed. Newton's method follows the steep
direction between near duplicates, along which coordinate descent converges slowly.
"""

import math
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.errors import InputError
from forecomb.jit import kernel
from forecomb.race._kernels.dense import TIE_TOLERANCE
from forecomb.race.blas import limit_blas_threads
from forecomb.race.independent import IndependentSolver
from forecomb.race.wins import accumulate_wins, normalize_wins

# Numerical settings, which are not fitted to data.
# The scale of the log-sum-exp at each annealing stage, in standard deviations of the noise.
_SMOOTHING_SCHEDULE = 0.1 * 0.25 ** np.arange(12)
# Smaller targets, in draws, cannot be resolved by the sample.
_MIN_TARGET_DRAWS = 0.01
# Annealing stops when every share is within this many draws of its target.
_ANNEALING_TOLERANCE_DRAWS = 2
# A stage stops when every smoothed share is within this many draws of its target.
_NEWTON_TOLERANCE_DRAWS = 0.1
_MAX_NEWTON_STEPS = 60
_INITIAL_DAMPING = 0.1
_MIN_DAMPING = 1e-6
# The damping is divided by this after an accepted step.
_DAMPING_DECREASE = 4
# The damping is multiplied by this after a rejected step.
_DAMPING_INCREASE = 10
# Softmax terms with a lower logit are omitted.
_MIN_LOGIT = -30.0
# Smaller softmax terms are omitted from the Hessian.
_MIN_HESSIAN_TERM = 1e-6


class _Objective(NamedTuple):
    """The smoothed G(θ) − w·θ at one θ."""

    value: float
    negative_gradient: Floats
    hessian: Floats


def fit_abilities(noise: Floats, draw_weights: Floats, weights: Floats, contributor_indices: Ints) -> Floats:
    """Return zero-mean abilities for positive `weights`, given `noise` (n_draws, n_contributors).

    `contributor_indices` identify the contributors in error messages.
    """
    first_index_by_column: dict[bytes, int] = {}
    # Adding 0.0 normalizes −0.0.
    first_duplicates = np.array(
        [first_index_by_column.setdefault((column + 0.0).tobytes(), i) for i, column in enumerate(noise.T)]
    )
    weights = weights / weights.max()
    is_unequal = np.abs(weights - weights[first_duplicates]) > TIE_TOLERANCE * weights
    if is_unequal.any():
        index = is_unequal.argmax()
        first, second = contributor_indices[[first_duplicates[index], index]]
        raise InputError(
            f"Contributors {first} and {second} are exact duplicates, so their weights must be equal."
        )
    representatives, cluster_indices = np.unique(first_duplicates, return_inverse=True)
    targets = np.bincount(cluster_indices, weights) / weights.sum()
    is_used_draw = ~np.isnan(noise).all(axis=1) & (draw_weights > 0)
    draw_weights = normalize_wins(draw_weights[None, is_used_draw])[0]
    cluster_noise = np.ascontiguousarray(noise[np.ix_(is_used_draw, representatives)])
    abilities = _anneal_abilities(cluster_noise, draw_weights, targets)[cluster_indices]
    return abilities - abilities.mean()


def _anneal_abilities(noise: Floats, draw_weights: Floats, targets: Floats) -> Floats:
    """Return the abilities whose win frequencies are closest to `targets`. Standardizes `noise` in place."""
    max_draw_weight = draw_weights.max()
    noise -= np.nanmean(noise, axis=1, keepdims=True)
    noise_std = math.sqrt(np.nanmean(np.square(noise))) or 1.0
    noise /= noise_std
    clipped_targets = np.maximum(targets, _MIN_TARGET_DRAWS * draw_weights.mean())
    clipped_targets /= clipped_targets.sum()
    abilities = IndependentSolver().calibrate(clipped_targets[None])[0]
    best_abilities, min_error = abilities, np.inf
    for smoothing in _SMOOTHING_SCHEDULE:
        abilities = _minimize_objective(noise, draw_weights, clipped_targets, abilities, smoothing)
        wins = np.zeros((1, len(targets)))
        accumulate_wins(noise[None], draw_weights[None], abilities[None], wins)
        error = np.abs(wins[0] - targets).max()
        if error < min_error:
            best_abilities, min_error = abilities, error
        if error <= _ANNEALING_TOLERANCE_DRAWS * max_draw_weight:
            break
    # An exact solution has fewer tied draws than contributors, so a larger error means infeasible targets.
    if min_error > max(len(targets), _ANNEALING_TOLERANCE_DRAWS) * max_draw_weight:
        raise InputError(
            f"No abilities reproduce the weights on these draws: the smallest error is {min_error:.2g}."
        )
    return best_abilities * noise_std


def _minimize_objective(
    noise: Floats, draw_weights: Floats, targets: Floats, initial_abilities: Floats, smoothing: float
) -> Floats:
    def evaluate_objective(abilities: Floats) -> _Objective:
        shares, hessian = np.zeros(len(targets)), np.zeros((len(targets), len(targets)))
        potential = _compute_smoothed_potential(noise, draw_weights, abilities, smoothing, shares, hessian)
        return _Objective(potential - (targets * abilities).sum(), targets - shares, hessian)

    tolerance = _NEWTON_TOLERANCE_DRAWS * draw_weights.max()
    abilities, damping = initial_abilities, _INITIAL_DAMPING
    objective = evaluate_objective(abilities)
    for _ in range(_MAX_NEWTON_STEPS):
        if np.abs(objective.negative_gradient).max() < tolerance:
            break
        with limit_blas_threads(len(targets)):
            step = np.linalg.solve(
                objective.hessian + np.diag(damping * targets), objective.negative_gradient
            )
        candidate = evaluate_objective(abilities + step)
        if candidate.value < objective.value:
            abilities, objective = abilities + step, candidate
            damping = max(damping / _DAMPING_DECREASE, _MIN_DAMPING)
        else:
            damping *= _DAMPING_INCREASE
    return abilities


@kernel
def _compute_smoothed_potential(
    noise: Floats, draw_weights: Floats, abilities: Floats, smoothing: float, shares: Floats, hessian: Floats
) -> float:
    """Return the log-sum-exp potential, and add its gradient to `shares` and its Hessian to `hessian`."""
    size = len(abilities)
    indices, terms = np.empty(size, np.int64), np.empty(size)
    potential = 0.0
    for draw in range(len(noise)):
        maximum, term_count, term_sum = -np.inf, 0, 0.0
        for i in range(size):
            if abilities[i] + noise[draw, i] > maximum:
                maximum = abilities[i] + noise[draw, i]
        for i in range(size):
            difference = abilities[i] + noise[draw, i] - maximum
            if difference > _MIN_LOGIT * smoothing:
                indices[term_count] = i
                terms[term_count] = math.exp(difference / smoothing)
                term_sum += terms[term_count]
                term_count += 1
        potential += draw_weights[draw] * (maximum + smoothing * math.log(term_sum))
        for k in range(term_count):
            shares[indices[k]] += draw_weights[draw] * terms[k] / term_sum
            if terms[k] <= _MIN_HESSIAN_TERM:
                continue
            for m in range(k):
                if terms[m] > _MIN_HESSIAN_TERM:
                    rate = draw_weights[draw] * terms[k] * terms[m] / (term_sum * term_sum * smoothing)
                    for i, j in ((indices[k], indices[m]), (indices[m], indices[k])):
                        hessian[i, j] -= rate
                        hessian[i, i] += rate
    return potential
