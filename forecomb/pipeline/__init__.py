"""Fit a method to a history, and predict rows in explicit stages."""
