"""Metrics: a loss averaged within each series, divided by the series' scale, and averaged over the series.

sMAPE, MASE, OWA and MSIS are those of the M4 competition (Makridakis, Spiliotis and Assimakopoulos, 2020),
and RMSSE is that of M5.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np

from forecomb.arrays import Floats, Ints, sum_segments
from forecomb.data.forecast_types import (
    CategoricalForecasts,
    PointForecasts,
    QuantileForecasts,
    SampleForecasts,
)
from forecomb.data.panel import Panel, find_interval_percents, get_interval_levels
from forecomb.data.series import Series
from forecomb.errors import InputError, make_unknown_name_error
from forecomb.scoring.losses import (
    MAX_LOSS,
    AbsoluteError,
    AbsolutePercentError,
    ForecastTypes,
    Loss,
    LossSpec,
    PercentError,
    Pinball,
    ProbabilityScore,
    SquaredError,
    resolve_loss,
)
from forecomb.scoring.probabilities import (
    PROBABILITY_SCORES,
    choose_probability_score,
    list_probability_scores,
)
from forecomb.scoring.sample_scores import Crps, EnergyScore, SampleLoss
from forecomb.scoring.scales import compute_seasonal_naive_losses, compute_series_statistic

# With more central intervals than this, coverage is reported only for the standard ones.
_MAX_REPORTED_INTERVALS = 4
_STANDARD_INTERVAL_PERCENTS = (50, 80, 95)
# The interval whose scaled score the M4 competition calls MSIS.
_M4_INTERVAL_PERCENT = 95


def mase_scales(series: Series) -> Floats:
    """Compute the denominator of MASE for each series: the mean of |yₜ − yₜ₋ₘ|, for the season length m.

    Parameters
    ----------
    series : Series
        The training series. m is the first of `series.seasons`.

    Returns
    -------
    array of shape (n_series,)
        NaN for a series whose mean is 0, or that has at most m values.
    """
    return compute_seasonal_naive_losses(series, np.abs)


def rmsse_scales(series: Series) -> Floats:
    """Compute the mean of (yₜ − yₜ₋ₘ)² for each series. It is NaN where `mase_scales` is NaN."""
    return compute_seasonal_naive_losses(series, np.square)


@dataclass(frozen=True)
class QuantileLoss:
    """`factor` times the sum of the pinball losses at `levels`."""

    forecast_types: ClassVar[ForecastTypes] = (QuantileForecasts,)

    levels: tuple[float, ...]
    factor: float

    def compute_values(self, y: Floats, quantiles: Floats) -> Floats:
        """Compute the losses of `quantiles` (n_levels, n_models, n_rows), NaN where a level is missing."""
        loss_sums = np.zeros(quantiles.shape[1:])
        for level, forecasts in zip(self.levels, quantiles, strict=True):
            loss_sums += Pinball(level).compute_values(y, forecasts)
        return self.factor * loss_sums


@dataclass(frozen=True)
class Coverage:
    """100 if the actual is in the closed interval between the quantiles at two `levels`, and otherwise 0."""

    forecast_types: ClassVar[ForecastTypes] = (QuantileForecasts,)

    levels: tuple[float, ...]

    def compute_values(self, y: Floats, quantiles: Floats) -> Floats:
        """Compute the coverage of `quantiles` (2, n_models, n_rows), NaN where a bound is missing."""
        lower, upper = quantiles
        is_covered = (lower <= y) & (y <= upper)
        return np.where(np.isnan(lower + upper), np.nan, 100.0 * is_covered)


@dataclass(frozen=True)
class Metric:
    """A metric whose score for one series is (mean `loss` / `scale`) ** `power`."""

    loss: Loss | QuantileLoss | Coverage
    scale: Callable[[Series], Floats] | None = None
    power: float = 1.0

    @property
    def components(self) -> tuple[Metric, ...]:
        return (self,)

    @property
    def forecast_types(self) -> ForecastTypes:
        """The forecast types that the metric accepts."""
        return self.loss.forecast_types

    @property
    def levels(self) -> tuple[float, ...]:
        """The quantile levels that the metric requires; empty if it accepts point forecasts."""
        if PointForecasts in self.forecast_types:
            return ()
        return cast(QuantileLoss | Coverage, self.loss).levels

    def compute_scales(self, history: Panel) -> Floats:
        """Compute the scales, of shape (n_series,). A series with a NaN scale is excluded from the metric."""
        if self.scale is None:
            return np.ones(history.n_series)
        return compute_series_statistic(history, self.scale)

    def score_series(self, losses: Floats, offsets: Ints, scales: Floats) -> Floats:
        """Reduce `losses` (n_models, n_rows) to scores (n_models, n_series), NaN without rows or a scale."""
        with np.errstate(invalid="ignore"):
            mean_losses = sum_segments(losses, offsets) / np.diff(offsets)
            return (mean_losses / scales) ** self.power


@dataclass(frozen=True, kw_only=True)
class PooledMetric(Metric):
    """Σ loss / Σ `denominator(y)` over the rows of all series. Tuning minimizes it as a plain `Metric`."""

    denominator: Callable[[Floats], Floats]
    is_absolute: bool = False
    """Whether the score is the absolute value of that ratio."""


class BiasMetric(PooledMetric):
    """A pooled metric of the signed errors f − y. Its `loss` is used only for learning."""

    def compute_errors(self, y: Floats, forecasts: Floats) -> Floats:
        return (forecasts - y).clip(-MAX_LOSS, MAX_LOSS)


@dataclass(frozen=True, kw_only=True)
class CustomMetric(Metric):
    """A user's `function(y, forecast)` of flat arrays, which returns a score or one loss per row."""

    function: Callable[[Floats, Floats], Any]

    def compute_scores(self, y: Floats, forecasts: Floats) -> Floats:
        """Score each of `forecasts` (n_models, n_rows) on its finite values, or as NaN if it has none."""
        scores = np.full(len(forecasts), np.nan)
        for index, forecast in enumerate(forecasts):
            # Indexing copies the arrays, so the function may modify them.
            if (is_finite := np.isfinite(forecast)).any():
                scores[index] = self._call_function(y[is_finite], forecast[is_finite])
        return scores

    def _call_function(self, y: Floats, forecast: Floats) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            result = np.asarray(self.function(y, forecast))
        requirement = "A metric function must return a non-negative number, or one for each forecast"
        if result.dtype.kind not in "biuf" or result.shape not in ((), y.shape):
            raise InputError(f"{requirement}, not {result.tolist()!r:.60}.")
        if (score := float(result.mean())) < 0:
            raise InputError(f"{requirement}, not {score:g}. The lowest score ranks first.")
        return score if np.isfinite(score) else np.nan


@dataclass(frozen=True, kw_only=True)
class SampleMetric(Metric):
    """The mean of `sample_loss`. Methods learn by `loss`, which for samples stands for the interval score."""

    sample_loss: SampleLoss

    @property
    def forecast_types(self) -> ForecastTypes:
        return (SampleForecasts,)

    @property
    def levels(self) -> tuple[float, ...]:
        return ()


def _compute_one_percent(y: Floats) -> Floats:
    return np.abs(y) / 100


def _mask_nonzero(y: Floats) -> Floats:
    return (y != 0).astype(np.float64)


@dataclass(frozen=True)
class RelativeMetric:
    """The mean, over component metrics, of a forecast's score divided by the score of `benchmark`."""

    components: tuple[Metric, ...]
    benchmark: str
    average: str = "series"
    """With "series" or "rows", a ratio of means over those; with "ratios", the mean of per-series ratios."""

    def compute_weights(self, benchmark_scores: Floats, row_counts: Ints) -> Floats:
        """Compute each series' weight in the numerator and denominator. Arrays have shape (n_series,)."""
        match self.average:
            case "ratios":
                return 1 / np.where(benchmark_scores > 0, benchmark_scores, np.inf)
            case "rows":
                return row_counts.astype(np.float64)
            case _:
                return np.ones(len(row_counts))


METRICS = {
    "mase": Metric(AbsoluteError(), scale=mase_scales),
    "rmsse": Metric(SquaredError(), scale=rmsse_scales, power=0.5),
    "smape": Metric(PercentError()),
    "mae": Metric(AbsoluteError()),
    "rmse": Metric(SquaredError(), power=0.5),
    "mse": Metric(SquaredError()),
    "wape": PooledMetric(AbsoluteError(), denominator=_compute_one_percent),
    "mape": PooledMetric(AbsolutePercentError(), denominator=_mask_nonzero),
}
BIAS = BiasMetric(SquaredError(), power=0.5, denominator=_compute_one_percent)
SAMPLE_METRICS = {
    "crps": SampleMetric(AbsoluteError(), sample_loss=Crps()),
    "energy": SampleMetric(AbsoluteError(), sample_loss=EnergyScore()),
}
SQUARED_ERROR_METRICS = (*(name for name in METRICS if METRICS[name].loss == SquaredError()), "bias")
type MetricSpec = str | Callable[[Floats, Floats], Any]
PROBABILITY_METRICS = {name: Metric(ProbabilityScore(name)) for name in PROBABILITY_SCORES}
OWA = RelativeMetric((METRICS["smape"], METRICS["mase"]), "Naive2")
# Each quantile metric, and the metric that it reduces to for a point forecast ("pinball" to half of it).
QUANTILE_METRICS = {"wis": "mae", "sql": "mase", "pinball": "mae"}


def build_quantile_metrics(levels: tuple[float, ...]) -> dict[str, Metric]:
    """Build the metrics of quantiles at `levels`, including the coverage of their central intervals.

    "pinball" is the mean pinball loss over the levels. "wis", the weighted interval score (Bracher, Ray,
    Gneiting and Reich, 2021), is twice that. "sql", the scaled quantile loss, is WIS over the MASE scale.
    """
    if not levels:
        return {}
    interval_score = QuantileLoss(levels, 2 / len(levels))
    metrics = {
        "wis": Metric(interval_score),
        "sql": Metric(interval_score, scale=mase_scales),
        "pinball": Metric(QuantileLoss(levels, 1 / len(levels))),
    }
    percents = list(find_interval_percents(levels))
    standard_percents = [percent for percent in percents if percent in _STANDARD_INTERVAL_PERCENTS]
    if len(percents) > _MAX_REPORTED_INTERVALS and standard_percents:
        percents = standard_percents
    for percent in percents:
        metrics[f"coverage_{percent:g}"] = Metric(Coverage(get_interval_levels(percent)))
    return metrics


def build_probability_metrics(rows: Panel, requested: object) -> dict[str, Metric]:
    """Build the proper scores of the probabilities in `rows`, with the `requested` loss or metric first."""
    assert isinstance(rows.forecast_type, CategoricalForecasts)
    names = [choose_probability_score(requested, rows), *list_probability_scores(rows.forecast_type)]
    return {name: PROBABILITY_METRICS[name] for name in names}


def build_interval_metrics(percent: float) -> dict[str, Metric]:
    """Build the coverage and the scaled interval score of the central interval [l, u] of `percent`.

    The score is u − l + (2/α)·(max(l − y, 0) + max(y − u, 0)) over the MASE scale, α = 1 − percent/100.
    """
    levels = get_interval_levels(percent)
    score_name = "msis" if percent == _M4_INTERVAL_PERCENT else f"msis_{percent:g}"
    return {
        f"coverage_{percent:g}": Metric(Coverage(levels)),
        score_name: Metric(QuantileLoss(levels, 200 / (100 - percent)), scale=mase_scales),
    }


def resolve_metric(
    metric: MetricSpec | None, loss: LossSpec | None, levels: tuple[float, ...] = ()
) -> tuple[str, Metric]:
    """Return the name and the definition of `metric`, or if it is None, of the metric that `loss` implies.

    A loss implies the first of `METRICS` that averages it, or else its own mean, named "loss". A quantile
    metric scores the quantiles at `levels`; without `levels`, it reduces to a metric of point forecasts.
    A function is named "metric". A ranking needs a non-negative score, so "bias" gives "abs_bias".
    """
    resolved_loss = AbsoluteError() if loss is None else resolve_loss(loss)
    if metric is None:
        for name, candidate in METRICS.items():
            if candidate.loss == resolved_loss:
                return name, candidate
        return "loss", Metric(resolved_loss)
    if callable(metric):
        return "metric", CustomMetric(resolved_loss, function=metric)
    name = str(metric).lower()
    if name == "bias":
        return "abs_bias", replace(BIAS, is_absolute=True)
    if name in METRICS:
        return name, METRICS[name]
    if name in SAMPLE_METRICS:
        return name, SAMPLE_METRICS[name]
    if name in PROBABILITY_METRICS:
        return name, PROBABILITY_METRICS[name]
    if name not in QUANTILE_METRICS:
        raise make_unknown_name_error(
            "metric", metric, [*METRICS, "bias", *QUANTILE_METRICS, *PROBABILITY_METRICS, *SAMPLE_METRICS]
        )
    return name, build_quantile_metrics(levels)[name] if levels else METRICS[QUANTILE_METRICS[name]]


def normalize_series_importance(rows: Panel) -> Floats:
    """Compute each series' weight in a mean score: proportional to `rows.importance`, and 0 without rows."""
    weights = (rows.lengths > 0).astype(np.float64)
    if rows.importance is not None and weights @ rows.importance > 0:
        weights *= rows.importance
    return weights / (weights.sum() or 1)


@dataclass(frozen=True)
class Scores:
    """The M4 competition's scores of one forecast."""

    smape: float
    mase: float
    owa: float
    n_series: int
    n_unscaled: int
    """The number of series that are excluded from MASE because their scale is NaN."""
    n_missing: int
    """The number of series with a missing forecast. If it is positive, all scores are NaN."""


def score(y: Floats, forecasts: Floats, naive2: Floats, scales: Floats) -> Scores:
    """Compute sMAPE, MASE and OWA = (sMAPE / sMAPE of Naive2 + MASE / MASE of Naive2) / 2.

    The definitions are those of the M4 competition (Makridakis, Spiliotis and Assimakopoulos, 2020).

    Parameters
    ----------
    y, forecasts, naive2 : arrays of shape (n_series, horizon)
        The actuals, the forecasts to score, and the forecasts of Naive2.
    scales : array of shape (n_series,)
        The result of `mase_scales`.

    Returns
    -------
    Scores
        `smape`, `mase` and `owa`, and the counts `n_series`, `n_unscaled` and `n_missing`.

    Examples
    --------
    >>> y = np.array([[10.0, 12.0]])
    >>> score(y, y + 1, y + 2, np.array([4.0])).mase
    0.25
    """
    series_count, horizon = y.shape
    actuals = np.ravel(y).astype(float)
    # Row 0 holds the forecasts to score, and row 1 those of Naive2.
    stacked = np.array([forecasts, naive2], float).reshape(2, -1)
    offsets = np.arange(series_count + 1) * horizon

    def score_series(metric: Metric, divisors: Floats) -> Floats:
        return metric.score_series(metric.loss.compute_values(actuals, stacked), offsets, divisors)

    series_smapes = score_series(METRICS["smape"], np.ones(series_count))
    series_mases = score_series(METRICS["mase"], scales)
    has_scale = ~np.isnan(scales)
    missing_count = int(np.isnan(series_smapes[0]).sum())
    with np.errstate(divide="ignore", invalid="ignore"):
        smape, naive2_smape = series_smapes.mean(axis=1).tolist()
        mase, naive2_mase = (series_mases[:, has_scale].sum(axis=1) / has_scale.sum()).tolist()
    if missing_count:
        smape = mase = np.nan
    owa = (smape / naive2_smape + mase / naive2_mase) / 2 if naive2_smape and naive2_mase else np.nan
    return Scores(smape, mase, owa, series_count, int((~has_scale).sum()), missing_count)
