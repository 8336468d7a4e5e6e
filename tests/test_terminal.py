"""The commands' error reporting, and the escaping of their output."""

import io
import os
import subprocess
import sys

import pandas as pd
import pytest

from tests.synthetic_panels import make_one_step_tables
from tests.test_cli import run_command  # noqa: F401 - a fixture

FORECAST_COMMAND = "forecast raw.csv --horizon 1 --models Naive --jobs 1 --method mean"


@pytest.fixture
def run_with_raw_series(run_command):  # noqa: F811
    make_one_step_tables(dated=True)[0][["unique_id", "ds", "y"]].to_csv("raw.csv", index=False)
    return run_command


@pytest.mark.parametrize(
    "command_line", ["combine history.csv future.csv", "compare history.csv", FORECAST_COMMAND]
)
@pytest.mark.parametrize(
    "invalid_option",
    [
        *(
            f"--option {pair}"
            for pair in ("x=1", "h=3", "series=1", "method=1", "models=5", "encoding=3", "=")
        ),
        *(f"--freq {freq}" for freq in ("often", "0D", "7")),
        "--fill some",
        "--date-format %Q",
    ],
)
def test_invalid_option_exits_with_error_message(run_with_raw_series, command_line, invalid_option):
    exit_code, stdout, stderr = run_with_raw_series(f"{command_line} {invalid_option}")
    assert (exit_code, stdout) == (2, "") and stderr.startswith("Error: ")


def test_input_is_validated_before_forecasters_are_imported(tmp_path):
    (tmp_path / "raw.csv").write_text("ds,y\n1,2\n2,3\n2,4\n")
    command_line = [sys.executable, "-X", "importtime", "-m", "forecomb", "forecast", tmp_path / "raw.csv"]
    process = subprocess.run(
        [*command_line, "--horizon=1", "--preset=accurate"], capture_output=True, text=True
    )
    assert "duplicate rows" in process.stderr
    assert not any(name in process.stderr for name in ("statsforecast", "lightgbm", "sklearn"))


def test_output_escapes_control_characters_and_formulas(tmp_path):
    ids = ["a\x1b[2J\x07", "-b", "+49", "@d", "東京"]
    rows = [
        (name, period, 10.0 + period if period < 5 else None, 11.5 + period, 9.5 + period)
        for name in ids
        for period in range(6)
    ]
    pd.DataFrame(rows, columns=["unique_id", "ds", "y", "m\x1b]0;\x9b東", "other"]).to_csv(
        tmp_path / "a.csv", index=False
    )
    processes = [
        subprocess.run(
            [sys.executable, "-m", "forecomb", *command_line, tmp_path / "a.csv"],
            capture_output=True,
            check=True,
            env={**os.environ, "PYTHONIOENCODING": "cp1252"},
        )
        for command_line in (["combine", "--method=mean"], ["compare", "--methods=mean"])
    ]
    assert not {0x1B, 0x07, 0x9B} & {
        byte for process in processes for byte in process.stdout + process.stderr
    }
    assert list(pd.read_csv(io.BytesIO(processes[0].stdout)).unique_id) == [
        "a?[2J?",
        "'-b",
        "'+49",
        "'@d",
        "東京",
    ]
