"""The significance tests, against R, libraries and their own error rates."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from arch.bootstrap import MCS
from scipy import stats

from forecomb import InputError
from forecomb.evaluation.evaluate import evaluate
from forecomb.evaluation.resampling import build_bootstrap_samples
from forecomb.evaluation.task import Task
from forecomb.scoring.bootstrap import ScoreSample, compute_percentile_interval
from forecomb.scoring.metrics import METRICS
from forecomb.scoring.significance import (
    confidence_set,
    critical_distance,
    diebold_mariano,
    mean_ranks,
)
from forecomb.scoring.significance_results import assess_significance
from tests.synthetic_panels import get_shared_path, make_panel_from_arrays


def make_sample(losses, overlap=None):
    return ScoreSample(np.array([losses]), np.ones((1, len(losses[0]))), overlap=overlap)


@pytest.mark.parametrize("horizon", [1, 3])
@pytest.mark.parametrize("power", [1, 2])
def test_diebold_mariano_matches_r(horizon, power):
    entry = json.loads(get_shared_path("oracles/open.json").read_text())["entries"][
        f"dm_h{horizon}_power{power}"
    ]
    table = pd.read_csv(get_shared_path("oracles/open.csv"), float_precision="round_trip")
    losses = (abs(table["y"] - table[model]) ** power for model in ("f1", "f2"))
    assert diebold_mariano(*losses, horizon=horizon) == pytest.approx(
        (entry["statistic"], entry["p_value"]), abs=1e-8
    )


def test_diebold_mariano_with_horizon_one_equals_paired_t_test():
    first, second = np.random.default_rng(0).gamma(2, size=(2, 30))
    assert diebold_mariano(first, second) == pytest.approx(tuple(stats.ttest_rel(first, second)))


def test_diebold_mariano_handles_degenerate_and_invalid_input():
    assert diebold_mariano([1, 2, 3], [1, 2, 3 + 1e-15]) == (0, 1)
    assert diebold_mariano([2, 3, 4], [1, 2, 3]) == (np.inf, 0)
    alternating, zeros = np.resize([3.0, -1], 20), np.zeros(20)
    assert diebold_mariano(alternating, zeros, horizon=2) == diebold_mariano(alternating, zeros)
    for first, second, horizon in (([1, 2], [1], 1), ([1, np.nan], [1, 2], 1), ([1, 2], [2, 1], 2)):
        with pytest.raises(InputError):
            diebold_mariano(first, second, horizon=horizon)


def test_ranks_average_ties_and_critical_distance_matches_nemenyi():
    assert mean_ranks(np.array([[0.3, 5], [0.1 + 0.2, 1e200], [0, 1]])).tolist() == [2.25, 2.75, 1]
    # For two forecasts, the test is the normal approximation to the sign test.
    assert critical_distance(2, 100) == pytest.approx(stats.norm.ppf(0.975) / 10, rel=1e-4)
    ranks = np.random.default_rng(0).random((2000, 60, 5)).argsort(axis=-1).mean(axis=1)
    assert np.mean(np.ptp(ranks, axis=1) > critical_distance(5, 60)) == pytest.approx(0.05, abs=0.015)


def test_model_confidence_set_matches_arch():
    rng = np.random.default_rng(0)
    losses = rng.gamma(4, size=(6, 400)) + np.array([0, 0.1, 0.2, 0.3, 0.4, 1])[:, None]
    reference = MCS(losses.T, 0.05, reps=4000, block_size=1, bootstrap="circular", seed=0)
    reference.compute()
    p_values = confidence_set(losses.mean(axis=1), make_sample(losses).draw_replicates(draw_count=4000))
    np.testing.assert_allclose(p_values, reference.pvalues["Pvalue"].sort_index(), atol=0.03)
    assert p_values.min() < 0.01 < np.median(p_values) < 0.9


@pytest.mark.parametrize("unit_count", [5, 15])
def test_model_confidence_set_has_nominal_size_with_few_units(unit_count):
    samples = (
        make_sample(losses) for losses in np.random.default_rng(0).normal(20, 1, (100, 10, unit_count))
    )
    p_values = [
        confidence_set(sample.compute_scores(), sample.draw_replicates(draw_count=100), units=unit_count)
        for sample in samples
    ]
    assert np.mean(np.min(p_values, axis=1) < 0.05) <= 0.08


def test_duplicates_get_equal_results_and_forecast_with_outlier_is_rejected():
    best_losses, noise = np.random.default_rng(0).gamma(2, size=(2, 300))
    outlier_losses = 1.5 * noise
    outlier_losses[0] = 1e9
    table = assess_significance(
        list("abcd"),
        [make_sample([best_losses, best_losses * (1 + 1e-15), outlier_losses, best_losses * np.nan])],
    ).table
    assert table["in_mcs"].to_dict() == {"a": True, "b": True, "c": False}
    assert table.loc["b", ["gap", "gap_low", "gap_high", "dm_p", "mcs_p"]].tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(("unit_count", "overlap"), [(2, None), (6, None), (60, None), (300, 4)])
def test_intervals_have_nominal_coverage(unit_count, overlap):
    noise = np.random.default_rng(0).normal(size=(1500, unit_count + (overlap or 1) - 1))
    losses = 20 + np.lib.stride_tricks.sliding_window_view(noise, overlap or 1, axis=1).sum(axis=-1)
    low, high = compute_percentile_interval(make_sample(losses, overlap).draw_replicates())
    assert np.mean((low < 20) & (high > 20)) == pytest.approx(0.95, abs=0.025)


def test_summing_series_in_blocks_preserves_standard_error():
    losses = np.sort(np.random.default_rng(0).gamma(2, size=(1, 80_000)))
    assert make_sample(losses).draw_replicates(draw_count=500).std() == pytest.approx(
        stats.sem(losses[0]), rel=0.1
    )


def evaluate_forecasts(y, forecasts, metric="mae", **panel_fields):
    rows = replace(make_panel_from_arrays(y, forecasts), **panel_fields)
    return evaluate(Task(rows, rows, {metric: METRICS[metric]}), {}, baselines=False)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("series", "unit_names"), [(1, ["origins"]), (3, ["origins"]), (25, ["origins", "series"])]
)
def test_origin_and_series_samples_give_the_same_scores(metric, series, unit_names):
    rng = np.random.default_rng(0)
    y = rng.normal(50, 5, (series, 100))
    evaluation = evaluate_forecasts(y, [y + rng.normal(0, size, y.shape) for size in (1, 2)], metric)
    samples = build_bootstrap_samples(evaluation)
    assert [sample.unit_name for sample in samples] == unit_names
    for sample in samples:
        np.testing.assert_allclose(
            sample.compute_scores(), evaluation.decompose_by_series(METRICS[metric]).compute_scores()
        )
    assert assess_significance(["a", "b"], samples).is_significant_difference("a", "b")


@pytest.mark.parametrize(
    ("periods", "shock_std", "bias_std"), [(30, 1, 0), (4, 1, 0), (30, 0, 0), (30, 0, 1)]
)
def test_false_positive_rate_is_nominal_with_common_shocks_and_biases(periods, shock_std, bias_std):
    rng, y, rejections = np.random.default_rng(0), np.zeros((40, periods)), []
    for _ in range(200):
        shocks, biases = rng.normal(0, shock_std, (2, 1, periods)), rng.normal(0, bias_std, (2, 40, 1))
        samples = build_bootstrap_samples(
            evaluate_forecasts(y, shocks + biases + rng.normal(size=(2, *y.shape)))
        )
        low, high = np.transpose(
            [
                compute_percentile_interval(np.subtract(*sample.draw_replicates(draw_count=200)))
                for sample in samples
            ]
        )
        rejections.append((low > 0).all() or (high < 0).all())
    assert 0.01 <= np.mean(rejections) <= 0.09


def test_false_positive_rate_is_bounded_with_common_variance_shocks():
    rng, y, rejections = np.random.default_rng(0), np.zeros((200, 4)), []
    for _ in range(100):
        errors = rng.normal(size=(2, *y.shape)) * rng.lognormal(0, 0.4, (2, 1, 4))
        samples = build_bootstrap_samples(evaluate_forecasts(y, errors))
        low, high = np.transpose(
            [
                compute_percentile_interval(np.subtract(*sample.draw_replicates(draw_count=200)))
                for sample in samples
            ]
        )
        rejections.append((low > 0).all() or (high < 0).all())
    assert np.mean(rejections) <= 0.1


def test_assess_significance_returns_none_with_too_few_units():
    assert assess_significance(["a"], [make_sample([[1.0, 2, 3, 4]])]) is None
    assert assess_significance(["a"], [make_sample([np.arange(40.0)], overlap=12)]) is None
