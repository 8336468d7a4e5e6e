"""Scaling and eigendecomposition of stacks of positive semidefinite matrices."""

from typing import NamedTuple

import numpy as np

from forecomb.arrays import Bools, Floats

# An eigenvalue of at most this fraction of the largest one is treated as 0.
RANK_TOLERANCE = 1e-12
# The lower bound on quantities that must be positive.
MIN_POSITIVE = 1e-300


class Eigendecomposition(NamedTuple):
    eigenvalues: Floats
    """Shape (n_problems, n_variables), ascending."""
    eigenvectors: Floats
    """Shape (n_problems, n_variables, n_variables), one eigenvector per column."""
    is_null: Bools
    """Shape (n_problems, n_variables): whether the eigenvalue is 0 within `RANK_TOLERANCE`."""


def compute_eigendecomposition(matrices: Floats) -> Eigendecomposition:
    """Decompose symmetric `matrices` (n_problems, n_variables, n_variables)."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    is_null = eigenvalues <= RANK_TOLERANCE * np.maximum(eigenvalues[:, -1:], MIN_POSITIVE)
    return Eigendecomposition(eigenvalues, eigenvectors, is_null)


def equilibrate_matrices(matrices: Floats, is_active: Bools) -> tuple[Floats, Floats]:
    """Return D M D with a unit diagonal for each M in `matrices`, and diag(D) (n_problems, n_variables).

    An inactive variable gets the factor 0 and a row of the identity matrix. Without this scaling, one model
    with very large errors would consume the precision of the others.
    """
    norms = np.sqrt(np.einsum("pii->pi", matrices))
    min_norm = find_min_positive(norms, is_active)
    factors = is_active / np.where(norms > 0, norms, np.where(min_norm < np.inf, min_norm, 1))
    scaled = matrices * factors[:, :, None] * factors[:, None, :]
    np.einsum("pii->pi", scaled)[~is_active] = 1
    return scaled, factors


def find_min_positive(values: Floats, is_active: Bools) -> Floats:
    """Return the smallest positive, active entry (n_problems, 1) of each row of `values`, or infinity."""
    return np.where(is_active & (values > 0), values, np.inf).min(axis=1, keepdims=True)


def multiply_vectors(matrices: Floats, vectors: Floats) -> Floats:
    """Return M v for each matrix M (n_problems, n, n) and vector v (n_problems, n)."""
    return np.einsum("pij,pj->pi", matrices, vectors)


def project_vectors(bases: Floats, vectors: Floats) -> Floats:
    """Return Bᵀ v for each basis B (n_problems, n, n) and vector v (n_problems, n)."""
    return np.einsum("pij,pi->pj", bases, vectors)
