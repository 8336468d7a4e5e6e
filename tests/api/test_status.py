"""`Combiner.get_status`, `forecomb status`, and the same alerts as warnings of `update` and `predict`."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

from forecomb import Combiner, InputWarning
from forecomb.monitoring.limits import Statistic, compute_limits
from forecomb.monitoring.sample import select_sample

NOISE_BY_MODEL = {"leader": 0.03, "b": 0.12, "c": 0.14, "d": 0.16, "e": 0.18}
LAST_PERIOD = 24


def make_pool(table_type="one step", series_count=60):
    """Return unbiased forecasts of demand: for one step, for three with cutoffs, or as quantiles."""
    rng, steps = np.random.default_rng(0), [1, 2, 3] if table_type == "cutoffs" else [1]
    index = pd.MultiIndex.from_product([range(series_count), range(LAST_PERIOD), steps])
    series, cutoff, step = (index.get_level_values(level).to_numpy() for level in range(3))
    means = rng.uniform(500, 5000, (series_count, 1)) * rng.lognormal(0, 0.1, (series_count, LAST_PERIOD + 3))
    actuals, ds = means * rng.lognormal(0, 0.1, means.shape), cutoff + step
    table = pd.DataFrame({"unique_id": series, "ds": ds, "y": actuals[series, ds]})
    for model, noise in NOISE_BY_MODEL.items():
        values = means[series, ds] * rng.lognormal(0, noise, len(table))
        if table_type == "quantiles":
            for percent, z in ((10, -1.28), (50, 0), (90, 1.28)):
                table[f"{model}-q-{percent}"] = values * np.exp(z * np.hypot(noise, 0.1))
        else:
            table[model] = values
    return table.assign(cutoff=cutoff) if table_type == "cutoffs" else table


def split_pool(table):
    """Return a fitted combiner, the forecasts of the last origin, and the actuals of the last period."""
    is_last = table.get("cutoff", table["ds"] - 1) == LAST_PERIOD - 1
    history = table[~is_last].assign(y=table["y"].where(table["ds"] < LAST_PERIOD))
    actuals = table.loc[table["ds"] == LAST_PERIOD, ["unique_id", "ds", "y"]].drop_duplicates()
    return Combiner().fit(history), table[is_last].drop(columns="y"), actuals


def get_alerts(combiner):
    status = combiner.get_status().fillna({"model": "actuals"})
    return set(status.loc[status["is_alert"], ["check", "model"]].itertuples(index=False, name=None))


@pytest.fixture(params=["one step", "cutoffs", "quantiles"])
def table(request):
    return make_pool(request.param)


def test_ordinary_period_has_every_check_and_no_alert(table):
    combiner, forecasts, actuals = split_pool(table)
    with warnings.catch_warnings(action="error", category=InputWarning):
        combiner.predict(forecasts)
        combiner.update(forecasts).update(actuals)
    status = combiner.get_status()
    assert list(status) == ["check", "model", "value", "threshold", "is_alert"]
    assert len(set(status["check"])) == 9
    assert not status["is_alert"].any()
    values = status[status["model"] == "combined"].set_index("check")["value"]
    assert values["error"] < 1
    assert values["bias"] == pytest.approx(1, abs=0.05)
    assert values["coverage"] == pytest.approx(0.8, abs=0.15)


@pytest.mark.filterwarnings("ignore:Excluded")
@pytest.mark.parametrize(
    ("factor", "checks"), [(np.nan, "missing"), (0, "zero excluded"), (1.4, "scale excluded")]
)
def test_faulty_lead_model_alerts_before_its_actuals_arrive(table, factor, checks):
    combiner, forecasts, _ = split_pool(table)
    forecasts[list(forecasts.filter(like="leader"))] *= factor
    for function in (combiner.predict, combiner.update):
        with pytest.warns(InputWarning, match="differ from the history.*'leader'"):
            function(forecasts)
    assert get_alerts(combiner) == {(check, "leader") for check in checks.split()}


def test_model_that_repeats_its_previous_forecasts_is_frozen(table):
    for column in table.filter(regex="^c(-|$)"):
        is_last = table.get("cutoff", table["ds"] - 1) == LAST_PERIOD - 1
        table.loc[is_last, column] = table[column].shift(3 if "cutoff" in table else 1)
    combiner, forecasts, _ = split_pool(table)
    with pytest.warns(InputWarning, match="'c' repeats its previous forecast in 100%"):
        combiner.predict(forecasts)


@pytest.mark.parametrize(
    ("factor", "expected"),
    [(0, {("zero", "actuals")}), (0.75, {("bias", "combined")}), (0.5, {("drift", "actuals")})],
)
def test_faulty_actuals_alert_in_their_period(table, factor, expected):
    combiner, forecasts, actuals = split_pool(table)
    combiner.update(forecasts)
    with pytest.warns(InputWarning, match="differ from the history.*the actuals"):
        combiner.update(actuals=actuals.assign(y=factor * actuals["y"]))
    assert get_alerts(combiner) >= expected | {("coverage", "combined")}


def test_values_equal_their_definitions():
    table = make_pool()
    values = Combiner("mean").fit(table).get_status().set_index(["check", "model"])["value"]
    models = list(NOISE_BY_MODEL)
    table = table.assign(median=table[models].median(axis=1), combined=table[models].mean(axis=1))
    scales = (table["median"] + table["y"]).groupby(table["unique_id"]).transform("mean")
    last, previous = (table[table["ds"] == period] for period in (LAST_PERIOD, LAST_PERIOD - 1))
    errors = last[["combined", "median"]].sub(last["y"], axis=0).abs().div(scales, axis=0).sum()
    assert values["error", "combined"] == pytest.approx(errors["combined"] / errors["median"])
    assert values["bias", "combined"] == pytest.approx((last["combined"] / last["y"]).median())
    assert values["scale", "b"] == pytest.approx((last["b"] / last["median"]).median())
    assert values["drift"].iloc[-1] == pytest.approx(np.median(last["y"].to_numpy() / previous["y"]))


def test_update_tests_each_new_period_against_the_earlier_ones():
    table = make_pool()
    table.loc[table["ds"].between(15, LAST_PERIOD - 1), "y"] *= 0.75
    combiner = Combiner("mean").fit(table.query("ds < 15"))
    with pytest.warns(InputWarning, match="'combined' has a bias"):
        combiner.update(table)


@pytest.mark.parametrize("period_count", [1, 3])
def test_short_history_has_no_thresholds(period_count):
    status = Combiner().fit(pl.from_pandas(make_pool(series_count=1)[:period_count])).get_status()
    assert status["threshold"].fill_nan(None).is_null().all()
    assert not status["is_alert"].any()


def test_sample_is_bounded():
    state = Combiner("mean").fit(make_pool(series_count=3000))._state
    assert select_sample(state.pipeline, state.pending_rows, has_cutoff=False).rows.n_series == 256


def test_limits_follow_their_formula():
    values = np.random.default_rng(0).normal(size=(1, 22))
    limits = compute_limits(Statistic("bias", ("a",), values, np.full((1, 22), 9.0), False, 0))
    center = np.median(values[0, :-1])
    spread = np.quantile(np.abs(values[0, :-1] - center), 0.9)
    assert limits.centers[0] == center
    assert limits.deviations[0] == pytest.approx(3 * spread * 2 * (1 + (2 / 21) ** 2))


@pytest.mark.filterwarnings("ignore::forecomb.InputWarning")
def test_status_command_exit_codes(tmp_path):
    combiner, forecasts, _ = split_pool(make_pool())
    combiner.save(tmp_path / "ordinary.zip")
    combiner.update(forecasts.drop(columns="leader")).save(tmp_path / "faulty.zip")
    for name, expected_code, text in (
        ("ordinary", 0, "is_alert"),
        ("faulty", 1, "True"),
        ("absent", 2, "No such"),
    ):
        command = [sys.executable, "-m", "forecomb", "status", tmp_path / f"{name}.zip"]
        process = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert process.returncode == expected_code
        assert text in process.stdout + process.stderr
        assert "Traceback" not in process.stderr
