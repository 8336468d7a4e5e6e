"""Summarize a whole panel as the inputs of one race."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.panel import Panel
from forecomb.methods.race.benchmark import RaceInputs, compute_benchmark
from forecomb.methods.race.loss_statistics import LossTracker
from forecomb.scoring.losses import Loss


class PanelSummary(NamedTuple):
    benchmark: Floats
    """Shape (n_models,): the benchmark weights from the pooled losses."""
    correlations: Floats
    """Shape (n_models, n_models): the pooled correlations of the losses."""


def summarize_panel(history: Panel, loss: Loss) -> PanelSummary:
    """Compute the benchmark and the loss correlations of `history` as one group, without decay."""
    tracker = LossTracker(loss)
    groups = tracker.fit(replace(history, groups=None)).groups
    is_active = np.ones((1, len(history.models)), np.bool_)
    inputs = RaceInputs.from_groups(groups.scores, np.zeros(1, np.int64), is_active)
    return PanelSummary(compute_benchmark(inputs, tracker)[0], groups.correlations[0].clip(-1, 1))
