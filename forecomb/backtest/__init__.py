"""Forecaster pools, rolling origins and the Parquet loss store."""
