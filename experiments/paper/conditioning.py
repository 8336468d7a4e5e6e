"""Claim: the Jacobian stays well conditioned when the covariance does not."""

import numpy as np
from study import print_table

from forecomb import race
from forecomb.arrays import Floats

CONTRIBUTOR_COUNT, DRAW_COUNT = 8, 2**18
WEIGHTS = np.arange(1, CONTRIBUTOR_COUNT + 1) / np.arange(1, CONTRIBUTOR_COUNT + 1).sum()


def compute_condition_number(abilities: Floats, corr: Floats) -> float:
    """Return the Jacobian's condition number on zero-sum shifts. A common shift is in its null space."""
    eigenvalues = np.linalg.eigvalsh(race.jacobian(abilities, corr, draws=DRAW_COUNT))
    return eigenvalues[-1] / eigenvalues[1]


def measure_conditioning(name: str, rho: float) -> list[str]:
    corr = np.eye(CONTRIBUTOR_COUNT)
    correlated_count = CONTRIBUTOR_COUNT if name == "All equal" else 2
    corr[:correlated_count, :correlated_count] = rho + (1 - rho) * np.eye(correlated_count)
    abilities = race.calibrate(WEIGHTS, corr)
    # The error is measured with the precise race, whose draws are independent of the calibration's.
    true_error = np.abs(
        race.win_probabilities(abilities, corr, law=race.Gaussian(precise=True)) - WEIGHTS
    ).max()
    round_trip_error = np.abs(race.win_probabilities(abilities, corr) - WEIGHTS).max()
    conditions = (
        f"{compute_condition_number(np.zeros(CONTRIBUTOR_COUNT), corr):.1f}",
        f"{compute_condition_number(abilities, corr):.1f}",
    )
    return [
        name,
        str(rho),
        f"{np.linalg.cond(corr):,.0f}",
        *conditions,
        f"{round_trip_error:.4f}",
        f"{true_error:.4f}",
    ]


if __name__ == "__main__":
    print_table(
        f"{CONTRIBUTOR_COUNT} contributors",
        [
            "Correlations",
            "ρ",
            "cond corr",
            "cond J, equal shares",
            "cond J, shares 1 to 8",
            "Round trip",
            "True error",
        ],
        [
            measure_conditioning(name, rho)
            for name in ("All equal", "One pair")
            for rho in (0.9, 0.99, 0.999, 0.99999)
        ],
    )
