"""`context_cols`: weights, corrections and interval widths depend on values known at the cutoff."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import Combiner, InputError
from forecomb.api import streaming
from forecomb.api.files import combine_files
from forecomb.calibration import sample
from forecomb.context import examples
from forecomb.engine import groups

CONTEXT = {"context_cols": ["promotion", "weather", "temperature"]}


def make_table(series_count=40, period_count=50, seed=0):
    """Return one-step forecasts with three effects that only the context reveals.

    Model b is accurate only in promotions and a only outside them, both miss the effect of the temperature,
    and the noise is 4 times as large in a storm.
    """
    rng, row_count = np.random.default_rng(seed), series_count * period_count
    series, period = np.divmod(np.arange(row_count), period_count)
    promotion, temperature = rng.random(row_count) < 0.4, rng.normal(15, 5, row_count).round(1)
    weather = rng.choice(["sun", "rain", "storm"], row_count, p=[0.5, 0.3, 0.2])
    signal = 100 + rng.normal(0, 5, row_count)
    noise = rng.normal(size=(3, row_count))
    return pd.DataFrame(
        {
            "unique_id": [f"s{index}" for index in series],
            "ds": period + 1,
            "cutoff": period,
            "y": signal + 0.4 * (temperature - 15) + np.where(weather == "storm", 4, 1) * noise[0],
            "a": signal + np.where(promotion, 5, 0.3) * noise[1],
            "b": signal + np.where(promotion, 0.3, 5) * noise[2],
            "promotion": promotion,
            "weather": weather,
            "temperature": temperature,
        }
    )


def split_table(table, last_period=35):
    """Return the history, the later rows as forecasts from its end, and their actuals."""
    is_past = table["ds"] <= last_period
    future = table[~is_past].drop(columns=["y", "cutoff"]).reset_index(drop=True)
    return table[is_past].drop(columns="cutoff"), future, table.loc[~is_past, "y"].to_numpy()


def drop_context(table):
    return table.drop(columns=CONTEXT["context_cols"])


def compute_mae(result, actuals):
    return np.abs(result["combined"].to_numpy() - actuals).mean()


@pytest.fixture(scope="module")
def split():
    return split_table(make_table())


@pytest.fixture(scope="module")
def combiner(split):
    return Combiner("inverse_loss", **CONTEXT).fit(split[0])


@pytest.mark.parametrize("method", ["auto", "mean", "ols", {"method": "race", "per_step": True}], ids=str)
def test_context_lowers_the_error_of_any_method(split, method):
    history, future, actuals = split
    plain = forecomb.combine(drop_context(history), drop_context(future), method)
    adjusted = forecomb.combine(history, future, method, **CONTEXT)
    assert compute_mae(adjusted, actuals) < 0.85 * compute_mae(plain, actuals)


def test_gain_with_one_validation_fold(split, monkeypatch):
    monkeypatch.setattr(examples, "_WIDE_SERIES_COUNT", 10)
    history, future, actuals = split
    plain = forecomb.combine(drop_context(history), drop_context(future), "mean")
    adjusted = forecomb.combine(history, future, "mean", level=80, **CONTEXT)
    assert compute_mae(adjusted, actuals) < 0.85 * compute_mae(plain, actuals)


def test_explain_shows_the_weights_and_correction_of_the_context(split, combiner):
    rows = split[1].query("ds == 36")
    explanation = combiner.explain(rows).merge(rows)
    weights = explanation.query("model == 'b'").groupby("promotion")["weight"].mean()
    assert weights[False] < 0.3 and weights[True] > 0.7
    assert explanation["correction"].corr(explanation["temperature"]) > 0.8
    forecasts = explanation["a"].where(explanation["model"] == "a", explanation["b"])
    terms = explanation["weight"] * forecasts + explanation["correction"] / 2
    expected = terms.groupby(explanation["unique_id"]).sum()[rows["unique_id"]]
    np.testing.assert_allclose(combiner.predict(rows)["combined"], expected)


def test_intervals_cover_each_context(combiner):
    rows = make_table(series_count=40, period_count=30, seed=1)
    results = [
        combiner.predict(part.drop(columns=["y", "cutoff"]).assign(ds=36), level=80).set_index(part.index)
        for _, part in rows.groupby("ds")
    ]
    result = pd.concat(results).sort_index()
    is_covered = rows["y"].between(result["combined-lo-80"], result["combined-hi-80"])
    assert is_covered.groupby(rows["weather"]).mean().between(0.7, 0.9).all()


def test_levels_change_neither_the_points_nor_each_other(split, combiner):
    result = combiner.predict(split[1], level=[50, 95])
    np.testing.assert_array_equal(result["combined"], combiner.predict(split[1])["combined"])
    np.testing.assert_allclose(
        result["combined-hi-95"], combiner.predict(split[1], level=95)["combined-hi-95"]
    )


@pytest.mark.parametrize("seed", range(3))
def test_irrelevant_context_costs_at_most_half_a_percent(seed):
    table = make_table(seed=seed)
    table[CONTEXT["context_cols"]] = make_table(seed=10 + seed)[CONTEXT["context_cols"]]
    history, future, actuals = split_table(table)
    plain = forecomb.combine(drop_context(history), drop_context(future))
    adjusted = forecomb.combine(history, future, **CONTEXT)
    assert compute_mae(adjusted, actuals) < 1.005 * compute_mae(plain, actuals)


def test_correct_false_keeps_the_result_within_the_forecasts(split):
    history, future, _ = split
    combined = forecomb.combine(history, future, correct=False, **CONTEXT)["combined"]
    assert combined.between(
        future[["a", "b"]].min(axis=1) - 1e-9, future[["a", "b"]].max(axis=1) + 1e-9
    ).all()


@pytest.mark.parametrize("change", ["delete", "modify"])
def test_replay_has_no_look_ahead(change):
    table = make_table(series_count=25, period_count=24)
    rows, is_later = table[table["cutoff"].between(16, 17)].drop(columns="y"), table["ds"] > 17
    changed = table[table["ds"] <= 18]
    if change == "modify":
        changed = table.assign(
            y=table["y"].mask(is_later, 0), temperature=table["temperature"].astype(object)
        )
        changed.loc[is_later, ["weather", "temperature"]] = "hail"
    expected = forecomb.combine(table, rows, "inverse_loss", level=80, **CONTEXT)
    pd.testing.assert_frame_equal(
        forecomb.combine(changed, rows, "inverse_loss", level=80, **CONTEXT), expected
    )
    plain = forecomb.combine(drop_context(table), drop_context(rows), "inverse_loss")
    assert not np.allclose(plain["combined"], expected["combined"])


def test_vintages_train_on_the_published_versions():
    table = make_table(series_count=25, period_count=21)
    history, rows = table[table["ds"] <= 20], table[table["ds"] == 21].drop(columns="y")
    versions = history[["unique_id", "ds", "y"]].assign(as_of=history["ds"])
    versions = pd.concat([versions, versions.assign(as_of=30, y=0.0)])
    result = forecomb.combine(history.drop(columns="y"), rows, "mean", actuals=versions, **CONTEXT)
    pd.testing.assert_frame_equal(result, forecomb.combine(history, rows, "mean", **CONTEXT))


def test_unseen_and_missing_values_are_treated_alike(split, combiner):
    future = split[1]
    unseen = combiner.predict(future.assign(weather="hail", temperature="unknown"), level=80)
    missing = combiner.predict(future.assign(weather=None, temperature=np.nan), level=80)
    pd.testing.assert_frame_equal(unseen, missing)
    assert (missing["combined"] - future[["a", "b"]].mean(axis=1)).abs().max() < 20


def test_encodings_of_the_same_cells_agree(split, combiner):
    future = split[1]
    recoded = future.assign(
        promotion=future["promotion"].astype(str).str.upper(),
        weather=future["weather"].astype("category"),
        temperature=future["temperature"].astype(str),
    )
    pd.testing.assert_frame_equal(combiner.predict(recoded.iloc[:, ::-1]), combiner.predict(future))


def test_long_table_needs_the_context_in_only_one_model(split, combiner):
    history, future, _ = split
    long_table = history.melt(history.columns.drop(["a", "b"]), var_name="model", value_name="forecast")
    long_table.loc[long_table["model"] == "a", "temperature"] = np.nan
    result = forecomb.combine(long_table, future, "inverse_loss", **CONTEXT)
    pd.testing.assert_frame_equal(result, combiner.predict(future))
    with pytest.raises(InputError, match="'temperature' has conflicting values"):
        forecomb.combine(long_table.fillna({"temperature": 0}), future, **CONTEXT)


def test_quantile_forecasts_follow_the_context(split):
    def add_quantiles(table):
        offsets = {10: -4, 50: 0, 90: 4}
        columns = {f"{model}-q-{level}": table[model] + offsets[level] for model in "ab" for level in offsets}
        return table.assign(**columns).drop(columns=["a", "b"])

    history, future = map(add_quantiles, split[:2])
    plain = forecomb.combine(drop_context(history), drop_context(future))
    result = forecomb.combine(history, future, **CONTEXT)
    assert compute_mae(result, split[2]) < 0.85 * compute_mae(plain, split[2])
    np.testing.assert_allclose(result["combined-q-50"], result["combined"])


def test_update_with_pending_rows_and_saving_equal_one_fit(split, combiner, tmp_path):
    history, future, _ = split
    later = history[history["ds"] > 30]
    updated = Combiner("inverse_loss", **CONTEXT).fit(history[history["ds"] <= 30])
    updated.update(later.drop(columns="y")).save(tmp_path / "combiner.zip")
    updated = Combiner.load(tmp_path / "combiner.zip").update(actuals=later[["unique_id", "ds", "y"]])
    pd.testing.assert_frame_equal(updated.predict(future, level=80), combiner.predict(future, level=80))


def test_command_line_equals_python(split, combiner, tmp_path):
    paths = [str(tmp_path / name) for name in ("history.csv", "future.csv", "output.csv")]
    for table, path in zip(split[:2], paths, strict=False):
        table.to_csv(path, index=False)
    options = ["--method", "inverse_loss", "--context-cols", "promotion,weather,temperature"]
    subprocess.run(
        [sys.executable, "-m", "forecomb", "combine", *paths[:2], "-o", paths[2], *options], check=True
    )
    np.testing.assert_allclose(pd.read_csv(paths[2])["combined"], combiner.predict(split[1])["combined"])


def test_streaming_equals_reading_at_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(streaming, "BUCKET_CELLS", 6000)
    monkeypatch.setattr(groups, "MAX_POOLED_SERIES", 60)
    monkeypatch.setattr(sample, "_MAX_ROW_COUNT", 700)
    history, future, _ = split_table(make_table(series_count=100, period_count=22), 20)
    paths = [tmp_path / f"{name}.parquet" for name in ("history", "future", "output")]
    history.to_parquet(paths[0])
    future.to_parquet(paths[1])
    with caplog.at_level("INFO", "forecomb"):
        combine_files(paths[0], paths[1], paths[2], None, "mean", CONTEXT)
    assert "Streaming" in caplog.text
    streamed = future[["unique_id", "ds"]].merge(pd.read_parquet(paths[2]))
    expected = forecomb.combine(history, future, "mean", **CONTEXT)
    np.testing.assert_allclose(streamed["combined"], expected["combined"])
    assert not np.allclose(expected["combined"], future[["a", "b"]].mean(axis=1))


def test_compare_adjusts_the_methods_only():
    table = make_table(period_count=20)
    plain = forecomb.compare(drop_context(table), ["mean"]).set_index("method")["mae"]
    adjusted = forecomb.compare(table, ["mean"], **CONTEXT).set_index("method")["mae"]
    assert set(adjusted.index) == {"mean", "a", "b"} and adjusted["a"] == plain["a"]
    assert adjusted["mean"] < 0.95 * plain["mean"]


def test_forecast_takes_the_context_from_known_covariates():
    table = make_table(series_count=60, period_count=36)[["unique_id", "ds", "y", "weather"]]
    table["y"] += 40 * (table["weather"] == "rain")
    series, future = table[table["ds"] <= 30], table[table["ds"] > 30]
    options = {"future": future.drop(columns="y"), "models": ["Naive", "HistoricAverage"], "jobs": 1}
    plain = forecomb.forecast(series, 6, **options)
    adjusted = forecomb.forecast(series, 6, context_cols=["weather"], **options)
    actuals = plain.merge(future)["y"].to_numpy()
    assert compute_mae(adjusted, actuals) < 0.7 * compute_mae(plain, actuals)
    with pytest.raises(InputError, match="'price', which is not among the covariates known in advance"):
        forecomb.forecast(series, 6, context_cols=["price"], **options)


def test_short_history_gives_the_result_without_context(split):
    history, future = (table[table["unique_id"] == "s0"] for table in split[:2])
    expected = forecomb.combine(drop_context(history), drop_context(future), level=80)
    pd.testing.assert_frame_equal(forecomb.combine(history, future, level=80, **CONTEXT), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_cols": ["temprature"]}, "temprature"),
        ({"context_cols": ["y"], "target_col": "y"}, "cannot be both"),
        ({"context_cols": ["y"]}, "has a usual name of target_col"),
        ({"context_cols": ["unique_id"]}, "has a usual name of id_col"),
        ({"context_cols": ["a"], "models": ["a", "b"]}, "has another role"),
        ({"context_cols": ["published"], "time_col": "ds"}, "holds dates"),
        ({"context_cols": ["huge"]}, "beyond the limit"),
        ({"context_cols": list(range(51))}, "number of columns in context_cols"),
    ],
)
def test_invalid_context_raises(split, options, message):
    invalid = {"published": pd.Timestamp("2024-01-01"), "huge": np.inf}
    history = drop_context(split[0]).assign(
        **{k: v for k, v in invalid.items() if k in options["context_cols"]}
    )
    with pytest.raises(InputError, match=message):
        Combiner(**options).fit(history)


def test_forecasts_without_a_context_column_raise(split, combiner):
    with pytest.raises(InputError, match="needs the context column 'weather'"):
        combiner.predict(split[1].drop(columns="weather"))
