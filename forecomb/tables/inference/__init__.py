"""Infer the `ReadPlan` of a table from the options, the column names and the values."""
