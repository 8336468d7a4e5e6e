"""Comparisons with reference values from the R packages ForecastComb and opera."""

import json

import numpy as np
import pandas as pd
import pytest

from forecomb.methods.registry import make_method
from forecomb.pipeline.fitted import fit_pipeline
from forecomb.pipeline.predict import predict_rows
from tests.synthetic_panels import get_shared_path, make_panel_from_arrays

NO_SHRINKAGE = {"shrink": False}
OPERA_RULES = {"MLpol": "mlpol", "BOA": "boa", "EWA": "ewa", "FS": "fixed_share"}
OPERA_LOSSES = ["square_gradient", "square_plain", "absolute_gradient"]
OPERA_PARAMETERS = {"eta": "learning_rate", "alpha": "share"}


def load_oracle(oracle_name):
    """Return the reference values of `oracle_name`, and the panel from which they were computed."""
    oracle = json.loads(get_shared_path("oracles/open.json").read_text())["entries"][oracle_name]
    table = pd.read_csv(get_shared_path(f"oracles/{oracle['data']}"), float_precision="round_trip")
    return oracle, make_panel_from_arrays(table["y"], table.iloc[:, 2:].to_numpy().T)


def combine_test_rows(method, options, panel):
    """Fit on the first 80 rows of `panel` and combine the next 40, as the ForecastComb oracles do."""
    fitted = fit_pipeline(make_method(method, options), panel.take(np.arange(80)))
    return predict_rows(fitted, panel.take(np.arange(80, 120)))


@pytest.mark.parametrize(
    ("oracle_name", "method", "options"),
    [
        ("SA", "mean", {}),
        ("MED", "median", {}),
        ("TA", "trimmed", {}),
        ("WA", "winsorized", {}),
        ("BG", "inverse_mse", {}),
        ("NG", "min_variance", NO_SHRINKAGE),
        ("InvW", "inverse_rank", {}),
        ("OLS", "ols", NO_SHRINKAGE),
        ("CLS", "cls", {}),
        ("LAD", "lad", NO_SHRINKAGE),
        ("EIG1", "eigenvector", NO_SHRINKAGE),
        ("EIG2", "eigenvector", {"center": True, **NO_SHRINKAGE}),
    ],
)
def test_batch_methods_match_forecastcomb(oracle_name, method, options):
    oracle, panel = load_oracle(f"comb_{oracle_name}")
    result = combine_test_rows(method, options, panel)
    np.testing.assert_allclose(result.values, oracle["predictions"], rtol=0, atol=1e-8)
    if oracle["weights"] is not None:
        np.testing.assert_allclose(result.weights[:, 0], oracle["weights"], rtol=0, atol=1e-9)
    if oracle["intercept"] is not None:
        assert result.correction[0] == pytest.approx(oracle["intercept"], abs=1e-8)


@pytest.mark.parametrize(
    "oracle_name",
    [f"{rule}_{loss}" for rule in OPERA_RULES for loss in OPERA_LOSSES]
    + [f"{rule}_{loss}_sleeping" for rule in ("MLpol", "EWA") for loss in OPERA_LOSSES],
)
def test_online_rules_match_opera(oracle_name):
    oracle, panel = load_oracle(oracle_name)
    options = {"loss": "squared" if "square" in oracle_name else "absolute", "gradient": oracle["gradient"]}
    for opera_name, option_name in OPERA_PARAMETERS.items():
        if opera_name in oracle["parameters"]:
            options[option_name] = oracle["parameters"][opera_name]
    fitted = fit_pipeline(make_method(OPERA_RULES[oracle_name.split("_")[0]], options), panel)
    result = predict_rows(fitted, panel)
    np.testing.assert_allclose(result.weights.T, oracle["weights"], rtol=0, atol=1e-9)
    np.testing.assert_allclose(result.values, oracle["predictions"], rtol=0, atol=1e-8)
    np.testing.assert_allclose(fitted.state.weights[:, 0], oracle["final_weights"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("criterion", ["aic", "aicc", "bic", "hq"])
def test_complete_subsets_match_forecastcomb(criterion):
    oracle, panel = load_oracle("comb_CSR")
    result = combine_test_rows("csr", {"criterion": criterion, **NO_SHRINKAGE}, panel)
    np.testing.assert_allclose(result.values, oracle["predictions"][criterion], rtol=0, atol=1e-8)
