"""The losses of models and of combinations under the metrics of samples."""

from collections.abc import Iterable, Iterator

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.merging import reindex_models
from forecomb.data.panel import Panel
from forecomb.data.samples import find_paths
from forecomb.distributions.model_samples import prepare_model_samples
from forecomb.scoring.losses import MAX_LOSS
from forecomb.scoring.sample_scores import SampleLoss

type SampleLosses = dict[SampleLoss, Floats]
"""The losses (n_rows,) of one forecaster, NaN where it has no forecast."""


def score_samples(samples: Floats, rows: Panel, losses: Iterable[SampleLoss]) -> SampleLosses:
    """Score `samples` (n_rows, n_samples) against the actuals of `rows`."""
    paths = find_paths(rows.owner, rows.cutoff)
    return {loss: loss.compute_values(rows.y, samples, paths).clip(max=MAX_LOSS) for loss in losses}


def score_model_samples(panel: Panel, losses: list[SampleLoss]) -> Iterator[tuple[str, SampleLosses]]:
    """Yield each model's name and losses. A model is scored alone, so it borrows nothing from the others."""
    for model in panel.models if losses else ():
        rows = reindex_models(panel, (model,))
        samples = prepare_model_samples(rows)
        is_infinite = (samples.counts[:, 0] == 0) & ~np.isnan(rows.forecasts[0])
        scores = score_samples(samples.values[:, 0], rows, losses)
        yield model, {loss: np.where(is_infinite, MAX_LOSS, values) for loss, values in scores.items()}
