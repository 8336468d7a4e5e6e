"""`combine` for a Parquet history that is too large for memory.

All pooled statistics come from a bounded sample of the series. A first pass over the buckets of series
collects that sample, and a second gives each bucket the weights that it would have in the whole panel.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from forecomb.api.prediction import NOTHING_TO_COMBINE, Prediction, prepare_prediction
from forecomb.api.rows import find_future_rows, select_observed_rows
from forecomb.arrays import Ints
from forecomb.data.merging import (
    align_panel,
    concatenate_panels,
    find_id_indices,
    reindex_levels,
    reindex_models,
)
from forecomb.data.panel import Panel
from forecomb.engine.broken_models.detection import BrokenModels, find_broken_models, select_test_series
from forecomb.engine.groups import select_pooled_series
from forecomb.engine.method import Method
from forecomb.engine.timeline import NEVER, Timeline, get_last_periods
from forecomb.engine.walk_forward import Schedule, plan_fits
from forecomb.errors import InputError
from forecomb.pipeline.fitted import FittedPipeline, fit_pipeline
from forecomb.tables.columns.names import AS_OF, normalize_column_name
from forecomb.tables.files.buckets import BucketStore, TableScanner, partition_into_buckets
from forecomb.tables.forecasts import ForecastTable, read_forecasts
from forecomb.tables.hubs.directory import find_hub
from forecomb.tables.inference.alignment import decide_shared_calendar, get_series_ends
from forecomb.tables.inference.probabilities import may_be_binary
from forecomb.tables.inference.scale import exclude_off_scale_columns
from forecomb.tables.options import TableOptions
from forecomb.tables.panel_builder import assign_forecast_type
from forecomb.tables.plan import ReadPlan
from forecomb.tables.reshaping.per_model import list_model_tables
from forecomb.tables.schema import TableSchema

BUCKET_CELLS = 12_000_000


class _Bucket(NamedTuple):
    history: Panel
    table: ForecastTable | None
    """The table with the rows to combine, or None if there are none."""
    requested_rows: Ints | None
    """The rows of `table` to combine, or None for all."""
    series_ends: list[tuple[Ints, int]]
    """The result of `get_series_ends` for the history's table, if the bucket has one."""


class _Survey(NamedTuple):
    """The result of the first pass."""

    sample: Panel
    origin_counts: list[tuple[Ints, Ints]]
    """For each bucket with rows to combine, their distinct origins and the number of rows at each."""
    levels: tuple[float, ...]
    outlier_test_samples: list[tuple[Panel, Panel]]
    """For the same buckets, the history and the rows to combine of the outlier test's series."""
    series_ends: list[tuple[Ints, int]]
    """The result of `get_series_ends` for each bucket with a history."""


def stream_predictions(
    history: Path, forecasts: Path | None, options: TableOptions, method: Method, actuals: Path | None = None
) -> Iterator[Prediction] | None:
    """Return the prediction of each bucket, or None if the history should be read at once."""
    if any(find_hub(path) or list_model_tables(path, options) for path in (history, forecasts)):
        return None
    if options.category_col or TableScanner(history, options).cell_count <= 2 * BUCKET_CELLS:
        return None
    paths = {"history": history, "forecasts": forecasts, "actuals": actuals}
    scanners = {role: TableScanner(Path(path), options) for role, path in paths.items() if path is not None}
    # A bucket cannot be added to a sample whose actuals differ at every origin.
    if "actuals" in scanners and set(AS_OF) & {
        *map(normalize_column_name, scanners["actuals"].dataset.schema.names)
    }:
        return None
    # Scales are checked once, on the sample of all series.
    head = read_forecasts(scanners["history"].read_first_batch(), options, partial=True, check_scale=False)
    # Only the whole history shows whether it holds probabilities, or how many samples it has.
    if head.panel.components is not None or may_be_binary(head.panel, head.plan):
        return None
    if not head.has_time or not all(scanner.find_id_columns(head.options) for scanner in scanners.values()):
        return None
    return _iterate_predictions(scanners, head, options, method)


def _iterate_predictions(
    scanners: dict[str, TableScanner], head: ForecastTable, options: TableOptions, method: Method
) -> Iterator[Prediction]:
    """The first rows, `head`, determine the key columns. The whole history is validated before any result."""
    # A model may first appear in any bucket.
    plan = head.plan.with_options(
        models=options.models, target_col=options.target_col or head.options.target_col
    )
    # Without levels the plan fixes no forecast type, which is inferred from the sample instead.
    plan = replace(plan, levels=())
    with partition_into_buckets(scanners, plan.options, BUCKET_CELLS) as buckets:
        reader = _BucketReader(buckets, head.schema, plan, frozenset(scanners))
        survey = reader.survey_buckets(head.panel)
        template = replace(head.panel, dated=_is_shared_calendar(head, options, survey))
        replays_history = not survey.origin_counts and "actuals" in scanners
        if replays_history or template.dated != head.panel.dated:
            plan = plan.with_options(shared_calendar=template.dated)
            reader = replace(reader, plan=plan, replays_history=replays_history)
            survey = reader.survey_buckets(template)
        if not survey.origin_counts:
            raise InputError(NOTHING_TO_COMBINE)
        sample, plan = exclude_off_scale_columns(*assign_forecast_type(survey.sample, plan))
        plan = plan.with_options(models=sample.models)
        description = read_forecasts(scanners["history"].read_first_batch(), plan, partial=True).description
        reader = replace(reader, schema=replace(head.schema, description=description), plan=plan)
        schedule = _plan_shared_fits(sample, survey.origin_counts)
        broken_models = _find_shared_broken_models(sample, survey.outlier_test_samples)
        predict = partial(
            reader.predict_bucket, fit_pipeline(method, sample), schedule, broken_models, survey.levels
        )
        # No variable refers to one bucket's tables while the next is read.
        yield from filter(None, map(predict, range(buckets.bucket_count)))


def _is_shared_calendar(head: ForecastTable, options: TableOptions, survey: _Survey) -> bool:
    """Decide from all series, since the first rows cannot show where the series end."""
    if head.time_encoding.is_absolute:
        return True
    last_periods, last_observed_periods = zip(*survey.series_ends, strict=True)
    options = replace(head.options, shared_calendar=options.shared_calendar)
    return decide_shared_calendar(
        options, head.time_encoding, np.concatenate(last_periods), max(last_observed_periods)
    )


@dataclass(frozen=True)
class _BucketReader:
    buckets: BucketStore
    schema: TableSchema
    plan: ReadPlan
    roles: frozenset[str]
    """Those of "history", "forecasts" and "actuals" that have a table."""
    replays_history: bool = False
    """Whether to combine every row of the history."""

    def survey_buckets(self, template: Panel) -> _Survey:
        sample, origin_counts, levels = template.select(np.zeros(0, np.int64)), [], set[float]()
        series_ends: list[tuple[Ints, int]] = []
        outlier_test_samples = []
        for index in range(self.buckets.bucket_count):
            history, table, requested_rows, bucket_ends = self._read_bucket(index, sample)
            series_ends += bucket_ends
            if table is not None:
                rows = table.panel if requested_rows is None else table.panel.take(requested_rows)
                origin_counts.append(_count_origins(rows, history))
                levels.update(table.panel.levels)
                outlier_test_samples.append(_select_outlier_test_sample(history, rows))
                del rows
            sample = _reduce_to_sample(
                concatenate_panels([sample, align_panel(_reduce_to_sample(history), sample)[0]])
            )
            del history, table
        return _Survey(
            sample.select(np.argsort(sample.ids)),
            origin_counts,
            tuple(sorted(levels)),
            outlier_test_samples,
            series_ends,
        )

    def predict_bucket(
        self,
        sample_pipeline: FittedPipeline,
        schedule: Schedule | None,
        broken_models: BrokenModels,
        levels: tuple[float, ...],
        index: int,
    ) -> Prediction | None:
        """Return the prediction of bucket `index`, by adding its series to `sample_pipeline`."""
        sample = sample_pipeline.last_chunk
        history, table, requested_rows, _ = self._read_bucket(index, sample)
        if table is None:
            return None
        table = replace(table, panel=reindex_levels(table.panel, levels))
        history = reindex_levels(align_panel(history, sample)[0], sample.levels)
        history = history.take(np.flatnonzero(history.owner >= sample.n_series))
        prediction = prepare_prediction(
            sample_pipeline.append_rows(history), self.schema, table, requested_rows
        )
        # Only this bucket's series appear in the result, so the sample's ids may be arbitrary.
        ids = table.id_values[find_id_indices(prediction.rows.ids, table.panel.ids)]
        return replace(
            prediction,
            schema=replace(self.schema, id_values=ids),
            schedule=schedule,
            broken_models=broken_models,
        )

    def _read_bucket(self, index: int, template: Panel) -> _Bucket:
        pa.default_memory_pool().release_unused()
        rows, forecasts, actuals = (
            self.buckets.read_bucket(role, index) for role in ("history", "forecasts", "actuals")
        )
        read = partial(read_forecasts, options=self.plan, check_scale=False)
        series_ends = []
        if rows is None:
            history = template.select(np.zeros(0, np.int64))
        else:
            table = read(rows, future="actuals" in self.roles and actuals is None, actuals=actuals)
            history = select_observed_rows(table.panel, self.schema)
            series_ends.append(get_series_ends(table.panel.offsets, table.panel.ds, table.panel.y))
            if "forecasts" not in self.roles:
                requested_rows = (
                    np.arange(table.panel.n_rows) if self.replays_history else find_future_rows(table.panel)
                )
                return _Bucket(history, table if len(requested_rows) else None, requested_rows, series_ends)
        return _Bucket(
            history, None if forecasts is None else read(forecasts, future=True), None, series_ends
        )


def _count_origins(rows: Panel, history: Panel) -> tuple[Ints, Ints]:
    rows = align_panel(rows, history)[0]
    last_periods = np.pad(
        get_last_periods(history), (0, rows.n_series - history.n_series), constant_values=NEVER
    )
    return np.unique(
        Timeline.from_last_periods(last_periods, history.dated, rows).get_origins(rows), return_counts=True
    )


def _reduce_to_sample(history: Panel) -> Panel:
    """Keep the sample, and one series that reaches the last date so that the timeline is unchanged."""
    series = select_pooled_series(history)
    if history.dated and history.n_series:
        series = np.union1d(series, [get_last_periods(history).argmax()])
    return history if len(series) == history.n_series else history.select(series)


def _select_outlier_test_sample(history: Panel, rows: Panel) -> tuple[Panel, Panel]:
    """Return the point forecasts of `history` and `rows` for the series that the panel-wide test uses."""
    rows = align_panel(rows.points(), history)[0]
    series = select_test_series(rows)
    return align_panel(history.points(), rows)[0].select(series), rows.select(series)


def _find_shared_broken_models(sample: Panel, test_samples: list[tuple[Panel, Panel]]) -> BrokenModels:
    """Run the panel-wide outlier test once for all buckets, on the models of `sample`."""
    history = rows = sample.points().select(np.zeros(0, np.int64))
    for bucket_history, bucket_rows in test_samples:
        history = concatenate_panels([history, align_panel(bucket_history, history)[0]])
        rows = concatenate_panels([rows, align_panel(bucket_rows, rows)[0]])
    history, rows = _select_outlier_test_sample(
        reindex_models(history, sample.models), reindex_models(rows, sample.models)
    )
    return find_broken_models(
        history, rows, Timeline.from_last_periods(get_last_periods(history), rows.dated, rows)
    )


def _plan_shared_fits(sample: Panel, origin_counts: list[tuple[Ints, Ints]]) -> Schedule | None:
    """Return the schedule for the past rows of all buckets, or None if there are none."""
    timeline = Timeline.from_history(sample)
    past_origins = np.concatenate(
        [np.repeat(times, counts * (times < timeline.now)) for times, counts in origin_counts]
    )
    return plan_fits(sample, timeline, past_origins) if len(past_origins) else None
