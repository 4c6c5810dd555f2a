"""Exact counts for each segment, class and group: their latest labels, and whether their misses have risen.

A value's labels are split at its `since` into its *past* and its *run*. A CUSUM, `lead`, moves `since` up whenever the
run looks like the past. A label is counted by the time of its prediction, so counts are right in any order of labels.

Rows of one value depend on each other, so counts alone would page far too often. `evidence` is a second CUSUM, of bets
against the miss rate that values have shown after as many recent misses, and one day can add only so much to it.
"""

from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import (
    Array,
    Bools,
    Floats,
    Ints,
    Issued,
    Setup,
    Stateful,
    grown,
    negligible_miss_rate,
    scan,
    surprise,
)
from cpmon_observers.timeline import DAY, ROWS_A_DAY

SEGMENTS, CLASSES, GROUPS = range(3)
_METHODS, _LABELS, _MISSES = 3, 0, 1
_UNDATED = -1e15
"""A row's *moment* is its time. Without one it is its position, at `ROWS_A_DAY`, counted from here."""
_NEXT_DAY, _MONTH, _MISDATED = 0.8 * DAY, 30 * DAY, 365 * DAY
_HALF_MISSES = 10
"""Recent labels are kept in two halves. A new one begins after a month, or after labels enough for so many misses."""
_STEP, _ODDS, _MOST_LEAD = 32, 4.0, 12.0
"""`lead` moves after so many labels or a day, never within a batch. It looks for so many times the odds of a miss."""
_HISTORY, _PRIOR, _MEMORY = 16, 30.0, 20_000.0
"""Miss rates are pooled by the misses among a value's last so many labels, and by whether the very last was one. Each
leans on the one before it as on so many labels, and its counts are halved at the last number."""
_WEAK, _CAUTION = 2.5, 1.25
"""Values whose past is so many times the target are pooled apart. Bets are against so many times the pooled odds."""
_DAILY, _SUSPECT, _PAGE, _MOST_EVIDENCE = 4.0, 8.0, 12.0, 36.0
"""In nats: what one day can add, from where a value is no example of health, and what pages for a single value."""
_FALSE_SHARE, _FEWEST, _LEAST = 0.2, 200, 4.6
"""For the order of lists: the share of false rises, the fewest values that are paid for since each run's start was
picked too, and the least evidence."""

_VALUE = np.dtype(
    [
        *(
            (name, "f8") for name in ("since", "last", "day")
        ),  # moments: of the run, the newest label, the day's first
        ("halves", "f8", 2),  # the moments at which they begin, the older first
        *((name, "i8") for name in ("since_position", "position")),
        *((name, "i8", 2) for name in ("past", "run", "before")),  # `before` counts all values, up to the run
        ("recent", "u4", (2, _METHODS, 2)),
        ("step", "u4", 2),  # what `lead` has yet to take in
        *(
            (name, "f4") for name in ("lead", "evidence", "gain", "pause")
        ),  # `gain` is the day's; the longest `pause`
        ("history", "u2"),  # a bit for each of the last labels
        ("lately", "u1"),  # how many of those are misses
        ("seen", "?"),
    ],
    align=True,
)
_HEAD = np.dtype(
    [
        ("moments", "f8", 2),  # the last two that labels have had, the latest first
        ("all", "i8", 2),
        ("before", "i8", 2),  # `all`, before the first label of the latest moment
        ("taken", "i8"),
    ],
    align=True,
)


class Rise(NamedTuple):
    """A value whose misses have risen, with the served sets' counts since then and before."""

    is_class: bool
    code: int
    since_time: float
    """The time of the first prediction concerned, or NaN."""
    since_position: int
    labels: int
    misses: int
    past_labels: int
    past_misses: int
    evidence: float
    """In nats."""


class _Labels(NamedTuple):
    places: Ints
    """Which events are evidence. `missed` and `evidence` are of all events, and the others of these only."""
    served: Ints
    made_at: Ints
    missed: Bools
    evidence: Bools
    moment: Floats
    before: Ints


class Tallies(Stateful):
    """Takes every label that is evidence. Its owner passes on the hooks `observe` and `forget`."""

    state = {name: f"_{name}" for name in ("values", "pooled", "head", "group_of")} | {"groups": "groups"}

    def __init__(self, setup: Setup) -> None:
        self._setup, self._floor = setup, negligible_miss_rate(setup.alpha)
        self._values = [np.zeros(size, _VALUE) for size in (0, len(setup.classes), 0)]
        self._pooled, self._head = np.zeros((len(self._values), 2, 2, _HISTORY + 1, 2)), np.zeros(1, _HEAD)
        self._head["moments"] = _UNDATED
        self._group_of = np.zeros(0, np.int64)
        """For each part, its group's place in `groups` plus 1, or 0 until it has a label."""
        self.groups: list[str] = []
        self._codes: dict[str, int] = {}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._codes = {name: code for code, name in enumerate(self.groups)}

    def forget(self, part: int) -> None:
        self._group_of[part : part + 1] = 0

    def observe(self, issued: Issued) -> None:
        setup, block = self._setup, issued.block
        if not (setup.classify or setup.grouped or "segment" in setup.indices):
            return
        places = np.empty(len(block), np.int64)
        if not (count := _find(issued.evidence, places)):
            return
        places, parts = places[:count], issued.part[places[:count]]
        counts = np.bincount(parts)
        served, present = np.zeros(len(counts), np.int64), np.flatnonzero(counts).tolist()
        served[present] = [setup.monitor.served(part) for part in present]
        found = issued.made_at[places], issued.missed, issued.evidence, issued.time[places]
        labels = _Labels(places, served[parts], *found, np.empty((count, 2), np.int64))
        _date(self._head, labels, setup.grouped)

        codes: dict[int, Array] = {}
        if "segment" in setup.indices:
            codes[SEGMENTS] = block.columns[:, setup.index("segment")][places].astype(np.int64)
        if setup.classify:
            codes[CLASSES] = block.label[places].astype(np.int64)
        if setup.grouped:
            self._group_of = grown(self._group_of, len(counts))
            for part in np.flatnonzero((counts > 0) & (self._group_of[: len(counts)] == 0)).tolist():
                group = issued.names(part)[0] or ""
                if self._codes.setdefault(group, len(self.groups)) == len(self.groups):
                    self.groups.append(group)
                self._group_of[part] = self._codes[group] + 1
            codes[GROUPS] = self._group_of[parts] - 1
        for kind, each in codes.items():
            self._values[kind] = grown(self._values[kind], int(each.max()) + 1)
            _count(self._values[kind], self._pooled[kind], each, labels, self._floor, setup.alpha)

    def recent(self, kind: int) -> Ints:
        """Return the latest labels and misses of each value and watched method, up to the last value that has any."""
        values = self._values[kind]
        counts = values["recent"].sum(axis=1, dtype=np.int64) * self._live(values)[:, None, None]
        return np.asarray(counts[: np.flatnonzero(values["seen"]).max(initial=-1) + 1])

    def rising(self, kind: int) -> list[Rise]:
        """Return the values whose run misses more than both the target and their past, by enough to be listed first.

        That is Benjamini and Hochberg's rule, with labels taken as independent. It orders a list, and is no alarm.
        """
        values = self._values[kind]
        evidence = _beyond_past(values, self._floor) * self._live(values)
        order = np.argsort(-evidence, kind="stable")
        bounds = np.log(max(values["seen"].sum(), _FEWEST) / _FALSE_SHARE / np.arange(1, len(order) + 1))
        passed = np.flatnonzero(evidence[order] >= np.maximum(bounds, _LEAST))
        return self._rises(kind, order[: passed.max(initial=-1) + 1], evidence)

    def risen(self) -> list[Rise]:
        """Return the segments and classes whose rise is sure enough to page on, the surest first.

        The bets must show it, and so must the counts: against the past, and against twice the odds that the change
        in all other rows of that time would explain. The threshold pays for the number of values.
        """
        searched = sum(int(self._values[kind]["seen"].sum()) for kind in (SEGMENTS, CLASSES))
        found, threshold = [], _PAGE + np.log(max(searched, 1))
        for kind in SEGMENTS, CLASSES:
            values = self._values[kind]
            evidence = values["evidence"] + np.minimum(values["gain"], _DAILY, dtype=float)
            if len(codes := np.flatnonzero(evidence >= threshold)):
                own = values[codes]
                by_counts = np.minimum(_beyond_past(own, self._floor), self._beyond_others(own))
                evidence[codes] = np.minimum(evidence[codes], by_counts) * self._live(own)
                found += self._rises(kind, codes[evidence[codes] >= threshold], evidence)
        return sorted(found, key=lambda each: -each.evidence)

    def suspects(self, kind: int, codes: list[int]) -> list[int]:
        """Return those of these values that still come, and whose later labels have not cleared them."""
        values = self._values[kind][codes]
        doubted = (values["evidence"] + values["gain"] >= _SUSPECT) & self._live(values)
        return [code for code, doubt in zip(codes, doubted, strict=True) if doubt]

    def position(self) -> int:
        """Return that of the newest prediction whose label has been counted."""
        return max(int(values["position"].max(initial=0)) for values in self._values)

    def _beyond_others(self, values: Array) -> Floats:
        now = _odds(self._head["all"] - values["before"] - values["run"])
        then = _odds(values["before"] - values["past"])
        own = np.maximum(_odds(values["past"]), self._floor / (1 - self._floor))
        odds = 2 * np.maximum(own * np.maximum(now / then, 1), now)
        return np.maximum(_surprise(values["run"], odds / (1 + odds)), 0)

    def _live(self, values: Array) -> Bools:
        """A value that has had no label for far longer than it ever paused has no recent figures."""
        silence = self._head["moments"].min() - values["last"]
        undated = (values["last"] < _UNDATED / 2) & (self._head["moments"].min() < _UNDATED / 2)
        return np.asarray(silence <= _MONTH * (1 + 9 * undated) + 3.0 * values["pause"])

    def _rises(self, kind: int, codes: Ints, evidence: Floats) -> list[Rise]:
        values = self._values[kind][codes]
        since = np.where(values["since"] < _UNDATED / 2, np.nan, values["since"])
        columns = codes, since, values["since_position"], *values["run"].T, *values["past"].T, evidence[codes]
        return [Rise(kind == CLASSES, *row) for row in zip(*(each.tolist() for each in columns), strict=True)]


def _odds(counts: Ints) -> Floats:
    labels, misses = np.maximum(counts, 0).T
    return np.asarray((misses + 0.5) / (np.maximum(labels - misses, 0) + 0.5))


def _beyond_past(values: Array, floor: float) -> Floats:
    """Return the log likelihood ratio for a run's miss rate above `floor`, or above its past if that is smaller."""
    run, past = values["run"], values["past"]
    labels, misses = (run + past).T
    both = np.clip(misses / np.maximum(labels, 1), 1e-12, 1 - 1e-12)
    return np.maximum(np.minimum(_surprise(run, floor), _surprise(run, both) - _surprise(past, both)), 0)


def _surprise(counts: Ints, rate: float | Floats) -> Floats:
    return surprise(counts[:, _LABELS], counts[:, _MISSES], rate)


@scan
def _find(evidence: Bools, places: Ints) -> int:
    count = 0
    for i in range(len(places)):
        places[count] = i
        count += evidence[i, 0] | evidence[i, 1] | evidence[i, 2]
    return count


@scan
def _date(heads: Array, labels: _Labels, grouped: bool) -> None:
    """Give each label its moment, and the counts of all labels before that moment."""
    head = heads[0]
    moments, counts, before = head["moments"], head["all"], head["before"]
    for k, i in enumerate(labels.places):
        moment = labels.moment[k]
        if np.isnan(moment):
            # Each group counts its own positions, so among groups a label without a time is the newest.
            moment = _UNDATED + (head["taken"] if grouped else labels.made_at[k]) * (DAY / ROWS_A_DAY)
            labels.moment[k] = moment = moments[0] if moments[0] > _UNDATED / 2 else moment
        if moment != moments[0]:
            moments[0], moments[1], before[0], before[1] = moment, moments[0], counts[0], counts[1]
        labels.before[k, 0], labels.before[k, 1] = before[0], before[1]
        head["taken"] += 1
        counts[_LABELS] += labels.evidence[i, labels.served[k]]
        counts[_MISSES] += labels.evidence[i, labels.served[k]] & labels.missed[i, labels.served[k]]


@scan
def _usual(value: Any, floor: float) -> float:
    """Return a value's own miss rate. It takes in the run, lest a lucky start stand for ever; but no suspect one."""
    trusted, past, run = value["evidence"] < _SUSPECT, value["past"], value["run"]
    labels = past[_LABELS] + trusted * max(run[_LABELS] - value["step"][_LABELS], 0)
    misses = past[_MISSES] + trusted * max(run[_MISSES] - value["step"][_MISSES], 0)
    return float(min(max((misses + 1) / (labels + 2), floor), 1.0))


@scan
def _take_step(value: Any, floor: float) -> bool:
    """Move `lead`, and return whether the run has ended."""
    step, lead = value["step"], float(value["lead"])
    if lead or step[_MISSES]:
        lead += step[_MISSES] * np.log(_ODDS) - step[_LABELS] * np.log(1 + (_ODDS - 1) * _usual(value, floor))
    value["lead"], step[_LABELS], step[_MISSES] = min(max(lead, 0.0), _MOST_LEAD), 0, 0
    return lead <= 0


@scan
def _advance(value: Any, labels: _Labels, k: int, floor: float, alpha: float) -> None:
    """End the day, the step, the run and the half that are due, before a label of the newest prediction so far."""
    moment, recent, halves = labels.moment[k], value["recent"], value["halves"]
    afresh = not value["seen"] or moment < value["last"]
    if not afresh and moment - value["last"] < _MISDATED:
        value["pause"] = max(value["pause"], moment - value["last"])
    value["last"], value["position"], value["seen"] = moment, labels.made_at[k], True
    next_day = afresh or moment - value["day"] >= _NEXT_DAY
    if next_day:
        value["evidence"] = min(max(value["evidence"] + min(value["gain"], _DAILY), 0.0), _MOST_EVIDENCE)
        value["day"], value["gain"] = moment, 0.0
    if (next_day or value["step"][_LABELS] >= _STEP) and (_take_step(value, floor) or afresh):
        for j in range(2):
            value["past"][j] += value["run"][j]
            value["run"][j], value["before"][j] = 0, labels.before[k, j]
        value["since"], value["since_position"] = moment, labels.made_at[k]
        value["lead"] = value["evidence"] = value["gain"] = 0.0
    count = max(recent[1, 0, _LABELS], recent[1, 1, _LABELS], recent[1, 2, _LABELS])
    if afresh:
        halves[0], halves[1] = -np.inf, min(halves[1], moment) if count else moment
    elif count * alpha >= _HALF_MISSES or (moment - halves[1] >= _MONTH and moment > _UNDATED / 2):
        halves[0], halves[1] = halves[1], moment
        for method in range(_METHODS):
            for j in range(2):
                recent[0, method, j], recent[1, method, j] = recent[1, method, j], 0


@scan
def _bet(value: Any, pooled: Floats, miss: bool, floor: float) -> None:
    """Stake half on a miss, and let the pooled rates learn from the label."""
    weak = value["past"][_MISSES] + 1 > _WEAK * floor * (value["past"][_LABELS] + 2)
    rates, lately = pooled[int(weak), value["history"] & 1], value["lately"]
    if miss:
        rate = floor
        for state in range(lately + 1):
            rate = max(rate, (rates[state, _MISSES] + _PRIOR * rate) / (rates[state, _LABELS] + _PRIOR))
        rate = max(rate, _usual(value, floor))
        value["gain"] += np.log(1 + (1 - rate) / (2 * _CAUTION * rate))
    else:
        value["gain"] -= np.log(2.0)
    if value["evidence"] + value["gain"] < _SUSPECT:
        rates[lately, _LABELS] += 1
        rates[lately, _MISSES] += miss
        if rates[lately, _LABELS] >= _MEMORY:
            rates[lately, _LABELS] /= 2
            rates[lately, _MISSES] /= 2
    value["lately"] = lately + np.int64(miss) - (value["history"] >> (_HISTORY - 1))
    value["history"] = (value["history"] << 1 | np.int64(miss)) & ((1 << _HISTORY) - 1)


@scan
def _count(values: Array, pooled: Floats, codes: Ints, labels: _Labels, floor: float, alpha: float) -> None:
    for k, i in enumerate(labels.places):
        if codes[k] < 0:
            continue
        value, moment = values[codes[k]], labels.moment[k]
        # A row that was dated far ahead would otherwise stay the newest.
        misdated = value["last"] - moment > _MISDATED and labels.made_at[k] > value["position"]
        if moment > value["last"] or misdated or not value["seen"]:
            _advance(value, labels, k, floor, alpha)
        if moment >= value["halves"][0]:
            recent, half = value["recent"], int(moment >= value["halves"][1])
            for method in range(_METHODS):
                recent[half, method, _LABELS] += labels.evidence[i, method]
                recent[half, method, _MISSES] += labels.evidence[i, method] & labels.missed[i, method]
        if labels.evidence[i, labels.served[k]]:
            miss = labels.missed[i, labels.served[k]]
            _bet(value, pooled, miss, floor)
            counts = value["run"] if moment >= value["since"] else value["past"]
            counts[_LABELS] += 1
            counts[_MISSES] += miss
            value["step"][_LABELS] += 1
            value["step"][_MISSES] += miss
