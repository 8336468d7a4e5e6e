"""The text of `Combiner.summary`."""

from typing import Any

import numpy as np

from forecomb.arrays import Floats
from forecomb.methods.registry import Spec, get_method_name, get_settings
from forecomb.pipeline.fitted import FittedPipeline
from forecomb.tables.schema import TableSchema

_MAX_LISTED_MODELS = 15


def format_summary(spec: Spec, pipeline: FittedPipeline, schema: TableSchema, mean_weights: Floats) -> str:
    """Describe the table's columns, the method's settings and the largest `mean_weights` (n_models,)."""
    fixed_settings = get_settings(pipeline.method)
    settings = [
        f"{name}={_format_setting(value)}" + ("" if name in fixed_settings else " (chosen)")
        for name, value in get_settings(pipeline.tuned_method).items()
    ]
    listed_models = np.argsort(-mean_weights, kind="stable")[:_MAX_LISTED_MODELS]
    weights = [f"{pipeline.last_chunk.models[model]} {mean_weights[model]:.3f}" for model in listed_models]
    if len(mean_weights) > len(listed_models):
        weights.append("…")
    method_line = f"Method: {', '.join([get_method_name(spec), *settings])}"
    return "\n".join([schema.description, method_line, f"Mean weights: {', '.join(weights)}"])


def _format_setting(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(getattr(value, "__name__", value))
