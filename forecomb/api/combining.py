"""`combine`: from a history and new forecasts to one forecast."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from forecomb.api.combiner import Combiner
from forecomb.api.options import collect_options
from forecomb.api.summary import format_summary
from forecomb.distributions.levels import Numbers, parse_requested_levels
from forecomb.distributions.resampling import Sampling
from forecomb.methods.registry import Spec

logger = logging.getLogger("forecomb")


def combine(
    history: Any,
    forecasts: Any = None,
    method: Spec = "auto",
    *,
    level: Numbers = None,
    quantiles: Numbers = None,
    n_samples: int | None = None,
    seed: int = 0,
    actuals: Any = None,
    series: Any = None,
    season_length: Any = None,
    cumulative: bool | None = None,
    hierarchy: Any = None,
    return_weights: bool = False,
    output_format: str | None = None,
    model_id: str | None = None,
    round_id: str | None = None,
    correct: bool | None = None,
    pooling: float | None = None,
    temperature: float | None = None,
    tilt: float | None = None,
    half_life: float | None = None,
    window: int | None = None,
    loss: Any = None,
    metric: Any = None,
    benchmark: str | None = None,
    law: Any = None,
    draws: int | None = None,
    per_step: bool | None = None,
    tune: Mapping[str, Sequence[Any]] | None = None,
    weight_bounds: Mapping[str, Any] | None = None,
    id_col: str | Sequence[str] | None = None,
    time_col: str | None = None,
    cutoff_col: str | None = None,
    horizon_col: str | None = None,
    delay: int | None = None,
    issue_date_col: str | None = None,
    target_col: str | None = None,
    models: Sequence[str] | None = None,
    model_col: str | None = None,
    value_col: str | None = None,
    quantile_col: str | None = None,
    category_col: str | None = None,
    categories: Sequence[Any] | None = None,
    probabilities: bool | None = None,
    sample_col: str | None = None,
    interval_width: float | None = None,
    target: str | None = None,
    group_col: str | None = None,
    importance_col: str | None = None,
    context_cols: Sequence[str] | None = None,
    losses: bool | None = None,
    freq: str | None = None,
    shared_calendar: bool | None = None,
    fill: float | str | None = None,
    missing_codes: float | Sequence[float] | str | None = None,
    dayfirst: bool | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    **options: Any,
) -> Any:
    """Combine forecasts with weights learned from a history.

    Parameters
    ----------
    history : table
        Past forecasts with their actuals: a pandas or polars frame, the path of a file, or a dict or a
        directory with a table for each model.
    forecasts : table
        New forecasts by the same models; by default the history's last rows that have no actual yet.
    method : str, dict or object
        As in `Combiner`, which also explains the keywords from `correct` on.
    level : float or list of float
        Prediction intervals in percent, which add columns such as `combined-lo-80` and `combined-hi-80`.
    quantiles : float or list of float
        Probabilities, which add columns such as `combined-q-10` for 0.1. Without these or `level`, the result
        has the levels that the models give.
    n_samples, seed : int
        For a table of samples, the number of paths to draw from the weighted mixture, by default the largest
        that a model gives; and their random seed. With `level` or `quantiles`, the result has those instead.
    actuals : table
        The actuals, if the history has none: a row per series, period and any `as_of` date.
    series : table
        The raw series, for scales and features.
    season_length : int or list of int
        The seasonal periods of `series`.
    cumulative : bool
        Whether the result at step h is the sum of steps 1 to h, with quantiles from the errors of past sums.
    hierarchy : table
        The columns `parent` and `leaf`, which hold series ids. Each parent's forecast then equals the sum of
        its leaves' forecasts.
    return_weights : bool
        Whether to return each series' weights too.
    output_format : str
        "hubverse" combines every target and output type of the hub whose directory is `history`. The result
        is a submission that is valid under its tasks.json, with the file's name in `attrs["file_name"]`.
    model_id, round_id : str
        That submission's model, by default "forecomb-ensemble", and its round, by default the latest.

    Returns
    -------
    table, or a pair of tables
        The keys of `forecasts` and `combined`; with `return_weights`, also `unique_id, model, weight`.

    Examples
    --------
    >>> import pandas as pd, forecomb
    >>> sheet = pd.DataFrame({"y": [10, 12, None], "ann": [10, 13, 14], "bob": [14, 9, 18]})
    >>> forecomb.combine(sheet, method="mean")["combined"].tolist()
    [16.0]
    """
    options, requested = collect_options(locals()), parse_requested_levels(level, quantiles)
    sampling = Sampling(n_samples, seed)
    if output_format or model_id or round_id:
        from forecomb.api.hubs.submission import build_submission

        options |= {"forecasts": forecasts, "level": level, "quantiles": quantiles, "actuals": actuals}
        options |= {"series": series, "season_length": season_length, "n_samples": n_samples, "seed": seed}
        options |= {"model_id": model_id, "round_id": round_id}
        submission = build_submission(history, output_format, method, options)
        return (submission.to_frame(), submission.weights) if return_weights else submission.to_frame()
    combiner = Combiner(method, **options).fit(
        history, actuals=actuals, series=series, season_length=season_length
    )
    prediction = combiner.prepare_prediction(forecasts).request_levels(requested).request_samples(sampling)
    combined = prediction.build_frame()
    if logger.isEnabledFor(logging.INFO):
        mean_weights = prediction.blend.weights.mean(axis=1)
        logger.info(format_summary(method, prediction.pipeline, prediction.schema, mean_weights))
    return (combined, prediction.build_weight_table()) if return_weights else combined
