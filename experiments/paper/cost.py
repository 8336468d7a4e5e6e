"""Claim: race credit costs one pass, against 2ⁿ for exact Shapley and a constant factor for a sort."""

import math
import time
from functools import partial

import numpy as np
from study import format_duration, print_table, time_call

from forecomb import race
from forecomb.arrays import Floats

DRAW_COUNT, PERMUTATION_COUNT, MAX_ENUMERATED_SIZE = 4096, 100, 16
time_cpu = partial(time_call, clock=time.process_time)


def enumerate_shapley(performances: Floats) -> Floats:
    """Evaluate Shapley's formula over all coalitions, computing each maximum from that of its parent."""
    size = len(performances)
    values = np.zeros(size)

    def visit_coalitions(members: list[int], maximum: Floats | float) -> None:
        for i in range(members[-1] + 1 if members else 0, size):
            coalition, coalition_maximum = [*members, i], np.maximum(maximum, performances[i])
            coefficients = np.full(size, -1 / math.comb(size - 1, min(len(coalition), size - 1)))
            coefficients[coalition] = 1 / math.comb(size - 1, len(members))
            values[:] += coefficients * coalition_maximum.mean() / size
            visit_coalitions(coalition, coalition_maximum)

    visit_coalitions([], -np.inf)
    return values


def sample_shapley(performances: Floats) -> Floats:
    rng, values = np.random.default_rng(0), np.zeros(len(performances))
    for _ in range(PERMUTATION_COUNT):
        maximum, value = np.full(DRAW_COUNT, -np.inf), 0.0
        for i in rng.permutation(len(performances)):
            previous_value, value = (
                value,
                np.maximum(maximum, performances[i], out=maximum).sum() / DRAW_COUNT,
            )
            values[i] += value - previous_value
    return values / PERMUTATION_COUNT


def measure_cost(size: int) -> list[object]:
    sample = np.random.default_rng(size).normal(size=(DRAW_COUNT, size)) + np.linspace(0, 1, size)
    by_contributor = np.ascontiguousarray(sample.T)
    _, race_time = time_cpu(lambda: race.win_frequency(sample))
    exact, sort_time = time_cpu(lambda: race.max_shapley(sample))
    estimate, sampling_time = time_cpu(lambda: sample_shapley(by_contributor), repeats=2)
    times = [sort_time, sampling_time]
    if size <= MAX_ENUMERATED_SIZE:
        values, enumeration_time = time_cpu(lambda: enumerate_shapley(by_contributor), repeats=2)
        np.testing.assert_allclose(values, exact)
        times.append(enumeration_time)
    cells = [f"{format_duration(seconds)} ({seconds / race_time:,.0f}x)" for seconds in times] + ["–"]
    error = np.linalg.norm(estimate - exact) / np.linalg.norm(exact)
    return [size, format_duration(race_time), *cells[:3], f"{error:.0%}"]


if __name__ == "__main__":
    race.win_frequency([[0.0]])
    print_table(
        f"CPU time on {DRAW_COUNT:,} draws",
        [
            "n",
            "Race",
            "Order statistics",
            f"{PERMUTATION_COUNT} permutations",
            "All coalitions",
            "Sampling error",
        ],
        [measure_cost(size) for size in (4, 8, 12, 16, 64, 256, 1024)],
    )
