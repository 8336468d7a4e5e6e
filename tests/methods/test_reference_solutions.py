"""Comparisons of the classical methods with SciPy, scikit-learn and naive implementations."""

import itertools

import numpy as np
import pytest
from scipy import optimize, signal
from sklearn import linear_model

from forecomb.methods.registry import make_method
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.tables.forecasts import read_forecasts
from tests.synthetic_panels import make_backtest_tables, make_panel_from_arrays

parametrize_seeds = pytest.mark.parametrize("seed", range(12))


def make_problem(seed, level=10.0):
    """Return `y` (n_rows,) and biased forecasts (n_models, n_rows) with correlated errors."""
    rng = np.random.default_rng(seed)
    n_models = rng.integers(2, 9)
    y = level + 3 * rng.normal(size=rng.integers(n_models + 3, 60))
    mixing_matrix = rng.normal(size=(n_models, n_models)) + rng.normal(size=n_models)
    return y, y + mixing_matrix @ rng.normal(size=(n_models, len(y))) + rng.normal(size=(n_models, 1))


def fit_coefficients(method, y, forecasts, **options):
    """Return the coefficients (n_models + 1,) of the first series: the weights, then the intercept."""
    state = make_method(method, options).fit(make_panel_from_arrays(y, forecasts))
    return np.append(state.weights[:, 0], state.intercepts[0])


def fit_weights(method, y, forecasts, **options):
    return fit_coefficients(method, y, forecasts, **options)[:-1]


def build_design_matrix(forecasts):
    """Return the regressors (n_rows, n_models + 1): the forecasts, then a constant."""
    return np.column_stack([forecasts.T, np.ones(forecasts.shape[1])])


@parametrize_seeds
def test_nnls_matches_scipy(seed):
    y, forecasts = make_problem(seed)
    expected, _ = optimize.nnls(forecasts.T, y)
    np.testing.assert_allclose(fit_weights("nnls", y, forecasts, normalize=False), expected, atol=1e-8)
    np.testing.assert_allclose(fit_weights("nnls", y, forecasts), expected / expected.sum(), atol=1e-8)


@parametrize_seeds
@pytest.mark.parametrize("level", [10.0, 1e9])
def test_cls_satisfies_the_kkt_conditions(seed, level):
    y, forecasts = make_problem(seed, level)
    weights = fit_weights("cls", y, forecasts)
    errors = np.where(np.abs(y - forecasts) <= 1e-12 * np.abs(y), 0, y - forecasts)
    gradient = errors @ errors.T @ weights
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    assert gradient.min() >= weights @ gradient * (1 - 1e-8)


@parametrize_seeds
def test_ols_matches_lstsq(seed):
    y, forecasts = make_problem(seed)
    expected = np.linalg.lstsq(build_design_matrix(forecasts), y)[0]
    np.testing.assert_allclose(fit_coefficients("ols", y, forecasts, shrink=False), expected, atol=1e-7)


@parametrize_seeds
def test_lad_attains_the_optimum_of_the_linear_program(seed):
    y, forecasts = make_problem(seed)
    if seed % 2:
        # Integer data has ties, which make the program degenerate.
        y, forecasts = y.round(), forecasts.round()
    design, identity = build_design_matrix(forecasts), np.eye(len(y))
    optimum = optimize.linprog(
        np.r_[np.zeros(design.shape[1]), np.ones(2 * len(y))],
        A_eq=np.hstack([design, identity, -identity]),
        b_eq=y,
        bounds=[(None, None)] * design.shape[1] + [(0, None)] * (2 * len(y)),
    )
    coefficients = fit_coefficients("lad", y, forecasts, shrink=False)
    assert np.abs(y - design @ coefficients).sum() == pytest.approx(optimum.fun, rel=1e-8)


@parametrize_seeds
@pytest.mark.parametrize(("loss", "exponent"), [("absolute", 1), ("squared", 2)])
def test_greedy_matches_naive_ensemble_selection(seed, loss, exponent):
    y, forecasts = make_problem(seed)
    selected_models, round_losses = [], []
    for _ in range(25):
        candidate_losses = [
            np.mean(np.abs(y - forecasts[[*selected_models, model]].mean(axis=0)) ** exponent)
            for model in range(len(forecasts))
        ]
        selected_models.append(np.argmin(candidate_losses))
        round_losses.append(round(min(candidate_losses), 9))
    best_ensemble = selected_models[: np.argmin(round_losses) + 1]
    expected = np.bincount(best_ensemble, minlength=len(forecasts)) / len(best_ensemble)
    np.testing.assert_allclose(fit_weights("greedy", y, forecasts, rounds=25, loss=loss), expected)


def test_pooled_fit_equals_fit_on_concatenated_scaled_series():
    rng = np.random.default_rng(0)
    y = rng.uniform(5, 9, (4, 20)) * np.array([1, 10, 1e3, 1e6])[:, None]
    forecasts = y * rng.normal(1, [[[0.1]], [[0.2]], [[0.3]]], (3, 4, 20))
    scaled_errors = ((y - forecasts) / y.mean(axis=1, keepdims=True)).reshape(3, -1)
    expected = np.linalg.solve(np.cov(scaled_errors), np.ones(3))
    weights = fit_weights("min_variance", y, forecasts, pooling=1, scale="level", center=True, shrink=False)
    np.testing.assert_allclose(weights, expected / expected.sum())


def test_delayed_regret_uses_the_weights_at_the_rows_origin():
    history, _ = make_backtest_tables(series=1, windows=9, stride=1)
    panel, learning_rate = read_forecasts(history).panel, 0.3
    errors, regrets, weights_by_period = panel.y - panel.forecasts, np.zeros(4), {}
    for period in range(panel.cutoff.min(), panel.ds.max() + 1):
        rows = np.flatnonzero(panel.ds == period)
        for row in rows:
            combined_error = weights_by_period[panel.cutoff[row]] @ errors[:, row]
            regrets += (abs(combined_error) - np.abs(errors[:, row])) / len(rows)
        unnormalized_weights = np.exp(learning_rate * regrets)
        weights_by_period[period] = unnormalized_weights / unnormalized_weights.sum()
    method = make_method("ewa", {"learning_rate": learning_rate, "gradient": False})
    result = predict_rows(fit_pipeline(method, panel), panel)
    np.testing.assert_allclose(result.weights.T, [weights_by_period[cutoff] for cutoff in panel.cutoff])


def test_best_uses_the_second_best_model_where_the_best_is_missing():
    y = np.arange(10.0)
    panel = make_panel_from_arrays(y, [y + 2, y + 1, np.r_[y[:-1] + 0.1, np.nan]])
    result = predict_rows(fit_pipeline(make_method("best", {}), panel), panel)
    np.testing.assert_array_equal(result.weights[:, -2:].T, [[0, 0, 1], [0, 1, 0]])


@pytest.mark.parametrize(
    ("options", "period_weights"), [({"window": 3}, [0, 0, 1, 1, 1]), ({"half_life": 1}, 2.0 ** np.arange(5))]
)
def test_inverse_loss_applies_window_and_half_life(options, period_weights):
    losses = np.random.default_rng(0).uniform(1, 2, (3, 6))
    panel = make_panel_from_arrays(np.ones(6), 1 + losses)
    expected = 1 / (losses[:, :5] @ period_weights)
    weights = predict_rows(fit_pipeline(make_method("inverse_loss", options), panel), panel).weights[:, -1]
    np.testing.assert_allclose(weights, expected / expected.sum())


@pytest.mark.parametrize("method", ["min_variance", "eigenvector", "ols", "lad"])
def test_underdetermined_problem_gets_inverse_mse_weights(method):
    rng = np.random.default_rng(0)
    y = rng.normal(size=3)
    errors = rng.normal(size=3) + 1e-4 * rng.normal(size=(6, 3))
    inverse_mse = 1 / (errors**2).mean(axis=1)
    weights = fit_weights(method, y, y - errors, shrink=False)
    np.testing.assert_allclose(weights, inverse_mse / inverse_mse.sum())


@pytest.mark.parametrize("method", ["min_variance", "eigenvector", "ols", "lad", "csr", "ridge"])
@pytest.mark.parametrize(("n_models", "n_rows"), [(8, 2), (8, 8), (8, 10), (3, 5), (20, 23), (8, 30)])
@pytest.mark.parametrize("autocorrelation", [0, 0.95])
def test_regression_on_few_correlated_rows_is_nearly_as_accurate_as_the_mean(
    method, n_models, n_rows, autocorrelation
):
    rng, n_periods = np.random.default_rng(n_rows), n_rows + 6
    noise = signal.lfilter([1], [1, -autocorrelation], rng.normal(size=(n_models + 1, 200, n_periods)))
    y = 100 + np.arange(n_periods) * 3 + rng.normal(size=(200, n_periods))
    panel = make_panel_from_arrays(y, y + 5 * noise[0] + 0.75 * noise[1:])
    history = panel.take(np.flatnonzero(panel.ds < n_rows))
    future = panel.take(np.flatnonzero(panel.ds >= n_rows))
    errors = np.abs(predict_rows(fit_pipeline(make_method(method), history), future).values - future.y)
    baseline_errors = np.abs(future.forecasts.mean(axis=0) - future.y)
    assert errors.mean() < 1.08 * baseline_errors.mean()
    assert errors.max() < 1.5 * baseline_errors.max()


@pytest.mark.parametrize("method", ["min_variance", "eigenvector", "ols", "lad", "csr"])
def test_shrinkage_is_negligible_on_many_rows(method):
    rng = np.random.default_rng(0)
    y = 10 * rng.normal(size=20_000)
    noise = rng.normal(size=(4, 20_000))
    common_noise, model_noise = noise[0], noise[1:]
    forecasts = y + np.array([[1], [2], [3]]) * common_noise + model_noise + 1
    unshrunk = fit_coefficients(method, y, forecasts, shrink=False)
    assert unshrunk[:3].min() < 0
    np.testing.assert_allclose(fit_coefficients(method, y, forecasts), unshrunk, atol=0.01)


@parametrize_seeds
@pytest.mark.parametrize("size", [1, 2, 4])
def test_complete_subsets_match_a_loop_over_lstsq(seed, size):
    y, forecasts = make_problem(seed)
    n_models = len(forecasts)
    subsets = list(itertools.combinations(range(n_models), min(size, n_models)))
    subset_coefficients = np.zeros((len(subsets), n_models + 1))
    for index, subset in enumerate(subsets):
        design = build_design_matrix(forecasts[list(subset)])
        subset_coefficients[index, [*subset, -1]] = np.linalg.lstsq(design, y)[0]
    # An extra model without any forecast must not enter any subset.
    padded_forecasts = np.vstack([np.full(len(y), np.nan), forecasts])
    coefficients = fit_coefficients("csr", y, padded_forecasts, size=size, shrink=False)
    np.testing.assert_allclose(coefficients, np.r_[0, subset_coefficients.mean(axis=0)], atol=1e-7)


@pytest.mark.parametrize("options", [{"size": 10}, {"criterion": "bic"}])
def test_sampled_subsets_cover_the_models_uniformly(options):
    rng = np.random.default_rng(0)
    y = 10 * rng.normal(size=3000)
    weights = fit_weights("csr", y, y + rng.normal(size=(60, 3000)), shrink=False, **options)
    np.testing.assert_allclose(weights, 1 / 60, atol=0.004)


@parametrize_seeds
@pytest.mark.parametrize("penalty", [0.01, 3])
def test_ridge_matches_scikit_learn(seed, penalty):
    y, forecasts = make_problem(seed)
    mean_forecast = forecasts.mean(axis=0)
    deviations = forecasts - mean_forecast
    ridge = linear_model.Ridge(penalty * np.square(deviations).sum() / len(forecasts), fit_intercept=False)
    expected = 1 / len(forecasts) + ridge.fit(deviations.T, y - mean_forecast).coef_
    np.testing.assert_allclose(fit_weights("ridge", y, forecasts, penalty=penalty), expected, atol=1e-8)


@parametrize_seeds
@pytest.mark.parametrize("alpha", [1.5, 4])
def test_egalitarian_lasso_averages_the_models_that_scikit_learn_selects(seed, alpha):
    y, forecasts = make_problem(seed)
    lasso = linear_model.Lasso(alpha, fit_intercept=False, positive=True, tol=1e-12, max_iter=10**6)
    coefficients = lasso.fit(forecasts.T - y.mean(), y - y.mean()).coef_
    is_selected = coefficients > 0
    weights = fit_weights("pelasso", y, forecasts, budget=coefficients.sum())
    np.testing.assert_allclose(weights, is_selected / is_selected.sum())


def test_egalitarian_lasso_selects_the_accurate_models():
    rng = np.random.default_rng(0)
    y = 10 * rng.normal(size=200)
    noise = rng.normal(size=(7, 200))
    forecasts = y + noise[:6]
    forecasts[3:] += 3 * noise[6] + 2 * noise[:3].sum(axis=0)
    np.testing.assert_allclose(fit_weights("pelasso", y, forecasts), [1 / 3] * 3 + [0] * 3)
