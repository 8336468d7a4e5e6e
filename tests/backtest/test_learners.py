import subprocess
import sys
from pkgutil import resolve_name

import numpy as np
import pytest

from forecomb.arrays import compute_offsets
from forecomb.backtest.forecaster import GlobalModel
from forecomb.backtest.learners import LEARNERS
from forecomb.backtest.learners.autoregression import ShrunkAR
from forecomb.backtest.learners.features import compute_features
from forecomb.backtest.learners.mlp import OutputHead, PooledMLP
from forecomb.backtest.learners.network import Network
from forecomb.backtest.learners.windows import WindowConfig, WindowExtractor
from forecomb.data.series import Series
from forecomb.errors import InputError


def build_series(rows, seasons=(1,)):
    lengths = np.array([len(row) for row in rows], np.int64)
    ds = np.array([period for length in lengths for period in range(length)], np.int64)
    y = np.array([value for row in rows for value in row], float)
    return Series(np.arange(len(rows)), compute_offsets(lengths), ds, y, seasons=seasons)


def make_seasonal_rows(count, length):
    rng, time = np.random.default_rng(0), np.arange(length)
    seasons = rng.normal(0, 4, (count, 4))[:, time % 4]
    return 200 + rng.uniform(-2, 2, (count, 1)) * time + seasons + rng.normal(0, 0.5, (count, length))


def extract_window(row, length, config):
    return WindowExtractor(build_series([row]), config).extract_windows(np.array([0]), np.array([length]))


def test_learner_names_import_no_learning_library():
    code = "import sys, forecomb.backtest.learners; print({'sklearn', 'lightgbm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "PooledRegression"])
def test_learns_trend_and_season(name):
    learner = resolve_name(LEARNERS[name])()
    rows = make_seasonal_rows(60, 44)
    series = build_series(rows[:, :40], (4,))
    assert isinstance(learner, GlobalModel)
    error = np.abs(learner.train(series, 4, 0)(series) - rows[:, 40:]).mean()
    seasonal_naive_error = np.abs(rows[:, 36:40] - rows[:, 40:]).mean()
    assert error < seasonal_naive_error / 4


def test_forecasts_are_deterministic_and_scale_equivariant(learner):
    rows = make_seasonal_rows(8, 30) - np.array([0, 200] * 4)[:, None]
    scales = np.geomspace(1e-9, 1e12, 8)[:, None]
    series, scaled = build_series(rows, (4,)), build_series(rows * scales, (4,))
    forecasts = learner.train(series, 5, 3)(series)
    np.testing.assert_array_equal(learner.train(series, 5, 3)(series), forecasts)
    np.testing.assert_allclose(learner.train(scaled, 5, 3)(scaled) / scales, forecasts, rtol=1e-9)


def test_each_series_is_forecast_independently(learner):
    rows = make_seasonal_rows(8, 40)
    forecast = learner.train(build_series(rows[:, :30], (4,)), 3, 0)
    extended_series = build_series(rows, (4,))
    separate_forecasts = [forecast(extended_series.select(np.array([index])))[0] for index in range(8)]
    np.testing.assert_allclose(forecast(extended_series), separate_forecasts, rtol=1e-6)


@pytest.mark.parametrize(("seasons", "horizon"), [((1,), 1), ((2,), 30), ((7, 12, 365), 3)])
def test_degenerate_series_give_finite_or_missing_forecasts(learner, seasons, horizon):
    rng = np.random.default_rng(1)
    too_short = [[], [1], [1, 2]]
    constant = [[5] * 20, [0] * 20, [-2] * 3]
    never_negative = [rng.poisson(0.2, 50), [0] * 30 + [1e9], np.arange(20, 0, -1), 3.0 ** np.arange(40)]
    others = [rng.normal(size=40), [1, 2, 4], [1, -1] * 15, [1e-300, 1e300] * 5, [1, 2] * 9 + [1e-200, 1]]
    series = build_series([*too_short, *constant, *never_negative, *others], seasons)
    forecasts, quantiles = learner.train(series, horizon, 0, (0.01, 0.99))(series)
    assert forecasts.shape == (len(series), horizon)
    assert np.isnan(forecasts[:3]).all()
    assert np.isfinite(forecasts[3:]).all()
    assert (forecasts[3:6] == [[5], [0], [-2]]).all()
    assert (forecasts[6:10] >= 0).all()
    assert np.isfinite(quantiles[:, 3:]).all()
    assert (quantiles[:, 6:10] >= 0).all()


@pytest.mark.parametrize("rows", [[], [[]], [[1, 2]], [[4] * 30]])
def test_insufficient_training_data_gives_nan_or_the_constant(learner, rows):
    series = build_series(rows, (12,))
    forecasts, _ = learner.train(series, 2, 0, (0.1,))(series)
    assert forecasts.shape == (len(rows), 2)
    assert (np.isnan(forecasts) | (forecasts == 4)).all()


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("ShrunkAR", "shrinkage"),
        ("PooledLinear", "ridge"),
        ("PooledRegression", "max_rows"),
        ("PooledTrees", "max_rows"),
        ("PooledMLP", "networks"),
        ("PooledMLP", "epochs"),
        ("PooledMLP", "lookback"),
        ("PooledLogMLP", "max_values"),
    ],
)
def test_sizes_must_be_positive(name, option):
    with pytest.raises(InputError, match=option):
        resolve_name(LEARNERS[name])(**{option: 0})


@pytest.mark.parametrize("logs", [False, True])
def test_features_have_no_look_ahead(logs):
    row, config = make_seasonal_rows(1, 40)[0], WindowConfig(6, 25, (4,), logs)
    full_window, truncated_window = extract_window(row, 20, config), extract_window(row[:20], 20, config)
    for name, values in vars(compute_features(full_window, config)).items():
        np.testing.assert_array_equal(values, getattr(compute_features(truncated_window, config), name))
    np.testing.assert_allclose(full_window.denormalize(full_window.future)[0], row[20:26], rtol=1e-5)
    assert np.isnan(truncated_window.future).all()


def test_loss_per_unit_converts_to_mase_and_smape():
    window = extract_window([10, 12, 14, 16, 20, 99], 5, WindowConfig(1, 25, (), False))
    np.testing.assert_allclose(window.mase_per_unit / window.scale, 1 / 2.5, rtol=1e-4)
    np.testing.assert_allclose(window.smape_per_unit / window.scale, 100 / 20, rtol=1e-4)


def test_baseline_continues_an_exact_season():
    row, config = np.tile([3.0, 9, 4, 1], 10), WindowConfig(6, 25, (4,), False)
    window = extract_window(row, 30, config)
    np.testing.assert_allclose(
        window.denormalize(compute_features(window, config).baseline)[0], row[30:36], atol=1e-3
    )


@pytest.mark.parametrize(("seasons", "horizon"), [((1,), 1), ((1,), 12), ((24,), 2)])
def test_minimum_lookback_beats_naive(seasons, horizon):
    rows = make_seasonal_rows(20, 60 + horizon)
    series = build_series(rows[:, :60], seasons)
    error = PooledMLP(lookback=0.25, networks=1).train(series, horizon, 0)(series) - rows[:, 60:]
    assert np.abs(error).mean() < 0.7 * np.abs(rows[:, 60:] - rows[:, 59:60]).mean()


def test_mirrored_window_equals_window_of_negated_series():
    row, config = make_seasonal_rows(1, 30)[0], WindowConfig(4, 13, (4,), False)
    original, negated = extract_window(row, 26, config), extract_window(-row, 26, config)
    for is_mirrored, expected in ((True, negated), (False, original)):
        mirrored = original.mirror(np.array([is_mirrored]))
        np.testing.assert_array_equal(mirrored.past, expected.past)
        np.testing.assert_array_equal(mirrored.future, expected.future)
        # The last column is the sign of the level, which mirroring does not change.
        np.testing.assert_array_equal(mirrored.series_features[:, :-1], expected.series_features[:, :-1])


def test_mirroring_removes_the_drift_of_the_panel():
    rng = np.random.default_rng(0)
    growing = build_series(1000 + rng.normal(0.5, 1, (300, 20)).cumsum(axis=1))
    driftless_rows = 1000 + rng.normal(0, 1, (300, 8)).cumsum(axis=1)

    def compute_mean_increase(learner):
        return (
            learner.train(growing, 4, 0)(build_series(driftless_rows))[:, -1] - driftless_rows[:, -1]
        ).mean()

    assert compute_mean_increase(PooledMLP(networks=2)) > 1
    assert abs(compute_mean_increase(PooledMLP(networks=2, mirror=True, epochs=24))) < 0.3


def test_output_head_gradient_matches_finite_differences():
    rng, head = np.random.default_rng(0), OutputHead(4, 5)
    base_forecasts, output_gradient = rng.normal(size=(1, 4, 5)), rng.normal(size=(1, 5))
    # The head is linear, so a unit step in each output gives the exact derivative.
    expected = [
        (head.forward(unit_vector[None], base_forecasts) * output_gradient).sum()
        for unit_vector in np.eye(head.output_count)
    ]
    np.testing.assert_allclose(head.backward(output_gradient, base_forecasts)[0], expected)


def test_network_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    network, inputs, output_gradient = (
        Network(3, 5, 3, 2, rng),
        rng.normal(size=(4, 3)),
        rng.normal(size=(4, 2)),
    )
    for layer in network.layers:
        layer[:] = rng.normal(size=layer.shape)
    _, activations = network.forward(inputs.astype(np.float32))
    gradients = network.backward(output_gradient.astype(np.float32), activations)
    for layer, gradient in zip(network.layers, gradients, strict=True):
        for index in np.ndindex(layer.shape):
            before = (network(inputs) * output_gradient).sum()
            layer[index] += 2.0**-12
            change = (network(inputs) * output_gradient).sum() - before
            layer[index] -= 2.0**-12
            assert gradient[index] == pytest.approx(change * 2**12, rel=1e-2, abs=1e-2)


def test_quantiles_are_monotonic_and_do_not_change_point_forecasts(learner):
    series, levels = (
        build_series([[1, 2], *make_seasonal_rows(8, 40)], (4,)),
        (0.001, 0.2, 0.5, 0.51, 0.9, 0.999),
    )
    points, quantiles = learner.train(series, 3, 0, levels)(series)
    np.testing.assert_array_equal(points, learner.train(series, 3, 0)(series))
    assert np.isnan(quantiles[:, 0]).all()
    assert (np.diff(quantiles[:, 1:], axis=0) > 0).all()
    np.testing.assert_allclose(quantiles[2], points)
    np.testing.assert_allclose(learner.train(series, 3, 0, [0.9])(series).quantiles[0], quantiles[4])


@pytest.mark.parametrize("name", ["ShrunkAR", "PooledLinear", "PooledTrees", "PooledMLP"])
def test_quantiles_of_random_walks_are_near_the_true_ones(name):
    scales = np.geomspace(0.1, 10, 150)[:, None]
    rows = (np.random.default_rng(0).normal(size=(150, 60)).cumsum(axis=1) - 50) * scales
    series = build_series(rows)
    quantiles = resolve_name(LEARNERS[name])().train(series, 4, 0, (0.1, 0.975))(series).quantiles
    offsets = np.median((quantiles - rows[:, -1:]) / scales, axis=1)
    np.testing.assert_allclose(offsets, np.outer([-1.2816, 1.96], np.sqrt([1, 2, 3, 4])), rtol=0.2)


def test_quantiles_are_asymmetric_for_skewed_errors():
    series = build_series(np.random.default_rng(0).exponential(size=(100, 80)) - 9)
    points, (low, high) = ShrunkAR().train(series, 2, 0, (0.05, 0.95))(series)
    assert np.median(high - points) > 2 * np.median(points - low)


def test_autoregression_continues_two_nested_seasons():
    rng, time = np.random.default_rng(0), np.arange(330)
    row = 50 + rng.normal(size=6)[time % 6] + rng.normal(size=30)[time % 30]
    series = build_series([row[:300]], (6, 30))
    model = ShrunkAR(logs=False)
    np.testing.assert_allclose(model.train(series, 30, 0)(series)[0], row[300:], atol=0.02)
