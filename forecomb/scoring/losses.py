"""Per-row losses of a point forecast f for an actual y."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from forecomb.arrays import Floats
from forecomb.checks import check_number
from forecomb.data.forecast_types import CategoricalForecasts, ForecastType, PointForecasts, QuantileForecasts
from forecomb.data.panel import Panel
from forecomb.errors import InputError, make_unknown_name_error
from forecomb.jit import kernel
from forecomb.scoring.probabilities import PROBABILITY_SCORES

# An error below this fraction of the actual is rounding, and counts as 0 so that weights are unit-free.
ROUNDING_RTOL = 1e-12
# Replaces an infinite loss. Sums of its square do not overflow.
MAX_LOSS = 1e140
_MIN_DENOMINATOR = 1e-300
_ALL_ROWS = slice(None)
_PINBALL_PREFIX = "pinball_"

type ForecastTypes = tuple[type[ForecastType], ...]


@dataclass(frozen=True)
class Loss:
    """The base class of losses. Instances of one class with equal parameters are equal."""

    forecast_types: ClassVar[ForecastTypes] = (PointForecasts,)
    """The forecast types on which the loss is defined."""

    def compute_values(self, y: Floats, forecasts: Floats, rows: slice = _ALL_ROWS) -> Floats:
        """Compute the losses of `forecasts[:, rows]`, NaN where a forecast is missing.

        `y` has shape (n_rows,) and `forecasts` has shape (n_models, n_rows).
        """
        raise NotImplementedError


class AbsoluteError(Loss):
    """|y − f|."""

    def compute_values(self, y: Floats, forecasts: Floats, rows: slice = _ALL_ROWS) -> Floats:
        return _compute_errors(y, forecasts, rows, squared=False)


class IntervalScore(AbsoluteError):
    """The weighted interval score: twice the mean pinball loss of quantiles, or |y − f| for a point."""

    forecast_types = (PointForecasts, QuantileForecasts)


class SquaredError(Loss):
    """(y − f)²."""

    def compute_values(self, y: Floats, forecasts: Floats, rows: slice = _ALL_ROWS) -> Floats:
        return _compute_errors(y, forecasts, rows, squared=True)


class PercentError(Loss):
    """200·|y − f| / (|y| + |f|), the term of sMAPE, with 0/0 defined as 0."""

    def compute_values(self, y: Floats, forecasts: Floats, rows: slice = _ALL_ROWS) -> Floats:
        errors = _compute_errors(y, forecasts, rows, squared=False)
        start, _, _ = rows.indices(len(y))
        _convert_to_percent(errors, np.ascontiguousarray(y), np.ascontiguousarray(forecasts), start)
        return errors


class AbsolutePercentError(Loss):
    """100·|y − f| / |y|, the term of MAPE, which is defined as 0 where y = 0."""

    def compute_values(self, y: Floats, forecasts: Floats, rows: slice = _ALL_ROWS) -> Floats:
        errors = _compute_errors(y, forecasts, rows, squared=False)
        with np.errstate(over="ignore"):
            return np.minimum(100 * errors / np.where(y[rows] == 0, np.inf, np.abs(y[rows])), MAX_LOSS)


@dataclass(frozen=True)
class Pinball(Loss):
    """The pinball loss: level·(y − f) if y > f, else (1 − level)·(f − y) (Koenker and Bassett, 1978).

    Parameters
    ----------
    level : float
        The quantile level, in [0, 1]. For quantile forecasts, f is the quantile at this level.
    """

    forecast_types: ClassVar[ForecastTypes] = (PointForecasts, QuantileForecasts)

    level: float

    def __post_init__(self) -> None:
        check_number("Pinball level", self.level, 0, 1)

    @property
    def name(self) -> str:
        """The spelling on the command line, in configs and in saved combiners."""
        return f"{_PINBALL_PREFIX}{float(self.level)}"

    def compute_values(self, y: Floats, forecasts: Floats, rows: slice = _ALL_ROWS) -> Floats:
        losses = _compute_errors(y, forecasts, rows, squared=False)
        losses *= np.where(forecasts[:, rows] >= y[rows], 1 - self.level, self.level)
        return losses


@dataclass(frozen=True)
class CustomLoss(Loss):
    """A user's `function(y, forecasts)`, which receives only the finite forecasts, as flat arrays."""

    function: Callable[[Floats, Floats], Floats]

    def compute_values(self, y: Floats, forecasts: Floats, rows: slice = _ALL_ROWS) -> Floats:
        forecasts = forecasts[:, rows]
        is_finite = np.isfinite(forecasts)
        actuals = np.broadcast_to(y[rows], forecasts.shape)[is_finite]
        values = np.asarray(self.function(actuals, forecasts[is_finite]), np.float64)
        requirement = "A loss function must return one non-negative number for each forecast"
        if values.shape != actuals.shape:
            raise InputError(f"{requirement}: expected shape {actuals.shape}, not {values.shape}.")
        if not (values >= 0).all():
            raise InputError(f"{requirement}, not {values.min():g}.")
        losses = np.ascontiguousarray(np.where(np.isnan(forecasts), np.nan, MAX_LOSS))
        losses[is_finite] = np.minimum(values, MAX_LOSS)
        return losses


@dataclass(frozen=True)
class ProbabilityScore(Loss):
    """One of `PROBABILITY_SCORES`, which needs a panel's probabilities instead of its point forecasts."""

    forecast_types: ClassVar[ForecastTypes] = (CategoricalForecasts,)
    levels: ClassVar[tuple[float, ...]] = ()

    name: str

    def compute_scores(self, rows: Panel) -> Floats:
        """Compute the scores (n_models, n_rows), NaN where a forecast is missing."""
        return PROBABILITY_SCORES[self.name](rows)

    def compute_values(self, y: Floats, forecasts: Floats, rows: slice = _ALL_ROWS) -> Floats:
        raise InputError(
            f"{self.name!r} scores only probabilities. Set probabilities=True (--probabilities) or "
            "category_col= (--category-col)."
        )


LOSSES = {
    "absolute": AbsoluteError(),
    "squared": SquaredError(),
    "smape": PercentError(),
    "wis": IntervalScore(),
    "pinball": IntervalScore(),
    "crps": IntervalScore(),
    **{name: ProbabilityScore(name) for name in PROBABILITY_SCORES},
}
type LossSpec = str | Loss | Callable[[Floats, Floats], Floats]


def resolve_loss(loss: LossSpec) -> Loss:
    """Convert a name in `LOSSES`, a name such as "pinball_0.9" or a function to a `Loss`."""
    if (pinball := parse_pinball_loss(loss)) is not None:
        return pinball
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        return CustomLoss(loss)
    if not isinstance(loss, str) or loss not in LOSSES:
        raise make_unknown_name_error("loss", loss, [*LOSSES, Pinball(0.9).name])
    return LOSSES[loss]


def parse_pinball_loss(loss: object) -> Pinball | None:
    """Return the `Pinball` that `loss` is or names, or None for any other value."""
    if not (isinstance(loss, str) and loss.startswith(_PINBALL_PREFIX)):
        return loss if isinstance(loss, Pinball) else None
    try:
        level = float(loss.removeprefix(_PINBALL_PREFIX))
    except ValueError:
        raise InputError(
            f'loss must end in a quantile level, as in "pinball_0.9", not {loss!r:.80}.'
        ) from None
    return Pinball(level)


def _compute_errors(y: Floats, forecasts: Floats, rows: slice, *, squared: bool) -> Floats:
    start, stop, _ = rows.indices(len(y))
    errors = np.empty((len(forecasts), stop - start))
    # The kernel takes whole arrays and an offset, because a slice of columns is not contiguous.
    _fill_errors(np.ascontiguousarray(y), np.ascontiguousarray(forecasts), start, squared, errors)
    return errors


@kernel
def _fill_errors(y: Floats, forecasts: Floats, start: int, squared: bool, errors: Floats) -> None:
    actuals = y[start:]
    for model in range(len(errors)):
        model_forecasts, model_errors = forecasts[model, start:], errors[model]
        for row in range(len(model_errors)):
            error = abs(actuals[row] - model_forecasts[row])
            error = 0.0 if error <= ROUNDING_RTOL * abs(actuals[row]) else error
            error = error * error if squared else error
            model_errors[row] = MAX_LOSS if error > MAX_LOSS else error


@kernel
def _convert_to_percent(errors: Floats, y: Floats, forecasts: Floats, start: int) -> None:
    actuals = y[start:]
    for model in range(len(errors)):
        model_forecasts, model_errors = forecasts[model, start:], errors[model]
        for row in range(len(model_errors)):
            denominator = abs(actuals[row]) + abs(model_forecasts[row])
            model_errors[row] *= 200 / min(max(denominator, _MIN_DENOMINATOR), MAX_LOSS)
