"""Coverage alarms: CUSUM e-detectors on the misses of each watched method.

While the miss rate, given the past, is at most the tolerated one, the mean number of labels before a false
alarm is at least `RAISE_AT`. Evidence never falls below 1, so a long quiet stretch does not slow the detector.
"""

from typing import Any

import numpy as np
from scipy.special import betaincinv

from cpmon.engine.jit import inline
from cpmon.engine.quantiles import rank

RAISE_AT = 300_000.0
CLEAR_AT = 300.0
ODDS = (1.2, 1.8, 4.0)
"""The detectors bet that the odds of a miss have grown by these factors, and their evidence is averaged."""
STILL_FAILING = 1.4
"""An alarm clears on evidence that the miss rate is alpha, and not this many times the tolerated odds."""
NEGLIGIBLE = 1.1
"""A miss rate within this factor of alpha is always tolerated."""

ALARM = [
    ("alarm", "i8"),
    ("factors", "f8", (2, len(ODDS) + 1)),  # by miss and hit: one for each detector, then one for recovery
    ("evidence", "f8", (len(ODDS) + 1,)),
    ("tolerated", "f8"),
]


def tolerated_miss_rate(alpha: float, calibration: int | None) -> float:
    """Return the miss rate that raises no alarm.

    A threshold frozen on n scores has a miss rate that follows Beta(n + 1 - k, k); this allows its 99th percentile.
    """
    tolerated = min(NEGLIGIBLE * alpha, (1 + alpha) / 2)
    if calibration and (k := rank(calibration, alpha)) <= calibration:
        tolerated = max(tolerated, float(betaincinv(calibration + 1 - k, k, 0.99)))
    return tolerated


def arm(watch: Any, alpha: float, tolerated: float) -> None:
    """Set the likelihood ratios of one watched method, and clear its alarm."""
    odds = np.array([*ODDS, STILL_FAILING]) * tolerated / (1 - tolerated)
    *failing, still = odds / (1 + odds)
    null, other = np.array([tolerated] * len(ODDS) + [still]), np.array([*failing, alpha])
    watch["factors"] = other / null, (1 - other) / (1 - null)
    watch["evidence"], watch["alarm"], watch["tolerated"] = 1.0, 0, tolerated


@inline
def weigh(watch: Any, hit: bool, recent_miss_rate: float) -> bool:
    """Take one label into the evidence, and return whether the alarm rose or cleared.

    It stays up while the recent miss rate is beyond tolerance, so that a lull does not pass for recovery.
    """
    evidence, factors, recovery = watch["evidence"], watch["factors"], len(ODDS)
    if watch["alarm"]:
        evidence[recovery] = min(max(evidence[recovery], 1.0), CLEAR_AT**2) * factors[int(hit), recovery]
        flips = evidence[recovery] >= CLEAR_AT and recent_miss_rate <= watch["tolerated"]
    else:
        total = 0.0
        for j in range(len(ODDS)):
            evidence[j] = max(evidence[j], 1.0) * factors[int(hit), j]
            total += evidence[j]
        flips = total >= RAISE_AT * len(ODDS)
    if flips:
        watch["alarm"] = 1 - watch["alarm"]
        for j in range(len(ODDS) + 1):
            evidence[j] = 1.0
    return bool(flips)
