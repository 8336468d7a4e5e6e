"""The context stage: adjust a blend to its rows' context, by models trained on the method's past errors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from forecomb.arrays import Ints
from forecomb.context.examples import Examples, TrainingOptions, select_context_sample
from forecomb.context.features import SeriesSummaries
from forecomb.context.point_model import PointModel, fit_point_model
from forecomb.context.width_model import WIDTH_LEVELS, WidthModel, fit_width_model
from forecomb.data.panel import Panel
from forecomb.engine.blends import merge_blends, take_blend_rows
from forecomb.engine.method import Blend, Method
from forecomb.engine.timeline import Timeline
from forecomb.engine.walk_forward import thin_times
from forecomb.pipeline.clipping import clip_points, clip_quantiles

# A cost limit, as a density for `thin_times`: past rows get a new model each time the history grows by 1/6.
_MODEL_DENSITY = 6

type EarlierStages = Callable[[tuple[float, ...]], Blend]
"""Returns the blend of some rows without their context, with quantiles at the given levels."""


@dataclass(frozen=True)
class ContextStage:
    """The context models of one method and history. Each is fitted once, on first use."""

    method: Method
    history: Panel
    replay: Callable[[Panel], EarlierStages]
    """Return the earlier stages of a walk-forward evaluation of a sample."""
    _point_models: dict[int, PointModel | None] = field(default_factory=dict, init=False)
    _width_models: dict[int, WidthModel | None] = field(default_factory=dict, init=False)

    def run(self, run_stages: EarlierStages, rows: Panel, origins: Ints, levels: tuple[float, ...]) -> Blend:
        """Combine `rows` by `run_stages`, and adjust each by the last model at or before its origin."""
        all_levels = tuple(sorted({*levels, *WIDTH_LEVELS})) if levels else ()
        blend = self._adjust_blend(run_stages(all_levels), rows, origins)
        if blend.quantiles is None:
            return blend
        return replace(blend, levels=levels, quantiles=blend.quantiles[np.searchsorted(all_levels, levels)])

    def _adjust_blend(self, blend: Blend, rows: Panel, origins: Ints) -> Blend:
        if not self._sample.n_rows:
            return blend
        model_index = np.searchsorted(self._model_times, origins, "right") - 1
        parts = []
        for index in np.unique(model_index):
            indices = np.flatnonzero(model_index == index)
            part = blend if len(indices) == rows.n_rows else take_blend_rows(blend, indices)
            if index >= 0:
                part_rows = rows if len(indices) == rows.n_rows else rows.take(indices)
                part = self._adjust_at_time(part, part_rows, int(self._model_times[index]))
            parts.append((indices, part))
        return merge_blends(parts, rows)

    def _adjust_at_time(self, base: Blend, rows: Panel, time: int) -> Blend:
        if time not in self._point_models:
            options = TrainingOptions.from_method(self.method)
            self._point_models[time] = fit_point_model(self._examples, time, options)
        point_model = self._point_models[time]
        if point_model is None or not (point_model.has_effect or base.levels):
            return base
        summaries = SeriesSummaries.from_history(self.history, rows)
        blend = point_model.adjust_blend(summaries, rows, base)
        if (blend.values < 0).any():
            blend = clip_points(blend, rows, self.history)
        if base.quantiles is None:
            return blend
        if time not in self._width_models:
            self._width_models[time] = fit_width_model(self._examples, self._intervals, point_model)
        if width_model := self._width_models[time]:
            quantiles = width_model.adjust_quantiles(summaries, rows, base, blend.values)
        else:
            quantiles = base.quantiles + (blend.values - base.values)
        if rows.holds_distributions and 0.5 in base.levels:
            # The point forecast of a distribution is its median.
            sides = np.sign(np.array(base.levels) - 0.5)[:, None]
            quantiles = blend.values + sides * np.maximum(sides * (quantiles - blend.values), 0)
        return clip_quantiles(replace(blend, quantiles=quantiles), rows, self.history)

    @cached_property
    def _sample(self) -> Panel:
        return select_context_sample(self.history)

    @cached_property
    def _replay_sample(self) -> EarlierStages:
        return self.replay(self._sample)

    @cached_property
    def _examples(self) -> Examples:
        return Examples(self._sample, self._replay_sample(()))

    @cached_property
    def _intervals(self) -> Blend:
        return self._replay_sample(WIDTH_LEVELS)

    @cached_property
    def _model_times(self) -> Ints:
        times = np.unique(Timeline.from_history(self._sample).get_availability_times(self._sample))
        return np.union1d(thin_times(times, _MODEL_DENSITY), times[-1:])
