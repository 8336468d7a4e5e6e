"""Behaviour under threads, fork and a full disk."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import forecomb
from tests.synthetic_panels import make_one_step_tables

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="requires fork, rlimits and /dev/full")


def combine_large_panel(method):
    return forecomb.combine(*make_one_step_tables(series=1500, periods=12), method)


@pytest.mark.parametrize("method", ["race", "nnls"])
def test_concurrent_calls_give_identical_results(method):
    expected = combine_large_panel(method)
    with ThreadPoolExecutor(4) as executor:
        for result in executor.map(combine_large_panel, [method] * 6):
            pd.testing.assert_frame_equal(result, expected, check_exact=True)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["race", "learned"])
def test_forked_worker_gives_identical_result(method):
    expected = combine_large_panel(method)
    with multiprocessing.get_context("fork").Pool(1) as workers:
        pd.testing.assert_frame_equal(
            workers.apply_async(combine_large_panel, [method]).get(120), expected, check_exact=True
        )


def run_combine_command(tmp_path, *arguments, **options):
    pd.concat(make_one_step_tables(series=100)).to_csv(tmp_path / "table.csv", index=False)
    command = [sys.executable, "-m", "forecomb", "combine", "table.csv", "--method", "mean", *arguments]
    return subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, check=False, **options)


@linux_only
def test_full_disk_keeps_existing_output(tmp_path):
    import resource

    forecomb.combine(*make_one_step_tables(), "mean")
    (tmp_path / "out.csv").write_text("existing")
    process = run_combine_command(
        tmp_path, "-o", "out.csv", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    )
    assert process.returncode == 2
    assert process.stderr.startswith("Error: Cannot write out.csv")
    assert (tmp_path / "out.csv").read_text() == "existing"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.csv", "table.csv"]


@linux_only
def test_full_stdout_exits_with_error_without_traceback(tmp_path):
    with Path("/dev/full").open("wb") as full_device:
        process = run_combine_command(tmp_path, stdout=full_device)
    assert process.returncode != 0
    assert "No space left" in process.stderr
    assert "Traceback" not in process.stderr
