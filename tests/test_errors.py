"""The shared helpers for errors and warnings."""

from pathlib import Path

import pytest

from forecomb import errors


def test_input_warning_points_to_first_caller_outside_package():
    package_file = str(Path(errors.__file__).with_name("internal.py"))
    namespace = {"warn_about_input": errors.warn_about_input}
    exec(compile("def emit_warning(): warn_about_input('Ignored 1 row.')", package_file, "exec"), namespace)
    with pytest.warns(errors.InputWarning, match="Ignored 1 row") as records:
        namespace["emit_warning"]()
        errors.warn_about_input("Ignored 1 row.")
    assert [record.filename for record in records] == [__file__, __file__]
