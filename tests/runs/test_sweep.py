"""The sweep, compared with a direct implementation of the companion study's formulas."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import nnls

from forecomb import InputError, race
from forecomb.runs.config import SweepConfig, find_config, load_config
from forecomb.runs.m4.sweep import draw_split, predict_held_out, run_trials
from forecomb.runs.record import open_run
from tests.backtest.fake_models import make_random_walks, run_backtest
from tests.runs import helpers

METHODS = load_config(find_config("m4-study")).build_methods()
SWEEP = SweepConfig(held_out=10, sizes=[4, 15], draws=2)


@pytest.fixture
def split():
    rng = np.random.default_rng(0)
    series = make_random_walks(rng.integers(10, 30, 30))
    series = replace(series, y=series.y * rng.uniform(1, 100, 30).repeat(series.lengths))
    rows = run_backtest(
        series, ["Naive", "RandomWalkWithDrift", "HistoricAverage"], horizon=6, origins=[0]
    ).panel
    y = rows.forecasts.mean(axis=0) * rng.normal(1, 0.02, rows.n_rows)
    return draw_split(replace(rows, y=y), SWEEP, rng)


def test_study_methods_match_reference_formulas(split):
    fitting_series = split.training[:15]
    stacked = split.rows.select(fitting_series)
    levels = np.repeat([np.abs(stacked.series.values(index)).mean() for index in range(15)], 6)
    y, forecasts = stacked.y / levels, stacked.forecasts / levels
    covariance = np.cov(y - forecasts, aweights=0.5 ** (np.arange(89, -1, -1) / 60))
    variances = np.diag(covariance)
    expected_by_method = {
        "mean": np.ones(3),
        "min_variance": np.linalg.pinv(np.cov(y - forecasts)).sum(axis=1),
        "nnls": nnls(forecasts.T, y)[0],
        "signed_race": race.tilt(1 / variances, covariance / np.sqrt(np.outer(variances, variances))),
    }
    for name, method in METHODS.items():
        weights = predict_held_out(method, *split.build_panels(fitting_series))[1].weights.T
        expected = expected_by_method.get(name, weights[0])
        np.testing.assert_allclose(
            weights, np.tile(expected / expected.sum(), (60, 1)), atol=1e-6, err_msg=name
        )


@pytest.mark.parametrize("name", METHODS)
def test_held_out_series_do_not_affect_weights(split, name):
    rows, rng = split.rows, np.random.default_rng(1)

    def scramble(values, series_index):
        return values * np.where(np.isin(series_index, split.held_out), rng.uniform(0.2, 5, values.shape), 1)

    series = replace(rows.series, y=scramble(rows.series.y, np.arange(30).repeat(rows.series.lengths)))
    scrambled_rows = replace(
        rows, y=scramble(rows.y, rows.owner), forecasts=scramble(rows.forecasts, rows.owner), series=series
    )
    before, after = (
        predict_held_out(METHODS[name], *variant.build_panels(split.training[:8]))[1]
        for variant in (split, replace(split, rows=scrambled_rows))
    )
    np.testing.assert_array_equal(before.weights, after.weights)
    assert not np.allclose(before.values, after.values)


def test_trials_score_only_held_out_series(split):
    trials = run_trials(split, METHODS, SWEEP, np.random.default_rng(0))
    held_out = split.rows.select(split.held_out)
    mean = held_out.forecasts.mean(axis=0)
    assert sorted([*split.held_out, *split.training]) == list(range(30))
    assert len(trials) == 2 * 2 * len(METHODS)
    expected = (200 * abs(held_out.y - mean) / (held_out.y + mean)).mean()
    np.testing.assert_allclose(trials.query("method == 'mean'")["smape"], expected)
    assert trials.query("method == 'min_variance'")["smape"].nunique() == 4


def test_dated_and_undated_series_give_the_same_trials(split):
    rows = split.rows
    undated, dated = (
        run_trials(replace(split, rows=replace(rows, dated=dated)), METHODS, SWEEP, np.random.default_rng(0))
        for dated in (False, True)
    )
    np.testing.assert_allclose(dated["smape"], undated["smape"])


def test_sweep_on_subset_reports_its_extent(tmp_path, monkeypatch):
    helpers.write_fake_m4(tmp_path, monkeypatch)
    for path in (tmp_path / "data" / "m4" / "datasets").glob("Yearly-*"):
        path.write_text("".join(path.read_text().splitlines(True)[:-1]))
    text = (
        f'dataset = "m4"\ngroups = ["Yearly"]\nsample = 10\norigins = 0\nmodels = {helpers.MODELS}\n[sweep]\n'
    )
    (config := tmp_path / "study.toml").write_text(text + "held_out = 6\nsizes = [2, 4]\ndraws = 3")
    run = helpers.run_config(tmp_path, config)
    assert all("10 of a subset of 11 series" in text for text in (repr(run), run.report.read_text("utf-8")))
    assert (run.scores["n_series"] == 6).all() and run.published("Yearly").empty
    assert (run.folder / "figures" / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert repr(open_run(run.folder)) == repr(run)
    config.write_text(text)
    with pytest.raises(InputError, match=r"holds out 200 series .* only 10"):
        helpers.run_config(tmp_path, config)
