from dataclasses import replace

import numpy as np
import pytest

from forecomb.backtest.learners.autoregression import ShrunkAR
from forecomb.backtest.learners.covariates import CovariateWindowExtractor, fit_covariate_model
from forecomb.backtest.learners.regression import PooledRegression
from forecomb.backtest.learners.windows import WindowConfig
from forecomb.data.covariates import Covariates
from forecomb.data.series import Series
from forecomb.errors import InputError

SERIES_COUNT, LENGTH, HORIZON = 12, 64, 4
SHAPE = (SERIES_COUNT, LENGTH + HORIZON)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_covariate_series(y, known=(), past=(), static=(), seasons=(1,), **roles):
    """Build series from `y` without its last `HORIZON` values. Each covariate role is a dict of arrays."""
    (count, total_length), (known, past, static) = y.shape, map(dict, (known, past, static))
    length = total_length - HORIZON

    def stack_columns(columns, *shape):
        return np.stack([*columns.values(), np.zeros(shape)], axis=-1)[..., :-1]

    covariates = Covariates(
        known=stack_columns(known, count, total_length)[:, :length].reshape(count * length, len(known)),
        ahead=stack_columns(known, count, total_length)[:, length:],
        past=stack_columns(past, count, total_length)[:, :length].reshape(count * length, len(past)),
        static=stack_columns(static, count),
        known_names=tuple(known),
        past_names=tuple(past),
        static_names=tuple(static),
        **roles,
    )
    ds, offsets = np.tile(np.arange(length), count), np.arange(count + 1) * length
    return Series(
        np.arange(count), offsets, ds, y[:, :length].ravel(), seasons=seasons, covariates=covariates
    )


def train_and_forecast(learner, series):
    return learner.train(series, HORIZON, 0)(series)


def compute_error_ratio(learner, y, **covariates):
    """Return the MAE with the covariates divided by the MAE without them."""
    series = make_covariate_series(y, **covariates)
    errors = [
        train_and_forecast(learner, data) - y[:, -HORIZON:]
        for data in (series, replace(series, covariates=None))
    ]
    return np.abs(errors[0]).mean() / np.abs(errors[1]).mean()


def test_numeric_and_categorical_covariates_reduce_the_error(learner, rng):
    price = rng.uniform(0.8, 1.2, SHAPE) * np.geomspace(1, 500, SERIES_COUNT)[:, None]
    kind = rng.integers(3, size=SHAPE)
    y = 300 - 100 * price / price.mean(axis=1, keepdims=True) + np.array([0, 60, 20])[kind]
    known = {"price": price, "kind": kind}
    assert (
        compute_error_ratio(
            learner, y + rng.normal(size=SHAPE), known=known, categorical={"kind": ("a", "b", "c")}
        )
        < 0.25
    )


def test_leading_indicator_reduces_the_error(learner, rng):
    orders = rng.normal(size=SHAPE)
    y = 200 + 10 * np.roll(orders, 5, axis=1) + rng.normal(size=SHAPE)
    assert compute_error_ratio(learner, y, past={"orders": orders}) < 0.35


def test_irrelevant_covariates_barely_increase_the_error(learner, rng):
    noise = {name: rng.normal(size=SHAPE) for name in "abc"}
    y = 100 + rng.normal(size=SHAPE)
    assert compute_error_ratio(learner, y, known=noise, past={"d": rng.normal(size=SHAPE)}) < 1.2


def test_effect_is_separated_from_trend_and_season(rng):
    time = np.arange(SHAPE[1])
    promotion = rng.random((1, SHAPE[1])) < np.where(time % 4, 0.2, 0.7)
    y = 2 * time + 30 * (time % 4 == 0) + 15 * promotion - 500.0
    series = make_covariate_series(y, known={"promotion": promotion}, seasons=(4,))
    config = WindowConfig(HORIZON, LENGTH, (4,), logs=False)
    extractor = CovariateWindowExtractor(series, config, fit_covariate_model(series, config))
    window = extractor.extract_windows(*extractor.get_final_origins())
    expected = 15.0 * promotion - 15 * promotion[0, LENGTH - 1]
    np.testing.assert_allclose(window.effects * window.scale, expected, atol=0.05)


def test_effect_is_pooled_for_a_series_without_promotions(rng):
    promotion = rng.random(SHAPE) < 0.3
    promotion[0] = np.arange(SHAPE[1]) == SHAPE[1] - 1
    y = 100 * 1.5**promotion + rng.normal(size=SHAPE)
    *unpromoted, promoted = train_and_forecast(
        PooledRegression(), make_covariate_series(y, known={"promotion": promotion})
    )[0]
    assert promoted / np.mean(unpromoted) > 1.3


def test_static_category_predicts_the_effect_on_a_new_series(rng):
    promotion, response_type = rng.random(SHAPE) < 0.3, np.arange(SERIES_COUNT) % 2
    promotion[:2] = np.arange(SHAPE[1]) == SHAPE[1] - 1
    y = 100 + 40 * promotion * (2 * response_type[:, None] - 1) + rng.normal(size=SHAPE)
    roles = {"static": {"kind": response_type}, "categorical": {"kind": ("a", "b")}}
    forecasts = train_and_forecast(
        PooledRegression(), make_covariate_series(y, known={"promotion": promotion}, **roles)
    )
    assert forecasts[0, -1] < 80 and forecasts[1, -1] > 120


def test_calendar_covariate_is_used_only_after_enough_cycles(rng):
    day = np.tile(np.arange(152) % 30, (3, 1))
    y = 100 + 50 * (day == 0) + rng.normal(size=day.shape)
    roles = {"calendar": frozenset({"day"})}
    assert compute_error_ratio(PooledRegression(), y, known={"day": day}, **roles) < 0.3
    assert compute_error_ratio(PooledRegression(), y[:, -64:], known={"day": day[:, -64:]}, **roles) == 1


def test_forecasts_are_invariant_to_covariate_units_and_codes(learner, rng):
    price, kind = rng.uniform(1, 2, SHAPE), rng.integers(3, size=SHAPE)
    y, labels = 50 - 9 * price + kind + rng.normal(size=SHAPE), {"kind": tuple("abcd")}
    original = make_covariate_series(y, known={"price": price, "kind": kind}, categorical=labels)
    recoded = make_covariate_series(y, known={"price": price * 1e6, "kind": 3 - kind}, categorical=labels)
    np.testing.assert_allclose(
        train_and_forecast(learner, recoded), train_and_forecast(learner, original), rtol=1e-6
    )


def test_degenerate_covariates_give_finite_forecasts(learner, rng):
    sparse = np.where(np.arange(SHAPE[1]) < 50, np.nan, rng.normal(size=SHAPE))
    late, extreme = np.ones(SHAPE), rng.uniform(1, 2, SHAPE)
    late[:, -2:], extreme[0, -1], extreme[1, -1] = 7, 1e30, -1
    y = rng.poisson(2, SHAPE).astype(float)
    y[2] = 3
    series = make_covariate_series(
        y,
        known={"late": late, "extreme": extreme, "copy": extreme, "unique": np.arange(y.size).reshape(SHAPE)},
        past={"sparse": sparse, "empty": np.full(SHAPE, np.nan)},
        static={"size": np.where(np.arange(SERIES_COUNT) % 2, np.nan, np.arange(SERIES_COUNT))},
        categorical={"unique": tuple(map(str, range(y.size)))},
    ).head(np.array([LENGTH] * (SERIES_COUNT - 3) + [3, 2, 0]))
    points, quantiles = learner.train(series, HORIZON, 0, (0.1, 0.9))(series)
    assert np.isfinite(points[:-2]).all() and np.isfinite(quantiles[:, :-2]).all()
    assert points[:-2].max() < 100


def test_imputed_values_are_excluded_from_training(rng):
    promotion, is_missing = rng.random((2, *SHAPE)) < [[[0.3]], [[0.6]]]
    y = 100 + 50 * promotion + rng.normal(size=SHAPE)
    bridged = (is_missing & promotion)[:, :LENGTH].ravel()
    series = make_covariate_series(y, known={"promotion": promotion})
    series = replace(series, y=np.where(bridged, 100, series.y), bridged=bridged)
    assert np.abs(train_and_forecast(PooledRegression(), series) - y[:, -HORIZON:]).mean() < 3


def test_forecast_without_the_training_covariates_raises(rng):
    series = make_covariate_series(rng.normal(size=SHAPE), known={"price": rng.normal(size=SHAPE)})
    with pytest.raises(InputError, match="lacks the covariates"):
        PooledRegression().train(series, HORIZON, 0)(replace(series, covariates=None))


@pytest.mark.parametrize(
    "derive",
    [
        pytest.param(lambda y, price, noise: 3 * y + noise, id="visitors"),
        pytest.param(lambda y, price, noise: y * price, id="revenue"),
        pytest.param(lambda y, price, noise: y.cumsum(axis=1), id="cumulative"),
        pytest.param(lambda y, price, noise: noise, id="noise"),
    ],
)
def test_past_only_covariate_that_does_not_lead_changes_no_forecast(derive, rng):
    price = rng.choice([2.0, 2.5, 3.0], SHAPE)
    y = rng.poisson(500 - 120 * price).astype(float)
    past = {"derived": derive(y, price, rng.normal(0, 5, SHAPE))}
    for learner in (PooledRegression(), ShrunkAR()):
        expected = train_and_forecast(learner, make_covariate_series(y, known={"price": price}))
        actual = train_and_forecast(learner, make_covariate_series(y, known={"price": price}, past=past))
        np.testing.assert_allclose(actual, expected)


def test_trending_indicator_with_a_short_lag_does_not_harm_later_steps(rng):
    orders = 100 + 3 * np.arange(SHAPE[1] + 1) + rng.normal(0, 10, (SERIES_COUNT, SHAPE[1] + 1))
    y = orders[:, :-1] + rng.normal(size=SHAPE)
    with_orders, without_orders = (
        np.abs(
            train_and_forecast(ShrunkAR(logs=False), make_covariate_series(y, past=past)) - y[:, -HORIZON:]
        )
        for past in ({"orders": orders[:, 1:]}, {})
    )
    assert with_orders[:, 0].mean() < 0.5 * without_orders[:, 0].mean()
    assert with_orders[:, 1:].mean() < 1.1 * without_orders[:, 1:].mean()
