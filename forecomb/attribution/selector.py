"""Feature selection by race credit, for scikit-learn pipelines."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from forecomb.arrays import Bools
from forecomb.attribution.columns import MAX_FEATURES
from forecomb.attribution.importance import DEFAULT_CONTENDERS, feature_credit
from forecomb.checks import check_count, check_number


class RaceSelector(SelectorMixin, BaseEstimator):
    """Select the features with the largest `race_importance`: by default, those with at least the mean share.

    Parameters
    ----------
    threshold : float, optional
        The minimum share of a selected feature.
    max_features : int, optional
        The maximum number of selected features.
    benchmark, temperature, outside, power, contenders, random_state
        As for `race_importance`, where `random_state` is `seed`.

    Attributes
    ----------
    feature_importances_ : array of shape (n_features,)
        The features' shares.
    benchmark_ : array of shape (n_features,)
        The standalone scores, normalized to sum to 1.
    outside_ : float
        The share of the outside option.

    Examples
    --------
    >>> from forecomb.attribution import RaceSelector
    >>> X = [[1, 1, 0], [2, 2, 1], [3, 3, 0], [4, 4, 1]]  # the first two columns are duplicates
    >>> RaceSelector(max_features=1).fit(X, [1, 3, 2, 4]).get_support()
    array([False, False,  True])
    """

    def __init__(
        self,
        *,
        threshold: float | None = None,
        max_features: int | None = None,
        benchmark: Any = "correlation",
        temperature: float = 1.0,
        outside: float = 0.0,
        power: int = 2,
        contenders: int = DEFAULT_CONTENDERS,
        random_state: int = 0,
    ) -> None:
        self.threshold = threshold
        self.max_features = max_features
        self.benchmark = benchmark
        self.temperature = temperature
        self.outside = outside
        self.power = power
        self.contenders = contenders
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        options = self.get_params(deep=False)
        check_number("threshold", options.pop("threshold"), 0, 1)
        check_count("max_features", options.pop("max_features"), MAX_FEATURES)
        if hasattr(X, "columns"):
            # A data frame is not converted to an array, so that its text columns stay categorical.
            validate_data(self, X, y, skip_check_array=True)
        else:
            X, y = validate_data(self, X, y, ensure_all_finite="allow-nan", ensure_min_samples=2)
        credit = feature_credit(X, y, seed=options.pop("random_state"), **options)
        self.feature_importances_ = credit.shares
        self.benchmark_, self.outside_ = credit.benchmark, credit.outside
        return self

    def _get_support_mask(self) -> Bools:
        check_is_fitted(self)
        shares = self.feature_importances_
        min_share = self.threshold or 0.0
        if self.threshold is None and self.max_features is None:
            # The mean of equal shares can round to just above them.
            min_share = min(shares.mean(), shares.max())
        is_top_ranked = np.zeros(len(shares), bool)
        ranking = np.lexsort((-self.benchmark_, -shares))
        is_top_ranked[ranking[: self.max_features]] = True
        return is_top_ranked & (shares >= min_share)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
