"""`Prediction`: the combination of the rows of a user's table, with its warnings and result tables."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from forecomb.aggregation.options import NO_AGGREGATION, Aggregation
from forecomb.aggregation.validation import check_consecutive_steps, check_hierarchy, check_sum_lengths
from forecomb.aggregation.windows import expand_to_windows
from forecomb.api.explanation import build_explanation
from forecomb.api.rows import align_to_history, raise_if_before_history, raise_if_probabilities_have_levels
from forecomb.arrays import Floats, Ints
from forecomb.calibration.residual_calibrator import MIN_RESIDUAL_COUNT
from forecomb.data.forecast_types import PointForecasts
from forecomb.data.panel import Panel, find_interval_percents, get_interval_levels
from forecomb.distributions.levels import RequestedLevels
from forecomb.distributions.resampling import Sampling
from forecomb.engine.broken_models.detection import BrokenModels
from forecomb.engine.method import Blend
from forecomb.engine.walk_forward import Schedule
from forecomb.errors import InputError, warn_about_input
from forecomb.evaluation.results import average_weights_by_series
from forecomb.methods.registry import get_method_name, get_spec
from forecomb.methods.weight_bounds import find_bounded_method
from forecomb.pipeline.fitted import FittedPipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.pipeline.sample_stages import draw_combined_samples
from forecomb.tables.forecasts import ForecastTable
from forecomb.tables.schema import TableSchema

TOO_FEW_ACTUALS = (
    f"`level` and `quantiles` require at least {MIN_RESIDUAL_COUNT} actuals at or before the cutoff."
)
_SUM_LENGTH_ADVICE = "Add past forecasts of that many steps, with a cutoff column, or combine fewer steps."
NOTHING_TO_COMBINE = (
    "There is nothing to combine. Give a table of forecasts, or end the history with rows that have no "
    "actual yet. For the weights alone, use Combiner.weights_, or --weights without --output."
)


def build_result_columns(blend: Blend, requested: RequestedLevels) -> dict[str, Floats]:
    """Return `combined`, its interval bounds named and ordered as in statsforecast, and its quantiles."""
    levels = {f"lo-{percent:g}": get_interval_levels(percent)[0] for percent in reversed(requested.percents)}
    levels |= {f"hi-{percent:g}": get_interval_levels(percent)[1] for percent in requested.percents}
    levels |= {f"q-{100 * level:.8g}": level for level in requested.quantiles}
    quantiles = dict(zip(blend.levels, () if blend.quantiles is None else blend.quantiles, strict=True))
    return {"combined": blend.values} | {
        f"combined-{name}": quantiles[level] for name, level in levels.items()
    }


@dataclass(frozen=True)
class Prediction:
    table: ForecastTable
    source_rows: Ints
    """For each of `rows`, its index in `table.panel`."""
    rows: Panel
    pipeline: FittedPipeline
    schema: TableSchema
    horizon_steps: Ints | None = None
    """Each row's number of periods ahead, if the history has no cutoffs."""
    aggregation: Aggregation = NO_AGGREGATION
    schedule: Schedule | None = None
    broken_models: BrokenModels | None = None
    """Both are set for a streamed bucket, to those of the whole table."""
    requested: RequestedLevels = field(default_factory=RequestedLevels)
    sampling: Sampling = field(default_factory=Sampling)

    @cached_property
    def blend(self) -> Blend:
        if self.aggregation.cumulative and (self.requested.levels or self.pipeline.tuned_method.target_level):
            check_sum_lengths(
                self.rows, self.pipeline.history, self.aggregation.first_step, _SUM_LENGTH_ADVICE
            )
        blend = predict_rows(
            self.pipeline,
            self.rows,
            self._output_levels.levels,
            horizon_steps=self.horizon_steps,
            schedule=self.schedule,
            broken_models=self.broken_models,
            aggregation=self.aggregation,
        )
        self._check_points(blend)
        self._check_caps(blend)
        if blend.quantiles is not None:
            self._check_quantiles(blend, blend.quantiles)
        return blend

    def request_levels(self, requested: RequestedLevels) -> Self:
        raise_if_probabilities_have_levels(self.rows, requested.levels)
        return replace(self, requested=requested)

    def request_samples(self, sampling: Sampling) -> Self:
        if sampling != Sampling() and (self.requested.levels or not self.rows.holds_samples):
            raise InputError(
                "`n_samples` and `seed` apply only to a result of samples, which requires a table of samples "
                "and no `level` or `quantiles`."
            )
        return replace(self, sampling=sampling)

    def build_frame(self) -> Any:
        """Return the user's key columns with `combined` and its quantiles, or with its samples."""
        rows, blend = self.source_rows, self.blend
        if self.table.options.category_col is not None and blend.components is not None:
            return self.table.build_category_frame(rows, blend.components)
        if self.rows.holds_samples and not self.requested.levels:
            return self.table.build_sample_frame(rows, draw_combined_samples(blend, self.rows, self.sampling))
        if self.table.options.quantile_col is not None and blend.quantiles is not None:
            return self.table.build_quantile_frame(rows, blend.levels, blend.quantiles)
        columns = build_result_columns(blend, self._output_levels)
        if (rows[1:] < rows[:-1]).any():
            order = np.argsort(rows)
            rows, columns = rows[order], {name: values[order] for name, values in columns.items()}
        return self.table.build_row_frame(rows, columns)

    def build_weight_table(self) -> Any:
        """Return each series' mean weights over its rows."""
        series = np.flatnonzero(self.rows.lengths)
        weights = average_weights_by_series(self.rows.offsets, self.blend.weights)[:, series]
        return self.schema.build_weight_frame(series, self.rows.models, weights)

    def explain(self) -> Any:
        return build_explanation(self.pipeline.history, self.rows, self.blend, self.schema)

    def build_outlier_table(self) -> Any:
        """Return the table of `Combiner.left_out_`."""
        is_excluded = self.blend.left_out
        row, model = np.nonzero(np.zeros((0, 0)) if is_excluded is None else is_excluded.T)
        columns = {
            "ds": self.schema.time_encoding.decode_periods(self.rows.ds[row]),
            "model": np.array(self.rows.models, object)[model],
            "forecast": self.rows.forecasts[model, row],
        }
        return self.schema.convert_to_input_type(self.schema.build_frame(self.rows.owner[row], columns))

    @property
    def _output_levels(self) -> RequestedLevels:
        """The requested levels, or else those of the models' quantiles."""
        if self.requested.levels or self.rows.holds_samples:
            return self.requested
        levels = self.table.panel.levels
        percents = find_interval_percents(levels)
        return (
            RequestedLevels(tuple(percents))
            if 2 * len(percents) == len(levels)
            else RequestedLevels(quantiles=levels)
        )

    def _check_points(self, blend: Blend) -> None:
        rows = self.rows
        empty_rows = np.flatnonzero(~np.isfinite(blend.values))
        is_usable = np.isfinite(rows.forecasts[:, empty_rows])
        if blend.left_out is not None:
            is_usable &= ~blend.left_out[:, empty_rows]
        if len(empty_rows := empty_rows[~is_usable.any(axis=0)]):
            forecasts = rows.forecasts[:, empty_rows[0]]
            cause = ""
            if len(outliers := forecasts[np.isfinite(forecasts)]):
                cause = f" other than {outliers[0]:g}, which is far outside the range of its actuals,"
            raise InputError(
                f"No model has a finite forecast{cause} for {self.schema.format_row(rows, empty_rows[0])}."
            )
        if blend.left_out is not None and blend.left_out.any():
            model, row = np.argwhere(blend.left_out)[0]
            value = rows.forecasts[model, row]
            if rows.quantiles is not None:
                # The outlier may be a quantile of a model whose point forecast is plausible.
                values = np.r_[value, rows.quantiles[:, model, row]]
                value = values[np.argmax(np.nan_to_num(np.abs(values - blend.values[row])))]
            warn_about_input(
                f"Excluded {blend.left_out.sum():,} outlier(s), first {rows.models[model]!r}'s {value:g} "
                f"for {self.schema.format_row(rows, row)}."
            )

    def _check_caps(self, blend: Blend) -> None:
        if (method := find_bounded_method(self.pipeline.tuned_method)) is None:
            return
        if len(rows := np.flatnonzero(method.find_exceeded_caps(blend, self.rows).any(axis=0))):
            warn_about_input(
                f"In {len(rows):,} row(s), the caps in weight_bounds of the usable models sum "
                f"to less than 1, so they were scaled up: first {self.schema.format_row(self.rows, rows[0])}."
            )

    def _check_quantiles(self, blend: Blend, quantiles: Floats) -> None:
        rows, method = self.rows, self.pipeline.tuned_method
        incomplete_rows = np.flatnonzero(np.isnan(quantiles).any(axis=0))
        if self.requested.levels and len(incomplete_rows):
            if self.pipeline.last_chunk.holds_losses:
                raise InputError(
                    "Intervals need the models' own bounds or a history of actuals, not of losses."
                )
            if len(incomplete_rows) == rows.n_rows:
                raise InputError(TOO_FEW_ACTUALS)
            warn_about_input(
                f"{TOO_FEW_ACTUALS} {len(incomplete_rows):,} row(s) have no quantiles, first "
                f"{self.schema.format_row(rows, incomplete_rows[0])}."
            )
        if rows.quantiles is not None and not (
            method.combines_quantiles or rows.holds_samples or self.aggregation.cumulative
        ):
            warn_about_input(
                f"{get_method_name(get_spec(method))} has no quantile form: it combines the "
                "point forecasts, and "
                "estimates quantiles from its past errors. To combine the models' quantiles, use auto."
            )
        if blend.missed is not None and blend.missed.any():
            model, row = np.argwhere(blend.missed)[0]
            warn_about_input(
                f"{rows.models[model]!r} has been the best model and gave no usable forecast for "
                f"{self.schema.format_row(rows, row)}. In the {blend.missed.sum():,} row(s) "
                "without such a model, "
                "the intervals are widened to the other models' errors."
            )


def prepare_prediction(
    pipeline: FittedPipeline,
    schema: TableSchema,
    table: ForecastTable,
    requested_rows: Ints | None = None,
    aggregation: Aggregation = NO_AGGREGATION,
) -> Prediction:
    """Prepare to combine a whole `table` of new forecasts, or the `requested_rows` of the history's table."""
    is_new_table = requested_rows is None
    if aggregation.cumulative and requested_rows is not None:
        requested_rows = expand_to_windows(table.panel, requested_rows)
    source_rows = np.arange(table.panel.n_rows) if requested_rows is None else requested_rows
    panel = table.panel if is_new_table else table.panel.take(source_rows)
    rows, row_order = align_to_history(table, panel, pipeline, schema, renumber=is_new_table)
    if is_new_table and not table.has_cutoff:
        raise_if_before_history(rows, pipeline, schema)
    if rows.holds_losses:
        rows = replace(rows, forecast_type=PointForecasts())
    pipeline, schema = pipeline.extend_to(rows), table.extend_schema(schema, rows)
    if aggregation.hierarchy is not None:
        check_hierarchy(aggregation.hierarchy, pipeline.history, rows, schema)
    if aggregation.cumulative:
        aggregation = aggregation.with_delay(schema.options.delay, pipeline.history)
        check_consecutive_steps(
            rows, pipeline.history, aggregation.first_step, schema, has_cutoff=table.has_cutoff
        )
    horizon_steps = None
    if not schema.has_cutoff:
        # A history without cutoffs has only step 1, so only the intervals depend on the horizon.
        horizon_steps = rows.step if table.has_cutoff else _count_periods_ahead(rows, pipeline)
        rows = replace(rows, step=np.ones_like(rows.step))
    return Prediction(
        table,
        source_rows if row_order is None else source_rows[row_order],
        rows,
        pipeline,
        schema,
        horizon_steps,
        aggregation,
    )


def _count_periods_ahead(rows: Panel, pipeline: FittedPipeline) -> Ints:
    """Return each row's position after its series' last actual, or 1 for an earlier row."""
    future_counts = np.cumsum(np.r_[0, rows.ds > pipeline.get_last_periods_for(rows)[rows.owner]])
    return np.maximum(future_counts[1:] - future_counts[rows.offsets[rows.owner]], 1)
