"""`update`, `save` and `forecomb fit` either keep every stored value or raise."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from forecomb import Combiner, InputError, InputWarning
from forecomb.cli import app
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables

ACTUALS_COLUMNS = ["unique_id", "ds", "y"]


def get_history(combiner):
    return combiner._pipeline.history


def make_single_series(periods):
    table = make_one_step_tables(series=1, periods=len(periods))[0]
    return table.drop(columns="unique_id").assign(ds=periods)


@pytest.mark.parametrize("make_tables", [make_one_step_tables, make_backtest_tables])
@pytest.mark.parametrize("column", ["c", "c-q-90"])
def test_forecast_with_a_known_actual_is_replaced_only_with_overwrite(make_tables, column):
    history = make_tables()[0]
    history = history.assign(**{"c-q-10": history["c"] - 1, "c-q-90": history["c"] + 1})
    changed = history.assign(**{column: history[column] + 0.5})
    combiner = Combiner("mean").fit(history)
    with pytest.raises(InputError, match=r"that of 'c'.*overwrite=True"):
        combiner.update(changed.drop(columns="y"))
    combiner.update(history.astype(dict.fromkeys("abcd", np.float32))).update(changed, overwrite=True)
    expected = get_history(Combiner("mean").fit(changed))
    np.testing.assert_array_equal(get_history(combiner).quantiles, expected.quantiles)
    np.testing.assert_array_equal(get_history(combiner).forecasts, expected.forecasts)


def test_pending_forecast_is_replaced_unless_its_actual_arrives_with_it():
    table = make_one_step_tables()[0]
    rows = table.query("ds == 30")
    forecasts = rows.drop(columns="y")
    combiner = Combiner("mean").fit(table.query("ds < 30")).update(forecasts.assign(a=rows["a"] + 1))
    with pytest.raises(InputError, match="overwrite=True"):
        combiner.update(rows)
    with pytest.raises(InputError, match="overwrite=True"):
        combiner.update(forecasts, actuals=rows[ACTUALS_COLUMNS])
    combiner.update(forecasts).update(rows)
    np.testing.assert_array_equal(get_history(combiner).forecasts[0], table["a"])


@pytest.mark.parametrize(("name", "value"), [("unique_id", "s1"), ("Store ID", 7), ("sku", "x")])
def test_id_column_is_refused_if_the_history_has_none(name, value):
    table = make_single_series(range(30))
    combiner = Combiner("mean").fit(table[:29])
    for rows in (table[29:], table[["ds", "y"]]):
        with pytest.raises(InputError, match="one series without an id"):
            combiner.update(rows.assign(**{name: value}))
    assert get_history(combiner.update(table[29:].assign(run_id="r30"))).n_rows == 30


@pytest.mark.parametrize("spelling", ["S1", "s 1", "s1."])
def test_other_spelling_of_a_stored_id_is_refused(spelling):
    table = make_one_step_tables()[0]
    combiner = Combiner("mean").fit(table.query("ds < 30"))
    table.loc[(table["ds"] == 30) & (table["unique_id"] == "s1"), "unique_id"] = spelling
    for rows in (table, table.query("ds == 30")):
        with pytest.raises(InputError, match="seem to be one series"):
            combiner.update(rows)


@pytest.mark.parametrize(
    ("freq", "offset"),
    [
        ("MS", pd.offsets.MonthEnd()),
        ("ME", -pd.offsets.MonthBegin()),
        ("QS", pd.offsets.QuarterEnd()),
        ("YS", pd.offsets.YearEnd()),
        ("W-MON", pd.offsets.Day(6)),
        ("D", pd.offsets.Hour(12)),
        ("h", pd.offsets.Minute(59)),
    ],
)
def test_period_that_is_dated_differently_is_refused(freq, offset):
    table = make_single_series(pd.date_range("2000-01-01", periods=30, freq=freq))
    redated = table.assign(ds=table["ds"] + offset)
    combiner = Combiner("mean").fit(table[:29])
    for rows in (redated, redated[28:29], redated[3:4]):
        with pytest.raises(InputError, match="Date the new rows as the history"):
            combiner.update(rows)
    combiner.update(table[29:].drop(columns="y"))
    with pytest.raises(InputError, match="Date the new rows as the history"):
        combiner.update(actuals=redated.loc[29:, ["ds", "y"]])
    assert get_history(combiner.update(table)).n_rows == 30


@pytest.mark.parametrize(
    "periods",
    [
        pd.date_range("2024-01-01", periods=40, freq="B"),
        pd.date_range("2020-01-01", periods=40, freq="BME"),
        pd.date_range("2024-01-01", periods=40, freq="SMS"),
        pd.date_range("2024-01-01", periods=40, freq="28D"),
        pd.date_range("2024-03-01", periods=40, freq="D", tz="Europe/Berlin"),
        pd.to_datetime(np.random.default_rng(0).integers(1, 10**6, 40).cumsum(), unit="s"),
    ],
)
def test_uneven_calendars_are_accepted(periods):
    table = make_single_series(periods)
    combiner = Combiner("mean").fit(table[:8])
    for index in range(8, 40):
        combiner.update(table[index : index + 1])
    assert get_history(combiner).n_rows == 40


@pytest.mark.parametrize("query", ["ds <= 10", "unique_id == 's0'", "unique_id < 's2' and ds > 0"])
def test_backfilled_actuals_are_saved_until_their_forecasts_arrive(query, tmp_path):
    table, path = make_one_step_tables()[0], tmp_path / "combiner.zip"
    rows = table.query(query)
    combiner = Combiner("mean").fit(table.drop(rows.index))
    for actuals in (rows[ACTUALS_COLUMNS][5:].assign(y=1.0), rows[ACTUALS_COLUMNS]):
        with pytest.warns(InputWarning, match="pending"):
            combiner.update(actuals).save(path)
    combiner = Combiner.load(path)
    for _, forecasts in rows.drop(columns="y").groupby("unique_id"):
        combiner.update(forecasts)
    history = get_history(combiner)
    np.testing.assert_array_equal(history.select(history.ids.argsort()).y, table["y"])


@pytest.mark.parametrize("has_labels", [False, True])
def test_repeated_update_without_absolute_periods_adds_its_rows_once(has_labels):
    table = make_single_series(pd.date_range("2020-01-01", periods=30, freq="MS").strftime("%b"))
    table = table if has_labels else table.drop(columns="ds")
    combiner = Combiner("mean").fit(table[:27]).update(table[27:])
    with pytest.warns(InputWarning, match="not added again"):
        combiner.update(table[27:])
    np.testing.assert_array_equal(get_history(combiner).y, table["y"])


def test_revision_of_the_raw_series_keeps_its_later_values():
    table = make_one_step_tables()[0]
    series = table[ACTUALS_COLUMNS]
    revised = series.assign(y=series["y"] + series["ds"].between(5, 9))
    combiner = Combiner("mean").fit(table, series=series)
    combiner.update(table, series=revised.query("5 <= ds <= 9"))
    np.testing.assert_array_equal(get_history(combiner).series.y, revised["y"])


@pytest.mark.filterwarnings("ignore::forecomb.InputWarning")
@pytest.mark.parametrize("change", ["rows", "pending", "revision", "model", "unassigned", "series"])
def test_save_of_a_new_fit_does_not_discard_an_update(change, tmp_path):
    table, path = make_one_step_tables()[0], tmp_path / "combiner.zip"
    history, rows = table.query("ds < 30"), table.query("ds == 30")
    arguments = {
        "rows": {"new_rows": rows},
        "pending": {"new_rows": rows.drop(columns="y")},
        "revision": {"actuals": history[ACTUALS_COLUMNS].assign(y=history["y"] + 1)},
        "model": {"new_rows": history.assign(e=history["a"])},
        "unassigned": {"actuals": rows[ACTUALS_COLUMNS][:1].assign(unique_id="new")},
        "series": {"new_rows": history, "series": history[ACTUALS_COLUMNS]},
    }[change]
    Combiner("mean").fit(history).update(**arguments).save(path)
    Combiner("best").fit(history).update(**arguments).save(path)
    with pytest.raises(InputError, match="values that the new combiner lacks"):
        Combiner("median").fit(history).save(path)
    assert Combiner.load(path).method == "best"
    Combiner("median").fit(history).save(path, overwrite=True)
    assert Combiner.load(path).method == "median"


def test_only_one_of_concurrent_saves_succeeds(tmp_path):
    table, path, barrier = make_one_step_tables()[0], tmp_path / "combiner.zip", Barrier(4)
    Combiner("mean").fit(table.query("ds < 27")).save(path)
    combiners = [Combiner.load(path).update(table[table["ds"] == period]) for period in range(27, 31)]

    def save_combiner(combiner):
        barrier.wait()
        combiner.save(path)

    with ThreadPoolExecutor(4) as executor:
        errors = [future.exception() for future in [executor.submit(save_combiner, c) for c in combiners]]
    assert sum("has changed since" in str(error) for error in errors) == 3
    saved = combiners[errors.index(None)]
    np.testing.assert_array_equal(get_history(Combiner.load(path)).ds, get_history(saved).ds)
    saved.update(table).save(path)
    assert get_history(Combiner.load(path)).n_rows == len(table)


def test_commands_require_force_and_overwrite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The command configures the logger, which would outlive this test.
    for name in ("handlers", "propagate", "level"):
        logger = logging.getLogger("forecomb")
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    table = make_one_step_tables()[0]
    table.assign(a=table["a"] + 1).to_csv("changed.csv", index=False)
    table.query("ds < 20").to_csv("short.csv", index=False)
    Combiner("mean").fit(table).save("c.zip")
    assert "No such file" in str(CliRunner().invoke(app, "update absent.zip short.csv").exception)
    for command, flag in (
        ("update c.zip changed.csv", "--overwrite"),
        ("fit short.csv -o c.zip --method mean", "--force"),
    ):
        assert flag in str(CliRunner().invoke(app, command).exception)
        assert CliRunner().invoke(app, f"{command} {flag}").exit_code == 0
