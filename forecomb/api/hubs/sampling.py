"""Draw a submission's samples from the members', keeping each one whole within its compound task."""

from dataclasses import replace

import numpy as np
import pandas as pd

from forecomb.arrays import Ints
from forecomb.data.samples import Paths, check_sample_cell_count
from forecomb.distributions.model_samples import ModelSamples
from forecomb.distributions.resampling import Sampling, resample_paths
from forecomb.tables.hubs.files import compute_group_indices
from forecomb.tables.hubs.tasks import OutputType


def draw_samples(
    members: pd.DataFrame,
    weights: pd.DataFrame,
    compound_columns: list[str],
    output_type: OutputType,
    sampling: Sampling,
) -> pd.DataFrame:
    """Return the task ids, `output_type_id` and `value` of samples from the weighted mixture of `members`.

    `weights` has the task ids, `model_id` and `weight`. The sample ids are integers from 0.
    """
    weight_table = weights.pivot(index=list(weights.columns.drop(["model_id", "weight"])), columns="model_id")
    weight_table = weight_table["weight"].fillna(0)
    tasks = weight_table.index.to_frame(index=False)
    task_index = pd.MultiIndex.from_frame(tasks).get_indexer(pd.MultiIndex.from_frame(members[tasks.columns]))
    model_index = weight_table.columns.get_indexer(members["model_id"])
    compound_index = compute_group_indices(tasks, compound_columns)
    sample_index = _rank_within_groups(
        members["output_type_id"].cat.codes.to_numpy(),
        compound_index[task_index] * weight_table.shape[1] + model_index,
    )
    check_sample_cell_count(int(sample_index.max()) + 1, *weight_table.shape[::-1])
    values = np.full((*weight_table.shape, sample_index.max() + 1), np.nan)
    values[task_index, model_index, sample_index] = members["value"].where(np.isfinite(members["value"]))
    counts = np.count_nonzero(~np.isnan(values), axis=2)

    # A sample stays whole only if its model has one weight in all the tasks that have the same members.
    row_weights = pd.DataFrame(weight_table.to_numpy())
    patterns = np.unique(row_weights > 0, axis=0, return_inverse=True)[1]
    row_weights = row_weights.groupby([compound_index, patterns]).transform("mean")
    order = np.lexsort((patterns, compound_index))
    paths = Paths(order, np.searchsorted(compound_index[order], np.arange(compound_index.max() + 2)))
    if sampling.count is None:
        parameters = output_type.sample_parameters
        count = np.clip(counts.max(), parameters.min_samples_per_task, parameters.max_samples_per_task)
        sampling = replace(sampling, count=int(count))
    samples = resample_paths(
        ModelSamples(values, counts, counts > 0), row_weights.to_numpy(), paths, sampling
    )
    sample_ids = compound_index[:, None] * samples.shape[1] + np.arange(samples.shape[1])
    rows = tasks.loc[tasks.index.repeat(samples.shape[1])]
    return rows.assign(output_type_id=sample_ids.ravel(), value=samples.ravel())


def _rank_within_groups(codes: Ints, groups: Ints) -> Ints:
    return pd.Series(codes).groupby(groups).rank(method="dense").to_numpy(np.int64) - 1
