"""Methods that weight each model by its own past loss, ignoring the correlations between models."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Floats, mask_run_starts
from forecomb.checks import check_count, check_number
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, Method, normalize_weights
from forecomb.engine.outliers import find_usable_forecasts
from forecomb.methods.race.loss_statistics import LossStatistics, LossTracker
from forecomb.scoring.losses import LossSpec, resolve_loss

# Log relative losses within this distance are tied, so that rounding error never decides a rank.
_TIE_TOLERANCE = 1e-10


@dataclass(frozen=True, kw_only=True)
class _PastLossMethod(Method[LossStatistics]):
    """Weights models by their score: group_score + (1 − pooling) · (series_score − group_score).

    A score is a log relative loss without shrinkage. The options are those of `Race`.
    """

    pooling: float = 0.0
    window: int | None = None
    half_life: float | None = None
    loss: LossSpec | None = None

    def __post_init__(self) -> None:
        check_number("pooling", self.pooling, 0, 1)
        check_number("half_life", self.half_life, 0.01)
        check_count("window", self.window)
        # Raises InputError for an unknown loss.
        resolve_loss(self.loss or "absolute")

    @property
    def tracker(self) -> LossTracker:
        return LossTracker(resolve_loss(self.loss) if self.loss else None, self.window, self.half_life)

    def compute_unnormalized_weights(self, scores: Floats) -> Floats:
        """Convert `scores` (n_models, n_rows), which are infinite for missing forecasts, to weights."""
        raise NotImplementedError

    def fit(self, history: Panel) -> LossStatistics:
        return self.tracker.fit(history)

    def update(self, state: LossStatistics, new_rows: Panel) -> LossStatistics:
        return self.tracker.update(state, new_rows)

    def apply(self, state: LossStatistics, rows: Panel) -> Blend:
        is_new_series = mask_run_starts(rows.owner)
        series_indices = rows.owner[is_new_series]
        series_scores, row_counts = state.compute_scores(series_indices)
        scores = state.groups.scores.log_relative_loss[state.groups.group_index[series_indices]]
        scores += np.where(row_counts > 0, (1 - self.pooling) * (series_scores - scores), 0)

        is_usable, is_outlier = find_usable_forecasts(rows, state.outlier_statistics)
        row_scores = np.where(is_usable, scores.T.take(np.cumsum(is_new_series) - 1, axis=1), np.inf)
        weights = normalize_weights(self.compute_unnormalized_weights(row_scores), is_usable)
        return Blend.of(rows, weights, left_out=is_outlier)


@dataclass(frozen=True, kw_only=True)
class Best(_PastLossMethod):
    """The model with the lowest past loss; tied models get equal weights."""

    def compute_unnormalized_weights(self, scores: Floats) -> Floats:
        return (scores <= scores.min(axis=0) + _TIE_TOLERANCE).astype(np.float64)


@dataclass(frozen=True, kw_only=True)
class InverseLoss(_PastLossMethod):
    """Weights proportional to one over the mean past loss."""

    def compute_unnormalized_weights(self, scores: Floats) -> Floats:
        return np.exp(-scores)


@dataclass(frozen=True, kw_only=True)
class InverseMse(InverseLoss):
    """Weights proportional to one over the mean squared error (Bates and Granger, 1969)."""

    loss: LossSpec | None = "squared"


@dataclass(frozen=True, kw_only=True)
class InverseRank(_PastLossMethod):
    """Weights proportional to one over the rank by mean squared error (Aiolfi and Timmermann, 2006)."""

    loss: LossSpec | None = "squared"

    def compute_unnormalized_weights(self, scores: Floats) -> Floats:
        # Tied models get their mean rank: a better model adds 1, and a tied one (itself included) adds 0.5.
        ranks = np.full(scores.shape, 0.5)
        for other_scores in scores:
            is_better = other_scores < scores - _TIE_TOLERANCE
            is_better_or_tied = other_scores <= scores + _TIE_TOLERANCE
            ranks += 0.5 * is_better + 0.5 * is_better_or_tied
        return 1 / ranks
