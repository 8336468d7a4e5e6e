"""Combine one pool with a `Combiner`, and return the result as rows of a submission."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from forecomb.api.combiner import Combiner
from forecomb.api.hubs.actuals import find_actuals, look_up_categories
from forecomb.api.hubs.pools import TIME_UNITS, Pool
from forecomb.api.prediction import Prediction
from forecomb.distributions.levels import RequestedLevels
from forecomb.methods.registry import Spec, get_option_names, split_spec
from forecomb.tables.hubs.categories import (
    UPPER_TAIL,
    convert_cdf_to_bins,
    list_shared_thresholds,
    raise_if_pmf_is_invalid,
    sort_ids,
)
from forecomb.tables.hubs.files import list_labels, remove_unused_labels
from forecomb.tables.hubs.model_output import compute_forecast_indices
from forecomb.tables.hubs.target_data import TargetData
from forecomb.tables.options import TableOptions

logger = logging.getLogger("forecomb")

_SUPPORT_BOUNDS = ["0", "1"]


class PoolResult(NamedTuple):
    rows: pd.DataFrame
    """The task ids with `output_type_id` and `value`; for samples, with each `model_id` and its `weight`."""
    weights: pd.DataFrame
    has_actuals: bool


@dataclass(frozen=True)
class PoolCombiner:
    method: Spec
    method_options: Mapping[str, Any]
    table_options: TableOptions
    data_sets: Sequence[TargetData]

    def combine(self, pool: Pool) -> PoolResult:
        match pool.output_type:
            case "mean" | "median":
                rows, prediction = self._combine_points(pool)
            case "quantile":
                rows, prediction = self._combine_quantiles(pool)
            case "pmf":
                rows, prediction = self._combine_pmf(pool)
            case "cdf":
                rows, prediction = self._combine_cdf(pool)
            case _:
                rows, prediction = self._compute_sample_weights(pool)
        history = prediction.pipeline.history
        logger.info(
            f"Combined {pool.name}: {len(history.models)} model(s), {history.n_rows:,} scored task(s)."
        )
        weights = prediction.build_weight_table().astype({"unique_id": str})
        return PoolResult(
            rows, weights.assign(**pool.target, output_type=pool.output_type), history.n_rows > 0
        )

    def _combine_points(self, pool: Pool) -> tuple[pd.DataFrame, Prediction]:
        # Squared error is minimized by the mean, and the default loss by the median.
        options = split_spec(self.method, self.method_options)[1]
        learns_mean = pool.output_type == "mean" and "loss" in get_option_names(
            self.method, self.method_options
        )
        defaults = {"loss": "squared"} if learns_mean and not {"loss", "metric"} & options.keys() else {}
        prediction = self._predict(pool, probabilities=False, **defaults)
        return _attach_tasks(pool, prediction.build_frame().assign(output_type_id="")), prediction

    def _combine_quantiles(self, pool: Pool) -> tuple[pd.DataFrame, Prediction]:
        task_ids, submitted = pool.hub_round.group.task_ids, pool.rows[pool.is_current]
        inner = pool.with_rows(pool.rows[~pool.rows["output_type_id"].isin(_SUPPORT_BOUNDS)])
        labels = sort_ids(list_labels(inner.rows["output_type_id"][inner.is_current]))
        prediction = self._predict(inner)
        prediction = prediction.request_levels(RequestedLevels(quantiles=_round_levels(labels)))
        result = prediction.build_frame()
        label_by_level = dict(zip(_round_levels(labels), labels, strict=True))
        rows = _attach_tasks(pool, result.assign(output_type_id=result["output_type_id"].map(label_by_level)))
        # Every level that a member gave is written. No score evaluates the levels 0 and 1, so they are the
        # medians of the members' values, widened to contain the other quantiles.
        key_names = [*task_ids, "output_type_id"]
        medians = submitted.astype(dict.fromkeys(key_names, str)).groupby(key_names)["value"].median()
        medians = medians.rename("median").reset_index()
        rows = medians.merge(rows, how="left")
        by_task = rows.groupby(task_ids)["value"]
        for label, select, extreme in (("0", np.fmin, "min"), ("1", np.fmax, "max")):
            bounds = select(rows["median"], by_task.transform(extreme))
            rows["value"] = rows["value"].mask(rows["output_type_id"] == label, bounds)
        return rows.drop(columns="median"), prediction

    def _combine_pmf(self, pool: Pool) -> tuple[pd.DataFrame, Prediction]:
        submitted = set(list_labels(pool.rows["output_type_id"][pool.is_current]))
        categories = [label for label in pool.specification.id_labels if label in submitted]
        raise_if_pmf_is_invalid(pool.rows)
        forecast_index = compute_forecast_indices(pool.rows)
        # An earlier round with other categories is not comparable.
        is_foreign = ~pool.rows["output_type_id"].isin(categories)
        pool = pool.with_rows(pool.rows[~is_foreign.groupby(forecast_index).transform("any").to_numpy()])
        return self._combine_categories(pool, categories, is_ordered=pool.metadata.has_ordered_categories)

    def _combine_cdf(self, pool: Pool) -> tuple[pd.DataFrame, Prediction]:
        thresholds = list_shared_thresholds(pool.rows[pool.is_current], pool.specification.id_labels)
        bins = pool.with_rows(convert_cdf_to_bins(pool.rows, thresholds))
        return self._combine_categories(bins, [*thresholds, UPPER_TAIL], is_ordered=True)

    def _combine_categories(
        self, pool: Pool, categories: list[str], *, is_ordered: bool
    ) -> tuple[pd.DataFrame, Prediction]:
        prediction = self._predict(
            pool,
            categories,
            **({"categories": categories} if is_ordered else {}),
        )
        return _attach_tasks(pool, prediction.build_frame()), prediction

    def _compute_sample_weights(self, pool: Pool) -> tuple[pd.DataFrame, Prediction]:
        prediction = self._predict(pool)
        models, weights = prediction.rows.models, prediction.blend.weights
        columns = {"model_id": np.repeat(models, weights.shape[1]), "combined": weights.ravel()}
        result = prediction.table.build_row_frame(np.tile(prediction.source_rows, len(models)), columns)
        return _attach_tasks(pool, result).rename(columns={"value": "weight"}), prediction

    def _predict(self, pool: Pool, observable: Sequence[str] = (), **options: Any) -> Prediction:
        """Fit on `pool` and prepare its current round. `observable` lists the categories of a pmf or cdf."""
        table = pool.keys.assign(model=pool.rows["model_id"].array, value=pool.rows["value"].array)
        table["output_type"] = pd.Categorical(["pmf" if observable else pool.output_type]).repeat(len(table))
        if pool.output_type not in ("mean", "median"):
            table["output_type_id"] = remove_unused_labels(pool.rows["output_type_id"]).array
        options |= {"id_col": "unique_id", "time_col": "ds", "model_col": "model", "value_col": "value"}
        delay = self.table_options.delay
        if pool.is_dated:
            # A hub asks for the period of its issue date only if that actual is not published yet.
            delay = int((pool.periods <= pool.issue_dates).any()) if delay is None else delay
            freq = self.table_options.freq or TIME_UNITS.get(pool.metadata.time_unit or "")
            options |= {"cutoff_col": "reference_date", "delay": delay, "freq": freq}
        current_table = table[pool.is_current]
        actuals = find_actuals(pool, self.data_sets, delay or 0, observable)
        if actuals is None or observable:
            table["y"], actuals = np.nan if actuals is None else look_up_categories(pool, actuals), None
        # Naming the models turns off the inference that a column is not a forecast.
        combiner = Combiner(self.method, models=list_labels(table["model"]), **self.method_options, **options)
        return combiner.fit(table, actuals=actuals).prepare_prediction(current_table)


def _round_levels(labels: Sequence[str]) -> tuple[float, ...]:
    return tuple(round(float(label), 10) for label in labels)


def _attach_tasks(pool: Pool, result: pd.DataFrame) -> pd.DataFrame:
    """Replace the keys in the `result` of a `Combiner` with the hub's task ids."""
    tasks = pool.current_tasks.loc[pd.MultiIndex.from_arrays([result["unique_id"].astype(str), result["ds"]])]
    labels = {
        name: result[name].astype(str).to_numpy() for name in ("output_type_id", "model_id") if name in result
    }
    return tasks.reset_index(drop=True).assign(**labels, value=result["combined"].to_numpy())
