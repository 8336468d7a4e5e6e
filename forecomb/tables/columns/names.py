"""The conventional names of each column role, in normalized form and in order of preference.

A name in a `MAYBE_*` tuple is ambiguous, so the column's values must confirm the role.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

ID = ("unique_id", "uniqueid", "series_id", "item_id", "ts_id", "series_name")
MAYBE_ID = ("id", "series", "sku", "item", "product", "store", "key", "symbol", "ticker", "location")
TIME = ("ds", "target_date", "target_end_date", "date", "timestamp", "datetime", "date_time", "time_idx")
MAYBE_TIME = ("time", "period", "t")
CALENDAR = ("year", "quarter", "month", "week", "day", "hour")
AS_OF = ("as_of", "as_of_date", "asof")
CUTOFF = ("cutoff", "cut_off", "cutoff_date", "forecast_origin", "origin_date", *AS_OF)
MAYBE_CUTOFF = ("origin", "issue_date", "issued", "made_on", "forecast_date", "vintage", "reference_date")
ORIGIN = CUTOFF + MAYBE_CUTOFF
ACTUAL = ("y", "actual", "actuals", "y_true", "observed", "observation", "truth", "outcome")
# "target" is not in ACTUAL because in a forecast hub's table it names the forecast variable.
TARGET = (*ACTUAL, "target")
TARGET_VARIABLE = ("target", "target_name", "target_variable")
MODEL = ("model", "model_name", "model_id", "forecaster", "method")
POINT = ("mean", "median", "point", "point_forecast")
_PREDICTION = ("forecast", "prediction", "predictions", "yhat", "y_hat", "y_pred")
VALUE = (*_PREDICTION, "value", "loss", *POINT, "predicted_mean", "fit")
LEVEL = ("quantile", "quantile_level", "output_type_id")
MAYBE_LEVEL = ("percentile", "probability", "level", "tau", "q")
SAMPLE = (
    "sample",
    "sample_id",
    "sample_index",
    "sample_idx",
    "draw",
    "draw_id",
    "trajectory",
    "trajectory_id",
)
MAYBE_SAMPLE = (
    "member",
    "ensemble_member",
    "realization",
    "simulation",
    "sim",
    "path",
    "path_id",
    "replicate",
    "rep",
)
"""These name samples only beside a column of models, since they could otherwise name the models."""
_ATTRIBUTES = ("group", "category", "region", "importance", "weight", "revenue", "price", "cost", "promo")
METADATA = {*_ATTRIBUTES, "discount", "holiday", "total", *MAYBE_ID, *TIME, *ORIGIN, *TARGET}
"""Names of row attributes, which are never the names of models."""

UNITS = {"minute": "min", "hour": "h", "day": "D", "week": "W", "month": "MS", "quarter": "QS", "year": "YS"}
"""Maps a word in the name of a horizon column to a pandas frequency."""

_FORECASTER = re.compile("(model|forecaster|respondent|panell?ist|expert|analyst)(_(id|no|nr|number|name))?")
_ISSUE_DATE_WORD = re.compile(
    "origin|cutoff|vintage|issued?|made|submi.*|survey|creat.*|publi.*|run|snapshot|forecast"
)
_UNIT = f"(?:{'|'.join(UNITS)}|period|step|time)s?"
_HORIZON = re.compile(rf"(forecast_)?((horizon|lead|leadtime)(_in)?(_{_UNIT})*|({_UNIT}_)?ahead|steps?|f?h)")
_AUXILIARY_WORDS = {
    *CALENDAR,
    *MAYBE_TIME,
    *("horizon", "h", "step", "steps", "lead", "ahead", "fold", "split", "window", "weekday", "dayofweek"),
    *("index", "idx", "row", "n", "no", "nr", "num", "number", "version", "run", "seed"),
    *("note", "notes", "comment", "comments", "remark", "remarks"),
}
_QUALIFIERS = {"of", "cv", "iso", "fiscal", "calendar", "hours", "days", "weeks", "months"}
_UNNAMED = re.compile(r"unnamed(_\d+)*|(index_)?level_\d+|null_dask_index|")


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Normalize the case, spacing and punctuation of `name`: 'Unique ID' becomes 'unique_id'."""
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


def split_words(name: str) -> list[str]:
    return normalize_column_name(name).split("_")


def match_names(requested: Sequence[str], available: Sequence[str]) -> dict[str, str | None]:
    """Map each `requested` name to the equal `available` name, or to an unused normalized match, or None."""
    exact = set(available).intersection(requested)
    unused = {normalize_column_name(name): name for name in available if name not in exact}
    return {
        name: name if name in exact else unused.pop(normalize_column_name(name), None) for name in requested
    }


def is_unnamed(name: str) -> bool:
    """Return whether `name` is a placeholder that a library generated, such as 'Unnamed: 0'."""
    return bool(_UNNAMED.fullmatch(normalize_column_name(name)))


def is_auxiliary(name: str) -> bool:
    """Return whether `name` denotes a counter, a date component, an identifier or a comment."""
    words = normalize_column_name(name).removeprefix("forecast_").split("_")
    if not _AUXILIARY_WORDS.isdisjoint(words) and set(words) <= _AUXILIARY_WORDS | _QUALIFIERS:
        return True
    return is_unnamed(name) or words[-1] == "id"


def is_row_label(name: str) -> bool:
    """Return whether `name` denotes a column of series ids or model names."""
    return split_words(name)[-1] in (*MAYBE_ID, *MODEL)


def is_forecaster(name: str) -> bool:
    return bool(_FORECASTER.fullmatch(normalize_column_name(name)))


def is_issue_date(name: str) -> bool:
    """Return whether `name` may denote the date on which a forecast was made."""
    return normalize_column_name(name) in ORIGIN or any(map(_ISSUE_DATE_WORD.fullmatch, split_words(name)))


def is_period(name: str) -> bool:
    return split_words(name)[-1] in (*CALENDAR, *MAYBE_TIME, "date")


def is_horizon(name: str) -> bool:
    return bool(_HORIZON.fullmatch(normalize_column_name(name)))


def format_names(items: Sequence[str], limit: int = 12) -> str:
    """Format the first `limit` of `items` for a message, followed by the count of the rest."""
    remainder = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(repr, items[:limit])) + remainder
