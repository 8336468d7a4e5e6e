"""Merge near-duplicate models, and summarize each row's forecasts by their median and dispersion."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Floats
from forecomb.data.panel import Panel
from forecomb.engine.outliers import FilteredHistory
from forecomb.jit import kernel
from forecomb.methods.order_statistics import compute_row_medians
from forecomb.methods.race.duplicates import DuplicateClusters
from forecomb.threads import run_in_chunks

_MIN_ROWS_PER_THREAD = 2**14


def merge_duplicates(rows: Panel, clusters: DuplicateClusters) -> Panel:
    """Return the point forecasts of `rows`, with each cluster replaced by the mean of its present models."""
    if not clusters.has_duplicates:
        return replace(rows.points(), forecasts=np.ascontiguousarray(rows.forecasts))
    is_present = ~np.isnan(rows.forecasts)
    forecast_sums = clusters.sum_by_cluster(np.where(is_present, rows.forecasts, 0))
    with np.errstate(invalid="ignore"):
        forecasts = forecast_sums / clusters.sum_by_cluster(is_present)
    models = tuple(rows.models[index] for index in clusters.representatives)
    return replace(rows.points(), models=models, forecasts=forecasts)


def prepare_training_rows(filtered: FilteredHistory, clusters: DuplicateClusters) -> tuple[Panel, Floats]:
    """Return the rows with duplicates merged, and their medians. NaN medians exclude outlying actuals."""
    rows = merge_duplicates(filtered.rows, clusters)
    medians = compute_medians(rows)
    medians[filtered.y != rows.y] = np.nan
    return rows, medians


def compute_medians(rows: Panel) -> Floats:
    """Return the median forecast of each row, or NaN for a row without forecasts."""
    medians = np.empty(rows.n_rows)

    def fill_range(start: int, stop: int) -> None:
        medians[start:stop] = compute_row_medians(rows.forecasts, start, stop)

    run_in_chunks(fill_range, len(medians), min_chunk_size=_MIN_ROWS_PER_THREAD)
    return medians


@kernel
def compute_dispersions(forecasts: Floats, medians: Floats) -> Floats:
    """Return each row's mean of |forecast − median| over the present `forecasts` (n_models, n_rows)."""
    dispersions, counts = np.zeros(len(medians)), np.zeros(len(medians))
    for model in range(len(forecasts)):
        for row in range(len(medians)):
            distance = abs(forecasts[model, row] - medians[row])
            counts[row] += 0.0 if np.isnan(distance) else 1.0
            dispersions[row] += 0.0 if np.isnan(distance) else distance
    for row in range(len(medians)):
        dispersions[row] /= max(counts[row], 1.0)
    return dispersions
