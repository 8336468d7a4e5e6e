"""Adapters that put each kind of model behind the `Forecaster` interface."""
