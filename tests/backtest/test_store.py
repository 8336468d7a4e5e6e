import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError
from forecomb.backtest import versions
from forecomb.backtest.grid import BacktestGrid, resolve_future_periods
from forecomb.backtest.plan import plan_shards
from forecomb.backtest.pool import resolve_pool
from forecomb.backtest.store import read_shard
from tests.backtest.fake_models import (
    FAULT_TRIGGER,
    Drift,
    assert_same_backtest,
    make_pool_entry,
    make_random_walks,
    make_series_from_values,
    run_backtest,
)

SERIES = make_series_from_values([[1, 3, 2, 6, 5, 9, 4], [FAULT_TRIGGER, 2, 4, 8], [5, 5, 5, 5, 5, 0]])
POOL = [
    make_pool_entry("Drift"),
    make_pool_entry("Faulty", fault="raise"),
    make_pool_entry("TrainingReporter"),
]
FORMAT_1_STORE = Path(__file__).parents[1] / "fixtures" / "store-v1"


def test_second_run_reuses_shards_and_fits_only_new_models(tmp_path):
    first, second = (run_backtest(SERIES, POOL, store=tmp_path) for _ in range(2))
    assert (first.fitted, first.reused, second.fitted, second.reused) == (5, 0, 0, 5)
    assert_same_backtest(run_backtest(SERIES, POOL), first)
    assert_same_backtest(first, second)
    third = run_backtest(SERIES, ["Naive2", *POOL[::-1]], store=tmp_path)
    assert (third.fitted, third.reused) == (1, 5)
    assert third.files == tuple(sorted(tmp_path.rglob("*.parquet")))


@pytest.mark.parametrize(
    "change",
    [
        {"series": replace(SERIES, y=np.append(np.nextafter(1, 2), SERIES.y[1:]))},
        {"series": replace(SERIES, ds=SERIES.ds + 1)},
        {"series": replace(SERIES, ids=SERIES.ids[::-1])},
        {"series": replace(SERIES, seasons=(1, 2))},
        {"series": replace(SERIES, dated=True)},
        {"pool": [make_pool_entry("Drift", slope=2)]},
        {"pool": [make_pool_entry("Drift", max_history=3)]},
        {"pool": [make_pool_entry("LengthReporter", "Drift")]},
        {"horizon": 3},
        {"origins": [0, 1, 2]},
        {"seed": 1},
        {"future_ds": np.array([[20, 21]] * 3)},
    ],
)
def test_changed_input_invalidates_stored_shards(tmp_path, change):
    arguments = {"series": SERIES, "pool": [make_pool_entry("Drift")], "store": tmp_path}
    run_backtest(**arguments)
    assert run_backtest(**arguments | change).reused == 0


def test_library_upgrade_invalidates_stored_shards(tmp_path, monkeypatch):
    run_backtest(SERIES, ["Naive2"], store=tmp_path)
    monkeypatch.setattr(versions, "format_library_versions", lambda *names: "newer")
    assert run_backtest(SERIES, ["Naive2"], store=tmp_path).reused == 0


def test_key_covers_the_state_of_a_model_instance(tmp_path):
    reused = [run_backtest(SERIES, [Drift(slope)], store=tmp_path).reused for slope in (1, 2, 1)]
    assert reused == [0, 0, 1]


@pytest.mark.parametrize("target", ["{directory}/edited_model.py:Flat", "edited_model:Flat"])
def test_key_covers_the_source_of_a_user_model(tmp_path, monkeypatch, target):
    monkeypatch.syspath_prepend(tmp_path)
    runs = []
    for level in (1, 1, 20):
        source = f"class Flat:\n    def forecast(self, y, h):\n        return {{'mean': [{level}] * h}}\n"
        (tmp_path / "edited_model.py").write_text(source)
        result = run_backtest(
            SERIES, [target.format(directory=tmp_path)], store=tmp_path / "store", timeout=60
        )
        runs.append((result.reused, result.panel.forecasts[0, 0]))
    assert runs == [(0, 1), (1, 1), (0, 20)]


def assert_drift_losses(table):
    rows = table[(table.model == "Drift") & (table.origin == 3)]
    # The first series was 1, 3, 2, 6 at that origin, so its scale was 7/3. The third had no scale yet.
    expected = {
        "unique_id": ["s000", "s000", "s002", "s002"],
        "cutoff": [4, 4, 3, 3],
        "ds": [5, 6, 4, 5],
        "step": [1, 2, 1, 2],
        "y": [5.0, 9, 5, 5],
        "forecast": [7.0, 8, 6, 7],
        "absolute": [2.0, 1, 1, 2],
        "squared": [4.0, 1, 1, 4],
        "smape": [400 / 12, 200 / 17, 200 / 11, 400 / 12],
        "scaled": [6 / 7, 3 / 7, np.nan, np.nan],
    }
    pd.testing.assert_frame_equal(rows[list(expected)].reset_index(drop=True), pd.DataFrame(expected))
    failed = table[table.failure.notna()]
    assert set(zip(failed.model, failed.unique_id, strict=True)) == {("Faulty", "s001")}
    assert failed[["forecast", "absolute", "smape"]].isna().all(axis=None)


def test_pandas_reads_the_losses(tmp_path):
    run_backtest(SERIES, POOL, store=tmp_path)
    assert_drift_losses(pd.read_parquet(tmp_path))


def test_dates_are_stored_as_timestamps_and_model_names_are_sanitized(tmp_path):
    days = pd.date_range("2020-01-01", periods=5)
    series = replace(make_random_walks([5]), ds=days.as_unit("ns").asi8, dated=True)
    run_backtest(series, [make_pool_entry("Drift", "../_ü/..")], store=tmp_path / "store", origins=[1])
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    row = pd.read_parquet(tmp_path / "store").iloc[0]
    assert (row.model, row.cutoff, row.ds) == ("../_ü/..", days[3], days[4])


def test_years_are_stored_as_integers(tmp_path):
    series = replace(make_random_walks([5]), ds=np.arange(2001, 2006), dated=True)
    run_backtest(series, [make_pool_entry("Drift")], store=tmp_path, origins=[1])
    row = pd.read_parquet(tmp_path).iloc[0]
    assert (row.cutoff, row.ds) == (2004, 2005)


def test_format_1_store_is_readable_but_not_reused(tmp_path):
    """The fixture is the output of a backtest of `POOL[:2]` on `SERIES` in format 1."""
    table = pd.read_parquet(FORMAT_1_STORE)
    assert_drift_losses(table)
    faulty_rows = table[table.model == "Faulty"]
    first_series = faulty_rows[faulty_rows.unique_id == "s000"].sort_values(["cutoff", "step"])
    assert first_series.forecast.tolist() == [7, 8, 10, 5, 6]
    assert set(faulty_rows.failure.dropna()) == {"ArithmeticError: no good"}
    shutil.copytree(FORMAT_1_STORE, tmp_path, dirs_exist_ok=True)
    assert run_backtest(SERIES, POOL[:2], store=tmp_path).reused == 0
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "v1"), table)


def test_format_2_store_is_readable():
    """The fixture is the store of a backtest of `[*POOL[:2], "Naive"]` on `SERIES` with levels (0.1, 0.9)."""
    store = FORMAT_1_STORE.with_name("store-v2")
    table = pd.read_parquet(store)
    assert_drift_losses(table)
    # The first series has differences 2, -1 and 4, and a random walk's interval grows as sqrt(step).
    expected = 6 + np.outer(np.sqrt([7, 14]), [-1.28155157, 1.28155157])
    rows = table.query("model == 'Naive' and unique_id == 's000' and origin == 3")
    np.testing.assert_array_equal(np.stack(rows["levels"]), [[0.1, 0.9]] * 2)
    np.testing.assert_allclose(np.stack(rows["quantiles"]), expected)
    grid = BacktestGrid(SERIES, 2, (3, 1, 0), resolve_future_periods(SERIES, 2, None), 0, (0.1, 0.9))
    (shard,) = plan_shards(grid, resolve_pool(["Naive"]))
    result = read_shard(next(store.glob("v2/*/Naive-*/*.parquet")), shard)
    np.testing.assert_allclose(result.quantiles[:, 0, 0].T, expected)


@pytest.mark.parametrize("corruption", ["empty", "truncated", "other shard", "foreign file"])
def test_corrupt_shard_is_recomputed(tmp_path, corruption):
    first = run_backtest(SERIES, POOL, store=tmp_path)
    path, other_path = first.files[-1], first.files[-2]
    original_bytes = path.read_bytes()
    contents = {
        "empty": b"",
        "truncated": original_bytes[: len(original_bytes) // 2],
        "other shard": other_path.read_bytes(),
        "foreign file": pd.DataFrame({"forecast": [1.0]}).to_parquet(),
    }
    path.write_bytes(contents[corruption])
    second = run_backtest(SERIES, POOL, store=tmp_path)
    assert second.fitted == 1
    assert_same_backtest(first, second)
    assert path.read_bytes() == original_bytes


def test_bit_flip_does_not_change_the_result(tmp_path):
    pool = resolve_pool(POOL[1:2])
    first = run_backtest(SERIES, pool, store=tmp_path)
    original_bytes = first.files[0].read_bytes()
    rng = np.random.default_rng(0)
    for position in rng.integers(len(original_bytes), size=300):
        corrupt_bytes = bytearray(original_bytes)
        corrupt_bytes[position] ^= 1 << rng.integers(8)
        first.files[0].write_bytes(corrupt_bytes)
        assert_same_backtest(first, run_backtest(SERIES, pool, store=tmp_path))


def test_memory_error_is_retried(tmp_path):
    pool = [make_pool_entry("Faulty", fault="memory")]
    assert [run_backtest(SERIES, pool, store=tmp_path).reused for _ in range(2)] == [0, 0]


def test_only_stale_temporary_files_are_deleted(tmp_path):
    directory = run_backtest(SERIES, POOL[:1], store=tmp_path).files[0].parent
    stale_path, recent_path = directory / ".a.draft.parquet", directory / ".b.draft.parquet"
    stale_path.touch()
    recent_path.touch()
    os.utime(stale_path, (0, 0))
    run_backtest(SERIES, POOL[:1], store=tmp_path)
    assert (stale_path.exists(), recent_path.exists()) == (False, True)
    assert len(pd.read_parquet(tmp_path)) == 13


def test_store_path_that_is_a_file_raises(tmp_path):
    (tmp_path / "file").write_text("content")
    with pytest.raises(InputError, match="loss store"):
        run_backtest(SERIES, POOL, store=tmp_path / "file")
