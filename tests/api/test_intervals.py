"""Prediction intervals and quantiles: coverage, width, ordering and absence of look-ahead."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import forecomb
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables

# The width of a standard normal distribution's central interval, by level.
NORMAL_WIDTH_80 = 2 * 1.2816
NORMAL_WIDTH_90 = 2 * 1.645
NORMAL_WIDTH_95 = 2 * 1.96

parametrize_auto_and_race = pytest.mark.parametrize("method", ["auto", "race"])


def get_bounds(result, level):
    return result[f"combined-lo-{level}"].to_numpy(), result[f"combined-hi-{level}"].to_numpy()


def compute_widths(result, level):
    lower, upper = get_bounds(result, level)
    return upper - lower


def make_table(n_series, n_periods, **error_stds):
    """Return white-noise actuals around 100, and one unbiased model per entry of `error_stds`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "unique_id": np.repeat(np.arange(n_series), n_periods),
            "ds": np.tile(np.arange(n_periods), n_series),
            "y": 100 + 5 * rng.normal(size=n_series * n_periods),
        }
    )
    for model, error_std in error_stds.items():
        table[model] = table["y"] + error_std * rng.normal(size=len(table))
    return table


def convert_to_quantiles(table, **half_widths):
    """Replace each model in `half_widths` with its quantiles at 0.1, 0.5 and 0.9."""
    quantiles = {
        f"{model}-q-{percent}": table[model] + sign * half_width
        for model, half_width in half_widths.items()
        for percent, sign in ((10, -1), (50, 0), (90, 1))
    }
    return table.drop(columns=list(half_widths)).assign(**quantiles)


def predict_holdout(table, holdout_start, level=80, method="auto"):
    """Fit on the periods before `holdout_start`, and return the other rows with their intervals."""
    history = table[table["ds"] < holdout_start]
    holdout = table[table["ds"] >= holdout_start].reset_index(drop=True)
    lower, upper = get_bounds(
        forecomb.combine(history, holdout.drop(columns="y"), method, level=level), level
    )
    is_covered = holdout["y"].between(lower, upper)
    return holdout.assign(lower=lower, upper=upper, width=upper - lower, is_covered=is_covered)


def test_model_bounds_are_combined_with_the_point_weights():
    history, future = make_one_step_tables(noise=(1, 2))
    offsets = {"a": 1, "b": 2}
    for model, offset in offsets.items():
        future[f"{model}-lo-80"] = future[model] - offset
        future[f"{model}-hi-80"] = future[model] + 2 * offset
    result, weights = forecomb.combine(history, future, return_weights=True)
    series_offsets = weights.pivot(index="unique_id", columns="model", values="weight") @ pd.Series(offsets)
    expected_offsets = series_offsets[future["unique_id"]]
    lower, upper = get_bounds(result, 80)
    np.testing.assert_allclose(result["combined"] - lower, expected_offsets)
    np.testing.assert_allclose(upper - result["combined"], 2 * expected_offsets)


@pytest.mark.filterwarnings("ignore:ols ")
@pytest.mark.parametrize("method", ["race", "median", "ols"])
def test_intervals_do_not_cross_when_model_bounds_do(method):
    history, future = make_one_step_tables()
    rng = np.random.default_rng(0)
    bound_columns = [
        f"{model}-{side}-{level}" for model in "ab" for side in ("lo", "hi") for level in (50, 90)
    ]
    for column in bound_columns:
        future[column] = future["a"] + rng.normal(size=len(future))
    future.loc[0, future.columns.str.endswith("-50")] = np.nan
    result = forecomb.combine(history, future, method, level=[50, 70, 90])
    suffixes = ("-lo-90", "-lo-70", "-lo-50", "", "-hi-50", "-hi-70", "-hi-90")
    assert (np.diff(result[[f"combined{suffix}" for suffix in suffixes]], axis=1) >= 0).all()


@pytest.mark.parametrize("level", [80, 95])
def test_residual_intervals_have_nominal_coverage_across_steps_and_scales(level):
    table, _ = make_backtest_tables(series=1500, windows=9, stride=4)
    value_columns, scales = ["y", *"abcd"], 10.0 ** (table["unique_id"].str[1:].astype(int) % 7)
    table[value_columns] = table[value_columns].mul(scales, axis=0)
    is_holdout = table["cutoff"] == table["cutoff"].max()
    holdout = table[is_holdout]
    result = forecomb.combine(table[~is_holdout], holdout.drop(columns="y"), level=level)
    is_covered = holdout["y"].between(*get_bounds(result, level))
    coverage_by_step = is_covered.groupby(holdout["ds"] - holdout["cutoff"]).mean()
    np.testing.assert_allclose(coverage_by_step, level / 100, atol=0.03)


def test_long_series_with_normal_errors_gets_the_normal_interval():
    history, future = make_one_step_tables(series=1, periods=600, noise=(2,))
    widths = compute_widths(forecomb.combine(history, future, "race", level=95), 95)
    np.testing.assert_allclose(widths, NORMAL_WIDTH_95 * np.hypot(2, 0.5), rtol=0.12)


def test_widths_grow_with_the_square_root_of_unseen_steps():
    # The history has few errors, only step 1, and lacks the third series.
    history, _ = make_backtest_tables(series=2, windows=3, horizon=1, stride=1)
    _, future = make_backtest_tables(series=3, windows=1, horizon=3)
    widths = compute_widths(forecomb.combine(history, future, "race", level=99), 99).reshape(3, 3)
    assert (widths > 0).all()
    np.testing.assert_allclose(widths / widths[:, :1], np.sqrt([[1, 2, 3]] * 3))


def test_zero_past_errors_give_zero_width():
    history, future = (table.assign(a=0.0, b=0.0) for table in make_one_step_tables(noise=(1, 1)))
    result = forecomb.combine(history.assign(y=0.0), future, level=80)
    assert not result.iloc[:, 2:].to_numpy().any()


def test_level_and_quantiles_agree_and_leave_the_point_forecast_unchanged():
    history, future = make_backtest_tables()
    result = forecomb.combine(history, future, level=80, quantiles=[0.975, 0.1])
    expected_columns = [f"combined{suffix}" for suffix in ("", "-lo-80", "-hi-80", "-q-10", "-q-97.5")]
    assert list(result)[-5:] == expected_columns
    np.testing.assert_array_equal(result["combined-lo-80"], result["combined-q-10"])
    np.testing.assert_array_equal(result["combined"], forecomb.combine(history, future)["combined"])


@pytest.mark.parametrize("quantiles", [90, 0, [0.5, 1], "0.5", [None], np.nan])
def test_quantiles_must_be_probabilities(quantiles):
    with pytest.raises(forecomb.InputError, match="probability"):
        forecomb.combine(*make_one_step_tables(), quantiles=quantiles)


@pytest.mark.parametrize("ar_coefficient", [1.0, 0.7, 0.0])
@pytest.mark.parametrize("is_single_table", [False, True])
def test_widths_without_cutoffs_follow_the_autoregressive_forecast_variance(ar_coefficient, is_single_table):
    rng = np.random.default_rng(1)
    y = lfilter([1], [1, -ar_coefficient], rng.normal(size=(400, 49)))
    one_step_forecasts = ar_coefficient * y[:, :36]
    multi_step_forecasts = y[:, [36]] * ar_coefficient ** np.arange(1, 13)
    forecasts = 100 + np.c_[one_step_forecasts, multi_step_forecasts].ravel()
    table = make_table(400, 48).assign(
        y=100 + y[:, 1:].ravel(), a=forecasts, b=forecasts + 0.1 * rng.normal(size=forecasts.size)
    )
    if is_single_table:
        result = forecomb.combine(table.assign(y=table["y"].where(table["ds"] < 36)), level=80)
        widths = compute_widths(result, 80)
    else:
        widths = predict_holdout(table, 36)["width"].to_numpy()
    expected = NORMAL_WIDTH_80 * np.sqrt(np.cumsum(ar_coefficient ** (2.0 * np.arange(12))))
    np.testing.assert_allclose(widths.reshape(400, 12).mean(axis=0), expected, rtol=0.1)


@parametrize_auto_and_race
@pytest.mark.parametrize("bounds_start", [0, 39])
def test_bounds_of_an_inaccurate_model_do_not_determine_the_interval(method, bounds_start):
    table = make_table(20, 40, good=1, poor=20)
    midpoints = table["poor"].where(table["ds"] >= bounds_start)
    table["poor-lo-90"], table["poor-hi-90"] = midpoints - 33, midpoints + 33
    assert predict_holdout(table, 39, 90, method)["width"].mean() == pytest.approx(NORMAL_WIDTH_90, rel=0.2)


@pytest.mark.parametrize("method", ["auto", "race", "mean"])
def test_intervals_widen_where_the_best_model_is_missing(method):
    table = make_table(40, 40, good=1, poor=20)
    table.loc[(table["ds"] == 39) & (table["unique_id"] >= 20), "good"] = np.nan
    with pytest.warns(UserWarning, match="'good' has been the best model"):
        holdout = predict_holdout(table, 39, 90, method)
    width_if_present, width_if_missing = holdout.groupby(holdout["good"].isna())["width"].mean()
    assert width_if_missing == pytest.approx(NORMAL_WIDTH_90 * 20, rel=0.2)
    assert width_if_present < 1.2 * NORMAL_WIDTH_90 * (10 if method == "mean" else 1)


@pytest.mark.parametrize(
    ("half_width", "method"),
    [(-2, "auto"), (0, "auto"), (0.5, "auto"), (30, "auto"), (-2, "race"), (0, "race")],
)
def test_crossed_narrow_or_wide_bounds_are_recalibrated(half_width, method):
    table = make_table(200, 24, a=4, b=4)
    for model in "ab":
        table[f"{model}-lo-80"] = table[model] - half_width
        table[f"{model}-hi-80"] = table[model] + half_width
    assert predict_holdout(table, 20, method=method)["is_covered"].mean() == pytest.approx(0.8, abs=0.04)


@parametrize_auto_and_race
@pytest.mark.parametrize("half_width", [0, 0.05])
def test_nearly_degenerate_quantiles_are_widened_to_match_the_errors(method, half_width):
    table = make_table(100, 24, a=1, b=1)
    table["y"] += 5 * np.random.default_rng(1).normal(size=len(table))
    table = convert_to_quantiles(table, a=half_width, b=half_width)
    widths = predict_holdout(table, 23, method=method)["width"]
    assert widths.mean() == pytest.approx(NORMAL_WIDTH_80 * 5, rel=0.1)
    assert widths.max() < 20


@parametrize_auto_and_race
@pytest.mark.parametrize("invalid_value", [np.nan, 1e30])
@pytest.mark.parametrize("has_quantiles", [False, True])
def test_missing_or_outlying_best_model_widens_intervals_with_a_warning(method, invalid_value, has_quantiles):
    table = make_table(30, 30, good=0.3, b=6, c=6)
    table.loc[table["ds"] == 29, "good"] = invalid_value
    if has_quantiles:
        table = convert_to_quantiles(table, good=0.4, b=7.7, c=7.7)
    with pytest.warns(UserWarning) as recorded_warnings:
        holdout = predict_holdout(table, 29, method=method)
    assert any("'good' has been the best model" in str(warning.message) for warning in recorded_warnings)
    assert 9 < holdout["width"].mean() < 20


@pytest.fixture
def quantile_table():
    return convert_to_quantiles(make_table(5, 12, a=1, b=2, c=3), a=1.3, b=2.6, c=3.8)


def test_compare_warns_about_methods_that_do_not_combine_quantiles(quantile_table):
    with pytest.warns(UserWarning, match="No quantile form.*: ols"):
        forecomb.compare(quantile_table, ["mean", "ols"])


def test_outlying_quantile_is_named_in_a_warning(quantile_table):
    quantile_table.loc[quantile_table["ds"] == 11, "a-q-90"] = 1e30
    with pytest.warns(UserWarning, match="'a''s 1e.30"):
        predict_holdout(quantile_table, 11)


@parametrize_auto_and_race
def test_recalibration_uses_only_actuals_available_at_each_origin(method):
    history = convert_to_quantiles(make_table(10, 24, a=3, b=3), a=0.1, b=0.1)
    history["cutoff"] = history["ds"] - 1
    perturbed_history = history.assign(y=history["y"].where(history["ds"] < 12, history["a-q-50"]))
    forecasts = history.drop(columns="y")
    original = forecomb.combine(history, forecasts, method, level=80)
    perturbed = forecomb.combine(perturbed_history, forecasts, method, level=80)
    is_early = history["ds"] <= 12
    pd.testing.assert_frame_equal(perturbed[is_early], original[is_early])


def test_calibrated_heteroscedastic_bounds_are_preserved():
    table, rng = make_table(100, 30), np.random.default_rng(1)
    error_stds = rng.choice([1.0, 10.0], len(table))
    table = table.assign(a=table["y"], y=table["y"] + error_stds * rng.normal(size=len(table)))
    table["a-lo-80"], table["a-hi-80"] = table["a"] - 1.28 * error_stds, table["a"] + 1.28 * error_stds
    mean_widths = predict_holdout(table, 28)["width"].groupby(error_stds[table["ds"] >= 28]).mean()
    np.testing.assert_allclose(mean_widths, [2.56, 25.6], rtol=0.15)


@pytest.mark.parametrize("method", ["auto", "mean"])
def test_skewed_errors_get_nominal_probability_in_each_tail(method):
    table = make_table(300, 30)
    skewed_noise = np.random.default_rng(1).lognormal(size=len(table)) - 1.6
    holdout = predict_holdout(table.assign(a=table["y"], y=table["y"] + skewed_noise), 24, 90, method)
    tail_fractions = (holdout["y"] < holdout["lower"]).mean(), (holdout["y"] > holdout["upper"]).mean()
    np.testing.assert_allclose(tail_fractions, 0.05, atol=0.02)


@parametrize_auto_and_race
@pytest.mark.parametrize("bounds", [{}, {"a-lo-90": -1.0, "a-hi-90": 2.4, "b-lo-90": -1.0, "b-hi-90": 2.6}])
def test_lower_bound_is_clipped_at_zero_only_for_nonnegative_series(method, bounds):
    table = make_table(50, 30).assign(a=0.7, b=0.9, **bounds)
    table["y"] = np.random.default_rng(0).poisson(0.8, len(table)) - 1.0 * (table["unique_id"] == 0)
    holdout = predict_holdout(table, 28, 90, method)
    assert (holdout.loc[holdout["unique_id"] > 0, "lower"] == 0).all()
    assert (holdout.loc[holdout["unique_id"] == 0, "lower"] < 0).all()


def test_widths_are_proportional_to_the_seasonal_level():
    table, rng = make_table(40, 48), np.random.default_rng(1)
    seasonal_level = np.resize([10, 10, 10, 10, 20, 50, 200, 180, 40, 10, 10, 10.0], len(table))
    y = seasonal_level * (1 + 0.1 * rng.normal(size=len(table)))
    holdout = predict_holdout(table.assign(y=y, a=seasonal_level, b=seasonal_level * 1.01), 36)
    relative_widths = (holdout["width"] / holdout["a"]).groupby(holdout["a"]).mean()
    np.testing.assert_allclose(relative_widths, 0.256, rtol=0.3)


@pytest.mark.parametrize("column", ["y", "a"])
def test_widths_are_robust_to_one_extreme_value_in_the_history(column):
    table = make_table(10, 40, a=2, b=2, c=2)
    corrupted = table.copy()
    corrupted.loc[35, column] = 1e30
    width_ratios = predict_holdout(corrupted, 39)["width"] / predict_holdout(table, 39)["width"]
    # The first series contains the extreme value, so its interval may widen more.
    assert 0.8 < width_ratios[0] < 2
    assert width_ratios[1:].between(0.9, 1.1).all()


@pytest.mark.parametrize("dated", [False, True])
def test_residual_intervals_use_only_actuals_available_at_each_origin(dated):
    history, _ = make_backtest_tables(windows=8, dated=dated)
    split_time = history["cutoff"].drop_duplicates().nlargest(3).iloc[-1]
    perturbed_history = history.assign(y=history["y"].where(history["ds"] <= split_time, 3 * history["y"]))
    forecasts = history.drop(columns="y")
    with pytest.warns(UserWarning, match="32 row.* have no quantiles"):
        original = forecomb.combine(history, forecasts, level=80)
        perturbed = forecomb.combine(perturbed_history, forecasts, level=80)
    is_early = history["cutoff"] <= split_time
    pd.testing.assert_frame_equal(perturbed[is_early], original[is_early], check_exact=True)
    assert not perturbed[~is_early].equals(original[~is_early])


def test_negative_forecasts_are_clipped_only_if_the_series_minimum_is_zero():
    table = make_table(2, 12).assign(a=1.0, b=1.5)
    table["y"] = table["ds"] % 3 + table["unique_id"]
    future = table[table["ds"] == 11].drop(columns="y").assign(a=-0.2, b=-0.4)
    result = forecomb.combine(table[table["ds"] < 11], future, "mean", level=80)
    np.testing.assert_allclose(result["combined"], [0, -0.3])
    assert result["combined-lo-80"].iloc[0] == 0


def test_custom_method_gets_intervals_from_its_residuals():
    class LastModel:
        def fit(self, history):
            return {}

        def apply(self, state, rows):
            weights = np.zeros(rows.forecasts.shape)
            weights[-1] = 1
            return forecomb.Blend.of(rows, weights)

    holdout = predict_holdout(make_table(50, 30, a=1, b=7), 29, method=LastModel())
    assert holdout["width"].mean() == pytest.approx(17.9, rel=0.1)


@pytest.mark.parametrize("n_months", [24, 41, 65])
def test_forecast_widths_are_proportional_to_a_low_noise_season(n_months):
    seasonal_level = np.resize([0, 0, 0, 0, 0, 50, 200, 180, 40, 0, 0, 0.0], n_months + 12)
    y = seasonal_level[:n_months] * (1 + 0.05 * np.random.default_rng(0).normal(size=(20, n_months)))
    series = make_table(20, n_months).assign(y=y.ravel())
    result = forecomb.forecast(series, 12, season_length=12, models=["SeasonalNaive"], level=80, jobs=1)
    widths = compute_widths(result, 80).reshape(20, 12).mean(axis=0)
    # The seasonal naive error has √2 times the standard deviation of the noise.
    expected = NORMAL_WIDTH_80 * np.sqrt(2) * 0.05 * seasonal_level[n_months:]
    assert (widths < 2.5 * expected + 10).all()
    assert (widths >= 0.6 * expected).all()


def test_errors_from_the_first_season_do_not_determine_the_widths():
    seasonal_level = np.resize([60, 60, 70, 80, 90, 100, 100, 100, 110, 130, 180, 300.0], 24)
    y = seasonal_level * (1 + 0.03 * np.random.default_rng(0).normal(size=(6, 24)))
    result = forecomb.forecast(make_table(6, 24).assign(y=y.ravel()), 12, season_length=12, level=80, jobs=1)
    # The error of the mean of two years has √1.5 times the standard deviation of the noise.
    expected = NORMAL_WIDTH_80 * np.sqrt(1.5) * 0.03 * seasonal_level.mean()
    assert 0.7 * expected < compute_widths(result, 80).mean() < 2 * expected
