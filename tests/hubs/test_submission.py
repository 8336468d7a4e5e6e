"""The ensemble of a hub's round, with `output_format="hubverse"`."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from typer.testing import CliRunner

import forecomb
from forecomb.cli import app
from forecomb.errors import InputError, InputWarning
from tests.hubs.synthetic_hubs import (
    BIASES,
    COLUMNS,
    LATEST_ROUND,
    LEVELS,
    ROUND_IDS,
    SAMPLE_COUNT,
    STANDARD_DEVIATION,
    TASK_IDS,
    THRESHOLDS,
    WEEKS,
    get_submission_path,
    make_forecasts,
    make_oracle_output,
    make_tasks_config,
    make_time_series,
    read_submission,
    write_file,
    write_hub,
)
from tests.synthetic_panels import get_shared_path

OUTPUT_TYPES = ("mean", "median", "quantile", "cdf", "pmf", "sample")
KEYS = [*TASK_IDS, "output_type", "output_type_id"]
FILE_NAME = f"{LATEST_ROUND}-forecomb-ensemble.csv"


def combine_round(hub, method="mean", **options):
    return forecomb.combine(hub, method=method, output_format="hubverse", **options)


def write_typed_hub(directory, output_types, target_data=None, **task_options):
    forecasts, config = (make(output_types, **task_options) for make in (make_forecasts, make_tasks_config))
    return write_hub(directory, forecasts, config, target_data)


def index_by_keys(rows):
    """Return the values, indexed by the text of the task ids that `rows` has and of the output."""
    keys = rows[[name for name in KEYS if name in rows]].astype(object)
    keys = keys.where(keys.notna(), "").astype(str)
    return rows["value"].set_axis(pd.MultiIndex.from_frame(keys)).sort_index()


def assert_values_equal(result, member_rows):
    """Assert that `result` is the mean of the latest round of `member_rows`."""
    members = index_by_keys(member_rows[member_rows["reference_date"] == LATEST_ROUND])
    expected = members.groupby(level=members.index.names).mean()
    pd.testing.assert_series_equal(index_by_keys(result), expected, atol=1e-9)


def get_model_task(config):
    return config["rounds"][0]["model_tasks"][0]


def run_command(*arguments):
    return CliRunner().invoke(
        app, ["combine", *map(str, arguments), "--output-format", "hubverse", "--method", "mean"]
    )


def test_mean_of_every_output_type_equals_the_naive_mean(tmp_path):
    result = combine_round(write_typed_hub(tmp_path, OUTPUT_TYPES, horizons=(-1, 0, 1)))
    assert list(result.columns) == COLUMNS and result.attrs["file_name"] == FILE_NAME
    members = make_forecasts(OUTPUT_TYPES, horizons=(-1, 0, 1))
    assert_values_equal(result.query("output_type != 'sample'"), members.query("output_type != 'sample'"))
    samples = result.query("output_type == 'sample'").groupby(["location", "horizon"])["value"]
    assert samples.size().tolist() == [SAMPLE_COUNT] * 6


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
def test_default_method_favours_the_least_biased_model(tmp_path, output_type):
    _, weights = combine_round(write_typed_hub(tmp_path, [output_type]), "auto", return_weights=True)
    assert weights.groupby("model")["weight"].mean().idxmax() == "team-best"
    assert (weights["output_type"] == output_type).all()


def test_submission_equals_the_latest_round_of_the_ordinary_result(tmp_path):
    hub = write_typed_hub(tmp_path, ["quantile"], horizons=(-1, 0, 1))
    result = forecomb.combine(hub)
    expected = result[result["reference_date"] == LATEST_ROUND]
    np.testing.assert_allclose(
        combine_round(hub, "auto").sort_values(["location", "horizon", "output_type_id"])["value"],
        expected["combined"],
    )


def test_target_requires_a_task_id_of_that_name(tmp_path):
    config = make_tasks_config()
    del get_model_task(config)["task_ids"]["target"]
    hub = write_hub(tmp_path, make_forecasts().drop(columns="target"), config)
    assert_values_equal(combine_round(hub), make_forecasts().drop(columns="target"))
    with pytest.raises(InputError, match="requires the task id 'target'"):
        combine_round(hub, target="deaths")


def test_cdf_learns_the_same_from_indicators_as_from_observations(tmp_path):
    series = make_time_series().assign(observation=lambda rows: 3 * rows["observation"] - 215)
    indicators = pd.concat(
        series.assign(
            output_type="cdf",
            output_type_id=float(threshold),
            oracle_value=1.0 * (series["observation"] <= threshold),
        )
        for threshold in THRESHOLDS
    ).drop(columns="observation")
    first, second = (
        combine_round(write_typed_hub(tmp_path / name, ["cdf"], {name: table}), "race")
        for name, table in (("time-series.csv", series), ("oracle-output.csv", indicators))
    )
    pd.testing.assert_frame_equal(first, second)


@pytest.mark.parametrize("output_type", ["quantile", "pmf"])
def test_round_does_not_depend_on_anything_published_later(tmp_path, output_type):
    round_id, results = ROUND_IDS[-3], []
    for name in ("complete", "truncated"):
        forecasts, target_data = make_forecasts([output_type]), {}
        for file_name, table in {
            "time-series.csv": make_time_series(),
            "oracle-output.csv": make_oracle_output(),
        }.items():
            first_release = table.assign(
                as_of=[WEEKS[WEEKS.index(week) + 1] for week in table["target_end_date"]]
            )
            revision = table.assign(as_of=LATEST_ROUND).query("target_end_date < @round_id")
            if "observation" in table:
                revision["observation"] += 30
            else:
                revision = revision.replace({"output_type_id": {"low": "high", "high": "low"}})
            versions = pd.concat([first_release, revision])
            target_data[file_name] = versions if name == "complete" else versions.query("as_of <= @round_id")
        if name == "truncated":
            forecasts = forecasts.query("reference_date <= @round_id")
        hub = write_hub(tmp_path / name, forecasts, make_tasks_config([output_type]), target_data)
        results.append(combine_round(hub, "auto", round_id=round_id))
    pd.testing.assert_frame_equal(*results)
    assert set(results[0]["reference_date"].astype(str)) == {round_id}


@pytest.mark.parametrize("compound_ids", [["location"], [], ["location", "horizon"]])
def test_samples_stay_whole_within_a_compound_task(tmp_path, compound_ids):
    forecasts, config = make_forecasts(["sample"]), make_tasks_config(["sample"])
    parameters = get_model_task(config)["output_type"]["sample"]["output_type_id_params"]
    parameters["compound_taskid_set"] = ["reference_date", "target", *compound_ids]
    indices = forecasts["output_type_id"].str.split("_").str[1]
    forecasts["output_type_id"] = indices.str.cat(
        [forecasts[name].astype(str) for name in compound_ids] or indices
    )
    forecasts["value"] += np.random.default_rng(0).uniform(0, 1, len(forecasts))
    result = combine_round(write_hub(tmp_path, forecasts, config), "race")
    members = forecasts.query("reference_date == @LATEST_ROUND").sort_values("value")
    sources = pd.merge_asof(
        result.sort_values("value"),
        members,
        on="value",
        direction="nearest",
        tolerance=1e-9,
        suffixes=("", "_member"),
    )
    by_sample = sources.groupby("output_type_id")
    assert (by_sample[["model_id", "output_type_id_member"]].nunique() == 1).all(axis=None)
    assert (by_sample.size() == 4 >> len(compound_ids)).all()


def test_sample_count_and_type_follow_the_configuration(tmp_path):
    config = make_tasks_config(["sample"])
    output_type = get_model_task(config)["output_type"]["sample"]
    output_type["output_type_id_params"] |= {
        "type": "integer",
        "min_samples_per_task": 3,
        "max_samples_per_task": 9,
    }
    output_type["value"]["type"] = "integer"
    hub = write_hub(tmp_path, make_forecasts(["sample"]), config)
    result = combine_round(hub)
    assert sorted(set(result["output_type_id"])) == list(range(1, 19)) and result["value"].dtype == "Int32"
    assert len(combine_round(hub, n_samples=3)) == 12
    assert not combine_round(hub, seed=1).equals(result) and combine_round(hub).equals(result)
    with pytest.raises(InputError, match="3 to 9 samples"):
        combine_round(hub, n_samples=10)


def test_levels_zero_and_one_are_the_median_bounds(tmp_path):
    result = combine_round(write_typed_hub(tmp_path, ["quantile"], levels=[0, *LEVELS, 1]))
    quantiles = result.pivot(index=TASK_IDS, columns="output_type_id", values="value")
    offset = NormalDist(0, STANDARD_DEVIATION).inv_cdf(1 - 1e-4)
    median_center = quantiles[0.5] - 15 + BIASES["team-high"]
    np.testing.assert_allclose(quantiles[[0, 1]].T, [median_center - offset, median_center + offset])


def test_values_are_clipped_and_rounded_as_configured(tmp_path):
    config = make_tasks_config()
    get_model_task(config)["output_type"]["quantile"]["value"] = {"type": "integer", "maximum": 125.5}
    unconstrained = combine_round(write_hub(tmp_path / "double"))["value"]
    result = combine_round(write_hub(tmp_path / "integer", config=config))
    assert result["value"].tolist() == unconstrained.round().clip(upper=125).tolist()


def test_period_is_derived_from_the_horizon_and_the_time_unit(tmp_path):
    config = make_tasks_config()
    del get_model_task(config)["task_ids"]["target_end_date"]
    series = {"time-series.csv": make_time_series().rename(columns={"target_end_date": "date"})}
    result = combine_round(
        write_hub(tmp_path / "a", make_forecasts().drop(columns="target_end_date"), config, series), "race"
    )
    expected = combine_round(write_hub(tmp_path / "b"), "race").drop(columns="target_end_date")
    pd.testing.assert_frame_equal(result, expected)


def test_rounds_with_literal_ids_are_ordered_as_configured(tmp_path):
    names = dict(zip(ROUND_IDS, "zyxwvuts", strict=True))
    group = make_tasks_config()["rounds"][0] | {"round_id_from_variable": False}
    hub = write_hub(tmp_path, config={"rounds": [group | {"round_id": name} for name in names.values()]})
    for path in list(hub.glob("model-output/*/*")):
        path.rename(path.with_name(names[path.name[:10]] + path.name[10:]))
    result = combine_round(hub)
    assert result.attrs["file_name"] == "s-forecomb-ensemble.csv"
    assert_values_equal(result, make_forecasts())


@pytest.mark.parametrize("output_type", ["quantile", "pmf", "sample"])
def test_target_without_end_date_gets_no_learned_weights(tmp_path, output_type):
    config = make_tasks_config([output_type])
    get_model_task(config)["task_ids"] |= {
        name: {"required": None, "optional": None} for name in ("horizon", "target_end_date")
    }
    forecasts = make_forecasts([output_type], horizons=(0,)).assign(horizon=None, target_end_date=None)
    with pytest.warns(InputWarning, match="no weights are learned"):
        result, weights = combine_round(write_hub(tmp_path, forecasts, config), "race", return_weights=True)
    np.testing.assert_allclose(weights["weight"], 1 / 3)
    assert result["horizon"].isna().all() and result["target_end_date"].isna().all()


def test_first_round_of_a_hub_is_combined_without_actuals(tmp_path):
    forecasts = make_forecasts().query("reference_date == @LATEST_ROUND")
    with pytest.warns(InputWarning, match="no weights are learned"):
        assert_values_equal(combine_round(write_hub(tmp_path, forecasts)), forecasts)


def test_target_data_without_a_target_column_is_refused_for_two_targets(tmp_path):
    config, forecasts = make_tasks_config(), make_forecasts()
    get_model_task(config)["task_ids"]["target"]["optional"].append("rate")
    target_data = {"counts.csv": make_time_series().drop(columns="target")}
    hub = write_hub(tmp_path, pd.concat([forecasts, forecasts.assign(target="rate")]), config, target_data)
    with pytest.raises(InputError, match=r"counts\.csv has no column 'target'"):
        combine_round(hub)
    assert_values_equal(combine_round(hub, target="admissions"), forecasts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reference_date": WEEKS[0]}, "differs from the file's name"),
        ({"horizon": 1}, "same period with a different horizon"),
        ({"notes": "late"}, "not a task id"),
    ],
)
def test_invalid_member_error_names_its_file(tmp_path, changes, message):
    path = get_submission_path(write_hub(tmp_path), "team-high")
    write_file(path, read_submission(path)[:1].assign(**changes))
    with pytest.raises(InputError, match=f"{path.name}: .*{message}"):
        combine_round(tmp_path)


@pytest.mark.parametrize(
    "replacement", [{"location": {"01": "1", "US": "us"}}, {"output_type_id": {0.1: 0.3}}]
)
def test_forecasts_that_no_model_task_allows_are_excluded_whole(tmp_path, replacement):
    path = get_submission_path(write_hub(tmp_path), "team-high")
    write_file(path, read_submission(path).replace(replacement))
    with pytest.warns(InputWarning, match=f"the 12 row.*{path.name}: no model task"):
        assert_values_equal(combine_round(tmp_path), make_forecasts().query("model_id != 'team-high'"))
    with pytest.raises(InputError, match=f"{path.name}: no model task"):
        combine_round(tmp_path, models=["team-high"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 80}, "`level` does not apply"),
        ({"id_col": "location"}, "`id_col` does not apply"),
        ({"model_id": "../team-model"}, "form team-model"),
        ({"round_id": "2024-03-10"}, "Did you mean '2024-03-"),
        ({"models": ["team-bets"]}, "Did you mean 'team-best'"),
    ],
)
def test_invalid_option_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        combine_round(write_hub(tmp_path), **options)


def test_hub_options_require_the_output_format_and_a_configuration(tmp_path):
    with pytest.raises(InputError, match="output_format"):
        forecomb.combine(write_hub(tmp_path), model_id="team-model")
    write_file(tmp_path / "hub-config/tasks.json", {"rounds": [{"round_id": "reference_date"}]})
    with pytest.raises(InputError, match=r"tasks\.json: rounds\.0\.round_id_from_variable"):
        combine_round(tmp_path)
    with pytest.raises(InputError, match=r"hub-config/tasks\.json"):
        combine_round(make_forecasts())


def test_command_writes_into_the_hub_and_never_combines_its_own_output(tmp_path):
    path = write_hub(tmp_path) / "model-output/forecomb-ensemble" / FILE_NAME
    assert run_command(tmp_path, "--models", "team-best").exit_code == 0
    assert_values_equal(read_submission(path), make_forecasts().query("model_id == 'team-best'"))
    assert "--force" in str(run_command(tmp_path).exception)
    assert run_command(tmp_path, "--force").exit_code == 0
    assert_values_equal(read_submission(path), make_forecasts())


@pytest.mark.parametrize(
    ("file_format", "read"), [("parquet", parquet.read_table), ("arrow", feather.read_table)]
)
def test_command_writes_an_accepted_format_with_the_configured_types(tmp_path, file_format, read):
    hub = write_typed_hub(tmp_path / "hub", ["median", "quantile"])
    write_file(hub / "hub-config/admin.json", {"file_format": [file_format]})
    assert run_command(hub, "-o", tmp_path / "out", "--model-id", "my-blend").exit_code == 0
    table = read(tmp_path / "out" / f"{LATEST_ROUND}-my-blend.{file_format}")
    date, text = pa.date32(), pa.string()
    assert table.schema.types == [date, text, pa.int32(), text, date, text, pa.float64(), pa.float64()]
    assert table["output_type_id"].null_count == 4
    assert f"must end in one of .{file_format}" in str(run_command(hub, "-o", tmp_path / "out.csv").exception)


def test_command_writes_nothing_if_the_ensemble_is_invalid(tmp_path):
    config = make_tasks_config()
    get_model_task(config)["task_ids"]["horizon"] = {"required": [0, 1, 2], "optional": None}
    files = set(write_hub(tmp_path, config=config).rglob("*"))
    assert "a required row is missing" in str(
        run_command(tmp_path, "--weights", tmp_path / "weights.csv").exception
    )
    assert set(tmp_path.rglob("*")) == files


def test_real_hub_excerpt_gives_every_task_of_its_latest_round():
    hub = get_shared_path("pools/hub-excerpt")
    with pytest.warns(InputWarning, match="rate change"), pytest.warns(InputWarning, match="peak week"):
        result = combine_round(hub, "auto")
    members = pd.concat(pd.read_csv(path, dtype=str) for path in hub.glob("model-output/*/2024-12-21-*"))
    # This tasks.json lists the peak weeks of the next season.
    members = members.query("target != 'peak week inc flu hosp'")
    assert result.attrs["file_name"] == "2024-12-21-forecomb-ensemble.csv"
    assert index_by_keys(result).index.equals(index_by_keys(members).index.unique())
