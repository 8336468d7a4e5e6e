"""`combine` from files to files."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from forecomb.api.combiner import Combiner
from forecomb.api.options import make_table_method, split_options
from forecomb.api.prediction import Prediction
from forecomb.api.summary import format_summary
from forecomb.distributions.levels import RequestedLevels, parse_requested_levels
from forecomb.distributions.resampling import Sampling
from forecomb.methods.registry import Spec
from forecomb.tables.files.parquet import is_parquet
from forecomb.tables.files.writing import check_outputs, open_table_writer, write_table

logger = logging.getLogger("forecomb")


def combine_files(
    history: Path,
    forecasts: Path | None,
    output: Path | None,
    weights: Path | None,
    method: str,
    options: dict[str, Any],
) -> None:
    """Write the combined forecasts to `output` or stdout, and their explanation to `weights` if given."""
    options = dict(options)
    requested = parse_requested_levels(options.pop("level", None), options.pop("quantiles", None))
    sampling = Sampling(options.pop("n_samples", None), options.pop("seed", 0))
    actuals, series, season_length = (
        options.pop(name, None) for name in ("actuals", "series", "season_length")
    )
    check_outputs([output, weights], [history, forecasts, actuals, series, options.get("hierarchy")])
    combiner = Combiner(method, **options)
    accepts_weights_only = forecasts is None and (
        options.get("losses") or (weights is not None and output is None)
    )
    needs_whole_table = series or season_length or options.get("cumulative") or options.get("hierarchy")
    if history.exists() and is_parquet(history) and not (accepts_weights_only or needs_whole_table):
        from forecomb.api.streaming import stream_predictions

        table_options, method_options = split_options(options)
        table_method = make_table_method(method, method_options, table_options)
        if predictions := stream_predictions(history, forecasts, table_options, table_method, actuals):
            logger.info(f"Streaming {history}.")
            write_predictions(predictions, method, requested, sampling, output, weights)
            return
    combiner.fit(history, actuals=actuals, series=series, season_length=season_length)
    if accepts_weights_only and not combiner.has_open_rows:
        logger.info(combiner.summary())
        write_table(combiner.weights_ if options.get("per_step") else combiner.explain(), weights or output)
    else:
        write_predictions(
            [combiner.prepare_prediction(forecasts)], method, requested, sampling, output, weights
        )


def write_predictions(
    predictions: Iterable[Prediction],
    method: Spec,
    requested: RequestedLevels,
    sampling: Sampling,
    output: Path | None,
    weights: Path | None,
) -> None:
    """Append each prediction to `output` or stdout and to `weights`, and log a summary of all."""
    weight_sums, row_count, summary = np.zeros(1), 0, ""
    with ExitStack() as stack:
        write_weights = None if weights is None else stack.enter_context(open_table_writer(weights))
        write_forecasts = stack.enter_context(open_table_writer(output))
        for prediction in predictions:
            prediction = prediction.request_levels(requested).request_samples(sampling)
            write_forecasts(prediction.build_frame())
            if write_weights is not None:
                write_weights(prediction.explain())
            weight_sums = weight_sums + prediction.blend.weights.sum(axis=1)
            row_count += prediction.rows.n_rows
            summary = format_summary(method, prediction.pipeline, prediction.schema, weight_sums / row_count)
            del prediction
    logger.info(summary)
