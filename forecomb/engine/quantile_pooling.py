"""How a method asks the pipeline to pool the models' quantiles. Methods themselves only compute weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightedMeanPooling:
    """Use the quantiles that `apply` returns, or else the weighted mean of the models' quantiles."""

    min_coverage_ratio: float | None = None
    """Fall back to residual quantiles where past coverage is below this fraction of the nominal coverage."""


@dataclass(frozen=True)
class LevelwisePooling:
    """Apply the method to each level as if its quantiles were point forecasts."""


@dataclass(frozen=True)
class EnsemblePooling:
    """Average several pooling rules by their out-of-sample interval scores."""

    recalibrate: bool = True


type QuantilePooling = WeightedMeanPooling | LevelwisePooling | EnsemblePooling
