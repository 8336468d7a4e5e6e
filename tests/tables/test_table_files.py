"""Reading and writing of CSV, workbook and Parquet files."""

import os
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

from forecomb import InputError
from forecomb.tables.files import reading, xlsx
from forecomb.tables.files.buckets import TableScanner, partition_into_buckets
from forecomb.tables.files.reading import read_table
from forecomb.tables.files.writing import check_outputs, open_table_writer, write_table
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from tests.tables.samples import assert_same_panel, make_history

FRAME = make_history()
STANDARD_CSV = FRAME.to_csv(index=False)
EUROPEAN_CSV = FRAME.to_csv(index=False, sep=";", decimal=",")


def write_text_file(tmp_path, text, name="table.csv", encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(text.encode(encoding))
    return path


def format_csv_with_dates(date_format):
    return FRAME.to_csv(index=False, date_format=date_format)


def format_csv_with_numbers(float_format, sep=","):
    return FRAME.to_csv(index=False, sep=sep, float_format=float_format)


CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + STANDARD_CSV,
    "windows": STANDARD_CSV.replace("\n", "\r\n"),
    "old mac": "Title\r\r" + STANDARD_CSV.replace("\n", "\r"),
    "semicolons": EUROPEAN_CSV,
    "tabs": STANDARD_CSV.replace(",", "\t"),
    "spaces": STANDARD_CSV.replace(",", ", "),
    "quotes": FRAME.to_csv(index=False, quoting=1),
    "quoted commas": FRAME.to_csv(index=False, decimal=","),
    "declared separator": "sep=;\n" + EUROPEAN_CSV,
    "title": "Forecasts, spring 2020\n\n" + EUROPEAN_CSV,
    "padded title": "Forecasts,,,,,\nRows:,18,,,,\n,,,,,\n" + STANDARD_CSV,
    "export details": "Rows:,18,Models:,2\n\n" + STANDARD_CSV,
    "title of two lines": '"Forecasts\nof 2020"\r\n\r\n' + STANDARD_CSV,
    "group names": "Key,Key,Key,Truth,Models,Models\n" + STANDARD_CSV,
    "empty rows": STANDARD_CSV.replace("\nNA", "\n\n,,,,,\n  \nNA") + ",,,,,\n\n",
    "trailing separator": STANDARD_CSV.replace("\n", ",\n"),
    "trailing separator below the header": re.sub(r"(\d)\n", r"\1,\n", STANDARD_CSV),
    "index": FRAME.to_csv(),
    "letter case": STANDARD_CSV.replace("unique_id,ds,cutoff,y", "Unique ID ,DS,Cutoff,Y"),
    "day first": format_csv_with_dates("%d/%m/%Y"),
    "month first": format_csv_with_dates("%m/%d/%y"),
    "dots": format_csv_with_dates("%d.%m.%Y 00:00"),
    "slashes": format_csv_with_dates("%Y/%m/%d"),
    "month name": format_csv_with_dates("%d-%b-%y"),
    "long date": format_csv_with_dates("%A, %B %d, %Y"),
    "twelve hours": format_csv_with_dates("%m/%d/%Y %I:%M:%S %p"),
    "thousands commas": format_csv_with_numbers("{:,.2f}".format),
    "thousands points": format_csv_with_numbers(lambda x: f"{x:,.2f}".translate({44: ".", 46: ","}), ";"),
    "thousands spaces": format_csv_with_numbers(lambda x: f"{x:,.2f}".translate({44: "\xa0", 46: ","}), ";"),
    "accounting format": format_csv_with_numbers(lambda x: f"${x:.2f}" if x >= 0 else f"(${-x:.2f})"),
    "minus sign": format_csv_with_numbers(lambda x: f"{x:.2f}".replace("-", "−")),
    "exponent": format_csv_with_numbers("%.8E"),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variants_give_same_panel(tmp_path, name):
    table = read_forecasts(write_text_file(tmp_path, CSV_VARIANTS[name]))
    assert_same_panel(table.panel, read_forecasts(FRAME).panel)
    keys = table.build_row_frame(np.arange(len(FRAME)), {}).set_axis(FRAME.columns[:3], axis=1)
    pd.testing.assert_frame_equal(keys, FRAME.iloc[:, :3])


@pytest.mark.parametrize("date_format", ["%Y-%m", "%b-%y", "%B %Y", "%m.%Y", "%YM%m"])
def test_month_format_round_trips(tmp_path, date_format):
    frame = make_history(periods=pd.date_range("2020-08-01", periods=7, freq="MS"))
    table = read_forecasts(
        write_text_file(tmp_path, frame.to_csv(index=False, date_format=date_format, sep=";", decimal=","))
    )
    assert_same_panel(table.panel, read_forecasts(frame).panel)
    assert list(table.build_row_frame([0], {}).ds) == [frame.ds[0].strftime(date_format)]


def test_serial_numbers_in_a_date_column_are_dates(tmp_path):
    table = read_forecasts(write_text_file(tmp_path, "Date,y,a\n43831,1,2\n43862,1,2\n"))
    assert list(table.panel.ds) == list(pd.to_datetime(["2020-01-01", "2020-02-01"]).asi8)


def test_ambiguous_value_error_names_option(tmp_path):
    path = write_text_file(tmp_path, "ds;y;a\n01/02/2020;1.250;2\n01/03/2020;1.500;3\n")
    with pytest.raises(InputError, match=r"'1\.250'.*--decimal"):
        read_forecasts(path)
    with pytest.raises(InputError, match=r"day first \(1 February\).*--dayfirst or --monthfirst"):
        read_forecasts(path, TableOptions(decimal=","))
    for decimal, dayfirst, y, day in ((",", True, 1250, "2020-02-01"), (".", False, 1.25, "2020-01-02")):
        panel = read_forecasts(path, TableOptions(decimal=decimal, dayfirst=dayfirst)).panel
        assert (panel.y[0], panel.ds[0]) == (y, pd.Timestamp(day).value)


def test_ambiguous_value_is_resolved_by_other_cells(tmp_path):
    table = read_forecasts(write_text_file(tmp_path, "ds;y;a\n13/01/2020;1.250;2,5\n"))
    assert table.panel.y[0] == 1250
    future_table = read_forecasts(
        write_text_file(tmp_path, "ds,a\n01/02/2020,1.5\n"), table.plan, future=True
    )
    assert future_table.panel.ds[0] == pd.Timestamp("2020-02-01").value


def test_non_numeric_cell_beyond_sample_is_reported(tmp_path):
    rows = "".join(f"{n},1.5,{'oops' if n == 4000 else 2.5}\n" for n in range(5000))
    with pytest.raises(InputError, match="'a' holds 'oops' for the series at period 4000"):
        read_forecasts(write_text_file(tmp_path, "ds,y,a\n" + rows))


def test_non_utf8_file_requires_encoding_option(tmp_path):
    for encoding in ("cp1252", "utf-16"):
        path = write_text_file(tmp_path, STANDARD_CSV.replace("NA", "Café"), encoding=encoding)
        with pytest.raises(InputError, match="--encoding"):
            read_table(path)
        assert "Café" in read_forecasts(path, TableOptions(encoding=encoding)).panel.ids
    with pytest.raises(InputError, match="unknown encoding: runes"):
        read_table(path, TableOptions(encoding="runes"))


def test_read_table_converts_numbers_and_keeps_codes_as_strings(tmp_path):
    frame = read_table(
        write_text_file(tmp_path, "zip;time;share;kind\n01234;1,5;10%;x\n;;;\n99999;NA;2,5 %;NA\n")
    )
    expected = {"zip": ["01234", "99999"], "time": [1.5, np.nan], "share": [0.1, 0.025], "kind": ["x", "NA"]}
    pd.testing.assert_frame_equal(frame, pd.DataFrame(expected))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".PARQUET"])
@pytest.mark.parametrize("ids", [["007", "1.10", "1.1"], [1, 20, 3], ["NA", 'a,"b"\tc', "=1+1"]])
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_written_table_round_trips(tmp_path, suffix, ids, zone):
    frame = make_history(ids=ids, periods=pd.date_range("2021-03-27 22:00", periods=7, freq="h", tz=zone))
    frame.loc[1, "ETS"], frame.loc[2, "ETS"] = np.nan, np.inf
    write_table(frame, tmp_path / f"out{suffix}")
    table = read_forecasts(tmp_path / f"out{suffix}")
    assert_same_panel(table.panel, read_forecasts(frame).panel)
    keys = table.build_row_frame(np.arange(len(frame)), {})
    assert list(keys.unique_id) == list(frame.unique_id)
    assert list(keys.ds.astype(str)) == list(frame.ds.astype(str))


def test_strings_are_not_written_as_formulas(tmp_path, capsys):
    texts = ["=1+1", "{=1+1}", "@SUM(A1)", "007", "-5", "http://example.com"]
    frame = pd.DataFrame({"=name": texts})
    write_table(frame, tmp_path / "a.xlsx")
    cells = next(openpyxl.load_workbook(tmp_path / "a.xlsx").active.columns)
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in ["=name", *texts]]
    write_table(frame, None)
    assert capsys.readouterr().out.split() == ["'=name", "'=1+1", "{=1+1}", "'@SUM(A1)", *texts[3:]]


def test_workbook_reader_skips_cover_sheet_title_and_empty_columns(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"Read me": []}).to_excel(workbook, sheet_name="Cover", index=False)
        FRAME.to_excel(workbook, sheet_name="Data", index=False, startrow=3, startcol=1)
        workbook.sheets["Data"].write(0, 0, "Forecasts")
        FRAME[:2].to_excel(workbook, sheet_name="More", index=False)
    assert_same_panel(read_forecasts(path).panel, read_forecasts(FRAME).panel)
    assert (
        len(read_table(path, TableOptions(sheet="more"))) == len(read_table(path, TableOptions(sheet=3))) == 2
    )
    with pytest.raises(InputError, match="Did you mean 'Data'"):
        read_table(path, TableOptions(sheet="Date"))


def test_partitioned_parquet_directory_keeps_leading_zeros(tmp_path):
    frame = make_history(ids=["007", "08"])
    frame.to_parquet(tmp_path / "set", partition_cols=["unique_id"], index=False)
    (tmp_path / "set" / "_SUCCESS").touch()
    assert_same_panel(read_forecasts(tmp_path / "set").panel, read_forecasts(frame).panel)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "ds,y\n", "no rows"),
        ("a.csv", "1,2\n3,4\n", "no row of column names"),
        ("a.csv", "a,2020-01-01,5\na,2020-01-02,6\n", "no row of column names"),
        ("a.csv", "y,y\n1,2\n", "2 columns named 'y'"),
        ("a.csv", "y,a\n1,2\n3,4\n5,6,7\n", "Expected 2 columns, got 3: 5,6,7"),
        ("a.csv", "y,a\n1,2\0\n", "NUL bytes"),
        ("a.xlsx", STANDARD_CSV, "as a workbook"),
        ("a.parquet", STANDARD_CSV, "Cannot read"),
        ("a.json", "{}", "must end in"),
    ],
)
def test_malformed_file_raises_input_error(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write_text_file(tmp_path, text, name))


def test_missing_or_oversized_file_raises_input_error(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        read_table(tmp_path / "none.csv")
    with pytest.raises(InputError, match="no Parquet file"):
        read_table(tmp_path)
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 10)
    monkeypatch.setattr(reading, "MAX_PARQUET_CELLS", 10)
    FRAME.to_parquet(tmp_path / "a.parquet")
    for path in (write_text_file(tmp_path, STANDARD_CSV), tmp_path / "a.parquet"):
        with pytest.raises(InputError, match="above the"):
            read_table(path)


def test_failed_write_keeps_existing_file(tmp_path):
    path = write_text_file(tmp_path, "old", "a.xlsx")
    with pytest.raises(InputError, match="CSV or Parquet"):
        write_table(pd.DataFrame({"a": np.zeros(1_048_576)}), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_check_outputs_rejects_conflicting_or_unwritable_paths(tmp_path):
    source, directory, new_path = (
        write_text_file(tmp_path, STANDARD_CSV),
        tmp_path / "set",
        tmp_path / "new.csv",
    )
    directory.mkdir()
    (tmp_path / "symlink.csv").symlink_to(source)
    os.link(source, tmp_path / "hard_link.csv")
    (tmp_path / "directory_link").symlink_to(directory)
    (directory / "part.parquet").symlink_to(write_text_file(tmp_path, "", "link_target.parquet"))
    (tmp_path / "directory.csv").mkdir()
    check_outputs([new_path, None, tmp_path / "sub" / "new.xlsx"], [source, directory, None])
    check_outputs([tmp_path / "report.html"], [source], suffixes=[".html"])
    for outputs, message in {
        (source,): "overwrite the input",
        ("symlink.csv",): "overwrite the input",
        ("hard_link.csv",): "overwrite the input",
        ("directory_link/new.parquet",): "inside the input",
        ("link_target.parquet",): "inside the input",
        (new_path, "set/../new.csv"): "overwrite the output",
        ("directory.csv",): "is a directory",
        ("new.doc",): "must end in",
        ("link_target.parquet/new.csv",): "not a writable directory",
    }.items():
        with pytest.raises(InputError, match=message):
            check_outputs([tmp_path / output for output in outputs], [source, directory])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_empty_rows_do_not_convert_integers_to_floats(tmp_path, suffix):
    frame = make_history(ids=[1, 2], periods=np.arange(4))
    write_table(frame.reindex([0, -1, *range(1, 6)]), tmp_path / f"a{suffix}")
    pd.testing.assert_frame_equal(read_table(tmp_path / f"a{suffix}"), frame)


@pytest.mark.parametrize("header", ["Shop;2019;2020;2021", "Sales\n\n;2019;2020;2021"])
def test_numeric_column_names_are_accepted(tmp_path, header):
    frame = read_table(write_text_file(tmp_path, f"{header}\na;1,5;2;3\nb;4;5;6\n"))
    assert list(frame.columns[1:]) == ["2019", "2020", "2021"] and list(frame["2019"]) == [1.5, 4]


def test_wide_file_with_decimal_commas_is_parsed(tmp_path):
    frame = make_history(ids=["a"], models=[f"m{number}" for number in range(300)])
    path = write_text_file(
        tmp_path, "Title, with a comma\n" + frame.to_csv(index=False, sep=";", decimal=",")
    )
    assert_same_panel(read_forecasts(path).panel, read_forecasts(frame).panel)


@pytest.mark.parametrize("footnote", ["Source: the ledger of 2024", "(2 rows affected)", "```", "-----"])
def test_footnote_is_ignored_but_malformed_row_raises(tmp_path, footnote):
    rows = "Date,Sales\n2024-01-01,1\n2024-01-02,2\n"
    assert list(read_table(write_text_file(tmp_path, f"{rows}\n{footnote}\n")).Sales) == [1, 2]
    for malformed_row in ("2024-01-0", "2024-01-03;3", "Nor"):
        with pytest.raises(InputError, match="Expected 2 columns"):
            read_table(write_text_file(tmp_path, rows + malformed_row))


@pytest.mark.parametrize(
    "dtypes",
    [("category", object), (object, "category"), ("category", "string[pyarrow]"), ("category", "category")],
)
def test_parquet_files_may_mix_dictionary_and_string_columns(tmp_path, dtypes):
    # The second file has enough categories for a wider dictionary index type.
    ids = [["a", "b"], [f"id{number}" for number in range(200)]]
    for index, dtype in enumerate(dtypes):
        frame = pd.DataFrame({"unique_id": pd.Series(ids[index], dtype=dtype), "y": 1.5})
        frame.to_parquet(tmp_path / f"part-{index}.parquet", index=False)
    expected = ids[0] + ids[1]
    assert list(read_table(tmp_path).unique_id) == expected

    options = TableOptions(id_col="unique_id")
    with partition_into_buckets({"history": TableScanner(tmp_path, options)}, options, 100) as store:
        buckets = [store.read_bucket("history", index) for index in range(store.bucket_count)]
    assert len(buckets) > 1
    assert [series_id for bucket in buckets for series_id in bucket["unique_id"].to_pylist()] == expected


@pytest.mark.parametrize(
    "columns",
    [{"id": ["a", "x" * 32_768, "c"]}, {"id": ["a", "😀" * 16_384]}, {"x" * 32_768: [1], "b": [2]}],
    ids=["cell", "surrogate pairs", "column name"],
)
def test_overlong_xlsx_string_raises_and_keeps_existing_file(tmp_path, columns):
    path = write_text_file(tmp_path, "old", "a.xlsx")
    with pytest.raises(InputError, match=r"limited to 32,767 characters.*has 32,768"):
        write_table(pd.DataFrame(columns), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_xlsx_values_at_format_limits_round_trip(tmp_path):
    values = ["x" * 32_767, "<r>text</r>", 10**15 - 1, 10**15, np.finfo(float).max, "last"]
    write_table(pd.DataFrame({"n" * 300: values}), tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    expected = ["n" * 300, *values[:3], str(values[3]), str(values[4]), "last"]
    assert [cell.value for cell in sheet["A"]] == expected
    assert sheet.column_dimensions["A"].width < 256


def test_xlsxwriter_error_code_raises_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "_MAX_STRING_LENGTH", 10**6)
    with pytest.raises(InputError, match=r"column 'id'.*-2"):
        write_table(pd.DataFrame({"id": ["x" * 40_000, "b"]}), tmp_path / "a.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_batches_are_written_as_one_table(tmp_path, suffix):
    frame = pd.DataFrame({"id": ["a", "b"], "ds": pd.to_datetime(["2024-01-01", None]), "y": [1.5, np.nan]})
    write_table(frame, tmp_path / f"expected{suffix}")
    with open_table_writer(tmp_path / f"actual{suffix}") as write_batch:
        write_batch(frame[:1])
        write_batch(frame[1:])
    pd.testing.assert_frame_equal(
        read_table(tmp_path / f"actual{suffix}"), read_table(tmp_path / f"expected{suffix}")
    )
