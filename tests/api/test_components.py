"""`Panel.components` follows the rows and the models of its panel."""

from dataclasses import replace

import numpy as np

from forecomb.api.storage import saved_tables, serializers
from forecomb.data.forecast_types import CategoricalForecasts, SampleForecasts
from forecomb.data.matching import find_lost_forecasts
from forecomb.data.merging import concatenate_panels, reindex_levels, reindex_models
from forecomb.data.panel import Panel
from forecomb.pipeline.outlier_stage import hide_forecasts


def make_panel(component_count, start=0):
    components = np.random.default_rng(start).random((component_count, 2, 4))
    ds = np.tile([start, start + 1], 2)
    return Panel(
        *(np.array(["s", "t"], object), ("a", "b"), np.array([0, 2, 4]), ds, ds - 1, np.ones_like(ds)),
        y=np.zeros(4),
        forecasts=components.mean(axis=0),
        forecast_type=SampleForecasts(tuple(range(component_count))),
        components=components,
    )


def test_components_follow_rows_and_models():
    panel = concatenate_panels([make_panel(2), make_panel(3, start=2)])
    assert panel.component_labels == (0, 1, 2)
    panel = reindex_levels(reindex_models(panel.select(np.array([1, 0])), ("b",)), ())
    np.testing.assert_allclose(np.nanmean(panel.components, axis=0), panel.forecasts)
    assert np.isnan(hide_forecasts(panel, np.ones((1, 8), bool)).components).all()
    assert panel.points().components is None


def test_changed_component_is_a_lost_forecast():
    panel = make_panel(3)
    changed = replace(panel, components=panel.components[::-1])
    assert find_lost_forecasts(panel, changed, np.arange(4)).all()
    assert not find_lost_forecasts(panel, panel, np.arange(4)).any()


def test_components_and_their_labels_are_serialized():
    panel = make_panel(3)
    table = saved_tables.serialize_components(panel.components)
    np.testing.assert_array_equal(saved_tables.deserialize_components(table, panel), panel.components)
    for forecast_type in (panel.forecast_type, CategoricalForecasts(("low", "high"), is_ordered=True)):
        stored = serializers.serialize_forecast_type(forecast_type)
        assert serializers.deserialize_forecast_type(stored) == forecast_type
