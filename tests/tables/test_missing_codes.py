"""Missing-value codes in raw series and covariates."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.errors import InputError, InputWarning
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series

DAYS = pd.date_range("2024-01-01", periods=60)


def make_table(replacements, mean=20.0, deviation=1.5):
    y = np.random.default_rng(0).normal(mean, deviation, len(DAYS))
    y[list(replacements)] = list(replacements.values())
    return pd.DataFrame({"ds": DAYS, "y": y})


@pytest.mark.parametrize(
    ("replacements", "mean", "deviation"),
    [
        ({7: -999}, 20, 1.5),
        ({7: -999}, 50_000, 5000),
        ({7: -9999, 59: -9999}, -5, 10),
        ({7: 9999}, 20, 1.5),
        ({7: 99999, 9: -999}, 1000, 50),
        ({7: 999.9, 8: 999.9}, 20, 1.5),
        ({7: -99.99, 30: -99.99}, 380, 5),
        ({7: np.float32(9.96921e36)}, 20, 1.5),
    ],
)
def test_codes_are_imputed_and_not_scored(replacements, mean, deviation):
    with pytest.warns(InputWarning, match="as a missing value"):
        series = read_series(make_table(replacements, mean, deviation)).series
    assert np.flatnonzero(series.bridged).tolist() == sorted(replacements)
    assert np.abs(series.y - mean).max() < 4 * deviation


@pytest.mark.parametrize(
    ("replacements", "mean", "deviation"),
    [
        ({7: 9500, 9: -950}, 20, 1.5),
        ({7: 999, 9: 870, 20: 1240}, 20, 1.5),
        ({7: -999, 8: -999}, -900, 100),
        ({7: -999}, 0, 300),
        ({7: 9999}, 9000, 50),
        ({7: 99}, 3, 1),
    ],
)
def test_spikes_and_negative_values_remain_data(replacements, mean, deviation):
    table = make_table(replacements, mean, deviation)
    np.testing.assert_array_equal(read_series(table).series.y, table["y"])


def test_ambiguous_code_raises_until_missing_codes_is_set():
    table = make_table({7: 999})
    with pytest.raises(InputError, match=r"999 for the series at 2024-01-08.*missing_codes"):
        read_series(table)
    assert read_series(table, TableOptions(missing_codes="none")).series.y[7] == 999
    with pytest.warns(InputWarning, match="Read 999"):
        assert read_series(table, TableOptions(missing_codes="-1,999")).series.bridged[7]


def test_invalid_missing_codes_raises():
    with pytest.raises(InputError, match="must be numbers or 'none'"):
        TableOptions(missing_codes="auto")


@pytest.mark.filterwarnings("ignore::forecomb.InputWarning")
def test_codes_at_the_ends_neither_misdate_the_forecast_nor_become_zeros():
    result = forecomb.forecast(make_table({0: -999, 59: -999}), 1, fill=0, models=["Naive"], jobs=1)
    assert result["ds"].tolist() == [pd.Timestamp("2024-03-01")]
    assert result["combined"].item() == pytest.approx(20, abs=5)


def test_code_in_a_future_covariate_is_missing():
    table = make_table({}).assign(price=np.r_[np.arange(59) % 3 + 1, -999])
    with pytest.warns(InputWarning), pytest.raises(InputError, match="future value of 'price' is missing"):
        forecomb.forecast(table[:59], 1, future=table[59:].drop(columns="y"), jobs=1)
