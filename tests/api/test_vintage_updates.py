"""Updating and saving a combiner whose actuals have publication dates."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from forecomb import Combiner, InputError
from tests.synthetic_panels import make_vintage_tables

pytestmark = pytest.mark.filterwarnings("ignore:.*pending", "ignore:.*require at least")

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def fit_combiner(table, versions, method="auto", **options):
    return Combiner(method, issue_date_col="due", **options).fit(table, actuals=versions)


def assert_same_results(combiner, expected, table):
    assert combiner.settings_ == expected.settings_
    pd.testing.assert_frame_equal(combiner.weights_, expected.weights_)
    pd.testing.assert_frame_equal(combiner.predict(table), expected.predict(table))


def read_manifest(path):
    return json.loads(zipfile.Path(path, "combiner.json").read_text())


@pytest.mark.parametrize(("seed", "method"), [(0, "auto"), (1, "nnls"), (2, "inverse_loss"), (3, "mlpol")])
def test_updates_in_any_order_equal_one_fit(seed, method, tmp_path):
    rng, (table, versions) = np.random.default_rng(seed), make_vintage_tables(week_count=8)
    # Series "c" joins later, and its versions may arrive before its forecasts.
    table_batches = np.where(table["unique_id"] == "c", 2, rng.integers(3, size=len(table)))
    version_batches = rng.integers(3, size=len(versions))
    combiner = fit_combiner(table[table_batches == 0], versions[version_batches == 0], method)
    updates = [{"new_rows": table[table_batches == batch]} for batch in (1, 2)]
    updates += [{"actuals": versions[version_batches == batch]} for batch in (1, 2)]
    for index in rng.permutation(4):
        combiner.update(**updates[index]).save(tmp_path / "saved")
        combiner = Combiner.load(tmp_path / "saved")
    assert_same_results(combiner, fit_combiner(table, versions, method), table)
    for update in updates:
        combiner.update(**update)
    assert_same_results(combiner, fit_combiner(table, versions, method), table)


def test_weekly_updates_equal_the_replay(tmp_path):
    table, versions = make_vintage_tables(week_count=9)
    expected = fit_combiner(table, versions).predict(table, level=80)
    dates = np.unique(table["due"])
    combiner = fit_combiner(table[table["due"] <= dates[4]], versions[versions["as_of"] <= dates[4]])
    for date in dates[5:]:
        rows = table[table["due"] == date]
        combiner.update(rows, actuals=versions[versions["as_of"] <= date])
        result = combiner.predict(rows, level=80)
        pd.testing.assert_frame_equal(result, expected.loc[rows.index].reset_index(drop=True))


def test_repeated_update_writes_the_same_file(tmp_path):
    table, versions = make_vintage_tables()
    combiner, contents = fit_combiner(table, versions[::2], "nnls"), []
    for _ in range(2):
        combiner.update(table, actuals=versions).save(tmp_path / "saved")
        contents.append((tmp_path / "saved").read_bytes())
        combiner = Combiner.load(tmp_path / "saved")
    assert contents[0] == contents[1]


def test_later_model_moves_the_issue_date_of_its_rows():
    table, versions = make_vintage_tables()
    combiner = fit_combiner(table.drop(columns="cat").assign(due=table["cutoff"]), versions, "nnls")
    combiner.update(table.drop(columns="ann"))
    pd.testing.assert_frame_equal(
        combiner.weight_history(), fit_combiner(table, versions, "nnls").weight_history()
    )


def test_actual_without_a_date_may_repeat_a_version_but_not_revise_it():
    table, versions = make_vintage_tables()
    combiner = fit_combiner(table, versions, "nnls")
    first_releases = versions.drop_duplicates(["unique_id", "ds"]).drop(columns="as_of")
    assert_same_results(combiner.update(actuals=first_releases), fit_combiner(table, versions, "nnls"), table)
    with pytest.raises(InputError, match=r"none of its stored versions.*`as_of`"):
        combiner.update(first_releases.assign(y=first_releases["y"] + 1))


def test_save_does_not_discard_versions(tmp_path):
    table, versions = make_vintage_tables()
    fit_combiner(table, versions, "mean").save(tmp_path / "saved")
    fit_combiner(table, versions, "best").save(tmp_path / "saved")
    with pytest.raises(InputError, match="5 published version"):
        fit_combiner(table, versions[5:], "best").save(tmp_path / "saved")


def test_format_3_loads_versions_and_issue_dates():
    # The fixture holds `table` with every version that was published by its last issue date.
    table, versions = make_vintage_tables()
    loaded = Combiner.load(FIXTURE_DIRECTORY / "combiner-v3.zip")
    loaded.update(actuals=versions[versions["as_of"] > table["due"].max()])
    expected = fit_combiner(table, versions, "inverse_loss", pooling=0.5, window=6)
    assert_same_results(loaded, expected, table)
    pd.testing.assert_frame_equal(loaded.weight_history(), expected.weight_history())


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_format_migrates_and_accepts_revisions(version, tmp_path):
    original = Combiner.load(FIXTURE_DIRECTORY / f"combiner-v{version}.zip")
    original.save(tmp_path / "saved")
    assert read_manifest(tmp_path / "saved")["format_version"] == 3
    migrated = Combiner.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(migrated.weights_, original.weights_)

    origins = original.weight_history().drop(columns=["model", "weight"]).drop_duplicates()
    revisions = origins.rename(columns={"cutoff": "ds"}).assign(as_of=pd.Timestamp("2100"))
    past_weights = migrated.update(actuals=revisions.assign(y=100.0)).weight_history()
    current_weights = migrated.weights_
    migrated.update(actuals=revisions.assign(y=-100.0)).save(tmp_path / "saved")
    revised = Combiner.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(revised.weight_history(), past_weights)
    assert not revised.weights_.equals(current_weights)


def test_forecast_type_is_stored_and_not_inferred_again(tmp_path):
    table, versions = make_vintage_tables()
    for model in ("ann", "bob", "cat"):
        table = table.assign(**{f"{model}-q-{q}": table[model] + (q - 50) / 8 for q in (10, 50, 90)})
    # The points equal the medians only in the first rows, which determine the type.
    is_early = table["cutoff"] < np.unique(table["cutoff"])[3]
    table.loc[~is_early, ["ann", "bob", "cat"]] += 1
    combiner = fit_combiner(table[is_early], versions).update(table[~is_early])
    combiner.save(tmp_path / "saved")
    assert read_manifest(tmp_path / "saved")["forecast_types"]["history"] == "quantiles"
    pd.testing.assert_frame_equal(
        Combiner.load(tmp_path / "saved").predict(table[-2:]), combiner.predict(table[-2:])
    )
