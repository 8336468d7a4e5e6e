"""Printing of tables and leaderboards to stdout."""

from typing import TYPE_CHECKING

import pandas as pd

from forecomb.report.text import (
    format_group_labels,
    format_table,
    replace_control_characters,
    select_group_columns,
    split_visible_rows,
)

if TYPE_CHECKING:
    from forecomb.runs.record import Run


def print_table(table: pd.DataFrame) -> None:
    """Print `table` with numeric columns right-aligned and the others left-aligned."""
    print(format_table(table, left_aligned=tuple(table.select_dtypes(exclude="number"))))


def print_leaderboard(leaderboard: pd.DataFrame, against: str | None) -> None:
    """Print the top rows of `compare`'s result, with the value added if `against` names a baseline."""
    metric = leaderboard.columns[list(leaderboard).index("rank") + 1]
    for _, board in leaderboard.groupby((leaderboard["rank"] == 1).cumsum()):
        visible_rows, hidden_rows = split_visible_rows(board.drop(columns="n_missing"), against)
        if against is None:
            print_table(format_group_labels(visible_rows))
        else:
            print_table(select_group_columns(visible_rows, metric))
        if len(hidden_rows):
            print(f"{len(hidden_rows):,} more models are not shown. --output writes all rows.")


def print_run(run: Run) -> None:
    """Print a run's leaderboards and the path of its report."""
    print(
        f"\n{run}\nScores, forecasts and weights are in the directory of "
        f"{replace_control_characters(run.report)}"
    )
