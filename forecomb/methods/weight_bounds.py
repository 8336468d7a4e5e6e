"""A wrapper that keeps the weights of any non-negative method between a floor and a cap for each model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from forecomb.arrays import Bools, Floats
from forecomb.checks import check_number
from forecomb.data.panel import Panel
from forecomb.distributions.model_quantiles import prepare_model_quantiles
from forecomb.distributions.pooling import pool_by_mean
from forecomb.engine.blends import merge_blends, take_blend_rows
from forecomb.engine.method import Blend, Method, normalize_weights
from forecomb.engine.wrapper import MethodWrapper
from forecomb.errors import InputError, make_unknown_name_error

# Weights and sums of bounds that differ by less than this are equal up to rounding.
_TOLERANCE = 1e-9
_NEGATIVE_WEIGHTS = (
    "weight_bounds requires a method whose weights are non-negative, such as auto, cls or nnls, but those of "
    "{} can be negative."
)

type WeightBounds = Mapping[str, tuple[float, float]]
"""The floor and the cap of each bounded model."""


def parse_weight_bounds(bounds: Any) -> WeightBounds:
    """Validate a mapping from models to a fixed weight or to (floor, cap), of which either may be None."""
    if not isinstance(bounds, Mapping):
        raise InputError(
            f"weight_bounds must map models to bounds, as {{'planner': (0.1, 0.5)}}, not {bounds!r:.80}."
        )
    parsed = {}
    for model, value in bounds.items():
        name = f"weight_bounds[{model!r}]"
        pair = value if isinstance(value, list | tuple | np.ndarray) else (value, value)
        if len(pair) != 2:
            raise InputError(f"{name} must be a fixed weight or a pair (floor, cap), not {value!r:.80}.")
        for bound in pair:
            check_number(name, bound, 0, 1)
        floor, cap = float(pair[0] or 0), 1.0 if pair[1] is None else float(pair[1])
        if floor > cap:
            raise InputError(f"{name} has the floor {floor:g} above its cap {cap:g}.")
        parsed[str(model)] = floor, cap
    if (floor_sum := sum(floor for floor, _ in parsed.values())) > 1 + _TOLERANCE:
        raise InputError(f"weight_bounds cannot be met: the floors sum to {floor_sum:.9g}, which is above 1.")
    return parsed


@dataclass(frozen=True)
class BoundedWeights(MethodWrapper):
    """Replace each row's weights w by clip(λ · w, floor, cap), with the λ that preserves their sum."""

    method: Method
    bounds: WeightBounds

    def __post_init__(self) -> None:
        if getattr(self.method, "allows_negative_weights", False):
            raise InputError(_NEGATIVE_WEIGHTS.format(type(self.method).__name__))

    @property
    def inner(self) -> Method:
        return self.method

    def replace_inner(self, inner: Method) -> Self:
        return replace(self, method=inner)

    def options(self) -> dict[str, Any]:
        return self.method.options() | {"weight_bounds": self.bounds}

    def transform_history(self, history: Panel) -> Panel:
        if unknown_models := self.bounds.keys() - history.models:
            raise make_unknown_name_error("model in weight_bounds", min(unknown_models), history.models)
        if (cap_sum := self._get_limits(history)[1].sum()) < 1 - _TOLERANCE:
            raise InputError(
                f"weight_bounds cannot be met: the caps of all {len(history.models)} models sum to "
                f"{cap_sum:.9g}, which is below 1."
            )
        return history

    def combine_rows(self, state: Any, rows: Panel, arrivals: Panel | None) -> Blend:
        return self.constrain_blend(super().combine_rows(state, rows, arrivals), rows)

    def constrain_blend(self, blend: Blend, rows: Panel) -> Blend:
        if (blend.weights < -_TOLERANCE).any():
            raise InputError(_NEGATIVE_WEIGHTS.format(type(self.method).__name__))
        floors, caps = self._get_limits(rows)
        is_usable = np.isfinite(rows.forecasts)
        if blend.left_out is not None:
            is_usable &= ~blend.left_out
        is_usable |= blend.weights > 0
        is_outside = (blend.weights < floors - _TOLERANCE) | (blend.weights > caps + _TOLERANCE)
        is_changed = (is_outside & is_usable).any(axis=0)
        if not is_changed.any():
            return blend
        changed_rows, other_rows = np.flatnonzero(is_changed), np.flatnonzero(~is_changed)
        changed = take_blend_rows(blend, changed_rows)
        weights = project_weights(changed.weights.clip(0), is_usable.take(changed_rows, axis=1), floors, caps)
        changed = _replace_weights(changed, rows.take(changed_rows), weights)
        return merge_blends([(changed_rows, changed), (other_rows, take_blend_rows(blend, other_rows))], rows)

    def find_exceeded_caps(self, blend: Blend, rows: Panel) -> Bools:
        """Return the mask (n_models, n_rows) of the weights that `project_weights` left above their caps."""
        return blend.weights > self._get_limits(rows)[1] + _TOLERANCE

    def _get_limits(self, rows: Panel) -> tuple[Floats, Floats]:
        """Return the floors and the caps, each (n_models, 1). A model without bounds has an infinite cap."""
        limits = np.array([self.bounds.get(model, (0, np.inf)) for model in rows.models], np.float64)
        return limits[:, :1], limits[:, 1:]


def project_weights(weights: Floats, is_usable: Bools, floors: Floats, caps: Floats) -> Floats:
    """Return clip(λ · `weights`, `floors`, `caps`) where `is_usable`, with each row's sum preserved.

    That is the feasible point with the least relative entropy to `weights` (n_models, n_rows). It is found by
    the variable-fixing algorithm of Bitran and Hax (1981). Models of weight 0 share equally what the others
    cannot take. In a row whose usable models have caps that sum to less than 1, those caps are normalized.
    """
    floors, caps = np.where(is_usable, floors, 0), np.where(is_usable, caps, 0)
    if (is_infeasible := caps.sum(axis=0) < 1 - _TOLERANCE).any():
        caps[:, is_infeasible] = normalize_weights(caps[:, is_infeasible], is_usable[:, is_infeasible])
    # The weights of a method such as unnormalized nnls need not sum to 1.
    totals = weights.sum(axis=0).clip(floors.sum(axis=0), caps.sum(axis=0))
    projected, is_free = np.zeros(weights.shape), is_usable.copy()
    # Each iteration fixes at least one more weight in every row that still violates a bound.
    while True:
        remainders = totals - projected.sum(axis=0, where=~is_free)
        projected = np.where(is_free, remainders * normalize_weights(weights, is_free), projected)
        clipped = projected.clip(floors, caps)
        changes = clipped - projected
        if not (np.abs(changes) > _TOLERANCE).any():
            return clipped
        # The side with the larger total violation stays at its bounds in the solution.
        is_free &= np.where(changes.sum(axis=0) > 0, changes <= 0, changes >= 0)
        projected = clipped


def _replace_weights(blend: Blend, rows: Panel, weights: Floats) -> Blend:
    """Return `blend` with the new `weights`. A point forecast keeps its correction.

    Pooled quantiles are not linear in the weights w. They keep the largest fraction k for which
    `weights - k * w` is non-negative, and those remaining weights average the models' quantiles.
    """
    result = Blend.of(rows, weights, correction=blend.correction)
    result = replace(blend, values=result.values, weights=result.weights)
    if blend.quantiles is None:
        return result
    ratios = np.divide(weights, blend.weights, out=np.ones(weights.shape), where=blend.weights > _TOLERANCE)
    kept_fraction = ratios.min(axis=0)
    models = prepare_model_quantiles(rows, blend.levels, exclude_outliers=False)
    remaining_weights = (weights - kept_fraction * blend.weights).clip(0) * models.is_present.T
    added = pool_by_mean(models, remaining_weights.T)
    quantiles = kept_fraction * blend.quantiles + added[np.searchsorted(models.levels, blend.levels)]
    if not rows.holds_distributions:
        return replace(result, quantiles=quantiles)
    return replace(
        result,
        values=kept_fraction * blend.values + added[models.median_index],
        correction=None if blend.correction is None else kept_fraction * blend.correction,
        quantiles=quantiles,
    )


def find_bounded_method(method: Method) -> BoundedWeights | None:
    """Return `method` or the method that it wraps, whichever is a `BoundedWeights`, or else None."""
    if isinstance(method, BoundedWeights):
        return method
    return find_bounded_method(method.inner) if isinstance(method, MethodWrapper) else None
