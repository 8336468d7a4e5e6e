"""The sweep: accuracy on held-out series as a function of the number of series that a method is fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd

from forecomb.arrays import Ints
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, Method
from forecomb.errors import InputError
from forecomb.evaluation.evaluate import Evaluation, evaluate
from forecomb.evaluation.results import MethodResult, summarize_combination
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.runs.competition import build_competition_task
from forecomb.runs.config import SweepConfig
from forecomb.scoring.losses import PercentError

# The upper bound of sMAPE, which is the score of a missing forecast.
_MAX_SMAPE = 200.0


@dataclass(frozen=True)
class SeriesSplit:
    """Forecasts from one origin with their actuals, and a partition of their series indices."""

    rows: Panel
    held_out: Ints
    training: Ints

    def build_panels(self, fitting_series: Ints) -> tuple[Panel, Panel]:
        """Return the rows of `fitting_series` and those of `held_out`, as panels with the same series."""
        selected = self.rows.select(np.concatenate([fitting_series, self.held_out]))
        is_fitting = selected.owner < len(fitting_series)
        return selected.take(np.flatnonzero(is_fitting)), selected.take(np.flatnonzero(~is_fitting))


def draw_split(rows: Panel, sweep: SweepConfig, rng: np.random.Generator) -> SeriesSplit:
    """Hold out `sweep.held_out` random series of `rows`."""
    validate_series_count(sweep, rows.n_series)
    order = rng.permutation(rows.n_series)
    return SeriesSplit(rows, np.sort(order[: sweep.held_out]), order[sweep.held_out :])


def validate_series_count(sweep: SweepConfig, series_count: int) -> None:
    if sweep.held_out + max(sweep.sizes) > series_count:
        raise InputError(
            f"The sweep holds out {sweep.held_out:,} series (`held_out`) and fits on up to "
            f"{max(sweep.sizes):,} others (`sizes`), but there are only {series_count:,}."
        )


def predict_held_out(method: Method, history: Panel, rows: Panel) -> tuple[Method, Blend]:
    """Fit `method` on `history`. Return the tuned method and its combination of the other series' `rows`."""
    pipeline = fit_pipeline(method, history)
    # The sweep validates across series. On a shared calendar, the actuals of `history` would be later than
    # the origin of `rows`, and unavailable. Undated series are aligned at their ends instead.
    return pipeline.tuned_method, predict_rows(pipeline, replace(rows, dated=False))


def run_trials(
    split: SeriesSplit, methods: Mapping[str, Method], sweep: SweepConfig, rng: np.random.Generator
) -> pd.DataFrame:
    """Return `n_fitting, draw, method, smape`: each method's held-out score per sample of fitting series."""
    trials = []
    for size, draw in product(sorted(set(sweep.sizes)), range(sweep.draws)):
        history, rows = split.build_panels(rng.choice(split.training, size, replace=False))
        forecasts = np.array(
            [predict_held_out(method, history, rows)[1].values for method in methods.values()]
        )
        smapes = np.nan_to_num(PercentError().compute_values(rows.y, forecasts), nan=_MAX_SMAPE).mean(axis=1)
        trials += [(size, draw, name, smape) for name, smape in zip(methods, smapes, strict=True)]
    return pd.DataFrame(trials, columns=["n_fitting", "draw", "method", "smape"])


def run_sweep(
    rows: Panel, methods: Mapping[str, Method], sweep: SweepConfig, seed: int
) -> tuple[pd.DataFrame, Evaluation]:
    """Return the trials, and an evaluation of the held-out series with weights fitted on all the others."""
    rng = np.random.default_rng(seed)
    split = draw_split(rows, sweep, rng)
    task = build_competition_task(*split.build_panels(split.training))

    def combine_rows(method: Method) -> MethodResult:
        tuned_method, combination = predict_held_out(method, task.history, task.rows)
        return summarize_combination(tuned_method, task.rows, combination, task.timeline)

    trials = run_trials(split, methods, sweep, rng)
    return trials, evaluate(task, methods, combine=combine_rows, baselines=False)
