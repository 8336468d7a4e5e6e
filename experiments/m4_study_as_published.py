"""The companion study AS PUBLISHED: the base models are fitted on the training AND the test values.

They then forecast the periods after the test period, and are scored against the test values. These are not
out-of-sample scores. The script exists only to show where the published figure originates.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from m4_study_shared import (
    COMPLETE_GROUPS,
    CONFIG,
    IMAGE_DIRECTORY,
    create_parser,
    forecast_test_period,
    publish_table,
    run_study_trials,
)

from forecomb.arrays import interleave_segments
from forecomb.report.figures import save_figure
from forecomb.report.sweep import plot_sweep, tabulate_sweep
from forecomb.runs.groups import make_group_loaders
from forecomb.tables.datasets import DatasetGroup


def append_test_values_to_training(group: DatasetGroup) -> DatasetGroup:
    train = group.train
    offsets, order = interleave_segments(train.offsets, np.arange(len(train) + 1) * group.horizon)
    ds, y = np.r_[train.ds, group.test_ds.ravel()][order], np.r_[train.y, group.test.ravel()][order]
    return replace(
        group, train=replace(train, offsets=offsets, ds=ds, y=y), test_ds=group.test_ds + group.horizon
    )


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    group_trials, titles = [], {}
    for name, load_group in make_group_loaders(
        CONFIG, list(COMPLETE_GROUPS), arguments.data_dir, validation=False
    ).items():
        loaded = load_group()
        rows = forecast_test_period(append_test_values_to_training(loaded.group), arguments)
        group_trials.append(run_study_trials(rows, name, np.random.default_rng(CONFIG.seed)))
        titles[name] = f"{loaded.title}, as published\ntest values in the training data"
    trials = pd.concat(group_trials)
    table = tabulate_sweep(trials)
    publish_table("as-published", table[table["Fitting series"].isin([5, 20, 200])])
    save_figure(plot_sweep(trials, titles), IMAGE_DIRECTORY / "m4-study-as-published.png")


if __name__ == "__main__":
    main()
