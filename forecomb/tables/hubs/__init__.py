"""Forecast hubs that follow the hubverse specification: their files, configuration and rules."""
