"""A finished run, as returned by `run` and `open_run`."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa

from forecomb.errors import InputError, make_unknown_name_error
from forecomb.report.sweep import tabulate_sweep
from forecomb.report.text import format_leaderboards, format_table, replace_control_characters
from forecomb.runs.competition import get_period_name
from forecomb.runs.directory import read_manifest
from forecomb.runs.manifest import GroupEntry, Manifest
from forecomb.scoring.published import select_published_entries
from forecomb.tables.files.reading import read_table
from forecomb.tables.options import TableOptions

SCORES_FILE = "scores.csv"
SWEEP_FILE = "sweep.csv"
RANKING_FILE = "ranking.csv"
FORECASTS_FILE = "forecasts.parquet"
QUANTILES_FILE = "quantiles.parquet"
PROBABILITIES_FILE = "probabilities.parquet"
WEIGHTS_FILE = "weights.parquet"
REPORT_FILE = "report.html"
_MAX_LISTED_FAILURES = 6


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """The results of a run. Its `repr` is the leaderboards. Parquet files are read on first access."""

    folder: Path
    """The run directory."""
    manifest: Manifest
    """The content of run.json: the resolved config, library versions and data fingerprints."""
    scores: pd.DataFrame
    """One row per group and forecaster, best first, followed by the total of a complete competition."""
    sweep: pd.DataFrame | None
    """`group, n_fitting, draw, method, smape`, if the config has a sweep."""
    ranking: pd.DataFrame | None
    """`method, geometric_mean, low, high, win_rate, worst, worst_pool`, if the config lists pools."""

    @property
    def conclusion(self) -> str:
        return self.manifest["conclusion"]

    @property
    def skipped(self) -> dict[str, str]:
        """The error message of each group that could not be loaded."""
        return self.manifest["skipped"]

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    @cached_property
    def forecasts(self) -> pd.DataFrame:
        """`group, unique_id, ds, y`, and one column per method and model."""
        return self._read_parquet(FORECASTS_FILE)

    @cached_property
    def quantiles(self) -> pd.DataFrame | None:
        """The keys of `forecasts`, `quantile` and one column per method; None if no quantile was scored."""
        return self._read_parquet(QUANTILES_FILE) if QUANTILES_FILE in self.manifest["files"] else None

    @cached_property
    def probabilities(self) -> pd.DataFrame | None:
        """The keys of `forecasts`, `category` and one column per method; None if no pool has categories."""
        return (
            self._read_parquet(PROBABILITIES_FILE) if PROBABILITIES_FILE in self.manifest["files"] else None
        )

    @cached_property
    def weights(self) -> pd.DataFrame:
        """`group, method, unique_id, model, weight`."""
        return self._read_parquet(WEIGHTS_FILE)

    def forecasts_of(self, name: str) -> pd.DataFrame:
        """Read only the columns `group, unique_id, ds, y` and that of the method or model `name`."""
        if name not in set(self.scores["method"]):
            raise make_unknown_name_error("method", name, self.scores["method"].unique())
        return self._read_parquet(FORECASTS_FILE, ["group", "unique_id", "ds", "y", name])

    def published(self, group: str) -> pd.DataFrame:
        """Return the M4 entries that are comparable with `group`. A sample or validation run has none."""
        leaderboard = self.scores[self.scores["group"] == group]
        if leaderboard.empty:
            raise make_unknown_name_error("group", group, self.scores["group"].unique())
        return select_published_entries(leaderboard)

    def __repr__(self) -> str:
        groups = {name: _add_failure_note(entry) for name, entry in self.manifest["groups"].items()}
        if self.sweep is None:
            leaderboards = self.scores.groupby("group", sort=False)
            paragraphs = [
                format_leaderboards((groups[name], leaderboard) for name, leaderboard in leaderboards)
            ]
        else:
            table = format_table(tabulate_sweep(self.sweep), left_aligned=("Group",))
            period = get_period_name(self.manifest["validation"])
            paragraphs = [
                f"Held-out sMAPE on the {period}, mean ± standard deviation over the draws\n{table}"
            ]
            for entry in groups.values():
                paragraphs.append(
                    replace_control_characters(" ".join([f"{entry['title']}:", *entry["notes"]]))
                )
        if self.ranking is not None:
            table = format_table(self.ranking, left_aligned=("method", "worst_pool"))
            paragraphs.append(f"Ranking across pools: relative error with its 95% interval\n{table}")
        paragraphs += [
            replace_control_characters(f"{group} was skipped: {reason}")
            for group, reason in self.skipped.items()
        ]
        return "\n\n".join([*paragraphs, replace_control_characters(self.conclusion)])

    def _read_parquet(self, file_name: str, columns: list[str] | None = None) -> pd.DataFrame:
        if read_manifest(self.folder) != self.manifest:
            raise InputError(f"Another run has been written to {self.folder} since this one was opened.")
        try:
            return pd.read_parquet(self.folder / file_name, columns=columns)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot read {self.folder / file_name}: {error}") from error


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Open the finished run in the directory `folder`."""
    directory = Path(folder).absolute()
    manifest = read_manifest(directory)
    if not manifest.get("finished"):
        raise InputError(
            f"The run in {directory} did not finish. Run it again; it resumes from the loss store."
        )
    if SCORES_FILE not in manifest["files"]:
        raise InputError(f"The run in {directory} has no {SCORES_FILE}.")
    csv_names = [name for name in (SCORES_FILE, SWEEP_FILE, RANKING_FILE) if name in manifest["files"]]
    tables = {name: _read_csv(directory / name) for name in csv_names}
    return Run(directory, manifest, tables[SCORES_FILE], tables.get(SWEEP_FILE), tables.get(RANKING_FILE))


def _read_csv(path: Path) -> pd.DataFrame:
    """Read one of a run's CSV files, and restore the dtypes that it was written from."""
    id_column = "worst_pool" if path.name == RANKING_FILE else "group"
    table = read_table(path, TableOptions(id_col=id_column, model_col="method", decimal="."))
    table = table.astype(dict.fromkeys(table.columns[table.isna().all()], float))
    for name in table.columns.intersection(["complete", "in_mcs", "ranked"]):
        table[name] = table[name].map({"True": True, "False": False}).astype("boolean")
    return table.astype(dict.fromkeys(table.columns.intersection(["group", "method", "worst_pool"]), str))


def _add_failure_note(entry: GroupEntry) -> GroupEntry:
    """Return `entry` with a note that counts each model's failed fits, if there are any."""
    counts = [f"{model} {failure['missing']:,}" for model, failure in entry.get("failures", {}).items()]
    if not counts:
        return entry
    listing = ", ".join(counts[:_MAX_LISTED_FAILURES])
    if len(counts) > _MAX_LISTED_FAILURES:
        listing += f" and {len(counts) - _MAX_LISTED_FAILURES} more"
    note = f"Failed fits, which are common on very short series (the report has the reasons): {listing}."
    return {**entry, "notes": [*entry["notes"], note]}
