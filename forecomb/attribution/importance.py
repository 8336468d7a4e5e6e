"""Feature importance by the race: each feature's standalone score, tilted by the features' correlations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from forecomb.arrays import Floats
from forecomb.attribution.columns import EncodedColumns, encode_dataset
from forecomb.attribution.dependence import compute_explained_variance, compute_similarity
from forecomb.checks import check_choice, check_count, check_number
from forecomb.errors import InputError
from forecomb.race import tilt_with_outside
from forecomb.race._kernels.dense import DUPLICATE_TOLERANCE
from forecomb.race.inputs import MAX_CORRELATED_CONTRIBUTORS, MAX_SEED, to_float_array

BENCHMARKS = ("correlation", "mutual_information")
DEFAULT_CONTENDERS = 2_000
# The neighbor count of the mutual information estimator, which is scikit-learn's default.
_NEIGHBOR_COUNT = 3


@dataclass(frozen=True)
class FeatureCredit:
    """The result of `feature_credit`.

    Attributes
    ----------
    names : pandas.Index or None
        The column names if `X` is a data frame.
    benchmark : array of shape (n_features,)
        The standalone scores, normalized to sum to 1.
    shares : array of shape (n_features,)
        The features' shares, which sum to 1 − `outside`.
    outside : float
        The share of the outside option.
    """

    names: pd.Index | None
    benchmark: Floats
    shares: Floats
    outside: float

    def table(self) -> pd.DataFrame:
        """Return a data frame with the columns `feature`, `share` and `benchmark`, by descending share."""
        names = range(len(self.shares)) if self.names is None else list(self.names)
        table = pd.DataFrame({"feature": names, "share": self.shares, "benchmark": self.benchmark})
        return table.sort_values(["share", "benchmark"], ascending=False, ignore_index=True)


def race_importance(
    X: Any,
    y: Any,
    *,
    benchmark: Any = "correlation",
    temperature: float = 1.0,
    outside: float = 0.0,
    power: int = 2,
    contenders: int = DEFAULT_CONTENDERS,
    seed: int = 0,
) -> Floats | pd.Series:
    """Compute the feature importances `race.tilt(benchmark, corr ** power, temperature)`.

    `corr` is the correlation matrix of the features, and the power is elementwise. Near duplicates split one
    share. See Peter Cotton, "Winning Probabilities as Credit".

    Parameters
    ----------
    X : array or data frame of shape (n_rows, n_features)
        Numbers, dates or text. NaN is missing.
    y : array of shape (n_rows,)
        The target: numbers, or text for classes.
    benchmark : "correlation", "mutual_information" or array of shape (n_features,)
        Each feature's standalone score. Correlations are squared, and negative scores are clipped to 0.
    temperature : float
        Values below 1 concentrate the shares, and values above 1 flatten them.
    outside : float
        The benchmark share of an independent outside option, in [0, 1).
    power : int
        The exponent of the correlations. It must be even, so that a negated feature is a duplicate.
    contenders : int
        The maximum number of features in the race, chosen by benchmark score. The others get 0.
    seed : int
        The random seed of the mutual information estimator.

    Returns
    -------
    array of shape (n_features,), or pandas.Series if `X` is a data frame
        Shares that sum to 1, minus the share of the outside option.

    Examples
    --------
    >>> from forecomb.attribution import race_importance
    >>> X = [[1, 1, 0], [2, 2, 1], [3, 3, 0], [4, 4, 1]]  # the first two columns are duplicates
    >>> shares = race_importance(X, [1, 3, 2, 4])
    >>> print(shares[0] == shares[1] < shares[2])
    True
    """
    credit = feature_credit(
        X,
        y,
        benchmark=benchmark,
        temperature=temperature,
        outside=outside,
        power=power,
        contenders=contenders,
        seed=seed,
    )
    return credit.shares if credit.names is None else pd.Series(credit.shares, credit.names, name="share")


def feature_credit(
    X: Any,
    y: Any,
    *,
    benchmark: Any = "correlation",
    temperature: float = 1.0,
    outside: float = 0.0,
    power: int = 2,
    contenders: int = DEFAULT_CONTENDERS,
    seed: int = 0,
) -> FeatureCredit:
    """Compute `race_importance`, and also return the benchmark and the share of the outside option.

    Parameters
    ----------
    X, y, benchmark, temperature, outside, power, contenders, seed
        As for `race_importance`.

    Returns
    -------
    FeatureCredit
        The `shares` and the `benchmark`, each of shape (n_features,), and the `outside` share.

    Examples
    --------
    >>> from forecomb.attribution import feature_credit
    >>> X = [[1, 1, 0], [2, 2, 1], [3, 3, 0], [4, 4, 1]]  # the first two columns are duplicates
    >>> feature_credit(X, [1, 3, 2, 4]).benchmark.round(2)
    array([0.31, 0.31, 0.38])
    """
    check_number("temperature", temperature, 0, exclusive_low=True, exclusive_high=True, required=True)
    check_count("power", power, required=True)
    if power % 2:
        raise InputError(f"power must be even, so that a negated feature is a duplicate, not {power}.")
    check_count("contenders", contenders, MAX_CORRELATED_CONTRIBUTORS, required=True)
    check_count("seed", seed, MAX_SEED, low=0, required=True)
    features, target, names = encode_dataset(X, y)
    scores = _compute_benchmark(benchmark, features, target, names, seed).clip(0) * features.is_varying
    if not scores.any():
        raise InputError("No non-constant feature of X has a positive benchmark score.")
    # Dividing by the maximum first keeps the sum from overflowing.
    scores /= scores.max()
    scores /= scores.sum()
    # Racing in order of score makes the result independent of the column order.
    selected = np.argsort(-scores, kind="stable")[: min(contenders, np.count_nonzero(scores))]
    corr = compute_similarity(features.take(selected)) ** (power // 2)
    scores[selected] = _average_over_duplicates(scores[selected], corr)
    shares = np.zeros(len(scores))
    shares[selected], outside_share = tilt_with_outside(scores[selected], corr, temperature, outside=outside)
    return FeatureCredit(names, scores, shares, float(outside_share))


def _average_over_duplicates(scores: Floats, corr: Floats) -> Floats:
    """Give exact duplicates their mean score. Otherwise the highest would win their whole share."""
    clusters = (corr >= 1 - DUPLICATE_TOLERANCE).argmax(axis=1)
    return np.bincount(clusters, scores)[clusters] / np.bincount(clusters)[clusters]


def _compute_benchmark(
    benchmark: Any, features: EncodedColumns, target: EncodedColumns, names: pd.Index | None, seed: int
) -> Floats:
    if isinstance(benchmark, str):
        check_choice("benchmark", benchmark, BENCHMARKS)
        if benchmark == "correlation":
            return compute_explained_variance(features, target)
        return _estimate_mutual_information(features, target, seed)
    if names is not None and isinstance(benchmark, Mapping | pd.Series):
        if missing_names := [name for name in names if name not in benchmark]:
            raise InputError(f"benchmark has no score for the feature {missing_names[0]!r}.")
        benchmark = [benchmark[name] for name in names]
    scores, feature_count = to_float_array(benchmark, "benchmark"), len(features.values)
    if scores.shape != (feature_count,) or not np.isfinite(scores).all():
        raise InputError(f"benchmark must have one finite score for each of the {feature_count:,} features.")
    return scores


def _estimate_mutual_information(features: EncodedColumns, target: EncodedColumns, seed: int) -> Floats:
    """Apply scikit-learn's nearest-neighbor estimator to the rows where each feature is present."""
    from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

    distinct_values, class_codes = np.unique(target.values[0], return_inverse=True)
    # A numeric target with 2 distinct values is binary classification.
    if target.is_categorical[0] or len(distinct_values) == 2:
        estimate, y, class_count = mutual_info_classif, class_codes, len(distinct_values)
    else:
        estimate, y, class_count = mutual_info_regression, target.values[0], 0
    scores = np.zeros(len(features.values))
    for index in np.flatnonzero(features.is_varying):
        values = features.values[index]
        is_present = ~np.isnan(values)
        if is_present.sum() > class_count + _NEIGHBOR_COUNT:
            [scores[index]] = estimate(
                values[is_present, None],
                y[is_present],
                discrete_features=bool(features.is_categorical[index]),
                n_neighbors=_NEIGHBOR_COUNT,
                random_state=seed,
            )
    return scores
