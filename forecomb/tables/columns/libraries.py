"""The column conventions of forecasting libraries, as one table: `CONVENTIONS`.

Quantiles are renamed to the spelling of statsforecast and mlforecast (`ETS-q-10`, `ETS-lo-80`), which
therefore need no entry. The entries follow Darts 0.48, neuralforecast 3.4, NeuralProphet 0.9 and sktime 1.4.
"""

from dataclasses import dataclass
from enum import Enum, auto

LEVEL_SEPARATOR = " | "
"""Joins the levels of a MultiIndex column into one name."""


class ColumnRole(Enum):
    TIME = auto()
    MODEL = auto()
    """A long table's model names."""
    MODEL_ID = auto()
    """Distinguishes the models that have the same name."""
    POINT = auto()
    """The point forecast, to which the quantiles and bounds without a `model` group belong."""
    LATER_STEP = auto()
    """The same forecast as the column `ColumnRule.first_step`, made `step` periods before its period."""
    QUANTILE = auto()
    """The level is the group `probability` or `percent`, and otherwise 0.5."""
    ORDERED_QUANTILE = auto()
    """A quantile if the model's columns span the median and never cross, and otherwise a model."""
    BOUND = auto()
    """A lower bound's `side` starts with "l". The width is `probability`, `percent` or `1 - alpha`."""
    INTERVAL = auto()
    """Text with both bounds: the groups `lower`, `upper` and `percent` of `ColumnRule.cells`."""
    SAMPLE = auto()
    """The sample with the label `sample` of the group `model`."""
    SAMPLE_LABEL = auto()
    """A long table's sample labels."""
    STANDARD_ERROR = auto()
    """Unused, except that it gives the width of normal bounds."""
    COMPONENT = auto()
    """An additive or multiplicative term of the forecast."""
    METADATA = auto()
    """A parameter, a residual or a label that accompanies the forecast."""
    UNSUPPORTED = auto()
    """A form of forecast that cannot be read. `ColumnRule.problem` gives the cause."""


@dataclass(frozen=True)
class ColumnRule:
    """Gives `role` to the columns whose whole name matches `pattern`, if the other conditions hold."""

    pattern: str
    role: ColumnRole
    requires: str | None = None
    """A column that must exist and must not hold the actuals, as a template of the groups of `pattern`."""
    cells: str | None = None
    """A pattern that the column's first nonempty cell must match."""
    between: tuple[str, ...] = ()
    """Columns that must exist in this order, with the matched column between the first and the last."""
    unless_ordered: tuple[str, ...] = ()
    """The rule does not apply if these columns exist in this order."""
    first_step: str = ""
    """For `LATER_STEP`, the template of the name of the column at step 1."""
    problem: str = ""


@dataclass(frozen=True)
class Convention:
    """The rules of one library. A column gets the first rule in `CONVENTIONS` that matches it."""

    library: str
    rules: tuple[ColumnRule, ...]
    signature: tuple[str, ...] = ()
    """The rules apply only to a table with one of these columns, or to any table if there are none."""
    interval_width: float = 95
    """The library's default, in percent, for bounds whose names have no width."""


_MODEL = "(?P<model>.+)"
_SIDE = "(?P<side>lower|upper)"
_PROBABILITY = r"(?P<probability>0\.0*[1-9]\d*)"
_PERCENT = r"(?P<percent>\d{1,2}(?:\.\d+)?)"
_PROPHET_ORDER = ("trend", "additive_terms", "yhat")
_VARIABLE = r"(?!.*(bound|limit)|ci\b|[\d.]+%?$)(?P<variable>.+)"
_PROPHET_BOUND = "(_lower|_upper)?"
# The outermost level is the variable, or the model if the frames of several models were concatenated.
_OUTER_LEVELS = r"(?P<model>[^|]+)( \| [^|]+)? \| "

_PARAMETER = "a parameter of a distribution whose family the table does not give. Pass its quantiles instead"
_BY_ORIGIN = "one of several columns for a single model. Pass the output of predict(raw=False) instead"

MULTI_INDEX_RULES = (
    ColumnRule(_OUTER_LEVELS + _PROBABILITY, ColumnRole.QUANTILE),
    ColumnRule(rf"{_OUTER_LEVELS}{_PROBABILITY} \| {_SIDE}", ColumnRole.BOUND),
)
"""sktime's `predict_quantiles` and `predict_interval`, the only MultiIndex columns that are read."""

CONVENTIONS = (
    Convention("sktime", MULTI_INDEX_RULES),
    Convention(
        "Prophet",
        signature=("yhat", "additive_terms"),
        rules=(
            ColumnRule(f"(trend|cap){_PROPHET_BOUND}", ColumnRole.COMPONENT),
            ColumnRule("floor", ColumnRole.COMPONENT, requires="cap"),
        ),
    ),
    Convention(
        "Prophet",
        signature=("additive_terms",),
        rules=(
            ColumnRule(
                "((additive|multiplicative)_terms|extra_regressors_(additive|multiplicative)"
                f"|daily|weekly|yearly|holidays){_PROPHET_BOUND}",
                ColumnRole.COMPONENT,
            ),
            # Holidays, regressors and seasonalities have user-defined names. Their position identifies them
            # or, if the columns were reordered, their bounds.
            ColumnRule("(?!yhat|y$|ds$).+", ColumnRole.COMPONENT, between=_PROPHET_ORDER),
            ColumnRule(
                f"(?!yhat)(?P<term>.+?){_PROPHET_BOUND}",
                ColumnRole.COMPONENT,
                requires="{term}_lower",
                unless_ordered=_PROPHET_ORDER,
            ),
        ),
    ),
    Convention(
        "NeuralProphet",
        signature=("yhat1",),
        rules=(
            ColumnRule(
                r"trend|ar\d+|(season|events?|lagged_regressor|future_regressors?)_.+", ColumnRole.COMPONENT
            ),
            ColumnRule(r"residual\d+|.*qhat\d*|nonconformity_scores", ColumnRole.METADATA),
            ColumnRule(rf"(?P<model>yhat1) {_PERCENT}%", ColumnRole.QUANTILE),
            ColumnRule(
                r"yhat(?P<step>[2-9]|[1-9]\d+)(?P<level>( [\d.]+%)?)",
                ColumnRole.LATER_STEP,
                requires="yhat1{level}",
                first_step="yhat1{level}",
            ),
        ),
    ),
    Convention(
        "NeuralProphet",
        signature=("origin-1", "step1"),
        rules=(
            ColumnRule(r"origin-\d+", ColumnRole.UNSUPPORTED, requires="origin-0", problem=_BY_ORIGIN),
            ColumnRule(r"step\d+", ColumnRole.UNSUPPORTED, requires="step0", problem=_BY_ORIGIN),
        ),
    ),
    Convention(
        "neuralforecast",
        rules=(
            ColumnRule(f"{_MODEL}-median", ColumnRole.QUANTILE, requires="{model}"),
            ColumnRule(f"{_MODEL}[-_]ql{_PROBABILITY}", ColumnRole.QUANTILE),
            ColumnRule(rf"{_MODEL}_q{_PROBABILITY}_d[\d.]+", ColumnRole.QUANTILE),
            ColumnRule(
                r"(?P<model>.+?)-(loc|scale|df|logits|log_mu|total_count"
                r"|(mu|std|lambda|weight|probs|total_count)-\d+)",
                ColumnRole.METADATA,
                requires="{model}",
            ),
        ),
    ),
    Convention(
        "Darts",
        rules=(
            ColumnRule(f"{_MODEL}_q{_PROBABILITY}", ColumnRole.QUANTILE),
            # A suffix such as _0.1 may instead be a model's smoothing parameter.
            ColumnRule(f"{_MODEL}_{_PROBABILITY}", ColumnRole.ORDERED_QUANTILE),
            ColumnRule(rf"{_MODEL}_q[01]\.0+", ColumnRole.METADATA),
            ColumnRule(rf"{_MODEL}_s(?P<sample>[1-9]\d*)", ColumnRole.SAMPLE, requires="{model}_s0"),
            ColumnRule(f"{_MODEL}_s(?P<sample>0)", ColumnRole.SAMPLE, requires="{model}_s1"),
            ColumnRule(f"{_MODEL}_(sigma|b|beta)", ColumnRole.UNSUPPORTED, "{model}_mu", problem=_PARAMETER),
            ColumnRule(f"{_MODEL}_p", ColumnRole.UNSUPPORTED, "{model}_r", problem=_PARAMETER),
            ColumnRule(f"{_MODEL}_k", ColumnRole.UNSUPPORTED, "{model}_lambda", problem=_PARAMETER),
            ColumnRule(f"{_MODEL}_gamma", ColumnRole.UNSUPPORTED, "{model}_xzero", problem=_PARAMETER),
        ),
    ),
    Convention(
        "modeltime",
        signature=(".model_desc",),
        rules=(
            ColumnRule(r"\.index", ColumnRole.TIME),
            ColumnRule(r"\.model_desc", ColumnRole.MODEL),
            ColumnRule(r"\.model_id", ColumnRole.MODEL_ID),
            ColumnRule(r"\.value|\.prediction", ColumnRole.POINT),
            ColumnRule(r"\.conf_(?P<side>lo|hi)", ColumnRole.BOUND),
            ColumnRule(r"\.key|\.type|\.residuals", ColumnRole.METADATA),
        ),
    ),
    Convention(
        "fable",
        signature=(".model", ".mean"),
        rules=(
            ColumnRule(r"\.model", ColumnRole.MODEL),
            ColumnRule(r"\.mean|\.fitted", ColumnRole.POINT),
            ColumnRule(r"\.median", ColumnRole.QUANTILE, requires=".mean"),
            ColumnRule(r"\.resid|\.innov", ColumnRole.METADATA),
            ColumnRule(r"\.sim", ColumnRole.POINT),
            ColumnRule(r"\.rep", ColumnRole.SAMPLE_LABEL, requires=".sim"),
            # The distribution has the name of the response, and its parameters are rounded.
            ColumnRule(".+", ColumnRole.METADATA, cells=r"(N|lN|t|mixture|sample|percentile)[(\[].*[)\]]"),
            ColumnRule(".+", ColumnRole.INTERVAL, cells=rf"\[(?P<lower>[^,]+),(?P<upper>[^,]+)\]{_PERCENT}"),
        ),
    ),
    # R's data.frame() turns the name 80%_lower into X80._lower.
    Convention("fable", rules=(ColumnRule(f"X?{_PERCENT}[%.]_{_SIDE}", ColumnRole.BOUND),)),
    Convention(
        "statsmodels",
        signature=("mean_ci_lower", "mean_se", "pi_lower", "predicted_mean"),
        rules=(
            ColumnRule("mean|predicted_mean", ColumnRole.POINT),
            ColumnRule("mean_numerical", ColumnRole.METADATA),
            # A regression's mean_ci bounds its mean, and obs_ci bounds the actual.
            ColumnRule(f"mean_se|mean_ci_{_SIDE}", ColumnRole.METADATA, requires="obs_ci_lower"),
            ColumnRule("mean_se", ColumnRole.STANDARD_ERROR),
            ColumnRule(f"(mean_ci|obs_ci|pi)_{_SIDE}", ColumnRole.BOUND),
            ColumnRule(_SIDE, ColumnRole.BOUND, requires="predicted_mean"),
        ),
    ),
    Convention(
        "statsmodels",
        rules=(
            ColumnRule(rf"{_SIDE} PI \(alpha=(?P<alpha>0\.\d+)\)", ColumnRole.BOUND),
            # The frames of several models, joined with a prefix each.
            ColumnRule(f"{_MODEL}_(se|sd|std)", ColumnRole.STANDARD_ERROR, requires="{model}"),
            ColumnRule(f"(?P<model>.+mean)_ci_{_SIDE}", ColumnRole.BOUND, requires="{model}"),
            ColumnRule(f"{_SIDE} {_MODEL}", ColumnRole.BOUND, requires="{model}"),
            ColumnRule(f"(?P<side>lower) {_VARIABLE}", ColumnRole.BOUND, requires="upper {variable}"),
            ColumnRule(f"(?P<side>upper) {_VARIABLE}", ColumnRole.BOUND, requires="lower {variable}"),
        ),
    ),
    Convention(
        "R's predict",
        signature=("fit",),
        rules=(
            ColumnRule("fit", ColumnRole.POINT),
            ColumnRule("(?P<side>lwr|upr)", ColumnRole.BOUND),
            ColumnRule(r"se\.fit|df|residual\.scale", ColumnRole.METADATA),
        ),
    ),
    Convention(
        "AutoGluon or Chronos",
        signature=("mean", "predictions"),
        rules=(
            ColumnRule("mean|predictions", ColumnRole.POINT),
            ColumnRule(_PROBABILITY, ColumnRole.QUANTILE),
        ),
    ),
)
