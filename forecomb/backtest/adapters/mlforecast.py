"""An `MLForecast` object as a global model."""

import copy
import re
from typing import Any

import numpy as np
import pandas as pd
from mlforecast.target_transforms import BaseTargetTransform, GlobalSklearnTransformer
from utilsforecast.processing import make_future_dataframe

from forecomb.arrays import Ints, compute_segment_indices
from forecomb.backtest.adapters.timestamps import TimeFormat, get_local_periods, infer_time_format
from forecomb.backtest.forecaster import Forecaster, Forecasts
from forecomb.data.series import Series

# LightGBM rejects feature names that contain JSON syntax.
_INVALID_NAME_CHARACTERS = re.compile(r'[\[\]{}":,]')


class MLForecaster(Forecaster):
    """Fits an `MLForecast` that has one estimator on its own features and the known and static covariates."""

    adapter_revision = 2

    def __init__(self, model: Any) -> None:
        self.model = copy.deepcopy(model)
        features = model.ts
        target_transforms = features.target_transforms or ()
        difference_order = sum(sum(getattr(transform, "differences", ())) for transform in target_transforms)
        self.min_length = max([*features.lags, *features.lag_transforms], default=1) + difference_order

        lag_transforms = [transform for group in features.lag_transforms.values() for transform in group]
        self.grouping_columns = {
            column
            for transform in lag_transforms
            for option in ("groupby", "partition_by")
            for column in getattr(transform, option, None) or ()
        }
        has_global_transform = any(getattr(transform, "global_", False) for transform in lag_transforms)
        self.has_pooled_lag_transforms = has_global_transform or bool(self.grouping_columns)
        # These receive the whole data frame, and mlforecast fits them again on the context of each forecast.
        frame_transforms = [step for step in target_transforms if isinstance(step, BaseTargetTransform)]
        self.aggregates_series = self.has_pooled_lag_transforms or bool(frame_transforms)
        has_custom_transform = any(type(step) is not GlobalSklearnTransformer for step in frame_transforms)
        self.needs_original_periods = bool(features.date_features) or has_custom_transform
        self.reserved_names = {"unique_id", "ds", "y", *features.features}

    def fit(self, training: Series, horizon: int, levels: tuple[float, ...], seed: int) -> Forecaster:
        features = self.model.ts
        # Consecutive integers suit every calendar, so they replace the periods unless a feature reads those.
        self.time_format = TimeFormat(freq=1)
        if self.needs_original_periods:
            self.time_format = infer_time_format(training, features.freq, features.date_features)
        features.freq = self.time_format.freq
        features.date_features = [self.time_format.adapt_feature(name) for name in features.date_features]
        training = training.select(self._find_usable_series(training))
        static_features = list(self._get_static_columns(training))
        # Validation would reject holidays and daylight saving time, at which `Series` has no missing period.
        self.model.fit(self._build_frame(training), static_features=static_features, validate_data=False)
        return self

    def predict(self, context: Series, horizon: int, levels: tuple[float, ...]) -> Forecasts:
        forecasts = np.full((len(context), horizon), np.nan)
        usable_indices = self._find_usable_series(context)
        if not len(usable_indices):
            return Forecasts(forecasts)
        context = context.select(usable_indices)
        has_missing_features = np.zeros(len(context), bool)

        def fill_missing_features(features: Any) -> Any:
            """Keep a series that is too short for a rolling window from failing the other series."""
            has_missing_features[pd.isna(features.to_numpy()).any(axis=1)] = True
            if not has_missing_features.any():
                return features
            return features.fill_nan(0).fill_null(0) if self.time_format.is_polars else features.fillna(0)

        result = self.model.predict(
            horizon,
            before_predict_callback=fill_missing_features,
            new_df=self._build_frame(context),
            X_df=self._build_future_frame(context, horizon),
        )
        (estimator_name,) = self.model.models
        forecasts[usable_indices] = result[estimator_name].to_numpy().reshape(-1, horizon)
        forecasts[usable_indices[has_missing_features]] = np.nan
        return Forecasts(forecasts)

    def _find_usable_series(self, series: Series) -> Ints:
        """Return the indices of the series that mlforecast accepts."""
        indices = np.flatnonzero(series.lengths >= self.min_length)
        if self.has_pooled_lag_transforms and len(indices):
            # Pooled lag transforms require all series to end at the same period.
            last_periods = self._get_periods(series)[series.offsets[indices + 1] - 1]
            indices = indices[last_periods == last_periods.max()]
        return indices

    def _get_periods(self, series: Series) -> Ints:
        """Return the period (n_values,) that mlforecast receives for each value."""
        if self.needs_original_periods:
            return get_local_periods(series)
        if self.aggregates_series and series.dated:
            # Equal dates get equal integers.
            return np.unique(get_local_periods(series), return_inverse=True)[1]
        return np.arange(len(series.y)) - series.offsets[compute_segment_indices(series.offsets) + 1]

    def _build_frame(self, series: Series) -> Any:
        series_index = compute_segment_indices(series.offsets)
        periods = self.time_format.convert_periods(self._get_periods(series))
        columns = {"unique_id": series_index, "ds": periods, "y": series.y}
        if series.covariates is not None:
            names = self._get_column_names(series.covariates.known_names, "known")
            columns |= dict(zip(names, series.covariates.known.T, strict=True))
        columns |= {name: values[series_index] for name, values in self._get_static_columns(series).items()}
        return self.time_format.make_frame(columns)

    def _build_future_frame(self, series: Series, horizon: int) -> Any:
        """Return mlforecast's `X_df`, or None if there are no known covariates."""
        covariates, time_format = series.covariates, self.time_format
        if covariates is None or not covariates.known_names:
            return None
        last_periods = time_format.convert_periods(self._get_periods(series)[series.offsets[1:] - 1])
        last_rows = time_format.make_frame({"unique_id": np.arange(len(series)), "ds": last_periods})
        keys = make_future_dataframe(last_rows["unique_id"], last_rows["ds"], time_format.freq, horizon)
        columns = {name: keys[name].to_numpy() for name in ("unique_id", "ds")}
        names = self._get_column_names(covariates.known_names, "known")
        columns |= dict(zip(names, covariates.ahead[:, :horizon].reshape(-1, len(names)).T, strict=True))
        return time_format.make_frame(columns)

    def _get_static_columns(self, series: Series) -> dict[str, Any]:
        """Return each static covariate (n_series,) by its column name, without NaN."""
        if series.covariates is None:
            return {}
        names = self._get_column_names(series.covariates.static_names, "static")
        # In a grouping column, missing values form their own group instead of joining category 0.
        return {
            name: np.nan_to_num(values, nan=-1 if name in self.grouping_columns else 0)
            for name, values in zip(names, series.covariates.static.T, strict=True)
        }

    def _get_column_names(self, names: tuple[str, ...], role: str) -> list[str]:
        """Return `names`, with `{role}_{index}` in place of each name that is reserved or invalid."""
        column_names = []
        for index, name in enumerate(names):
            is_invalid = name in self.reserved_names or _INVALID_NAME_CHARACTERS.search(name)
            must_rename = is_invalid and name not in self.grouping_columns
            column_names.append(f"{role}_{index}" if must_rename else name)
        return column_names
