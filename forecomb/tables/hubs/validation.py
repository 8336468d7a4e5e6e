"""Check a submission against its round in `tasks.json`, with the rules of the hubValidations package."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Ints
from forecomb.tables.hubs.categories import sort_ids
from forecomb.tables.hubs.files import compute_group_indices
from forecomb.tables.hubs.model_output import OUTPUT_COLUMNS, format_row
from forecomb.tables.hubs.tasks import ModelTask, OutputType, RoundGroup

# The tolerance of R's `all.equal`, with which hubValidations compares a sum to 1.
_PMF_SUM_TOLERANCE = 1.5e-8


def match_model_tasks(rows: pd.DataFrame, round_group: RoundGroup) -> Ints:
    """Return the index of the first model task that allows each of `rows`, or -1 if none does."""
    indices = np.full(len(rows), -1)
    for index, task in enumerate(round_group.model_tasks):
        is_allowed = np.zeros(len(rows), bool)
        for name, output_type in task.output_types.items():
            has_valid_id = name == "sample" or rows["output_type_id"].isin(output_type.id_labels).to_numpy()
            is_allowed |= (rows["output_type"] == name).to_numpy() & has_valid_id
        for name in round_group.task_ids:
            is_allowed &= rows[name].isin(task.get_allowed_values(name).labels).to_numpy()
        indices[is_allowed & (indices < 0)] = index
    return indices


def get_compound_columns(task_ids: list[str], output_type: OutputType) -> list[str]:
    """Return the task ids that are constant within a sample. By default those are all of them."""
    compound_set = output_type.sample_parameters.compound_taskid_set
    return [name for name in task_ids if compound_set is None or name in compound_set]


def find_violations(
    submission: pd.DataFrame, round_group: RoundGroup, round_id: str, derived_task_ids: Collection[str] = ()
) -> Iterator[str]:
    """Yield a message for each rule that `submission`, a frame of labels and values, violates."""
    task_ids = round_group.task_ids
    if set(submission.columns) != {*task_ids, *OUTPUT_COLUMNS}:
        yield f"the columns must be {', '.join([*task_ids, *OUTPUT_COLUMNS])}"
        return
    if (name := round_group.round_column) is not None:
        yield from _report(submission, submission[name] != round_id, f"{name} must be {round_id}")
    task_indices = match_model_tasks(submission, round_group)
    yield from _report(submission, task_indices < 0, "no model task allows the row")
    independent_ids = [name for name in task_ids if name not in derived_task_ids]
    is_duplicate = submission.duplicated([*independent_ids, "output_type", "output_type_id"])
    yield from _report(submission, is_duplicate, "the row is a duplicate")

    is_sample = (submission["output_type"] == "sample").to_numpy()
    samples = submission[is_sample]
    task_counts = pd.Series(task_indices[is_sample]).groupby(samples["output_type_id"].to_numpy())
    yield from _report(samples, task_counts.transform("nunique") > 1, "a sample id spans model tasks")

    for index, task in enumerate(round_group.model_tasks):
        rows = submission[task_indices == index]
        if round_group.round_column and round_id not in task.get_allowed_values(round_group.round_id).labels:
            continue
        varying_ids = [name for name in independent_ids if name != round_group.round_column]
        yield from _find_missing_rows(submission, rows, task, varying_ids)
        for name, output_type in task.output_types.items():
            if not (type_rows := rows[rows["output_type"] == name]).empty:
                yield from _check_values(type_rows, task_ids, name, output_type)
                if name == "sample":
                    yield from _check_samples(type_rows, independent_ids, output_type)


def _report(rows: pd.DataFrame, mask: Bools | pd.Series, problem: str) -> Iterator[str]:
    if np.any(mask):
        column_names = [name for name in rows.columns if name != "value"]
        yield f"{problem}: {format_row(rows, int(np.argmax(mask)), column_names)}"


def _find_missing_rows(
    submission: pd.DataFrame, rows: pd.DataFrame, task: ModelTask, task_ids: list[str]
) -> Iterator[str]:
    """Require, with each combination in the `rows` of `task`, the required values of every other column."""

    def report_missing(expected: pd.DataFrame) -> Iterator[str]:
        present = pd.MultiIndex.from_frame(submission[expected.columns])
        yield from _report(
            expected, ~pd.MultiIndex.from_frame(expected).isin(present), "a required row is missing"
        )

    allowed = {name: task.get_allowed_values(name) for name in task_ids}
    tasks = rows[[*task_ids, "output_type"]].drop_duplicates()
    if rows.empty and all(values.required or not values.values for values in allowed.values()):
        # A model task without a purely optional task id is mandatory.
        tasks = pd.DataFrame([{name: values.labels[0] for name, values in allowed.items()}])
    for name, output_type in task.output_types.items():
        if output_type.is_required:
            yield from report_missing(tasks.assign(output_type=name))
        if rows.empty or (type_tasks := tasks[tasks["output_type"] == name]).empty:
            continue
        required_by_column = {column: values.required_labels for column, values in allowed.items()}
        for column, labels in (
            required_by_column | {"output_type_id": output_type.required_id_labels}
        ).items():
            if labels:
                others = type_tasks.drop(columns=column, errors="ignore").drop_duplicates()
                yield from report_missing(others.merge(pd.DataFrame({column: labels}), how="cross"))


def _check_values(
    rows: pd.DataFrame, task_ids: list[str], name: str, output_type: OutputType
) -> Iterator[str]:
    values, limits = rows["value"], output_type.value
    is_valid = np.isfinite(values) & values.between(limits.minimum, limits.maximum)
    yield from _report(
        rows, ~is_valid, f"value must be finite, from {limits.minimum:g} to {limits.maximum:g}"
    )
    if limits.type == "integer":
        yield from _report(rows, values != values.round(), "value must be an integer")
    task_indices = compute_group_indices(rows, task_ids)
    if name == "pmf":
        sums = values.groupby(task_indices).transform("sum")
        yield from _report(rows, (sums - 1).abs() > _PMF_SUM_TOLERANCE, "the pmf does not sum to 1")
    elif name in ("quantile", "cdf"):
        ranks = pd.Index(sort_ids(output_type.id_labels)).get_indexer(rows["output_type_id"])
        order = np.lexsort((ranks, task_indices))
        is_decreasing = values.iloc[order].groupby(task_indices[order]).diff() < 0
        yield from _report(rows.iloc[order], is_decreasing, f"the {name} values decrease")


def _check_samples(rows: pd.DataFrame, task_ids: list[str], output_type: OutputType) -> Iterator[str]:
    parameters, sample_ids = output_type.sample_parameters, rows["output_type_id"].astype(str)
    if parameters.type == "integer":
        yield from _report(rows, ~sample_ids.str.fullmatch(r"-?\d+"), "a sample id must be an integer")
    elif parameters.max_length is not None:
        problem = f"a sample id has more than {parameters.max_length} characters"
        yield from _report(rows, sample_ids.str.len() > parameters.max_length, problem)
    compound_indices = compute_group_indices(rows, get_compound_columns(task_ids, output_type))
    counts = sample_ids.groupby(compound_indices).transform("nunique")
    low, high = parameters.min_samples_per_task, parameters.max_samples_per_task or np.inf
    yield from _report(rows, ~counts.between(low, high), f"there must be {low} to {high} samples")
    task_counts = sample_ids.groupby(compute_group_indices(rows, task_ids))
    problem = "the samples of a compound task cover different tasks"
    yield from _report(rows, task_counts.transform("size") != counts, problem)
