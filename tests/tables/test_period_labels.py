"""Period labels in one or two columns, and ambiguous date formats."""

import calendar

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError, combine, forecast
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series

QUARTERS = [(year, quarter) for year in range(2021, 2025) for quarter in range(1, 5)][1:]
WEEKS = [tuple(day.isocalendar()[:2]) for day in pd.date_range("2020-11-02", periods=70, freq="7D")]
MONTHS = list(calendar.month_abbr)[1:]


def format_labels(template, pairs):
    return [
        template.format(year=year, yy=year % 100, next=year + 1, nn=(year + 1) % 100, n=n)
        for year, n in pairs
    ]


LABELS = [
    *[
        ("Label", format_labels(template, QUARTERS), 4)
        for template in (
            "Q{n} FY{yy}",
            "{n}Q{yy}",
            "FY{year} Q{n}",
            "FY{yy}-Q{n}",
            "{yy}Q{n}",
            "{n}Q {year}",
            "Qtr {n} {year}",
            "Q{n} {year}/{nn}",
            "FY{yy}-{nn} Q{n}",
            "{year}:{n}",
        )
    ],
    ("Quarter", [10 * year + n for year, n in QUARTERS], 4),
    ("Quarter", [100 * year + n for year, n in QUARTERS], 4),
    ("Quarter", ["Q3", "Q4", "Q1", "Q2"] * 3, 4),
    ("When", format_labels("{year} H{n}", [(year, n) for year in range(2018, 2024) for n in (1, 2)]), 2),
    (
        "Period",
        format_labels("{year} P{n:02}", [(year, n) for year in (2022, 2023) for n in range(1, 14)]),
        13,
    ),
    ("Period", format_labels("FY{yy} P{n}", [(year, n) for year in (2022, 2023) for n in range(1, 13)]), 12),
    *[
        ("Week", format_labels(template, WEEKS), 52)
        for template in ("W{n:02} {year}", "Week {n}, {year}", "{year}-{n:02}", "Wk{n:02}-{yy}")
    ],
    *[(name, [100 * year + n for year, n in WEEKS], 52) for name in ("Week", "ds", "YearWeek")],
    ("Week", [100 * (year % 100) + n for year, n in WEEKS], 52),
    ("Week", [*range(202401, 202414)], 52),
    ("Week", [100 * year + n for year in (2022, 2023) for n in range(1, 54)], 53),
    ("Week", [f"Week {n}" for n in [*range(45, 53), *range(1, 9)]], 52),
    *[
        (name, [template.format(n) for n in range(1, 15)], 1)
        for name, template in (("x", "Week {}"), ("ds", "d_{}"), ("Period", "P{:02}"))
    ],
    *[
        (name, format_labels(template, [(year, 0) for year in range(first_year, first_year + 12)]), 1)
        for name, template, first_year in (
            ("Year", "{year}-{nn:02}", 2001),
            ("ds", "{year}-{nn:02}", 1995),
            ("x", "{year}/{nn:02}", 2008),
            ("Season", "{year}-{next}", 2010),
            ("x", "FY{yy:02}", 1995),
            ("x", "FY {yy}/{nn}", 2012),
            ("x", "FY{year}", 2012),
        )
    ],
    ("Month", MONTHS[:11], 12),
    ("x", (MONTHS * 3)[6:], 12),
    ("Month", list(calendar.month_name)[1:] * 2, 12),
    ("Day", list(calendar.day_abbr) * 3, 7),
]


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(("name", "labels", "season_length"), LABELS, ids=lambda value: str(value)[:22])
def test_labels_are_parsed_in_either_order_and_extrapolated_in_same_format(
    name, labels, season_length, direction
):
    history_labels = labels[:-2]
    table = read_series(
        pd.DataFrame({name: history_labels, "Sales": np.arange(len(history_labels)) + 0.5})[::direction]
    )
    assert list(table.series.y) == list(np.arange(len(history_labels)) + 0.5) and table.series.seasons == (
        season_length,
    )
    assert list(table.build_future_frame(2, {})[name]) == labels[-2:]


@pytest.mark.parametrize(("name", "labels", "_"), LABELS[::3], ids=lambda value: str(value)[:22])
def test_combine_with_labels_equals_combine_with_integer_periods(name, labels, _):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: labels, "y": rng.normal(50, 5, len(labels))})
    table = table.assign(
        ann=table.y + rng.normal(size=len(table)), bob=table.y + 5 * rng.normal(size=len(table))
    )
    integer_table = table.drop(columns=name).assign(ds=range(len(table)))
    actual, expected = (
        combine(frame[:-1][::-1], frame[-1:].drop(columns="y"), method="inverse_loss")
        for frame in (table, integer_table)
    )
    assert actual.to_dict("list") == {name: labels[-1:], "combined": list(expected.combined)}


@pytest.mark.parametrize(
    ("columns", "pairs", "season_length"),
    [
        (["Year", "Month"], [(year, month) for year in (2022, 2023) for month in range(1, 13)][3:-11], 12),
        (["yr", "month_name"], [(year, month) for year in (2022, 2023) for month in MONTHS][:-11], 12),
        (["ISO Year", "Week No"], WEEKS[:10], 52),
        (["Fiscal Year", "Qtr"], [(f"FY{year % 100}", f"Q{n}") for year, n in QUARTERS][:-3], 4),
        (["Year", "Period"], [(year, n) for year in (2021, 2022, 2023) for n in range(1, 14)][:-12], 13),
    ],
)
def test_two_column_period_round_trips(columns, pairs, season_length):
    full_frame = pd.concat([pd.DataFrame(pairs, columns=columns).assign(Shop=shop) for shop in "ab"])
    frame = full_frame.assign(Sales=np.arange(len(full_frame)) + 0.5).drop([len(pairs) - 2, len(pairs) - 1])
    table = read_series(frame.sample(frac=1, random_state=1))
    assert table.series.seasons == (season_length,) and list(table.series.y) == list(frame.Sales)
    future = table.build_future_frame(2, {}).sort_values("Shop", kind="stable")
    assert (
        list(future) == ["Shop", *columns] and list(map(tuple, future[columns].to_numpy())) == 2 * pairs[-2:]
    )
    forecasts = read_forecasts(frame.assign(y=frame.Sales), TableOptions(time_col=",".join(columns)))
    keys = forecasts.build_row_frame(np.arange(len(frame)), {})
    pd.testing.assert_frame_equal(keys, frame[["Shop", *columns]].reset_index(drop=True))


def test_date_components_cumulative_weeks_and_fiscal_months():
    days = pd.date_range("2023-12-25", periods=12)
    columns = pd.DataFrame({"Year": days.year, "Month": days.month, "Day": days.day, "Sales": 1.5})
    assert list(read_series(columns).series.ds) == list(days.asi8)
    cumulative_weeks = pd.DataFrame({"Year": [2022] * 3 + [2023] * 3, "Week": range(50, 56), "Sales": 1.5})
    assert list(read_series(cumulative_weeks).build_future_frame(1, {}).Week) == [56]
    fiscal = pd.DataFrame({"FY": [2022] * 12 + [2023] * 12, "Month": (MONTHS * 3)[6:30], "Sales": 1.5})
    with pytest.raises(InputError, match="'FY \\+ Month' holds"):
        read_series(fiscal)


@pytest.mark.parametrize(
    ("name", "periods", "is_absolute"),
    [
        ("ds", [1980, 1981], True),
        ("Year", [1850, 1851], True),
        ("ds", [45000, 45001], True),
        ("ds", [7, 8], False),
    ],
)
def test_years_and_serial_dates_are_absolute_periods(name, periods, is_absolute):
    table = read_forecasts(pd.DataFrame({name: periods, "y": [1.0, 2.0], "a": [1.5, 2.5]}))
    assert (
        table.time_encoding.is_absolute == is_absolute
        and list(table.time_encoding.decode_periods(table.panel.ds)) == periods
    )


def test_monthly_serial_dates_are_extrapolated_by_month():
    serials = (pd.date_range("2020-01-01", periods=8, freq="MS") - pd.Timestamp("1899-12-30")).days
    table = read_series(pd.DataFrame({"ds": serials[:6], "y": 1.5}))
    assert list(table.build_future_frame(2, {}).ds) == list(serials[6:])


@pytest.mark.parametrize("template", ["%b-%d", "%d-%b", "%b %d", "%y-%m-%d", "%y/%m/%d", "%y.%m.%d"])
@pytest.mark.parametrize(
    ("start", "length", "freq"), [("2024-01-10", 14, "D"), ("2023-12-20", 90, "D"), ("2023-01-02", 30, "7D")]
)
def test_days_are_not_parsed_as_years(template, start, length, freq):
    days = pd.date_range(start, periods=length + 1, freq=freq)
    frame = pd.DataFrame({"Date": days[:-1].strftime(template), "Sales": np.arange(length) + 0.5})
    try:
        table = read_series(frame)
    except InputError as error:
        assert f"--date-format): {template!r} for days" in str(error)
        table = read_series(frame, TableOptions(date_format=template))
    assert list(table.series.y) == list(frame.Sales)
    assert table.build_future_frame(1, {}).Date[0] in (days[-1], days[-1].strftime(template))


def test_ambiguous_yearly_dates_require_format_or_year_column():
    frame = pd.DataFrame({"Date": ["Dec-19", "Dec-20", "Dec-21"], "Sales": 1.5})
    with pytest.raises(InputError, match="'%b-%y' for years"):
        read_series(frame)
    for table in (
        read_series(frame, TableOptions(date_format="%b-%y")),
        read_series(frame.rename(columns={"Date": "Year"})),
    ):
        assert str(table.build_future_frame(1, {}).iloc[0, 0])[:7] == "2022-12"


@pytest.mark.parametrize("template", ["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%y", "%y-%m-%d"])
def test_inferred_date_order_is_reused_for_future_table(template):
    months = pd.date_range("2020-01-01", periods=16, freq="MS")
    frame = pd.DataFrame({"ds": months.strftime(template), "y": 1.0, "a": 1.5})
    table = read_forecasts(frame[:-1])
    future_table = read_forecasts(frame[-1:], table.plan, future=True)
    assert [*table.panel.ds, *future_table.panel.ds] == list(months.asi8)


def test_long_table_accepts_repeated_month_names():
    wide = pd.DataFrame({"Month": MONTHS * 2, "Actual": np.arange(24.0), "Ann": np.arange(24.0) + 1})
    panel = read_forecasts(wide.melt("Month", var_name="Model", value_name="Forecast")).panel
    assert list(panel.y) == list(wide.Actual) and list(panel.forecasts[0]) == list(wide.Ann)


def test_fractional_serial_numbers_are_timestamps():
    hours = pd.date_range("2023-03-15", periods=30, freq="h")
    table = read_series(pd.DataFrame({"Time": np.round(45_000 + np.arange(30) / 24, 7), "Sales": 1.5}))
    assert list(table.series.ds) == list(hours.asi8)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(("name", "time_col"), [("Season", None), ("Season", "Season"), ("ds", None)])
def test_unparsed_labels_keep_order_and_round_trip(name, time_col, direction):
    labels = [f"{word} {year}" for year in (2021, 2022) for word in ("Spring", "Summer", "Winter")]
    frame = pd.DataFrame({name: labels, "y": [1, 2, 3, 4, 5, None], "ann": np.arange(6) + 1.5})[::direction]
    assert list(read_series(frame[[name, "y"]], TableOptions(time_col=time_col)).series.y) == [1, 2, 3, 4, 5]
    assert combine(frame, method="mean", time_col=time_col).to_dict("list") == {
        name: labels[-1:],
        "combined": [6.5],
    }


def test_week_ending_date_shifted_by_holiday_is_not_a_gap():
    days = pd.date_range("2024-01-05", periods=30, freq="7D")
    shifted_labels = (days - pd.to_timedelta(1 * (days == "2024-03-29"), "D")).strftime("w/e %d/%m/%Y")
    table = read_series(pd.DataFrame({"Week": shifted_labels[:-1], "Sales": 1.5}))
    assert table.series.bridged is None and list(table.build_future_frame(1, {}).Week) == [days[-1]]


HOURS = pd.date_range("2024-01-13", periods=72, freq="h")


@pytest.mark.parametrize(
    ("columns", "hour_offset"),
    [
        ({"Date": HOURS.normalize(), "Hour": HOURS.hour}, 0),
        ({"Date": HOURS.date, "Hour Ending": HOURS.hour + 1}, 1),
        ({"dteday": HOURS.strftime("%Y-%m-%d"), "hr": HOURS.hour}, 0),
        ({"Date": HOURS.strftime("%d/%m/%Y"), "Time": HOURS.time}, 0),
        ({"Date": HOURS.date, "Start": HOURS.strftime("%I:%M %p")}, 0),
        ({"year": 2024, "month": 1, "day": HOURS.day, "hour": HOURS.hour}, 0),
        ({"ds": [f"{hour:%Y-%m-%d} {hour.hour + 1:02}:00" for hour in HOURS]}, 1),
    ],
)
def test_date_and_hour_columns_form_one_period(columns, hour_offset):
    hours = HOURS + np.timedelta64(hour_offset, "h")
    table = pd.DataFrame({**columns, "y": 50.5})
    assert list(read_series(table).series.ds) == list(hours.asi8)
    table = table.assign(ann=50.25, bob=51.25)
    result = combine(table[:60], table[60:].drop(columns="y"), method="mean")
    assert list(result.ds) == list(columns.get("ds", hours)[60:])


def test_time_column_is_ignored_if_dates_are_unique():
    days = pd.date_range("2024-01-01", periods=9)
    table = pd.DataFrame({"Date": days, "Time": ["07:10", "07:45", "08:02"] * 3, "y": 80.5})
    assert list(read_series(table).series.ds) == list(days.asi8)


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("Month", "{year}.{n:02}"),
        ("Fiscal year/period", "{n:03}.{year}"),
        ("Period", "{year}{n:03}"),
        ("Month", "{n:02}/{yy}"),
        ("year,monthofyear", "{year},{n}"),
    ],
)
def test_numeric_month_formats_in_csv_are_parsed(tmp_path, header, template):
    labels = format_labels(template, [(year, n) for year in (2021, 2022) for n in range(1, 13)])
    rows = [f"{label},{number}.5" for number, label in enumerate(labels)]
    (tmp_path / "a.csv").write_text("\n".join([f"{header},Amount", *rows[::-1]]))
    series = read_series(tmp_path / "a.csv").series
    assert series.seasons == (12,) and list(series.y) == list(np.arange(24) + 0.5)


def test_merged_year_cells_are_filled_and_footnote_is_reported():
    years = [2021, *[None] * 11, 2022, None, "Source: the ledger"]
    table = read_series(
        pd.DataFrame({"Year": years, "Month": [*MONTHS, "Jan", "Feb", None], "y": [*range(14), None]})
    )
    assert list(table.series.y) == list(range(14)) and "Source: the ledger" in table.describe()


def test_wide_table_with_repeated_months_requires_year():
    sheet = pd.DataFrame([["milk", *range(24)]], columns=["Item", *MONTHS, *(f"{name}.1" for name in MONTHS)])
    with pytest.raises(InputError, match="Add the year"):
        read_series(sheet)


@pytest.mark.parametrize("labels", [(MONTHS * 2)[6:], [f"Week {n}" for n in [*range(45, 53), *range(1, 9)]]])
def test_cutoff_labels_without_year_are_unwrapped(labels):
    table = pd.DataFrame({"ds": labels[2:], "cutoff": labels[:-2], "y": 5.5, "ann": 5.25})
    panel = read_forecasts(table).panel
    assert set(np.diff(panel.ds)) == {1} and set(panel.ds - panel.cutoff) == {2}


def test_actuals_without_year_are_joined_only_if_unambiguous():
    forecasts = pd.DataFrame({"Month": MONTHS[6:], "ann": 9.5})
    actuals = pd.DataFrame({"Month": MONTHS * 2, "y": np.arange(24.0)})
    assert list(read_forecasts(forecasts, actuals=actuals[:14]).panel.y) == list(range(6, 12))
    with pytest.raises(InputError, match="no year"):
        read_forecasts(forecasts, actuals=actuals)


def test_labels_in_contiguous_blocks_are_ids():
    table = read_series(pd.DataFrame({"name": np.repeat(["Q1", "Q2", "Q3"], 5), "y": range(15)}))
    assert list(table.series.ids) == ["Q1", "Q2", "Q3"]


def test_future_covariates_without_year_align_with_series_end():
    history = pd.DataFrame({"Month": (MONTHS * 2)[:14], "y": np.arange(14.0), "promo": [0, 1] * 7})
    future = pd.DataFrame({"Month": ["Mar", "Apr"], "promo": [0, 1]})
    result = forecast(history, 2, future=future, models=["Naive"], method="mean", jobs=1)
    assert list(result.Month) == ["Mar", "Apr"]
