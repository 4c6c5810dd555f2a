"""Coverage within slices: `auto` widens the sets of a group of rows that keeps missing more than the rest.

It is group-conditional ACI, changed so that healthy traffic pays little. docs/auto.md gives the reasons.
"""

import math

import numpy as np

from cpmon.plugin import Adjuster, Block, Bools, Floats, Ints, Setup, scan, widened
from cpmon_shared.debts import Debts, charge, delay_of, find_groups, issue, judge
from cpmon_shared.kernels import Packed

STEP = 0.04
"""What each miss of debt adds to the logarithm of the width."""
WIDEST = 2.0
"""The most that it adds."""
TOLERANCE = {False: 0.2, True: 0.4}
"""The share by which a group may miss more than alpha, for intervals and for sets. Even coverage improves the
interval score, but makes sets of classes larger."""
_FREE = 2.5
"""The debt that widens nothing, over the logarithm of the number of columns, as chance lifts the largest of many."""
# These three count the misses that alpha allows in a span of labels, so that they suit any alpha.
_PATIENCE = 50
"""The delay that halves the step."""
_RUN_PATIENCE = 1
"""The delay that halves the error of a label whose group is that of the label before."""
_HORIZON = 10
"""The span of the miss rate of all rows, before the delay is added."""


class Within(Adjuster):
    """Widens a row's set by the largest debt among its groups, and never narrows one."""

    name = "within"
    state = ("debts", "previous", "miss_rate")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.debts, alpha = Debts(setup, range(len(setup.features))), setup.alpha
        self.previous = np.full(len(self.debts.members), -1)
        """The groups of the latest label."""
        self.miss_rate = np.array([alpha])
        allowed = alpha + TOLERANCE[setup.classify] * min(alpha, 1 - alpha)
        self._rule = setup.classify, alpha, allowed, _FREE * math.log(len(self.previous) + 4)

    def calibrate(self, block: Block) -> None:
        self.debts.calibrate(block)

    def run(self, block: Block, fit: Floats, threshold: Floats) -> Floats:
        debts, result = self.debts, threshold.copy()
        arrays = debts.values, debts.members, self.previous, self.miss_rate
        _widen(self._rule, *debts.packed(block), *arrays, block.is_label, fit, result)
        return result


@scan
def _widen(
    rule: Packed,
    grouping: Packed,
    timing: Packed,
    debts: Floats,
    members: Ints,
    previous: Ints,
    miss_rate: Floats,
    is_label: Bools,
    fit: Floats,
    threshold: Floats,
) -> None:
    classify, alpha, allowed, free = rule
    for i in range(len(is_label)):
        find_groups(grouping, i, members)
        delay = alpha * delay_of(timing)
        slowness = (1 + delay * (1 / _PATIENCE)) * (1 / STEP)
        if is_label[i]:
            miss = judge(timing, i, fit, classify)
            # Misses that all rows share are for the method and the guard to mend.
            error = miss - max(allowed, miss_rate[0])
            miss_rate[0] += (miss - miss_rate[0]) * alpha / (_HORIZON + delay)
            # A group that fills a stretch of time has all its late labels on the way at once, and would overshoot.
            repeated, most = error / (1 + delay / _RUN_PATIENCE), free + WIDEST * slowness
            for j in range(len(members)):
                charge(debts, members[j], repeated if members[j] == previous[j] else error, 0.0, most)
                previous[j] = members[j]
            continue
        largest = 0.0
        for j in range(len(members)):
            largest = max(largest, debts[np.uint64(members[j])])
        if largest > free and np.isfinite(threshold[i]):
            narrowness = math.exp(-min((largest - free) / slowness, WIDEST))
            threshold[i] = widened(fit, i, threshold[i], narrowness, classify)
        issue(timing, i, threshold[i])
