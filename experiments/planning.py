"""Measure `cumulative=True` and `hierarchy=`.

    python experiments/planning.py coverage DIRECTORY   # the service level of lead-time demand
    python experiments/planning.py accuracy DIRECTORY [--tourism DIRECTORY]   # coherent forecasts' errors
    python experiments/planning.py speed                # both options on 10,000 series
    python experiments/planning.py library              # the reconciliation against hierarchicalforecast's

DIRECTORY holds the real pools and `orange_juice.sales.parquet`, whose last 8 weeks are not used.
"""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from paper.study import measure_cpu_seconds
from scipy.signal import lfilter
from scipy.stats import norm

import forecomb

KEYS = ["unique_id", "cutoff", "ds"]
SERVICE_LEVEL = 0.95
WARMUP = 0.25


def replay(table: pd.DataFrame, **options: object) -> pd.DataFrame:
    """Combine the last three quarters of the origins of `table` without look-ahead, and add the actuals."""
    cutoffs = np.unique(table["cutoff"])
    rows = table[table["cutoff"] >= cutoffs[int(WARMUP * len(cutoffs))]]
    result = forecomb.combine(table, rows.drop(columns="y"), **options)
    return result.merge(rows[[*KEYS, "y"]]).sort_values(KEYS, ignore_index=True)


def backtest_smoothers(
    y: np.ndarray, ids: np.ndarray, cutoffs: range, horizon: int, season: int = 1
) -> pd.DataFrame:
    """Return the forecasts of `y` (n_series, n_periods) by exponential smoothers and a seasonal mean."""
    series, cutoff, step = (
        axis.ravel() for axis in np.meshgrid(range(len(y)), cutoffs, range(1, horizon + 1), indexing="ij")
    )
    table = {"unique_id": ids[series], "cutoff": cutoff, "ds": cutoff + step, "y": y[series, cutoff + step]}
    for alpha in (0.05, 0.2, 0.5, 1.0):
        levels = lfilter([alpha], [1, alpha - 1], y, zi=(1 - alpha) * y[:, :8].mean(axis=1, keepdims=True))[0]
        table[f"smoother_{alpha * 100:.0f}"] = levels[series, cutoff]
    table["median_12"] = pd.DataFrame(y.T).rolling(12, 1).median().to_numpy()[cutoff, series]
    if season > 1:
        lag = season * np.ceil(step / season).astype(int)
        table["seasonal"] = (y[series, cutoff + step - lag] + y[series, cutoff + step - lag - season]) / 2
    return pd.DataFrame(table)


def simulate_demand(kind: str, series_count: int, period_count: int, rng: np.random.Generator) -> np.ndarray:
    shocks, scales = rng.normal(size=(series_count, period_count)), rng.lognormal(size=(series_count, 1))
    match kind:
        case "independent":
            return scales * (100 + 10 * shocks)
        case "autoregressive":
            return scales * (100 + 7 * lfilter([1], [1, -0.7], shocks))
        case "random walk":
            return scales * (200 + 3 * shocks.cumsum(axis=1))
        case "skewed":
            return scales * 20 * np.exp(0.8 * shocks)
        case _:
            return rng.poisson(0.3 * scales * rng.gamma(1, size=shocks.shape)).astype(float)


def summarize_coverage(result: pd.DataFrame) -> str:
    windows = result.groupby(["unique_id", "cutoff"])
    # The first origins have no quantiles for the sums that are longer than any known one.
    quantiles = result["combined-q-95"].dropna()
    is_covered = windows["y"].cumsum()[quantiles.index] <= quantiles
    by_step = is_covered.groupby(windows.cumcount()).mean()
    return f"{is_covered.mean():6.1%}   by step: {' '.join(f'{value:.1%}' for value in by_step)}"


def measure_coverage(directory: Path) -> None:
    options = {"quantiles": [SERVICE_LEVEL], "cumulative": True}
    for name in ("orange_juice", "groceries"):
        table = pd.read_parquet(directory / f"{name}.parquet")
        print(f"{name:30}", summarize_coverage(result := replay(table, **options)))
        steps = replay(table, quantiles=[SERVICE_LEVEL])
        windows = [steps["unique_id"], steps["cutoff"]]
        points = steps["combined"].groupby(windows).cumsum()
        margins, is_last = steps["combined-q-95"] - steps["combined"], steps.groupby(windows).cumcount() == 3
        for label, quantiles in {
            "cumulative=True": result["combined-q-95"],
            "sum of quantiles": points + margins.groupby(windows).cumsum(),
            "root sum of squares": points + np.sqrt((margins**2).groupby(windows).cumsum()),
        }.items():
            errors = (steps["y"].groupby(windows).cumsum() - quantiles)[is_last]
            pinball = np.maximum(SERVICE_LEVEL * errors, (SERVICE_LEVEL - 1) * errors).mean()
            print(
                f"  4 weeks, {label:20}{(errors <= 0).mean():6.1%}   safety stock "
                f"{(quantiles - points)[is_last].mean():.4g}   pinball loss {pinball:.4g}"
            )
    rng = np.random.default_rng(0)
    for kind in ("independent", "autoregressive", "random walk", "skewed", "intermittent"):
        y = simulate_demand(kind, 200, 62, rng)
        table = backtest_smoothers(y, np.arange(len(y)), range(30, 54, 2), 8)
        print(f"{kind:30}", summarize_coverage(result := replay(table, **options)))
        if kind == "independent":
            term_count = result["ds"] - result["cutoff"]
            scales = y.mean(axis=1)[result["unique_id"]] / 100
            exact = scales * (100 * term_count + 10 * norm.ppf(SERVICE_LEVEL) * np.sqrt(term_count))
            print(f"  quantile over the exact one: {(result['combined-q-95'] / exact).mean():.3f}")
        # One series, with as little history as `forecast` backtests by default.
        y = simulate_demand(kind, 150, 62, rng)
        table = backtest_smoothers(y, np.arange(len(y)), range(36, 54, 4), 8)
        results = []
        for _, rows in table.groupby("unique_id"):
            history, future = rows[rows["ds"] <= 52], rows[rows["cutoff"] == 52]
            results.append(
                forecomb.combine(history, future.drop(columns="y"), "mean", **options).merge(future)
            )
        print(f"{'  one series, four origins':30}", summarize_coverage(pd.concat(results, ignore_index=True)))


def add_parents(leaves: pd.DataFrame, levels: dict[str, pd.Series]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `leaves` (series by periods) with the sums by each of `levels`, and the hierarchy."""
    parents = [pd.Series([f"{name}:{key}" for key in keys], leaves.index) for name, keys in levels.items()]
    edges = pd.concat(parents).rename_axis("leaf").reset_index(name="parent")
    return pd.concat([leaves, *(leaves.groupby(parent).sum() for parent in parents)]), edges


def simulate_hierarchy(
    kind: str, group_count: int, size: int, period_count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(group_count), size)
    y = simulate_demand(kind, len(groups), period_count, rng)
    factors = 0.03 * rng.normal(size=(group_count + 1, period_count)).cumsum(axis=1)
    y *= np.exp(factors[groups] + factors[-1])
    leaves = pd.DataFrame(y, index=[f"leaf:{index}" for index in range(len(y))])
    return add_parents(leaves, {"group": pd.Series(groups), "total": pd.Series(0 * groups)})


def list_hierarchies(
    directory: Path, tourism: Path | None
) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Yield the name, the table of forecasts and the edges of each hierarchy."""

    def backtest(frame: pd.DataFrame, cutoffs: range, season: int = 1) -> pd.DataFrame:
        return backtest_smoothers(frame.to_numpy(), frame.index.to_numpy(), cutoffs, 4, season)

    for kind in ("autoregressive", "skewed", "intermittent"):
        frame, edges = simulate_hierarchy(kind, 8, 12, 120)
        yield f"simulated, {kind}", backtest(frame, range(24, 116, 4)), edges
    sales = pd.read_parquet(directory / "orange_juice.sales.parquet")
    leaves = sales.pivot(index="unique_id", columns="ds", values="y").iloc[:, :-8].ffill(axis=1).fillna(0)
    keys = sales.groupby("unique_id")[["store", "brand"]].first().assign(total=0)
    leaves.index = "leaf:" + leaves.index
    for names in (["store"], ["brand"], ["store", "brand"]):
        frame, edges = add_parents(leaves, {name: keys[name] for name in [*names, "total"]})
        yield f"orange juice by {' and '.join(names)}", backtest(frame, range(24, 109, 4)), edges
    if tourism is not None:
        edges = pd.read_parquet(tourism / "australian_tourism.hierarchy.parquet")
        visits = pd.read_parquet(tourism / "australian_tourism.parquet")
        frame = visits.pivot(index="unique_id", columns="ds", values="y")
        yield "Australian tourism", backtest(frame, range(12, 32), season=4), edges


def compute_error_ratios(base: pd.DataFrame, coherent: pd.DataFrame) -> str:
    """Format the ratios of the total MAE, of the total RMSE, and the mean ratio of the series' MAEs."""
    errors = pd.DataFrame({"base": base["combined"], "coherent": coherent["combined"]}).sub(base["y"], axis=0)
    mae = errors.abs().groupby(base["unique_id"]).mean().query("base > 0")
    rmse = np.sqrt((errors**2).groupby(base["unique_id"]).mean())
    ratios = [frame["coherent"].sum() / frame["base"].sum() for frame in (mae, rmse)]
    series_ratio = np.exp(np.log(mae["coherent"] / mae["base"]).mean())
    return f"MAE {ratios[0]:.3f}   RMSE {ratios[1]:.3f}   MAE by series {series_ratio:.3f}"


def measure_accuracy(directory: Path, tourism: Path | None) -> None:
    for name, table, edges in list_hierarchies(directory, tourism):
        for loss in (None, "squared"):
            ratios = compute_error_ratios(replay(table, loss=loss), replay(table, loss=loss, hierarchy=edges))
            print(f"{name:34}{loss or 'default':9}{ratios}")


def measure_speed() -> None:
    frame, edges = simulate_hierarchy("intermittent", 100, 100, 68)
    table = backtest_smoothers(frame.to_numpy(), frame.index.to_numpy(), range(24, 64, 4), 4)
    history, future = table[table["cutoff"] < 60], table[table["cutoff"] == 60].drop(columns="y")
    for method in ("auto", "mean"):
        for quantiles in (None, [SERVICE_LEVEL]):
            combine = partial(forecomb.combine, history, future, method, quantiles=quantiles)
            base = measure_cpu_seconds(combine, repeats=3)
            cumulative = measure_cpu_seconds(partial(combine, cumulative=True), repeats=3)
            hierarchy = measure_cpu_seconds(partial(combine, hierarchy=edges), repeats=3)
            print(
                f"{method:5} {quantiles=!s:7} {base:.3f} s   cumulative {cumulative / base:.2f}x   "
                f"hierarchy {hierarchy / base:.2f}x"
            )


def compare_with_library() -> None:
    from hierarchicalforecast.methods import MinTraceSparse
    from scipy import sparse

    from forecomb.aggregation.projection import Nodes, project_leaves

    rng, step_count, leaf_count = np.random.default_rng(0), 4, 10_000
    parents = sparse.vstack([np.ones((1, leaf_count)), sparse.kron(sparse.eye(100), np.ones((1, 100)))])
    matrix = sparse.vstack([parents, sparse.eye(leaf_count)]).tocsr()
    means = matrix @ rng.lognormal(size=leaf_count)
    residuals = np.sqrt(means)[:, None] * rng.normal(size=(len(means), 36))
    forecasts = (means[:, None] + np.sqrt(means)[:, None] * rng.normal(size=(len(means), step_count))).clip(0)
    variances, parent_count = residuals.var(axis=1, ddof=1), parents.shape[0]

    def build_nodes(nodes: slice, lower_bound: float) -> Nodes:
        values = forecasts[nodes].T.ravel()
        problem_index = np.repeat(np.arange(step_count), len(values) // step_count)
        return Nodes(
            values, np.tile(variances[nodes], step_count), np.full(len(values), lower_bound), problem_index
        )

    def reconcile() -> np.ndarray:
        blocks = sparse.csr_array(sparse.kron(sparse.eye(step_count), parents, "csr"))
        nodes = build_nodes(slice(parent_count), -np.inf), build_nodes(slice(parent_count, None), 0)
        return matrix @ project_leaves(blocks, *nodes).reshape(step_count, -1).T

    def reconcile_with_library() -> np.ndarray:
        return MinTraceSparse("wls_var", nonnegative=True).fit_predict(
            S=matrix, y_hat=forecasts, y_insample=residuals, y_hat_insample=0 * residuals
        )["mean"]

    difference = np.abs(reconcile() - reconcile_with_library()).max()
    seconds, library_seconds = (
        measure_cpu_seconds(reconcile, repeats=3),
        measure_cpu_seconds(reconcile_with_library, repeats=1),
    )
    print(
        f"forecomb {seconds:.3f} s, hierarchicalforecast {library_seconds:.3f} s, difference {difference:.1g}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=["coverage", "accuracy", "speed", "library"])
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--tourism", type=Path, help="the directory of the Australian tourism hierarchy")
    arguments = parser.parse_args()
    if arguments.directory is None and arguments.measurement in ("coverage", "accuracy"):
        parser.error(f"{arguments.measurement} requires a directory")
    warnings.simplefilter("ignore", forecomb.InputWarning)
    match arguments.measurement:
        case "coverage":
            measure_coverage(arguments.directory)
        case "accuracy":
            measure_accuracy(arguments.directory, arguments.tourism)
        case "speed":
            measure_speed()
        case "library":
            compare_with_library()


if __name__ == "__main__":
    main()
