"""The guard: it widens the sets of whatever method was picked once they have missed too often."""

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, kernel
from cpmon.engine.quantiles import order_statistic, rank, slide
from cpmon.engine.sets import covers, least_threshold
from cpmon.engine.state import Stateful
from cpmon.kinds import Setup

RECENT = 500
CAP = 24.0
ACCOUNT = np.dtype(
    [(name, "f8") for name in ("alpha", "debt", "delay")] + [("count", "i8"), ("issued", "i8")]
)


class Guard(Stateful):
    """Keeps debt = max(0, debt + miss - alpha) on the issued sets, and issues everything at a cap."""

    state = ("account", "recent", "ordered")

    def __init__(self, setup: Setup) -> None:
        self.account = np.zeros(1, ACCOUNT)
        self.account["alpha"] = setup.alpha
        self.recent, self.ordered = np.zeros(RECENT), np.zeros(RECENT)
        self._issued = setup.column("guard threshold")
        self._classify = setup.classify

    def calibrate(self, score: Floats) -> None:
        """Start from the calibration scores of the candidates' score."""
        last = score[-RECENT:]
        self.recent[: len(last)], self.ordered[: len(last)] = last, np.sort(last)
        self.account["count"] = len(last)

    def widen(self, block: Block, fit: Floats, score: Floats, threshold: Floats) -> Floats:
        """Return the thresholds to issue, given the picked candidates' fits, scores and thresholds."""
        return _widen(
            self.account,
            self.recent,
            self.ordered,
            self._issued.values,
            block.is_label,
            block.slot,
            block.row,
            block.label,
            fit,
            score,
            threshold,
            self._classify,
        )


@kernel
def _widen(
    accounts: Array,
    recent: Floats,
    ordered: Floats,
    issued: Floats,
    is_label: Bools,
    slot: Ints,
    row: Ints,
    label: Floats,
    fit: Floats,
    score: Floats,
    threshold: Floats,
    classify: bool,
) -> Floats:
    account = accounts[0]
    result = threshold.copy()
    for i in range(len(slot)):
        size, place = min(account["count"], RECENT), account["count"] % RECENT
        if is_label[i]:
            miss = not covers(fit, i, issued[slot[i]], label[i], classify)
            account["debt"] = max(0.0, account["debt"] + miss - account["alpha"])
            account["delay"] += (account["issued"] - row[i] - account["delay"]) / 100
            slide(ordered, size, size == RECENT, recent[place], score[i])
            recent[place] = score[i]
            account["count"] += 1
            continue
        account["issued"] = row[i]
        used = account["debt"] / (CAP + account["delay"])
        if used > 0.5:
            wider = order_statistic(ordered, size, min(rank(size, 2 * account["alpha"] * (1 - used)), size))
            result[i] = np.inf if used >= 1 else max(result[i], wider)
        issued[slot[i]] = result[i] = max(result[i], least_threshold(fit, i, classify))
    return result
