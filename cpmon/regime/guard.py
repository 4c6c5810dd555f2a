"""The guard: it widens the sets of whatever method was picked once they have missed too often."""

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, inline, kernel
from cpmon.engine.sets import HIGH, LOW, SCALE, covers, least_threshold
from cpmon.engine.state import Stateful
from cpmon.kinds import Setup

CAP = 85
"""The debt from which sets are infinite, in standard deviations of one label's miss: 25.5 at alpha 0.1."""
CAP_PER_DELAY = 3
"""What each label of delay adds to the cap, since misses go on landing after the sets have widened."""

_FREE, _FREE_PER_DELAY = 0.55, 0.15
"""The debt that leaves sets as they are, as a share of the cap without delay, and per label of delay."""
_CLASS_POWER = 6
_ACCOUNT = np.dtype([(name, "f8") for name in ("alpha", "cap", "debt", "delay", "labels")])
_THRESHOLD, _LABELS = range(2)


class Guard(Stateful):
    """Keeps debt = max(0, debt + miss - alpha) on the issued sets, widens as it grows, and gives up at a cap.

    If at most D other labels arrive between a prediction and its own, any T consecutive labels hold at most
    alpha T + 85 sqrt(alpha (1 - alpha)) + 4 D + 1 misses. The proof is in docs/auto.md.
    """

    state = ("account",)

    def __init__(self, setup: Setup) -> None:
        self.account = np.zeros(1, _ACCOUNT)
        self.account["alpha"] = setup.alpha
        self.account["cap"] = CAP * (setup.alpha * (1 - setup.alpha)) ** 0.5
        self._issued = setup.column("guard", 2)
        self._classify = setup.classify

    def widen(self, block: Block, fit: Floats, threshold: Floats) -> Floats:
        """Return the thresholds to issue, given the picked candidates' fits and thresholds."""
        events = block.is_label, block.slot, block.label
        return _scan(self.account, self._issued.values, *events, fit, threshold, self._classify)


@kernel
def _scan(
    accounts: Array,
    issued: Floats,
    is_label: Bools,
    slot: Ints,
    label: Floats,
    fit: Floats,
    threshold: Floats,
    classify: bool,
) -> Floats:
    account, result = accounts[0], threshold.copy()
    for i in range(len(slot)):
        if is_label[i]:
            own = issued[slot[i], _THRESHOLD]
            # An infinite set misses only a label that is none of the classes, which no widening would mend.
            if own < np.inf or covers(fit, i, own, label[i], classify):
                miss = not covers(fit, i, own, label[i], classify)
                account["debt"] = max(0.0, account["debt"] + miss - account["alpha"])
            # The delay follows the 90th percentile in bounded steps, so that a straggler cannot lift the cap.
            gap = account["labels"] - issued[slot[i], _LABELS] - account["delay"]
            account["delay"] += min(max(gap, -0.1), 1.0)
            account["labels"] += 1
            continue
        free = _FREE * account["cap"] + _FREE_PER_DELAY * account["delay"]
        used = (account["debt"] - free) / (account["cap"] + CAP_PER_DELAY * account["delay"] - free)
        own = max(result[i], least_threshold(fit, i, classify))
        if used > 0 and own < np.inf:
            own = np.inf if used >= 1 else _widened(fit, i, own, 1 - used, classify)
        result[i] = issued[slot[i], _THRESHOLD] = own
        issued[slot[i], _LABELS] = account["labels"]
    return result


@inline
def _widened(fit: Floats, i: int, threshold: float, left: float, classify: bool) -> float:
    """Widen an interval, or lower the chance that a class needs, by the share `left` below the cap."""
    if classify:
        return max(threshold, 1 - (1 - threshold) * left**_CLASS_POWER) if threshold < 1 else threshold
    half_width = (fit[i, HIGH] - fit[i, LOW]) / 2 / fit[i, SCALE] + threshold
    return float(threshold + max(half_width, 0.0) * (1 / left - 1))
