"""The stages of the reader, the reuse of a `ReadPlan`, and its stored form."""

import json
import logging
import zipfile
from dataclasses import FrozenInstanceError, fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from forecomb.api.storage import serializers
from forecomb.data.forecast_types import PointForecasts, QuantileForecasts
from forecomb.errors import InputWarning
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.inference.forecasts import infer_read_plan
from forecomb.tables.input_table import InputTable
from forecomb.tables.options import TableOptions
from forecomb.tables.parsing.forecasts import parse_table
from forecomb.tables.plan import UnusedReason
from forecomb.tables.raw import read_series
from forecomb.tables.reshaping.tidy import tidy_series
from tests.tables.samples import make_history

FIXTURES = Path(__file__).parents[1] / "fixtures"


def read_manifest(format_version):
    with zipfile.ZipFile(FIXTURES / f"combiner-v{format_version}.zip") as archive:
        return json.loads(archive.read("combiner.json"))


def make_quantile_table(*, point_offset):
    """Return a table whose point forecasts are `point_offset` above their medians."""
    frame = make_history(models=["ETS"])
    quantiles = {f"ETS-q-{percent}": frame.ETS + percent - 50 for percent in (10, 50, 90)}
    return frame.assign(**quantiles, ETS=frame.ETS + point_offset)


def test_inference_returns_a_frozen_plan_by_which_the_table_is_parsed():
    frame = make_history().assign(comment="checked")
    table = InputTable(frame, TableOptions())
    plan = infer_read_plan(table, TableOptions(time_col="ds"))
    assert plan.options.key_cols == ["unique_id", "ds", "cutoff"]
    assert plan.model_columns.ignored["comment"] is UnusedReason.TEXT
    with pytest.raises(FrozenInstanceError):
        plan.options = TableOptions()
    np.testing.assert_array_equal(parse_table(table, plan).values[0], frame[["ETS", "Naive"]].T)


def test_reshaping_does_not_modify_the_input_table():
    table = InputTable(
        pd.DataFrame({"Item": ["a", "b"], "Jan": [1, 2], "Feb": [3, 4], "Mar": [5, 6]}), TableOptions()
    )
    assert tidy_series(table, TableOptions(), None).table.n_rows == 6
    assert (list(table.columns), table.n_rows) == (["Item", "Jan", "Feb", "Mar"], 2)


@pytest.mark.parametrize(("point_offset", "expected"), [(0, QuantileForecasts()), (1, PointForecasts())])
def test_later_table_reuses_the_forecast_type(point_offset, expected):
    plan = read_forecasts(make_quantile_table(point_offset=point_offset)).plan
    later_frame = make_quantile_table(point_offset=1 - point_offset)
    assert plan.forecast_type == expected
    assert read_forecasts(later_frame, plan, future=True).panel.forecast_type == expected


def test_later_table_without_quantiles_holds_point_forecasts():
    plan = read_forecasts(make_quantile_table(point_offset=0)).plan
    assert (
        read_forecasts(make_history(models=["ETS"]), plan, future=True).panel.forecast_type
        == PointForecasts()
    )


@pytest.mark.parametrize("log_level", [logging.INFO, logging.WARNING])
def test_imputation_is_reported_as_an_input_warning_at_the_callers_line(log_level, caplog):
    frame = pd.DataFrame({"ds": [1, 2, 3, 5, 6], "y": 5.5})
    with (
        caplog.at_level(log_level, "forecomb"),
        pytest.warns(InputWarning, match="1 of 6 periods") as records,
    ):
        read_series(frame)
    assert [record.filename for record in records] == [__file__]
    assert not caplog.records


@pytest.mark.filterwarnings("error")
def test_per_model_tables_with_duration_horizons_emit_no_warning():
    frame = make_history()
    frame["horizon"] = frame.ds - frame.pop("cutoff")
    tables = {"ETS": frame.drop(columns="Naive"), "Naive": frame.drop(columns="ETS")}
    np.testing.assert_array_equal(
        read_forecasts(tables).panel.cutoff, read_forecasts(make_history()).panel.cutoff
    )


def test_serializers_reproduce_format_2_with_its_key_order():
    manifest = read_manifest(2)
    plan = serializers.deserialize_read_plan(manifest["layout"])
    time_encoding = serializers.deserialize_time_encoding(manifest["clock"])
    stored = serializers.serialize_read_plan(plan)
    format_2_entries = {key: value for key, value in stored.items() if key in manifest["layout"]}
    assert json.dumps(format_2_entries) == json.dumps(manifest["layout"])
    assert json.dumps(serializers.serialize_time_encoding(time_encoding)) == json.dumps(manifest["clock"])


def test_format_1_plan_gets_defaults_for_later_keys():
    plan = serializers.deserialize_read_plan(read_manifest(1)["layout"])
    assert plan.options.models == ("a", "b", "c", "d")
    assert (plan.options.delay, plan.is_on_scale, plan.period_hints.label_cycle) == (None, {}, None)


def test_every_table_option_is_serialized():
    stored = serializers.serialize_read_plan(read_forecasts(make_history()).plan)
    assert {entry.name for entry in fields(TableOptions)} <= stored.keys()
