"""The published scores of every entry in the M4 competition.

The figures are the organizers' (Makridakis, Spiliotis and Assimakopoulos; GitHub Mcompetitions/M4-methods).
"""

from pathlib import Path

import pandas as pd

from forecomb.errors import make_unknown_name_error

# The common names of some numbered entries.
_ENTRY_NAMES = {"118": "ES-RNN", "245": "FFORMA", "036": "SCUM"}
_TOP_ENTRY_COUNT = 3


def load_published_scores(group: str) -> pd.DataFrame:
    """Load the columns `method, smape, mase, owa, msis` of an M4 `group` or of "Total", sorted by OWA.

    A score that was not published is NaN.
    """
    table = pd.read_csv(Path(__file__).with_name("m4_published.csv"), comment="#", dtype={"method": str})
    rows = table[table["group"].str.lower() == group.lower()]
    if rows.empty:
        raise make_unknown_name_error("M4 group", group, table["group"].unique())
    return rows.drop(columns="group").sort_values("owa", kind="stable", ignore_index=True)


def select_published_entries(leaderboard: pd.DataFrame) -> pd.DataFrame:
    """Select the top and the named M4 entries to compare with `leaderboard`.

    The result is empty unless `leaderboard` scores a complete M4 group on its test period.
    """
    is_m4 = "dataset" in leaderboard and leaderboard["dataset"].iloc[0] == "m4"
    if not (is_m4 and leaderboard["complete"].all()):
        return pd.DataFrame()
    entries = load_published_scores(leaderboard["group"].iloc[0])
    entries = entries[(entries.index < _TOP_ENTRY_COUNT) | entries["method"].isin(list(_ENTRY_NAMES))]
    labels = [
        f"M4 entry {entry_id} {_ENTRY_NAMES.get(entry_id, '')}".strip() for entry_id in entries["method"]
    ]
    return entries.assign(method=labels, kind="published")
