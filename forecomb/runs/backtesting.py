"""From raw series to a combined forecast, for `forecast` and `run`: backtest a pool, then combine it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from forecomb.arrays import Bools, Ints, sum_segments
from forecomb.backtest.run import Backtest, backtest, default_origins
from forecomb.backtest.series_kinds import find_dominant_season_lengths
from forecomb.backtest.spec import ModelSpec
from forecomb.context.covariates import look_up_context
from forecomb.data.panel import Panel
from forecomb.data.series import Series
from forecomb.engine.blends import merge_blends
from forecomb.engine.method import Blend, Method
from forecomb.engine.timeline import Timeline, get_last_periods
from forecomb.pipeline.clipping import is_nonnegative
from forecomb.pipeline.fitted import FittedPipeline, fit_pipeline
from forecomb.pipeline.predict import predict_rows

# A period is off-season if its value is below this fraction of the horizon's mean one season earlier.
_OFF_SEASON_FRACTION = 0.1
# Unrepresentative rows are dropped only from series that keep this many others.
_MIN_REMAINING_ROWS = 2


class Backtester:
    """A pool of models and how to backtest it. `options` are those of `backtest`, such as `seed` and `store`.

    With `nonnegative`, the models' forecasts of a series that has never been negative are clipped at zero.
    """

    def __init__(
        self, pool: Sequence[ModelSpec], origins: int = 4, nonnegative: bool = False, **options: Any
    ):
        self.pool, self.origins, self.nonnegative, self.options = pool, origins, nonnegative, options

    def backtest(
        self,
        series: Series,
        horizon: int,
        future_ds: Ints,
        levels: Sequence[float] = (),
        *,
        context_cols: Sequence[str] = (),
    ) -> BacktestSplit:
        """Return the pool's forecasts, with quantiles at `levels` from the models that have them."""
        origins, season_lengths = default_origins(horizon, self.origins), find_dominant_season_lengths(series)
        # The default origins cover only part of a longer season, so its last two repetitions are added.
        long_seasons = np.where((season_lengths > origins[-1]) & (self.origins > 0), season_lengths, 0)
        origins += (*np.unique(long_seasons), *np.unique(2 * long_seasons))
        # A model's point forecast serves as its median.
        options = {"levels": [level for level in levels if level != 0.5], **self.options}
        result = backtest(series, self.pool, horizon=horizon, origins=origins, future_ds=future_ds, **options)
        if season_lengths.any():
            panel = _drop_unrepresentative_rows(
                result.panel, series, season_lengths, long_seasons > 0, horizon
            )
            result = replace(result, panel=panel)
        if context_cols:
            context = look_up_context(result.panel, series, context_cols)
            result = replace(result, panel=replace(result.panel, context=context))
        return BacktestSplit(result, self.nonnegative)


def _drop_unrepresentative_rows(
    panel: Panel, series: Series, season_lengths: Ints, has_long_season: Bools, horizon: int
) -> Panel:
    """Drop the rows of seasonal series that were forecast from too few seasons, or lie in an off-season."""
    series_index, has_actual = panel.owner, ~np.isnan(panel.y)
    # A seasonal model needs two seasons, but a series with fewer than three must accept less.
    min_lengths = np.clip(series.lengths - season_lengths, season_lengths, 2 * season_lengths)
    min_cutoffs = series.ds[np.maximum(series.offsets[:-1] + min_lengths - 1, 0)]
    is_too_early = (season_lengths > 0)[series_index] & (panel.cutoff < min_cutoffs[series_index])
    last_season_rows = (series.offsets[1:] - season_lengths)[:, None] + np.arange(horizon)
    horizon_level = np.abs(series.y.take(last_season_rows, mode="clip")).mean(axis=1)
    is_off_season = has_long_season[series_index] & (
        np.abs(panel.y) < _OFF_SEASON_FRACTION * horizon_level[series_index]
    )
    is_kept = np.ones(panel.n_rows, bool)
    for is_unrepresentative in (is_too_early, is_off_season):
        remaining_counts = sum_segments(is_kept & ~is_unrepresentative & has_actual, panel.offsets)
        is_kept &= ~(is_unrepresentative & (remaining_counts >= _MIN_REMAINING_ROWS)[series_index])
    return panel.take(np.flatnonzero(is_kept))


class BacktestSplit:
    """A backtest's rows, split into the `history` and the `future` after the end of each series."""

    def __init__(self, result: Backtest, nonnegative: bool) -> None:
        panel = result.panel
        self.failures, self.fitted, self.reused = result.failures, result.fitted, result.reused
        self.floor = np.where(is_nonnegative(panel, panel) & nonnegative, 0, -np.inf)
        quantiles = None if panel.quantiles is None else np.maximum(panel.quantiles, self.floor)
        self.panel = replace(panel, forecasts=np.maximum(panel.forecasts, self.floor), quantiles=quantiles)
        self.future_rows, self.history_rows = (
            np.flatnonzero(np.isnan(panel.y)),
            np.flatnonzero(~np.isnan(panel.y)),
        )
        self.future, self.history = self.panel.take(self.future_rows), self.panel.take(self.history_rows)

    def combine(self, method: Method, levels: tuple[float, ...] = ()) -> Combination:
        return Combination(self, fit_pipeline(method, self.history), levels)


@dataclass(frozen=True)
class Combination:
    """One method's combination of a backtest."""

    split: BacktestSplit
    pipeline: FittedPipeline
    levels: tuple[float, ...] = ()
    """The probabilities at which `forecast` has quantiles."""

    @property
    def tuned_method(self) -> Method:
        return self.pipeline.tuned_method

    @property
    def timeline(self) -> Timeline:
        return Timeline.from_last_periods(
            get_last_periods(self.split.history), self.split.panel.dated, self.split.panel
        )

    @cached_property
    def forecast(self) -> Blend:
        return predict_rows(self.pipeline, self.split.future, self.levels)

    @cached_property
    def replay(self) -> Blend:
        """The out-of-sample blend of the history."""
        return predict_rows(self.pipeline, self.split.history)

    @property
    def blend(self) -> Blend:
        """`replay` and `forecast`, in the rows of the whole panel."""
        return merge_blends(
            [(self.split.history_rows, self.replay), (self.split.future_rows, self.forecast)],
            self.split.panel,
        )
