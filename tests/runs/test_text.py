"""Formatting of tables and conclusions."""

import numpy as np
import pandas as pd

from forecomb.cli.printing import print_table
from forecomb.report.conclusion import format_conclusion
from forecomb.report.section import Section
from forecomb.report.sweep import format_sweep_conclusion
from forecomb.scoring.bootstrap import ScoreSample
from forecomb.scoring.significance_results import assess_significance


def make_section(title, **scores):
    """Build a section that features "race", in which each forecaster has a constant loss."""
    losses = np.array(list(scores.values()))[:, None] + np.zeros(30)
    significance = assess_significance(list(scores), [ScoreSample(losses[None], np.ones((1, 30)))])
    leaderboard = pd.DataFrame(scores.items(), columns=["method", "owa"]).sort_values("owa")
    kinds = np.where(leaderboard["method"] == "ets", "model", "combiner")
    return Section(title, "", "owa", leaderboard.assign(kind=kinds, gap=0.0), significance, "race")


def test_print_table_aligns_columns_and_replaces_control_characters(capsys):
    table = {"method": ["race", "\x1b[2J"], "rank": [1, 2], "mae": [1.5, 12345.678], "mse": [1e-5, np.nan]}
    print_table(pd.DataFrame({**table, "n_missing": 0}))
    assert capsys.readouterr().out.splitlines() == [
        "method  rank     MAE    MSE",
        "race       1   1.500  1e-05",
        "?[2J       2  12,346",
    ]


def test_conclusion_reports_gaps_when_featured_method_is_best_or_worst():
    race_is_best = make_section("A", race=0.8, mean=1.0, ets=0.9)
    race_is_worst = make_section("B", race=1.1, mean=1.0, ets=0.9)
    assert format_conclusion([race_is_best]) == (
        "race has the lowest OWA on A (0.800), 11.1% better than ets (significant) and 20.0% better than "
        "mean (significant)."
    )
    assert format_conclusion([race_is_worst]) == (
        "ets has the lowest OWA on B (0.900); race ranks 3rd of 3, 22.2% worse than ets (significant) and "
        "10.0% worse than mean (significant)."
    )
    assert format_conclusion([race_is_best, race_is_worst]) == (
        "By OWA, of 3 methods and models, race ranks 1st on A, 3rd on B. On average it is 6.2% better than "
        "mean (significantly better in 1 of 2, worse in 1)."
    )


def test_sweep_conclusion_counts_wins_per_method():
    rows = [
        ("A", size, 0, name, score) for size in (1, 5, 9) for name, score in (("race", 4 / size), ("mean", 1))
    ]
    trials = pd.DataFrame(rows, columns=["group", "n_fitting", "draw", "method", "smape"])
    assert format_sweep_conclusion(trials).endswith("race in 2 and mean in 1.")
