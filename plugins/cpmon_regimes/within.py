"""Coverage within slices: `auto` widens the sets of a group of rows that keeps missing more than the rest.

It is group-conditional ACI, changed so that healthy traffic pays little. docs/auto.md gives the reasons.
"""

import math

import numpy as np

from cpmon.plugin import Adjuster, Array, Block, Bools, Floats, Ints, Setup, scan, widened
from cpmon_shared.debts import Debts, charge, delay_of, find_groups, issue, judge, was_issued
from cpmon_shared.kernels import Packed

STEP = 0.04
"""What each miss of debt adds to the logarithm of the width."""
WIDEST = 2.0
"""The most that it adds."""
TOLERANCE = {False: 0.2, True: 0.4}
"""The share by which a group may miss more than alpha, for intervals and for sets. Even coverage improves the
interval score, but makes sets of classes larger."""
_MANY_CLASSES = 20
"""With more classes, rows are not grouped by their outputs. The label of a doubtful row may then be any of dozens,
and covering those rows as well as the others would multiply the mean size."""
_FREE = 2.5
"""The debt that widens nothing, over the logarithm of the number of columns, as chance lifts the largest of many."""
# These three count the misses that alpha allows in a span of labels, so that they suit any alpha.
_PATIENCE = 5
"""The delay, in labels of one group, that halves its step."""
_RUN_PATIENCE = 1
"""The delay that halves the error of a label whose group is that of the label before."""
_HORIZON = 10
"""The span of the miss rate of all rows, before the delay is added."""


class Within(Adjuster):
    """Widens a row's set by the largest debt among its groups, and never narrows one."""

    name = "within"
    state = ("debts", "counts", "previous", "overall")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.debts, alpha = Debts(setup, range(len(setup.features))), setup.alpha
        self.counts = np.zeros(len(self.debts.values))
        """How many labels each group has had."""
        self.previous = np.full(len(self.debts.members), -1)
        """The groups of the latest label."""
        self.overall = np.array([(alpha, 0)], [("miss_rate", "f8"), ("labels", "f8")])
        allowed = alpha + TOLERANCE[setup.classify] * min(alpha, 1 - alpha)
        self._rule = setup.classify, alpha, allowed, _FREE * math.log(len(self.previous) + 4)

    def calibrate(self, block: Block) -> None:
        self.debts.calibrate(block)
        if len(self.setup.classes) > _MANY_CLASSES:
            self.debts.ignore_outputs()

    def run(self, block: Block, fit: Floats, threshold: Floats) -> Floats:
        debts, result = self.debts, threshold.copy()
        arrays = debts.values, self.counts, debts.members, self.previous, self.overall
        grouping, timing = debts.packed(block)
        _widen(self._rule, grouping, timing, *arrays, block.is_label, fit, result)
        return result


@scan
def _widen(
    rule: Packed,
    grouping: Packed,
    timing: Packed,
    debts: Floats,
    counts: Floats,
    members: Ints,
    previous: Ints,
    overalls: Array,
    is_label: Bools,
    fit: Floats,
    threshold: Floats,
) -> None:
    (classify, alpha, allowed, free), overall = rule, overalls[0]
    for i in range(len(is_label)):
        find_groups(grouping, i, members)
        delay = alpha * delay_of(timing)
        # A group's step is STEP / (1 + lag * its count), since its share of the labels is still on the way.
        lag = delay / (_PATIENCE * (overall["labels"] + 1))
        if not is_label[i]:
            growth = 0.0
            for j in range(len(members)):
                if debts[np.uint64(members[j])] > free:
                    growth = max(growth, (debts[members[j]] - free) * STEP / (1 + lag * counts[members[j]]))
            if growth and np.isfinite(threshold[i]):
                threshold[i] = widened(fit, i, threshold[i], math.exp(-min(growth, WIDEST)), classify)
            issue(timing, i, threshold[i])
        elif was_issued(timing, i):
            miss = judge(timing, i, fit, classify)
            # Misses that all rows share are for the method and the guard to mend.
            error = miss - max(allowed, overall["miss_rate"])
            overall["miss_rate"] += (miss - overall["miss_rate"]) * alpha / (_HORIZON + delay)
            overall["labels"] += 1
            # A group that fills a stretch of time has far more than its share on the way, and would overshoot.
            repeated = error / (1 + delay / _RUN_PATIENCE)
            for j in range(len(members)):
                group = np.uint64(members[j])
                counts[group] += 1
                most = free + WIDEST / STEP * (1 + lag * counts[group])
                charge(debts, members[j], repeated if members[j] == previous[j] else error, 0.0, most)
                previous[j] = members[j]
