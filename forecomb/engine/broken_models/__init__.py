"""Detect a model that is broken across the panel at an origin: dead, rescaled, misaligned or a placeholder.

Averaging its deviations from the consensus over series finds faults that are too small to see in any one row.
"""
