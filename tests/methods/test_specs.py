"""Method specs: resolving, tuning, wrapping and saving built-in and custom methods."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb import Blend, Combiner, InputError
from forecomb.methods.registry import METHODS, get_spec, make_method
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables

CUSTOM_METHOD_SOURCE = """
import numpy as np
from forecomb import Blend

class SingleModel:
    def __init__(self, model=0):
        self.model = model

    def fit(self, history):
        return {}

    def apply(self, state, rows):
        return Blend.of(rows, np.eye(len(rows.models))[:, [self.model] * rows.n_rows])
"""


@pytest.fixture
def custom_spec(tmp_path):
    """The "file.py:Class" spec of a method that gives all the weight to the model at index `model`."""
    source_path = tmp_path / "custom_method.py"
    source_path.write_text(CUSTOM_METHOD_SOURCE)
    return f"{source_path}:SingleModel"


@pytest.mark.parametrize("name", METHODS)
def test_spec_round_trips_through_json(name):
    method = make_method({"method": name, "per_step": True})
    assert make_method(json.loads(json.dumps(get_spec(method)))) == method


def test_name_mapping_and_object_specs_are_equivalent(tmp_path):
    history, future = make_one_step_tables()
    expected = forecomb.combine(history, future, "nnls", pooling=1)
    for spec in ({"method": "nnls", "pooling": 1}, make_method("nnls", {"pooling": 1})):
        Combiner(spec).fit(history).save(tmp_path / "saved")
        pd.testing.assert_frame_equal(Combiner.load(tmp_path / "saved").predict(future), expected)


def test_combine_and_compare_accept_a_file_spec(custom_spec):
    history, future = make_backtest_tables()
    combined = forecomb.combine(history, future, custom_spec, model=2, per_step=True)["combined"]
    np.testing.assert_array_equal(combined, future["c"])
    leaderboard = forecomb.compare(history, {"custom": {"method": custom_spec, "model": 1}})
    mae = leaderboard.set_index("method")["mae"]
    assert mae["custom"] == mae["b"]


def test_tune_selects_the_best_option_of_any_method(custom_spec):
    history, future = make_one_step_tables(series=20)
    combiner = Combiner(custom_spec, tune={"model": [3, 0, 2]}).fit(history)
    assert combiner.settings_ == {"model": 0}
    np.testing.assert_array_equal(combiner.predict(future)["combined"], future["a"])
    # All series have the same optimal weights, so pooling reduces the error.
    assert Combiner("nnls", tune={"pooling": [0, 1]}).fit(history).settings_["pooling"] == 1


@pytest.mark.parametrize("grid", [[0, 1], {"pooling": 1}, {"pooling": []}, {"polling": [0, 1]}])
def test_invalid_tuning_grid_raises(grid):
    with pytest.raises(InputError):
        Combiner("nnls", tune=grid)


def test_load_does_not_import_a_stored_file_spec(custom_spec, tmp_path):
    history, future = make_one_step_tables()
    Combiner(custom_spec, model=1).fit(history).save(tmp_path / "saved")
    with zipfile.ZipFile(tmp_path / "saved") as archive:
        assert json.loads(archive.read("combiner.json"))["method"] == custom_spec
    with pytest.raises(InputError, match="Pass it again as method="):
        Combiner.load(tmp_path / "saved")
    loaded = Combiner.load(tmp_path / "saved", method=custom_spec)
    np.testing.assert_array_equal(loaded.predict(future)["combined"], future["b"])


def test_apply_result_without_weights_raises():
    class MissingWeights(forecomb.Method):
        def apply(self, state, rows):
            return Blend(rows.forecasts[0], None)

    history, _ = make_one_step_tables()
    with pytest.raises(InputError, match=r"MissingWeights\.apply must return"):
        forecomb.compare(history, [MissingWeights()])
