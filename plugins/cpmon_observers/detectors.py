"""CUSUM e-detectors on the misses of each watched method.

Labels whose predictions share a timestamp are one unit, and count by their miss rate alone. While the expected
miss rate of a unit, given the past, is at most the tolerated one, the mean number of labels before a false alarm
is at least `RAISE_AT`. Evidence never sinks below its start, so a long quiet stretch does not slow the detector.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import betaincinv

from cpmon.plugin import Array, negligible_miss_rate, rank, scan

RAISE_AT = 300_000.0
CLEAR_AT = 300.0
ODDS = (1.2, 1.8, 4.0, 30.0)
"""The detectors bet that the odds of a miss have grown by these factors, and their evidence is averaged."""
STILL_FAILING = 1.4
"""An alarm clears on evidence that the miss rate is alpha, and not this many times the tolerated odds."""
RECENT, RECENT_UNITS = 1000, 10
"""Recent coverage is that of the fewest latest units that hold this many labels, and are this many."""
LARGEST_STAKE = 500
"""A unit starts with as much evidence as it has labels, up to this many."""

RING = RECENT + 1
"""A detector's ring holds the labels and misses of so many of its latest units."""
DETECTOR = np.dtype(
    [
        *(
            (name, "i8")
            for name in ("alarm", "units", "dropped", "recent", "recent_misses", "open", "open_misses")
        ),
        ("since", "i8"),  # labels of earlier rows are no evidence
        ("tolerated", "f8"),
        ("open_time", "f8"),
        ("factors", "f8", (2, len(ODDS) + 1)),  # of a miss and of a hit: for each bet, then for recovery
        ("evidence", "f8", (len(ODDS) + 1,)),
    ]
)


@lru_cache(maxsize=1024)
def tolerated_miss_rate(alpha: float, calibration: int | None) -> float:
    """Return the miss rate that raises no alarm.

    A threshold frozen on n independent scores has a miss rate that follows Beta(n + 1 - k, k). This allows its
    99th percentile.
    """
    tolerated = negligible_miss_rate(alpha)
    if calibration and (k := rank(calibration, alpha)) <= calibration:
        tolerated = max(tolerated, float(betaincinv(calibration + 1 - k, k, 0.99)))
    return min(tolerated, 1 - 1e-9)


def with_odds(rate: float, factor: Any) -> Any:
    """Return the rate whose odds are `factor` times those of this one."""
    return factor * rate / (1 - rate + factor * rate)


def arm(detectors: Array, alpha: float, tolerated: float, since: int) -> None:
    """Start afresh from the row `since`."""
    detectors[:] = 0
    null = np.array([tolerated] * len(ODDS) + [with_odds(tolerated, STILL_FAILING)])
    other = np.array([*with_odds(tolerated, np.array(ODDS)), alpha])
    detectors["factors"] = other / null, (1 - other) / (1 - null)
    detectors["tolerated"], detectors["since"] = tolerated, since


@scan
def weigh(detector: Any, ring: Array, miss: bool, time: float) -> int:
    """Take in one label, and return how often the alarm rose or cleared. A unit ends when another begins."""
    flips = _close_unit(detector, ring) if detector["open"] and time != detector["open_time"] else 0
    detector["open"] += 1
    detector["open_misses"] += miss
    detector["open_time"] = time
    return flips + _close_unit(detector, ring) if np.isnan(time) else flips


@scan
def _close_unit(detector: Any, ring: Array) -> int:
    labels, misses = detector["open"], detector["open_misses"]
    ring[detector["units"] % RING, 0], ring[detector["units"] % RING, 1] = labels, misses
    detector["units"] += 1
    detector["recent"] += labels
    detector["recent_misses"] += misses
    detector["open"] = detector["open_misses"] = 0
    while detector["units"] - detector["dropped"] > RECENT_UNITS:
        oldest = detector["dropped"] % RING
        if detector["recent"] - ring[oldest, 0] < RECENT:
            break
        detector["recent"] -= ring[oldest, 0]
        detector["recent_misses"] -= ring[oldest, 1]
        detector["dropped"] += 1

    evidence, factors, recovery = detector["evidence"], detector["factors"], len(ODDS)
    rate, stake, total = misses / labels, float(min(labels, LARGEST_STAKE)), 0.0
    for j in range(recovery if detector["alarm"] else 0, recovery + detector["alarm"]):
        evidence[j] = max(evidence[j], stake) * (rate * factors[0, j] + (1 - rate) * factors[1, j])
        total += evidence[j]
    if detector["alarm"]:
        evidence[recovery] = min(total, CLEAR_AT**2)
        # It stays up while the recent miss rate is beyond tolerance, so that a lull does not pass for recovery.
        if total < CLEAR_AT or detector["recent_misses"] > detector["tolerated"] * detector["recent"]:
            return 0
    elif total < RAISE_AT * len(ODDS):
        return 0
    detector["alarm"] = 1 - detector["alarm"]
    for j in range(recovery + 1):
        evidence[j] = 0.0
    return 1
