"""Scoring and ranking of methods and models on a common set of rows."""
