"""The one definition of intermittent demand, for raw series and for histories of forecasts."""

from typing import Any

from forecomb.jit import inner_kernel

# An average demand interval above 1.32 periods is intermittent (Syntetos, Boylan and Croston, 2005).
MAX_ZERO_FRACTION = 1 - 1 / 1.32


@inner_kernel(forceinline=True)
def is_intermittent_demand(unexplained_zero_count: Any, period_count: Any, negative_count: Any) -> Any:
    """Return whether a series is non-negative and has more than `MAX_ZERO_FRACTION` unexplained zeros.

    A zero is explained if it was predictable, as at night or on a closed day: from the seasonality of a raw
    series, or from the models' forecasts. The arguments are scalars, or arrays of shape (n_series,).
    """
    return (negative_count == 0) & (unexplained_zero_count > MAX_ZERO_FRACTION * period_count)
