"""Checks of a combiner's latest forecasts and actuals against its earlier ones."""
