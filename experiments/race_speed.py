"""Time the race against other implementations. It prints Markdown tables, in about three minutes.

    pip install . allocation winning fastrace shap
    python experiments/race_speed.py [--cpu-time] [SECTION ...]

The sections are tilt, calibrate, dense, factor and importance. Everything may use every core. Times are the
minimum of a few warm calls. `winning` lets the lowest score win, so it is given negated abilities.
On a busy machine, pin the run to one core (`taskset -c 0`) and pass --cpu-time.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import shap
import winning
from allocation import ThurstonePortfolio
from paper.study import format_duration, make_collinear_design, print_table, time_call
from sklearn.linear_model import LinearRegression

from forecomb import race
from forecomb.arrays import Floats
from forecomb.attribution import race_importance

NUMPY_DRAW_COUNT = 16384
PRECISE = race.Gaussian(precise=True)
time_with_clock = partial(
    time_call, clock=time.process_time if "--cpu-time" in sys.argv else time.perf_counter
)

# forecomb's call, the peer's call, and the reference win probabilities.
type RaceCase = tuple[Callable[[], Floats], Callable[[], Floats], Floats]


def time_warm_call[T](function: Callable[..., T], *arguments: Any, **options: Any) -> tuple[T, float]:
    call = partial(function, *arguments, **options)
    call()
    return time_with_clock(call, repeats=30, time_budget=1.5)


def format_timings(our_time: float, peer_time: float) -> list[str]:
    return [format_duration(our_time), format_duration(peer_time), f"{peer_time / our_time:,.0f}x"]


def format_rms(errors: Floats) -> str:
    return f"{np.sqrt(np.mean(np.square(errors))):.1e}"


def make_loss_windows(rng: np.random.Generator, race_count: int, size: int) -> tuple[Floats, Floats]:
    """Return losses (race_count, size, 2 * size) with a common factor, and their correlation matrices."""
    data = rng.normal(size=(race_count, size, 2 * size)) + rng.normal(size=(race_count, 1, 2 * size))
    data -= data.mean(axis=2, keepdims=True)
    data /= np.linalg.norm(data, axis=2, keepdims=True)
    return data, data @ data.mT


def simulate_numpy_race(normals: Floats, abilities: Floats, corr: Floats) -> Floats:
    winners = (normals @ np.linalg.cholesky(corr).T + abilities).argmax(axis=1)
    return np.bincount(winners, minlength=len(corr)) / len(normals)


def benchmark_tilt() -> None:
    rows, checked_count = [], 100
    for size, race_count in [(8, 100_000), (32, 5_000)]:
        rng = np.random.default_rng(size)
        (data, corr), weights = (
            make_loss_windows(rng, race_count, size),
            rng.dirichlet(np.full(size, 3), race_count),
        )
        shares, seconds = time_warm_call(race.tilt, weights, corr)
        abilities = race.calibrate(weights[:checked_count])
        reference = race.win_probabilities(abilities, corr[:checked_count], law=PRECISE)
        normals = rng.normal(size=(checked_count, NUMPY_DRAW_COUNT, size))
        numpy_shares = [
            simulate_numpy_race(*arguments) for arguments in zip(normals, abilities, corr, strict=False)
        ]
        _, numpy_time = time_warm_call(simulate_numpy_race, normals[0], abilities[0], corr[0])
        _, fit_time = time_warm_call(ThurstonePortfolio(target=weights[0]).fit, data[0].T)
        _, single_time = time_warm_call(race.tilt, weights[0], corr[0])
        errors = format_rms(shares[:checked_count] - reference), format_rms(numpy_shares - reference)
        batch = f"{size}, in a batch of {race_count:,}"
        rows.append(
            [
                batch,
                "NumPy, 16,384 prepared draws",
                *format_timings(seconds / race_count, numpy_time),
                *errors,
            ]
        )
        if size == 32:
            # The default is more accurate than the peer, so `draws` is reduced to match the peer's error.
            reduced_shares, reduced_seconds = time_warm_call(race.tilt, weights, corr, draws=8192)
            timing = format_timings(reduced_seconds / race_count, numpy_time)
            rows.append(
                [
                    f"{batch}, `draws=8192`",
                    rows[-1][1],
                    *timing,
                    format_rms(reduced_shares[:checked_count] - reference),
                    errors[1],
                ]
            )
        rows.append([batch, "`allocation`", *format_timings(seconds / race_count, fit_time), errors[0], "–"])
        rows.append(
            [f"{size}, one call", "`allocation`", *format_timings(single_time, fit_time), errors[0], "–"]
        )
    header = ["Contributors", "Peer", "forecomb", "Peer's time", "Ratio", "RMS error", "Peer's error"]
    print_table("Calibrate and tilt, per race", header, rows)


def benchmark_calibrate() -> None:
    rows = []
    for size in (8, 200, 10_000):
        weights = np.random.default_rng(size).dirichlet(np.ones(size))
        ours, our_time = time_warm_call(race.calibrate, weights)
        theirs, peer_time = time_warm_call(winning.calibrate_abilities, weights)
        rows.append([f"{size:,}", *format_timings(our_time, peer_time), f"{np.abs(ours + theirs).max():.0e}"])
    print_table(
        "One independent calibration",
        ["Contributors", "forecomb", "`winning`", "Ratio", "Largest difference"],
        rows,
    )


def compare_races(label: object, cases: Iterable[RaceCase]) -> list[object]:
    """Return a table row with the median times and the RMS errors over `cases`."""
    results = [
        (*time_warm_call(ours), *time_with_clock(theirs, repeats=3), reference)
        for ours, theirs, reference in cases
    ]
    ours, our_times, theirs, peer_times, reference = map(np.array, zip(*results, strict=True))
    return [
        label,
        *format_timings(np.median(our_times), np.median(peer_times)),
        format_rms(ours - reference),
        format_rms(theirs - reference),
    ]


RACE_HEADER = ["forecomb", "`winning`", "Ratio", "RMS error", "`winning`'s error"]


def benchmark_dense() -> None:
    def generate_cases(size: int) -> Iterator[RaceCase]:
        rng = np.random.default_rng(size)
        for corr in make_loss_windows(rng, 8, size)[1]:
            abilities = 0.3 * rng.normal(size=size)
            ours = partial(race.win_probabilities, abilities, corr, law=PRECISE)
            yield ours, partial(winning.race_probabilities, -abilities, cov=corr), ours(draws=2**21)

    rows = [compare_races(size, generate_cases(size)) for size in (8, 32)]
    print_table("One dense race, with `Gaussian(precise=True)`", ["Contributors", *RACE_HEADER], rows)


def benchmark_factor() -> None:
    def generate_cases(max_loading: float) -> Iterator[RaceCase]:
        rng = np.random.default_rng(0)
        abilities, loadings = 0.5 * rng.normal(size=1000), rng.uniform(-max_loading, max_loading, (1000, 2))
        theirs = partial(
            winning.race_probabilities, -abilities, V=loadings, D=1 - np.square(loadings).sum(axis=1)
        )
        # The reference is the peer's race, on a grid of factor values finer than either side uses.
        nodes = 0.16 * (np.indices((91, 91)).reshape(2, -1).T - 45)
        nodes = nodes[np.linalg.norm(nodes, axis=1) < 7.2]
        node_weights = np.exp(-np.square(nodes).sum(axis=1) / 2)
        yield (
            partial(race.win_probabilities, abilities, law=race.Factor(loadings)),
            theirs,
            theirs(F=nodes, W=node_weights / node_weights.sum()),
        )

    rows = [compare_races(f"±{max_loading}", generate_cases(max_loading)) for max_loading in (0.3, 0.6)]
    print_table("One two-factor race of 1,000", ["Loadings", *RACE_HEADER], rows)


def benchmark_importance() -> None:
    X, y = make_collinear_design(0)
    _, our_time = time_warm_call(race_importance, X, y)
    # The cheapest KernelSHAP in ordinary use: a linear model, and a background of ten summary rows.
    explainer = shap.KernelExplainer(LinearRegression().fit(X, y).predict, shap.kmeans(X, 10))
    _, peer_time = time_with_clock(lambda: explainer.shap_values(X, silent=True), repeats=1)
    header = ["Rows × features", "`race_importance`", "KernelSHAP", "Ratio"]
    print_table(
        "Feature importance", header, [["{:,} × {}".format(*X.shape), *format_timings(our_time, peer_time)]]
    )


if __name__ == "__main__":
    if not winning.rust_active():
        sys.exit("Install fastrace, so that winning uses its fastest backend.")
    sections = {
        "tilt": benchmark_tilt,
        "calibrate": benchmark_calibrate,
        "dense": benchmark_dense,
        "factor": benchmark_factor,
        "importance": benchmark_importance,
    }
    for name in [name for name in sys.argv[1:] if name != "--cpu-time"] or sections:
        sections[name]()
