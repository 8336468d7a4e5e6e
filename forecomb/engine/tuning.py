"""Tune hyperparameters by walk-forward validation, moving from each default only on a significant gain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.panel import Panel
from forecomb.engine.method import Method, apply_method
from forecomb.engine.validation import MIN_CASES, ValidationSet

# Tuned constants, chosen on simulated data, the real pools or the validation periods of M3 and M4.
# A value moves linearly from its default to an alternative as the z-score of the gain crosses this range.
# With a single threshold, a small change in the data could flip the result.
_Z_THRESHOLDS = (1.5, 4.0)
# The same for a low-risk hyperparameter, before multiplication by n / (n − 2) for n folds.
_LOW_RISK_Z_THRESHOLDS = (1.0, 3.0)
# A standard error is at least this fraction of the baseline's score, so negligible gains are ignored.
_MIN_RELATIVE_STANDARD_ERROR = 1e-4
# With fewer series, standard errors are clustered by fold only.
_MIN_SERIES_CLUSTERS = 8
# With more models, the validation set is too small to show a gain, and the defaults are kept.
_MAX_TUNED_MODELS = 150

type Predictor[MethodT] = Callable[[MethodT], Floats]
"""Returns a candidate's forecasts of `ValidationSet.rows`. It may reuse one fit for several candidates."""


class Hyperparameter(NamedTuple):
    name: str
    default: float
    alternatives: tuple[float, ...]
    is_log_scale: bool = False
    is_episodic: bool = False
    """Whether a gain at only some origins suffices, as after a change in the best model."""
    is_low_risk: bool = False
    """Whether a wrong value costs little, so that lower z thresholds apply."""

    def interpolate(self, target: float, fraction: float) -> float:
        """Return the rounded value at `fraction` of the way from `default` to `target`."""
        if self.is_log_scale:
            return float(f"{self.default * (target / self.default) ** fraction:.3g}")
        return round(self.default + fraction * (target - self.default), 2)


def set_defaults[MethodT: Method](method: MethodT, hyperparameters: Sequence[Hyperparameter]) -> MethodT:
    """Return a copy of the dataclass `method` with each of `hyperparameters` at its default."""
    return _replace_options(method, {item.name: item.default for item in hyperparameters})


class CandidateSelector[MethodT: Method]:
    """Compares candidates with a baseline on one validation set."""

    def __init__(self, validation: ValidationSet, predict: Predictor[MethodT]) -> None:
        self._validation = validation
        self._predict = predict
        self._baseline: MethodT | None = None
        self._baseline_scores: Floats = np.zeros(0)

    def tune(self, method: MethodT, hyperparameter: Hyperparameter) -> MethodT:
        """Move `hyperparameter` of `method` from its default towards the selected alternative, if any."""
        name, values = hyperparameter.name, hyperparameter.alternatives
        selection = self.select(
            method,
            [_replace_options(method, {name: value}) for value in values],
            is_episodic=hyperparameter.is_episodic,
            is_low_risk=hyperparameter.is_low_risk,
        )
        if selection is None:
            return method
        index, fraction = selection
        return _replace_options(method, {name: hyperparameter.interpolate(values[index], fraction)})

    def select(
        self,
        baseline: MethodT,
        alternatives: Sequence[MethodT],
        *,
        is_episodic: bool = False,
        is_low_risk: bool = False,
    ) -> tuple[int, float] | None:
        """Select the alternative that maximizes gain − z_low · standard_error, or None if that is negative.

        Return its index and min((z − z_low) / (z_high − z_low), 1), where z = gain / standard_error.
        """
        if len(self._validation.case_weights) < MIN_CASES or not alternatives:
            return None
        if baseline is not self._baseline:
            self._baseline, self._baseline_scores = baseline, self._validation.score(self._predict(baseline))
        gains, standard_errors = np.transpose(
            [self._estimate_gain(alternative, is_episodic) for alternative in alternatives]
        )
        z_low, z_high = _Z_THRESHOLDS
        if is_low_risk:
            # Widen the thresholds for few folds by the variance of Student's t distribution.
            fold_count = len(np.unique(self._validation.fold_index))
            z_low, z_high = np.array(_LOW_RISK_Z_THRESHOLDS) * fold_count / max(fold_count - 2, 0.1)
        index = int(np.argmax(gains - z_low * standard_errors))
        fraction = float((gains[index] / standard_errors[index] - z_low) / (z_high - z_low))
        return (index, min(fraction, 1.0)) if fraction > 0 else None

    def _estimate_gain(self, alternative: MethodT, is_episodic: bool) -> tuple[float, float]:
        """Return the mean gain over the baseline, and the larger of its clustered standard errors.

        Cases are correlated within a series and within a fold, so errors are clustered by each.
        """
        validation = self._validation
        if validation.series_count < _MIN_SERIES_CLUSTERS:
            clusterings = [validation.fold_index]
        elif is_episodic:
            clusterings = [validation.series_index]
        else:
            clusterings = [validation.series_index, validation.fold_index]
        gains = self._baseline_scores - validation.score(self._predict(alternative))
        mean_gain = validation.case_weights @ gains
        residuals = validation.case_weights * (gains - mean_gain)
        standard_error = max(float(np.linalg.norm(np.bincount(labels, residuals))) for labels in clusterings)
        min_error = _MIN_RELATIVE_STANDARD_ERROR * float(validation.case_weights @ self._baseline_scores)
        return float(mean_gain), max(standard_error, min_error, 1e-300)


@dataclass(frozen=True)
class HyperparameterSearch:
    """A coordinate search on one validation set of `history`, which is built on first use."""

    history: Panel
    options: Mapping[str, Any]
    """The options of the method, whose `metric` or `loss` is the objective."""

    @cached_property
    def validation(self) -> ValidationSet:
        return ValidationSet.from_history(self.history, self.options)

    def tune[MethodT: Method](
        self, method: MethodT, hyperparameters: Sequence[Hyperparameter], predict: Predictor[MethodT]
    ) -> MethodT:
        """Tune each of `hyperparameters` in order. `method` must have them at their defaults."""
        history = self.history
        tunable = [item for item in hyperparameters if item.alternatives]
        if not (tunable and history.n_rows and 2 <= len(history.models) <= _MAX_TUNED_MODELS):
            return method
        # Validation scores point forecasts, which says little about the best values for distributions.
        if history.holds_distributions:
            return method
        selector = CandidateSelector(self.validation, predict)
        for hyperparameter in tunable:
            method = selector.tune(method, hyperparameter)
        return method


@dataclass(frozen=True)
class GridSearch(Method[None]):
    """A grid search: `tune` returns the first candidate, unless another is significantly better."""

    candidates: tuple[Method, ...]

    @property
    def needs_forecasts(self) -> bool:
        return any(candidate.needs_forecasts for candidate in self.candidates)

    def options(self) -> dict[str, Any]:
        """Return the options that have the same value in all candidates."""
        first, *others = (candidate.options() for candidate in self.candidates)
        return {
            name: value for name, value in first.items() if all(other.get(name) == value for other in others)
        }

    def tune(self, history: Panel) -> Method:
        baseline, *alternatives = (candidate.tune(history) for candidate in self.candidates)
        if len(history.models) < 2 or not history.n_rows:
            return baseline
        validation = ValidationSet.from_history(history, self.options())

        def predict(candidate: Method) -> Floats:
            return apply_method(candidate, candidate.fit(validation.history), validation.rows).values

        selection = CandidateSelector(validation, predict).select(baseline, alternatives)
        return baseline if selection is None else alternatives[selection[0]]


def _replace_options[MethodT: Method](method: MethodT, options: Mapping[str, Any]) -> MethodT:
    return replace(method, **options)  # type: ignore[type-var]
