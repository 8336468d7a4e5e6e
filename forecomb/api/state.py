"""The state of a fitted `Combiner`."""

from dataclasses import dataclass

import numpy as np

from forecomb.data.panel import Panel
from forecomb.pipeline.fitted import FittedPipeline
from forecomb.tables.schema import TableSchema


@dataclass(frozen=True)
class CombinerState:
    pipeline: FittedPipeline
    schema: TableSchema
    pending_rows: Panel
    """The forecasts without an actual yet, and the actuals without a forecast yet."""
    unassigned_actuals: Panel | None = None
    """The actuals of the series that have no forecast yet, and so are not series of the history."""

    def describe(self) -> str:
        """Return the size and the end of the history, and the number of pending rows."""
        pipeline, schema = self.pipeline, self.schema
        row_count = sum(chunk.n_rows for chunk in pipeline.chunks)
        history = f"{row_count:,} row(s) of {pipeline.last_chunk.n_series:,} series"
        history += f" by {len(pipeline.last_chunk.models):,} model(s)"
        if row_count and schema.has_time:
            history += f", up to {schema.time_encoding.format_period(int(pipeline.last_periods.max()))}"
        forecast_count = np.isnan(self.pending_rows.y).sum()
        actual_count = self.pending_rows.n_rows - forecast_count
        actual_count += 0 if self.unassigned_actuals is None else self.unassigned_actuals.n_rows
        pending = f"{forecast_count:,} without an actual, {actual_count:,} without a forecast"
        return f"History: {history}\nPending rows: {pending}"
