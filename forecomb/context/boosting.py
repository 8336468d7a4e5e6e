"""Cross-validated gradient boosting, and the shrinkage of its output by the validated gain."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.boosting import import_lightgbm
from forecomb.context.features import FeatureMatrix
from forecomb.context.tree_inference import Tree, extract_trees, predict_trees

# Tuned constants, chosen on `orange_juice`, the power prices and simulated pools.
_FOLD_COUNT = 4
_MAX_ROUND_COUNT = 40
# Boosting stops after this many rounds that together lower the validated loss by less than the tolerance.
_EARLY_STOPPING_ROUNDS = 4
_EARLY_STOPPING_RTOL = 1e-3
_LIGHTGBM_PARAMETERS: dict[str, Any] = {
    "objective": "none",
    "learning_rate": 0.3,
    "num_leaves": 8,
    "lambda_l2": 10,
    "min_data_in_leaf": 20,
    "feature_fraction": 0.7,
    "max_bin": 63,
    # OpenMP deadlocks in a forked process with more threads.
    "num_threads": 1,
    "deterministic": True,
    "force_row_wise": True,
    "feature_pre_filter": False,
    "verbose": -1,
}
# A rare flag, such as a holiday, has one split of small total gain, which would lose to the many splits of a
# number that fit noise. So its gain is multiplied by this.
_RARE_FLAG_GAIN_FACTOR = 8
_MAX_RARE_FRACTION = 0.1
# Standard errors are clustered by this many intervals of time. It is a multiple of `_FOLD_COUNT`.
_CLUSTER_COUNT = 24
# If the held-out rows have fewer intervals, they are clustered by series.
_MIN_CLUSTER_COUNT = 3
_STRENGTHS = np.linspace(0, 1, 11)


class Objective(Protocol):
    """A loss of the trees' scores. An example is a row, or one forecast of a row."""

    @property
    def example_rows(self) -> Ints:
        """The row of each example."""

    def evaluate(self, scores: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each row's loss, and each example's gradient and Hessian."""


class Folds(NamedTuple):
    """Consecutive intervals of time with about equally many rows. Arrays have the shape (n_rows,)."""

    fold_index: Ints
    """-1 for a row that is never held out."""
    cluster_index: Ints

    @classmethod
    def from_times(cls, times: Ints, series_index: Ints, *, validates_last_only: bool) -> Self:
        """Rows of one time share a fold, so that a shock to all series cannot pass as an effect."""
        cluster_index = np.searchsorted(np.sort(times), times) * _CLUSTER_COUNT // len(times)
        fold_index = cluster_index * _FOLD_COUNT // _CLUSTER_COUNT
        if validates_last_only:
            fold_index[fold_index < fold_index.max()] = -1
        is_held_out = fold_index >= 0
        fold_index[is_held_out] = np.unique(fold_index[is_held_out], return_inverse=True)[1]
        if len(np.unique(cluster_index[is_held_out])) < _MIN_CLUSTER_COUNT:
            cluster_index = series_index % _CLUSTER_COUNT
        return cls(fold_index, cluster_index)


@dataclass(frozen=True)
class BoostedTrees:
    """The mean of one ensemble per fold, each trained on the other folds."""

    ensembles: list[list[Tree]]

    @property
    def is_empty(self) -> bool:
        return not any(self.ensembles)

    def predict(self, features: FeatureMatrix) -> Floats:
        trees = [tree for ensemble in self.ensembles for tree in ensemble]
        return predict_trees(trees, features.T) / len(self.ensembles)

    def predict_out_of_fold(self, features: FeatureMatrix, fold_index: Ints) -> Floats:
        """Score each example by the ensemble that held out its fold, or by the only one if none did."""
        scores = np.zeros(len(fold_index))
        for fold, ensemble in enumerate(self.ensembles):
            examples = np.flatnonzero(fold_index.clip(0) == fold)
            scores[examples] = predict_trees(ensemble, features.take(examples, axis=1).T)
        return scores


def train_trees(
    features: FeatureMatrix, objective: Objective, fold_index: Ints, settings: dict[str, Any] | None = None
) -> BoostedTrees:
    """Boost an ensemble for each fold of the rows, all in step, until the held-out loss stops falling.

    `settings` override `_LIGHTGBM_PARAMETERS`.
    """
    lightgbm, parameters = import_lightgbm(), _LIGHTGBM_PARAMETERS | (settings or {})
    is_rare_flag = ((features == 0) | (features == 1) | np.isnan(features)).all(axis=1)
    is_rare_flag &= (features == 1).mean(axis=1) < _MAX_RARE_FRACTION
    parameters.setdefault("feature_contri", np.where(is_rare_flag, _RARE_FLAG_GAIN_FACTOR, 1).tolist())
    dataset = lightgbm.Dataset(features.T, params=parameters)
    held_out_masks = [fold_index == fold for fold in range(max(int(fold_index.max()), 0) + 1)]
    training_masks = [~mask[objective.example_rows] for mask in held_out_masks]
    boosters = [lightgbm.Booster(parameters, dataset) for _ in held_out_masks]
    losses: list[float] = []

    def compute_derivatives(
        is_held_out: Bools, is_training: Bools, scores: Floats, _dataset: Any
    ) -> tuple[Floats, Floats]:
        row_losses, gradient, hessian = objective.evaluate(scores)
        losses[-1] += row_losses[is_held_out].sum()
        # The held-out examples stay in the data set without weight, so LightGBM scores them as it goes.
        return gradient * is_training, hessian * is_training

    # Each pass evaluates the trees of the earlier passes, and adds one.
    for _ in range(_MAX_ROUND_COUNT + 1):
        losses.append(0.0)
        for booster, *masks in zip(boosters, held_out_masks, training_masks, strict=True):
            booster.update(fobj=partial(compute_derivatives, *masks))
        earlier_loss = min(losses[:-_EARLY_STOPPING_ROUNDS], default=np.inf)
        if earlier_loss - min(losses) <= _EARLY_STOPPING_RTOL * abs(losses[0]):
            break
    round_count = int(np.argmin(losses))
    return BoostedTrees([extract_trees(booster)[:round_count] for booster in boosters])


def choose_strength(
    compute_losses: Callable[[float], Floats], folds: Folds, z_thresholds: tuple[float, float]
) -> float:
    """Return the strength in [0, 1] that minimizes the sum of the rows' out-of-fold losses, shrunk to 0.

    The shrinkage factor rises from 0 to 1 as the z-score of the gain crosses `z_thresholds`.
    """
    is_held_out = folds.fold_index >= 0
    clusters = np.unique(folds.cluster_index[is_held_out], return_inverse=True)[1]
    cluster_losses = np.array(
        [np.bincount(clusters, compute_losses(strength)[is_held_out]) for strength in _STRENGTHS]
    )
    best_index = int(cluster_losses.sum(axis=1).argmin())
    gains = cluster_losses[0] - cluster_losses[best_index]
    if best_index == 0 or len(gains) < 2:
        return 0.0
    z_score = gains.mean() / (gains.std(ddof=1) / np.sqrt(len(gains)) + 1e-300)
    return float(_STRENGTHS[best_index] * np.interp(z_score, z_thresholds, (0, 1)))
