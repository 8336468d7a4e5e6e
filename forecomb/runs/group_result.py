"""The results of one group of a run, reduced to what the run's files need."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from forecomb.arrays import Floats
from forecomb.evaluation.evaluate import Evaluation
from forecomb.evaluation.leaderboard import SeriesScores
from forecomb.report.section import Section
from forecomb.runs.manifest import DataProvenance, GroupEntry
from forecomb.runs.record import FORECASTS_FILE, PROBABILITIES_FILE, QUANTILES_FILE, WEIGHTS_FILE
from forecomb.tables.time.encoding import TimeEncoding


@dataclass(frozen=True)
class GroupResult:
    """The scores, report section and output tables of a group. It holds no reference to the history."""

    name: str
    scores: SeriesScores
    section: Section
    manifest_entry: GroupEntry
    parquet_tables: dict[str, list[pa.Table]]
    """The group's rows of each Parquet file, by file name."""
    trials: pd.DataFrame | None = None
    """The group's rows of sweep.csv."""


def build_group_result(
    name: str,
    evaluation: Evaluation,
    time_encoding: TimeEncoding,
    section: Section,
    scores: SeriesScores,
    provenance: DataProvenance,
) -> GroupResult:
    """Extract the output tables from `evaluation`. A pool's model forecasts are not copied."""
    rows, is_backtest = evaluation.rows, scores.is_competition
    periods = {"ds": rows.ds} if is_backtest else {"ds": rows.ds, "cutoff": rows.cutoff}
    key_frame = pd.DataFrame(
        {column: time_encoding.decode_periods(values) for column, values in periods.items()}
    )
    key_frame.insert(0, "unique_id", rows.ids[rows.owner])
    key_frame.insert(0, "group", name)
    keys = pa.Table.from_pandas(key_frame.assign(y=rows.y), preserve_index=False)

    candidates = evaluation.names if is_backtest else evaluation.results
    forecasters = [forecaster for forecaster in candidates if forecaster not in evaluation.baselines]
    methods = [forecaster for forecaster in forecasters if forecaster in evaluation.results]
    forecasts = {
        forecaster: rows.forecasts[rows.models.index(forecaster)].copy() for forecaster in forecasters
    }
    tables = {
        FORECASTS_FILE: [_append_columns(keys, forecasts)],
        QUANTILES_FILE: list(_build_quantile_tables(keys, evaluation, forecasters)),
        PROBABILITIES_FILE: list(_build_probability_tables(keys, evaluation, forecasters)),
        WEIGHTS_FILE: list(_build_weight_tables(name, evaluation, methods)),
    }
    settings = {method: evaluation.results[method].settings for method in methods}
    return GroupResult(
        name, scores, section, {**section.metadata, **provenance, "settings": settings}, tables
    )


def _append_columns(table: pa.Table, columns: Mapping[str, Floats]) -> pa.Table:
    """Return `table` with `columns` appended, and with NaN converted to null."""
    arrays = [pa.array(values, from_pandas=True) for values in columns.values()]
    return pa.table(
        [*table.columns, *arrays], [*table.column_names, *columns], metadata=table.schema.metadata
    )


def _build_quantile_tables(
    keys: pa.Table, evaluation: Evaluation, forecasters: list[str]
) -> Iterator[pa.Table]:
    """Yield one table per level, with a column for each of `forecasters` that has quantiles."""
    quantiles = {name: values for name, values in evaluation.quantiles.items() if name in forecasters}
    if not quantiles:
        return
    for level_index, level in enumerate(evaluation.task.levels):
        columns = {name: values[level_index] for name, values in quantiles.items()}
        yield _append_columns(keys, {"quantile": np.full(len(keys), level), **columns})


def _build_probability_tables(
    keys: pa.Table, evaluation: Evaluation, forecasters: list[str]
) -> Iterator[pa.Table]:
    """Yield one table per category, whose `y` is 1 where it was observed, with a column per forecaster."""
    rows = evaluation.rows
    if not rows.holds_probabilities or rows.holds_binary_probabilities:
        return
    for index, probabilities in enumerate(rows.get_probabilities()):
        columns = {"category": np.full(len(keys), rows.component_labels[index]), "y": (rows.y == index) * 1.0}
        columns |= {name: probabilities[rows.models.index(name)] for name in forecasters}
        yield _append_columns(keys.drop_columns("y"), columns)


def _build_weight_tables(group_name: str, evaluation: Evaluation, methods: list[str]) -> Iterator[pa.Table]:
    """Yield one table per method, with one row per scored series and model."""
    rows = evaluation.task.rows
    scored_series, model_count = np.flatnonzero(rows.lengths), len(rows.models)
    row_indices = np.arange(len(scored_series) * model_count, dtype=np.int32)
    series_index, model_index = np.divmod(row_indices, model_count)
    zeros = np.zeros_like(series_index)
    groups = pa.DictionaryArray.from_arrays(zeros, [group_name])
    ids = pa.DictionaryArray.from_arrays(series_index, pa.array(rows.ids[scored_series].astype(str)))
    models = pa.DictionaryArray.from_arrays(model_index, list(rows.models))
    for method in methods:
        columns = {
            "group": groups,
            "method": pa.DictionaryArray.from_arrays(zeros, [method]),
            "unique_id": ids,
            "model": models,
            "weight": evaluation.results[method].weights[:, scored_series].T.ravel(),
        }
        yield pa.table(columns)
