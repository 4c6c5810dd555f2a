"""A stack: the weights of a few signals, fitted online by ridge regression with forgetting.

It learns from the signals as they were when a set was issued, so one that is stale by the time it is used
gets no weight. There is a stack for each age of the newest label.
"""

import numpy as np

from cpmon.plugin import Floats, scan
from cpmon_scores.learned.vectors import load, store, total

SIGNALS = 8
GRADIENT, WEIGHT, PRIOR, COUNTS = range(SIGNALS, SIGNALS + 4)
"""The rows of a stack that follow its matrix of second derivatives. `COUNTS` holds these:"""
IDLE, UNSETTLED, SHARES = range(3)
"""The labels since the last of this age, the labels since the weights were solved for, and their worth."""

AGES = (0, 2, 8, 32, 128)
"""A typical number of predictions since that of the newest label, for each stack."""

_FORGETTING = 1e-3
_STALE = 100
_SETTLE_EVERY = 4


def new_stacks(*priors: list[float]) -> Floats:
    """Return a stack for each age and prior, with the weights at the prior."""
    stacks = np.zeros((len(AGES), len(priors), SIGNALS + 4, SIGNALS))
    for place, prior in enumerate(priors):
        stacks[:, place, WEIGHT:COUNTS, : len(prior)] = prior
    return stacks


@scan
def age_group(age: int) -> int:
    return (age >= 1) + (age >= 4) + (age >= 16) + (age >= 64)


@scan
def count_label(stacks: Floats, group: int) -> None:
    for other in range(len(stacks)):
        stacks[other, 0, COUNTS, IDLE] = 0 if other == group else stacks[other, 0, COUNTS, IDLE] + 1


@scan
def trusted(stacks: Floats, group: int) -> int:
    """Return this group, or an older one if only that gets labels, as when every tenth row is audited."""
    for older in range(group, len(stacks)):
        if stacks[older, 0, COUNTS, IDLE] < _STALE:
            return older
    return group


@scan
def blend(stack: Floats, signals: Floats) -> float:
    return float(total(load(stack[WEIGHT], SIGNALS) * load(signals, SIGNALS)))


@scan
def add_loss(stack: Floats, signals: Floats, pull: float, curvature: float) -> None:
    """Add a term whose slope in the blend of these signals is minus `pull`."""
    row = load(signals, SIGNALS)
    store(stack[GRADIENT], load(stack[GRADIENT], SIGNALS) + row * pull)
    for j in range(SIGNALS):
        store(stack[j], load(stack[j], SIGNALS) + row * (curvature * signals[j]))


@scan
def settle(stack: Floats, ridge: float, share: float, lowest: float, highest: float) -> None:
    """Forget a `share` of one label's worth. Every few labels, solve for each weight in turn within bounds."""
    counts = stack[COUNTS]
    counts[UNSETTLED] += 1
    counts[SHARES] += share
    if counts[UNSETTLED] < _SETTLE_EVERY:
        return
    lost = _FORGETTING * counts[SHARES]
    counts[UNSETTLED] = counts[SHARES] = 0
    for j in range(SIGNALS + 1):
        store(stack[j], load(stack[j], SIGNALS) * (1 - lost))
    for j in range(SIGNALS):
        stack[GRADIENT, j] += lost * ridge * (stack[PRIOR, j] - stack[WEIGHT, j])
    for j in range(SIGNALS):
        step = stack[GRADIENT, j] * (1 / (stack[j, j] + ridge))
        step = min(max(step, lowest - stack[WEIGHT, j]), highest - stack[WEIGHT, j])
        stack[WEIGHT, j] += step
        for k in range(SIGNALS):
            stack[GRADIENT, k] -= step * stack[j, k]
        stack[GRADIENT, j] = 0.0
