"""How residuals grow with the horizon, estimated from a history that has only one-step forecasts."""

import numpy as np

from forecomb.arrays import Bools, Floats, Ints, sum_segments
from forecomb.data.panel import Panel

# Chosen together with the residual model's constants.
# The impulse response is estimated up to this lag, and is constant beyond it.
_MAX_LAG = 24
# Its prior is the response at the previous lag, with this variance; and it is clipped to this maximum.
_PRIOR_VARIANCE = 0.25
_MAX_RESPONSE = 1.5
# Centering a short series' residuals attenuates the estimate, by at most this factor.
_MIN_ATTENUATION = 0.3
# A season must reduce the mean absolute difference to this fraction of that at lag 1.
_MAX_SEASONAL_RATIO = 0.65

_MAX_SEASON_LENGTH = 53


def estimate_horizon_growth(history: Panel, residuals: Floats, horizon_steps: Ints) -> Floats:
    """Return the scale of a residual at each of `horizon_steps`, relative to the one-step `residuals`.

    It is `sqrt(sum(psi_k**2 for k < h))`. The impulse response `psi_k` is the slope of the series' change on
    the residual k periods earlier (a local projection; Jordà, 2005): 1 for a random walk and 0 for noise.
    """
    lengths = np.maximum(history.lengths, 1)
    residuals = residuals - (sum_segments(residuals, history.offsets) / lengths)[history.owner]
    scales = (sum_segments(np.abs(residuals), history.offsets) / lengths)[history.owner]
    scales = np.where(scales > 0, scales, np.inf)
    residuals, y = residuals / scales, history.y / scales
    period_count = int(np.median(history.lengths[history.owner]))
    season_length = _estimate_season_length(history, y, period_count)
    max_step = int(horizon_steps.max())
    responses = [1.0]
    for lag in range(1, min(max_step, _MAX_LAG)):
        # The change spans whole seasons, and starts before the residual.
        span = season_length * (lag // season_length + 1)
        rows = span + np.flatnonzero(_has_lag(history, span))
        shocks, changes = residuals[rows - lag], y[rows] - y[rows - span]
        if len(rows) < 3 or not shocks.any():
            break
        denominator = max(1 - span / period_count, _MIN_ATTENUATION) * (shocks @ shocks)
        slope, variance = shocks @ changes / denominator, np.var(changes) * (shocks @ shocks) / denominator**2
        posterior_mean = (slope * _PRIOR_VARIANCE + responses[-1] * variance) / (_PRIOR_VARIANCE + variance)
        responses.append(np.clip(posterior_mean, 0, _MAX_RESPONSE))
    all_responses = np.pad(responses, (0, max(max_step - len(responses), 0)), "edge")
    return np.sqrt(np.cumsum(all_responses**2))[horizon_steps - 1]


def _estimate_season_length(history: Panel, y: Floats, period_count: int) -> int:
    """Return the lag with the smallest mean absolute difference of `y`, or 1 if none is clearly smaller."""
    lags = range(1, min(period_count // 2, _MAX_SEASON_LENGTH) + 1)
    differences = np.array([np.abs(y[lag:] - y[:-lag])[_has_lag(history, lag)].mean() for lag in lags])
    differences[:1] *= _MAX_SEASONAL_RATIO
    return 1 + int(differences.argmin()) if len(differences) else 1


def _has_lag(panel: Panel, lag: int) -> Bools:
    """Return, for each row from index `lag` on, whether the row `lag` earlier is in the same series."""
    return panel.owner[lag:] == panel.owner[:-lag]
