"""Scores that are computed over the rows of all series together, decomposed by resampling unit.

In each function, `rows` has the forecasters as its models, and `unit_index` (n_rows,) assigns rows to units.
"""

import math
from dataclasses import replace

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.data.panel import Panel
from forecomb.scoring.bootstrap import ScoreSample
from forecomb.scoring.metrics import CustomMetric, PooledMetric, normalize_series_importance

# A cost limit: the jackknife calls a custom metric once per forecaster and group of units.
_MAX_JACKKNIFE_GROUPS = 32


def sum_by_unit(
    metric: PooledMetric, rows: Panel, terms: Floats, unit_index: Ints, unit_count: int
) -> ScoreSample:
    """Sum `terms` (n_forecasters, n_rows) and the denominators of `metric` over the rows of each unit.

    A forecaster with NaN terms is scored on its other rows: its sums are rescaled to the shared denominator.
    """
    row_weights = normalize_series_importance(rows)[rows.owner] * np.count_nonzero(rows.lengths)
    denominators = row_weights * metric.denominator(rows.y)
    numerators = np.empty((len(terms), unit_count))
    for index, forecaster_terms in enumerate(terms):
        weighted_terms, factor = row_weights * forecaster_terms, 1.0
        if (is_missing := np.isnan(weighted_terms)).any():
            weighted_terms[is_missing] = 0
            factor = denominators.sum() / (denominators[~is_missing].sum() or np.nan)
        numerators[index] = factor * np.bincount(unit_index, weighted_terms, unit_count)
    return ScoreSample(
        numerators[None],
        np.bincount(unit_index, denominators, unit_count)[None],
        is_absolute=metric.is_absolute,
    )


def compute_jackknife_sample(
    metric: CustomMetric, rows: Panel, unit_index: Ints, sample: ScoreSample
) -> ScoreSample:
    """Return `sample`, whose units are those of `unit_index`, with jackknife pseudo-values as its terms.

    Consecutive units form G groups. The pseudo-value of group g is `score + (G - 1) * (mean(s) - s[g])`,
    where `s[g]` is the score without that group.
    """
    group_size = math.ceil(sample.unit_count / _MAX_JACKKNIFE_GROUPS)
    group_count = math.ceil(sample.unit_count / group_size)
    if group_count < 2:
        return sample
    group_index = unit_index // group_size
    masks = (group_index != group for group in range(group_count))
    partial_scores = np.transpose(
        [metric.compute_scores(rows.y[mask], rows.forecasts.compress(mask, axis=1)) for mask in masks]
    )
    deviations = (group_count - 1) * (partial_scores.mean(axis=1, keepdims=True) - partial_scores)
    return replace(
        sample,
        numerators=(sample.compute_scores()[:, None] + deviations)[None],
        denominators=np.ones((1, group_count)),
        unit_name=sample.unit_name if group_size == 1 else f"groups of {sample.unit_name}",
        overlap=sample.overlap and 1 + math.ceil((sample.overlap - 1) / group_size),
    )
