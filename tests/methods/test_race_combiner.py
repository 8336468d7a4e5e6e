"""Test the `race` method: its formulas, its tuning, and its robustness to irregular data."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import race
from forecomb.engine import groups, validation
from forecomb.methods.race.benchmark import LOSS_EXPONENT
from forecomb.methods.race.combiner import Race
from forecomb.methods.race.loss_statistics import LossTracker
from forecomb.scoring.losses import AbsoluteError
from forecomb.tables.forecasts import read_forecasts
from tests.synthetic_panels import (
    get_weight_matrix,
    make_backtest_tables,
    make_one_step_tables,
    make_panel_from_arrays,
)

FIXED_OPTIONS = {"pooling": 0.5, "temperature": 1.0, "tilt": 0.25, "half_life": 32.0}
MODELS = list("abcd")

make_combiner = partial(forecomb.Combiner, method="race")
combine_by_race = partial(forecomb.combine, method="race")


def fit_weights(history, **options):
    """Return the fitted weights, with a row per series and a column per model."""
    return get_weight_matrix(make_combiner(**options).fit(history))


def fit_mean_weights(history, **options):
    return fit_weights(history, **options).mean()


def fit_settings(history, **options):
    return make_combiner(**options).fit(history).settings_


def compute_absolute_errors(history):
    return history[MODELS].sub(history["y"], axis=0).abs()


def swap_models_a_and_b(history, mask):
    history.loc[mask, ["a", "b"]] = history.loc[mask, ["b", "a"]].to_numpy()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("period_count", [12, 90])
def test_loss_statistics_match_a_reference_implementation(seed, period_count):
    rng, shape = np.random.default_rng(seed), (5, period_count)
    missing_rate = 0.25 * (seed % 2)
    losses = np.where(rng.random(shape) < missing_rate, np.nan, rng.gamma(2, size=shape))
    losses[0] = np.nan_to_num(losses[0], nan=1.0)
    tracker = LossTracker(AbsoluteError(), half_life=7.0, has_series_correlations=True)
    statistics = tracker.fit(make_panel_from_arrays(np.zeros(period_count), losses))
    scores = statistics.compute_scores(np.array([0]))
    correlations = tracker.compute_correlations(statistics, np.array([0]))

    row_weights = 0.5 ** (np.arange(period_count)[::-1] / 7)
    medians, is_present = np.nanmedian(losses, axis=0), ~np.isnan(losses)
    row_counts = is_present @ row_weights
    mean_loss = np.nansum(row_weights * losses, axis=1) / row_counts
    mean_median = is_present @ (row_weights * medians) / row_counts
    skipped = np.maximum(np.average(medians, weights=row_weights) - mean_median, 0)
    expected = np.log(
        np.maximum(mean_loss / mean_median, (mean_loss + 1.5 * skipped) / (mean_median + skipped))
    )
    log_losses = scores.log_relative_loss[0]
    np.testing.assert_allclose(log_losses - log_losses[0], expected - expected[0], atol=1e-12)
    np.testing.assert_allclose(scores.effective_row_count[0], row_counts)

    has_both = is_present[1] & is_present[3]
    pair_losses = np.c_[losses[[1, 3]][:, has_both], [0, 0]]
    pair_weights = np.r_[row_weights[has_both], 1]
    ridge = pair_weights @ (pair_losses[0] - pair_losses[1]) ** 2 / pair_weights.sum() ** 2
    covariance = np.cov(pair_losses, aweights=pair_weights, ddof=0) + ridge * np.eye(2)
    expected_correlation = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    assert correlations[0, 1, 3] == pytest.approx(expected_correlation)


def test_zero_tilt_gives_the_benchmark_at_the_given_temperature():
    history, _ = make_one_step_tables(series=1, periods=40)
    mean_losses = compute_absolute_errors(history).tail(10).mean()
    # With window=10, both the row count and the prior row count are 10.
    benchmark = mean_losses ** (-LOSS_EXPONENT * 10 / (10 + 10))
    expected = race.win_probabilities(race.calibrate(benchmark / benchmark.sum()) / 2)
    weights = fit_mean_weights(history, window=10, tilt=0, temperature=2)
    np.testing.assert_allclose(weights, expected, atol=1e-7)


def test_exact_duplicates_split_one_weight_evenly():
    history, _ = make_one_step_tables(series=20, noise=(1, 1, 1))
    weights = fit_mean_weights(history.assign(a2=history["a"], a3=history["a"]))
    assert weights["a"] == weights["a2"] == weights["a3"]
    assert 3 * weights["a"] == pytest.approx(fit_mean_weights(history)["a"], abs=0.01)


def test_near_duplicates_share_approximately_one_weight():
    history, _ = make_one_step_tables(series=20, noise=(1, 1, 1))
    noise = np.random.default_rng(1).normal(0, 0.01, (5, len(history)))
    duplicates = {f"a{index}": history["a"] + model_noise for index, model_noise in enumerate(noise)}
    weights = fit_mean_weights(history.assign(**duplicates))
    assert weights.filter(like="a").sum() == pytest.approx(fit_mean_weights(history)["a"], abs=0.05)


def test_duplicate_gets_the_cluster_weight_when_the_other_is_missing():
    history, future = (table.assign(duplicate=table["a"]) for table in make_one_step_tables(noise=(1, 1, 1)))
    combiner = make_combiner().fit(history)
    expected = combiner.predict(future)
    pd.testing.assert_frame_equal(combiner.predict(future.assign(a=np.nan)), expected, rtol=1e-3)


def test_model_with_zero_loss_gets_all_the_weight():
    history, _ = make_one_step_tables()
    assert fit_mean_weights(history.assign(d=history["y"]), models=MODELS)["d"] > 0.99


@pytest.mark.parametrize("method", ["race", "best", "inverse_loss", "inverse_mse", "inverse_rank"])
@pytest.mark.parametrize("shock_scale", [0, 30])
def test_skipping_high_loss_periods_does_not_increase_the_weight(method, shock_scale):
    history, _ = make_one_step_tables(periods=60, noise=(1, 1.5, 2))
    has_high_loss = history["ds"] % 4 == 0
    shock = shock_scale * np.random.default_rng(0).normal(size=len(history))
    for model in "abc":
        history[model] += has_high_loss * (9 * (history[model] - history["y"]) + shock)
    for model in "ab":
        weights = fit_mean_weights(
            history.assign(selective=history[model].mask(has_high_loss)), method=method
        )
        assert weights["selective"] <= weights["a"] + 0.02


def test_better_model_added_late_gets_the_largest_weight():
    history, _ = make_one_step_tables(periods=60, noise=(0.2, 2, 2, 2))
    assert fit_mean_weights(history.assign(a=history["a"].where(history["ds"] > 35))).idxmax() == "a"


def test_weights_are_renormalized_without_a_discontinued_model():
    history, future = make_one_step_tables()
    history.loc[history["ds"] > 20, "a"] = np.nan
    predictions, long_weights = combine_by_race(history, future.drop(columns="a"), return_weights=True)
    weights = long_weights.pivot(index="unique_id", columns="model", values="weight")
    assert (weights["a"] == 0).all()
    expected = (weights.loc[future["unique_id"], list("bcd")].to_numpy() * future[list("bcd")]).sum(axis=1)
    np.testing.assert_allclose(predictions["combined"], expected)
    np.testing.assert_allclose(weights.sum(axis=1), 1)


@pytest.mark.parametrize("outlier", [1e12, -1e12, np.inf])
@pytest.mark.parametrize("noise_scales", [(1, 2), (1, 1.5, 2, 4)])
def test_outlying_future_forecast_is_excluded_and_reported(outlier, noise_scales):
    history, future = make_one_step_tables(noise=noise_scales)
    combiner = make_combiner().fit(history)
    expected = combiner.predict(future.assign(a=future["a"].mask(future.index == 4)))
    future.loc[4, "a"] = outlier
    with pytest.warns(UserWarning, match="'a'.*series 's1' at 32"):
        pd.testing.assert_frame_equal(combiner.predict(future), expected)
    assert combiner.left_out_.to_numpy().tolist() == [["s1", 32, "a", outlier]]
    unfiltered_mean = forecomb.combine(history, future, method="mean")["combined"]
    np.testing.assert_allclose(unfiltered_mean, future.iloc[:, 2:].mean(axis=1))


@pytest.mark.parametrize("outlier", [-9999, 1e12, np.inf])
def test_outlying_past_forecast_is_treated_as_missing(outlier):
    history, _ = make_one_step_tables(series=30)
    with_outlier = history.assign(a=history["a"].mask(history.index == 10, outlier))
    with_missing = history.assign(a=history["a"].mask(history.index == 10))
    expected = make_combiner().fit(with_missing).weights_
    pd.testing.assert_frame_equal(make_combiner().fit(with_outlier).weights_, expected)


def test_level_shift_in_all_forecasts_is_not_an_outlier():
    history, future = make_one_step_tables()
    future[MODELS] *= 1000
    assert combine_by_race(history, future)["combined"].min() > 50_000


def test_best_model_is_found_with_more_models_than_periods():
    rng = np.random.default_rng(0)

    def add_noisy_models(table):
        forecasts = pd.DataFrame(rng.normal(table[["a"]], 9, (len(table), 60))).add_prefix("m")
        return pd.concat([table, forecasts], axis=1)

    history, future = map(
        add_noisy_models, make_one_step_tables(series=5, periods=4, horizon=1, noise=(0.01,))
    )
    assert np.abs(combine_by_race(history, future)["combined"] - future["a"]).max() < 0.5


def test_zero_intermittent_and_negative_series_get_finite_weights_that_sum_to_one():
    history, _ = make_one_step_tables(series=3)
    history.loc[history["unique_id"] == "s0", "y"] = 0.0
    history.loc[(history["unique_id"] == "s1") & (history["ds"] % 5 > 0), ["y", "a"]] = 0.0
    weights = fit_weights(history)
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert weights.loc["s1"].idxmax() == "a"
    history.loc[history["unique_id"] == "s2", ["y", *MODELS]] *= -1
    pd.testing.assert_frame_equal(fit_weights(history), weights)


def test_rounding_error_is_not_a_loss():
    history, _ = make_one_step_tables(series=1)
    assert fit_mean_weights(history.assign(y=0.3, a=0.3, b=0.1 + 0.2))["b"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("series_count", "period_count"), [(1, 400), (1, 5000), (100, 40)])
def test_weights_adapt_to_a_change_in_the_best_model(series_count, period_count):
    history, _ = make_one_step_tables(series=series_count, periods=period_count, noise=(0.5, 3, 3))
    swap_models_a_and_b(history, history["ds"] > period_count - min(period_count // 4, 100))
    weights = fit_mean_weights(history)
    assert weights["b"] > 2 * weights["a"]


def test_tuning_lowers_pooling_only_for_heterogeneous_series():
    history, _ = make_one_step_tables(series=60, periods=40, noise=(0.5, 3, 3))
    assert fit_settings(history)["pooling"] > 0.6
    swap_models_a_and_b(history, history["unique_id"].str[1:].astype(int) % 2 == 1)
    assert fit_settings(history)["pooling"] <= 0.5


def test_tuning_keeps_defaults_on_a_short_history_and_never_changes_explicit_options():
    short_history, _ = make_one_step_tables(series=2, periods=3)
    other_short_history, _ = make_one_step_tables(series=2, periods=2, seed=5)
    assert fit_settings(short_history) == fit_settings(other_short_history)
    long_history, _ = make_one_step_tables(series=40)
    assert fit_settings(long_history, **FIXED_OPTIONS) == FIXED_OPTIONS


def test_weights_are_per_panel_per_group_or_per_series():
    history, _ = make_one_step_tables(periods=60, noise=(0.5, 3, 3))
    history["store"] = np.where(history["unique_id"] < "s3", "north", "south")
    is_south = history["store"] == "south"
    swap_models_a_and_b(history, is_south)
    assert len(fit_weights(history, pooling=1).drop_duplicates()) == 1
    store_weights = fit_weights(history, group_col="store")
    assert store_weights.drop_duplicates().idxmax(axis=1).to_dict() == {"s0": "a", "s3": "b"}
    unpooled_options = {**FIXED_OPTIONS, "pooling": 0}
    expected = fit_weights(history[is_south], **unpooled_options)
    pd.testing.assert_frame_equal(fit_weights(history, **unpooled_options).iloc[3:], expected)


def test_per_step_fits_separate_weights_for_each_step():
    history, future = make_backtest_tables(series=20, noise=(0.5, 3, 3))
    swap_models_a_and_b(history, history["ds"] - history["cutoff"] > 2)
    combiner = make_combiner(per_step=True).fit(history)
    step_weights = combiner.weights_.pivot_table(index="step", columns="model", values="weight")
    assert step_weights.idxmax(axis=1).to_dict() == {1: "a", 2: "a", 3: "b", 4: "b"}
    weights = combiner.weights_.pivot(index=["unique_id", "step"], columns="model", values="weight")
    rows = future.sort_values(["unique_id", "ds"])
    expected = (weights.to_numpy() * rows[list("abc")]).sum(axis=1)
    np.testing.assert_allclose(combiner.predict(rows)["combined"], expected)


def test_importance_col_weights_the_series_in_pooling():
    history, _ = make_one_step_tables(series=5, noise=(0.5, 3))
    is_important = history["unique_id"] == "s0"
    swap_models_a_and_b(history, is_important)
    assert fit_mean_weights(history, pooling=1).idxmax() == "a"
    with_revenue = history.assign(revenue=np.where(is_important, 1e6, 1.0))
    assert fit_mean_weights(with_revenue, pooling=1, importance_col="revenue").idxmax() == "b"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "spiky"),
        ({"loss": "squared"}, "biased"),
        ({"metric": "rmse"}, "biased"),
        ({"loss": lambda y, forecast: (y - forecast) ** 4}, "biased"),
    ],
)
def test_loss_and_metric_determine_the_best_model(options, expected):
    history = pd.DataFrame(
        {
            "ds": np.arange(100),
            "y": 50.0,
            "biased": 52.0,
            "spiky": ([60.0] + [50.0] * 9) * 10,
        }
    )
    assert fit_mean_weights(history, **options).idxmax() == expected


def test_loss_table_gives_the_same_predictions_as_its_forecasts():
    history, future = make_one_step_tables()
    losses = history.assign(**compute_absolute_errors(history)).drop(columns="y")
    expected = make_combiner(**FIXED_OPTIONS).fit(history).predict(future)
    predictions = make_combiner(losses=True, **FIXED_OPTIONS).fit(losses).predict(future)
    pd.testing.assert_frame_equal(predictions, expected)
    with pytest.raises(forecomb.InputError, match="'b' has a negative loss for series 's0' at 1"):
        make_combiner(losses=True).fit(losses.assign(b=-1.0))
    with pytest.raises(forecomb.InputError, match="ols needs forecasts and actuals"):
        forecomb.Combiner(method="ols", losses=True)


def test_state_size_is_independent_of_history_length():
    def measure_state_size(period_count):
        history = make_panel_from_arrays(np.zeros(period_count), np.ones((3, period_count)))
        return len(pickle.dumps(Race(**FIXED_OPTIONS).fit(history)))

    assert measure_state_size(100) == measure_state_size(10_000)


def test_predictions_are_independent_of_thread_count(monkeypatch):
    history, future = make_one_step_tables(series=3000, periods=20)
    expected = combine_by_race(history, future)
    for thread_count in ("1", "5"):
        monkeypatch.setenv("FORECOMB_THREADS", thread_count)
        pd.testing.assert_frame_equal(combine_by_race(history, future), expected, check_exact=True)


def test_priority_sample_is_unbiased_and_reproducible_from_a_subset(monkeypatch):
    monkeypatch.setattr(groups, "MAX_POOLED_SERIES", 500)
    importance = np.random.default_rng(0).pareto(1.2, 5000)
    panel = make_panel_from_arrays(np.zeros((5000, 1)), np.zeros((1, 5000, 1)), importance=importance)
    sample = groups.group_series(panel)
    assert len(sample.sampled_series) == 500
    assert importance.argmax() in sample.sampled_series
    assert sample.sample_weights.sum() == pytest.approx(importance.sum(), rel=0.05)
    subset = panel.select(np.union1d(groups.select_pooled_series(panel), np.arange(900)))
    np.testing.assert_array_equal(groups.group_series(subset).sample_weights, sample.sample_weights)


def test_frequency_law_gives_the_fraction_of_lowest_losses():
    history, _ = make_one_step_tables(series=1, periods=40)
    best_models = compute_absolute_errors(history).tail(20).idxmin(axis=1)
    expected = best_models.value_counts(normalize=True).reindex(MODELS, fill_value=0)
    np.testing.assert_allclose(fit_mean_weights(history, law="frequency", window=20), expected)


@pytest.mark.parametrize(
    "law", ["student", "factor", "empirical", race.StudentT(3), race.LowRank(1)], ids=str
)
def test_every_law_splits_duplicates_evenly_and_ranks_models_by_accuracy(law):
    history, _ = make_one_step_tables(periods=80, noise=(1, 1.5, 4))
    weights = fit_mean_weights(history.assign(duplicate=history["a"]), law=law)
    assert weights["a"] == pytest.approx(weights["duplicate"])
    assert 2 * weights["a"] > weights["b"] > weights["c"]


def test_custom_draws_replace_the_correlations():
    history, _ = make_one_step_tables(series=1, noise=(1, 1, 1))
    law = race.Draws(np.random.default_rng(0).normal(size=(500, 3)))
    benchmark = fit_mean_weights(history, **{**FIXED_OPTIONS, "tilt": 0})
    expected = race.tilt(benchmark, law=law)
    np.testing.assert_allclose(fit_mean_weights(history, **FIXED_OPTIONS, law=law), expected, atol=0.01)


def test_independent_errors_get_nearly_minimum_variance_weights():
    noise_scales = (3, 4.5, 6)
    history, _ = make_one_step_tables(series=1, periods=300, noise=noise_scales)
    weights, variances = fit_mean_weights(history).to_numpy(), np.array(noise_scales) ** 2
    min_variance = 1 / (1 / variances).sum()
    assert weights**2 @ variances < 1.1 * min_variance


def test_validation_row_count_is_bounded_with_overlapping_cutoffs(monkeypatch):
    monkeypatch.setattr(validation, "_MAX_PERIODS", 50)
    monkeypatch.setattr(validation, "_MAX_SAMPLE_ROWS", 500)
    monkeypatch.setattr(validation, "_MAX_STACKED_ROWS", 15_000)
    table, _ = make_backtest_tables(series=30, windows=60, horizon=30, stride=1)
    history = read_forecasts(table).panel
    sample = validation.sample_history(history, max_series=8, max_rows=10_000)
    is_recent = history.ds[history.owner == 0] > history.ds.max() - 50
    assert sample.lengths.tolist() == [is_recent.sum()] * 8
    assert 0 < validation.ValidationSet.from_history(history, {}).history.n_rows <= 15_000
