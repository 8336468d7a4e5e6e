import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from forecomb import InputError, race
from forecomb.attribution import RaceSelector, feature_credit, race_importance
from forecomb.attribution.columns import encode_dataset
from forecomb.attribution.dependence import compute_explained_variance, compute_similarity


@pytest.fixture
def dataset():
    """Three noisy measurements of one signal, a second signal of equal strength, and two columns of noise."""
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 3000))
    X = np.c_[first[:, None] + 0.1 * rng.normal(size=(3000, 3)), second, rng.normal(size=(3000, 2))]
    return X, first + second + 0.5 * rng.normal(size=3000)


def test_shares_are_the_tilt_of_squared_correlations(dataset):
    X, y = dataset
    corr = np.corrcoef(X.T, y)
    for power in (2, 4):
        expected = race.tilt(corr[-1, :-1] ** 2, corr[:-1, :-1] ** power, 0.5, draws=2**18)
        np.testing.assert_allclose(race_importance(X, y, power=power, temperature=0.5), expected, atol=5e-3)


def test_near_duplicates_get_equal_shares_below_an_independent_signal(dataset):
    credit = feature_credit(*dataset)
    assert np.ptp(credit.shares[:3]) < 0.03
    assert credit.shares[3] > 0.4 > 0.3 > credit.benchmark[3]
    assert credit.shares.sum() == pytest.approx(1)


@pytest.mark.parametrize("benchmark", ["correlation", "mutual_information", [1, 3, 2, 0]])
def test_negated_and_rescaled_feature_is_a_duplicate(dataset, benchmark):
    X, y = dataset
    shares = race_importance(np.c_[X[:, 0], 5 - 1e6 * X[:, 0], X[:, 3:5]], y, benchmark=benchmark)
    assert shares[0] == shares[1] < 0.35


def test_shares_are_invariant_to_column_order_and_scale(dataset):
    X, y = dataset
    order = [4, 2, 0, 5, 3, 1]
    scaled = X[:, order] * [1e-200, 1e200, 1, -3, 1e307, 1]
    np.testing.assert_allclose(race_importance(scaled, y), race_importance(X, y)[order], atol=3e-4)


def test_constant_and_empty_columns_get_zero_and_do_not_affect_others(dataset):
    X, y = dataset
    padded_features = np.c_[np.full(3000, 0.1), np.full(3000, np.nan), np.where(y > 0, np.nan, 0.1), X]
    np.testing.assert_allclose(
        race_importance(padded_features, y), [0, 0, 0, *race_importance(X, y)], atol=3e-4
    )
    assert race_importance(padded_features, y, benchmark=np.ones(9))[:3].tolist() == [0, 0, 0]


def test_correlations_use_pairwise_complete_rows(dataset):
    X, y = dataset
    rng = np.random.default_rng(1)
    X[rng.random(X.shape) < 0.2], y[:100] = np.nan, np.nan
    expected = pd.DataFrame(np.c_[X, y][100:]).corr().to_numpy() ** 2
    features, target, _ = encode_dataset(X, y)
    np.testing.assert_allclose(compute_similarity(features), expected[:-1, :-1], atol=1e-12)
    np.testing.assert_allclose(compute_explained_variance(features, target), expected[-1, :-1], atol=1e-12)
    assert race_importance(X, y)[:4].sum() > 0.99


def test_correlation_from_two_rows_is_shrunk(dataset):
    X, y = dataset
    X[2:, 5] = np.nan
    assert race_importance(X, y)[5] < 0.1


def test_categorical_association_matches_correlation_ratio_and_tschuprows_t():
    rng = np.random.default_rng(2)
    y = rng.normal(size=500)
    frame = pd.DataFrame(
        {
            name: np.digitize(y + rng.normal(size=500), bin_edges)
            for name, bin_edges in [("a", [0, 1]), ("b", [-1, 0, 2])]
        }
    )
    features, target, _ = encode_dataset(frame.astype(str), y)
    r_squared = frame.assign(y=y).groupby("b").y.transform("mean").var() / y.var(ddof=1)
    assert compute_explained_variance(features, target)[1] == pytest.approx(1 - (1 - r_squared) * 498 / 496)
    tschuprow = stats.contingency.association(pd.crosstab(frame.a, frame.b), method="tschuprow")
    assert compute_similarity(features)[0, 1] == pytest.approx(tschuprow**2)


@pytest.mark.parametrize("benchmark", ["correlation", "mutual_information"])
def test_frames_keep_column_names_and_accept_text_dates_and_missing_values(benchmark):
    rng = np.random.default_rng(3)
    category_codes = rng.integers(3, size=300)
    columns = {
        "color": [[None, "red", "blue"][code] for code in category_codes],
        "color_in_german": [["x", "rot", "blau"][code] for code in category_codes],
        "day": np.datetime64("2020-01-01") + rng.integers(99, size=300).astype("m8[D]"),
        "flag": [None, *(rng.random(299) < 0.5).tolist()],
        "price": [None, *map(Decimal, rng.integers(9, size=299).tolist())],
        "constant": ["one"] * 300,
    }
    y = np.array(["a", "b", "c"])[np.where(rng.random(300) < 0.9, category_codes, 0)]
    shares = race_importance(pd.DataFrame(columns), pd.Series(y, dtype="category"), benchmark=benchmark)
    assert list(shares.index) == list(columns)
    assert shares["color"] == shares["color_in_german"] > 0.4 and shares["constant"] == 0
    nullable = pd.DataFrame(columns).convert_dtypes()
    for frame, target in [(pl.DataFrame(columns), pl.Series(y)), (nullable, list(y))]:
        pd.testing.assert_series_equal(race_importance(frame, target, benchmark=benchmark), shares, atol=1e-3)


def test_mutual_information_detects_nonlinear_dependence():
    X = np.random.default_rng(4).normal(size=(500, 4))
    assert race_importance(X, X[:, 2] ** 2, benchmark="mutual_information")[2] > 0.9


def test_custom_benchmark_scores_are_matched_by_name(dataset):
    X, y = dataset
    frame = pd.DataFrame(X[:, 3:], columns=["a", "b", "c"])
    shares = race_importance(frame, y, benchmark=pd.Series({"c": 3, "b": -1, "a": 1}))
    np.testing.assert_allclose(shares, [0.25, 0, 0.75], atol=3e-3)


def test_outside_share_is_reported_separately(dataset):
    credit = feature_credit(*dataset, outside=0.2)
    assert 0.2 < credit.outside < 0.4
    assert credit.shares.sum() + credit.outside == pytest.approx(1)
    assert credit.table().feature[0] == 3


def test_contenders_limits_the_number_of_nonzero_shares():
    X = np.random.default_rng(5).normal(size=(100, 20_000))
    shares = race_importance(X, X[:, 7], contenders=50)
    assert shares.argmax() == 7 and np.count_nonzero(shares) == 50


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        ([1, 2], [1, 2], {}, "X must be a table"),
        ([[1], [2, 3]], [1, 2], {}, "X must be a table"),
        ([[1], [2]], [[1, 2], [3, 4]], {}, "y must be one column"),
        ([[1], [2]], None, {}, "y must be one column"),
        ([[1], [2]], [1], {}, "2 rows, but y has 1"),
        ([[1], [2]], [1, np.nan], {}, "2 distinct values"),
        ([[1], [1]], [1, 2], {}, "No non-constant feature"),
        ([[1], [np.inf]], [1, 2], {}, "Feature 0 has infinite"),
        (pd.DataFrame({"id": list("abcdef")}), range(6), {}, "'id' is text with 6 distinct values"),
        (pd.DataFrame({"lists": [[1], [2]]}), [1, 2], {}, "'lists' must contain numbers"),
        (np.eye(6), list("abcdef"), {}, "The target is text"),
        ([[1], [2]], [1, 2], {"power": 1}, "even"),
        ([[1], [2]], [1, 2], {"seed": -1}, "seed"),
        ([[1], [2]], [1, 2], {"contenders": 0}, "contenders"),
        ([[1], [2]], [1, 2], {"benchmark": "mutual"}, "Did you mean"),
        ([[1], [2]], [1, 2], {"benchmark": [1, 2]}, "one finite score"),
        (pd.DataFrame({"a": [1, 2]}), [1, 2], {"benchmark": {"b": 1}}, "no score for the feature 'a'"),
    ],
)
def test_invalid_input_raises_input_error(X, y, options, message):
    with pytest.raises(InputError, match=message):
        race_importance(X, y, **options)


def test_selector_passes_scikit_learn_estimator_checks():
    results = check_estimator(RaceSelector(), on_fail=None, on_skip=None)
    assert len(results) > 40
    assert [
        (result["check_name"], result["exception"]) for result in results if result["status"] == "failed"
    ] == []


def test_selector_selects_signal_features_in_a_pipeline(dataset):
    X, y = dataset
    frame = pd.DataFrame(X, columns=list("abcdef"))
    pipeline = make_pipeline(RaceSelector(threshold=0.05), LinearRegression()).fit(frame, y)
    assert list(pipeline[0].get_feature_names_out()) == list("abcd")
    assert pipeline.score(frame, y) > 0.85
    assert RaceSelector(max_features=1).fit(X, y).get_support(indices=True).tolist() == [3]
    assert RaceSelector().fit(np.tile(X[:, :1], 7), y).get_support().all()
    with pytest.raises(InputError, match="threshold"):
        RaceSelector(threshold="mean").fit(X, y)


def test_importing_race_importance_does_not_import_scikit_learn():
    script = "import sys; from forecomb.attribution import race_importance; print('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
