"""The table of `Combiner.explain`: each model's weight beside its past error."""

from typing import Any

import numpy as np

from forecomb.arrays import Floats, Ints, sum_segments
from forecomb.attribution.redundancy import compute_loss_correlations, find_closest_substitutes
from forecomb.data.panel import Panel
from forecomb.engine.method import Blend
from forecomb.evaluation.results import average_weights_by_series
from forecomb.scoring.probabilities import replace_probabilities_with_scores
from forecomb.tables.schema import TableSchema


def build_explanation(history: Panel, rows: Panel, blend: Blend, schema: TableSchema) -> Any:
    """Return a row for each series of `rows` and each model that forecast it, by descending weight."""
    history = replace_probabilities_with_scores(history)
    forecast_counts = sum_segments(~np.isnan(rows.forecasts), rows.offsets)
    weights = average_weights_by_series(rows.offsets, blend.weights)
    series, model = np.nonzero(forecast_counts.T)
    order = np.lexsort((-weights[model, series], series))
    series, model = series[order], model[order]
    past_errors, past_counts = _compute_past_errors(history)
    correction = np.zeros(rows.n_rows) if blend.correction is None else blend.correction
    substitutes = find_closest_substitutes(
        compute_loss_correlations(history), among=forecast_counts.sum(axis=1) > 0
    )
    names = np.array([*rows.models, None], object)
    columns = {
        "model": names[model],
        "weight": weights[model, series],
        "past_error": past_errors[model, series],
        "n_forecasts": past_counts[model, series],
        "closest_substitute": names[substitutes[model]],
        "correction": average_weights_by_series(rows.offsets, correction)[series],
    }
    return schema.convert_to_input_type(schema.build_frame(series, columns))


def _compute_past_errors(history: Panel) -> tuple[Floats, Ints]:
    """Return each model's mean absolute error and its number of forecasts, both (n_models, n_series)."""
    error_sums, counts = [], []
    for forecasts in history.forecasts:
        is_present = ~np.isnan(forecasts)
        error_sums.append(
            sum_segments(np.where(is_present, np.abs(forecasts - history.y), 0), history.offsets)
        )
        counts.append(sum_segments(is_present, history.offsets))
    with np.errstate(invalid="ignore"):
        return np.divide(error_sums, counts), np.array(counts)
