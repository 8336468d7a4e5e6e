"""Output of a run's tables, report and manifest."""

import json
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from forecomb import __version__
from forecomb.evaluation.leaderboard import drop_baselines, rank_across_pools
from forecomb.report.conclusion import format_conclusion, format_pools_conclusion
from forecomb.report.page import Page, PageSummary
from forecomb.report.plots import FIGURE_KINDS, plot_pool_ranking
from forecomb.report.section import Section
from forecomb.report.sweep import format_sweep_conclusion, plot_sweep, tabulate_sweep
from forecomb.report.text import make_figure_name
from forecomb.runs.competition import TOTAL_GROUP, build_total_section
from forecomb.runs.config import Config
from forecomb.runs.directory import FIGURES_DIRECTORY, publish_files, read_manifest
from forecomb.runs.group_result import GroupResult
from forecomb.runs.groups import format_group_title
from forecomb.runs.m4.submission_files import pivot_to_submission
from forecomb.runs.manifest import Manifest
from forecomb.runs.record import (
    FORECASTS_FILE,
    PROBABILITIES_FILE,
    QUANTILES_FILE,
    RANKING_FILE,
    REPORT_FILE,
    SCORES_FILE,
    SWEEP_FILE,
    WEIGHTS_FILE,
    Run,
)
from forecomb.tables.files.writing import write_table

_PARQUET_FILES = (FORECASTS_FILE, QUANTILES_FILE, PROBABILITIES_FILE, WEIGHTS_FILE)
_RECORDED_LIBRARIES = ("numpy", "numba", "pandas", "scipy", "statsforecast", "scikit-learn", "lightgbm")


def list_output_files(config: Config, groups: Iterable[str], *, validation: bool) -> list[str]:
    """Return the relative path of every file that a run of `config` on `groups` may write."""
    file_names = [SCORES_FILE, *_PARQUET_FILES, REPORT_FILE]
    titles = [format_group_title(config.dataset, name) for name in (*groups, TOTAL_GROUP)]
    figure_names = [make_figure_name(title, kind) for title in titles for kind in FIGURE_KINDS]
    if submission_name := _get_submission_name(config, validation):
        file_names.append(submission_name)
    if config.sweep:
        file_names.append(SWEEP_FILE)
        figure_names.append("sweep")
    if config.pools:
        file_names.append(RANKING_FILE)
        figure_names.append("pools")
    return file_names + [f"{FIGURES_DIRECTORY}/{name}.{config.figure_format}" for name in figure_names]


def write_run(
    directory: Path,
    name: str,
    config: Config,
    results: list[GroupResult],
    *,
    skipped: dict[str, str],
    validation: bool,
) -> Run:
    """Write the files of the run `name` to `directory`, replacing those of any previous run."""
    sections = [result.section for result in results]
    total = build_total_section([result.scores for result in results], sections)
    totals = [] if total is None else [total]
    scores = drop_baselines(
        pd.concat([section.leaderboard for section in sections + totals], ignore_index=True)
    )
    csv_tables = {SCORES_FILE: scores}

    summary, run_conclusion = None, format_conclusion(totals or sections)
    if config.sweep is not None:
        trials = csv_tables[SWEEP_FILE] = pd.concat([result.trials for result in results], ignore_index=True)
        titles = {
            result.name: f"{result.section.title}\n{result.manifest_entry['extent']}" for result in results
        }
        summary = PageSummary("sweep", tabulate_sweep(trials), plot_sweep(trials, titles))
        run_conclusion = format_sweep_conclusion(trials)
    elif config.pools and (
        ranked := [section for section in sections if section.leaderboard["ranked"].all()]
    ):
        ratios = _tabulate_ratios(ranked)
        ranking = csv_tables[RANKING_FILE] = rank_across_pools(ratios)
        summary = PageSummary("pools", ranking, plot_pool_ranking(ranking, ratios))
        run_conclusion = (
            format_pools_conclusion(ranking, ranked) if len(ranked) > 1 else format_conclusion(ranked)
        )
    page = Page(name, run_conclusion, totals + sections, config.description, skipped, summary)

    group_entries = {result.name: result.manifest_entry for result in results}
    if total is not None:
        group_entries[TOTAL_GROUP] = {**total.metadata}
    manifest = Manifest(
        name=name,
        validation=validation,
        conclusion=run_conclusion,
        config=config.model_dump(exclude_none=True),
        versions=_get_versions(),
        groups=group_entries,
        skipped=skipped,
    )
    # A setting may be infinite or an arbitrary object. Strict JSON has neither, so they become strings.
    manifest = json.loads(json.dumps(manifest, default=str), parse_constant=str)

    with publish_files(directory, manifest) as staging:
        for file_name, table in csv_tables.items():
            write_table(table, staging / file_name)
        for file_name in _PARQUET_FILES:
            if tables := [table for result in results for table in result.parquet_tables[file_name]]:
                _write_parquet(tables, staging / file_name)
        if submission_name := _get_submission_name(config, validation):
            forecasts = pd.read_parquet(
                staging / FORECASTS_FILE, columns=["unique_id", sections[0].featured_method]
            )
            write_table(pivot_to_submission(forecasts).reset_index(), staging / submission_name)
        page.write(staging / REPORT_FILE)
        page.save_figures(staging / FIGURES_DIRECTORY, config.figure_format)
    sweep, ranking = csv_tables.get(SWEEP_FILE), csv_tables.get(RANKING_FILE)
    return Run(directory.absolute(), read_manifest(directory), scores, sweep, ranking)


def _tabulate_ratios(sections: list[Section]) -> pd.DataFrame:
    """Return the relative errors (n_methods, n_pools) of the combination methods."""
    ratios = {}
    for section in sections:
        ratios[section.title] = section.leaderboard.query("kind == 'combiner'").set_index("method")[
            "relative"
        ]
    return pd.DataFrame(ratios)


def _get_versions() -> dict[str, str]:
    libraries = {library: version(library) for library in _RECORDED_LIBRARIES}
    return {"python": platform.python_version(), "forecomb": __version__, **libraries}


def _get_submission_name(config: Config, validation: bool) -> str | None:
    """Return the name of the M4 submission file, or None if the run writes none."""
    if str(config.dataset).lower() != "m4" or config.sweep is not None:
        return None
    return "submission-validation.csv" if validation else "submission.csv"


def _write_parquet(tables: list[pa.Table], path: Path) -> None:
    """Concatenate `tables` to `path`. Absent columns are null, and columns of mixed types become strings."""
    column_types = pd.DataFrame([{field.name: str(field.type) for field in table.schema} for table in tables])
    mixed_columns = set(column_types.columns[column_types.nunique() > 1])

    def cast_mixed_columns(table: pa.Table) -> pa.Table:
        fields = [
            field.with_type(pa.string()) if field.name in mixed_columns else field for field in table.schema
        ]
        return table.cast(pa.schema(fields)) if mixed_columns else table

    table = pa.concat_tables(map(cast_mixed_columns, tables), promote_options="default")
    dictionary_columns = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    pq.write_table(table, path, use_dictionary=dictionary_columns)
