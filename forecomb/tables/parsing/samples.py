"""Parse the rows of a long table that have a label in `sample_col`."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.arrays import Bools, Ints, compute_offsets, compute_segment_indices, mask_run_starts
from forecomb.data.samples import SUMMARY_LEVELS, check_sample_cell_count, compute_sample_quantiles
from forecomb.jit import inner_kernel, kernel
from forecomb.tables.input_table import InputTable
from forecomb.tables.keys import RowKeys
from forecomb.tables.parsing.duplicates import make_duplicate_error
from forecomb.tables.parsing.limits import check_cell_count
from forecomb.tables.parsing.values import ParsedTable
from forecomb.tables.plan import POINT_LEVEL, ReadPlan


class SampleRows(NamedTuple):
    """The rows of a table that hold samples. The arrays have an entry for each."""

    table: InputTable
    cells: Ints
    """The flat index into (n_models, n_rows)."""
    label_codes: Ints


def split_sample_rows(table: InputTable, sample_col: str, cells: Ints) -> tuple[SampleRows, Bools]:
    """Return the rows with a label in `sample_col` and a cell other than -1, and a mask of the others."""
    labels, codes = table.encode_labels(sample_col)
    is_sample = ~np.isin(labels, ["", "NA"])[codes] & (cells >= 0)
    if is_sample.all():
        return SampleRows(table, cells, codes), ~is_sample
    rows = np.flatnonzero(is_sample)
    return SampleRows(table.take_rows(rows), cells[rows], codes[rows]), ~is_sample


def add_samples(parsed: ParsedTable, sample_rows: SampleRows, plan: ReadPlan) -> ParsedTable:
    """Add the samples to `parsed`, which holds the other rows, with their medians and summary quantiles."""
    (table, cells, _), options, models = sample_rows, plan.options, list(plan.model_columns.models)
    row_count = len(parsed.keys.ds)
    indices = _index_samples(sample_rows, plan, parsed.keys)
    sample_count = int(indices.max(initial=0)) + 1
    check_sample_cell_count(sample_count, len(models), row_count)
    check_cell_count(sample_count, len(models), row_count, len(cells) * len(plan.model_columns.columns))
    levels = tuple(sorted({*parsed.levels, *SUMMARY_LEVELS}))
    all_levels, forecast_count = (POINT_LEVEL, *levels), len(models) * row_count
    values = np.full((len(all_levels), forecast_count), np.nan)
    values[np.searchsorted(all_levels, (POINT_LEVEL, *parsed.levels))] = parsed.values.reshape(
        1 + len(parsed.levels), forecast_count
    )
    samples = np.full((sample_count, forecast_count), np.nan)
    for (level, model), name in plan.model_columns.columns.items() if len(cells) else ():
        numbers = table.read_numbers(name, options)
        model_cells = cells + models.index(model) * row_count if model else cells
        if level == POINT_LEVEL:
            samples.ravel()[indices * forecast_count + model_cells] = numbers
        else:
            values[all_levels.index(level), model_cells] = numbers
    lowest = np.fmin.reduce(samples)
    has_samples = ~np.isnan(lowest)
    if parsed.levels:
        # A point forecast beside its quantiles is repeated in the row of each sample.
        is_point = ~np.isnan(values[1:]).all(axis=0) & (lowest == np.fmax.reduce(samples))
        values[0, is_point], samples[:, is_point] = lowest[is_point], np.nan
        has_samples &= ~is_point
        values[:, has_samples] = np.nan
    summary_levels = (0.5, *SUMMARY_LEVELS)
    summary = compute_sample_quantiles(samples, summary_levels)
    for level, quantiles in zip((POINT_LEVEL, *SUMMARY_LEVELS), summary, strict=True):
        np.copyto(values[all_levels.index(level)], quantiles, where=has_samples)
    shape = len(models), row_count
    return parsed._replace(
        levels=levels,
        values=values.reshape(len(all_levels), *shape),
        components=samples.reshape(sample_count, *shape),
    )


def _index_samples(sample_rows: SampleRows, plan: ReadPlan, keys: RowKeys) -> Ints:
    """Return the rank of each row's label among those of its model, series and cutoff.

    If the periods of such a group share few labels, the rank is among the labels of the row's own forecast.
    """
    table, cells, label_codes = sample_rows
    models, row_count = list(plan.model_columns.models), len(keys.ds)
    if not len(cells):
        return cells
    # Without absolute cutoffs, the origin of a row is not known yet, so a series is one group.
    origins = keys.cutoff if keys.cutoff is not None and not keys.is_cutoff_relative else keys.ds * 0
    series_index = compute_segment_indices(keys.offsets)
    row_order = np.lexsort((origins, series_index))
    is_start = mask_run_starts(series_index[row_order], origins[row_order])
    model_offsets = np.arange(len(models))[:, None] * row_count
    groups = _ForecastGroups(
        (model_offsets + row_order).ravel(),
        np.append(np.flatnonzero(np.tile(is_start, len(models))), len(models) * row_count),
        compute_offsets(np.bincount(cells, minlength=len(models) * row_count)),
    )
    indices = np.empty(len(cells), np.int64)
    if _fill_label_ranks(cells, label_codes, int(label_codes.max()) + 1, groups, indices):
        return indices
    second_row = int(pd.DataFrame({"cell": cells, "label": label_codes}).duplicated().argmax())
    rows = np.flatnonzero((cells == cells[second_row]) & (label_codes == label_codes[second_row]))[:2]
    model_index, row = divmod(int(cells[second_row]), row_count)
    model = f"of model {models[model_index]!r} " if plan.options.model_col else ""
    raise make_duplicate_error(table, plan, rows, f"{model}for {keys.format_row(row)}")


class _ForecastGroups(NamedTuple):
    cells: Ints
    """Every cell, ordered by group."""
    offsets: Ints
    """The range of each group in `cells`."""
    row_offsets: Ints
    """The cumulative number of table rows in each cell."""


@kernel
def _fill_label_ranks(
    cells: Ints, label_codes: Ints, label_count: int, groups: _ForecastGroups, ranks: Ints
) -> bool:
    """Fill `ranks` as `_index_samples` describes. Return False if a forecast has a label twice."""
    row_offsets = groups.row_offsets
    rows_by_cell, next_positions = np.empty(len(cells), np.int64), row_offsets.copy()
    for row in range(len(cells)):
        rows_by_cell[next_positions[cells[row]]] = row
        next_positions[cells[row]] += 1
    last_group, last_cell = np.full(label_count, -1), np.full(label_count, -1)
    labels, rank_by_label = np.empty(label_count, np.int64), np.empty(label_count, np.int64)
    for group in range(len(groups.offsets) - 1):
        group_cells = groups.cells[groups.offsets[group] : groups.offsets[group + 1]]
        distinct_count = max_count = 0
        for cell in group_cells:
            max_count = max(max_count, row_offsets[cell + 1] - row_offsets[cell])
            for row in rows_by_cell[row_offsets[cell] : row_offsets[cell + 1]]:
                label = label_codes[row]
                if last_cell[label] == cell:
                    return False
                if last_group[label] != group:
                    labels[distinct_count] = label
                    distinct_count += 1
                last_group[label], last_cell[label] = group, cell
        has_shared_labels = distinct_count < 2 * max_count
        if has_shared_labels:
            _rank_labels(labels[:distinct_count], rank_by_label)
        for cell in group_cells:
            rows = rows_by_cell[row_offsets[cell] : row_offsets[cell + 1]]
            if not has_shared_labels:
                _rank_labels(label_codes[rows], rank_by_label)
            for row in rows:
                ranks[row] = rank_by_label[label_codes[row]]
    return True


@inner_kernel
def _rank_labels(labels: Ints, rank_by_label: Ints) -> None:
    """Sort the distinct `labels` in place, and store the rank of each."""
    labels.sort()
    for rank in range(len(labels)):
        rank_by_label[labels[rank]] = rank
