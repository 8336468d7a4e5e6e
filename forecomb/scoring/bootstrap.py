"""The paired bootstrap of scores that are ratios of sums over sampling units: series or forecast origins."""

import math
from dataclasses import dataclass, replace

import numpy as np

from forecomb.arrays import Floats

# Statistical and numerical settings, which are not fitted to data.
# The confidence level of all intervals and tests.
CONFIDENCE_LEVEL = 0.95
DEFAULT_DRAW_COUNT = 1000
# With fewer independent units, resampling them is unreliable.
MIN_UNIT_COUNT = 5
# A block of dependent units is at least this many times as long as their dependence, `overlap` − 1.
_BLOCK_LENGTH_FACTOR = 3
# More units than this are summed in blocks before resampling, which keeps the variance and bounds the cost.
_MAX_BLOCK_COUNT = 25_000
# The maximum size of one batch's matrix of resampling weights.
_MAX_BATCH_VALUES = 1_000_000


@dataclass(frozen=True)
class ScoreSample:
    """Scores decomposed by unit. A score is the mean over components of Σ numerators / Σ denominators."""

    numerators: Floats
    """Shape (n_components, n_forecasts, n_units)."""
    denominators: Floats
    """Shape (n_components, n_units)."""
    unit_name: str = "series"
    """The plural name of the units."""
    overlap: int | None = None
    """For units in time order, how many consecutive ones share an actual. None for independent units."""
    is_absolute: bool = False
    """Whether a score is the absolute value of that mean, whose terms have either sign."""

    @property
    def unit_count(self) -> int:
        return self.numerators.shape[-1]

    @property
    def independent_count(self) -> int:
        """The number of independent units, or of blocks that are long enough to be nearly independent."""
        if self.overlap is None:
            return self.unit_count
        block_length = max(math.ceil(self.unit_count ** (1 / 3)), _BLOCK_LENGTH_FACTOR * (self.overlap - 1))
        # Shorter blocks are accepted where they are needed to reach MIN_UNIT_COUNT.
        short_block_count = self.unit_count // (2 * self.overlap - 1)
        return max(self.unit_count // block_length, min(short_block_count, MIN_UNIT_COUNT))

    @property
    def description(self) -> str:
        suffix = f" in {self.independent_count:,} blocks" if self.independent_count < self.unit_count else ""
        return f"{self.unit_count:,} {self.unit_name}{suffix}"

    @property
    def _block_count(self) -> int:
        return min(self.independent_count, _MAX_BLOCK_COUNT)

    def sum_blocks(self, values: Floats) -> Floats:
        """Sum `values` (..., n_units) over each block of consecutive units."""
        block_starts = np.arange(self._block_count) * self.unit_count // self._block_count
        return np.add.reduceat(values, block_starts, axis=-1)

    def compute_contributions(self) -> Floats:
        """Compute each unit's additive contribution to the scores, of shape (n_forecasts, n_units).

        The result is NaN if the denominators of a component sum to 0.
        """
        denominator_sums = self.denominators.sum(axis=-1)
        divisors = np.where(denominator_sums > 0, denominator_sums, np.nan)
        contributions = (self.numerators / divisors[:, None, None]).mean(axis=0)
        if self.is_absolute:
            contributions[contributions.sum(axis=-1) < 0] *= -1
        return contributions

    def compute_scores(self) -> Floats:
        """Compute the scores, of shape (n_forecasts,)."""
        if not self.unit_count:
            return np.full(self.numerators.shape[1], np.nan)
        return self.compute_contributions().sum(axis=-1)

    def draw_replicates(self, *, draw_count: int = DEFAULT_DRAW_COUNT, seed: int = 0) -> Floats:
        """Draw bootstrap scores of shape (n_forecasts, draw_count), on the same resamples for all forecasts.

        The bootstrap distribution of few units is too narrow, so it is widened to match Student's t.
        """
        from scipy.special import ndtri, stdtrit

        rng, block_count = np.random.default_rng(seed), self._block_count
        # The denominators are resampled as one more forecast, at index −1.
        values = np.concatenate([self.numerators, self.denominators[:, None]], axis=1)
        if block_count < self.unit_count:
            if self.overlap is None:
                values = values[..., rng.permutation(self.unit_count)]
            values = self.sum_blocks(values)
        sums = np.empty((*values.shape[:2], draw_count))
        batch_size = max(_MAX_BATCH_VALUES // block_count, 1)
        for start in range(0, draw_count, batch_size):
            weights = _draw_resampling_weights(rng, min(batch_size, draw_count - start), block_count)
            sums[..., start : start + batch_size] = values @ weights.T
        # A resample whose denominator is not positive is replaced by the original sample.
        sums = np.where(sums[:, -1:] > 0, sums, values.sum(axis=-1, keepdims=True))
        replicates = (sums[:, :-1] / sums[:, -1:]).mean(axis=0)
        upper_level = (1 + CONFIDENCE_LEVEL) / 2
        bessel_correction = math.sqrt(block_count / (block_count - 1))
        inflation = bessel_correction * stdtrit(block_count - 1, upper_level) / ndtri(upper_level)
        scores = replace(self, is_absolute=False).compute_scores()[:, None]
        replicates = scores + inflation * (replicates - scores)
        return np.abs(replicates) if self.is_absolute else replicates


def compute_percentile_interval(replicates: Floats) -> Floats:
    """Compute the lower and upper bounds (2, ...) of `replicates` (..., n_draws) at CONFIDENCE_LEVEL."""
    return np.quantile(replicates, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2], axis=-1)


def _draw_resampling_weights(rng: np.random.Generator, draw_count: int, unit_count: int) -> Floats:
    """Draw the multiplicity of each unit in each resample, of shape (draw_count, unit_count)."""
    if unit_count < MIN_UNIT_COUNT:
        # There are too few distinct resamples, so use normal weights with the same variance.
        noise = rng.normal(size=(draw_count, unit_count))
        return 1 + noise - noise.mean(axis=1, keepdims=True)
    resamples = rng.integers(unit_count, size=(draw_count, unit_count))
    resamples += unit_count * np.arange(draw_count)[:, None]
    return (
        np.bincount(resamples.ravel(), minlength=resamples.size).reshape(resamples.shape).astype(np.float64)
    )
