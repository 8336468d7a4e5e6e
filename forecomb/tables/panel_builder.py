"""Build a `Panel` from a parsed table, and complete the plan with what only the parsed values show."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Ints
from forecomb.data.forecast_types import (
    BINARY_FORECASTS,
    LossMatrix,
    PointForecasts,
    QuantileForecasts,
    SampleForecasts,
    infer_forecast_type,
)
from forecomb.data.panel import Panel
from forecomb.tables.inference import timing
from forecomb.tables.inference.alignment import infer_shared_calendar
from forecomb.tables.inference.probabilities import convert_to_binary
from forecomb.tables.keys import RowKeys
from forecomb.tables.options import format_option
from forecomb.tables.parsing.steps import compute_implicit_cutoffs, compute_origins, compute_steps
from forecomb.tables.parsing.values import ParsedTable
from forecomb.tables.plan import ReadPlan
from forecomb.tables.time.spacing import parse_frequency


def build_panel(
    parsed: ParsedTable, plan: ReadPlan, *, future: bool, is_history: bool, allows_hindcasts: bool = False
) -> tuple[Panel, ReadPlan]:
    """Return the panel, and `plan` with the frequency, the delay, the date format and the forecast type.

    `is_history` is false for a table that follows a history, whose decisions `plan` already holds.
    """
    keys, options = parsed.keys, plan.options
    if is_history:
        options = replace(options, shared_calendar=infer_shared_calendar(options, keys, parsed.y))
    if keys.cutoff is None:
        if is_history and options.freq is not None:
            # The frequency is unused without cutoffs, but an invalid one is still an error.
            parse_frequency(options.freq, keys.clock)
        issue_date = None
        cutoff, step = compute_implicit_cutoffs(keys, parsed.y, future=future)
        # freq="1" keeps a later table's integers from being decoded as dates such as 202401.
        options = replace(options, freq=options.freq or ("1" if keys.clock.kind == "integer" else None))
    else:
        origins, cutoff, step, freq, delay = _resolve_cutoffs(
            keys, plan, is_history=is_history, allows_hindcasts=allows_hindcasts
        )
        issue_date = origins if delay else None
        options = replace(options, freq=freq, delay=delay)
    panel = Panel(
        ids=keys.ids,
        models=tuple(plan.model_columns.models),
        offsets=keys.offsets,
        ds=keys.ds,
        cutoff=cutoff,
        step=step,
        y=parsed.y,
        forecasts=parsed.values[0],
        dated=keys.clock.is_absolute or bool(options.shared_calendar),
        levels=parsed.levels,
        quantiles=parsed.values[1:] if parsed.levels else None,
        groups=parsed.groups,
        importance=parsed.importance,
        issue_date=issue_date,
        components=parsed.components,
    )
    hints = replace(plan.period_hints, label_cycle=keys.label_cycle)
    plan = replace(plan, options=replace(options, **keys.date_options), period_hints=hints)
    if options.categories is not None:
        return replace(panel, forecast_type=plan.forecast_type, components=parsed.values[1:]), plan
    if is_history or plan.forecast_type != BINARY_FORECASTS:
        return assign_forecast_type(panel, plan, future=future)
    return convert_to_binary(panel, keys), plan


def assign_forecast_type(panel: Panel, plan: ReadPlan, *, future: bool = False) -> tuple[Panel, ReadPlan]:
    """Set the forecast type of both `panel` and `plan`.

    A type that `plan` inferred from a history's quantiles is kept, provided that `panel` can have it.
    """
    forecast_type = plan.forecast_type
    if plan.options.sample_col is not None and panel.components is not None:
        forecast_type = SampleForecasts(tuple(range(len(panel.components))))
    elif plan.options.losses and not future:
        forecast_type = LossMatrix()
    elif not plan.levels or isinstance(forecast_type, LossMatrix | SampleForecasts):
        forecast_type = infer_forecast_type(panel.forecasts, panel.levels, panel.quantiles)
    elif isinstance(forecast_type, QuantileForecasts) and (0.5 not in panel.levels or len(panel.levels) == 1):
        forecast_type = PointForecasts()
    return replace(panel, forecast_type=forecast_type), replace(
        plan, forecast_type=forecast_type, levels=panel.levels
    )


def _resolve_cutoffs(
    keys: RowKeys, plan: ReadPlan, *, is_history: bool, allows_hindcasts: bool
) -> tuple[Ints, Ints, Ints, str, int | None]:
    """Return the cutoffs before and after the delay, the steps, `freq` and `delay`.

    With `allows_hindcasts` or an explicit `delay`, a cutoff may be at or after its period.
    """
    options = plan.options
    frequency = timing.infer_forecast_frequency(keys, plan)
    origins = compute_origins(keys, options, frequency)
    frequency = timing.infer_holidays(frequency, keys, origins)
    delay = options.delay
    if delay is None:
        is_mid_period = is_history and timing.is_issued_mid_period(keys, options, frequency)
        delay = 1 if is_mid_period else timing.infer_nowcast_delay(keys, origins)
    cutoff = frequency.shift_timestamps(origins, np.array(-delay), keys.clock) if delay else origins
    if options.delay is None and not allows_hindcasts:
        keys.raise_if_any(
            cutoff >= keys.ds,
            f"Column {options.cutoff_col or options.horizon_col!r} must lie before the period, but does not",
            f"If actuals are published some periods later, set {format_option('delay')} to that number.",
        )
    return origins, cutoff, compute_steps(keys, cutoff, frequency), frequency.alias, delay
