"""Proper scores of probabilities p for the observed category y (Gneiting and Raftery, 2007)."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.data.forecast_types import CategoricalForecasts, LossMatrix
from forecomb.data.panel import Panel
from forecomb.errors import InputError

# The log score clips probabilities to this, so that one forecast cannot make a mean infinite.
MIN_LOG_PROBABILITY = 1e-15
_RELIABILITY_BIN_COUNT = 10


def compute_brier_scores(rows: Panel) -> Floats:
    """Return Σₖ (pₖ − [y = k])², or (p − y)² for a binary event, with the shape (n_models, n_rows)."""
    scores = np.zeros(rows.forecasts.shape)
    for category, probabilities in enumerate(rows.get_probabilities()):
        scores += (probabilities - (rows.y == category)) ** 2
    return scores / 2 if rows.holds_binary_probabilities else scores


def compute_ranked_probability_scores(rows: Panel) -> Floats:
    """Return Σₖ (p₀ + … + pₖ − [y ≤ k])², with the shape (n_models, n_rows)."""
    cumulative, scores = np.zeros((2, *rows.forecasts.shape))
    for category, probabilities in enumerate(rows.get_probabilities()[:-1]):
        cumulative += probabilities
        scores += (cumulative - (rows.y <= category)) ** 2
    return scores


def compute_log_scores(rows: Panel) -> Floats:
    """Return −log max(p_y, `MIN_LOG_PROBABILITY`), with the shape (n_models, n_rows)."""
    observed = np.take_along_axis(rows.get_probabilities(), rows.y.astype(np.int64)[None, None], axis=0)[0]
    return np.log(1 / np.maximum(observed, MIN_LOG_PROBABILITY))


PROBABILITY_SCORES = {
    "rps": compute_ranked_probability_scores,
    "brier": compute_brier_scores,
    "log": compute_log_scores,
}


def list_probability_scores(forecast_type: CategoricalForecasts) -> list[str]:
    """Return the names of the scores that are defined for `forecast_type`, the default first."""
    return [name for name in PROBABILITY_SCORES if name != "rps" or forecast_type.is_ordered]


def choose_probability_score(requested: object, rows: Panel) -> str:
    """Return the name of the score that the `requested` loss or metric stands for, or of the default."""
    assert isinstance(rows.forecast_type, CategoricalForecasts)
    names = list_probability_scores(rows.forecast_type)
    name = str(requested).lower()
    # The default score is a squared error of probabilities.
    if requested is None or name in ("squared", "mse"):
        return names[0]
    if name in names:
        return name
    if name == "rps":
        raise InputError("'rps' requires ordered categories. List them in categories= (--categories).")
    raise InputError(
        f"Probabilities need a proper score, so `loss` and `metric` must be one of {names}, not "
        f"{requested!r:.60}.{rows.forecast_type.get_override_advice()}"
    )


def compute_reliability(rows: Panel, model: int) -> tuple[Floats, Floats, Ints]:
    """Return the mean probability, the observed frequency and the size of each non-empty bin of `model`.

    Each category of a row is one event, except that a binary event's complement is omitted.
    """
    categories = np.arange(int(rows.holds_binary_probabilities), len(rows.component_labels))
    probabilities, is_observed = rows.get_probabilities()[categories, model], categories[:, None] == rows.y
    is_present = ~np.isnan(probabilities)
    probabilities, is_observed = probabilities[is_present], is_observed[is_present]
    bins = np.minimum(probabilities * _RELIABILITY_BIN_COUNT, _RELIABILITY_BIN_COUNT - 1).astype(np.int64)
    _, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    return np.bincount(bins, probabilities) / counts, np.bincount(bins, is_observed) / counts, counts


def build_loss_matrix(rows: Panel, scores: Floats) -> Panel:
    """Return a panel with the keys of `rows`, and with `scores` (n_models, n_rows) as its losses."""
    return replace(
        rows.points(), forecast_type=LossMatrix(), forecasts=scores, y=np.zeros(rows.n_rows), series=None
    )


def replace_probabilities_with_scores(rows: Panel, requested: object = None) -> Panel:
    """Return the loss matrix of the `requested` score if `rows` holds probabilities, and otherwise `rows`."""
    if not rows.holds_probabilities:
        return rows
    return build_loss_matrix(rows, PROBABILITY_SCORES[choose_probability_score(requested, rows)](rows))
