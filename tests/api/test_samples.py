"""Sample forecasts through the public functions."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest
import scoringrules

import forecomb

KEYS = ["unique_id", "cutoff", "ds"]
BIASES = {"good": 0.0, "high": 6.0, "low": -9.0}


def make_samples(counts=(40, 40, 40), origin_count=12, horizon=3, seed=0):
    """Return random-walk paths with `counts` samples per model. The last origin has no actuals."""
    rng, blocks = np.random.default_rng(seed), []
    for series in ("a", "b"):
        y = 100 + rng.normal(0, 2, origin_count + horizon).cumsum()
        known = np.where(np.arange(len(y)) < origin_count, y, np.nan)
        for cutoff in range(origin_count):
            ds = cutoff + np.arange(1, horizon + 1)
            for (model, bias), count in zip(BIASES.items(), counts, strict=False):
                paths = y[cutoff] + bias + rng.normal(0, 2, (count, horizon)).cumsum(axis=1)
                columns = {"unique_id": series, "cutoff": cutoff, "ds": np.tile(ds, count), "model": model}
                columns |= {"sample": np.arange(count).repeat(horizon), "value": paths.ravel()}
                blocks.append(pd.DataFrame(columns | {"y": np.tile(known[ds], count)}))
    return pd.concat(blocks, ignore_index=True)


def split_last_origin(table):
    is_last = table["cutoff"] == table["cutoff"].max()
    return table[~is_last], table[is_last].drop(columns="y")


def find_sources(result, table):
    """Return `result` with the `model` and the `source` sample that each value was drawn from."""
    sources = table.rename(columns={"sample": "source", "value": "combined"})
    merged = result.merge(sources, on=[*KEYS, "combined"])
    assert len(merged) == len(result)
    return merged


def sort_result(result):
    return result.sort_values([*KEYS, "sample"], ignore_index=True)


@pytest.fixture(scope="module")
def table():
    return make_samples()


@pytest.mark.parametrize("method", ["auto", "race", "mean", "median", "best", "ols", "linear_pool"])
def test_every_result_path_is_one_input_path(table, method):
    result = forecomb.combine(*split_last_origin(table), method)
    assert list(result) == ["unique_id", "ds", "cutoff", "sample", "combined"]
    paths = find_sources(result, table).groupby(["unique_id", "sample"])
    assert paths.size().tolist() == [3] * 80
    assert (paths[["model", "source"]].nunique() == 1).all(axis=None)


def test_models_get_their_weights_whatever_their_sample_counts():
    table = make_samples(counts=(10, 200, 30))
    history, forecasts = split_last_origin(table)
    for method in ("mean", "auto"):
        result, weights = forecomb.combine(history, forecasts, method, n_samples=300, return_weights=True)
        expected = weights.set_index(["unique_id", "model"])["weight"] * 300
        counts = find_sources(result, table).groupby(["unique_id", "model"]).size() / 3
        np.testing.assert_allclose(counts.reindex(expected.index, fill_value=0), expected, atol=1)
    assert expected["a", "good"] > 200


def test_quantiles_are_those_of_the_weighted_mixture():
    history, forecasts = split_last_origin(make_samples(counts=(11, 53, 29)))
    result = forecomb.combine(history, forecasts, "mean", quantiles=[0.03, 0.8]).set_index(KEYS)
    for key, rows in forecasts.groupby(KEYS):
        weights = 1 / rows.groupby("model")["value"].transform("size")
        expected = np.quantile(rows["value"], [0.03, 0.8], weights=weights, method="inverted_cdf")
        np.testing.assert_allclose(result.loc[key, ["combined-q-3", "combined-q-80"]], expected)


def test_result_depends_on_the_seed_and_not_on_row_order_or_labels(table):
    expected = sort_result(forecomb.combine(table))
    labels = table["unique_id"] + table["model"] + table["sample"].astype(str)
    shuffled = table.assign(sample=labels).sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(sort_result(forecomb.combine(shuffled)), expected)
    assert not sort_result(forecomb.combine(table, seed=1)).equals(expected)


def test_paths_of_a_model_with_a_short_horizon_continue_with_other_models(table):
    history, forecasts = split_last_origin(table)
    forecasts = forecasts[(forecasts["model"] != "low") | (forecasts["ds"] == forecasts["cutoff"] + 1)]
    result = find_sources(forecomb.combine(history, forecasts, "mean", n_samples=60), table)
    result = result[result["unique_id"] == "a"]
    assert pd.crosstab(result["ds"], result["model"]).to_numpy().tolist() == [[20] * 3, *[[30, 30, 0]] * 2]
    assert result.groupby("sample")["model"].nunique().value_counts().to_dict() == {1: 40, 2: 20}


def test_a_missing_row_does_not_shift_the_other_paths(table):
    history, forecasts = split_last_origin(table[table["model"] == "good"])
    result = find_sources(forecomb.combine(history, forecasts.drop(forecasts.index[1]), "mean"), table)
    assert (result.groupby(["unique_id", "sample"])["source"].nunique() > 1).sum() == 1


def test_replay_has_no_look_ahead():
    table = make_samples(counts=(20, 30, 25))
    actuals = table[["unique_id", "ds", "y"]].drop_duplicates().dropna()
    forecasts = table.drop(columns="y").query("ds < 12")
    later = make_samples(counts=(70, 5, 9), seed=1).drop(columns="y").query("cutoff > 6 and ds < 12")
    changed_actuals = actuals.assign(y=actuals["y"].where(actuals["ds"] <= 6, 50))
    changed = forecomb.combine(pd.concat([forecasts.query("cutoff <= 6"), later]), actuals=changed_actuals)
    expected = forecomb.combine(forecasts, actuals=actuals)
    pd.testing.assert_frame_equal(*(sort_result(rows.query("cutoff <= 6")) for rows in (changed, expected)))


@pytest.mark.parametrize("form", ["long", "dict", "dict_of_columns"])
def test_samples_and_quantiles_share_a_pool(form):
    """The mixture of N(100, 1) and N(110, 2) has the mean 105 and the variance 27.5."""
    index = pd.MultiIndex.from_product([range(6), range(400)], names=["ds", "sample"])
    samples = index.to_frame(index=False).assign(value=np.random.default_rng(0).normal(100, 1, len(index)))
    index = pd.MultiIndex.from_product([range(6), [0.1, 0.3, 0.5, 0.7, 0.9]], names=["ds", "quantile"])
    quantiles = index.to_frame(index=False)
    quantiles["value"] = quantiles["quantile"].map(NormalDist(110, 2).inv_cdf)
    tables = {"a": samples, "b": quantiles}
    if form == "long":
        tables = pd.concat([rows.assign(model=model) for model, rows in tables.items()])
    elif form == "dict_of_columns":
        tables["b"] = quantiles.pivot(index="ds", columns="quantile", values="value").reset_index()
    result = forecomb.combine(tables, method="mean", actuals=pd.DataFrame({"ds": range(4), "y": 104.0}))
    assert len(result) == 800
    assert result["combined"].mean() == pytest.approx(105, abs=0.2)
    assert result["combined"].var() == pytest.approx(27.5, rel=0.05)


def test_darts_columns_equal_the_long_table(table):
    expected = sort_result(forecomb.combine(table))
    wide = table.pivot(index=KEYS, columns=["model", "sample"], values="value")
    actuals = table[["unique_id", "ds", "y"]].drop_duplicates().dropna()
    tables = {model: wide[model].add_prefix("y_s").reset_index() for model in BIASES}
    pd.testing.assert_frame_equal(sort_result(forecomb.combine(tables, actuals=actuals)), expected)
    joined = wide.set_axis([f"{model}_s{sample}" for model, sample in wide.columns], axis=1).reset_index()
    pd.testing.assert_frame_equal(sort_result(forecomb.combine(joined.merge(actuals, "left"))), expected)


def test_a_column_named_sample_may_be_a_label_or_a_series_id():
    rows = pd.DataFrame({"ds": range(6), "y": [1, 2, 3, 4, 5, None], "a": 2.5, "b": 3.5})
    labelled = rows.assign(sample=["train"] * 4 + ["test"] * 2)
    assert forecomb.combine(labelled, method="mean")["combined"].tolist() == [3.0]
    two_series = pd.concat([rows.assign(sample="x"), rows.assign(sample="z", y=rows["y"] + 1)])
    assert forecomb.combine(two_series, method="mean")["sample"].tolist() == ["x", "z"]


def test_updates_and_saving_equal_one_fit(tmp_path):
    early, late = make_samples(counts=(20, 20, 20)), make_samples(counts=(35, 10, 20))
    early, late = early.query("cutoff < 6"), late.query("cutoff >= 6")
    late = late.drop(columns="y").merge(make_samples((20, 20, 20))[[*KEYS, "y"]].drop_duplicates())
    history, forecasts = split_last_origin(pd.concat([early, late]))
    forecomb.Combiner().fit(early).save(tmp_path / "combiner.zip")
    forecomb.Combiner.load(tmp_path / "combiner.zip").update(late).save(tmp_path / "combiner.zip")
    combiner = forecomb.Combiner.load(tmp_path / "combiner.zip")
    pd.testing.assert_frame_equal(combiner.predict(forecasts), forecomb.combine(history, forecasts))
    assert combiner.weights_.groupby("model")["weight"].mean().idxmax() == "good"
    assert "is_alert" in combiner.get_status()
    with pytest.raises(forecomb.InputError, match="overwrite"):
        combiner.update(early.assign(sample=19 - early["sample"]))


def test_an_infinite_sample_excludes_its_forecast(table):
    history, forecasts = split_last_origin(table)
    forecasts.loc[forecasts.index[0], "value"] = np.inf
    with pytest.warns(forecomb.InputWarning, match="'good'"):
        assert np.isfinite(forecomb.combine(history, forecasts, "mean")["combined"]).all()


def test_invalid_input_is_refused(table, monkeypatch):
    with pytest.raises(forecomb.InputError, match="duplicate rows of model 'good'"):
        forecomb.combine(pd.concat([table, table.head(1)]))
    with pytest.raises(forecomb.InputError, match="n_samples"):
        forecomb.combine(table, n_samples=0)
    with pytest.raises(forecomb.InputError, match="only to a result of samples"):
        forecomb.combine(table, n_samples=5, level=80)
    monkeypatch.setattr("forecomb.data.samples.MAX_SAMPLE_CELLS", 1000)
    with pytest.raises(forecomb.InputError, match="8,640 cells, above the limit of 1,000"):
        forecomb.combine(table)


def test_compare_scores_the_samples_that_combine_returns(table, tmp_path):
    observed = table.dropna()
    leaderboard = forecomb.compare(observed, ["auto", "mean"], warmup=0, report=tmp_path / "report.html")
    scores = leaderboard.set_index("method")
    assert list(leaderboard)[3:5] == ["crps", "energy"]
    assert scores["crps"]["auto"] < scores["crps"]["mean"] < scores["crps"]["low"]
    assert "CRPS" in (tmp_path / "report.html").read_text().upper()
    actuals = observed[["unique_id", "ds", "y"]].drop_duplicates()
    combined = forecomb.combine(observed.drop(columns="y"), actuals=actuals).merge(actuals)
    good = observed.query("model == 'good'").rename(columns={"value": "combined"})
    for name, rows in (("auto", combined), ("good", good)):
        wide = rows.query("cutoff > 0").pivot(index=[*KEYS, "y"], columns="sample", values="combined")
        y = wide.index.get_level_values("y").to_numpy()
        crps = scoringrules.crps_ensemble(y, wide.to_numpy(), estimator="nrg")
        assert scores["crps"][name] == pytest.approx(crps.mean())
    by_step = forecomb.compare(observed, ["mean"], metric="energy", by_step=True)
    assert list(by_step)[4] == "energy"
    with pytest.raises(forecomb.InputError, match="require a table of samples"):
        forecomb.compare(observed.query("sample == 0").drop(columns="sample"), ["mean"], metric="crps")


def test_run_ranks_a_pool_of_samples_with_a_rival(table, tmp_path):
    table.query("model != 'good'").to_parquet(tmp_path / "pool.parquet")
    table.query("model == 'good'").to_parquet(tmp_path / "rivals.parquet")
    config = tmp_path / "pools.toml"
    config.write_text('methods = ["auto"]\n[[pools]]\nfile = "pool.parquet"\nrivals = "rivals.parquet"\n')
    forecomb.run(config, out=tmp_path / "run")
    scores = pd.read_csv(tmp_path / "run" / "scores.csv").set_index("method")
    assert scores["crps"].idxmin() == scores["energy"].idxmin() == "good"


def test_a_revision_changes_only_the_origins_after_it():
    table = make_samples(counts=(20, 20, 20), origin_count=8).dropna()
    actuals = table[["unique_id", "ds", "y"]].drop_duplicates().eval("as_of = ds")
    revisions = actuals.query("ds <= 5").assign(as_of=5).eval("y = y + 6").query("ds < 5")
    first, revised = (
        sort_result(forecomb.combine(table.drop(columns="y"), actuals=versions))
        for versions in (actuals, pd.concat([actuals, revisions]))
    )
    assert first["cutoff"][first["combined"] != revised["combined"]].min() == 5


def test_hub_samples_are_used_alone_or_on_request():
    keys = pd.DataFrame({"reference_date": pd.date_range("2025-01-04", periods=4, freq="7D"), "horizon": 1})
    keys["target_end_date"] = keys["reference_date"] + np.timedelta64(7, "D")
    outputs = [("a", "sample", "s1", 9.0), ("a", "sample", "s2", 11.0)]
    outputs += [("b", "quantile", str(level), 20 + level) for level in (0.1, 0.5, 0.9)]
    hub = keys.merge(
        pd.DataFrame(outputs, columns=["model_id", "output_type", "output_type_id", "value"]), "cross"
    )
    options = {"method": "mean", "actuals": keys[["target_end_date"]].head(3).assign(observation=15)}
    assert sorted(forecomb.combine(hub.query("model_id == 'a'"), **options)["combined"]) == [9, 11]
    assert forecomb.combine(hub, **options)["combined"].tolist() == pytest.approx([20.1, 20.5, 20.9])
    mixture = forecomb.combine(hub, sample_col="output_type_id", n_samples=10, **options)
    assert (mixture["combined"] > 15).sum() == 5


def test_a_sample_column_with_an_unknown_name_is_not_read_as_a_series_id(table):
    with pytest.raises(forecomb.InputError, match=r"differ in 'k'.*sample_col=.*id_col=.*'unique_id,k'"):
        forecomb.combine(table.rename(columns={"sample": "k"}))


def test_a_later_table_without_samples_is_combined_in_its_own_form(table):
    history, forecasts = split_last_origin(table)
    combiner = forecomb.Combiner().fit(history)
    values = forecasts.groupby([*KEYS, "model"])["value"]
    points = values.median().reset_index()
    quantiles = values.quantile([0.1, 0.5, 0.9]).rename_axis([*KEYS, "model", "quantile"]).reset_index()
    expected = combiner.predict(forecasts, quantiles=0.5)["combined"]
    np.testing.assert_allclose(combiner.predict(points, level=80)["combined"], expected, atol=3)
    np.testing.assert_allclose(
        combiner.predict(quantiles).query("quantile == 0.5")["combined"], expected, atol=3
    )
    combiner.update(quantiles).update(actuals=points[["unique_id", "ds"]].drop_duplicates().assign(y=100))
    assert len(combiner.predict(forecasts.eval("ds = ds + 3").eval("cutoff = cutoff + 3"))) == 240


def test_weight_bounds_hold_in_the_mixture(table):
    result = forecomb.combine(*split_last_origin(table), weight_bounds={"low": (0.3, 0.5)}, n_samples=100)
    assert (find_sources(result, table)["model"] == "low").mean() == pytest.approx(0.3, abs=0.01)


def test_draws_from_quantiles_take_the_dependence_of_the_samples(table):
    history, forecasts = split_last_origin(table.query("unique_id == 'a' and model != 'low'"))
    samples = forecasts.query("model == 'good'")
    samples = samples.assign(value=100 + samples["sample"] / 10 * (-1) ** samples["ds"])
    quantiles = (
        samples[KEYS].drop_duplicates().merge(pd.Series([0.1, 0.5, 0.9], name="quantile"), how="cross")
    )
    forecasts = pd.concat([samples, quantiles.assign(model="high").eval("value = 200 + quantile")])
    result = forecomb.combine(history, forecasts, "mean").query("combined > 150")
    correlations = result.pivot(index="sample", columns="ds", values="combined").corr("spearman")
    np.testing.assert_allclose(correlations.iloc[0], [1, -1, 1], atol=0.05)
