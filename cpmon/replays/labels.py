"""Labels that are logged apart from their predictions, indexed by id and time.

The ledger joins them. A replay looks ahead to that, to know when each label is due and what each row's outcome is.
"""

from typing import NamedTuple

import numpy as np

from cpmon.engine.events import GROUP, KEY, LABEL, LABEL_PROPENSITY, LABEL_TIME, TIME, VERSION, codes
from cpmon.engine.jit import Bools, Floats, Ints, kernel
from cpmon.engine.lanes import WHILE_PENDING, are_together
from cpmon.engine.records import NONE

_NO_LABEL = -1
_NEARLY_ALL = 0.9


class Pairs(NamedTuple):
    """How labels and some rows belong together."""

    label: Ints
    row: Ints
    """For each of those labels, the row from which its delay counts."""
    source: Ints
    """For each row, the label that it will get, or -1."""
    unclear: Ints
    """A row of each id that has an earlier prediction without a label, so that its labels are ambiguous."""


class _Rows(NamedTuple):
    """Predictions by id and then by time, which is minus infinity for none."""

    time: Floats
    version: Ints
    labelled_at: Floats
    """When a row's own label is known, or infinity."""
    unclear: Bools
    """Whether earlier chunks have left several predictions of its id pending."""


class _Index(NamedTuple):
    """Labels by id and then by time."""

    time: Floats
    """The latest that its prediction can have, or infinity."""
    name: Floats
    arrival: Floats
    usable: Bools


class Labels:
    """The fields of lone labels, and which of them have met their prediction."""

    def __init__(self, fields: Floats, whole: bool = False) -> None:
        """Unless the log comes `whole`, labels that are later than a chunk may be for the next."""
        self.fields, self._whole = fields, whole
        self.matched = np.zeros(fields.shape[1], np.bool_)
        self._taken: dict[int, Ints] = {}
        self._made = np.full(fields.shape[1], np.nan)
        """The time of the row for which each label was first taken."""
        self._unclear: dict[int, Floats] = {}
        self._naming = 0.0
        """Above 0 if nearly all labels so far have named a row by their timestamp."""
        groups, self._times = codes(fields[GROUP]), np.fmin(np.fmin(fields[TIME], fields[LABEL_TIME]), np.inf)
        self._groups = set(np.flatnonzero(np.bincount(groups)).tolist())
        self._order = order = _by_key_and_time(fields[KEY] + groups, self._times)
        self._keys, self._usable = (fields[KEY] + groups)[order], np.isfinite(fields[LABEL])
        arrival = np.fmax(fields[TIME], fields[LABEL_TIME])
        self._index = _Index(self._times[order], fields[TIME, order], arrival[order], self._usable[order])

    def pairs(self, rows: Floats, last: bool = True) -> Pairs:
        """Pair labels with these rows, which are all of one group."""
        label = row = unclear = np.zeros(0, np.int64)
        source = np.full(rows.shape[1], _NO_LABEL)
        for group in sorted({NONE, _group(rows)} & self._groups if rows.size else ()):
            found = self._pairs(rows, group, last or self._whole)
            label, row = np.append(label, found.label), np.append(row, found.row)
            source = np.where(found.source == _NO_LABEL, source, found.source)
            unclear = np.append(unclear, found.unclear)
        order = np.argsort(label)
        return Pairs(label[order], row[order], source, unclear)

    def _pairs(self, rows: Floats, group: int, last: bool) -> Pairs:
        """Pair the labels that name this group."""
        times = np.fmax(rows[TIME], -np.inf)
        order = _by_key_and_time(rows[KEY], times)
        keys = rows[KEY, order]
        first = np.flatnonzero(np.diff(keys, prepend=-1))
        low, high = (np.searchsorted(self._keys, keys[first] + group, side) for side in ("left", "right"))
        second = self.fields[KEY + 1, self._order.take(low, mode="clip")]
        spans = np.column_stack([first, np.append(first[1:], len(keys)), low, high])
        spans = spans[(low < high) & (second == rows[KEY + 1, order[first]])]

        labelled_at = np.where(np.isnan(rows[LABEL]), np.inf, np.fmax(rows[LABEL_TIME], times))
        unclear = np.isin(keys, self._unclear.get(_group(rows), ()))
        ordered = _Rows(times[order], codes(rows[VERSION, order]), labelled_at[order], unclear)
        label, row, source, stuck, naming = _pair(ordered, self._index, spans, times.max(), last, False)
        self._naming += naming
        if self._naming > 0:
            label, row, source, stuck, _ = _pair(ordered, self._index, spans, times.max(), last, True)
        source[order] = np.where(source == _NO_LABEL, source, self._order[source])
        return Pairs(self._order[label], order[row], source, order[stuck])

    def take(self, rows: Floats, last: bool) -> Pairs:
        """As `pairs`, but no label is handed out twice for rows that have times."""
        label, row, source, unclear = found = self.pairs(rows, last)
        if not len(label):
            return found
        group = _group(rows)
        fresh = self.hand_out(group, label) | np.isnan(rows[TIME, row])
        self._made[label[fresh]] = rows[TIME, row[fresh]]
        if not fresh.all():
            # A row of an earlier chunk has had it, which is right only if that was for the same outcome.
            again = np.flatnonzero(np.isin(source, label[~fresh]))
            times, had = rows[TIME, again], source[again]
            other = (times - self._made[had] >= WHILE_PENDING) & (self.fields[TIME, had] != times)
            unclear = np.append(unclear, again[other & (self._times[had] >= times)])
            source[again[other]] = _NO_LABEL
        if len(unclear):
            self._unclear[group] = np.union1d(self._unclear.get(group, ()), rows[KEY, unclear])
        return Pairs(label[fresh], row[fresh], source, unclear)

    def hand_out(self, group: int, labels: Ints) -> Bools:
        """Note that a group has got these labels, which ascend. Returns which of them it did not have."""
        taken = self._taken.get(group, np.array([len(self.matched)]))
        places = np.searchsorted(taken, labels)
        fresh = taken[places] != labels
        self._taken[group], self.matched[labels] = np.insert(taken, places[fresh], labels[fresh]), True
        return np.asarray(fresh)

    def distrust(self, labels: Ints) -> None:
        """Let no row have one of these labels for its outcome."""
        self._usable[labels] = False
        self._index = self._index._replace(usable=self._usable[self._order]) if len(labels) else self._index

    def fill(self, known: Floats, source: Ints) -> Floats:
        """Return the rows' labels and propensities, taking those of its source where a row has none."""
        if not len(rows := np.flatnonzero((source != _NO_LABEL) & np.isnan(known[0]))):
            return known
        known, propensity = known.copy(), self.fields[LABEL_PROPENSITY, source[rows]]
        known[0, rows] = self.fields[LABEL, source[rows]]
        known[1, rows] = np.where(np.isnan(propensity), known[1, rows], propensity)
        return known


def _group(rows: Floats) -> int:
    return int(codes(rows[GROUP, :1])[0])


def _by_key_and_time(keys: Floats, times: Floats) -> Ints:
    order = np.argsort(keys)
    return order if np.diff(keys[order]).all() else np.lexsort((times, keys))


@kernel
def _pair(
    rows: _Rows, labels: _Index, spans: Ints, end: float, last: bool, names: bool
) -> tuple[Ints, Ints, Ints, Ints, float]:
    """Go through each id's rows and labels in the order of time. `spans` has where both begin and end.

    The rows from `start` on are those that different versions made for one outcome. If labels' timestamps are known
    to be `names`, one that names no row gets none. Returns the `Pairs`, and what they add to `_naming`.
    """
    taken, anchors = np.empty(len(labels.time), np.int64), np.empty(len(labels.time), np.int64)
    source, newest = np.full(len(rows.time), _NO_LABEL), np.full(rows.version.max() + 1, -1)
    unclear = np.zeros(len(spans), np.bool_)
    count = named = within = 0
    for place, span in enumerate(spans):
        first, stop, low, high = span[0], span[1], span[2], span[3]
        label = low + np.searchsorted(labels.time[low:high], rows.time[first])
        early = label == high
        if early:
            label, high = low, low + 1  # no label is later than the row, so their clocks may differ
        row, start, unlabelled, labelled_at = first, first, 2 * rows.unclear[first], np.inf
        pace = _first_pace(rows, first, stop)
        while True:
            time = labels.time[label] if label < high else np.inf
            while row < stop and (row == first or rows.time[row] <= time):
                if _begins(rows, row, start, newest[rows.version[row]], labelled_at, pace):
                    unlabelled += labelled_at == np.inf
                    start, labelled_at, pace = row, np.inf, rows.time[row] - rows.time[start]
                source[row], newest[rows.version[row]] = source[start], row
                labelled_at = min(labelled_at, rows.labelled_at[row])
                row += 1
            if label == high:
                break

            exact, beyond = labels.name[label] == rows.time[row - 1], -np.inf < end < time < np.inf
            other = (
                names and not (exact or np.isnan(labels.name[label])) and (early or beyond or pace < np.inf)
            )
            if beyond and not last and (other or labelled_at < np.inf):
                break
            if exact and source[start] != _NO_LABEL and labels.name[source[start]] < labels.name[label]:
                # Each has a label that names it, so these versions' rows were not for one outcome.
                start += np.searchsorted(rows.time[start:row], labels.name[label])
                source[start:row], labelled_at = _NO_LABEL, np.inf
            taken[count], anchors[count] = label, start
            count, named, within = count + 1, named + exact, within + (not (early or beyond))
            if labels.usable[label] and not other:
                if exact or not unlabelled:
                    if source[start] == _NO_LABEL:
                        source[start:row] = label
                    labelled_at = min(labelled_at, np.fmax(labels.arrival[label], rows.time[start]))
                elif unlabelled == 1 and labelled_at < np.inf:
                    unlabelled = 0
            label += 1
            if beyond and not last:
                break
        unclear[place] = unlabelled > 0 and not names
    return taken[:count], anchors[:count], source, spans[unclear, 0], named - _NEARLY_ALL * within


@kernel
def _first_pace(rows: _Rows, first: int, stop: int) -> float:
    """Return the time after which the version of an id's first row predicts it again."""
    for row in range(first + 1, stop):
        if rows.version[row] == rows.version[first] and rows.time[row] > rows.time[first]:
            return float(rows.time[row] - rows.time[first])
    return np.inf


@kernel
def _begins(rows: _Rows, row: int, start: int, own: int, labelled_at: float, pace: float) -> bool:
    """Whether a row is for another outcome than those from `start` on. `own` is the last row of its version."""
    time = rows.time[row]
    if row == start or rows.time[start] == -np.inf:
        return False
    if own >= start:
        return bool(time > rows.time[own])
    return not are_together(time - rows.time[start], labelled_at < time, pace)
