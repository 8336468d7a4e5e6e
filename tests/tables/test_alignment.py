"""Integer periods are either one calendar, or count within each series."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series

MOSTLY_ALIGNED, RAGGED = [20, 40, 40, 40], [20, 27, 33, 40]


def make_table(lengths, time_col="ds"):
    rng = np.random.default_rng(0)
    periods = np.concatenate([np.arange(1, length + 1) for length in lengths])
    y = rng.normal(100, 5, len(periods))
    forecasts = {name: y + rng.normal(0, std, len(y)) for name, std in {"ann": 1, "bob": 2, "cy": 3}.items()}
    return pd.DataFrame(
        {"unique_id": np.repeat(range(len(lengths)), lengths), time_col: periods, "y": y, **forecasts}
    )


@pytest.mark.parametrize(
    ("lengths", "time_col", "options"),
    [(MOSTLY_ALIGNED, "ds", {}), (RAGGED, "week", {}), (RAGGED, "ds", {"shared_calendar": True})],
)
def test_series_that_ends_early_does_not_learn_from_later_periods(lengths, time_col, options):
    table = make_table(lengths, time_col)
    table.loc[19, "y"] = np.nan
    changed = table.assign(ann=table.ann + 8 * (table[time_col] >= 20) * (table.unique_id > 0))
    expected, result = (forecomb.combine(rows, pooling=1, **options) for rows in (table, changed))
    pd.testing.assert_frame_equal(result, expected)


@pytest.mark.parametrize(
    ("lengths", "time_col", "template", "shared_calendar", "expected"),
    [
        (RAGGED, "ds", None, None, False),
        (RAGGED, "period", None, None, False),
        (RAGGED, "ds", "V{}", None, False),
        (RAGGED, "sales_week", None, None, True),
        (RAGGED, "WeekNo", None, None, True),
        (RAGGED, "ds", "Week {}", None, True),
        (RAGGED, "ds", "d_{}", None, True),
        (RAGGED, "week", None, False, False),
        (MOSTLY_ALIGNED, "ds", None, None, True),
    ],
)
def test_both_readers_infer_the_same_alignment(lengths, time_col, template, shared_calendar, expected):
    table = make_table(lengths, time_col)
    if template:
        table[time_col] = table[time_col].map(template.format)
    options = TableOptions(time_col=time_col, shared_calendar=shared_calendar)
    forecasts = read_forecasts(table, options)
    assert forecasts.panel.dated == read_series(table, options).series.dated == expected
    assert ("aligned by their ends" in forecasts.describe()) != expected


def test_large_integer_periods_are_not_nanoseconds():
    table = make_table(MOSTLY_ALIGNED).assign(ds=lambda rows: rows.ds + 10**10)
    series = read_series(table).series
    assert series.dated and not series.has_dates


@pytest.mark.parametrize("lengths", [MOSTLY_ALIGNED, RAGGED])
def test_saved_combiner_keeps_the_alignment(tmp_path, lengths):
    table = make_table(lengths)
    future = table.groupby("unique_id").tail(1).drop(columns="y").assign(ds=lambda rows: rows.ds + 1)
    combiner = forecomb.Combiner().fit(table)
    combiner.save(tmp_path / "combiner.zip")
    loaded = forecomb.Combiner.load(tmp_path / "combiner.zip")
    pd.testing.assert_frame_equal(loaded.predict(future), combiner.predict(future))


@pytest.mark.parametrize(
    ("time_col", "periods"), [("month", [*range(9, 13), *range(1, 9)]), ("week", [51, 52, 1, 2])]
)
def test_integers_that_run_into_the_next_year_are_refused(time_col, periods):
    table = make_table([len(periods)], time_col).assign(**{time_col: periods})
    with pytest.raises(forecomb.InputError, match=f"'{time_col}' restarts at 1 after {max(periods)}"):
        read_forecasts(table)
    assert read_forecasts(table.sort_values(time_col, ascending=False)).panel.ds.tolist() == sorted(periods)
