"""Adds covariates to windows: their estimated effects are subtracted, and their values become features."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from forecomb.arrays import Floats, Ints
from forecomb.backtest.learners.effects import (
    CoefficientPrior,
    build_normal_equations,
    fit_coefficient_prior,
)
from forecomb.backtest.learners.encoding import CovariateEncoder, fit_encoder
from forecomb.backtest.learners.leading_indicators import estimate_lags, estimate_persistence
from forecomb.backtest.learners.numerics import Float32s, compute_nanmean, divide_or_zero
from forecomb.backtest.learners.windows import (
    MIN_CONTEXT_LENGTH,
    WindowConfig,
    WindowExtractor,
    Windows,
    select_season_lengths,
)
from forecomb.data.covariates import Covariates
from forecomb.data.series import Series
from forecomb.errors import InputError

# See the package docstring for the origin of these settings.
_MAX_PRIOR_SERIES_COUNT = 2000  # The prior is fitted to at most this many series
_MAX_PRIOR_VALUE_COUNT = 2_000_000  # and this many window values.
_MAX_LAG = 12  # A past-only covariate may lead by this many periods, or by the horizon if that is longer.
_MAX_LAG_TEST_SERIES_COUNT = 200  # Lags are tested on at most this many series,
_MAX_LAG_TEST_LENGTH = 256  # and on this many latest values of each, or four times the longest lag.
_RECENT_VALUE_COUNT = 3  # The number of latest values of a past-only covariate that are features.
_MIN_CALENDAR_CYCLE_COUNT = 4  # A calendar covariate is used once it has completed this many cycles.


@dataclass(frozen=True)
class CovariateModel:
    """The encoders, lags and coefficient prior that were fitted to the covariates of a training panel."""

    names_by_role: tuple[tuple[str, ...], ...]
    known_encoder: CovariateEncoder
    calendar_encoder: CovariateEncoder
    past_encoder: CovariateEncoder
    static_encoder: CovariateEncoder
    lags: Ints
    """The number of periods by which each past-only column leads the series, at least 1."""
    autocorrelations: Floats
    """The AR(1) coefficient with which each past-only column is extrapolated after the origin."""
    prior: CoefficientPrior | None = None


class CovariateWindowExtractor(WindowExtractor):
    """Extracts windows from which the covariates' effects are subtracted."""

    def __init__(self, series: Series, config: WindowConfig, model: CovariateModel) -> None:
        super().__init__(series, config)
        self._model = model
        covariates, horizon = series.covariates, config.horizon
        if (
            covariates is None
            or _get_names_by_role(covariates) != model.names_by_role
            or covariates.ahead.shape[1] < horizon
        ):
            raise InputError(f"`series` lacks the covariates used in training, for horizon={horizon}.")
        # Append `horizon` rows to each series, for the periods after its end.
        insertion_rows = np.repeat(series.offsets[1:], horizon)
        ahead = covariates.ahead[:, :horizon].reshape(len(insertion_rows), covariates.known.shape[1])
        known = np.insert(covariates.known, insertion_rows, ahead, axis=0)
        self._known = model.known_encoder.transform(known)
        self._calendar = model.calendar_encoder.transform(known)
        self._past = model.past_encoder.transform(np.insert(covariates.past, insertion_rows, np.nan, axis=0))
        self._static = model.static_encoder.transform(covariates.static)
        self.values_per_window += config.lookback // 4 * (len(model.known_encoder) + len(model.past_encoder))

    def extract_windows(self, indices: Ints, lengths: Ints) -> Windows:
        windows, model, lookback = (
            super().extract_windows(indices, lengths),
            self._model,
            self.config.lookback,
        )
        known, past = self.extract_covariates(indices, lengths)
        regressors = _build_regressors(model, self.config, known, past)
        assert model.prior is not None
        equations = build_normal_equations(
            windows.observed, regressors[:, :lookback], self.config.season_lengths
        )
        coefficients = model.prior.compute_posterior(equations)[0].astype(np.float32)
        effects = (np.nan_to_num(regressors) @ coefficients[:, :, None])[:, :, 0]
        effect_at_origin = effects[:, lookback - 1, None]

        calendar, static = self._take_rows(self._calendar, indices, lengths), self._static[indices]
        past_deviations = _compute_deviations(past[:, :lookback], model.past_encoder, lookback)
        features = [
            regressors[:, lookback - 1],
            compute_nanmean(regressors[:, lookback:]),
            coefficients,
            effect_at_origin,
            past_deviations[:, -_RECENT_VALUE_COUNT:].reshape(len(indices), -1),
            calendar[:, lookback],
            static,
        ]
        effects = effects - effect_at_origin
        return replace(
            windows,
            past=windows.past - effects[:, :lookback],
            future=windows.future - effects[:, lookback:],
            series_features=np.hstack(
                [windows.series_features, np.arcsinh(np.nan_to_num(np.hstack(features)))]
            ),
            effects=effects,
            dynamic_covariates=np.concatenate([known, regressors, calendar], axis=2),
            static_covariates=static,
        )

    def extract_covariates(self, indices: Ints, lengths: Ints) -> tuple[Float32s, Float32s]:
        """Return the known and the past-only covariates, each (n_windows, lookback + horizon, n_columns)."""
        past = self._take_rows(self._past, indices, lengths)
        past[:, self.config.lookback :] = np.nan
        return self._take_rows(self._known, indices, lengths), past

    def _take_rows(self, values: Float32s, indices: Ints, lengths: Ints) -> Float32s:
        start = self.series.offsets[indices] + indices * self.config.horizon
        rows = (start + lengths)[:, None] + np.arange(-self.config.lookback, self.config.horizon)
        window_values = values[np.maximum(rows, 0)]
        window_values[rows < start[:, None]] = np.nan
        return window_values


def fit_covariate_model(series: Series, config: WindowConfig, min_lag: int = 1) -> CovariateModel | None:
    """Fit the covariate model. Return None if there are no covariates or all series are too short.

    It includes only the past-only columns that lead the series by at least `min_lag` periods.
    """
    covariates = series.covariates
    indices = np.flatnonzero(series.lengths >= MIN_CONTEXT_LENGTH)
    if covariates is None or not len(indices):
        return None
    model = _fit_encoders(series, covariates)
    if len(model.past_encoder):
        test_indices = _sample_evenly(indices, _MAX_LAG_TEST_SERIES_COUNT)
        model = _select_leading_columns(model, series, test_indices, config, min_lag)
    extractor = CovariateWindowExtractor(series, config, model)
    max_count = max(min(_MAX_PRIOR_SERIES_COUNT, _MAX_PRIOR_VALUE_COUNT // extractor.values_per_window), 1)
    indices = _sample_evenly(indices, max_count)
    lengths = series.lengths[indices]
    targets = WindowExtractor(series, config).extract_windows(indices, lengths).observed
    regressors = _build_regressors(model, config, *extractor.extract_covariates(indices, lengths))
    equations = build_normal_equations(targets, regressors[:, : config.lookback], config.season_lengths)
    return replace(model, prior=fit_coefficient_prior(equations))


def has_leading_covariate(series: Series, horizon: int) -> bool:
    """Return whether a past-only covariate leads `series`, at any lag that a learner would try."""
    config = WindowConfig(horizon, 2 * max(horizon, _MAX_LAG), select_season_lengths(series), logs=True)
    model = fit_covariate_model(series, config)
    return model is not None and len(model.lags) > 0


def _sample_evenly(indices: Ints, max_count: int) -> Ints:
    return indices[:: -(-len(indices) // max_count)]


def _select_leading_columns(
    model: CovariateModel, series: Series, indices: Ints, config: WindowConfig, min_lag: int
) -> CovariateModel:
    """Return `model` with the past-only columns that lead the series at `indices` by `min_lag` or more."""
    lengths, max_lag = series.lengths[indices], min(max(config.horizon, _MAX_LAG), config.lookback // 2)
    lookback = min(int(lengths.max()), max(_MAX_LAG_TEST_LENGTH, 4 * max_lag))
    config = replace(config, lookback=lookback)
    targets = WindowExtractor(series, config).extract_windows(indices, lengths).observed
    known, past = CovariateWindowExtractor(series, config, model).extract_covariates(indices, lengths)
    known = _compute_deviations(known[:, :lookback], model.known_encoder, lookback)
    past = _compute_deviations(past[:, :lookback], model.past_encoder, lookback)
    lags = estimate_lags(targets, known, past, config.season_lengths, min(max_lag, lookback // 2))
    is_leading = lags >= min_lag
    return replace(
        model,
        past_encoder=model.past_encoder.select_columns(is_leading),
        lags=lags[is_leading],
        autocorrelations=estimate_persistence(past[:, :, is_leading], config.season_lengths),
    )


def _fit_encoders(series: Series, covariates: Covariates) -> CovariateModel:
    """Return a model with fitted encoders, zero lags and autocorrelations, and no prior."""
    categorical_names = covariates.categorical.keys() - covariates.calendar

    def fit_columns(values: Floats, names: Sequence[str], selected_names: Container[str]) -> CovariateEncoder:
        masked_values = np.where([name in selected_names for name in names], values, np.nan)
        return fit_encoder(masked_values, [name in categorical_names for name in names])

    known_names, longest_index = covariates.known_names, series.lengths.argmax()
    longest_known = covariates.known[series.offsets[longest_index] : series.offsets[longest_index + 1]]
    calendar_names = {
        name
        for name, values in zip(known_names, longest_known.T, strict=True)
        if name in covariates.calendar and _has_enough_cycles(values)
    }
    past_encoder = fit_columns(covariates.past, covariates.past_names, covariates.past_names)
    return CovariateModel(
        names_by_role=_get_names_by_role(covariates),
        known_encoder=fit_columns(covariates.known, known_names, set(known_names) - covariates.calendar),
        calendar_encoder=fit_columns(covariates.known, known_names, calendar_names),
        past_encoder=past_encoder,
        static_encoder=fit_columns(covariates.static, covariates.static_names, covariates.static_names),
        lags=np.zeros(len(past_encoder), int),
        autocorrelations=np.zeros(len(past_encoder)),
    )


def _get_names_by_role(covariates: Covariates) -> tuple[tuple[str, ...], ...]:
    return covariates.known_names, covariates.past_names, covariates.static_names


def _has_enough_cycles(values: Floats) -> bool:
    """Return whether a calendar covariate repeats often enough not to just identify one-off shocks."""
    change_count = int(np.count_nonzero(np.diff(values)))
    return change_count >= _MIN_CALENDAR_CYCLE_COUNT * len(np.unique(values))


def _build_regressors(
    model: CovariateModel, config: WindowConfig, known: Float32s, past: Float32s
) -> Float32s:
    """Return deviations from the window means, with past-only columns extrapolated and lagged."""
    past = _compute_deviations(past, model.past_encoder, config.lookback)
    decay = model.autocorrelations ** np.arange(1, config.horizon + 1)[:, None]
    past[:, config.lookback :] = past[:, config.lookback - 1, None] * decay
    for column, lag in enumerate(model.lags):
        past[:, :, column] = np.roll(past[:, :, column], lag, axis=1)
        past[:, :lag, column] = past[:, lag, column, None]
    return np.concatenate([_compute_deviations(known, model.known_encoder, config.lookback), past], axis=2)


def _compute_deviations(values: Float32s, encoder: CovariateEncoder, lookback: int) -> Float32s:
    """Subtract each window's mean. A positive covariate, such as a price, is also scaled by that mean."""
    means = compute_nanmean(values[:, :lookback])[:, None]
    relative_means = divide_or_zero(encoder.encoded_zeros - means, encoder.encoded_zeros)
    return divide_or_zero(values - means, np.where(encoder.is_positive, relative_means, 1))
