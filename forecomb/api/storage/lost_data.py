"""Find the data that would be lost if one combiner replaced another."""

from dataclasses import dataclass

import numpy as np

from forecomb.data.matching import (
    filter_rows,
    find_lost_actuals,
    find_lost_forecasts,
    find_rows,
    has_forecast,
    is_lost,
)
from forecomb.data.merging import align_panel, build_actuals_panel, concatenate_panels
from forecomb.data.panel import Panel
from forecomb.data.vintages import Vintages
from forecomb.tables.schema import TableSchema


@dataclass(frozen=True)
class StoredData:
    """All the data of a combiner. The fields have the meanings of those of `CombinerState`."""

    schema: TableSchema
    history: Panel
    pending_rows: Panel
    unassigned_actuals: Panel | None

    def concatenate_rows(self) -> Panel:
        panels = [self.history]
        for rows in (self.pending_rows, self.unassigned_actuals):
            if rows is not None:
                panels.append(align_panel(rows, panels[-1])[0])
        return concatenate_panels(panels, in_order=False)

    def convert_raw_series(self) -> Panel:
        """Return the raw series as a panel of actuals, which is empty if there are none."""
        history, series = self.history, self.history.series
        if series is None:
            return history.take(np.zeros(0, np.int64))
        return build_actuals_panel(series.ids, series.offsets, series.ds, series.observed, history.dated)


def describe_lost_data(old: StoredData, new: StoredData) -> str | None:
    """Describe the values of `old` that `new` lacks or has changed. Return None if there are none."""
    old_rows, new_rows = _align_panels(old.concatenate_rows(), new.concatenate_rows())
    old_series, new_series = _align_panels(old.convert_raw_series(), new.convert_raw_series())
    new_forecasts = filter_rows(new_rows, has_forecast(new_rows))
    extra_keys = ["step"] if old.schema.has_cutoff else []
    is_forecast_lost = find_lost_forecasts(
        old_rows, new_forecasts, find_rows(old_rows, new_forecasts, *extra_keys)
    )
    for name, rows, mask in (
        ("forecasts", old_rows, is_forecast_lost.any(axis=0)),
        ("actuals", old_rows, find_lost_actuals(old_rows, new_rows, by_step=old.schema.has_actuals_by_step)),
        ("raw series", old_series, find_lost_actuals(old_series, new_series)),
    ):
        if mask.any():
            return f"{mask.sum():,} row(s) of {name}, first {old.schema.format_row(rows, int(mask.argmax()))}"
    if lost_count := _count_lost_versions(old.history.vintages, new.history.vintages):
        return f"{lost_count:,} published version(s) of actuals"
    return None


def _count_lost_versions(old: Vintages | None, new: Vintages | None) -> int:
    if old is None or new is None:
        return 0 if old is None else len(old.y)
    # The two results have the same keys, and differ only where `new` has changed a value.
    with_old_values, with_new_values = new.merge(old), old.merge(new)
    return len(with_old_values.y) - len(new.y) + int(is_lost(with_old_values.y, with_new_values.y).sum())


def _align_panels(first: Panel, second: Panel) -> tuple[Panel, Panel]:
    second = align_panel(second, first)[0]
    return align_panel(first, second)[0], second
