"""`forecast` returns, reports or refuses every series and category of its input."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.errors import InputError, InputWarning
from forecomb.tables.raw import read_series

WEEKS = pd.date_range("2024-01-05", periods=42, freq="W-FRI")
OPTIONS = {"models": ["Naive"], "jobs": 1}


def make_sales(lengths, periods=WEEKS):
    return pd.concat(
        pd.DataFrame({"unique_id": name, "ds": periods[:length], "y": 10.5 + np.arange(length) % 3})
        for name, length in lengths.items()
    )


def make_promotions():
    promotion = np.random.default_rng(0).choice(["none", "TV"], 40)
    return pd.DataFrame({"ds": WEEKS[:40], "promotion": promotion, "y": 200.0 + 200 * (promotion == "TV")})


@pytest.mark.parametrize("freq", ["h", "D", "B", "W-FRI", "MS", "ME", "QS"])
def test_fill_extends_every_series_to_the_last_period(freq):
    periods = pd.date_range("2020-01-01", periods=31, freq=freq)
    with pytest.warns(InputWarning, match="filled with 0"):
        result = forecomb.forecast(make_sales({"a": 30, "b": 29, "c": 28}, periods), 1, fill=0, **OPTIONS)
    assert result["ds"].tolist() == [periods[30]] * 3
    assert result["combined"].tolist() == [12.5, 0, 0]


def test_series_that_ended_early_is_named():
    with pytest.warns(InputWarning, match=r"2 series end before.*'b', 'c'\."):
        forecomb.forecast(make_sales({"a": 40, "b": 39, "c": 20}), 2, **OPTIONS)


@pytest.mark.filterwarnings("error::forecomb.InputWarning")
def test_series_on_another_weekday_has_not_ended():
    sales = pd.concat([make_sales({"a": 40}), make_sales({"b": 40}, WEEKS - np.timedelta64(3, "D"))])
    assert len(forecomb.forecast(sales, 1, **OPTIONS)) == 2


def test_series_that_is_only_in_future_is_named():
    table = make_sales({"a": 42, "launch": 42}).assign(price=lambda table: table["y"] / 2)
    sales = table[(table["ds"] < WEEKS[40]) & (table["unique_id"] == "a")]
    with pytest.warns(InputWarning, match="no history.*'launch'"):
        forecomb.forecast(sales, 2, future=table.drop(columns="y"), **OPTIONS)


def test_future_category_is_matched_whatever_its_case():
    future = pd.DataFrame({"ds": WEEKS[40:], "promotion": ["tv", "None"]})
    result = forecomb.forecast(make_promotions(), 2, future=future, models=["PooledRegression"], jobs=1)
    assert result["combined"].tolist() == pytest.approx([400, 200], rel=0.05)


def test_future_category_that_the_history_lacks_raises():
    future = pd.DataFrame({"ds": WEEKS[40:], "promotion": ["TV", "radio"]})
    with pytest.raises(InputError, match=r"'promotion' is 'radio'.*'TV', 'none'"):
        forecomb.forecast(make_promotions(), 2, future=future, **OPTIONS)


def test_covariate_that_first_changes_in_future_is_named():
    future = pd.DataFrame({"ds": WEEKS[40:], "discount": [0, 0.2]})
    with pytest.warns(InputWarning, match="'discount' is 0 throughout"):
        forecomb.forecast(make_sales({"a": 40}).assign(discount=0), 2, future=future, **OPTIONS)


@pytest.mark.parametrize("name", ["average", "total"])
def test_series_with_the_same_sum_as_its_neighbors_is_no_total(name):
    level, season = np.linspace(380, 400, 40), np.tile([50, -50], 20)
    for columns in (
        {name: level + season / 100, "adjusted": level},
        {name: level + season, "north": level / 3, "south": 2 * level / 3},
    ):
        assert set(read_series(pd.DataFrame({"ds": WEEKS[:40], **columns})).series.ids) == set(columns)


def test_season_length_has_a_limit():
    with pytest.raises(InputError, match=r"season_length.*1,000,000"):
        forecomb.forecast(make_sales({"a": 40}), 2, season_length=1_000_001)


@pytest.mark.parametrize(("lag", "has_global_models"), [(0, False), (2, True)])
def test_past_only_covariate_extends_the_pool_only_if_it_leads(lag, has_global_models):
    orders = np.random.default_rng(0).normal(100, 10, 42)
    sales = pd.DataFrame({"ds": range(40), "y": orders[:40], "orders": orders[lag : lag + 40]})
    models = ["Naive", {"model": "ShrunkAR", "only": "covariates"}]
    _, weights = forecomb.forecast(sales, 2, covariates=True, models=models, jobs=1, return_weights=True)
    assert ("ShrunkAR" in set(weights["model"])) == has_global_models
