"""Convert the table metadata of a saved combiner to and from JSON objects.

Every stored key is a string literal here, so renaming a field cannot change the file format.
"""

from collections.abc import Mapping
from typing import Any

from forecomb.data.forecast_types import (
    CategoricalForecasts,
    ForecastType,
    LossMatrix,
    PointForecasts,
    QuantileForecasts,
    SampleForecasts,
)
from forecomb.tables.options import TableOptions
from forecomb.tables.plan import PeriodHints, ReadPlan
from forecomb.tables.time.encoding import TimeEncoding

_FORECAST_TYPES: dict[str, ForecastType] = {
    "points": PointForecasts(),
    "quantiles": QuantileForecasts(),
    "losses": LossMatrix(),
}


def serialize_forecast_type(forecast_type: ForecastType) -> str | dict[str, Any]:
    """Return the name of `forecast_type`, or an object if it has components."""
    match forecast_type:
        case SampleForecasts(labels):
            return {"name": "samples", "labels": labels}
        case CategoricalForecasts(labels, is_ordered):
            return {"name": "categories", "labels": labels, "ordered": is_ordered}
    return next(name for name, candidate in _FORECAST_TYPES.items() if candidate == forecast_type)


def deserialize_forecast_type(stored: Any) -> ForecastType:
    """Invert `serialize_forecast_type`."""
    match stored:
        case {"name": "samples", "labels": labels}:
            return SampleForecasts(tuple(labels))
        case {"name": "categories", "labels": labels, "ordered": is_ordered}:
            return CategoricalForecasts(tuple(labels), is_ordered)
    return _FORECAST_TYPES[stored]


def serialize_read_plan(plan: ReadPlan) -> dict[str, Any]:
    """Return the "layout" object. Loading takes the plan's forecast type and levels from the history."""
    options = plan.options
    return {
        "id_col": options.id_col,
        "time_col": options.time_col,
        "target_col": options.target_col,
        "freq": options.freq,
        "shared_calendar": options.shared_calendar,
        "fill": options.fill,
        "missing_codes": options.missing_codes,
        "cutoff_col": options.cutoff_col,
        "horizon_col": options.horizon_col,
        "delay": options.delay,
        "issue_date_col": options.issue_date_col,
        "models": options.models,
        "model_col": options.model_col,
        "value_col": options.value_col,
        "quantile_col": options.quantile_col,
        "category_col": options.category_col,
        "categories": options.categories,
        "probabilities": options.probabilities,
        "sample_col": options.sample_col,
        "interval_width": options.interval_width,
        "target": options.target,
        "group_col": options.group_col,
        "importance_col": options.importance_col,
        "context_cols": options.context_cols,
        "losses": options.losses,
        "dayfirst": options.dayfirst,
        "date_format": options.date_format,
        "decimal": options.decimal,
        "sheet": options.sheet,
        "encoding": options.encoding,
        # Format 2 requires this key, and it is always true.
        "resolved": True,
        "on_scale": dict(plan.is_on_scale),
        "cycle": plan.period_hints.label_cycle,
        "years_as_dates": plan.period_hints.has_years_as_dates,
    }


def deserialize_read_plan(stored: Mapping[str, Any]) -> ReadPlan:
    """Invert `serialize_read_plan`. Earlier formats lack the keys that are read with `get`."""
    options = TableOptions(
        id_col=stored["id_col"],
        time_col=stored["time_col"],
        target_col=stored["target_col"],
        freq=stored["freq"],
        shared_calendar=stored.get("shared_calendar"),
        fill=stored.get("fill"),
        missing_codes=stored.get("missing_codes"),
        cutoff_col=stored["cutoff_col"],
        horizon_col=stored.get("horizon_col"),
        delay=stored.get("delay"),
        issue_date_col=stored.get("issue_date_col"),
        models=stored["models"],
        model_col=stored["model_col"],
        value_col=stored["value_col"],
        quantile_col=stored.get("quantile_col"),
        category_col=stored.get("category_col"),
        categories=stored.get("categories"),
        probabilities=stored.get("probabilities"),
        sample_col=stored.get("sample_col"),
        interval_width=stored.get("interval_width"),
        target=stored.get("target"),
        group_col=stored["group_col"],
        importance_col=stored["importance_col"],
        context_cols=stored.get("context_cols"),
        losses=stored["losses"],
        dayfirst=stored["dayfirst"],
        date_format=stored.get("date_format"),
        decimal=stored["decimal"],
        sheet=stored["sheet"],
        encoding=stored["encoding"],
    )
    return ReadPlan(
        options,
        PeriodHints(stored.get("cycle"), has_years_as_dates=stored.get("years_as_dates", False)),
        is_on_scale=dict(stored.get("on_scale", {})),
    )


def serialize_time_encoding(clock: TimeEncoding) -> dict[str, Any]:
    """Return the "clock" object."""
    return {"kind": clock.kind, "detail": clock.detail, "zone": clock.zone, "cycle": clock.cycle}


def deserialize_time_encoding(stored: Mapping[str, Any]) -> TimeEncoding:
    """Invert `serialize_time_encoding`. Format 1 lacks "cycle"."""
    return TimeEncoding(stored["kind"], stored["detail"], stored["zone"], stored.get("cycle", 0))
