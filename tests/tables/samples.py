"""A small table of forecasts, and assertions on the panels that the readers return."""

import numpy as np
import pandas as pd


def make_history(ids=("007", "NA", "b"), periods=None, h=1, models=("Naive", "ETS"), seed=0):
    """Return a cross-validation frame with a window of `h` steps at each possible origin."""
    periods = pd.date_range("2020-01-10", periods=7) if periods is None else periods
    rng = np.random.default_rng(seed)
    rows = []
    for series_id in ids:
        y = rng.normal(900, 900, len(periods)).round(2)
        for origin in range(len(periods) - h):
            for step in range(1, h + 1):
                forecasts = rng.normal(900, 900, len(models)).round(2)
                rows.append(
                    (series_id, periods[origin + step], periods[origin], y[origin + step], *forecasts)
                )
    return pd.DataFrame(rows, columns=["unique_id", "ds", "cutoff", "y", *models])


def assert_same_panel(actual, expected):
    assert (actual.models, actual.dated) == (expected.models, expected.dated)
    for name in ("ids", "offsets", "ds", "cutoff", "step", "y", "forecasts"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), err_msg=name)


def assert_well_formed(panel):
    """Assert the invariants of `Panel` on which the rest of the package relies."""
    assert list(panel.ids) == sorted(set(panel.ids))
    assert list(panel.models) == sorted(set(panel.models))
    assert panel.forecasts.shape == (len(panel.models), panel.offsets[-1])
    for array in (panel.offsets, panel.ds, panel.cutoff, panel.step):
        assert array.dtype == np.int64 and array.flags.c_contiguous and array.flags.writeable
    for array in (panel.y, panel.forecasts, *(panel.at_level(level).forecasts for level in panel.levels)):
        assert array.dtype == np.float64 and array.flags.c_contiguous and array.flags.writeable
    keys = list(zip(panel.owner, panel.ds, panel.cutoff, strict=True))
    assert keys == sorted(set(keys))
    assert (panel.cutoff < panel.ds).all() and (panel.step >= 1).all()
    assert not np.isinf(panel.y).any() and not np.isnan(panel.forecasts).all(axis=0).any()
