"""Draw whole paths from the weighted mixture of the models' samples."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats, Ints, compute_segment_maxima
from forecomb.checks import check_count
from forecomb.data.samples import Paths, check_sample_cell_count
from forecomb.distributions.model_samples import DRAWS_PER_QUANTILE_FORECAST, ModelSamples
from forecomb.jit import inner_kernel, kernel

_MAX_SAMPLE_COUNT = 1_000_000
_MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Sampling:
    """The arguments `n_samples` and `seed` of the public functions."""

    count: int | None = None
    """The number of paths per series and cutoff. None is the largest number that a model gives there."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("n_samples", self.count, _MAX_SAMPLE_COUNT)
        check_count("seed", self.seed, _MAX_SEED, low=0, required=True)


class _RandomOrder(NamedTuple):
    """The random numbers of a resampling. All paths share them, so that none depends on another."""

    samples: Ints
    """The order in which each model's samples are drawn."""
    slots: Ints
    """The order in which the output's samples are assigned to the models."""
    offset: float
    """The offset of the systematic rounding of weights to counts."""


def resample_paths(samples: ModelSamples, weights: Floats, paths: Paths, sampling: Sampling) -> Floats:
    """Return samples (n_rows, n_samples) of the mixture with `weights` (n_rows, n_models), padded with NaN.

    A model gets `n_samples * weight` of them, rounded up or down, and repeats none before it has used all.
    Each column follows one sample of one model along a path. Where a model ends or loses weight, its columns
    continue with the newly drawn samples of the same rank.
    """
    own_counts = (samples.counts * samples.has_own_samples).max(axis=1, initial=0)
    path_counts = compute_segment_maxima(own_counts[paths.rows], paths.offsets, 0)
    path_counts[path_counts == 0] = DRAWS_PER_QUANTILE_FORECAST
    if sampling.count is not None:
        path_counts[:] = sampling.count
    width = int(path_counts.max(initial=1))
    check_sample_cell_count(width, 1, len(weights))
    # With a generator for each order, the relative order of the first indices is the same at any width.
    sample_rng, slot_rng, offset_rng = np.random.default_rng(sampling.seed).spawn(3)
    order = _RandomOrder(
        np.argsort(sample_rng.random(samples.values.shape[2])),
        np.argsort(slot_rng.random(width)),
        offset_rng.uniform(1e-6, 1 - 1e-6),
    )
    output = np.full((len(weights), width), np.nan)
    _fill_paths(samples.values, np.ascontiguousarray(weights), paths, path_counts, order, output)
    return output


@kernel
def _fill_paths(
    values: Floats, weights: Floats, paths: Paths, path_counts: Ints, order: _RandomOrder, output: Floats
) -> None:
    """A source is an index into the flattened (n_models, n_samples), and a slot is a column of `output`."""
    flat_values = values.reshape(len(values), -1)
    multiplicities = np.zeros(flat_values.shape[1], np.int64)
    for path in range(len(path_counts)):
        count, previous_row = path_counts[path], -1
        slots = order.slots[order.slots < count]
        sources, drawn = np.empty(count, np.int64), np.empty(count, np.int64)
        for row in paths.rows[paths.offsets[path] : paths.offsets[path + 1]]:
            if _draw_sources(values[row], weights[row], order, drawn) < count:
                continue
            if previous_row < 0:
                for index in range(count):
                    sources[index] = drawn[index]
            else:
                _continue_sources(sources, drawn, flat_values[previous_row], flat_values[row], multiplicities)
            for index in range(count):
                output[row, slots[index]] = flat_values[row, sources[index]]
            previous_row = row


@inner_kernel
def _draw_sources(values: Floats, weights: Floats, order: _RandomOrder, drawn: Ints) -> int:
    """Fill `drawn` with the sources of one row, and return their number, which is 0 if it has no weight."""
    cumulative_weight, count = 0.0, 0
    for model in range(len(weights)):
        cumulative_weight += weights[model]
        start, stop = count, min(int(cumulative_weight * len(drawn) + order.offset), len(drawn))
        for sample in order.samples:
            if count == stop:
                break
            if not np.isnan(values[model, sample]):
                drawn[count] = model * values.shape[1] + sample
                count += 1
        distinct_count = count - start
        while distinct_count and count < stop:
            drawn[count] = drawn[count - distinct_count]
            count += 1
    return count


@inner_kernel
def _continue_sources(
    sources: Ints, drawn: Ints, previous_values: Floats, values: Floats, multiplicities: Ints
) -> None:
    """Keep the `sources` that are among `drawn`, and replace the others with the rest of `drawn` by rank.

    `multiplicities` is scratch space, which is 0 before and after the call.
    """
    for source in drawn:
        multiplicities[source] += 1
    ended, ended_count = np.empty(len(sources), np.int64), 0
    for index in range(len(sources)):
        if multiplicities[sources[index]]:
            multiplicities[sources[index]] -= 1
        else:
            ended[ended_count] = index
            ended_count += 1
    if not ended_count:
        return
    started, keys, started_count = np.empty(ended_count, np.int64), np.empty((2, ended_count)), 0
    for source in drawn:
        if multiplicities[source]:
            multiplicities[source] -= 1
            started[started_count] = source
            keys[0, started_count] = previous_values[sources[ended[started_count]]]
            previous_value = previous_values[source]
            keys[1, started_count] = values[source] if np.isnan(previous_value) else previous_value
            started_count += 1
    ended_order, started_order = np.argsort(keys[0]), np.argsort(keys[1])
    for rank in range(ended_count):
        sources[ended[ended_order[rank]]] = started[started_order[rank]]
