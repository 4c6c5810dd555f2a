"""The sampled labels of one watched method, in the order of their predictions, and cut into stretches of time.

A *stratum* is a day, a batch, or at a high rate a few hundred rows. Within it, a slice is compared with the others.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from cpmon.plugin import Array, Floats, Ints, kernel
from cpmon_observers.columns import GROUP, Columns, Where
from cpmon_observers.reservoir import MISDATED, Rows, moments
from cpmon_observers.timeline import DAY

NO_SET, PICKED = -1, -2
"""What `missed` holds where a label is no evidence on a method."""
_FEWEST, _MOST = 20, 256
"""How many rows a stratum has, unless they share a timestamp."""
_FAIR = 20
"""A stratum counts if at most one of so many of its labels looks picked."""


Mark = list[float]
"""A prediction's time and position."""


class Spell(TypedDict):
    """A failure that is over. Its rows would make it look usual, so they are left out.

    If it is `accepted` as usual, they stay, and no later finding starts before its end.
    """

    method: int
    where: Where
    since: Mark
    until: Mark
    accepted: bool


class Sample(NamedTuple):
    values: Array
    """The table of `Columns`."""
    missed: Floats
    time: Floats
    position: Ints
    moment: Floats
    """The time or else the position, which never falls."""
    dated: bool
    stratum: Ints
    weight: Floats
    """How many labels each row stands for."""

    grouped: bool

    def place_of(self, mark: Mark) -> int:
        """Return the first row at or after a mark."""
        if self.dated and not mark[0] < self.moment[-1] + MISDATED:
            return int(np.count_nonzero(self.position < mark[1]))
        return int(np.searchsorted(self.moment, mark[0] if self.dated else mark[1]))

    def unlabelled(self, start: int) -> float:
        """Return about how many more rows there would be from `start` on, if each prediction had its label."""
        position, weight = self.position[start:], self.weight[start:]
        return np.inf if self.grouped else max((np.ptp(position) + 1) / weight.mean() - len(weight), 0.0)

    def mark_of(self, place: int) -> Mark:
        return [float(self.moment[place] if self.dated else self.time[place]), int(self.position[place])]

    def first_of(self, place: int) -> int:
        """Return the first row of this one's batch."""
        return int(np.searchsorted(self.moment, self.moment[place]))


def sums(bins: Array, weights: Array, size: int = 0) -> Floats:
    return np.asarray(np.bincount(bins, weights, size), np.float64)


def sample_of(rows: Rows, method: int, spells: Sequence[Spell], columns: Columns) -> Sample | None:
    (when, dated), position, kept = moments(rows), rows["position"], rows["missed"][:, method] != NO_SET
    for spell in (each for each in spells if each["method"] == method and not each["accepted"]):
        during = (spell["since"][not dated] <= when) & (when <= spell["until"][not dated])
        during[during] = columns.matches(rows["values"][during], spell["where"])
        kept &= ~during
    places = np.flatnonzero(kept)
    places = places[np.argsort(when[places], kind="stable")]
    strata, picked = _strata(when[places], DAY if dated else np.inf), rows["missed"][places, method] == PICKED
    # Where some labels look picked, the others lack a part of the traffic.
    fair = ~picked & (_FAIR * np.bincount(strata, picked) <= np.bincount(strata))[strata]
    places, strata = places[fair], strata[fair]
    if not len(places) or position[places].max() < 0:
        return None
    values = rows["values"].take(places, 0)
    missed, weight = rows["missed"][places, method].astype(np.float64), 1 / rows["chance"][places]
    order = rows["time"][places], position[places], when[places], dated
    return Sample(values, missed, *order, strata, weight, columns.names[GROUP] is not None)


@kernel
def _strata(moment: Floats, longest: float) -> Ints:
    strata, first = np.zeros(len(moment), np.int64), 0
    for i in range(1, len(moment)):
        # Calibration rows come before all time, and are taken in their own order.
        may_end = moment[i] != moment[i - 1] or moment[i] < 0
        full = i - first >= _MOST or moment[i] - moment[first] >= 0.9 * longest
        ends = may_end and ((full and i - first >= _FEWEST) or moment[i] >= 0 > moment[i - 1])
        strata[i], first = strata[i - 1] + ends, i if ends else first
    return strata
