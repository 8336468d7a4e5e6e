"""Calendar inference, imputation of missing periods, and daylight saving transitions."""

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError
from forecomb.tables.datasets import split_holdout
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series
from tests.synthetic_panels import get_shared_path


def make_series_frame(periods, name="a", y=None):
    return pd.DataFrame(
        {"unique_id": name, "ds": periods, "y": np.arange(len(periods)) + 0.5 if y is None else y}
    )


def build_future_frame(table, horizon):
    """Return the future rows, with each row's 0-based forecast step in the column `step_index`."""
    steps = np.tile(np.arange(table.count_forecast_periods(horizon)), len(table.series))
    return table.build_future_frame(horizon, {"step_index": steps})


def filter_date_range(freq, periods, predicate, start="2021-01-04"):
    timestamps = pd.date_range(start, periods=periods, freq=freq)
    return timestamps[predicate(timestamps)]


def make_month_ends(*week_counts):
    return pd.Timestamp("2018-02-03") + pd.to_timedelta(7 * np.cumsum(week_counts), "D")


CALENDARS = {
    "Monday to Saturday": (filter_date_range("D", 40, lambda index: index.dayofweek < 6), (6,)),
    "Sunday to Thursday": (filter_date_range("D", 60, lambda index: ~index.dayofweek.isin([4, 5])), (5,)),
    "closed on Mondays, at noon": (
        filter_date_range("D", 60, lambda index: index.dayofweek > 0, "2021-01-04 12:00"),
        (6,),
    ),
    "three days a week": (filter_date_range("D", 90, lambda index: index.dayofweek.isin([0, 2, 4])), (3,)),
    "weekends": (filter_date_range("D", 120, lambda index: index.dayofweek > 4), (2,)),
    "two years of days": (filter_date_range("D", 760, lambda index: index.day > 0), (7, 365)),
    "two years of weekdays": (filter_date_range("D", 760, lambda index: index.dayofweek < 5), (5, 261)),
    "opening hours": (
        filter_date_range("h", 24 * 6, lambda index: (index.hour >= 8) & (index.hour < 20)),
        (12, 84),
    ),
    "a bar's hours": (
        filter_date_range("h", 24 * 20, lambda index: (index.hour >= 18) | (index.hour < 2)),
        (8, 56),
    ),
    "a lunch break": (
        filter_date_range(
            "h", 24 * 30, lambda index: index.hour.isin([9, 10, 11, 14, 15]) & (index.dayofweek < 6)
        ),
        (5, 30),
    ),
    "short Saturdays": (
        filter_date_range(
            "h",
            24 * 30,
            lambda index: (index.hour >= 9) & (index.hour < np.array([18] * 5 + [13, 0])[index.dayofweek]),
        ),
        (49,),
    ),
    "a market's half hours": (
        filter_date_range(
            "30min",
            48 * 25,
            lambda index: (
                (index.dayofweek < 5) & index.isin(index[index.indexer_between_time("9:30", "15:30")])
            ),
        ),
        (13, 65),
    ),
    "the 1st and 16th": (filter_date_range("D", 600, lambda index: index.day.isin([1, 16])), (24,)),
    "the 10th, 20th and last": (
        filter_date_range("D", 600, lambda index: index.day.isin([10, 20]) | index.is_month_end),
        (36,),
    ),
    "the 5th and 20th": (filter_date_range("D", 400, lambda index: index.day.isin([5, 20])), (24,)),
    "school months": (filter_date_range("ME", 60, lambda index: ~index.month.isin([7, 8])), (10,)),
    "4-4-5": (make_month_ends(*[4, 4, 5] * 10), (12,)),
    "5-4-4": (make_month_ends(*[5, 4, 4] * 7, 5), (12,)),
    "4-5-4 with a 53rd week": (make_month_ends(*[4, 5, 4] * 7, 4, 5, 5, *[4, 5, 4] * 5), (12,)),
    "third Fridays": (pd.date_range("2020-01-01", periods=40, freq="WOM-3FRI"), (12,)),
    "last Thursdays": (
        pd.date_range("2020-01-01", periods=40, freq=pd.offsets.LastWeekOfMonth(weekday=3)),
        (12,),
    ),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_future_periods_follow_inferred_calendar(name):
    periods, seasons = CALENDARS[name]
    table = read_series(make_series_frame(periods[:-12]).sample(frac=1, random_state=0))
    assert table.series.seasons == seasons and table.series.bridged is None
    assert list(build_future_frame(table, 12).ds) == list(periods[-12:])


@pytest.mark.parametrize("name", [name for name in CALENDARS if len(CALENDARS[name][0]) > 39])
def test_missing_periods_and_values_are_imputed_on_calendar(name):
    periods, seasons = CALENDARS[name]
    frame = make_series_frame(periods[:-3])
    frame.loc[20, "y"] = np.nan
    table = read_series(frame.drop([7, len(frame) - 2]))
    assert table.series.seasons == seasons and list(table.series.ds) == list(periods[:-3].asi8)
    assert list(np.flatnonzero(table.series.bridged)) == [7, 20, len(frame) - 2]
    assert list(build_future_frame(table, 3).ds) == list(periods[-3:])
    assert f"3 of {len(frame)} periods have no value" in table.describe()


@pytest.mark.parametrize(
    "periods",
    [np.arange(12) * 5, pd.date_range("2020-01-31", periods=12, freq="ME"), make_month_ends(*[4, 4, 5] * 8)],
)
def test_rows_map_values_to_input_rows(periods):
    table = read_series(make_series_frame(periods).drop(3)[::-1])
    assert list(table.time_encoding.decode_periods(table.series.ds)) == list(periods)
    last = len(periods) - 2
    assert list(table.source_rows[:5]) == [last, last - 1, last - 2, -1, last - 3]


def test_row_in_closed_slot_is_excluded_and_reported():
    days = filter_date_range("D", 200, lambda index: (index.dayofweek < 6) | (index.dayofyear == 94))
    table = read_series(make_series_frame(days))
    assert table.series.seasons == (6,) and "closed slots, first series 'a' at 2021-04-04" in table.describe()


def test_future_periods_skip_closed_days_per_series():
    days = pd.date_range("2021-01-04", periods=70)
    table = read_series(
        pd.concat(
            [make_series_frame(days[days.dayofweek < 6][:48], "shop"), make_series_frame(days[:56], "web")]
        )
    )
    future = build_future_frame(table, 8)
    assert list(future.ds) == [*days[days.dayofweek < 6][48:56], *days[56:64]]
    assert list(future.step_index) == [1, 2, 3, 4, 5, 6, 8, 9, *range(8)]


@pytest.mark.parametrize("seed", range(5))
def test_random_gaps_are_imputed_without_calendar_or_look_ahead(seed):
    rng = np.random.default_rng(seed)
    days = pd.date_range("2021-01-04", periods=rng.integers(25, 120))
    frame = make_series_frame(days, y=rng.normal(50, 1, len(days)) + 5 * (seed % 2) * days.dayofweek)
    frame = frame[(rng.random(len(days)) < 0.85) | days.isin(days[[0, -1]])]
    original = read_series(frame).series
    assert list(original.ds) == list(days.asi8)
    for gap_index in np.flatnonzero(original.bridged):
        modified = read_series(frame.assign(y=frame.y.where(frame.ds <= days[gap_index], -frame.y))).series
        np.testing.assert_array_equal(modified.y[: gap_index + 1], original.y[: gap_index + 1])


def test_imputation_is_seasonal_only_if_seasonal_error_is_lower():
    days = pd.date_range("2021-01-04", periods=40)
    frame = pd.concat(
        [make_series_frame(days, "rising"), make_series_frame(days, "weekly", 0.5 + 10 * days.dayofweek)]
    ).drop(28)
    series = read_series(frame).series
    assert (series.values(0)[28], series.values(1)[28]) == (27.5, 0.5)
    assert np.isnan(split_holdout(series, 12, "shop").test[:, 0]).all()


def test_counts_with_gaps_and_no_zeros_require_fill():
    rng = np.random.default_rng(0)
    days = pd.date_range("2021-01-04", periods=90)
    sales = rng.poisson([[0.3], [2.5], [2.5]], (3, 90))
    sales[:, 0], sales[1, -1] = 1, 1
    dense_frame = pd.concat([make_series_frame(days, name, y) for name, y in zip("abc", sales, strict=True)])
    for frame in (
        dense_frame[dense_frame.y > 0],
        dense_frame[(dense_frame.y > 0) & (dense_frame.unique_id > "a")],
    ):
        with pytest.raises(InputError, match=r"set fill= \(--fill\) to 0"):
            read_series(frame)
    filled = read_series(dense_frame[dense_frame.y > 0], TableOptions(fill="0")).series
    assert list(filled.y) == list(sales.ravel()) and filled.bridged is None
    assert read_series(dense_frame[dense_frame.y > 0], TableOptions(fill="bridge")).series.bridged.any()
    assert read_series(dense_frame.drop(range(5, 60, 3))).series.bridged.sum() == 57
    with pytest.raises(InputError, match="a number or 'bridge'"):
        TableOptions(fill="nan")


def test_sales_dataset_with_missing_weeks_is_read_without_options():
    table = read_series(get_shared_path("pools/orange_juice.sales.parquet"))
    assert table.series.seasons == (52,) and np.sum(~table.series.bridged) == 31_988


@pytest.mark.parametrize("representation", ["zone", "offsets", "naive"])
@pytest.mark.parametrize(
    ("freq", "zone"), [("h", "Europe/Berlin"), ("15min", "America/New_York"), ("h", "Australia/Sydney")]
)
def test_season_length_is_constant_across_daylight_saving_transitions(representation, freq, zone):
    hours = pd.date_range("2023-03-01", "2023-11-30", freq=freq, tz=zone)
    time_values = {"zone": hours, "offsets": hours.astype(str), "naive": hours.tz_localize(None)}[
        representation
    ]
    table = read_series(make_series_frame(time_values, y=hours.hour + 0.5))
    season_length = table.series.seasons[0]
    assert table.series.bridged.sum() == season_length // 24 and (np.diff(table.series.ds) > 0).all()
    np.testing.assert_array_equal(
        table.series.y, np.arange(len(table.series.y)) % season_length * 24 // season_length + 0.5
    )


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    "end", ["2024-03-30 23:00", "2024-10-26 23:00", "2024-10-27 02:00+02:00", "2024-10-27 02:00+01:00"]
)
def test_future_timestamps_keep_seasonal_phase_across_daylight_saving(end, as_text):
    hours = pd.date_range("2023-10-01", "2024-11-30", freq="h", tz="Europe/Berlin")
    last = hours.get_loc(pd.Timestamp(end, tz="Europe/Berlin")) + 1
    future = build_future_frame(
        read_series(make_series_frame(hours[:last].astype(str) if as_text else hours[:last])), 30
    )
    assert list(future.ds.astype(str)) == list(hours[last : last + 30].astype(str))
    assert list((future.step_index + hours[last - 1].hour + 1) % 24)[1:] == list(future.ds.dt.hour)[1:]


@pytest.mark.parametrize("is_local_time", [False, True])
def test_six_hourly_periods_follow_utc_or_local_time(is_local_time):
    timestamps = pd.date_range(
        "2024-03-25", periods=40, freq="6h", tz=None if is_local_time else "Europe/Berlin"
    )
    timestamps = timestamps.tz_localize("Europe/Berlin") if is_local_time else timestamps
    assert list(build_future_frame(read_series(make_series_frame(timestamps[:35])), 5).ds) == list(
        timestamps[35:]
    )


@pytest.mark.parametrize("row", [30, 24 * 6 + 12])
def test_repeated_hour_outside_daylight_saving_transition_is_duplicate(row):
    hours = pd.date_range("2021-01-04", periods=200, freq="h")
    with pytest.raises(InputError, match="duplicate rows"):
        read_series(make_series_frame(hours.insert(row, hours[row])))


def test_workbook_times_are_rounded_to_the_second(tmp_path):
    hours = pd.date_range("2021-01-04", periods=50, freq="h")
    make_series_frame(hours + pd.to_timedelta(np.resize([0, -3, 2], 50), "ms")).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    assert list(read_series(tmp_path / "a.xlsx").series.ds) == list(hours.asi8)


def test_forecast_table_accepts_repeated_daylight_saving_hour():
    hours = pd.date_range("2023-10-28", periods=60, freq="h", tz="Europe/Berlin").tz_localize(None)
    table = read_forecasts(
        make_series_frame(hours).assign(ann=50.5, cutoff=hours.floor("D") - np.timedelta64(1, "h")),
        TableOptions(models="ann"),
    )
    assert list(table.panel.ds) == list(hours.unique().asi8) and "the clocks repeat" in table.describe()


def test_empty_weekday_in_sparse_data_is_not_closed():
    days = pd.Timestamp("2023-01-02") + pd.to_timedelta(
        [0, 1, 9, 17, 18, 28, 36, 37, 45, 53, 56, 64, 72, 80, 88], "D"
    )
    assert read_series(make_series_frame(days), TableOptions(fill=0)).series.seasons == (7,)
