"""All significance tests of one leaderboard."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from forecomb.arrays import Floats, Ints
from forecomb.scoring.bootstrap import (
    CONFIDENCE_LEVEL,
    MIN_UNIT_COUNT,
    ScoreSample,
    compute_percentile_interval,
)
from forecomb.scoring.significance import (
    SCORE_RTOL,
    confidence_set,
    critical_distance,
    diebold_mariano,
    mean_ranks,
)

_TEST_COLUMNS = ["gap", "gap_low", "gap_high", "dm_p", "mean_rank", "critical_distance", "mcs_p", "in_mcs"]
# P-values are rounded before comparison, because 1 − CONFIDENCE_LEVEL is not exact in floating point.
_P_VALUE_DECIMALS = 9

# Winsorization for the model confidence set.
# It applies to a forecast whose score exceeds this multiple of the best score.
_WINSORIZATION_SCORE_RATIO = 2
# A unit's loss is capped at this multiple of the best forecast's loss in that unit plus its mean loss.
_WINSORIZATION_LOSS_RATIO = 5.0


@dataclass(frozen=True)
class SignificanceResults:
    """The confidence intervals and the test results of the forecasts of one leaderboard."""

    table: pd.DataFrame
    """By forecast: `low, high, gap, gap_low, gap_high, dm_p, mean_rank, critical_distance, mcs_p, in_mcs`."""
    replicates: Floats
    """Shape (n_samples, n_forecasts, n_draws)."""
    basis: str
    """The resampled units, such as "300 series"."""

    def is_significant_difference(self, first: str, second: str) -> bool:
        """Return whether the paired interval for the score difference of `first` and `second` excludes 0."""
        first_index, second_index = self.table.index.get_indexer([first, second])
        first_replicates = self.replicates[:, first_index]
        low, high = _compute_widest_interval(first_replicates - self.replicates[:, second_index])
        return bool(max(low, -high) > SCORE_RTOL * np.abs(first_replicates).mean())


def assess_significance(
    names: list[str],
    samples: list[ScoreSample],
    *,
    among: Iterable[str] | None = None,
    against: str | None = None,
) -> SignificanceResults | None:
    """Test the forecasts in `among` that have a finite score. Return None if there are too few units.

    `samples` decompose the same scores by different units, such as origins and series. A difference must be
    significant in each, so every interval is the widest and every p-value the largest over `samples`. Ranks
    use the first sample. Gaps are relative to `against`, or by default to the best forecast.
    """
    unit_counts = [sample.independent_count for sample in samples]
    is_tested = np.isfinite(samples[0].compute_scores()) & pd.Index(names).isin(
        names if among is None else among
    )
    if max(unit_counts) < MIN_UNIT_COUNT or min(unit_counts) < 2 or not is_tested.any():
        return None
    samples = [replace(sample, numerators=sample.numerators[:, is_tested]) for sample in samples]
    scores = samples[0].compute_scores()
    table = pd.DataFrame(index=pd.Index(names)[is_tested])
    reference = list(table.index).index(against) if against in table.index else int(scores.argmin())
    sample_replicates, mcs_p_values = zip(*map(_run_bootstrap, samples), strict=True)
    replicates = np.array(sample_replicates)

    table[["low", "high"]] = np.maximum(_compute_widest_interval(replicates), 0).T
    gap_intervals = _compute_widest_interval(replicates - replicates[:, [reference]])
    gaps = np.vstack([scores - scores[reference], gap_intervals])
    table[["gap", "gap_low", "gap_high"]] = np.where(np.abs(gaps) > SCORE_RTOL * scores, gaps, 0).T
    table["dm_p"] = np.max([_compute_dm_p_values(sample, reference) for sample in samples], axis=0)
    table["mean_rank"] = mean_ranks(samples[0].compute_contributions())
    table["critical_distance"] = critical_distance(len(scores), unit_counts[0])
    table["mcs_p"] = np.max(mcs_p_values, axis=0)
    table["in_mcs"] = table["mcs_p"].round(_P_VALUE_DECIMALS) >= round(
        1 - CONFIDENCE_LEVEL, _P_VALUE_DECIMALS
    )
    return SignificanceResults(table, replicates, " and ".join(sample.description for sample in samples))


def join_significance_results(
    leaderboard: pd.DataFrame, metric: str, results: SignificanceResults | None
) -> pd.DataFrame:
    """Join the columns of `results` to `leaderboard`. They are empty if `results` is None."""
    if results is None:
        table = pd.DataFrame(columns=["low", "high", *_TEST_COLUMNS], dtype=float)
    else:
        table = results.table
    table = table.rename(columns={"low": f"{metric}_low", "high": f"{metric}_high"})
    return leaderboard.join(table.astype({"in_mcs": "boolean"}), on="method")


def _compute_widest_interval(replicates: Floats) -> Floats:
    """Compute the bounds (2, ...) that contain every interval of `replicates` (n_samples, ..., n_draws)."""
    low, high = compute_percentile_interval(replicates)
    return np.array([low.min(axis=0), high.max(axis=0)])


def _compute_dm_p_values(sample: ScoreSample, reference: int) -> list[float]:
    """Compute each forecast's Diebold-Mariano p-value against the forecast at index `reference`."""
    losses, horizon = sample.compute_contributions(), sample.overlap or 1
    if sample.independent_count < MIN_UNIT_COUNT:
        # There are too few blocks to estimate autocovariances, but the block means are nearly independent.
        losses = sample.sum_blocks(losses) / sample.sum_blocks(np.ones(sample.unit_count))
        horizon = 1
    return [diebold_mariano(row, losses[reference], horizon=horizon).p_value for row in losses]


def _run_bootstrap(sample: ScoreSample) -> tuple[Floats, Floats]:
    """Return the replicates (n_forecasts, n_draws) and the p-values of the model confidence set."""
    extended, tested_indices = _append_winsorized_forecasts(sample)
    replicates = extended.draw_replicates()
    p_values = confidence_set(
        extended.compute_scores()[tested_indices], replicates[tested_indices], units=sample.independent_count
    )
    return replicates[: len(tested_indices)], p_values


def _append_winsorized_forecasts(sample: ScoreSample) -> tuple[ScoreSample, Ints]:
    """Return `sample` with winsorized forecasts appended, and the index to test for each original forecast.

    A forecast with extreme losses in a few units has such a large variance that no t-statistic rejects it.
    Capping those losses reduces the variance and can only improve its score, so the test stays conservative.
    """
    scores = sample.compute_scores()
    best_losses = sample.numerators[:, [scores.argmin()]]
    loss_caps = _WINSORIZATION_LOSS_RATIO * (best_losses + best_losses.mean(axis=-1, keepdims=True))
    outlier_indices = np.flatnonzero(scores > _WINSORIZATION_SCORE_RATIO * scores.min())
    winsorized = np.minimum(sample.numerators[:, outlier_indices], loss_caps)
    is_still_worse = replace(sample, numerators=winsorized).compute_scores() > scores.min()
    tested_indices = np.arange(len(scores))
    tested_indices[outlier_indices[is_still_worse]] = len(scores) + np.flatnonzero(is_still_worse)
    return replace(sample, numerators=np.concatenate([sample.numerators, winsorized], axis=1)), tested_indices
