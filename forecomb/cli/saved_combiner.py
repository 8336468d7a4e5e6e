"""The commands that create, update and apply a saved combiner."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import forecomb
from forecomb.cli.options import (
    AGGREGATION_OPTIONS,
    FORMAT_OPTIONS,
    HISTORY_OPTIONS,
    INTERVAL_OPTIONS,
    KEY_OPTIONS,
    METHOD_OPTIONS,
    SAMPLE_OPTIONS,
    HistoryArgument,
    MethodOption,
    OutputOption,
    WeightsOption,
    add_options,
    parse_options,
)
from forecomb.errors import InputError

logger = logging.getLogger("forecomb")

CombinerArgument = Annotated[Path, Argument(help="A combiner saved by `forecomb fit`.")]
CustomMethodOption = Annotated[
    str | None, Option(help="The custom file.py:Class that the combiner was fitted with, if any.")
]
_DATA_OPTION_NAMES = ("actuals", "series", "season_length")
"""The options that are arguments of `Combiner.fit` and `Combiner.update`, not of the constructor."""


@add_options(AGGREGATION_OPTIONS, METHOD_OPTIONS, KEY_OPTIONS, HISTORY_OPTIONS, FORMAT_OPTIONS)
def fit(
    history: HistoryArgument,
    output: Annotated[Path, Option("--output", "-o", help="The output file, as COMBINER.zip.")],
    method: MethodOption = "auto",
    force: Annotated[
        bool, Option("--force", help="Replace a combiner that holds data which the history lacks.")
    ] = False,
    **options: Any,
) -> None:
    """Fit a combiner to a history and save it."""
    from forecomb.api.saving import check_replaceable

    options = parse_options(options)
    data_options = {name: options.pop(name, None) for name in _DATA_OPTION_NAMES}
    check_replaceable(output)
    combiner = forecomb.Combiner(method, **options).fit(history, **data_options)
    combiner.save(output, overwrite=force)
    logger.info(combiner.summary())
    logger.info(f"Saved {output}. It contains your history, so it is as confidential as that data.")


@add_options(
    {name: (HISTORY_OPTIONS | METHOD_OPTIONS)[name] for name in _DATA_OPTION_NAMES},
    {"hierarchy": AGGREGATION_OPTIONS["hierarchy"]},
)
def update(
    combiner: CombinerArgument,
    new_rows: Annotated[Path | None, Argument(help="New forecasts, their actuals, or both.")] = None,
    method: CustomMethodOption = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace stored forecasts whose actuals are known.")
    ] = False,
    **options: Any,
) -> None:
    """Add new rows to a saved combiner. This is idempotent."""
    from forecomb.api.saving import check_readable
    from forecomb.api.storage.locking import locked

    combiner = combiner.expanduser()
    check_readable(combiner)
    with locked(combiner):
        loaded_combiner = _load_combiner(combiner, method)
        if not loaded_combiner.has_time:
            raise InputError(
                "The history has no time column, so new rows cannot be distinguished from stored rows. "
                "Add one, and run `forecomb fit` again."
            )
        loaded_combiner.update(new_rows, overwrite=overwrite, **parse_options(options)).save(combiner)


@add_options({"cumulative": AGGREGATION_OPTIONS["cumulative"]}, INTERVAL_OPTIONS, SAMPLE_OPTIONS)
def predict(
    combiner: CombinerArgument,
    forecasts: Annotated[Path, Argument(help="New forecasts by the history's models.")],
    output: OutputOption = None,
    weights: WeightsOption = None,
    method: CustomMethodOption = None,
    **options: Any,
) -> None:
    """Combine new forecasts with a saved combiner."""
    from forecomb.api.files import write_predictions
    from forecomb.distributions.levels import parse_requested_levels
    from forecomb.distributions.resampling import Sampling
    from forecomb.tables.files.writing import check_outputs

    check_outputs([output, weights], [combiner, forecasts])
    arguments = parse_options(options)
    sampling = Sampling(arguments.pop("n_samples", None), arguments.pop("seed", 0))
    cumulative = arguments.pop("cumulative", None)
    requested_levels = parse_requested_levels(**arguments)
    loaded_combiner = _load_combiner(combiner, method)
    prediction = loaded_combiner.prepare_prediction(forecasts, cumulative=cumulative)
    loaded_combiner.check_prediction(prediction)
    write_predictions([prediction], loaded_combiner.method, requested_levels, sampling, output, weights)


def status(combiner: CombinerArgument, method: CustomMethodOption = None) -> None:
    """Check a saved combiner's latest period. Exit with 1 on an alert."""
    import pandas as pd

    from forecomb.cli.printing import print_table

    table = _load_combiner(combiner, method).get_status()
    # A combiner that was fitted to a polars frame returns one.
    table = pd.DataFrame({name: table[name].to_numpy() for name in table.columns})
    print_table(table.fillna({"model": ""}))
    if table["is_alert"].any():
        raise Exit(1)


def _load_combiner(path: Path, method: str | None) -> forecomb.Combiner:
    return forecomb.Combiner.load(path, **({} if method is None else {"method": method}))


COMMANDS = (fit, update, predict, status)
