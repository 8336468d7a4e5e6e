"""The kernel decorator: cache invalidation, and NUMBA_DISABLE_JIT."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import jit
from tests.synthetic_panels import make_one_step_tables

SOURCES = {
    "constants": "import numpy as np\nRATE = 2\nTABLE = np.array([1.0])\nUNUSED = 0\n",
    "callee": """
from forecomb.jit import kernel
from forecomb.demo_constants import RATE

@kernel
def scale(x, offset=0):
    return RATE * x + offset

@kernel
def decrement(x):
    return x - 1
""",
    "caller": """
from forecomb import demo_constants
from forecomb.demo_callee import scale
from forecomb.jit import kernel

@kernel
def scale_and_shift(x):
    return scale(x) + demo_constants.TABLE[0]
""",
}


class TemporaryModules:
    """Three additional modules of the package, in a temporary directory."""

    def __init__(self, directory):
        self.directory, self.sources = directory, dict(SOURCES)

    def call_kernel(self):
        """Import the modules again, and return the kernel's result and whether it was compiled."""
        self.unload()
        for name, source in self.sources.items():
            (self.directory / f"demo_{name}.py").write_text(source)
        importlib.invalidate_caches()
        kernel = importlib.import_module("forecomb.demo_caller").scale_and_shift
        return kernel(10), not kernel.stats.cache_hits

    def edit_source(self, name, old, new):
        self.sources[name] = self.sources[name].replace(old, new)

    def unload(self):
        for name in SOURCES:
            sys.modules.pop(f"forecomb.demo_{name}", None)
            vars(forecomb).pop(f"demo_{name}", None)


@pytest.fixture
def modules(tmp_path, monkeypatch):
    monkeypatch.setattr(forecomb, "__path__", [*forecomb.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    modules = TemporaryModules(tmp_path)
    assert modules.call_kernel() == (21, True)
    yield modules
    modules.unload()


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("callee", "RATE * x", "RATE * x * x"), 201),
        (("callee", "offset=0", "offset=5"), 26),
        (("constants", "RATE = 2", "RATE = 3"), 31),
        (("constants", "[1.0]", "[7.0]"), 27),
    ],
)
def test_dependency_change_triggers_recompilation(modules, edit, expected):
    modules.edit_source(*edit)
    assert modules.call_kernel() == (expected, True)
    assert modules.call_kernel() == (expected, False)


def test_unrelated_change_keeps_cache_valid(modules):
    modules.edit_source("constants", "UNUSED = 0", "UNUSED = 1")
    modules.edit_source("callee", "x - 1", "x - 2")
    modules.edit_source("caller", "@kernel", "# A comment.\n@kernel")
    assert modules.call_kernel() == (21, False)


def test_cache_is_relocatable(modules, tmp_path_factory):
    new_directory = tmp_path_factory.mktemp("elsewhere")
    shutil.move(modules.directory / "__pycache__", new_directory)
    forecomb.__path__[-1] = str(new_directory)
    assert TemporaryModules(new_directory).call_kernel() == (21, False)


@pytest.mark.parametrize(
    "corrupt",
    [lambda code: b"", lambda code: code[:-100], lambda code: code[:2000] + b"junk" + code[2004:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_corrupt_cache_file_is_a_miss_and_is_replaced(modules, corrupt):
    for file in modules.directory.glob("__pycache__/*"):
        file.write_bytes(corrupt(file.read_bytes()))
    assert modules.call_kernel() == (21, True)
    assert modules.call_kernel() == (21, False)


def test_cache_key_depends_on_simd_module(monkeypatch):
    from forecomb.race._kernels import quadrature

    before = jit._compute_source_key(quadrature.calibrate_rows)
    monkeypatch.setattr(jit, "_hash_module_file", lambda module: Path(module.__file__).name)
    after = jit._compute_source_key(quadrature.calibrate_rows)
    assert {new[1] for old, new in zip(before, after, strict=True) if old != new} == {"simd.py"}


def test_kernel_compiles_if_cache_directory_is_unwritable(modules, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(modules.directory / "demo_caller.py" / "cache"))
    assert modules.call_kernel() == (21, True)


def test_kernel_compiles_without_source_file():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)
    assert jit.kernel(namespace["double"])(21) == 42


def test_third_party_numba_function_is_unaffected(capsys):
    jit._print_compilation_notice.cache_clear()
    namespace = {}
    exec("def double(x): return 2 * x", namespace)
    assert numba.njit(namespace["double"])(21) == 42
    assert not capsys.readouterr().err


@pytest.mark.parametrize("method", ["auto", "race", "nnls"])
def test_combine_with_jit_disabled_matches_compiled_result(tmp_path, method):
    history, future = make_one_step_tables(series=3, periods=16)
    pd.concat([history, future]).to_parquet(tmp_path / "table.parquet", index=False)
    command = [
        sys.executable,
        "-W",
        "error::RuntimeWarning",
        "-m",
        "forecomb",
        "combine",
        tmp_path / "table.parquet",
    ]
    options = ["--method", method, "--output", tmp_path / "actual.parquet"]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    process = subprocess.run([*command, *options], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    actual = pd.read_parquet(tmp_path / "actual.parquet")
    expected = forecomb.combine(history, future, method)
    # The race is computed in float32, and rounds differently without fused multiply-add.
    np.testing.assert_allclose(actual.iloc[:, 2:], expected.iloc[:, 2:], rtol=1e-5)
