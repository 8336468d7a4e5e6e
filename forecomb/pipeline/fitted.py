"""`FittedPipeline`: a method together with the history that it was tuned and fitted on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from forecomb.arrays import Ints
from forecomb.data.merging import concatenate_panels
from forecomb.data.panel import Panel
from forecomb.engine.method import Method
from forecomb.engine.snapshots import Origin, select_tuning_history
from forecomb.engine.timeline import NEVER, Timeline, get_last_periods
from forecomb.methods.probability_pool import adapt_to_probabilities
from forecomb.methods.registry import get_method_name, get_spec
from forecomb.pipeline.calibrators import Calibrators
from forecomb.pipeline.context_stage import ContextStage


@dataclass(frozen=True)
class _ChunkedHistory:
    """A history in the chunks that it arrived in, so that an update does not copy the earlier rows."""

    chunks: tuple[Panel, ...]

    @cached_property
    def panel(self) -> Panel:
        return concatenate_panels(list(self.chunks))

    def get_panel(self) -> Panel:
        return self.panel


@dataclass(frozen=True)
class FittedPipeline:
    method: Method
    """The method as the user gave it, with its unset hyperparameters."""
    tuned_method: Method
    """The method with all hyperparameters set."""
    state: Any
    """None until `ensure_fitted` is called, so that consecutive changes cost one fit."""
    chunked_history: _ChunkedHistory
    last_periods: Ints
    """Shape (n_series,): the period of each series' last actual, or `NEVER`."""
    tuned_last_periods: Ints
    """The same at the time of tuning."""
    snapshot_cache: dict[Origin, FittedPipeline] = field(default_factory=dict, init=False)
    """For a history with vintages, the pipeline of the last snapshot that was used."""
    context_stages: dict[bool, ContextStage] = field(default_factory=dict, init=False)
    """Created on first use: the stage of `tuned_method` under True, and that of `method` under False."""

    @property
    def history(self) -> Panel:
        return self.chunked_history.panel

    @property
    def chunks(self) -> tuple[Panel, ...]:
        return self.chunked_history.chunks

    @property
    def last_chunk(self) -> Panel:
        """The last chunk of the history, which has every series and model seen so far."""
        return self.chunks[-1]

    @cached_property
    def tuned_calibrators(self) -> Calibrators:
        return Calibrators(self.tuned_method, self.chunked_history.get_panel)

    @cached_property
    def untuned_calibrators(self) -> Calibrators:
        """The calibrators for origins before the time of tuning."""
        return Calibrators(self.method, self.chunked_history.get_panel)

    def get_last_periods_for(self, rows: Panel) -> Ints:
        """Return the period of the last actual of each series of `rows`, or `NEVER`."""
        return _pad_periods(self.last_periods, rows.n_series)

    def can_append(self, new_rows: Panel) -> bool:
        """Return whether all `new_rows` come after the last actual of their series."""
        return bool((new_rows.ds > self.get_last_periods_for(new_rows)[new_rows.owner]).all())

    def append_rows(self, new_rows: Panel) -> Self:
        """Append `new_rows`, which are aligned to `last_chunk` and later than it, without tuning again."""
        last_periods = np.maximum(self.get_last_periods_for(new_rows), get_last_periods(new_rows))
        has_same_columns = (new_rows.models, new_rows.levels) == (
            self.last_chunk.models,
            self.last_chunk.levels,
        )
        state = None
        if has_same_columns and self.state is not None:
            state = self.tuned_method.update(self.state, _truncate_raw_series(new_rows, last_periods))
        return replace(
            self,
            state=state,
            chunked_history=_ChunkedHistory((*self.chunks, new_rows)),
            last_periods=last_periods,
            tuned_last_periods=_pad_periods(self.tuned_last_periods, new_rows.n_series),
        )

    def replace_history(self, history: Panel) -> FittedPipeline:
        """Replace the history with a revised one that is aligned to `last_chunk`, without tuning again."""
        pipeline = tune_pipeline(self.method, history, pinned=self.tuned_method)
        return replace(pipeline, tuned_last_periods=_pad_periods(self.tuned_last_periods, history.n_series))

    def ensure_fitted(self) -> Self:
        """Return the pipeline with its state, which `predict_rows` requires."""
        if self.state is not None:
            return self
        state = self.tuned_method.fit(_truncate_raw_series(self.history, self.last_periods))
        return replace(self, state=state, chunked_history=_ChunkedHistory((self.history,)))

    def extend_to(self, rows: Panel) -> Self:
        """Return the fitted pipeline extended to the series and models of `rows`, aligned to `last_chunk`."""
        if rows.n_series == self.last_chunk.n_series and rows.models == self.last_chunk.models:
            return self.ensure_fitted()
        # A series without actuals must not displace another from the pooled sample.
        importance = np.zeros(rows.n_series)
        importance[: self.last_chunk.n_series] = (
            1 if self.last_chunk.importance is None else self.last_chunk.importance
        )
        return self.append_rows(
            replace(rows.take(np.zeros(0, np.int64)), importance=importance)
        ).ensure_fitted()


def fit_pipeline(method: Method, history: Panel) -> FittedPipeline:
    """Tune `method` on `history`, and fit it."""
    return tune_pipeline(method, history).ensure_fitted()


def tune_pipeline(method: Method, history: Panel, *, pinned: Method | None = None) -> FittedPipeline:
    """Tune `method` on `history` without fitting it. `pinned` is the result of an earlier tuning to keep."""
    name = get_method_name(get_spec(method))
    method = adapt_to_probabilities(method, history, name)
    pinned = pinned and adapt_to_probabilities(pinned, history, name)
    last_periods = get_last_periods(history)
    tuning_history = select_tuning_history(history)
    tuned_method = (pinned or method).tune(
        _truncate_raw_series(tuning_history, get_last_periods(tuning_history))
    )
    return FittedPipeline(method, tuned_method, None, _ChunkedHistory((history,)), last_periods, last_periods)


def _pad_periods(periods: Ints, series_count: int) -> Ints:
    return np.concatenate([periods, np.full(series_count - len(periods), NEVER)])


def _truncate_raw_series(panel: Panel, last_periods: Ints) -> Panel:
    timeline = Timeline.from_last_periods(last_periods, panel.dated)
    return timeline.truncate_raw_series(panel, timeline.now)
