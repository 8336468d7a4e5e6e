"""Plot the gains on the real pools, from two runs of experiments/pools.py, without and with --quantiles.

python experiments/readme_figure.py runs/pools runs/hubs
"""

import sys
from pathlib import Path

from matplotlib.ticker import PercentFormatter

from forecomb.report.figures import COLORS, TEXT_COLOR, create_figure, save_figure
from forecomb.runs.record import open_run

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "images" / "real-pools.png"
POINT_POOL_LABELS = {
    "epf_lago": "Power prices, five markets",
    "epex_lear": "Power prices, Germany",
    "solar_ghi": "Solar irradiance",
    "uwme_temp": "Temperature",
    "spf_us": "Economists' survey",
    "uk_supply": "Electricity supply",
}
HUB_LABELS = {
    "flusight_2324": "Flu, 2023-24",
    "flusight_2425": "Flu, 2024-25",
    "covid_us_2426": "COVID, 2024-26",
}
TITLES = ("Points: gain on the median", "Quantiles: gain on the hub's ensemble")

figure, subplots = create_figure(9, 2.5, columns=2)
for axes, run_directory, labels, title in zip(
    subplots, sys.argv[1:], (POINT_POOL_LABELS, HUB_LABELS), TITLES, strict=True
):
    scores = open_run(run_directory).scores.pivot(index="group", columns="method", values="relative")
    gains = 1 - scores.loc[list(labels), "auto"]
    bars = axes.barh(list(labels.values()), gains, height=0.6, color=COLORS[0])
    axes.bar_label(bars, [f"{gain:.0%}" for gain in gains], padding=3, fontsize=9, color=TEXT_COLOR)
    axes.set_title(title, fontsize=10, loc="left")
    axes.set_xlim(min(gains.min(), 0), 0.22)
    axes.set_ylim(len(POINT_POOL_LABELS) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.locator_params(axis="x", nbins=5)
save_figure(figure, OUTPUT_PATH)
