"""The `Combiner`: fit once, then predict, update, inspect and save."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from forecomb.aggregation.hierarchy import read_hierarchy
from forecomb.aggregation.options import Aggregation
from forecomb.api.explanation import build_explanation
from forecomb.api.options import TABLE_OPTION_NAMES, collect_options, make_table_method, split_options
from forecomb.api.prediction import NOTHING_TO_COMBINE, Prediction, prepare_prediction
from forecomb.api.rows import attach_raw_series, find_default_rows, find_future_rows, select_observed_rows
from forecomb.api.state import CombinerState
from forecomb.api.summary import format_summary
from forecomb.api.updating import add_actuals, add_table, raise_if_scored, read_new_actuals, retune_if_grown
from forecomb.api.weights import build_current_weight_table, compute_past_weights, plot_past_weights
from forecomb.arrays import Ints
from forecomb.data.panel import Panel
from forecomb.distributions.levels import Numbers, parse_requested_levels
from forecomb.distributions.resampling import Sampling
from forecomb.errors import InputError, make_unknown_name_error, warn_about_input
from forecomb.methods.registry import Spec, get_settings
from forecomb.monitoring.monitor import Monitor, build_status_table, warn_about_alerts
from forecomb.monitoring.sample import select_sample
from forecomb.pipeline.current_weights import compute_current_blend
from forecomb.pipeline.fitted import FittedPipeline, fit_pipeline
from forecomb.tables.columns.names import format_names
from forecomb.tables.forecasts import ForecastTable, read_forecasts
from forecomb.tables.plan import UnusedReason
from forecomb.tables.schema import TableSchema

logger = logging.getLogger("forecomb")


class Combiner:
    """Learn weights from a history of forecasts and actuals, and combine new forecasts with them.

    Tables are pandas or polars frames, or the paths of files. An option left as None is inferred from the
    table or chosen from the history.

    Parameters
    ----------
    method : str, dict or object
        A name from `forecomb methods`, a "file.py:Class", a dict of `method` and its options, or an object
        with `fit` and `apply`.
    correct : bool
        False keeps `auto` from adding a correction to the weighted forecasts.
    pooling : float
        From 0, each series on its own, to 1, the same weights for all.
    temperature : float
        Lower favours the best model; higher makes the weights more uniform.
    tilt : float
        The strength of the correlations between the models, from 0 to 1.
    half_life, window : float, int
        The half-life of past losses, and the length of the rolling window, in periods.
    loss : str or function
        The loss to learn from: "absolute", "squared" (for the mean), "pinball_0.9" (for that quantile),
        "smape" or a function of `(y, forecasts)`.
    metric : str or function
        The metric that tuning minimizes: a name as in `compare`, or a function of `(y, forecast)`.
    benchmark, law, draws
        The race's benchmark ("losses" or "learned"), the law of its noise, and its number of draws.
    per_step : bool
        Whether each step of the horizon has weights of its own.
    tune : dict
        Values to try for any of the method's options, as `{"pooling": [0, 0.5, 1]}`.
    weight_bounds : dict
        A fixed weight or a pair (floor, cap) for any models, as `{"planner": (0.1, 0.5), "naive": 0.2}`.
    cumulative : bool
        Whether the result at step h is the sum of steps 1 to h, with quantiles from the errors of past sums.
    hierarchy : table
        The columns `parent` and `leaf`, which hold series ids. Each parent's forecast then equals the sum of
        its leaves' forecasts.
    id_col, time_col, cutoff_col, target_col : str
        The columns of the series (or a list), the period, the last period known when forecasting, and the
        actuals.
    horizon_col : str
        The column of periods ahead, in place of a cutoff.
    delay : int
        The periods by which the known actuals lag behind the cutoff.
    issue_date_col : str
        The column of dates on which the forecasts were made. A version of an actual counts from its `as_of`
        date on. By default the issue date is the cutoff, before any `delay`.
    models : list of str
        The models to combine; by default all that are found.
    model_col, value_col, quantile_col : str
        In a long table, the columns of the models' names, their forecasts and the forecasts' probabilities.
    category_col : str
        The column of categories. The forecasts are then their probabilities, and the actual is a category.
    categories : list
        All the categories in their order. Without it, they are unordered.
    probabilities : bool
        Whether the forecasts are probabilities that the actual is 1. By default they are if all actuals are 0
        or 1 and all forecasts lie in [0, 1], unless a name such as `sales` or `Croston` indicates demand.
    sample_col : str
        In a long table, the column that labels each model's sample paths.
    interval_width : float
        The percent between bounds such as `yhat_lower` and `yhat_upper`; by default the library's, or 80.
    target : str
        In a forecast hub's table, the target to combine.
    group_col, importance_col : str
        The columns of each series' group, within which weights are pooled, and of its weight in pooled
        statistics.
    context_cols : list of str
        Columns known at the cutoff, such as holidays or prices, on which the weights, the correction and the
        interval widths may depend.
    losses : bool
        Whether the history holds losses in place of forecasts and actuals.
    freq : str
        The length of a period, as a pandas frequency.
    shared_calendar : bool
        Whether an integer period is the same time in every series. If not, series are aligned by their ends.
    fill : float or str
        The value of the periods that the raw `series` lack, such as 0, or "bridge".
    missing_codes : float, list of float or "none"
        The numbers that stand for a missing value in `series`. By default, codes such as -999 are detected.
    dayfirst, date_format, decimal, sheet, encoding
        The format of a file: the order of day and month, or the dates' whole format; the decimal mark;
        the sheet; and the text encoding.
    **options
        Any other option of the method, such as `trim`.

    Examples
    --------
    >>> import pandas as pd, forecomb
    >>> history = pd.DataFrame({"y": [10, 12, 14], "ann": [10, 13, 14], "bob": [14, 9, 18]})
    >>> combiner = forecomb.Combiner("best").fit(history)
    >>> combiner.predict(pd.DataFrame({"ann": [16], "bob": [20]}))["combined"].tolist()
    [16.0]
    """

    def __init__(
        self,
        method: Spec = "auto",
        *,
        correct: bool | None = None,
        pooling: float | None = None,
        temperature: float | None = None,
        tilt: float | None = None,
        half_life: float | None = None,
        window: int | None = None,
        loss: Any = None,
        metric: Any = None,
        benchmark: str | None = None,
        law: Any = None,
        draws: int | None = None,
        per_step: bool | None = None,
        tune: Mapping[str, Sequence[Any]] | None = None,
        weight_bounds: Mapping[str, Any] | None = None,
        cumulative: bool | None = None,
        hierarchy: Any = None,
        id_col: str | Sequence[str] | None = None,
        time_col: str | None = None,
        cutoff_col: str | None = None,
        horizon_col: str | None = None,
        delay: int | None = None,
        issue_date_col: str | None = None,
        target_col: str | None = None,
        models: Sequence[str] | None = None,
        model_col: str | None = None,
        value_col: str | None = None,
        quantile_col: str | None = None,
        category_col: str | None = None,
        categories: Sequence[Any] | None = None,
        probabilities: bool | None = None,
        sample_col: str | None = None,
        interval_width: float | None = None,
        target: str | None = None,
        group_col: str | None = None,
        importance_col: str | None = None,
        context_cols: Sequence[str] | None = None,
        losses: bool | None = None,
        freq: str | None = None,
        shared_calendar: bool | None = None,
        fill: float | str | None = None,
        missing_codes: float | Sequence[float] | str | None = None,
        dayfirst: bool | None = None,
        date_format: str | None = None,
        decimal: str | None = None,
        sheet: str | int | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> None:
        self.method, self.options = method, collect_options(locals())
        table_options, method_options = split_options(self.options)
        # Invalid options are reported here, and not only by `fit`.
        make_table_method(method, method_options, table_options)
        if hierarchy is not None:
            self.options["hierarchy"] = read_hierarchy(hierarchy)
        Aggregation.from_options(self.options)
        self._state: CombinerState | None = None
        self._default_table: ForecastTable | None = None
        self._last_prediction: Prediction | None = None
        self._checksums_by_path: Mapping[str, tuple[int, ...]] = {}

    def __repr__(self) -> str:
        return f"Combiner({', '.join([repr(self.method), *(f'{k}={v!r}' for k, v in self.options.items())])})"

    def fit(
        self,
        history: Any,
        *,
        actuals: Any = None,
        series: Any = None,
        season_length: Any = None,
        **columns: Any,
    ) -> Self:
        """Tune the unset hyperparameters and learn the weights. Return the combiner.

        Parameters
        ----------
        history : table
            Past forecasts with their actuals. Its last rows may have no actual yet. A dict or a directory
            may hold a table for each model.
        actuals : table
            The actuals, if the history has none: a row per series, period and any `as_of` date.
        series : table
            The raw series, for scales and features.
        season_length : int or list of int
            The seasonal periods of `series`.
        **columns
            More of the table's options, as in `Combiner`.
        """
        if invalid_names := columns.keys() - TABLE_OPTION_NAMES:
            raise make_unknown_name_error("table option", min(invalid_names), TABLE_OPTION_NAMES)
        table_options, method_options = split_options(self.options | columns)
        table = read_forecasts(history, table_options, actuals=actuals)
        schema = table.schema
        observed_rows = attach_raw_series(
            select_observed_rows(table.panel, schema), schema, series, season_length
        )
        pending_rows = table.panel.take(np.flatnonzero(np.isnan(table.panel.y) & table.has_time))
        pipeline = fit_pipeline(make_table_method(self.method, method_options, table_options), observed_rows)
        self._state = CombinerState(pipeline, schema, pending_rows)
        self.options = self.options | columns
        self._default_table = table if len(find_default_rows(table)) else None
        self._last_prediction = None
        self._checksums_by_path = {}
        return self

    def update(
        self,
        new_rows: Any = None,
        *,
        actuals: Any = None,
        series: Any = None,
        season_length: Any = None,
        hierarchy: Any = None,
        retune: bool = True,
        overwrite: bool = False,
    ) -> Self:
        """Add further forecasts, their actuals, or both. Return the combiner.

        Rows that are already stored change nothing, and a revised actual or pending forecast replaces the
        old one. Forecasts and actuals may arrive in either order. Alerts, as in `get_status`, give a warning.

        Parameters
        ----------
        new_rows : table
            In the format of the history, but it may lack the actuals or the forecasts. New series and models
            may appear.
        actuals, series, season_length
            As in `fit`.
        hierarchy : table
            A hierarchy to replace the stored one, such as one with the new series.
        retune : bool
            Whether the unset hyperparameters are tuned again once the history has grown by half.
        overwrite : bool
            Whether a forecast may replace a stored one whose actual is known. By default that is an error.
        """
        state, table, replaced_forecasts = self._get_state(), None, None
        if new_rows is None and ((actuals is None and hierarchy is None) or series is not None):
            raise InputError("Give new_rows to add, or actuals alone.")
        options = (
            self.options if hierarchy is None else self.options | {"hierarchy": read_hierarchy(hierarchy)}
        )
        Aggregation.from_options(options)
        if new_rows is None and actuals is None:
            self.options = options
            return self
        last_periods = state.pipeline.last_periods
        if new_rows is not None:
            # New models may join, unless the user passed `models`.
            models = None if self.options.get("models") is None else state.schema.options.models
            table = read_forecasts(new_rows, state.schema.plan.with_options(models=models), partial=True)
            logger.info(table.description)
        if actuals is not None:
            actuals, table = read_new_actuals(state, actuals, table)
        if table is not None:
            state, replaced_forecasts = add_table(state, table, series, season_length)
        if actuals is not None:
            state = add_actuals(state, actuals)
        if replaced_forecasts is not None and not overwrite:
            raise_if_scored(replaced_forecasts, state)
        pipeline = retune_if_grown(state.pipeline) if retune else state.pipeline
        self._state = replace(state, pipeline=pipeline.ensure_fitted())
        self.options = options
        logger.info(self._state.describe())
        has_future_rows = table is not None and table.has_time and len(find_future_rows(table.panel))
        self._default_table = table if has_future_rows and actuals is None else None
        warn_about_alerts(
            self._build_monitor(checked_periods=last_periods),
            forecasts=table is not None and not np.isnan(table.panel.forecasts).all(),
            actuals=table is None or actuals is not None or not np.isnan(table.panel.y).all(),
        )
        return self

    def predict(
        self,
        forecasts: Any = None,
        *,
        level: Numbers = None,
        quantiles: Numbers = None,
        cumulative: bool | None = None,
        n_samples: int | None = None,
        seed: int = 0,
    ) -> Any:
        """Combine new forecasts. Return their keys and `combined`, in the order of their rows.

        Parameters
        ----------
        forecasts : table
            Forecasts by the history's models; by default the history's last rows that have no actual yet.
        level : float or list of float
            Prediction intervals in percent, which add columns such as `combined-lo-80` and `combined-hi-80`.
        quantiles : float or list of float
            Probabilities, which add columns such as `combined-q-10` for 0.1.
        cumulative : bool
            Overrides the combiner's `cumulative` for this call.
        n_samples, seed : int
            For a table of samples, the number of paths to draw from the weighted mixture, by default the
            largest that a model gives; and their random seed. With `level` or `quantiles`, the result has
            those instead.
        """
        requested, sampling = parse_requested_levels(level, quantiles), Sampling(n_samples, seed)
        self._last_prediction = (
            self.prepare_prediction(forecasts, cumulative=cumulative)
            .request_levels(requested)
            .request_samples(sampling)
        )
        frame = self._last_prediction.build_frame()
        self.check_prediction(self._last_prediction)
        return frame

    def check_prediction(self, prediction: Prediction) -> None:
        """Warn of the alerts among the checks of the forecasts in `prediction`."""
        warn_about_alerts(self._build_monitor(prediction.rows), forecasts=True, actuals=False)

    def get_status(self) -> Any:
        """Check the latest forecasts, pending ones included, and the latest actuals against earlier periods.

        Returns
        -------
        table
            A row per check and model: `check, model, value, threshold, is_alert`. The checks are `missing`,
            `frozen`, `zero`, `excluded`, `scale`, `error`, `bias`, `coverage` and `drift`. `model` is also
            "combined", "median", or empty for the actuals. `threshold` is NaN before 3 earlier periods.
        """
        return self._schema.convert_to_input_type(build_status_table(self._build_monitor()))

    def explain(self, forecasts: Any = None) -> Any:
        """Explain the weights, with a row for each series and each model that forecast it.

        Parameters
        ----------
        forecasts : table
            As in `predict`. With no rows to combine at all, the weights are those of `weights_`.

        Returns
        -------
        table
            `unique_id, model, weight`; the model's mean absolute `past_error` on its `n_forecasts` of that
            series; its `closest_substitute`, whose errors correlate most with its own; and the `correction`
            that is added to the series' weighted forecasts. The largest weight comes first.
        """
        if forecasts is not None or self.has_open_rows:
            return self.prepare_prediction(forecasts).explain()
        return build_explanation(self._pipeline.history, *compute_current_blend(self._pipeline), self._schema)

    def prepare_prediction(self, forecasts: Any = None, *, cumulative: bool | None = None) -> Prediction:
        """Read and align the rows that `predict` combines."""
        overrides = {} if cumulative is None else {"cumulative": cumulative}
        aggregation = Aggregation.from_options(self.options | overrides)
        pipeline, schema = self._pipeline, self._schema
        if forecasts is None:
            table = self._default_table and (self._default_table.with_hindcasts or self._default_table)
            if table is None or not len(rows := find_default_rows(table)):
                raise InputError(NOTHING_TO_COMBINE)
            return prepare_prediction(pipeline, schema, table, rows, aggregation)
        table = read_forecasts(forecasts, schema.plan, future=True)
        unknown_models = [
            name for name, reason in table.ignored.items() if reason is UnusedReason.UNKNOWN_MODEL
        ]
        if unknown_models and self.options.get("models") is None:
            warn_about_input(
                f"Ignored the columns that are not models of the history: {format_names(unknown_models)}."
            )
        return prepare_prediction(pipeline, schema, table, aggregation=aggregation)

    @property
    def has_time(self) -> bool:
        """Whether the history has a column of periods. Without one, `update` can only append rows."""
        return self._schema.has_time

    @property
    def has_open_rows(self) -> bool:
        """Whether the history ends in rows without an actual, for `predict()` to combine."""
        return self._default_table is not None and len(find_future_rows(self._default_table.panel)) > 0

    @property
    def weights_(self) -> Any:
        """The weights of the active models: `unique_id, model, weight`, and `step` with `per_step`."""
        return build_current_weight_table(self._pipeline, self._schema)

    @property
    def settings_(self) -> dict[str, Any]:
        """The method's options, given or tuned. Passing them to a new `Combiner` skips the tuning."""
        return get_settings(self._pipeline.tuned_method)

    @property
    def models_(self) -> list[str]:
        """The names of all the models in the history."""
        return list(self._pipeline.last_chunk.models)

    @property
    def left_out_(self) -> Any:
        """The outliers that the last `predict` excluded: `unique_id, ds, model, forecast`."""
        if self._last_prediction is None:
            raise InputError("Call predict first.")
        return self._last_prediction.build_outlier_table()

    def summary(self) -> str:
        """Return the role of each column, the method's settings, and the mean weights."""
        mean_weights = compute_current_blend(self._pipeline)[1].weights.mean(axis=1)
        return format_summary(self.method, self._pipeline, self._schema, mean_weights)

    def redundancy(self) -> Any:
        """Return each model's `group` of substitutes, race `credit`, `shapley` value, and `droppable`."""
        from forecomb.attribution.redundancy import analyze_redundancy

        loss = self.settings_.get("loss", "absolute")
        return self._schema.convert_to_input_type(analyze_redundancy(self._pipeline.history, loss).to_frame())

    def weight_history(self) -> Any:
        """Return the weights at every past origin, without look-ahead: `unique_id, cutoff, model, weight`."""
        pipeline, schema = self._pipeline, self._schema
        past = compute_past_weights(pipeline, schema)
        cutoff = schema.time_encoding.decode_periods(past.cutoff)
        return schema.build_weight_frame(
            past.series_index, pipeline.last_chunk.models, past.weights, cutoff=cutoff
        )

    def plot_weights(self, unique_id: Any = None, *, path: str | os.PathLike[str] | None = None) -> Any:
        """Plot one series' past weights, or their mean. Return the Matplotlib figure, saved to any `path`."""
        from forecomb.report.figures import save_figure

        figure = plot_past_weights(self._pipeline, self._schema, unique_id)
        if path is not None:
            save_figure(figure, Path(path).expanduser())
        return figure

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the combiner and its history to one file.

        Unless `overwrite` is true, it is an error if the file has changed since this combiner loaded or saved
        it, or if it holds another combiner with data that this one lacks.
        """
        from forecomb.api.saving import SavedCombiner, save_combiner

        saved = SavedCombiner(self.method, self.options, self._get_state(), self._checksums_by_path)
        self._checksums_by_path = save_combiner(Path(path).expanduser(), saved, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **user_code: Any) -> Self:
        """Open a saved combiner. Code is never stored, so pass your own `method`, `loss` or `law` again."""
        from forecomb.api.saving import load_combiner

        saved = load_combiner(Path(path).expanduser(), user_code)
        combiner = cls(saved.method, **saved.options)
        combiner._state, combiner._checksums_by_path = saved.state, saved.checksums_by_path
        return combiner

    @property
    def _pipeline(self) -> FittedPipeline:
        """The fitted pipeline. A loaded combiner is fitted on first use, since `update` may refit it."""
        state = self._get_state()
        self._state = replace(state, pipeline=state.pipeline.ensure_fitted())
        return self._state.pipeline

    @property
    def _schema(self) -> TableSchema:
        return self._get_state().schema

    def _build_monitor(self, new_rows: Panel | None = None, checked_periods: Ints | None = None) -> Monitor:
        state = self._get_state()
        sample = select_sample(
            state.pipeline, state.pending_rows, new_rows, has_cutoff=state.schema.has_cutoff
        )
        return Monitor(state.pipeline, sample, checked_periods)

    def _get_state(self) -> CombinerState:
        if self._state is None:
            raise InputError("This Combiner has not been fitted. Call fit(history) first.")
        return self._state
