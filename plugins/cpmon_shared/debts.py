"""The misses that overlapping groups of rows have had beyond their share: the state of group-conditional ACI.

Each column sorts rows into at most `WIDTH` groups, so a row is in one group of every column. There is a column for
each feature and two for the output: the top probability and the top class, or the prediction and its tails.
A label adds its error to the debt of each of its groups. `gcaci` and `auto` differ in how they turn a row's debts
into its threshold.

The groups are finer than the bins of `cpmon_shared.bins` where values are few, since one bad hour of the day would
hide behind the good one next to it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpmon.plugin import Array, Block, Floats, Ints, Setup, Stateful, covers, scan
from cpmon_shared import bins
from cpmon_shared.kernels import Packed

WIDTH = 32
"""The groups of a column. The last is that of nulls."""
_CUTS = WIDTH - 2
_RANKS = np.arange(1, 12) / 12
_TAILS = np.array([0.01, 0.04, 0.96, 0.99])

_CLOCK = np.dtype([("delay", "f8"), ("labels", "u4")])
_ISSUED = np.dtype([("threshold", "f8"), ("labels", "u4")])
"""A pending row. The count of labels wraps around, which can only make a delay look shorter."""


def cuts_of(values: Array, categorical: bool, ranks: Floats = _RANKS) -> Array:
    """Return the upper ends of a column's groups: one for each common value, or else at these ranks."""
    values = values[np.isfinite(values)]
    levels, counts = np.unique(values.astype(np.float64), return_counts=True)
    if len(levels) and levels[-1] - levels[0] <= _CUTS and (levels == levels.round()).all():
        # The groups that are left over go to the numbers on both sides, such as the months that are still to come.
        return np.asarray((levels[0] + levels[-1] - _CUTS) // 2 + np.arange(_CUTS))
    if categorical or len(levels) <= _CUTS:
        return np.sort(levels[np.argsort(-counts, kind="stable")[:_CUTS]])
    return bins.number_edges(values, ranks)


class Debts(Stateful):
    """The groups, their debts, and how late labels are. Scans take it `packed`."""

    state = ("cuts", "values", "clock")

    def __init__(self, setup: Setup, features: Sequence[int], further: int = 0) -> None:
        """Rows are grouped by these features, by the output, and in `further` ways that the owner fills in."""
        self._features = np.array(features, np.int64)
        self._categorical, self._classify = setup.categorical[self._features], setup.classify
        self.cuts = np.full((len(self._features) + 2, WIDTH), np.inf, np.float32)
        self.values = np.zeros(self.cuts.size)
        self.clock = np.zeros(1, _CLOCK)
        self.members = np.zeros(len(self.cuts) + further, np.int64)
        """The groups of the row at hand, as places in `values`."""
        self._issued = setup.column("debts", dtype=_ISSUED)

    def calibrate(self, block: Block) -> None:
        """Fix the groups."""
        rows = bins.sample(len(block))
        outputs = bins.inputs(block.features[:, :0], block.outputs[rows]).T
        columns = [*map(cuts_of, block.features[rows].T[self._features], self._categorical)]
        columns += [cuts_of(outputs[0], False), cuts_of(outputs[-1], self._classify, _TAILS)]
        for own, found in zip(self.cuts, columns, strict=True):
            nearest = found.astype(np.float32)
            # A cut just below a value must stay below it.
            own[: len(found)] = np.where(nearest > found, np.nextafter(nearest, -np.inf), nearest)

    def ignore_outputs(self) -> None:
        """Put all rows in one group of each of the output's columns."""
        self.cuts[len(self._features) :] = np.inf

    def packed(self, block: Block) -> tuple[Packed, Packed]:
        """Return the arguments of `find_groups`, and those of `issue` and `judge`."""
        return (
            (self._classify, self.cuts, self._features, block.features, block.outputs),
            (self.clock, self._issued.values, block.slot, block.label),
        )


@scan
def _group(cuts: Array, column: int, value: Any) -> int:
    """Search by halving, without a branch to predict."""
    own, found = cuts[np.uint64(column)], np.uint64(0)
    for half in (16, 8, 4, 2, 1):
        found += np.uint64(half) * np.uint64(value > own[found + np.uint64(half - 1)])
    return int(column * WIDTH + (WIDTH - 1 if np.isnan(value) else np.int64(found)))


@scan
def find_groups(grouping: Packed, i: int, members: Ints) -> None:
    """Write the groups of event i."""
    classify, cuts, chosen, features, outputs = grouping
    for j in range(len(chosen)):
        members[j] = _group(cuts, j, features[i, np.uint64(chosen[j])])
    top, most = 0, outputs[i, 0]
    for k in range(1, outputs.shape[1]):
        if outputs[i, k] > most:
            top, most = k, outputs[i, k]
    members[len(chosen)] = _group(cuts, len(chosen), np.float32(most))
    members[len(chosen) + 1] = _group(cuts, len(chosen) + 1, np.float32(top if classify else most))


@scan
def issue(timing: Packed, i: int, threshold: float) -> None:
    """Keep the threshold of prediction i for its label."""
    clock, issued, slot, _ = timing
    issued[slot[i]]["threshold"], issued[slot[i]]["labels"] = threshold, clock[0]["labels"]


@scan
def was_issued(timing: Packed, i: int) -> bool:
    """Whether the threshold that was kept for label i is a number."""
    _, issued, slot, _ = timing
    return not np.isnan(issued[slot[i]]["threshold"])


@scan
def judge(timing: Packed, i: int, fit: Floats, classify: bool) -> bool:
    """Count label i, and return whether the threshold that was kept for it missed."""
    clocks, issued, slot, label = timing
    clock, own = clocks[0], issued[slot[i]]
    # Bounded steps towards the 90th percentile keep a straggler from stretching the delay.
    clock["delay"] += min(max(np.uint32(clock["labels"] - own["labels"]) - clock["delay"], -0.1), 1.0)
    clock["labels"] += 1
    return not covers(fit, i, own["threshold"], label[i], classify)


@scan
def delay_of(timing: Packed) -> float:
    """Return how many other labels come between a prediction and its own, for nine in ten of the latest."""
    return float(timing[0][0]["delay"])


@scan
def charge(debts: Floats, group: int, error: float, least: float, most: float) -> None:
    """Add a label's error to a group's debt, within these limits."""
    debts[np.uint64(group)] = min(max(debts[np.uint64(group)] + error, least), most)
