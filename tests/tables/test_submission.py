"""Parsing of files in the M4 submission format."""

import random
from contextlib import suppress

import numpy as np
import pytest

from forecomb import InputError
from forecomb.runs.m4.submission_files import read_submission
from forecomb.tables.files.writing import write_table

SUBMISSION_CSV = "id,F1,F2,F3\nY1,1.5,2,NA\nQ2,3,4000.25,5\n"


def parse_submission(tmp_path, text):
    (tmp_path / "entry.csv").write_text(text, "utf-8")
    return read_submission(tmp_path / "entry.csv")


@pytest.mark.parametrize(
    "text",
    [
        SUBMISSION_CSV,
        '"","id","F1","F2","F3"\n"1","Y1",1.5,2,NA\n"2","Q2",3,4000.25,5\n',
        '"","F1","F2","F3"\n"Y1",1.5,2,NA\n"Q2",3,4000.25,5\n',
        "V1,V2,V3,V4\nY1,1.5,2,\nQ2,3,4000.25,5\n",
        "\ufeffID;f3;f2;f1\r\ny1;;2;1,5\r\n\r\n Q2 ;5;4.000,25;3\r\n",
    ],
)
def test_csv_variants_give_same_forecasts(tmp_path, text):
    submission = parse_submission(tmp_path, text)
    assert list(submission.index) == ["Y1", "Q2"]
    np.testing.assert_array_equal(submission.values[:, :3], [[1.5, 2, np.nan], [3, 4000.25, 5]])
    assert np.isnan(submission.values[:, 3:]).all()


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_submission_round_trips(tmp_path, suffix):
    submission = parse_submission(tmp_path, SUBMISSION_CSV)
    write_table(submission.reset_index(), tmp_path / f"copy{suffix}")
    np.testing.assert_array_equal(read_submission(tmp_path / f"copy{suffix}").values, submission.values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SUBMISSION_CSV.replace("Q2", "Y1"), "'Y1' more than once"),
        (SUBMISSION_CSV.replace("Q2", ""), "no series id in data row 2"),
        (SUBMISSION_CSV.replace("F2", "F7"), "numbered from F1"),
        (SUBMISSION_CSV.replace("4000.25", "many"), "'many' for Q2"),
        (SUBMISSION_CSV.replace("4000.25", "inf"), "infinite forecast for 'Q2'"),
        ("unique_id,ds,y\nY1,1,2\n", "not in M4's submission format"),
        (SUBMISSION_CSV.replace(",NA", ""), "Expected 4 columns, got 3: Y1"),
        ("F1,F2\n1,2\n", "no column of series ids"),
    ],
)
def test_invalid_submission_error_names_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_submission(tmp_path, text)


def test_corrupt_submission_parses_or_raises_input_error(tmp_path):
    rng, accepted_count = random.Random(0), 0
    for _ in range(200):
        text = list(SUBMISSION_CSV)
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(',;"\n\0 .-0F1Ve²')
        with suppress(InputError):
            accepted_count += parse_submission(tmp_path, "".join(text)).values.shape[1] == 48
    assert 10 < accepted_count < 190
