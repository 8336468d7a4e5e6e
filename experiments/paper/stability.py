"""Claim: across resamples, race credit varies several times less than the lasso and stability selection."""

import time
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from sklearn.linear_model import Lasso, LassoCV
from sklearn.preprocessing import scale
from study import COPY_COUNT, format_duration, make_collinear_design, normalize_scores, print_table, time_call

from forecomb.arrays import Bools, Floats
from forecomb.attribution import race_importance

RESAMPLE_COUNT = 30
SUBSAMPLE_COUNT = 50
MIN_SELECTION_FREQUENCY = 0.6


def select_by_race(X: Floats, y: Floats, penalty: float) -> tuple[Floats, Bools]:
    shares = race_importance(X, y)
    return shares, shares >= shares.mean()


def select_by_lasso(X: Floats, y: Floats, penalty: float) -> tuple[Floats, Bools]:
    magnitudes = np.abs(Lasso(penalty, precompute=True, max_iter=20_000).fit(X, y).coef_)
    return normalize_scores(magnitudes), magnitudes > 0


def select_by_stability(X: Floats, y: Floats, penalty: float) -> tuple[Floats, Bools]:
    """Select by Meinshausen and Bühlmann's selection frequency over half-samples."""
    rng = np.random.default_rng(0)
    halves = [rng.permutation(len(y))[: len(y) // 2] for _ in range(SUBSAMPLE_COUNT)]
    frequency = np.mean([select_by_lasso(X[half], y[half], penalty)[1] for half in halves], axis=0)
    return normalize_scores(frequency), frequency >= MIN_SELECTION_FREQUENCY


def choose_penalty(X: Floats, y: Floats) -> float:
    """Return the largest penalty whose CV error is within one standard error of the minimum."""
    search = LassoCV(cv=5, max_iter=20_000).fit(X, y)
    errors = search.mse_path_.mean(axis=1)
    max_error = errors.min() + search.mse_path_[errors.argmin()].std(ddof=1) / np.sqrt(5)
    return search.alphas_[errors <= max_error].max()


def measure_stability(row_count: int, copy_noise: float) -> Iterator[list[object]]:
    X, y = make_collinear_design(0, row_count=row_count, copy_noise=copy_noise)
    X = scale(X)
    penalty = choose_penalty(X, y)
    resamples = np.random.default_rng(1).integers(row_count, size=(RESAMPLE_COUNT, row_count))
    for name, method in [
        ("Race", select_by_race),
        ("Lasso", select_by_lasso),
        ("Stability selection", select_by_stability),
    ]:
        shares, is_selected = map(
            np.array, zip(*(method(X[indices], y[indices], penalty) for indices in resamples), strict=True)
        )
        jaccard = np.mean([(a & b).sum() / max((a | b).sum(), 1) for a, b in combinations(is_selected, 2)])
        _, seconds = time_call(lambda method=method: method(X, y, penalty), clock=time.process_time)
        copy_count = is_selected[:, :COPY_COUNT].sum(axis=1).mean()
        noise_count = is_selected[:, COPY_COUNT:].sum(axis=1).mean()
        yield [
            f"{row_count:,}",
            str(copy_noise),
            name,
            shares[:, :COPY_COUNT].std(axis=0).mean(),
            jaccard,
            f"{copy_count:.1f} / {noise_count:.1f}",
            format_duration(seconds),
        ]


if __name__ == "__main__":
    print_table(
        f"{RESAMPLE_COUNT} bootstrap resamples",
        [
            "Rows",
            "Copy noise",
            "Method",
            "SD of a copy's share",
            "Jaccard",
            "Copies / noise selected",
            "CPU time",
        ],
        [row for setting in [(2000, 0.1), (200, 0.1), (2000, 0.5)] for row in measure_stability(*setting)],
    )
