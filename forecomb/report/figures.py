"""The style of all figures, the plot of weights over time, and figure output. It does not use pyplot."""

import io
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from forecomb.arrays import Floats
from forecomb.atomic import replace_atomically
from forecomb.errors import make_unknown_name_error
from forecomb.report.text import replace_control_characters

# Paul Tol's colorblind-safe palettes.
COLORS = (
    *("#0077bb", "#ee7733", "#009988", "#cc3311", "#aa4499", "#33bbee"),
    *("#999933", "#332288", "#ddcc77", "#882255", "#117733", "#ee99aa"),
    *("#44bb99", "#997700", "#6699cc", "#ee3377"),
)
TEXT_COLOR = "#22272e"
MUTED_COLOR = "#b4b9c0"
GRID_COLOR = "#e8eaed"
_MAX_LABEL_LENGTH = 36
# The creation date is omitted, so that rendering is deterministic.
_METADATA_BY_SUFFIX: dict[str, dict[str, None] | None] = {
    ".png": None,
    ".svg": {"Date": None},
    ".pdf": {"CreationDate": None},
}


def format_label(name: object) -> str:
    """Format `name` as one line of at most `_MAX_LABEL_LENGTH` characters, with mathtext escaped."""
    text = replace_control_characters(name)
    if len(text) > _MAX_LABEL_LENGTH:
        text = f"{text[: _MAX_LABEL_LENGTH - 9]}…{text[-8:]}"
    return text.replace("$", r"\$")


def create_figure(width: float, height: float, rows: int = 1, columns: int = 1) -> tuple[Figure, list[Axes]]:
    """Create a styled figure of `width` by `height` inches, and its subplots in row-major order."""
    figure = Figure((width, height), layout="constrained")
    subplots = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(MUTED_COLOR)
        axes.tick_params(color=MUTED_COLOR, labelcolor=TEXT_COLOR, labelsize=9)
        axes.set_axisbelow(True)
    return figure, subplots


def add_legend(
    figure: Figure, handles: Iterable[Any], names: Iterable[object], *, below: bool = False
) -> None:
    """Add a legend outside the subplots: on the right, or at the bottom if `below` is true."""
    # The leading space prevents Figure.legend from dropping a name that starts with an underscore.
    labels = [f" {format_label(name)}" for name in names]
    location: Literal["outside lower center", "outside right center"]
    location = "outside lower center" if below else "outside right center"
    figure.legend(list(handles), labels, loc=location, ncols=6 if below else 1, frameon=False, fontsize=9)


def configure_time_axis(axes: Axes, times: pd.Index) -> NDArray:
    """Set the ticks of the x axis for the type of `times`, and return their x coordinates."""
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    elif times.inferred_type == "date":
        times = pd.DatetimeIndex(times)
    if not isinstance(times, pd.DatetimeIndex):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        return times.to_numpy()
    locator = AutoDateLocator(minticks=3, maxticks=7)
    axes.xaxis_date()
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return times.tz_localize(None).to_numpy()


def plot_weights_over_time(times: pd.Index, weights: Floats, models: Sequence[str]) -> Figure:
    """Plot `weights` (n_models, n_times). If models outnumber colors, the smallest weights are summed."""
    weights = np.nan_to_num(np.asarray(weights, np.float64))
    order = np.argsort(-np.abs(weights).sum(axis=1), kind="stable")
    visible = order if len(order) <= len(COLORS) else order[: len(COLORS) - 1]
    curves = weights[visible]
    names = [models[index] for index in visible]
    colors = list(COLORS[: len(visible)])
    if len(remainder := order[len(visible) :]):
        curves = np.vstack([curves, weights[remainder].sum(axis=0)])
        names.append(f"{len(remainder)} others")
        colors.append(MUTED_COLOR)
    figure, (axes,) = create_figure(9, 3.6)
    handles: Sequence[Artist]
    if len(times) == 1:
        handles = axes.bar(range(len(curves)), curves[:, 0], color=colors).patches
        axes.set_xticks([])
        axes.set_xlabel(f"Origin {format_label(times[0])}")
    else:
        x = configure_time_axis(axes, times)
        if (curves < 0).any():
            handles = [
                axes.plot(x, curve, color=color)[0] for curve, color in zip(curves, colors, strict=True)
            ]
        else:
            # The legend lists the layers from the top down.
            handles, names = axes.stackplot(x, curves, colors=colors, linewidth=0)[::-1], names[::-1]
            axes.margins(y=0)
        axes.margins(x=0)
        axes.set_xlabel("Origin")
    axes.axhline(0, color=TEXT_COLOR, linewidth=0.6)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("Weight")
    add_legend(figure, handles, names)
    return figure


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write `figure` atomically as PNG, SVG or PDF, according to the suffix of `path`."""
    suffix = Path(path).suffix.lower()
    if suffix not in _METADATA_BY_SUFFIX:
        raise make_unknown_name_error("figure format", suffix, _METADATA_BY_SUFFIX)
    with replace_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(render_figure(figure, suffix.removeprefix(".")))


def render_figure(figure: Figure, figure_format: str) -> bytes:
    """Return the file content of `figure` in the `figure_format` "png", "svg" or "pdf"."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # Glyphs that the bundled font lacks are drawn as boxes. The report's tables show the full names.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(
            buffer, format=figure_format, dpi=150, metadata=_METADATA_BY_SUFFIX[f".{figure_format}"]
        )
    return buffer.getvalue()
