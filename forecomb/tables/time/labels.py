"""Parsing of period labels that are not dates, such as 'Q1 FY21', 'Week 1', '2001-02' and 'Jan'.

A label consists of literal text and up to three fields, each a number or a month or weekday name. A
subperiod is a numbered division of a year, such as a quarter or a week.
"""

import calendar
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from forecomb.arrays import Ints
from forecomb.tables.time.encoding import ISO_WEEK_CYCLE, TimeEncoding, convert_to_integers_if_lossless

_MAX_FIELD_COUNT = 3
_PLAUSIBLE_YEARS = range(1900, 2101)  # a lone number in this range is a year
_TIMESTAMP_YEARS = range(1678, 2262)  # the range of datetime64[ns]
_CENTURY_PIVOT = 69  # two-digit years below this are 20xx, as in POSIX strptime
_MAX_SUBPERIOD = 53
_CYCLE_LENGTHS = (4, 12, 13, ISO_WEEK_CYCLE, _MAX_SUBPERIOD)
_MAX_UNWRAPPED_STEP = 3  # the longest step between consecutive rows of labels that wrap around

_NAMES_BY_PLACEHOLDER = {
    "{month:%B}": calendar.month_name[1:],
    "{month:%b}": calendar.month_abbr[1:],
    "{weekday:%A}": calendar.day_name[:],
    "{weekday:%a}": calendar.day_abbr[:],
}
_NUMBER_BY_NAME = {
    name.lower(): number for names in _NAMES_BY_PLACEHOLDER.values() for number, name in enumerate(names, 1)
} | {"sept": 9}
_UNIT_PATTERNS = {  # in order of precedence
    "day": "d|day",
    "week": "[ck]?w|wk|week",
    "month": "m|mo|mth|month",
    "quarter": "q|qtr|quarter",
    "half": "h|half",
    "period": "p|period",
    "year": "[cf]?y|yr|year",
    "hour": "hour",
    "time": "t|time",
}
_QUALIFIER_PATTERN = "fiscal|financial|calendar|iso|no|nr|num|number|name|of|id"
_WORD_BOUNDARY_PATTERN = r"(?<=[a-z])(?=[A-Z])|(?i:(year|month|week))"
_SUBPERIODS_PER_YEAR = {"week": ISO_WEEK_CYCLE, "month": 12, "quarter": 4, "half": 2, "period": 1}
"""The value 1 means that the number is inferred from the data."""

LABEL_FIELD_PATTERN = re.compile(
    rf"(\d{{1,9}}|(?<![a-z])(?:{'|'.join(_NUMBER_BY_NAME)})(?![a-z]))", re.IGNORECASE | re.ASCII
)
TOTAL_LABEL_PATTERN = re.compile(
    r"^\W*(?:(?:grand|sub)\W?)?(?:totals?|sum|average|ytd)\b|\btotals?\W*$", re.IGNORECASE
)
YEAR_PATTERN = re.compile(r"(19|20)\d\d")
PERIOD_SEPARATOR = " + "
"""Joins the values, and the names, of two columns that together identify a period."""


def infer_time_unit(text: str, allow_initials: bool = False) -> str:
    """Return the finest time unit in `text`, as 'week' for 'ISO week of year', or '' if it has other words.

    Single letters such as 'Q' count as units only if `allow_initials`.
    """
    words = re.findall("[a-z]+", re.sub(_WORD_BOUNDARY_PATTERN, r" \1 ", text).lower())
    units = [_match_unit(word) for word in words if not re.fullmatch(_QUALIFIER_PATTERN, word)]
    has_only_initials = max(map(len, words), default=0) == 1 and units != ["time"]
    is_day_of_week = "day" in units and "week" in units
    if None in units or is_day_of_week or (has_only_initials and not allow_initials):
        return ""
    return next((unit for unit in _UNIT_PATTERNS if unit in units), "")


def _match_unit(word: str) -> str | None:
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, word)), None)


class _Field(NamedTuple):
    """A number or name at the same position in every label."""

    prefix: str
    """The literal text before the field."""
    values: Ints
    """Shape (n_labels,). Month and weekday names are numbered from 1."""
    digit_count: int
    """The number of digits in the first label, or 0 for a name."""
    placeholder: str
    """The replacement field in the label template of `TimeEncoding`."""


def parse_period_labels(
    texts: list[str], column_name: str = "", cycle: int | None = None
) -> tuple[Ints, TimeEncoding] | None:
    """Return an ordinal (n_labels,) for each label and their encoding, or None if they are not periods.

    Labels are periods if they differ only in one field, or in a year and a subperiod. The number of
    subperiods per year is `cycle` if given, and otherwise inferred from the labels and `column_name`.
    """
    literals = LABEL_FIELD_PATTERN.split(texts[0])[::2]
    fields = _extract_fields(texts, literals)
    if not fields:
        return None
    unit = infer_time_unit(" ".join(literals), allow_initials=True)
    placeholders = [field.placeholder for field in fields]

    may_span_two_years = len(fields) == 3 or (cycle in (None, 1) and unit in ("", "year"))
    independent_indices = [0]
    for index in range(1, len(fields)):
        if may_span_two_years and _is_next_year(fields[index - 1], fields[index]):
            placeholders[index] = "{next}" if fields[index].digit_count == 4 else "{nn:02}"
        else:
            independent_indices.append(index)
    if len(independent_indices) > 2:
        return None

    year_index, *subperiod_indices = sorted(
        independent_indices, key=lambda index: _rank_as_year(fields[index], unit)
    )
    values = fields[year_index].values
    has_century = fields[year_index].digit_count >= 4
    if subperiod_indices:
        subperiod = fields[subperiod_indices[0]]
        if subperiod.placeholder.startswith("{month"):
            unit = "month"
        elif unit not in _SUBPERIODS_PER_YEAR:
            unit = infer_time_unit(column_name)
        if unit not in _SUBPERIODS_PER_YEAR and not has_century:
            return None
        result = _compute_ordinals(
            _expand_years(values), subperiod.values, cycle or _SUBPERIODS_PER_YEAR.get(unit, 1)
        )
        if result is None:
            return None
        ordinals, cycle = result
    elif len(fields) == 2 or literals[0].lower().startswith("fy") or _are_within(values, _PLAUSIBLE_YEARS):
        ordinals, cycle = _expand_years(values), 1
    else:
        cycle = _infer_cycle_without_year(fields[0], unit)
        ordinals = values - 1 if cycle else values
        return ordinals, TimeEncoding("label", _build_template(literals, placeholders), cycle=cycle)
    placeholders[year_index] = "{year}" if has_century else "{yy:02}"
    return ordinals, TimeEncoding("label", _build_template(literals, placeholders), cycle=cycle)


def _extract_fields(texts: list[str], literals: list[str]) -> list[_Field]:
    """Return the fields between `literals`, or [] unless every label has the same literals."""
    if not 1 <= len(literals) - 1 <= _MAX_FIELD_COUNT:
        return []
    token_lists = [LABEL_FIELD_PATTERN.split(text) for text in texts]
    if len({"|".join(tokens[::2]).lower() for tokens in token_lists}) != 1:
        return []
    fields = []
    field_texts = zip(*(tokens[1::2] for tokens in token_lists), strict=True)
    for prefix, cells in zip(literals, field_texts, strict=False):
        values = np.array([_NUMBER_BY_NAME.get(cell.lower()) or int(cell) for cell in cells])
        digit_count = len(cells[0]) if cells[0].isdecimal() else 0
        fields.append(_Field(prefix, values, digit_count, _infer_placeholder(cells)))
    return fields


def _infer_placeholder(cells: tuple[str, ...]) -> str:
    # 'May' is both a full name and an abbreviation.
    if set(cells) != {"May"}:
        for placeholder, names in _NAMES_BY_PLACEHOLDER.items():
            if all(cell.title() in names for cell in cells):
                return placeholder
    if not cells[0].isdecimal():
        return "{month:%b}"
    is_zero_padded = any(cell[0] == "0" for cell in cells)
    width = min(map(len, cells)) if is_zero_padded else 1
    return f"{{part:0{width}}}"


def _infer_cycle_without_year(field: _Field, unit: str) -> int:
    if field.placeholder.startswith("{month"):
        return 12
    if field.placeholder.startswith("{weekday"):
        return 7
    return 4 if unit == "quarter" and field.values.max() <= 4 else 0


def _is_next_year(first: _Field, second: _Field) -> bool:
    """Return whether `second` is the end of a fiscal year that starts in `first`, as in 2001-02."""
    return second.prefix in ("-", "/", "–") and bool(np.all((second.values - first.values) % 100 == 1))


def _rank_as_year(field: _Field, unit: str) -> tuple[int, bool, int]:
    """Return a sort key that prefers more digits, then no subperiod unit as prefix, then fewer changes."""
    length = field.digit_count if unit or field.digit_count > 3 else min(field.digit_count, 1)
    follows_unit = infer_time_unit(field.prefix, allow_initials=True) in _SUBPERIODS_PER_YEAR
    return -length, follows_unit, int(np.count_nonzero(np.diff(field.values)))


def _build_template(literals: list[str], placeholders: list[str]) -> str:
    """Interleave `literals` and `placeholders` to a format string. NUL is a separator that is not printed."""
    escaped = [literal.replace("{", "{{").replace("}", "}}").replace("\0", "") for literal in literals]
    return "".join(literal + field for literal, field in zip(escaped, [*placeholders, ""], strict=True))


def _expand_years(years: Ints) -> Ints:
    """Add the century to two-digit `years`."""
    return np.where(years < _CENTURY_PIVOT, years + 2000, np.where(years < 100, years + 1900, years))


def _are_within(values: Ints, bounds: range) -> bool:
    return bool(bounds.start <= values.min() and values.max() < bounds.stop)


def _compute_ordinals(years: Ints, subperiods: Ints, cycle: int) -> tuple[Ints, int] | None:
    """Return the ordinals and the number of subperiods per year, or None if the values are not periods.

    Weeks are ISO weeks, unless a year has a week 53 that it lacks in the ISO calendar.
    """
    year_steps = np.diff(years)
    year_changes = np.flatnonzero(year_steps)
    # If the subperiod does not reset when the year changes, as from June to July, the order is unknown.
    never_resets = len(year_changes) and np.array_equal(
        np.diff(subperiods)[year_changes], year_steps[year_changes]
    )
    is_in_range = _are_within(years, _TIMESTAMP_YEARS) and _are_within(
        subperiods, range(1, _MAX_SUBPERIOD + 1)
    )
    if never_resets or not is_in_range:
        return None
    may_be_iso = cycle != _MAX_SUBPERIOD
    if subperiods.max() > cycle or cycle == 1:
        min_cycle = max(subperiods.max(), 4 if len(year_changes) else 12)
        cycle = next(length for length in _CYCLE_LENGTHS if length >= min_cycle)
    if cycle >= ISO_WEEK_CYCLE and may_be_iso:
        iso_dates = [f"{year} {week} 1" for year, week in zip(years, subperiods, strict=True)]
        mondays = pd.to_datetime(iso_dates, format="%G %V %u", errors="coerce")
        if not mondays.hasnans and np.array_equal(mondays.isocalendar().week, subperiods):
            return mondays.to_numpy("M8[W]").view(np.int64), ISO_WEEK_CYCLE
    return years * cycle + subperiods - 1, cycle


def split_period_column(column_name: object, labels: pd.Index) -> dict[object, pd.Index]:
    """Split a joined period column into its original columns. Return joined dates as one column, `ds`."""
    if PERIOD_SEPARATOR not in str(column_name):
        return {column_name: labels}
    if not any(PERIOD_SEPARATOR in str(label) for label in labels[:1]):
        return {"ds" if labels.dtype.kind == "M" else column_name: labels}
    components = labels.astype(object).str.split(PERIOD_SEPARATOR, regex=False, expand=True)
    return {
        name: convert_to_integers_if_lossless(components.get_level_values(level))
        for level, name in enumerate(str(column_name).split(PERIOD_SEPARATOR))
    }


def unwrap_cyclic_periods(ordinals: Ints, groups: Ints, encoding: TimeEncoding) -> tuple[Ints, TimeEncoding]:
    """Continue `ordinals` (n_rows,) where labels without a year wrap around, as from December to January.

    The rows of all `groups` (n_rows,) must be in ascending or in descending order. Otherwise, return the
    input unchanged, which treats the labels as one year.
    """
    if encoding.cycle:
        phases, cycle = ordinals, encoding.cycle
    else:
        # Plain numbers start at 1 and wrap around after their maximum.
        phases, cycle = ordinals - 1, int(ordinals.max())
    if phases.min() < 0 or cycle <= _MAX_UNWRAPPED_STEP:
        return ordinals, encoding
    grouped = pd.Series(phases).groupby(groups)
    steps = grouped.diff().fillna(0).to_numpy(np.int64)
    first_phases = grouped.transform("first").to_numpy()
    for direction in (1, -1):
        forward_steps = direction * steps % cycle
        wraps_around = np.any(direction * steps < 0)
        if wraps_around and forward_steps.max() <= min(_MAX_UNWRAPPED_STEP, (cycle - 1) // 2):
            group_offsets = direction * (first_phases - phases[0]) % cycle
            elapsed = group_offsets + pd.Series(forward_steps).groupby(groups).cumsum().to_numpy()
            ordinals = phases[0] + direction * elapsed
            return ordinals - ordinals.min() // cycle * cycle, TimeEncoding(
                "label", encoding.detail, cycle=cycle
            )
    return ordinals, encoding
