"""Runs on files of precomputed forecasts."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import forecomb
from forecomb import InputError
from forecomb.runs.record import open_run
from tests.runs.helpers import run_config
from tests.synthetic_panels import make_one_step_tables

pytestmark = pytest.mark.usefixtures("stub_figures")
MODELS = list("abcd")


def make_quantile_table(levels):
    """Return a long table of two models' normal quantiles at `levels`."""
    history, _ = make_one_step_tables(series=3, periods=12, noise=(1, 2))
    table = history.melt(["unique_id", "ds", "y"], var_name="model")
    table = table.merge(pd.Series(levels, name="quantile"), how="cross")
    return table.assign(value=table["value"] + stats.norm.ppf(table["quantile"]))


def run_pools(directory, text, **options):
    (directory / "pools.toml").write_text(f'methods = ["inverse_loss", "mean"]\n{text}')
    return run_config(directory, directory / "pools.toml", **options)


def test_pool_scores_and_ranking_match_their_definitions(tmp_path):
    few, many = make_one_step_tables(series=3, periods=20)[0], make_one_step_tables(series=21, periods=20)[0]
    few.loc[few["unique_id"] == "s0", ["y", *MODELS]] *= 1000
    many = many.assign(ds=pd.Timestamp("2024") + pd.to_timedelta(many["ds"], "D")).drop(index=[38, 39])
    few.to_csv(tmp_path / "few.csv", index=False)
    many.to_parquet(tmp_path / "many.parquet")
    run = run_pools(
        tmp_path,
        'pools = ["few.csv", "many.parquet", { file = "few.csv", name = "unranked", ranked = false }]',
    )

    def compute_errors(table):
        scored_rows = table[table["ds"] > np.unique(table["ds"])[4]]
        combined = scored_rows[MODELS].agg(["mean", "median"], axis=1)
        return combined.sub(scored_rows["y"], axis=0).abs().groupby(scored_rows["unique_id"]).sum()

    expected = [compute_errors(few).eval("mean / median").mean(), np.divide(*compute_errors(many).sum())]
    ratios = run.scores.query("kind == 'combiner'").pivot(index="method", columns="group", values="relative")
    assert ratios.loc["mean", ["few", "many"]].tolist() == pytest.approx(expected)
    np.testing.assert_allclose(ratios.loc["median"], 1)
    ratios, ranking = ratios.drop(columns="unranked"), run.ranking.set_index("method")
    bounds = stats.ttest_1samp(np.log(expected), 0).confidence_interval()
    assert ranking.loc["mean", ["geometric_mean", "low", "high", "worst"]].tolist() == pytest.approx(
        [stats.gmean(expected), *np.exp(bounds), max(expected)]
    )
    assert ranking.at["mean", "win_rate"] == (ratios.drop("mean") > ratios.loc["mean"]).mean(axis=None)
    assert run.conclusion.startswith("Over 2 pools, inverse_loss ranks 1st of 3 methods")
    assert "Ranking across pools" in run.report.read_text("utf-8")
    assert repr(open_run(run.folder)) == repr(run)
    assert list(run.forecasts) == [
        "group",
        "unique_id",
        "ds",
        "cutoff",
        "y",
        "inverse_loss",
        "mean",
        "median",
    ]

    few["cutoff"] = few["ds"] - 1
    rows = few[few["ds"] > 5]
    expected_forecasts = forecomb.combine(few, rows.drop(columns="y"), "inverse_loss")["combined"]
    np.testing.assert_allclose(run.forecasts.query("group == 'few'")["inverse_loss"], expected_forecasts)


def test_quantile_pool_is_scored_on_all_origins_against_a_rival(tmp_path):
    table = make_quantile_table([0.1, 0.5, 0.9])
    table.to_parquet(tmp_path / "hub.parquet")
    official = table.query("model == 'b'").assign(model="official")
    official.sample(frac=1, random_state=0).to_csv(tmp_path / "official.csv", index=False)
    run = run_pools(
        tmp_path, 'pools = [{ file = "hub.parquet", rivals = "official.csv", against = "official" }]'
    )
    errors = table["y"] - table["value"]
    wis = 2 * (errors * (table["quantile"] - (errors < 0))).groupby(table["model"]).mean()
    scores = run.scores.set_index("method")
    assert scores.loc[["a", "b"], "relative"].tolist() == pytest.approx([wis["a"] / wis["b"], 1])
    assert scores.at["official", "kind"] == "rival" and set(run.weights["model"]) == {"a", "b"}
    quantiles = open_run(run.folder).quantiles
    errors = quantiles["y"] - quantiles["mean"]
    assert scores.at["mean", "wis"] == pytest.approx(
        2 * (errors * (quantiles["quantile"] - (errors < 0))).mean()
    )


def test_unreadable_pool_is_skipped_and_reported(tmp_path):
    make_one_step_tables()[0].rename(columns={"y": "Sold"}).to_csv(tmp_path / "a.csv", index=False)
    run = run_pools(
        tmp_path, 'pools = ["a.csv", "missing.csv"]\n[columns]\ntarget_col = "Sold"', figure_format="svg"
    )
    assert list(run.skipped) == ["missing"] and (run.folder / "figures" / "pools.svg").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('pools = ["a.csv"]\nmodels = ["Naive"]', "`models` cannot be used with `pools`"),
        ('pools = ["a.csv"]\ndataset = "m3"', "exactly one of"),
        ('pools = ["a.csv", "other/A.csv"]', "same name"),
        ('pools = [{ file = "a.csv", rival = "b.csv" }]', "Did you mean 'rivals'"),
        ('pools = [{ file = "a.csv", columns = { id_cl = "x" } }]', "Did you mean 'id_col'"),
        ('pools = [{ name = "a" }]', "`pools.0.file` is missing"),
        ('pools = ["a.csv"]\nmetric = "owa"', "Unknown metric"),
        ('pools = ["a.csv"]\nagainst = "meen"', "Did you mean 'mean'"),
    ],
)
def test_invalid_pool_config_raises_input_error(tmp_path, text, message):
    make_one_step_tables()[0].to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=message):
        run_pools(tmp_path, text)
    assert not (tmp_path / "out").exists()
