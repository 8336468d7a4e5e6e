"""`compare` scores exactly the forecasts that `combine` returns for the same rows."""

import numpy as np
import pytest

import forecomb
from forecomb.methods.registry import METHODS
from tests.synthetic_panels import make_backtest_tables

MODELS = ["a", "b", "c"]
CUTOFF_COUNT = 6
WARMUP_CUTOFF_COUNT = 3
# The quantile levels that `compare` scores for `level=80`, and the columns of `combine` that hold them.
QUANTILE_COLUMNS = {0.1: "combined-lo-80", 0.5: "combined-q-50", 0.9: "combined-hi-80"}


@pytest.fixture(scope="module")
def history():
    """A balanced panel whose series s0 is non-negative, while every model forecasts below 0 where it is 0."""
    table, _ = make_backtest_tables(series=3, windows=CUTOFF_COUNT, horizon=2, stride=2, noise=(1, 2, 3))
    is_demand = table["unique_id"] == "s0"
    errors = table.loc[is_demand, MODELS].sub(table.loc[is_demand, "y"], axis=0)
    demand = np.where(table.loc[is_demand, "ds"] % 3 == 0, 20.0, 0.0)
    table.loc[is_demand, "y"] = demand
    table.loc[is_demand, MODELS] = (-errors.abs()).add(demand, axis=0)
    return table


@pytest.fixture(scope="module")
def scored_rows(history):
    first_scored_cutoff = np.unique(history["cutoff"])[WARMUP_CUTOFF_COUNT]
    return history[history["cutoff"] >= first_scored_cutoff].reset_index(drop=True)


def test_scored_rows_include_negative_forecasts_that_are_clipped(history, scored_rows):
    is_negative = (scored_rows[MODELS] < 0).all(axis=1)
    result = forecomb.combine(history, scored_rows.drop(columns="y"), "mean")
    assert is_negative.any()
    assert (result.loc[is_negative, "combined"] == 0).all()


@pytest.mark.parametrize("level", [None, 80])
@pytest.mark.parametrize("method", METHODS)
def test_compare_scores_equal_the_scores_of_combine(history, scored_rows, method, level):
    leaderboard = forecomb.compare(history, [method], level=level, warmup=WARMUP_CUTOFF_COUNT / CUTOFF_COUNT)
    scores = leaderboard.set_index("method").loc[method]
    quantile_options = {} if level is None else {"level": level, "quantiles": 0.5}
    result = forecomb.combine(history, scored_rows.drop(columns="y"), method, **quantile_options)

    # The panel is balanced, so a mean over rows equals the mean over series of the per-series means.
    errors = scored_rows["y"] - result["combined"]
    series_rmse = np.sqrt((errors**2).groupby(scored_rows["unique_id"]).mean())
    assert scores["mae"] == pytest.approx(errors.abs().mean(skipna=False), rel=1e-9)
    assert scores["rmse"] == pytest.approx(series_rmse.mean(), rel=1e-9)
    if level is not None:
        quantile_levels = np.array(list(QUANTILE_COLUMNS))
        quantile_errors = scored_rows[["y"]].to_numpy() - result[list(QUANTILE_COLUMNS.values())].to_numpy()
        pinball_losses = quantile_errors * (quantile_levels - (quantile_errors < 0))
        assert scores["pinball"] == pytest.approx(pinball_losses.mean(), rel=1e-9)
