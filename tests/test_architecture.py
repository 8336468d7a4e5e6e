"""Check the package's import graph against the layers in docs/development.md."""

import ast
import re
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORY = ROOT / "forecomb"
MAX_MODULES_PER_PACKAGE = 16


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def find_imported_modules(path, module_names):
    """Return the `module_names` that `path` imports, also inside functions and under `TYPE_CHECKING`."""
    package_name = get_module_name(path.with_name("__init__.py"))
    imported = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package_name)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                imported.add(submodule if submodule in module_names else source)
    return imported & module_names


@cache
def build_import_graph():
    """Map each module to those it imports. `forecomb/__init__.py` loads lazily, so it maps to none."""
    paths = {get_module_name(path): path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))}
    graph = {name: find_imported_modules(path, set(paths)) for name, path in paths.items()}
    return graph | {"forecomb": set()}


def read_layers():
    """Return the names of the subpackages, lowest layer first."""
    page = (ROOT / "docs" / "development.md").read_text("utf-8")
    return re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)


def get_subpackage_name(module_name):
    return module_name.removeprefix("forecomb.").partition(".")[0]


def test_every_subpackage_is_a_documented_layer():
    subpackages = [path.parent.name for path in PACKAGE_DIRECTORY.glob("*/__init__.py")]
    assert sorted(read_layers()) == sorted(subpackages)


def test_no_module_imports_a_higher_layer():
    layers = read_layers()
    violations = []
    for module_name, imported_names in build_import_graph().items():
        if (layer := get_subpackage_name(module_name)) in layers:
            higher_layers = layers[layers.index(layer) + 1 :]
            violations += [
                f"{module_name} imports {imported_name}"
                for imported_name in sorted(imported_names)
                if get_subpackage_name(imported_name) in higher_layers
            ]
    assert violations == []


def test_modules_have_no_import_cycle():
    try:
        TopologicalSorter(build_import_graph()).prepare()
    except CycleError as error:
        cycle = reversed(error.args[1])
        pytest.fail(f"Import cycle: {' imports '.join(cycle)}")


def test_no_package_has_too_many_modules():
    directories = [path.parent for path in PACKAGE_DIRECTORY.rglob("__init__.py")]
    module_counts = {directory: len(list(directory.glob("[!_]*.py"))) for directory in directories}
    assert [directory for directory, count in module_counts.items() if count > MAX_MODULES_PER_PACKAGE] == []
