"""Win counts on an explicit sample of noise. Rows are draws, and NaN excludes a contributor from a draw."""

import numpy as np

from forecomb.arrays import Floats
from forecomb.errors import InputError
from forecomb.jit import inner_kernel, kernel
from forecomb.race._kernels.dense import TIE_TOLERANCE
from forecomb.race.inputs import format_race_suffix

NO_DRAWS_MESSAGE = "No draw has a value for any active contributor"
_MIN_RELATIVE_ABILITY = -1e300


def compute_relative_abilities(abilities: Floats, temperature: float = 1.0) -> Floats:
    """Return (θ − max θ) / temperature along the last axis. Only inactive contributors get −inf."""
    with np.errstate(over="ignore"):
        relative_abilities = (abilities - abilities.max(axis=-1, keepdims=True)) / temperature
    return np.where(abilities > -np.inf, np.maximum(relative_abilities, _MIN_RELATIVE_ABILITY), -np.inf)


def normalize_wins(wins: Floats) -> Floats:
    """Normalize each row of `wins` (n_races, n_contributors) to sum to 1."""
    totals = wins.sum(axis=1, keepdims=True)
    if (is_empty := totals[:, 0] == 0).any():
        raise InputError(f"{NO_DRAWS_MESSAGE}{format_race_suffix(is_empty)}.")
    return wins / totals


@inner_kernel(forceinline=True)
def _is_duplicate(noise: float, other_noise: float, ability: float, other_ability: float) -> bool:
    return (noise == other_noise) & (abs(ability - other_ability) <= TIE_TOLERANCE)


@kernel
def accumulate_wins(noise: Floats, draw_weights: Floats, abilities: Floats, wins: Floats) -> None:
    """Add each draw's weight to its winner in `wins` (n_races, n_contributors). Ties split it equally.

    `noise` has shape (n_races or 1, n_draws, n_contributors), and `draw_weights` (n_races or 1, n_draws).
    """
    size = abilities.shape[1]
    tied_indices = np.empty(size, np.int64)
    for race in range(len(abilities)):
        race_abilities, race_noise = abilities[race], noise[race % len(noise)]
        weights = draw_weights[race % len(draw_weights)]
        for draw in range(len(race_noise)):
            best, second_best, winner = -np.inf, -np.inf, -1
            # Conditional expressions keep this loop free of branches.
            for i in range(size):
                performance = race_abilities[i] + race_noise[draw, i]
                lower = best if performance > best else performance
                second_best = lower if lower > second_best else second_best
                winner = i if performance > best else winner
                best = performance if performance > best else best
            if second_best < best - 2 * TIE_TOLERANCE:
                wins[race, winner] += weights[draw]
            elif winner >= 0:
                tied_count = 0
                for i in range(size):
                    tied_indices[tied_count] = i
                    tied_count += race_abilities[i] + race_noise[draw, i] == best or _is_duplicate(
                        race_noise[draw, i],
                        race_noise[draw, winner],
                        race_abilities[i],
                        race_abilities[winner],
                    )
                for index in range(tied_count):
                    wins[race, tied_indices[index]] += weights[draw] / tied_count


@kernel
def accumulate_path_wins(noise: Floats, draw_weights: Floats, abilities: Floats, wins: Floats) -> None:
    """Add to `wins` the length of t in [0, 1] over which each contributor has the maximum η + tθ.

    This traces the upper envelope of the lines, for each row of `noise` (n_draws, n_contributors).
    """
    size = len(abilities)
    for draw in range(len(noise)):
        draw_noise, leader = noise[draw], -1
        for i in range(size):
            if draw_noise[i] + abilities[i] > -np.inf and (leader < 0 or draw_noise[i] > draw_noise[leader]):
                leader = i
        start = 0.0
        while leader >= 0:
            end, next_leader, tied_count = 1.0, -1, 0
            for i in range(size):
                if _is_duplicate(draw_noise[i], draw_noise[leader], abilities[i], abilities[leader]):
                    tied_count += 1
                elif abilities[i] > abilities[leader]:
                    intersection = (draw_noise[leader] - draw_noise[i]) / (abilities[i] - abilities[leader])
                    if intersection < end:
                        end, next_leader = max(intersection, start), i
            for i in range(size):
                if _is_duplicate(draw_noise[i], draw_noise[leader], abilities[i], abilities[leader]):
                    wins[i] += draw_weights[draw] * (end - start) / tied_count
            start, leader = end, next_leader
