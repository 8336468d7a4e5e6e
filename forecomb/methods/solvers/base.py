"""The base classes of methods that fit one weight vector to the errors of a series or of a group."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from forecomb.arrays import (
    BATCH_CELLS,
    Bools,
    Floats,
    Ints,
    compute_offsets,
    find_last_period_rows,
    split_into_batches,
    sum_segments,
)
from forecomb.checks import check_choice, check_count, check_flag, check_number
from forecomb.data.panel import Panel
from forecomb.engine.groups import SeriesGroups, group_series
from forecomb.engine.method import Blend, Method, normalize_weights
from forecomb.engine.outliers import (
    OutlierStatistics,
    drop_absent_models,
    drop_empty_rows,
    filter_outliers,
    find_usable_forecasts,
)
from forecomb.engine.timeline import Timeline
from forecomb.jit import kernel
from forecomb.scoring.losses import ROUNDING_RTOL
from forecomb.scoring.scales import compute_series_levels, compute_series_scales
from forecomb.threads import run_ranges

# A forecast with at least this absolute error is treated as missing, so that squared errors stay finite.
_MAX_ABSOLUTE_ERROR = 1e60
# The lower bound on a row's weight, which keeps every sum of row weights positive.
_MIN_ROW_WEIGHT = 1e-12


class ErrorBatch(NamedTuple):
    """The forecast errors of several independent problems, with their rows concatenated.

    A problem is one series or one group of series. It has at least one row, and yields one weight vector.
    """

    offsets: Ints
    """Shape (n_problems + 1,): problem p has the rows `offsets[p]:offsets[p + 1]`."""
    errors: Floats
    """Shape (n_models, n_rows): y − forecast. A missing forecast is imputed with the mean of its row."""
    is_present: Bools
    """Shape (n_models, n_rows): False where the forecast was imputed."""
    y: Floats
    """Shape (n_rows,): the actuals."""
    row_weights: Floats
    """Shape (n_rows,): the positive weight of each row in the loss."""
    available_at: Ints
    """Shape (n_rows,): when each actual was observed, ascending within a problem."""
    origins: Ints
    """Shape (n_rows,): when each row was forecast."""

    @property
    def n_problems(self) -> int:
        return len(self.offsets) - 1

    @property
    def n_models(self) -> int:
        return len(self.errors)

    @property
    def row_counts(self) -> Ints:
        """Shape (n_problems,): the number of rows."""
        return np.diff(self.offsets)

    @property
    def row_weight_sums(self) -> Floats:
        """Shape (n_problems,): the sum of `row_weights`."""
        return sum_segments(self.row_weights, self.offsets)

    @property
    def is_active(self) -> Bools:
        """Shape (n_problems, n_models): whether the model has at least one forecast."""
        if self.is_present.all():
            return np.ones((self.n_problems, self.n_models), np.bool_)
        return np.ascontiguousarray(sum_segments(self.is_present, self.offsets).T > 0)


@dataclass(frozen=True)
class SolverState:
    """The fitted state of a `WeightSolver`."""

    weights: Floats
    """Shape (n_models, n_series)."""
    intercepts: Floats
    """Shape (n_series,)."""
    series_statistics: OutlierStatistics
    """The statistics against which new forecasts are tested for outliers."""


@dataclass(frozen=True, kw_only=True)
class WeightSolver(Method[SolverState]):
    """Handles pooling, scaling, outliers and missing forecasts for a subclass that implements `solve`.

    The coefficients of a series are `(1 − pooling) · series_fit + pooling · group_fit`.
    """

    pooling: float = 0.0
    """The fraction of a series' weights that is fitted on its group, or on the panel if there are none."""
    window: int | None = None
    """The number of most recent periods to fit on. By default, all."""
    scale: str = "change"
    """What each series is divided by before pooling: its mean absolute "change" or "level"."""

    needs_forecasts = True
    allows_negative_weights: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_number("pooling", self.pooling, 0, 1)
        check_count("window", self.window)
        check_choice("scale", self.scale, ("change", "level"))

    def solve(self, batch: ErrorBatch) -> Floats:
        """Return coefficients (n_problems, n_models + 1): the weights, then the intercept.

        The weight of an inactive model must be 0.
        """
        raise NotImplementedError

    def fit(self, history: Panel) -> SolverState:
        if self.window is not None:
            history = history.take(find_last_period_rows(history.offsets, history.ds, self.window))
        filtered = filter_outliers(history)
        training_rows = drop_absent_models(drop_empty_rows(filtered))
        coefficients = self._fit_coefficients(training_rows, filtered.statistics.is_intermittent)
        weights = np.zeros((len(history.models), history.n_series))
        weights[np.isin(history.models, training_rows.models)] = coefficients[:, :-1].T
        return SolverState(weights, coefficients[:, -1].copy(), filtered.statistics)

    def apply(self, state: SolverState, rows: Panel) -> Blend:
        weights = state.weights.take(rows.owner, axis=1)
        is_usable, is_outlier = find_usable_forecasts(rows, state.series_statistics)
        incomplete_rows = np.flatnonzero(~is_usable.all(axis=0))
        if len(incomplete_rows):
            weights[:, incomplete_rows] = self._redistribute_weights(
                weights[:, incomplete_rows], is_usable[:, incomplete_rows]
            )
        intercepts = state.intercepts[rows.owner] if state.intercepts.any() else None
        return Blend.of(rows, weights, correction=intercepts, left_out=is_outlier)

    def _redistribute_weights(self, weights: Floats, is_usable: Bools) -> Floats:
        """Move the `weights` (n_models, n_rows) of unusable forecasts to the others, preserving row sums."""
        if not self.allows_negative_weights:
            return weights.sum(axis=0) * normalize_weights(weights, is_usable)
        # A uniform split imputes a missing forecast with the mean of its row, as the fit does.
        usable_weights = np.where(is_usable, weights, 0)
        missing_weight = (weights - usable_weights).sum(axis=0)
        return usable_weights + missing_weight * normalize_weights(np.ones(weights.shape), is_usable)

    def _fit_coefficients(self, history: Panel, is_intermittent: Bools) -> Floats:
        """Return coefficients (n_series, n_models + 1). A subclass may fit intermittent series separately."""
        return self._fit_partially_pooled(history)

    def _fit_partially_pooled(self, history: Panel) -> Floats:
        """Interpolate between the per-series and the group fit. A series without rows gets the group fit."""
        series_fraction = np.where(history.lengths > 0, 1 - self.pooling, 0.0)[:, None]
        coefficients = np.zeros((history.n_series, len(history.models) + 1))
        if series_fraction.any():
            coefficients += series_fraction * self._solve_per_series(history, np.ones(history.n_rows))
        if (series_fraction < 1).any():
            coefficients += (1 - series_fraction) * self._fit_fully_pooled(history)
        return coefficients

    def _fit_fully_pooled(self, history: Panel) -> Floats:
        """Return each series' group fit (n_series, n_models + 1). A group without rows gets the panel fit."""
        groups = group_series(history)
        scales = compute_series_levels(history) if self.scale == "level" else compute_series_scales(history)
        group_coefficients = self._solve_per_group(
            history, groups, groups.group_index[groups.sampled_series], scales
        )
        is_empty_group = np.bincount(groups.group_index, history.lengths, groups.group_count) == 0
        if is_empty_group.any():
            single_group = np.zeros_like(groups.sampled_series)
            group_coefficients[is_empty_group] = self._solve_per_group(history, groups, single_group, scales)[
                0
            ]
        coefficients = group_coefficients[groups.group_index]
        coefficients[:, -1] *= np.where(history.lengths > 0, scales, 0)
        return coefficients

    def _solve_per_group(
        self, history: Panel, groups: SeriesGroups, group_indices: Ints, scales: Floats
    ) -> Floats:
        """Merge the sampled series of each group into one scaled series, and solve it.

        `group_indices` has one entry per sampled series, and `scales` one per series of `history`.
        """
        sample = history.select(groups.sampled_series)
        timeline = Timeline.from_history(sample)
        available_at, origins = timeline.get_availability_times(sample), timeline.get_origins(sample)
        row_order = np.lexsort((available_at, group_indices[sample.owner]))
        series_indices = sample.owner[row_order]
        row_scales = scales[groups.sampled_series][series_indices]
        merged = Panel(
            ids=np.arange(groups.group_count),
            models=sample.models,
            offsets=compute_offsets(np.bincount(group_indices[series_indices], minlength=groups.group_count)),
            ds=available_at[row_order],
            cutoff=origins[row_order],
            step=sample.step[row_order],
            y=sample.y[row_order] / row_scales,
            forecasts=sample.forecasts.take(row_order, axis=1) / row_scales,
        )
        row_weights = groups.sample_weights[series_indices] / (groups.sample_weights.max(initial=0) or 1)
        return self._solve_per_series(merged, np.maximum(row_weights, _MIN_ROW_WEIGHT))

    def _solve_per_series(self, panel: Panel, row_weights: Floats) -> Floats:
        """Call `solve` on batches of series, in parallel. A series without rows gets uniform weights."""
        n_models = len(panel.models)
        coefficients = np.zeros((panel.n_series, n_models + 1))
        coefficients[:, :-1] = 1 / n_models
        nonempty_series = np.flatnonzero(panel.lengths)
        offsets = np.r_[panel.offsets[nonempty_series], panel.offsets[-1]]

        def solve_range(start: int, stop: int) -> None:
            batch = _build_error_batch(panel, row_weights, offsets[start : stop + 1])
            coefficients[nonempty_series[start:stop]] = self.solve(batch)

        cell_counts = n_models * (np.diff(offsets) + n_models)
        run_ranges(solve_range, split_into_batches(cell_counts, BATCH_CELLS))
        return coefficients


@dataclass(frozen=True, kw_only=True)
class LossSolver(WeightSolver):
    """A solver that minimizes either absolute or squared error."""

    loss: str | None = None
    """Either "absolute" or "squared". By default, squared for intermittent series and absolute for others."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("loss", self.loss or "absolute", ("absolute", "squared"))

    def _fit_coefficients(self, history: Panel, is_intermittent: Bools) -> Floats:
        if self.loss is not None or not is_intermittent.any():
            return self._fit_partially_pooled(history)
        # On intermittent demand, absolute error is minimized by a forecast of 0.
        is_intermittent_row = is_intermittent[history.owner]
        intermittent_rows = history.take(np.flatnonzero(is_intermittent_row))
        smooth_rows = history.take(np.flatnonzero(~is_intermittent_row))
        return np.where(
            is_intermittent[:, None],
            replace(self, loss="squared")._fit_partially_pooled(intermittent_rows),
            self._fit_partially_pooled(smooth_rows),
        )


@dataclass(frozen=True, kw_only=True)
class ShrinkageSolver(WeightSolver):
    """A solver whose weights may be negative, and so need shrinkage to be stable on few rows."""

    shrink: bool = True
    """Whether to shrink the weights toward the inverse-MSE weights. The effect decays as rows are added."""

    allows_negative_weights = True
    combines_quantiles = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("shrink", self.shrink)


def append_zero_intercept(weights: Floats) -> Floats:
    """Convert `weights` (n_problems, n_models) to coefficients (n_problems, n_models + 1)."""
    return np.column_stack([weights, np.zeros(len(weights))])


def _build_error_batch(panel: Panel, row_weights: Floats, offsets: Ints) -> ErrorBatch:
    """Build the batch of the consecutive nonempty series of `panel` that `offsets` delimits."""
    rows = slice(offsets[0], offsets[-1])
    shape = len(panel.models), rows.stop - rows.start
    batch = ErrorBatch(
        offsets=offsets - rows.start,
        errors=np.empty(shape),
        is_present=np.empty(shape, np.bool_),
        y=panel.y[rows],
        row_weights=row_weights[rows],
        available_at=panel.ds[rows],
        origins=panel.cutoff[rows],
    )
    _fill_errors(panel.forecasts, rows.start, batch)
    return batch


@kernel
def _fill_errors(forecasts: Floats, first_row: int, batch: ErrorBatch) -> None:
    """Fill `batch.errors` and `batch.is_present` from the columns of `forecasts` from `first_row` on."""
    y, errors, is_present = batch.y, batch.errors, batch.is_present
    n_models, n_rows = errors.shape
    missing_count = 0
    for model in range(n_models):
        model_forecasts = forecasts[model, first_row:]
        for row in range(n_rows):
            error = y[row] - model_forecasts[row]
            is_present[model, row] = abs(error) < _MAX_ABSOLUTE_ERROR
            errors[model, row] = 0.0 if abs(error) <= ROUNDING_RTOL * abs(y[row]) else error
            missing_count += not is_present[model, row]
    if not missing_count:
        return
    for row in range(n_rows):
        error_sum, present_count = 0.0, 0
        for model in range(n_models):
            if is_present[model, row]:
                error_sum += errors[model, row]
                present_count += 1
        for model in range(n_models):
            if not is_present[model, row]:
                errors[model, row] = error_sum / max(present_count, 1)
