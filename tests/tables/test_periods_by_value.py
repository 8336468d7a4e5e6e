"""Inferring periods from values: non-English names, a column per hour, integer dates and jitter."""

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series

pytestmark = pytest.mark.filterwarnings("ignore::forecomb.errors.InputWarning")

MONTHS = pd.date_range("2021-03-01", periods=30, freq="MS")
DAYS = pd.date_range("2023-12-13", periods=60)
WEEKS = pd.date_range("2022-06-06", periods=60, freq="7D").isocalendar().astype(int)
HOURS = pd.date_range("2024-01-13", periods=96, freq="h")
GERMAN_MONTHS = [
    "Januar",
    "Februar",
    "März",
    "April",
    "Mai",
    "Juni",
    "Juli",
    "August",
    "September",
    "Oktober",
]
GERMAN_MONTHS += ["November", "Dezember"]


def make_noise(*shape):
    return np.random.default_rng(0).normal(2000, 30, shape).round()


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("shops", [[], ["Nord", "Süd"], [1, 2, 3]])
@pytest.mark.parametrize(
    ("periods", "season_length"),
    [
        ({"Jahr": MONTHS.year, "Monat": MONTHS.month}, 12),
        ({"Mes": MONTHS.month, "Año": MONTHS.year}, 12),
        ({"År": WEEKS.year.to_numpy(), "Vecka": WEEKS.week.to_numpy()}, 52),
        ({"Jahr": DAYS.year, "Monat": DAYS.month, "Tag": DAYS.day}, 7),
        ({"Année": range(2001, 2021)}, 1),
        ({"Datum": HOURS.normalize(), "Stunde": HOURS.hour}, 24),
        ({"Periode": 100 * MONTHS.year + MONTHS.month}, 12),
        ({"Datum": DAYS.strftime("%Y%m%d").astype(int)}, 7),
        ({"Woche": range(1, 31)}, 1),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else None,
)
def test_time_columns_are_inferred_under_names_in_any_language(periods, season_length, shops, direction):
    table = pd.DataFrame(periods)
    table = pd.concat([table.assign(Filiale=shop) for shop in shops]) if shops else table
    table = table.assign(Umsatz=make_noise(len(table)))
    series = read_series(table[::direction]).series
    assert (len(series), series.seasons[0]) == (len(shops) or 1, season_length)
    assert list(series.y) == list(table.Umsatz)
    panel = read_forecasts(table.assign(y=table.Umsatz + 0.5)[::direction]).panel
    assert panel.models == ("Umsatz",) and list(panel.forecasts[0]) == list(table.Umsatz)


def test_year_and_month_columns_next_to_dates_are_not_series():
    table = pd.DataFrame(
        {"Datum": MONTHS, "Jahr": MONTHS.year, "Monat": MONTHS.month, "Umsatz": make_noise(30)}
    )
    assert list(read_series(table).series.y) == list(table.Umsatz)


@pytest.mark.parametrize("seed", range(20))
def test_small_or_year_like_values_are_not_periods(seed):
    rng = np.random.default_rng(seed)
    values = {"a": rng.integers(1990, 2010, 24), "b": rng.integers(1, 13, 24), "c": rng.integers(1, 5, 24)}
    assert len(read_series(pd.DataFrame(values)).series) == 3


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Año": np.arange(24) // 4 + 2015, "Trimestre": np.arange(24) % 4 + 1}, "to 'Año,Trimestre'"),
        ({"Datum": HOURS.normalize(), "Stunde": HOURS.hour + 1}, "to 'Datum,Stunde'"),
        ({"Jahr": np.arange(36) // 12 + 2015, "Monat": GERMAN_MONTHS * 3}, "as numbers or in English"),
        ({"Artikel": list("abc"), **dict.fromkeys(GERMAN_MONTHS, 5.5)}, "'Mai' is between periods"),
        ({"Row Labels": ["2021", "Jan", "Feb", "Mar", "2022", "Jan"]}, "the year 2021 as a heading"),
        ({"Date": DAYS, **dict(enumerate(make_noise(24, 60)))}, "times of each day, or series"),
        ({"Date": DAYS.strftime("%d%m%Y").astype(int)}, "are dates, give their date_format"),
        ({"Date": HOURS + pd.to_timedelta(make_noise(96) ** 2 % 3600, "s")}, "events at irregular times"),
    ],
)
def test_ambiguous_table_error_names_the_cause(columns, message):
    table = pd.DataFrame(columns)
    with pytest.raises(InputError, match=message):
        read_series(table.assign(Umsatz=make_noise(len(table))))


@pytest.mark.parametrize(
    ("headers", "first_hour"),
    [
        ([f"{hour:02}:00" for hour in range(24)], 0),
        ([f"{hour % 24}:00" for hour in range(1, 25)], 1),
        ([f"{hour:02}:00-{hour + 1:02}:00" for hour in range(24)], 0),
        (list(HOURS[:24].strftime("%I %p")), 0),
        ([f"HE{hour:02}" for hour in range(1, 25)], 1),
        ([f"Stunde {hour}" for hour in range(1, 25)], 1),
        (list(range(24)), 0),
    ],
)
def test_column_per_hour(headers, first_hour):
    load = make_noise(96) + 500 * np.sin(np.arange(96) * np.pi / 12)
    sheet = pd.DataFrame(load.reshape(4, 24), columns=headers).assign(Date=HOURS[::24], Day=list("abcd"))
    series = read_series(sheet).series
    assert list(series.y) == list(load) and list(series.ds) == list(HOURS.shift(first_hour).asi8)
    assert read_series(pd.concat([sheet.assign(zone_id=zone) for zone in (1, 2)])).series.lengths[1] == 96


def test_row_per_hour_and_column_per_day():
    sheet = pd.DataFrame(make_noise(4, 24).T, columns=HOURS[::24].date).assign(Hour=range(24))
    series = read_series(sheet).series
    assert list(series.y) == list(make_noise(96)) and list(series.ds) == list(HOURS.asi8)


def test_24_numbered_columns_without_daily_profile_are_series():
    assert len(read_series(pd.DataFrame(make_noise(60, 24), DAYS).add_prefix("Shop ")).series) == 24


@pytest.mark.parametrize(
    ("dates", "date_format", "is_format_explicit"),
    [
        (DAYS, "%y%m%d", False),
        (pd.date_range("2020-01-01", periods=60), "%y%m%d", False),
        (MONTHS, "%y%m%d", False),
        (HOURS, "%Y%m%d%H", False),
        (HOURS, "%Y%m%d%H%M", False),
        (DAYS, "%d%m%Y", True),
        (DAYS, "%Y%j", True),
    ],
)
def test_dates_stored_as_integers(dates, date_format, is_format_explicit):
    table = pd.DataFrame({"Date": dates.strftime(date_format).astype(int), "y": 5.5, "ann": 5.25})
    options = TableOptions(date_format=date_format if is_format_explicit else None)
    series_table, history = read_series(table[:-1], options), read_forecasts(table[:-1], options)
    assert int(series_table.build_future_frame(1, {}).Date[0]) == table.Date.iloc[-1]
    later_table = read_forecasts(table[-1:], history.plan, future=True)
    assert [*history.panel.ds, *later_table.panel.ds] == list(dates.asi8)


@pytest.mark.parametrize(
    ("dates", "date_format"),
    [(DAYS, "%Y年%m月%d日"), (HOURS, "%d%b%Y:%H:%M:%S"), (HOURS, "%d.%m.%Y %H:%M - %d.%m.%Y %H:59")],
)
def test_date_formats_of_other_programs(dates, date_format):
    table = pd.DataFrame({"When": dates.strftime(date_format), "y": 5.5})
    assert list(read_series(table[::-1]).series.ds) == list(dates.asi8)


@pytest.mark.parametrize("per_year", [4, 12])
def test_r_fractional_year_periods(per_year, tmp_path):
    rows = [f'"{row + 1}"\t{2020 + row / per_year:.3f}\t5.5' for row in range(24)]
    (tmp_path / "r.txt").write_text("\n".join(['"time"\t"sales"', *rows]))
    table = read_series(tmp_path / "r.txt")
    assert table.series.seasons == (per_year,)
    assert table.build_future_frame(1, {}).time[0].start_time == pd.Timestamp(2020 + 24 // per_year, 1, 1)


def test_unnamed_multiindex_gives_ids_and_periods():
    index = pd.MultiIndex.from_product([["a", "b"], MONTHS.to_period()])
    assert list(read_series(pd.DataFrame({"c0": make_noise(60)}, index)).series.ids) == ["a", "b"]


@pytest.mark.parametrize("zone", [None, "Asia/Kolkata"])
@pytest.mark.parametrize(
    ("timestamps", "min_jitter", "max_jitter"),
    [(HOURS, 0, 20), (HOURS, -5, 5), (HOURS, 0, 2), (DAYS, 70_000, 84_000)],
)
def test_jittered_timestamps_are_snapped_to_the_grid(timestamps, min_jitter, max_jitter, zone):
    timestamps = timestamps.tz_localize(zone)
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(min_jitter, max_jitter, len(timestamps)), "s")
    table = read_series(pd.DataFrame({"ds": timestamps + jitter, "y": 5.5}))
    assert list(table.series.ds) == list(timestamps.asi8) and "Times were moved" in table.describe()


def test_horizon_with_jittered_timestamps_raises():
    timestamps = HOURS + pd.to_timedelta(make_noise(96) % 20, "s")
    with pytest.raises(InputError, match="irregular"):
        read_forecasts(pd.DataFrame({"ds": timestamps, "horizon": 2, "y": 5.5, "ann": 5.25}))
