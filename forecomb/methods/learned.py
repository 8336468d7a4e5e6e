"""The `learned` method: the context model's weights on the race's, after FFORMA (Montero-Manso, 2020)."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from forecomb.context.examples import Examples, TrainingOptions, plan_example_fits, select_context_sample
from forecomb.context.features import SeriesSummaries
from forecomb.context.point_model import MIN_TRAINING_ROW_COUNT, PointModel, fit_point_model
from forecomb.data.merging import concatenate_panels
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, Method
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import walk_forward
from forecomb.engine.wrapper import MethodWrapper
from forecomb.methods.race.combiner import Race
from forecomb.methods.race.options import RaceOptions
from forecomb.scoring.losses import AbsoluteError

# Chosen on the real point pools. Weights alone stay within the models' range, so weak evidence suffices.
_Z_THRESHOLDS = (0.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class Learned(Race):
    """Boosted trees turn features of the series, the forecasts and recent losses into weights."""

    benchmark: str = field(default="learned", init=False)


@dataclass(frozen=True)
class LearnedState:
    inner_state: Any
    history: Panel
    model: PointModel | None
    """None if `strength` is 0, or if the history is too short."""


@dataclass(frozen=True)
class LearnedWeights(MethodWrapper):
    """Adjust the weights of a method with `benchmark="learned"`, by the context model without context."""

    method: RaceOptions

    needs_forecasts = True

    @property
    def inner(self) -> RaceOptions:
        return self.method

    def replace_inner(self, inner: Method) -> Self:
        assert isinstance(inner, RaceOptions)
        return replace(self, method=replace(inner, strength=1.0) if inner.strength is None else inner)

    def options(self) -> dict[str, Any]:
        return self.method.options()

    def fit(self, history: Panel) -> LearnedState:
        points, model = replace(history.points(), context=None), None
        if self.method.strength and history.n_rows >= MIN_TRAINING_ROW_COUNT:
            model = self._fit_model(select_context_sample(points))
        return LearnedState(self.method.fit(history), points, model)

    def update(self, state: LearnedState, new_rows: Panel) -> None:
        """Request a refit, because trees cannot be updated incrementally."""

    def combine_rows(self, state: LearnedState, rows: Panel, arrivals: Panel | None) -> Blend:
        blend = super().combine_rows(state.inner_state, rows, arrivals)
        if state.model is None or not state.model.has_effect:
            return blend
        history, rows = state.history, replace(rows, context=None)
        if arrivals is not None:
            arrivals = replace(arrivals.points(), context=None, series=history.series)
            history = concatenate_panels([history, arrivals])
        return state.model.adjust_blend(SeriesSummaries.from_history(history, rows), rows, blend)

    def _fit_model(self, sample: Panel) -> PointModel | None:
        timeline = Timeline.from_history(sample)
        schedule = plan_example_fits(sample, timeline)
        examples = Examples(sample, walk_forward(self.method, sample, sample, timeline, schedule=schedule))
        loss = TrainingOptions.from_method(self.method).loss or AbsoluteError()
        options = TrainingOptions(
            loss, adds_correction=False, uses_recent_actuals=True, z_thresholds=_Z_THRESHOLDS
        )
        model = fit_point_model(examples, timeline.now, options)
        return model and replace(model, weight_strength=model.weight_strength * (self.method.strength or 0))
