"""Reading wide tables with a column per period, and dropping totals."""

import calendar

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError, combine
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series

pytestmark = pytest.mark.filterwarnings("ignore::forecomb.errors.InputWarning")

SALES = np.random.default_rng(0).normal(50, 5, (4, 12)).round(1)
MONTHS = list(calendar.month_abbr)[1:]
HEADERS = {
    **{
        template: [template.format(number) for number in range(1, 13)]
        for template in ("Week {}", "V{}", "d_{}", "2023{:02}", "{}", "P{:02}", "2023-{:02}", "W{}")
    },
    "names": MONTHS,
    "a fiscal year's names": MONTHS[6:] + MONTHS[:6],
    "names behind a word": [f"Sales {name}" for name in MONTHS],
    "years": list(range(2010, 2022)),
    "years behind a word": [f"Sales {year}" for year in range(2010, 2022)],
    "quarters": [f"Q{number} FY{year}" for year in (21, 22, 23) for number in range(1, 5)],
    "dates with dots": list(pd.date_range("2023-01-13", periods=12).strftime("%d.%m.%Y")),
    "months with dots": [f"{month:02}.2023" for month in range(1, 13)],
    "serial weeks": list(range(45_000, 45_084, 7)),
    "dates": list(pd.date_range("2023-01-02", periods=12, freq="7D")),
}


@pytest.fixture
def write_file(tmp_path):
    def write(table, name="table.csv"):
        path = tmp_path / name
        if isinstance(table, str):
            path.write_text(table)
        else:
            (table.to_csv if name.endswith(".csv") else table.to_excel)(path, index=False)
        return path

    return write


def make_wide_table(headers, **labels):
    return pd.concat([pd.DataFrame(labels), pd.DataFrame(SALES, columns=headers)], axis=1)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("name", HEADERS)
def test_row_per_series_with_period_headers(write_file, name, direction):
    frame = make_wide_table(HEADERS[name], Name=list("abcd"))
    frame = frame[["Name", *HEADERS[name][::direction]]].assign(Total=SALES.sum(axis=1))
    frame.loc[4] = ["Grand total", *frame.iloc[:, 1:].sum()]
    for source in (frame, write_file(frame), *([write_file(frame, "table.xlsx")] if direction == 1 else [])):
        table = read_series(source)
        assert list(table.series.ids) == list("abcd") and list(table.series.y) == list(SALES.ravel())
        assert "'Total'" in table.describe() and "'Grand total'" in table.describe()


def test_m4_and_m5_formats(write_file):
    m4 = read_series(write_file('"V1","V2","V3","V4"\n"Q1","1.5","2",\n"Q2","3","4","5"\n"Q10","3",,\n'))
    assert list(m4.series.lengths) == [2, 1, 3] and not m4.series.dated
    m5 = make_wide_table(
        HEADERS["d_{}"], id=["a_1", "a_2", "b_1", "b_2"], item_id=list("aabb"), store_id=[1, 2, 1, 2]
    )
    assert list(read_series(m5).build_future_frame(1, {}).iloc[0]) == ["a_1", "d_13"]
    assert list(read_series(m5.drop(columns="id")).build_future_frame(1, {}).iloc[1]) == ["a", 2, "d_13"]


@pytest.mark.parametrize(
    ("labels", "ids"),
    [
        ({"SKU": [11, 12, 13, 14], "Price": [1.5, 2, 3, 4]}, ["11", "12", "13", "14"]),
        ({"Shop": [11, 12, 13, 14]}, ["11", "12", "13", "14"]),
        ({"Region": ["N", None, "S", None], "Item": list("abab")}, ["N/a", "N/b", "S/a", "S/b"]),
        ({"Name": list("abcd"), "Launched": ["2020-01-01"] * 4}, list("abcd")),
        ({"Name": ["Total Care", "b", "c", "d"]}, ["Total Care", "b", "c", "d"]),
        ({}, ["1", "2", "3", "4"]),
    ],
)
def test_id_columns_of_a_wide_table(labels, ids):
    table = read_series(make_wide_table(MONTHS, **labels))
    assert list(table.series.ids) == ids and list(table.series.y) == list(SALES.ravel())


def test_subtotals_and_trailing_sum_row_are_dropped():
    rows = [SALES[0], SALES[1], SALES[:2].sum(axis=0), SALES[2], SALES[3], SALES.sum(axis=0)]
    frame = pd.DataFrame(rows, columns=MONTHS).assign(Item=["a", "b", "North total", "c", "d", "Gesamt"])
    assert list(read_series(frame).series.ids) == list("abcd")


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(SALES.T, columns=["V1", "V2", "V3", "V4"]),
        pd.DataFrame(SALES.T, columns=["V1", "V2", "V3", "V4"]).assign(When=MONTHS),
        pd.DataFrame(SALES.T, columns=[f"Store {number}" for number in range(4)]).assign(
            Label=list("abcdefghijkl")
        ),
        pd.DataFrame(SALES.T, columns=range(2001, 2005)).assign(Date=HEADERS["dates"]),
        pd.DataFrame(SALES.T, columns=list("abcd")).assign(Date=HEADERS["dates"], Total=SALES.sum(axis=0)),
    ],
)
def test_column_per_series_is_not_transposed(frame):
    assert list(read_series(frame).series.y) == list(SALES.ravel())


def test_unparsed_period_headers_with_ids_raise():
    with pytest.raises(InputError, match="no other is named by a period"):
        read_series(make_wide_table([f"Monat {name}" for name in "abcdefghijkl"], Product=list("abcd")))


def test_year_by_month_crosstab_is_one_series():
    by_year = make_wide_table(MONTHS, Year=range(2020, 2024))
    by_month = by_year.set_index("Year").T.rename_axis("Month").reset_index()
    for frame in (by_year, by_month):
        table = read_series(frame)
        assert list(table.series.y) == list(SALES.ravel())
        assert list(table.build_future_frame(1, {}).iloc[0]) == [2024, "Jan"]


@pytest.mark.parametrize(
    "text",
    [
        "Month,Sales\nJan,1\nFeb,2\nMar,3\nApr,5\nTotal sales,11\n",
        "Month,Sales\nJan,1\nFeb,2\nMar,3\nQ1 total,6\nApr,5\nAverage,2.75\n",
        "Date,Sales\nTotal,11\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n2024-01-04,5\n",
        "Date,Sales\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n2024-01-04,5\n,11\n",
        "Week,Sales\n1,1\n2,2\n3,3\n4,5\nSumme,11\n",
        "Year,Month,Sales\n2024,1,1\n2024,2,2\n2024,3,3\n2024,4,5\nTotal,,11\n",
        "Shop,Date,Sales\na,2024-01,1\na,2024-02,2\na,2024-03,3\na,2024-04,5\nTotal,,11\n",
        "Label,Sales\nfirst,1\nsecond,2\nthird,3\nlast,5\nTotal sales,11\n",
    ],
)
def test_total_rows_are_dropped_and_reported(write_file, text):
    table = read_series(write_file(text))
    assert list(table.series.y) == [1, 2, 3, 5] and "Left out as totals: data row" in table.describe()


def test_series_named_total_is_kept():
    frame = pd.DataFrame({"unique_id": np.repeat(["a", "Total"], 3), "ds": [1, 2, 3] * 2, "y": 1.0})
    assert len(read_series(frame).series) == len(read_series(frame.drop(columns="ds")).series) == 2


def test_unread_sheets_are_reported(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        for name in ("2023", "2024"):
            make_wide_table(MONTHS, Item=list("abcd")).to_excel(workbook, sheet_name=name, index=False)
    assert "Read sheet '2023', not '2024'" in read_series(tmp_path / "book.xlsx").describe()
    assert "Read sheet" not in read_series(tmp_path / "book.xlsx", TableOptions(sheet="2024")).describe()


@pytest.mark.parametrize("name", ["names", "a fiscal year's names", "2023-{:02}", "V{}", "dates"])
@pytest.mark.parametrize("column_name", ["Forecaster", "Unnamed: 0"])
def test_row_per_forecaster_equals_its_transpose(write_file, name, column_name):
    frame = make_wide_table(HEADERS[name], **{column_name: ["Ann", "Bob", "Actual", "Cy"]})
    frame.iloc[2, -2:], frame.iloc[[0, 1, 3], 1], frame.iloc[3, 1:8] = np.nan, np.nan, np.nan
    transposed = frame.set_index(column_name).T.reset_index(drop=True)[1:]
    result = combine(write_file(frame.assign(Total=1.0)), method="inverse_loss")
    assert list(result.ds) == HEADERS[name][-2:]
    assert list(result.combined) == list(combine(transposed, method="inverse_loss").combined)


def test_row_per_forecaster_with_several_series_and_a_later_table():
    frame = make_wide_table(MONTHS, Product=["a", None, "b", None], Source=["Actual", "Ann"] * 2)
    table = read_forecasts(frame.iloc[:, :-2])
    assert list(table.panel.ids) == ["a", "b"] and list(table.panel.y) == list(SALES[::2, :-2].ravel())
    later_frame = frame.ffill().loc[1::2, ["Product", "Source", "Nov", "Dec"]]
    assert list(combine(frame.iloc[:, :-2], later_frame, method="mean").combined) == list(
        SALES[1::2, -2:].T.ravel()
    )
    assert len(combine(frame.iloc[:, :-1], later_frame.drop(columns="Nov"), method="mean")) == 2


def test_label_column_with_empty_first_cell_is_not_forward_filled():
    labels = {"Province": [None, "Ontario", None], "Country": ["Peru", "Canada", "Canada"]}
    table = read_series(pd.DataFrame({**labels, "Jan": [1, 2, 5], "Feb": [4, 5, 6], "Mar": [7, 8, 9]}))
    assert list(table.series.ids) == ["-/Canada", "-/Peru", "Ontario/Canada"]
