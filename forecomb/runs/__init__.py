"""Experiment configs, their execution, and run directories."""
