"""Build a method from its spec, in the same way for Python, TOML, the command line and saved files.

A spec is a name, "file.py:Class", "module:Class", an object, or a mapping `{"method": spec, **options}`. An
option may hold further specs. A method's module is imported on first use.
"""

from collections.abc import Mapping
from importlib import import_module
from itertools import product
from math import prod
from typing import Any

from forecomb.backtest.loading import format_exception, load_class, read_source
from forecomb.checks import check_count, check_flag
from forecomb.engine.method import Method, UserMethod
from forecomb.engine.per_step import PerStep
from forecomb.engine.wrapper import MethodWrapper
from forecomb.errors import InputError, make_unknown_name_error
from forecomb.methods.probability_pool import ProbabilityPool
from forecomb.methods.weight_bounds import BoundedWeights, parse_weight_bounds

type Spec = str | Mapping[str, Any] | object

METHODS = {
    "auto": "auto.combiner.Auto",
    "race": "race.combiner.Race",
    "mean": "rowwise.Mean",
    "median": "rowwise.Median",
    "trimmed": "rowwise.TrimmedMean",
    "winsorized": "rowwise.WinsorizedMean",
    "weighted_median": "quantiles.pools.WeightedMedian",
    "best": "past_loss.Best",
    "inverse_loss": "past_loss.InverseLoss",
    "inverse_mse": "past_loss.InverseMse",
    "inverse_rank": "past_loss.InverseRank",
    "min_variance": "solvers.quadratic.MinVariance",
    "eigenvector": "solvers.quadratic.Eigenvector",
    "ols": "solvers.regression.OrdinaryLeastSquares",
    "lad": "solvers.lad.LeastAbsoluteDeviations",
    "csr": "solvers.regression.CompleteSubsets",
    "ridge": "solvers.penalized.Ridge",
    "pelasso": "solvers.penalized.EgalitarianLasso",
    "nnls": "solvers.quadratic.NonNegativeLeastSquares",
    "cls": "solvers.quadratic.SimplexLeastSquares",
    "greedy": "solvers.greedy.GreedySelection",
    "ewa": "solvers.online.ExponentiallyWeightedAverage",
    "fixed_share": "solvers.online.FixedShare",
    "mlpol": "solvers.online.MlPol",
    "boa": "solvers.online.BernsteinOnlineAggregation",
    "learned": "learned.Learned",
    "quantile_mean": "quantiles.pools.QuantileMean",
    "quantile_median": "quantiles.pools.QuantileMedian",
    "linear_pool": "quantiles.pools.LinearPool",
    "crps_learning": "quantiles.crps.CrpsLearning",
    "stack": "stack.Stack",
}
_WRAPPER_OPTIONS = ("per_step", "tune", "weight_bounds", "pool", "recalibrate")
_MAX_CANDIDATE_COUNT = 100


def make_method(spec: Spec, options: Mapping[str, Any] | None = None) -> Method:
    """Build the method of `spec` with further `options`. Every method accepts `_WRAPPER_OPTIONS`."""
    target, method_options = split_spec(spec, options)
    per_step, grid = method_options.pop("per_step", False), method_options.pop("tune", None)
    check_flag("per_step", per_step)
    bounds = parse_weight_bounds(method_options.pop("weight_bounds", {}))
    pool, recalibrate = method_options.pop("pool", None), method_options.pop("recalibrate", None)
    if grid is None:
        method = _wrap_if_learned(_construct_method(target, method_options))
    else:
        from forecomb.engine.tuning import GridSearch

        method = GridSearch(
            tuple(
                _wrap_if_learned(_construct_method(target, method_options | values))
                for values in _expand_grid(grid)
            )
        )
    if pool is not None or recalibrate is not None:
        method = ProbabilityPool(method, pool, recalibrate, bounds or None)
    elif bounds:
        method = BoundedWeights(method, bounds)
    return PerStep(method) if per_step else method


def get_spec(method: Method) -> dict[str, Any]:
    """Return the spec that builds `method` again. A user's method is its own spec."""
    if isinstance(method, PerStep):
        return {**get_spec(method.method), "per_step": True}
    if isinstance(method, BoundedWeights):
        return {**get_spec(method.method), "weight_bounds": dict(method.bounds)}
    if isinstance(method, ProbabilityPool):
        return get_spec(method.method) | method.options()
    if isinstance(method, MethodWrapper) and _has_learned_benchmark(method.inner):
        return get_spec(method.inner)
    path = f"{type(method).__module__}.{type(method).__name__}".removeprefix("forecomb.methods.")
    name = next((name for name in METHODS if METHODS[name] == path), method)
    return {"method": name, **{option: _convert_to_spec(value) for option, value in method.options().items()}}


def get_settings(method: Method) -> dict[str, Any]:
    """Return the options of `method` that are set, with nested methods as specs."""
    return {option: value for option, value in get_spec(method).items() if option != "method"}


def split_spec(spec: Spec, options: Mapping[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
    """Return the innermost name or object of `spec`, and its options overridden by `options`."""
    overrides = {name: value for name, value in (options or {}).items() if value is not None}
    if not isinstance(spec, Mapping):
        return spec, overrides
    if "method" not in spec:
        raise InputError(f"The method spec {dict(spec)!r:.80} needs a `method` key.")
    return split_spec(spec["method"], {key: spec[key] for key in spec if key != "method"} | overrides)


def get_method_name(spec: Spec) -> str:
    """Return the registered name or the class name of `spec`."""
    target = split_spec(spec)[0]
    return target.rpartition(":")[2] if isinstance(target, str) else type(target).__name__


def get_option_names(spec: Spec, options: Mapping[str, Any] | None = None) -> list[str]:
    """Return the options that `spec` is known to accept. Those of a user's class are not known."""
    target, method_options = split_spec(spec, options)
    names = load_method_class(target).option_names(method_options) if is_built_in(target) else ()
    return [*names, *_WRAPPER_OPTIONS]


def is_built_in(target: Any) -> bool:
    return isinstance(target, str) and ":" not in target


def load_method_class(name: str) -> type[Method]:
    """Import the class of the built-in method `name`."""
    if name.lower() not in METHODS:
        raise make_unknown_name_error("method", name, METHODS)
    module, _, class_name = METHODS[name.lower()].rpartition(".")
    return getattr(import_module(f"forecomb.methods.{module}"), class_name)


def _construct_method(target: Any, options: dict[str, Any]) -> Method:
    if is_built_in(target):
        valid_names = get_option_names(target, options)
        if invalid_names := options.keys() - valid_names:
            raise make_unknown_name_error(f"{target} option", min(invalid_names), valid_names)
        return load_method_class(target)(**options)
    if isinstance(target, str):
        factory = load_class(target, read_source(target))
        try:
            target = factory(**options)
        except Exception as error:
            raise InputError(
                f"Cannot build the method {get_method_name(target)}: {format_exception(error)}"
            ) from error
    elif options:
        raise InputError(f"Pass {', '.join(options)} to your own method when you construct it.")
    return target if isinstance(target, Method) else UserMethod(target, options)


def _has_learned_benchmark(method: Method) -> bool:
    return getattr(method, "uses_trees", False)


def _wrap_if_learned(method: Any) -> Method:
    if not _has_learned_benchmark(method):
        return method
    from forecomb.methods.learned import LearnedWeights

    return LearnedWeights(method)


def _expand_grid(grid: Any) -> list[dict[str, Any]]:
    """Return every combination of the option values in `grid`."""
    if not isinstance(grid, Mapping) or not all(isinstance(values, list | tuple) for values in grid.values()):
        raise InputError(f"tune lists the values to try, as {{'pooling': [0, 1]}}, not {grid!r:.80}.")
    check_count("The number of candidates in tune", prod(map(len, grid.values())), _MAX_CANDIDATE_COUNT)
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _convert_to_spec(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_to_spec(item) for item in value]
    return get_spec(value) if isinstance(value, Method) else value
