"""Fuzz the readers: a corrupted table must give a well-formed result or an `InputError`."""

import datetime as dt
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError
from forecomb.tables.files.writing import write_table
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from forecomb.tables.raw import read_series
from tests.tables.samples import assert_well_formed, make_history

pytestmark = pytest.mark.filterwarnings("error", "ignore::forecomb.errors.InputWarning")

CORRUPT_CELLS = [
    *(None, np.nan, pd.NA, pd.NaT, np.inf, -1, 0, 0.5, 1e308, 2**62, 10**400, True, 1j, Decimal("1.5")),
    *("", " ", "x", "007", "1,250", "1e999", "31/02/2020", "01/02/2020", "2020-W60", "2020Q1", "0000-01-01"),
    *(
        "2020-01-12T00:00+25:00",
        "2020-01-12T00:00Z",
        "9999-12-31",
        "1680-01-01",
        "\ud800",
        "٣",
        b"\xff",
        [1],
        {},
    ),
    *(pd.Timestamp("2020-01-12", tz="UTC"), pd.Timestamp("1700-01-01"), dt.date(1, 1, 1), pd.Timedelta(1)),
]
COLUMN_NAMES = [
    "",
    "y",
    "Y",
    "ds",
    "date",
    "id",
    "model",
    "value",
    "month",
    "cutoff",
    "ETS-lo-80",
    "2020",
    0,
    None,
]
DTYPES = [
    object,
    str,
    "string",
    "category",
    "float32",
    "Int64",
    "uint64",
    bool,
    "datetime64[s]",
    "timedelta64[ns]",
]
CORRUPT_BYTES = [
    b"",
    b",",
    b";",
    b"\t",
    b'"',
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b" ",
    b"-",
    b".",
    b"9" * 30,
]
ROLE_OPTIONS = [
    "id_col",
    "time_col",
    "cutoff_col",
    "target_col",
    "model_col",
    "value_col",
    "quantile_col",
    "horizon_col",
    "group_col",
    "importance_col",
]


def make_random_table(rng):
    periods = rng.choice(
        [None, np.arange(5), pd.date_range("2020-01-31", periods=5, freq="ME", tz="Asia/Tokyo")]
    )
    frame = make_history(ids=["007", "b"], periods=periods, h=rng.choice([1, 1, 2]))
    format_draw = rng.random()
    if format_draw > 0.85:
        horizons = np.arange(len(frame)) % 2
        return frame.drop(columns="cutoff").assign(horizon=horizons, store="x", **{"ETS-q-10": frame.ETS - 1})
    if format_draw > 0.7:
        long = frame.melt(["unique_id", "ds", "cutoff", "y"], var_name="model")
        return pd.concat([long.assign(quantile=level) for level in (0.1, 0.9)], ignore_index=True)
    if format_draw < 0.2:
        return frame.melt(["unique_id", "ds", "cutoff", "y"], var_name="model")
    return frame[["unique_id", "ds", "y"]] if format_draw < 0.4 else frame


def corrupt_frame(frame, rng):
    frame = frame.copy()
    column, action = rng.randrange(frame.shape[1]), rng.randrange(7)
    if action <= 2:
        cells = frame.iloc[:, column].to_numpy(object, copy=True)
        cell = rng.choice(CORRUPT_CELLS)
        for row in range(len(cells)) if action == 0 else [rng.randrange(len(cells))]:
            cells[row] = cell
        frame.isetitem(column, pd.Series(cells, frame.index, object))
    elif action == 3:
        frame.columns = [
            rng.choice(COLUMN_NAMES) if i == column else name for i, name in enumerate(frame.columns)
        ]
    elif action == 4 and frame.shape[1] > 1:
        frame = frame.iloc[:, [i for i in range(frame.shape[1]) if i != column]]
    elif action == 5:
        frame = frame.iloc[rng.sample(range(len(frame)), rng.randint(1, len(frame)))]
    else:
        try:
            values = frame.iloc[:, column].astype(rng.choice(DTYPES))
        except ValueError, TypeError, ArithmeticError, Warning:
            return frame
        frame.isetitem(column, values)
    return frame


def count_successful_reads(source, rng, names=()):
    """Read `source` as forecasts and as raw series, and count the reads that succeed."""
    roles = {rng.choice(ROLE_OPTIONS): rng.choice(names)} if len(names) and rng.random() < 0.3 else {}
    table_options = TableOptions(losses=rng.random() < 0.1, **roles)
    success_count = 0
    try:
        tables = {"one": source, "two": make_random_table(rng)} if rng.random() < 0.1 else source
        actuals = corrupt_frame(make_random_table(rng), rng) if rng.random() < 0.1 else None
        table = read_forecasts(tables, table_options, future=rng.random() < 0.3, actuals=actuals)
    except InputError:
        pass
    else:
        assert_well_formed(table.panel)
        assert (
            len(table.build_row_frame(np.arange(table.panel.n_rows), {"_": table.panel.y}))
            == table.panel.n_rows
        )
        assert table.describe() and len(table.time_encoding.decode_periods(table.panel.ds))
        success_count += 1
    try:
        series_table = read_series(source, table_options)
        future = series_table.get_future_periods(2)
    except InputError:
        return success_count
    assert np.isfinite(series_table.series.y).all() and series_table.describe()
    assert (future[:, 0] > series_table.series.ds[series_table.series.offsets[1:] - 1]).all()
    assert len(series_table.build_future_frame(2, {"_": future})) == future.size
    return success_count + 1


@pytest.mark.parametrize("seed", range(4))
def test_corrupted_frames_are_read_or_rejected(seed):
    rng, success_count = random.Random(seed), 0
    for _ in range(100):
        frame = make_random_table(rng)
        for _ in range(rng.randint(1, 3)):
            frame = corrupt_frame(frame, rng)
        success_count += count_successful_reads(frame, rng, list(frame.columns))
    assert 20 < success_count < 180


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
@pytest.mark.parametrize("seed", range(1))
def test_corrupted_files_are_read_or_rejected(tmp_path, suffix, seed):
    rng, path, success_count = random.Random(f"{suffix}{seed}"), tmp_path / f"table{suffix}", 0
    for _ in range(60):
        write_table(make_random_table(rng), path)
        content = bytearray(path.read_bytes())
        for _ in range(rng.randint(0, 3)):
            start = rng.randrange(len(content) + 1)
            replacement = rng.choice(CORRUPT_BYTES)
            content[
                start : start + rng.choice([0, len(replacement), len(replacement), 1, 40, len(content)])
            ] = replacement
        path.write_bytes(content)
        success_count += count_successful_reads(path, rng)
    assert 5 < success_count < 115
