"""Claim: temperature removes the leak to weak contributors and keeps the even split.

The outside option only reduces the leak.
"""

import numpy as np
from study import COPY_COUNT, compute_unevenness, make_collinear_design, print_table

from forecomb import race
from forecomb.arrays import Floats
from forecomb.attribution import feature_credit

SEED_COUNT, ROW_COUNT, WEAK_COUNT = 20, 200, 20
SETTINGS = [(1.0, 0.0), (0.5, 0.0), (0.25, 0.0), (0.1, 0.0), (1.0, 0.2), (1.0, 0.5), (1.0, 0.8)]


def summarize_shares(shares: Floats, outside: float) -> Floats:
    leak = shares[COPY_COUNT:].sum()
    return np.array([leak, leak / (1 - outside), compute_unevenness(shares[:COPY_COUNT])])


def measure_equal_benchmarks(temperature: float, outside: float) -> Floats:
    """Use the paper's setting: equal benchmarks for the copies, and 10% in total for weak contributors."""
    corr = np.eye(COPY_COUNT + WEAK_COUNT)
    corr[:COPY_COUNT, :COPY_COUNT] = 0.98 + 0.02 * np.eye(COPY_COUNT)
    benchmark = np.r_[np.full(COPY_COUNT, 0.9 / COPY_COUNT), np.full(WEAK_COUNT, 0.1 / WEAK_COUNT)]
    return summarize_shares(
        *race.tilt_with_outside(benchmark, corr, temperature, outside=outside, draws=2**18)
    )


def measure_estimated_benchmarks(temperature: float, outside: float) -> Floats:
    designs = (make_collinear_design(seed, row_count=ROW_COUNT) for seed in range(SEED_COUNT))
    credits = (feature_credit(*design, temperature=temperature, outside=outside) for design in designs)
    return np.mean([summarize_shares(credit.shares, credit.outside) for credit in credits], axis=0)


if __name__ == "__main__":
    for title, measure in [
        ("Equal benchmarks", measure_equal_benchmarks),
        (
            f"Benchmarks estimated from {ROW_COUNT} rows, mean of {SEED_COUNT} data sets",
            measure_estimated_benchmarks,
        ),
    ]:
        print_table(
            title,
            ["Temperature", "Outside", "Leak", "Leak, of the contributors' total", "Unevenness"],
            [[*map(str, setting), *measure(*setting)] for setting in SETTINGS],
        )
