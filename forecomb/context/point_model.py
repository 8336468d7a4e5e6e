"""The context model of the point forecast: factors on the base method's weights, and then a correction."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from forecomb.arrays import BATCH_CELLS, Floats, Ints, split_into_batches
from forecomb.context.boosting import BoostedTrees, Folds, choose_strength, train_trees
from forecomb.context.examples import Examples, TrainingOptions
from forecomb.context.features import FeatureLayout, RowDescriptions, SeriesSummaries, find_adjustable_rows
from forecomb.context.objectives import CorrectionObjective, ResidualLoss, UsableForecasts, WeightObjective
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend
from forecomb.scoring.losses import CustomLoss, PercentError, SquaredError
from forecomb.threads import run_ranges

# Tuned constants, chosen on `orange_juice`, the power prices and simulated pools.
MIN_TRAINING_ROW_COUNT = 200
_WEIGHT_TREE_SETTINGS = {"num_leaves": 12, "feature_fraction": 1.0, "learning_rate": 0.6}
_MODEL_GAIN_FACTOR = 10
# Rows are weighted down so that no residual counts for more than this quantile of their magnitudes.
_RESIDUAL_CAP_QUANTILE = 0.995


class Validation(NamedTuple):
    rows: Ints
    """The indices of the examples that the model was fitted on."""
    folds: Folds
    changes: Floats
    """The out-of-fold change of each row's forecast."""


@dataclass(frozen=True)
class PointModel:
    """Adjusts a blend to these, where a strength of 0 means that validation showed no gain.

    weights    += weight_strength · (softmax(log prior + weight_trees) − base weights)
    correction += correction_strength · scale · correction_trees
    """

    layout: FeatureLayout
    weight_trees: BoostedTrees
    weight_strength: float
    correction_trees: BoostedTrees
    correction_strength: float
    """It includes the unit of the trees' scores."""
    validation: Validation

    @property
    def has_effect(self) -> bool:
        return bool(self.weight_strength or self.correction_strength)

    def adjust_blend(self, summaries: SeriesSummaries, rows: Panel, blend: Blend) -> Blend:
        """Return `blend` with adjusted weights, correction and values. Its quantiles are unchanged."""
        if not self.has_effect:
            return blend
        indices = find_adjustable_rows(summaries, blend)
        weights, values = blend.weights.copy(), blend.values.copy()
        correction = np.zeros(rows.n_rows) if blend.correction is None else blend.correction.copy()

        def adjust_batch(start: int, stop: int) -> None:
            batch = indices[start:stop]
            described = RowDescriptions.from_blend(summaries, rows, blend, batch)
            if self.weight_strength:
                forecasts = UsableForecasts.from_rows(described)
                row, model = forecasts.row, forecasts.model
                scores = self.weight_trees.predict(described.build_forecast_features(self.layout, row, model))
                changes = forecasts.compute_weights(scores) - described.weights[model, row]
                changes *= self.weight_strength
                weights[model, batch[row]] += changes
                values[batch] += forecasts.sum_by_row(changes * rows.forecasts[model, batch[row]])
            if self.correction_strength:
                scores = self.correction_trees.predict(described.build_correction_features(self.layout))
                changes = self.correction_strength * described.scale * scores
                correction[batch] += changes
                values[batch] += changes

        run_ranges(adjust_batch, split_into_batches(np.full(len(indices), len(weights)), BATCH_CELLS // 8))
        return replace(
            blend,
            values=values,
            weights=weights,
            correction=correction if self.correction_strength else blend.correction,
        )


def fit_point_model(examples: Examples, time: int, options: TrainingOptions) -> PointModel | None:
    """Fit to the `examples` that were available at `time`. Return None if there are too few."""
    indices = examples.select_training_rows(time)
    if len(indices) < MIN_TRAINING_ROW_COUNT:
        return None
    rows = RowDescriptions.from_blend(examples.summaries, examples.sample, examples.blend, indices)
    layout = FeatureLayout.from_training_rows(rows, uses_recent_actuals=options.uses_recent_actuals)
    folds = examples.assign_folds(indices)
    loss = _build_residual_loss(examples, indices, rows, options)
    changes = np.zeros(len(indices))

    def validate(candidate: Floats) -> float:
        def compute_losses(strength: float) -> Floats:
            total = changes + strength * candidate
            if isinstance(options.loss, CustomLoss):
                forecasts = rows.values + rows.scale * total
                return options.loss.compute_values(examples.sample.y[indices], forecasts[None])[0]
            return loss.evaluate(total)[0]

        return choose_strength(compute_losses, folds, options.z_thresholds)

    weight_trees, weight_strength = BoostedTrees([]), 0.0
    if options.adjusts_weights:
        subset = examples.select_weight_rows(indices)
        weight_trees = _train_weight_trees(
            examples, indices[subset], layout, loss.take(subset), folds.fold_index[subset]
        )
    if not weight_trees.is_empty:
        forecasts = UsableForecasts.from_rows(rows)
        features = rows.build_forecast_features(layout, forecasts.row, forecasts.model)
        scores = weight_trees.predict_out_of_fold(features, folds.fold_index[forecasts.row])
        weight_changes = forecasts.sum_by_row(forecasts.compute_weights(scores) * forecasts.deviations)
        weight_strength = validate(weight_changes)
        changes += weight_strength * weight_changes
    correction_trees, correction_strength = BoostedTrees([]), 0.0
    if options.adds_correction:
        features = rows.build_correction_features(layout)
        objective = CorrectionObjective(loss.subtract(changes))
        correction_trees = train_trees(features, objective, folds.fold_index)
        scores = correction_trees.predict_out_of_fold(features, folds.fold_index)
        correction_strength = loss.unit * validate(loss.unit * scores)
        changes += correction_strength * scores
    validation = Validation(indices, folds, changes * rows.scale)
    return PointModel(
        layout, weight_trees, weight_strength, correction_trees, correction_strength, validation
    )


def _train_weight_trees(
    examples: Examples, indices: Ints, layout: FeatureLayout, loss: ResidualLoss, fold_index: Ints
) -> BoostedTrees:
    rows = RowDescriptions.from_blend(examples.summaries, examples.sample, examples.blend, indices)
    if not rows.deviations.any():
        return BoostedTrees([])
    forecasts = UsableForecasts.from_rows(rows)
    features = rows.build_forecast_features(layout, forecasts.row, forecasts.model)
    # A context column shows a gain only after a split on the model, so that split is favored.
    gain_factors = [1] * (len(features) - 1) + [_MODEL_GAIN_FACTOR if len(rows.context) else 1]
    settings = _WEIGHT_TREE_SETTINGS | {"feature_contri": gain_factors}
    return train_trees(features, WeightObjective(loss, forecasts), fold_index, settings)


def _build_residual_loss(
    examples: Examples, indices: Ints, rows: RowDescriptions, options: TrainingOptions
) -> ResidualLoss:
    y = examples.sample.y[indices]
    residuals = ((y - rows.values) / rows.scale).clip(-1e12, 1e12).round(9)
    cap = np.quantile(np.abs(residuals), _RESIDUAL_CAP_QUANTILE) + 1e-6
    magnitudes = np.abs(residuals) + rows.dispersion
    row_weights = examples.get_importance(indices) * cap / np.maximum(magnitudes, cap)
    if options.loss == PercentError():
        row_weights *= rows.scale / (np.abs(y) + np.abs(rows.values) + 1e-3 * rows.scale)
    is_squared = np.full(len(indices), options.loss == SquaredError())
    return ResidualLoss(
        residuals=residuals,
        unit=float(np.minimum(np.abs(residuals), cap).mean()) + 1e-6,
        is_squared=examples.is_intermittent[indices] if options.loss is None else is_squared,
        row_weights=row_weights / (row_weights.mean() or 1),
    )
