"""The schema of run.json, the manifest of a run directory."""

from typing import Any, NotRequired, TypedDict

from forecomb.report.text import LeaderboardMetadata


class FailureEntry(TypedDict):
    """The failed backtest fits of one model."""

    missing: int
    """The number of (series, origin) pairs without a forecast."""
    reason: str
    """The error message of the first failure."""
    series: Any
    """The series id of the first failure."""


class DataProvenance(TypedDict, total=False):
    """The keys of a group's entry that describe its input data."""

    failures: dict[str, FailureEntry]
    extent: str
    """The number of series as text. A pool has none."""
    fingerprint: str
    """The SHA-256 digest of the data."""


class GroupEntry(LeaderboardMetadata, DataProvenance):
    """An entry of `groups`. That of the total has only the keys of `LeaderboardMetadata`."""

    settings: NotRequired[dict[str, dict[str, Any]]]
    """Each method's options after tuning."""


class Manifest(TypedDict, total=False):
    """The content of run.json. An unfinished run has only the first four keys."""

    format: str
    format_version: int
    finished: bool
    files: list[str]
    """The run's files, as POSIX paths relative to the run directory."""
    name: str
    validation: bool
    conclusion: str
    config: dict[str, Any]
    versions: dict[str, str]
    groups: dict[str, GroupEntry]
    skipped: dict[str, str]
    """The error message of each group that could not be loaded."""
