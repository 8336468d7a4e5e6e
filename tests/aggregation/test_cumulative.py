"""`cumulative=True`: points and quantiles of the sums over the first steps."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.stats import norm

import forecomb
from forecomb.scoring.losses import Pinball
from tests.synthetic_panels import (
    get_shared_path,
    make_backtest_tables,
    make_one_step_tables,
    make_vintage_tables,
)

KEYS = ["unique_id", "cutoff", "ds"]
OPTIONS = {"cumulative": True, "quantiles": [0.95]}


def sum_windows(table, column):
    return table.sort_values("ds").groupby(["unique_id", "cutoff"])[column].cumsum().sort_index()


def make_normal_table(is_random_walk, series_count=150, origin_count=12, horizon=6):
    """Return optimal forecasts of unit normal shocks, with windows that do not overlap."""
    shocks = np.random.default_rng(0).normal(size=(series_count, horizon * origin_count + 1))
    y = 100 + (shocks.cumsum(axis=1) if is_random_walk else shocks)
    series, origin, step = np.indices((series_count, origin_count, horizon)).reshape(3, -1)
    cutoff, ds = origin * horizon, origin * horizon + step + 1
    optimum = y[series, cutoff] if is_random_walk else 100.0
    columns = {"unique_id": series, "cutoff": cutoff, "ds": ds, "y": y[series, ds]}
    return pd.DataFrame({**columns, "a": optimum + 0.1, "b": optimum - 0.1})


def test_points_are_running_sums_in_the_row_order_of_the_input():
    history, _ = make_backtest_tables()
    rows = history.drop(columns="y").sample(frac=1, random_state=0)
    steps, sums = (forecomb.combine(history, rows, cumulative=flag) for flag in (False, True))
    np.testing.assert_allclose(sums["combined"], sum_windows(steps, "combined"))


@pytest.mark.parametrize("is_random_walk", [False, True])
def test_quantiles_match_the_closed_form(is_random_walk):
    table = make_normal_table(is_random_walk)
    table.loc[table["cutoff"] == table["cutoff"].max(), "y"] = np.nan
    result = forecomb.combine(table, method="mean", **OPTIONS)
    margins = (result["combined-q-95"] - result["combined"]).groupby(result["ds"]).mean()
    variances = np.cumsum(np.arange(1, 7) ** 2) if is_random_walk else np.arange(1, 7)
    np.testing.assert_allclose(margins, norm.ppf(0.95) * np.sqrt(variances), rtol=0.12)


@pytest.mark.parametrize("name", ["orange_juice", "groceries"])
@pytest.mark.parametrize("loss", [None, "squared"])
def test_service_level_on_real_pools(name, loss):
    table = pd.read_parquet(get_shared_path(f"pools/{name}.parquet"))
    cutoffs = np.unique(table["cutoff"])
    rows = table[table["cutoff"] >= cutoffs[len(cutoffs) // 4]]
    result = forecomb.combine(table, rows.drop(columns="y"), loss=loss, **OPTIONS).merge(rows[[*KEYS, "y"]])
    assert (sum_windows(result, "y") <= result["combined-q-95"]).mean() == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("origin", [14, 16, 18])
def test_a_sum_is_unknown_until_its_last_step(origin):
    history, _ = make_backtest_tables()
    rows = history[history["cutoff"] == origin].drop(columns="y")
    expected = forecomb.combine(history[history["ds"] <= origin], rows, "inverse_loss", **OPTIONS)
    history.loc[history["ds"] > origin, "y"] *= 1.5
    assert_frame_equal(forecomb.combine(history, rows, "inverse_loss", **OPTIONS), expected)


def test_sums_longer_than_any_known_one_have_no_quantiles():
    history, _ = make_backtest_tables()
    with pytest.warns(forecomb.InputWarning, match="16 row.s. have no quantiles"):
        result = forecomb.combine(history, history.query("cutoff == 12").drop(columns="y"), "mean", **OPTIONS)
    assert (result["combined-q-95"].isna() == (result["ds"] > 14)).all()


def test_history_rows_after_a_missing_actual_are_not_sums():
    table = make_normal_table(False, series_count=20)
    table.loc[(table["cutoff"] == 66) | (table["ds"] % 6 == 3), "y"] = np.nan
    with pytest.raises(forecomb.InputError, match=r"sum of 6 step.* all its actuals has 2"):
        forecomb.combine(table, method="mean", **OPTIONS)


@pytest.mark.parametrize("dated", [False, True])
@pytest.mark.parametrize("has_cutoff", [False, True])
def test_a_missing_step_is_an_error(dated, has_cutoff):
    history, future = make_backtest_tables(dated=dated)
    if has_cutoff:
        future["cutoff"] = history["ds"].max()
    with pytest.raises(forecomb.InputError, match=r"series 's1' at .* lacks step 2"):
        forecomb.combine(history, future.drop(index=5), "mean", cumulative=True)


@pytest.mark.parametrize("dated", [False, True])
def test_a_history_without_cutoffs_gives_points_but_no_quantiles(dated):
    history, future = make_one_step_tables(dated=dated)
    expected = future[list("abcd")].mean(axis=1).groupby(future["unique_id"]).cumsum()
    result = forecomb.combine(pd.concat([history, future]), method="mean", cumulative=True)
    np.testing.assert_allclose(result["combined"], expected)
    with pytest.raises(forecomb.InputError, match="cutoff column"):
        forecomb.combine(history, future, "mean", **OPTIONS)
    with pytest.raises(forecomb.InputError, match="lacks step 2"):
        forecomb.combine(history, future.drop(index=1), "mean", cumulative=True)
    with pytest.raises(forecomb.InputError, match="has no cutoffs"):
        forecomb.compare(history, ["mean"], cumulative=True)


def test_default_rows_include_the_earlier_steps_of_their_windows():
    history, _ = make_backtest_tables()
    history.loc[history["ds"] > 22, "y"] = np.nan
    expected = history.query("cutoff == 20").assign(mean=history[list("abcd")].mean(axis=1))
    result = forecomb.combine(history, method="mean", cumulative=True)
    np.testing.assert_allclose(result["combined"], sum_windows(expected, "mean"))


def test_sums_start_after_the_delay():
    history, _ = make_backtest_tables()
    rows = history.query("cutoff == 20").drop(columns="y")
    delayed = forecomb.combine(history, rows, "mean", delay=2, **OPTIONS)
    undelayed = forecomb.combine(history, rows, "mean", **OPTIONS)
    np.testing.assert_allclose(delayed["combined"], undelayed["combined"])
    assert (delayed["combined-q-95"] > delayed["combined"]).all()


def test_pinball_loss_gives_the_quantile_of_the_sum():
    history, future = make_backtest_tables()
    result = forecomb.combine(history, future, "inverse_loss", loss=Pinball(0.95), **OPTIONS)
    np.testing.assert_allclose(result["combined"], result["combined-q-95"])


def test_compare_scores_the_sums_of_methods_and_models():
    history, _ = make_backtest_tables()
    scores = forecomb.compare(history, ["mean"], cumulative=True, warmup=0.5).set_index("method")["mae"]
    rows = history.query("cutoff >= 16").assign(mean=history[list("abcd")].mean(axis=1))
    for name in ("mean", "a"):
        expected = (sum_windows(rows, name) - sum_windows(rows, "y")).abs().mean()
        assert scores[name] == pytest.approx(expected)


def test_compare_ranks_the_sums_of_quantile_forecasts_as_points():
    history, _ = make_backtest_tables(noise=(1.0, 2.0))
    for model in "ab":
        history = history.assign(**{f"{model}-q-{10 * i}": history[model] + i - 5 for i in (1, 5, 9)})
    scores = forecomb.compare(history, ["mean"], cumulative=True)
    assert "wis" not in scores
    assert scores["mase"].is_monotonic_increasing


def test_saved_and_updated_combiner_equals_one_fit(tmp_path):
    history, future = make_backtest_tables()
    forecomb.Combiner("mean", cumulative=True).fit(history.query("ds <= 19")).save(tmp_path / "c.zip")
    combiner = forecomb.Combiner.load(tmp_path / "c.zip").update(history.query("ds > 19"))
    expected = forecomb.combine(history, future, "mean", **OPTIONS)
    assert_frame_equal(combiner.predict(future, quantiles=[0.95]), expected)
    assert_frame_equal(combiner.predict(future, cumulative=False), forecomb.combine(history, future, "mean"))


def test_later_versions_of_actuals_do_not_change_a_sum():
    table, versions = make_vintage_tables()
    rows = table[table["cutoff"] == np.unique(table["cutoff"])[8]]
    options = {"method": "inverse_loss", "issue_date_col": "due", **OPTIONS}
    published = versions[versions["as_of"] <= rows["due"].iloc[0]]
    expected = forecomb.combine(table, rows, actuals=published, **options)
    assert expected["combined-q-95"].notna().all()
    assert_frame_equal(forecomb.combine(table, rows, actuals=versions, **options), expected)


def test_forecast_sums_the_horizon():
    sales = pd.DataFrame({"ds": range(60), "y": np.random.default_rng(0).poisson(20, 60)})
    options = {"h": 4, "models": ["Naive", "HistoricAverage"], "jobs": 1}
    steps, sums = forecomb.forecast(sales, **options), forecomb.forecast(sales, **options, **OPTIONS)
    np.testing.assert_allclose(sums["combined"], steps["combined"].cumsum())
    assert (sums["combined-q-95"] > sums["combined"]).all()
    assert sums["combined-q-95"].is_monotonic_increasing


def test_forecast_sums_only_the_days_on_which_a_series_is_open():
    days = pd.date_range("2024-01-01", periods=140)
    sales = pd.concat(
        pd.DataFrame({"unique_id": name, "ds": dates, "y": np.random.default_rng(0).poisson(20, len(dates))})
        for name, dates in {"daily": days, "closed on Wednesday": days[days.dayofweek != 2]}.items()
    )
    options = {"h": 7, "models": ["Naive", "HistoricAverage"], "jobs": 1}
    steps, sums = forecomb.forecast(sales, **options), forecomb.forecast(sales, **options, **OPTIONS)
    assert steps["ds"].nunique() == 8
    np.testing.assert_allclose(sums["combined"], steps.groupby("unique_id")["combined"].cumsum())


def test_sales_of_zero_or_one_are_not_probabilities():
    table = make_normal_table(False, series_count=20).assign(a=0.1, b=0.3)
    table["y"] = (table["y"] > 100.8).astype(float).where(table["cutoff"] < 66)
    result = forecomb.combine(table, method="mean", **OPTIONS)
    assert result["combined"].max() == pytest.approx(1.2)


def test_cumulative_must_be_a_bool():
    with pytest.raises(forecomb.InputError, match="cumulative must be true or false"):
        forecomb.Combiner(cumulative="yes")
