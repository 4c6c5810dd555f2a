"""How a slice, and the rest of the traffic, have done since its failure began."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import Bools
from cpmon_observers.evidence import with_odds
from cpmon_observers.slices.clusters import ALIKE
from cpmon_observers.slices.sample import Sample, sums
from cpmon_observers.slices.scanning import SLACK
from cpmon_observers.slices.weighing import gains
from cpmon_observers.timeline import DAY

_HEALED, _RECOVERY = 2.0, 8.0
"""It is over when its latest odds of a miss are within this multiple of the usual, by so many nats of evidence."""
_ABSENT = 50
"""A slice may be gone once so many of its rows have failed to come."""


class Course(NamedTuple):
    stop: int
    """The row after the last that belongs to the failure."""
    healed: bool
    gone: bool


def course(
    sample: Sample, inside: Bools, start: int, figures: Mapping[str, Any], came: list[float]
) -> Course:
    """`figures` are the slice's so far. It is not gone before its newest prediction, which `came` at this mark."""
    rows, usual = start + np.flatnonzero(inside[start:]), figures["usual"]
    if len(rows):
        missed = sample.missed[rows]
        against = np.cumsum(-gains(missed, usual, figures["misses"] / figures["labels"])[::-1])
        healthy = int(against.argmax()) + 1
        is_sure = against.max() >= _RECOVERY * figures["dispersion"]
        if is_sure and missed[-healthy:].mean() <= with_odds(usual, _HEALED):
            return Course(int(rows[-healthy]), True, False)
    stop = int(rows[-1]) + 1 if len(rows) else start
    absent = max(stop, sample.place_of(came))
    gone = figures.get("share", 1.0) * (len(inside) - absent) >= _ABSENT
    if gone and sample.dated:
        gaps = np.diff(sample.moment[inside & (sample.position >= 0)])
        gone = sample.moment[-1] - sample.moment[absent] > max(3 * gaps.max(initial=0), DAY)
    return Course(stop if gone else len(inside), False, bool(gone))


def holds_from(sample: Sample, among: Bools, start: int, alpha: float) -> bool:
    """Whether the rows `among` have been healthy from `start` on, but for luck."""
    missed = sample.missed[start:][among[start:]]
    return bool(missed.sum() <= len(missed) * with_odds(alpha, SLACK) + 3 * np.sqrt(len(missed) * alpha))


def rest_holds(sample: Sample, inside: Bools, among: Bools, start: int, alpha: float) -> bool:
    """Whether a slice has most of the surplus of misses `among` some rows, and the others have not failed since."""
    missed, rest = sample.missed[start:], (among & ~inside)[start:]
    if not rest.any():
        return True
    surplus, own = np.sum(missed[rest] - alpha), np.sum(missed[(among & inside)[start:]] - alpha)
    labels = sums(sample.stratum[-1] - sample.stratum[start:], rest)
    misses = sums(sample.stratum[-1] - sample.stratum[start:], missed * rest).cumsum()
    spread = np.sqrt(alpha * (1 - alpha) * np.cumsum(labels + 2 * ALIKE * labels**2))
    failed = misses > labels.cumsum() * with_odds(alpha, SLACK) + 4 * spread
    return bool(surplus <= max(own, 0) / 2 + spread[-1] and not failed.any())
