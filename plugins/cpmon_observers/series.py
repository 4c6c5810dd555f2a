"""A timeline for all traffic, one for each group and one for each version, and when to look at each."""

from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import (
    BASELINE,
    ISSUED_AT,
    OWN,
    SERVED_ALREADY,
    Array,
    Bools,
    Calibration,
    Floats,
    Ints,
    Issued,
    Ragged,
    Stateful,
    grown,
    negligible_miss_rate,
    scan,
)
from cpmon_observers import evidence
from cpmon_observers.evidence import DOUBT, RECENT, SURE, TRACK, Line, tolerated_miss_rate, with_odds
from cpmon_observers.timeline import (
    BUCKET,
    DAY,
    RARE,
    RECALIBRATED,
    TRACKS,
    add_prediction,
    coarsen,
    drop_misdated,
    locate,
    of_calibration,
)

ALL, NONE = 0, -1
_BUCKETS, _FEWER_BUCKETS = 512, 192
"""How long the timeline of all traffic may be, and how long the others."""
_SOONEST, _SELDOM = 16, 4096
"""The fewest and the most labels between two looks."""
_JUMP = 2 * DAY
_SUSPECT = 6.0
"""A track with so many nats of `excess` gets a look."""

SERIES = np.dtype(
    [
        ("parent", "i8"),  # a version's group, a group's `ALL`, or `NONE`
        ("is_version", "i8"),
        ("length", "i8"),  # of the timeline
        ("part", "i8"),  # that of its latest prediction
        ("position", "i8"),  # the one after that prediction's
        ("longest_gap", "i8"),  # the most predictions that other versions have made between two of its own
        ("ended", "i8"),  # its position when it was found to have failed and to serve no more
        ("unseen", "i8"),  # how many labels have come since the last look
        ("changed", "i8"),  # a bit for each track that they belong to
        ("pause", "i8"),  # how many come between two looks while it is troubled
        ("troubled", "i8"),
        ("due", "i8"),
        ("looked_at", "f8"),
        ("previous", "f8"),  # the time of its last prediction
        ("longest_pause", "f8"),
        ("behind", "i8"),  # how many predictions in a run have been far behind the last bucket
        ("tracks", TRACK, TRACKS),
    ],
    align=True,
)
PART = np.dtype(
    [
        (
            "series",
            "i8",
            3,
        ),  # `ALL`, then its group's and its own, each `NONE` if it would be the same as the last
        ("tolerated", "f8"),  # the miss rate that its calibration explains, or 0 during a warm-up
        ("labels", "i8"),
        ("rare", "i8"),  # the class that has a track of its own, or -1
        ("calibration", "f8"),  # tells its rows from others
        ("size", "f8", RARE),  # the recent mean size of each method's sets
    ],
    align=True,
)
_HEAD = np.dtype([("due", "i8"), ("full", "i8"), ("time", "f8"), ("grouped", "i8"), ("strays", "i8", 2)])
"""How many series are due, one that needs room, the last prediction's time, and the labels of no class:
how many there have been of late, and the position of the last."""


class _Tables(NamedTuple):
    head: Array
    series: Array
    parts: Array
    due: Ints
    buckets: Array
    spans: Ints


class _Events(NamedTuple):
    part: Ints
    made_at: Ints
    time: Floats
    arrives: Bools
    sampled: Bools
    label: Floats
    columns: Floats
    size: Floats
    missed: Bools
    evidence: Bools
    clock: float


class Timelines(Stateful):
    """The *series* of one alpha, by number. Without groups, that of all traffic is the only group's."""

    state = {name: name for name in ("head", "series", "parts", "due", "buckets", "names", "groups", "free")}

    def __init__(self, alpha: float, classify: bool, grouped: bool) -> None:
        self._alpha, self._classify = alpha, classify
        self.head, self.due = np.array([(0, NONE, np.nan, grouped, 0)], _HEAD), np.zeros(0, np.int64)
        self.series, self.parts, self.buckets = np.zeros(0, SERIES), np.zeros(0, PART), Ragged(BUCKET)
        self.names: list[str | None] = []
        """The group or the version of each series."""
        self.groups: dict[str, int] = {}
        self.free: list[int] = []
        least = negligible_miss_rate(alpha)
        # The rare class's window is taken to be as noisy as a short one.
        self._rates = np.array([np.nan, np.nan, least, tolerated_miss_rate(alpha, round(3 / alpha)), least])
        self._last_calibration: tuple[float, Array, float] | None = None
        self._add(NONE, None, False)

    def of(self, number: int) -> Array:
        return self.buckets.of(number)[: self.series["length"][number]]

    def line(self, number: int) -> Line:
        home = self.home(number)
        lender, tracks = self.of(home), self.series["tracks"][home]
        if home != number and tracks["alarm"].any():
            # A failure of the group, which may be another version's, says nothing of how dependent rows are.
            lender = lender[: 1 + min(evidence.place_of(lender, x["since"]) for x in tracks if x["alarm"])]
        return Line(self.of(number), lender, home != number, self._alpha, self._rates)

    def home(self, number: int) -> int:
        """Return a version's group, and any other series itself."""
        return int(self.series["parent"][number]) if self.series["is_version"][number] else number

    def own(self, part: int) -> int:
        """Return the narrowest series that a part's rows count in."""
        return next(int(each) for each in self.parts["series"][part, ::-1] if each != NONE)

    def live_parts(self) -> list[int]:
        return np.flatnonzero(self.parts["series"].any(axis=1)).tolist()

    def has_ended(self, number: int) -> bool:
        return bool(0 < self.series["ended"][number] == self.series["position"][number])

    def excuse_versions(self, home: int, track: int) -> None:
        """A group's failure is over, so late labels of that time raise no new alarm on one of its versions."""
        state, series = self.series["tracks"][home, track], self.series
        first, last = (
            self.of(home)[evidence.place_of(self.of(home), state[name])] for name in ("since", "until")
        )
        quiet = (
            (series["parent"] == home)
            & (series["is_version"] > 0)
            & (series["tracks"]["alarm"][:, track] == 0)
        )
        for number in np.flatnonzero(quiet).tolist():
            buckets = self.of(number)
            start = locate(buckets, first["first"], first["position"], False)
            stop = locate(buckets, last["last"], last["last_position"], False) + 1
            if stop and series["position"][number] > first["position"]:
                buckets["flags"][max(start, 0) : stop] |= 1 << track
                series["tracks"]["evidence"][number, track] = 0

    def tolerated(self, part: int, track: int) -> float:
        return float(self._rates[track] if track > BASELINE else _tolerated(self.parts[part], self._alpha))

    def restart(self, part: int, calibration: Calibration, classes: int) -> None:
        self.parts = grown(self.parts, part + 1)
        record, rows = self.parts[part], calibration.rows
        if not record["series"].any():
            self._enrol(part, calibration.group, calibration.version)
        if rows is None:
            return
        signature = float(np.nansum(rows.label * (1 + rows.outputs[:, -1])) + len(rows))
        shared = self._last_calibration is not None and self._last_calibration[0] == signature
        if not shared:
            self._last_calibration = signature, *self._measure(calibration)
        _, reference, dispersion = self._last_calibration  # type: ignore[misc]
        size = min(calibration.effective_size, round(len(rows) / dispersion))
        record["tolerated"] = tolerated_miss_rate(self._alpha, max(size, int(np.ceil(1 / self._alpha))))
        record["rare"] = np.mean(rows.label == 1) < 0.5 if calibration.per == "class" and classes == 2 else -1

        home = self.home(self.own(part))
        # A version that starts from the calibration of the one before has the same luck.
        renewed = self.parts["calibration"][self.series["part"][home]] != signature
        known = np.count_nonzero(self.parts["calibration"] == signature)
        record["calibration"] = signature
        for number in (each for each in record["series"].tolist() if each != NONE):
            if len(buckets := self.of(number)):
                buckets["flags"][-1] |= RECALIBRATED * renewed
            elif number == ALL or (number == home and not known):
                self.reserve(number, len(reference) + 1)
                self.buckets.of(number)[: len(reference)] = reference
                self.series["length"][number] = len(reference)

    def _measure(self, calibration: Calibration) -> tuple[Array, float]:
        """Return dated calibration rows as buckets, and the dispersion of their misses."""
        assert calibration.rows is not None
        times, buckets = calibration.rows.columns[:, ISSUED_AT], np.zeros(_FEWER_BUCKETS // 2, BUCKET)
        if calibration.missed is None or np.isnan(times).any():
            return buckets[:0], 1.0
        order = np.argsort(times, kind="stable")
        buckets = buckets[: of_calibration(times[order], calibration.missed[order], buckets)]
        line = Line(buckets, buckets, False, self._alpha, self._rates)
        return buckets, evidence.dispersion_of(line)

    def _enrol(self, part: int, group: str | None, version: str | None) -> None:
        home = ALL
        if (
            self.head["grouped"][0]
            and (home := self.groups.get(key := f"={group}" * (group is not None), 0)) == 0
        ):
            home = self.groups[key] = self._add(ALL, group, False)
        own = NONE if version is None else self._add(home, version, True)
        self.parts[part] = (ALL, home or NONE, own), 0, 0, -1, np.nan, np.nan

    def _add(self, parent: int, name: str | None, is_version: bool) -> int:
        number = self.free.pop() if self.free else len(self.names)
        self.names[number : number + 1] = [name]
        self.series, self.due = grown(self.series, number + 1), grown(self.due, number + 1)
        self.series[number] = 0
        record = self.series[number]
        record["parent"], record["is_version"], record["pause"] = parent, is_version, _SOONEST
        self.reserve(number, 2)
        return number

    def forget(self, part: int) -> None:
        """Its group keeps the evidence of a version that is dropped."""
        if self.series["is_version"][own := self.own(part)]:
            self.series[own]["length"] = self.series[own]["changed"] = 0
            self.free.append(own)
        self.parts[part] = 0

    def reserve(self, number: int, length: int) -> None:
        self.buckets.reserve(np.array([number]), np.array([length]), _FEWER_BUCKETS if number else _BUCKETS)

    def events(self, issued: Issued) -> _Events:
        block = issued.block
        # Copies are contiguous whatever their length, so the kernel is compiled once.
        where = issued.part.copy(), issued.made_at.copy(), issued.time.copy()
        labels = issued.weight > 0, issued.sampled.copy(), block.label
        return _Events(
            *where, *labels, block.columns, issued.size, issued.missed, issued.evidence, float(issued.clock)
        )

    def count(self, events: _Events, first: int) -> int:
        """Count events from `first` on. Returns where it stopped: at their end, or since some series are due."""
        head = self.head[0]
        while True:
            tables = _Tables(
                self.head, self.series, self.parts, self.due, self.buckets.values, self.buckets.spans
            )
            first = _count(tables, events, first, self._alpha, self._classify)
            if (full := int(head["full"])) == NONE:
                return first
            length, head["full"] = len(self.of(full)), NONE
            if length < (_FEWER_BUCKETS if full else _BUCKETS):
                self.reserve(full, length + 1)
            else:
                self.series["length"][full] = coarsen(self.of(full))

    def take_due(self) -> list[int]:
        """Return the series that are due for a look, the narrowest first."""
        due, self.head["due"] = self.due[: self.head["due"][0]].tolist(), 0
        self.series["due"][due] = 0
        return self.narrowest_first(due)

    def narrowest_first(self, numbers: list[int]) -> list[int]:
        return sorted(numbers, key=lambda number: (not self.series["is_version"][number], number == ALL))

    def look(self, number: int, tracks: int) -> int:
        """Weigh the evidence on these tracks of a series. Returns a bit for each whose alarm has risen or cleared."""
        record = self.series[number]
        # All groups together get the stakes of one series, and all their versions half as much.
        weight = (0.5 if record["is_version"] else 1.0) / (max(len(self.groups), 1) if number else 1)
        flipped = evidence.look(record["tracks"], self.line(number), tracks, weight)
        _schedule(record, flipped, self.head["time"][0])
        return flipped


@scan
def _tolerated(part: Any, alpha: float) -> float:
    """During a warm-up, sets are made from the labels so far."""
    luck = SURE * np.sqrt(alpha * (1 - alpha) / max(part["labels"], 1 / alpha))
    return float(part["tolerated"] or min(max(alpha + luck, 1.1 * alpha), (1 + alpha) / 2))


@scan
def _believed(series: Any, buckets: Array, time: float, clock: float) -> float:
    """A row that is dated far ahead would be the newest for long. So a jump takes a second row, and the clock."""
    previous, series["previous"] = series["previous"], time
    newest = buckets[len(buckets) - 1]["last"] if len(buckets) else -np.inf
    series["longest_pause"] = np.fmax(series["longest_pause"], time - max(newest, previous or time))
    series["behind"] = series["behind"] + 1 if time < newest - _JUMP else 0
    if series["behind"] >= 64 and drop_misdated(buckets, series["behind"]):
        series["length"] -= 1
    if time > clock + _JUMP:
        return clock
    return newest if time - _JUMP > newest > -np.inf and not previous - _JUMP > newest else time


@scan
def _schedule(series: Any, flipped: int, time: float) -> None:
    """While there is trouble, looks come soon at first and then ever more seldom."""
    series["troubled"] = False
    for track in series["tracks"]:
        series["troubled"] |= track["alarm"] > 0 or track["excess"] >= _SUSPECT or track["evidence"] >= DOUBT
    longer = min(series["pause"] + series["pause"] // 8, _SELDOM)
    series["pause"] = longer if series["troubled"] and not flipped else _SOONEST
    series["unseen"], series["changed"], series["looked_at"] = 0, 0, time


@scan
def _count_label(
    series: Any, bucket: Any, events: _Events, i: int, rare: bool, steps: tuple[float, float]
) -> None:
    if events.arrives[i]:
        bucket["arrived"] += 1
        bucket["labelled_until"] = np.fmax(bucket["labelled_until"], min(events.time[i], bucket["last"]))
    bucket["fair"][0] += events.evidence[i, OWN]
    bucket["fair"][1] += events.evidence[i, SERVED_ALREADY]
    series["unseen"] += 1
    for track in range(RARE + rare):
        method = OWN if track == RARE else track
        if np.isnan(events.size[i, method]):
            continue
        series["changed"] |= 1 << track
        bucket["labels"][track] += events.sampled[i]
        bucket["misses"][track] += events.sampled[i] & events.missed[i, method]
        if events.evidence[i, method]:
            state = series["tracks"][track]
            excess = state["excess"] + steps[1] + events.missed[i, method] * steps[0]
            state["excess"] = min(max(excess, 0.0), 2 * _SUSPECT)
            series["troubled"] |= excess >= _SUSPECT


@scan
def _count(tables: _Tables, events: _Events, first: int, alpha: float, classify: bool) -> int:
    """Series are looked at before a prediction with a new time, so that a batch or a dump of labels is seen whole."""
    head, least = tables.head[0], min(1.1 * alpha, (1 + alpha) / 2)
    steps = np.log(2.0), np.log((1 - with_odds(least, 2.0)) / (1 - least))
    for i in range(first, len(events.part)):
        part, time, label = tables.parts[events.part[i]], events.time[i], events.label[i]
        stamped, predicts = not np.isnan(events.columns[i, ISSUED_AT]), np.isnan(label)
        if predicts:
            if head["due"] and not (stamped and time == head["time"]):
                return i
            for number in part["series"]:
                if number != NONE and tables.series[number]["length"] == tables.spans[number, 1]:
                    head["full"] = number
                    return i
            head["time"] = time
            for method in range(RARE):
                size, mean = min(events.size[i, method], 1e30), part["size"][method]
                part["size"][method] = mean + (size - mean) / 200 if mean < 1e27 else size
        part["labels"] += events.sampled[i]
        if classify and events.arrives[i] and label < 0:
            strays, position = head["strays"], events.made_at[i]
            strays[0], strays[1] = 1 + strays[0] * (position - strays[1] < RECENT), max(position, strays[1])

        for level in range(3):
            number = part["series"][level]
            if number == NONE:
                continue
            series, start = tables.series[number], tables.spans[number, 0]
            buckets = tables.buckets[start : start + tables.spans[number, 1]]
            # Each group counts its own positions, so among all groups a label without a time is the newest row's.
            position = series["position"] if head["grouped"] and not level else events.made_at[i]
            if predicts:
                time = _believed(series, buckets[: series["length"]], events.time[i], events.clock)
                tolerated, length = _tolerated(part, alpha), series["length"]
                series["length"] = add_prediction(
                    buckets, length, time, position, stamped, tolerated, position
                )
                gap = position - series["position"] if series["position"] else 0
                series["longest_gap"] = max(series["longest_gap"], gap)
                series["part"], series["position"] = events.part[i], position + 1
                continue
            place = locate(buckets[: series["length"]], events.time[i], position, stamped)
            if place < 0 or buckets[place]["position"] < 0:
                continue
            _count_label(series, buckets[place], events, i, label == part["rare"] >= 0, steps)
            soon = series["unseen"] >= series["pause"] or abs(head["time"] - series["looked_at"]) >= DAY
            if not series["due"] and (series["unseen"] >= _SELDOM or (series["troubled"] and soon)):
                series["due"], tables.due[head["due"]] = True, number
                head["due"] += 1
    return len(events.part)
