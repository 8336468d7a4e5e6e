"""Generate reference/api.md from the docstrings of the public names. Run it after changing one."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import forecomb

PAGE_PATH = Path(__file__).parent / "reference" / "api.md"
INTRODUCTION = """# Python API

This page is generated from the docstrings by `python docs/make_reference.py`. A *table* is a pandas or polars
frame, or the path of a file."""

# These come first, and the rest of `forecomb.__all__` follows.
ENTRY_POINTS = ("combine", "Combiner", "compare", "forecast", "run")
# The members that users call. The other members without a leading underscore are internal to the package.
MEMBERS_BY_CLASS = {
    "Combiner": (
        *("fit", "update", "predict", "explain", "summary", "redundancy", "weight_history", "plot_weights"),
        *("get_status", "save", "load", "weights_", "settings_", "models_", "left_out_"),
    ),
    "Blend": ("of",),
    "Method": ("tune", "fit", "update", "apply", "quantile_pooling"),
    "Panel": ("owner", "points", "at_level"),
    "Draws": ("of_losses",),
    "FeatureCredit": ("table",),
}
# Users receive or subclass these, so their constructors are not shown.
CLASSES_WITHOUT_SIGNATURE = {"Blend", "Credit", "FeatureCredit", "Law", "Method", "Panel"}


def iterate_public_objects() -> Iterator[tuple[str, Any]]:
    """Yield the qualified name and the value of each exported object."""
    for name in dict.fromkeys([*ENTRY_POINTS, *forecomb.__all__]):
        yield f"forecomb.{name}", getattr(forecomb, name)
    for module in (forecomb.race, forecomb.attribution):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def format_signature(name: str, value: Any) -> str | None:
    """Return the call signature without annotations, or None if users do not call `value`."""
    is_exception = inspect.isclass(value) and issubclass(value, Exception)
    if not callable(value) or is_exception or name in CLASSES_WITHOUT_SIGNATURE:
        return None
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return textwrap.fill(f"{name}{inspect.Signature(parameters)}", 100, subsequent_indent="    ")


def get_docstring(name: str, value: Any) -> str:
    """Return the docstring of `value`, or "" if it has only the one that `dataclass` generates.

    A generated docstring contains the repr of each annotation, which differs between library versions.
    """
    docstring = inspect.getdoc(value) or ""
    return "" if inspect.isclass(value) and docstring.startswith(f"{name}(") else docstring


def format_parameter_list(section: str) -> str:
    """Convert the entries of a NumPy-style Parameters or Attributes section to a bullet list."""
    bullets = []
    for name, type_name, text in re.findall(r"^(\S[^:\n]*?)(?: : (.*))?$((?:\n .*)*)", section, re.MULTILINE):
        label = f"`{name}` ({type_name})" if type_name else f"`{name}`"
        bullets.append(f"- {label}: {' '.join(text.split())}")
    return "\n".join(bullets)


def convert_docstring(docstring: str) -> str:
    """Convert a NumPy-style docstring to Markdown."""
    summary, *sections = re.split(r"\n\n(\w+)\n-+\n", docstring)
    paragraphs = [summary]
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        match heading:
            case "Examples":
                paragraphs.append(f"```pycon\n{body}\n```")
            case "Returns":
                type_name, _, description = body.partition("\n")
                paragraphs.append(" ".join([f"**Returns** {type_name}.", *description.split()]))
            case "Parameters" | "Attributes":
                paragraphs += [f"**{heading}**", format_parameter_list(body)]
            case _:
                paragraphs.append(body)
    return "\n\n".join(paragraphs)


def render_entry(qualified_name: str, value: Any, heading_level: int = 2) -> Iterator[str]:
    """Yield the Markdown paragraphs that document `value` and its listed members."""
    name = qualified_name.rpartition(".")[2]
    yield f"{'#' * heading_level} `{qualified_name}`"
    if signature := format_signature(name, value):
        yield f"```text\n{signature}\n```"
    if docstring := get_docstring(name, value):
        yield convert_docstring(docstring)
    for member in MEMBERS_BY_CLASS.get(name, ()):
        yield from render_entry(f"{name}.{member}", getattr(value, member), heading_level + 1)


def render_reference() -> str:
    """Return the text of the whole page."""
    paragraphs = [INTRODUCTION]
    for qualified_name, value in iterate_public_objects():
        paragraphs += render_entry(qualified_name, value)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_reference(), "utf-8")
