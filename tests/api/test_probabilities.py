"""Binary and categorical probabilities through the public API."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import scoringrules

import forecomb
from forecomb import InputError
from forecomb.scoring.probabilities import PROBABILITY_SCORES, compute_reliability
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions

CATEGORIES = ["low", "medium", "high"]
OPTIONS = {"category_col": "category", "categories": CATEGORIES}
KEYS = ["unique_id", "ds", "cutoff"]

pytestmark = pytest.mark.filterwarnings("ignore:The latest rows differ")


def make_binary_table(row_count=120, shrinkage=1.0):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, row_count)
    table = pd.DataFrame({"ds": range(row_count), "y": rng.random(row_count) < 1 / (1 + np.exp(-logits))})
    for model, noise in {"a": 0.2, "b": 0.8, "c": 2.0}.items():
        table[model] = 1 / (1 + np.exp(-shrinkage * (logits + rng.normal(0, noise, row_count))))
    return table.astype({"y": float})


def make_category_table():
    """Return a long table with two steps, whose observed category depends on the cutoff."""
    rng, records = np.random.default_rng(0), []
    for series in ("s", "t"):
        for cutoff in range(14):
            for step in (1, 2):
                truth = rng.dirichlet([1, 1, 1])
                keys = series, cutoff + step, cutoff, str(rng.choice(CATEGORIES, p=truth))
                for model, concentration in {"a": 200, "b": 10, "c": 2}.items():
                    values = rng.dirichlet(0.1 + concentration * truth)
                    records += [(*keys, model, *pair) for pair in zip(CATEGORIES, values, strict=True)]
    return pd.DataFrame(records, columns=[*KEYS, "y", "model", "category", "value"])


def hide_actuals(table, last_period):
    return table.assign(y=table["y"].where(table["ds"] <= last_period))


def test_scores_equal_those_of_scoringrules():

    rows = read_forecasts(make_category_table(), TableOptions(**OPTIONS)).panel
    members, is_observed = rows.components[:, 0].T, np.arange(3) == rows.y[:, None]
    expected = {
        "rps": scoringrules.rps_score(rows.y + 1, members),
        "brier": scoringrules.brier_score(is_observed * 1.0, members).sum(axis=1),
        "log": scoringrules.log_score(np.ones(rows.n_rows), members[is_observed]),
    }
    for name, scores in expected.items():
        np.testing.assert_allclose(PROBABILITY_SCORES[name](rows)[0], scores, atol=1e-9)
    rows = read_forecasts(make_binary_table()).panel
    for name, score in {"brier": scoringrules.brier_score, "log": scoringrules.log_score}.items():
        expected_scores = score(rows.y, rows.forecasts[0])
        np.testing.assert_allclose(PROBABILITY_SCORES[name](rows)[0], expected_scores, atol=1e-9)


def test_mean_equals_groupby_mean_in_long_and_wide_tables():
    table = make_category_table()
    wide = table.pivot(index=[*KEYS, "y", "category"], columns="model", values="value").reset_index()
    expected = table[table["ds"] > 12].groupby([*KEYS, "category"])["value"].mean()
    for source in (table, table.sample(frac=1, random_state=0), wide):
        result = forecomb.combine(hide_actuals(source, 12), method="mean", **OPTIONS)
        np.testing.assert_allclose(result.set_index([*KEYS, "category"])["combined"].sort_index(), expected)


@pytest.mark.parametrize(
    "method",
    [
        *("auto", "race", "median", "trimmed", "best", "inverse_rank", "ewa", "linear_pool"),
        {"method": "race", "pool": "log", "loss": "log", "per_step": True},
        {"method": "mean", "recalibrate": True},
    ],
)
def test_result_sums_to_one_and_is_zero_only_if_every_model_is(method):
    table = make_category_table()
    future = table[table["cutoff"] == 13].drop(columns="y")
    future["value"] = np.tile([1, 0, 0, 1, 0, 0, 0.5, 0.5, 0], 4)
    result = forecomb.combine(table[table["ds"] <= 13], future, method, **OPTIONS)
    probabilities = result["combined"].to_numpy().reshape(-1, 3)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert ((probabilities[:, :2] > 0) & (probabilities[:, :2] < 1)).all()
    assert (probabilities[:, 2] == 0).all()


def test_result_does_not_depend_on_later_actuals():
    table = make_category_table()
    changed = table.assign(y=table["y"].where(table["ds"] <= 8, "low"))
    rows = table[table["cutoff"] <= 8].drop(columns="y")
    expected = forecomb.combine(table[table["ds"] <= 8], rows, **OPTIONS)
    for history in (table, changed):
        pd.testing.assert_frame_equal(forecomb.combine(history, rows, **OPTIONS), expected)


def test_recalibration_extremizes_underconfident_models():
    methods = {"mean": "mean", "recalibrated": {"method": "mean", "recalibrate": True}}
    scores = forecomb.compare(make_binary_table(600, shrinkage=0.4), methods).set_index("method")
    assert scores.loc["recalibrated", "brier"] < 0.95 * scores.loc["mean", "brier"]


@pytest.mark.parametrize("actuals_first", [False, True])
def test_updates_of_a_saved_combiner_equal_one_fit(tmp_path, actuals_first):
    table, path = make_category_table(), tmp_path / "combiner.zip"
    forecomb.Combiner(**OPTIONS).fit(hide_actuals(table[table["cutoff"] <= 8], 8)).save(path)
    updates = [
        table[table["cutoff"].between(9, 12)].drop(columns="y"),
        table.loc[table["ds"].between(9, 13), [*KEYS, "y"]].drop_duplicates(),
    ]
    for rows in 2 * (updates[::-1] if actuals_first else updates):
        forecomb.Combiner.load(path).update(rows).save(path)
    future, combiner = table[table["cutoff"] == 13].drop(columns="y"), forecomb.Combiner.load(path)
    expected = forecomb.combine(table[table["ds"] <= 13], future, **OPTIONS)
    pd.testing.assert_frame_equal(combiner.predict(future), expected)
    np.testing.assert_allclose(combiner.weights_.groupby("unique_id")["weight"].sum(), 1)


def test_revised_category_counts_from_its_publication():
    table = make_category_table().query("ds == cutoff + 1")
    first = table[["unique_id", "ds", "y"]].drop_duplicates().assign(as_of=lambda rows: rows["ds"])
    versions = pd.concat([first, first.assign(y="high", as_of=20)])
    forecasts = table.drop(columns="y")
    expected = forecomb.combine(forecasts, actuals=first, **OPTIONS)
    pd.testing.assert_frame_equal(forecomb.combine(forecasts, actuals=versions, **OPTIONS), expected)


def test_compare_ranks_by_the_default_proper_score():
    leaderboard = forecomb.compare(make_category_table(), against="mean", by_step=True, **OPTIONS)
    assert [name for name in leaderboard if name in PROBABILITY_SCORES] == ["rps", "brier", "log"]
    unordered = forecomb.compare(make_category_table(), ["mean"], category_col="category")
    assert unordered["brier"].is_monotonic_increasing
    assert "rps" not in unordered


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table.assign(value=table["value"] * 0.9), {}, "sum to 0.9"),
        (lambda table: table.assign(value=np.resize([-0.1, 0.6, 0.5], len(table))), {}, "include -0.1"),
        (lambda table: table.assign(y="extreme"), {}, "'extreme' in data row 1, which is none of"),
        (lambda table: table.assign(y=table["category"]), {}, "must name the observed category"),
        (lambda table: pd.concat([table, table[:1]]), {}, "duplicate rows"),
        (lambda table: table, {"categories": CATEGORIES[:2]}, "'high' in data row 3"),
        (lambda table: table, {"categories": None, "metric": "rps"}, "requires ordered categories"),
        (lambda table: table, {"method": "ols"}, "ols does not accept probabilities"),
        (lambda table: table, {"loss": "absolute"}, "proper score"),
        (lambda table: table, {"category_col": None, "categories": None}, "set category_col="),
        (lambda table: table, {"level": 80}, "no `level`"),
    ],
)
def test_invalid_categories_are_refused(change, options, message):
    with pytest.raises(InputError, match=message):
        forecomb.combine(hide_actuals(change(make_category_table()), 12), **OPTIONS | options)


@pytest.mark.parametrize(
    ("change", "options", "is_binary"),
    [
        (lambda table: table, {}, True),
        (lambda table: table.astype({"y": bool}), {}, True),
        (lambda table: table.assign(pressure=1000 + table["a"]), {}, True),
        (lambda table: table, {"probabilities": False}, False),
        (lambda table: table.rename(columns={"a": "CrostonSBA"}), {}, False),
        (lambda table: table.rename(columns={"y": "sales"}), {"target_col": "sales"}, False),
        (lambda table: table.rename(columns={"a": "TSB"}), {"probabilities": True}, True),
        (lambda table: table.assign(y=table["y"].where(table["ds"] != 50, 2)), {}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:A column that")
def test_binary_inference(change, options, is_binary):
    panel = read_forecasts(change(make_binary_table()), TableOptions(**options)).panel
    assert panel.holds_probabilities == is_binary


def test_combiner_keeps_its_forecast_type(tmp_path):
    table, path = make_binary_table(), tmp_path / "combiner.zip"
    history, new_rows = table[:100], table[100:]
    forecomb.Combiner("mean").fit(history.assign(y=2 * history["y"])).save(path)
    combiner = forecomb.Combiner.load(path).update(new_rows)
    assert combiner.predict(pd.DataFrame({"ds": [120], "a": 2, "b": 2, "c": 2}))["combined"].tolist() == [2]
    forecomb.Combiner().fit(history).save(path, overwrite=True)
    for arguments in ({"new_rows": new_rows.assign(y=2)}, {"actuals": new_rows[["ds"]].assign(y=2)}):
        with pytest.raises(InputError, match="probabilities=False"):
            forecomb.Combiner.load(path).update(**arguments)


@pytest.mark.parametrize("options", [{"pool": "log"}, {"recalibrate": True}, {"loss": "brier"}])
def test_probability_options_are_refused_for_quantities(options):
    with pytest.raises(InputError, match="only to probabilities"):
        forecomb.Combiner(probabilities=False, **options).fit(make_binary_table())


@pytest.mark.parametrize("method", ["auto", "race"])
def test_first_origins_do_not_depend_on_later_rows(method):
    table = make_binary_table(40).assign(cutoff=lambda rows: rows["ds"] - 1)
    replay = forecomb.combine(table, table.drop(columns="y"), method)
    for row in (0, 1, 20):
        history = hide_actuals(table[: row + 1], row - 1)
        result = forecomb.combine(history, method=method, probabilities=True)
        assert result["combined"].item() == pytest.approx(replay["combined"][row])


def test_log_pool_is_the_normalized_geometric_mean_up_to_its_offset():
    table = pd.DataFrame({"y": [1, None], "a": [0.5, 0.9], "b": [0.5, 0.5]})
    assert forecomb.combine(table, method="mean", pool="log")["combined"].item() == pytest.approx(
        0.75, abs=0.005
    )


def test_reliability_bins_exclude_the_complement_of_a_binary_event():
    table = pd.DataFrame({"y": [0, 1, 1, 1], "a": [0.11, 0.19, 1.0, None], "b": 0.5})
    bins = compute_reliability(read_forecasts(table).panel, 0)
    np.testing.assert_allclose(bins, [[0.15, 1], [0.5, 1], [2, 1]])


def test_explain_and_redundancy_use_the_proper_score():
    table = make_binary_table()
    combiner = forecomb.Combiner().fit(table)
    past_errors = combiner.explain().set_index("model")["past_error"]
    assert past_errors["b"] == pytest.approx(((table["b"] - table["y"]) ** 2).mean())
    assert combiner.redundancy()["model"].iloc[0] == "a"


def test_status_alerts_when_a_model_reverses_its_probabilities():
    table = make_binary_table(1200).assign(unique_id=np.arange(1200) % 60, ds=np.arange(1200) // 60)
    assert not forecomb.Combiner().fit(table).get_status()["is_alert"].any()
    table.loc[table["ds"] == 19, "a"] = 1 - table["a"]
    alerts = forecomb.Combiner().fit(table).get_status().query("is_alert")
    assert ["error", "a"] in alerts[["check", "model"]].to_numpy().tolist()
    status = forecomb.Combiner(**OPTIONS).fit(hide_actuals(make_category_table(), 13)).get_status()
    assert set(status["check"]) == {"missing", "frozen", "zero", "excluded", "error"}


def test_run_scores_pools_of_probabilities(tmp_path):
    table = make_category_table()
    table[table["model"] != "c"].to_csv(tmp_path / "trend.csv", index=False)
    table[table["model"] == "c"].to_csv(tmp_path / "official.csv", index=False)
    make_binary_table(40).to_csv(tmp_path / "rain.csv", index=False)
    (tmp_path / "pools.toml").write_text(
        'methods = ["auto", "mean"]\n'
        '[[pools]]\nfile = "rain.csv"\n'
        '[[pools]]\nfile = "trend.csv"\nrivals = "official.csv"\nagainst = "c"\n'
        'columns = {category_col = "category", categories = ["low", "medium", "high"]}\n'
    )
    run = forecomb.run(tmp_path / "pools.toml", out=tmp_path / "run", progress=False)
    rows = run.probabilities
    brier = ((rows["auto"] - rows["y"]) ** 2).sum() / (len(rows) / 3)
    assert run.scores.set_index(["group", "method"]).loc[("trend", "auto"), "brier"] == pytest.approx(brier)
    assert run.report.read_text().count("<h3>Reliability</h3>") == 2


@pytest.mark.parametrize("format_version", [1, 2])
def test_combiner_of_an_earlier_format_keeps_point_forecasts(tmp_path, format_version):
    table, path = make_binary_table(), tmp_path / "combiner.zip"
    forecomb.Combiner("ols", probabilities=False).fit(table[:100]).save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["combiner.json"]) | {"format_version": format_version, "options": {}}
    del manifest["forecast_types"], manifest["layout"]["probabilities"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"combiner.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    forecomb.Combiner.load(path).update(table[100:]).save(path)
    future = table[-1:].drop(columns="y").assign(ds=120)
    expected = forecomb.combine(table, future, "ols", probabilities=False, level=80)
    pd.testing.assert_frame_equal(forecomb.Combiner.load(path).predict(future, level=80), expected)


def test_separate_actuals_may_be_booleans():
    table = make_binary_table(20)
    forecasts, actuals = table.drop(columns="y"), table[["ds", "y"]]
    expected = forecomb.combine(forecasts, actuals=actuals)
    pd.testing.assert_frame_equal(forecomb.combine(forecasts, actuals=actuals.astype({"y": bool})), expected)


def test_context_is_refused_for_an_inferred_binary_event():
    with pytest.raises(InputError, match=r"context_cols.*probabilities=False"):
        forecomb.Combiner(context_cols=["holiday"]).fit(make_binary_table().assign(holiday=0))


def test_all_methods_are_those_that_accept_probabilities():
    methods = set(forecomb.compare(make_binary_table(12), "all")["method"])
    assert {"auto", "median", "boa"} <= methods
    assert "ols" not in methods


@pytest.mark.parametrize("options", [OPTIONS, {"category_col": "category"}])
@pytest.mark.parametrize("column", ["y", "category"])
def test_letter_case_of_a_category_is_ignored(column, options):
    table = hide_actuals(make_category_table(), 13)
    uppercased = table.assign(**{column: table[column].mask(table["ds"] == 5, table[column].str.upper())})
    pd.testing.assert_frame_equal(forecomb.combine(uppercased, **options), forecomb.combine(table, **options))


def test_listed_categories_may_differ_only_in_letter_case():
    table = pd.DataFrame({"ds": [1, 1, 2, 2], "category": list("aAaA"), "y": ["A", "A", None, None]})
    table = table.assign(first=[0.5, 0.5, 0.2, 0.8], second=[0.5, 0.5, 0.4, 0.6])
    result = forecomb.combine(table, method="mean", category_col="category", categories=["a", "A"])
    np.testing.assert_allclose(result["combined"], [0.3, 0.7])
