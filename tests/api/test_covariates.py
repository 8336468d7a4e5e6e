"""Reading known, past and static covariates, and passing them to the models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from statsforecast.models import ARIMA

import forecomb
from forecomb.backtest.covariates.reading import attach_covariates
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series
from tests.backtest.fake_models import run_backtest

HORIZON = 4
HISTORY_WEEKS = 80
FUTURE_COLUMNS = ["item", "ds", "price", "display"]
DISPLAY_EFFECTS = {"none": 0, "shelf": 10, "door": 30}


def make_sales(items=("a", "b", "c")):
    """Return weekly sales that depend on price and display: the history, and the next `HORIZON` weeks."""
    rng, n_weeks = np.random.default_rng(0), HISTORY_WEEKS + HORIZON
    n_rows = len(items) * n_weeks
    table = pd.DataFrame(
        {
            "item": np.repeat(items, n_weeks),
            "ds": np.tile(pd.date_range("2023-01-02", periods=n_weeks, freq="W-MON"), len(items)),
            "price": rng.uniform(2, 4, n_rows).round(2),
            "display": rng.choice(list(DISPLAY_EFFECTS), n_rows),
            "visitors": rng.poisson(500, n_rows),
            "aisle": np.repeat(["dairy", "fruit", "dairy"][: len(items)], n_weeks),
        }
    )
    table["y"] = 200 - 25 * table.price + table.display.map(DISPLAY_EFFECTS) + rng.normal(size=n_rows)
    is_future = table.ds > table.ds[HISTORY_WEEKS - 1]
    return table[~is_future].reset_index(drop=True), table[is_future].reset_index(drop=True)


SALES, FUTURE_SALES = make_sales()
FUTURE_COVARIATES = FUTURE_SALES[FUTURE_COLUMNS]


def read_sales(sales=SALES, future=FUTURE_COVARIATES, covariates=None, **table_options):
    return attach_covariates(read_series(sales, TableOptions(**table_options)), HORIZON, future, covariates)


def forecast_sales(sales=SALES, **options):
    default_options = {"future": FUTURE_COVARIATES, "models": ["Naive2"], "origins": 0}
    return forecomb.forecast(sales, HORIZON, **default_options | options)


class LastRegressorModel:
    """Forecasts its last regressor, offset by any difference between the lengths of `X` and `y`."""

    def forecast(self, y, h, X=None, X_future=None):
        return {"mean": np.zeros(h) if X is None else X_future[:, -1] + len(X) - len(y)}


class InputSumModel:
    """Forecasts the sum of all its inputs, so that a change to any of them changes the forecast."""

    def forecast(self, y, h, covariates):
        inputs = (y, covariates.known, covariates.ahead, covariates.past, covariates.static)
        return {"mean": np.full(h, sum(np.nansum(values) for values in inputs))}


def test_columns_are_classified_as_known_past_or_static():
    covariates = read_sales().covariates
    assert covariates.known_names == ("display", "price", "month")
    assert covariates.calendar == {"month"}
    assert covariates.past_names == ("visitors",)
    assert covariates.static_names == ("aisle",)
    np.testing.assert_array_equal(covariates.ahead[:, :, 1].ravel(), FUTURE_SALES.price)
    np.testing.assert_array_equal(covariates.ahead[:, :, 2].ravel(), FUTURE_SALES.ds.dt.month)
    displays = np.array(covariates.categorical["display"])[covariates.known[:, 0].astype(int)]
    np.testing.assert_array_equal(displays, SALES.display)
    np.testing.assert_array_equal(covariates.past[:, 0], SALES.visitors)
    aisles = [covariates.categorical["aisle"][int(code)] for code in covariates.static[:, 0]]
    assert aisles == ["dairy", "fruit", "dairy"]
    assert read_sales(covariates=["aisle"]).covariates.past_names == ()
    assert read_sales(future=None, covariates=True).covariates.past_names == ("display", "price", "visitors")


def test_constant_column_with_leading_missing_values_is_not_static():
    covariates = read_sales(SALES.assign(delisted=np.where(SALES.ds > SALES.ds[70], 1, np.nan))).covariates
    assert covariates.past_names == ("delisted", "visitors")
    assert np.isnan(covariates.past[:71, 0]).all()


def test_all_formats_of_future_give_the_same_covariates(tmp_path):
    expected = read_sales().covariates.compute_digest()
    with_extra_rows = pd.concat(
        [SALES.assign(price=-1), FUTURE_SALES, FUTURE_SALES[:HORIZON].assign(item="new")]
    )
    shuffled = with_extra_rows.sample(frac=1, random_state=0)[[*FUTURE_COLUMNS, "y"]]
    csv_path = tmp_path / "plan.csv"
    FUTURE_COVARIATES.assign(ds=FUTURE_SALES.ds.dt.strftime("%d/%m/%Y")).to_csv(
        csv_path, sep=";", decimal=","
    )
    for future in (shuffled, pl.from_pandas(FUTURE_COVARIATES), csv_path):
        assert read_sales(future=future).covariates.compute_digest() == expected
    single_table = pd.concat([SALES, FUTURE_COVARIATES])
    assert read_sales(single_table, ["price", "display"]).covariates.compute_digest() == expected


def test_future_without_ids_applies_to_all_series_and_missing_label_is_a_category():
    dates = pd.concat([SALES, FUTURE_SALES]).ds.drop_duplicates()
    holidays = pd.DataFrame({"ds": dates, "holiday": np.where(np.arange(len(dates)) % 9 == 0, "fair", None)})
    covariates = read_sales(future=holidays).covariates
    assert covariates.categorical["holiday"] == ("fair", "")
    np.testing.assert_array_equal(covariates.ahead[:, :, 0], [[1, 0, 1, 1]] * 3)


def test_id_columns_are_static_and_missing_weeks_are_forward_filled():
    sales, future = SALES.drop(index=5).assign(store=7), FUTURE_COVARIATES.assign(store=7)
    covariates = read_sales(sales, future, id_col=["store", "item"]).covariates
    assert covariates.static_names == ("aisle", "item", "store")
    assert covariates.known[5, 1] == SALES.price[4]
    assert covariates.past[5, 0] == SALES.visitors[4]


@pytest.mark.parametrize("start", ["2024-03-28 20:00", "2024-10-24 20:00"])
def test_future_may_span_a_daylight_saving_transition(start):
    hours = pd.date_range(start, periods=60, freq="h", tz="Europe/Berlin")
    table = pd.DataFrame({"ds": hours, "y": 1.0, "load": hours.hour})
    history = read_series(table[:48])
    future_values = attach_covariates(history, 12, table[48:], None).covariates.ahead
    future_table = history.build_future_frame(12, {"load": future_values[0, :, 0]})
    assert future_table["load"].tolist() == table["load"][48:].tolist()


def test_future_without_a_time_column_is_read_in_row_order():
    covariates = read_sales(SALES[["item", "price", "y"]], FUTURE_SALES[["item", "price"]]).covariates
    np.testing.assert_array_equal(covariates.ahead.ravel(), FUTURE_SALES.price)


def test_extra_columns_are_ignored_without_future():
    options = {"future": None, "models": ["PooledLinear", "Naive", ARIMA()], "origins": 2, "jobs": 1}
    expected = forecast_sales(SALES[["item", "ds", "y"]], **options)
    pd.testing.assert_frame_equal(forecast_sales(**options), expected)


def test_statsforecast_model_receives_known_covariates_as_regressors():
    sales, future = (table.assign(vat=0.2, cents=100 * table.price) for table in make_sales(["a"]))
    series = read_sales(sales, future[[*FUTURE_COLUMNS, "vat", "cents"]])
    forecasts = run_backtest(series, [ARIMA((1, 0, 0))], horizon=HORIZON, origins=[0]).panel.forecasts[0]
    # The constant `vat` and the collinear `price` must be dropped, because ARIMA fails on them.
    regressors, future_regressors = (
        np.c_[table.cents, table.display == "shelf", table.display == "none"] for table in (sales, future)
    )
    expected = ARIMA((1, 0, 0)).forecast(
        sales.y.to_numpy(), HORIZON, X=regressors, X_future=future_regressors
    )
    np.testing.assert_allclose(forecasts, expected["mean"], atol=0.05)
    np.testing.assert_allclose(forecasts, future.y, atol=4)


def test_custom_model_receives_regressors_unless_covariates_is_false():
    models = [
        {"model": LastRegressorModel(), "max_history": 9},
        {"name": "NoCovariates", "model": LastRegressorModel(), "covariates": False},
    ]
    panel = run_backtest(read_sales(), models, horizon=HORIZON, origins=[0]).panel
    np.testing.assert_allclose(panel.forecasts, [FUTURE_SALES.price, np.zeros(len(FUTURE_SALES))])


@pytest.mark.parametrize("items", [("a",), ("a", "b", "c")])
def test_default_models_use_known_covariates(items):
    sales, future = make_sales(items)
    result = forecomb.forecast(sales, HORIZON, future=future[FUTURE_COLUMNS], jobs=1)
    assert np.abs(result.combined - future.y).mean() < 0.3 * np.abs(sales.y - sales.y.mean()).mean()


def test_backtest_uses_only_covariates_available_at_its_origin():
    rng, cutoff_index = np.random.default_rng(1), HISTORY_WEEKS - 1 - 6
    cutoff, horizon_end = SALES.ds[cutoff_index], SALES.ds[cutoff_index + HORIZON]
    perturbed_sales = SALES.assign(
        visitors=SALES.visitors.where(SALES.ds <= cutoff, rng.poisson(9000, len(SALES))),
        y=SALES.y.where(SALES.ds <= cutoff, rng.permutation(SALES.y)),
        price=SALES.price.where(SALES.ds <= horizon_end, 50),
        display=SALES.display.where(SALES.ds <= horizon_end, "a new category"),
    )
    models = [InputSumModel(), "PooledLinear", "PooledRegression", "ShrunkAR", ARIMA((1, 0, 0))]
    original, perturbed = (
        run_backtest(read_sales(sales), models, horizon=HORIZON, origins=[0, 3, 6, 9]).panel
        for sales in (SALES, perturbed_sales)
    )
    is_early = original.cutoff <= cutoff.value
    assert np.isfinite(original.forecasts).all()
    np.testing.assert_array_equal(perturbed.forecasts[:, is_early], original.forecasts[:, is_early])
    assert (perturbed.forecasts[:, ~is_early] != original.forecasts[:, ~is_early]).any(axis=1).all()


RUN_CONFIG = f"""
file = "sales.parquet"
horizon = {HORIZON}
future = ["price", "display"]
methods = ["mean"]
models = ["PooledLinear", {{name = "NoCovariates", model = "PooledLinear", covariates = false}}]
origins = 1
"""


@pytest.mark.parametrize("validation", [False, True])
def test_run_passes_known_covariates_of_the_scored_periods(tmp_path, validation):
    sales = pd.concat([SALES, FUTURE_SALES], ignore_index=True)
    sales_path, config_path = tmp_path / "sales.parquet", tmp_path / "shop.toml"
    sales.drop(index=len(sales) - 2).to_parquet(sales_path)
    config_path.write_text(RUN_CONFIG)
    options = {"out": tmp_path / "out", "data_dir": tmp_path, "validation": validation, "progress": False}
    smape = forecomb.run(config_path, **options).scores.set_index("method")["smape"]
    assert smape["PooledLinear"] < 0.25 * smape["NoCovariates"]
    sales.assign(price=sales.price.mask(sales.index == len(sales) - 1)).to_parquet(sales_path)
    with pytest.raises(forecomb.InputError, match="'price' is missing for series 'c'"):
        forecomb.run(config_path, **options)


@pytest.mark.parametrize("field_name", ["known", "ahead", "past", "static"])
def test_changed_covariates_invalidate_the_store(tmp_path, field_name):
    series = read_sales()
    changed_covariates = replace(
        series.covariates, **{field_name: getattr(series.covariates, field_name) + 1}
    )
    inputs = (series, series, replace(series, covariates=changed_covariates))
    results = [run_backtest(run_input, ["Naive2"], horizon=HORIZON, store=tmp_path) for run_input in inputs]
    assert [result.reused for result in results] == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"future": FUTURE_COVARIATES.drop(index=5)}, "'display' is missing for series 'b' at 2024-07-22"),
        (
            {"future": FUTURE_COVARIATES.assign(price=FUTURE_SALES.price.mask(FUTURE_SALES.index == 9))},
            "'price' is missing for series 'c'",
        ),
        ({"future": FUTURE_COVARIATES.assign(display=None)}, "'display' is missing for series 'a'"),
        ({"future": ["price"]}, "'price' is missing for series 'a'"),
        ({"future": FUTURE_COVARIATES.assign(price="cheap")}, "'cheap'"),
        ({"future": FUTURE_COVARIATES.assign(price=np.inf)}, "'price' is infinite"),
        ({"future": FUTURE_COVARIATES.assign(coupon=1)}, "'coupon' is known in advance"),
        ({"future": FUTURE_COVARIATES.drop(columns="ds")}, "needs a column 'ds'"),
        ({"future": FUTURE_COVARIATES.assign(ds=range(12))}, "integer periods"),
        ({"future": pd.concat([FUTURE_COVARIATES] * 2)}, "series 'a'"),
        ({"sales": SALES.assign(price=SALES.price.where(SALES.price > 3))}, "Give its past values too"),
        ({"covariates": ["visitor"]}, "Did you mean 'visitors'"),
        ({"covariates": ["y"]}, "no covariate"),
        ({"covariates": 3}, "covariates"),
    ],
)
def test_invalid_covariates_raise_with_their_cause(options, message):
    with pytest.raises(forecomb.InputError, match=message):
        forecast_sales(**options)


@pytest.mark.parametrize("id_columns", [["item"], []])
def test_target_is_inferred_as_the_column_that_is_not_a_covariate(id_columns):
    sales, future = (table[table["item"] == "a"] for table in make_sales())
    key_columns = [*id_columns, "ds"]
    sales = sales.rename(columns={"y": "units"})[[*key_columns, "price", "units"]]
    for options in ({"future": future[[*key_columns, "price"]]}, {"covariates": ["price"]}):
        result = forecomb.forecast(sales, h=HORIZON, models=["Naive"], jobs=1, **options)
        assert result["combined"].tolist() == [sales["units"].iloc[-1]] * HORIZON
