"""With NUMBA_DISABLE_JIT=1, the kernels run as Python and agree with their compiled form."""

import json
import os
import subprocess
import sys

import numpy as np

from forecomb import race

# Float32 rounding differs without fused multiply-add, which can change the winner of a few draws.
SAMPLING_TOLERANCE = 2e-3


def run_every_kernel():
    weights = [0.5, 0.3, 0.2, 0]
    corr = np.array([[1, 0.8, -0.2, 0], [0.8, 1, 0.3, 0], [-0.2, 0.3, 1, 0], [0, 0, 0, 1]])
    abilities = race.calibrate(weights)
    draws = race.Draws(np.random.default_rng(0).normal(size=(200, 4)))
    factor = race.Factor(np.linspace(-0.1, 0.1, 65)[:, None])
    results = {
        "calibrate": abilities[:3],
        "independent": race.win_probabilities(abilities),
        "correlated": race.tilt(weights, corr),
        "single_contributor": race.tilt([1], [[1]]),
        "precise": race.tilt(weights, corr, law=race.Gaussian(precise=True), draws=512),
        "jacobian": race.jacobian(abilities, corr, draws=512),
        "factor": race.win_probabilities(np.zeros(65), law=factor),
        "draws": race.tilt(weights, law=draws, reference_law=draws),
        "aumann_shapley": race.aumann_shapley(abilities, law=draws),
    }
    return {name: values.tolist() for name, values in results.items()}


def test_python_kernels_match_compiled_kernels():
    script = f"import json, {__name__} as module; print(json.dumps(module.run_every_kernel()))"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    actual = json.loads(process.stdout)
    for name, expected in run_every_kernel().items():
        np.testing.assert_allclose(actual[name], expected, atol=SAMPLING_TOLERANCE, err_msg=name)
