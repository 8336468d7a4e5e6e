"""The exception and the warning for problems with the input."""

import os
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

CONTROL_CHARACTER_PATTERN = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
"""Matches the control characters that a terminal interprets. Names read from files may contain them."""

_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"
_MAX_LISTED_CHOICES = 30
_MIN_SUGGESTION_SIMILARITY = 0.5


class InputError(ValueError):
    """The input cannot be used as given. The message names the cause."""


class InputWarning(UserWarning):
    """The result is correct, but part of the input was ignored, excluded or imputed."""


def warn_about_input(message: str) -> None:
    """Emit an `InputWarning` that points to the innermost calling line outside this package."""
    warnings.warn(message, InputWarning, stacklevel=2, skip_file_prefixes=(_PACKAGE_PREFIX,))


def make_unknown_name_error(kind: str, name: object, choices: Iterable[object]) -> InputError:
    """Return the error for a `name` that is not in `choices`, with the closest match as a suggestion."""
    by_lowercase = {str(choice).lower(): str(choice) for choice in choices}
    matches = get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    suggestion = f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""
    choice_list = ", ".join(list(by_lowercase.values())[:_MAX_LISTED_CHOICES])
    if len(by_lowercase) > _MAX_LISTED_CHOICES:
        choice_list += ", …"
    return InputError(f"Unknown {kind} {name!r}.{suggestion} Choices: {choice_list or 'none'}.")
