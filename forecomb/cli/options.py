"""Options that several commands share. Each flag has the name of the corresponding Python parameter."""

import inspect
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from forecomb.errors import InputError
from forecomb.tables.options import OptionCategory, get_option_fields

type OptionGroup = dict[str, Any]
"""Maps a parameter name to its Typer annotation."""
type Command = Callable[..., None]

HistoryArgument = Annotated[Path, typer.Argument(help="Past forecasts and actuals: a file or a directory.")]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="The output file. Default: stdout.")
]
WeightsOption = Annotated[Path | None, typer.Option(help="The output file for the weights.")]
MethodOption = Annotated[str, typer.Option(help="A name from `forecomb methods`, or file.py:Class.")]

_RESERVED_PARAMETERS = (
    "h",
    "series",
    "history",
    "forecasts",
    "method",
    "report",
    "progress",
    "return_weights",
    "output_format",
    "model_id",
    "round_id",
)
"""The parameters of the Python API that the commands set, and that `--option` must not override."""


def _declare_option(value_type: Any, help_text: str, *flags: str) -> Any:
    return Annotated[value_type | None, typer.Option(*flags, help=help_text, show_default=False)]


def _declare_table_options(group: OptionCategory) -> OptionGroup:
    annotations = {}
    for name, field in get_option_fields(group).items():
        help_text, flag = field.metadata["help"], field.metadata["flag"]
        if flag:
            annotations[name] = _declare_option(bool, help_text, flag)
        else:
            value_type = next((numeric for numeric in (int, float) if field.type == numeric | None), str)
            annotations[name] = _declare_option(value_type, help_text)
    return annotations


FORMAT_OPTIONS = _declare_table_options("spelling")
KEY_OPTIONS = _declare_table_options("keys")
HISTORY_OPTIONS: OptionGroup = {
    **_declare_table_options("forecasts"),
    "actuals": _declare_option(str, "A file of actuals, if the history has no column of actuals."),
    "series": _declare_option(str, "A file of the raw series, used for scales and features."),
}
METHOD_OPTIONS: OptionGroup = {
    "correct": _declare_option(
        bool, "Whether auto corrects the models' common error.", "--correct/--no-correct"
    ),
    "pooling": _declare_option(float, "From 0 (weights per series) to 1 (weights shared by all series)."),
    "temperature": _declare_option(float, "Lower values concentrate the weight on the best model."),
    "tilt": _declare_option(float, "The strength of the correlation adjustment, from 0 (none) to 1."),
    "window": _declare_option(int, "The number of most recent periods to fit on."),
    "half_life": _declare_option(float, "The half-life of past losses, in periods."),
    "per_step": _declare_option(bool, "Fit separate weights for each horizon step.", "--per-step"),
    "weight_bounds": _declare_option(
        list[str], "Bounds on weights, as MODEL=FLOOR:CAP, or MODEL=WEIGHT to fix one. Repeatable."
    ),
    "loss": _declare_option(str, "absolute, squared (for the mean), smape, or pinball_0.9 for a quantile."),
    "metric": _declare_option(
        str,
        "mase, rmsse, smape, mae, rmse, mse, wape, mape or bias; for quantiles wis, sql or pinball; "
        "for samples crps or energy; for probabilities brier, log or rps.",
    ),
    "season_length": _declare_option(str, "The season length, or several as 24,168."),
    "option": _declare_option(list[str], "Any other option of the method, as NAME=VALUE. Repeatable."),
}
INTERVAL_OPTIONS: OptionGroup = {
    "level": _declare_option(list[str], "Prediction interval levels in percent, as 80,95."),
    "quantiles": _declare_option(list[str], "Quantile levels as probabilities, as 0.1,0.5,0.9."),
}
SAMPLE_OPTIONS: OptionGroup = {
    "n_samples": _declare_option(int, "For samples, the number of paths to draw from the mixture."),
    "seed": _declare_option(int, "The random seed for drawing those paths."),
}
AGGREGATION_OPTIONS: OptionGroup = {
    "cumulative": _declare_option(
        bool, "Make step h the sum of steps 1 to h.", "--cumulative/--no-cumulative"
    ),
    "hierarchy": _declare_option(Path, "A file with the columns parent and leaf: series that must add up."),
}
REPORT_OPTIONS: OptionGroup = {
    "against": _declare_option(str, "The baseline method or model for the comparison."),
    "figure_format": _declare_option(str, "The format of saved figures: png, svg or pdf."),
}
WORKER_OPTIONS: OptionGroup = {
    "jobs": _declare_option(int, "The number of worker processes. Default: the number of CPUs."),
    "scheduler": _declare_option(str, "The address of a Dask scheduler that runs the backtests."),
}
BACKTEST_OPTIONS: OptionGroup = {
    "preset": _declare_option(str, "fast (the default) or accurate."),
    "models": _declare_option(str, "The models to use instead of the preset's, as A,B,C."),
    "context_cols": _declare_option(str, "The known covariates that the combination depends on, as A,B,C."),
    "origins": _declare_option(int, "The number of backtest origins."),
    "seed": _declare_option(int, "The random seed for the models."),
    "data_dir": _declare_option(Path, "The directory in which backtests are cached."),
}


def add_options(*groups: OptionGroup) -> Callable[[Command], Command]:
    """Return a decorator that replaces `**options` in a command's signature with the options in `groups`."""

    def extend_signature(command: Command) -> Command:
        signature = inspect.signature(command)
        declared = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for group in groups
            for name, annotation in group.items()
        ]
        command.__signature__ = signature.replace(parameters=[*declared, *added])  # type: ignore[attr-defined]
        command.__annotations__.update({parameter.name: parameter.annotation for parameter in added})
        return command

    return extend_signature


def parse_options(options: dict[str, Any]) -> dict[str, Any]:
    """Convert the command-line `options` that are set to keyword arguments for the Python API."""
    arguments = {name: _parse_option(name, value) for name, value in options.items() if value is not None}
    reserved_names = {*options, *get_option_fields(), *_RESERVED_PARAMETERS} - {*METHOD_OPTIONS, "seed"}
    for assignment in arguments.pop("option", ()):
        name, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--option takes NAME=VALUE, not {assignment!r}.")
        name = name.strip().replace("-", "_")
        if name in reserved_names:
            raise InputError(f"--option sets options of the method, and {name!r} is not one. See --help.")
        arguments[name] = _parse_toml_value(text.strip())
    return arguments


def split_list(text: str) -> list[str]:
    """Split `text` at commas, strip whitespace, and drop empty items."""
    return [item.strip() for item in text.split(",") if item.strip()]


def _parse_option(name: str, value: Any) -> Any:
    match name:
        case "models" | "groups" | "context_cols" | "by":
            return split_list(value)
        case "weight_bounds":
            return _parse_weight_bounds(value)
        case "season_length":
            return _parse_numbers("--season-length", [value], int)
        case "level" | "quantiles":
            return _parse_numbers(f"--{name}", value, float)
    return value


def _parse_numbers(flag: str, texts: Iterable[str], number_type: type) -> list[Any]:
    """Parse the values of a repeatable `flag`, each of which may be a comma-separated list."""
    items = [item for text in texts for item in split_list(text)]
    try:
        return [number_type(item) for item in items]
    except ValueError:
        expected = "integers" if number_type is int else "numbers"
        raise InputError(f"{flag} takes {expected}, not {','.join(items)!r}.") from None


def _parse_weight_bounds(texts: Iterable[str]) -> dict[str, Any]:
    """Parse comma-separated assignments such as "a=0.1:0.5", "b=:0.2" and "c=0.3". A name may have commas."""
    bounds: dict[str, Any] = {}
    for text in texts:
        for assignment in re.findall(r"[^=]*=[^,]*,?|.+", text):
            model, separator, value = (part.strip() for part in assignment.removesuffix(",").rpartition("="))
            if not (separator and value) or model in bounds:
                raise InputError(
                    f"--weight-bounds takes MODEL=FLOOR:CAP or MODEL=WEIGHT per model, not {assignment!r}."
                )
            limits = [_parse_toml_value(limit) if limit else None for limit in value.split(":")]
            bounds[model] = limits if len(limits) > 1 else limits[0]
    return bounds


def _parse_toml_value(text: str) -> Any:
    """Parse a TOML value, and also `True` and `.5`, which TOML rejects. Return other text unchanged."""
    try:
        return tomllib.loads(f"value = {text.lower() if text.isalpha() else text}")["value"]
    except tomllib.TOMLDecodeError:
        return float(text) if re.fullmatch(r"[+-]?\.\d+", text) else text
