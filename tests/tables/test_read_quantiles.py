"""Reading quantiles, one table per model and separate actuals, in the formats of libraries and hubs."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from prophet import Prophet

import forecomb
from forecomb import InputError
from forecomb.data.merging import align_panel
from forecomb.tables.forecasts import read_forecasts
from forecomb.tables.options import TableOptions
from tests.synthetic_panels import get_shared_path
from tests.tables.samples import assert_same_panel, assert_well_formed, make_history

KEY_COLUMNS = ["unique_id", "ds", "cutoff"]
WEEKS = pd.date_range("2024-01-06", periods=8, freq="7D")
QUANTILE_OFFSETS = {0.1: -20.0, 0.5: 0.0, 0.9: 30.0}


def make_point_table():
    return make_history(ids=("06", "25"), periods=WEEKS, h=2)


def make_long_table():
    """Return a long table whose quantiles are at fixed offsets from each point forecast."""
    melted = make_point_table().melt([*KEY_COLUMNS, "y"], var_name="model")
    frames = [
        melted.assign(quantile=level, value=melted.value + offset)
        for level, offset in QUANTILE_OFFSETS.items()
    ]
    return pd.concat(frames, ignore_index=True)


def assert_expected_quantiles(panel, levels=(0.1, 0.5, 0.9)):
    expected = read_forecasts(make_point_table()).panel
    assert_well_formed(panel)
    assert_same_panel(panel, expected)
    assert panel.levels == levels
    np.testing.assert_allclose(
        panel.quantiles, [expected.forecasts + QUANTILE_OFFSETS[level] for level in levels]
    )


@pytest.mark.parametrize(
    ("name", "format_level"),
    [
        ("quantile", float),
        ("quantile", np.float32),
        ("Level", str),
        ("percentile", lambda level: round(100 * level)),
        ("q", lambda level: f"p{100 * level:g}"),
        ("probability", "{:.0%}".format),
    ],
)
def test_long_format_with_row_per_model_and_level(name, format_level):
    table = make_long_table().sample(frac=1, random_state=0)
    table = table.assign(**{name: [format_level(level) for level in table.pop("quantile")]})
    assert_expected_quantiles(read_forecasts(table).panel)


def test_row_per_level_and_column_per_model():
    table = make_long_table().pivot(index=[*KEY_COLUMNS, "y", "quantile"], columns="model", values="value")
    assert_expected_quantiles(read_forecasts(table).panel)


@pytest.mark.parametrize(
    "name_template", ["{m}-q-{p}", "{m}_q{p}", "{m}_p{p}", "{m}_q{q}", "{m}_ql{q}", "{m} Q{p}"]
)
@pytest.mark.parametrize("with_points", [True, False])
def test_quantile_column_naming_conventions(name_template, with_points):
    table = make_point_table()
    for model in ("ETS", "Naive"):
        point = table[model] if with_points else table.pop(model)
        for level, offset in QUANTILE_OFFSETS.items():
            table[name_template.format(m=model, p=round(100 * level), q=level)] = point + offset
    assert_expected_quantiles(read_forecasts(table).panel)


@pytest.mark.parametrize(
    ("low", "high"),
    [("-lo-80", "-hi-80"), ("_lower", "_upper"), (" Lo 80", " Hi 80"), ("_lower_80", "_upper_80")],
)
def test_interval_bound_naming_conventions(low, high):
    table = make_point_table()
    for model in ("ETS", "Naive"):
        table[model + low], table[model + high] = table[model] - 20, table[model] + 30
    assert_expected_quantiles(read_forecasts(table).panel, (0.1, 0.9))
    if low == "_lower":
        assert read_forecasts(table, TableOptions(interval_width=95)).panel.levels == (0.025, 0.975)


def test_numbered_forecasters_are_not_quantiles():
    models = ("ARIMA_p1", "ARIMA_p2", "High", "Low", "P10", "P50", "P90", "Q1", "Q2", "ses_0.1", "ses_0.9")
    panel = read_forecasts(make_history(models=models, h=3)).panel
    assert panel.models == models and panel.levels == ()


def test_models_with_different_levels_or_only_point_forecasts():
    row = {"ds": 1, "y": 10.0}
    cells = [("a", 0.25, 8), ("a", 0.5, 9), ("b", 0.1, 6), ("b", 0.7, 12), ("c", None, 11), ("d", 0.5, 7)]
    table = pd.DataFrame([*cells, ("d", None, 13)], columns=["model", "quantile", "value"]).assign(**row)
    panel = read_forecasts(table, TableOptions(quantile_col="quantile")).panel
    assert panel.levels == (0.1, 0.25, 0.5, 0.7)
    np.testing.assert_allclose(panel.forecasts[:, 0], [9, 10, 11, 13])
    np.testing.assert_array_equal(np.isnan(panel.quantiles[:, :, 0]).sum(axis=0), [2, 2, 4, 3])


def test_single_quantile_is_used_as_point_forecast():
    long = make_long_table().query("quantile == 0.9")
    wide = long.pivot(index=[*KEY_COLUMNS, "y"], columns="model", values="value").add_suffix("-q-90")
    for panel in (read_forecasts(long).panel, read_forecasts(wide).panel):
        assert panel.levels == (0.9,) and panel.models == ("ETS", "Naive")
        np.testing.assert_allclose(panel.forecasts, read_forecasts(make_point_table()).panel.forecasts + 30)


def test_long_input_gives_long_output():
    table = read_forecasts(make_long_table()[::-1])
    rows = np.arange(table.panel.n_rows)
    result = table.build_quantile_frame(rows, table.panel.levels, table.panel.quantiles[:, 0])
    expected = make_long_table().query("model == 'ETS'")
    merged = result.merge(expected, on=[*KEY_COLUMNS, "quantile"], validate="1:1")
    assert list(result) == [*KEY_COLUMNS, "quantile", "combined"] and len(merged) == len(expected)
    np.testing.assert_array_equal(merged.combined, merged.value)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: pd.concat([frame, frame[:1]]), "duplicate rows of model 'Naive'"),
        (
            lambda frame: frame.assign(quantile=frame["quantile"].where(frame.index > 0, -1)),
            "no probability in data row 1",
        ),
        (lambda frame: frame.assign(y=frame.y.where(frame.index > 0, 5)), "conflicting actuals"),
    ],
)
def test_invalid_long_table_raises(corrupt, message):
    with pytest.raises(InputError, match=message):
        read_forecasts(corrupt(make_long_table()), TableOptions(quantile_col="quantile"))


def make_actuals():
    return make_point_table()[["unique_id", "ds", "y"]].drop_duplicates()


def make_per_model_tables():
    """Return one table in AutoGluon's format and one in Nixtla's."""
    table = make_point_table()
    autogluon_frame = table[KEY_COLUMNS].assign(
        mean=table.ETS, **{str(q): table.ETS + offset for q, offset in QUANTILE_OFFSETS.items()}
    )
    autogluon_frame = autogluon_frame.rename(columns={"unique_id": "item_id", "ds": "timestamp"})
    quantile_columns = {
        f"Other-q-{100 * q:g}": table.Naive + offset for q, offset in QUANTILE_OFFSETS.items()
    }
    return {
        "Naive": table[KEY_COLUMNS].assign(Other=table.Naive, **quantile_columns),
        "ETS": autogluon_frame.set_index(["item_id", "timestamp"]),
    }


def test_dict_of_tables_with_separate_actuals():
    table = read_forecasts(make_per_model_tables(), actuals=make_actuals())
    assert_expected_quantiles(table.panel)
    assert_expected_quantiles(
        read_forecasts(make_per_model_tables(), table.plan, actuals=make_actuals()).panel
    )
    assert read_forecasts(make_point_table(), table.plan, future=True).panel.models == ("ETS", "Naive")
    as_polars = {name: pl.from_pandas(frame.reset_index()) for name, frame in make_per_model_tables().items()}
    assert read_forecasts(as_polars, actuals=pl.from_pandas(make_actuals())).is_polars


def test_all_rows_are_combined_when_separate_actuals_cover_them():
    table = make_history().drop(columns="cutoff")
    tables = {name: table[["unique_id", "ds", name]] for name in ("ETS", "Naive")}
    combined = forecomb.combine(tables, actuals=table[["unique_id", "ds", "y"]], method="mean")
    np.testing.assert_allclose(combined.combined, (table.ETS + table.Naive) / 2)


def test_table_in_dict_may_hold_several_models():
    table = make_point_table()
    panel = read_forecasts(
        {"local": table, "mine": table[KEY_COLUMNS].assign(forecast=table.ETS + 1, heat=9.5)}
    ).panel
    assert panel.models == ("ETS", "Naive", "mine")
    np.testing.assert_allclose(panel.forecasts[2], panel.forecasts[0] + 1)


@pytest.mark.parametrize("suffixes", [(".csv", ".csv"), (".parquet", ".parquet"), (".csv", ".parquet")])
def test_directory_with_file_or_subdirectory_per_model(tmp_path, suffixes):
    naive, ets = (frame.reset_index(drop=name == "Naive") for name, frame in make_per_model_tables().items())
    (tmp_path / "Naive").mkdir()
    (tmp_path / "README.md").write_text("Our forecasts")
    files = {f"ETS{suffixes[0]}": ets, f"Naive/a{suffixes[1]}": naive[:5], f"Naive/b{suffixes[1]}": naive[5:]}
    for name, frame in files.items():
        (frame.to_csv if name.endswith("csv") else frame.to_parquet)(tmp_path / name, index=False)
    assert_expected_quantiles(read_forecasts(tmp_path, actuals=make_actuals()).panel)


@pytest.mark.parametrize("column", ["ETS", "forecast"])
def test_parquet_files_with_one_column_of_forecasts(tmp_path, column):
    table = make_point_table()[[*KEY_COLUMNS, "y"]].assign(**{column: make_point_table().ETS})
    for name, partition in {"a": table[:0], "b": table[:9], "c": table[9:]}.items():
        if len(partition) or column == "ETS":
            partition.to_parquet(tmp_path / f"{name}.parquet", index=False)
    assert read_forecasts(tmp_path).panel.models == (("ETS",) if column == "ETS" else ("b", "c"))


def test_error_in_per_model_table_names_the_model():
    tables = {**make_per_model_tables(), "Ann": make_point_table()[KEY_COLUMNS].assign(note="none")}
    with pytest.raises(InputError, match="In the table of 'Ann': Found no column of forecasts"):
        read_forecasts(tables, actuals=make_actuals())
    tables_with_mixed_ids = {
        "a": make_point_table()[[*KEY_COLUMNS, "y", "ETS"]],
        "b": make_point_table()[[*KEY_COLUMNS, "Naive"]].astype({"unique_id": int}),
    }
    with pytest.raises(InputError, match="Leading zeros"):
        read_forecasts(tables_with_mixed_ids)


def test_actuals_may_have_gaps_other_names_or_a_column_per_series():
    table, expected = make_point_table().drop(columns="y"), read_forecasts(make_point_table()).panel
    wide = make_actuals().pivot(index="ds", columns="unique_id", values="y")
    assert_same_panel(read_forecasts(table, actuals=wide).panel, expected)
    renamed = make_actuals().set_axis(["unique_id", "date", "sales"], axis=1).assign(price=2.5)
    assert_same_panel(
        read_forecasts(table, TableOptions(target_col="sales"), actuals=renamed).panel, expected
    )
    y = read_forecasts(table, actuals=make_actuals()[make_actuals().ds != WEEKS[3]]).panel.y
    np.testing.assert_array_equal(y, np.where(expected.ds == WEEKS[3].value, np.nan, expected.y))
    with pytest.raises(InputError, match="Leading zeros"):
        read_forecasts(table, actuals=make_actuals().astype({"unique_id": int}))


def make_hub_table():
    """Return a hubverse table. The reference date is the first week whose actual was unavailable."""
    table = make_long_table().rename(
        columns={"unique_id": "location", "ds": "target_end_date", "model": "model_id"}
    )
    reference = table.pop("cutoff") + pd.Timedelta(7, "D")
    table = table.drop(columns="y").assign(reference_date=reference, target="cases", output_type="quantile")
    table["horizon"] = (table.target_end_date - reference).dt.days // 7
    table["output_type_id"] = table.pop("quantile").astype(str)
    median_rows = table[table.output_type_id == "0.5"]
    other_rows = [
        median_rows.assign(output_type="pmf", output_type_id="stable", value=0.3),
        median_rows.assign(output_type="mean", output_type_id=None),
        median_rows.assign(output_type="median", output_type_id=None, value=-1.0),
        median_rows.assign(target="peak", target_end_date=pd.NaT),
    ]
    return pd.concat([table, *other_rows], ignore_index=True)


def test_hubverse_table():
    target_data = make_actuals().set_axis(["location", "date", "observation"], axis=1).assign(target="cases")
    first_vintage = target_data.assign(as_of="2024-03-02", observation=1.0)[:5]
    target_data = target_data.assign(as_of="2024-03-09")
    target_data = pd.concat(
        [target_data, first_vintage, target_data.assign(target="deaths", observation=0.0)]
    )
    with pytest.raises(InputError, match=r"'cases', 'peak'. Choose target="):
        read_forecasts(make_hub_table(), actuals=target_data)
    table = read_forecasts(make_hub_table(), TableOptions(target="cases"), actuals=target_data)
    assert_expected_quantiles(table.panel)
    assert "'pmf'" in table.describe() and "'peak'" in table.describe()


def test_real_hub_excerpt():
    hub = get_shared_path("pools/hub-excerpt")
    options = TableOptions(target="wk inc flu hosp", delay=1)
    table = read_forecasts(hub, options)
    panel = table.panel
    assert_same_panel(read_forecasts(hub, TableOptions(target="wk inc flu hosp")).panel, panel)
    assert_same_panel(read_forecasts(hub / "model-output", options, actuals=hub / "target-data").panel, panel)
    assert panel.quantiles.shape == (23, 3, 24) and list(table.id_values) == ["06", "25"]
    assert set(panel.step) == {1, 2, 3, 4} and not np.isnan(panel.y).any()
    result = table.build_row_frame(np.arange(24), {"low": panel.quantiles[0, panel.models.index("PSI-PROF")]})
    row = result[(result.location == "06") & (result.reference_date == "2024-12-14")].sort_values(
        "target_end_date"
    )
    assert row.low.iloc[0] == 631.96


def test_prophet_output_frames():
    days = pd.date_range("2024-01-01", periods=40)
    series = pd.DataFrame({"ds": days, "y": 50 + np.random.default_rng(0).normal(size=40)})
    frame = Prophet(uncertainty_samples=50).fit(series).predict(series)
    other = series[["ds"]].assign(forecast=50.0)
    for table in (frame.assign(mine=50.0), {"yhat": frame, "mine": other}):
        panel = read_forecasts(table, actuals=series).panel
        assert panel.models == ("mine", "yhat") and panel.levels == (0.1, 0.9)
        np.testing.assert_array_equal(panel.quantiles[:, 1], frame[["yhat_lower", "yhat_upper"]].T)


@pytest.mark.parametrize("uncertainty_samples", [0, 20])
def test_prophet_components_with_custom_names_are_not_models(uncertainty_samples):
    rng = np.random.default_rng(0)
    series = pd.DataFrame({"ds": pd.date_range("2024-01-01", periods=40), "y": 50 + rng.normal(size=40)})
    inputs = series.assign(cap=80.0, floor=30.0, heat=rng.normal(size=40))
    model = Prophet(growth="logistic", uncertainty_samples=uncertainty_samples).add_regressor("heat")
    table = read_forecasts(model.fit(inputs).predict(inputs).assign(mine=50.0), actuals=series)
    assert table.panel.models == ("mine", "yhat")
    assert len({table.ignored[name] for name in ("trend", "cap", "floor", "heat", "weekly")}) == 1


@pytest.mark.parametrize(
    ("suffixes", "expected_levels"),
    [
        (["-q-0.5", "-q-1"], (0.005, 0.01)),
        (["-q-0.5"], (0.005,)),
        (["-lo-0.5", "-hi-0.5"], (0.4975, 0.5025)),
        (["_lower_0.5", "_upper_0.5"], (0.25, 0.75)),
    ],
)
def test_nixtla_suffix_is_always_a_percentage(suffixes, expected_levels):
    table = make_point_table()
    table = table.assign(**{f"ETS{suffix}": table.ETS + index for index, suffix in enumerate(suffixes)})
    assert read_forecasts(table).panel.levels == expected_levels
    assert read_forecasts({"ETS": table.drop(columns="Naive")}).panel.levels == expected_levels


@pytest.mark.parametrize("make_table", [make_point_table, make_long_table])
@pytest.mark.parametrize("models", [None, ("ETS", "Naive")])
def test_partial_table_needs_neither_actuals_nor_forecasts(make_table, models):
    expected = read_forecasts(make_table())
    plan = expected.plan.with_options(models=models)
    panel = read_forecasts(make_table().drop(columns="y"), plan, partial=True).panel
    np.testing.assert_array_equal(panel.forecasts, expected.panel.forecasts)
    assert np.isnan(panel.y).all()
    actuals_only = make_actuals().rename(columns={"y": plan.options.value_col or "y"})
    panel = read_forecasts(actuals_only, plan, partial=True).panel
    assert list(panel.y) == list(make_actuals().y) and np.isnan(panel.forecasts).all()
    assert align_panel(panel, expected.panel)[0].forecasts.shape == (2, len(actuals_only))
