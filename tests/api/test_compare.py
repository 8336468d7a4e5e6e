"""`compare`: walk-forward scores, significance tests and progress reporting."""

import threading
import time

import numpy as np
import pandas as pd
import pytest

import forecomb
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables

MODELS = list("abcd")


def compute_leaderboard(history, methods, **options):
    return forecomb.compare(history, methods, **options).set_index("method")


def combine_uniformly(rows):
    return forecomb.Blend.of(rows, np.full(rows.forecasts.shape, 1 / len(rows.models)))


def test_scores_match_a_manual_walk_forward_evaluation():
    history, _ = make_one_step_tables(series=3, periods=20)
    scored_rows = history[history["ds"] > 5].copy()
    scored_rows["mean"] = scored_rows[MODELS].mean(axis=1)
    nnls_forecasts = []
    for ds, rows in scored_rows.groupby("ds"):
        result = forecomb.combine(history[history["ds"] < ds], rows[["unique_id", "ds", *MODELS]], "nnls")
        nnls_forecasts.append(result["combined"].set_axis(rows.index))
    scored_rows["nnls"] = pd.concat(nnls_forecasts)

    leaderboard = compute_leaderboard(history, ["nnls", "mean"])

    errors = scored_rows[leaderboard.index].sub(scored_rows["y"], axis=0)
    series_mae = errors.abs().groupby(scored_rows["unique_id"]).mean()
    series_rmse = np.sqrt((errors**2).groupby(scored_rows["unique_id"]).mean())
    scales = history.groupby("unique_id")["y"].apply(lambda y: y.diff().abs().mean())
    np.testing.assert_allclose(leaderboard["mae"], series_mae.mean())
    np.testing.assert_allclose(leaderboard["mase"], series_mae.div(scales, axis=0).mean())
    np.testing.assert_allclose(leaderboard["rmse"], series_rmse.mean())
    assert leaderboard["rank"].tolist() == list(range(1, 7))
    assert leaderboard["mase"].is_monotonic_increasing
    assert leaderboard.loc["mean", ["turnover", "effective_models"]].tolist() == pytest.approx([0, 4])


@pytest.mark.parametrize("max_fits", [None, 3])
def test_fit_receives_no_actuals_after_the_cutoff(max_fits):
    class LookAheadChecker:
        def fit(self, history):
            return {"last_period": np.array(history.ds.max(initial=0))}

        def apply(self, state, rows):
            assert state["last_period"] <= rows.cutoff.min()
            return combine_uniformly(rows)

    history, _ = make_backtest_tables(windows=12, stride=1)
    leaderboard = compute_leaderboard(history, [LookAheadChecker(), "mean"], max_fits=max_fits)
    assert leaderboard.loc["LookAheadChecker", "mase"] == pytest.approx(leaderboard.loc["mean", "mase"])


def test_sparse_model_is_scored_on_the_rows_that_it_forecasts():
    history, _ = make_one_step_tables(series=30, periods=100, noise=(10, 10, 10, 1))
    is_present = np.random.default_rng(0).random(len(history)) < 0.1
    complete = compute_leaderboard(history, ["mean"])
    sparse = compute_leaderboard(history.assign(d=history["d"].where(is_present)), ["mean"])
    assert sparse.loc["d", ["rank", "coverage"]].tolist() == [1, pytest.approx(0.1, abs=0.02)]
    expected_scores = complete.loc["d", ["mae", "rmse"]].tolist()
    assert sparse.loc["d", ["mae", "rmse"]].tolist() == pytest.approx(expected_scores, rel=0.15)
    assert (sparse.drop("d")["coverage"] == 1).all()


def test_omitting_high_error_periods_does_not_improve_a_score():
    history, _ = make_one_step_tables(series=30, periods=100, noise=(1, 1, 1, 1.5))
    is_high_error = history["ds"] % 2 == 0
    history.loc[is_high_error, MODELS] += 9 * history.loc[is_high_error, MODELS].sub(history["y"], axis=0)
    sparse_history = history.assign(d=history["d"].mask(is_high_error), three_rows=history["y"].tail(3))
    complete = compute_leaderboard(history, ["mean"])
    sparse = compute_leaderboard(sparse_history, ["mean"])
    assert sparse.at["d", "mae"] == pytest.approx(complete.at["d", "mae"], rel=0.1)
    assert list(sparse.index[-2:]) == ["d", "three_rows"]


def test_intermittent_demand_is_ranked_by_rmsse():
    history, _ = make_one_step_tables(series=50)
    rng = np.random.default_rng(0)
    history = history.drop(columns=MODELS).assign(
        y=rng.poisson(0.35, len(history)), zero=0.0, rate=rng.normal(0.35, 0.02, len(history))
    )
    leaderboard = compute_leaderboard(history, ["mean"])
    assert leaderboard.columns[2] == "rmsse"
    assert leaderboard.index[-1] == "zero"
    assert leaderboard["mase"].idxmin() == "zero"


def test_against_adds_gaps_and_significance_overall_and_by_step():
    history, _ = make_backtest_tables(series=25, windows=12, noise=(1, 1, 9))
    leaderboard = compute_leaderboard(history, ["race"], against="mean", metric="mae")
    baseline_mae = leaderboard.at["mean", "mae"]
    assert sorted(leaderboard.index) == ["a", "b", "c", "mean", "race"]
    np.testing.assert_allclose(leaderboard["gap"], leaderboard["mae"] - baseline_mae, atol=1e-12)
    np.testing.assert_allclose(leaderboard["ratio"], leaderboard["mae"] / baseline_mae)
    assert leaderboard.at["race", "gap_high"] < 0 < leaderboard.at["c", "gap_low"]
    assert leaderboard.at["race", "dm_p"] < 0.05

    by_step = forecomb.compare(history, ["race"], against="mean", metric="mae", by_step=True)
    assert (by_step.query("method == 'mean'")["ratio"] == 1).all()
    assert (by_step.query("method == 'c'")["gap_low"] > 0).all()
    np.testing.assert_allclose(by_step.groupby("method")["mae"].mean()[leaderboard.index], leaderboard["mae"])
    assert by_step.groupby("step")["rank"].apply(list).tolist() == [[1, 2, 3, 4, 5]] * by_step["step"].max()


def test_progress_is_shown_only_after_the_delay_and_if_enabled(monkeypatch, capsys):
    history, _ = make_one_step_tables(series=2, periods=12)
    forecomb.compare(history, ["mean", "best"])
    assert "%|" not in capsys.readouterr().err
    monkeypatch.setattr("forecomb.progress._IN_LOG", (-1, 0))
    forecomb.compare(history, ["mean", "best"], progress=False)
    assert "%|" not in capsys.readouterr().err
    forecomb.compare(history, ["mean", "best"])
    stderr = capsys.readouterr().err
    assert "Methods: " in stderr
    assert "Replaying Best: " in stderr


@pytest.mark.parametrize(
    ("history", "options", "message"),
    [
        (make_backtest_tables(windows=1)[0], {}, "at least two cutoffs"),
        (make_one_step_tables()[0], {"methods": ["mean"], "window": 3}, "Unknown option 'window'"),
        (make_one_step_tables()[0], {"methods": []}, "at least one method"),
        (make_one_step_tables()[0], {"against": "medain"}, "Unknown benchmark 'medain'"),
        (make_one_step_tables()[0], {"against": "a", "metric": "wis", "methods": ["mean"]}, "'a' has no wis"),
        (make_one_step_tables()[0], {"figure_format": "gif"}, "figure_format"),
        (make_one_step_tables()[0], {"metric": "mad"}, "Unknown metric"),
        (make_one_step_tables()[0], {"loss": ["absolute"]}, "Unknown loss"),
    ],
)
def test_invalid_input_raises_with_its_cause(history, options, message):
    with pytest.raises(forecomb.InputError, match=message):
        forecomb.compare(history, **options)


def test_interrupt_in_one_method_cancels_the_other_methods(monkeypatch):
    monkeypatch.setenv("FORECOMB_THREADS", "2")
    fit_started, completed_fits = threading.Event(), []

    class SlowMethod:
        def fit(self, history):
            fit_started.set()
            time.sleep(0.05)
            completed_fits.append(history.n_rows)
            return {}

        def apply(self, state, rows):
            return combine_uniformly(rows)

    class InterruptedMethod(SlowMethod):
        def fit(self, history):
            fit_started.wait(timeout=10)
            raise KeyboardInterrupt

    history, _ = make_one_step_tables(periods=200)
    with pytest.raises(KeyboardInterrupt):
        forecomb.compare(history, [InterruptedMethod(), SlowMethod()])
    assert 0 < len(completed_fits) < 100
