"""The base class of every combination method, and the `Blend` that a method returns."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, cast

import numpy as np

from forecomb.arrays import Bools, Floats
from forecomb.checks import check_number
from forecomb.data.panel import Panel
from forecomb.engine.quantile_pooling import QuantilePooling, WeightedMeanPooling
from forecomb.errors import InputError
from forecomb.jit import kernel
from forecomb.scoring.losses import SquaredError, parse_pinball_loss
from forecomb.scoring.metrics import SQUARED_ERROR_METRICS


@dataclass(frozen=True)
class Blend:
    """Combined forecasts of some rows: `values = correction + sum(weights * forecasts)` over the models."""

    values: Floats
    """Shape (n_rows,)."""
    weights: Floats
    """Shape (n_models, n_rows), 0 where a model has no forecast."""
    correction: Floats | None = None
    """Shape (n_rows,): the term added to the weighted sum, such as a regression's intercept."""
    left_out: Bools | None = None
    """Shape (n_models, n_rows): the forecasts that were excluded as outliers."""
    levels: tuple[float, ...] = ()
    """The probabilities of `quantiles`, ascending."""
    quantiles: Floats | None = None
    """Shape (n_levels, n_rows), NaN where they cannot be estimated."""
    missed: Bools | None = None
    """Shape (n_models, n_rows): a missing model that is so accurate that the row's intervals were widened."""
    components: Floats | None = None
    """Shape (n_components, n_rows): the combined `Panel.components`, such as each category's probability."""

    @classmethod
    def of(
        cls, rows: Panel, weights: Floats, *, correction: Floats | None = None, left_out: Bools | None = None
    ) -> Blend:
        """Apply `weights` (n_models, n_rows) to the forecasts of `rows`. A row with none to use gets NaN."""
        weights = np.ascontiguousarray(weights, np.float64)
        if weights.shape != rows.forecasts.shape:
            raise InputError(f"weights must have the shape {rows.forecasts.shape}, not {weights.shape}.")
        values = np.zeros(rows.n_rows)
        _add_weighted_forecasts(weights, rows.forecasts, values)
        is_usable = (
            np.isfinite(rows.forecasts) if left_out is None else np.isfinite(rows.forecasts) & ~left_out
        )
        values[~is_usable.any(axis=0) & ~weights.any(axis=0)] = np.nan
        return cls(values if correction is None else values + correction, weights, correction, left_out)


class Method[StateT = Any]:
    """A forecast combination method. It is immutable: everything that it learns is in the state.

    A subclass implements `apply`, and `fit` if it learns. The fields of a dataclass are its options.
    """

    @property
    def learns(self) -> bool:
        """Whether the weights depend on the history."""
        return True

    @property
    def needs_forecasts(self) -> bool:
        """Whether the history must hold forecasts and actuals, as opposed to losses."""
        return False

    @property
    def combines_quantiles(self) -> bool:
        """Whether the models' quantiles are pooled. If not, quantiles are estimated from residuals."""
        return True

    @property
    def ignores_ranks_in_reports(self) -> bool:
        """Whether `Combiner.weights_` is computed for equal forecasts instead of the history's last row."""
        return False

    @property
    def quantile_pooling(self) -> QuantilePooling:
        """How the pipeline pools the models' quantiles."""
        return WeightedMeanPooling()

    @property
    def target_level(self) -> float | None:
        """The quantile level that the point forecast estimates, if the `loss` option is a pinball loss."""
        if (loss := parse_pinball_loss(self.options().get("loss"))) is None:
            return None
        check_number("The level of a pinball loss", loss.level, 0, 1, exclusive_low=True, exclusive_high=True)
        return loss.level

    @property
    def estimates_mean(self) -> bool:
        """Whether the pipeline corrects the point forecast to the mean: with `correct` and squared error."""
        options = self.options()
        if options.get("correct") is not True:
            return False
        if (loss := options.get("loss")) is not None:
            return loss in ("squared", SquaredError())
        return str(options.get("metric")).lower() in SQUARED_ERROR_METRICS

    @classmethod
    def option_names(cls, given: Mapping[str, Any]) -> list[str]:
        """Return the names of the options that the method accepts together with the `given` options."""
        return [field.name for field in fields(cls) if field.init] if is_dataclass(cls) else []

    def options(self) -> dict[str, Any]:
        """Return the options that are not None."""
        values = {name: getattr(self, name) for name in self.option_names(vars(self))}
        return {name: value for name, value in values.items() if value is not None}

    def tune(self, history: Panel) -> Method:
        """Return the method with its unset hyperparameters chosen on `history`."""
        return self

    def fit(self, history: Panel) -> StateT:
        """Return the state learned from `history`, in which every actual is known. A series may be empty."""
        return cast(StateT, {})

    def update(self, state: StateT, new_rows: Panel) -> StateT | None:
        """Return the state that `fit` gives on the history plus `new_rows`, or None to request a refit.

        `new_rows` has the history's series first, and may append new series.
        """
        return None

    def apply(self, state: StateT, rows: Panel) -> Blend:
        """Combine `rows`, which have the history's series and models. Their `y` is NaN."""
        raise NotImplementedError

    def replay(self, state: StateT, rows: Panel, arrivals: Panel) -> Blend:
        """Combine `rows` in a walk-forward evaluation that does not refit at every origin.

        `arrivals` holds the rows whose actuals were observed since the fit. For each row, a method may use
        the arrivals up to that row's cutoff.
        """
        return self.apply(state, rows)

    def constrain_blend(self, blend: Blend, rows: Panel) -> Blend:
        """Impose the method's constraints on a `blend` of `rows` that the pipeline weighted itself."""
        return blend


@dataclass(frozen=True)
class UserMethod(Method):
    """Adapt any object with `fit` and `apply`, and optionally `tune`, `update` and `replay`."""

    instance: Any
    arguments: dict[str, Any]
    """The arguments that `instance` was constructed with, if they are known."""

    def __post_init__(self) -> None:
        has_interface = hasattr(self.instance, "fit") and hasattr(self.instance, "apply")
        if isinstance(self.instance, type) or not has_interface:
            raise InputError(
                f"method must be a name, or an object with fit and apply, not {self.instance!r:.80}."
            )

    def options(self) -> dict[str, Any]:
        if is_dataclass(self.instance):
            return {field.name: getattr(self.instance, field.name) for field in fields(self.instance)}
        return self.arguments

    def tune(self, history: Panel) -> Method:
        return replace(self, instance=self.instance.tune(history)) if hasattr(self.instance, "tune") else self

    def fit(self, history: Panel) -> Any:
        return self.instance.fit(history)

    def update(self, state: Any, new_rows: Panel) -> Any:
        return self.instance.update(state, new_rows) if hasattr(self.instance, "update") else None

    def apply(self, state: Any, rows: Panel) -> Blend:
        return self.instance.apply(state, rows)

    def replay(self, state: Any, rows: Panel, arrivals: Panel) -> Blend:
        if hasattr(self.instance, "replay"):
            return self.instance.replay(state, rows, arrivals)
        return self.apply(state, rows)


def apply_method[StateT](
    method: Method[StateT], state: StateT, rows: Panel, arrivals: Panel | None = None
) -> Blend:
    """Combine `rows` with their actuals hidden: by `method.replay` given `arrivals`, else by `apply`."""
    hidden_rows = replace(rows, y=np.full(rows.n_rows, np.nan))
    blend = (
        method.apply(state, hidden_rows) if arrivals is None else method.replay(state, hidden_rows, arrivals)
    )
    expected_shapes = rows.y.shape, rows.forecasts.shape
    if not isinstance(blend, Blend) or (np.shape(blend.values), np.shape(blend.weights)) != expected_shapes:
        name = type(method.instance if isinstance(method, UserMethod) else method).__name__
        raise InputError(f"{name}.apply must return forecomb.Blend.of(rows, weights).")
    return blend


def normalize_weights(weights: Floats, is_present: Bools) -> Floats:
    """Normalize non-negative `weights` (n_models, n_rows) to sum to 1 where `is_present`.

    A row whose sum is 0 gets uniform weights.
    """
    weights = np.where(is_present, weights, 0.0)
    weight_sums = weights.sum(axis=0)
    if (has_zero_sum := weight_sums == 0).any():
        weights[:, has_zero_sum] = is_present[:, has_zero_sum]
        weight_sums[has_zero_sum] = np.maximum(is_present[:, has_zero_sum].sum(axis=0), 1)
    weights /= weight_sums
    return weights


@kernel
def _add_weighted_forecasts(weights: Floats, forecasts: Floats, values: Floats) -> None:
    for model in range(len(weights)):
        for row in range(len(values)):
            weight = weights[model, row]
            values[row] += weight * forecasts[model, row] if weight != 0 else 0.0
