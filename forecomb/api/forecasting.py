"""`forecast`: from raw series to a combined forecast."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from forecomb.aggregation.options import Aggregation
from forecomb.aggregation.validation import check_hierarchy, check_hierarchy_ids, check_sum_lengths
from forecomb.api.explanation import build_explanation
from forecomb.api.options import collect_options, make_table_method, split_options
from forecomb.api.prediction import TOO_FEW_ACTUALS, build_result_columns
from forecomb.api.summary import format_summary
from forecomb.arrays import Ints, mask_run_starts
from forecomb.backtest.pool import resolve_pool
from forecomb.checks import check_choice, check_count
from forecomb.context.covariates import check_context_covariates
from forecomb.data.panel import Panel
from forecomb.distributions.levels import Numbers, parse_requested_levels
from forecomb.errors import InputError
from forecomb.evaluation.results import average_weights_by_series
from forecomb.methods.registry import Spec
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.runs.backtesting import Backtester
from forecomb.runs.config import find_config, load_config
from forecomb.runs.groups import read_series_with_covariates
from forecomb.tables.options import get_option_fields

logger = logging.getLogger("forecomb")

PRESETS = {"fast": "m4-fast", "accurate": "m4"}
_MAX_HORIZON = 100_000


def forecast(
    series: Any,
    h: int,
    *,
    future: Any = None,
    covariates: bool | Sequence[str] | None = None,
    context_cols: Sequence[str] | None = None,
    season_length: int | Sequence[int] | None = None,
    level: Numbers = None,
    quantiles: Numbers = None,
    cumulative: bool | None = None,
    hierarchy: Any = None,
    preset: str = "fast",
    models: Sequence[Any] | None = None,
    method: Spec | None = None,
    origins: int | None = None,
    seed: int = 0,
    data_dir: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    return_weights: bool | Literal["explain"] = False,
    id_col: str | Sequence[str] | None = None,
    time_col: str | None = None,
    target_col: str | None = None,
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
    """Forecast raw series: backtest a pool of models, and combine them by their out-of-sample errors.

    Parameters
    ----------
    series : DataFrame or path
        A row per series and period (`unique_id, ds, y`), or a sheet with a column or a row per series.
    h : int
        How many periods to forecast.
    future : DataFrame, path or list of str, optional
        The covariates known in advance, such as prices, for the periods to forecast. A list names such
        columns in `series` itself, whose last rows then have no `y`. The other columns of `series` become
        covariates that are known only in the past, or fixed for a series.
    covariates : list of str or bool, optional
        Which of those other columns to use. By default all with `future`, and none without it.
    context_cols : list of str, optional
        The covariates, known in advance or static, on which the combination and its intervals may depend.
    season_length : int or list of int, optional
        The seasonal periods, such as `[24, 168]`. By default they follow from the dates.
    level : float or list of float, optional
        Prediction intervals, in percent. 80 adds `combined-lo-80` and `combined-hi-80`.
    quantiles : float or list of float, optional
        Probabilities. 0.1 adds `combined-q-10`.
    cumulative : bool, optional
        Whether the result at step h is the sum of steps 1 to h, with quantiles from the errors of past sums.
    hierarchy : DataFrame or path, optional
        The columns `parent` and `leaf`, which hold series ids. Each parent's forecast then equals the sum of
        its leaves' forecasts.
    preset : {"fast", "accurate"}
        The pool and the method. "accurate" adds neural networks and more, and takes much longer.
    models : list, optional
        A pool in place of the preset's: names, tables of options or your own models.
    method : str, dict or Method, optional
        How to combine, in place of the preset's method.
    origins : int, optional
        How many past origins to backtest at. By default 4, half a horizon apart.
    seed : int
        Seeds the models that draw random numbers.
    data_dir : path, optional
        A directory whose loss store keeps the backtests, so that a second call fits nothing.
    jobs : int, optional
        How many processes fit models. By default one for each core.
    scheduler : str, optional
        The address of a Dask scheduler to fit them on.
    progress : bool
        Whether to show a progress bar.
    return_weights : bool or "explain"
        Whether to return each series' weights too. "explain" adds the columns of `Combiner.explain`.
    id_col, time_col, target_col : str, optional
        The columns of ids, periods and values, if they cannot be inferred. `id_col` may be a list.
    freq : str, optional
        The length of a period, as a pandas frequency, if it cannot be inferred.
    shared_calendar : bool, optional
        Whether an integer period is the same time in every series. If not, series are aligned by their ends.
    fill : float or "bridge", optional
        The value of periods that have none, such as 0. "bridge" imputes them from earlier values.
    missing_codes : float, list of float or "none", optional
        The numbers that stand for a missing value. By default, codes such as -999 are detected.
    dayfirst, date_format, decimal, sheet, encoding : optional
        The format of a file's dates, numbers and text, and which sheet to read, as for `combine`.
    **options
        Further options of the method, such as `loss` or `correct`.

    Returns
    -------
    DataFrame
        `unique_id, ds, combined` and any bounds, in a frame of the same type as `series`. With
        `return_weights`, a pair of that and `unique_id, model, weight`.

    Examples
    --------
    >>> import pandas as pd, forecomb
    >>> sales = pd.DataFrame({"ds": range(12), "y": [1.0, 5.0] * 6})
    >>> result = forecomb.forecast(sales, h=2, season_length=2, models=["Naive", "SeasonalNaive"])
    >>> result["combined"].round().tolist()
    [1.0, 5.0]
    """
    options = collect_options({**locals(), "models": None})
    check_count("The horizon", h or 0, _MAX_HORIZON)
    check_choice("preset", preset, tuple(PRESETS))
    requested, config = parse_requested_levels(level, quantiles), load_config(find_config(PRESETS[preset]))
    aggregation = replace(Aggregation.from_options(options), first_step=None)
    series_options, method_options = split_options(options)
    context_cols = series_options.context_cols or ()
    series_options = replace(series_options, context_cols=None)
    for name in get_option_fields("forecasts"):
        if getattr(series_options, name):
            raise InputError(f"{name} describes a table of forecasts. It is for combine, not for raw series.")
    if method is None:
        method, preset_options = config.get_featured_method()
        method_options = {**preset_options, **method_options}
    combination_method = make_table_method(method, method_options, series_options)
    table, raw_series = read_series_with_covariates(
        series, series_options, h, season_length=season_length, future=future, covariates=covariates
    )
    check_context_covariates(raw_series, context_cols)
    table.warn_about_ended_series()
    if aggregation.hierarchy is not None:
        check_hierarchy_ids(aggregation.hierarchy, raw_series.ids)
    schema, period_count = (
        table.get_schema_with_covariates(raw_series.covariates),
        table.count_forecast_periods(h),
    )

    backtester = Backtester(
        config.resolve_models() if models is None else resolve_pool(models),
        config.origins if origins is None else origins,
        nonnegative=True,
        seed=seed,
        progress=progress,
        store=data_dir and Path(data_dir) / "store",
        jobs=jobs,
        scheduler=scheduler,
    )
    split = backtester.backtest(
        raw_series,
        period_count,
        table.get_future_periods(period_count),
        # The quantiles of single steps do not determine those of sums.
        () if aggregation.cumulative else requested.levels,
        context_cols=context_cols,
    )
    for name, failure in split.failures.items():
        logger.info(
            f"{name} failed {failure.missing:,} time(s), first on {failure.series!r}: {failure.reason}"
        )
    rows = split.future
    if aggregation.hierarchy is not None:
        check_hierarchy(aggregation.hierarchy, split.history, rows, schema)
    if aggregation.cumulative:
        rows = _select_output_rows(rows, table.find_output_periods(h))
        if requested.levels or combination_method.target_level:
            check_sum_lengths(
                rows, split.history, None, "Use a longer series, more `origins` or a smaller `h`."
            )
    pipeline = fit_pipeline(combination_method, split.history)
    blend = predict_rows(pipeline, rows, requested.levels, aggregation=aggregation)
    if np.isnan(blend.values).any():
        location = schema.format_row(rows, int(np.isnan(blend.values).argmax()))
        reasons = "; ".join(f"{name}: {failure.reason}" for name, failure in split.failures.items())
        raise InputError(
            f'Every model failed for {location}. Add one that cannot, such as "Naive". {reasons}'
        )
    if blend.quantiles is not None and np.isnan(blend.quantiles).any():
        raise InputError(TOO_FEW_ACTUALS)

    logger.info(format_summary(method, pipeline, schema, blend.weights.mean(axis=1)))
    combined = table.build_future_frame(
        h, build_result_columns(blend, requested), is_output_only=aggregation.cumulative
    )
    if not return_weights:
        return combined
    if return_weights == "explain":
        return combined, build_explanation(split.history, rows, blend, schema)
    weights = average_weights_by_series(rows.offsets, blend.weights)
    return combined, schema.build_weight_frame(np.arange(len(table.series)), rows.models, weights)


def _select_output_rows(future: Panel, period_indices: Ints) -> Panel:
    """Return the rows at `period_indices` (n_series, h), so that a sum has exactly the result's periods."""
    offsets = np.arange(future.n_series + 1) * period_indices.shape[1]
    rows = future.with_rows((future.offsets[:-1, None] + period_indices).ravel(), offsets)
    # The hour that repeats when daylight saving time ends needs a period of its own.
    repeat_counts = np.arange(rows.n_rows)
    repeat_counts -= np.maximum.accumulate(repeat_counts * mask_run_starts(rows.owner, rows.ds))
    return replace(rows, ds=rows.ds + repeat_counts)
