"""Reading tables of point forecasts."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

from forecomb import InputError
from forecomb.api.storage.serializers import (
    deserialize_read_plan,
    deserialize_time_encoding,
    serialize_read_plan,
    serialize_time_encoding,
)
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import MAX_MODELS, TableOptions
from forecomb.tables.time.encoding import TimeEncoding
from tests.tables.samples import assert_same_panel, assert_well_formed, make_history


def build_actuals_frame(table):
    return table.build_row_frame(np.arange(table.panel.n_rows), {"actual": table.panel.y})


@pytest.mark.parametrize("seed", range(6))
def test_panel_equals_sorted_frame_for_any_row_and_column_order(seed):
    rng = np.random.default_rng(seed)
    frame = make_history(ids=[2, 10, 1, 33], h=1 + seed % 3, seed=seed)
    frame = frame[rng.random(len(frame)) < 0.8]
    expected = frame.assign(unique_id=frame.unique_id.astype(str)).sort_values(["unique_id", "ds", "cutoff"])
    for input_frame in (frame, frame.sample(frac=1, random_state=seed).iloc[:, ::-1]):
        table = read_forecasts(input_frame)
        panel = table.panel
        assert_well_formed(panel)
        assert list(panel.ids[panel.owner]) == list(expected.unique_id)
        assert list(table.id_values) == [1, 10, 2, 33]
        np.testing.assert_array_equal(panel.forecasts, expected[["ETS", "Naive"]].T)
        np.testing.assert_array_equal(panel.ds, expected.ds.astype("int64"))
        np.testing.assert_array_equal(panel.step, (expected.ds - expected.cutoff).dt.days)
        expected_frame = input_frame[["unique_id", "ds", "cutoff", "y"]].rename(columns={"y": "actual"})
        pd.testing.assert_frame_equal(build_actuals_frame(table), expected_frame.reset_index(drop=True))


def test_large_table_is_read_with_threads_and_sampling():
    rng = np.random.default_rng(0)
    months = pd.date_range("2000-01-31", periods=43, freq="ME").to_numpy()
    series_count, steps = 8000, rng.integers(1, 4, 320_000)
    month_indices = np.tile(np.arange(3, 43), series_count)
    frame = pd.DataFrame(
        {
            "unique_id": np.repeat(np.arange(series_count), 40),
            "ds": months[month_indices],
            "cutoff": months[month_indices - steps],
        }
    ).assign(y=1.0, a=steps * 1.5)
    for input_frame in (frame, frame.sample(frac=1, random_state=0)):
        panel = read_forecasts(input_frame).panel
        np.testing.assert_array_equal(panel.step * 1.5, panel.forecasts[0])
        np.testing.assert_array_equal(panel.ds, frame.ds.astype("int64"))


def test_input_frame_is_not_modified_or_aliased():
    frame = make_history().set_index("unique_id")
    original = frame.copy()
    panel = read_forecasts(frame).panel
    pd.testing.assert_frame_equal(frame, original)
    for array in (panel.ds, panel.cutoff, panel.y, panel.forecasts):
        assert not any(np.shares_memory(array, frame[name].to_numpy()) for name in frame)


@pytest.mark.parametrize(
    "periods",
    [
        pd.date_range("2021-03-25", periods=7, tz="Europe/Berlin"),
        pd.date_range("2021-10-30 22:00", periods=7, freq="h", tz="Europe/Berlin"),
        pd.date_range("2021-01-01", periods=7, freq="MS", tz="America/New_York"),
        pd.date_range("2020-11-30", periods=7, freq="ME", unit="s"),
        pd.date_range("2020-11-30", periods=7, freq="BME"),
        pd.date_range("2020-01-01", periods=7, freq="QS"),
        pd.date_range("2020-01-01", periods=7, freq="YE"),
        pd.date_range("2020-01-01", periods=7, freq="W-WED"),
        pd.date_range("2020-01-01", periods=7, freq="4W"),
        pd.date_range("2020-01-01", periods=7, freq="SMS"),
        pd.date_range("2020-01-01", periods=12, freq="bh"),
        pd.date_range("2020-01-01", periods=7, freq="15min"),
        pd.bdate_range("2020-01-01", periods=9),
        pd.bdate_range("2020-01-06", periods=20, freq="C", holidays=["2020-01-20"]),
        pd.period_range("2020-11", periods=7, freq="M"),
        pd.period_range("2020Q1", periods=7, freq="Q-MAR"),
        list(pd.date_range("2020-01-01", periods=7).date),
        [202010, 202011, 202012, 202101, 202102, 202103],
        [20200129, 20200130, 20200131, 20200201, 20200202, 20200203],
        np.arange(7, dtype=np.int32) + 2015,
    ],
    ids=lambda periods: str(getattr(periods, "freqstr", periods[0])),
)
def test_steps_and_time_values_at_every_frequency(periods):
    frame = make_history(ids=["a"], periods=periods, h=3)
    steps = np.tile([1, 2, 3], len(frame) // 3)
    table = read_forecasts(frame)
    result = table.build_row_frame(np.arange(len(frame)), {"step": table.panel.step})
    pd.testing.assert_frame_equal(result, frame[["unique_id", "ds", "cutoff"]].assign(step=steps))
    clock = deserialize_time_encoding(json.loads(json.dumps(serialize_time_encoding(table.time_encoding))))
    assert list(clock.decode_periods(table.panel.ds)) == sorted(frame.ds)
    assert set(read_forecasts(frame[steps == 3]).panel.step) == {3}
    # A single row does not determine the frequency, so it comes from the history's plan.
    assert list(read_forecasts(frame[2:3], table.plan, future=True).panel.step) == [3]


def test_one_day_ahead_is_24_steps_in_hourly_data():
    hours = pd.date_range("2020-01-01", periods=60, freq="h")
    frame = pd.DataFrame({"ds": hours[24:], "cutoff": hours[:-24], "y": 1.0, "a": 2.0})
    assert set(read_forecasts(frame).panel.step) == {24}


def test_cutoffs_may_be_issue_dates():
    frame = pd.DataFrame(
        {
            "ds": ["2020-02-01", "2020-03-01", "2020-03-01", "2020-04-01"],
            "cutoff": ["2020-01-17", "2020-01-17", "2020-02-20", "2020-02-20"],
        }
    ).assign(y=1.0, a=2.0)
    assert list(read_forecasts(frame).panel.step) == [1, 2, 1, 2]


def test_pending_rows_share_one_implicit_cutoff():
    frame = pd.DataFrame(
        {"unique_id": [*"aaaaabb"], "ds": [2, 4, 6, 8, 10, 1, 2], "y": [1, None, 3, None, None, None, None]}
    ).assign(m=1.5)
    table = read_forecasts(frame)
    assert not table.has_cutoff
    assert list(table.panel.cutoff) == [1, 2, 4, 7, 7, 0, 0]
    assert list(table.panel.step) == [1, 1, 1, 1, 2, 1, 2]
    assert list(read_forecasts(frame, future=True).panel.step) == [1, 2, 3, 4, 5, 1, 2]


def test_table_without_id_and_time_columns():
    frame = pd.DataFrame({"Actual": [3, 1, None], "Ann": [1, 2, 3], "Bob": ["4", "5,5", ""]})
    table = read_forecasts(frame)
    assert not table.has_time and list(table.panel.ds) == [1, 2, 3]
    np.testing.assert_array_equal(table.panel.forecasts, [[1, 2, 3], [4, 5.5, np.nan]])
    assert table.build_row_frame([2], {"combined": np.array([7.0])}).to_dict("list") == {"combined": [7.0]}


def test_unconventional_column_names_are_inferred_or_passed():
    frame = make_history()
    expected = read_forecasts(frame).panel
    renamed = frame.set_axis(["Shop", "Week Of", "As Of", "Actual Sales", "Naive", "ETS"], axis=1)
    assert_same_panel(read_forecasts(renamed).panel, expected)
    input_frame = frame.set_axis(["p", "q", "r", "s", "Naive", "ETS"], axis=1)
    table = read_forecasts(
        input_frame, TableOptions(id_col="P", time_col="q", cutoff_col="r", target_col="s")
    )
    assert_same_panel(table.panel, expected)
    assert "series = 'p', period = 'q', cutoff = 'r', actual = 's'" in table.describe()


@pytest.mark.filterwarnings("ignore:Not on the scale")
def test_auxiliary_columns_are_not_models():
    frame = make_history(h=2)
    auxiliary_columns = {
        "h": np.tile([1, 2], len(frame) // 2),
        "Horizon (days)": 2.0,
        "index": np.arange(len(frame)),
        "Unnamed: 0": np.arange(len(frame)),
        "lfd": np.arange(len(frame)) + 1,
        "fold": 3,
        "Year": 2020,
        "month_number": 1,
        "note": "fine",
        "checked": True,
        "revenue": 10.5,
        "exported": pd.Timestamp("2021-01-01"),
        "blank": np.nan,
        "Old-lo-80": 1.0,
    }
    table = read_forecasts(frame.assign(**auxiliary_columns))
    assert table.panel.models == ("ETS", "Naive") and set(table.ignored) == set(auxiliary_columns)
    assert all(repr(name) in table.describe() for name in auxiliary_columns)
    assert read_forecasts(
        frame.assign(**auxiliary_columns), TableOptions(models=["fold", "ets"])
    ).panel.models == (
        "ETS",
        "fold",
    )
    assert read_forecasts(make_history(models=[*"abcdefghnt"])).panel.models == tuple("abcdefghnt")


def test_row_number_column_is_not_the_series_id():
    frame = make_history(ids=["a"]).drop(columns="unique_id").assign(id=range(6))
    assert read_forecasts(frame).panel.n_series == 1


@pytest.mark.parametrize("lists_actuals_as_model", [False, True])
def test_long_format_equals_wide_format(lists_actuals_as_model):
    frame = make_history(h=2)
    frame.loc[3, "ETS"] = np.nan
    keys = ["unique_id", "ds", "cutoff", *([] if lists_actuals_as_model else ["y"])]
    long = frame.melt(keys, var_name="Model", value_name="Forecast").dropna().sample(frac=1, random_state=1)
    table = read_forecasts(long)
    assert_well_formed(table.panel)
    assert_same_panel(table.panel, read_forecasts(frame).panel)
    assert len(build_actuals_frame(table).drop_duplicates()) == len(frame)
    assert read_forecasts(frame.drop(columns="y"), table.plan, future=True).panel.models == ("ETS", "Naive")
    with pytest.raises(InputError, match="duplicate rows of model 'ETS' for series"):
        read_forecasts(pd.concat([long, long[long.Model == "ETS"][:1]]))
    with pytest.raises(InputError, match="both 'ETS' and 'ets'"):
        read_forecasts(pd.concat([long, long[:1].assign(Model="ets")]))


def test_later_tables_reuse_the_history_plan():
    frame = make_history().assign(region="north", revenue=2.0)
    plan = read_forecasts(frame, TableOptions(group_col="region", importance_col="revenue")).plan
    plan = deserialize_read_plan(json.loads(json.dumps(serialize_read_plan(plan))))
    later_frame = frame[["unique_id", "ds", "y", "Naive"]].rename(columns=str.upper).assign(New=900.5)
    table = read_forecasts(later_frame.drop(columns="Y"), plan, future=True)
    assert table.panel.models == ("ETS", "Naive") and np.isnan(table.panel.forecasts[0]).all()
    np.testing.assert_array_equal(table.panel.forecasts[1], frame.Naive)
    assert table.ignored == {"New": "is not a model of the history"}
    assert table.panel.groups is None and table.panel.importance is None
    assert read_forecasts(later_frame, plan.with_options(models=None)).panel.models == ("NAIVE", "New")
    with pytest.raises(InputError, match="needs a column 'unique_id'"):
        read_forecasts(later_frame[:2].drop(columns="UNIQUE_ID"), plan)
    with pytest.raises(InputError, match="none of the history's models"):
        read_forecasts(later_frame.drop(columns="NAIVE"), plan)


def test_groups_and_importance_are_per_series():
    frame = make_history(ids=["b", "a"]).assign(
        kind=[*"xxxxxx", "y", *[None] * 5], revenue=[*range(11), None]
    )
    panel = read_forecasts(frame, TableOptions(group_col="kind", importance_col="revenue")).panel
    assert list(panel.groups) == ["y", "x"] and list(panel.importance) == [8, 2.5]


def test_losses_require_the_losses_option():
    frame = make_history().drop(columns="y")
    with pytest.raises(InputError, match=r"losses=True \(--losses\)"):
        read_forecasts(frame)
    table = read_forecasts(frame, TableOptions(losses=True))
    assert table.panel.holds_losses and not table.panel.y.any()
    assert not read_forecasts(frame, table.plan, future=True).panel.holds_losses


def test_infinite_forecasts_blank_rows_and_missing_actual_copies():
    frame = make_history(ids=["a"], h=2)
    expected = read_forecasts(frame).panel.y
    frame.loc[0, "ETS"], frame.loc[1, "y"] = np.inf, np.nan
    panel = read_forecasts(frame.reindex([0, 1, -1, *range(2, len(frame))])).panel
    assert panel.forecasts[0, 0] == np.inf
    np.testing.assert_array_equal(panel.y, expected)


def make_history_with_cell(column, value, row=7):
    frame = make_history().astype({column: object}) if isinstance(value, str) else make_history()
    frame.loc[row, column] = value
    return frame


LOCATION = r"series 'NA' at 2020-01-12"


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (make_history_with_cell("y", np.inf), {}, f"'y' is infinite for {LOCATION}"),
        (make_history_with_cell("ETS", "soon"), {}, f"'ETS' holds 'soon' for {LOCATION}"),
        (make_history_with_cell("ds", "soon"), {}, "'ds' holds 'soon' for series 'NA' in data row 8"),
        (make_history_with_cell("ds", pd.NaT), {}, "'ds' is empty for series 'NA' in data row 8"),
        (make_history_with_cell("unique_id", None), {}, "'unique_id' is empty in data row 8"),
        (
            make_history_with_cell("cutoff", pd.Timestamp("2020-01-12")),
            {},
            f"'cutoff' must lie before.*{LOCATION}",
        ),
        (
            make_history_with_cell("ETS", np.nan)
            .drop(columns="Naive")
            .assign(y=lambda rows: rows.y + 0 * rows.ETS),
            {},
            f"no forecast for {LOCATION}.*'ETS'",
        ),
        (
            make_history_with_cell("ds", pd.Timestamp("2020-01-13")),
            {},
            "'y' has conflicting actuals for series 'NA' at 2020-01-13",
        ),
        (
            make_history().iloc[[*range(18), 7]],
            {},
            f"duplicate rows for {LOCATION}.*'unique_id', 'ds', 'cutoff'",
        ),
        (make_history().drop(columns="unique_id"), {}, "--id-col"),
        (make_history().assign(g=[*"a" * 7, *"b" * 11]), {"group_col": "g"}, "'g' puts series 'NA'"),
        (make_history().assign(w=-1), {"importance_col": "w"}, "negative on average for series '007'"),
        (make_history().assign(cutoff=1), {}, "'cutoff' has integer periods"),
        (make_history(), {"cutoff_col": "cutof"}, "Did you mean 'cutoff'"),
        (make_history(), {"models": ["ETSS"]}, "Did you mean 'ETS'"),
        (make_history(), {"models": ["y"], "target_col": "y"}, "another role"),
        (make_history().assign(Ann=[1, *["tbd"] * 17]), {}, "'Ann' holds 'tbd'"),
        (make_history().iloc[:0], {}, "no rows"),
        (make_history().iloc[:, :4], {}, "no column of forecasts"),
        (make_history().rename(columns={"ETS": "Naive"}), {}, "2 columns named 'Naive'"),
        (pd.DataFrame({"month": [1, 1], "day": [1, 2], "y": 1, "a": 1}), {}, "spread over"),
        (np.zeros((2, 2)), {}, "not ndarray"),
    ],
)
def test_invalid_table_error_names_the_cause(frame, options, message):
    with pytest.raises(InputError, match=message):
        read_forecasts(frame, TableOptions(**options))


def test_model_count_limit():
    frame = pd.DataFrame(np.ones((2, MAX_MODELS + 2))).add_prefix("m").rename(columns={"m0": "y"})
    assert len(read_forecasts(frame.iloc[:, :-1]).panel.models) == MAX_MODELS
    with pytest.raises(InputError, match="above the limit"):
        read_forecasts(frame)


def test_time_encodings_must_be_comparable():
    TimeEncoding("date").check_comparable(TimeEncoding("datetime", "s"))
    TimeEncoding("datetime", "ns", "UTC").check_comparable(TimeEncoding("datetime", "ns", "Asia/Tokyo"))
    for other in (TimeEncoding("integer"), TimeEncoding("rows"), TimeEncoding("datetime", "ns", "UTC")):
        with pytest.raises(InputError, match="cannot be compared"):
            TimeEncoding("datetime", "ns").check_comparable(other)


@pytest.mark.parametrize("dtype", ["category", "string[python]", "string[pyarrow]"])
def test_ids_keep_their_dtype(dtype):
    frame = make_history().astype({"unique_id": dtype, "ETS": "Float64"})
    table = read_forecasts(frame)
    assert_same_panel(table.panel, read_forecasts(make_history()).panel)
    pd.testing.assert_series_equal(build_actuals_frame(table).unique_id, frame.unique_id)


@pytest.mark.parametrize("ids", [pl.String, pl.Categorical, pl.Enum(["b", "NA", "007", "unused"])])
@pytest.mark.parametrize("time_dtype", [pl.Date, pl.Datetime("ms"), pl.Datetime("us", "Asia/Tokyo")])
def test_polars_input_gives_polars_output(ids, time_dtype):
    frame = pl.from_pandas(make_history(h=2)).cast({"unique_id": ids, "ds": time_dtype, "cutoff": time_dtype})
    table = read_forecasts(frame)
    assert_same_panel(table.panel, read_forecasts(make_history(h=2)).panel)
    expected = frame.select("unique_id", "ds", "cutoff", actual="y")
    assert (
        build_actuals_frame(table).equals(expected) and build_actuals_frame(table).schema == expected.schema
    )
    other = table.convert_to_input_type(
        pd.DataFrame(
            {"unique_id": table.id_values, "ds": table.time_encoding.decode_periods(table.panel.ds[:3])}
        )
    )
    assert other["ds"].dtype == time_dtype and other["unique_id"].to_list() == ["007", "NA", "b"]


def test_statsforecast_and_mlforecast_frames_need_no_options():
    from mlforecast import MLForecast
    from sklearn.linear_model import LinearRegression
    from statsforecast import StatsForecast
    from statsforecast.models import HistoricAverage, Naive

    months = pd.date_range("2020-01-01", periods=25, freq="MS")
    series = make_history(periods=months)[["unique_id", "ds", "y"]]
    backtest_options = {"df": series, "h": 3, "n_windows": 4, "step_size": 1}
    statsforecast_frame = StatsForecast([Naive(), HistoricAverage()], freq="MS").cross_validation(
        **backtest_options, level=[80, 95]
    )
    mlforecast_frame = MLForecast([LinearRegression()], freq="MS", lags=[1]).cross_validation(
        **backtest_options
    )
    for frame, models in (
        (statsforecast_frame, ("HistoricAverage", "Naive")),
        (mlforecast_frame, ("LinearRegression",)),
    ):
        table = read_forecasts(frame)
        expected = frame.sort_values(["unique_id", "ds", "cutoff"])
        assert table.panel.models == models and not table.ignored
        np.testing.assert_array_equal(table.panel.forecasts, expected[list(models)].T)
        assert list(table.panel.step[:12]) == [1, 2, 1, 3, 2, 1, 3, 2, 1, 3, 2, 3]
    panel = read_forecasts(statsforecast_frame).panel
    assert panel.levels == (0.025, 0.1, 0.9, 0.975)
    np.testing.assert_array_equal(
        panel.quantiles[-1, 1], statsforecast_frame.sort_values(["unique_id", "ds", "cutoff"])["Naive-hi-95"]
    )
