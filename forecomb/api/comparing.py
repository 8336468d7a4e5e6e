"""`compare`: evaluate methods walk-forward on a history, and rank them beside its models."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from forecomb.aggregation.options import Aggregation
from forecomb.api.options import TABLE_OPTION_NAMES, collect_options, make_table_method, split_options
from forecomb.api.rows import attach_raw_series, raise_if_probabilities_have_levels, select_observed_rows
from forecomb.checks import check_choice, check_count, check_flag, check_number
from forecomb.data.panel import Panel
from forecomb.distributions.levels import parse_requested_levels
from forecomb.engine.method import Method
from forecomb.errors import InputError, make_unknown_name_error, warn_about_input
from forecomb.evaluation.breakdown import build_group_leaderboards, encode_groups
from forecomb.evaluation.evaluate import Evaluation, evaluate
from forecomb.evaluation.leaderboard import add_value_added, compute_series_scores, drop_baselines
from forecomb.evaluation.resampling import build_bootstrap_samples
from forecomb.evaluation.task import (
    Task,
    aggregate_task,
    choose_default_metric,
    choose_scored_levels,
    select_scored_rows,
    select_scored_version,
)
from forecomb.methods.probability_pool import accepts_probabilities
from forecomb.methods.registry import METHODS, Spec, get_method_name, get_option_names
from forecomb.report.conclusion import format_conclusion
from forecomb.report.section import Section, build_section, describe_walk_forward_scope
from forecomb.report.text import replace_control_characters
from forecomb.scoring.losses import LossSpec
from forecomb.scoring.metrics import (
    METRICS,
    SAMPLE_METRICS,
    BiasMetric,
    CustomMetric,
    Metric,
    MetricSpec,
    build_probability_metrics,
    build_quantile_metrics,
    resolve_metric,
)
from forecomb.tables.files.writing import check_outputs
from forecomb.tables.forecasts import ForecastTable, read_forecasts
from forecomb.tables.options import TableOptions
from forecomb.tables.time.encoding import TimeEncoding

logger = logging.getLogger("forecomb")

DEFAULT_METHODS = ("auto", "race", "mean", "median", "best", "inverse_loss", "nnls")
_STANDARD_METRICS = ("mase", "smape", "mae", "rmse")


def compare(
    history: Any,
    methods: Iterable[Spec] | Mapping[str, Spec] | None = None,
    *,
    metric: MetricSpec | None = None,
    loss: LossSpec | None = None,
    against: str | None = None,
    by: str | Sequence[str] | None = None,
    by_step: bool = False,
    level: float | Sequence[float] | None = None,
    quantiles: float | Sequence[float] | None = None,
    cumulative: bool | None = None,
    hierarchy: Any = None,
    warmup: float = 0.25,
    max_fits: int | None = None,
    actuals: Any = None,
    score_on: str = "latest",
    series: Any = None,
    season_length: Any = None,
    report: str | os.PathLike[str] | None = None,
    figures: str | os.PathLike[str] | None = None,
    figure_format: str = "png",
    progress: bool = True,
    id_col: str | Sequence[str] | None = None,
    time_col: str | None = None,
    cutoff_col: str | None = None,
    target_col: str | None = None,
    models: Sequence[str] | None = None,
    model_col: str | None = None,
    value_col: str | None = None,
    group_col: str | None = None,
    importance_col: str | None = None,
    context_cols: Sequence[str] | None = None,
    horizon_col: str | None = None,
    quantile_col: str | None = None,
    category_col: str | None = None,
    categories: Sequence[Any] | None = None,
    probabilities: bool | None = None,
    sample_col: str | None = None,
    target: str | None = None,
    delay: int | None = None,
    issue_date_col: str | None = None,
    interval_width: float | None = None,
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
    """Replay a history with several methods, and rank them beside its models.

    Parameters
    ----------
    history : table
        Past forecasts with their actuals: a pandas or polars frame, or the path of a file.
    methods : list or dict
        Names, objects or tables such as `{"method": "nnls", "pooling": 1}`, or a dict from labels to them.
        The first is the one that a report concludes on. "all" is every method that accepts the table.
    metric : str or function
        The ranking metric: "mase", "rmsse", "smape", "mae", "rmse", "mse", "wape", "mape", "bias", a function
        of `(y, forecast)`, or for quantiles "wis", "sql" or "pinball". By default it follows `loss`; without
        that it is "mase", but "rmsse" for intermittent demand and "wis" for a table of quantiles.
        Probabilities take "brier", "log" or "rps", and samples also "crps", their default, or "energy". The
        methods learn by it too, unless it is "bias" or a function.
    loss : str or function
        The loss to learn from: "absolute", "squared", "smape" or a function of `(y, forecasts)`.
    against : str
        A method or model to measure the others against. It adds `ratio`, `gap`, `value_added` and the
        significance tests.
    by : str or list of str
        Columns of `history`, or "step". The result has a leaderboard for each combination of their values.
    by_step : bool
        Whether to give a leaderboard for each step of the horizon, under a column `step`.
    level, quantiles : float or list of float
        Intervals in percent, and probabilities, to score. By default those that the table has.
    cumulative : bool
        Whether to score the sums of steps 1 to h, of both the methods and the models.
    hierarchy : table
        As in `Combiner`. The methods' forecasts are reconciled, and the models' are not.
    warmup : float
        The fraction of the origins, from the first on, that is used for training only.
    max_fits : int
        The maximum number of origins at which a method is refitted.
    actuals : table
        The actuals, if they are in a table of their own. With `as_of`, they may have several versions.
    score_on : str
        The version of each actual that forecasts are scored against: "latest" or "first_release".
    series : table
        The raw series, for scales and features.
    season_length : int or list of int
        The seasonal periods of `series`.
    report : str or path
        An HTML file to write, with intervals, significance tests and figures.
    figures : str or path
        A directory to save the report's figures in.
    figure_format : str
        "png", "svg" or "pdf".
    progress : bool
        Whether a comparison that takes long shows its progress on stderr.
    id_col, time_col, cutoff_col, target_col, models, model_col, value_col, group_col, importance_col
        The table's columns, as in `Combiner`.
    horizon_col, quantile_col, sample_col, target, delay, issue_date_col, interval_width
        The timing and levels of its rows, as in `Combiner`.
    category_col, categories, probabilities
        The outcomes whose probabilities are forecast, as in `Combiner`.
    context_cols : list of str
        As in `Combiner`. Every method is adjusted to the context, and the models are not.
    freq, shared_calendar, fill, missing_codes, dayfirst, date_format, decimal, sheet, encoding
        The format of the table, as in `Combiner`.
    **options
        Options such as `pooling`, each of which goes to every method that takes it.

    Returns
    -------
    table
        A row per method and model, the best first: `method, kind, rank`, the metrics, `bias`, `coverage`
        (the fraction of rows forecast), `n_missing`, `n_unscaled`, `turnover` and `effective_models`.

    Examples
    --------
    >>> import pandas as pd, forecomb
    >>> sheet = pd.DataFrame({"y": [10, 12, 11, 15], "ann": [11, 13, 12, 16], "bob": [8, 10, 9, 13]})
    >>> forecomb.compare(sheet, ["mean"])[["method", "mae"]].to_numpy().tolist()
    [['mean', 0.5], ['ann', 1.0], ['bob', 2.0]]
    """
    table_options, shared_options = split_options(collect_options(locals()))
    aggregation = Aggregation.from_options({"cumulative": cumulative, "hierarchy": hierarchy})
    check_number("warmup", warmup, 0, 0.99)
    check_count("max_fits", max_fits)
    check_flag("by_step", by_step)
    label_cols = (
        [] if by is None else list(dict.fromkeys(map(str, by if isinstance(by, list | tuple) else [by])))
    )
    if isinstance(resolve_metric(metric, loss)[1], BiasMetric | CustomMetric):
        # These measure the methods as they are. Learning by bias would hide the bias that was asked for.
        del shared_options["metric"]
    requested_levels = parse_requested_levels(level, quantiles).levels
    input_paths = [
        table for table in (history, actuals, series, hierarchy) if isinstance(table, str | os.PathLike)
    ]
    check_outputs([report], input_paths, suffixes=(".html", ".htm"))
    check_choice("figure_format", figure_format, ("png", "svg", "pdf"))
    if figures is not None and Path(figures).expanduser().is_file():
        raise InputError(f"figures must name a directory, and {figures} is a file.")
    if table_options.losses:
        raise InputError("compare needs forecasts and actuals: losses alone cannot score a combination.")
    methods_by_label = _make_methods(methods, shared_options, table_options)

    table = read_forecasts(history, table_options, actuals=actuals, label_cols=label_cols)
    if (
        methods is None or (isinstance(methods, str) and methods == "all")
    ) and table.panel.holds_probabilities:
        methods_by_label = {
            label: method for label, method in methods_by_label.items() if accepts_probabilities(method)
        }
    schema = table.schema
    logger.info(schema.description)
    panel = attach_raw_series(select_observed_rows(table.panel, schema), schema, series, season_length)
    # The models have no quantiles of sums, so by default sums are scored as points.
    metrics = _choose_metrics(panel.points() if cumulative else panel, metric, loss, requested_levels)
    task = Task(
        panel, select_scored_version(select_scored_rows(panel, warmup), score_on), metrics, max_fits=max_fits
    )
    task = aggregate_task(task, aggregation, schema)
    labels = _select_labels(table, task.rows, by_step=by_step)
    needs_figures = report is not None or figures is not None
    needs_conclusion = needs_figures or against is not None or logger.isEnabledFor(logging.INFO)
    evaluation = evaluate(
        task, methods_by_label, against=against, baselines=needs_conclusion, progress=progress
    )

    title = Path(history).name if isinstance(history, str | os.PathLike) else "your history"
    scores = compute_series_scores(evaluation)
    samples = build_bootstrap_samples(evaluation) if needs_figures or against else None
    section = build_section(title, describe_walk_forward_scope(scores), scores, samples, against)
    if scores.point_methods and not logger.isEnabledFor(logging.INFO):
        warn_about_input(
            f"No quantile form, so quantiles come from past errors: {', '.join(scores.point_methods)}."
        )
    if needs_conclusion:
        logger.info(
            "\n".join(map(replace_control_characters, [*section.notes, format_conclusion([section])]))
        )
    if labels is not None:
        leaderboard = build_group_leaderboards(evaluation, labels, against)
    else:
        leaderboard = section.leaderboard if against else scores.build_leaderboard()
    leaderboard = drop_baselines(add_value_added(leaderboard) if against else leaderboard)
    if needs_figures:
        section = replace(section, group_leaderboards=leaderboard if label_cols else None)
        _write_report(section, evaluation, schema.time_encoding, report, figures, figure_format)
    return schema.convert_to_input_type(leaderboard)


def _select_labels(table: ForecastTable, rows: Panel, *, by_step: bool) -> pd.DataFrame | None:
    """Return the labels that group the scored `rows` of `table`, or None for a single leaderboard."""
    if table.row_labels is None:
        return pd.DataFrame({"step": rows.step}) if by_step else None
    table_keys, row_keys = (
        pd.MultiIndex.from_arrays([panel.owner, panel.ds, panel.cutoff]) for panel in (table.panel, rows)
    )
    labels = table.row_labels[table_keys.isin(row_keys)].reset_index(drop=True)
    # Too many groups are refused before the methods are evaluated.
    encode_groups(labels)
    return labels.assign(step=rows.step) if by_step else labels


def _choose_metrics(
    history: Panel, metric: MetricSpec | None, loss: LossSpec | None, requested_levels: tuple[float, ...]
) -> dict[str, Metric]:
    """Return the ranking metric, then the standard metrics, then those of any quantiles."""
    if history.holds_probabilities:
        raise_if_probabilities_have_levels(history, requested_levels)
        return build_probability_metrics(history, metric or loss)
    if metric is None and loss is None:
        metric = choose_default_metric(history)
    levels = choose_scored_levels(requested_levels or history.levels, metric)
    standard_metrics = {name: METRICS[name] for name in _STANDARD_METRICS}
    if history.holds_samples:
        standard_metrics = SAMPLE_METRICS | standard_metrics
    return dict([resolve_metric(metric, loss, levels)]) | standard_metrics | build_quantile_metrics(levels)


def _write_report(
    section: Section,
    evaluation: Evaluation,
    encoding: TimeEncoding,
    report: Any,
    figures: Any,
    figure_format: str,
) -> None:
    from forecomb.report.details import add_details
    from forecomb.report.page import Page

    subtitle = "every method evaluated with only the actuals available at each origin"
    page = Page(
        "Comparison", format_conclusion([section]), [add_details(section, evaluation, encoding)], subtitle
    )
    if report is not None:
        page.write(Path(report).expanduser())
    if figures is not None:
        page.save_figures(Path(figures).expanduser(), figure_format)


def _make_methods(
    methods: Any, shared_options: dict[str, Any], table_options: TableOptions
) -> dict[str, Method]:
    """Build `methods` by label, passing each of `shared_options` to every method that accepts it."""
    if isinstance(methods, str):
        methods = list(METHODS) if methods == "all" else [methods]
    methods = DEFAULT_METHODS if methods is None else methods
    if isinstance(methods, Iterable) and not isinstance(methods, Mapping):
        specs = list(methods)
        methods = {get_method_name(spec): spec for spec in specs}
        if len(methods) < len(specs):
            raise InputError("Two methods have the same name. Pass a dict from labels to methods.")
    if not isinstance(methods, Mapping) or not methods:
        raise InputError("methods must list at least one method.")
    methods_by_label, valid_names = {}, {*TABLE_OPTION_NAMES, "metric", "loss"}
    for label, entry in methods.items():
        spec = {"method": label, **entry} if isinstance(entry, Mapping) else {"method": entry}
        accepted_names = get_option_names(spec)
        valid_names.update(accepted_names)
        options = {name: value for name, value in shared_options.items() if name in accepted_names}
        methods_by_label[str(label)] = make_table_method(options | spec, {}, table_options)
    if invalid_names := shared_options.keys() - valid_names:
        raise make_unknown_name_error("option", min(invalid_names), sorted(valid_names))
    return methods_by_label
