"""Invariants that every registered method must satisfy."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.methods.registry import METHODS, get_option_names, make_method
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from tests.synthetic_panels import get_weight_matrix, make_backtest_tables, make_one_step_tables

MODELS = ["a", "b", "c", "d"]
POOLING_METHODS = [name for name in METHODS if "pooling" in get_option_names(name)]
VARIANTS = [
    *((name, {}) for name in METHODS),
    *((name, {"pooling": 1.0}) for name in POOLING_METHODS),
    ("race", {"per_step": True}),
    ("nnls", {"per_step": True}),
    ("race", {"benchmark": "learned", "strength": 0.5}),
    *(("race", {"law": law}) for law in ("student", "factor", "empirical", "frequency")),
]
POOLING_VARIANTS = [(name, options) for options in ({}, {"pooling": 1.0}) for name in POOLING_METHODS]

parametrize_all_methods = pytest.mark.parametrize(("method", "options"), VARIANTS, ids=str)
parametrize_pooling_methods = pytest.mark.parametrize(("method", "options"), POOLING_VARIANTS, ids=str)


def mask_forecasts(table):
    """Replace 20% of the forecasts with NaN, leaving at least one in each row."""
    is_missing = np.random.default_rng(1).random((len(table), len(MODELS))) < 0.2
    is_missing[is_missing.all(axis=1), 0] = False
    return table.assign(**table[MODELS].mask(is_missing))


def combine_out_of_sample(method, options, panel):
    """Combine each row of `panel` from the actuals that were available at its origin."""
    return predict_rows(fit_pipeline(make_method(method, options), panel), panel)


@parametrize_all_methods
@pytest.mark.parametrize("dated", [False, True])
def test_data_after_an_origin_does_not_affect_its_forecasts(method, options, dated):
    history, _ = make_backtest_tables(windows=7, dated=dated)
    ragged_history = history[(history["unique_id"] != "s0") | (history["ds"] < history["ds"].max())]
    panel = read_forecasts(mask_forecasts(ragged_history), TableOptions(shared_calendar=dated)).panel
    # Series with integer periods are aligned at their last period.
    time_offsets = 0 if dated else panel.ds[panel.offsets[1:] - 1][panel.owner]
    split_time = np.unique(panel.cutoff - time_offsets)[-4]
    is_early = panel.cutoff - time_offsets <= split_time
    noise = np.random.default_rng(0).normal(0, 50, panel.n_rows)
    perturbed_panel = replace(
        panel,
        y=np.where(panel.ds - time_offsets > split_time, panel.y + noise, panel.y),
        forecasts=np.where(is_early, panel.forecasts, panel.forecasts[::-1] * 3),
    )
    expected = combine_out_of_sample(method, options, panel)
    result = combine_out_of_sample(method, options, perturbed_panel)
    np.testing.assert_array_equal(result.weights[:, is_early], expected.weights[:, is_early])
    np.testing.assert_array_equal(result.values[is_early], expected.values[is_early])


@parametrize_all_methods
def test_model_added_later_does_not_affect_earlier_forecasts(method, options):
    history, _ = make_backtest_tables(series=12, windows=9)
    last_cutoff = history["cutoff"].max()
    earlier_rows = history[history["cutoff"] == last_cutoff - 2].drop(columns="y")
    new_forecasts = (history["y"] + history["a"]).where(history["cutoff"] == last_cutoff) / 2
    expected = forecomb.combine(history, earlier_rows, method, **options)
    result = forecomb.combine(history.assign(b2=new_forecasts), earlier_rows, method, **options)
    pd.testing.assert_frame_equal(result, expected, rtol=1e-9)


@parametrize_all_methods
def test_result_is_invariant_to_row_and_column_order(method, options):
    history, future = map(mask_forecasts, make_backtest_tables())
    expected = forecomb.combine(history, future, method, **options)
    shuffled_tables = (table.sample(frac=1, random_state=0).iloc[:, ::-1] for table in (history, future))
    result = forecomb.combine(*shuffled_tables, method, **options)
    result = result.sort_values(["unique_id", "ds"], ignore_index=True)
    pd.testing.assert_frame_equal(result, expected, check_exact=True)


@parametrize_all_methods
@pytest.mark.parametrize("factor", [1e9, 1e-9])
def test_weights_are_invariant_to_the_scale_of_a_series(method, options, factor):
    history, future = make_backtest_tables(windows=9)
    scaled_tables = [history.copy(), future.copy()]
    for table in scaled_tables:
        table.loc[table["unique_id"] == "s1", table.columns.intersection(["y", *MODELS])] *= factor
    expected, expected_weights = forecomb.combine(history, future, method, return_weights=True, **options)
    result, weights = forecomb.combine(*scaled_tables, method, return_weights=True, **options)
    np.testing.assert_allclose(weights["weight"], expected_weights["weight"], atol=1e-6)
    row_factors = np.where(expected["unique_id"] == "s1", factor, 1)
    np.testing.assert_allclose(result["combined"] / row_factors, expected["combined"], rtol=1e-6)


DEGENERATE_TRANSFORMS = {
    "duplicate models": lambda table: table.assign(b=table["a"], c=table["a"]),
    "all models identical": lambda table: table.assign(b=table["a"], c=table["a"], d=table["a"]),
    "collinear models": lambda table: table.assign(c=(table["a"] + table["b"]) / 2),
    "one model": lambda table: table.drop(columns=["b", "c", "d"]),
    "two models": lambda table: table.drop(columns=["c", "d"]),
    "constant model": lambda table: table.assign(d=100.0),
    "model missing from one series": lambda table: table.assign(
        a=table["a"].mask(table["unique_id"] == "s0")
    ),
    "missing forecasts": mask_forecasts,
}


@parametrize_all_methods
@pytest.mark.parametrize("n_periods", [1, 3, 30])
def test_degenerate_models_give_bounded_forecasts(method, options, n_periods):
    for case_name, transform_table in DEGENERATE_TRANSFORMS.items():
        history, future = map(transform_table, make_one_step_tables(series=3, periods=n_periods))
        combined = forecomb.combine(history, future, method, **options)["combined"]
        assert (np.abs(combined - 100) < 500).all(), case_name


@parametrize_all_methods
@pytest.mark.parametrize("constant", [0.0, 5.0, -5.0])
def test_exact_forecasts_of_a_constant_series_are_preserved(method, options, constant):
    history, future = (
        table.assign(**dict.fromkeys(MODELS, constant)) for table in make_one_step_tables(series=2)
    )
    combined = forecomb.combine(history.assign(y=constant), future, method, **options)["combined"]
    np.testing.assert_allclose(combined, constant, atol=1e-9)


@parametrize_all_methods
def test_values_equal_weighted_forecasts_and_missing_forecasts_have_zero_weight(method, options):
    history, _ = make_backtest_tables()
    panel = read_forecasts(mask_forecasts(history)).panel
    result = combine_out_of_sample(method, options, panel)
    intercept = 0 if result.correction is None else result.correction
    np.testing.assert_allclose(result.values, np.nansum(result.weights * panel.forecasts, axis=0) + intercept)
    assert not result.weights[np.isnan(panel.forecasts)].any()
    if method not in ("ols", "lad", "csr"):
        np.testing.assert_allclose(result.weights.sum(axis=0), 1)


@parametrize_all_methods
def test_update_equals_refit_with_fixed_settings(method, options):
    history, future = make_backtest_tables(windows=12)
    history = mask_forecasts(history)
    is_initial = (history["ds"] <= 22) & (history["unique_id"] != "s3")
    combiner = forecomb.Combiner(method, **options).fit(history[is_initial])
    settings = combiner.settings_
    combiner.update(history[~is_initial & (history["ds"] <= 28)], retune=False)
    combiner.update(history[history["ds"] > 28], retune=False)
    refitted = forecomb.Combiner(method, **settings).fit(history)
    assert combiner.settings_ == settings
    pd.testing.assert_frame_equal(combiner.predict(future), refitted.predict(future), rtol=1e-9)


@parametrize_all_methods
def test_save_and_load_preserve_predictions_and_weights(method, options, tmp_path):
    history, future = make_backtest_tables(dated=True)
    combiner = forecomb.Combiner(method, **options).fit(mask_forecasts(history))
    combiner.save(tmp_path / "saved")
    loaded = forecomb.Combiner.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.predict(future), combiner.predict(future), check_exact=True)
    pd.testing.assert_frame_equal(loaded.weights_, combiner.weights_, check_exact=True)


@parametrize_pooling_methods
def test_model_with_zero_error_gets_the_largest_weight(method, options):
    history, _ = make_one_step_tables(periods=80)
    combiner = forecomb.Combiner(method, models=MODELS, **options).fit(history.assign(c=history["y"]))
    weights = get_weight_matrix(combiner)
    assert (weights.idxmax(axis=1) == "c").all()


@parametrize_pooling_methods
@pytest.mark.parametrize("extreme_value", [1e12, np.inf])
def test_model_with_only_extreme_forecasts_is_excluded(method, options, extreme_value):
    history, future = (table.assign(d=extreme_value) for table in make_one_step_tables(periods=80))
    with pytest.warns(UserWarning, match="outlier"):
        combined = forecomb.combine(history, future, method, models=MODELS, **options)["combined"]
    assert np.abs(combined - future["a"]).max() < 30


@parametrize_pooling_methods
def test_series_without_history_gets_the_pooled_weights(method, options):
    history, future = make_one_step_tables(periods=60)
    history = history[history["unique_id"] != "s0"]
    # The trimmed mean in `auto` is disabled, because its weights depend on each row's ranks.
    combiner = forecomb.Combiner(method, **options, centre=0 if method == "auto" else None).fit(history)
    pooled_settings = {**combiner.settings_, "pooling": 1}
    if method == "learned":
        pooled_settings["strength"] = 0
    pooled_combiner = forecomb.Combiner(method, **pooled_settings).fit(history)
    new_series = future[future["unique_id"] == "s0"]
    expected = new_series[MODELS] @ get_weight_matrix(pooled_combiner).iloc[0]
    np.testing.assert_allclose(combiner.predict(new_series)["combined"], expected)
