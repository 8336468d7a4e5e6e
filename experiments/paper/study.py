"""Utilities of the experiments: the collinear design, a timer and Markdown tables."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from forecomb.arrays import Floats

COPY_COUNT = 6
NOISE_FEATURE_COUNT = 20


def make_collinear_design(
    seed: int, *, row_count: int = 2000, copy_noise: float = 0.1, target_noise: float = 1.0
) -> tuple[Floats, Floats]:
    """Return (X, y), where X has `COPY_COUNT` noisy copies of the signal in y, followed by noise features."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=row_count)
    copies = signal[:, None] + copy_noise * rng.normal(size=(row_count, COPY_COUNT))
    X = np.c_[copies, rng.normal(size=(row_count, NOISE_FEATURE_COUNT))]
    return X, signal + target_noise * rng.normal(size=row_count)


def normalize_scores(scores: Floats) -> Floats:
    """Clip `scores` at 0 and scale them to sum to 1."""
    scores = np.clip(scores, 0, None)
    return scores / scores.sum()


def compute_unevenness(shares: Floats) -> float:
    """Return the coefficient of variation of `shares`: 0 if they are equal, √(n − 1) if one is nonzero."""
    return shares.std() / shares.mean()


def time_call[T](
    function: Callable[[], T],
    *,
    repeats: int = 5,
    time_budget: float = 2.0,
    clock: Callable[[], float] = time.perf_counter,
) -> tuple[T, float]:
    """Return the result and the minimum time of up to `repeats` calls, or of `time_budget` seconds."""
    durations: list[float] = []
    while len(durations) < repeats and sum(durations) < time_budget:
        start = clock()
        result = function()
        durations.append(clock() - start)
    return result, min(durations)


def measure_cpu_seconds(function: Callable[[], object], *, repeats: int = 5) -> float:
    """Return the minimum CPU time of `repeats` calls."""
    return time_call(function, repeats=repeats, time_budget=np.inf, clock=time.process_time)[1]


def format_duration(seconds: float) -> str:
    """Format `seconds` with three significant digits, in s, ms or µs."""
    unit, unit_seconds = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    rounded = float(f"{seconds / unit_seconds:.3g}")
    return f"{rounded:g} {unit}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table under the heading `title`."""
    print(f"\n### {title}\n")
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|")
