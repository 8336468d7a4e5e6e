"""Attribution of credit to features, by the race, and to forecasts, by Shapley values."""

from typing import Any

from forecomb.attribution.blend import blend_shapley
from forecomb.attribution.importance import FeatureCredit, feature_credit, race_importance

__all__ = ["FeatureCredit", "RaceSelector", "blend_shapley", "feature_credit", "race_importance"]


def __getattr__(name: str) -> Any:
    # Imported lazily, because importing scikit-learn takes much longer than ranking features.
    if name == "RaceSelector":
        from forecomb.attribution.selector import RaceSelector

        return RaceSelector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
