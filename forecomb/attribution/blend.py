"""Shapley values for the accuracy of an equal-weight combination, which reward diversification."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from forecomb.arrays import Floats, Ints
from forecomb.checks import check_choice, check_count
from forecomb.errors import InputError
from forecomb.jit import FASTMATH_FLAGS, kernel
from forecomb.race.inputs import MAX_SEED, to_float_array, validate_contributor_count, validate_non_negative
from forecomb.threads import run_in_chunks

# Limits on the cost, which are not fitted to data.
MAX_MODELS = 1_000
MAX_PERMUTATIONS = 100_000
# Up to this many models, all coalitions are enumerated by default.
MAX_EXACT_MODELS = 12
# By default, sampling evaluates about this many combined forecasts, within the next two bounds.
_DEFAULT_EVALUATION_BUDGET = 2**31
_MIN_DEFAULT_PERMUTATIONS = 16
_MAX_DEFAULT_PERMUTATIONS = 4096
# Each chunk of this many rows has its own permutations.
_CHUNK_ROWS = 512

_LOSS_FUNCTIONS = {"absolute": np.abs, "squared": np.square}


class _BlendGame(NamedTuple):
    """The data that define the coalition values v(S) on a chunk of rows."""

    errors: Floats
    """Shape (n_models, n_rows), 0 where a forecast is missing."""
    is_present: Floats
    """Shape (n_models, n_rows), as 0.0 or 1.0."""
    mean_model_losses: Floats
    """Shape (n_rows,)."""
    row_weights: Floats
    """Shape (n_rows,)."""
    is_squared: bool


class _CoalitionSequence(NamedTuple):
    """Coalition k is the latest earlier coalition of size `parent_sizes[k]`, plus `added_models[k]`."""

    added_models: Ints
    parent_sizes: Ints


def blend_shapley(
    forecasts: ArrayLike,
    y: ArrayLike,
    *,
    loss: str = "absolute",
    weights: ArrayLike | None = None,
    permutations: int | None = None,
    seed: int = 0,
) -> Floats:
    """Compute each model's Shapley value in the game v(S) = meanᵢ L(fᵢ) − L(meanᵢ∈S fᵢ).

    L is the mean loss, and the first mean is over all models. Unlike the race, this rewards a model that is
    never the best but offsets the errors of the others.

    Parameters
    ----------
    forecasts : array of shape (n_models, n_rows)
        NaN is missing. A coalition without a forecast for a row has a value of 0 in that row.
    y : array of shape (n_rows,)
        The actuals. Rows with NaN are excluded.
    loss : "absolute" or "squared"
        The loss function of the errors.
    weights : array of shape (n_rows,), optional
        The non-negative weight of each row.
    permutations : int, optional
        The number of model permutations to sample. By default the values are exact for up to 12 models.
    seed : int
        The random seed of the permutations.

    Returns
    -------
    array of shape (n_models,)
        Values in units of loss. They sum to the mean loss of the models minus the loss of their mean.

    Examples
    --------
    >>> from forecomb.attribution import blend_shapley
    >>> blend_shapley([[11], [11], [8]], [10]).round(2)
    array([0.53, 0.53, 0.28])
    """
    check_choice("loss", loss, tuple(_LOSS_FUNCTIONS))
    errors, row_weights = _parse_errors(forecasts, y, weights)
    model_count, row_count = errors.shape
    if permutations is None and model_count > MAX_EXACT_MODELS:
        affordable_count = _DEFAULT_EVALUATION_BUDGET // errors.size
        permutations = min(max(affordable_count, _MIN_DEFAULT_PERMUTATIONS), _MAX_DEFAULT_PERMUTATIONS)
    check_count("permutations", permutations, MAX_PERMUTATIONS)
    check_count("seed", seed, MAX_SEED, low=0, required=True)
    chunk_values = np.zeros((math.ceil(row_count / _CHUNK_ROWS), model_count))

    def process_chunks(start: int, stop: int) -> None:
        for chunk in range(start, stop):
            rows = slice(chunk * _CHUNK_ROWS, (chunk + 1) * _CHUNK_ROWS)
            game = _build_game(errors[:, rows], row_weights[rows], loss)
            if permutations is None:
                chunk_values[chunk] = _compute_exact_values(game)
            else:
                rng = np.random.default_rng([seed, chunk])
                chunk_values[chunk] = _estimate_values(game, permutations, rng)

    run_in_chunks(process_chunks, len(chunk_values))
    return chunk_values.sum(axis=0)


def _parse_errors(forecasts: ArrayLike, y: ArrayLike, weights: ArrayLike | None) -> tuple[Floats, Floats]:
    """Return the errors (n_models, n_rows) of the usable rows, and their weights normalized to sum to 1."""
    predictions, actuals = to_float_array(forecasts, "forecasts"), to_float_array(y, "y")
    row_weights = np.ones(actuals.shape) if weights is None else to_float_array(weights, "weights")
    if predictions.ndim != 2 or not predictions.shape[1:] == actuals.shape == row_weights.shape:
        raise InputError(
            "forecasts must have shape (n_models, n_rows), and y and weights shape (n_rows,), "
            f"not {predictions.shape}, {actuals.shape} and {row_weights.shape}."
        )
    validate_contributor_count(len(predictions), MAX_MODELS, "blend_shapley")
    for name, values in (("forecasts", predictions), ("y", actuals)):
        if np.isinf(values).any():
            raise InputError(f"{name} must be finite, or NaN where missing, but has infinite values.")
    validate_non_negative(row_weights, "weights")
    errors = predictions - actuals
    is_usable = (row_weights > 0) & ~np.isnan(errors).all(axis=0)
    if not is_usable.any():
        raise InputError("No row has an actual, a forecast and a positive weight.")
    return errors.compress(is_usable, axis=1), row_weights[is_usable] / row_weights[is_usable].sum()


def _build_game(errors: Floats, row_weights: Floats, loss: str) -> _BlendGame:
    is_present = ~np.isnan(errors)
    filled_errors = np.where(is_present, errors, 0.0)
    mean_losses = _LOSS_FUNCTIONS[loss](filled_errors).sum(axis=0) / is_present.sum(axis=0)
    return _BlendGame(
        filled_errors, is_present.astype(np.float64), mean_losses, row_weights, loss == "squared"
    )


def _compute_exact_values(game: _BlendGame) -> Floats:
    coalitions, coefficients = _enumerate_coalitions(len(game.errors))
    return (_evaluate_coalitions(game, coalitions) * coefficients).sum(axis=1)


def _estimate_values(game: _BlendGame, permutation_count: int, rng: np.random.Generator) -> Floats:
    model_count = len(game.errors)
    permutations = _sample_permutations(model_count, permutation_count, rng)
    prefixes = _CoalitionSequence(permutations.ravel(), np.tile(np.arange(model_count), len(permutations)))
    prefix_values = _evaluate_coalitions(game, prefixes).reshape(permutations.shape)
    marginal_values = np.diff(prefix_values, axis=1, prepend=0)
    return np.bincount(permutations.ravel(), marginal_values.ravel()) / len(permutations)


@cache
def _enumerate_coalitions(model_count: int) -> tuple[_CoalitionSequence, Floats]:
    """List nonempty coalitions depth first, with their Shapley coefficients (n_models, n_coalitions)."""
    coalitions = sorted(
        tuple(model for model in range(model_count) if (bitmask >> model) & 1)
        for bitmask in range(1, 2**model_count)
    )
    coefficients = np.empty((model_count, len(coalitions)))
    for index, members in enumerate(coalitions):
        size = len(members)
        coefficients[:, index] = -1 / (model_count * math.comb(model_count - 1, min(size, model_count - 1)))
        coefficients[members, index] = 1 / (model_count * math.comb(model_count - 1, size - 1))
    added_models = np.array([members[-1] for members in coalitions])
    parent_sizes = np.array([len(members) - 1 for members in coalitions])
    return _CoalitionSequence(added_models, parent_sizes), coefficients


def _sample_permutations(model_count: int, permutation_count: int, rng: np.random.Generator) -> Ints:
    """Sample permutations with their cyclic shifts, so that each model takes each position equally often."""
    base_count = math.ceil(permutation_count / model_count)
    base_permutations = rng.permuted(np.tile(np.arange(model_count), (base_count, 1)), axis=1)
    shifted_positions = np.arange(model_count)[:permutation_count, None] + np.arange(model_count)
    return base_permutations[:, shifted_positions % model_count].reshape(-1, model_count)


@kernel(fastmath=FASTMATH_FLAGS)
def _evaluate_coalitions(game: _BlendGame, coalitions: _CoalitionSequence) -> Floats:
    """Compute v(S) for each coalition S, by updating the running sums of its parent."""
    errors, is_present, mean_model_losses, row_weights, is_squared = game
    added_models, parent_sizes = coalitions
    model_count, row_count = errors.shape
    error_sums, member_counts = np.zeros((model_count + 1, row_count)), np.zeros((model_count + 1, row_count))
    values = np.empty(len(added_models))
    for index in range(len(added_models)):
        model, size, value = added_models[index], parent_sizes[index], 0.0
        for row in range(row_count):
            error_sums[size + 1, row] = error_sums[size, row] + errors[model, row]
        for row in range(row_count):
            member_counts[size + 1, row] = member_counts[size, row] + is_present[model, row]
        for row in range(row_count):
            # An unconditional load of the weight is faster than one inside the conditional expression.
            member_count, weight = member_counts[size + 1, row], row_weights[row]
            error = abs(error_sums[size + 1, row]) / (member_count if member_count > 0 else 1.0)
            loss = error * error if is_squared else error
            value += (weight if member_count > 0 else 0.0) * (mean_model_losses[row] - loss)
        values[index] = value
    return values
