"""The race: contributor i has performance θᵢ + ηᵢ, and its share is the probability that this is the maximum.

θᵢ is the ability and ηᵢ the noise. A leading array axis is a batch of races. The method is that of Peter
Cotton, "Winning Probabilities as Credit".
"""

from forecomb.race.credit import Credit, calibrate, tilt, tilt_with_outside, win_frequency, win_probabilities
from forecomb.race.derivatives import jacobian, potential, redundancy_groups
from forecomb.race.laws import Draws, Factor, Gaussian, Law, LowRank, StudentT
from forecomb.race.shapley import aumann_shapley, max_shapley

__all__ = [
    "Credit",
    "Draws",
    "Factor",
    "Gaussian",
    "Law",
    "LowRank",
    "StudentT",
    "aumann_shapley",
    "calibrate",
    "jacobian",
    "max_shapley",
    "potential",
    "redundancy_groups",
    "tilt",
    "tilt_with_outside",
    "win_frequency",
    "win_probabilities",
]
