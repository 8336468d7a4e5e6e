"""`hierarchy=`: coherent point forecasts."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.optimize import LinearConstraint, minimize, nnls

import forecomb
from forecomb.aggregation.projection import Nodes, project_leaves
from forecomb.cli import app
from forecomb.scoring.losses import Pinball

MEMBERS = {"north": "ab", "south": "cd", "odd": "ac", "total": "abcd"}
EDGES = pd.DataFrame(
    [(parent, leaf) for parent, leaves in MEMBERS.items() for leaf in leaves], columns=["parent", "leaf"]
)
SUMMING_MATRIX = np.array([[leaf in leaves for leaf in "abcd"] for leaves in MEMBERS.values()], float)


def make_table(noise=None, level=50.0):
    """Return two-step forecasts at the cutoffs 0, 2, ..., 18, whose errors have the size `noise[id]` or 3."""
    rng, ids = np.random.default_rng(0), [*"abcd", *MEMBERS]
    leaves = rng.poisson(level, (4, 20))
    y = np.vstack([leaves, SUMMING_MATRIX @ leaves]).ravel()
    ds = np.tile(np.arange(1, 21), len(ids))
    table = pd.DataFrame({"unique_id": np.repeat(ids, 20), "ds": ds, "cutoff": (ds - 1) // 2 * 2, "y": y})
    sizes = table["unique_id"].map(noise or {}).fillna(3)
    return table.assign(**{name: y + sizes * rng.normal(size=len(y)) for name in ("ann", "bob")})


def split_table(table):
    return table[table["cutoff"] < 18], table[table["cutoff"] == 18].drop(columns="y")


def assert_coherent(result):
    values = result.pivot(index="unique_id", columns="ds", values="combined")
    np.testing.assert_allclose(values.loc[[*MEMBERS]], SUMMING_MATRIX @ values.loc[[*"abcd"]], atol=1e-7)


def project(matrix, forecasts, variances, lower_bounds):
    """Call `project_leaves` on arrays that list the parents first."""
    arrays = forecasts, variances, lower_bounds, np.zeros(len(forecasts), np.int64)
    parents, leaves = zip(*(np.split(array, [len(matrix)]) for array in arrays), strict=True)
    return project_leaves(sparse.csr_array(matrix), Nodes(*parents), Nodes(*leaves))


@pytest.mark.parametrize("seed", range(30))
def test_projection_equals_nonnegative_least_squares(seed):
    rng = np.random.default_rng(seed)
    matrix = np.vstack([rng.random((7, 20)) < 0.4, np.ones(20)])
    forecasts, variances = rng.normal(1, 3, 28), rng.lognormal(0, 3, 28)
    weights = variances**-0.5
    expected = nnls(np.vstack([matrix, np.eye(20)]) * weights[:, None], forecasts * weights)[0]
    actual = project(matrix, forecasts, variances, np.repeat([-np.inf, 0], [8, 20]))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_projection_bounds_parents_whose_leaves_may_be_negative(seed):
    rng, matrix = np.random.default_rng(seed), np.vstack([SUMMING_MATRIX, np.eye(4)])
    forecasts, variances = rng.normal(-1, 2, 8), rng.lognormal(size=8)
    expected = minimize(
        lambda x: ((matrix @ x - forecasts) ** 2 / variances).sum(),
        np.ones(4),
        constraints=LinearConstraint(matrix[:5], lb=0),
        tol=1e-12,
    ).x
    actual = project(SUMMING_MATRIX, forecasts, variances, np.repeat([0, -np.inf], [5, 3]))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_projection_equals_hierarchicalforecast(nonnegative):
    methods = pytest.importorskip("hierarchicalforecast.methods")
    rng, matrix = np.random.default_rng(0), np.vstack([SUMMING_MATRIX, np.eye(4)])
    residuals, forecasts = rng.normal(size=(8, 30)), np.array([1.0, 9, 2, 3, 0.1, 4, 0.2, 8])
    expected = methods.MinTraceSparse("wls_var", nonnegative=nonnegative).fit_predict(
        S=sparse.csr_matrix(matrix),
        y_hat=forecasts[:, None],
        y_insample=residuals,
        y_hat_insample=0 * residuals,
    )["mean"][4:, 0]
    lower_bounds = np.repeat([-np.inf, 0 if nonnegative else -np.inf], 4)
    actual = project(SUMMING_MATRIX, forecasts, residuals.var(axis=1, ddof=1), lower_bounds)
    assert actual.min() <= 0
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"cumulative": True}, {"level": 80}])
def test_replay_is_coherent_and_more_accurate(options):
    table = make_table()
    rows = table.query("cutoff >= 4").drop(columns="y")
    base, result = (forecomb.combine(table, rows, hierarchy=edges, **options) for edges in (None, EDGES))
    assert_coherent(result)
    y = table.groupby(["unique_id", "cutoff"])["y"].cumsum() if "cumulative" in options else table["y"]
    y = y[rows.index].to_numpy()
    assert np.abs(result["combined"] - y).mean() < 0.9 * np.abs(base["combined"] - y).mean()
    if "level" in options:
        expected = np.maximum(base["combined-hi-80"], result["combined"])
        np.testing.assert_allclose(result["combined-hi-80"], expected)


def test_the_series_with_the_largest_past_errors_moves_most():
    history, future = split_table(make_table(dict.fromkeys([*"acd", *MEMBERS], 0.01)))
    base, result = (forecomb.combine(history, future, "mean", hierarchy=edges) for edges in (None, EDGES))
    changes = (result["combined"] - base["combined"]).abs().groupby(base["unique_id"]).max()
    assert changes["b"] > 10 * changes.drop("b").max()


def test_only_nonnegative_series_are_bounded():
    history, future = split_table(make_table(level=1.0))
    future.loc[future["unique_id"].isin(MEMBERS), ["ann", "bob"]] = 0.0
    future.loc[future["unique_id"] == "a", ["ann", "bob"]] = 30.0
    result = forecomb.combine(history, future, "mean", hierarchy=EDGES)
    assert_coherent(result)
    assert result["combined"].min() == 0
    history = history.assign(y=history["y"] * np.where(history["ds"] == 1, -1, 1))
    assert forecomb.combine(history, future, "mean", hierarchy=EDGES)["combined"].min() < 0


@pytest.mark.parametrize("origin", [2, 10])
def test_later_actuals_do_not_change_the_result(origin):
    table = make_table()
    rows = table[table["cutoff"] == origin].drop(columns="y")
    expected = forecomb.combine(table[table["ds"] <= origin], rows, "inverse_loss", hierarchy=EDGES)
    table.loc[table["ds"] > origin, "y"] *= -2
    assert_frame_equal(forecomb.combine(table, rows, "inverse_loss", hierarchy=EDGES), expected)


def test_later_versions_of_actuals_do_not_change_the_result():
    table = make_table()
    actuals = table[["unique_id", "ds", "y"]].assign(as_of=table["ds"])
    versions = pd.concat([actuals, actuals.assign(as_of=30, y=1.2 * actuals["y"])])
    rows = table.drop(columns="y")
    result = forecomb.combine(rows, method="mean", actuals=versions, hierarchy=EDGES)
    assert_frame_equal(result, forecomb.combine(table, rows, "mean", hierarchy=EDGES))


def test_nested_duplicate_and_self_edges_equal_the_flat_ones():
    nested = pd.DataFrame({"parent": ["total", "total", "a"], "leaf": ["north", "south", "a"]})
    edges = pd.concat([EDGES.query("parent != 'total'"), nested, nested]).rename(columns=str.title)
    history, future = split_table(make_table())
    assert_frame_equal(
        *(forecomb.combine(history, future, "mean", hierarchy=rows) for rows in (edges, EDGES))
    )


def test_series_outside_the_hierarchy_are_unchanged():
    history, future = split_table(make_table())
    base = forecomb.combine(history, future, "mean")
    result = forecomb.combine(history, future, "mean", hierarchy=EDGES.query("parent == 'north'"))
    assert ((result["combined"] != base["combined"]) == base["unique_id"].isin(["a", "b", "north"])).all()


def test_an_absent_leaf_is_an_unknown_and_not_zero():
    history, future = split_table(make_table())
    with pytest.warns(forecomb.InputWarning, match="lacks 'd'"):
        result = forecomb.combine(history, future.query("unique_id != 'd'"), "mean", hierarchy=EDGES)
    values = result.pivot(index="ds", columns="unique_id", values="combined")
    np.testing.assert_allclose(values["total"], values["north"] + values["south"])
    assert (values["south"] - values["c"] > 25).all()


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (EDGES.rename(columns={"leaf": "child"}), "requires the columns 'parent' and 'leaf'"),
        (EDGES.replace({"d": None}), "'leaf' of `hierarchy` is empty"),
        (EDGES.replace({"d": "e"}), "that the table lacks: 'e'"),
        (EDGES.replace({"d": "total"}).replace({"b": "south"}), "cycle"),
        (EDGES.iloc[:-1], "actual of series 'total' .* but its leaves in `hierarchy` sum to"),
        (EDGES.iloc[:0], "Cannot read `hierarchy`"),
        (EDGES.assign(parent=EDGES["leaf"]), "no row whose `parent` differs"),
        (7, "Cannot read `hierarchy`"),
    ],
)
def test_an_invalid_hierarchy_is_an_error(edges, message):
    with pytest.raises(forecomb.InputError, match=message):
        forecomb.combine(*split_table(make_table()), "mean", hierarchy=edges)


def test_pinball_loss_is_an_error():
    with pytest.raises(forecomb.InputError, match="do not add up"):
        forecomb.combine(*split_table(make_table()), "inverse_loss", loss=Pinball(0.9), hierarchy=EDGES)


def test_compare_scores_the_reconciled_forecasts():
    table = make_table()
    rows = table.query("cutoff >= 10")
    result = forecomb.combine(table, rows.drop(columns="y"), "mean", hierarchy=EDGES)
    scores = forecomb.compare(table, ["mean"], hierarchy=EDGES, warmup=0.5).set_index("method")
    assert scores.loc["mean", "mae"] == pytest.approx(np.abs(result["combined"] - rows["y"].values).mean())


def test_commands_keep_and_replace_the_hierarchy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history, future = split_table(make_table())
    tables = {"old": history.query("ds <= 12"), "new": history.query("ds > 12"), "future": future}
    for name, table in (tables | {"history": history, "edges": EDGES, "north": EDGES[:2]}).items():
        table.to_parquet(f"{name}.parquet", index=False)
    monkeypatch.setattr("forecomb.api.streaming.BUCKET_CELLS", 100)
    for command in (
        "fit old.parquet -o c.zip --method mean --hierarchy north.parquet",
        "update c.zip new.parquet",
        "update c.zip --hierarchy edges.parquet",
        "predict c.zip future.parquet --cumulative -o saved.csv",
        "combine history.parquet future.parquet --method mean --hierarchy edges.parquet "
        "--cumulative -o direct.csv",
    ):
        app(command.split(), standalone_mode=False)
    expected = forecomb.combine(history, future, "mean", hierarchy=EDGES, cumulative=True)
    for name in ("saved", "direct"):
        assert_frame_equal(pd.read_csv(f"{name}.csv"), expected)


def test_forecast_is_coherent():
    sales = make_table()[["unique_id", "ds", "y"]]
    assert_coherent(forecomb.forecast(sales, 3, models=["Naive", "HistoricAverage"], jobs=1, hierarchy=EDGES))
