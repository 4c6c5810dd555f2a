"""The risk at each confidence: how often a classifier's likeliest class is wrong, by its latest labels.

Confidences fall into bins, the least confident first. Each bin forgets only as its own labels come, so it does no
harm if deferred rows get labels more often than answered ones.
"""

import numpy as np

from cpmon.plugin import Array, Bools, Ints, scan

_MEMORY, _SHORTEST = 60, 2.0
"""All bins together remember the labels that would hold so many errors at the target, and each at least so many."""
_ODDS, _CHANGE = (2.0, 0.5), 6.0
"""Two CUSUMs test whether the odds of an error have moved by these factors. A change takes so many nats."""
_KEPT = 0.5
"""After a change, all earlier labels count as this share of those since."""
_RARE = 1e-3
"""The traffic that every bin is taken to have beside its own, so that an unused one is not answered for free."""

BIN = np.dtype(
    [
        *((name, "f8") for name in ("traffic", "labels", "errors", "risk")),
        *((name, "f8", len(_ODDS)) for name in ("run_labels", "run_errors")),  # since each CUSUM was 0
        *((name, "f8") for name in ("pool_labels", "pool_errors")),  # the stack of `fit`
        ("pool_end", "i8"),
    ]
)
CUSUM = np.dtype([("evidence", "f8"), ("labels", "f8")])


def tabulate(place: Ints, wrong: Bools, count: int, traffic: float) -> Array:
    """Return `count` bins that hold these labelled rows. As traffic, the rows count as so many at the most."""
    bins = np.zeros(count, BIN)
    bins["labels"], bins["errors"] = np.bincount(place, None, count), np.bincount(place, wrong, count)
    bins["traffic"] = bins["labels"] * traffic / max(len(place), traffic)
    return bins


@scan
def fit(bins: Array) -> None:
    """Set the risks by isotonic regression, so that they never rise with the confidence.

    One error is added at the top, as split conformal adds one score, so a few right labels prove little.
    A bin without labels gets the risk of the one below, and the risk is 1 below all labels.
    """
    pools = 0
    for place in range(len(bins)):
        added = 1.0 if place == len(bins) - 1 else _RARE if place == 0 else 0.0
        labels, errors = bins[place]["labels"] + added, bins[place]["errors"] + added
        while pools and errors * bins[pools - 1]["pool_labels"] >= bins[pools - 1]["pool_errors"] * labels:
            pools -= 1
            labels, errors = labels + bins[pools]["pool_labels"], errors + bins[pools]["pool_errors"]
        pool = bins[pools]
        pool["pool_labels"], pool["pool_errors"], pool["pool_end"] = labels, errors, place + 1
        pools += 1
    start = 0
    for pool in bins[:pools]:
        for place in range(start, pool["pool_end"]):
            bins[place]["risk"] = pool["pool_errors"] / pool["pool_labels"]
        start = pool["pool_end"]


@scan
def cut(bins: Array, target: float) -> int:
    """Return the lowest bin from which on the traffic's mean risk is within the target, or else their number."""
    excess = 0.0
    for place in range(len(bins) - 1, -1, -1):
        excess += (bins[place]["traffic"] + _RARE) * (bins[place]["risk"] - target)
        if excess > 0:
            return place + 1
    return 0


@scan
def learn(bins: Array, cusums: Array, place: int, wrong: bool, target: float, traffic: float) -> bool:
    """Count a label, and return whether it has shown a change. `traffic` is about the sum of that of all bins."""
    own = bins[place]
    memory = max(_MEMORY / target * max(own["traffic"] / traffic, 1 / len(bins)), _SHORTEST)
    kept = (memory - 1) / max(own["labels"], memory - 1)
    own["labels"], own["errors"] = kept * own["labels"] + 1, kept * own["errors"] + wrong
    for side in range(len(_ODDS)):
        cusum, odds = cusums[side], _ODDS[side]
        cusum["evidence"] += wrong * np.log(odds) - np.log(1 + (odds - 1) * own["risk"])
        if cusum["evidence"] <= 0:
            _end_run(bins, cusums, side)
            continue
        cusum["labels"] += 1
        own["run_labels"][side] += 1
        own["run_errors"][side] += wrong
        if cusum["evidence"] >= _CHANGE:
            _start_afresh(bins, cusums, side)
            return True
    return False


@scan
def forget(bins: Array, cusums: Array) -> None:
    for each in bins:
        each["traffic"] = each["labels"] = each["errors"] = 0.0
        each["risk"] = 1.0
    for side in range(len(_ODDS)):
        _end_run(bins, cusums, side)


@scan
def _end_run(bins: Array, cusums: Array, side: int) -> None:
    if cusums[side]["labels"]:
        for each in bins:
            each["run_labels"][side] = each["run_errors"][side] = 0.0
    cusums[side]["evidence"] = cusums[side]["labels"] = 0.0


@scan
def _start_afresh(bins: Array, cusums: Array, side: int) -> None:
    """Keep little but the labels since this CUSUM was 0, which is when the change most likely came."""
    total = 0.0
    for each in bins:
        total += each["labels"]
    kept = min(_KEPT * cusums[side]["labels"] / total, 1.0)
    for each in bins:
        each["labels"] = kept * each["labels"] + each["run_labels"][side]
        each["errors"] = kept * each["errors"] + each["run_errors"][side]
    for other in range(len(_ODDS)):
        _end_run(bins, cusums, other)
