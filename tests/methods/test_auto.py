"""Test the default method: its ensemble, its correction and its incremental updates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import forecomb
from forecomb.methods.auto.combiner import Auto
from forecomb.methods.order_statistics import compute_row_medians, trim_weights_in_place
from forecomb.methods.race.combiner import Race
from forecomb.methods.solvers.simplex import solve_on_simplex
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.tables.forecasts import read_forecasts
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables, make_panel_from_arrays

FIXED_OPTIONS = {
    "pooling": 0.7,
    "temperature": 1.0,
    "tilt": 1.0,
    "half_life": 32.0,
    "centre": 0.3,
    "gradient": 0.5,
}


def make_common_error_panel(
    series_count=6, period_count=120, noise_scales=(0.5,) * 5, bias=0.0, autocorrelation=0.0, seed=0
):
    """Make a panel whose models have a common AR(1) error, and a common bias of scale `bias` per series."""
    rng = np.random.default_rng(seed)
    level = 100 + 3 * rng.normal(size=(series_count, period_count)).cumsum(axis=1)
    common_error = rng.normal(size=(series_count, period_count))
    for period in range(1, period_count):
        common_error[:, period] += autocorrelation * common_error[:, period - 1]
    y = level + common_error + bias * rng.normal(size=(series_count, 1))
    return make_panel_from_arrays(y, [level + scale * rng.normal(size=level.shape) for scale in noise_scales])


def make_biased_backtest():
    """Make overlapping four-step forecasts whose bias is 3 times the series' index."""
    history, _ = make_backtest_tables(series=6, windows=40, horizon=4, stride=1)
    series_index = history["unique_id"].str[1:].astype(int)
    return read_forecasts(history.assign(y=history["y"] + 3 * series_index)).panel


def predict_out_of_sample(panel, max_fits=12, **options):
    return predict_rows(fit_pipeline(Auto(**options), panel), panel, max_fits=max_fits)


def compute_mae(panel, predictions):
    """Return the MAE over the last three quarters of the periods."""
    return np.abs(panel.y - predictions)[panel.ds >= panel.ds.max() // 4].mean()


def compute_auto_mae(panel):
    return compute_mae(panel, predict_out_of_sample(panel).values)


def select_rows(panel, mask):
    return panel.take(np.flatnonzero(mask))


def test_auto_contains_a_race_with_its_options():
    auto = Auto(**FIXED_OPTIONS)
    assert not isinstance(auto, Race)
    assert auto.race == Race(pooling=0.7, temperature=1.0, tilt=1.0, half_life=32.0)
    assert Auto.option_names({}) == [*Race.option_names({}), "centre", "gradient", "correct"]


@pytest.mark.parametrize("model_count", [1, 2, 5, 40])
def test_row_medians_and_trimmed_means_match_numpy_and_scipy(model_count):
    rng = np.random.default_rng(model_count)
    values = rng.normal(size=(model_count, 150)).round(1)
    trim_fraction = 0.2 if model_count % 5 == 0 else 0.0
    weights = np.ones(values.shape)
    trim_weights_in_place(values, weights, np.full(150, trim_fraction))
    expected = stats.trim_mean(values, trim_fraction)
    np.testing.assert_allclose((weights * values).sum(axis=0), expected, atol=1e-12)
    values[1:][rng.random((model_count - 1, 150)) < 0.4] = np.nan
    np.testing.assert_allclose(compute_row_medians(values, 7, 150), np.nanmedian(values, axis=0)[7:])


@pytest.mark.parametrize("common_error", [{"bias": 3.0}, {"autocorrelation": 0.8}])
def test_correction_removes_an_error_common_to_all_models(common_error):
    panel = make_common_error_panel(**common_error)
    result = predict_out_of_sample(panel)
    # The irreducible error is a standard normal innovation, with MAE sqrt(2 / π), plus the models' noise.
    assert compute_mae(panel, result.values) < 1.2 * np.sqrt(2 / np.pi)
    assert compute_mae(panel, result.values) < 0.75 * compute_mae(panel, result.values - result.correction)
    assert result.weights.min() >= 0
    np.testing.assert_allclose(result.weights.sum(axis=0), 1)


def test_auto_matches_the_mean_when_models_are_exchangeable():
    panels = [make_common_error_panel(period_count=80, seed=seed) for seed in range(4)]
    ratios = [compute_auto_mae(panel) / compute_mae(panel, panel.forecasts.mean(axis=0)) for panel in panels]
    assert np.mean(ratios) < 1.01


@pytest.mark.parametrize("field", ["y", "forecasts"])
def test_one_outlying_row_does_not_disable_the_correction(field):
    panel = make_common_error_panel(bias=3.0, period_count=60)
    corrupted_values = np.where(np.arange(panel.n_rows) == 5, 1e30, getattr(panel, field))
    corrupted = replace(panel, **{field: corrupted_values})
    mae = compute_mae(panel, predict_out_of_sample(corrupted).values)
    assert mae == pytest.approx(compute_auto_mae(panel), rel=0.02)


def test_correct_false_keeps_the_weights_and_drops_the_correction():
    panel = make_common_error_panel(bias=3.0, period_count=40)
    corrected, uncorrected = predict_out_of_sample(panel), predict_out_of_sample(panel, correct=False)
    assert uncorrected.correction is None
    np.testing.assert_array_equal(uncorrected.weights, corrected.weights)
    np.testing.assert_allclose(uncorrected.values, (uncorrected.weights * panel.forecasts).sum(axis=0))


def test_auto_is_close_to_a_trimmed_mean_on_a_short_history():
    history, future = make_one_step_tables(series=1, periods=2, horizon=50, noise=(2,) * 8)
    forecasts = future.iloc[:, 2:]
    differences = forecomb.combine(history, future)["combined"] - stats.trim_mean(forecasts, 0.125, axis=1)
    assert differences.abs().mean() < 0.25 * forecasts.std(axis=1).mean()


def test_least_squares_weights_minimize_the_mae_of_negatively_correlated_models():
    rng = np.random.default_rng(0)
    factor, y = rng.normal(size=4000), 100 + rng.normal(size=4000)
    errors = np.array([3 * factor, -factor, 0.8 * rng.normal(size=4000)]) + 0.2 * rng.normal(size=(3, 4000))

    def compute_objective(free_weights):
        return np.abs(np.r_[free_weights, 1 - free_weights.sum()] @ errors).mean()

    expected = optimize.minimize(compute_objective, [0.3, 0.3], method="Powell").x
    state = Auto(**FIXED_OPTIONS).fit(make_panel_from_arrays(y, y + errors))
    np.testing.assert_allclose(state.ensemble.least_squares_weights[0, :2], expected, atol=0.03)


def test_simplex_solver_satisfies_the_kkt_conditions():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(5, 200, 30)) * rng.uniform(1, 3, 30) + 2 * rng.normal(size=(5, 200, 1))
    matrices, is_active = errors.mT @ errors, rng.random((5, 30)) < 0.8
    weights = np.zeros(is_active.shape)
    solve_on_simplex(matrices, is_active, False, weights)
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert weights.min() >= 0
    assert not weights[~is_active].any()
    gradients = np.matvec(matrices, weights)
    relative_gradients = gradients / np.vecdot(weights, gradients)[:, None]
    np.testing.assert_allclose(relative_gradients[weights > 0], 1)
    assert relative_gradients[is_active & (weights == 0)].min() > 1


def test_tuning_raises_centre_for_heavy_tails_and_lowers_it_for_light_tails():
    rng = np.random.default_rng(0)
    y = 100 + rng.normal(size=(40, 60))
    heavy_tailed = y + rng.standard_t(1.5, (7, 40, 60))
    light_tailed = y + rng.uniform(-1, 1, (7, 40, 60))
    assert Auto().tune(make_panel_from_arrays(y, heavy_tailed)).centre > 0.6
    assert Auto().tune(make_panel_from_arrays(y, light_tailed)).centre < 0.1


@pytest.mark.parametrize("model_index", [0, 3])
@pytest.mark.parametrize("noise_scale", [0, 0.02])
def test_five_duplicates_of_a_model_barely_change_the_mae(model_index, noise_scale):
    panel = make_common_error_panel(noise_scales=(0.5, 0.7, 1, 2), bias=1.0, period_count=60)
    noise = noise_scale * np.random.default_rng(1).normal(size=(5, panel.n_rows))
    forecasts = np.vstack([panel.forecasts, panel.forecasts[model_index] + noise])
    with_duplicates = replace(panel, models=(*panel.models, *"vwxyz"), forecasts=forecasts)
    assert compute_auto_mae(with_duplicates) == pytest.approx(compute_auto_mae(panel), rel=0.005)


def test_updates_equal_a_fit_and_keep_the_buffer_bounded():
    panel, auto = make_biased_backtest(), Auto(**FIXED_OPTIONS)
    state = auto.fit(select_rows(panel, panel.ds <= 20))
    for period in range(21, 50):
        state = auto.update(state, select_rows(panel, panel.ds == period))
    # Each of 6 series buffers 4 periods of 4 steps.
    assert len(state.correction.error_history.buffer.y) == 6 * 4 * 4
    rows = select_rows(panel, panel.cutoff == 49)
    expected = auto.apply(auto.fit(select_rows(panel, panel.ds < 50)), rows)
    assert np.abs(expected.correction).mean() > 3
    np.testing.assert_allclose(auto.apply(state, rows).values, expected.values, rtol=1e-9)


def test_predictions_between_refits_have_no_look_ahead():
    panel = make_biased_backtest()
    modified = replace(panel, y=np.where(panel.ds > 43, 2 * panel.y, panel.y))
    expected = predict_out_of_sample(panel, max_fits=4).values
    predictions = predict_out_of_sample(modified, max_fits=4).values
    np.testing.assert_array_equal(predictions[panel.cutoff <= 43], expected[panel.cutoff <= 43])
    assert (predictions != expected)[panel.cutoff == 44].all()


def test_correction_decays_beyond_the_training_horizon():
    panel = make_common_error_panel(autocorrelation=0.8)
    history = pd.DataFrame({"unique_id": panel.owner, "ds": panel.ds, "y": panel.y})
    history[list("abcde")] = panel.forecasts.T
    future = pd.DataFrame({"unique_id": np.repeat(range(6), 20), "ds": np.tile(range(120, 140), 6)})
    future[list("abcde")] = np.repeat(panel.forecasts[:, panel.ds == 119].T, 20, axis=0)
    corrected = forecomb.combine(history, future, correct=True)["combined"]
    uncorrected = forecomb.combine(history, future, correct=False)["combined"]
    correction_by_period = (corrected - uncorrected).abs().groupby(future["ds"]).mean()
    assert correction_by_period[139] < 0.35 * correction_by_period[120]


def test_auto_equals_race_when_losses_is_true():
    history, future = make_one_step_tables()
    losses = history.assign(**history[list("abcd")].sub(history["y"], axis=0).abs()).drop(columns="y")
    expected = forecomb.combine(losses, future, "race", losses=True, shared=True)
    pd.testing.assert_frame_equal(
        forecomb.combine(losses, future, "auto", losses=True, shared=True), expected
    )
