"""Accuracy and speed on pools of sample paths.

python experiments/samples.py                # simulated pools
python experiments/samples.py POOL.parquet   # unique_id, ds, cutoff, model, sample, value, y
"""

import sys

import numpy as np
import pandas as pd
from paper.study import measure_cpu_seconds

import forecomb

METHODS = ("auto", "race", "inverse_loss", "best", "median", "mean")
# Each model's bias and the standard deviations of its median's noise and of its paths, per innovation.
SIMULATED_POOLS = {
    "similar": [(0, 0.5, 1)] * 4,
    "one leader": [(0, 0.1, 1), (0, 1, 1), (0.7, 0.7, 1.5), (0, 1.5, 1)],
    "overconfident": [(0, 0.5, 0.3), (0, 0.6, 0.4), (0.3, 0.5, 0.3), (0, 0.7, 0.5), (-0.3, 0.5, 0.2)],
    "opposite biases": [(0.8, 0.3, 1), (-0.6, 0.3, 1), (0, 0.3, 3)],
}


def simulate_pool(models: list[tuple[float, float, float]], seed: int) -> pd.DataFrame:
    """Return 100 paths of 4 steps by each of `models`, for 20 random walks at 30 origins."""
    rng, sizes = np.random.default_rng(seed), {"unique_id": 20, "cutoff": 30, "sample": 100, "step": 4}
    keys = pd.MultiIndex.from_product(map(range, sizes.values()), names=list(sizes)).to_frame(index=False)
    keys["ds"] = keys["cutoff"] + keys.pop("step") + 1
    scales = rng.lognormal(0, 0.7, (20, 1))
    y = scales * (100 + rng.normal(size=(20, 34)).cumsum(axis=1))
    keys["y"] = y[keys["unique_id"], keys["ds"]]
    blocks = []
    for index, (bias, noise, spread) in enumerate(models):
        innovations = rng.normal(bias, noise, (20, 30, 1, 4)) + rng.normal(0, spread, tuple(sizes.values()))
        paths = y[:, :30, None, None] + scales[..., None, None] * innovations.cumsum(axis=3)
        blocks.append(keys.assign(model=f"m{index}", value=paths.ravel()))
    return pd.concat(blocks, ignore_index=True)


def score_pool(pool: pd.DataFrame) -> pd.DataFrame:
    """Return the scores at every origin with an earlier actual, also relative to the equal mixture's."""
    scores = forecomb.compare(pool, METHODS, warmup=0, against="mean", progress=False).set_index("method")
    scores["energy_ratio"] = scores["energy"] / scores["energy"]["mean"]
    return scores[
        ["crps", "ratio", "gap_low", "gap_high", "energy", "energy_ratio", "coverage_80", "coverage"]
    ]


def print_speed(pool: pd.DataFrame) -> None:
    forecasts, actuals = pool.drop(columns="y"), pool[["unique_id", "ds", "y"]].drop_duplicates()
    keys = ["unique_id", "ds", "cutoff", "sample"]
    baseline = measure_cpu_seconds(lambda: forecasts.groupby(keys)["value"].mean())
    replay = measure_cpu_seconds(lambda: forecomb.combine(forecasts, actuals=actuals))
    print(
        f"{len(pool):,} rows: replay {replay:.3f} s, groupby mean {baseline:.3f} s, {replay / baseline:.1f}x"
    )


def main() -> None:
    if sys.argv[1:]:
        pools = ((path, pd.read_parquet(path)) for path in sys.argv[1:])
    else:
        pools = ((name, simulate_pool(models, seed=0)) for name, models in SIMULATED_POOLS.items())
    for name, pool in pools:
        print(f"\n{name}\n{score_pool(pool).round(3).to_string()}")
        print_speed(pool)


if __name__ == "__main__":
    main()
