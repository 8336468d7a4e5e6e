"""Forecasts of many series by many models, as flat arrays."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forecomb.arrays import Floats, Ints, compute_offsets, compute_segment_indices, concatenate_ranges
from forecomb.data.forecast_types import (
    BINARY_FORECASTS,
    CategoricalForecasts,
    ComponentForecasts,
    ForecastType,
    LossMatrix,
    PointForecasts,
    QuantileForecasts,
    SampleForecasts,
)
from forecomb.data.series import Series
from forecomb.data.vintages import Vintages


@dataclass(frozen=True)
class Panel:
    """Rows `offsets[i]:offsets[i + 1]` belong to series i, ordered by `ds` and then by `cutoff`.

    A series may have no rows. Per-row arrays have the shape (n_rows,). All arrays are C-contiguous and
    read-only by convention.
    """

    ids: NDArray
    models: tuple[str, ...]
    """Sorted, so that results do not depend on the order of the input columns."""
    offsets: Ints
    ds: Ints
    """The forecast period: an integer, or nanoseconds since 1970 when `dated`."""
    cutoff: Ints
    """The last period whose actual was available to the forecaster, in the units of `ds` and below it."""
    step: Ints
    """1 for the first period after the cutoff."""
    y: Floats
    """The actual, NaN where it is not known."""
    forecasts: Floats
    """Shape (n_models, n_rows), NaN where a model gave no forecast."""
    dated: bool = False
    forecast_type: ForecastType = field(default_factory=PointForecasts)
    levels: tuple[float, ...] = ()
    """The probabilities of `quantiles`, ascending."""
    quantiles: Floats | None = None
    """Shape (n_levels, n_models, n_rows), NaN where a model gave none. None without `levels`."""
    groups: NDArray | None = None
    """Shape (n_series,): the label of the group within which weights are pooled."""
    importance: Floats | None = None
    """Shape (n_series,): each series' weight in pooled statistics and scores."""
    series: Series | None = None
    """The raw series in the order of `ids`, for scales and features."""
    issue_date: Ints | None = None
    """The date on which each row was forecast, in the units of `ds`. None stands for `cutoff`."""
    vintages: Vintages | None = None
    """Every version of the actuals, if they have publication dates. `y` then holds the latest."""
    components: Floats | None = None
    """Shape (n_components, n_models, n_rows), NaN where a model gave none. Set for `ComponentForecasts`."""
    context: Floats | None = None
    """Shape (n_context_columns, n_rows): the values known at each row's cutoff, encoded by `data.context`."""

    @property
    def n_series(self) -> int:
        return len(self.ids)

    @property
    def n_rows(self) -> int:
        return len(self.ds)

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def issue_dates(self) -> Ints:
        return self.cutoff if self.issue_date is None else self.issue_date

    @property
    def holds_losses(self) -> bool:
        return isinstance(self.forecast_type, LossMatrix)

    @property
    def holds_distributions(self) -> bool:
        return isinstance(self.forecast_type, QuantileForecasts | SampleForecasts)

    @property
    def holds_samples(self) -> bool:
        return isinstance(self.forecast_type, SampleForecasts)

    @property
    def holds_probabilities(self) -> bool:
        return isinstance(self.forecast_type, CategoricalForecasts)

    @property
    def holds_binary_probabilities(self) -> bool:
        return self.forecast_type == BINARY_FORECASTS

    @property
    def component_labels(self) -> tuple[str | int, ...]:
        return self.forecast_type.labels if isinstance(self.forecast_type, ComponentForecasts) else ()

    @cached_property
    def owner(self) -> Ints:
        """The series index of each row."""
        return compute_segment_indices(self.offsets)

    def get_probabilities(self) -> Floats:
        """Return the `components` of a panel that `holds_probabilities`."""
        assert self.components is not None and self.holds_probabilities
        return self.components

    def points(self) -> Self:
        """Return the panel without its quantiles and components."""
        if self.quantiles is None and self.components is None:
            return self
        forecast_type = self.forecast_type if self.holds_losses else PointForecasts()
        return replace(self, forecast_type=forecast_type, levels=(), quantiles=None, components=None)

    def summarize_samples(self) -> Self:
        """Return the panel with any samples reduced to their quantiles."""
        return (
            replace(self, forecast_type=QuantileForecasts(), components=None) if self.holds_samples else self
        )

    def at_level(self, level: float) -> Self:
        """Return a panel of point forecasts that are the quantiles at `level`, one of `levels`."""
        assert self.quantiles is not None
        return replace(self.points(), forecasts=self.quantiles[self.levels.index(level)])

    def take(self, rows: Ints) -> Self:
        """Return the rows at the ascending indices `rows`. Every series keeps its index."""
        return self.with_rows(rows, np.searchsorted(rows, self.offsets))

    def select(self, indices: Ints) -> Self:
        """Return the series at `indices`, in that order."""
        lengths = self.lengths[indices]
        return self.with_series(indices).with_rows(
            concatenate_ranges(self.offsets[indices], lengths), compute_offsets(lengths)
        )

    def with_series(self, indices: Ints) -> Self:
        """Select the per-series fields at `indices`. Call `with_rows` next to select matching rows."""
        return replace(
            self,
            ids=self.ids[indices],
            groups=None if self.groups is None else self.groups[indices],
            importance=None if self.importance is None else self.importance[indices],
            series=None if self.series is None else self.series.select(indices),
        )

    def with_rows(self, rows: Ints, offsets: Ints) -> Self:
        """Return the rows at any indices `rows`, assigned to the series by `offsets`."""
        return replace(
            self,
            offsets=offsets,
            ds=self.ds[rows],
            cutoff=self.cutoff[rows],
            step=self.step[rows],
            y=self.y[rows],
            forecasts=self.forecasts.take(rows, axis=-1),
            quantiles=None if self.quantiles is None else self.quantiles.take(rows, axis=-1),
            components=None if self.components is None else self.components.take(rows, axis=-1),
            issue_date=None if self.issue_date is None else self.issue_date[rows],
            context=None if self.context is None else self.context.take(rows, axis=-1),
        )

    def with_first_releases(self) -> Self:
        """Return the panel with the first version of each actual as `y`."""
        return self if self.vintages is None else self._with_values(self.vintages.first_release_values)

    def with_latest_versions(self) -> Self:
        """Return the panel with the last version of each actual as `y`."""
        return self if self.vintages is None else self._with_values(self.vintages.get_values_as_of())

    def _with_values(self, values_by_observation: Floats) -> Self:
        assert self.vintages is not None
        return replace(
            self, y=values_by_observation[self.vintages.find_observations(self.ids, self.owner, self.ds)]
        )


def get_interval_levels(percent: float) -> tuple[float, float]:
    """Return the probabilities of a central interval's bounds: 0.1 and 0.9 for `percent=80`."""
    return round(0.5 - percent / 200, 10), round(0.5 + percent / 200, 10)


def find_interval_percents(levels: tuple[float, ...]) -> list[float]:
    """Return the central intervals, in percent and ascending, that have both bounds among `levels`."""
    percents = (round(200 * level - 100, 8) for level in levels if level > 0.5)
    return [percent for percent in percents if get_interval_levels(percent)[0] in levels]
