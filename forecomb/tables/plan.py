"""The `ReadPlan`: the result of inference, by which a table is parsed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from forecomb.data.forecast_types import ForecastType, PointForecasts
from forecomb.tables.options import TableOptions

ROLES = {
    "id_col": "series",
    "time_col": "period",
    "cutoff_col": "cutoff",
    "horizon_col": "horizon",
    "issue_date_col": "issue date",
    "target_col": "actual",
    "model_col": "model names",
    "quantile_col": "levels",
    "category_col": "categories",
    "sample_col": "samples",
    "value_col": "values",
    "group_col": "group",
    "importance_col": "importance",
    "context_cols": "context",
}
"""The options that give a column a role, each with the label of that role in a table's description."""

POINT_LEVEL = 0.0
"""Stands for the point forecast wherever columns or rows are keyed by quantile level."""


class UnusedReason(StrEnum):
    """Why a column or a model is not used. The value is the text in a table's description."""

    EMPTY = "is empty"
    TEXT = "holds text"
    DATES = "holds dates"
    BOOLEANS = "holds true or false"
    OTHER_DTYPE = "holds no real numbers"
    METADATA_NAME = "is not named like a forecast"
    FORECAST_ERROR = "is the error of another column"
    COMPONENT = "is a component of a forecast"
    LIBRARY_METADATA = "describes a forecast"
    LATER_STEP = "is a later step, and fills the gaps of the first"
    UNSUPPORTED = "is a form of forecast that cannot be read"
    OFF_SCALE = "is not on the scale of the actuals"
    COPY_OF_ACTUALS = "equals the actuals"
    EXCLUDED_FROM_HISTORY = "is no forecast in the first periods of the history"
    QUANTILE_WITHOUT_MODEL = "has no model"
    NOT_VALUE_COLUMN = "is not the column of values"
    NOT_SELECTED = "is not among the chosen models"
    UNKNOWN_MODEL = "is not a model of the history"


@dataclass(frozen=True)
class ModelColumns:
    """The location of each model's values in one table."""

    models: Mapping[str, str | None] = field(default_factory=dict)
    """Maps each model, in sorted order, to its name in this table, or to None if the table lacks it."""
    columns: Mapping[tuple[float, str], str] = field(default_factory=dict)
    """Maps (level, model) to a column name. The model is '' if `model_col` names it for each row."""
    ignored: Mapping[str, UnusedReason] = field(default_factory=dict)
    actuals_label: str | None = None
    """The value of `model_col` whose rows hold the actuals, if the table lists them like a model."""

    @property
    def levels(self) -> list[float]:
        """The quantile levels that have a column, ascending."""
        return sorted({level for level, _ in self.columns} - {POINT_LEVEL})


@dataclass(frozen=True)
class PeriodHints:
    """What is already known about the encoding of a time column, which a short table cannot show."""

    label_cycle: int | None = None
    """The number of labels per year, so that 202401 is a week if the history has 202352."""
    is_format_inherited: bool = False
    """Whether `freq` and `date_format` describe an earlier table, and need not fit this one."""
    has_years_as_dates: bool = False
    """Whether integer years are encoded as dates, because the history's cutoffs are dates."""


@dataclass(frozen=True)
class ReadPlan:
    """Everything that was inferred about a table. Pass it to a reader to read a later table consistently."""

    options: TableOptions
    """The user's options, completed with the inferred columns, models, frequency and date format."""
    period_hints: PeriodHints = PeriodHints()
    is_on_scale: Mapping[str, bool] = field(default_factory=dict)
    """The result of the scale check for each column that has been checked."""
    model_columns: ModelColumns = field(default_factory=ModelColumns)
    forecast_type: ForecastType = field(default_factory=PointForecasts)
    levels: tuple[float, ...] = ()
    """The quantile levels from which `forecast_type` was inferred."""

    @property
    def is_long_format(self) -> bool:
        """Whether the table has a row per model, per level or per sample."""
        return bool(self.options.get_column_names("model_col", "quantile_col", "sample_col"))

    def with_options(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied to `options`."""
        return replace(self, options=replace(self.options, **changes))


def inherit_period_hints(history: ReadPlan | None) -> PeriodHints:
    """Return the hints for a table that follows the one with the plan `history`, if there is one."""
    if history is None:
        return PeriodHints()
    return replace(history.period_hints, is_format_inherited=True)


def split_plan(options: TableOptions | ReadPlan) -> tuple[TableOptions, ReadPlan | None]:
    """Return the table options, and the history's plan if `options` is one."""
    return (options.options, options) if isinstance(options, ReadPlan) else (options, None)
