"""Measure how often the checks of `Combiner.get_status` alert on real pools, without and with a fault.

    python experiments/monitoring.py DIRECTORY [--periods 40] [--pools A,B]

Every NAME.parquet is a pool. At evenly spaced origins in the last three quarters of each, the combiner holds
the actuals up to that origin and the forecasts made at it. Faults are injected at about eight of them.
"""

import argparse
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from forecomb import InputWarning
from forecomb.data.matching import filter_rows
from forecomb.data.panel import Panel
from forecomb.engine.method import Method
from forecomb.methods.registry import make_method
from forecomb.monitoring.monitor import Monitor
from forecomb.monitoring.sample import select_sample
from forecomb.pipeline.fitted import tune_pipeline
from forecomb.tables.forecasts import read_forecasts

LEAD_MODEL_FACTORS = {"lead missing": np.nan, "lead zero": 0.0, "lead × 1.4": 1.4}
ACTUAL_FACTORS = {"actuals zero": 0.0, "actuals × 0.75": 0.75}
FAULT_ORIGIN_COUNT = 8


def build_monitor(panel: Panel, origin: int, method: Method) -> Monitor:
    pipeline = tune_pipeline(method, filter_rows(panel, panel.ds <= origin))
    pending_rows = filter_rows(panel, (panel.cutoff <= origin) & (panel.ds > origin))
    return Monitor(pipeline, select_sample(pipeline, pending_rows, has_cutoff=True))


def scale_model(panel: Panel, origin: int, model: int, factor: float) -> Panel:
    is_scaled = (np.arange(len(panel.models)) == model)[:, None] & (panel.cutoff == origin)
    factors = np.where(is_scaled, factor, 1.0)
    quantiles = None if panel.quantiles is None else panel.quantiles * factors
    return replace(panel, forecasts=panel.forecasts * factors, quantiles=quantiles)


def measure_pool(path: Path, period_count: int) -> dict[str, list[bool]]:
    """Return, for no fault and for each fault, whether each tested origin alerts."""
    panel = read_forecasts(path).panel
    panel = filter_rows(panel, ~np.isnan(panel.y))
    origins = np.unique(panel.cutoff)
    indices = np.unique(np.linspace(len(origins) // 4, len(origins) - 1, period_count).astype(int))
    method = make_method("auto").tune(filter_rows(panel, panel.ds <= origins[indices[0]]))
    alerts = defaultdict(list)
    for position, index in enumerate(indices[::-1]):
        origin = origins[index]
        monitor = build_monitor(panel, origin, method)
        alerts["status"].append(any(result.is_alert for result in monitor.run_checks()))
        alerts["warning"].append(bool(monitor.find_alerts(forecasts=True, actuals=True)))
        if position % max(len(indices) // FAULT_ORIGIN_COUNT, 1):
            continue
        lead = monitor.lead_model_index
        for name, factor in LEAD_MODEL_FACTORS.items():
            faulty_monitor = build_monitor(scale_model(panel, origin, lead, factor), origin, method)
            results = faulty_monitor.find_alerts(forecasts=True, actuals=False)
            alerts[name].append(any(result.model == panel.models[lead] for result in results))
        for name, factor in ACTUAL_FACTORS.items():
            faulty_panel = replace(
                panel, y=np.where(panel.ds > origins[index - 1], factor * panel.y, panel.y)
            )
            faulty_monitor = build_monitor(faulty_panel, origin, method)
            alerts[name].append(bool(faulty_monitor.find_alerts(forecasts=False, actuals=True)))
    return alerts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--periods", type=int, default=40, help="the most origins to test in each pool")
    parser.add_argument("--pools", help="only these pools, as A,B")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", InputWarning)
    alerts_by_pool, totals = {}, defaultdict(list)
    for path in sorted(arguments.directory.glob("*.parquet")):
        if "." not in path.stem and path.stem in (arguments.pools or path.stem).split(","):
            alerts_by_pool[path.stem] = measure_pool(path, arguments.periods)
            for name, values in alerts_by_pool[path.stem].items():
                totals[name] += values
    counts = {
        pool: {name: f"{sum(values)}/{len(values)}" for name, values in alerts.items()}
        for pool, alerts in (alerts_by_pool | {"all": totals}).items()
    }
    print(pd.DataFrame(counts).T.to_string())


if __name__ == "__main__":
    main()
