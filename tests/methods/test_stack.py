"""`stack` and `weighted_median`, which are composed of other methods."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import forecomb
from forecomb import Blend, Combiner, InputError
from forecomb.cli import app
from forecomb.methods.registry import make_method
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from forecomb.tables.forecasts import read_forecasts
from tests.synthetic_panels import make_backtest_tables, make_one_step_tables, make_panel_from_arrays

BASE_METHODS = ["median", {"method": "ols", "pooling": 0.5}, {"method": "inverse_loss", "per_step": True}]


@pytest.mark.parametrize("combiner", ["inverse_mse", "ols"])
def test_stack_combines_the_out_of_sample_forecasts_of_its_methods(combiner):
    history, future = make_backtest_tables(windows=8)
    base_methods = BASE_METHODS[:2]

    def build_second_level_table(rows):
        forecasts = rows.drop(columns="y", errors="ignore")
        table = rows.drop(columns=list("abcd"))
        for index, spec in enumerate(base_methods):
            table[f"m{index}"] = forecomb.combine(history, forecasts, spec)["combined"]
        return table

    expected = forecomb.combine(build_second_level_table(history), build_second_level_table(future), combiner)
    result = forecomb.combine(history, future, "stack", methods=base_methods, combiner=combiner, folds=8)
    pd.testing.assert_frame_equal(result, expected)


def test_stack_does_not_select_a_method_that_memorizes_its_history():
    class ActualsLookup(forecomb.Method):
        def fit(self, history):
            keys = zip(history.owner, history.ds, strict=True)
            return dict(zip(keys, history.y, strict=True))

        def apply(self, state, rows):
            actuals = np.array([state.get(key, 0.0) for key in zip(rows.owner, rows.ds, strict=True)])
            return Blend(actuals, np.zeros(rows.forecasts.shape), actuals)

    history, future = make_one_step_tables()
    result = forecomb.combine(history, future, "stack", methods=[ActualsLookup(), "mean"], combiner="best")
    pd.testing.assert_frame_equal(result, forecomb.combine(history, future, "mean"))


def test_nested_stack_is_saved_with_its_tuned_settings(tmp_path):
    history, future = make_backtest_tables()
    inner_stack = {"method": "stack", "methods": ["mean", "best"], "folds": 2}
    combiner = Combiner("stack", methods=[*BASE_METHODS, inner_stack, "race"], combiner="race", folds=2)
    combiner.fit(history).save(tmp_path / "saved")
    loaded = Combiner.load(tmp_path / "saved")
    assert loaded.settings_ == combiner.settings_
    assert "temperature" in combiner.settings_["combiner"]
    pd.testing.assert_frame_equal(loaded.predict(future), combiner.predict(future), check_exact=True)


@pytest.mark.parametrize("options", [{"methods": []}, {"methods": 3}, {"methods": ["mena"]}, {"folds": 0}])
def test_invalid_stack_options_raise(options):
    with pytest.raises(InputError):
        Combiner("stack", **options)


def test_weighted_median_matches_numpy():
    rng = np.random.default_rng(0)
    forecasts = rng.normal(size=(7, 60)) * rng.uniform(1, 3, (7, 1))
    panel = make_panel_from_arrays(np.full(60, -1.0), forecasts)
    fitted = fit_pipeline(make_method("weighted_median"), panel.take(np.arange(30)))
    inverse_mse = 1 / np.square(forecasts[:, :30] + 1).mean(axis=1)
    expected = np.quantile(forecasts[:, 30:], 0.5, axis=0, weights=inverse_mse, method="inverted_cdf")
    np.testing.assert_array_equal(predict_rows(fitted, panel.take(np.arange(30, 60))).values, expected)


def test_weighted_median_with_uniform_weights_equals_the_median():
    rng = np.random.default_rng(0)
    sparse_forecasts = np.where(rng.random((6, 200)) < 0.3, np.nan, rng.normal(size=(6, 200)))
    panel = make_panel_from_arrays(np.full(200, -1.0), np.r_[sparse_forecasts, rng.normal(size=(1, 200))])
    result = predict_rows(fit_pipeline(make_method("weighted_median", {"base": "mean"}), panel), panel)
    np.testing.assert_allclose(result.values, np.nanmedian(panel.forecasts, axis=0))


def test_cli_options_and_toml_spec_define_the_same_stack(tmp_path):
    history, future = make_one_step_tables()
    input_path, output_path = tmp_path / "table.csv", tmp_path / "out.csv"
    pd.concat([history, future]).to_csv(input_path, index=False)
    options = ["--method", "stack", "--option", "methods=median,ridge", "--option", "combiner=cls"]
    CliRunner().invoke(app, ["combine", str(input_path), *options, "-o", str(output_path)])
    config = tomllib.loads(
        'spec = { method = "stack", methods = ["median", { method = "ridge" }], combiner = "cls" }'
    )
    expected = forecomb.combine(history, future, config["spec"])
    np.testing.assert_allclose(pd.read_csv(output_path)["combined"], expected["combined"])


def test_stack_of_one_method_equals_that_method_in_walk_forward_evaluation():
    history = read_forecasts(make_one_step_tables(periods=60)[0]).panel
    stack = make_method({"method": "stack", "methods": ["auto"], "folds": 2})
    expected = predict_rows(fit_pipeline(make_method("auto"), history), history, max_fits=4)
    result = predict_rows(fit_pipeline(stack, history), history, max_fits=4)
    np.testing.assert_allclose(result.values, expected.values)
