"""The config, backtest and documentation output that the scripts of the M4 study have in common."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from forecomb.data.panel import Panel
from forecomb.runs.config import find_config, load_config
from forecomb.runs.m4.sweep import draw_split, run_trials
from forecomb.tables.datasets import DatasetGroup

_DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_STUDY_PAGE = _DOCS_DIRECTORY / "benchmarks" / "m4-study.md"
IMAGE_DIRECTORY = _DOCS_DIRECTORY / "images"
CONFIG = load_config(find_config("m4-study"))
COMPLETE_GROUPS = ("Yearly", "Quarterly")


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="downloads and the loss store")
    parser.add_argument("--jobs", type=int, help="worker processes; all cores by default")
    return parser


def forecast_test_period(group: DatasetGroup, arguments: argparse.Namespace) -> Panel:
    """Forecast from the end of `group.train` with the study's models, and attach `group.test` as actuals."""
    pipeline = CONFIG.build_pipeline(store=arguments.data_dir / "store", jobs=arguments.jobs, progress=True)
    return replace(pipeline.backtest(group.train, group.horizon, group.test_ds).future, y=group.test.ravel())


def run_study_trials(rows: Panel, group_name: str, rng: np.random.Generator) -> pd.DataFrame:
    """Run the study's sweep on `rows`."""
    split = draw_split(rows, CONFIG.sweep, rng)
    return run_trials(split, CONFIG.build_methods(), CONFIG.sweep, rng).assign(group=group_name)


def publish_table(name: str, table: pd.DataFrame) -> None:
    """Print `table` as Markdown, and replace the table after the marker `name` on the study's page."""
    rows = [list(table.columns), ["---"] * table.shape[1], *table.astype(str).to_numpy().tolist()]
    markdown = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    print(f"{name}\n\n{markdown}")
    marker = f"<!-- table: {name} -->\n"
    text, count = re.subn(rf"{marker}(\|.*\n)*", lambda _: marker + markdown, _STUDY_PAGE.read_text("utf-8"))
    if count != 1:
        raise SystemExit(f"{_STUDY_PAGE} must contain the line {marker.strip()} once, not {count} times.")
    _STUDY_PAGE.write_text(text, "utf-8")
