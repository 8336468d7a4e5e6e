"""`forecomb attribute`: feature attribution for a table."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from forecomb.cli.options import FORMAT_OPTIONS, add_options, parse_options, split_list

if TYPE_CHECKING:
    import pandas as pd

_MAX_PLOTTED_FEATURES = 30


@add_options(FORMAT_OPTIONS)
def attribute(
    table: Annotated[Path, Argument(help="Features and a target: CSV, TSV, Excel or Parquet.")],
    target: Annotated[str, Option(help="The target column.")],
    features: Annotated[
        str | None, Option(help="The columns to rank, as A,B,C. Default: all except the target.")
    ] = None,
    benchmark: Annotated[str, Option(help="correlation or mutual_information.")] = "correlation",
    temperature: Annotated[float, Option(help="Lower values concentrate the shares.")] = 1.0,
    outside: Annotated[float, Option(help="The benchmark share of a null competitor.")] = 0.0,
    power: Annotated[int, Option(help="The even exponent applied to the features' correlations.")] = 2,
    contenders: Annotated[int, Option(help="The maximum number of features in the race.")] = 2_000,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    output: Annotated[Path | None, Option("--output", "-o", help="The output file for the ranking.")] = None,
    plot: Annotated[
        Path | None, Option(help="The output file for a plot of the shares: PNG, SVG or PDF.")
    ] = None,
    **options: Any,
) -> None:
    """Rank a table's features by their share of the credit for a target."""
    import pandas as pd

    from forecomb.attribution import feature_credit
    from forecomb.cli.printing import print_table
    from forecomb.tables.files.writing import check_outputs, write_table
    from forecomb.tables.input_table import InputTable
    from forecomb.tables.options import TableOptions

    check_outputs([output], [table])
    check_outputs([plot], [table], suffixes=(".png", ".svg", ".pdf"))
    source = InputTable(table, TableOptions(**parse_options(options)))
    frame = pd.DataFrame(source.columns)
    target = source.require_column(target)
    if features is None:
        feature_columns = _select_feature_columns(frame, target)
    else:
        feature_columns = list(map(source.require_column, split_list(features)))
    credit = feature_credit(
        frame[feature_columns],
        frame[target],
        benchmark=benchmark,
        temperature=temperature,
        outside=outside,
        power=power,
        contenders=contenders,
        seed=seed,
    )
    ranking = credit.table()
    if output is not None:
        write_table(ranking, output)
    if plot is not None:
        _plot_shares(ranking.head(_MAX_PLOTTED_FEATURES), plot)
    print_table(ranking)
    if outside:
        print(f"The outside option's share is {credit.outside:.3f}.")


def _select_feature_columns(frame: pd.DataFrame, target: str) -> list[str]:
    """Return all columns except `target`, a saved index, and string columns with mostly distinct values."""
    from forecomb.tables.files.header import UNNAMED_PREFIX

    string_columns = frame.select_dtypes([object, "string"])
    label_columns = [
        name for name in string_columns if string_columns[name].nunique() > max(len(frame) / 2, 2)
    ]
    ignored_columns = [
        name
        for name in frame
        if name != target and (name in label_columns or name.startswith(UNNAMED_PREFIX))
    ]
    if ignored_columns:
        print(f"Ignored as row labels: {', '.join(map(repr, ignored_columns))}", file=sys.stderr)
    return [name for name in frame if name != target and name not in ignored_columns]


def _plot_shares(ranking: pd.DataFrame, path: Path) -> None:
    from forecomb.report.figures import (
        COLORS,
        TEXT_COLOR,
        add_legend,
        create_figure,
        format_label,
        save_figure,
    )

    figure, (axes,) = create_figure(8, 1 + 0.25 * len(ranking))
    bars = axes.barh(ranking.index, ranking["share"], color=COLORS[0])
    (markers,) = axes.plot(ranking["benchmark"], ranking.index, "|", color=TEXT_COLOR, markersize=10)
    axes.set_yticks(ranking.index, [format_label(name) for name in ranking["feature"]])
    axes.invert_yaxis()
    add_legend(figure, [bars, markers], ["Share of the race", "Benchmark"], below=True)
    save_figure(figure, path)
