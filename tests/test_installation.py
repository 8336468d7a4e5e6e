"""Error messages for an incomplete installation."""

import os
import subprocess
import sys

import pytest

from tests.synthetic_panels import make_one_step_tables

# The exception that importing LightGBM raises on macOS without libomp.
FAILING_LIGHTGBM_SOURCE = (
    'raise OSError("dlopen(lib_lightgbm.dylib, 0x0006): Library not loaded: @rpath/libomp.dylib")'
)


@pytest.mark.parametrize(
    "arguments",
    [
        ["combine", "history.csv", "future.csv", "--method", "learned"],
        ["forecast", "series.csv", "--horizon", "2", "--models", "Naive,PooledTrees", "--jobs", "1"],
    ],
    ids=["learned", "PooledTrees"],
)
def test_missing_libomp_error_gives_install_command(tmp_path, arguments):
    (tmp_path / "lightgbm.py").write_text(FAILING_LIGHTGBM_SOURCE)
    history, future = make_one_step_tables(series=30)
    for name, table in {"history": history, "future": future, "series": history.iloc[:, :3]}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "forecomb", *arguments]
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 2
    assert "brew install libomp" in process.stderr and "Traceback" not in process.stderr
