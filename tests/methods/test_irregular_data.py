"""Accuracy on the irregularities of real data: sparse models, spikes, outliers and intermittent demand."""

import numpy as np
import pandas as pd
import pytest

import forecomb

parametrize_auto_and_race = pytest.mark.parametrize("method", ["auto", "race"])
pytestmark = pytest.mark.filterwarnings("error")


def make_table(n_series, n_periods, seed=0, level=100.0, **error_stds):
    """Return white-noise actuals around `level`, and one unbiased model per entry of `error_stds`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"unique_id": np.repeat(range(n_series), n_periods), "ds": np.tile(range(n_periods), n_series)}
    )
    table["y"] = level + 5 * rng.normal(size=len(table))
    for model, error_std in error_stds.items():
        table[model] = table["y"] + error_std * rng.normal(size=len(table))
    return table


def make_intermittent_table(rate, n_series=60):
    """Return Poisson demand with mean `rate`, a model that forecasts 0, and two noisy estimates of `rate`."""
    rng = np.random.default_rng(0)
    table = make_table(n_series, 40)
    table = table.assign(y=rng.poisson(rate, len(table)), zero=0.0)
    for model in ("croston", "tsb"):
        table[model] = rate * rng.uniform(0.7, 1.3, len(table))
    return table


def combine_holdout(table, holdout_start, method, **options):
    """Fit on the periods before `holdout_start`, and return the other rows with a `combined` column."""
    history, holdout = table[table["ds"] < holdout_start], table[table["ds"] >= holdout_start]
    result = forecomb.combine(history, holdout.drop(columns="y"), method, **options)
    return holdout.assign(combined=result["combined"].to_numpy())


def compute_mae(rows, column="combined"):
    return (rows[column] - rows["y"]).abs().mean()


@parametrize_auto_and_race
@pytest.mark.parametrize(("n_series", "coverage", "max_mae"), [(40, 0.05, 1.3), (1, 0.15, 2)])
def test_accurate_sparse_model_dominates_where_present(method, n_series, coverage, max_mae):
    table = make_table(n_series, 400 // n_series + 200, a=10, b=10, c=10, expert=1)
    table["expert"] = table["expert"].where(np.random.default_rng(1).random(len(table)) < coverage)
    assert compute_mae(combine_holdout(table, 150, method).dropna()) < max_mae


@parametrize_auto_and_race
@pytest.mark.parametrize(("n_series", "coverage"), [(30, 0.03), (30, 0.3), (1, 0.1), (1, 0.3)])
def test_combination_is_nearly_as_accurate_as_a_much_better_sparse_model(method, n_series, coverage):
    for seed in range(4):
        table = make_table(n_series, 130 + 60 // n_series, seed, a=10, b=10, c=10, expert=1)
        is_present = (np.random.default_rng(seed + 10).random(len(table)) < coverage) | (table["ds"] >= 130)
        holdout = combine_holdout(table.assign(expert=table["expert"].where(is_present)), 130, method)
        assert compute_mae(holdout) < 1.35 * compute_mae(holdout, "expert")


@parametrize_auto_and_race
def test_model_with_one_accurate_forecast_does_not_dominate(method):
    table = make_table(1, 100, a=10, b=10, c=10, new=10)
    table.loc[59, "new"] = table.loc[59, "y"] + 1
    holdout = combine_holdout(table.assign(new=table["new"].where(table["ds"] >= 59)), 60, method)
    assert compute_mae(holdout) < 0.75 * compute_mae(holdout, "new")


@parametrize_auto_and_race
@pytest.mark.parametrize(("periods", "factor"), [([0], 3), ([20], 10), ([35], 0), ([10, 11, 12], 0)])
def test_spike_or_stockout_in_actuals_raises_mae_by_under_10_percent(method, periods, factor):
    clean_maes, spiked_maes = [], []
    for seed in range(6):
        clean = make_table(1, 86, seed, a=4, b=4, c=4, d=4)
        spiked = clean.assign(y=clean["y"].mask(clean["ds"].isin(periods), factor * clean["y"]))
        clean_maes.append(compute_mae(combine_holdout(clean, 36, method)))
        spiked_maes.append(compute_mae(combine_holdout(spiked, 36, method)))
    assert np.mean(spiked_maes) < 1.1 * np.mean(clean_maes)


CORRUPTIONS = {
    "sentinel": lambda forecasts: -9999,
    "times 10": lambda forecasts: 10 * forecasts,
    "divided by 10": lambda forecasts: forecasts / 10,
    "negated": lambda forecasts: -forecasts,
    "zero": lambda forecasts: 0,
}


@parametrize_auto_and_race
@pytest.mark.parametrize("models", ["ab", "abc", "abcdef"])
@pytest.mark.parametrize("corrupt_forecasts", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_outlier_is_excluded_with_a_warning(method, models, corrupt_forecasts):
    table = make_table(2, 21, **dict.fromkeys(models, 3))
    is_outlier = table.index == 20
    expected = combine_holdout(table.assign(a=table["a"].mask(is_outlier)), 20, method)
    corrupted = table.assign(a=table["a"].mask(is_outlier, corrupt_forecasts(table["a"])))
    with pytest.warns(UserWarning, match="'a'"):
        result = combine_holdout(corrupted, 20, method)
    np.testing.assert_allclose(result["combined"], expected["combined"])


@parametrize_auto_and_race
def test_identical_sentinel_values_in_two_models_are_both_outliers(method):
    table = make_table(1, 31, a=3, b=3, c=3, d=3, e=3)
    table.loc[30, ["a", "b"]] = -9999
    with pytest.warns(UserWarning, match="Excluded 2"):
        assert compute_mae(combine_holdout(table, 30, method)) < 6


@parametrize_auto_and_race
@pytest.mark.parametrize("shifted_models", ["ab", "abcd", "abcde"])
def test_level_shift_forecast_by_several_models_is_not_an_outlier(method, shifted_models):
    table = make_table(1, 31, a=3, b=3, c=3, d=3, e=3)
    table.loc[30, list(shifted_models)] *= 8
    assert combine_holdout(table, 30, method)["combined"].item() > 100 + 70 * len(shifted_models)


@parametrize_auto_and_race
def test_extreme_forecast_is_used_if_the_models_outliers_were_correct_in_other_series(method):
    table = make_table(20, 31, a=3, b=3, c=3, promotions=3)
    is_promotion = (table["ds"] == table["unique_id"] + 11) & (table["unique_id"] > 9)
    table.loc[is_promotion, ["y", "promotions"]] *= 6
    assert combine_holdout(table, 30, method)["combined"].iloc[-1] > 250


@parametrize_auto_and_race
def test_high_variance_model_is_downweighted_without_an_outlier_warning(method):
    table = make_table(20, 60, a=1, b=1, c=1, noisy=30)
    assert compute_mae(combine_holdout(table, 40, method)) < 0.6


@pytest.mark.parametrize(
    ("method", "rate"),
    [("auto", 0.1), ("auto", 0.5), ("race", 0.1), ("best", 0.1), ("greedy", 0.5), ("boa", 0.5)],
)
def test_default_loss_does_not_bias_intermittent_demand_toward_zero(method, rate):
    table = make_intermittent_table(rate)
    options = {} if method in ("auto", "race") else {"pooling": 1}
    assert combine_holdout(table, 36, method, **options)["combined"].mean() > 0.75 * rate
    assert combine_holdout(table, 36, method, loss="absolute", **options)["combined"].mean() < 0.65 * rate


@parametrize_auto_and_race
def test_intermittent_and_smooth_series_get_separate_weights(method):
    intermittent = make_intermittent_table(0.3, n_series=20)
    smooth = make_table(100, 40, zero=1, croston=8, tsb=8)
    smooth["unique_id"] += 20
    holdout = combine_holdout(pd.concat([intermittent, smooth]), 36, method)
    assert holdout["combined"].iloc[:80].mean() > 0.22
    assert compute_mae(holdout.iloc[80:]) < 1


@parametrize_auto_and_race
def test_series_with_predictable_zeros_is_not_intermittent(method):
    table = make_table(3, 60, a=2, b=3, c=5)
    table.loc[table["ds"] % 2 == 1, ["y", "a", "b", "c"]] = 0
    expected = combine_holdout(table, 50, method, loss="absolute")
    pd.testing.assert_frame_equal(combine_holdout(table, 50, method), expected)


@pytest.mark.parametrize("method", ["auto", "ols", "lad", "min_variance", "ridge"])
def test_combination_is_clipped_at_zero_only_if_history_is_nonnegative(method):
    table = make_table(4, 61, level=40, a=0.5, b=0.5)
    table[["a", "b"]] += [10, 20]
    table.loc[table["ds"] == 60, ["a", "b"]] = [0.5, 11.0]
    assert (combine_holdout(table, 60, method)["combined"] == 0).all()
    table.loc[table["ds"] == 5, ["y", "a", "b"]] -= 70
    assert (combine_holdout(table, 60, method)["combined"] < 0).all()
