"""Loads a class from "package.module:Class" or "path/to/file.py:Class"."""

import hashlib
import importlib
import inspect
import sys
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from forecomb.errors import InputError, make_unknown_name_error

_MAX_MESSAGE_LENGTH = 300


def read_source(target: str, base_dir: Path = Path()) -> str | None:
    """Read the source file that `target` names. Return None if it names an importable module."""
    location = target.rpartition(":")[0]
    if not location.endswith(".py"):
        return None
    path = base_dir / Path(location).expanduser()
    try:
        return decode_source(path.read_bytes())
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def load_class(target: str, source: str | None = None) -> Any:
    """Load the class `target`. Passing a file's `source` lets workers run without a shared file system."""
    location, _, name = target.rpartition(":")
    try:
        module = importlib.import_module(location) if source is None else _execute_source(location, source)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {target}: {format_exception(error)}") from error
    if not callable(getattr(module, name, None)):
        class_names = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise make_unknown_name_error(f"class in {location}", name, class_names)
    return getattr(module, name)


def get_parameter_names(function: Any) -> frozenset[str]:
    """Return the parameter names of `function`, which select the optional arguments that it receives."""
    return frozenset(inspect.signature(function).parameters)


def format_exception(error: BaseException) -> str:
    """Format the type and message of `error` as one line of limited length."""
    message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


@cache
def _execute_source(path: str, source: str) -> ModuleType:
    module = ModuleType(f"forecomb_file_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    module.__file__ = path
    # `dataclasses` and `copy` look up the module of a class in `sys.modules`.
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module
