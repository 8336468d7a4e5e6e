"""Time the classical methods against other implementations, per series of a 10,000-series panel.

    pip install . autogluon.core forecast-combo     # in a separate environment
    python experiments/rival_speed.py

forecomb is timed from a frame to fitted weights. Peers get prepared arrays, and slow peers get fewer series.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from autogluon.core.metrics import mean_absolute_error
from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection
from forecast_combo.combinations.static_combinations import constrained_least_squares
from paper.study import format_duration, print_table, time_call
from scipy.optimize import nnls
from workloads import make_pool

from forecomb import Combiner
from forecomb.arrays import Floats

SERIES_COUNT, PERIOD_COUNT, MODEL_COUNT, STEP_COUNT = 10_000, 48, 8, 1_000_000


def fit_ensemble_selection(forecasts: Floats, y: Floats) -> Floats:
    selector = EnsembleSelection(100, "regression", mean_absolute_error)
    selector.fit(list(forecasts.T), y)
    return selector.weights_


def fit_normalized_nnls(forecasts: Floats, y: Floats) -> Floats:
    weights = nnls(forecasts, y)[0]
    return weights / weights.sum()


def fit_combiner(method: str, history: pd.DataFrame) -> Combiner:
    return Combiner(method).fit(history)


def fit_each_series(
    fit: Callable[[Floats, Floats], Floats], forecasts: Floats, actuals: Floats
) -> list[Floats]:
    """Apply `fit` to each series of `forecasts`, which may have fewer series than `actuals`."""
    return list(map(fit, forecasts, actuals, strict=False))


def main() -> None:
    history, _ = make_pool(SERIES_COUNT, PERIOD_COUNT, MODEL_COUNT, text_ids=False)
    forecasts = np.ascontiguousarray(history.iloc[:, 3:]).reshape(SERIES_COUNT, PERIOD_COUNT, MODEL_COUNT)
    actuals = history["y"].to_numpy().reshape(SERIES_COUNT, PERIOD_COUNT)
    rows = []
    for method, peer, label, peer_series_count in [
        ("greedy", fit_ensemble_selection, "AutoGluon `EnsembleSelection`", 20),
        ("cls", constrained_least_squares, "forecast-combo", 300),
        ("nnls", fit_normalized_nnls, "a loop over `scipy.optimize.nnls`", SERIES_COUNT),
    ]:
        combiner, our_seconds = time_call(partial(fit_combiner, method, history), repeats=9, time_budget=20)
        weights, peer_seconds = time_call(
            partial(fit_each_series, peer, forecasts[:peer_series_count], actuals)
        )
        weight_table = combiner.weights_.pivot(index="unique_id", columns="model", values="weight")
        our_weights = weight_table.to_numpy()[:peer_series_count]
        our_seconds, peer_seconds = our_seconds / SERIES_COUNT, peer_seconds / peer_series_count
        weight_difference = np.abs(our_weights - weights).mean()
        rows.append(
            [
                f"`{method}`",
                label,
                format_duration(our_seconds),
                format_duration(peer_seconds),
                f"{float(f'{peer_seconds / our_seconds:.2g}'):,g}x",
                f"{weight_difference:.0e}",
            ]
        )
    print_table(
        "Per series", ["Method", "Peer", "forecomb", "Peer's time", "Ratio", "Mean gap in weights"], rows
    )

    history, _ = make_pool(1, STEP_COUNT, MODEL_COUNT, text_ids=False)
    rows = [
        [
            f"`{method}`",
            format_duration(
                time_call(partial(fit_combiner, method, history), time_budget=20)[1] / STEP_COUNT
            ),
        ]
        for method in ("ewa", "fixed_share", "mlpol", "boa")
    ]
    print_table("Per step of one series, with 8 experts", ["Method", "forecomb"], rows)


if __name__ == "__main__":
    main()
