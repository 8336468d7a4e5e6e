"""Stacking: a method that combines the forecasts of other methods."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from forecomb.checks import check_count
from forecomb.data.panel import Panel
from forecomb.engine.groups import select_pooled_series
from forecomb.engine.method import Blend, Method, apply_method
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import Schedule, select_spaced_times, walk_forward
from forecomb.errors import InputError
from forecomb.methods.registry import make_method

_MAX_METHOD_COUNT = 100
_MAX_FOLD_COUNT = 1000


@dataclass(frozen=True)
class StackState:
    method_states: tuple[Any, ...]
    combiner_state: Any


@dataclass(frozen=True, kw_only=True)
class Stack(Method[StackState]):
    """A combination of several methods, fitted on their out-of-sample forecasts (Wolpert, 1992)."""

    methods: Any = ("race", "median", "mlpol")
    combiner: Any = None
    """The method that weights `methods`. By default, `greedy` with `pooling=1`."""
    folds: int = 5
    """The number of times that each method is fitted along the history to forecast the following rows."""

    needs_forecasts = True

    def __post_init__(self) -> None:
        specs = self.methods.replace(", ", ",").split(",") if isinstance(self.methods, str) else self.methods
        if not isinstance(specs, list | tuple):
            raise InputError(f"methods must be a list, such as ['race', 'median'], not {specs!r:.80}.")
        check_count("The number of methods in a stack", len(specs), _MAX_METHOD_COUNT)
        check_count("folds", self.folds, _MAX_FOLD_COUNT, required=True)
        object.__setattr__(self, "methods", tuple(map(make_method, specs)))
        object.__setattr__(self, "combiner", make_method(self.combiner or {"method": "greedy", "pooling": 1}))

    def tune(self, history: Panel) -> Self:
        tuned = replace(self, methods=[method.tune(history) for method in self.methods])
        if type(self.combiner).tune is Method.tune:
            return tuned
        return replace(tuned, combiner=self.combiner.tune(tuned._forecast_out_of_sample(history)))

    def fit(self, history: Panel) -> StackState:
        method_states = tuple(method.fit(history) for method in self.methods)
        return StackState(method_states, self.combiner.fit(self._forecast_out_of_sample(history)))

    def apply(self, state: StackState, rows: Panel) -> Blend:
        return self.replay(state, rows, None)

    def replay(self, state: StackState, rows: Panel, arrivals: Panel | None) -> Blend:
        blends = [
            apply_method(method, method_state, rows, arrivals)
            for method, method_state in zip(self.methods, state.method_states, strict=True)
        ]
        stacked = apply_method(self.combiner, state.combiner_state, _build_method_panel(blends, rows))
        weights, correction = np.zeros(rows.forecasts.shape), stacked.correction
        is_excluded = np.zeros(weights.shape, np.bool_)
        for method_weight, blend in zip(stacked.weights, blends, strict=True):
            weights += method_weight * blend.weights
            if blend.correction is not None:
                correction = method_weight * blend.correction + (0 if correction is None else correction)
            if blend.left_out is not None:
                is_excluded |= blend.left_out
        return Blend(stacked.values, weights, correction, is_excluded & (weights == 0))

    def _forecast_out_of_sample(self, history: Panel) -> Panel:
        """Return `history` with the methods' walk-forward forecasts in place of the models'."""
        if not history.n_rows:
            return _build_method_panel([Blend(history.y, history.forecasts)] * len(self.methods), history)
        timeline = Timeline.from_history(history)
        origins = timeline.get_origins(history)
        # The times come from the shared sample, so that a streamed bucket has those of the whole panel.
        sampled_origins = origins[np.isin(history.owner, select_pooled_series(history))]
        times = np.r_[origins.min(), select_spaced_times(sampled_origins, self.folds + 1)[1 : self.folds]]
        schedule = Schedule(times, should_tune=np.zeros(len(times), np.bool_))
        blends = [
            walk_forward(method, history, history, timeline, schedule=schedule) for method in self.methods
        ]
        return _build_method_panel(blends, history)


def _build_method_panel(blends: list[Blend], rows: Panel) -> Panel:
    names = tuple(f"method {index:03}" for index in range(len(blends)))
    return replace(rows.points(), models=names, forecasts=np.array([blend.values for blend in blends]))
