"""Evaluate the methods on the models of configs/m4.toml: a comparison, an ablation and a stress test.

    python experiments/accuracy.py rivals [--validation] [--only m3,m1]
    python experiments/accuracy.py ablation
    python experiments/accuracy.py stress

Only `rivals` scores a test period or uses M1 and Tourism. Backtests are read from the loss store. Scores are
appended to runs/accuracy/, so an interrupted run resumes. Delete that directory to start again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import typer
from paper.study import print_table

from forecomb.arrays import Floats
from forecomb.backtest.run import Backtest
from forecomb.data.panel import Panel
from forecomb.distributions.levels import parse_requested_levels
from forecomb.methods.registry import METHODS, get_option_names, make_method
from forecomb.runs.backtesting import BacktestSplit
from forecomb.runs.config import find_config, load_config
from forecomb.scoring.metrics import mase_scales, score
from forecomb.scoring.naive2 import naive2
from forecomb.tables.datasets import DatasetGroup, get_group_names, load_group

CONFIG = load_config(find_config("m4"))
TUNING_GROUPS = [("m3", name) for name in get_group_names("m3")]
TUNING_GROUPS += [("m4", name) for name in ("Yearly", "Quarterly", "Weekly", "Hourly")]
HOLDOUT_GROUPS = [("m4", "Monthly")]
HOLDOUT_GROUPS += [(dataset, name) for dataset in ("m1", "tourism") for name in get_group_names(dataset)]
# The ablation and the stress test fit many variants, so they use small groups.
SMALL_GROUPS = [("m3", "Yearly"), ("m3", "Quarterly"), ("m3", "Other")]
COPY_COUNT = 5
STRESSED_METHODS = (
    "auto",
    "race",
    "mean",
    "median",
    "best",
    "inverse_loss",
    "nnls",
    "greedy",
    "boa",
    "mlpol",
)
QUANTILE_METHODS = ("quantile_mean", "quantile_median", "linear_pool", "crps_learning")

app = typer.Typer(help=__doc__, pretty_exceptions_enable=False)


class Variant(NamedTuple):
    """A method with its options on a set of models. The two labels identify its score."""

    pool_label: str
    method_label: str
    forecasts: dict[str, Floats]
    method: str
    options: dict[str, Any]


@dataclass(frozen=True)
class BenchmarkGroup:
    """A group of a data set, which is loaded and backtested on first use."""

    dataset: str
    name: str
    validation: bool
    data_dir: Path

    @cached_property
    def group(self) -> DatasetGroup:
        group = load_group(self.dataset, self.name, self.data_dir)
        return group.for_validation() if self.validation else group

    @cached_property
    def panel(self) -> Panel:
        pipeline = CONFIG.build_pipeline(store=self.data_dir / "store", progress=True)
        # The levels are part of the store's key, so requesting them reuses the backtests of `forecomb run`.
        levels = parse_requested_levels(CONFIG.levels, CONFIG.quantiles).levels
        return pipeline.backtest(
            self.group.train, self.group.horizon, self.group.test_ds, levels
        ).panel.points()

    @property
    def forecasts(self) -> dict[str, Floats]:
        return dict(zip(self.panel.models, self.panel.forecasts, strict=True))

    @cached_property
    def naive2_forecasts(self) -> Floats:
        return naive2(self.group.train, self.group.horizon)

    @cached_property
    def scales(self) -> Floats:
        return mase_scales(self.group.train)

    def compute_owa(self, variant: Variant) -> float:
        models = tuple(sorted(variant.forecasts))
        panel = replace(
            self.panel, models=models, forecasts=np.array([variant.forecasts[name] for name in models])
        )
        split = BacktestSplit(Backtest(panel), CONFIG.nonnegative)
        combined = split.combine(make_method(variant.method, variant.options)).forecast.values
        return score(
            self.group.test, combined.reshape(-1, self.group.horizon), self.naive2_forecasts, self.scales
        ).owa


def collect_scores(
    name: str,
    groups: list[tuple[str, str]],
    generate_variants: Callable[[BenchmarkGroup], Iterator[Variant]],
    *,
    validation: bool,
    data_dir: Path,
) -> pd.DataFrame:
    """Return `group, pool, method, owa` for each variant, using runs/accuracy/NAME.csv as a cache."""
    path = Path("runs", "accuracy", f"{name}.csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.write_text("group,pool,method,owa\n")
    completed_keys = set(pd.read_csv(path).iloc[:, :3].itertuples(index=False, name=None))
    for dataset, group_name in groups:
        benchmark = BenchmarkGroup(dataset, group_name, validation, data_dir)
        for variant in generate_variants(benchmark):
            key = (f"{dataset} {group_name}", variant.pool_label, variant.method_label)
            if key not in completed_keys:
                row = pd.DataFrame([[*key, benchmark.compute_owa(variant)]])
                row.to_csv(path, mode="a", header=False, index=False)
    scores = pd.read_csv(path)
    return scores[scores["group"].isin([" ".join(group) for group in groups])]


def compute_geometric_means(table: pd.DataFrame) -> pd.Series:
    return np.exp(np.log(table).mean(axis=1, skipna=False))


def format_change(ratio: float) -> str:
    return f"{100 * (ratio - 1):+,.1f}%"


@app.command("rivals")
def compare_methods(
    validation: bool = False, only: str = "m1,m3,m4,tourism", data_dir: Path = Path("data")
) -> None:
    """Score every point method, with its defaults and with pooling=1, on the data sets in `only`."""

    def generate_variants(benchmark: BenchmarkGroup) -> Iterator[Variant]:
        for name in METHODS:
            if name in QUANTILE_METHODS:
                continue
            yield Variant("recipe", name, benchmark.forecasts, name, {})
            if "pooling" in get_option_names(name) and name not in ("auto", "race", "learned"):
                yield Variant("recipe", f"{name}, pooling=1", benchmark.forecasts, name, {"pooling": 1})

    candidates = TUNING_GROUPS if validation else TUNING_GROUPS + HOLDOUT_GROUPS
    groups = [(dataset, name) for dataset, name in candidates if dataset in only.split(",")]
    file_stem = "rivals-validation" if validation else "rivals"
    scores = collect_scores(file_stem, groups, generate_variants, validation=validation, data_dir=data_dir)
    table = scores.pivot_table("owa", "method", "group", sort=False)
    ratios = table / table.loc["mean"]
    means = compute_geometric_means(ratios).sort_values()
    method_names = means.index.str.replace(r", pooling=.*", "", regex=True)
    rows = [
        [label, *map(format_change, (means[label], means[label] / means["median"], ratios.loc[label].max()))]
        for label in means.index[~method_names.duplicated()]
    ]
    header = ["Method", "Against the mean", "Against the median", "Worst group against the mean"]
    print_table("Each method with or without pooling, whichever is better", header, rows)


@app.command("ablation")
def run_ablation(data_dir: Path = Path("data")) -> None:
    """Score the default method with one change at a time, on the validation periods."""
    global_models = {spec.name for spec in CONFIG.resolve_models() if spec.is_global}
    options_by_label: dict[str, dict[str, Any]] = {
        "Default": {},
        "No correction": {"correct": False},
        "No trimmed mean": {"centre": 0},
        "No constrained least squares": {"gradient": 0},
        "No pooling across series": {"pooling": 0},
        "Tilt: 0": {"tilt": 0},
        "Weights per step": {"per_step": True},
    }

    def generate_variants(benchmark: BenchmarkGroup) -> Iterator[Variant]:
        forecasts = benchmark.forecasts
        for label, options in options_by_label.items():
            yield Variant("recipe", label, forecasts, "auto", options)
        yield Variant("recipe", "The race alone", forecasts, "race", {})
        for label, is_global in [("Local models only", False), ("Global models only", True)]:
            subset = {
                name: values for name, values in forecasts.items() if (name in global_models) == is_global
            }
            yield Variant("part", label, subset, "auto", {})

    scores = collect_scores("ablation", SMALL_GROUPS, generate_variants, validation=True, data_dir=data_dir)
    table = scores.pivot_table("owa", "method", "group", sort=False)
    ratios = table / table.loc["Default"]
    rows = [
        [label, *map(format_change, (mean, ratios.loc[label].min(), ratios.loc[label].max()))]
        for label, mean in compute_geometric_means(ratios).drop("Default").items()
    ]
    print_table("Change in OWA", ["Change", "All groups", "Best group", "Worst group"], rows)


def generate_stressed_pools(benchmark: BenchmarkGroup) -> Iterator[tuple[str, dict[str, Floats]]]:
    """Yield (label, forecasts) for the original models, and with duplicates or uninformative models added."""
    panel, forecasts, rng = benchmark.panel, benchmark.forecasts, np.random.default_rng(0)
    actuals = panel.y.copy()
    actuals[np.isnan(actuals)] = benchmark.group.test.ravel()

    def compute_series_mae(values: Floats) -> Floats:
        return pd.Series(np.abs(actuals - values)).groupby(panel.owner).transform("mean").to_numpy()

    yield "plain", forecasts
    for name, values in forecasts.items():
        copy_names = [f"{name} {index}" for index in range(COPY_COUNT)]
        yield f"exact copies: {name}", forecasts | dict.fromkeys(copy_names, values)
        noise = 0.01 * compute_series_mae(values) * rng.standard_normal((COPY_COUNT, len(values)))
        yield f"near copies: {name}", forecasts | dict(zip(copy_names, values + noise, strict=True))
    median = np.nanmedian(panel.forecasts, axis=0)
    noise = 5 * compute_series_mae(median) * rng.standard_normal(len(median))
    yield "useless: three", forecasts | {"zero": 0 * median, "double": 2 * median, "noise": median + noise}


@app.command("stress")
def run_stress_test(data_dir: Path = Path("data")) -> None:
    """Add five exact or near duplicates of each model, or three useless models, on validation periods."""

    def generate_variants(benchmark: BenchmarkGroup) -> Iterator[Variant]:
        for label, forecasts in generate_stressed_pools(benchmark):
            for name in STRESSED_METHODS:
                yield Variant(label, name, forecasts, name, {})

    scores = collect_scores("stress", SMALL_GROUPS, generate_variants, validation=True, data_dir=data_dir)
    original_owa = scores[scores["pool"] == "plain"].set_index(["group", "method"])["owa"]
    keys = list(zip(scores["group"], scores["method"], strict=True))
    scores["change"] = (scores["owa"] / original_owa.loc[keys].to_numpy() - 1).abs()
    scores["kind"] = scores["pool"].str.partition(":")[0]
    max_changes = scores.pivot_table("change", "method", "kind", "max")[
        ["exact copies", "near copies", "useless"]
    ]
    rows = [
        [label, *(f"{100 * change:,.1f}%" for change in max_changes.loc[label])]
        for label in max_changes.max(axis=1).sort_values().index
    ]
    header = ["Method", "Five exact copies", "Five near copies", "Three useless"]
    print_table("Maximum change in OWA", header, rows)


if __name__ == "__main__":
    app()
