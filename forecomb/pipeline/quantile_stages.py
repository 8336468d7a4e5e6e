"""The stages that give a blend its quantiles: pooling the models' quantiles, and calibration."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Floats
from forecomb.calibration.coverage import CoverageStatistics, widen_for_missing_leader
from forecomb.calibration.residual_calibrator import CalibrationTarget
from forecomb.calibration.series_statistics import RowsByCutoff, compute_series_statistics
from forecomb.data.panel import Panel
from forecomb.distributions.levels import interpolate_quantiles
from forecomb.distributions.model_quantiles import prepare_model_quantiles
from forecomb.distributions.pooling import pool_by_mean
from forecomb.engine.method import Blend, normalize_weights
from forecomb.methods.quantiles.blends import build_median_blend
from forecomb.pipeline.calibrators import Calibrators, compute_quantile_offsets
from forecomb.pipeline.clipping import clip_quantiles_at_zero
from forecomb.pipeline.ensemble import PooledQuantiles

# Chosen on the FluSight 2023-25 and US COVID-19 2024-26 hubs, and on the validation periods of M3 and M4.
# Around a point forecast, the ensemble's quantiles are a prior with the weight of this many residuals.
_ENSEMBLE_PRIOR_ROWS = 20.0
# The ensemble's intervals are too narrow to recalibrate below this fraction of their nominal coverage.
_MIN_ENSEMBLE_COVERAGE_RATIO = 0.4


def pool_by_weighted_mean(blend: Blend, rows: Panel, min_quantile_weight: float = 0.5) -> Blend:
    """Center the weighted mean of the models' quantiles on the values of `blend`.

    A row gets NaN unless more than `min_quantile_weight` is on models with their own quantiles.
    """
    models, positive_weights = prepare_model_quantiles(rows), blend.weights.clip(0)
    weights = normalize_weights(positive_weights, models.has_quantiles.T).T
    points = np.where(np.isfinite(rows.forecasts.T), rows.forecasts.T, models.medians)
    center = (weights * np.where(models.has_quantiles, points, 0)).sum(axis=1)
    quantile_weight = models.compute_quantile_weight(positive_weights.T * models.is_present)
    is_supported = (quantile_weight > min_quantile_weight + 1e-9) & models.has_quantiles.any(axis=1)
    quantiles = np.where(is_supported, pool_by_mean(models, weights) + (blend.values - center), np.nan)
    return replace(blend, levels=models.levels, quantiles=quantiles)


def check_coverage(
    blend: Blend, target: CalibrationTarget, history: Panel, coverage: CoverageStatistics, min_ratio: float
) -> Blend:
    """Widen pooled quantiles that lack the best model, and set overconfident ones to NaN."""
    blend = widen_for_missing_leader(history, target.rows, blend)
    return coverage.drop_overconfident_quantiles(blend, target.origins, min_ratio)


def pool_distributions_by_ensemble(
    calibrators: Calibrators, target: CalibrationTarget, levels: tuple[float, ...], *, recalibrate: bool
) -> Blend:
    """Return the ensemble's quantiles at `levels` and 0.5, with its median as the point forecast."""
    blend, _ = _predict_ensemble(calibrators, target, levels, recalibrate=recalibrate)
    if not (recalibrate and levels):
        return blend
    coverage = calibrators.get_ensemble_calibrators(target.rows.levels).coverage
    return check_coverage(blend, target, calibrators.history, coverage, _MIN_ENSEMBLE_COVERAGE_RATIO)


def pool_intervals_by_ensemble(
    blend: Blend, calibrators: Calibrators, target: CalibrationTarget, levels: tuple[float, ...]
) -> Blend:
    """Add quantiles to the point forecasts of `blend`: residual quantiles, shrunk to the ensemble's shape."""
    rows, history = target.rows, calibrators.history
    components = calibrators.get_ensemble_calibrators(rows.levels)
    ensemble_blend, pooled = _predict_ensemble(calibrators, target, levels, recalibrate=True)
    if calibrators.has_residuals:
        offsets = compute_quantile_offsets(pooled)
        blend = components.residual_calibrator.predict(history, target, blend, ensemble_blend.levels, offsets)
    residual_quantiles = _get_quantiles_at(blend, ensemble_blend.levels)

    has_quantiles = components.ensemble.out_of_sample.models.has_quantiles.max(axis=1, keepdims=True)
    residual_counts = np.r_[0, components.ensemble.rounds.sum_by_round(has_quantiles).cumsum()]
    prior_weight = _ENSEMBLE_PRIOR_ROWS / (_ENSEMBLE_PRIOR_ROWS + residual_counts[pooled.entries])
    # One level does not define the shape of a distribution.
    prior_weight *= (pooled.models.compute_quantile_weight(np.abs(blend.weights.T)) > 0.5) & (
        len(rows.levels) > 1
    )
    prior_quantiles = (
        blend.values + _get_quantiles_at(ensemble_blend, ensemble_blend.levels) - ensemble_blend.values
    )
    quantiles = np.where(
        np.isnan(residual_quantiles) & (prior_weight > 0),
        prior_quantiles,
        prior_weight * prior_quantiles + (1 - prior_weight) * residual_quantiles,
    )
    quantiles = compute_series_statistics(history, RowsByCutoff.from_panel(rows)).snap_to_zero(quantiles)
    missed = None if blend.missed is None else blend.missed & (prior_weight < 0.5)
    return replace(blend, levels=ensemble_blend.levels, quantiles=quantiles, missed=missed)


def calibrate_quantiles(
    blend: Blend, calibrators: Calibrators, target: CalibrationTarget, levels: tuple[float, ...]
) -> Blend:
    """Return `blend` at `levels`, with residual quantiles in the rows that have no pooled ones."""
    quantiles, missed = _get_quantiles_at(blend, levels), blend.missed
    if (is_missing := np.isnan(quantiles).any(axis=0)).any() and calibrators.has_residuals:
        calibrated = calibrators.residual_calibrator.predict(calibrators.history, target, blend, levels)
        quantiles = np.where(is_missing, _get_quantiles_at(calibrated, levels), quantiles)
        missed = np.where(is_missing, np.asarray(calibrated.missed), False if missed is None else missed)
    if target.rows.quantiles is not None and (is_missing := np.isnan(quantiles).any(axis=0)).any():
        # Until there are residuals, the quantiles of any model are used, whatever its weight.
        fallback = pool_by_weighted_mean(blend, target.rows, min_quantile_weight=-1)
        quantiles = np.where(is_missing, _get_quantiles_at(fallback, levels), quantiles)
    return replace(blend, levels=levels, quantiles=quantiles, missed=missed)


def _predict_ensemble(
    calibrators: Calibrators, target: CalibrationTarget, levels: tuple[float, ...], *, recalibrate: bool
) -> tuple[Blend, PooledQuantiles]:
    """Return the ensemble's blend at `levels` and 0.5, and its output before recalibration."""
    rows, history = target.rows, calibrators.history
    components = calibrators.get_ensemble_calibrators(rows.levels)
    pooled = components.ensemble.predict(history, rows, target.origins)
    models, levels = pooled.models, tuple(sorted({*levels, 0.5}))
    if recalibrate:
        quantiles = components.recalibrator.predict(
            pooled.quantiles, pooled.series_bias, pooled.entries, levels
        )
    else:
        quantiles = interpolate_quantiles(pooled.quantiles, models.levels, levels).copy()
    lowest_median = np.where(models.is_present, models.medians, 0).min(axis=1)
    quantiles = clip_quantiles_at_zero(quantiles, lowest_median, rows, history)
    return build_median_blend(rows, models, pooled.weights, quantiles, levels), pooled


def _get_quantiles_at(blend: Blend, levels: tuple[float, ...]) -> Floats:
    """Return the quantiles of `blend` interpolated to `levels`, or NaN if it has too few."""
    if blend.quantiles is None or (len(blend.levels) == 1 and blend.levels != levels):
        return np.full((len(levels), len(blend.values)), np.nan)
    return interpolate_quantiles(blend.quantiles, blend.levels, levels)
