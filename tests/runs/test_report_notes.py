"""The conclusion and the notes agree with the leaderboard and the weights."""

import logging

import numpy as np
import pandas as pd
import pytest

import forecomb


def make_history():
    rng = np.random.default_rng(0)
    y = rng.normal(100, 10, 40)
    forecasts = {name: y + rng.normal(0, noise, 40) for name, noise in {"a": 0.1, "b": 9, "c": 9}.items()}
    return pd.DataFrame({"ds": range(40), "y": y, **forecasts})


def test_rank_in_the_conclusion_is_that_of_the_returned_leaderboard(caplog):
    with caplog.at_level(logging.INFO, "forecomb"):
        leaderboard = forecomb.compare(make_history(), ["mean"])
    assert leaderboard["method"].tolist().index("mean") == 1
    assert "mean ranks 2nd of 4" in caplog.text


@pytest.mark.parametrize(("bounded_models", "is_noted"), [("bc", True), ("abc", False)])
def test_note_names_a_method_that_weights_models_without_quantiles(bounded_models, is_noted, caplog):
    history = make_history()
    for model in bounded_models:
        history[f"{model}-lo-80"], history[f"{model}-hi-80"] = history[model] - 5, history[model] + 5
    with caplog.at_level(logging.INFO, "forecomb"):
        forecomb.compare(history, ["best", "mean"], level=80, metric="mae")
    assert ("from their past errors: best." in caplog.text) == is_noted
