"""The command-line interface, called through its entry point."""

import io
import logging
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import cli
from forecomb.methods.registry import METHODS
from tests.api.test_covariates import FUTURE_COLUMNS, FUTURE_SALES, SALES
from tests.api.test_samples import make_samples, split_last_origin
from tests.synthetic_panels import make_one_step_tables


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function from a command line to (exit code, stdout, stderr), with input files in place."""
    monkeypatch.chdir(tmp_path)
    for name, frame in zip(("history.csv", "future.csv"), make_one_step_tables(dated=True), strict=True):
        frame.to_csv(name, index=False)
    logger = logging.getLogger("forecomb")
    for attribute in ("handlers", "propagate"):
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))

    def run_main(command_line):
        monkeypatch.setattr(sys, "argv", ["forecomb", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    yield run_main
    logger.setLevel(logging.NOTSET)


def parse_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def test_combine_writes_csv_to_stdout_and_summary_to_stderr(run_command):
    exit_code, stdout, stderr = run_command(
        "combine history.csv future.csv --window 9 --option draws=8192 --level 80,95"
    )
    expected = forecomb.combine(*make_one_step_tables(dated=True), window=9, draws=8192, level=[80, 95])
    assert exit_code == 0
    pd.testing.assert_frame_equal(parse_csv(stdout, parse_dates=["ds"]), expected)
    for phrase in ("actual = 'y'", "'a', 'b', 'c', 'd'", "window=9", "(chosen)", "Mean weights"):
        assert phrase in stderr


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_combine_writes_forecasts_and_weights(run_command, suffix):
    command_line = (
        f"combine history.csv future.csv -o out.{suffix} --weights w.csv --method inverse_loss --models a,b"
    )
    assert run_command(command_line)[:2] == (0, "")
    combined, weights = forecomb.combine(
        *make_one_step_tables(dated=True), "inverse_loss", models=["a", "b"], return_weights=True
    )
    read_output = {"xlsx": pd.read_excel, "parquet": pd.read_parquet, "tsv": pd.read_table}.get(
        suffix, pd.read_csv
    )
    np.testing.assert_allclose(read_output(f"out.{suffix}")["combined"], combined["combined"])
    actual_weights = pd.read_csv("w.csv").sort_values(["unique_id", "model"], ignore_index=True)
    pd.testing.assert_frame_equal(actual_weights[weights.columns], weights)


def test_spreadsheet_export_gives_same_result_as_data_frame(run_command, tmp_path):
    table = pd.concat(make_one_step_tables(series=1, dated=True)).drop(columns="unique_id")
    text = table.rename(columns={"ds": "Date", "y": "ACTUAL"}).to_csv(
        sep=";", decimal=",", index=False, date_format="%d.%m.%Y", lineterminator="\r\n"
    )
    (tmp_path / "sheet.csv").write_bytes(("Sales plan\r\n\r\n" + text + ";;;;;\r\n").encode("utf-8-sig"))
    np.testing.assert_allclose(
        parse_csv(run_command("combine sheet.csv")[1])["combined"], forecomb.combine(table)["combined"]
    )


def test_combine_without_future_rows_outputs_weights(run_command):
    pd.DataFrame({"good": [1.0, 2, 1, 1], "bad": [5.0, 9, 7, 6]}).to_csv("losses.csv", index=False)
    weights = parse_csv(run_command("combine losses.csv --losses --method best")[1])
    assert weights.set_index("model")["weight"].to_dict() == {"bad": 0, "good": 1}
    assert run_command("combine history.csv --weights w.csv")[0] == 0
    assert len(pd.read_csv("w.csv")) == 24


def test_compare_prints_leaderboard(run_command):
    exit_code, stdout, _ = run_command("compare history.csv --methods race,mean --metric rmse -o board.csv")
    board = pd.read_csv("board.csv")
    assert exit_code == 0
    assert board["rmse"].is_monotonic_increasing
    assert [row.split()[0] for row in stdout.splitlines() if "combiner" in row] == ["race", "mean"]


def test_forecast_extrapolates_dates(run_command):
    make_one_step_tables(dated=True)[0].iloc[:, :3].to_csv("series.csv", index=False)
    exit_code, stdout, stderr = run_command(
        "forecast series.csv --horizon 2 --models Naive,SeasonalNaive --weights w.csv"
    )
    assert exit_code == 0
    assert parse_csv(stdout)["ds"].unique().tolist() == ["2020-01-31", "2020-02-01"]
    assert "season length 7" in stderr
    assert set(pd.read_csv("w.csv")["model"]) == {"Naive", "SeasonalNaive"}


def test_compare_against_benchmark_prints_coverage(run_command):
    history = pd.read_csv("history.csv")
    history.assign(a=history["a"].where(history["unique_id"] < "s4")).to_csv("gaps.csv", index=False)
    stdout = run_command("compare gaps.csv --methods mean --against b")[1]
    coverage = (history["unique_id"] < "s4").mean()
    assert f"{coverage:.0%}" in next(row for row in stdout.splitlines() if row.startswith("a "))


def test_attribute_ranks_features_and_saves_plot(run_command, tmp_path):
    signal, noise, error = np.random.default_rng(0).normal(size=(3, 300))
    table = {
        "row_label": [f"row{i}" for i in range(300)],
        "up": signal,
        "down": -signal,
        "noise": noise,
        "Price": signal + error,
    }
    pd.DataFrame(table).to_csv("table.csv", index=False)
    exit_code, stdout, stderr = run_command(
        "attribute table.csv --target price --plot shares.svg -o shares.csv"
    )
    shares = pd.read_csv("shares.csv", index_col="feature")["share"]
    assert exit_code == 0
    assert shares["up"] == shares["down"] > 0.45
    assert stdout.splitlines()[-1].split()[0] == "noise"
    assert "'row_label'" in stderr
    assert "<svg" in (tmp_path / "shares.svg").read_text()


def test_methods_lists_every_registered_method(run_command):
    listed_names = [
        row.split()[0] for row in run_command("methods")[1].splitlines() if not row.startswith(" ")
    ]
    assert listed_names == list(METHODS)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("combine nowhere.csv", "nowhere.csv"),
        ("combine history.csv", "nothing to combine"),
        ("combine history.csv future.csv -o history.csv", "would overwrite the input"),
        ("combine history.csv future.csv -o out.csv --weights out.csv", "would overwrite the output"),
        ("combine history.csv future.csv -o out.doc", "must end in"),
        ("combine history.csv future.csv --method mean --window 3", "Unknown mean option 'window'"),
        ("combine history.csv future.csv --level high", "--level takes numbers"),
        ("combine history.csv future.csv --option trim", "NAME=VALUE"),
        ("compare history.csv --report history.csv", "history.csv"),
        ("forecast history.csv --horizon 0", "horizon"),
        ("attribute history.csv --target why", "Unknown column"),
        ("update history.csv future.csv", "not a saved combiner"),
        ("run quikstart", "Did you mean 'quickstart'"),
        ("run quickstart --groups Yearly,Quartely", "Did you mean 'Quarterly'"),
        ("compare history.csv --against medain", "Did you mean 'median'"),
    ],
)
def test_invalid_input_exits_with_error_and_modifies_no_file(run_command, tmp_path, command_line, message):
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    exit_code, stdout, stderr = run_command(command_line)
    assert (exit_code, stdout) == (2, "")
    assert message in stderr.partition("Error: ")[2]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def get_imported_modules(*arguments):
    script = (
        "import sys, atexit, forecomb.cli; atexit.register(lambda: print(*sys.modules)); forecomb.cli.main()"
    )
    return set(
        subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_commands_import_slow_modules_lazily(run_command):
    assert not get_imported_modules("--help") & {"numpy", "pandas", "numba"}
    slow_modules = {"scipy.stats", "scipy.linalg", "sklearn", "statsforecast", "matplotlib", "lightgbm"}
    # Compiling a kernel imports SciPy, so populate the kernel cache first.
    get_imported_modules("combine", "history.csv", "future.csv")
    assert not get_imported_modules("combine", "history.csv", "future.csv") & slow_modules


def test_forecast_reads_future_covariates_from_file_or_series_table(run_command):
    SALES.to_csv("sales.csv", index=False)
    FUTURE_SALES[FUTURE_COLUMNS].to_csv("plan.csv", index=False)
    pd.concat([SALES, FUTURE_SALES[FUTURE_COLUMNS]]).to_csv("both.csv", index=False)
    options = "--horizon 4 --models PooledLinear --covariates aisle"
    assert run_command(f"forecast sales.csv --future plan.csv {options} -o plan.csv")[0] == 2
    exit_code, stdout, stderr = run_command(
        f"forecast sales.csv --future plan.csv {options} --weights weights.csv"
    )
    assert (exit_code, "Covariates, known: 'display', 'price'" in stderr) == (0, True)
    assert np.abs(pd.read_csv(io.StringIO(stdout)).combined - FUTURE_SALES.y).mean() < 4
    assert "past_error" in pd.read_csv("weights.csv")
    assert run_command(f"forecast both.csv --future price,display {options}")[1] == stdout


def test_combine_and_predict_draw_samples(run_command):
    history, forecasts = split_last_origin(make_samples().rename(columns={"sample": "j"}))
    history.to_csv("past.csv", index=False)
    forecasts.to_csv("new.csv", index=False)
    expected = forecomb.combine(history, forecasts, sample_col="j", n_samples=7, seed=3)
    assert run_command("fit past.csv -o combiner.zip --sample-col j")[0] == 0
    for command in ("combine past.csv new.csv --sample-col j", "predict combiner.zip new.csv"):
        stdout = run_command(f"{command} --n-samples 7 --seed 3")[1]
        pd.testing.assert_frame_equal(parse_csv(stdout), expected, check_dtype=False)
