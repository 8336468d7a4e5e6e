"""Solvers that work on an explicit sample of the noise."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.errors import InputError
from forecomb.race.inputs import MAX_JACOBIAN_CONTRIBUTORS, validate_contributor_count
from forecomb.race.solver import RaceSolver, SubstitutionRates, run_race_slices, slice_parameters
from forecomb.race.transport import fit_abilities
from forecomb.race.wins import (
    NO_DRAWS_MESSAGE,
    accumulate_path_wins,
    accumulate_wins,
    compute_relative_abilities,
    normalize_wins,
)


class NoiseBlock(NamedTuple):
    noise: Floats
    """Shape (n_draws, n_contributors). NaN excludes a contributor from a draw."""
    draw_weights: Floats
    """Shape (n_draws,)."""


class SamplingSolver(RaceSolver):
    """A solver that derives calibration, potential and path shares from `generate_noise`."""

    @abstractmethod
    def generate_noise(self, race_index: int, abilities: Floats) -> Iterator[NoiseBlock]:
        """Yield the draws of one race in blocks. They depend only on which `abilities` are −inf."""

    def calibrate(self, weights: Floats) -> Floats:
        validate_contributor_count(weights.shape[1], MAX_JACOBIAN_CONTRIBUTORS, "Calibration on draws")
        abilities = np.where(weights > 0, 0.0, -np.inf)
        for race_index, is_active in enumerate(weights > 0):
            noise_blocks, weight_blocks = [], []
            for block in self.generate_noise(race_index, abilities[race_index]):
                noise_blocks.append(block.noise[:, is_active])
                weight_blocks.append(block.draw_weights)
            abilities[race_index, is_active] = fit_abilities(
                np.concatenate(noise_blocks),
                np.concatenate(weight_blocks),
                weights[race_index, is_active],
                contributor_indices=np.flatnonzero(is_active),
            )
        return abilities

    def compute_potential(self, race_index: int, abilities: Floats) -> float:
        weighted_sum, weight_sum = 0.0, 0.0
        for noise, draw_weights in self.generate_noise(race_index, abilities):
            maxima = np.fmax.reduce(noise + abilities, axis=1)
            has_winner = maxima > -np.inf
            weighted_sum += (maxima[has_winner] * draw_weights[has_winner]).sum()
            weight_sum += draw_weights[has_winner].sum()
        if weight_sum == 0:
            raise InputError(f"{NO_DRAWS_MESSAGE}.")
        return float(weighted_sum / weight_sum)

    def compute_path_shares(self, race_index: int, abilities: Floats) -> Floats:
        wins = np.zeros_like(abilities)
        for noise, draw_weights in self.generate_noise(race_index, abilities):
            accumulate_path_wins(noise, draw_weights, compute_relative_abilities(abilities), wins)
        return normalize_wins(wins[None])[0]


@dataclass(frozen=True)
class EmpiricalSolver(SamplingSolver):
    """The race on draws that the user supplies."""

    noise: Floats
    """Shape (n_races or 1, n_draws, n_contributors)."""
    draw_weights: Floats
    """Shape (n_races or 1, n_draws)."""

    def compute_shares(self, abilities: Floats, temperature: float) -> Floats:
        relative_abilities = compute_relative_abilities(abilities, temperature)
        wins = np.zeros_like(abilities)

        def process_races(races: slice) -> None:
            noise = slice_parameters(self.noise, races)
            draw_weights = slice_parameters(self.draw_weights, races)
            accumulate_wins(noise, draw_weights, relative_abilities[races], wins[races])

        run_race_slices(process_races, abilities)
        return normalize_wins(wins)

    def generate_noise(self, race_index: int, abilities: Floats) -> Iterator[NoiseBlock]:
        noise = self.noise[race_index % len(self.noise)]
        yield NoiseBlock(noise, self.draw_weights[race_index % len(self.draw_weights)])

    def compute_substitution_rates(self, race_index: int, abilities: Floats) -> SubstitutionRates:
        raise InputError(
            "law=Draws(...) has no Jacobian, because its shares are piecewise constant. Use a continuous law."
        )

    def add_outside_option(self) -> RaceSolver:
        # The outside option has zero noise, and is excluded from padding draws, which it would always win.
        is_padding = np.isnan(self.noise).all(axis=2, keepdims=True)
        noise = np.concatenate([self.noise, np.where(is_padding, np.nan, 0.0)], axis=2)
        return EmpiricalSolver(noise, self.draw_weights)
