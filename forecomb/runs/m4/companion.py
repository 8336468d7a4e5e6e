"""The race of the companion study to Cotton's paper. The config m4-study uses it; it is not registered."""

from dataclasses import dataclass

import numpy as np

from forecomb import race
from forecomb.arrays import Floats
from forecomb.checks import check_number
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend, normalize_weights
from forecomb.scoring.scales import compute_series_levels


@dataclass(frozen=True)
class SignedErrorRaceState:
    weights: Floats
    """Shape (n_models,)."""


@dataclass(frozen=True, kw_only=True)
class SignedErrorRace:
    """One weight vector for all series: inverse-variance weights, tilted by the correlation of signed errors.

    Errors are divided by the mean absolute value of their series, and concatenated in series order.
    """

    half_life: float = 60.0
    """The half-life of the exponential weights in the covariance, in concatenated rows."""

    def __post_init__(self) -> None:
        check_number("half_life", self.half_life, 1)

    def fit(self, history: Panel) -> SignedErrorRaceState:
        errors = (history.y - history.forecasts) / compute_series_levels(history)[history.owner]
        is_active = np.isfinite(errors).any(axis=1)
        is_complete_row = np.isfinite(errors[is_active]).all(axis=0)
        errors = errors[np.ix_(is_active, is_complete_row)]
        weights = np.zeros(len(history.models))
        if is_active.any() and errors.shape[1] > 1:
            row_weights = 0.5 ** (np.arange(errors.shape[1])[::-1] / self.half_life)
            covariance = np.atleast_2d(np.cov(errors, aweights=row_weights))
            variances = np.maximum(np.diag(covariance), 1e-12 * covariance.max() + 1e-150)
            correlation = np.clip(covariance / np.sqrt(np.outer(variances, variances)), -1, 1)
            np.fill_diagonal(correlation, 1)
            weights[is_active] = race.tilt(1 / variances, correlation)
        return SignedErrorRaceState(weights)

    def apply(self, state: SignedErrorRaceState, rows: Panel) -> Blend:
        return Blend.of(rows, normalize_weights(state.weights[:, None], np.isfinite(rows.forecasts)))
