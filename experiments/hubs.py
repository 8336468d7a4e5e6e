"""The forecast hubs' pools with their issue dates, and the published versions of their actuals."""

import argparse
from pathlib import Path

import pandas as pd

# Forecasts were due on the Wednesday after their cutoff, when the cutoff's count had just been published.
ISSUE_LAG = pd.Timedelta(4, "D")


def add_vintages_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vintages", type=Path, help="the directory of each hub's NAME.actuals.parquet; DIRECTORY by default"
    )


def get_vintages_path(pool_path: Path, vintages_directory: Path | None) -> Path:
    """Return the path of the table `unique_id, ds, as_of, y` for the hub at `pool_path`."""
    return (vintages_directory or pool_path.parent).absolute() / f"{pool_path.stem}.actuals.parquet"


def read_hub_forecasts(pool_path: Path) -> pd.DataFrame:
    """Return the hub's forecasts with a column `issue_date`, and without the final counts."""
    table = pd.read_parquet(pool_path).drop(columns="y")
    return table.assign(issue_date=table["cutoff"] + ISSUE_LAG)
