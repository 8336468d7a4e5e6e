"""The running means of the context model, against a naive version."""

import numpy as np

from forecomb.context import running_means
from forecomb.context.running_means import Observations, Origins, compute_running_means


def test_means_within_the_window_are_plain_means_up_to_the_cutoff():
    rng, length = np.random.default_rng(0), running_means._SLOW_WINDOW
    values, centers = rng.normal(size=(2, 2 * length)), rng.normal(size=2 * length)
    values[0, [3, length + 5]] = np.nan
    ds = np.tile(np.arange(length), 2)
    observations = Observations(np.array([0, length, 2 * length]), ds, np.ones_like(ds), values, centers)
    origins = Origins(np.array([0, 0, 0, 1]), np.array([-1, 4, 100, 9]))
    means = compute_running_means(observations, origins)
    assert np.isnan(means.slow[:, 0]).all()
    for origin, rows in ((1, slice(5)), (2, slice(length)), (3, slice(length, length + 10))):
        errors = (values - centers)[:, rows]
        np.testing.assert_allclose(means.slow[:, origin], np.nanmean(errors, axis=1))
        np.testing.assert_allclose(means.slow_magnitude[:, origin], np.nanmean(np.abs(errors), axis=1))
        np.testing.assert_allclose(means.last[:, origin], errors[:, -1])
