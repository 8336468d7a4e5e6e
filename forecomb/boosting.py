"""Lazy import of LightGBM, whose wheels link to an OpenMP library that they do not include."""

from typing import Any

from forecomb.errors import InputError


def import_lightgbm() -> Any:
    """Return the `lightgbm` module. Raise `InputError` with installation steps if OpenMP is missing."""
    try:
        import lightgbm
    except OSError as error:
        # The dynamic loader reports the missing library only in the message.
        if not any(library in str(error) for library in ("libomp", "libgomp")):
            raise
        raise InputError(
            "LightGBM requires the OpenMP library, which is missing. Install it with `brew install libomp` "
            "on macOS, or `apt install libgomp1` on Debian and Ubuntu."
        ) from error
    return lightgbm
