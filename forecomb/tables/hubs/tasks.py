"""The contents of `tasks.json` that constrain a submission, for versions 2 to 6 of its schema."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from forecomb.errors import InputError
from forecomb.tables.hubs.directory import read_json_object
from forecomb.tables.hubs.files import is_iso_date, normalize_number

type Scalar = str | bool | int | float | None

_ARROW_TYPES = {
    "character": pa.string(),
    "double": pa.float64(),
    "integer": pa.int32(),
    "logical": pa.bool_(),
    "Date": pa.date32(),
}


def format_label(value: Scalar) -> str:
    """Return a configured `value` as the text that `read_submissions` gives it."""
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, str):
        return "" if value in (None, "NA") else str(value)
    return normalize_number(str(value))


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class AllowedValues(_Section):
    """The values of a task id or an `output_type_id`. If there are none, the cell must be empty."""

    required: list[Scalar] | None = None
    optional: list[Scalar] | None = None

    @property
    def values(self) -> list[Scalar]:
        return [*(self.required or ()), *(self.optional or ())]

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(map(format_label, self.values))) or [""]

    @property
    def required_labels(self) -> list[str]:
        return list(map(format_label, self.required or ()))


class ValueRange(_Section):
    type: str = "double"
    minimum: float = float("-inf")
    maximum: float = float("inf")


class SampleParameters(_Section):
    type: str = "character"
    is_required: bool = False
    max_length: int | None = None
    min_samples_per_task: Annotated[int, Field(ge=1)] = 1
    max_samples_per_task: Annotated[int, Field(ge=1)] | None = None
    compound_taskid_set: list[str] | None = None
    """The task ids that are constant within a sample, which is a joint draw over the others."""


class OutputType(_Section):
    output_type_id: AllowedValues = AllowedValues()
    sample_parameters: SampleParameters = Field(SampleParameters(), alias="output_type_id_params")
    declared_is_required: bool | None = Field(None, alias="is_required")
    value: ValueRange = ValueRange()

    @property
    def is_required(self) -> bool:
        """Before version 4 of the schema, an output type is required if one of its ids is."""
        if self.declared_is_required is not None:
            return self.declared_is_required
        return self.sample_parameters.is_required or bool(self.output_type_id.required)

    @property
    def id_labels(self) -> list[str]:
        """The allowed ids in their configured order."""
        return list(map(normalize_number, self.output_type_id.labels))

    @property
    def required_id_labels(self) -> list[str]:
        return list(map(normalize_number, self.output_type_id.required_labels))


class TargetMetadata(_Section):
    target_keys: dict[str, Any] | None = None
    target_type: str | None = None
    time_unit: str | None = None

    @property
    def has_ordered_categories(self) -> bool:
        return self.target_type not in ("nominal", "binary", "compositional")


class ModelTask(_Section):
    task_ids: dict[str, AllowedValues]
    output_types: dict[str, OutputType] = Field(alias="output_type")
    target_metadata: list[TargetMetadata] = []

    @property
    def target_columns(self) -> list[str]:
        """The task ids that name the target."""
        keys = [name for metadata in self.target_metadata for name in metadata.target_keys or ()]
        return [name for name in self.task_ids if name in keys or name == "target"]

    def get_allowed_values(self, task_id: str) -> AllowedValues:
        return self.task_ids.get(task_id, AllowedValues())

    def get_target_metadata(self, target: dict[str, str]) -> TargetMetadata:
        """Return the metadata of the `target`, which maps each of `target_columns` to a label."""
        for metadata in self.target_metadata:
            if all(
                target.get(name) == format_label(key) for name, key in (metadata.target_keys or {}).items()
            ):
                return metadata
        return TargetMetadata()


class RoundGroup(_Section):
    """An entry of `rounds`: one round, or all the rounds whose ids are the values of a task id."""

    round_id: str
    round_id_from_variable: bool
    model_tasks: Annotated[list[ModelTask], Field(min_length=1)]
    file_format: list[str] | None = None
    derived_task_ids: list[str] | None = None

    @model_validator(mode="after")
    def _check_round_variable(self) -> Self:
        if self.round_id_from_variable and self.round_id not in self.task_ids:
            raise ValueError(f"round_id {self.round_id!r} is not a task id")
        return self

    @property
    def round_column(self) -> str | None:
        return self.round_id if self.round_id_from_variable else None

    @property
    def round_ids(self) -> list[str]:
        if not self.round_id_from_variable:
            return [self.round_id]
        return [label for task in self.model_tasks for label in task.get_allowed_values(self.round_id).labels]

    @property
    def task_ids(self) -> list[str]:
        return list(dict.fromkeys(name for task in self.model_tasks for name in task.task_ids))


class TasksConfig(_Section):
    rounds: Annotated[list[RoundGroup], Field(min_length=1)]
    derived_task_ids: list[str] | None = None
    output_type_id_datatype: Literal["auto", "character", "double", "integer", "logical", "Date"] = "auto"

    def find_round(self, round_id: str) -> RoundGroup | None:
        return next((group for group in self.rounds if round_id in group.round_ids), None)

    def infer_column_types(self) -> dict[str, pa.DataType]:
        """Return the type of each column of a submission. A type must hold the values of every round."""
        tasks = [task for group in self.rounds for task in group.model_tasks]
        types = {
            name: _infer_type([value for task in tasks for value in task.get_allowed_values(name).values])
            for group in self.rounds
            for name in group.task_ids
        }
        output_types = [entry for task in tasks for entry in task.output_types.items()]
        ids: list[Scalar] = []
        for name, output_type in output_types:
            example_sample_id: Scalar = 1 if output_type.sample_parameters.type == "integer" else "text"
            ids += [example_sample_id] if name == "sample" else output_type.output_type_id.values
        is_integer = all(output_type.value.type == "integer" for _, output_type in output_types)
        return types | {
            "output_type": pa.string(),
            "output_type_id": _ARROW_TYPES.get(self.output_type_id_datatype) or _infer_type(ids),
            "value": pa.int32() if is_integer else pa.float64(),
        }


def read_tasks_config(path: Path) -> TasksConfig:
    try:
        return TasksConfig.model_validate(read_json_object(path))
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"In {path}: {'.'.join(map(str, detail['loc']))}: {detail['msg']}.") from None


def _infer_type(values: list[Scalar]) -> pa.DataType:
    present = [value for value in values if format_label(value)]
    python_types = set(map(type, present))
    if python_types == {str} and all(is_iso_date(str(value)) for value in set(present)):
        return pa.date32()
    if str in python_types or not present:
        return pa.string()
    return pa.float64() if float in python_types else pa.int32() if int in python_types else pa.bool_()
