"""`Combiner.save` and `Combiner.load`: round trips, earlier formats, corruption and file permissions."""

import json
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from forecomb import Combiner, InputError
from forecomb.atomic import replace_atomically
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
FORMAT_1_PATH = FIXTURE_DIRECTORY / "combiner-v1.zip"
FORMAT_2_PATH = FIXTURE_DIRECTORY / "combiner-v2.zip"


def test_loaded_combiner_updates_and_predicts_like_the_original(tmp_path):
    history, future = make_backtest_tables(windows=9)
    for table in (history, future):
        table["unique_id"] = table["unique_id"].str[1:].astype(int)
    history = history.assign(revenue=3.0, store=np.where(history["unique_id"] < 4, "north", "south"))
    series = history[["unique_id", "ds", "y"]].drop_duplicates()
    initial_rows = pl.from_pandas(history.query("ds < 22"))
    new_rows = pl.from_pandas(history.query("ds >= 22"))
    future = pl.from_pandas(future)

    original = Combiner(group_col="store", importance_col="revenue", window=np.int64(9))
    original.fit(initial_rows, series=series).save(tmp_path / "saved")
    loaded = Combiner.load(tmp_path / "saved")
    assert loaded.summary() == original.summary()
    original.update(new_rows)
    loaded.update(new_rows)
    assert loaded.predict(future, level=80).equals(original.predict(future, level=80))
    assert loaded.weight_history().equals(original.weight_history())


def test_custom_loss_function_is_not_serialized(tmp_path):
    def compute_cubic_loss(y, forecasts):
        return np.abs(y - forecasts) ** 3

    history, _ = make_one_step_tables()
    original = Combiner(loss=compute_cubic_loss).fit(history)
    original.save(tmp_path / "saved")
    with zipfile.ZipFile(tmp_path / "saved") as archive:
        assert {Path(name).suffix for name in archive.namelist()} == {".json", ".parquet"}
    with pytest.raises(InputError, match="Pass it again as loss="):
        Combiner.load(tmp_path / "saved")
    loaded = Combiner.load(tmp_path / "saved", loss=compute_cubic_loss)
    pd.testing.assert_frame_equal(loaded.weights_, original.weights_)


def test_format_1_loads_settings_and_history():
    history, future = make_backtest_tables(series=3, dated=True)
    series = history[["unique_id", "ds", "y"]].drop_duplicates()
    loaded = Combiner.load(FORMAT_1_PATH)
    assert loaded.settings_ == {"pooling": 0.5, "window": 6, "loss": "absolute", "per_step": True}
    expected = Combiner("inverse_loss", **loaded.settings_).fit(history, series=series)
    pd.testing.assert_frame_equal(loaded.predict(future, level=80), expected.predict(future, level=80))
    pd.testing.assert_frame_equal(loaded.weight_history(), expected.weight_history())


def add_store_and_quantiles(table):
    quantiles = {
        f"{model}-q-{percent}": table[model] + (percent - 50) / 20 for model in "abc" for percent in (10, 90)
    }
    return table.assign(store=(table["unique_id"] == "s0") * 7, **quantiles)


def test_format_2_loads_settings_history_and_pending_rows():
    # The fixture holds `history` without the forecasts of `previous_period` and the actuals of `last_period`.
    history, future = map(
        add_store_and_quantiles, make_backtest_tables(series=3, noise=(1, 2, 3), dated=True)
    )
    series = history[["store", "unique_id", "ds", "y"]].drop_duplicates()
    previous_period, last_period = np.unique(history["ds"])[-2:]
    loaded = Combiner.load(FORMAT_2_PATH)
    assert (loaded.method, loaded.settings_["correct"]) == ("auto", True)

    missing_forecasts = history[history["ds"] == previous_period].drop(columns="y")
    loaded.update(missing_forecasts, actuals=series[series["ds"] == last_period], retune=False)
    expected = Combiner(id_col=["store", "unique_id"], group_col="store", **loaded.settings_)
    expected.fit(history, series=series)
    assert "combined-lo-80" in loaded.predict(future)
    pd.testing.assert_frame_equal(loaded.predict(future), expected.predict(future))
    pd.testing.assert_frame_equal(loaded.explain(future), expected.explain(future))


def test_newer_format_version_raises(tmp_path):
    with zipfile.ZipFile(tmp_path / "saved", "w") as archive:
        archive.writestr("combiner.json", json.dumps({"format": "forecomb-combiner", "format_version": 99}))
    with pytest.raises(InputError, match="later forecomb"):
        Combiner.load(tmp_path / "saved")


@pytest.mark.parametrize("seed", range(40))
def test_corrupted_file_raises_or_loads_unchanged(seed, tmp_path):
    content = bytearray(FORMAT_1_PATH.read_bytes())
    # Odd seeds corrupt the end of the archive, which holds its central directory.
    min_offset = len(content) - 400 if seed % 2 else 0
    offset = np.random.default_rng(seed).integers(min_offset, len(content))
    if seed % 5 == 0:
        del content[offset:]
    else:
        content[offset] ^= 0x5A
    (tmp_path / "corrupted").write_bytes(content)
    try:
        weights = Combiner.load(tmp_path / "corrupted").weights_
    except InputError:
        return
    pd.testing.assert_frame_equal(weights, Combiner.load(FORMAT_1_PATH).weights_)


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX file modes and symbolic links")
def test_atomic_write_preserves_mode_and_symlink(tmp_path):
    target_path, link_path = tmp_path / "target.zip", tmp_path / "link.zip"
    target_path.touch(0o640)
    link_path.symlink_to(target_path)
    with replace_atomically(link_path) as temporary_path:
        temporary_path.write_text("history")
        assert temporary_path.stat().st_mode & 0o077 == 0
    assert link_path.is_symlink()
    assert target_path.read_text() == "history"
    assert target_path.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="chown requires root")
def test_atomic_write_preserves_owner_and_group(tmp_path):
    path = tmp_path / "combiner.zip"
    path.touch()
    os.chown(path, 1234, 5678)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("history")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_paths_expand_tilde_and_plot_accepts_composite_id_as_tuple_or_string(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    history, _ = make_one_step_tables()
    Combiner("best", id_col=["store", "unique_id"]).fit(history.assign(store=7)).save("~/combiner.zip")
    Combiner.load("~/combiner.zip").plot_weights((7, "s1"), path="~/tuple.png")
    Combiner.load("~/combiner.zip").plot_weights("7/s1", path="~/string.png")
    assert (tmp_path / "tuple.png").read_bytes() == (tmp_path / "string.png").read_bytes()


def test_settings_tuned_on_losses_reproduce_the_weights():
    history, _ = make_one_step_tables()
    losses = history.drop(columns="y").set_index(["unique_id", "ds"]).abs().reset_index()
    tuned = Combiner("race", losses=True).fit(losses)
    refitted = Combiner("race", losses=True, **tuned.settings_).fit(losses)
    pd.testing.assert_frame_equal(refitted.weights_, tuned.weights_)


def test_save_overwrites_only_a_saved_combiner(tmp_path):
    history, _ = make_one_step_tables()
    history_path = tmp_path / "history.csv"
    history.to_csv(history_path, index=False)
    for method in ("mean", "best"):
        combiner = Combiner(method).fit(history_path)
        combiner.save(tmp_path / "saved")
    assert Combiner.load(tmp_path / "saved").method == "best"
    with pytest.raises(InputError, match="not overwritten"):
        combiner.save(history_path)
    assert len(pd.read_csv(history_path)) == len(history)
