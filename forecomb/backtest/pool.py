"""Resolves the entries of a pool, as users write them, to validated `ModelSpec` objects."""

import importlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import cloudpickle

from forecomb.backtest.adapters.dispatch import expand_entry
from forecomb.backtest.catalog import BUILT_IN_MODELS, OPTIONAL_MODELS, STATSFORECAST_MODULE
from forecomb.backtest.forecaster import Forecaster, GlobalModel
from forecomb.backtest.learners import LEARNERS
from forecomb.backtest.loading import format_exception, read_source
from forecomb.backtest.spec import ModelSpec, Preprocessing
from forecomb.backtest.versions import compute_model_version, compute_spec_version
from forecomb.checks import check_count
from forecomb.errors import InputError, make_unknown_name_error

_RESERVED_NAMES = ("unique_id", "ds", "cutoff", "y")
_MULTISEASONAL_SUFFIXES = ("MSTL", "TBATS", "MFLES")
_MODEL_KIND_BY_OPTION = {
    **dict.fromkeys(["cycles", "transform", "deseasonalize", "max_history", "refit"], "local"),
    "retrain_every": "global",
}


def model_names() -> tuple[str, ...]:
    """List the built-in forecasters. Pools also accept `Chronos` and any class in `statsforecast.models`."""
    return (*BUILT_IN_MODELS, *LEARNERS)


def resolve_pool(entries: Iterable[Any], *, base_dir: Path = Path()) -> tuple[ModelSpec, ...]:
    """Validate a pool. An entry is a name, a dict `{name, model, **options}`, an instance or a `ModelSpec`.

    The path in "file.py:Class" is relative to `base_dir`.
    """
    if isinstance(entries, str | Mapping) or not isinstance(entries, Iterable):
        raise InputError(f"A pool must be a list of models, not {entries!r}.")
    entries = [expanded for entry in entries for expanded in expand_entry(entry)]
    pool = tuple(
        entry if isinstance(entry, ModelSpec) else _resolve_entry(entry, base_dir) for entry in entries
    )
    if not pool:
        raise InputError("The pool has no models.")
    for name, count in Counter(spec.name for spec in pool).items():
        if count > 1:
            raise InputError(f"{count} models in the pool are named {name!r}. Set a unique `name` for each.")
    return pool


def _resolve_entry(entry: Any, base_dir: Path) -> ModelSpec:
    options = dict(entry) if isinstance(entry, Mapping) else {"model": entry}
    name = options.pop("name", None)
    model = options.pop("model", name)
    if model is None:
        raise InputError(f"The pool entry {entry!r} needs a `model`.")
    if isinstance(model, type):
        raise InputError(
            f"The pool contains the class {model.__name__}. Pass an instance: {model.__name__}()."
        )
    spec = _resolve_name(model, base_dir) if isinstance(model, str) else _resolve_instance(model)
    name = spec.name if name is None else name
    if not isinstance(name, str) or not name.strip() or name in _RESERVED_NAMES:
        raise InputError(f"{name!r} cannot be the name of a model.")
    spec = _apply_options(replace(spec, name=name), options)
    spec.preprocessing.validate(name)
    # Building a model imports statsforecast, which takes seconds that a fully stored backtest can skip.
    is_built_in = isinstance(model, str) and model in model_names()
    has_constructor_options = bool(options.keys() - vars(spec.preprocessing).keys())
    if not is_built_in or has_constructor_options:
        spec = _inspect_model(spec)
    _validate_option_compatibility(spec)
    return spec


def _validate_option_compatibility(spec: ModelSpec) -> None:
    """Raise if `spec.preprocessing` has an option that the model cannot use."""
    preprocessing = spec.preprocessing
    is_single_season = spec.target == BUILT_IN_MODELS["Naive2"][0] or (
        spec.target.startswith(STATSFORECAST_MODULE) and not spec.target.endswith(_MULTISEASONAL_SUFFIXES)
    )
    if is_single_season and preprocessing.cycles == "all" and not preprocessing.deseasonalize:
        raise InputError(
            f'{spec.name} supports one season length, but cycles="all". '
            'Use cycles="longest", or add `deseasonalize`.'
        )
    for option, kind in _MODEL_KIND_BY_OPTION.items():
        if kind != spec.kind and getattr(preprocessing, option) != getattr(Preprocessing(), option):
            raise InputError(f"`{option}` does not apply to {spec.name}, which is a {spec.kind} model.")


def _resolve_name(model: str, base_dir: Path) -> ModelSpec:
    target, options = BUILT_IN_MODELS.get(model) or ((LEARNERS | OPTIONAL_MODELS).get(model, model), {})
    if ":" not in target:
        attributes = vars(importlib.import_module(STATSFORECAST_MODULE))
        class_names = [
            name
            for name, value in attributes.items()
            if isinstance(value, type) and hasattr(value, "forecast")
        ]
        if model not in class_names:
            raise make_unknown_name_error("model", model, [*model_names(), *OPTIONAL_MODELS, *class_names])
        target = f"{STATSFORECAST_MODULE}:{model}"
    if (source := read_source(target, base_dir)) is not None:
        # The code in the file may locate other files through `__file__`.
        target = str((base_dir / Path(target).expanduser()).absolute())
    name = model.rpartition(":")[2]
    spec = ModelSpec(name, target, kind="global" if model in LEARNERS else "local", source=source)
    return _apply_options(_apply_defaults(spec), options)


def _resolve_instance(model: Any) -> ModelSpec:
    model_class = type(model)
    try:
        pickled_model = cloudpickle.dumps(model)
    except Exception as error:
        raise InputError(
            f"{model_class.__name__} cannot be pickled for a worker: {format_exception(error)}"
        ) from error
    name = getattr(model, "alias", None) or model_class.__name__
    target = f"{model_class.__module__}:{model_class.__name__}"
    return _apply_defaults(ModelSpec(name, target, pickled_model=pickled_model))


def _apply_defaults(spec: ModelSpec) -> ModelSpec:
    # Only statsforecast's `forward` is known to be a valid substitute for a fit.
    refit = not spec.target.startswith(f"{STATSFORECAST_MODULE}:")
    return replace(spec, preprocessing=Preprocessing(refit=refit), version=compute_spec_version(spec))


def _apply_options(spec: ModelSpec, entry_options: Mapping[str, Any]) -> ModelSpec:
    """Split `entry_options` into fields of `Preprocessing` and constructor arguments."""
    options = dict(entry_options)
    preprocessing = {key: options.pop(key) for key in vars(spec.preprocessing) if key in options}
    # The nested table holds constructor arguments that collide with entry keys, such as `model` of AutoETS.
    nested_options = options.pop("options", {})
    try:
        options = json.loads(json.dumps({**spec.options, **options, **nested_options}))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The options of {spec.name} must be numbers, strings, lists or tables ({error}). "
            "For other values, put a model instance in the pool."
        ) from error
    if options and spec.pickled_model is not None:
        raise InputError(f"{spec.name} is an instance, so it cannot take the options {', '.join(options)}.")
    return replace(spec, options=options, preprocessing=replace(spec.preprocessing, **preprocessing))


def _inspect_model(spec: ModelSpec) -> ModelSpec:
    """Build the model once, to report errors before any work starts and to complete `spec`."""
    season_length = spec.options.get("season_length", 1)
    for length in season_length if isinstance(season_length, list) and season_length else [season_length]:
        check_count(f"`season_length` of {spec.name}", length or 0)
    model = spec.build((1,))
    spec = replace(spec, kind=_infer_model_kind(model, spec.name))
    if isinstance(model, Forecaster):
        pinned_options = model.get_pinned_options() if spec.pickled_model is None else {}
        spec = replace(spec, options=spec.options | pinned_options, aggregates_series=model.aggregates_series)
    return replace(spec, version=spec.version + compute_model_version(spec, model))


def _infer_model_kind(model: Any, name: str) -> Literal["local", "global", "batch"]:
    if isinstance(model, Forecaster):
        return "batch" if type(model).fit is Forecaster.fit else "global"
    if isinstance(model, GlobalModel):
        return "global"
    if hasattr(model, "forecast"):
        return "local"
    raise InputError(f"{name} is not a forecaster: it needs forecast(y, h) or train(series, horizon, seed).")
