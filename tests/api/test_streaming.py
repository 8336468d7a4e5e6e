"""A history that is streamed in buckets gives the same result as one that is combined in memory."""

import logging

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.api import streaming
from forecomb.api.files import combine_files
from forecomb.calibration import sample
from forecomb.engine import groups
from forecomb.tables.files import buckets
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables

KEY_COLUMNS = ["unique_id", "ds"]
SORT_COLUMNS = (*KEY_COLUMNS, "store", "item", "cutoff", "quantile", "model")


@pytest.fixture(autouse=True)
def force_streaming(monkeypatch, caplog):
    """Lower the size limits so that small tables are streamed and sampled, and assert that they were."""
    monkeypatch.setattr(streaming, "BUCKET_CELLS", 6000)
    monkeypatch.setattr(buckets, "_SCAN_CELLS", 4000)
    monkeypatch.setattr(groups, "MAX_POOLED_SERIES", 60)
    monkeypatch.setattr(sample, "_MAX_ROW_COUNT", 700)
    caplog.set_level(logging.INFO, "forecomb")
    yield
    assert any("Streaming" in record.message for record in caplog.get_records("call"))


def parse_series_indices(table):
    """Return the integer in each `unique_id`, such as 7 for "s7"."""
    return table["unique_id"].str[1:].astype(int)


def assert_file_equals_table(path, expected):
    """Assert that the Parquet file at `path` equals `expected`, in any row order."""
    sort_columns = [column for column in expected if column in SORT_COLUMNS]
    id_column = sort_columns[0]
    result, expected = (
        table.astype({id_column: str}).sort_values(sort_columns, ignore_index=True)
        for table in (pd.read_parquet(path), expected)
    )
    # `closest_substitute` is chosen among the models in a bucket, which may be a subset of the panel's.
    if "model" in expected and expected.groupby(id_column).size().nunique() > 1:
        result, expected = (table.drop(columns="closest_substitute") for table in (result, expected))
    pd.testing.assert_frame_equal(result, expected, rtol=1e-9)


def assert_streamed_equals_in_memory(
    directory, history, future, method="race", partition_cols=None, **options
):
    """Combine the tables from files in `directory` in both modes, and return the streamed forecasts."""
    history_path, future_path = directory / "history.parquet", None
    output_path, weights_path = directory / "out.parquet", directory / "weights.parquet"
    history.to_parquet(history_path, partition_cols=partition_cols)
    if future is not None:
        future_path = directory / "future.parquet"
        future.to_parquet(future_path)
    combine_files(history_path, future_path, output_path, weights_path, method, options)

    level, actuals = options.pop("level", None), options.pop("actuals", None)
    combiner = forecomb.Combiner(method, **options).fit(history_path, actuals=actuals)
    assert_file_equals_table(output_path, combiner.predict(future_path, level=level))
    assert_file_equals_table(weights_path, combiner.explain(future_path))
    return pd.read_parquet(output_path)


@pytest.mark.parametrize(
    ("method", "options"),
    [("race", {}), ("median", {}), ("nnls", {"pooling": 0.5}), ("race", {"per_step": True})],
)
def test_sorted_input_keeps_its_row_order(tmp_path, method, options):
    history, future = make_backtest_tables(series=200)
    result = assert_streamed_equals_in_memory(tmp_path, history, future, method, **options)
    pd.testing.assert_frame_equal(result[KEY_COLUMNS], future[KEY_COLUMNS])


def test_bounds_and_mean_correction(tmp_path):
    history, future = make_one_step_tables(series=200, periods=20)
    history["y"] *= np.where(np.random.default_rng(0).random(len(history)) < 0.2, 3, 1)
    assert_streamed_equals_in_memory(
        tmp_path, history, future, "auto", loss="squared", weight_bounds={"a": (0, 0.1), "d": 0.2}
    )


def test_directory_partitioned_by_date_with_categorical_ids(tmp_path):
    history, future = make_one_step_tables(series=200, periods=20, dated=True)
    history = history.sort_values("ds").astype({"unique_id": "category"})
    history["week"] = history["ds"].dt.day // 7
    shuffled_future = future.sample(frac=1, random_state=0)
    assert_streamed_equals_in_memory(tmp_path, history, shuffled_future, partition_cols=["week"])


def test_single_table_with_groups_importance_and_a_model_absent_from_early_buckets(tmp_path):
    table = pd.concat(make_one_step_tables(series=300, periods=15)).sort_values(
        KEY_COLUMNS, ignore_index=True
    )
    series_indices = parse_series_indices(table)
    table = table.assign(
        store=series_indices % 2, revenue=1.0 + series_indices, a=table["a"].where(table.index > 1500)
    )
    options = {"group_col": "store", "importance_col": "revenue", "pooling": 0.5}
    assert_streamed_equals_in_memory(tmp_path, table, None, **options)


def test_ragged_end_dates_and_series_present_in_only_one_table(tmp_path):
    table, _ = make_one_step_tables(series=200, periods=30, dated=True)
    series_indices = parse_series_indices(table)
    end_dates = pd.Timestamp("2020-01-20") + pd.to_timedelta(series_indices % 7 + (series_indices == 77), "D")
    history = table[(table["ds"] <= end_dates) & (series_indices < 190)]
    future = table[(table["ds"] > end_dates) & (series_indices > 5)].groupby("unique_id").head(2)
    assert_streamed_equals_in_memory(tmp_path, history, future.drop(columns="y"))


def test_error_in_the_last_bucket_leaves_no_output_files(tmp_path):
    history, future = make_one_step_tables(series=200)
    history.loc[len(history) - 1, "y"] = np.inf
    with pytest.raises(forecomb.InputError, match="s199"):
        assert_streamed_equals_in_memory(tmp_path, history, future)
    assert {path.name for path in tmp_path.iterdir()} == {"history.parquet", "future.parquet"}


@pytest.mark.parametrize("make_tables", [make_backtest_tables, make_one_step_tables])
def test_auto_with_intervals(tmp_path, make_tables):
    history, future = make_tables(series=150, dated=True)
    assert_streamed_equals_in_memory(tmp_path, history, future, "auto", level=[80])


@pytest.mark.filterwarnings("ignore:Not on the scale")
def test_counter_column_is_not_a_model_in_buckets_where_it_matches_the_scale(tmp_path, caplog):
    history, future = make_one_step_tables(series=200)
    for table in (history, future):
        series_indices = parse_series_indices(table)
        value_columns = [column for column in "yabcd" if column in table]
        table[value_columns] *= np.where(series_indices < 40, 0.1, 10)[:, None]
        table["week_of_sale"] = table["ds"]
        table["store"], table["item"] = divmod(series_indices, 4)
        del table["unique_id"]
    result = assert_streamed_equals_in_memory(tmp_path, history, future, "mean")
    np.testing.assert_allclose(result["combined"], future[list("abcd")].mean(axis=1))
    assert "Forecasts of: 'a', 'b', 'c', 'd'\nNot used: 'week_of_sale' (is no forecast" in caplog.text


@pytest.mark.parametrize("actuals_end", [np.inf, 20], ids=["all periods observed", "pending periods"])
def test_long_quantile_table_with_a_separate_actuals_file(tmp_path, actuals_end):
    history, _ = make_backtest_tables(series=90, windows=5, horizon=2, stride=3, noise=(1, 3))
    actuals_path = tmp_path / "actuals.parquet"
    is_observed = (history["ds"] < actuals_end) & (history["unique_id"] != "s88")
    history.loc[is_observed, ["unique_id", "ds", "y"]].to_parquet(actuals_path)
    medians = history.drop(columns="y").melt(["unique_id", "ds", "cutoff"], var_name="model")
    quantile_tables = [
        medians.assign(quantile=level, value=medians["value"] + 5 * (level - 0.5))
        for level in (0.1, 0.5, 0.9)
    ]
    rare_level_rows = medians[-4:].assign(quantile=0.99, value=medians["value"] + 4)
    table = pd.concat([*quantile_tables, rare_level_rows]).sort_values(KEY_COLUMNS)
    assert_streamed_equals_in_memory(tmp_path, table, None, "auto", actuals=actuals_path)


@pytest.mark.parametrize(
    "is_early", [lambda index: index < 60, lambda index: index >= 60], ids=["few", "most"]
)
def test_alignment_of_integer_periods_is_inferred_from_all_series(tmp_path, is_early):
    history, _ = make_one_step_tables(series=200, periods=30)
    series_index = parse_series_indices(history)
    last_periods = np.where(is_early(series_index), 10 + series_index % 10, 30)
    history = history.assign(y=history["y"].where(history["ds"] < last_periods))[
        history["ds"] <= last_periods
    ]
    assert_streamed_equals_in_memory(tmp_path, history, None)
