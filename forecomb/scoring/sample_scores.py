"""Proper scores of sample forecasts (Gneiting and Raftery, 2007), as scores of the empirical distribution."""

from dataclasses import dataclass

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.data.samples import Paths
from forecomb.jit import FASTMATH_FLAGS, inner_kernel, kernel

# A cost limit. The energy score pairs each path with at most this many later ones, in cyclic order, so it is
# exact for up to twice as many samples.
_MAX_LAG_COUNT = 500


@dataclass(frozen=True)
class SampleLoss:
    """The base class of losses of samples."""

    def compute_values(self, y: Floats, samples: Floats, paths: Paths) -> Floats:
        """Compute the losses (n_rows,) of `samples` (n_rows, n_samples), in which NaN is no sample."""
        raise NotImplementedError


class Crps(SampleLoss):
    """The continuous ranked probability score, E|X − y| − E|X − X′| / 2. It is NaN without samples."""

    def compute_values(self, y: Floats, samples: Floats, paths: Paths) -> Floats:
        scores = np.empty(len(y))
        _fill_crps(np.sort(samples - y[:, None], axis=1), scores)
        return scores


class EnergyScore(SampleLoss):
    """E‖X − y‖ − E‖X − X′‖ / 2 over the steps of a path, repeated in each of its rows.

    Only the samples that have every step count. The score is NaN if there are none.
    """

    def compute_values(self, y: Floats, samples: Floats, paths: Paths) -> Floats:
        errors = (samples - y[:, None])[paths.rows]
        is_complete = np.logical_and.reduceat(np.isfinite(errors), paths.offsets[:-1])
        path_scores, scores = np.empty(len(is_complete)), np.empty(len(y))
        _fill_energy_scores(errors, is_complete, paths.offsets, path_scores)
        scores[paths.rows] = np.repeat(path_scores, np.diff(paths.offsets))
        return scores


@kernel
def _fill_crps(sorted_errors: Floats, scores: Floats) -> None:
    """The CRPS is twice the mean pinball loss of the n order statistics at the levels (i + 0.5) / n."""
    for row in range(len(scores)):
        errors, count, loss_sum = sorted_errors[row], 0, 0.0
        while count < len(errors) and not np.isnan(errors[count]):
            count += 1
        for rank in range(count):
            loss_sum += errors[rank] * ((errors[rank] > 0) - (rank + 0.5) / count)
        scores[row] = 2 * loss_sum / count if count else np.nan


@kernel
def _fill_energy_scores(errors: Floats, is_complete: Bools, offsets: Ints, scores: Floats) -> None:
    for path in range(len(scores)):
        columns = np.flatnonzero(is_complete[path])
        # Two copies side by side make each cyclic shift a contiguous slice.
        doubled = np.empty((offsets[path + 1] - offsets[path], 2 * len(columns)))
        for step in range(len(doubled)):
            for index in range(len(columns)):
                error = errors[offsets[path] + step, columns[index]]
                doubled[step, index] = doubled[step, index + len(columns)] = error
        scores[path] = _compute_energy_score(doubled) if len(columns) else np.nan


@inner_kernel(fastmath=FASTMATH_FLAGS)
def _compute_energy_score(doubled_errors: Floats) -> float:
    count = doubled_errors.shape[1] // 2
    squares, error_sum, distance_sum = np.zeros(count), 0.0, 0.0
    for step in range(len(doubled_errors)):
        for index in range(count):
            squares[index] += doubled_errors[step, index] ** 2
    for index in range(count):
        error_sum += np.sqrt(squares[index])
    lag_count = min(count // 2, _MAX_LAG_COUNT)
    stride = count // 2 / max(lag_count, 1)
    for lag_index in range(lag_count):
        lag, lag_sum = int((lag_index + 0.5) * stride) + 1, 0.0
        squares[:] = 0.0
        for step in range(len(doubled_errors)):
            errors, shifted = doubled_errors[step], doubled_errors[step, lag:]
            for index in range(count):
                squares[index] += (errors[index] - shifted[index]) ** 2
        for index in range(count):
            lag_sum += np.sqrt(squares[index])
        # A shift by half of the samples visits each pair twice.
        distance_sum += lag_sum / 2 if 2 * lag == count else lag_sum
    return error_sum / count - stride * distance_sum / count**2
