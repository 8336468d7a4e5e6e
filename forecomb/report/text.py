"""Formatting of numbers, names and tables, for the terminal and the HTML report."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from forecomb.scoring.published import select_published_entries

_HEADINGS = {
    "smape": "sMAPE",
    **{name: name.upper() for name in ("mase", "owa", "msis", "mae", "rmse", "rmsse", "mse", "wis", "sql")},
    "rps": "RPS",
    "brier": "Brier score",
    "log": "log score",
    "wape": "WAPE",
    "mape": "MAPE",
    "abs_bias": "absolute bias",
    "value_added": "value added",
    "relative": "relative error",
    "coverage": "rows forecast",
    "n_missing": "missing",
    "n_unscaled": "unscaled",
    "effective_models": "effective models",
    "geometric_mean": "geometric mean",
    "win_rate": "win rate",
    "worst_pool": "worst pool",
    "dm_p": "DM p",
}
# The score columns of the HTML report, and the terminal's columns for a competition and for a pool.
_SCORE_COLUMNS = (
    "relative",
    "owa",
    "smape",
    "mase",
    "rmsse",
    "mae",
    "rmse",
    "mse",
    "loss",
    "rps",
    "brier",
    "log",
    "wis",
    "sql",
    "msis",
    "bias",
)
_COMPETITION_COLUMNS = ("smape", "mase", "owa", "gap", "bias", "sql", "msis", "coverage_95", "n_missing")
_POOL_COLUMNS = (
    "relative",
    "gap",
    "rps",
    "brier",
    "log",
    "mae",
    "rmse",
    "bias",
    "wis",
    "coverage_50",
    "coverage_80",
    "coverage_95",
    "coverage",
)
_MAX_VISIBLE_MODELS = 20
_MAX_SLUG_LENGTH = 60
_FOOTNOTE = "* is in the 95% model confidence set. Parentheses give paired 95% intervals."


class LeaderboardMetadata(TypedDict):
    """The fields of a `Section` that describe its leaderboard, under their keys in run.json."""

    title: str
    scope: str
    metric: str
    against: str | None
    notes: list[str]


def replace_control_characters(text: object) -> str:
    """Replace each control character by "?". Names come from input files, and are not trusted."""
    return "".join(character if character.isprintable() else "?" for character in str(text))


def join_with_and(items: list[str]) -> str:
    """Join `items` as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def make_figure_name(title: str, kind: str) -> str:
    """Return the file stem of the figure `kind` in the section `title`, such as "m3-yearly-weights"."""
    return "-".join([*re.findall("[a-z0-9]+", title.lower()[:_MAX_SLUG_LENGTH]), kind])


def format_heading(column_name: str) -> str:
    if column_name.startswith("coverage_"):
        return f"{column_name.removeprefix('coverage_')}% coverage"
    return _HEADINGS.get(column_name, column_name)


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` with `digits` decimals, or more compactly outside [0.01, 1000). NaN gives ""."""
    if pd.isna(value):
        return ""
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:.{digits}f}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _format_cell(value: Any, column_name: str) -> str:
    """Format a `value` of a numeric column. Zero missing rows and full coverage give ""."""
    if pd.isna(value):
        return ""
    match column_name:
        case "n_missing" | "n_unscaled":
            return f"{value:,.0f}" if value > 0 else ""
        case "coverage":
            digits = 0 if 0.01 <= value <= 0.99 else 1
            return f"{value:.{digits}%}" if value < 1 else ""
        case "bias":
            return f"{round(value, 1) + 0:+.1f}%" if abs(value) < 1e4 else f"{value:+.2g}%"
        case "win_rate":
            return f"{value:.0%}"
        case "dm_p":
            return "<0.001" if value < 0.001 else f"{value:.3f}"
        case "effective_models":
            return format_number(value, 1)
    if column_name.startswith("coverage_"):
        return f"{value:.1f}%"
    return f"{value:,}" if isinstance(value, Integral) else format_number(value)


def _format_gap(row: pd.Series) -> str:
    """Format the `gap` of a leaderboard row with its paired interval, or return "" if it has none."""
    gap, low, high = row["gap"], row["gap_low"], row["gap_high"]
    if pd.isna(low) or low == high == 0:
        return ""
    magnitude = max(abs(low), abs(high))
    spec = ".3f" if 0.001 <= magnitude < 10 else ",.1f" if 10 <= magnitude < 1e5 else ".2g"
    return f"{gap:{spec}} ({low:{spec}} to {high:{spec}})"


def _format_gap_heading(against: str | None) -> str:
    return f"gap to {'best' if against is None else against}"


def _format_column(column: pd.Series) -> pd.Series:
    if column.dtype.kind not in "fiu":
        return column.map(replace_control_characters)
    return column.map(lambda value: _format_cell(value, str(column.name)))


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Convert each cell of `table` to a string, and drop the columns in which every string is empty."""
    cells = table.apply(_format_column)
    return cells.loc[:, cells.ne("").any()]


def format_table(table: pd.DataFrame, *, left_aligned: tuple[str, ...] = ("method", "kind")) -> str:
    """Format `table` as fixed-width text. Columns are right-aligned unless named in `left_aligned`."""
    columns = []
    for name, column in format_cells(table).items():
        cells = [replace_control_characters(format_heading(str(name))), *column]
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if name in left_aligned else cell.rjust(width) for cell in cells])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def split_visible_rows(
    leaderboard: pd.DataFrame, against: str | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split `leaderboard` into its visible rows and the models beyond `_MAX_VISIBLE_MODELS`."""
    is_model = (leaderboard["kind"] == "model") & (leaderboard["method"] != against)
    is_hidden = is_model & (is_model.cumsum() > _MAX_VISIBLE_MODELS)
    return leaderboard[~is_hidden], leaderboard[is_hidden]


def prepare_for_display(leaderboard: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Add any comparable published M4 entries to `leaderboard`, and format its intervals as strings."""
    if metric == "owa" and not (published := select_published_entries(leaderboard)).empty:
        leaderboard = pd.concat([leaderboard, published]).sort_values(
            metric, kind="stable", ignore_index=True
        )
    low, high = (leaderboard[f"{metric}_{bound}"].map(format_number) for bound in ("low", "high"))
    gaps = leaderboard.apply(_format_gap, axis=1)
    columns = {
        "gap": gaps,
        "dm_p": leaderboard["dm_p"].where(gaps != ""),
        "in_mcs": leaderboard["in_mcs"].fillna(False),
        "95% interval": (low + " to " + high).where(low != "", ""),
    }
    return leaderboard.assign(**columns)


def format_report_cells(display_table: pd.DataFrame, metric: str, against: str | None) -> pd.DataFrame:
    """Select and format the HTML report's columns from the result of `prepare_for_display`."""
    interval_columns = [name for name in display_table if str(name).startswith("coverage_")]
    missing_column = "n_missing" if "owa" in display_table else "coverage"
    names = [metric, missing_column, "95% interval", "gap", "dm_p", *interval_columns, *_SCORE_COLUMNS]
    cells = format_cells(display_table.filter(dict.fromkeys(names)))
    return cells.rename(columns={"gap": _format_gap_heading(against)})


def format_group_labels(leaderboards: pd.DataFrame) -> pd.DataFrame:
    """Convert to text the columns before `method`, which label the groups of concatenated `leaderboards`."""
    names = leaderboards.columns[: list(leaderboards).index("method")]
    return leaderboards.astype(dict.fromkeys(names, "string")).fillna(dict.fromkeys(names, "(empty)"))


def select_group_columns(leaderboards: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the group labels, `metric`, the bias and any value added of `leaderboards`, for display."""
    labels = format_group_labels(leaderboards.loc[:, :"rank"])
    scores = leaderboards.filter([metric, "bias", "coverage", "ratio"])
    if "gap" in leaderboards:
        # The value added is the negated gap, so the bounds of its interval are exchanged.
        negated = 0 - leaderboards[["gap", "gap_high", "gap_low"]]
        value_added = negated.set_axis(["gap", "gap_low", "gap_high"], axis=1).apply(_format_gap, axis=1)
        is_tested = value_added != ""
        untested = leaderboards["value_added"].replace(0, np.nan).map(format_number)
        scores = scores.assign(
            value_added=value_added.where(is_tested, untested), dm_p=leaderboards["dm_p"].where(is_tested)
        )
    return labels.join(scores)


def format_leaderboards(leaderboards: Iterable[tuple[LeaderboardMetadata, pd.DataFrame]]) -> str:
    """Format (metadata, leaderboard) pairs for the terminal."""
    paragraphs, needs_footnote = [], False
    for metadata, leaderboard in leaderboards:
        # A manifest of format version 1 has neither key.
        metric, against = metadata.get("metric", "owa"), metadata.get("against")
        visible, hidden = split_visible_rows(prepare_for_display(leaderboard, metric), against)
        if visible["in_mcs"].any():
            visible = visible.assign(method=np.where(visible["in_mcs"], "* ", "  ") + visible["method"])
            needs_footnote = True
        columns = _COMPETITION_COLUMNS if "owa" in visible else _POOL_COLUMNS
        visible = visible.filter(["method", "kind", *(columns if metric in columns else (metric, *columns))])
        lines = [
            replace_control_characters(f"{metadata['title']}: {metadata['scope']}"),
            format_table(visible.rename(columns={"gap": _format_gap_heading(against)})),
        ]
        if len(hidden):
            lines.append(f"{len(hidden):,} more models are listed in scores.csv.")
        paragraphs.append("\n".join([*lines, *map(replace_control_characters, metadata["notes"])]))
    return "\n\n".join([*paragraphs, _FOOTNOTE] if needs_footnote else paragraphs)
