"""The report: one self-contained HTML file without scripts or external resources."""

import base64
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from forecomb import __version__
from forecomb.atomic import replace_atomically
from forecomb.report.figures import render_figure
from forecomb.report.plots import plot_ranking
from forecomb.report.section import Section
from forecomb.report.text import (
    format_cells,
    format_heading,
    format_number,
    format_report_cells,
    make_figure_name,
    prepare_for_display,
    select_group_columns,
    split_visible_rows,
)

_MAX_GROUP_ROWS = 1000

# A long name may wrap before a CamelCase capital or after an underscore.
_WORD_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])|(?<=_)")


class PageSummary(NamedTuple):
    """The table and figure that precede the sections: a sweep, or the ranking across pools."""

    kind: Literal["sweep", "pools"]
    table: pd.DataFrame
    figure: Figure


class _SectionTables(NamedTuple):
    """The tables that section.html renders for one section."""

    leaderboard: pd.DataFrame
    """The leaderboard with any published entries."""
    row_groups: tuple[pd.DataFrame, pd.DataFrame]
    """The visible and the collapsed rows of `leaderboard`."""
    cells: pd.DataFrame
    """The formatted numeric columns of `leaderboard`."""
    step_cells: pd.DataFrame | None
    group_cells: pd.DataFrame | None
    """The featured method's gap to the benchmark at each horizon step."""
    weight_statistics: pd.DataFrame
    """The leaderboard indexed by method, for `effective_models` and `turnover`."""
    resampling_units: str | None
    """What the bootstrap resampled, or None without significance tests."""


@dataclass(frozen=True)
class Page:
    """The content of an HTML report."""

    title: str
    conclusion: str
    sections: list[Section]
    description: str = ""
    skipped: dict[str, str] = field(default_factory=dict)
    """The error message of each group that could not be loaded."""
    summary: PageSummary | None = None

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """All figures, by file stem."""
        figures: dict[str, Figure] = {} if self.summary is None else {self.summary.kind: self.summary.figure}
        for section in self.sections:
            for kind, figure in section.figures.items():
                figures[make_figure_name(section.title, kind)] = figure
            if section.leaderboard["gap_low"].count() > 1:
                figures[make_figure_name(section.title, "ranking")] = plot_ranking(section)
        return figures

    @cached_property
    def png_images(self) -> dict[str, bytes]:
        return {name: render_figure(figure, "png") for name, figure in self.figures.items()}

    def save_figures(self, output_directory: Path, figure_format: str) -> None:
        for name, figure in self.figures.items():
            content = (
                self.png_images[name] if figure_format == "png" else render_figure(figure, figure_format)
            )
            with replace_atomically(output_directory / f"{name}.{figure_format}") as temporary_path:
                temporary_path.write_bytes(content)

    def tabulate_scores(self) -> pd.DataFrame:
        """Return the ranking scores (n_forecasters, n_sections), sorted by their mean over sections."""
        scores = pd.DataFrame({section.title: section.scores for section in self.sections})
        if self.summary is not None:
            scores = scores.loc[self.summary.table["method"]]
        return scores.loc[scores.mean(axis=1, skipna=False).sort_values(kind="stable").index]

    def write(self, path: Path) -> None:
        loader = PackageLoader("forecomb.report")
        environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        environment.filters.update(
            format_heading=format_heading, format_number=format_number, split_words=_WORD_BOUNDARY.split
        )
        environment.globals.update(
            build_tables=_build_tables, format_cells=format_cells, make_figure_name=make_figure_name
        )
        images = {name: base64.b64encode(content).decode() for name, content in self.png_images.items()}
        html = environment.get_template("report.html").render(page=self, images=images, version=__version__)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(html, "utf-8", errors="replace")


def _build_tables(section: Section) -> _SectionTables:
    leaderboard = prepare_for_display(section.leaderboard, section.metric)
    steps, step_cells = section.step_leaderboards, None
    has_benchmark = section.against not in (None, section.featured_method)
    if steps is not None and has_benchmark and "horizon" in section.figures:
        featured_steps = prepare_for_display(
            steps[steps["method"] == section.featured_method], section.metric
        )
        step_cells = format_cells(featured_steps[["step", section.metric, "ratio", "gap", "dm_p"]])
    group_cells = None
    if (groups := section.group_leaderboards) is not None:
        group_cells = format_cells(select_group_columns(groups.head(_MAX_GROUP_ROWS), section.metric))
    return _SectionTables(
        leaderboard=leaderboard,
        row_groups=split_visible_rows(leaderboard, section.against),
        cells=format_report_cells(leaderboard, section.metric, section.against),
        step_cells=step_cells,
        group_cells=group_cells,
        weight_statistics=section.leaderboard.set_index("method"),
        resampling_units=None if section.significance is None else section.significance.basis,
    )
