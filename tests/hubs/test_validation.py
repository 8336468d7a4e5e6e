"""The rules of `tasks.json`, each violated by one change to a valid submission."""

import pandas as pd
import pytest

from forecomb.tables.hubs.files import encode_labels
from forecomb.tables.hubs.tasks import TasksConfig
from forecomb.tables.hubs.validation import find_violations
from tests.hubs.synthetic_hubs import COLUMNS, LATEST_ROUND, LEVELS, WEEKS, make_forecasts, make_tasks_config

OUTPUT_TYPES = ("mean", "quantile", "cdf", "pmf", "sample")
VALID = make_forecasts(OUTPUT_TYPES).query("model_id == 'team-best' and reference_date == @LATEST_ROUND")[
    COLUMNS
]


def list_violations(rows, config=None):
    group = TasksConfig.model_validate(config or make_tasks_config(OUTPUT_TYPES)).rounds[0]
    return list(find_violations(encode_labels(dict(rows.items())), group, LATEST_ROUND, ["target_end_date"]))


def change_first_row(output_type, /, **changes):
    rows = VALID.copy()
    rows.loc[rows.index[rows["output_type"] == output_type][0], list(changes)] = list(changes.values())
    return rows


def test_valid_submission_has_no_violation():
    assert list_violations(VALID) == []


@pytest.mark.parametrize(
    "query", ["location == 'US'", "output_type != 'sample'", "target == 'category'", "horizon == 1"]
)
def test_optional_tasks_and_output_types_may_be_absent(query):
    assert list_violations(VALID.query(query)) == []


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (VALID.drop(columns="horizon"), "the columns must be"),
        (change_first_row("mean", reference_date=WEEKS[0]), f"reference_date must be {LATEST_ROUND}"),
        (change_first_row("mean", output_type_id=0.5), "no model task"),
        (change_first_row("pmf", target="admissions"), "no model task"),
        (pd.concat([VALID, VALID[:1]]), "duplicate"),
        (VALID.query("output_type_id != 0.9"), "required row is missing"),
        (VALID.query("output_type != 'mean' or horizon == 0"), "required row is missing"),
        (change_first_row("mean", value=-1), "from 0 to inf"),
        (change_first_row("mean", value=float("inf")), "must be finite"),
        (change_first_row("quantile", value=500), "the quantile values decrease"),
        (change_first_row("cdf", value=1), "the cdf values decrease"),
        (VALID.assign(value=VALID["value"] * (1 - 1e-7)), "does not sum to 1"),
        (VALID.query("output_type_id != 'US_3'"), "12 to 12 samples"),
        (VALID.query("output_type_id != 'US_3' or horizon == 0"), "cover different tasks"),
        (VALID.replace({"US_3": "too-long"}), "more than 6 characters"),
    ],
)
def test_violation_is_reported(rows, message):
    assert message in list_violations(rows)[0]


def test_required_task_ids_are_required_with_every_optional_one():
    config = make_tasks_config(OUTPUT_TYPES)
    config["rounds"][0]["model_tasks"][0]["task_ids"]["location"] = {"required": ["US"], "optional": ["01"]}
    assert list_violations(VALID.query("location == 'US' or horizon == 0"), config) == []
    assert (
        "horizon='1', output_type='mean', location='US'"
        in list_violations(VALID.query("location == '01' or horizon == 0"), config)[0]
    )


def test_model_task_with_only_required_task_ids_is_mandatory():
    config = make_tasks_config(OUTPUT_TYPES)
    for name, value in {"target": "category", "horizon": 0, "location": "US"}.items():
        config["rounds"][0]["model_tasks"][1]["task_ids"][name] = {"required": [value], "optional": None}
    assert "output_type='pmf'" in list_violations(VALID.query("output_type != 'pmf'"), config)[0]


def test_schema_version_3_marks_optional_ids_and_output_types():
    config = make_tasks_config()
    config["rounds"][0]["model_tasks"][0]["output_type"] = {
        "mean": {"output_type_id": {"required": None, "optional": ["NA"]}, "value": {"type": "double"}},
        "quantile": {
            "output_type_id": {"required": [0.5], "optional": LEVELS[::2]},
            "value": {"type": "double"},
        },
    }
    assert list_violations(VALID.query("output_type_id == 0.5"), config) == []
    assert list_violations(VALID.query("output_type in ['mean', 'quantile']"), config) == []
    assert "output_type='quantile'" in list_violations(VALID.query("output_type == 'mean'"), config)[0]
