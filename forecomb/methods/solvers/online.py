"""Online aggregation of experts, with sleeping experts and delayed feedback, as in the R package opera.

A round is the set of rows whose actuals are observed at one time. Each row is combined with the weights that
were current at its origin. A model's regret r in a round is the mean over those rows of the combination's
loss minus the model's loss, and R is its cumulative regret. A model without a forecast is a sleeping expert:
its weight and regret in that row are 0. K is the number of models.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.checks import check_flag, check_number
from forecomb.jit import kernel
from forecomb.methods.solvers.base import ErrorBatch, LossSolver, append_zero_intercept

# The learning rate of `boa` is 1 / √(_BOA_VARIANCE_FACTOR · Σr²), as in opera.
_BOA_VARIANCE_FACTOR = 2.2
# Relative differences between errors below this value are treated as 0, so that rounding decides no sign.
_ERROR_TOLERANCE = 1e-10

_EWA, _FIXED_SHARE, _MLPOL, _BOA = range(4)


class _RuleSettings(NamedTuple):
    """The options of an online method, in the types that the kernels take."""

    rule: int
    is_squared: bool
    is_linearized: bool
    learning_rate: float
    """0 selects the adaptive rate."""
    uniform_share: float
    """The fraction of the weight that is redistributed uniformly in each round."""


class _Regrets(NamedTuple):
    """The regret statistics of one problem, each of shape (n_models,)."""

    current: Floats
    """r: the regret in the current round."""
    cumulative: Floats
    """R: the sum of r over the rounds. For `boa`, the sum of r − η r²."""
    sum_of_squares: Floats
    """Σr²."""


@dataclass(frozen=True, kw_only=True)
class _OnlineSolver(LossSolver):
    """A solver that returns the weights of an online update rule after the last round."""

    gradient: bool = True
    """Whether to linearize the loss, so that regret is against the best combination, not the best model."""

    rule: ClassVar[int]
    needs_forecasts = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("gradient", self.gradient)

    def solve(self, batch: ErrorBatch) -> Floats:
        is_active = batch.is_active
        weights = _run_online_rule(batch, self._build_rule_settings()) * is_active
        weights = np.where(weights.any(axis=1, keepdims=True), weights, is_active)
        return append_zero_intercept(weights / weights.sum(axis=1, keepdims=True))

    def _build_rule_settings(self) -> _RuleSettings:
        is_squared = self.loss == "squared"
        return _RuleSettings(self.rule, is_squared, self.gradient, learning_rate=0.0, uniform_share=0.0)


@dataclass(frozen=True, kw_only=True)
class ExponentiallyWeightedAverage(_OnlineSolver):
    """Exponentially weighted average: w ∝ exp(η R) for the cumulative regret R."""

    learning_rate: float | None = None
    """η, in units of 1 / loss. By default √(ln K / V), where V is the cumulative variance of the regrets."""

    rule = _EWA

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("learning_rate", self.learning_rate, 0, 1e100, exclusive_low=True)

    def _build_rule_settings(self) -> _RuleSettings:
        return super()._build_rule_settings()._replace(learning_rate=float(self.learning_rate or 0))


@dataclass(frozen=True, kw_only=True)
class FixedShare(ExponentiallyWeightedAverage):
    """Fixed share: w ← (1 − share) v + share / K, where v ∝ w exp(η r) (Herbster and Warmuth, 1998)."""

    share: float = 0.02
    """The fraction of the weight that is redistributed uniformly in each round."""

    rule = _FIXED_SHARE

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("share", self.share, 0, 1)

    def _build_rule_settings(self) -> _RuleSettings:
        return super()._build_rule_settings()._replace(uniform_share=float(self.share))


@dataclass(frozen=True, kw_only=True)
class MlPol(_OnlineSolver):
    """Polynomial weights: w ∝ max(R, 0) / (max r² + Σr²) (Gaillard, Stoltz and van Erven, 2014)."""

    rule = _MLPOL


@dataclass(frozen=True, kw_only=True)
class BernsteinOnlineAggregation(_OnlineSolver):
    """Bernstein online aggregation: w ∝ η exp(η Σ(r − η r²)), η = 1 / √(2.2 Σr²) (Wintenberger, 2017)."""

    rule = _BOA


@kernel
def _run_online_rule(batch: ErrorBatch, settings: _RuleSettings) -> Floats:
    """Return the weights (n_problems, n_models) after the last round of each problem."""
    n_models, available_at, offsets = len(batch.errors), batch.available_at, batch.offsets
    final_weights = np.empty((len(offsets) - 1, n_models))
    for problem in range(len(final_weights)):
        row, stop = offsets[problem], offsets[problem + 1]
        n_rounds = 1
        for later_row in range(row + 1, stop):
            n_rounds += available_at[later_row] != available_at[later_row - 1]
        # weights[t] holds the weights after t rounds.
        weights, round_times = np.empty((n_rounds + 1, n_models)), np.empty(n_rounds, np.int64)
        weights[0] = 1 / n_models
        round_regrets, sum_of_squares = np.zeros(n_models), np.zeros(n_models)
        regrets = _Regrets(round_regrets, np.zeros(n_models), sum_of_squares)
        cumulative_variance = max_squared_regret = 0.0
        for t in range(n_rounds):
            round_times[t], row_weight_sum = available_at[row], 0.0
            while row < stop and available_at[row] == round_times[t]:
                rounds_at_origin = t
                while rounds_at_origin and round_times[rounds_at_origin - 1] > batch.origins[row]:
                    rounds_at_origin -= 1
                _add_row_regrets(batch, row, weights[rounds_at_origin], settings, round_regrets)
                row_weight_sum += batch.row_weights[row]
                row += 1
            for model in range(n_models):
                round_regrets[model] /= row_weight_sum
                squared_regret = round_regrets[model] ** 2
                sum_of_squares[model] += squared_regret
                cumulative_variance += weights[t, model] * squared_regret
                max_squared_regret = max(max_squared_regret, squared_regret)
            learning_rate = settings.learning_rate
            if learning_rate == 0 and cumulative_variance > 0:
                learning_rate = np.sqrt(np.log(n_models) / cumulative_variance)
            _update_weights(settings, learning_rate, max_squared_regret, regrets, weights[t], weights[t + 1])
            round_regrets.fill(0)
        for model in range(n_models):
            final_weights[problem, model] = weights[n_rounds, model]
    return final_weights


@kernel(inline="always")
def _add_row_regrets(
    batch: ErrorBatch, row: int, weights: Floats, settings: _RuleSettings, round_regrets: Floats
) -> None:
    """Add to `round_regrets` (n_models,) the weighted regrets of combining `row` with `weights`."""
    errors, is_present, row_weight = batch.errors, batch.is_present, batch.row_weights[row]
    weighted_error = weighted_absolute_error = weight_sum = error_sum = present_count = 0.0
    for model in range(len(weights)):
        if is_present[model, row]:
            weighted_error += weights[model] * errors[model, row]
            weighted_absolute_error += weights[model] * abs(errors[model, row])
            weight_sum += weights[model]
            error_sum += errors[model, row]
            present_count += 1
    if abs(weighted_error) < _ERROR_TOLERANCE * weighted_absolute_error:
        combined_error = 0.0
    elif weight_sum > 0:
        combined_error = weighted_error / weight_sum
    else:
        combined_error = error_sum / present_count
    for model in range(len(weights)):
        error = errors[model, row]
        if is_present[model, row] and abs(combined_error - error) > _ERROR_TOLERANCE * abs(combined_error):
            if settings.is_linearized:
                loss_gradient = 2 * combined_error if settings.is_squared else np.sign(combined_error)
                round_regrets[model] += row_weight * loss_gradient * (combined_error - error)
            elif settings.is_squared:
                round_regrets[model] += row_weight * (combined_error**2 - error**2)
            else:
                round_regrets[model] += row_weight * (abs(combined_error) - abs(error))


@kernel(inline="always")
def _update_weights(
    settings: _RuleSettings,
    learning_rate: float,
    max_squared_regret: float,
    regrets: _Regrets,
    old_weights: Floats,
    new_weights: Floats,
) -> None:
    """Add `regrets.current` to `regrets.cumulative`, and fill `new_weights` (n_models,) by the rule."""
    rule, uniform_share, n_models = settings.rule, settings.uniform_share, len(new_weights)
    current, cumulative, sum_of_squares = regrets

    # Store unnormalized weights for `mlpol`, and exponents for the other rules.
    max_exponent, zero_regret_count = -np.inf, 0
    for model in range(n_models):
        cumulative[model] += current[model]
        if rule == _MLPOL:
            denominator = max_squared_regret + sum_of_squares[model]
            new_weights[model] = cumulative[model] / denominator if cumulative[model] > 0 else 0.0
        elif rule == _EWA:
            new_weights[model] = learning_rate * cumulative[model]
        elif rule == _FIXED_SHARE:
            new_weights[model] = learning_rate * current[model] if old_weights[model] > 0 else -np.inf
        elif sum_of_squares[model] > 0:
            model_rate = 1 / np.sqrt(_BOA_VARIANCE_FACTOR * sum_of_squares[model])
            cumulative[model] -= model_rate * current[model] ** 2
            new_weights[model] = model_rate * cumulative[model]
        else:
            # The `boa` rate is undefined until a model has a nonzero regret, so it keeps the weight 1 / K.
            new_weights[model] = -np.inf
            zero_regret_count += 1
        max_exponent = max(max_exponent, new_weights[model])

    weight_sum = 0.0
    for model in range(n_models):
        if rule != _MLPOL:
            weight = np.exp(new_weights[model] - max_exponent) if new_weights[model] > -np.inf else 0.0
            if rule == _FIXED_SHARE:
                weight *= old_weights[model]
            elif rule == _BOA and weight > 0:
                weight /= np.sqrt(sum_of_squares[model])
            new_weights[model] = weight
        weight_sum += new_weights[model]

    learned_fraction = (1 - uniform_share) * (1 - zero_regret_count / n_models)
    for model in range(n_models):
        if weight_sum == 0 or (rule == _BOA and sum_of_squares[model] == 0):
            new_weights[model] = 1 / n_models
        else:
            new_weights[model] = learned_fraction * new_weights[model] / weight_sum + uniform_share / n_models
