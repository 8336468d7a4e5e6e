"""Joining a separate table of actuals, and tables whose periods and dates are of different kinds."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import InputError, InputWarning
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.raw import read_series
from tests.tables.samples import assert_same_panel

MONTHS = pd.date_range("2021-01-01", periods=36, freq="MS")
Y = np.random.default_rng(0).normal(200, 20, len(MONTHS))
FORECASTS = pd.DataFrame({"unique_id": "north", "ds": MONTHS, "ann": Y + 1, "bob": Y - 9})
ACTUALS = pd.DataFrame({"unique_id": "north", "ds": MONTHS, "y": Y})


@pytest.mark.parametrize(
    "actuals",
    [
        ACTUALS.assign(ds=MONTHS + pd.offsets.MonthEnd(0)),
        ACTUALS.assign(ds=MONTHS - pd.DateOffset(years=10)),
        ACTUALS.assign(unique_id="region 1"),
        pd.DataFrame(
            {"unique_id": "north", "ds": pd.date_range("2021-01-01", periods=150, freq="7D"), "y": 5.0}
        ),
    ],
    ids=["month ends", "other years", "other ids", "weeks"],
)
def test_actuals_that_match_almost_no_row_are_refused(actuals):
    with pytest.raises(InputError, match=r"actuals.* matches \d of the forecasts' 36 periods.*2021-01-01"):
        forecomb.combine(FORECASTS, actuals=actuals)


def test_actuals_for_few_periods_emit_a_warning():
    with pytest.warns(InputWarning, match="matches 2 of"):
        assert np.isfinite(read_forecasts(FORECASTS, actuals=ACTUALS[:2]).panel.y).sum() == 2


@pytest.mark.parametrize("name", ["date", "month_end"])
def test_actuals_are_joined_on_the_date_column_that_matches(name):
    actuals = ACTUALS.rename(columns={"ds": "month_start"}).assign(**{name: MONTHS + pd.offsets.MonthEnd(0)})
    np.testing.assert_array_equal(read_forecasts(FORECASTS, actuals=actuals).panel.y, Y)


def make_projections():
    """Return projections that are published twice a year, for the current and the next two years."""
    rows = [
        (pd.Timestamp(year, month, 15), year + step)
        for year in range(2000, 2015)
        for month in (4, 10)
        for step in range(3)
    ]
    table = pd.DataFrame(rows, columns=["outlook_date", "projected_year"])
    y = Y[table.projected_year - 2000]
    errors = np.random.default_rng(1).normal(0, 5, (2, len(table)))
    return table.assign(
        y=np.where(table.projected_year < 2014, y, np.nan), ann=y + errors[0], bob=y + errors[1]
    )


@pytest.mark.parametrize("date_name", ["outlook_date", "date", "published"])
@pytest.mark.parametrize("is_text", [False, True])
def test_publication_date_is_the_cutoff_of_year_periods(date_name, is_text):
    table = make_projections().rename(columns={"outlook_date": date_name})
    result = read_forecasts(table.astype({date_name: str}) if is_text else table)
    assert (result.options.time_col, result.options.cutoff_col) == ("projected_year", date_name)
    # A year's actual is unknown during that year, so its projection is one step ahead.
    ordered = table.sort_values(["projected_year", date_name])
    assert result.panel.step.tolist() == (ordered.projected_year - ordered[date_name].dt.year + 1).tolist()


def test_year_periods_with_dated_cutoffs_accept_actuals_and_updates(tmp_path):
    table = make_projections().rename(columns={"outlook_date": "published"})
    actuals = pd.DataFrame({"year": range(2000, 2017), "y": Y[:17]})
    separate = read_forecasts(table.drop(columns="y"), actuals=actuals[:14])
    assert_same_panel(separate.panel, read_forecasts(table).panel)
    forecomb.Combiner("mean").fit(table).save(tmp_path / "combiner.zip")
    combiner = forecomb.Combiner.load(tmp_path / "combiner.zip").update(actuals=actuals)
    assert combiner.explain()["n_forecasts"].tolist() == [len(table)] * 2
    assert forecomb.combine(table, method="mean")["projected_year"].unique().tolist() == [2014, 2015, 2016]


@pytest.mark.parametrize("step", [1, -1])
def test_horizon_under_an_unknown_name_is_not_a_series_id(step):
    table = make_projections()[lambda rows: rows.outlook_date.dt.month == 4][::step]
    table = table.assign(edition=table.pop("projected_year") - table.outlook_date.dt.year)
    with pytest.raises(InputError, match=r"differ in 'edition'.*'outlook_date'"):
        read_forecasts(table)


def test_rows_without_forecasts_are_dropped_unless_they_are_to_be_combined():
    table = FORECASTS.assign(y=np.where(np.arange(36) < 30, Y, np.nan))
    table.loc[[0, 1, 34, 35], ["ann", "bob"]] = np.nan
    np.testing.assert_allclose(forecomb.combine(table, method="mean")["combined"], Y[30:34] - 4)
    table.loc[31, ["ann", "bob"]] = np.nan
    with pytest.raises(InputError, match="no forecast for series 'north' at 2023-08-01"):
        read_forecasts(table)


@pytest.mark.parametrize(
    "formats",
    [
        {"Date": "%d/%m/%Y", "Time": "%H.%M.%S"},
        {"Datum": "%d.%m.%y", "Zeit": "%H.%M.%S"},
        {"Date": "%d.%m.%Y %H.%M.%S"},
        {"Date": "%Y-%m-%d %H.%M"},
    ],
)
def test_dotted_times_of_day_are_parsed(formats):
    times = pd.date_range("2024-03-13 18:00", periods=96, freq="30min")
    table = pd.DataFrame({name: times.strftime(text_format) for name, text_format in formats.items()})
    np.testing.assert_array_equal(read_series(table.assign(y=1.5)).series.ds, times.as_unit("ns").asi8)
