"""A complete competition on six synthetic groups, and the commands for submission files."""

import io

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from forecomb import InputError
from forecomb.cli.submissions import COMMANDS
from tests.runs.helpers import HORIZONS, SERIES_COUNTS, run_config, write_fake_m4, write_m4_config

pytestmark = pytest.mark.usefixtures("stub_figures")


@pytest.fixture(autouse=True)
def m4_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_fake_m4(tmp_path, monkeypatch)


def run_command(command_line):
    app = typer.Typer()
    for function in COMMANDS:
        app.command()(function)
    return CliRunner().invoke(app, command_line.split(), catch_exceptions=False).stdout


def write_submission(name, forecasts, group="Yearly"):
    table = pd.DataFrame(forecasts, columns=[f"F{step + 1}" for step in range(forecasts.shape[1])])
    table.insert(0, "id", [f"{group[0]}{number + 1}" for number in range(len(table))])
    table[::-1].to_csv(name, index=False)


def test_total_is_computed_over_all_series(tmp_path, m4_values):
    run = run_config(tmp_path, write_m4_config(tmp_path))

    def compute_errors(slope):
        series_errors = []
        for train, test in m4_values.values():
            drift = (train[:, -1:] - train[:, :1]) / (train.shape[1] - 1) * np.arange(1, test.shape[1] + 1)
            forecast = train[:, -1:] + slope * drift
            smape = (200 * abs(test - forecast) / (test + forecast)).mean(axis=1)
            series_errors.append(
                [smape, abs(test - forecast).mean(axis=1) / abs(np.diff(train)).mean(axis=1)]
            )
        return np.hstack(series_errors).mean(axis=1)

    total = run.scores.query("group == 'Total'").set_index("method").loc["RandomWalkWithDrift"]
    assert total["owa"] == pytest.approx((compute_errors(1) / compute_errors(0)).mean())
    assert total["n_series"] == sum(SERIES_COUNTS.values())
    assert run.published("Total").iloc[0][["method", "owa"]].tolist() == [
        "M4 entry 118 ES-RNN",
        pytest.approx(0.821, 1e-3),
    ]
    assert "M4 Total: all 39 series" in repr(run) and "M4 Total" in run.conclusion

    submission = pd.read_csv(run.folder / "submission.csv", index_col="id")
    assert list(submission) == [f"F{step}" for step in range(1, 49)]
    assert submission.count(axis=1).to_dict() == {
        f"{group[0]}{number + 1}": HORIZONS[group]
        for group in SERIES_COUNTS
        for number in range(SERIES_COUNTS[group])
    }
    run_command("export-submission out --method median -o median.csv")
    assert "M4 entry 245 FFORMA" in run_command(
        "score-submissions out/submission.csv median.csv -o scores.csv"
    )
    merged = pd.read_csv("scores.csv").replace("submission", "auto").merge(run.scores, on=["group", "method"])
    assert len(merged) == 7 * 3
    np.testing.assert_allclose(merged["owa_x"], merged["owa_y"])


def test_missing_group_is_skipped_and_reported(tmp_path):
    (tmp_path / "data" / "m4" / "datasets" / "Daily-train.csv").unlink()
    run = run_config(tmp_path, write_m4_config(tmp_path, 'methods = ["mean"]'))
    assert set(run.scores["group"]) == SERIES_COUNTS.keys() - {"Daily"}
    for text in (repr(run), run.report.read_text()):
        assert "Daily was skipped: Cannot download Daily-train.csv." in text
    with pytest.raises(InputError, match="Cannot download"):
        run_config(tmp_path, write_m4_config(tmp_path), groups=["Daily"], out="other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(("extra_toml", "validation"), [("sample = { Yearly = 11 }", False), ("", True)])
def test_published_entries_are_omitted_for_samples_and_validation_runs(tmp_path, extra_toml, validation):
    run = run_config(
        tmp_path, write_m4_config(tmp_path, f'methods = ["mean"]\n{extra_toml}'), validation=validation
    )
    assert "Total" not in set(run.scores["group"])
    assert run.published("Yearly").empty
    assert run.published("Hourly").empty == validation
    for text in (repr(run), run.report.read_text()):
        assert ("M4 entry" in text) != validation
    assert (run.folder / "submission.csv").exists() != validation


def test_missing_series_in_submission_are_scored_as_naive2(m4_values):
    train, test = m4_values["Yearly"]
    write_submission("exact.csv", test)
    write_submission("partial.csv", test[:3])
    run_command("score-submissions exact.csv partial.csv -o scores.csv")
    scores = pd.read_csv("scores.csv", index_col="method")
    naive_smape = 200 * abs(test - train[:, -1:]) / (test + train[:, -1:])
    assert scores.loc["partial", ["smape", "n_missing"]].tolist() == pytest.approx(
        [naive_smape[3:].sum() / naive_smape.size, 9]
    )
    output = run_command("score-submissions partial.csv")
    assert "3 of 12 series" in output and "M4 entry" not in output


def test_combine_submissions_aligns_series_by_id(m4_values):
    test = m4_values["Yearly"][1]
    for name, forecasts in {"a.csv": test + 1, "b.csv": test + 2, "c.csv": test[:5] + 9}.items():
        write_submission(name, forecasts)
    combined = pd.read_csv(io.StringIO(run_command("combine-submissions a.csv b.csv c.csv")), index_col="id")
    assert list(combined.index) == [f"Y{number}" for number in range(1, 13)]
    np.testing.assert_allclose(combined.dropna(axis=1), test + np.repeat([2, 1.5], [5, 7])[:, None])


def test_combine_submissions_fits_weights_on_validation_history(m4_values):
    train, test = m4_values["Yearly"]
    for name, forecasts in {
        "a": test + 30,
        "b": test,
        "va": train[:, -6:] + 1,
        "vb": train[:, -6:] + 30,
    }.items():
        write_submission(f"{name}.csv", forecasts)
    for method, tolerance in (("--method best", 1e-9), ("", 1)):
        run_command(f"combine-submissions b.csv a.csv --history vb.csv --history va.csv -o both.csv {method}")
        np.testing.assert_allclose(
            pd.read_csv("both.csv", index_col="id").dropna(axis=1), test + 30, atol=tolerance
        )


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("combine-submissions a.csv --method race", "learns from past errors"),
        ("combine-submissions a.csv extra.csv --history a.csv", "once for each"),
        ("combine-submissions a.csv -o a.csv", "would overwrite the input"),
        ("score-submissions a.csv a.csv", "given twice"),
        ("score-submissions a.csv --groups Hourly", "no series of Hourly"),
        ("score-submissions extra.csv", "no series Y13"),
        ("score-submissions foreign.csv", "'N1' is not the id"),
        ("export-submission data --method race", "not a run directory"),
    ],
)
def test_invalid_command_raises_input_error(command_line, message):
    write_submission("a.csv", np.ones((12, 6)))
    write_submission("extra.csv", np.ones((13, 6)))
    write_submission("foreign.csv", np.ones((1, 6)), "N")
    with pytest.raises(InputError, match=message):
        run_command(command_line)
