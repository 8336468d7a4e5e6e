"""Reading a hub's directory."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.data.forecast_types import CategoricalForecasts
from forecomb.errors import InputError, InputWarning
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from tests.hubs.synthetic_hubs import (
    BIASES,
    CATEGORIES,
    LATEST_ROUND,
    LEVELS,
    ROUND_IDS,
    SAMPLE_COUNT,
    get_category,
    get_observation,
    get_submission_path,
    make_forecasts,
    make_oracle_output,
    make_tasks_config,
    make_time_series,
    read_submission,
    write_file,
    write_hub,
)

SERIES, ORACLE = make_time_series(), make_oracle_output()
TARGET_DATA_LAYOUTS = {
    "both": {"time-series.parquet": SERIES, "oracle-output.csv": ORACLE},
    "oracle": {"oracle-output.parquet": ORACLE},
    "oracle by horizon": {
        "oracle-output.csv": pd.concat([ORACLE.assign(horizon=0), ORACLE.assign(horizon=1)])
    },
    "other target": {"time-series.csv": pd.concat([SERIES, SERIES.assign(target="rate", observation=0.5)])},
    "target only in oracle": {"time-series.csv": SERIES.assign(target="rate"), "oracle-output.csv": ORACLE},
    "beside other files": {"time-series.csv": SERIES, "archive.csv": SERIES.assign(observation=0)},
    "nonstandard name": {"counts.csv": SERIES},
    "partitions": {
        f"time-series/target=admissions/location={location}/part-0.csv": rows.iloc[:, 2:]
        for location, rows in SERIES.groupby("location")
    },
    "encoded partitions": {"time-series/target=admis%73ions/part-0.parquet": SERIES.drop(columns="target")},
}


def assert_same_forecasts(actual, expected):
    assert actual.models == expected.models and list(actual.ids) == list(expected.ids)
    for name in ("ds", "cutoff", "y", "quantiles"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-12)


@pytest.fixture(scope="module")
def expected_panel():
    return read_forecasts(make_forecasts(), actuals=SERIES).panel


@pytest.mark.parametrize("layout", TARGET_DATA_LAYOUTS)
def test_target_data_layouts_give_the_same_actuals(tmp_path, expected_panel, layout):
    write_hub(tmp_path, target_data=TARGET_DATA_LAYOUTS[layout])
    assert_same_forecasts(read_forecasts(tmp_path).panel, expected_panel)


def test_as_of_partitions_are_vintages(tmp_path):
    partitions = {
        f"time-series/as_of={as_of}/part-0.parquet": SERIES.assign(
            observation=SERIES["observation"] + revision
        )
        for as_of, revision in ((ROUND_IDS[-2], -1), (LATEST_ROUND, 0))
    }
    panel = read_forecasts(write_hub(tmp_path, target_data=partitions)).panel
    np.testing.assert_array_equal(panel.with_first_releases().y, panel.y - 1)


def test_file_formats_and_column_types_may_differ_between_models(tmp_path, expected_panel):
    write_hub(tmp_path)
    for model, suffix in (("team-best", ".arrow"), ("team-high", ".parquet")):
        for round_id in ROUND_IDS:
            path = get_submission_path(tmp_path, model, round_id)
            rows = read_submission(path).astype({"reference_date": "datetime64[ns]", "horizon": float})
            write_file(path.with_suffix(suffix), rows.astype({"output_type_id": "float32"}).iloc[:, ::-1])
            path.unlink()
    assert_same_forecasts(read_forecasts(tmp_path).panel, expected_panel)


def test_admin_config_may_rename_the_model_output_directory(tmp_path, expected_panel):
    (write_hub(tmp_path) / "model-output").rename(tmp_path / "forecasts")
    write_file(tmp_path / "hub-config/admin.json", {"model_output_dir": "forecasts"})
    assert_same_forecasts(read_forecasts(tmp_path).panel, expected_panel)


def test_levels_zero_and_one_are_excluded_with_a_warning(tmp_path, expected_panel):
    write_hub(tmp_path, make_forecasts(levels=[0, *LEVELS, 1]))
    with pytest.warns(InputWarning, match="output_type_id 0 or 1"):
        assert_same_forecasts(read_forecasts(tmp_path).panel, expected_panel)


def test_only_designated_models_are_read_by_default(tmp_path):
    write_hub(tmp_path)
    write_file(tmp_path / "model-metadata/team-best.yml", "team_abbr: team\n")
    assert read_forecasts(tmp_path).panel.models == tuple(BIASES)
    write_file(tmp_path / "model-metadata/team-high.yaml", "designated_model: true # primary\n")
    write_file(tmp_path / "model-metadata/team-higher.yml", "designated_model: false\n")
    table = read_forecasts(tmp_path)
    assert table.panel.models == ("team-high",) and "not designated, 'team-best'" in table.describe()
    assert read_forecasts(tmp_path, TableOptions(models="all")).panel.models == tuple(BIASES)
    assert read_forecasts(tmp_path, TableOptions(models="team-higher")).panel.models == ("team-higher",)


@pytest.mark.parametrize(
    "text",
    ["designated_model: [", "designated_model: maybe", "designated_model: !!python/name:builtins.True"],
)
def test_invalid_metadata_error_names_the_file(tmp_path, text):
    write_file(write_hub(tmp_path) / "model-metadata/team-high.yml", text)
    with pytest.raises(InputError, match=r"team-high\.yml"):
        read_forecasts(tmp_path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows: rows.drop(columns="value"), "requires the column 'value'"),
        (lambda rows: rows.assign(value="many"), "many"),
        (lambda rows: rows.assign(output_type="point"), "output_type must be one of"),
        (lambda rows: rows.assign(output_type_id=50), "from 0 to 1"),
        (lambda rows: rows.assign(target_end_date="3/9/24"), "YYYY-MM-DD"),
        (lambda rows: pd.concat([rows, rows[:1]]), "duplicates"),
    ],
)
def test_invalid_submission_error_names_the_file(tmp_path, corrupt, message):
    path = get_submission_path(write_hub(tmp_path), "team-high", ROUND_IDS[3])
    write_file(path, corrupt(read_submission(path)))
    with pytest.raises(InputError, match=f"{path.name}: .*{message}"):
        read_forecasts(tmp_path)


def test_conflicting_actuals_error_names_the_file(tmp_path):
    write_hub(tmp_path, target_data={"time-series.csv": pd.concat([SERIES, SERIES.assign(observation=1)])})
    with pytest.raises(InputError, match=r"time-series\.csv: There are duplicate rows"):
        read_forecasts(tmp_path)


def test_latest_negative_horizon_is_combined_but_not_learned_from(tmp_path, expected_panel):
    write_hub(tmp_path, make_forecasts(horizons=(-1, 0, 1)))
    assert_same_forecasts(read_forecasts(tmp_path).panel, expected_panel)
    result = forecomb.combine(tmp_path, method="mean").query("target_end_date < reference_date")
    assert (result["reference_date"] == LATEST_ROUND).all()
    expected = [get_observation(location, ROUND_IDS[-2]) + 15 for location in ("01", "US")]
    np.testing.assert_allclose(result.query("output_type_id == 0.5")["combined"], expected)


def test_negative_horizon_does_not_depend_on_its_own_actual():
    forecasts, revised = make_forecasts(["median"], horizons=(-1, 0, 1)), SERIES.copy()
    revised.loc[revised["target_end_date"] == ROUND_IDS[-2], "observation"] += 25
    first, second = (
        forecomb.combine(forecasts, actuals=actuals, method="ols").query("target_end_date < reference_date")
        for actuals in (SERIES, revised)
    )
    assert len(first) == 2
    pd.testing.assert_frame_equal(first, second)


def test_target_without_end_date_is_combined_for_every_round(tmp_path):
    forecasts = make_forecasts(["median"], horizons=(0,)).assign(horizon=None, target_end_date=None)
    with pytest.warns(InputWarning, match="no end date"):
        result = forecomb.combine(write_hub(tmp_path, forecasts), method="median")
    expected = forecasts.query("model_id == 'team-high'").sort_values(["location", "reference_date"])
    np.testing.assert_allclose(
        result.sort_values(["location", "reference_date"])["combined"], expected["value"]
    )


@pytest.mark.parametrize("output_type", ["pmf", "cdf"])
@pytest.mark.parametrize("is_frame", [False, True])
def test_probabilities_are_returned_as_submitted(tmp_path, output_type, is_frame):
    forecasts = make_forecasts([output_type])
    source = (
        {"history": forecasts, "actuals": ORACLE} if is_frame else {"history": write_hub(tmp_path, forecasts)}
    )
    result = forecomb.combine(**source, method="mean")
    keys = ["location", "reference_date", "target_end_date", "output_type_id"]
    expected = forecasts.astype(dict.fromkeys(keys, str)).groupby(keys)["value"].mean()
    assert len(result) == 2 * 3 * 3
    np.testing.assert_allclose(
        result["combined"], expected[pd.MultiIndex.from_frame(result[keys].astype(str))], atol=1e-9
    )


def test_pmf_takes_its_order_from_the_configuration_and_its_actuals_from_the_oracle(tmp_path):
    output_types = ["quantile", "pmf"]
    write_hub(tmp_path, make_forecasts(output_types), make_tasks_config(output_types))
    panel = read_forecasts(tmp_path, TableOptions(target="category")).panel
    assert panel.forecast_type == CategoricalForecasts(tuple(CATEGORIES), is_ordered=True)
    weeks = pd.to_datetime(panel.ds).strftime("%Y-%m-%d")
    for location, week, index in zip(panel.ids[panel.owner], weeks, panel.y, strict=True):
        expected = CATEGORIES.index(get_category(get_observation(location, week)))
        assert index == expected if week < LATEST_ROUND else np.isnan(index)


def test_observed_category_may_depend_on_the_horizon(tmp_path):
    mirrored = ORACLE.replace({"output_type_id": {"low": "high", "high": "low"}})
    oracle = pd.concat([ORACLE.assign(horizon=0), mirrored.assign(horizon=1)])
    write_hub(tmp_path, make_forecasts(["pmf"]), make_tasks_config(["pmf"]), {"oracle-output.csv": oracle})
    panel = read_forecasts(tmp_path).panel
    y = pd.DataFrame({"id": panel.ids[panel.owner], "ds": panel.ds, "y": panel.y}).pivot(
        index="ds", columns="id"
    )
    assert (y["y"].dropna().sum(axis=1) == 4).all() and len(y.dropna()) == 6


def test_cdf_is_scored_against_a_column_of_numeric_actuals():
    forecasts = make_forecasts(["cdf"]).merge(SERIES, how="left")
    np.testing.assert_array_equal(
        read_forecasts(forecasts).panel.y, read_forecasts(make_forecasts(["cdf"]), actuals=SERIES).panel.y
    )


def test_sample_col_selects_the_samples_of_a_target_with_quantiles(tmp_path):
    write_hub(tmp_path, make_forecasts(["quantile", "sample"]))
    assert not read_forecasts(tmp_path).panel.holds_samples
    result = forecomb.combine(tmp_path, method="mean", sample_col="output_type_id")
    assert set(result.groupby(["location", "reference_date", "target_end_date"]).size()) == {SAMPLE_COUNT}
