"""What the command prints to stderr. It runs in a subprocess, because pytest captures warnings."""

import subprocess
import sys


def test_reader_notice_is_printed_once(tmp_path):
    path = tmp_path / "history.csv"
    path.write_text("Weekly report\nds,y,ann,bob\n1,10,11,9\n2,12,11,14\n3,,13,15\n")
    command = [sys.executable, "-m", "forecomb", "combine", path, "--method", "mean"]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert stderr.count("Weekly report") == 1
    assert "Warning: Ignored 1 row(s)" in stderr and "Forecasts of: 'ann', 'bob'" in stderr
