"""Matching raw series to the ids of a panel."""

import numpy as np
import pandas as pd
import pytest

import forecomb
from forecomb.data.merging import reindex_series
from forecomb.tables.raw import read_series

pytestmark = pytest.mark.filterwarnings("ignore::forecomb.errors.InputWarning")


def make_series_with_gap(ids):
    y = np.random.default_rng(0).normal(50, 5, 30)
    frames = [pd.DataFrame({"unique_id": series_id, "ds": np.arange(1, 31), "y": y}) for series_id in ids]
    return pd.concat(frames).query("not (unique_id == 'b' and ds == 7)")


def test_imputed_periods_stay_with_their_series_after_matching():
    matched = reindex_series(
        read_series(make_series_with_gap("abc")).series, np.array(["new", "b", "c"], object)
    )
    assert matched.ids.tolist() == ["new", "b", "c"]
    assert matched.lengths.tolist() == [0, 30, 30]
    assert np.flatnonzero(np.isnan(matched.observed)).tolist() == [6]


def test_raw_series_absent_from_history_do_not_change_scores():
    noise = np.random.default_rng(1).normal(size=(2, 20))
    history = (
        make_series_with_gap("b")
        .tail(20)
        .assign(m1=lambda frame: frame.y + noise[0], m2=lambda frame: frame.y + noise[1])
    )
    scores_without_extras, scores_with_extras = (
        forecomb.compare(history, methods=["mean"], series=make_series_with_gap(ids)) for ids in ("b", "abc")
    )
    assert scores_with_extras["mase"].tolist() == pytest.approx(scores_without_extras["mase"].tolist())
