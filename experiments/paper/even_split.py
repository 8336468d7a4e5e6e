"""Claim: near duplicates get equal credit under the calibrated race, and not under raw scores."""

import numpy as np
from lightgbm import LGBMRegressor
from sklearn.datasets import load_breast_cancer
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LassoCV, LinearRegression
from sklearn.preprocessing import scale
from study import COPY_COUNT, compute_unevenness, make_collinear_design, normalize_scores, print_table

from forecomb import race
from forecomb.arrays import Floats
from forecomb.attribution import feature_credit

SEED_COUNT = 10
# Radius, perimeter and area all measure size. The data set gives their mean, error and worst value.
SIZE_TRIPLES = [[0, 2, 3], [10, 12, 13], [20, 22, 23]]


def compute_importances(X: Floats, y: Floats) -> dict[str, Floats]:
    X = scale(X)
    credit = feature_credit(X, y)
    coefficients, lasso = LinearRegression().fit(X, y).coef_, LassoCV(cv=3, max_iter=20_000).fit(X, y).coef_
    trees = LGBMRegressor(n_estimators=60, num_leaves=8, n_jobs=1, verbose=-1).fit(X, y)
    scores = {
        "Calibrated race": credit.shares,
        "Squared correlation (its benchmark)": credit.benchmark,
        "Raw race of linear contributions": race.win_frequency(np.abs(X * coefficients)),
        "Least-squares coefficients": np.abs(coefficients),
        "Lasso coefficients": np.abs(lasso),
        "Permutation importance, LightGBM": permutation_importance(
            trees, X, y, n_repeats=3, random_state=0
        ).importances_mean,
        "TreeSHAP, LightGBM": np.abs(trees.predict(X, pred_contrib=True)[:, :-1]).mean(axis=0),
    }
    return {method: normalize_scores(score) for method, score in scores.items()}


def report_synthetic_data() -> None:
    results = [compute_importances(*make_collinear_design(seed)) for seed in range(SEED_COUNT)]
    rows = []
    for method in results[0]:
        copies = np.array([result[method][:COPY_COUNT] for result in results])
        unevenness = np.mean([compute_unevenness(shares) for shares in copies])
        rows.append(
            [
                method,
                unevenness,
                copies.min(axis=1).mean(),
                copies.max(axis=1).mean(),
                1 - copies.sum(axis=1).mean(),
            ]
        )
    header = ["Method", "Unevenness", "Smallest copy", "Largest copy", "Leak to noise"]
    print_table(f"Six noisy copies, mean of {SEED_COUNT} data sets", header, rows)


def report_real_data() -> None:
    rows = []
    for method, shares in compute_importances(*load_breast_cancer(return_X_y=True)).items():
        rows.append(
            [method, *(" / ".join(f"{share:.3f}" for share in shares[triple]) for triple in SIZE_TRIPLES)]
        )
    print_table("Breast cancer: radius / perimeter / area", ["Method", "Mean", "Error", "Worst"], rows)


if __name__ == "__main__":
    report_synthetic_data()
    report_real_data()
