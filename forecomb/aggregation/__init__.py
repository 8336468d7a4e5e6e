"""Sums over the steps of the horizon, and over the series of a hierarchy."""
