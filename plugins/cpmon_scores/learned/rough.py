"""Arithmetic that gives up digits which a learner does not need, for speed or for room.

`exp` and `log` are for speed: a loop of them is vectorised, and a loop of `math.exp` is not. They save 32% of
an `auto` replay with 1,000 classes (a case of tests/benchmarks/wide.py), and next to nothing with two classes
or in a regression. The 16-bit numbers are for room: pending rows hold them, in a quarter of a float's bytes.
"""

import math

import numpy as np

from cpmon.plugin import scan

_LN2 = math.log(2)
_GOLDEN = (5**0.5 - 1) / 2
_ONE = 1023 << 52
"""The bits of 1.0."""
_CUT = 42
"""The bits of a float's fraction that `to_short` drops."""
_LEAST = _ONE - (16 << 52)


@scan
def clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@scan
def scattered(count: int) -> float:
    """Return a number from 0 to 1. Successive counts fall evenly, and in step with no cycle of the data."""
    turns = count * _GOLDEN
    return float(turns - np.floor(turns))


@scan
def _bits(value: float) -> int:
    return np.float64(value).view(np.int64)  # type: ignore[return-value]


@scan
def _float(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@scan
def exp(value: float) -> float:
    """Return e to a power between -700 and 700, right to four digits."""
    whole: float = np.floor(value * (1 / _LN2) + 0.5)
    rest = value - whole * _LN2
    square = rest * rest
    return _float(_ONE + (int(whole) << 52)) * (
        1 + rest + square * (1 / 2 + rest * (1 / 6) + square * (1 / 24))
    )


@scan
def log(value: float) -> float:
    """Return the logarithm of a positive number, right to four decimals."""
    whole = (_bits(value) - _bits(0.5**0.5)) >> 52
    rest = _float(_bits(value) - (whole << 52))
    ratio = (rest - 1) / (rest + 1)
    return whole * _LN2 + ratio * (2 + ratio * ratio * (2 / 3))


@scan
def to_short(value: float) -> int:
    """Return 16 signed bits that hold three digits of a number, whose size is held within 2**-16 to 2**16."""
    size = min(max((_bits(abs(value)) - _LEAST + (1 << _CUT - 1)) >> _CUT, 0), 0x7FFF)
    return -size if value < 0 else size


@scan
def from_short(short: int) -> float:
    return float(_float(_LEAST + (abs(short) << _CUT)) * np.sign(short))


@scan
def to_magnitude(value: float) -> int:
    """Return 16 unsigned bits that hold any positive number to within 1.6%."""
    return (_bits(value) + (1 << 46)) >> 47


@scan
def from_magnitude(magnitude: int) -> float:
    return _float(magnitude << 47)
