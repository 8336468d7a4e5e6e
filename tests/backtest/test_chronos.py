"""Tests of a pretrained checkpoint. They need the extra `chronos` and the weights from Hugging Face."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from forecomb import InputError
from forecomb.backtest.pool import resolve_pool
from tests.backtest.fake_models import make_random_walks, run_backtest

CHECKPOINT = "amazon/chronos-bolt-tiny"
SERIES = make_random_walks([40, 25, 6])


@pytest.fixture(scope="module")
def checkpoint_directory():
    if find_spec("chronos") is None:
        pytest.skip("the extra `chronos` is not installed")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(CHECKPOINT, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"{CHECKPOINT} cannot be downloaded: {error}")


def test_missing_extra_is_named_in_the_error(monkeypatch):
    monkeypatch.setattr("forecomb.backtest.adapters.chronos.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"forecomb\[chronos\]"):
        resolve_pool(["Chronos"])


def test_forecasts_and_quantiles_match_the_pipeline(checkpoint_directory):
    import torch
    from chronos import BaseChronosPipeline

    result = run_backtest(SERIES, [{"model": "Chronos", "checkpoint": CHECKPOINT}], levels=[0.025, 0.1, 0.75])
    panel, model = result.panel, BaseChronosPipeline.from_pretrained(checkpoint_directory)
    assert not result.failures
    for index, cutoff in [(0, 40), (0, 37), (1, 22), (2, 6)]:
        context = torch.tensor(SERIES.values(index)[:cutoff], dtype=torch.float32)
        expected = model.predict_quantiles([context], 2, quantile_levels=[0.5, 0.1, 0.75])[0][0].numpy().T
        rows = (panel.owner == index) & (panel.cutoff == cutoff)
        np.testing.assert_allclose(
            [panel.forecasts[0, rows], *panel.quantiles[1:, 0, rows]], expected, rtol=1e-4
        )
    # The checkpoint was trained on the levels from 0.1 to 0.9.
    assert np.isnan(panel.quantiles[0]).all()


def test_store_key_covers_the_weights(checkpoint_directory, tmp_path):
    from safetensors.numpy import load_file, save_file

    (hub_spec,) = resolve_pool([{"model": "Chronos", "checkpoint": CHECKPOINT}])
    assert checkpoint_directory.endswith(hub_spec.options["revision"])
    copied_directory = shutil.copytree(checkpoint_directory, tmp_path / "model")
    pool = [{"model": "Chronos", "checkpoint": str(copied_directory)}]
    first, second = (run_backtest(SERIES, pool, store=tmp_path / "store") for _ in range(2))
    np.testing.assert_array_equal(first.panel.forecasts, run_backtest(SERIES, [hub_spec]).panel.forecasts)
    weights = load_file(copied_directory / "model.safetensors")
    (copied_directory / "model.safetensors").unlink()
    save_file(
        {name: 0.9 * values for name, values in weights.items()}, copied_directory / "model.safetensors"
    )
    third = run_backtest(SERIES, pool, store=tmp_path / "store")
    assert (second.reused, third.reused) == (1, 0)
    assert (third.panel.forecasts != first.panel.forecasts).all()


def test_pickled_checkpoint_is_rejected(checkpoint_directory, tmp_path):
    shutil.copy(f"{checkpoint_directory}/config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="is not a Chronos checkpoint"):
        resolve_pool([{"model": "Chronos", "checkpoint": str(tmp_path)}])


SCRIPT = """
import sys, numpy as np, pandas as pd, forecomb
sales = pd.DataFrame({"ds": range(96), "y": 50 + 10 * np.sin(np.arange(96) * np.pi / 6)})
pool = ["Naive2", {"model": "Chronos", "checkpoint": sys.argv[1], "threads": 2}]
_, weights = forecomb.forecast(sales, h=6, level=80, models=pool, return_weights=True)
print(weights.set_index("model").weight.idxmax(), "torch" in sys.modules)
"""


def test_only_the_worker_imports_torch(checkpoint_directory):
    process = subprocess.run([sys.executable, "-c", SCRIPT, CHECKPOINT], capture_output=True, text=True)
    assert process.stdout.split() == ["Chronos", "False"], process.stderr
