"""A wrapper that gives any method separate weights for each horizon step."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from forecomb.arrays import Ints, compute_offsets
from forecomb.data.panel import Panel
from forecomb.engine.blends import take_blend_rows
from forecomb.engine.groups import group_series
from forecomb.engine.method import Blend, Method
from forecomb.engine.wrapper import MethodWrapper


@dataclass(frozen=True)
class PerStep(MethodWrapper):
    """Treat each (series, step) pair as a series, and pool it only with series of the same step."""

    method: Method
    steps: tuple[int, ...] = ()
    """The steps that have weights, set by `tune`. Any other step uses the next larger one, or the last."""

    @property
    def inner(self) -> Method:
        return self.method

    def replace_inner(self, inner: Method) -> Self:
        return replace(self, method=inner)

    def tune(self, history: Panel) -> Method:
        steps = self.steps or tuple(np.unique(history.step).tolist()) or (1,)
        return MethodWrapper.tune(replace(self, steps=steps), history)

    def transform_history(self, history: Panel) -> Panel:
        return self._split_by_step(history)[0]

    def combine_rows(self, state: Any, rows: Panel, arrivals: Panel | None) -> Blend:
        split_rows, row_order = self._split_by_step(rows)
        return take_blend_rows(super().combine_rows(state, split_rows, arrivals), np.argsort(row_order))

    def _split_by_step(self, panel: Panel) -> tuple[Panel, Ints]:
        """Return a panel with one series per (series, step), and the source row of each of its rows."""
        step_count = max(len(self.steps), 1)
        step_index = np.minimum(np.searchsorted(self.steps, panel.step), step_count - 1)
        split_series_index = panel.owner * step_count + step_index
        row_order = np.argsort(split_series_index, kind="stable")
        source_series = np.repeat(np.arange(panel.n_series), step_count)
        groups = (group_series(panel).group_index[:, None] * step_count + np.arange(step_count)).ravel()
        offsets = compute_offsets(np.bincount(split_series_index, minlength=len(source_series)))
        split_panel = replace(panel.with_series(source_series), groups=groups).with_rows(row_order, offsets)
        return split_panel, row_order


def get_weighted_steps(method: Method) -> tuple[int, ...]:
    """Return the steps that have their own weights, which is empty unless `method` is a `PerStep`."""
    return method.steps if isinstance(method, PerStep) else ()
