"""Merge new actuals, with or without publication dates, into the vintages of stored ones."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd

from forecomb.data.matching import filter_rows, is_lost
from forecomb.data.panel import Panel
from forecomb.data.vintages import Vintages
from forecomb.errors import InputError


def convert_to_vintages(panels: Iterable[Panel]) -> Vintages:
    """Return the actuals of `panels`, which have no publication dates, as published in their own periods."""
    return reduce(
        Vintages.merge,
        (Vintages.from_versions(rows.ids, rows.owner, rows.ds, rows.ds, rows.y) for rows in panels),
    )


def merge_into_vintages(stored: Vintages, rows: Panel, format_row: Callable[[Panel, int], str]) -> Panel:
    """Return `rows` with `stored` and their own versions, and with the latest version of each actual.

    An actual without a publication date cannot revise a stored one, since any date might be look-ahead.
    """
    new = rows.vintages
    if new is None:
        observations = stored.find_observations(rows.ids, rows.owner, rows.ds)
        checked_rows = np.flatnonzero((observations >= 0) & ~np.isnan(rows.y))
        pairs = pd.DataFrame({"row": checked_rows, "observation": observations[checked_rows]}).merge(
            pd.DataFrame({"y": stored.y, "observation": stored.observation_index})
        )
        is_equal = ~is_lost(rows.y[pairs["row"]], pairs["y"].to_numpy())
        if len(revised_rows := np.setdiff1d(checked_rows, pairs["row"][is_equal])):
            raise InputError(
                f"The actual {rows.y[revised_rows[0]]:.10g} for {format_row(rows, revised_rows[0])} is "
                "none of its stored versions, and has no publication date. Pass it in actuals= (--actuals), "
                "with a column `as_of`."
            )
        new = convert_to_vintages([filter_rows(rows, observations < 0)])
    rows = replace(rows, vintages=stored.merge(new))
    return replace(rows, y=np.where(np.isnan(rows.y), np.nan, rows.with_latest_versions().y))
