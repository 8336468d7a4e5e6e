"""The scores and quantiles of samples, against scoringrules and NumPy."""

import numpy as np
import pytest
import scoringrules

from forecomb.data.samples import SUMMARY_LEVELS, compute_sample_quantiles, find_paths
from forecomb.scoring.sample_scores import Crps, EnergyScore

# Two cutoffs of three steps, interleaved as in a panel.
CUTOFF = np.array([0, 0, 1, 0, 1, 1])
PATHS = find_paths(np.zeros(6, np.int64), CUTOFF)


def make_samples(count):
    """Return actuals, samples, and the same samples with columns of NaN among them."""
    rng = np.random.default_rng(count)
    samples = rng.gamma(2, 3, (6, count)).round(1)
    return rng.gamma(2, 3, 6), samples, np.insert(samples, [0, count // 2], np.nan, axis=1)


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_crps_equals_scoringrules(count):
    y, samples, padded = make_samples(count)
    expected = scoringrules.crps_ensemble(y, samples, estimator="nrg")
    np.testing.assert_allclose(Crps().compute_values(y, padded, PATHS), expected)


@pytest.mark.parametrize(("count", "rtol"), [(1, 1e-9), (2, 1e-9), (7, 1e-9), (40, 1e-9), (1300, 5e-3)])
def test_energy_score_equals_scoringrules(count, rtol):
    y, samples, padded = make_samples(count)
    expected = [scoringrules.es_ensemble(y[mask], samples[mask].T) for mask in (CUTOFF == 0, CUTOFF == 1)]
    np.testing.assert_allclose(
        EnergyScore().compute_values(y, padded, PATHS), np.take(expected, CUTOFF), rtol
    )


def test_a_missing_step_has_no_crps_and_its_path_no_energy_score():
    y, samples, _ = make_samples(5)
    samples[1] = np.nan
    assert np.flatnonzero(np.isnan(Crps().compute_values(y, samples, PATHS))).tolist() == [1]
    assert np.flatnonzero(np.isnan(EnergyScore().compute_values(y, samples, PATHS))).tolist() == [0, 1, 3]


@pytest.mark.parametrize("count", [1, 2, 7, 33])
def test_quantiles_equal_numpy(count):
    _, samples, padded = make_samples(count)
    expected = np.quantile(samples, SUMMARY_LEVELS, axis=1, method="averaged_inverted_cdf")
    np.testing.assert_allclose(compute_sample_quantiles(padded.T, SUMMARY_LEVELS), expected)
