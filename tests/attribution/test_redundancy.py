import numpy as np

from forecomb import Combiner
from tests.synthetic_panels import make_one_step_tables


def compute_redundancy_table(history, **options):
    return Combiner(**options).fit(history).redundancy().set_index("model")


def test_near_duplicates_are_grouped_and_all_but_one_are_droppable():
    history, _ = make_one_step_tables(series=20, noise=(1, 1, 1))
    noise = np.random.default_rng(1).normal(0, 0.05, len(history))
    table = compute_redundancy_table(
        history.assign(near_duplicate=history["a"] + noise, duplicate=history["b"])
    )
    assert sorted(map(sorted, table.groupby("group").groups.values())) == [
        ["a", "near_duplicate"],
        ["b", "duplicate"],
        ["c"],
    ]
    assert table.groupby("group")["droppable"].agg(lambda flags: (~flags).sum()).eq(1).all()


def test_dominated_model_is_not_grouped_and_is_droppable():
    history, _ = make_one_step_tables(series=20, noise=(1, 1, 1))
    table = compute_redundancy_table(history.assign(worse=history["y"] + 3 * (history["a"] - history["y"])))
    assert table.loc["worse", "group"] != table.loc["a", "group"]
    assert table.index[table["droppable"]].tolist() == ["worse"]


def test_pure_diversifier_has_no_credit_but_is_not_droppable():
    history, _ = make_one_step_tables(series=20, noise=(0.3,) * 5)
    common_error = np.random.default_rng(1).normal(0, 5, len(history))
    history[list("abcde")] = history[list("abcde")].add(common_error, axis=0)
    table = compute_redundancy_table(history.assign(diversifier=history["y"] - 1.6 * common_error))
    assert table.loc["diversifier", "credit"] < 0.01
    assert table["shapley"].idxmax() == "diversifier"
    assert not table.loc["diversifier", "droppable"]


def test_loss_matrix_has_credit_but_no_shapley_values():
    history, _ = make_one_step_tables()
    losses = history.assign(**history[list("abcd")].sub(history["y"], axis=0).abs()).drop(columns="y")
    table = compute_redundancy_table(losses, losses=True)
    np.testing.assert_allclose(table["credit"], compute_redundancy_table(history)["credit"])
    assert table["shapley"].isna().all()
