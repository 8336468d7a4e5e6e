"""The race under a full correlation matrix, Gaussian or Student-t, on one fixed set of draws."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.errors import InputError
from forecomb.race._kernels import dense
from forecomb.race._kernels.simd import FLOAT32_LANES, pack_blocks
from forecomb.race._kernels.sobol import generate_spherical
from forecomb.race.blas import limit_blas_threads
from forecomb.race.inputs import validate_draw_memory
from forecomb.race.samples import NoiseBlock, SamplingSolver
from forecomb.race.solver import (
    BLOCK_VALUE_COUNT,
    RaceSolver,
    SubstitutionRates,
    run_race_slices,
    slice_parameters,
)
from forecomb.race.ties import compute_tie_rates

# Numerical settings, which are not fitted to data.
# Default draw counts for up to 4, 10, 64 and more clusters. Each keeps the RMS error of the shares below that
# of 16,384 pseudorandom draws.
_CLUSTER_COUNT_BOUNDS = (4, 10, 64)
_DEFAULT_DRAW_COUNTS = np.array([4096, 8192, 16384, 32768])
# After a calibration step of this value over the draw count, the next moves a share by less than one draw.
_TOLERANCE_IN_DRAWS = 40


class FactorizedRace(NamedTuple):
    """One race between clusters of exact duplicates."""

    cluster_indices: Ints
    """Each contributor's cluster; −1 if it is inactive or has a lower ability than its duplicate."""
    abilities: Floats
    """Shape (n_clusters,)."""
    loadings: Floats
    """The loadings on independent draws, of shape (n_clusters, n_clusters − 1)."""


@lru_cache(8)
def _build_draw_table(contributor_count: int, draw_count: int | None, df: float | None) -> dense.DrawTable:
    if draw_count:
        draw_counts = np.full(contributor_count + 1, draw_count)
    else:
        draw_counts = _DEFAULT_DRAW_COUNTS[
            np.searchsorted(_CLUSTER_COUNT_BOUNDS, range(contributor_count + 1))
        ]
    dimension_count, point_count = contributor_count - 1, int(draw_counts[-1]) // 2
    rows = generate_spherical(dimension_count, point_count, df)
    return dense.DrawTable(pack_blocks(rows, (dimension_count, point_count)), draw_counts)


@dataclass(frozen=True)
class CorrelatedSolver(SamplingSolver):
    corr: Floats
    """Shape (n_races or 1, n_contributors, n_contributors). The kernels validate the entries they read."""
    draw_count: int | None = None
    df: float | None = None
    """The degrees of freedom of Student-t noise; None for Gaussian noise."""

    def __post_init__(self) -> None:
        validate_draw_memory(self.draw_count, self.corr.shape[1])

    @property
    def calibration_tolerance(self) -> float:
        return _TOLERANCE_IN_DRAWS / (self.draw_count or _DEFAULT_DRAW_COUNTS[0])

    def compute_shares(self, abilities: Floats, temperature: float) -> Floats:
        contributor_count = abilities.shape[1]
        draw_table = _build_draw_table(contributor_count, self.draw_count, self.df)
        shares, statuses = np.empty_like(abilities), np.empty(len(abilities), np.int64)

        def retry_indefinite(races: Ints) -> None:
            race_shares, race_statuses = shares[races], statuses[races]
            corr = repair_correlations(self.corr[races % len(self.corr)], is_used=race_shares > 0)
            dense.race_rows(abilities[races], corr, temperature, draw_table, True, race_shares, race_statuses)
            shares[races], statuses[races] = race_shares, race_statuses

        def process_races(races: slice) -> None:
            corr = slice_parameters(self.corr, races)
            indefinite_count = dense.race_rows(
                abilities[races], corr, temperature, draw_table, False, shares[races], statuses[races]
            )
            if indefinite_count:
                indefinite_races = races.start + np.flatnonzero(statuses[races] == dense.STATUS_INDEFINITE)
                batch_size = max(BLOCK_VALUE_COUNT // contributor_count**2, 1)
                for start in range(0, indefinite_count, batch_size):
                    retry_indefinite(indefinite_races[start : start + batch_size])

        run_race_slices(process_races, abilities)
        if statuses.any():
            race_index = int(statuses.argmax())
            raise self._make_error(race_index, abilities[race_index])
        return shares

    def factorize_race(self, race_index: int, abilities: Floats) -> FactorizedRace:
        """Cluster the duplicates of one race, and factorize the correlation matrix of the clusters."""
        corr, size = self.corr[race_index % len(self.corr)], len(abilities)
        if not dense.is_correlation(corr, abilities):
            raise self._make_error(race_index, abilities)
        clusters = dense.DuplicateClusters(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size))
        cluster_count = dense.cluster_duplicates(abilities, corr, clusters)
        upper = np.zeros((cluster_count, cluster_count + dense.COLUMN_PADDING))
        if not dense.factorize(corr, clusters.representatives, cluster_count, upper):
            is_used = np.isin(np.arange(size), clusters.representatives[:cluster_count])
            repaired = repair_correlations(corr[None], is_used[None])[0]
            dense.factorize(repaired, clusters.representatives, cluster_count, upper)
        loadings = np.triu(upper[:-1, :cluster_count], 1).T.copy()
        return FactorizedRace(clusters.cluster_indices, clusters.abilities[:cluster_count], loadings)

    def generate_noise(self, race_index: int, abilities: Floats) -> Iterator[NoiseBlock]:
        equal_abilities = np.where(abilities > -np.inf, 0.0, -np.inf)
        cluster_indices, _, loadings = self.factorize_race(race_index, equal_abilities)
        cluster_count = len(loadings)
        points, draw_counts = _build_draw_table(len(abilities), self.draw_count, self.df)
        points = points[: draw_counts[cluster_count] // (2 * FLOAT32_LANES), : cluster_count - 1]
        for batch in np.array_split(points, max(points.size // BLOCK_VALUE_COUNT, 1)):
            with limit_blas_threads(len(batch) * FLOAT32_LANES):
                cluster_noise = np.tensordot(batch, loadings, (1, 1)).reshape(-1, cluster_count)
            noise = cluster_noise.take(cluster_indices, axis=1)
            yield NoiseBlock(np.concatenate([noise, -noise]), np.ones(2 * len(noise)))

    def compute_potential(self, race_index: int, abilities: Floats) -> float:
        if self.df is not None and self.df <= 1:
            raise InputError(f"The potential is infinite for df={self.df:g}; df must be above 1.")
        return super().compute_potential(race_index, abilities)

    def compute_substitution_rates(self, race_index: int, abilities: Floats) -> SubstitutionRates:
        cluster_indices, cluster_abilities, loadings = self.factorize_race(race_index, abilities)
        rates = compute_tie_rates(cluster_abilities, loadings, self.draw_count, self.df)
        return SubstitutionRates(cluster_indices, rates)

    def add_outside_option(self) -> RaceSolver:
        corr = np.pad(self.corr, ((0, 0), (0, 1), (0, 1)))
        corr[:, -1, -1] = 1
        return replace(self, corr=corr)

    def _make_error(self, race_index: int, abilities: Floats) -> InputError:
        is_active = abilities > -np.inf
        corr = self.corr[race_index % len(self.corr)][np.ix_(is_active, is_active)]
        return make_correlation_error(corr, race_index if len(self.corr) > 1 else None)


def make_correlation_error(corr: Floats, race_index: int | None) -> InputError:
    """Return the error for a malformed `corr`, which names the first requirement that it violates."""
    if not np.isfinite(corr).all():
        requirement = "be finite; use 0 for the correlations of a constant contributor"
    elif np.abs(corr.diagonal() - 1).max() > dense.CORRELATION_TOLERANCE:
        requirement = "have a unit diagonal; convert a covariance matrix to correlations first"
    elif (max_magnitude := np.abs(corr).max()) > 1 + dense.CORRELATION_TOLERANCE:
        requirement = f"be between -1 and 1, but has an entry of magnitude {max_magnitude:.7g}"
    else:
        requirement = "be symmetric"
    name = "corr" if race_index is None else f"corr of race {race_index}"
    return InputError(f"{name} must {requirement}.")


def repair_correlations(corr: Floats, is_used: Bools) -> Floats:
    """Make the noise differences under `corr` (n_races, n, n) positive semidefinite where `is_used`.

    The negative eigenvalues of the double-centered matrix are set to 0. This is continuous, leaves a valid
    matrix unchanged, and keeps near duplicates highly correlated, unlike shrinkage toward the identity.
    """
    is_used_pair = is_used[:, :, None] & is_used[:, None, :]
    used_counts = is_used.sum(axis=1)[:, None, None]
    centered = np.where(is_used_pair, corr, 0.0)
    for axis in (1, 2):
        centered = (centered - centered.sum(axis=axis, keepdims=True) / used_counts) * is_used_pair
    with limit_blas_threads(corr.shape[1]):
        eigenvalues, eigenvectors = np.linalg.eigh(centered)
        covariance = (eigenvectors * eigenvalues.clip(0)[:, None]) @ eigenvectors.mT
    half_variances = covariance.diagonal(axis1=1, axis2=2) / 2
    repaired = 1 + covariance - half_variances[:, :, None] - half_variances[:, None, :]
    return np.where(is_used_pair, repaired, corr)
