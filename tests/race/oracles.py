"""Reference implementations of the race, from closed forms and SciPy, and correlation matrices to test on."""

import numpy as np
from scipy import integrate, stats
from scipy.special import log_ndtr


def make_random_corr(rng, size, row_count=24, common_loading=1.0):
    """Return a sample correlation matrix with one common factor. It is singular if `row_count <= size`."""
    return np.corrcoef(rng.normal(size=(size, row_count)) + common_loading * rng.normal(size=row_count))


def select_contributors(corr, indices):
    """Return the correlations of the contributors at `indices`. A repeated index is an exact duplicate."""
    return corr[np.ix_(indices, indices)]


def integrate_share(abilities, index):
    """Compute one independent win probability by adaptive quadrature around the mode of its integrand."""
    other_abilities, counts = np.unique(np.delete(abilities, index), return_counts=True)

    def compute_log_integrand(x):
        return stats.norm.logpdf(x - abilities[index]) + (log_ndtr(x - other_abilities) * counts).sum()

    mode = max(np.linspace(abilities[index] - 3, abilities.max() + 6, 40), key=compute_log_integrand)
    share, _ = integrate.quad(
        lambda x: np.exp(compute_log_integrand(x)), mode - 9, mode + 9, points=[mode], epsabs=0, epsrel=1e-10
    )
    return share


def compute_orthant_shares(abilities, corr, df=None):
    """Compute win probabilities with SciPy, as orthant probabilities of the performance differences."""
    identity, shares = np.eye(len(abilities)), []
    for winner in range(len(abilities)):
        differences = np.delete(identity - identity[winner], winner, axis=0)
        covariance, bounds = differences @ corr @ differences.T, -differences @ abilities
        if df is None:
            distribution = stats.multivariate_normal(cov=covariance, allow_singular=True, seed=0)
            shares.append(distribution.cdf(bounds))
        else:
            distribution = stats.multivariate_t(shape=covariance, df=df)
            shares.append(distribution.cdf(bounds, maxpts=20_000, random_state=0))
    return np.array(shares)


def simulate_shares(rng, abilities, corr, draw_count):
    eigenvalues, eigenvectors = np.linalg.eigh(corr)
    loadings = (eigenvectors * np.sqrt(eigenvalues.clip(0))).astype(np.float32)
    noise = rng.standard_normal((draw_count, len(corr)), np.float32) @ loadings.T
    winners = (noise + abilities.astype(np.float32)).argmax(axis=1)
    return np.bincount(winners, minlength=len(corr)) / draw_count


def compute_central_differences(function, point, step):
    offsets = step * np.eye(len(point))
    return np.array(
        [(function(point + offset) - function(point - offset)) / (2 * step) for offset in offsets]
    ).T
