"""Labels that were picked with unequal propensities are thinned to the lowest, which leaves a uniform sample."""

from typing import Any

import numpy as np

from cpmon.engine.jit import Bools, Floats, kernel, scan
from cpmon.engine.keys import uniform

_SEED = 0x51E7E
_BUCKETS, _BELOW_FLOOR, _MEMORY = 32, 0.05, 2e6
"""Predictions' propensities are counted in buckets, one to a halving, to find the floor that this share is below."""
_RECOVERY = 1.0001
"""If only labels have propensities, the floor is their lowest, forgotten by this factor at each."""

FIELDS = [
    ("floor", "f8"),  # the propensity that labels are thinned to
    ("lowest", "f8"),  # the lowest that a label has had
    ("announced", "f8"),  # how many predictions have brought one
    ("propensities", "f8", (2, _BUCKETS)),  # their count and their lowest, in each bucket
]


@scan
def _survives(seed: int, row: int, propensity: float, floor: float) -> bool:
    return not uniform(seed ^ _SEED, row) * propensity > floor


@kernel
def thinned(seed: int, propensity: Floats) -> Bools:
    """Return which calibration rows stay in a uniform sample. All of them are known, so the floor is their lowest."""
    kept, floor = np.empty(len(propensity), np.bool_), np.nanmin(propensity)
    for i in range(len(kept)):
        kept[i] = _survives(seed, i - len(kept), propensity[i], floor)
    return kept


@scan
def announce(gate: Any, propensity: float) -> None:
    """Count a prediction's propensity."""
    counts, lowest = gate["propensities"][0], gate["propensities"][1]
    bucket = min(int(-np.log2(propensity)), _BUCKETS - 1)
    lowest[bucket] = min(lowest[bucket], propensity) if counts[bucket] else propensity
    counts[bucket] += 1
    gate["announced"] += 1
    if gate["announced"] >= _MEMORY:
        gate["announced"] /= 2
        for bucket in range(_BUCKETS):
            counts[bucket] /= 2


@scan
def is_sampled(gate: Any, seed: int, row: int, propensity: float) -> bool:
    """Whether a live label is in the uniform sample. There is none until some of the least likely rows have labels."""
    gate["floor"] = gate["lowest"] = min(gate["lowest"] * _RECOVERY, propensity)
    bucket, below = _BUCKETS, 0.0
    while gate["announced"] and below <= _BELOW_FLOOR * gate["announced"]:
        bucket -= 1
        below += gate["propensities"][0, bucket]
        gate["floor"] = gate["propensities"][1, bucket]
    return bool(_survives(seed, row, propensity, gate["floor"]) and gate["lowest"] <= 2 * gate["floor"])
