"""Redundancy analysis: the groups of substitute models, and each model's contribution to a combination."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from forecomb import race
from forecomb.arrays import Bools, Floats, Ints
from forecomb.attribution.blend import blend_shapley
from forecomb.data.panel import Panel
from forecomb.engine.groups import select_pooled_series
from forecomb.engine.outliers import drop_empty_rows, filter_outliers
from forecomb.errors import InputError
from forecomb.methods.race.panel_summary import summarize_panel
from forecomb.scoring.losses import LossSpec, resolve_loss
from forecomb.scoring.metrics import normalize_series_importance
from forecomb.scoring.probabilities import replace_probabilities_with_scores
from forecomb.scoring.scales import compute_series_scales

# Shapley values are estimated from a sample of at most this many rows.
_MAX_SHAPLEY_ROWS = 20_000
# A group whose credit is below this fraction of 1 / n_models has negligible credit.
_MIN_RELATIVE_CREDIT = 0.1


@dataclass(frozen=True)
class RedundancyAnalysis:
    """The redundancy of the models over a whole history. Every array axis is in the order of `models`."""

    models: tuple[str, ...]
    corr: Floats
    """The loss correlations that the race uses, of shape (n_models, n_models)."""
    jacobian: Floats
    """The Jacobian of that race, of shape (n_models, n_models)."""
    group: Ints
    """Models with the same label are substitutes."""
    credit: Floats
    """Each model's share in the race on the whole panel."""
    shapley: Floats
    """The result of `blend_shapley`, in scaled absolute error; NaN for a loss matrix."""

    @property
    def droppable(self) -> Bools:
        """Whether a model is not its group's best, or has negligible credit and no positive Shapley value."""
        ranking = np.argsort(-self.credit, kind="stable")
        _, best_ranks = np.unique(self.group[ranking], return_index=True)
        is_group_best = np.zeros(len(self.models), np.bool_)
        is_group_best[ranking[best_ranks]] = True
        group_credit = np.bincount(self.group, self.credit)[self.group]
        is_negligible = group_credit < _MIN_RELATIVE_CREDIT / len(self.models)
        return ~is_group_best | (is_negligible & ~(self.shapley > 0))

    def to_frame(self) -> pd.DataFrame:
        """Return one row per model, by descending credit."""
        table = pd.DataFrame(
            {
                "model": self.models,
                "group": self.group,
                "credit": self.credit,
                "shapley": self.shapley,
                "droppable": self.droppable,
            }
        )
        return table.sort_values("credit", ascending=False, kind="stable", ignore_index=True)


def analyze_redundancy(history: Panel, loss: LossSpec = "absolute") -> RedundancyAnalysis:
    """Race the models on their `loss` over the whole of `history`, and analyze that race."""
    if not history.n_rows:
        raise InputError("The redundancy analysis requires at least 1 actual, but history has none.")
    if history.holds_probabilities:
        history = replace_probabilities_with_scores(history, None if loss == "absolute" else loss)
        loss = "absolute"
    history = replace(history, groups=None)
    benchmark, corr = summarize_panel(history, resolve_loss(loss))
    abilities = race.calibrate(benchmark)
    return RedundancyAnalysis(
        history.models,
        corr,
        race.jacobian(abilities, corr),
        race.redundancy_groups(abilities, corr),
        race.win_probabilities(abilities, corr),
        np.full(len(history.models), np.nan) if history.holds_losses else _compute_shapley_values(history),
    )


def compute_loss_correlations(history: Panel) -> Floats:
    """Compute only the `corr` of `analyze_redundancy`, from the sampled series that determine it."""
    history = replace(history.points(), groups=None)
    return summarize_panel(
        history.select(select_pooled_series(history)), resolve_loss("absolute")
    ).correlations


def find_closest_substitutes(corr: Floats, among: Bools | bool = True) -> Ints:
    """Find each model's most correlated other model in the mask `among`; -1 if no correlation is positive."""
    candidate_corr = corr * (among & ~np.eye(len(corr), dtype=bool))
    return np.where(candidate_corr.max(axis=1) > 0, candidate_corr.argmax(axis=1), -1)


def _compute_shapley_values(history: Panel) -> Floats:
    """Compute `blend_shapley` on the scaled rows of `history`, without outliers and weighted by series."""
    rows = drop_empty_rows(filter_outliers(history))
    row_weights = (normalize_series_importance(rows) / np.maximum(rows.lengths, 1))[rows.owner]
    row_indices = np.arange(rows.n_rows)
    if rows.n_rows > _MAX_SHAPLEY_ROWS:
        row_indices = np.random.default_rng(0).choice(rows.n_rows, _MAX_SHAPLEY_ROWS, p=row_weights)
        row_weights = np.ones(rows.n_rows)
    scales = compute_series_scales(history)[rows.owner[row_indices]]
    return blend_shapley(
        rows.forecasts[:, row_indices] / scales,
        rows.y[row_indices] / scales,
        weights=row_weights[row_indices],
    )
