"""Fingerprints of the code behind a model. They are part of its key in the loss store."""

import hashlib
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from forecomb.backtest.adapters.local import has_undeclared_regressors
from forecomb.backtest.catalog import OPTIONAL_MODELS
from forecomb.backtest.forecaster import Forecaster
from forecomb.backtest.loading import load_class
from forecomb.backtest.spec import ModelSpec

_LEARNERS_PREFIX = "forecomb.backtest.learners."


@cache
def format_library_versions(*names: str) -> str:
    """Return " name version" for numpy and for each distribution in `names`."""
    return "".join(f" {name} {version(name)}" for name in ("numpy", *names))


def compute_spec_version(spec: ModelSpec) -> str:
    """Compute the part of `ModelSpec.version` that does not require building the model."""
    if spec.target == OPTIONAL_MODELS["Chronos"] and find_spec("chronos"):
        return _hash_bytes(spec.pickled_model or b"") + format_library_versions(
            "chronos-forecasting", "torch"
        )
    if content := spec.pickled_model or (spec.source or "").encode():
        return _hash_bytes(content) + format_library_versions("statsforecast")
    if spec.target.startswith(_LEARNERS_PREFIX):
        return _compute_learners_version()
    return format_library_versions("statsforecast")


def compute_model_version(spec: ModelSpec, model: Any) -> str:
    """Compute the rest of `ModelSpec.version` from the class hierarchy and the adapter of `model`."""
    module_names = {spec.target.rpartition(":")[0], *(base.__module__ for base in type(model).__mro__)}
    model_version = ""
    extends_learner = any(name.startswith(_LEARNERS_PREFIX) for name in module_names)
    if extends_learner and not spec.target.startswith(_LEARNERS_PREFIX):
        model_version += _compute_learners_version() + format_library_versions("scikit-learn")
    if spec.source is not None:
        # `compute_spec_version` already covers the source file.
        module_names.discard(load_class(spec.target, spec.source).__module__)
    model_version += _hash_user_modules(module_names)
    if isinstance(model, Forecaster) and model.adapter_revision is not None:
        model_version += f" adapter {model.adapter_revision}"
    if has_undeclared_regressors(model):
        # Excludes stored forecasts that were made without the regressors.
        model_version += " with regressors"
    return model_version


def _compute_learners_version() -> str:
    paths = sorted(Path(__file__).with_name("learners").glob("*.py"))
    return _hash_bytes(b"".join(path.read_bytes() for path in paths)) + format_library_versions("lightgbm")


def _hash_user_modules(module_names: set[str]) -> str:
    """Hash the source files of the modules outside forecomb, statsforecast and the standard library."""
    versioned_packages = {"forecomb", "statsforecast", *sys.stdlib_module_names}
    user_modules = sorted(name for name in module_names if name.partition(".")[0] not in versioned_packages)
    paths = [Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in user_modules]
    return "".join(_hash_bytes(path.read_bytes()) for path in paths if path.is_file())


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
