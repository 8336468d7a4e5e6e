"""Score the default `forecast` on weekly retail sales, with and without the planned prices and promotions.

    python experiments/retail.py SALES.parquet [--back 8] [--stores 10]

The table has `unique_id, ds, store, brand, y, price, deal, feat`: the orange juice sales of Dominick's Finer
Foods, from the R package bayesm. The score is the MAE relative to that of each series' 8-week mean.
`--back` ends the data that many weeks earlier, to tune settings without using the last weeks.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import forecomb

HORIZON = 8
COVARIATES = ["price", "deal", "feat"]


def split_sales(sales: pd.DataFrame, dropped_weeks: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the history and one row per later week, with missing covariates forward-filled."""
    weeks = pd.date_range(
        sales["ds"].min(), sales["ds"].max() - np.timedelta64(7 * dropped_weeks, "D"), freq="7D"
    )
    full_index = pd.MultiIndex.from_product([sales["unique_id"].unique(), weeks], names=["unique_id", "ds"])
    grid = sales.set_index(["unique_id", "ds"]).reindex(full_index).reset_index()
    grid[COVARIATES] = grid.groupby("unique_id")[COVARIATES].ffill()
    history = sales[sales["ds"] < weeks[-HORIZON]]
    return history, grid[grid["ds"] > grid["unique_id"].map(history.groupby("unique_id")["ds"].max())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sales", type=Path)
    parser.add_argument("--back", type=int, default=0)
    parser.add_argument("--stores", type=int, help="use only the first STORES stores")
    parser.add_argument("--data-dir", type=Path, help="the directory of the loss store")
    arguments = parser.parse_args()
    sales = pd.read_parquet(arguments.sales)
    sales = sales[sales["store"].isin(np.unique(sales["store"])[: arguments.stores])]
    history, future_rows = split_sales(sales, arguments.back)
    scored = future_rows.groupby("unique_id").head(HORIZON).dropna(subset="y")
    baseline = scored["unique_id"].map(
        history.groupby("unique_id")["y"].apply(lambda y: y.tail(HORIZON).mean())
    )
    print(
        f"{scored['unique_id'].nunique()} series, {len(scored):,} weeks up to {scored['ds'].max():%Y-%m-%d}"
    )
    for label, future in {
        "sales alone": None,
        "with future=": future_rows[["unique_id", "ds", *COVARIATES]],
    }.items():
        result = scored.merge(
            forecomb.forecast(history, HORIZON, future=future, data_dir=arguments.data_dir), how="left"
        )
        ratio = np.abs(result["combined"] - result["y"]).mean() / np.abs(baseline - scored["y"]).mean()
        print(f"{label:14} {ratio:.3f} of the average's MAE")


if __name__ == "__main__":
    main()
