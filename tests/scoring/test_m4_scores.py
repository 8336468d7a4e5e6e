import lzma
from pathlib import Path

import numpy as np
import pytest
from statsmodels.tsa.seasonal import seasonal_decompose
from statsmodels.tsa.stattools import acf

from forecomb import InputError
from forecomb.scoring import metrics
from forecomb.scoring.naive2 import compute_index_matrix, forecast_naive2, is_seasonal, naive2
from forecomb.scoring.published import load_published_scores
from forecomb.tables.datasets import load_group
from tests.backtest.fake_models import make_series_from_values

M4_DIRECTORY = Path(__file__).parents[3] / "shared" / "m4"


@pytest.mark.skipif(not M4_DIRECTORY.exists(), reason="needs the M4 files")
@pytest.mark.parametrize(
    ("name", "seasons"), [("Yearly", (1,)), ("Quarterly", (4,)), ("Weekly", (1, 52)), ("Hourly", (24, 168))]
)
def test_naive2_reproduces_the_published_scores(name, seasons, tmp_path):
    data_directory = tmp_path / "m4" / "datasets"
    data_directory.mkdir(parents=True)
    for file_name in (f"{name}-train.csv", f"{name}-test.csv"):
        (data_directory / file_name).write_bytes(
            lzma.decompress((M4_DIRECTORY / f"{file_name}.xz").read_bytes())
        )
    group = load_group("m4", name, tmp_path)
    assert (group.is_complete, group.train.seasons) == (True, seasons)
    forecasts = naive2(group.train, group.horizon)
    scores = metrics.score(group.test, forecasts, forecasts, metrics.mase_scales(group.train))
    published = load_published_scores(name).set_index("method").loc["Naive2"]
    assert (round(scores.smape, 3), round(scores.mase, 3), scores.owa) == (published.smape, published.mase, 1)


@pytest.mark.parametrize("season_length", [2, 4, 7, 12])
def test_naive2_agrees_with_statsmodels(season_length):
    rng = np.random.default_rng(season_length)
    values = [
        (50 + rng.normal(size=length).cumsum())
        * np.resize(rng.lognormal(0, rng.choice([0.01, 0.2]), season_length), length)
        for length in rng.integers(season_length + 1, 12 * season_length, 40)
    ]
    forecasts = naive2(make_series_from_values(values, seasons=(season_length,)), 9)
    seasonality_results = set()
    for y, forecast in zip(values, forecasts, strict=True):
        autocorrelations = acf(y, nlags=season_length, fft=False)[1:]
        expected_seasonal = len(y) >= 3 * season_length and abs(autocorrelations[-1]) > 1.645 * np.sqrt(
            (1 + 2 * autocorrelations[:-1] @ autocorrelations[:-1]) / len(y)
        )
        seasonality_results.add(expected_seasonal)
        assert is_seasonal(y, season_length) == expected_seasonal
        seasonal_indices = (
            seasonal_decompose(y, "multiplicative", period=season_length).seasonal[-season_length:]
            if expected_seasonal
            else [1]
        )
        np.testing.assert_allclose(forecast, y[-1] / seasonal_indices[-1] * np.resize(seasonal_indices, 9))
        np.testing.assert_array_equal(forecast_naive2(y, 9, season_length), forecast)
    assert seasonality_results == {False, True}


def test_naive2_repeats_last_value_without_valid_seasonal_indices():
    series = make_series_from_values(
        [[], [3], [5] * 40, [0, 1, 9, 2] * 10, [-4, 1, 5, -2] * 10], seasons=(4,)
    )
    assert (compute_index_matrix(series.y, series.offsets, 4) == 1).all()
    np.testing.assert_array_equal(naive2(series, 1)[:, 0], [np.nan, 3, 5, 2, -2])


@pytest.mark.parametrize("season_length", [1, 3, 500])
def test_mase_scales_match_reference_loop(season_length):
    rng = np.random.default_rng(0)
    values = [rng.integers(0, 2, length) * 1.5 for length in rng.integers(0, 8, 60)]
    expected = [
        np.abs(y[season_length:] - y[:-season_length]).mean() if len(y) > season_length else 0 for y in values
    ]
    scales = metrics.mase_scales(make_series_from_values(values, seasons=(season_length,)))
    np.testing.assert_allclose(scales, [scale or np.nan for scale in expected])


ACTUALS = np.array([[10.0, 10], [20, 20], [5, 5]])
SCALES = np.array([2, 5, np.nan])


def test_owa_is_a_ratio_of_means_and_excludes_unscaled_series():
    scores = metrics.score(ACTUALS, ACTUALS * [[3], [1], [3]], ACTUALS * 3, SCALES)
    assert (scores.n_series, scores.n_unscaled, scores.n_missing) == (3, 1, 0)
    assert (scores.smape, scores.mase, scores.owa) == pytest.approx((200 / 3, 5, (2 / 3 + 5 / 9) / 2))


@pytest.mark.parametrize("row", [0, 2])
def test_missing_forecast_makes_scores_nan(row):
    forecasts = ACTUALS.copy()
    forecasts[row, 1] = np.nan
    scores = metrics.score(ACTUALS, forecasts, ACTUALS * 3, SCALES)
    assert np.isnan([scores.smape, scores.mase, scores.owa]).all()
    assert scores.n_missing == 1


def test_published_scores_are_consistent_and_sorted():
    assert load_published_scores("total").loc[0, ["method", "owa"]].tolist() == ["118", 0.8209]
    yearly = load_published_scores("Yearly").set_index("method")
    assert "036" in yearly.index
    winner, benchmark = yearly.loc["118"], yearly.loc["Naive2"]
    owa = (winner.smape / benchmark.smape + winner.mase / benchmark.mase) / 2
    assert owa == pytest.approx(winner.owa, abs=1e-3)
    assert yearly.owa.dropna().is_monotonic_increasing
    with pytest.raises(InputError, match="Did you mean 'Hourly'"):
        load_published_scores("Hourlly")
