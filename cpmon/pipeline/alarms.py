"""Coverage alarms: CUSUM e-detectors on the misses of each watched method.

Labels whose predictions share a timestamp are one unit, and count by their miss rate alone. While the expected
miss rate of a unit, given the past, is at most the tolerated one, the mean number of labels before a false alarm
is at least `RAISE_AT`. Evidence never sinks below its start, so a long quiet stretch does not slow the detector.
"""

from typing import Any

import numpy as np
from scipy.special import betaincinv

from cpmon.engine.jit import scan
from cpmon.engine.quantiles import rank

RAISE_AT = 300_000.0
CLEAR_AT = 300.0
ODDS = (1.2, 1.8, 4.0, 30.0)
"""The detectors bet that the odds of a miss have grown by these factors, and their evidence is averaged."""
STILL_FAILING = 1.4
"""An alarm clears on evidence that the miss rate is alpha, and not this many times the tolerated odds."""
NEGLIGIBLE = 1.1
"""A miss rate within this factor of alpha is always tolerated."""
RECENT, RECENT_UNITS = 1000, 10
"""Recent coverage is that of the fewest latest units that hold this many labels, and are this many."""
EXPECTED_MISSES = 5
"""The verdict is `unknown` until a healthy method would have missed this many labels."""
LARGEST_STAKE = 500
"""A unit starts with as much evidence as it has labels, up to this many."""

_RING = RECENT + 1
ALARM = [
    *(
        (name, "i8")
        for name in ("alarm", "units", "dropped", "recent", "recent_misses", "open", "open_misses")
    ),
    ("tolerated", "f8"),
    ("open_time", "f8"),
    ("factors", "f8", (2, len(ODDS) + 1)),  # of a miss and of a hit: for each detector, then for recovery
    ("evidence", "f8", (len(ODDS) + 1,)),
    ("ring", "i4", (_RING, 2)),
]


def tolerated_miss_rate(alpha: float, calibration: int | None) -> float:
    """Return the miss rate that raises no alarm.

    A threshold frozen on n independent scores has a miss rate that follows Beta(n + 1 - k, k). This allows its
    99th percentile.
    """
    tolerated = min(NEGLIGIBLE * alpha, (1 + alpha) / 2)
    if calibration and (k := rank(calibration, alpha)) <= calibration:
        tolerated = max(tolerated, float(betaincinv(calibration + 1 - k, k, 0.99)))
    return min(tolerated, 1 - 1e-9)


def with_odds(rate: float, factor: Any) -> Any:
    """Return the rate whose odds are `factor` times those of this one."""
    return factor * rate / (1 - rate + factor * rate)


def arm(watch: Any, alpha: float, tolerated: float) -> None:
    """Start one watched method afresh."""
    for name, *_ in ALARM:
        watch[name] = 0
    null = np.array([tolerated] * len(ODDS) + [with_odds(tolerated, STILL_FAILING)])
    other = np.array([*with_odds(tolerated, np.array(ODDS)), alpha])
    watch["factors"], watch["tolerated"] = (other / null, (1 - other) / (1 - null)), tolerated


@scan
def weigh(watch: Any, miss: bool, time: float) -> int:
    """Take in one label, and return how often the alarm rose or cleared. A unit ends when another begins."""
    flips = _close_unit(watch) if watch["open"] and time != watch["open_time"] else 0
    watch["open"] += 1
    watch["open_misses"] += miss
    watch["open_time"] = time
    return flips + _close_unit(watch) if np.isnan(time) else flips


@scan
def _close_unit(watch: Any) -> int:
    labels, misses, ring = watch["open"], watch["open_misses"], watch["ring"]
    ring[watch["units"] % _RING, 0], ring[watch["units"] % _RING, 1] = labels, misses
    watch["units"] += 1
    watch["recent"] += labels
    watch["recent_misses"] += misses
    watch["open"] = watch["open_misses"] = 0
    while watch["units"] - watch["dropped"] > RECENT_UNITS:
        oldest = watch["dropped"] % _RING
        if watch["recent"] - ring[oldest, 0] < RECENT:
            break
        watch["recent"] -= ring[oldest, 0]
        watch["recent_misses"] -= ring[oldest, 1]
        watch["dropped"] += 1

    evidence, factors, recovery = watch["evidence"], watch["factors"], len(ODDS)
    rate, stake, total = misses / labels, float(min(labels, LARGEST_STAKE)), 0.0
    for j in range(recovery if watch["alarm"] else 0, recovery + watch["alarm"]):
        evidence[j] = max(evidence[j], stake) * (rate * factors[0, j] + (1 - rate) * factors[1, j])
        total += evidence[j]
    if watch["alarm"]:
        evidence[recovery] = min(total, CLEAR_AT**2)
        # It stays up while the recent miss rate is beyond tolerance, so that a lull does not pass for recovery.
        if total < CLEAR_AT or watch["recent_misses"] > watch["tolerated"] * watch["recent"]:
            return 0
    elif total < RAISE_AT * len(ODDS):
        return 0
    watch["alarm"] = 1 - watch["alarm"]
    for j in range(recovery + 1):
        evidence[j] = 0.0
    return 1
