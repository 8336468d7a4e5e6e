import subprocess
import sys

import pytest

from forecomb.progress_bar import ProgressBar


@pytest.mark.parametrize(("variable", "is_visible"), [("1", False), ("", True)])
def test_tqdm_disable_overrides_an_enabled_bar(variable, is_visible, monkeypatch, capsys):
    monkeypatch.setenv("TQDM_DISABLE", variable)
    assert list(ProgressBar(range(3), "Counting", disable=False)) == [0, 1, 2]
    assert ("Counting" in capsys.readouterr().err) == is_visible


def test_progress_bar_creates_no_semaphore():
    script = (
        "import sys; from forecomb.progress_bar import ProgressBar; list(ProgressBar(range(3)));"
        "print('multiprocessing.synchronize' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
