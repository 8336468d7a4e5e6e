"""The report and its figures, as files and in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import InputError
from forecomb.report.figures import plot_weights_over_time, save_figure
from forecomb.report.plots import FIGURE_KINDS
from tests.runs.helpers import make_random_walks, run_file_config
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables

INJECTION_PAYLOAD = '<img src=x onerror="alert(1)"></td><b>$\\frac{$ {{7*7}}'

# Loads the report in a wide and in a narrow frame, and records the rendered DOM's properties.
PROBE_HTML = """<iframe src="out/report.html" width="1280"></iframe>
<iframe src="out/report.html" width="380"></iframe>
<pre></pre><script>onload = () => {
  document.querySelector("pre").textContent = JSON.stringify([frames[0], frames[1]].map(frame => {
    const page = frame.document, all = selector => [...page.querySelectorAll(selector)];
    return {
      conclusion: page.querySelector("h1").innerText,
      headings: all("h3").map(heading => heading.innerText),
      names: all(".leaderboard tbody th").map(cell => cell.lastChild.textContent),
      images: all("img").map(image => image.naturalWidth),
      injected: all("script, b, [onerror]").length,
      fetched: frame.performance.getEntriesByType("resource").length,
      overflows: page.documentElement.scrollWidth > frame.innerWidth,
    };
  }));
}</script>"""


def read_conclusion(path):
    return html.unescape(re.search("<h1>(.*)</h1>", path.read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    frame = make_random_walks().replace("s03", INJECTION_PAYLOAD)
    models = f"""["Naive", "Naive2",
        {{ name = {json.dumps(INJECTION_PAYLOAD)}, model = "RandomWalkWithDrift" }},
        {{ model = "WindowAverage", window_size = 26 }}]"""
    extra_toml = f"description = {json.dumps(INJECTION_PAYLOAD)}"
    return run_file_config(tmp_path_factory.mktemp("report"), frame, models=models, extra_toml=extra_toml)


def test_report_is_self_contained_and_figures_are_saved(run):
    page = run.report.read_text("utf-8")
    assert read_conclusion(run.report) == run.conclusion
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:"}
    assert "<b>" not in page and "<script" not in page
    saved = sorted(path.name for path in (run.folder / "figures").iterdir())
    assert saved == [f"sales-{kind}.png" for kind in sorted(set(FIGURE_KINDS) - {"reliability"})]


def test_report_renders_in_browser(run, tmp_path):
    if (browser := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not on PATH")
    (probe_path := run.folder.parent / "probe.html").write_text(PROBE_HTML)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}",
        probe_path.as_uri(),
    ]
    dom = subprocess.run(arguments, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    wide, narrow = json.loads(html.unescape(re.search("<pre>(.+)</pre>", dom)[1]))
    assert wide == narrow
    assert wide == {
        "conclusion": run.conclusion,
        "headings": [
            *("Leaderboard", "Gaps and ranks", "Error by horizon", "Calibration", "Weights by model"),
            "Weights over time",
            *("Redundancy", "Sample forecasts", "Failures"),
        ],
        "names": run.scores["method"].tolist(),
        "images": [1350] * 5,
        "injected": 0,
        "fetched": 0,
        "overflows": False,
    }


def test_compare_writes_one_report_file_with_the_conclusion(tmp_path):
    history = make_backtest_tables(series=25, dated=True, noise=(1, 1, 9))[0]
    leaderboard = forecomb.compare(history, ["mean", "race"], report=tmp_path / "report.html")
    assert leaderboard.equals(forecomb.compare(history, ["mean", "race"]))
    best, mean = leaderboard.set_index("method").loc[["race", "mean"], "mase"]
    median = forecomb.compare(history, ["median"]).set_index("method").at["median", "mase"]
    assert read_conclusion(tmp_path / "report.html") == (
        f"race has the lowest MASE on your history ({best:.3f}); "
        f"mean ranks 4th of 5, {100 * (mean / best - 1):.1f}% worse than race (significant) "
        f"and {100 * (mean / median - 1):.1f}% worse than median (significant)."
    )
    assert os.listdir(tmp_path) == ["report.html"]  # noqa: PTH208


def test_single_long_series_is_resampled_over_time(tmp_path):
    history = make_one_step_tables(series=1, periods=200)[0].assign(absent=np.r_[1.0, np.full(199, np.nan)])
    leaderboard = forecomb.compare(history, ["race"], metric="rmse", report=tmp_path / "report.html")
    assert "Intervals resample 150 origins in 25 blocks." in (tmp_path / "report.html").read_text("utf-8")
    assert leaderboard["method"].iloc[-1] == "absent" and np.isnan(leaderboard["rmse"].iloc[-1])


def test_compare_rejects_report_path_that_overwrites_input(tmp_path):
    make_one_step_tables()[0].to_csv(history := tmp_path / "history.csv", index=False)
    (tmp_path / "link.html").symlink_to(history)
    original_content = history.read_bytes()
    for report in (history, tmp_path / "link.html"):
        with pytest.raises(InputError, match=r"must end in|would overwrite"):
            forecomb.compare(history, report=report)
    assert history.read_bytes() == original_content


def test_compare_without_report_does_not_import_heavy_libraries():
    code = """import sys, forecomb, forecomb.cli.printing, pandas as pd
forecomb.compare(pd.DataFrame({"ds": range(9), "y": 1.0, "a": 2.0, "b": 3.0}), ["mean"])
print([name for name in ("matplotlib", "scipy.stats", "jinja2", "pydantic") if name in sys.modules])"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("times", "weights", "suffix"),
    [
        (pd.period_range("2020", periods=3, freq="M"), np.full((500, 3), 1 / 500), ".png"),
        (pd.Index([7]), np.array([[1.5], [-0.5]]), ".svg"),
        (pd.date_range("2020", periods=2, tz="Asia/Tokyo"), np.array([[1.5, np.nan], [-0.5, 1]]), ".PDF"),
    ],
)
def test_weights_plot_handles_many_models_one_origin_and_negative_weights(tmp_path, times, weights, suffix):
    figure = plot_weights_over_time(
        times, weights, [f"_$\\frac{{${number}" for number in range(len(weights))]
    )
    assert len(figure.legends[0].get_texts()) == min(len(weights), 16)
    save_figure(figure, tmp_path / f"weights{suffix}")
    assert (tmp_path / f"weights{suffix}").stat().st_size > 1000
    with pytest.raises(InputError, match="Unknown figure format"):
        save_figure(figure, tmp_path / "weights.txt")


@pytest.mark.parametrize(("suffix", "magic_bytes"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_compare_saves_figures_in_vector_formats(tmp_path, suffix, magic_bytes):
    forecomb.compare(
        make_one_step_tables(series=1, periods=30)[0],
        ["mean"],
        figures=tmp_path / "new",
        figure_format=suffix,
    )
    saved = {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()}
    assert sorted(saved) == [f"your-history-{kind}.{suffix}" for kind in ("forecasts", "ranking", "weights")]
    assert all(content.startswith(magic_bytes) for content in saved.values())
