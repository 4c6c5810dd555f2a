"""The guard: it widens the sets of whatever method was picked once they have missed too often."""

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, scan
from cpmon.engine.sets import covers, least_threshold, widened
from cpmon.engine.state import Stateful
from cpmon.plugin.kinds import Setup

CAP = 85
"""The debt from which sets are infinite, in standard deviations of one label's miss: 25.5 at alpha 0.1."""
CAP_PER_DELAY = 3
"""What each label of delay adds to the cap, since misses go on landing after the sets have widened."""

_FREE, _FREE_PER_DELAY = 0.55, 0.15
"""The debt that leaves sets as they are, as a share of the cap without delay, and per label of delay."""
_LIFT, _MOST_LIFT = 0.5, 50.0
"""The step of the logarithm of the factor that raises a ceiling, and its limit."""
_ACCOUNT = np.dtype(
    [(name, "f8") for name in ("alpha", "cap", "debt", "delay", "ceiling", "lift")] + [("labels", "u4")]
)
_ISSUED = np.dtype([("threshold", "f8"), ("labels", "u4")])
"""A pending row. The count of labels wraps around, which can only make a delay look shorter."""


class Guard(Stateful):
    """Keeps debt = max(0, debt + miss - alpha) on the issued sets, widens as it grows, and gives up at a cap.

    If at most D other labels arrive between a prediction and its own, any T consecutive labels hold at most
    alpha T + 85 sqrt(alpha (1 - alpha)) + 4 D + 1 misses. The proof is in docs/auto.md. Labels that are none of
    the classes never get here, and are not among those.

    A score that has made up for a run of misses still has them in its window. So finite thresholds are held to
    the score's `ceiling`, which is lifted for as long as sets that wide miss more than alpha.
    """

    state = {"account": "account"}

    def __init__(self, setup: Setup, ceiling: float = np.inf) -> None:
        self.account = np.zeros(1, _ACCOUNT)
        self.account["alpha"], self.account["ceiling"] = setup.alpha, ceiling
        self.account["cap"] = CAP * (setup.alpha * (1 - setup.alpha)) ** 0.5
        self._issued = setup.column("guard", dtype=_ISSUED)
        self._classify = setup.classify

    def widen(self, block: Block, fit: Floats, threshold: Floats) -> Floats:
        """Return the thresholds to issue, given the picked candidates' fits and thresholds."""
        events, result = (block.is_label, block.slot, block.label), threshold.copy()
        _scan(self.account, self._issued.values, *events, fit, result, self._classify)
        return result


@scan
def _scan(
    accounts: Array,
    issued: Array,
    is_label: Bools,
    slot: Ints,
    label: Floats,
    fit: Floats,
    threshold: Floats,
    classify: bool,
) -> None:
    account = accounts[0]
    for i in range(len(slot)):
        if is_label[i]:
            own = issued[slot[i]]["threshold"]
            miss = not covers(fit, i, own, label[i], classify)
            account["debt"] = max(0.0, account["debt"] + miss - account["alpha"])
            if own >= account["ceiling"]:
                lift = account["lift"] + _LIFT * (miss - account["alpha"])
                account["lift"] = min(max(lift, 0.0), _MOST_LIFT)
            # The delay follows the 90th percentile in bounded steps, so that a straggler cannot lift the cap.
            gap = np.uint32(account["labels"] - issued[slot[i]]["labels"]) - account["delay"]
            account["delay"] += min(max(gap, -0.1), 1.0)
            account["labels"] += 1
            continue
        free = _FREE * account["cap"] + _FREE_PER_DELAY * account["delay"]
        used = (account["debt"] - free) / (account["cap"] + CAP_PER_DELAY * account["delay"] - free)
        own = threshold[i]
        if account["ceiling"] < own < np.inf:
            own = min(own, account["ceiling"] * np.exp(account["lift"]))
        own = max(own, least_threshold(fit, i, classify))
        if used > 0 and own < np.inf:
            own = np.inf if used >= 1 else widened(fit, i, own, 1 - used, classify)
        threshold[i] = issued[slot[i]]["threshold"] = own
        issued[slot[i]]["labels"] = account["labels"]
