"""`Task`: the rows and metrics to score, from a user's table, a backtest or an M4 submission."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from forecomb.aggregation.options import NO_AGGREGATION, Aggregation
from forecomb.aggregation.validation import check_hierarchy, select_scored_sums
from forecomb.aggregation.windows import Windows, sum_panel
from forecomb.arrays import Floats, sum_segments
from forecomb.checks import check_choice
from forecomb.data.panel import Panel, find_interval_percents
from forecomb.distributions.resampling import Sampling
from forecomb.engine.method import Method
from forecomb.engine.outliers import filter_outliers
from forecomb.engine.timeline import Timeline, get_last_periods
from forecomb.errors import InputError
from forecomb.evaluation.results import MethodResult, summarize_combination
from forecomb.evaluation.sample_losses import score_samples
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.pipeline.sample_stages import draw_combined_samples
from forecomb.scoring.metrics import QUANTILE_METRICS, Metric, MetricSpec, RelativeMetric, SampleMetric
from forecomb.scoring.sample_scores import SampleLoss
from forecomb.tables.schema import TableSchema

BENCHMARK = "Naive2"
_DECILES = tuple(tenth / 10 for tenth in range(1, 10))
# The default metric is RMSSE if at least this fraction of the series is intermittent.
_MIN_INTERMITTENT_FRACTION = 0.1


@dataclass(frozen=True)
class Task:
    history: Panel
    """The rows that the methods may learn from, without look-ahead."""
    rows: Panel
    """The forecasts that are combined and scored, with their actuals."""
    metrics: Mapping[str, Metric | RelativeMetric]
    """The first metric ranks the methods."""
    naive2: Floats | None = None
    """In a competition, the benchmark's forecasts of `rows`. There, every row must be forecast."""
    rivals: Panel | None = None
    """Other forecasts of `rows`, which are scored but not combined."""
    max_fits: int | None = None
    specialists: tuple[str, ...] = ()
    """The models that apply to only some series, whose missing forecasts a competition does not penalize."""
    aggregation: Aggregation = NO_AGGREGATION
    step_rows: Panel | None = None
    """The forecasts that are combined, if `rows` holds their running sums."""

    @cached_property
    def sample_losses(self) -> list[SampleLoss]:
        """The losses of samples that are scored."""
        components = (component for metric in self.metrics.values() for component in metric.components)
        return list(dict.fromkeys(item.sample_loss for item in components if isinstance(item, SampleMetric)))

    @property
    def ranking_metric(self) -> str:
        return next(iter(self.metrics))

    @cached_property
    def levels(self) -> tuple[float, ...]:
        """The probabilities of the quantiles that are scored."""
        components = (component for metric in self.metrics.values() for component in metric.components)
        return tuple(sorted({level for component in components for level in component.levels}))

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.from_last_periods(get_last_periods(self.history), self.rows.dated, self.rows)

    def replay(self, method: Method) -> MethodResult:
        """Combine each row with only the actuals that were available at its origin."""
        pipeline, rows = fit_pipeline(method, self.history), self.step_rows or self.rows
        blend = predict_rows(
            pipeline, rows, self.levels, max_fits=self.max_fits, aggregation=self.aggregation
        )
        result = summarize_combination(method, self.rows, blend, self.timeline)
        if not self.sample_losses:
            return result
        samples = draw_combined_samples(blend, self.rows, Sampling())
        return replace(result, sample_losses=score_samples(samples, self.rows, self.sample_losses))


def aggregate_task(task: Task, aggregation: Aggregation, schema: TableSchema) -> Task:
    """Return `task` with `aggregation`, which reconciles the methods' forecasts and sums all forecasts."""
    aggregation = aggregation.with_delay(schema.options.delay, task.history)
    if aggregation.hierarchy is not None:
        check_hierarchy(aggregation.hierarchy, task.history, task.rows, schema)
    if not aggregation.cumulative:
        return replace(task, aggregation=aggregation)
    rows = select_scored_sums(task.rows, aggregation.first_step, schema)
    return replace(
        task, rows=sum_panel(rows, Windows.from_panel(rows)), aggregation=aggregation, step_rows=rows
    )


def select_scored_rows(history: Panel, warmup: float) -> Panel:
    """Return the rows of `history` to score, which excludes the first `warmup` fraction of its origins."""
    timeline = Timeline.from_history(history)
    origins = timeline.get_origins(history)
    if len(distinct_origins := np.unique(origins)):
        first_origin = max(
            distinct_origins[int(warmup * len(distinct_origins))],
            timeline.get_availability_times(history).min(),
        )
        is_scored = (origins >= first_origin) & np.isfinite(history.forecasts).any(axis=0)
        if is_scored.any():
            return history.take(np.flatnonzero(is_scored))
    raise InputError(
        "No forecast in `history` was made after one of its actuals was available, so there is nothing to "
        "replay. It needs at least two cutoffs, or two periods if it has no cutoff column."
    )


def select_scored_version(rows: Panel, score_on: str) -> Panel:
    """Return `rows` with the "latest" version of each actual as `y`, or with its "first_release"."""
    check_choice("score_on", score_on, ("latest", "first_release"))
    if score_on == "latest":
        return rows
    if rows.vintages is None:
        raise InputError("score_on='first_release' requires a table of `actuals` with a column `as_of`.")
    return rows.with_first_releases()


def choose_default_metric(history: Panel) -> str:
    """Return "crps" for samples, "wis" for quantiles, "rmsse" for intermittent demand, and else "mase".

    Under absolute error, the best forecast of intermittent demand is zero.
    """
    if history.holds_distributions:
        return "crps" if history.holds_samples else "wis"
    has_demand = sum_segments(history.y > 0, history.offsets) > 0
    is_intermittent = filter_outliers(history).statistics.is_intermittent & has_demand
    return "rmsse" if is_intermittent.mean() >= _MIN_INTERMITTENT_FRACTION else "mase"


def choose_scored_levels(levels: tuple[float, ...], metric: MetricSpec | None) -> tuple[float, ...]:
    """Return `levels`, plus the median if they form intervals; or deciles if only `metric` needs levels."""
    if not levels:
        return _DECILES if str(metric).lower() in QUANTILE_METRICS else ()
    return tuple(sorted({*levels, 0.5})) if 2 * len(find_interval_percents(levels)) == len(levels) else levels
