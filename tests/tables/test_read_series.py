"""Reading raw series and computing their future periods."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from forecomb import InputError, forecast
from forecomb.errors import InputWarning
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series


def make_series(periods, series_id="a"):
    return pd.DataFrame({"unique_id": series_id, "ds": periods, "y": np.arange(len(periods)) + 0.5})


def get_future_frame(frame, horizon=3, **options):
    table = read_series(frame, **options)
    return table.build_future_frame(horizon, {"f": np.zeros((len(table.series), horizon))})


def make_monthly_dates(day):
    return pd.DatetimeIndex(
        [pd.Timestamp("2020-01-01").replace(day=day) + pd.DateOffset(months=month) for month in range(40)]
    )


@pytest.mark.parametrize(
    ("periods", "expected_seasons"),
    [
        *[
            (pd.date_range("2020-01-01", periods=40, freq=freq), expected_seasons)
            for freq, expected_seasons in {
                **dict.fromkeys(["MS", "ME", "BMS", "BME"], (12,)),
                **dict.fromkeys(["QS", "QE-NOV", "BQE"], (4,)),
                **dict.fromkeys(["YS", "YE-JUN", "3D"], (1,)),
                **dict.fromkeys(["W-SUN", "W-WED"], (52,)),
                **dict.fromkeys(["SMS", "SME"], (24,)),
                "2W": (26,),
                "4W": (13,),
                "D": (7,),
                "B": (5,),
                "bh": (8, 40),
                "h": (24, 168),
                "15min": (96, 672),
                "min": (60, 1440),
            }.items()
        ],
        *[(make_monthly_dates(day), (12,)) for day in (2, 15, 27, 28, 30)],
        (pd.date_range("2021-02-22", periods=40, tz="Europe/Berlin"), (7,)),
        (pd.date_range("2021-03-20", periods=40, tz="Europe/Berlin", unit="s"), (7,)),
        (pd.date_range("2021-10-29 14:00", periods=40, freq="h", tz="Europe/Berlin"), (24, 168)),
        (pd.date_range("2020-01-01", periods=40, freq="MS", tz="Australia/Sydney"), (12,)),
        (pd.period_range("2020-01", periods=40, freq="M"), (12,)),
        (pd.period_range("2020-01", periods=40, freq="Q-MAR"), (4,)),
        (pd.period_range("2020-01", periods=40, freq="W"), (52,)),
        (pd.Index(pd.date_range("2020-01-01", periods=40).date), (7,)),
        (pd.date_range("2020-01-01", periods=40, freq="MS").strftime("%Y%m").astype(int), (12,)),
        (pd.Index(np.arange(40) * 5 + 1900), (1,)),
    ],
    ids=lambda value: str(getattr(value, "freqstr", None) or value[0]),
)
def test_future_periods_continue_the_frequency(periods, expected_seasons):
    frame = pd.concat([make_series(periods[:34], "b"), make_series(periods[5:20], "a")])
    assert read_series(frame).series.seasons == expected_seasons
    expected = pd.concat(
        [make_series(periods[34:], "b"), make_series(periods[20:26], "a")], ignore_index=True
    )
    pd.testing.assert_frame_equal(
        get_future_frame(frame, 6)[["unique_id", "ds"]], expected[["unique_id", "ds"]]
    )


def test_each_series_keeps_its_own_anchor():
    weeks = [pd.date_range("2020-01-01", periods=5, freq=freq) for freq in ("W-MON", "W-THU")]
    months = [pd.date_range("2020-01-01", periods=5, freq=freq) for freq in ("MS", "ME")]
    for first, second in (weeks, months):
        frame = pd.concat([make_series(first[:2], "a"), make_series(second[:2], "b")])
        assert list(get_future_frame(frame).ds) == [*first[2:], *second[2:]]


def test_very_short_series():
    months = pd.date_range("2021-02-01", periods=5, freq="MS")
    assert list(get_future_frame(make_series(months[:2])).ds) == list(months[2:])
    assert list(get_future_frame(make_series(months[:1]), freq="MS").ds) == list(months[1:4])
    assert list(
        get_future_frame(pd.concat([make_series(months[:1]), make_series(months, "b")])).ds[:3]
    ) == list(months[1:4])
    assert list(get_future_frame(make_series(months.to_period()[:1])).ds) == list(months.to_period()[1:4])
    assert list(get_future_frame(make_series([7])).ds) == [8, 9, 10]
    with pytest.raises(InputError, match="--freq"):
        get_future_frame(make_series(months[:1]))


def test_trading_days_follow_the_users_calendar():
    calendar = pd.offsets.CustomBusinessDay(holidays=["2020-01-08", "2020-01-17"])
    days = pd.date_range("2020-01-02", periods=12, freq=calendar)
    assert list(get_future_frame(make_series(days[:9]), freq=calendar).ds) == list(days[9:])


def test_wide_long_and_transposed_tables_give_equal_series():
    months = pd.date_range("2020-01-01", periods=4, freq="MS")
    wide = pd.DataFrame({"north": [1, 2, 3, np.nan], "east": [np.nan, 5, 6, 7]}, index=months)
    long = wide.rename_axis("Month").reset_index().melt("Month", var_name="Shop", value_name="Sales")
    transposed = wide.set_axis(months.strftime("%b %Y")).T.rename_axis("Shop").reset_index()
    for frame in (wide, long, transposed):
        table = read_series(frame)
        assert list(table.series.ids) == ["east", "north"] and list(table.series.offsets) == [0, 3, 6]
        assert list(table.series.y) == [5, 6, 7, 1, 2, 3]
        assert list(table.series.ds) == [*months.asi8[1:], *months.asi8[:3]]
        result = table.build_future_frame(1, {"f": np.array([[8.0], [4.0]])})
        assert list(result.iloc[:, 0]) == ["north", "east"] and list(result.f) == [4, 8]
        assert "monthly, season length 12" in table.describe()


def test_one_series_without_ids_or_dates():
    assert get_future_frame(pd.Series([1.0, 2.0]), 2).to_dict("list") == {"ds": [3, 4], "f": [0, 0]}
    assert read_series(pd.DataFrame({"sales": [1, 2]}), season_length=[2, 4]).series.seasons == (2, 4)


@pytest.mark.parametrize("time_dtype", [pl.Date, pl.Datetime("ms"), pl.Datetime("us", "Asia/Tokyo")])
def test_polars_dtypes_are_preserved(time_dtype):
    frame = pl.from_pandas(make_series(pd.date_range("2020-01-01", periods=6), 7)).cast({"ds": time_dtype})
    assert get_future_frame(frame[:3]).drop("f").equals(frame[3:].drop("y"))
    assert get_future_frame(frame[:3]).drop("f").schema == frame.drop("y").schema


def test_daylight_saving_offsets_preserve_local_dates(tmp_path):
    months = pd.date_range("2020-01-01", periods=14, freq="MS", tz="Europe/Berlin")
    make_series(months[:11]).to_csv(tmp_path / "a.csv", index=False)
    assert list(get_future_frame(tmp_path / "a.csv").ds) == list(months[11:])


MONTHS = pd.date_range("2020-01-01", periods=8, freq="MS")


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (make_series(MONTHS.insert(3, pd.Timestamp("2020-03-17"))), {}, "from 2020-03-01 to 2020-03-17"),
        (make_series(MONTHS), {"freq": "D"}, "206 of 214 periods have no value.*--freq"),
        (make_series(MONTHS), {"freq": "often"}, "pandas frequency"),
        (make_series([1, 2]), {"freq": "D"}, "whole number"),
        (make_series(MONTHS).replace({2.5: np.inf}), {}, "infinite for series 'a' at 2020-03-01"),
        (
            pd.concat([make_series(MONTHS), make_series(MONTHS, "b").assign(y=np.nan)]),
            {},
            "no values.*series 'b'",
        ),
        (make_series(MONTHS.repeat(2)), {}, "duplicate rows for series 'a' at 2020-01-01"),
        (make_series(MONTHS).rename(columns={"y": "p"}).assign(q=1), {}, "--target-col"),
        (make_series(MONTHS), {"season_length": 0}, "--season-length"),
        (make_series(MONTHS), {"options": TableOptions(target_col="sales")}, "Unknown column 'sales'"),
    ],
)
def test_invalid_series_error_names_the_cause(frame, options, message):
    with pytest.raises(InputError, match=message):
        read_series(frame, **options)


def test_horizon_beyond_representable_dates_raises():
    with pytest.raises(InputError, match="2261"):
        get_future_frame(make_series(MONTHS), 5000)


def test_labels_with_equal_group_sizes_are_ids_without_time_column():
    table = read_series(pd.DataFrame({"Area": [*"nnss"], "Sales": [1, 2, 3, 4]}))
    assert list(table.series.ids) == ["n", "s"] and list(table.series.ds) == [1, 2, 1, 2]


def test_used_covariate_is_not_reported_as_unused(caplog):
    history = pd.DataFrame({"ds": range(12), "y": 5.5, "promo": [0, 1] * 6, "rain": np.arange(12.0) ** 2})
    future = pd.DataFrame({"ds": [12], "promo": [0]})
    for covariates, is_unused in ((None, False), (["promo"], True)):
        caplog.clear()
        with caplog.at_level("INFO", "forecomb"):
            forecast(
                history, 1, future=future, covariates=covariates, models=["Naive"], method="mean", jobs=1
            )
        assert ("Not used: 'rain'" in caplog.text) == is_unused


def test_text_report_with_rules_is_read_and_values_with_units_raise(tmp_path):
    rule = "-" * 20
    lines = [rule, "|Date      |Qty |", f"|{rule}|", *(f"|{day}.01.2024| 5.5|" for day in (13, 14, 15)), rule]
    (tmp_path / "list.txt").write_text("\n".join(lines))
    with pytest.warns(InputWarning):
        assert list(read_series(tmp_path / "list.txt").series.y) == [5.5] * 3
    with pytest.raises(InputError, match="'Sales' holds text, such as '5 EUR'"):
        read_series(pd.DataFrame({"ds": [1, 2], "Sales": "5 EUR"}))


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
@pytest.mark.parametrize("first_id", [1, 2**100])
def test_polars_dtypes_without_an_arrow_equivalent_are_readable(dtype, first_id):
    ids = [first_id] * 3 + [first_id + 1] * 3
    frame = pl.DataFrame(
        {"unique_id": ids, "ds": [1, 2, 3] * 2, "y": [4, 5, 6, 7, 8, 9], "tags": [[1]] * 6},
        {"unique_id": dtype, "ds": dtype, "y": dtype, "tags": pl.List(dtype)},
    )
    table = read_series(frame)
    np.testing.assert_array_equal(table.series.y, [4, 5, 6, 7, 8, 9])
    future = table.build_future_frame(1, {"combined": np.zeros(2)})
    assert future["unique_id"].dtype == dtype and future["unique_id"].to_list() == [first_id, first_id + 1]
