"""The ensemble of a hub's round, as a submission that is valid under the hub's `tasks.json`."""
