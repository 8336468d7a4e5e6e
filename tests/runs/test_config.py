"""Every config is either accepted or rejected with an InputError that states the cause."""

import json
import random
from contextlib import suppress

import pytest

from forecomb import InputError
from forecomb.runs.config import (
    ColumnsConfig,
    Config,
    SweepConfig,
    find_config,
    list_builtin_configs,
    load_config,
)
from forecomb.runs.groups import make_group_loaders

BASE_TOML = 'dataset = "m3"\nmodels = ["Naive"]\n'
SCALARS = [
    0,
    1,
    -1,
    3,
    2**63 - 1,
    0.5,
    1e308,
    True,
    False,
    "",
    " ",
    "\0",
    "m3",
    "M4",
    "Yearly",
    "race",
    "mean",
]
SCALARS += [
    "Naive",
    "Naive2",
    "y",
    "a.py:B",
    "a\0.py:B",
    "~none/a.py:B",
    ":",
    "math:pi",
    "m4-fast",
    "é" * 300,
    ".",
]
NESTED_KEYS = [
    "name",
    "method",
    "model",
    "pooling",
    "window",
    "per_step",
    "loss",
    "metric",
    "options",
    "Yearly",
]
NESTED_KEYS += [
    "season_length",
    "transform",
    "max_history",
    "",
    *SweepConfig.model_fields,
    *ColumnsConfig.model_fields,
]


def load_and_validate(path):
    config = load_config(path)
    config.build_methods(tuple(spec.name for spec in config.resolve_models()))
    config.get_featured_method()
    make_group_loaders(config, None, path.parent, validation=False)
    return config


@pytest.mark.parametrize("name", list_builtin_configs())
def test_builtin_configs_are_valid(name):
    assert load_and_validate(find_config(name)).description


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE_TOML + "orgins = 2", "Did you mean 'origins'"),
        (BASE_TOML + "[swep]", "Did you mean 'sweep'"),
        (BASE_TOML + "origins = 0\n[sweep]\ndraw = 2", "Did you mean 'draws'"),
        (BASE_TOML + "[sweep]\nseed = 2", r"`seed` is inside \[sweep\]"),
        (BASE_TOML + "[sweep]", "origins = 0"),
        (BASE_TOML + 'groups = ["Yealy"]', "Did you mean 'Yearly'"),
        (BASE_TOML + "sample = { Montly = 3 }", "Did you mean 'Monthly'"),
        (BASE_TOML + 'methods = ["medain"]', "Did you mean 'median'"),
        (BASE_TOML + 'methods = [{ method = "race", temprature = 1 }]', "Did you mean 'temperature'"),
        (BASE_TOML + 'methods = ["race", "race"]', "'race' is already in use"),
        (BASE_TOML + 'methods = [{ method = "mean", name = "Naive2" }]', "'Naive2' is already in use"),
        (BASE_TOML + 'origins = "4"', "`origins` cannot be '4'"),
        (BASE_TOML + "horizon = 4", "`horizon` cannot be used with `dataset`"),
        ('file = "a.csv"\nmodels = ["Naive"]', "requires `horizon`"),
        ('dataset = "m3"', "`models` is missing"),
        ('extends = "config.toml"', "extends itself"),
        ("dataset = m3", "line 1"),
    ],
)
def test_invalid_config_raises_input_error(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_and_validate(tmp_path / "config.toml")


def test_extends_inherits_settings_but_not_data_source_keys(tmp_path):
    (tmp_path / "base.toml").write_text(BASE_TOML + "sample = 5\nseed = 7")
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested" / "child.toml").write_text('extends = "../base.toml"\nfile = "a.csv"\nhorizon = 2')
    config = load_config(tmp_path / "nested" / "child.toml")
    assert (config.seed, config.sample, config.dataset) == (7, None, None)
    assert config.file == str(tmp_path / "nested" / "a.csv")


def generate_value(rng, depth=0):
    draw = rng.random() * (1 if depth < 2 else 0.5)
    if draw < 0.5:
        return rng.choice([json.dumps(rng.choice(SCALARS))] * 9 + [rng.choice(["nan", "inf", "2024-01-01"])])
    if draw < 0.75:
        return f"[{', '.join(generate_value(rng, depth + 1) for _ in range(rng.randrange(3)))}]"
    return generate_table(rng, depth)


def generate_table(rng, depth, *fixed_pairs):
    pairs = [
        f'"{key}" = {generate_value(rng, depth + 1)}' for key in rng.sample(NESTED_KEYS, rng.randrange(3))
    ]
    return f"{{{', '.join([*fixed_pairs, *pairs])}}}"


def test_fuzzed_configs_raise_only_input_error(tmp_path):
    rng, path, accepted_count = random.Random(0), tmp_path / "config.toml", 0
    for _ in range(3000):
        settings = rng.choice([{"dataset": '"m3"'}, {"file": '"a.csv"', "horizon": "2"}])
        settings["models"] = rng.choice(
            ['["Naive2"]'] * 4 + ["[" + generate_table(rng, 0, 'model = "Naive2"') + "]"]
        )
        if rng.random() < 0.3:
            settings["methods"] = (
                "[" + generate_table(rng, 0, f'method = "{rng.choice(["race", "nnls", "best"])}"') + "]"
            )
        else:
            settings[rng.choice([*Config.model_fields, "extends"])] = generate_value(rng)
        content = bytearray("\n".join(f"{key} = {text}" for key, text in settings.items()).encode())
        if rng.random() < 0.1:
            content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        with suppress(InputError):
            accepted_count += bool(load_and_validate(path))
    assert 200 < accepted_count < 2000
