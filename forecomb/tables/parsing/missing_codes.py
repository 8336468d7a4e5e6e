"""Find the numbers that stand for a missing value, such as -999, in raw series and their covariates."""

from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from forecomb.arrays import Bools, Floats, Ints
from forecomb.errors import InputError
from forecomb.tables.options import TableOptions, format_option

_REPEATED_DIGIT_CODES = [
    *(10**digits - remainder for digits in range(2, 10) for remainder in (1, 0.1, 0.01)),
    *(888, 8888, 88888, 777, 7777, 77777, 9998),
]
# The extremes of 16-bit, 32-bit and float32 numbers, and the fill values of CMIP and NetCDF.
_STORAGE_CODES = [32767, 32768, 65535, 2**31 - 1, 2**31, 2**32 - 1, 3.4028235e38, 1e20, 1e30, 9.96921e36]
# Single precision makes a code match whether or not it was stored as float32.
_CODE_MAGNITUDES = np.array([*_REPEATED_DIGIT_CODES, *_STORAGE_CODES], np.float32)

# Heuristic thresholds.
# A code lies this many ranges beyond the other values of its series.
_MIN_GAP_RANGES = 3
# A repeated code is compared with the range between these quantiles instead, which ignores real spikes.
_CENTRAL_QUANTILES = (0.05, 0.95)
# A code of the same sign as the other values exceeds their magnitudes by this factor.
_MIN_MAGNITUDE_RATIO = 1.5
# From this magnitude, a real value is unlikely to equal a code by chance.
_MIN_UNLIKELY_MAGNITUDE = 999
# A positive code is certain if it exceeds the other values by this factor, which a price does not,
_MIN_CERTAIN_RATIO = 5
# and if it is repeated or at least this large.
_MIN_SINGLE_CODE = 9999


class _Evidence(Enum):
    WITHIN_RANGE = auto()
    OUTSIDE_RANGE = auto()
    AMBIGUOUS = auto()
    CODE = auto()


def find_missing_codes(
    values: Floats, offsets: Ints, options: TableOptions, format_row: Callable[[int], str]
) -> Bools:
    """Return a mask of the missing-value codes in `values`, whose series start at `offsets`.

    Unless `options.missing_codes` lists them, a code is a conventional number that lies far from the other
    values of its series. It is then also a code in the other series whose range excludes it. Raise
    `InputError` if such a number may be a real spike.
    """
    with np.errstate(over="ignore"):
        if options.missing_codes is not None:
            return np.isin(values.astype(np.float32), np.array(options.missing_codes, np.float32))
        is_candidate = np.isin(np.abs(values).astype(np.float32), _CODE_MAGNITUDES)
    candidate_rows = np.flatnonzero(is_candidate)
    findings: list[tuple[float, Ints, _Evidence]] = []
    for index in np.unique(np.searchsorted(offsets, candidate_rows, "right") - 1):
        rows = slice(offsets[index], offsets[index + 1])
        series_values = values[rows]
        other_values = series_values[~is_candidate[rows] & ~np.isnan(series_values)]
        for code in np.unique(series_values[is_candidate[rows]]):
            code_rows = offsets[index] + np.flatnonzero(series_values == code)
            findings.append((code, code_rows, _classify_code(code, len(code_rows), other_values)))

    codes = {code for code, _, evidence in findings if evidence is _Evidence.CODE}
    is_code = np.zeros(len(values), bool)
    for code, code_rows, evidence in findings:
        if code in codes:
            is_code[code_rows] = evidence is not _Evidence.WITHIN_RANGE
        elif evidence is _Evidence.AMBIGUOUS:
            raise InputError(
                f"The value {code:.10g} for {format_row(code_rows[0])} is far from the other values, and may "
                f"be a code for a missing value. Set {format_option('missing_codes')} to {code:.10g} if it "
                "is, or to 'none' if it is real."
            )
    return is_code


def format_code_warning(values: Floats, is_code: Bools, format_row: Callable[[int], str]) -> str:
    """Return the message that reports the `values` in the mask `is_code`."""
    codes = ", ".join(f"{code:.10g}" for code in np.unique(values[is_code]))
    return (
        f"Read {codes} as a missing value {is_code.sum():,} time(s), first for "
        f"{format_row(int(is_code.argmax()))}. If it is real, set {format_option('missing_codes')} to 'none'."
    )


def _classify_code(code: float, count: int, other_values: Floats) -> _Evidence:
    """Classify `code`, which occurs `count` times in a series beside `other_values`."""
    if not len(other_values):
        return _Evidence.OUTSIDE_RANGE
    low, high = other_values.min(), other_values.max()
    if low <= code <= high:
        return _Evidence.WITHIN_RANGE
    is_large = abs(code) >= _MIN_UNLIKELY_MAGNITUDE
    if code < 0 <= low and is_large:
        return _Evidence.CODE
    gap = max(low - code, code - high)
    spread = np.ptp(np.quantile(other_values, _CENTRAL_QUANTILES)) if count > 1 else high - low
    is_extreme = abs(code) > _MIN_MAGNITUDE_RATIO * (high if code > 0 else -low)
    if not is_extreme or gap <= _MIN_GAP_RANGES * spread:
        return _Evidence.OUTSIDE_RANGE
    if code > 0 and not is_large and not (low < high and 1 < count < len(other_values)):
        return _Evidence.OUTSIDE_RANGE
    if code < 0:
        return _Evidence.CODE if is_large or count > 1 else _Evidence.AMBIGUOUS
    # Beside a constant, such as the zeros between orders of one size, a positive code may be that size.
    is_isolated = low < high and code > _MIN_CERTAIN_RATIO * high
    is_certain = is_isolated and is_large and (count > 1 or code >= _MIN_SINGLE_CODE)
    return _Evidence.CODE if is_certain else _Evidence.AMBIGUOUS
