"""Losses and metrics, against their definitions and against utilsforecast."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import stats
from utilsforecast import losses as reference_losses

import forecomb
from forecomb.data.forecast_types import PointForecasts, QuantileForecasts
from forecomb.scoring.losses import AbsoluteError, PercentError, Pinball, SquaredError, resolve_loss
from forecomb.scoring.metrics import METRICS, PooledMetric, build_interval_metrics, resolve_metric
from tests.synthetic_panels import make_one_step_tables

MODELS = list("abcd")


@pytest.mark.parametrize("season_length", [1, 4])
@pytest.mark.parametrize("name", [name for name in METRICS if not isinstance(METRICS[name], PooledMetric)])
def test_every_per_series_metric_matches_utilsforecast(name, season_length):
    table, _ = make_one_step_tables(series=6, periods=40)
    raw_series, history = table[["unique_id", "ds", "y"]], table[table["ds"] > 20]
    leaderboard = forecomb.compare(
        history, ["mean"], metric=name, warmup=0, series=raw_series, season_length=season_length
    )
    reference_metric = getattr(reference_losses, name)
    if METRICS[name].scale is not None:
        reference_metric = partial(reference_metric, seasonality=season_length, train_df=raw_series)
    # The sMAPE of utilsforecast is a fraction of |y| + |f|, whereas M4's is a percentage of half that.
    expected = reference_metric(history[history["ds"] > 21], MODELS)[MODELS].mean() * (
        200 if name == "smape" else 1
    )
    np.testing.assert_allclose(leaderboard.set_index("method").loc[MODELS, name], expected)


def test_series_without_scale_is_excluded_and_counted():
    history, _ = make_one_step_tables(series=6)
    all_zero = history[history["unique_id"] == "s0"].assign(
        unique_id="all_zero", y=0.0, a=1e-7, b=0.2, c=1, d=0
    )
    leaderboards = [
        forecomb.compare(table, ["mean"], metric="rmsse")
        for table in (history, pd.concat([history, all_zero]))
    ]
    np.testing.assert_allclose(*(leaderboard[["rmsse", "mase"]] for leaderboard in leaderboards))
    assert [set(leaderboard["n_unscaled"]) for leaderboard in leaderboards] == [{0}, {1}]


def test_percent_error_handles_zero_nan_and_infinity():
    y, forecasts = np.array([0, 0, 100, -1, 1, 1.0]), np.array([[0, 5, 300, 1, np.nan, np.inf]])
    np.testing.assert_allclose(
        PercentError().compute_values(y, forecasts)[0], [0, 200, 100, 200, np.nan, 200]
    )


@pytest.mark.parametrize("loss", [AbsoluteError(), SquaredError(), PercentError(), Pinball(0.1)])
def test_loss_of_row_slice_equals_slice_of_loss(loss):
    y, *forecasts = np.random.default_rng(0).normal(10, 3, (4, 50))
    forecasts = np.array(forecasts)
    np.testing.assert_array_equal(
        loss.compute_values(y, forecasts, slice(5, 9)), loss.compute_values(y, forecasts)[:, 5:9]
    )


def test_default_metric_is_derived_from_loss():
    metric_names = [
        resolve_metric(None, loss)[0] for loss in (None, "squared", PercentError(), Pinball(0.9), np.hypot)
    ]
    assert metric_names == ["mase", "rmsse", "smape", "loss", "loss"]
    assert resolve_loss("absolute") != resolve_loss("squared")


@pytest.mark.parametrize("name", ["wis", "sql", "pinball"])
def test_quantile_metric_reduces_to_point_metric_without_levels(name):
    levels = (0.1, 0.5, 0.9)
    _, quantile_metric = resolve_metric(name, None, levels)
    _, point_metric = resolve_metric(name, None)
    assert (quantile_metric.forecast_types, quantile_metric.levels) == ((QuantileForecasts,), levels)
    assert (point_metric.forecast_types, point_metric.levels) == ((PointForecasts,), ())


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda y, forecasts: y - forecasts, "not -1"), (lambda y, forecasts: 0.0, r"expected shape \(2,\)")],
)
def test_invalid_custom_loss_raises_input_error(function, message):
    with pytest.raises(forecomb.InputError, match=message):
        resolve_loss(function).compute_values(np.zeros(2), np.ones((1, 2)))


def test_interval_metrics_match_their_definitions():
    y, bounds = np.array([5.0, 12, 1, 5]), np.array([[[2.0, 2, 2, np.nan]], [[10, 10, 10, 10]]])
    coverage, msis = (
        metric.loss.compute_values(y, bounds)[0] for metric in build_interval_metrics(95).values()
    )
    np.testing.assert_allclose(msis, [8, 8 + 40 * 2, 8 + 40, np.nan])
    np.testing.assert_array_equal(coverage, [100, 0, 0, np.nan])


def make_quantile_table(levels, periods=12):
    """Return a long table of normal quantiles from two models, one of which is overconfident."""
    table = make_one_step_tables(series=3, periods=periods, noise=(1, 2))[0].melt(
        ["unique_id", "ds", "y"], var_name="model"
    )
    table = table.merge(pd.Series(levels, name="quantile"), how="cross")
    return table.assign(value=table["value"] + stats.norm.ppf(table["quantile"]))


def test_quantile_scores_match_scoringrules_and_utilsforecast():
    levels = np.array([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975])
    table = make_quantile_table(levels)
    leaderboard = forecomb.compare(table, ["mean"], warmup=0).set_index("method")
    assert leaderboard.columns[2] == "wis"
    raw_series = table.drop_duplicates(["unique_id", "ds"])
    for model, model_rows in table[table["ds"] > 1].groupby("model"):
        wide = model_rows.pivot(index=["unique_id", "ds", "y"], columns="quantile", values="value")
        y, quantiles = wide.index.get_level_values("y").to_numpy(), wide.to_numpy()
        # Only the Numba implementation of scoringrules' WIS matches the definition.
        with scoringrules.config_context(numba=True):
            wis = scoringrules.weighted_interval_score(
                y, quantiles[:, 3], quantiles[:, :3], quantiles[:, :3:-1], 2 * levels[:3]
            )
        pinball = scoringrules.quantile_score(y[:, None], quantiles, levels)
        wide = wide.rename(columns=str).reset_index()
        scaled = reference_losses.scaled_mqloss(wide, {"m": list(map(str, levels))}, levels, 1, raw_series)[
            "m"
        ]
        coverage = 100 * ((quantiles[:, 1] <= y) & (y <= quantiles[:, 5]))
        expected = [wis.mean(), pinball.mean(), 2 * scaled.mean(), coverage.mean()]
        assert leaderboard.loc[model, ["wis", "pinball", "sql", "coverage_80"]].tolist() == pytest.approx(
            expected
        )


def test_compare_tests_quantile_scores_and_logs_unsupported_methods(caplog):
    with caplog.at_level("INFO", "forecomb"):
        leaderboard = forecomb.compare(
            make_quantile_table([0.1, 0.5, 0.9], 60), ["mean", "ols"], against="a"
        ).set_index("method")
    assert leaderboard.at["b", "gap_low"] > 0 and leaderboard.at["b", "wis_low"] < leaderboard.at["b", "wis"]
    assert "These methods have no form for quantiles: ols." in caplog.text


def test_compare_scores_calibrated_quantiles_of_point_forecasts():
    leaderboard = forecomb.compare(
        make_one_step_tables(series=20)[0], ["mean"], metric="pinball", level=80
    ).set_index("method")
    assert leaderboard.at["mean", "coverage_80"] == pytest.approx(80, abs=5)
    assert leaderboard["pinball"].notna().tolist() == [True, False, False, False, False]
