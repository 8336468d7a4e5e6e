"""Evaluate the real pools in a directory, and rank the methods across them.

    python experiments/pools.py DIRECTORY --methods auto,race,mlpol

Every NAME.parquet is a pool. A NAME.official.parquet next to it has a forecast hub's official ensembles, of
which "…-ensemble" is the benchmark, and the versions of its actuals are in NAME.actuals.parquet.
Pools of points and pools of quantiles are ranked separately.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd
from hubs import add_vintages_argument, get_vintages_path, read_hub_forecasts

import forecomb

# Their forecasts were made for this project, so they are excluded from the geometric mean.
UNRANKED_POOLS = ("orange_juice", "groceries")


def build_pool_entry(path: Path) -> dict[str, object]:
    entry: dict[str, object] = {"file": str(path.absolute()), "ranked": path.stem not in UNRANKED_POOLS}
    if (official := path.with_suffix(".official.parquet")).exists():
        names = pd.read_parquet(official, columns=["model"])["model"].unique()
        entry |= {
            "rivals": str(official.absolute()),
            "against": next(name for name in names if name.endswith("-ensemble")),
        }
    return entry


def format_pool_entry(
    entry: dict[str, object], vintages_directory: Path | None, work_directory: Path
) -> list[str]:
    """Return the TOML lines of `entry`. A hub is copied to `work_directory` with its issue dates."""
    if "rivals" in entry:
        path = Path(str(entry["file"]))
        read_hub_forecasts(path).to_parquet(work_directory / path.name)
        entry = entry | {
            "file": str(work_directory / path.name),
            "actuals": str(get_vintages_path(path, vintages_directory)),
            "columns.issue_date_col": "issue_date",
        }
    return ["[[pools]]", *(f"{key} = {json.dumps(value)}" for key, value in entry.items())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--methods", default="auto,race,mean,median,mlpol,boa", help="as A,B,C")
    parser.add_argument(
        "--quantiles", action="store_true", help="the hubs' pools, instead of the point pools"
    )
    parser.add_argument("--groups", help="only these pools, as A,B")
    parser.add_argument("--out", type=Path, help="the run directory; runs/pools or runs/hubs by default")
    add_vintages_argument(parser)
    arguments = parser.parse_args()
    entries = [
        build_pool_entry(path)
        for path in sorted(arguments.directory.glob("*.parquet"))
        if "." not in path.stem
    ]
    lines = [f"methods = {json.dumps(arguments.methods.split(','))}"]
    with tempfile.TemporaryDirectory() as directory:
        for entry in entries:
            if ("rivals" in entry) == arguments.quantiles:
                lines += format_pool_entry(entry, arguments.vintages, Path(directory))
        config = Path(directory, "hubs.toml" if arguments.quantiles else "pools.toml")
        config.write_text("\n".join(lines), "utf-8")
        print(
            forecomb.run(config, groups=arguments.groups and arguments.groups.split(","), out=arguments.out)
        )


if __name__ == "__main__":
    main()
