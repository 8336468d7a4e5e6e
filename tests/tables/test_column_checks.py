"""The checks that decide whether a numeric column is a model depend only on its first periods."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import InputWarning
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions

MODELS = ("ann", "bob", "cy")
KEYS = ["unique_id", "ds", "y"]


def make_table(series_count=1, period_count=100):
    rng = np.random.default_rng(0)
    series_index, period_index = np.divmod(np.arange(series_count * period_count), period_count)
    y = rng.normal(200, 10, len(series_index))
    forecasts = {name: y + rng.normal(0, 5, len(y)) for name in MODELS}
    return pd.DataFrame({"unique_id": series_index, "ds": period_index, "y": y, **forecasts})


@pytest.mark.parametrize("series_count", [1, 60])
@pytest.mark.parametrize("first_changed_period", [1, 4, 30])
@pytest.mark.parametrize("factor", [0, 0.01, 100])
@pytest.mark.parametrize("columns", [["ann"], ["y", "bob"]])
def test_later_rows_cannot_exclude_a_model(series_count, first_changed_period, factor, columns):
    table = make_table(series_count)
    table.loc[table.ds >= first_changed_period, columns] *= factor
    assert read_forecasts(table).panel.models == MODELS


@pytest.mark.parametrize("first_period", [0, 30])
def test_rows_after_the_first_periods_cannot_admit_a_column(first_period):
    table = make_table()
    table["extra"] = (table.ann * np.where(table.ds < first_period + 20, 0.01, 1)).where(
        table.ds >= first_period
    )
    with pytest.warns(InputWarning, match="so not used: 'extra'"):
        assert read_forecasts(table).panel.models == MODELS


@pytest.mark.parametrize("is_long", [False, True])
def test_copy_of_the_actuals_is_excluded_unless_selected(is_long):
    table = make_table(period_count=30)
    table["outlook"] = table.y
    table.loc[28:, "y"] = np.nan
    table.loc[28:, "outlook"] += 25
    expected = forecomb.combine(table.drop(columns="outlook"), level=80)
    table = table.melt(KEYS, var_name="model") if is_long else table
    with pytest.warns(InputWarning, match="equals the actuals.*'outlook'"):
        pd.testing.assert_frame_equal(forecomb.combine(table, level=80), expected)
        plan = read_forecasts(table).plan.with_options(models=None)
    assert read_forecasts(table[table.ds == 29], plan, partial=True).panel.models == MODELS
    assert "outlook" in read_forecasts(table, TableOptions(models=["ann", "outlook"])).panel.models


def test_naive_forecast_of_a_constant_series_is_not_a_copy():
    assert read_forecasts(make_table().assign(y=200.0, ann=200.0)).panel.models == MODELS
