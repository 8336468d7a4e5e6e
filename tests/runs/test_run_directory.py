"""A run never overwrites files that it did not write, and its directory stays consistent after faults."""

import errno
import json
import os
import signal
from pathlib import Path

import pytest

import forecomb
from forecomb import InputError
from forecomb.runs.directory import publish_files, reserve_directory
from forecomb.runs.record import open_run
from tests.runs.helpers import MODELS, read_files, run_config, run_file_config, write_file_config

pytestmark = pytest.mark.usefixtures("stub_figures")

V1_RUN_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "run-v1"


@pytest.fixture
def forbid_backtest(monkeypatch):
    """Return a function that makes any later backtest fail the test."""

    def install_stub():
        monkeypatch.setattr(
            "forecomb.runs.backtesting.backtest", lambda *_, **__: pytest.fail("The backtest started.")
        )

    return install_stub


def publish_run(directory, files):
    with reserve_directory(directory, list(files), inputs=[]), publish_files(directory, {}) as staging:
        for name, content in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (".", "not a run directory"),
        ("sales.csv", "is a file"),
        ("sales.csv/under", "Cannot write|inside"),
    ],
)
def test_invalid_output_directory_is_rejected_before_backtest(tmp_path, forbid_backtest, out, message):
    config = write_file_config(tmp_path)
    original_files = read_files(tmp_path)
    forbid_backtest()
    with pytest.raises(InputError, match=message):
        run_config(tmp_path, config, out=tmp_path / out)
    assert read_files(tmp_path) == original_files


def test_read_only_directory_is_rejected_before_backtest(tmp_path, forbid_backtest, monkeypatch):
    def raise_permission_error(**_):
        raise PermissionError(errno.EACCES, "Permission denied")

    run_file_config(tmp_path)
    forbid_backtest()
    monkeypatch.setattr("tempfile.TemporaryFile", raise_permission_error)
    with pytest.raises(InputError, match="Permission denied"):
        run_file_config(tmp_path)


def test_run_rejects_output_that_overwrites_input(tmp_path):
    run_file_config(tmp_path)
    original_files = read_files(tmp_path / "out")
    (tmp_path / "again.toml").write_text(f'file = "out/forecasts.parquet"\nhorizon = 1\nmodels = {MODELS}')
    with pytest.raises(InputError, match="would overwrite the input"):
        run_config(tmp_path, tmp_path / "again.toml")
    assert read_files(tmp_path / "out") == original_files


def test_second_run_deletes_previous_outputs_and_keeps_user_files(tmp_path):
    out = run_file_config(
        tmp_path, extra_toml="origins = 0\n[sweep]\nheld_out = 5\nsizes = [2]\ndraws = 1"
    ).folder
    assert {"sweep.csv", "figures/sweep.png"} < read_files(out).keys()
    user_files = {"notes.txt": b"1", "figures/user.png": b"2", "paper.draft.tex": b"3"}
    for name, content in user_files.items():
        (out / name).write_bytes(content)
    run = run_file_config(tmp_path)
    assert read_files(out).keys() == {*user_files, "run.json", *run.manifest["files"]}
    assert not any("sweep" in name for name in read_files(out))
    assert user_files.items() <= read_files(out).items()


def test_user_file_with_output_name_is_not_overwritten(tmp_path):
    publish_run(tmp_path, {"scores.csv": b"run"})
    (tmp_path / "sweep.csv").write_bytes(b"user")
    with pytest.raises(InputError, match="not from an earlier run"):
        publish_run(tmp_path, {"sweep.csv": b"run"})
    assert (tmp_path / "sweep.csv").read_bytes() == b"user"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"files": ["../keep.txt"]}, "not a valid list"), ({"format_version": 3}, "later")],
)
def test_invalid_manifest_deletes_no_file(tmp_path, overrides, message):
    (tmp_path / "keep.txt").touch()
    publish_run(out := tmp_path / "out", {"scores.csv": b""})
    (out / "run.json").write_text(json.dumps(json.loads((out / "run.json").read_text()) | overrides))
    with pytest.raises(InputError, match=message):
        publish_run(out, {"scores.csv": b""})
    assert (tmp_path / "keep.txt").exists()


def test_full_disk_leaves_previous_run_intact(tmp_path, monkeypatch):
    def raise_disk_full(self, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    original_files = read_files(run_file_config(tmp_path).folder)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    for out in ("out", "new"):
        with pytest.raises(InputError, match="No space left"):
            run_file_config(tmp_path, extra_toml='methods = ["mean"]', out=tmp_path / out)
    assert read_files(tmp_path / "out") == original_files
    assert not (tmp_path / "new").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "previous_files", [{}, {"scores.csv": b"old", "sweep.csv": b"old", "figures/a.png": b"old"}]
)
def test_sigkill_at_any_step_leaves_directory_consistent_and_reusable(tmp_path, previous_files):
    files = {"scores.csv": b"new", "report.html": b"new", "figures/b.png": b"new"}

    def publish_with_kill(step, out):
        if not (child_pid := os.fork()):
            remaining_steps = iter(range(step))

            def wrap_with_kill(operation):
                def call_or_kill(*arguments, **options):
                    if next(remaining_steps, None) is None:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return operation(*arguments, **options)

                return call_or_kill

            try:
                Path.replace, Path.unlink, Path.mkdir = map(
                    wrap_with_kill, (Path.replace, Path.unlink, Path.mkdir)
                )
                publish_run(out, files)
            finally:
                os._exit(0)
        return os.waitpid(child_pid, 0)[1] != 0

    for step in range(100):
        out = tmp_path / str(step)
        if previous_files:
            publish_run(out, previous_files)
        was_killed = publish_with_kill(step, out)
        manifest = json.loads((out / "run.json").read_text()) if (out / "run.json").exists() else None
        if manifest is not None and manifest["finished"]:
            assert {name: (out / name).read_bytes() for name in manifest["files"]} in (previous_files, files)
        publish_run(out, {"scores.csv": b"last"})
        assert [path.name for path in sorted(out.iterdir())] == ["run.json", "scores.csv"]
        if not was_killed:
            break
    assert 10 < step < 99


def test_validation_and_test_runs_use_separate_default_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = write_file_config(tmp_path)
    directories = [
        forecomb.run(config, validation=validation, progress=False).folder for validation in (False, True)
    ]
    assert directories == [tmp_path / "runs" / "custom", tmp_path / "runs" / "custom-validation"]
    with pytest.raises(InputError, match="contains a run on the validation period"):
        forecomb.run(config.rename("custom-validation.toml"))


def test_open_run_reads_format_version_1():
    run = open_run(V1_RUN_DIRECTORY)
    scores, forecasts = run.scores.set_index("method"), run.forecasts
    errors = 200 * abs(forecasts["y"] - forecasts["race"]) / (forecasts["y"] + forecasts["race"])
    assert scores.at["race", "smape"] == pytest.approx(errors.mean())
    assert run.weights["weight"].sum() == pytest.approx(3 * 8)
    assert run.manifest["config"]["horizon"] == 3
    assert "sales: 8 series, test period" in repr(run)


def test_open_run_reads_format_version_2():
    """Each figure of the fixture is a single pixel, to keep it small."""
    run = open_run(V1_RUN_DIRECTORY.with_name("run-v2"))
    scores, forecasts, quantiles = run.scores.set_index("method"), run.forecasts, run.quantiles
    errors = 200 * abs(forecasts["y"] - forecasts["auto"]) / (forecasts["y"] + forecasts["auto"])
    assert scores.at["auto", "smape"] == pytest.approx(errors.mean())
    assert sorted(set(quantiles["quantile"])) == [0.1, 0.25, 0.9]
    residuals = quantiles["y"] - quantiles["auto"]
    assert scores.at["auto", "pinball"] == pytest.approx(
        (residuals * (quantiles["quantile"] - (residuals < 0))).mean()
    )
    assert run.weights["weight"].sum() == pytest.approx(2 * 5)
    assert "sales: 5 series, test period" in repr(run)


def test_open_run_reads_pools_in_format_version_2():
    run = open_run(V1_RUN_DIRECTORY.with_name("pools-v2"))
    errors = abs(run.forecasts[["auto", "median"]].sub(run.forecasts["y"], axis=0))
    errors = errors.groupby(run.forecasts["group"], observed=True).mean()
    expected = (errors["auto"] / errors["median"]).prod() ** 0.5
    assert run.ranking.set_index("method").at["auto", "geometric_mean"] == pytest.approx(expected)
    assert "Ranking across pools" in repr(run)
