"""Losses, Naive2, the M4 metrics and significance tests."""
