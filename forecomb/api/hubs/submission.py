"""Build, validate and write the ensemble of a hub's round."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from forecomb.api.hubs.actuals import raise_if_target_is_ambiguous
from forecomb.api.hubs.ensembles import PoolCombiner, PoolResult
from forecomb.api.hubs.pools import Pool, iterate_pools
from forecomb.api.hubs.rounds import HubRound, read_round
from forecomb.api.hubs.sampling import draw_samples
from forecomb.api.options import TABLE_OPTION_NAMES, make_table_method, split_options
from forecomb.atomic import replace_atomically
from forecomb.distributions.resampling import Sampling
from forecomb.errors import InputError, make_unknown_name_error, warn_about_input
from forecomb.methods.registry import Spec
from forecomb.tables.files.writing import check_outputs, write_table
from forecomb.tables.hubs.categories import sort_ids
from forecomb.tables.hubs.directory import HubDirectory, find_hub
from forecomb.tables.hubs.files import compute_group_indices, normalize_number
from forecomb.tables.hubs.model_output import OUTPUT_COLUMNS
from forecomb.tables.hubs.target_data import find_target_data, read_data_sets
from forecomb.tables.hubs.tasks import OutputType
from forecomb.tables.hubs.validation import find_violations, get_compound_columns
from forecomb.tables.options import format_option

logger = logging.getLogger("forecomb")

DEFAULT_MODEL_ID = "forecomb-ensemble"
_MODEL_ID_PATTERN = re.compile(r"[A-Za-z0-9_+]+-[A-Za-z0-9_+]+")
_FILE_FORMATS = ("csv", "parquet", "arrow")
_APPLICABLE_TABLE_OPTIONS = ("models", "target", "delay", "freq", "encoding")
_INAPPLICABLE_OPTIONS = {
    *("forecasts", "level", "quantiles", "series", "season_length", "cumulative", "hierarchy"),
    *set(TABLE_OPTION_NAMES).difference(_APPLICABLE_TABLE_OPTIONS),
}
_MAX_LISTED_VIOLATIONS = 5


@dataclass(frozen=True)
class Submission:
    hub: HubDirectory
    model_id: str
    round_id: str
    file_formats: tuple[str, ...]
    """The formats that the hub accepts, in order of preference."""
    table: pa.Table
    """The rows, with the column types that `tasks.json` implies."""
    weights: pd.DataFrame

    @property
    def file_name(self) -> str:
        return f"{self.round_id}-{self.model_id}.{self.file_formats[0]}"

    def to_frame(self) -> pd.DataFrame:
        """Return the rows, and the name of their file in `attrs`. Integers stay so beside missing cells."""
        frame = self.table.to_pandas(types_mapper={pa.int32(): pd.Int32Dtype()}.get)
        frame.attrs["file_name"] = self.file_name
        return frame


def build_submission(
    source: Any, output_format: str | None, method: Spec, options: Mapping[str, Any]
) -> Submission:
    """Combine a round of the hub at `source`. `options` are the other keywords of `combine`."""
    if not output_format:
        raise InputError(f"`model_id`, `round_id` and --force require {format_option('output_format')}.")
    if output_format != "hubverse":
        raise make_unknown_name_error("output_format", output_format, ["hubverse"])
    options = {name: value for name, value in options.items() if value is not None}
    if inapplicable_names := {
        name for name in options.keys() & _INAPPLICABLE_OPTIONS if options[name] is not False
    }:
        raise InputError(
            f"`{min(inapplicable_names)}` does not apply with output_format='hubverse', because the hub's "
            "tasks.json defines the columns and the outputs."
        )
    model_id, round_id = str(options.pop("model_id", DEFAULT_MODEL_ID)), options.pop("round_id", None)
    if not _MODEL_ID_PATTERN.fullmatch(model_id):
        raise InputError(
            f"{format_option('model_id')} must have the form team-model, each of letters, digits, _ and +, "
            f"not {model_id!r:.80}."
        )
    actuals = options.pop("actuals", None)
    sampling = Sampling(options.pop("n_samples", None), options.pop("seed", 0))
    table_options, method_options = split_options(options)
    make_table_method(method, method_options, table_options)
    if (hub := find_hub(source)) is None or not hub.tasks_path.is_file():
        raise InputError(
            "output_format='hubverse' requires the path of a hub's directory, which holds model-output and "
            "hub-config/tasks.json."
        )
    hub_round = read_round(hub, table_options, None if round_id is None else str(round_id), model_id)
    if actuals is None and find_target_data(hub.target_data):
        actuals = hub.target_data
    data_sets = [] if actuals is None else read_data_sets(actuals, table_options)
    combiner = PoolCombiner(method, method_options, table_options, data_sets)
    pools = [
        pool for index in range(len(hub_round.group.model_tasks)) for pool in iterate_pools(hub_round, index)
    ]
    raise_if_target_is_ambiguous(pools, combiner.data_sets)
    results = [(pool, _combine_pool(combiner, pool)) for pool in pools]
    rows = pd.concat(_iterate_output_rows(hub_round, results, sampling), ignore_index=True)
    _raise_if_invalid(rows, hub_round)
    if unscored := [pool.name for pool, result in results if not result.has_actuals]:
        warn_about_input(
            f"No actual published by round {hub_round.round_id} matches {'; '.join(unscored)}, so no weights "
            "are learned for these."
        )
    accepted_formats = hub_round.group.file_format or hub.file_formats or _FILE_FORMATS
    return Submission(
        hub,
        model_id,
        hub_round.round_id,
        tuple(name for name in _FILE_FORMATS if name in accepted_formats) or _FILE_FORMATS,
        _cast_to_hub_types(rows, hub_round),
        pd.concat([result.weights for _, result in results], ignore_index=True),
    )


def write_submission(
    submission: Submission, output: Path | None, weights: Path | None, *, force: bool
) -> None:
    """Write to the file or directory `output`, by default the model's directory in the hub."""
    hub, model_id = submission.hub, submission.model_id
    path = (hub.model_output / model_id if output is None else output).expanduser()
    if path.is_dir() or output is None or not path.suffix:
        path /= submission.file_name
    check_outputs([path], [], suffixes=[f".{name}" for name in submission.file_formats])
    check_outputs([weights], [path, hub.model_output, hub.target_data])
    is_in_hub = path.resolve().is_relative_to(hub.root.resolve())
    if is_in_hub and path.exists() and not force:
        raise InputError(f"{path} is already in the hub. Pass --force to replace it.")
    for sibling in (path.with_suffix(f".{name}") for name in _FILE_FORMATS):
        if is_in_hub and sibling != path and sibling.exists():
            raise InputError(f"A model has one file per round, and {sibling} exists. Remove it first.")
    with replace_atomically(path) as temporary_path:
        _write_arrow_table(submission.table, temporary_path)
        if weights is not None:
            write_table(submission.weights, weights)
    logger.info(f"Wrote {submission.table.num_rows:,} rows, checked against tasks.json, to {path}.")
    if (metadata := hub.list_metadata_files()) and model_id not in metadata:
        warn_about_input(f"The hub accepts this submission only once model-metadata has {model_id}.yml.")


def _write_arrow_table(table: pa.Table, path: Path) -> None:
    from pyarrow import feather, parquet

    writers = {
        ".csv": pyarrow.csv.write_csv,
        ".parquet": parquet.write_table,
        ".arrow": feather.write_feather,
    }
    writers[path.suffix.lower()](table, str(path))


def _combine_pool(combiner: PoolCombiner, pool: Pool) -> PoolResult:
    try:
        return combiner.combine(pool)
    except InputError as error:
        raise InputError(f"Cannot combine {pool.name}. {error}") from error


def _iterate_output_rows(
    hub_round: HubRound, results: Sequence[tuple[Pool, PoolResult]], sampling: Sampling
) -> Iterator[pd.DataFrame]:
    """Yield the rows of each model task and output type. A sample may span the targets of a model task."""
    task_ids, next_sample_id = hub_round.group.task_ids, 1
    for task in hub_round.group.model_tasks:
        for name, output_type in task.output_types.items():
            selected = [(pool, result) for pool, result in results if pool.specification is output_type]
            if not selected:
                continue
            rows = pd.concat([result.rows for _, result in selected], ignore_index=True)
            if name == "sample":
                members = pd.concat([pool.rows[pool.is_current] for pool, _ in selected])
                independent_ids = [name for name in task_ids if name not in hub_round.derived_task_ids]
                compound_columns = get_compound_columns(independent_ids, output_type)
                rows = draw_samples(members, rows, compound_columns, output_type, sampling)
                ranks = rows["output_type_id"].to_numpy() + next_sample_id
                rows, next_sample_id = rows.assign(output_type_id=ranks.astype(str)), ranks.max() + 1
            else:
                ids = output_type.id_labels if name == "pmf" else sort_ids(output_type.id_labels)
                ranks = pd.Index(ids).get_indexer(rows["output_type_id"])
            rows = rows.iloc[np.lexsort((ranks, compute_group_indices(rows, task_ids)))]
            rows = rows.assign(output_type=name, value=_constrain_values(rows["value"], output_type))
            yield rows[[*task_ids, *OUTPUT_COLUMNS]]


def _constrain_values(values: pd.Series, output_type: OutputType) -> pd.Series:
    """Clip and round `values` as `output_type` requires. Both keep quantiles in order."""
    limits = output_type.value
    if limits.type == "integer":
        return values.round().clip(np.ceil(limits.minimum), np.floor(limits.maximum)) + 0.0
    return values.clip(limits.minimum, limits.maximum)


def _raise_if_invalid(rows: pd.DataFrame, hub_round: HubRound) -> None:
    violations = list(find_violations(rows, hub_round.group, hub_round.round_id, hub_round.derived_task_ids))
    if violations:
        lines = "".join(f"\n- {violation}" for violation in violations[:_MAX_LISTED_VIOLATIONS])
        raise InputError(
            f"The ensemble of round {hub_round.round_id} violates {hub_round.hub.tasks_path}:{lines}"
        )


def _cast_to_hub_types(rows: pd.DataFrame, hub_round: HubRound) -> pa.Table:
    # Ids were compared as numbers, but a column of text must spell them as `tasks.json` does.
    ids = rows["output_type_id"].copy()
    for task in hub_round.group.model_tasks:
        for name, output_type in task.output_types.items():
            for label in output_type.output_type_id.labels:
                if (normalized := normalize_number(label)) != label:
                    ids[(rows["output_type"] == name) & (ids == normalized)] = label
    types, columns = hub_round.config.infer_column_types(), {}
    for name, column in rows.assign(output_type_id=ids).items():
        cells = pa.array(column if name == "value" else column.mask(column == ""), from_pandas=True)
        try:
            columns[name] = cells.cast(types[str(name)])
        except pa.ArrowException as error:
            raise InputError(
                f"Column {name!r} cannot have the type that tasks.json gives it: {error}"
            ) from error
    return pa.table(columns)
