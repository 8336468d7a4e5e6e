"""Actuals with `as_of`: each origin learns only from the versions published by its issue date."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import Combiner, InputError
from forecomb.api import streaming
from forecomb.api.files import combine_files
from forecomb.methods.registry import METHODS
from forecomb.pipeline import vintages
from tests.synthetic_panels import make_vintage_tables

DAY = pd.Timedelta(1, "D")
MODELS = ["ann", "bob", "cat"]
OPTIONS = {"issue_date_col": "due"}


def add_quantiles(table, percents):
    return table.assign(
        **{
            f"{model}-q-{percent}": table[model] + (percent - 50) / 8
            for model in MODELS
            for percent in percents
        }
    )


def select_published(versions, date):
    """Return the value of each actual on `date`, without `as_of`."""
    published = versions[versions["as_of"] <= date].sort_values("as_of")
    return published.drop_duplicates(["unique_id", "ds"], keep="last").drop(columns="as_of")


def change_future(table, versions, date):
    """Change the forecasts and versions that were published after `date`, and revise every actual again."""
    table, versions = table.copy(), versions.copy()
    table.loc[table["due"] > date, table.select_dtypes(float).columns] *= 1.5
    versions.loc[versions["as_of"] > date, "y"] *= -3
    revisions = select_published(versions, versions["as_of"].max()).assign(as_of=date + 1000 * DAY, y=0.0)
    return table, pd.concat([versions, revisions])


def delete_future(table, versions, date):
    return table[table["due"] <= date], versions[versions["as_of"] <= date]


def assert_no_look_ahead(table, versions, date, *, has_series=False, **options):
    def combine_until_date(table, versions):
        series = select_published(versions, versions["as_of"].max()) if has_series else None
        result = forecomb.combine(table, table, actuals=versions, series=series, **OPTIONS, **options)
        return result[result["cutoff"] <= date - 4 * DAY].reset_index(drop=True)

    expected = combine_until_date(table, versions)
    for transform in (change_future, delete_future):
        pd.testing.assert_frame_equal(
            combine_until_date(*transform(table, versions, date)), expected, rtol=1e-9
        )


@pytest.mark.parametrize("method", METHODS)
def test_no_method_depends_on_later_publications(method):
    table, versions = make_vintage_tables(week_count=7)
    assert_no_look_ahead(table, versions, np.unique(table["due"])[4], method=method)


@pytest.mark.filterwarnings("ignore:.*require at least")
@pytest.mark.parametrize(
    ("percents", "options"),
    [
        ((), {"level": 80}),
        ((), {"has_series": True, "season_length": 2, "pooling": 1}),
        ((), {"method": "inverse_loss", "per_step": True}),
        ((10, 90), {}),
        ((10, 25, 50, 75, 90), {}),
        ((10, 25, 50, 75, 90), {"method": "crps_learning"}),
    ],
)
def test_no_forecast_type_depends_on_later_publications(percents, options):
    table, versions = make_vintage_tables(week_count=10, seed=len(percents))
    assert_no_look_ahead(add_quantiles(table, percents), versions, np.unique(table["due"])[7], **options)


def test_thinned_schedule_does_not_depend_on_later_publications(monkeypatch):
    monkeypatch.setattr(vintages, "_MIN_FIT_DENSITY", 2)
    monkeypatch.setattr(vintages, "_DENSITY_BUDGET_CELLS", 300)
    table, versions = make_vintage_tables(week_count=20)
    assert_no_look_ahead(table, versions, np.unique(table["due"])[14], method="nnls")


@pytest.mark.parametrize(("options", "days"), [(OPTIONS, 4), ({}, 0)])
def test_each_origin_equals_a_fit_on_the_values_published_by_then(options, days):
    table, versions = make_vintage_tables()
    method = {"method": "inverse_loss", "pooling": 0, "window": 100}
    result = forecomb.combine(table, table, method, actuals=versions, **options)
    for cutoff in np.unique(table["cutoff"])[[4, 7, -1]]:
        rows, actuals = table[table["cutoff"] == cutoff], select_published(versions, cutoff + days * DAY)
        expected = forecomb.combine(table[table["ds"] <= cutoff], rows, method, actuals=actuals)
        np.testing.assert_allclose(result.loc[result["cutoff"] == cutoff, "combined"], expected["combined"])


def test_weight_history_and_current_weights_use_the_published_versions():
    table = pd.DataFrame({"ds": [1, 2, 3, 4], "ann": 10.0, "bob": 20.0})
    versions = pd.DataFrame(
        {"ds": [1, 2, 1, 2, 3, 4], "as_of": [1, 2, 3, 3, 3, 9], "y": [10, 10, 20, 20, 20, 20]}
    )
    combiner = Combiner("best").fit(table, actuals=versions)
    weights = combiner.weight_history().query("model == 'bob' and cutoff > 0")
    assert weights["weight"].tolist() == [0, 0, 1]
    assert combiner.weights_.set_index("model")["weight"].to_dict() == {"ann": 0, "bob": 1}


def test_issue_date_of_a_long_row_is_that_of_its_last_model():
    table, versions = make_vintage_tables()
    long_table = table.melt(["unique_id", "ds", "cutoff", "due"], var_name="model")
    long_table.loc[long_table["model"] != "bob", "due"] -= 3 * DAY
    result, expected = (
        forecomb.combine(rows, rows, "nnls", actuals=versions, **OPTIONS) for rows in (long_table, table)
    )
    pd.testing.assert_frame_equal(result, expected)


def test_issue_date_serves_as_the_cutoff_of_a_table_without_one():
    table, versions = make_vintage_tables()
    result, expected = (
        forecomb.combine(rows, rows, "nnls", actuals=versions, **OPTIONS)
        for rows in (table.drop(columns="cutoff"), table)
    )
    np.testing.assert_allclose(result["combined"], expected["combined"])


def test_hub_directory_uses_the_reference_date(tmp_path):
    table, versions = make_vintage_tables()
    table["due"] = table["cutoff"] + 7 * DAY
    hub_names = {
        "unique_id": "location",
        "ds": "target_end_date",
        "due": "reference_date",
        "y": "observation",
    }
    for model in MODELS:
        (directory := tmp_path / "model-output" / model).mkdir(parents=True)
        rows = table[["unique_id", "ds", "due"]].assign(
            output_type="mean", output_type_id=None, value=table[model]
        )
        rows.rename(columns=hub_names).to_csv(directory / "rounds.csv", index=False)
    (tmp_path / "target-data").mkdir()
    versions.rename(columns=hub_names).to_csv(tmp_path / "target-data" / "time-series.csv", index=False)
    result = forecomb.combine(tmp_path, method="nnls")
    expected = forecomb.combine(table, method="nnls", actuals=versions, **OPTIONS)
    np.testing.assert_allclose(result["combined"], expected["combined"])


def test_later_forecasts_need_the_issue_date_column():
    table, versions = make_vintage_tables()
    with pytest.raises(InputError, match="needs a column 'due'"):
        forecomb.combine(table, table.drop(columns="due"), "mean", actuals=versions, **OPTIONS)


def test_warning_if_every_actual_was_published_after_the_forecasts():
    table, versions = make_vintage_tables()
    download = select_published(versions, versions["as_of"].max()).assign(as_of=versions["as_of"].max())
    with pytest.warns(forecomb.InputWarning, match="nothing is learned"):
        forecomb.combine(table, method="best", actuals=download)


@pytest.mark.parametrize(("score_on", "keep"), [("latest", "last"), ("first_release", "first")])
def test_compare_and_run_score_the_requested_version(score_on, keep, tmp_path):
    table, versions = make_vintage_tables()
    actuals = versions.sort_values("as_of").drop_duplicates(["unique_id", "ds"], keep=keep)
    rows = forecomb.combine(table, method="nnls", actuals=versions, **OPTIONS).merge(actuals)
    rows = rows[rows["cutoff"] >= np.unique(table["cutoff"])[3]]
    expected = (rows["combined"] - rows["y"]).abs().mean()
    leaderboard = forecomb.compare(table, ["nnls"], actuals=versions, score_on=score_on, **OPTIONS)
    assert leaderboard.set_index("method").loc["nnls", "mae"] == pytest.approx(expected)

    table.to_csv(tmp_path / "pool.csv", index=False)
    versions.to_csv(tmp_path / "versions.csv", index=False)
    (tmp_path / "config.toml").write_text(
        'methods = ["nnls"]\n[[pools]]\nfile = "pool.csv"\nactuals = "versions.csv"\n'
        f'score_on = "{score_on}"\ncolumns = {{ issue_date_col = "due" }}\n'
    )
    scores = forecomb.run(tmp_path / "config.toml", out=tmp_path / "run").scores
    assert scores.set_index("method").loc["nnls", "mae"] == pytest.approx(expected)


def test_first_release_requires_versions():
    table, versions = make_vintage_tables()
    with pytest.raises(InputError, match="column `as_of`"):
        forecomb.compare(table, actuals=select_published(versions, "2100"), score_on="first_release")


def test_history_with_vintages_is_not_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BUCKET_CELLS", 50)
    table, versions = make_vintage_tables()
    history, actuals, output = (tmp_path / f"{name}.parquet" for name in ("history", "actuals", "output"))
    table.to_parquet(history)
    versions.to_parquet(actuals)
    combine_files(history, None, output, None, "nnls", {"actuals": actuals, **OPTIONS})
    expected = forecomb.combine(table, method="nnls", actuals=versions, **OPTIONS)
    np.testing.assert_allclose(pd.read_parquet(output)["combined"], expected["combined"])
