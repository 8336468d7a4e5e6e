"""A hub's forecasts of periods at or before their cutoff, such as those with a negative horizon."""

from dataclasses import replace

import numpy as np

from forecomb.arrays import Ints
from forecomb.data.panel import Panel
from forecomb.tables.keys import RowKeys
from forecomb.tables.time.spacing import parse_frequency


def admit_hindcasts(panel: Panel, keys: RowKeys, freq: str | None, *, future: bool) -> tuple[Panel, Ints]:
    """Make the latest round's hindcasts step 1, so that they are combined without their own actual.

    With `future`, do so in every round. Also return the indices of those rows in the user's table.
    """
    is_admitted = panel.cutoff >= panel.ds
    if freq is None or not is_admitted.any():
        return panel, np.zeros(0, np.int64)
    if not future:
        is_admitted &= panel.issue_dates == panel.issue_dates.max()
    previous_periods = parse_frequency(freq, keys.clock).shift_timestamps(panel.ds, np.array(-1), keys.clock)
    panel = replace(
        panel,
        cutoff=np.where(is_admitted, previous_periods, panel.cutoff),
        step=np.where(is_admitted, 1, panel.step),
        issue_date=panel.issue_dates,
    )
    return panel, keys.get_table_rows(np.flatnonzero(is_admitted))
