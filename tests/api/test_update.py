"""`Combiner.update`: forecasts and actuals that arrive separately, repeatedly or revised equal one fit."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import Combiner, InputError
from forecomb.methods.auto.combiner import Auto
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables

ACTUALS_COLUMNS = ["unique_id", "ds", "y"]
KEY_COLUMNS = ["unique_id", "ds", "cutoff"]


def extract_actuals(rows):
    return rows[ACTUALS_COLUMNS].drop_duplicates()


def get_stored_history(combiner):
    """Return the panel on which `combiner` is fitted."""
    return combiner._pipeline.history


def assert_predictions_equal(combiner, expected_combiner, future):
    pd.testing.assert_frame_equal(combiner.predict(future), expected_combiner.predict(future), rtol=1e-9)


@pytest.mark.parametrize(("method", "has_turnover"), [("auto", False), ("auto", True), ("nnls", False)])
def test_52_updates_of_a_saved_combiner_equal_one_walk_forward_run(method, has_turnover, tmp_path):
    table, _ = make_backtest_tables(series=3, windows=70, horizon=2, stride=1, dated=True)
    # Swap the best and the worst model halfway, so that the initially tuned settings become suboptimal.
    is_second_half = table["ds"] > table["ds"].quantile(0.5)
    table.loc[is_second_half, ["a", "d"]] = table.loc[is_second_half, ["d", "a"]].to_numpy()
    cutoffs = np.sort(table["cutoff"].unique())[-52:]
    if has_turnover:
        # Series s0 and model b start late, and model c stops early.
        table = table[(table["unique_id"] != "s0") | (table["cutoff"] > cutoffs[5])]
        table = table.assign(
            b=table["b"].where(table["cutoff"] > cutoffs[9]),
            c=table["c"].where(table["cutoff"] < cutoffs[20]),
        )
    path = tmp_path / "combiner.zip"
    initial_rows = table[table["cutoff"] < cutoffs[0]]
    initial_rows = initial_rows.assign(y=initial_rows["y"].where(initial_rows["ds"] <= cutoffs[0]))
    Combiner(method).fit(initial_rows).save(path)

    predictions = []
    for cutoff in cutoffs:
        combiner = Combiner.load(path)
        combiner.update(extract_actuals(table[table["ds"] == cutoff]))
        forecasts = table[table["cutoff"] == cutoff].drop(columns="y")
        combiner.update(forecasts).save(path)
        predictions.append(combiner.predict(forecasts))

    expected = forecomb.combine(table, table[table["cutoff"] >= cutoffs[0]].drop(columns="y"), method)
    merged = pd.concat(predictions).merge(expected, on=KEY_COLUMNS, suffixes=("", "_expected"))
    assert len(merged) == len(expected)
    np.testing.assert_allclose(merged["combined"], merged["combined_expected"], rtol=1e-8)


@pytest.mark.filterwarnings("ignore:The combiner holds no forecast")
@pytest.mark.parametrize("make_tables", [make_one_step_tables, make_backtest_tables])
@pytest.mark.parametrize("seed", range(4))
def test_updates_in_any_order_with_repeats_equal_a_full_fit(make_tables, seed):
    history, future = make_tables(dated=bool(seed % 2))
    rng = np.random.default_rng(seed)
    is_initial = history["ds"] <= history["ds"].quantile(0.4)
    batch_indices = history["ds"].rank(method="dense") % 3
    combiner = Combiner("inverse_loss").fit(history[is_initial])
    for batch_index in rng.permutation([0, 1, 2] * 2):
        rows = history[~is_initial & (batch_indices == batch_index)]
        forecasts, actuals = rows.drop(columns="y"), extract_actuals(rows)
        update_sequences = [[rows], [forecasts, actuals], [actuals, forecasts]]
        for table in update_sequences[rng.integers(3)]:
            combiner.update(table)
    expected = Combiner("inverse_loss").fit(history)
    assert_predictions_equal(combiner, expected, future)
    pd.testing.assert_frame_equal(combiner.weight_history(), expected.weight_history())


def test_update_with_stored_rows_leaves_the_saved_file_identical(tmp_path):
    history, _ = make_backtest_tables()
    combiner = Combiner().fit(history[history["ds"] < 20]).update(history[history["ds"] >= 20])
    combiner.save(tmp_path / "once")
    Combiner.load(tmp_path / "once").update(history).save(tmp_path / "twice")
    assert (tmp_path / "once").read_bytes() == (tmp_path / "twice").read_bytes()


@pytest.mark.parametrize("uses_actuals_parameter", [False, True])
def test_revised_actual_replaces_the_stored_value_at_every_cutoff(uses_actuals_parameter):
    history, future = make_backtest_tables()
    is_revised = history["ds"] == 18
    revised_history = history.assign(y=history["y"] + 30 * is_revised)
    revised_actuals = extract_actuals(revised_history[is_revised])
    combiner = Combiner("inverse_loss").fit(history)
    if uses_actuals_parameter:
        combiner.update(actuals=revised_actuals.rename(columns={"y": "sales"}))
    else:
        combiner.update(revised_actuals)
    assert_predictions_equal(combiner, Combiner("inverse_loss").fit(revised_history), future)


@pytest.mark.parametrize("make_tables", [make_one_step_tables, make_backtest_tables])
@pytest.mark.parametrize("parameter_name", ["new_rows", "actuals"])
def test_pending_actuals_are_saved_until_their_forecasts_arrive(make_tables, parameter_name, tmp_path):
    history, future = make_tables(dated=True)
    is_delayed = history["ds"] == np.unique(history["ds"])[-3]
    combiner = Combiner("inverse_loss").fit(history[~is_delayed])
    with pytest.warns(UserWarning, match="they are pending"):
        combiner.update(**{parameter_name: extract_actuals(history)}).save(tmp_path / "combiner.zip")
    combiner = Combiner.load(tmp_path / "combiner.zip").update(history[is_delayed].drop(columns="y"))
    assert_predictions_equal(combiner, Combiner("inverse_loss").fit(history), future)


def test_new_series_gets_its_group_when_actuals_precede_forecasts():
    history, future = (table.assign(store=table["unique_id"] < "s3") for table in make_one_step_tables())
    combiner = Combiner("inverse_loss", group_col="store").fit(history[history["unique_id"] != "s0"])
    with pytest.warns(UserWarning, match="the actuals of 's0'"):
        combiner.update(history[ACTUALS_COLUMNS])
    combiner.update(history)
    assert_predictions_equal(combiner, Combiner("inverse_loss", group_col="store").fit(history), future)


def test_update_matches_model_names_case_insensitively():
    history, future = make_one_step_tables()
    combiner = Combiner("nnls").fit(history[history["ds"] < 20])
    combiner.update(history[history["ds"] >= 20].rename(columns={"c": "C"}))
    assert_predictions_equal(combiner, Combiner("nnls").fit(history), future)


def test_update_extends_the_stored_series():
    history, _ = make_one_step_tables()
    initial_rows, new_rows = history.query("ds < 20"), history.query("ds >= 18 and unique_id != 's1'")
    combiner = Combiner("best").fit(initial_rows, series=initial_rows[ACTUALS_COLUMNS], season_length=4)
    combiner.update(new_rows, series=new_rows[ACTUALS_COLUMNS])
    series = get_stored_history(combiner).series
    assert series.seasons == (4,)
    np.testing.assert_array_equal(series.y, history.query("unique_id != 's1' or ds < 20")["y"])


@pytest.mark.parametrize("update_start", [1, 20], ids=["repeated rows", "new rows"])
def test_load_update_and_predict_call_fit_once(update_start, tmp_path, monkeypatch):
    history, future = make_one_step_tables()
    Combiner().fit(history[history["ds"] < 20]).save(tmp_path / "combiner.zip")
    fitted_row_counts, original_fit = [], Auto.fit

    def record_fit(method, rows):
        fitted_row_counts.append(rows.n_rows)
        return original_fit(method, rows)

    monkeypatch.setattr(Auto, "fit", record_fit)
    combiner = Combiner.load(tmp_path / "combiner.zip")
    combiner.update(history[history["ds"] >= update_start], retune=False).predict(future)
    assert fitted_row_counts == [len(history)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(6))
def test_random_updates_store_the_last_value_of_each_cell(seed):
    history, _ = make_backtest_tables(
        series=3, windows=5, horizon=3, stride=1, noise=(1, 2), dated=bool(seed % 2)
    )
    rng = np.random.default_rng(seed)
    initial_rows = history[history["cutoff"] == history["cutoff"].min()]
    combiner = Combiner("best").fit(initial_rows)
    expected_forecasts = initial_rows.set_index(KEY_COLUMNS)[["a", "b"]]
    expected_actuals = initial_rows[ACTUALS_COLUMNS]
    for _ in range(10):
        rows = history.sample(8, random_state=rng)
        if rng.random() < 0.5:
            model = rng.choice(["a", "b"])
            forecasts = rows[KEY_COLUMNS].assign(**{model: rng.normal(100, 2, 8)})
            expected_forecasts = forecasts.set_index(KEY_COLUMNS).combine_first(expected_forecasts)
            combiner.update(forecasts, overwrite=True)
        else:
            actuals = extract_actuals(rows)
            actuals = actuals.assign(y=actuals["y"] + rng.integers(2))
            expected_actuals = pd.concat([expected_actuals, actuals])
            expected_actuals = expected_actuals.drop_duplicates(["unique_id", "ds"], keep="last")
            combiner.update(**{rng.choice(["new_rows", "actuals"]): actuals})
    stored = get_stored_history(combiner)
    expected = expected_forecasts.reset_index().merge(expected_actuals).sort_values(KEY_COLUMNS)
    np.testing.assert_array_equal(np.vstack([stored.y, stored.forecasts]).T, expected[["y", "a", "b"]])


def test_update_accepts_a_subset_of_the_columns():
    history, future = make_one_step_tables()
    combiner = Combiner("nnls").fit(history[history["ds"] < 20])
    new_rows = history[history["ds"] >= 20]
    for columns in (["a"], ["b", "c"], ["y"], ["d"]):
        combiner.update(new_rows[["unique_id", "ds", *columns]])
    assert_predictions_equal(combiner, Combiner("nnls").fit(history), future)


def test_pending_quantiles_are_saved_until_their_actuals_arrive(tmp_path):
    history, future = make_backtest_tables()
    for table in (history, future):
        for model in "abcd":
            table[f"{model}-q-10"], table[f"{model}-q-90"] = table[model] - 2, table[model] + 2
    partial_history = history.assign(y=history["y"].mask(history["ds"] > 18))
    Combiner("inverse_loss").fit(partial_history).save(tmp_path / "combiner.zip")
    combiner = Combiner.load(tmp_path / "combiner.zip").update(extract_actuals(history))
    assert "combined-lo-80" in combiner.predict(future)
    assert_predictions_equal(combiner, Combiner("inverse_loss").fit(history), future)


def test_update_retunes_only_unspecified_settings():
    history, _ = make_one_step_tables(series=12, periods=120)
    initial_rows, new_rows = history[history["ds"] <= 3], history[history["ds"] > 3]

    def fit_race(rows):
        return Combiner("race", tilt=0.5).fit(rows)

    initial_settings = fit_race(initial_rows).settings_
    retuned_settings = fit_race(initial_rows).update(new_rows).settings_
    assert retuned_settings == fit_race(history).settings_
    assert retuned_settings != initial_settings
    assert fit_race(initial_rows).update(new_rows, retune=False).settings_ == initial_settings


def test_update_without_usable_rows_raises_or_warns():
    history, future = make_one_step_tables()
    combiner, new_rows = Combiner("best").fit(history), future[["unique_id", "ds", "a"]]
    with pytest.raises(InputError, match="no actuals, and none of the history's models"):
        combiner.update(new_rows.rename(columns={"a": "sales"}))
    with pytest.warns(UserWarning, match="no forecast for these actuals"):
        combiner.update(new_rows.rename(columns={"a": "y"}))
