"""Methods on whole distributions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import forecomb
from forecomb.data.forecast_types import QuantileForecasts
from forecomb.distributions.model_quantiles import prepare_model_quantiles
from forecomb.distributions.pooling import pool_by_median, pool_by_mixture
from forecomb.methods.registry import make_method
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.scoring.losses import Pinball
from tests.synthetic_panels import get_shared_path, make_panel_from_arrays

LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)
Z = stats.norm.ppf(LEVELS)
FORMS = ["auto", "race", "median", "quantile_mean", "quantile_median", "linear_pool", "crps_learning"]
every_form = pytest.mark.parametrize("method", FORMS)


def with_quantiles(panel, quantiles, levels=LEVELS):
    return replace(
        panel,
        forecasts=quantiles[levels.index(0.5)].copy(),
        forecast_type=QuantileForecasts(),
        levels=levels,
        quantiles=quantiles,
    )


def normal_pool(noise=(0.5, 1.0, 3.0), width=1.0, series=30, periods=30, seed=0, surprise=None, **more):
    """Each model sees the truth with some noise, and gives `width` times the spread that it should."""
    rng = np.random.default_rng(seed)
    truth = 100 + rng.normal(size=(series, periods)).cumsum(axis=1)
    y = truth + (surprise or rng.normal)(size=truth.shape)
    noise = np.array(noise)[:, None]
    panel = make_panel_from_arrays(y, truth.ravel() + noise * rng.normal(size=(len(noise), y.size)), **more)
    return with_quantiles(panel, panel.forecasts + width * np.hypot(noise, 1) * Z[:, None, None])


def replayed(panel, method="auto", levels=LEVELS, **options):
    return predict_rows(fit_pipeline(make_method(method, options), panel), panel, levels=levels)


def wis(panel, quantiles, since=10):
    errors, levels = (panel.y - quantiles)[:, panel.ds >= since], np.array(LEVELS)[:, None]
    return 2 * np.maximum(levels * errors, (levels - 1) * errors).mean()


def shares_below(panel, quantiles, since=15):
    return (panel.y <= quantiles)[:, panel.ds >= since].mean(axis=1)


def long_table(panel):
    level, model, row = np.nonzero(~np.isnan(panel.quantiles))
    keys = {"unique_id": panel.ids[panel.owner][row], "ds": panel.ds[row], "cutoff": panel.cutoff[row]}
    values = {"quantile": np.array(panel.levels)[level], "value": panel.quantiles[level, model, row]}
    return pd.DataFrame({**keys, "model": np.array(panel.models)[model], **values, "y": panel.y[row]})


def test_the_linear_pool_is_the_mixture_of_the_distributions():
    levels = tuple(np.arange(1, 200) / 200)
    means, spreads, weights = np.array([0.0, 3, 10]), np.array([1, 2, 0.5]), np.array([0.5, 0.3, 0.2])
    quantiles = (means + spreads * stats.norm.ppf(levels)[:, None])[..., None]
    members = prepare_model_quantiles(with_quantiles(make_panel_from_arrays([0], means), quantiles, levels))
    exact = [
        optimize.brentq(lambda x, level=level: weights @ stats.norm.cdf(x, means, spreads) - level, -20, 20)
        for level in LEVELS
    ]
    pooled = pool_by_mixture(members, weights[None])[np.searchsorted(levels, LEVELS), 0]
    np.testing.assert_allclose(pooled, exact, atol=0.01)


def test_the_linear_pool_keeps_point_masses():
    quantiles = np.array([[0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 2, 4, 6.0]]).T[..., None]
    members = prepare_model_quantiles(with_quantiles(make_panel_from_arrays([0], [0, 0]), quantiles))
    # The second model's 0.8 and 0.95 quantiles.
    expected = [0, 0, 0, 0, 0, 2 + 2 / 3, 4 + 4 / 3]
    np.testing.assert_allclose(pool_by_mixture(members, np.array([[0.5, 0.5]]))[:, 0], expected)


def test_the_weighted_median_is_the_median_of_repeated_models():
    panel, repeats = normal_pool(noise=(1, 2, 3, 1), series=3), np.array([1, 3, 2, 2])
    medians = pool_by_median(prepare_model_quantiles(panel), np.tile(repeats / 8, (panel.n_rows, 1)))
    np.testing.assert_allclose(medians, np.median(np.repeat(panel.quantiles, repeats, axis=1), axis=1))


@pytest.mark.parametrize(("method", "rule"), [("mean", np.mean), ("median", np.median)])
def test_the_plain_rules_work_level_by_level(method, rule):
    panel = normal_pool(noise=(1, 2, 3, 9), series=3)
    np.testing.assert_allclose(replayed(panel, method).quantiles, rule(panel.quantiles, axis=1))


def test_crossed_missing_and_point_only_quantiles_are_completed():
    full = 10 + 2 * Z
    outer = np.where(np.isin(LEVELS, (0.1, 0.9)), full, np.nan)
    quantiles = np.array([full[::-1], outer, np.full(7, np.nan)]).T[..., None]
    panel = replace(make_panel_from_arrays([0], [10, 10, 13]), levels=LEVELS, quantiles=quantiles)
    members = prepare_model_quantiles(panel)
    np.testing.assert_allclose(members.quantiles[0], [full, full, full + 3])
    assert members.has_quantiles.tolist() == [[True, True, False]]


@pytest.mark.parametrize("method", ["auto", "race", "best", "inverse_loss", "linear_pool"])
def test_models_with_equal_medians_are_told_apart_by_their_spread(method):
    panel = normal_pool(noise=(0.5,))
    reach = (panel.quantiles - panel.forecasts) * np.array([1, 6, 0.05])[:, None]
    panel = with_quantiles(replace(panel, models=("right", "vague", "wrong")), panel.forecasts + reach)
    assert replayed(panel, method).weights[0, panel.ds == 29].mean() > 0.45


def test_the_race_on_one_levels_pinball_loss():
    panel = normal_pool(noise=(0.5, 0.5))
    panel.quantiles[4:, 0] += 3
    panel.quantiles[:3, 1] -= 3
    low, high = (replayed(panel, "race", loss=Pinball(level)).weights[:, -1] for level in (0.1, 0.9))
    assert low[0] > 0.8 and high[1] > 0.8


def test_crps_learning_takes_each_tail_from_the_model_that_has_it_right():
    panel = normal_pool(noise=(0.1, 0.1), periods=40)
    right = wis(panel, panel.quantiles.mean(axis=1))
    panel.quantiles[4:, 0] += 3
    panel.quantiles[:3, 1] -= 3
    by_level, as_one = (
        wis(panel, replayed(panel, "crps_learning", smoothing=s).quantiles) for s in (0.1, 99)
    )
    assert by_level < 1.02 * right and as_one > 1.2 * right


@every_form
@pytest.mark.parametrize("dated", [False, True])
def test_nothing_after_an_origin_changes_its_quantiles(method, dated):
    panel = normal_pool(series=12, periods=20, width=0.4, dated=dated)
    panel = replace(panel, cutoff=panel.ds - 2, step=panel.step + 1)
    early = panel.cutoff <= 12
    changed = with_quantiles(panel, np.where(early, panel.quantiles, 3 * panel.quantiles[:, ::-1]))
    before, after = (replayed(p, method) for p in (panel, replace(changed, y=panel.y + 50 * (panel.ds > 12))))
    np.testing.assert_allclose(before.quantiles[:, early], after.quantiles[:, early], rtol=1e-12)
    np.testing.assert_allclose(before.weights[:, early], after.weights[:, early], rtol=1e-12)


@every_form
def test_messy_quantiles_give_ordered_ones_near_the_data(method):
    panel, rng = normal_pool(noise=(1, 1, 1, 1, 1, 1), series=8), np.random.default_rng(1)
    clean = wis(panel, replayed(panel, method).quantiles)
    quantiles = panel.quantiles.copy()
    quantiles[:, 0] = quantiles[::-1, 0]
    quantiles[[0, 2, 4, 6], 1] = np.nan
    quantiles[[0, 1, 2, 4, 5, 6], 2] = np.nan
    quantiles[:, 3, rng.random(panel.n_rows) < 0.3] = np.nan
    quantiles[:, 4, rng.random(panel.n_rows) < 0.1] *= 1e28
    quantiles[6, 5, rng.random(panel.n_rows) < 0.1] = rng.choice([1e30, np.inf])
    blend = replayed(with_quantiles(panel, quantiles), method)
    assert (np.diff(blend.quantiles, axis=0) >= 0).all()
    assert wis(panel, blend.quantiles) < 1.1 * clean
    np.testing.assert_allclose(blend.weights.sum(axis=0), 1)


def test_one_absurd_outcome_is_soon_forgotten():
    panel = normal_pool()
    spoiled = replace(panel, y=np.where(np.arange(panel.n_rows) == 5, 1e30, panel.y))
    assert wis(panel, replayed(spoiled).quantiles) < 1.01 * wis(panel, replayed(panel).quantiles)


def test_auto_is_close_to_the_ideal_and_copies_do_not_move_it():
    panel = normal_pool(noise=(0.5, 0.7, 1, 3))
    score = wis(panel, replayed(panel).quantiles)
    assert score < min(wis(panel, own) for own in panel.quantiles.swapaxes(0, 1))
    copies = panel.quantiles[:, [2] * 5] + 0.005 * np.random.default_rng(1).normal(size=(5, panel.n_rows))
    crowded = replace(panel, models=tuple("abcdefghi"))
    crowded = with_quantiles(crowded, np.concatenate([panel.quantiles, copies], axis=1))
    assert wis(panel, replayed(crowded).quantiles) == pytest.approx(score, rel=0.005)


def test_auto_finds_each_series_own_best_model():
    panel = normal_pool(noise=(0.2, 5), periods=60)
    ideal = wis(panel, panel.quantiles[:, 0], since=30)
    swapped = with_quantiles(panel, np.where(panel.owner % 2, panel.quantiles, panel.quantiles[:, ::-1]))
    assert wis(panel, replayed(swapped).quantiles, since=30) < 1.05 * ideal


@pytest.mark.parametrize("width", [0.3, 3])
def test_auto_recalibrates_each_tail_on_its_own(width):
    skewed = np.random.default_rng(1).exponential
    panel = normal_pool(noise=(0.1, 0.1), width=width, series=200, surprise=skewed)
    np.testing.assert_allclose(shares_below(panel, replayed(panel).quantiles), LEVELS, atol=0.025)
    plain = replayed(panel, correct=False).quantiles
    assert wis(panel, plain) == pytest.approx(wis(panel, panel.quantiles.mean(axis=1)), rel=0.03)


def test_auto_corrects_a_bias_that_each_series_has_of_its_own():
    panel = normal_pool(series=100, periods=40)
    biased = replace(panel, y=panel.y + np.random.default_rng(1).normal(0, 2, 100)[panel.owner])
    assert wis(biased, replayed(biased).quantiles, since=20) < 1.1 * wis(panel, replayed(panel).quantiles, 20)


@every_form
def test_a_long_table_comes_back_long_and_updates_and_saves(method, tmp_path):
    table = long_table(normal_pool(series=4, periods=12))
    history, future = table[table["ds"] < 11], table[table["ds"] == 11].drop(columns="y")
    combiner = forecomb.Combiner(method).fit(history[history["ds"] < 8]).update(history[history["ds"] >= 8])
    result = combiner.predict(future)
    assert list(result) == ["unique_id", "ds", "cutoff", "quantile", "combined"]
    assert result["quantile"].tolist() == list(LEVELS) * 4
    pd.testing.assert_frame_equal(result, forecomb.combine(history, future, method, **combiner.settings_))
    used = combiner.explain(future).groupby("model")["weight"].mean()
    if method in ("auto", "race", "linear_pool", "crps_learning"):
        np.testing.assert_allclose(combiner.weights_.groupby("model")["weight"].mean(), used, atol=0.02)
    combiner.save(tmp_path / "saved.zip")
    pd.testing.assert_frame_equal(forecomb.Combiner.load(tmp_path / "saved.zip").predict(future), result)


@pytest.mark.parametrize("method", ["ols", "min_variance", "ridge"])
def test_a_method_without_a_quantile_form_says_so(method):
    table = long_table(normal_pool(series=4, periods=12))
    with pytest.warns(UserWarning, match=f"{method} has no quantile form"):
        result = forecomb.combine(table[table["ds"] < 11], table[table["ds"] == 11].drop(columns="y"), method)
    assert result.groupby("unique_id")["combined"].is_monotonic_increasing.all()


def test_auto_beats_a_hubs_official_ensemble():
    table = pd.read_parquet(get_shared_path("pools/flusight_2425.parquet"))
    result = forecomb.combine(table, table.drop(columns="y"))
    errors = result.join(table.groupby(["unique_id", "ds"])["y"].first(), on=["unique_id", "ds"]).eval(
        "y - combined"
    )
    assert 2 * (errors * (result["quantile"] - (errors < 0))).mean() < 0.93 * 100.51
