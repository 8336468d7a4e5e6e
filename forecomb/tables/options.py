"""The options that a user can pass for a table. An option left as None is inferred.

The command-line flags and the configuration keys are derived from the fields of `TableOptions`.
"""

import re
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal

from forecomb.checks import check_count, check_number
from forecomb.errors import InputError

DiagnosticCallback = Callable[[str], None]
"""Receives a message about input that a reader excluded or imputed."""

OptionCategory = Literal["keys", "forecasts", "spelling"]
"""What an option describes: the columns of any table, a table of forecasts, or the format of a file."""

MAX_MODELS = 5_000
MAX_CONTEXT_COLUMNS = 50
MAX_STEP = 1_000_000
_MAX_DELAY = 10_000


def _option(group: OptionCategory, help_text: str, default: Any = None, flag: str | None = None) -> Any:
    """Declare an option. `flag` is its command-line switch, if it takes no value."""
    return field(default=default, metadata={"group": group, "help": help_text, "flag": flag})


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The role of each column, and the format of a file."""

    id_col: str | Sequence[str] | None = _option("keys", "The column that names the series, or A,B,C.")
    time_col: str | None = _option("keys", "The column of periods or dates.")
    target_col: str | None = _option("keys", "The column of actuals.")
    freq: str | None = _option("keys", "The length of a period: a pandas frequency, or a whole number.")
    shared_calendar: bool | None = _option(
        "keys",
        "Whether an integer period is the same time in every series.",
        flag="--shared-calendar/--no-shared-calendar",
    )
    fill: float | str | None = _option("keys", "In raw series, the value of an absent period, or bridge.")
    missing_codes: float | Sequence[float] | str | None = _option(
        "keys", "In raw series, the numbers that mean missing, as -999,9999, or none."
    )
    cutoff_col: str | None = _option("forecasts", "The column of the last period known to the forecaster.")
    horizon_col: str | None = _option("forecasts", "The column of periods ahead, in place of a cutoff.")
    delay: int | None = _option("forecasts", "The periods by which the known actuals lag behind the cutoff.")
    issue_date_col: str | None = _option("forecasts", "The column of dates on which the forecasts were made.")
    models: Sequence[str] | None = _option("forecasts", "The models to combine, as A,B,C.")
    model_col: str | None = _option("forecasts", "In a long table, the column of model names.")
    value_col: str | None = _option("forecasts", "In a long table, the column of forecasts.")
    quantile_col: str | None = _option("forecasts", "In a long table, the column of probabilities.")
    category_col: str | None = _option("forecasts", "The column of categories whose probabilities are given.")
    categories: Sequence[Any] | None = _option("forecasts", "All the categories in their order, as A,B,C.")
    probabilities: bool | None = _option(
        "forecasts",
        "Whether the forecasts are probabilities that the actual is 1.",
        flag="--probabilities/--no-probabilities",
    )
    sample_col: str | None = _option("forecasts", "In a long table, the column that labels the sample paths.")
    interval_width: float | None = _option("forecasts", "The percent between yhat_lower and yhat_upper: 80.")
    target: str | None = _option("forecasts", "In a forecast hub's table, the target to combine.")
    group_col: str | None = _option("forecasts", "Share weights within each group in this column.")
    importance_col: str | None = _option("forecasts", "The column that says how much a series matters.")
    context_cols: Sequence[str] | None = _option("forecasts", "Values known at the cutoff, as A,B,C.")
    losses: bool = _option("forecasts", "The models' columns hold losses, not forecasts.", False, "--losses")
    dayfirst: bool | None = _option("spelling", "How to read 01/02/2024.", flag="--dayfirst/--monthfirst")
    date_format: str | None = _option("spelling", "How dates are written, such as %y-%m-%d.")
    decimal: str | None = _option("spelling", "The decimal mark, . or ,")
    sheet: str | int | None = _option("spelling", "The sheet to read: its name, or its number from 1.")
    encoding: str | None = _option("spelling", "The text encoding, if not UTF-8.")

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"{format_option('decimal')} must be '.' or ',', not {self.decimal!r}.")
        if self.shared_calendar not in (None, True, False):
            raise InputError(
                f"{format_option('shared_calendar')} must be True or False, not {self.shared_calendar!r}."
            )
        if self.probabilities not in (None, True, False):
            raise InputError(
                f"{format_option('probabilities')} must be True or False, not {self.probabilities!r}."
            )
        if self.category_col is not None and (
            self.losses or self.quantile_col or self.probabilities is False
        ):
            raise InputError(
                f"{format_option('category_col')} excludes `losses`, `quantile_col` and probabilities=False."
            )
        if self.categories is not None:
            object.__setattr__(self, "categories", _parse_categories(self.categories))
        if self.fill not in (None, "bridge"):
            if not re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d\d?)?", str(self.fill)):
                raise InputError(f"{format_option('fill')} must be a number or 'bridge', not {self.fill!r}.")
            object.__setattr__(self, "fill", float(str(self.fill)))
        if self.sample_col is not None and not self.accepts_samples:
            raise InputError(f"A table of losses or of probabilities takes no {format_option('sample_col')}.")
        if self.missing_codes is not None:
            object.__setattr__(self, "missing_codes", _parse_missing_codes(self.missing_codes))
        check_count(format_option("delay"), self.delay, _MAX_DELAY, low=0)
        check_number(format_option("interval_width"), self.interval_width, 0.01, 99.99)
        if isinstance(self.id_col, list | tuple):
            id_cols = tuple(dict.fromkeys(map(str, self.id_col)))
            object.__setattr__(self, "id_col", id_cols if len(id_cols) > 1 else next(iter(id_cols), None))
        if self.context_cols is not None:
            object.__setattr__(self, "context_cols", _parse_context_cols(self.context_cols))
        if self.models is not None:
            models = [self.models] if isinstance(self.models, str) else self.models
            object.__setattr__(self, "models", tuple(dict.fromkeys(map(str, models))))
            if not self.models:
                raise InputError(f"{format_option('models')} names no model.")

    def get_column_names(self, *roles: str) -> list[str]:
        """Return the names of the columns that have one of `roles`, such as "id_col"."""
        column_names: list[str] = []
        for role in roles:
            if (value := getattr(self, role)) is not None:
                column_names += value if isinstance(value, tuple) else [value]
        return column_names

    @property
    def id_cols(self) -> list[str]:
        return self.get_column_names("id_col")

    @property
    def key_cols(self) -> list[str]:
        return self.get_column_names("id_col", "time_col", "cutoff_col", "horizon_col")

    @property
    def accepts_samples(self) -> bool:
        """Whether no option declares the values to be losses or probabilities."""
        return not (self.losses or self.probabilities or self.category_col) and self.categories is None

    @property
    def has_cutoff(self) -> bool:
        """Whether a column gives each row's cutoff, directly or as a horizon."""
        return self.cutoff_col is not None or self.horizon_col is not None


def _parse_categories(categories: Any) -> tuple[Any, ...]:
    """Parse a sequence of labels, or labels separated by commas."""
    if isinstance(categories, str):
        return tuple(label.strip() for label in categories.split(","))
    if isinstance(categories, Set) or not isinstance(categories, Iterable):
        raise InputError(f"{format_option('categories')} must be an ordered list, not {categories!r:.80}.")
    return tuple(categories)


def _parse_context_cols(names: Any) -> tuple[str, ...] | None:
    """Parse one name or a list of names. An empty list gives None."""
    is_list = isinstance(names, Iterable) and not isinstance(names, str)
    distinct_names = tuple(dict.fromkeys(map(str, names if is_list else [names])))
    subject = f"The number of columns in {format_option('context_cols')}"
    check_count(subject, len(distinct_names), MAX_CONTEXT_COLUMNS, low=0)
    return distinct_names or None


def _parse_missing_codes(codes: Any) -> tuple[float, ...]:
    """Parse a number, a list of numbers, numbers separated by commas, or "none"."""
    items: Iterable[Any] = codes if isinstance(codes, Iterable) else [codes]
    if isinstance(codes, str):
        items = [] if codes.lower() == "none" else codes.split(",")
    try:
        return tuple(float(str(item)) for item in items)
    except ValueError:
        raise InputError(
            f"{format_option('missing_codes')} must be numbers or 'none', not {codes!r:.80}."
        ) from None


def get_option_fields(*groups: OptionCategory) -> dict[str, Field]:
    """Return the dataclass fields of the options in `groups`, or of all options, by name."""
    return {
        entry.name: entry for entry in fields(TableOptions) if not groups or entry.metadata["group"] in groups
    }


def format_option(name: str) -> str:
    """Format the option `name` for a message, as both a keyword and a command-line flag."""
    return f"{name}= (--{name.replace('_', '-')})"


DEFAULT_TABLE_OPTIONS = TableOptions()
