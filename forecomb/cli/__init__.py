"""The `forecomb` command. Each subcommand imports its slow dependencies only when it runs."""

import atexit
import gc
import io
import logging
import os
import re
import signal
import sys
import warnings

import typer

from forecomb import __version__
from forecomb.cli import commands, saved_combiner, submissions
from forecomb.cli.attribute import attribute
from forecomb.errors import CONTROL_CHARACTER_PATTERN, InputError

_GC_THRESHOLD = 200_000
"""Imports create long-lived objects. By default, scanning them takes 20% of a short command's run time."""

app = typer.Typer(
    help="Combine any set of forecasts, including poor and highly correlated ones, into one forecast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (*commands.COMMANDS, *saved_combiner.COMMANDS, attribute, *submissions.COMMANDS):
    app.command(short_help=command.__doc__)(command)


def _sanitize(text: str) -> str:
    """Replace the control characters that a terminal would interpret."""
    return re.sub(CONTROL_CHARACTER_PATTERN, "?", text)


class _MessageFormatter(logging.Formatter):
    """Sanitizes warnings and log records, and omits the lines that were already printed as a warning."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_warnings: set[str] = set()

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).split("\n")
        return _sanitize("\n".join(line for line in lines if line not in self._printed_warnings))

    def format_warning(self, message: Warning | str, *_: object, **__: object) -> str:
        if str(message) in self._printed_warnings:
            return ""
        self._printed_warnings.add(str(message))
        return _sanitize(f"Warning: {message}\n")


class _TerminationSignal(BaseException):
    """Raised on SIGTERM. It is not a `SystemExit`, which a backtest catches as a model failure."""


def _raise_termination_signal(*_: object) -> None:
    raise _TerminationSignal


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"forecomb {__version__}")
        raise typer.Exit


@app.callback()
def _configure_logging(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, help="Show the version and exit."
    ),
) -> None:
    handler, formatter = logging.StreamHandler(), _MessageFormatter()
    handler.setFormatter(formatter)
    logger = logging.getLogger("forecomb")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    warnings.formatwarning = formatter.format_warning


def main() -> None:
    """Run the command. Exit with 2 for invalid input, 143 on SIGTERM, and 1 for a memory or I/O error."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    # Job schedulers send SIGTERM. Raising an exception lets context managers delete temporary files.
    signal.signal(signal.SIGTERM, _raise_termination_signal)
    # A cp1252 console cannot encode every name, and that must not fail a completed run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except InputError as error:
        print(_sanitize(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except _TerminationSignal:
        sys.exit(128 + signal.SIGTERM)
    except MemoryError:
        sys.exit("Error: out of memory.")
    except OSError as error:
        # If stdout is full or closed, flushing its buffer at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_sanitize(f"Error: {error}"))
