"""Walk-forward evaluation of files of precomputed forecasts, relative to a benchmark."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.data.panel import Panel
from forecomb.engine.method import Method
from forecomb.errors import InputError
from forecomb.evaluation.evaluate import evaluate
from forecomb.evaluation.leaderboard import compute_series_scores
from forecomb.evaluation.resampling import build_bootstrap_samples
from forecomb.evaluation.task import (
    Task,
    choose_default_metric,
    choose_scored_levels,
    select_scored_rows,
    select_scored_version,
)
from forecomb.report.details import add_details
from forecomb.report.section import build_section, describe_walk_forward_scope
from forecomb.runs.config import Config, PoolConfig
from forecomb.runs.group_result import GroupResult, build_group_result
from forecomb.runs.manifest import DataProvenance
from forecomb.scoring.metrics import (
    METRICS,
    QUANTILE_METRICS,
    SAMPLE_METRICS,
    BiasMetric,
    RelativeMetric,
    build_probability_metrics,
    build_quantile_metrics,
    resolve_metric,
)
from forecomb.scoring.scales import extract_actuals
from forecomb.tables.fingerprint import compute_fingerprint
from forecomb.tables.forecasts import ForecastTable, read_forecasts
from forecomb.tables.time.encoding import TimeEncoding

_UNSCALED_METRICS = {"mase": "mae", "rmsse": "rmse", "wis": "wis", "crps": "crps"}
# The fraction of origins that is not scored for point forecasts. Quantiles are scored on all origins.
_DEFAULT_WARMUP = 0.25
# Up to this many series, the score is the mean of per-series ratios. With more series, some have errors so
# small that their ratios are noise, so the score is the ratio of the error sums.
_MAX_SERIES_FOR_RATIOS = 20


class LoadedPool(NamedTuple):
    name: str
    config: PoolConfig
    task: Task
    time_encoding: TimeEncoding


def read_pool(name: str, pool: PoolConfig, config: Config) -> LoadedPool:
    """Read the files of `pool`, and build the pool's evaluation task."""
    table = read_forecasts(pool.file, config.get_table_options(pool), actuals=pool.actuals)
    history = table.panel.take(np.flatnonzero(~np.isnan(table.panel.y)))
    metric_name = pool.metric or config.metric
    if history.holds_probabilities:
        other_metrics = build_probability_metrics(history, metric_name)
        metric_name = next(iter(other_metrics))
    else:
        other_metrics = {name: METRICS[name] for name in ("mae", "rmse")}
        metric_name = (metric_name or _UNSCALED_METRICS[choose_default_metric(history)]).lower()
    levels: tuple[float, ...] = ()
    if metric_name in QUANTILE_METRICS or history.holds_samples:
        levels = choose_scored_levels(tuple(config.quantiles) or history.levels, metric_name)
    metric_name, metric = resolve_metric(metric_name, None, levels)

    if isinstance(metric, BiasMetric):
        raise InputError(
            f"Pools are ranked by the ratio of errors to a benchmark's, so {name!r} cannot have "
            'metric = "bias". Every leaderboard has the column `bias`.'
        )

    default_warmup = 0 if levels else _DEFAULT_WARMUP
    warmup = default_warmup if config.warmup is None else config.warmup
    rows = select_scored_rows(history, warmup)
    if levels and not warmup:
        rows = history.take(np.flatnonzero(np.isfinite(history.forecasts).any(axis=0)))
    rows = select_scored_version(rows, pool.score_on)
    rivals = None if pool.rivals is None else _read_rivals(pool, config, table, rows)

    has_few_series = np.count_nonzero(rows.lengths) <= _MAX_SERIES_FOR_RATIOS
    aggregation = "ratios" if has_few_series and not levels else "rows"
    relative = RelativeMetric((metric,), pool.against or config.against or "median", aggregation)
    metrics = {
        metric_name: metric,
        **(SAMPLE_METRICS if history.holds_samples else {}),
        **other_metrics,
        **build_quantile_metrics(levels),
    }
    task = Task(history, rows, {"relative": relative, **metrics}, rivals=rivals)
    return LoadedPool(name, pool, task, table.time_encoding)


def run_pool(
    pool: LoadedPool, methods: dict[str, Method], *, jobs: int | None, progress: bool
) -> GroupResult:
    """Evaluate `methods` on `pool`."""
    task = pool.task
    relative, metric_name = task.metrics["relative"], list(task.metrics)[1]
    assert isinstance(relative, RelativeMetric)
    evaluation = evaluate(task, methods, against=relative.benchmark, jobs=jobs, progress=progress)
    scores = compute_series_scores(evaluation)
    scope = f"{describe_walk_forward_scope(scores)}; {metric_name.upper()} relative to {relative.benchmark}"
    section = build_section(pool.name, scope, scores, build_bootstrap_samples(evaluation), relative.benchmark)
    leaderboard = section.leaderboard.drop(columns="ratio").assign(ranked=pool.config.ranked)
    leaderboard.insert(0, "dataset", "pools")
    leaderboard.insert(1, "group", pool.name)
    section = add_details(replace(section, leaderboard=leaderboard), evaluation, pool.time_encoding)
    provenance = DataProvenance(
        failures={}, fingerprint=compute_fingerprint(extract_actuals(task.history), task.history.forecasts)
    )
    return build_group_result(pool.name, evaluation, pool.time_encoding, section, scores, provenance)


def _read_rivals(pool: PoolConfig, config: Config, table: ForecastTable, rows: Panel) -> Panel:
    """Read `pool.rivals` and align its forecasts with `rows`. Rows that it lacks are NaN."""
    options = replace(config.get_table_options(pool), models=None)
    options = replace(options, probabilities=rows.holds_probabilities)
    rival_table = read_forecasts(pool.rivals, options, future=True)
    table.time_encoding.check_comparable(rival_table.time_encoding)
    rivals = rival_table.panel
    has_cutoff = table.has_cutoff or rival_table.has_cutoff
    rival_indices = _build_row_keys(rivals, has_cutoff).get_indexer(_build_row_keys(rows, has_cutoff))
    is_missing = rival_indices < 0
    if is_missing.all():
        raise InputError(f"{pool.rivals} has no (series, period, cutoff) key in common with {pool.file}.")
    if duplicate_names := set(rivals.models) & set(rows.models):
        raise InputError(
            f"{min(duplicate_names)!r} is both a model in {pool.file} and a rival in {pool.rivals}."
        )
    if rivals.component_labels != rows.component_labels and rows.holds_probabilities:
        raise InputError(f"{pool.rivals} has other categories than {pool.file}. List all in `categories`.")
    quantiles, components = (
        None if values is None else np.where(is_missing, np.nan, values[..., rival_indices])
        for values in (rivals.quantiles, rivals.components)
    )
    return replace(
        rows,
        forecast_type=rivals.forecast_type,
        models=rivals.models,
        forecasts=np.where(is_missing, np.nan, rivals.forecasts[:, rival_indices]),
        levels=rivals.levels,
        quantiles=quantiles,
        components=components,
    )


def _build_row_keys(panel: Panel, has_cutoff: bool) -> pd.MultiIndex:
    keys = [panel.ids[panel.owner], panel.ds]
    return pd.MultiIndex.from_arrays([*keys, panel.cutoff] if has_cutoff else keys)
