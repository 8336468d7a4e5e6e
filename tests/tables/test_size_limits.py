"""Tables and workbooks whose dense form is far larger than their content are refused."""

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from forecomb import InputError
from forecomb.tables.files.reading import read_table
from forecomb.tables.forecasts import read_forecasts


def test_sparse_long_table_is_refused():
    series_index, ds = np.divmod(np.arange(30_000), 15)
    table = pd.DataFrame({"unique_id": series_index, "ds": ds, "y": 1.5, "value": 2.5})
    with pytest.raises(InputError, match="60,000,000 cells, of which the table fills 30,000"):
        read_forecasts(table.assign(model="m" + table.unique_id.astype(str)))


def write_workbook(path, distant_cell, value, *, sheet_index=0):
    with xlsxwriter.Workbook(path) as workbook:
        sheets = [workbook.add_worksheet(name) for name in ("R&D", "Notes")]
        for row_index, row in enumerate([("ds", "y"), (1, 2.5), (2, 3.5)]):
            sheets[0].write_row(row_index, 0, row)
        sheets[sheet_index].write(distant_cell, value, workbook.add_format({"bold": True}))
    return path


@pytest.mark.parametrize(("cell", "column_count"), [("T1048576", "20"), ("XFD1048576", "16,384")])
def test_workbook_with_a_distant_value_is_refused(tmp_path, cell, column_count):
    with pytest.raises(InputError, match=f"row 1,048,576 and column {column_count} with only 7 nonempty"):
        read_table(write_workbook(tmp_path / "table.xlsx", cell, "x"))


@pytest.mark.parametrize(("value", "sheet_index"), [(None, 0), ("x", 1)])
def test_distant_format_or_distant_value_in_another_sheet_is_accepted(tmp_path, value, sheet_index):
    path = write_workbook(tmp_path / "table.xlsx", "XFD1048576", value, sheet_index=sheet_index)
    assert read_table(path)["y"].tolist() == [2.5, 3.5]


@pytest.mark.parametrize("suffix", [".xls", ".xlsx"])
def test_text_with_a_workbook_suffix_is_refused_with_the_fix(tmp_path, suffix):
    path = tmp_path / f"export{suffix}"
    path.write_text("ds\ty\n1\t2.5\n")
    with pytest.raises(InputError, match=r"rename it to end in \.csv or \.tsv"):
        read_table(path)
