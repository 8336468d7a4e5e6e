"""Conversion and validation of the arguments of the race's public functions."""

import numpy as np
from numpy.typing import ArrayLike

from forecomb.arrays import Bools, Floats
from forecomb.checks import check_count
from forecomb.errors import InputError

# Limits on the number of contributors, which bound time and memory.
MAX_CONTRIBUTORS = 1_000_000
MAX_FACTOR_CONTRIBUTORS = 100_000
MAX_CORRELATED_CONTRIBUTORS = 4_000
MAX_JACOBIAN_CONTRIBUTORS = 1_000

MIN_DRAWS = 64
MAX_DRAWS = 2**24
# The limit on draws × dimensions.
MAX_DRAWN_VALUES = 2**27
MAX_SEED = 2**32 - 1


def to_float_array(values: ArrayLike, name: str) -> Floats:
    """Convert `values` to a writable, C-contiguous float64 array, which the kernels require."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"its dtype is {array.dtype}")
        array = np.asarray(array, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}.") from error
    return array if array.flags.writeable else array.copy()


def validate_contributor_count(count: int, max_count: int, operation: str, hint: str = "") -> None:
    if count > max_count:
        raise InputError(
            f"{operation} accepts at most {max_count:,} contributors, not {count:,}. {hint}".strip()
        )


def validate_non_negative(values: Floats, name: str) -> None:
    is_valid = (values >= 0) & (values < np.inf)
    if not is_valid.all():
        raise InputError(f"{name} must be finite and non-negative, but contains {values[~is_valid][0]:g}.")


def format_race_suffix(is_invalid: Bools) -> str:
    """Return " (race i)" for the first i where `is_invalid` (n_races,), or "" if there is only one race."""
    return f" (race {np.argmax(is_invalid)})" if np.size(is_invalid) > 1 else ""


def _parse_batch(values: ArrayLike, name: str) -> tuple[Floats, tuple[int, ...]]:
    array = to_float_array(values, name)
    if array.ndim not in (1, 2) or not array.shape[-1]:
        raise InputError(
            f"{name} must have shape (n_contributors,) or (n_races, n_contributors), not {array.shape}."
        )
    validate_contributor_count(array.shape[-1], MAX_CONTRIBUTORS, "A race")
    return array.reshape(-1, array.shape[-1]), array.shape


def parse_abilities(abilities: ArrayLike) -> tuple[Floats, tuple[int, ...]]:
    """Return validated `abilities` as (n_races, n_contributors), and their original shape."""
    batch, shape = _parse_batch(abilities, "abilities")
    if not np.isfinite(batch).all() and (is_invalid := ~np.isfinite(batch.max(axis=1))).any():
        suffix = format_race_suffix(is_invalid)
        raise InputError(f"abilities must be finite, or -inf for some but not all contributors{suffix}.")
    return batch, shape


def parse_weights(weights: ArrayLike, name: str) -> tuple[Floats, tuple[int, ...]]:
    """Return validated `weights` as (n_races, n_contributors), and their original shape."""
    batch, shape = _parse_batch(weights, name)
    min_weight = batch.min(initial=1.0)
    if not (min_weight >= 0 and batch.max(initial=1.0) < np.inf):
        is_invalid = ~((batch >= 0) & (batch < np.inf)).all(axis=1)
        raise InputError(f"{name} must be finite and non-negative{format_race_suffix(is_invalid)}.")
    if min_weight == 0 and (is_all_zero := ~batch.any(axis=1)).any():
        raise InputError(f"{name} must not be all zero{format_race_suffix(is_all_zero)}.")
    return batch, shape


def to_matrix_batch(array: Floats, name: str, race_count: int, shape: tuple[int, int]) -> Floats:
    """Return `array`, one matrix of `shape` or one per race, with a leading axis of 1 or `race_count`."""
    if array.shape not in (shape, (1, *shape), (race_count, *shape)):
        alternative = f" or {(race_count, *shape)}" if race_count != 1 else ""
        raise InputError(f"{name} must have shape {shape}{alternative}, not {array.shape}.")
    return array if array.ndim == 3 else array[None]


def parse_draw_count(draws: int | None) -> int | None:
    """Validate `draws` and round it up to a power of 2."""
    check_count("draws", draws, MAX_DRAWS, low=MIN_DRAWS)
    return None if draws is None else 1 << (int(draws) - 1).bit_length()


def validate_draw_memory(draw_count: int | None, dimension_count: int) -> None:
    if draw_count and draw_count * dimension_count > MAX_DRAWN_VALUES:
        raise InputError(
            f"draws={draw_count:,} in {dimension_count:,} dimensions exceeds the limit of "
            f"{MAX_DRAWN_VALUES:,} values. Use fewer draws."
        )
