"""Simulated pools of probabilities, on which the settings of `auto` for probabilities were chosen.

A latent Gaussian variable is a persistent signal plus noise, and its category is the actual. Each model sees
the signal with an error that is partly shared, and has its own bias and overconfidence.
"""

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import ndtr, ndtri


def simulate_autoregression(rng: np.random.Generator, persistence: float, shape: tuple) -> np.ndarray:
    """Return AR(1) processes along the last axis, with unit stationary variance."""
    innovations = rng.normal(size=shape)
    innovations[..., 1:] *= np.sqrt(1 - persistence**2)
    return lfilter([1], [1, -persistence], innovations)


def simulate_pool(seed: int) -> tuple[pd.DataFrame, dict]:
    """Return a wide table and its options. Every third seed has five ordered categories."""
    rng = np.random.default_rng(seed)
    has_categories = seed % 3 == 2
    series_count = 20 if has_categories else 1
    origin_count = 30 if has_categories else int(rng.choice([100, 200, 500]))
    horizon, model_count = int(rng.choice([1, 1, 4])), int(rng.choice([4, 10, 20]))
    thresholds = np.array(
        [-1.2, -0.4, 0.4, 1.2] if has_categories else [ndtri(rng.choice([0.5, 0.75, 0.93]))]
    )
    series, cutoff, step = np.indices((series_count, origin_count, horizon)).reshape(3, -1)
    ds = cutoff + step + 1

    def draw_process(persistence: float) -> np.ndarray:
        processes = simulate_autoregression(rng, persistence, (series_count + 1, origin_count + horizon))
        return (0.8 * processes[series] + 0.6 * processes[-1])[np.arange(len(ds)), ds]

    correlation = rng.uniform(0.5, 0.85)
    signal = correlation * draw_process(0.8)
    latent = signal + np.sqrt(1 - correlation**2) * draw_process(rng.choice([0, 0.5]))
    decay = 0.75**step
    shared_error = rng.uniform(0, 0.3) * draw_process(0.5) + rng.normal(0, 0.15)
    shared_scale, skill_spread = rng.lognormal(0, 0.15), rng.uniform(0.1, 0.7)
    missing_fraction = rng.choice([0, 0.1, 0.5])
    table = pd.DataFrame({"unique_id": series, "ds": ds, "cutoff": cutoff})
    table["y"] = np.searchsorted(thresholds, latent)
    if has_categories:
        table = table.loc[table.index.repeat(5)].assign(category=np.tile(np.arange(5), len(table)))
    for model in range(model_count):
        error = 0.35 * rng.lognormal(0, skill_spread) * draw_process(0.5) + rng.normal(0, 0.4 * skill_spread)
        mean = decay * rng.uniform(0.5, 1.1) * signal + shared_error + error
        scale = np.sqrt(1 - (correlation * decay) ** 2) * shared_scale * rng.lognormal(0, 0.25)
        probabilities = np.diff(ndtr((thresholds - mean[:, None]) / scale[:, None]), prepend=0, append=1)
        if model:
            probabilities[ndtr(draw_process(0.95)) < missing_fraction] = np.nan
        table[f"model_{model}"] = probabilities.ravel() if has_categories else probabilities[:, 1]
    options = {"category_col": "category", "categories": range(5)} if has_categories else {}
    return table.reset_index(drop=True), options
