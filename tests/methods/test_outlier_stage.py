"""Broken models, placeholders, extrapolation and the floor at zero, under the default method."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.engine.walk_forward import thin_times
from forecomb.scoring.losses import Pinball

pytestmark = pytest.mark.filterwarnings("ignore::forecomb.InputWarning")

NOISE_BY_MODEL = {"best": 0.03, "b": 0.1, "c": 0.12, "d": 0.14, "e": 0.16}
FAULTS = {
    "zero": lambda values: 0 * values,
    "scaled up": lambda values: 1.4 * values,
    "scaled down": lambda values: 0.6 * values,
    "wrong unit": lambda values: values / 1000,
    "placeholder": lambda values: 0 * values + 99_999,
    "wrong ids": lambda values: np.roll(values, 7),
}


def make_demand(series_count=40, period_count=40, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.MultiIndex.from_product([range(series_count), range(period_count)], names=["unique_id", "ds"])
    table = table.to_frame(index=False)
    mean = np.repeat(rng.uniform(100, 3000, series_count), period_count) * rng.lognormal(0, 0.1, len(table))
    table["y"] = mean * rng.lognormal(0, 0.08, len(table))
    return table.assign(
        **{name: mean * rng.lognormal(0, noise, len(table)) for name, noise in NOISE_BY_MODEL.items()}
    )


def split_last_period(table):
    is_last = table["ds"] == table["ds"].max()
    return table[~is_last], table[is_last].drop(columns="y"), table.loc[is_last, "y"].to_numpy()


def convert_to_quantiles(table):
    long = table.melt([name for name in ("unique_id", "ds", "y") if name in table], var_name="model")
    factors = {0.1: 0.85, 0.5: 1.0, 0.9: 1.15}
    return pd.concat(long.assign(quantile=level, value=long["value"] * factors[level]) for level in factors)


def compute_mae(history, forecasts, actuals, as_quantiles=False):
    if as_quantiles:
        result = forecomb.combine(convert_to_quantiles(history), convert_to_quantiles(forecasts))
        result = result[result["quantile"] == 0.5].sort_values("unique_id")
    else:
        result = forecomb.combine(history, forecasts)
    return np.abs(result["combined"].to_numpy() - actuals).mean()


@pytest.mark.parametrize("as_quantiles", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_broken_model_costs_at_most_ten_percent(fault, as_quantiles):
    history, forecasts, actuals = split_last_period(make_demand())
    expected = compute_mae(
        history.drop(columns="best"), forecasts.drop(columns="best"), actuals, as_quantiles
    )
    broken = forecasts.assign(best=FAULTS[fault](forecasts["best"].to_numpy()))
    assert compute_mae(history, broken, actuals, as_quantiles) < 1.1 * expected


def test_duplicates_of_a_broken_model_are_not_a_majority():
    table = make_demand().drop(columns=["d", "e"])
    noise = np.random.default_rng(1).normal(1, 0.001, (3, len(table)))
    table = table.assign(**{f"best_{index}": table["best"] * noise[index] for index in range(3)})
    history, forecasts, _ = split_last_period(table)
    duplicates = [name for name in table if name.startswith("best")]
    combiner = forecomb.Combiner().fit(history)
    combiner.predict(forecasts.assign(**{name: 1.5 * forecasts[name] for name in duplicates}))
    assert combiner.left_out_["model"].value_counts().to_dict() == dict.fromkeys(duplicates, 40)


def test_healthy_models_are_not_excluded():
    table = make_demand().assign(cutoff=lambda rows: rows["ds"] - 1)
    combiner = forecomb.Combiner().fit(table)
    combiner.predict(table.drop(columns="y"))
    assert combiner.left_out_.empty


def test_model_that_alone_predicts_a_recurring_event_is_kept():
    table = make_demand(period_count=43)
    is_event = table["ds"] % 7 == 0
    table.loc[is_event, ["y", "best"]] *= 2
    combiner = forecomb.Combiner().fit(split_last_period(table)[0])
    combiner.predict(split_last_period(table)[1])
    assert combiner.left_out_.empty


@pytest.mark.parametrize("as_quantiles", [False, True])
@pytest.mark.parametrize("placeholder", [0.0, 1.0, 99_999.0])
def test_placeholder_that_two_models_share_in_one_series_is_excluded(placeholder, as_quantiles):
    history, forecasts, _ = split_last_period(make_demand())
    forecasts.loc[forecasts["unique_id"] == 3, ["best", "b"]] = placeholder
    convert = convert_to_quantiles if as_quantiles else lambda table: table
    combiner = forecomb.Combiner().fit(convert(history))
    combiner.predict(convert(forecasts))
    assert combiner.left_out_[["unique_id", "model"]].to_numpy().tolist() == [[3, "b"], [3, "best"]]


@pytest.mark.parametrize("models", [["best"], list(NOISE_BY_MODEL)])
def test_placeholder_as_the_only_value_raises(models):
    history, forecasts, _ = split_last_period(make_demand(series_count=1))
    forecasts = forecasts.assign(**dict.fromkeys(NOISE_BY_MODEL, np.nan)).assign(
        **dict.fromkeys(models, -99_999.0)
    )
    with pytest.raises(forecomb.InputError, match="other than -99999"):
        forecomb.combine(history, forecasts)


def test_correction_is_zero_for_a_closure():
    rng = np.random.default_rng(0)
    table = make_demand().assign(y=lambda rows: rng.normal(1000, 20, len(rows)))
    table = table.assign(**{name: rng.normal(1000, 50, len(table)) for name in NOISE_BY_MODEL})
    history, forecasts, _ = split_last_period(table)
    assert forecomb.Combiner().fit(history).explain(forecasts)["correction"].abs().mean() > 5
    result = forecomb.combine(history, forecasts.assign(**dict.fromkeys(NOISE_BY_MODEL, 0.0)))
    np.testing.assert_allclose(result["combined"], 0)


@pytest.mark.parametrize(("forecast", "expected"), [(-0.3, 0), (-6, -6)])
def test_floor_at_zero_yields_only_to_a_clearly_negative_consensus(forecast, expected):
    y = np.linspace(20, 0, 30).round()
    history = pd.DataFrame({"ds": range(30), "y": y, "a": y + 0.5, "b": y - 0.5})
    future = pd.DataFrame({"ds": [30], "a": forecast + 0.1, "b": forecast - 0.1})
    assert forecomb.combine(history, future, "mean")["combined"].item() == pytest.approx(expected)


def test_interval_after_an_all_zero_history_reflects_the_disagreement():
    history = pd.DataFrame({"ds": range(12), "y": 0.0, "a": 0.0, "b": 0.0, "c": 0.0})
    result = forecomb.combine(history, pd.DataFrame({"ds": [12], "a": 40.0, "b": 50.0, "c": 60.0}), level=50)
    assert result.iloc[0, 2:].tolist() == pytest.approx([40, 60], abs=0.01)


def test_pinball_loss_makes_the_point_forecast_that_quantile():
    table = make_demand(period_count=50)
    history, future = (
        table[table["ds"] < 40],
        table[table["ds"] >= 40].assign(cutoff=lambda rows: rows["ds"] - 1),
    )
    result = forecomb.combine(history, future.drop(columns="y"), loss=Pinball(0.9))
    assert np.mean(future["y"].to_numpy() <= result["combined"].to_numpy()) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("density", [2, 10, 150])
def test_thinned_times_do_not_depend_on_later_times(density):
    times = np.arange(0, 5000, 3)
    thinned = thin_times(times, density)
    np.testing.assert_array_equal(thinned[:density], times[:density])
    for end in (1, 17, 400, 1200):
        np.testing.assert_array_equal(thin_times(times[:end], density), thinned[thinned < times[end]])


@pytest.mark.parametrize("period_count", [40, 400])
def test_replay_does_not_depend_on_later_rows(period_count):
    table = make_demand(series_count=2, period_count=period_count).assign(cutoff=lambda rows: rows["ds"] - 1)
    table.loc[table["ds"] > period_count // 2, "best"] *= 3
    is_early = (table["ds"] < 0.7 * period_count).to_numpy()
    complete, early = (
        forecomb.combine(rows, rows.drop(columns="y"), level=80) for rows in (table, table[is_early])
    )
    np.testing.assert_allclose(complete[is_early].iloc[:, 3:], early.iloc[:, 3:], rtol=1e-9)


@pytest.mark.parametrize("series_count", [1, 10])
@pytest.mark.parametrize("phase", range(6))
def test_seasonal_model_is_not_excluded_beside_a_naive_one(series_count, phase):
    rng = np.random.default_rng(phase)
    mean = 50 + 10 * np.sin((np.arange(40) + phase) * np.pi / 6)
    actuals = mean + rng.normal(0, 0.3, (series_count, len(mean)))
    keys = [range(series_count), range(18, 31, 3), range(1, 7)]
    series, cutoff, step = pd.MultiIndex.from_product(keys).to_frame().to_numpy().T
    ds = cutoff + step
    table = pd.DataFrame({"unique_id": series, "cutoff": cutoff, "ds": ds, "y": actuals[series, ds]})
    table = table.assign(seasonal=mean[ds] + rng.normal(0, 0.2, len(ds)), naive=actuals[series, cutoff])
    future = table[cutoff == 30]
    combined = forecomb.combine(table[ds <= 30], future.drop(columns="y"))["combined"]
    assert np.abs(combined.to_numpy() - future["y"]).mean() < 1.5
