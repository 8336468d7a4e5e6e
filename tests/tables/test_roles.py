"""Inferring which columns are forecasts, ids, forecasters, cutoffs and horizons."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.errors import InputError, InputWarning
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from tests.tables.samples import assert_same_panel, make_history

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
ROW_COUNT = 240


def make_sales_table(y=None):
    table = pd.DataFrame({"unique_id": np.arange(ROW_COUNT) // 40, "ds": np.arange(ROW_COUNT) % 40})
    rng = np.random.default_rng(1)
    y = rng.normal(219, 20, ROW_COUNT) if y is None else y
    return table.assign(
        y=y, ann=y + rng.normal(0, y.std() / 2, ROW_COUNT), bob=y + rng.normal(0, y.std(), ROW_COUNT)
    )


@pytest.mark.parametrize(
    "values",
    [
        RNG.integers(0, 2, ROW_COUNT),
        RNG.normal(60, 12, ROW_COUNT),
        RNG.normal(0, 9, ROW_COUNT),
        np.arange(ROW_COUNT) // 40 * 7 + 3,
        np.arange(ROW_COUNT) + 100,
        RNG.normal(30_000, 4000, ROW_COUNT),
        np.where(RNG.random(ROW_COUNT) < 0.3, 1, np.nan),
    ],
    ids=["flag", "fahrenheit", "celsius", "department", "index", "footfall", "sparse flag"],
)
def test_off_scale_column_is_excluded_unless_selected(values):
    table = make_sales_table().assign(extra=values)
    with pytest.warns(InputWarning, match="so not used: 'extra'"):
        result = read_forecasts(table)
    assert result.panel.models == ("ann", "bob") and "'extra' (is not on the scale" in result.describe()
    assert read_forecasts(table, TableOptions(models=["ann", "extra"])).panel.models == ("ann", "extra")
    # A later table reuses the result of the scale check, whatever its values.
    plan = result.plan.with_options(models=None)
    assert read_forecasts(table[:2].assign(extra=219.0, ann=0.0), plan).panel.models == ("ann", "bob")


@pytest.mark.parametrize(
    ("y", "forecast"),
    [
        (None, lambda y: 219),
        (None, lambda y: y / 2),
        (None, lambda y: 3 * y),
        (None, lambda y: y + RNG.normal(0, 300, ROW_COUNT)),
        (None, lambda y: y.where(RNG.random(ROW_COUNT) < 0.8, -9999)),
        (None, lambda y: y.where(RNG.random(ROW_COUNT) < 0.9, 1e30)),
        (RNG.poisson(0.3, ROW_COUNT), lambda y: 0),
        (RNG.poisson(0.1, ROW_COUNT), lambda y: 0.4),
        (RNG.normal(0, 1, ROW_COUNT), lambda y: 0),
        (RNG.normal(0.5, 1, ROW_COUNT), lambda y: 0),
        (np.repeat([1, 10, 100, 1e3, 1e4, 1e5], 40), lambda y: y.mean()),
        (np.arange(ROW_COUNT) % 40, lambda y: y - 1),
    ],
)
def test_inaccurate_or_constant_forecaster_is_kept(y, forecast):
    table = make_sales_table(y)
    assert "poor" in read_forecasts(table.assign(poor=forecast(table.y))).panel.models


def make_survey_tables():
    quarters = pd.date_range("2020-01-01", periods=9, freq="QS")
    wide = make_history(ids=["cpi", "gdp"], periods=quarters, h=2, models=["101", "17", "20"])
    return wide, wide.melt(["unique_id", "ds", "cutoff", "y"], var_name="who", value_name="answer")


@pytest.mark.parametrize("name", ["forecaster", "ID", "Respondent No", "FCT_SOURCE", "model"])
@pytest.mark.parametrize("series", ["unique_id", "variable", None])
def test_integer_forecaster_ids_become_model_col(name, series):
    wide, long = (table[(table.unique_id == "gdp") | bool(series)] for table in make_survey_tables())
    wide, long = (
        frame.rename(columns={"unique_id": series}) if series else frame.iloc[:, 1:] for frame in (wide, long)
    )
    table = read_forecasts(long.astype({"who": int}).rename(columns={"who": name}))
    assert table.options.model_col == name
    assert_same_panel(table.panel, read_forecasts(wide).panel)


@pytest.mark.parametrize("product_count", [1, 3])
def test_integer_forecasts_and_probabilities_get_no_key_role(product_count):
    table = make_sales_table(RNG.poisson(4, ROW_COUNT))[: 40 * product_count].round()
    table = (
        table.set_axis(["Name", "ds", "Actual", "Model", "Expert"], axis=1).astype(int).astype({"Name": str})
    )
    table = table.assign(Name="p" + table.Name, Probability=RNG.choice([0.25, 0.5, 0.75], len(table)))
    with pytest.warns(InputWarning, match="'Probability'"):
        panel = read_forecasts(table).panel
    assert (panel.models, panel.n_series, panel.levels) == (("Expert", "Model"), product_count, ())


def test_forecasters_may_enter_and_leave():
    rows = [(period, period + tenure) for period in range(30) for tenure in range(3)]
    table = pd.DataFrame(rows, columns=["ds", "Forecaster"]).assign(
        y=lambda frame: 50.0 + frame.ds, answer=60.5
    )
    assert len(read_forecasts(table).panel.models) == 32


def test_undetected_forecaster_column_error_suggests_model_col():
    long = make_survey_tables()[1].astype({"who": int})
    with pytest.raises(InputError, match="model_col"):
        read_forecasts(long, TableOptions(id_col="unique_id"))


@pytest.mark.parametrize(
    ("name", "format_horizon"),
    [
        ("horizon", int),
        ("step", float),
        ("h", int),
        ("Lead time", "t+{}".format),
        ("weeks ahead", "{} weeks".format),
        ("Horizon (days)", lambda weeks: 7 * weeks),
        ("lead", lambda weeks: pd.Timedelta(7 * weeks, "D")),
    ],
)
def test_cutoff_is_derived_from_horizon(name, format_horizon):
    frame = make_history(periods=pd.date_range("2024-01-01", periods=9, freq="7D"), h=3)
    horizons = [format_horizon(days // 7) for days in (frame.ds - frame.cutoff).dt.days]
    input_frame = frame.drop(columns="cutoff").assign(**{name: horizons})
    table = read_forecasts(input_frame)
    assert_same_panel(table.panel, read_forecasts(frame).panel)
    pd.testing.assert_frame_equal(
        table.build_row_frame(np.arange(len(frame)), {}), input_frame[["unique_id", "ds", name]]
    )
    assert list(read_forecasts(input_frame[2:3], table.plan, future=True).panel.step) == [3]


def test_period_counter_named_step_is_not_a_horizon():
    table = make_sales_table().assign(step=lambda table: table.ds + 1)
    history = read_forecasts(table)
    assert not history.has_cutoff and not read_forecasts(table[-1:], history.plan, future=True).has_cutoff


def test_supplier_lead_time_is_not_a_horizon():
    assert not read_forecasts(
        make_sales_table().assign(lead_time=lambda table: 7 + table.unique_id)
    ).has_cutoff


def test_unrelated_date_columns_are_not_cutoffs():
    table = make_history().drop(columns="cutoff")
    later_dates = table.ds + pd.Timedelta(30, "D")
    assert not read_forecasts(
        table.assign(created=later_dates, run_date=table.ds.min(), launch=table.ds)
    ).has_cutoff
    with pytest.raises(InputError, match="no period"):
        read_forecasts(table.drop(columns="ds").assign(horizon=1), TableOptions(horizon_col="horizon"))


@pytest.mark.parametrize("name", ["origin", "cutoff", "forecast_date"])
@pytest.mark.parametrize("freq", ["MS", "ME", "7D", "B", "h", None])
def test_period_is_derived_from_origin_and_horizon(name, freq, tmp_path):
    frame = make_history(
        periods=pd.date_range("2024-01-01", periods=16, freq=freq) if freq else np.arange(16), h=3
    )
    input_frame = (
        frame.drop(columns="ds").rename(columns={"cutoff": name}).assign(h=np.arange(len(frame)) % 3 + 1)
    )
    assert_same_panel(read_forecasts(input_frame).panel, read_forecasts(frame).panel)
    is_last = frame.cutoff == frame.cutoff.max()
    forecomb.Combiner("mean").fit(input_frame[~is_last]).save(tmp_path / "saved.zip")
    result = forecomb.Combiner.load(tmp_path / "saved.zip").predict(input_frame[is_last].drop(columns="y"))
    assert list(result.ds) == list(frame.ds[is_last]) and list(result[name]) == list(frame.cutoff[is_last])


def test_ambiguous_origin_spacing_requires_freq():
    origins = pd.to_datetime(["2024-01-09", "2024-02-14", "2024-03-12"]).repeat(2)
    table = pd.DataFrame({"origin": origins, "horizon": [1, 2] * 3, "y": 5.5, "ann": 5.25})
    with pytest.raises(InputError, match="how long a period is"):
        read_forecasts(table)
    # Forecasts are issued each Monday for the next seven days.
    days = make_history(ids=["a"], periods=pd.date_range("2024-01-01", periods=36), h=7).query(
        "cutoff.dt.dayofweek == 0"
    )
    table = days.drop(columns="ds").assign(horizon=(days.ds - days.cutoff).dt.days)
    for input_frame, actuals in (
        (table, None),
        (table[table.horizon == 7], None),
        (table.drop(columns="y"), days),
    ):
        with pytest.raises(InputError, match="freq="):
            read_forecasts(input_frame, actuals=actuals)
    assert_same_panel(read_forecasts(table, TableOptions(freq="D")).panel, read_forecasts(days).panel)


@pytest.mark.parametrize(
    ("freq", "issue_offset", "name", "step"),
    [
        *[("MS", f"{days}D", "forecast_date", 2) for days in (1, 9, 14)],
        ("QS", "44D", "as_of", 2),
        ("W-MON", "2D", "issued", 2),
        ("D", "10h", "origin", 2),
        # No delay: the period has ended, is labelled by its end, or the column is a true cutoff.
        ("D", "1439min", "origin", 1),
        ("ME", "14D", "forecast_date", 1),
        ("W-SAT", "2D", "forecast_date", 1),
        ("MS", "9D", "cutoff", 1),
    ],
)
def test_mid_period_issue_date_implies_a_delay(freq, issue_offset, name, step):
    periods = pd.date_range("2024-01-01", periods=12, freq=freq)
    table = pd.DataFrame(
        {
            "ds": periods[1:],
            name: periods[:-1] + pd.tseries.frequencies.to_offset(issue_offset),
            "y": 5.5,
            "ann": 5.25,
        }
    )
    panel = read_forecasts(table).panel
    assert set(panel.step) == {step}
    assert list(np.searchsorted(periods.asi8, panel.cutoff, "right")) == [n + 1 - step for n in range(1, 12)]
    assert (read_forecasts(table, TableOptions(delay=0)).panel.cutoff == table[name].astype("int64")).all()


def test_binary_flag_is_excluded_for_intermittent_demand():
    rng = np.random.default_rng(2)
    rate = np.repeat([0.1, 0.2, 0.3, 0.6, 0.8, 0.9], 40)
    table = make_sales_table(rng.poisson(rate)).assign(ann=rate, bob=1.1 * rate, rounded=rate.round())
    with pytest.warns(InputWarning, match="so not used: 'deal'"):
        panel = read_forecasts(table.assign(deal=rng.integers(0, 2, ROW_COUNT))).panel
    assert panel.models == ("ann", "bob", "rounded")


def test_quantiles_of_an_excluded_column_are_excluded():
    table = make_sales_table().assign(**{"tiny": 1.5, "tiny-lo-80": 1.25, "tiny-hi-80": 1.75})
    with pytest.warns(InputWarning, match="'tiny'"):
        assert read_forecasts(table).panel.levels == ()


def test_forecast_diagnostics_are_not_models():
    extra = ["Lower Confidence Bound", "Upper Confidence Bound", "Ann error", "trend"]
    table = make_sales_table().rename(columns={"bob": "yhat1"}).assign(**dict.fromkeys(extra, 219.5))
    panel = read_forecasts(table.assign(**{"yhat1 5.0%": 150.5, "yhat1 95.0%": 290.5})).panel
    assert (panel.models, panel.levels) == (("ann", "yhat1"), (0.05, 0.95))


@pytest.mark.parametrize("variant", ["NORTH", "North.", "Ｎｏｒｔｈ"])
def test_id_spelling_variants_in_a_file_raise(tmp_path, variant):
    table = make_history(ids=["North", "a", "A"])
    table.to_csv(tmp_path / "clean.csv", index=False)
    assert read_forecasts(tmp_path / "clean.csv").panel.n_series == 3
    table.loc[2, "unique_id"] = variant
    table.to_csv(tmp_path / "typed.csv", index=False)
    with pytest.raises(InputError, match="Use one spelling for each"):
        read_forecasts(tmp_path / "typed.csv")


@pytest.mark.parametrize("origin_format", ["start", "middle", "horizon"])
def test_nowcast_has_step_one(origin_format):
    frame = make_history(periods=pd.date_range("2020-01-01", periods=9, freq="QS"), h=3)
    expected = read_forecasts(frame)
    quarter = frame.cutoff + pd.DateOffset(months=3)
    columns = {
        "start": {"origin": quarter},
        "middle": {"forecast_date": quarter + pd.Timedelta(44, "D")},
        "horizon": {"horizon": np.arange(len(frame)) % 3},
    }[origin_format]
    input_frame = frame.drop(columns="cutoff").assign(**columns)
    table = read_forecasts(input_frame)
    np.testing.assert_array_equal(table.panel.step, expected.panel.step)
    periods = np.unique(table.panel.ds)
    period_indices = [
        np.searchsorted(periods, panel.cutoff, "right") for panel in (table.panel, expected.panel)
    ]
    np.testing.assert_array_equal(*period_indices)
    # A later table reuses the delay, even if it has no nowcast.
    assert list(read_forecasts(input_frame[1:3], table.plan, future=True).panel.step) == [2, 3]


def test_delay_shifts_the_cutoff_back():
    frame = make_history(periods=np.arange(9), h=2)
    delayed, undelayed = read_forecasts(frame, TableOptions(delay=2)).panel, read_forecasts(frame).panel
    assert (delayed.cutoff == undelayed.cutoff - 2).all() and (delayed.step == undelayed.step + 2).all()


@pytest.mark.parametrize("days", [(2, 4), (1, 2), (6, 3)], ids=["Mon Wed", "Sun Mon", "Fri Tue"])
def test_submissions_of_one_week_are_merged(days):
    wide = make_history(periods=pd.date_range("2024-01-06", periods=9, freq="7D"), h=3)
    long = wide.melt(["unique_id", "ds", "cutoff", "y"], var_name="model")
    long["cutoff"] += pd.to_timedelta(np.where(long.model == "ETS", *days), "D")
    earlier_submission = long[-1:].assign(cutoff=lambda row: row.cutoff - pd.Timedelta(1, "h"), value=0.0)
    expected = wide.assign(cutoff=wide.cutoff + pd.Timedelta(max(days), "D"))
    long = pd.concat([long, earlier_submission]).rename(columns={"cutoff": "Submission date"})
    staggered = long.pivot(index=["unique_id", "ds", "Submission date", "y"], columns="model", values="value")
    for table in (long, staggered):
        assert_same_panel(read_forecasts(table).panel, read_forecasts(expected).panel)


@pytest.mark.parametrize("h", [1, 3])
def test_daily_submissions_are_not_merged(h):
    wide = make_history(periods=pd.date_range("2024-01-01", periods=20), h=h)
    wide.loc[::5, "ETS"] = np.nan
    long = wide.melt(["unique_id", "ds", "cutoff", "y"], var_name="model").dropna()
    assert_same_panel(read_forecasts(long).panel, read_forecasts(wide).panel)


@pytest.mark.parametrize(
    ("names", "dtypes"),
    [
        (("store", "item"), (str, str)),
        (("store_id", "item_id"), (str, int)),
        (("Store", "Dept"), (int, int)),
        (("Country", "Channel"), (str, str)),
    ],
)
@pytest.mark.parametrize("is_explicit", [False, True])
def test_composite_ids_round_trip(names, dtypes, is_explicit, tmp_path):
    table = make_sales_table()
    ids = [table.unique_id // 3, table.unique_id % 3]
    ids = {
        name: codes.map("a/{}".format) if dtype is str else codes
        for name, codes, dtype in zip(names, ids, dtypes, strict=True)
    }
    table = table.assign(**ids, id=np.arange(ROW_COUNT), weather=np.where(table.y > 219, "sun", "rain"))
    expected = forecomb.combine(
        make_sales_table().assign(y=table.y.where(table.ds < 38)), method="inverse_loss"
    )
    table = table.drop(columns="unique_id")
    combiner = forecomb.Combiner("inverse_loss", id_col=list(names) if is_explicit else None)
    combiner.fit(table[table.ds < 38]).save(tmp_path / "saved.zip")
    future = table[table.ds >= 38].drop(columns="y").reset_index(drop=True)
    for fitted in (combiner, forecomb.Combiner.load(tmp_path / "saved.zip")):
        pd.testing.assert_frame_equal(
            fitted.predict(future), future[[*names, "ds"]].assign(combined=expected.combined)
        )
        weight_ids = fitted.weights_[list(names)].drop_duplicates(ignore_index=True)
        pd.testing.assert_frame_equal(weight_ids, future[list(names)].drop_duplicates(ignore_index=True))


def test_integer_column_does_not_hide_a_duplicate_row():
    table = make_sales_table()[:40].drop(columns="unique_id").assign(deal=0)
    with pytest.raises(InputError, match="duplicate rows"):
        read_forecasts(pd.concat([table, table[:1].assign(deal=1)]))


def test_ids_without_leading_zeros_raise_and_new_ids_do_not():
    table = make_sales_table().assign(unique_id=lambda frame: frame.unique_id.map("{:03}".format))
    combiner = forecomb.Combiner("mean").fit(table[table.ds < 39])
    future = make_sales_table()[table.ds == 39]
    with pytest.raises(InputError, match="the id '0' and another '000'"):
        combiner.predict(future)
    with pytest.raises(InputError, match="Leading zeros"):
        combiner.update(future)
    assert len(combiner.predict(future.assign(unique_id=future.unique_id + 10))) == 6


def test_unparsed_period_labels_are_returned():
    terms = ["Autumn term", "Spring term", "Summer term", "Summer school"]
    sheet = pd.DataFrame({"Note": "ok", "When": terms, "y": [5, 6, None, None], "a": 5.5, "b": 6.5})
    assert forecomb.combine(sheet, method="mean").to_dict("list") == {"When": terms[2:], "combined": [6, 6]}


@pytest.mark.parametrize("name", [".id", "Backtest", "Lag"])
def test_windows_and_lags_are_not_series_ids(name):
    frame = make_history(ids=["a"], periods=np.arange(20), h=3).drop(columns="unique_id")
    steps = frame.ds - frame.pop("cutoff")
    column = steps if name == "Lag" else (frame.ds - steps).map("run {}".format)
    with pytest.raises(InputError, match="made at different times"):
        read_forecasts(frame.assign(**{name: column}))
    identical_series = pd.concat([frame[steps == 1].assign(Shop=shop) for shop in "ab"])
    assert read_forecasts(identical_series).panel.n_series == 2
