"""The context model of the intervals: a factor on the base method's widths, and an offset for each level."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Floats
from forecomb.context.boosting import BoostedTrees, Folds, choose_strength, train_trees
from forecomb.context.examples import Examples
from forecomb.context.features import (
    FeatureLayout,
    FeatureMatrix,
    RowDescriptions,
    SeriesSummaries,
    convert_to_features,
    find_adjustable_rows,
)
from forecomb.context.objectives import MAX_LOG_WIDTH_FACTOR, WidthObjective
from forecomb.context.point_model import MIN_TRAINING_ROW_COUNT, PointModel
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend

WIDTH_LEVELS = (0.1, 0.9)
"""The bounds of the base method's interval, whose width is the unit of the residuals."""

# Tuned constants, chosen on `orange_juice`, the power prices and simulated pools.
# These are lower than those of the point model, because a slightly wrong width costs little.
_Z_THRESHOLDS = (0.0, 1.0)
_TREE_SETTINGS = {"num_leaves": 3, "learning_rate": 0.2, "feature_fraction": 1.0}
# Residuals are capped at this many widths.
_MAX_RESIDUAL = 4.0
# The offsets of more extreme levels are too noisy, so they get those of this level and its complement.
_MIN_OFFSET_LEVEL = 0.025


@dataclass(frozen=True)
class WidthModel:
    """Maps the base method's value v, quantile q and width W, and the adjusted value v′, to

        q′ = v′ + factor · (q − v + offset · W),  factor = exp(strength · trees).

    The offset at a level is the quantile of `adjusted_residuals` minus that of `base_residuals`. So the
    coverage over all contexts stays that of the base method.
    """

    layout: FeatureLayout
    trees: BoostedTrees
    strength: float
    base_residuals: Floats
    """(y − v) / W in the training rows."""
    adjusted_residuals: Floats
    """(y − v′) / (factor · W) in the same rows, cross-validated."""

    def adjust_quantiles(
        self, summaries: SeriesSummaries, rows: Panel, base: Blend, values: Floats
    ) -> Floats:
        """Return the quantiles around the adjusted `values`. The levels of `base` include `WIDTH_LEVELS`."""
        assert base.quantiles is not None
        widths, distances = _compute_widths(base), base.quantiles - base.values
        indices = find_adjustable_rows(summaries, base)
        indices = indices[widths[indices] > 0]
        levels = np.clip(base.levels, _MIN_OFFSET_LEVEL, 1 - _MIN_OFFSET_LEVEL)
        offsets = np.quantile(self.adjusted_residuals, levels) - np.quantile(self.base_residuals, levels)
        distances[:, indices] += offsets[:, None] * widths[indices]
        if self.strength:
            described = RowDescriptions.from_blend(summaries, rows, base, indices)
            changes = (values - base.values)[indices]
            scores = self.trees.predict(_build_features(described, self.layout, changes, widths[indices]))
            distances[:, indices] *= _compute_factors(self.strength * scores)
        return values + distances


def fit_width_model(examples: Examples, intervals: Blend, point_model: PointModel) -> WidthModel | None:
    """Fit to the training rows of `point_model`, given the base method's walk-forward `intervals`."""
    validation = point_model.validation
    widths = _compute_widths(intervals)[validation.rows]
    has_width = widths > 0
    if np.count_nonzero(has_width & (validation.folds.fold_index >= 0)) < MIN_TRAINING_ROW_COUNT:
        return None
    indices, widths = validation.rows[has_width], widths[has_width]
    changes = validation.changes[has_width]
    folds = Folds(*(index[has_width] for index in validation.folds))
    rows = RowDescriptions.from_blend(examples.summaries, examples.sample, examples.blend, indices)
    base_residuals = (examples.sample.y[indices] - rows.values) / widths
    residuals = base_residuals - changes / widths
    magnitudes = np.abs(residuals).clip(1e-6, _MAX_RESIDUAL).round(9)
    objective = WidthObjective(magnitudes / magnitudes.mean())
    features = _build_features(rows, point_model.layout, changes, widths)
    trees = train_trees(features, objective, folds.fold_index, _TREE_SETTINGS)
    scores = trees.predict_out_of_fold(features, folds.fold_index)
    strength = choose_strength(lambda value: objective.evaluate(value * scores)[0], folds, _Z_THRESHOLDS)
    adjusted_residuals = residuals / _compute_factors(strength * scores)
    is_held_out = folds.fold_index >= 0
    return WidthModel(
        point_model.layout, trees, strength, base_residuals[is_held_out], adjusted_residuals[is_held_out]
    )


def _compute_widths(blend: Blend) -> Floats:
    assert blend.quantiles is not None
    lower, upper = (blend.quantiles[blend.levels.index(level)] for level in WIDTH_LEVELS)
    return upper - lower


def _compute_factors(log_factors: Floats) -> Floats:
    return np.exp(log_factors.clip(-MAX_LOG_WIDTH_FACTOR, MAX_LOG_WIDTH_FACTOR))


def _build_features(
    rows: RowDescriptions, layout: FeatureLayout, changes: Floats, widths: Floats
) -> FeatureMatrix:
    relative_changes = changes / widths
    columns = convert_to_features([relative_changes, np.abs(relative_changes)])
    return np.vstack([rows.build_context_features(layout), columns])
