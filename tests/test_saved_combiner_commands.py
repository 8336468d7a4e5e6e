"""`fit`, `update` and `predict` as subprocesses, run concurrently and interrupted by signals."""

import signal
import subprocess
import sys

import pandas as pd
import pytest

from forecomb import Combiner
from tests.synthetic_panels import make_one_step_tables

# Sends a signal to the process immediately before its temporary file replaces the combiner.
INTERRUPT_SCRIPT = """
import os, sys, time, pathlib, forecomb.cli
signal_number, replace = int(sys.argv.pop(1)), pathlib.Path.replace
def interrupt_replace(temporary_path, target):
    if target.suffix == ".zip":
        os.kill(os.getpid(), signal_number)
        time.sleep(30)
    return replace(temporary_path, target)
pathlib.Path.replace = interrupt_replace
forecomb.cli.main()
"""


def start_command(*arguments, program=("-m", "forecomb")):
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_success(process):
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    return stdout, stderr


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history, future = make_one_step_tables(dated=True)
    for number, (_, batch) in enumerate(history.groupby(history["ds"].rank(method="dense").sub(1) // 10)):
        batch.to_csv(f"part{number}.csv", index=False)
    future.to_csv("future.csv", index=False)
    return tmp_path


def test_concurrent_updates_are_all_applied(working_directory):
    assert (
        "contains your history"
        in wait_for_success(start_command("fit", "part0.csv", "-o", "c.zip", "--method", "nnls"))[1]
    )
    for process in [start_command("update", "c.zip", f"part{number}.csv") for number in (1, 2, 1)]:
        wait_for_success(process)
    wait_for_success(
        start_command("predict", "c.zip", "future.csv", "-o", "out.csv", "--weights", "w.csv", "--level", 80)
    )
    history, future = make_one_step_tables(dated=True)
    expected = Combiner("nnls").fit(history).predict(future, level=80)
    pd.testing.assert_frame_equal(pd.read_csv("out.csv", parse_dates=["ds"]), expected)
    assert (pd.read_csv("w.csv")["n_forecasts"] == 30).all()


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_interrupted_update_keeps_combiner_and_removes_temporary_files(working_directory):
    Combiner("best").fit("part0.csv").save("c.zip")
    original_content = (working_directory / "c.zip").read_bytes()
    for signal_number, expected_temporary_file_count in ((signal.SIGKILL, 1), (signal.SIGTERM, 0)):
        process = start_command(
            int(signal_number), "update", "c.zip", "part1.csv", program=("-c", INTERRUPT_SCRIPT)
        )
        assert "Traceback" not in process.communicate(timeout=300)[1]
        assert process.returncode != 0
        assert (working_directory / "c.zip").read_bytes() == original_content
        # The second run also deletes the temporary file that the first run left.
        assert len(list(working_directory.glob(".*draft*"))) == expected_temporary_file_count


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_sigterm_in_user_code_is_not_reported_as_its_error(working_directory):
    (working_directory / "custom.py").write_text(
        "import os, time\nos.kill(os.getpid(), 15)\ntime.sleep(30)\n"
    )
    process = start_command("fit", "part0.csv", "-o", "c.zip", "--method", "custom.py:Method")
    assert (process.communicate(timeout=300)[1], process.returncode) == ("", 128 + signal.SIGTERM)
