"""Reading actuals that have publication dates."""

import numpy as np
import pandas as pd
import pytest

from forecomb import InputError
from forecomb.tables.forecasts import read_forecasts

FORECASTS = pd.DataFrame({"unique_id": ["a", "a", "b"], "ds": [2, 3, 2], "cutoff": [1, 2, 1], "ann": 5.0})
VERSIONS = pd.DataFrame(
    [("b", 2, 6, 7.0), ("a", 2, 4, 5.5), ("a", 2, 2, 5.0), ("a", 3, 5, 6.0), ("b", 2, 3, 4.0)],
    columns=["unique_id", "ds", "as_of", "y"],
)


def get_values_as_of(panel, date):
    observations = panel.vintages.find_observations(panel.ids, panel.owner, panel.ds)
    return panel.vintages.get_values_as_of(date)[observations]


@pytest.mark.parametrize(
    "versions",
    [
        VERSIONS,
        pd.concat([VERSIONS, VERSIONS]),
        pd.concat([VERSIONS, VERSIONS.assign(as_of=9, y=np.nan)]),
        VERSIONS.rename(columns={"as_of": "As Of", "y": "admissions"}),
        VERSIONS.pivot(index=["ds", "as_of"], columns="unique_id", values="y").reset_index(),
    ],
    ids=["long", "repeated", "empty_cells", "renamed", "wide"],
)
def test_every_version_is_kept(versions):
    panel = read_forecasts(FORECASTS, actuals=versions).panel
    np.testing.assert_array_equal(panel.y, [5.5, 6, 7])
    np.testing.assert_array_equal(panel.with_first_releases().y, [5, 6, 4])
    np.testing.assert_array_equal(get_values_as_of(panel, 1), [np.nan] * 3)
    np.testing.assert_array_equal(get_values_as_of(panel, 4), [5.5, np.nan, 4])


def test_conflicting_versions_raise():
    with pytest.raises(InputError, match=r"as of 6 for series 'b' at period 2.*'y' \('7' and '8'\)"):
        read_forecasts(FORECASTS, actuals=pd.concat([VERSIONS, VERSIONS[:1].assign(y=8.0)]))


def test_actuals_without_any_value_give_no_version():
    panel = read_forecasts(FORECASTS, actuals=VERSIONS.assign(y=np.nan), partial=True).panel
    assert np.isnan(panel.y).all() and not len(panel.vintages.y)


def test_cutoff_column_is_not_a_publication_date():
    panel = read_forecasts(FORECASTS, actuals=VERSIONS.rename(columns={"as_of": "cutoff"})).panel
    assert panel.vintages is None
