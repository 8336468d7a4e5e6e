"""The error for duplicate rows names the column that differs, and the option that settles it."""

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series
from tests.tables.samples import make_history

DAYS = pd.date_range("2024-03-01", periods=12)
OPTIONS = TableOptions(id_col="unique_id")
EARLIER_DATES = [pd.Timestamp("2023-01-01"), pd.Timestamp("2023-02-01")]


def make_table(models=("a", "b"), **columns):
    """Return one series, repeated for each value of the one keyword argument."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"unique_id": "s", "ds": DAYS, "y": rng.normal(50, 3, 12)})
    table = table.merge(pd.DataFrame(columns), how="cross") if columns else table
    return table.assign(**{model: rng.normal(50, 3, len(table)) for model in models})


def melt_models(table):
    return table.melt([name for name in table if name not in ("a", "b")], var_name="model")


@pytest.mark.parametrize("reshape", [pd.DataFrame, melt_models])
@pytest.mark.parametrize(
    ("name", "values", "option", "setting"),
    [
        ("store", ["north", "south"], "id_col", "unique_id,store"),
        ("loaded", EARLIER_DATES, "cutoff_col", "loaded"),
        ("lag", [1, 2], "horizon_col", "lag"),
        ("alpha", [0.1, 0.9], "quantile_col", "alpha"),
        ("target", ["cases", "deaths"], "target", "cases"),
    ],
)
def test_suggested_option_settles_duplicate_forecasts(reshape, name, values, option, setting):
    table = reshape(make_table(**{name: values}))
    with pytest.raises(InputError, match=f"duplicate rows.*differ in '{name}'.*{option}=") as caught:
        read_forecasts(table, OPTIONS)
    assert repr(setting) in str(caught.value)
    options = TableOptions(**{"id_col": "unique_id", option: setting})
    assert read_forecasts(table, options).panel.models == ("a", "b")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"store": ["north", "south"]}, r"'store' \('north' and 'south'\).*id_col.*'unique_id,store'"),
        ({"updated": EARLIER_DATES}, "'updated'.*'as_of'"),
        ({"note": ["same", "same"]}, "identical"),
    ],
)
def test_duplicates_in_raw_series_and_actuals(columns, message):
    series = make_table(models=(), **columns)
    with pytest.raises(InputError, match=message):
        read_series(series, OPTIONS)
    with pytest.raises(InputError, match=message):
        read_forecasts(make_table().drop(columns="y"), OPTIONS, actuals=series)


@pytest.mark.parametrize("reshape", [pd.DataFrame, melt_models])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([make_table(), make_table()[:1].assign(y=1.5)]), r"differ in 'y'.*'1\.5'.*aggregate"),
    ],
)
def test_duplicates_that_no_option_settles(reshape, table, message):
    with pytest.raises(InputError, match=message):
        read_forecasts(reshape(table), OPTIONS)


def test_duplicates_in_a_table_with_a_column_per_series():
    with pytest.raises(InputError, match="differ in 'cutoff'"):
        read_series(make_table(cutoff=EARLIER_DATES).drop(columns=["unique_id", "y"]))


@pytest.mark.parametrize("layout", ["windows", "models", "levels"])
def test_one_row_with_a_misspelled_id_is_refused(tmp_path, layout):
    table = make_history(ids=("North", "South"), h=2, models=("a", "b"))
    if layout != "windows":
        table = melt_models(table)
    if layout == "levels":
        table = table.merge(pd.DataFrame({"quantile": [0.1, 0.5, 0.9]}), how="cross")
    table.loc[2, "unique_id"] = "NORTH"
    table.to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match="'NORTH' and 'North'"):
        read_forecasts(tmp_path / "table.csv")
