"""The interface of a race solver: a noise distribution bound to the contributors of a batch of races."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.threads import run_in_chunks

# Numerical settings, which are not fitted to data.
# The step tolerance of a calibration for a solver without sampling error.
EXACT_TOLERANCE = 1e-9
# Sampled races process about this many values at a time, which bounds their memory use.
BLOCK_VALUE_COUNT = 2**20
# Each thread's task has at least this many contributors, which take some hundred microseconds.
_MIN_CONTRIBUTORS_PER_TASK = 512
# Gauss-Legendre nodes in each interval of the Aumann-Shapley path.
_PATH_NODE_COUNT = 12


class SubstitutionRates(NamedTuple):
    """The off-diagonal Jacobian of a race between clusters of exact duplicates."""

    cluster_indices: Ints
    """Each contributor's cluster; −1 if it is inactive or has a lower ability than its duplicate."""
    rates: Floats
    """−∂wᵣ/∂θₛ, of shape (n_clusters, n_clusters), with a zero diagonal."""


class RaceSolver(ABC):
    """Methods take validated arrays: a batch (n_races, n_contributors), or one row and its `race_index`.

    A contributor with ability −inf, or with weight 0, is inactive.
    """

    @property
    def calibration_tolerance(self) -> float:
        """The step in ability below which a calibration for this solver may stop."""
        return EXACT_TOLERANCE

    @abstractmethod
    def compute_shares(self, abilities: Floats, temperature: float) -> Floats:
        """Return the win probabilities W(abilities / temperature) of a batch."""

    @abstractmethod
    def calibrate(self, weights: Floats) -> Floats:
        """Return the zero-mean abilities W⁻¹(weights) of a batch."""

    @abstractmethod
    def compute_potential(self, race_index: int, abilities: Floats) -> float:
        """Return the expected maximum performance of one race."""

    @abstractmethod
    def compute_substitution_rates(self, race_index: int, abilities: Floats) -> SubstitutionRates: ...

    @abstractmethod
    def add_outside_option(self) -> RaceSolver:
        """Return a solver with one more contributor, in the last position, independent of the others."""

    def select_race(self, race_index: int) -> RaceSolver:
        """Return the solver for one race of the batch."""
        return self

    def compute_path_shares(self, race_index: int, abilities: Floats) -> Floats:
        """Return ∫₀¹ W(tθ) dt by Gauss-Legendre quadrature.

        The intervals halve toward t = 0, where W changes fastest.
        """
        relative_abilities = abilities - abilities.max()
        halving_count = int(np.log2(1 - relative_abilities[relative_abilities > -np.inf].min()))
        nodes, node_weights = np.polynomial.legendre.leggauss(_PATH_NODE_COUNT)
        solver = self.select_race(race_index)
        shares = np.zeros_like(abilities)
        for low, high in pairwise([0, *0.5 ** np.arange(halving_count, -1, -1)]):
            t = low + (high - low) * (nodes + 1) / 2
            node_shares = solver.compute_shares(t[:, None] * relative_abilities, 1.0)
            shares += (high - low) / 2 * (node_weights[:, None] * node_shares).sum(axis=0)
        return shares


def run_race_slices(process: Callable[[slice], object], batch: Floats) -> None:
    """Call `process` in parallel on slices that cover the races of `batch` (n_races, n_contributors)."""
    min_race_count = _MIN_CONTRIBUTORS_PER_TASK // batch.shape[1]
    run_in_chunks(lambda start, stop: process(slice(start, stop)), len(batch), min_chunk_size=min_race_count)


def slice_parameters(parameters: Floats, races: slice) -> Floats:
    """Return `parameters[races]`, or all of `parameters` if its leading axis of length 1 is shared."""
    return parameters if len(parameters) == 1 else parameters[races]
