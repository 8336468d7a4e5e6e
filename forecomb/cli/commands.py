"""The main commands. Results go to stdout or a file, and diagnostics to stderr."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import forecomb
from forecomb.cli.options import (
    AGGREGATION_OPTIONS,
    BACKTEST_OPTIONS,
    FORMAT_OPTIONS,
    HISTORY_OPTIONS,
    INTERVAL_OPTIONS,
    KEY_OPTIONS,
    METHOD_OPTIONS,
    REPORT_OPTIONS,
    SAMPLE_OPTIONS,
    WORKER_OPTIONS,
    HistoryArgument,
    MethodOption,
    OutputOption,
    WeightsOption,
    add_options,
    parse_options,
    split_list,
)


@add_options(
    INTERVAL_OPTIONS,
    AGGREGATION_OPTIONS,
    SAMPLE_OPTIONS,
    METHOD_OPTIONS,
    KEY_OPTIONS,
    HISTORY_OPTIONS,
    FORMAT_OPTIONS,
)
def combine(
    history: HistoryArgument,
    forecasts: Annotated[
        Path | None, Argument(help="The forecasts to combine. Default: the history's rows without an actual.")
    ] = None,
    output: OutputOption = None,
    weights: WeightsOption = None,
    method: MethodOption = "auto",
    output_format: Annotated[
        str | None,
        Option(help="hubverse writes the ensemble of the hub HISTORY into its model-output, or to --output."),
    ] = None,
    model_id: Annotated[str | None, Option(help="That ensemble's id. Default: forecomb-ensemble.")] = None,
    round_id: Annotated[str | None, Option(help="That ensemble's round. Default: the latest.")] = None,
    force: Annotated[
        bool, Option("--force", help="Replace a submission that is already in the hub.")
    ] = False,
    **options: Any,
) -> None:
    """Combine several models' forecasts into one."""
    if output_format or model_id or round_id or force:
        from forecomb.api.hubs.submission import build_submission, write_submission

        arguments = parse_options(options) | {
            "forecasts": forecasts,
            "model_id": model_id,
            "round_id": round_id,
        }
        write_submission(
            build_submission(history, output_format, method, arguments), output, weights, force=force
        )
    else:
        from forecomb.api.files import combine_files

        combine_files(history, forecasts, output, weights, method, parse_options(options))


@add_options(
    REPORT_OPTIONS,
    INTERVAL_OPTIONS,
    AGGREGATION_OPTIONS,
    METHOD_OPTIONS,
    KEY_OPTIONS,
    HISTORY_OPTIONS,
    FORMAT_OPTIONS,
)
def compare(
    history: HistoryArgument,
    methods: Annotated[str | None, Option(help="The methods to compare, as A,B,C, or all.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The output file for the leaderboard.")
    ] = None,
    report: Annotated[Path | None, Option(help="The output file for an HTML report.")] = None,
    figures: Annotated[Path | None, Option(help="The output directory for the report's figures.")] = None,
    by: Annotated[
        str | None, Option(help="Print a leaderboard for each value of these columns, as A,B, or of step.")
    ] = None,
    by_step: Annotated[bool, Option("--by-step", help="Print a leaderboard for each horizon step.")] = False,
    warmup: Annotated[float, Option(help="The fraction of initial origins that is not scored.")] = 0.25,
    max_fits: Annotated[int | None, Option(help="The maximum number of origins at which to refit.")] = None,
    score_on: Annotated[str, Option(help="The version of the actuals: latest or first_release.")] = "latest",
    **options: Any,
) -> None:
    """Rank the methods and models by walk-forward evaluation."""
    from forecomb.cli.printing import print_leaderboard
    from forecomb.tables.files.writing import check_outputs, write_table

    check_outputs([output], [history, options["actuals"], options["series"], options["hierarchy"]])
    method_names = None
    if methods is not None:
        method_names = methods if methods == "all" else split_list(methods)
    arguments = {
        **parse_options({**options, "by": by}),
        "report": report,
        "figures": figures,
        "by_step": by_step,
    }
    leaderboard = forecomb.compare(
        history, method_names, warmup=warmup, max_fits=max_fits, score_on=score_on, **arguments
    )
    if output is not None:
        write_table(leaderboard, output)
    print_leaderboard(leaderboard, options["against"])


@add_options(
    INTERVAL_OPTIONS,
    AGGREGATION_OPTIONS,
    BACKTEST_OPTIONS,
    WORKER_OPTIONS,
    METHOD_OPTIONS,
    KEY_OPTIONS,
    FORMAT_OPTIONS,
)
def forecast(
    series: Annotated[Path, Argument(help="The raw series: CSV, TSV, Excel or Parquet.")],
    horizon: Annotated[int, Option(help="The number of periods to forecast.")],
    output: OutputOption = None,
    weights: WeightsOption = None,
    method: Annotated[str | None, Option(help="The combination method. Default: the preset's.")] = None,
    future: Annotated[
        str | None,
        Option(help="A file of future covariate values, or the covariates' columns in SERIES, as A,B."),
    ] = None,
    covariates: Annotated[str | None, Option(help="Other columns to use as covariates, as A,B.")] = None,
    **options: Any,
) -> None:
    """Forecast raw series with several models and combine the forecasts."""
    from forecomb.tables.files.writing import check_outputs, write_table

    future_path = Path(future) if future and (Path(future).suffix or Path(future).exists()) else None
    check_outputs([output, weights], [series, future_path, options["hierarchy"]])
    options["future"] = future_path or (None if future is None else split_list(future))
    options["covariates"] = None if covariates is None else split_list(covariates)
    arguments = {
        **parse_options(options),
        "progress": sys.stderr.isatty(),
        "return_weights": "explain" if weights else True,
    }
    combined, weight_table = forecomb.forecast(series, horizon, method=method, **arguments)
    write_table(combined, output)
    if weights is not None:
        write_table(weight_table, weights)


@add_options(REPORT_OPTIONS, WORKER_OPTIONS)
def run(
    config: Annotated[str, Argument(help="A TOML file, or a bundled config such as quickstart, m3 or m4.")],
    groups: Annotated[str | None, Option(help="The groups to run, as Yearly,Quarterly.")] = None,
    validation: Annotated[
        bool,
        Option("--validation", help="Score on the last horizon of the training data, not the test data."),
    ] = False,
    data_dir: Annotated[Path, Option(help="The directory for downloads and the loss store.")] = Path("data"),
    out: Annotated[Path | None, Option(help="The output directory. Default: runs/CONFIG.")] = None,
    **options: Any,
) -> None:
    """Run an experiment and print its leaderboard."""
    from forecomb.cli.printing import print_run

    arguments = parse_options({**options, "groups": groups})
    print_run(forecomb.run(config, validation=validation, data_dir=data_dir, out=out, **arguments))


def methods() -> None:
    """List the combination methods and their options."""
    from forecomb.methods.registry import METHODS, get_option_names, load_method_class

    name_width = max(map(len, METHODS)) + 2
    for name in METHODS:
        summary = str(load_method_class(name).__doc__).splitlines()[0]
        print(f"{name:<{name_width}}{summary}")
        print(f"{'':<{name_width}}Options: {', '.join(get_option_names(name))}")


COMMANDS = (combine, compare, forecast, run, methods)
