"""`predict_rows`: the one path from rows of forecasts to a combined forecast.

The stages are: exclude outliers, apply the method, clip the points, pool the models' quantiles, calibrate,
correct the points to the mean, clip the quantiles, adjust the result to any context, reconcile a hierarchy,
and sum over the steps.
Probabilities are pooled by the method, and then recalibrated. For samples, the
weighted mixture replaces the stages after the method.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from forecomb.aggregation.options import NO_AGGREGATION, Aggregation
from forecomb.arrays import Ints
from forecomb.calibration.residual_calibrator import CalibrationTarget
from forecomb.context.examples import plan_example_fits
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import prepare_model_quantiles
from forecomb.engine.blends import merge_blends
from forecomb.engine.broken_models.detection import BrokenModels
from forecomb.engine.method import Blend, Method, apply_method
from forecomb.engine.quantile_pooling import EnsemblePooling, LevelwisePooling, WeightedMeanPooling
from forecomb.engine.timeline import NEVER, Timeline
from forecomb.engine.walk_forward import Schedule, walk_forward
from forecomb.methods.probability_pool import build_probability_blend, find_probability_pool
from forecomb.pipeline.aggregation_stages import calibrate_sums, reconcile_blend, sum_blend
from forecomb.pipeline.calibrators import Calibrators
from forecomb.pipeline.clipping import clip_points, clip_quantiles
from forecomb.pipeline.context_stage import ContextStage
from forecomb.pipeline.fitted import FittedPipeline
from forecomb.pipeline.outlier_stage import find_excluded_forecasts, hide_forecasts, record_exclusions
from forecomb.pipeline.quantile_stages import (
    calibrate_quantiles,
    check_coverage,
    pool_by_weighted_mean,
    pool_distributions_by_ensemble,
    pool_intervals_by_ensemble,
)
from forecomb.pipeline.sample_stages import pool_samples
from forecomb.pipeline.vintages import iterate_snapshot_pipelines

type _ApplyStage = Callable[[Panel], Blend]


def predict_rows(
    pipeline: FittedPipeline,
    rows: Panel,
    levels: tuple[float, ...] = (),
    *,
    horizon_steps: Ints | None = None,
    max_fits: int | None = None,
    schedule: Schedule | None = None,
    broken_models: BrokenModels | None = None,
    aggregation: Aggregation = NO_AGGREGATION,
) -> Blend:
    """Combine `rows`, each with only the actuals that were available at its origin.

    Rows from before the last actual are evaluated walk-forward, by `schedule` or with `max_fits` fits.
    The result has quantiles at the ascending `levels`. `horizon_steps` are as in `CalibrationTarget`.
    `broken_models` replaces the panel-wide outlier test, for `rows` that are one bucket of a larger table.
    For a cumulative `aggregation`, the steps of each series and cutoff must be consecutive.
    """
    aggregation.check_support(pipeline.tuned_method, rows)
    if pipeline.last_chunk.vintages is not None:
        parts = []
        for indices, part, snapshot_pipeline in iterate_snapshot_pipelines(pipeline, rows, max_fits):
            steps = None if horizon_steps is None else horizon_steps[indices]
            blend = predict_rows(
                snapshot_pipeline, part, levels, horizon_steps=steps, aggregation=aggregation
            )
            parts.append((indices, blend))
        return merge_blends(parts, rows)
    timeline = Timeline.from_last_periods(pipeline.last_periods, rows.dated, rows)
    origins = timeline.get_origins(rows)
    tuned_at = (pipeline.tuned_last_periods - timeline.zero_periods)[pipeline.tuned_last_periods > NEVER].max(
        initial=NEVER
    )
    is_future = origins >= timeline.now
    # A probability is bounded, and a confident one is no outlier.
    is_excluded = (
        None if rows.holds_probabilities else find_excluded_forecasts(pipeline, rows, timeline, broken_models)
    )
    rows = hide_forecasts(rows, is_excluded)
    target_level = pipeline.tuned_method.target_level
    all_levels = levels if target_level is None else tuple(sorted({*levels, target_level}))
    step_levels = () if aggregation.cumulative else all_levels

    def apply_fitted(future_rows: Panel) -> Blend:
        return apply_method(
            pipeline.tuned_method, pipeline.state, timeline.truncate_raw_series(future_rows, timeline.now)
        )

    def replay(past_rows: Panel, *, is_tuned: bool) -> Blend:
        method = pipeline.tuned_method if is_tuned else pipeline.method
        return walk_forward(
            method, pipeline.history, past_rows, timeline, schedule=schedule, max_fits=max_fits
        )

    # Hyperparameters that were tuned after a row's origin would be look-ahead.
    partitions: list[tuple[np.ndarray, bool, _ApplyStage]] = [
        (is_future, True, apply_fitted),
        (~is_future & (origins < tuned_at), False, partial(replay, is_tuned=False)),
        (~is_future & (origins >= tuned_at), True, partial(replay, is_tuned=True)),
    ]
    parts = []
    for mask, is_tuned, apply_stage in partitions:
        if len(indices := np.flatnonzero(mask)):
            target = CalibrationTarget(
                rows if mask.all() else rows.take(indices),
                origins[indices],
                None if horizon_steps is None else horizon_steps[indices],
            )
            calibrators = pipeline.tuned_calibrators if is_tuned else pipeline.untuned_calibrators
            run_stages = partial(_run_stages, apply_stage, calibrators, target)
            if rows.context is None:
                parts.append((indices, run_stages(step_levels)))
            else:
                stage = _get_context_stage(pipeline, is_tuned=is_tuned)
                parts.append((indices, stage.run(run_stages, target.rows, target.origins, step_levels)))
    blend = record_exclusions(merge_blends(parts, rows), is_excluded)
    if aggregation.cumulative and all_levels:
        is_tuned_row = is_future | (origins >= tuned_at)
        blend = calibrate_sums(
            blend,
            pipeline,
            rows,
            all_levels,
            origins=origins,
            is_tuned=is_tuned_row,
            first_step=aggregation.first_step,
        )
    # This follows calibration, whose residuals are those of the unreconciled points.
    if aggregation.hierarchy is not None:
        blend = reconcile_blend(blend, rows, pipeline.history, aggregation.hierarchy)
    if aggregation.cumulative:
        blend = sum_blend(blend, rows, pipeline.history)
    elif aggregation.hierarchy is not None and levels:
        blend = clip_quantiles(blend, rows, pipeline.history)
    return blend if target_level is None else _move_point_to_level(blend, target_level, levels)


def _move_point_to_level(blend: Blend, target_level: float, levels: tuple[float, ...]) -> Blend:
    """Move the point forecast to the quantile at `target_level`, and keep the quantiles at `levels`."""
    if blend.quantiles is None:
        return blend
    change = np.nan_to_num(blend.quantiles[blend.levels.index(target_level)] - blend.values)
    return replace(
        blend,
        values=blend.values + change,
        correction=change if blend.correction is None else blend.correction + change,
        levels=levels,
        quantiles=blend.quantiles[np.searchsorted(blend.levels, levels)] if levels else None,
    )


def _get_context_stage(pipeline: FittedPipeline, *, is_tuned: bool) -> ContextStage:
    method = pipeline.tuned_method if is_tuned else pipeline.method
    return pipeline.context_stages.setdefault(
        is_tuned, ContextStage(method, pipeline.history, partial(_replay_sample, method))
    )


def _replay_sample(method: Method, sample: Panel) -> Callable[[tuple[float, ...]], Blend]:
    """Return a function from levels to the walk-forward blend of `sample`, without the context stage."""
    timeline = Timeline.from_history(sample)
    schedule = plan_example_fits(sample, timeline)
    replay = partial(walk_forward, method, sample, timeline=timeline, schedule=schedule)
    replay_sample = cache(partial(replay, sample))

    def apply_stage(rows: Panel) -> Blend:
        return replay_sample() if rows is sample else replay(rows)

    # Each row is calibrated as of the last fit, which bounds the number of calibration models.
    origins = schedule.times[np.searchsorted(schedule.times, timeline.get_origins(sample), "right") - 1]
    calibrators = Calibrators(method, lambda: sample)
    return partial(_run_stages, apply_stage, calibrators, CalibrationTarget(sample, origins))


def _run_stages(
    apply_stage: _ApplyStage, calibrators: Calibrators, target: CalibrationTarget, levels: tuple[float, ...]
) -> Blend:
    if target.rows.holds_probabilities:
        return _recalibrate_probabilities(apply_stage(target.rows), calibrators, target)
    rows, pooling = target.rows, calibrators.method.quantile_pooling
    if rows.holds_samples:
        summary = target._replace(rows=rows.summarize_samples())
        return pool_samples(_run_stages(apply_stage, calibrators, summary, ()), rows, levels)
    pools_quantiles = rows.quantiles is not None and calibrators.method.combines_quantiles
    if (
        pools_quantiles
        and rows.holds_distributions
        and isinstance(pooling, EnsemblePooling)
        and calibrators.has_quantiles
    ):
        # The ensemble weights the distributions itself, so the method's point weights are not needed.
        blend = pool_distributions_by_ensemble(calibrators, target, levels, recalibrate=pooling.recalibrate)
        blend = calibrators.method.constrain_blend(blend, rows)
    else:
        blend = apply_stage(rows)
        if (blend.values < 0).any():
            blend = clip_points(blend, rows, calibrators.history)
        if pools_quantiles and levels:
            blend = _pool_quantiles(blend, apply_stage, calibrators, target, levels)
    if levels:
        blend = calibrate_quantiles(blend, calibrators, target, levels)
    # This follows calibration, whose residuals are those of the uncorrected points.
    if calibrators.method.estimates_mean and not rows.holds_distributions and calibrators.has_residuals:
        blend = calibrators.mean_correction.predict(calibrators.history, target, blend)
    if not levels:
        return replace(blend, levels=(), quantiles=None)
    return clip_quantiles(blend, rows, calibrators.history)


def _recalibrate_probabilities(blend: Blend, calibrators: Calibrators, target: CalibrationTarget) -> Blend:
    pool = find_probability_pool(calibrators.method)
    if pool is None or not pool.is_recalibrated:
        return blend
    probabilities = calibrators.probability_calibrator.predict(target, blend)
    return build_probability_blend(target.rows, blend.weights, probabilities)


def _pool_quantiles(
    blend: Blend,
    apply_stage: _ApplyStage,
    calibrators: Calibrators,
    target: CalibrationTarget,
    levels: tuple[float, ...],
) -> Blend:
    """Add the pooled quantiles to the point forecasts of `blend`, as the method's `quantile_pooling` says."""
    match calibrators.method.quantile_pooling:
        case LevelwisePooling():
            return _pool_levelwise(blend, apply_stage, target.rows)
        case EnsemblePooling(recalibrate=True) if calibrators.has_quantiles:
            return pool_intervals_by_ensemble(blend, calibrators, target, levels)
        case EnsemblePooling():
            return pool_by_weighted_mean(blend, target.rows)
        case WeightedMeanPooling(min_coverage_ratio):
            if blend.quantiles is None:
                blend = pool_by_weighted_mean(blend, target.rows)
            if min_coverage_ratio is None or calibrators.history.holds_losses:
                return blend
            return check_coverage(
                blend, target, calibrators.history, calibrators.coverage, min_coverage_ratio
            )


def _pool_levelwise(blend: Blend, apply_stage: _ApplyStage, rows: Panel) -> Blend:
    """Apply the method to each level, in the rows where most models have their own quantiles."""
    models, point_rows = prepare_model_quantiles(rows, exclude_outliers=False), rows.points()
    level_rows = (replace(point_rows, forecasts=np.ascontiguousarray(level)) for level in models.quantiles.T)
    quantiles = np.array([apply_stage(panel).values for panel in level_rows])
    quantiles[:, models.compute_quantile_weight(models.is_present) <= 0.5] = np.nan
    return replace(blend, levels=models.levels, quantiles=quantiles)
