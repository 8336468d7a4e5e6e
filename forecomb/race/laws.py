"""The noise distributions, passed as `law=`. Their parameters are shared by a batch or given per race."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from forecomb.arrays import Floats
from forecomb.checks import check_count, check_number
from forecomb.errors import InputError
from forecomb.race._kernels.dense import CORRELATION_TOLERANCE, DUPLICATE_TOLERANCE, is_correlation
from forecomb.race.blas import limit_blas_threads
from forecomb.race.conditional import ConditionalSolver
from forecomb.race.correlated import CorrelatedSolver, make_correlation_error
from forecomb.race.factor import FactorSolver, compute_implied_correlations
from forecomb.race.independent import IndependentSolver
from forecomb.race.inputs import (
    MAX_CORRELATED_CONTRIBUTORS,
    MAX_FACTOR_CONTRIBUTORS,
    parse_draw_count,
    to_float_array,
    to_matrix_batch,
    validate_contributor_count,
    validate_draw_memory,
    validate_non_negative,
)
from forecomb.race.samples import EmpiricalSolver
from forecomb.race.solver import RaceSolver

MAX_DF = 1e6
MAX_PRECISE_CONTRIBUTORS = 200
MAX_RANK = 1_000
# Up to this many contributors, the race on the implied correlation matrix is faster than a factor grid.
_MAX_DENSE_FACTOR_CONTRIBUTORS = 64
# A loss whose standard deviation is below this fraction of its maximum is constant up to rounding.
_MIN_RELATIVE_STD = 1e-14


class Law(ABC):
    """The base class of the noise distributions, any of which can be passed as `law=`."""

    @abstractmethod
    def _build_solver(
        self, corr: Floats | None, race_count: int, contributor_count: int, draw_count: int | None
    ) -> RaceSolver: ...


@dataclass(frozen=True)
class Gaussian(Law):
    """Gaussian noise, η ~ N(0, corr), which is independent if `corr` is None. This is the default law.

    Parameters
    ----------
    precise : bool
        Compute each share of a correlated race by GHK integration (Geweke, Hajivassiliou and Keane) instead
        of counting wins. The error is about 100 times smaller, at some tens of times the cost.

    Examples
    --------
    >>> from forecomb import race
    >>> race.win_probabilities([1, 0], [[1, 0.5], [0.5, 1]], law=race.Gaussian(precise=True)).round(4)
    array([0.8413, 0.1587])
    """

    precise: bool = field(default=False, kw_only=True)

    def _build_solver(
        self, corr: Floats | None, race_count: int, contributor_count: int, draw_count: int | None
    ) -> RaceSolver:
        if corr is None:
            return IndependentSolver()
        if not self.precise:
            return CorrelatedSolver(corr, draw_count)
        validate_contributor_count(
            contributor_count, MAX_PRECISE_CONTRIBUTORS, "Gaussian(precise=True)", "Increase draws instead."
        )
        return ConditionalSolver(corr, draw_count)


@dataclass(frozen=True)
class StudentT(Law):
    """Multivariate Student-t noise, η = z / √(u / df), with z ~ N(0, corr) and one u ~ χ²(df) per draw.

    Parameters
    ----------
    df : float
        The degrees of freedom, from 1 to 1,000,000. Smaller values give heavier tails.

    Examples
    --------
    >>> from forecomb import race
    >>> race.win_probabilities([1, 0], law=race.StudentT(1)).round(1)
    array([0.7, 0.3])
    """

    df: float

    def __post_init__(self) -> None:
        check_number("df", self.df, 1, MAX_DF, required=True)

    def _build_solver(
        self, corr: Floats | None, race_count: int, contributor_count: int, draw_count: int | None
    ) -> RaceSolver:
        validate_contributor_count(contributor_count, MAX_CORRELATED_CONTRIBUTORS, "StudentT")
        if corr is None:
            corr = np.eye(contributor_count)[None]
        return CorrelatedSolver(corr, draw_count, float(self.df))


@dataclass(frozen=True)
class LowRank(Law):
    """Gaussian noise with the leading principal components of `corr`. Exact duplicates stay duplicates.

    The off-diagonal correlations are those of Σₖ λₖ uₖ uₖᵀ, over the `rank` largest eigenvalues λₖ.

    Parameters
    ----------
    rank : int
        The number of principal components.

    Examples
    --------
    >>> from forecomb import race
    >>> near_duplicates = [[1, 0.99, 0], [0.99, 1, 0], [0, 0, 1]]
    >>> race.tilt([0.25, 0.25, 0.5], near_duplicates, law=race.LowRank(1)).round(1)
    array([0.2, 0.2, 0.6])
    """

    rank: int

    def __post_init__(self) -> None:
        check_count("rank", self.rank, MAX_CORRELATED_CONTRIBUTORS, required=True)

    def _build_solver(
        self, corr: Floats | None, race_count: int, contributor_count: int, draw_count: int | None
    ) -> RaceSolver:
        if corr is None:
            raise InputError("LowRank requires corr, but corr is None. Pass corr, or use Factor(loadings).")
        for race_index, matrix in enumerate(corr):
            if not is_correlation(matrix, np.zeros(contributor_count)):
                raise make_correlation_error(matrix, race_index if len(corr) > 1 else None)
        # A contributor that is uncorrelated with all others needs no component.
        is_correlated = np.count_nonzero(corr, axis=2) > 1
        with limit_blas_threads(contributor_count):
            eigenvalues, eigenvectors = np.linalg.eigh(corr * is_correlated[..., None])
        loadings = (eigenvectors * np.sqrt(eigenvalues.clip(0))[:, None])[:, :, -self.rank :]
        # With an indefinite matrix, the components can explain more than a contributor's unit variance.
        loadings /= np.maximum(np.linalg.norm(loadings, axis=2, keepdims=True), 1)
        is_duplicate = corr >= 1 - DUPLICATE_TOLERANCE
        return CorrelatedSolver(
            np.where(is_duplicate, 1.0, compute_implied_correlations(loadings)), draw_count
        )


class Factor(Law):
    """Gaussian factor noise of unit variance, ηᵢ = vᵢ·f + √(1 − |vᵢ|²) εᵢ, with standard normal f and ε.

    The off-diagonal correlations are those of V Vᵀ, and the cost is linear in the number of contributors.

    Parameters
    ----------
    loadings : array of shape (n_contributors, rank) or (n_races, n_contributors, rank)
        V. Each row vᵢ has a norm of at most 1.

    Examples
    --------
    >>> from forecomb import race
    >>> race.win_probabilities([0, 0, 0], law=race.Factor([[1], [1], [0]])).round(2)
    array([0.25, 0.25, 0.5 ])
    """

    def __init__(self, loadings: ArrayLike) -> None:
        self.loadings = to_float_array(loadings, "loadings")
        if self.loadings.ndim not in (2, 3) or not 1 <= self.loadings.shape[-1] <= MAX_RANK:
            raise InputError(
                f"loadings must have one row per contributor and 1 to {MAX_RANK:,} columns, "
                f"not shape {self.loadings.shape}."
            )
        squared_norms = np.square(self.loadings).sum(axis=-1)
        if not (squared_norms <= 1 + CORRELATION_TOLERANCE).all():
            raise InputError(
                "loadings must be finite, and each row's sum of squares must be at most 1, "
                f"not {squared_norms.max():.7g}."
            )

    def _build_solver(
        self, corr: Floats | None, race_count: int, contributor_count: int, draw_count: int | None
    ) -> RaceSolver:
        _raise_if_corr_given(corr, self)
        rank = self.loadings.shape[-1]
        loadings = to_matrix_batch(self.loadings, "loadings", race_count, (contributor_count, rank))
        if contributor_count <= _MAX_DENSE_FACTOR_CONTRIBUTORS:
            return CorrelatedSolver(compute_implied_correlations(loadings), draw_count)
        validate_contributor_count(contributor_count, MAX_FACTOR_CONTRIBUTORS, "Factor")
        validate_draw_memory(draw_count, rank)
        return FactorSolver(loadings, draw_count)


class Draws(Law):
    """The empirical distribution of given noise draws, which are not rescaled. Higher values are better.

    Parameters
    ----------
    noise : array of shape (n_draws, n_contributors) or (n_races, n_draws, n_contributors)
        NaN excludes a contributor from a draw, so rows of NaN can pad windows of different lengths.
    weights : array of shape (n_draws,) or (n_races, n_draws), optional
        The non-negative weight of each draw.

    Examples
    --------
    >>> from forecomb import race
    >>> race.win_probabilities([1, 0], law=race.Draws([[0, 0.5], [0, 2]]))
    array([0.5, 0.5])
    """

    def __init__(self, noise: ArrayLike, *, weights: ArrayLike | None = None) -> None:
        self.noise = to_float_array(noise, "The draws")
        if self.noise.ndim not in (2, 3) or 0 in self.noise.shape[-2:]:
            raise InputError(
                "The draws must have shape (n_draws, n_contributors) or (n_races, n_draws, n_contributors), "
                f"not {self.noise.shape}."
            )
        if np.isinf(self.noise).any():
            raise InputError("The draws must be finite, or NaN where a contributor is missing, not infinite.")
        draw_count = self.noise.shape[-2]
        self.weights = np.ones(draw_count) if weights is None else to_float_array(weights, "weights")
        if self.weights.shape not in (self.noise.shape[:-1], (draw_count,)):
            raise InputError(f"weights must have shape {self.noise.shape[:-1]}, not {self.weights.shape}.")
        validate_non_negative(self.weights, "weights")

    @classmethod
    def of_losses(cls, losses: ArrayLike, *, weights: ArrayLike | None = None) -> Draws:
        """Convert a window of losses L to noise, ηᵢ = (mean(Lᵢ) − Lᵢ) / std(Lᵢ) for each contributor i.

        A missing loss is imputed by the contributor's mean, and a row without losses is padding.

        Parameters
        ----------
        losses : array of shape (n_draws, n_contributors) or (n_races, n_draws, n_contributors)
            Lower values are better, and NaN is missing.
        weights : array of shape (n_draws,) or (n_races, n_draws), optional
            The non-negative weight of each draw, which also applies to the mean and the standard deviation.

        Examples
        --------
        >>> from forecomb import race
        >>> race.Draws.of_losses([[1, 30], [3, 10]]).noise.round(2)
        array([[ 1., -1.],
               [-1.,  1.]])
        """
        window = cls(losses, weights=weights)
        tiny = np.finfo(float).tiny
        is_present = ~np.isnan(window.noise)
        draw_weights = window.weights[..., None] * is_present
        draw_weights /= np.maximum(draw_weights.sum(axis=-2, keepdims=True), tiny)
        # Dividing by the maximum first keeps the squares from overflowing.
        scaled_losses = np.where(is_present, window.noise, 0.0)
        scaled_losses /= np.maximum(np.abs(scaled_losses).max(axis=-2, keepdims=True), tiny)
        means = (draw_weights * scaled_losses).sum(axis=-2, keepdims=True)
        noise = (means - scaled_losses) * is_present
        stds = np.sqrt((draw_weights * noise**2).sum(axis=-2, keepdims=True))
        noise /= np.where(stds > _MIN_RELATIVE_STD, stds, np.inf)
        return cls(np.where(is_present.any(axis=-1, keepdims=True), noise, np.nan), weights=window.weights)

    def _build_solver(
        self, corr: Floats | None, race_count: int, contributor_count: int, draw_count: int | None
    ) -> RaceSolver:
        _raise_if_corr_given(corr, self)
        if draw_count is not None:
            raise InputError("law=Draws(...) uses all of its own draws, so draws must be None.")
        noise = to_matrix_batch(
            self.noise, "The draws", race_count, (self.noise.shape[-2], contributor_count)
        )
        return EmpiricalSolver(noise, np.atleast_2d(self.weights))


def _raise_if_corr_given(corr: Floats | None, law: Law) -> None:
    if corr is not None:
        raise InputError(f"law={type(law).__name__}(...) defines the correlations, so corr must be None.")


def build_solver(batch: Floats, corr: ArrayLike | None, law: Law | None, draws: int | None) -> RaceSolver:
    """Validate `corr`, `law` and `draws`, and build the solver for `batch` (n_races, n_contributors)."""
    race_count, contributor_count = batch.shape
    if not (law is None or isinstance(law, Law)):
        raise InputError(f"law must be a Law, such as Gaussian() or StudentT(5), not {law!r}.")
    matrices = None
    if corr is not None:
        validate_contributor_count(
            contributor_count, MAX_CORRELATED_CONTRIBUTORS, "A race with corr", "Use law=Factor(loadings)."
        )
        matrix_shape = (contributor_count, contributor_count)
        matrices = to_matrix_batch(to_float_array(corr, "corr"), "corr", race_count, matrix_shape)
    return (law or Gaussian())._build_solver(matrices, race_count, contributor_count, parse_draw_count(draws))
