"""A wrapper that applies a method to probabilities: it learns weights from a proper score, and pools."""

from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from forecomb.arrays import Floats, Ints, mask_run_starts, pad_with_zeros
from forecomb.checks import check_choice, check_flag
from forecomb.data.forecast_types import CategoricalForecasts
from forecomb.data.panel import Panel
from forecomb.distributions.categories import (
    compute_expected_indices,
    match_support,
    pool_equally,
    pool_linearly,
    pool_logarithmically,
)
from forecomb.engine.method import Blend, Method, apply_method
from forecomb.engine.per_step import PerStep
from forecomb.engine.wrapper import MethodWrapper
from forecomb.errors import InputError
from forecomb.methods.weight_bounds import BoundedWeights, WeightBounds
from forecomb.scoring.probabilities import PROBABILITY_SCORES, build_loss_matrix, choose_probability_score

_POOLS = {"linear": pool_linearly, "log": pool_logarithmically}
# Tuned constants, chosen on simulated pools, the C1 solar flares and the 2024-25 FluSight categories. They
# are not tuned at run time, because a weighted mean of scores is lowest with all weight on one model.
_RACE_DEFAULTS = {"temperature": 2.0, "half_life": 100.0, "pooling": 1.0, "tilt": 1.0, "shared": True}
# The scores of `auto` already reward diversity, so its race is independent.
_AUTO_DEFAULTS = _RACE_DEFAULTS | {"temperature": 1.0, "tilt": 0.0}
# `auto` scores the models' mean moved by this fraction towards each model, which measures what it adds.
_AUTO_MODEL_FRACTION = 0.2
# Uniform weights count as this many periods.
_PRIOR_PERIOD_COUNT = 15


@dataclass(frozen=True)
class _ShrunkState:
    inner: Any
    period_counts: Ints
    """Shape (n_series,): the number of periods with an actual."""


@dataclass(frozen=True)
class _ShrunkWeights(MethodWrapper):
    """Shrink weights towards uniform ones by the number of periods, since a period's rows are correlated."""

    method: Method

    @property
    def inner(self) -> Method:
        return self.method

    def fit(self, history: Panel) -> _ShrunkState:
        return _ShrunkState(self.method.fit(history), _count_periods(history))

    def update(self, state: _ShrunkState, new_rows: Panel) -> _ShrunkState | None:
        inner = self.method.update(state.inner, new_rows)
        period_counts = pad_with_zeros(state.period_counts, new_rows.n_series) + _count_periods(new_rows)
        return None if inner is None else _ShrunkState(inner, period_counts)

    def combine_rows(self, state: _ShrunkState, rows: Panel, arrivals: Panel | None) -> Blend:
        weights = super().combine_rows(state.inner, rows, arrivals).weights
        is_present = ~np.isnan(rows.forecasts)
        uniform = is_present / np.maximum(is_present.sum(axis=0), 1)
        fraction = _PRIOR_PERIOD_COUNT / (_PRIOR_PERIOD_COUNT + state.period_counts.max(initial=0))
        return Blend.of(rows, weights + fraction * (uniform - weights))


def _count_periods(rows: Panel) -> Ints:
    return np.bincount(rows.owner[mask_run_starts(rows.owner, rows.ds)], minlength=rows.n_series)


@dataclass(frozen=True)
class ProbabilityPool(MethodWrapper):
    """Pool the models' probabilities with the weights that `method` learns from their scores."""

    method: Method
    pool: str | None = None
    """"linear", the default, or "log"."""
    recalibrate: bool | None = None
    """Whether the pipeline recalibrates the pool. By default only `auto` does, unless `correct` is False."""
    weight_bounds: WeightBounds | None = None

    def __post_init__(self) -> None:
        check_choice("pool", "linear" if self.pool is None else self.pool, tuple(_POOLS))
        check_flag("recalibrate", False if self.recalibrate is None else self.recalibrate)

    @cached_property
    def inner(self) -> Method:
        method = _adapt_to_loss_matrix(self.method)
        return BoundedWeights(method, self.weight_bounds) if self.weight_bounds else method

    @property
    def is_recalibrated(self) -> bool:
        return bool(self.method.options().get("correct")) if self.recalibrate is None else self.recalibrate

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in super().options().items() if name != "method"}

    def tune(self, history: Panel) -> Self:
        self._choose_score(history)
        return self

    def transform_history(self, history: Panel) -> Panel:
        if _is_auto(self.method):
            members = history.get_probabilities()
            components = _AUTO_MODEL_FRACTION * members
            components += (1 - _AUTO_MODEL_FRACTION) * pool_equally(members)[:, None]
            history = replace(history, components=components)
        scores = PROBABILITY_SCORES[self._choose_score(history)](history)
        return build_loss_matrix(history, scores)

    def combine_rows(self, state: Any, rows: Panel, arrivals: Panel | None) -> Blend:
        members = rows.get_probabilities()
        if self.inner.needs_forecasts:
            # An order statistic weights the models differently in each category.
            blends = [apply_method(self.inner, state, replace(rows.points(), forecasts=p)) for p in members]
            weights = np.mean([blend.weights for blend in blends], axis=0)
            probabilities = np.array([blend.values for blend in blends])
        else:
            weights = super().combine_rows(state, build_loss_matrix(rows, rows.forecasts), arrivals).weights
            probabilities = _POOLS[self.pool or "linear"](members, weights)
        return build_probability_blend(rows, weights, probabilities)

    def _choose_score(self, history: Panel) -> str:
        options = self.method.options()
        loss = options.get("loss")
        if loss == getattr(type(self.method), "loss", None):
            loss = None
        return choose_probability_score(loss or options.get("metric"), history)


def build_probability_blend(rows: Panel, weights: Floats, probabilities: Floats) -> Blend:
    """Return the blend of `probabilities` (n_categories, n_rows), given the support of the models' own."""
    probabilities = match_support(probabilities, rows.get_probabilities())
    values = compute_expected_indices(probabilities)
    return Blend(values, weights, values - Blend.of(rows, weights).values, components=probabilities)


def find_probability_pool(method: Method) -> ProbabilityPool | None:
    method = method.method if isinstance(method, PerStep) else method
    return method if isinstance(method, ProbabilityPool) else None


def accepts_probabilities(method: Method) -> bool:
    """Return whether `method` learns from losses alone, or does not learn."""
    return not (method.needs_forecasts and method.learns)


def adapt_to_probabilities(method: Method, history: Panel, name: str) -> Method:
    """Return `method`, called `name`, inside a `ProbabilityPool` if `history` holds probabilities.

    Raise `InputError` if the method or its options do not apply to the forecast type.
    """
    if isinstance(method, PerStep):
        return replace(method, method=adapt_to_probabilities(method.method, history, name))
    forecast_type = history.forecast_type
    if not isinstance(forecast_type, CategoricalForecasts):
        scores = [method.options().get(option) for option in ("loss", "metric")]
        if isinstance(method, ProbabilityPool) or any(str(score) in PROBABILITY_SCORES for score in scores):
            raise InputError(
                f"`pool`, `recalibrate` and the scores {list(PROBABILITY_SCORES)} apply only to "
                "probabilities. Set probabilities=True (--probabilities) or category_col= (--category-col)."
            )
        return method
    if isinstance(method, BoundedWeights):
        method = ProbabilityPool(method.method, weight_bounds=method.bounds)
    pool = method if isinstance(method, ProbabilityPool) else ProbabilityPool(method)
    advice = forecast_type.get_override_advice()
    if hasattr(pool.method, "candidates"):
        raise InputError(f"`tune` does not accept probabilities. Use `compare` to choose options.{advice}")
    if not accepts_probabilities(pool.method):
        raise InputError(
            f"{name} does not accept probabilities. Use a method that accepts losses, such as auto, race or "
            f"inverse_loss, or an order statistic, such as median.{advice}"
        )
    if pool.method.needs_forecasts and pool.pool == "log":
        raise InputError(f"{name} is an order statistic of each category, so it does not accept pool='log'.")
    return pool


def _is_auto(method: Method) -> bool:
    from forecomb.methods.auto.combiner import Auto

    return isinstance(method, Auto)


def _adapt_to_loss_matrix(method: Method) -> Method:
    """Return the method that weights a loss matrix. For `auto`, that is a race with shrunk weights."""
    from forecomb.methods.race.combiner import Race
    from forecomb.methods.race.options import RaceOptions

    if isinstance(method, RaceOptions):
        names = Race.option_names({})
        options = {name: value for name, value in method.options().items() if name in names}
        defaults: dict[str, Any] = dict(_AUTO_DEFAULTS if _is_auto(method) else _RACE_DEFAULTS)
        if "window" in options:
            defaults["half_life"] = None
        race = replace(Race(**defaults | options), loss="absolute", metric=None)
        return _ShrunkWeights(race) if _is_auto(method) else race
    if isinstance(method, MethodWrapper):
        return _adapt_to_loss_matrix(method.inner)
    # The actuals of a loss matrix are 0, so the absolute error is the loss itself.
    has_loss = is_dataclass(method) and any(entry.name == "loss" for entry in fields(method))
    return replace(method, loss="absolute") if has_loss else method  # type: ignore[type-var]
